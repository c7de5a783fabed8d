"""Any family on a stream: fit on the memory and the batch, then keep a part of those rows."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from memorable.applications.continual.handover import hand_over
from memorable.applications.continual.records import Records
from memorable.applications.continual.settings import PastSettings, is_network
from memorable.applications.coverage import covering_rows
from memorable.applications.draws import blend, draw, quotas
from memorable.codec import stored
from memorable.devices import CPU, Array, to_tensor
from memorable.estimators.staged import Batch, fit_apart
from memorable.estimators.unwrap import unwrap
from memorable.fit import HasPosterior, require
from memorable.likelihoods import MASKED_LATENT
from memorable.rows import Matrix

# A class with less than this share of a row's target gets no copy of the row.
_LEAST_SHARE = 1e-8
# Under coverage, a batch adds to the memory's total weight between 1 and this many times its own.
_MOST_GROWTH = 4


@stored("stream.state")
@dataclass(frozen=True)
class Stream:
    """All that is carried from one batch to the next."""

    #: Fitted on the last memory and the last batch; ``None`` while those hold only one class.
    model: Any
    #: In the order of arrival.
    memory: Records

    @staticmethod
    def learn(past: "Stream | None", batch: Records, settings: PastSettings) -> "Stream":
        """The state after one more batch."""
        pool = batch if past is None else past.memory.then(batch)
        model = None
        copies = Copies.of(pool.target, pool.weight, settings)
        if copies.can_be_fitted:
            model = _fit(pool, copies, None if past is None else past.model, settings)
        kept, chance = _keep(model, pool, copies, settings, batch.weight.sum())
        memory = dataclasses.replace(pool.take(kept), weight=pool.weight[kept] / chance)
        if model is not None and len(kept) < len(pool):
            target = hand_over(
                require(unwrap(model).fit, HasPosterior), copies.row, pool, kept, chance
            )
            memory = dataclasses.replace(memory, target=target)
        return Stream(model, memory)

    def output(self, X: Matrix) -> Tensor:
        """``(m, C)`` on the CPU: a classifier's latent, or a regressor's expected target."""
        if self.model is None:
            only = self.memory.target[0]
            latent = MASKED_LATENT * (1 - (2 if len(only) == 1 else 1) * only)
            return to_tensor(np.tile(latent, (X.shape[0], 1)), CPU)
        predict = getattr(self.model, "decision_function", self.model.predict)
        return to_tensor(predict(X).reshape(X.shape[0], -1), CPU)

    @property
    def takes_tokens(self) -> bool:
        """Whether rows must be integers."""
        return is_network(self.model) and self.model.net_.tokens_

    def attributes(self) -> dict[str, Any]:
        """The estimator's fitted attributes that only this mode has."""
        return {"estimator_": self.model}


@dataclass(frozen=True)
class Copies:
    """Rows as a family takes them.

    A row whose target is spread over classes becomes one copy for each, which has the same loss.
    A class without weight gets one copy of weight 0, which keeps its column.
    """

    #: The row that each is a copy of.
    row: Array
    y: Array
    weight: Array
    can_be_fitted: bool

    @staticmethod
    def of(target: Array, weight: Array, settings: PastSettings) -> "Copies":
        """The copies for targets ``(n, C)`` with these weights."""
        if not settings.likelihood.classifies:
            y = target[:, 0] if target.shape[1] == 1 else target
            return Copies(np.arange(len(target)), y, weight, True)
        shares = settings.likelihood.outcomes(target)
        shares = np.where(shares >= _LEAST_SHARE, shares, 0)
        present, copied = shares.any(0), shares > 0
        copied[-1] |= ~present
        row, code = np.nonzero(copied)
        return Copies(row, code, weight[row] * shares[row, code], int(present.sum()) > 1)

    def batch(self, X: Matrix) -> Batch:
        """What an estimator is fitted on. Its classes are then positions."""
        return X[self.row], self.y, self.weight


def _keep(
    model: Any, pool: Records, copies: Copies, settings: PastSettings, new_weight: float
) -> tuple[Array, Array]:
    """The sorted positions of the rows that stay, and what each one's weight is divided by."""
    size, rng = settings.memory_size, settings.rng
    if model is None or settings.criterion == "random" or size >= len(pool):
        return draw(pool.weight, pool.weight, size, rng)
    leverage = np.bincount(copies.row, model.leverage_, len(pool))
    if settings.criterion == "leverage":
        return draw(leverage, pool.weight, size, rng)
    # A kept row takes over the leverage of the rows that are most like it.
    share, quota = blend(leverage, pool.weight), quotas(pool.codes, size, even=True)
    rows = np.searchsorted(copies.row, np.arange(len(pool)))
    kept, stands_for = covering_rows(
        require(unwrap(model).fit, HasPosterior), rows, pool.codes, share, quota, rng
    )
    chance = share[kept] / stands_for
    # Extra weight makes up for the directions that a small memory misses. But it would compound
    # from call to call, and drown the later batches.
    total, least = (pool.weight[kept] / chance).sum(), pool.weight.sum()
    return kept, chance * total / np.clip(total, least, least + (_MOST_GROWTH - 1) * new_weight)


def _fit(pool: Records, copies: Copies, last: Any, settings: PastSettings) -> Any:
    """Train on the targets and the corrected weights, but tune on the rows as they were given.

    The targets have less noise than labels do, and a weight that corrects for a draw is no count
    of observations. A penalty, a kernel or a noise that was tuned on them would be too confident.
    """
    model, likelihood = settings.model, settings.likelihood
    given = Copies.of(likelihood.encode(pool.y), pool.sample_weight, settings)
    if is_network(model):
        model.set_params(random_state=int(settings.rng.integers(2**31)))
    tuning = given if given.can_be_fitted else copies
    fit_apart(model, tuning.batch(pool.X), copies.batch(pool.X), last)
    return model
