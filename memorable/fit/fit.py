"""``Trainer`` and ``Fit``: all that a retraining holds fixed, and one trained model."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from memorable.devices import (
    CPU,
    Array,
    kept,
    move,
    resident,
    surviving_device,
    to_numpy,
    to_tensor,
)
from memorable.exceptions import UnreliableScoresWarning, name_rows
from memorable.fit.data import Data
from memorable.fit.effects import Effects
from memorable.fit.scores import Linearization, RowScores
from memorable.fit.stack import NotStackableError, Stack, StackPlan
from memorable.likelihoods import Likelihood
from memorable.posterior.base import Posterior, project
from memorable.rows import Rows
from memorable.validation import check_option

if TYPE_CHECKING:
    from memorable.fit.outputs import QueryOutput

CRITERIA = ("residual", "leverage", "lambda", "loo_loss")

#: A Newton step is unreliable past this length, as the likelihood's ``step_length`` measures it.
RELIABLE_STEP = 1.0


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
    #: Whether a datamodel's guide is the mean of the effects at its retrained models.
    averages_effects: ClassVar[bool] = False

    @property
    def device(self) -> torch.device:
        """Where this trainer and its fits compute."""
        return surviving_device(self.device_name)

    @property
    def stacks(self) -> bool:
        """Whether a user may expect ``stack`` to work, and so should be told if it does not."""
        return True

    @abstractmethod
    def train(self, weight: Array, seed: int | None = None, near: Any = None) -> "Fit":
        """Fit at these row weights. ``seed=None`` means the seed of the first fit.

        A convex problem may start from ``near``, an earlier fit of this trainer. Any rows, even all
        those of a class or all of them, may have weight 0; latents must stay finite.
        """

    def stack(self, plan: StackPlan) -> Stack:
        """What trains many subsets at once."""
        raise NotStackableError("This model has no stacked training.")


@dataclass(frozen=True, eq=False)
class Fit(ABC):
    """One trained model. It rests on the CPU, and its tensors come on ``device``."""

    trainer: Trainer
    #: ``(n,)``: the weights that it was trained at.
    weight: Array

    # What a family fills in

    @abstractmethod
    def latent(self, X: Rows) -> Tensor:
        """The latent mean ``(m, C)`` of validated rows: float64, in the units of ``y``."""

    @abstractmethod
    def linearize(self) -> Linearization:
        """The fit as the formulas see it. Callers use ``scores``, which keeps the result."""

    # What a family may override

    #: Whether it can be linearized. If not, it has at most ``effects``.
    has_scores: ClassVar[bool] = True

    @property
    def quadratic(self) -> bool:
        """Whether the objective is quadratic, so that a Newton step of any length is exact."""
        return self.likelihood.quadratic

    @property
    def adopted(self) -> bool:
        """Whether another library trained it, and not ``trainer``."""
        return self.trainer.adopts

    @property
    def judged_by(self) -> Likelihood:
        """What gives ``output="loss"`` and ``metric="loss"`` from the latent."""
        return self.likelihood

    @property
    def converged(self) -> bool:
        """Whether training got as far as it was meant to."""
        return True

    @property
    def methods(self) -> tuple[str, ...]:
        """What ``predict`` can give."""
        return self.likelihood.methods

    @property
    def criteria(self) -> tuple[str, ...]:
        """What ``memorability`` can give."""
        return CRITERIA

    @property
    def inputs(self) -> Rows:
        """``rows``, only to pass to ``latent`` or the posterior. They may be on the device."""
        return self.rows

    def effects(self, X: Rows, along: Tensor | None = None) -> Tensor:
        """The latent with each training row minus without it, ``(m, n, C)``.

        With ``along`` ``(m, C)``, each query's effects are projected on it: ``(m, n, 1)``.
        """
        found = self.posterior.effects(X, self.inputs, self.scores.steps.to(self.device), along)
        if isinstance(drift := self.drift(X), Tensor):
            found += to_tensor(self.weight[:, None], self.device) * project(drift[:, None], along)
        return found

    @property
    def penalty_per_row(self) -> float:
        """The share of the penalty that grows with the total weight, as beside a mean loss."""
        return 0.0

    def drift(self, X: Rows) -> Tensor | float:
        """A further fall ``(m, C)`` in the latent for each unit of weight that is removed."""
        return self.penalty_per_row and self._drift(self.posterior, self.scores, X)

    def _drift(self, posterior: Posterior, scores: RowScores, X: Rows) -> Tensor:
        # At the optimum the penalty balances all the rows' pulls, so a unit of it is their mean.
        pulled = posterior.total_effect(X, self.inputs, scores.pull(slice(None)).to(self.device))
        return -pulled * (self.penalty_per_row / float(self.weight.sum()))

    def variance(self, X: Rows) -> Tensor:
        """The latent's variance ``(m, B, B)``."""
        return self.posterior.variance(X) + self.unseen_variance(X)

    def unseen_variance(self, X: Rows) -> Tensor | float:
        """Prior variance in directions that the posterior leaves out; adds to ``(m, B, B)``."""
        return 0.0

    def unspanned(self, X: Rows) -> Array:
        """Which rows reach into those directions, so that a fit with them has more weights."""
        return np.zeros(X.shape[0], dtype=bool)

    def derivatives(
        self, latent: Tensor, variance: Callable[[], Tensor], target: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """The residual ``(m, C)`` and curvature ``(m, C, C)`` that training rows have at a latent.

        Without a target they are those that are expected. Override to integrate over the latent.
        """
        curvature = self.likelihood.curvature(latent, target)
        if target is None:
            return torch.zeros_like(latent), curvature
        return self.likelihood.residual(latent, target), curvature

    def refit_on(self, data: Data) -> "Fit":
        """A real refit on the same rows and more, with all that was tuned held fixed."""
        return replace(self.trainer, data=data).train(data.weight, None, self)

    def shared_variance(self, X: Rows) -> Tensor | float:
        """Prior variance ``(m, 1)`` of a shift in all logits at once, which softmax never sees.

        ``variance`` leaves it out: it changes no prediction, and can round the rest away.
        """
        return 0.0

    def loo_variance(self, rows: slice = slice(None)) -> Tensor:
        """The variance ``(k, B, B)`` that each training row's latent has in a refit without it."""
        own = self.scores.loo_variance(rows).to(self.device)
        return own + self.unseen_variance(self.data.X[rows])

    def predictive_latent(self, latent: Tensor, variance: Callable[[], Tensor]) -> Tensor:
        """The latent whose plain link is the prediction. Override to integrate over the latent."""
        return latent

    def learned_features(self) -> Tensor | None:
        """The training rows ``(n, width)`` as the model has learned to see them, if it does."""
        return None

    def dispersion(self) -> Tensor:
        """The estimated factor ``(C,)`` on the noise variance, and so on every other variance."""
        return self.scores.weight.new_ones(1)

    def dispersion_without(self) -> Tensor:
        """The same, estimated without each row: ``(n, C)``."""
        return self.scores.weight.new_ones(1, 1)

    def refit_each(self, rows: Array, method: str) -> Array:
        """The prediction for each of these training rows from a real refit without it."""
        each = tqdm(rows[:, None], desc="Refitting", unit="row", delay=2, leave=False)
        return np.concatenate([self.without(row).predict(self.data.X[row], method) for row in each])

    def candidate_effects(self, X: Rows, measure: "QueryOutput", candidates: Array) -> Array:
        """Each query's output with each of these sorted training rows minus without, ``(m, N, W)``.

        A row of weight 0 in this fit is put in at the weight that ``data`` gives it, and any other
        is taken out. W is C for the latent, and else 1. What is not finite counts as 0.
        """
        raise NotImplementedError

    def own_effects(self, rows: Array, measure: "QueryOutput") -> Array:
        """The same for each row's own output, ``(N, W)``; ``measure`` holds the rows' targets."""
        raise NotImplementedError

    def effects_by_damping(
        self,
        X: Rows,
        measure: "QueryOutput",
        candidates: Array,
        dampings: tuple[int, ...],
        *,
        own: bool,
    ) -> Effects:
        """Both kinds of effect, for a trainer that ``averages_effects``.

        A family with a damping overrides this, and gives effects for each of these ``DAMPINGS``.
        Any other fills in the two methods above.
        """
        effects = self.candidate_effects(X, measure, candidates)[None]
        if not own:
            return Effects(effects, None)
        theirs = replace(measure, target=to_tensor(self.data.target[candidates], self.device))
        return Effects(effects, self.own_effects(candidates, theirs)[None])

    # What every fit gives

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

    def refit(self, weight: Array, seed: int | None = None) -> "Fit":
        """A real refit at other row weights, with all that was tuned held fixed."""
        self.data.check_unchanged()
        return self.trainer.train(weight, seed, self)

    def without(self, rows: Array, seed: int | None = None) -> "Fit":
        """A real refit without these rows."""
        weight = self.weight.copy()
        weight[rows] = 0
        return self.refit(weight, seed)

    def predict(self, X: Rows, method: str) -> Array:
        """What an estimator's ``method`` returns for validated rows."""
        return self.respond(self.latent(X), lambda: self.variance(X), method)

    def respond(self, latent: Tensor, variance: Callable[[], Tensor], method: str) -> Array:
        """What ``method`` returns for this latent; ``variance`` is computed only if needed."""
        if method != "latent":
            latent = self.predictive_latent(latent, variance)
        return self.likelihood.respond(latent, method, self.data.classes)

    @cached_property
    def scores(self) -> RowScores:
        """The linearization and each row's Newton step, on the CPU. They are made on first use."""
        found = self.linearize().scored(to_tensor(self.weight, self.device))
        if self.penalty_per_row:
            drift = self._drift(found.linearization.posterior, found, self.inputs)
            found = replace(found, drift=drift)
        scores = move(found, CPU)
        kept(scores.linearization.posterior, self.device, lambda: found.linearization.posterior)
        if not (
            scores.linearization.residual.isfinite().all() and scores.leverage.isfinite().all()
        ):
            raise ValueError(
                "The fit gave non-finite residuals or leverage, so its arithmetic overflowed. "
                "Scale X and y, or strengthen the penalty."
            )
        return scores

    @property
    def posterior(self) -> Posterior:
        """The factored ``H``, on the device."""
        return resident(self.scores.linearization.posterior, self.device)

    @property
    def leverage(self) -> Array:
        """``(n,)``; the mean over a regressor's targets."""
        return to_numpy((self.scores.leverage / self._n_averaged).clamp(min=0))

    @property
    def curvature_trace(self) -> Array:
        """``lambda_``, ``(n,)``; the mean over a regressor's targets."""
        return to_numpy(self.scores.curvature_trace / self._n_averaged)

    @property
    def _n_averaged(self) -> int:
        return 1 if self.likelihood.classifies else self.scores.steps.shape[1]

    @property
    def unreliable(self) -> Array:
        """The rows whose leave-one-out step is too long to trust, or spoiled by rounding."""
        scores = self.scores
        long = not self.quadratic and self.likelihood.step_length(scores.shift) > RELIABLE_STEP
        return to_numpy(scores.imprecise | long)

    def memorability(self, criterion: str) -> Array:
        """One of ``CRITERIA`` for each training row."""
        check_option("criterion", criterion, CRITERIA)
        scores = self.scores
        if criterion == "residual":
            return to_numpy(torch.linalg.vector_norm(scores.linearization.residual, dim=1))
        if criterion == "leverage":
            return self.leverage
        if criterion == "loo_loss":
            self.warn_if_undefined()
            target, loss = to_tensor(self.data.target, CPU), self.likelihood.loss
            own = loss(scores.linearization.latent, target)
            return to_numpy(loss(scores.loo_latent, target) - own)
        values = self.curvature_trace
        if np.ptp(values) <= 1e-12 * values.max():
            warnings.warn(
                "lambda is constant over the rows, as it always is under a Gaussian likelihood, "
                "so it ranks nothing. Use criterion='leverage' or 'residual'.",
                UnreliableScoresWarning,
                stacklevel=3,
            )
        return values

    def warn_if_undefined(self) -> None:
        """Name the rows of leverage 1."""
        undefined = to_numpy(self.scores.undefined)
        if undefined.any():
            warnings.warn(
                f"Leverage is 1 for {name_rows(undefined)}: no other row determines the fit "
                "there, so leave-one-out values and influence are undefined (NaN). Strengthen "
                "the penalty, or use loo_predict(refine=True) for real refits.",
                UnreliableScoresWarning,
                stacklevel=4,
            )
