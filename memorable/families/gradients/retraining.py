"""The user's own training function, as a family that a datamodel can retrain.

Its rows are numbers: below n they are training rows, and from there on queries. Its one latent is
the measure.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
from torch import Tensor, nn

from memorable.devices import Array, to_tensor
from memorable.families.gradients.attribution import Attribution, Plan
from memorable.families.gradients.places import for_a_guide, stores_for
from memorable.families.gradients.precision import without_autocast
from memorable.families.gradients.trial import Setup
from memorable.families.net.randomness import undisturbed
from memorable.fit import Trainer
from memorable.fit.effects import Effects, HasOpinions
from memorable.fit.outputs import QueryOutput
from memorable.modules import recording
from memorable.rows import Rows
from memorable.samples import Samples


@dataclass(frozen=True, eq=False)
class OwnTraining(Trainer):
    """``retrain``, and how to read what it returns."""

    retrain: Callable[[Array, int], nn.Module]
    setup: Setup
    plan: Plan
    queries: Samples | None

    stochastic: ClassVar[bool] = True

    def train(self, weight: Array, seed: int | None = None, near: Any = None) -> "Retrained":
        before = self.setup.reader.checksum()
        with undisturbed(seed or 0), recording():
            module = self.retrain(np.flatnonzero(weight), seed or 0)
        if not isinstance(module, nn.Module):
            raise ValueError(f"retrain must return a module; got {type(module).__name__}.")
        if module is self.setup.reader.module or self.setup.reader.checksum() != before:
            raise ValueError(
                "retrain trained or returned the module that is being explained. It must build a "
                "new one, or start from a copy.deepcopy of the weights before training."
            )
        return Retrained.of(self, weight, self.setup.of(module))

    def named(self, X: Rows) -> Iterator[tuple[Array, Samples]]:
        """Which of these numbers are training rows, and those rows; then the same for queries."""
        numbers, n = np.asarray(X)[:, 0].astype(int), len(self.plan.rows)
        for part, rows in ((numbers < n, self.plan.rows), (numbers >= n, self.queries)):
            if rows is not None and part.any():
                yield np.flatnonzero(part), rows[numbers[part] - n * (numbers[part] >= n)]


@dataclass(frozen=True, eq=False)
class Retrained(HasOpinions):
    """A module that the user's training gave."""

    trainer: OwnTraining
    setup: Setup
    checksum: str = field(repr=False)

    @classmethod
    def of(cls, trainer: OwnTraining, weight: Array, setup: Setup) -> "Retrained":
        """It notes the weights, since the module is not copied."""
        return cls(trainer, weight, setup, setup.reader.checksum())

    @without_autocast()
    def latent(self, X: Rows) -> Tensor:
        if self.setup.reader.checksum() != self.checksum:
            raise ValueError("retrain changed a module that it had returned. Return a new one.")
        found = np.empty((X.shape[0], 1))
        for part, rows in self.trainer.named(X):
            found[part, 0] = self.setup.reader.values(self.setup.measured, rows)
        return to_tensor(found, self.device)

    def predict(self, X: Rows, method: str) -> Array:
        return np.asarray(self.latent(X)[:, 0].tolist())

    @without_autocast()
    def opinions(
        self,
        X: Rows,
        measure: QueryOutput,
        candidates: Array,
        wanted: tuple[int, ...],
        *,
        own: bool,
    ) -> Effects:
        """It has one. A row's effect on its own loss stands for that on its own measure."""
        setup, plan = self.setup, for_a_guide(self.setup, self.trainer.plan)
        (store,) = stores_for([setup], plan, None)
        solved = Attribution(setup, plan, store).complete(self.weight > 0, verbose=False)
        found = np.empty((X.shape[0], len(candidates)), dtype=np.float32)
        for part, rows in self.trainer.named(X):
            for some in plan.groups(len(rows)):
                found[part[some]] = solved.effects(setup.measured, rows[some])[:, candidates]
        selves = solved.own_effects[None, candidates, None] if own else None
        return Effects(found[None, :, :, None], selves)
