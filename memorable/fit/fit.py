"""``Trainer`` and ``Fit``: all that a retraining holds fixed, and one trained model.

Every fit predicts and can be retrained. Each further ability is a small class of its own, which a
family inherits if it has it, and which a job asks for with ``require``.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, Self, TypeVar, cast

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from memorable.devices import Array, surviving_device, to_numpy
from memorable.fit.data import Data
from memorable.likelihoods import Likelihood
from memorable.memory import chunks
from memorable.rows import Rows

CRITERIA = ("residual", "leverage", "lambda", "loo_loss")


@dataclass(frozen=True, eq=False)
class Trainer(ABC):
    """The rows, the likelihood, and all that was tuned or set. It rests on the CPU."""

    data: Data
    likelihood: Likelihood
    #: Where to compute, if this machine has that device.
    device_name: str

    #: Whether a fit depends on its seed.
    stochastic: ClassVar[bool] = False
    #: Whether its first fit came from another library.
    adopts: ClassVar[bool] = False

    @property
    def device(self) -> torch.device:
        """Where this trainer and its fits compute."""
        return surviving_device(self.device_name)

    @abstractmethod
    def train(self, weight: Array, seed: int | None = None, near: Any = None) -> "Fit":
        """Fit at these row weights. ``seed=None`` means the seed of the first fit.

        A convex problem may start from ``near``, an earlier fit of this trainer. Any rows, even all
        those of a class or all of them, may have weight 0; latents must stay finite.
        """


@dataclass(frozen=True, eq=False)
class Fit(ABC):
    """One trained model. It rests on the CPU, and its tensors come on ``device``."""

    trainer: Trainer
    #: ``(n,)``: the weights that it was trained at.
    weight: Array

    #: What a job that needs this class asks for, and which models have it, for ``refusal``.
    wanted: ClassVar[tuple[str, str]]

    @abstractmethod
    def latent(self, X: Rows) -> Tensor:
        """The latent mean ``(m, C)`` of validated rows: float64, in the units of ``y``."""

    @abstractmethod
    def predict(self, X: Rows, method: str) -> Array:
        """What an estimator's ``method`` returns for validated rows."""

    @property
    def adopted(self) -> bool:
        """Whether another library trained it, and not ``trainer``."""
        return self.trainer.adopts

    @property
    def judged_by(self) -> Likelihood:
        """What gives ``output="loss"`` and ``metric="loss"`` from the latent."""
        return self.likelihood

    @property
    def methods(self) -> tuple[str, ...]:
        """What ``predict`` can give."""
        return self.likelihood.methods

    def rows_between(self, X: Rows) -> Rows | None:
        """Rows that are like these but new, if it can make any."""
        return None

    @property
    def description(self) -> str:
        """What the model is, for messages."""
        return "this model"

    @property
    def data(self) -> Data:
        """The trainer's data."""
        return self.trainer.data

    @property
    def rows(self) -> Rows:
        """The training rows, once they are known to be unchanged."""
        self.data.check_unchanged()
        rows: Rows = self.data.X
        return rows

    @property
    def likelihood(self) -> Likelihood:
        """The trainer's likelihood."""
        return self.trainer.likelihood

    @property
    def device(self) -> torch.device:
        """The trainer's device."""
        return self.trainer.device

    def refit(self, weight: Array, seed: int | None = None) -> Self:
        """A real refit at other row weights, with all that was tuned held fixed."""
        self.data.check_unchanged()
        return cast(Self, self.trainer.train(weight, seed, self))

    def without(self, rows: Array, seed: int | None = None) -> Self:
        """A real refit without these rows."""
        weight = self.weight.copy()
        weight[rows] = 0
        return self.refit(weight, seed)

    def refit_each(self, rows: Array, method: str) -> Array:
        """The prediction for each of these training rows from a real refit without it."""
        each = tqdm(rows[:, None], desc="Refitting", unit="row", delay=2, leave=False)
        return np.concatenate([self.without(row).predict(self.data.X[row], method) for row in each])


class HasScores(Fit):
    """It ranks its own rows."""

    wanted = "a score for each row", "any model that gives more than a class"

    @property
    @abstractmethod
    def criteria(self) -> tuple[str, ...]:
        """Those of ``CRITERIA`` that it has."""

    @abstractmethod
    def memorability(self, criterion: str) -> Array:
        """One of them for each training row."""


class HasEffects(Fit):
    """It says what each training row does to any query."""

    wanted = "each row's influence", "any classifier or regressor"
    #: Whether its effects come from refits, and not from a formula.
    retrains: ClassVar[bool] = False

    @abstractmethod
    def effects(self, X: Rows, along: Tensor | None = None) -> Tensor:
        """The latent with each training row minus without it, ``(m, n, C)``.

        With ``along`` ``(m, C)``, each query's effects are projected on it: ``(m, n, 1)``.
        """

    def total_effects(self, X: Rows, along: Tensor) -> Array:
        """The projected effects, summed over the queries: ``(n,)``."""
        parts = list(chunks(len(along), len(self.weight) // 4))
        bar = tqdm(parts, desc="Influence", unit="chunk", delay=5, leave=False)
        return np.asarray(sum(to_numpy(self.effects(X[p], along[p]).sum((0, 2))) for p in bar))

    @property
    def narrow(self) -> bool:
        """Whether each direction of a latent costs so much that only a margin's is followed."""
        return False

    def origin(self) -> dict[str, Any]:
        """How its effects were obtained, and their LDS on other refits if that was measured."""
        return {"method": "formula", "fidelity": np.nan}

    def warn_if_doubtful(self) -> None:
        """Say which of the effects mean nothing."""


class HasFeatures(Fit):
    """It has learned features of its own."""

    @abstractmethod
    def learned_features(self) -> Tensor:
        """The training rows ``(n, width)`` as the model sees them."""


Able = TypeVar("Able", bound=Fit)


def require(fit: Fit, ability: type[Able], remedy: str = "") -> Able:
    """The fit itself, if it has this ability."""
    if not isinstance(fit, ability):
        raise refusal(fit.description, ability, remedy)
    return fit


def refusal(description: str, ability: type[Fit], remedy: str = "") -> ValueError:
    """The error for a model that lacks an ability."""
    what, models = ability.wanted
    return ValueError(
        f"This needs a formula for {what}, and {description} has none. There is one for {models}. "
        f"LocalDatamodel measures the rows of any estimator, by retraining. {remedy}".strip()
    )
