"""A fit with a Gaussian posterior, from which all its scores and effects follow."""

import warnings
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Self, cast

import numpy as np
import torch
from torch import Tensor

from memorable.devices import CPU, Array, kept, move, resident, to_numpy, to_tensor
from memorable.exceptions import UnreliableScoresWarning, name_rows
from memorable.fit.data import Data
from memorable.fit.fit import CRITERIA, HasEffects, HasScores
from memorable.fit.scores import Linearization, RowScores
from memorable.posterior.base import Posterior, project
from memorable.rows import Rows
from memorable.validation import check_option

#: A Newton step is unreliable past this length, as the likelihood's ``step_length`` measures it.
RELIABLE_STEP = 1.0


class HasPosterior(HasScores, HasEffects):
    """A family supplies ``latent`` and ``linearize``."""

    wanted = (
        "leverage and leave-one-out predictions",
        "this package's estimators, scikit-learn's linear models and GLMs with an L2 penalty or "
        "none, and skorch nets",
    )

    @abstractmethod
    def linearize(self) -> Linearization:
        """The fit as the formulas see it. Callers use ``scores``, which keeps the result."""

    # Where a model differs from a plain one with a penalty, its family overrides these.

    @property
    def converged(self) -> bool:
        """Whether its solver got as far as it was meant to."""
        return True

    @property
    def quadratic(self) -> bool:
        """Whether the objective is quadratic, so that a Newton step of any length is exact."""
        return self.likelihood.quadratic

    @property
    def inputs(self) -> Rows:
        """``rows``, only to pass to ``latent`` or the posterior. They may be on the device."""
        return self.rows

    @property
    def penalty_per_row(self) -> float:
        """The share of the penalty that grows with the total weight, as beside a mean loss."""
        return 0.0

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

    def refit_on(self, data: Data) -> Self:
        """A real refit on the same rows and more, with all that was tuned held fixed."""
        return cast(Self, replace(self.trainer, data=data).train(data.weight, None, self))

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

    def dispersion(self) -> Tensor:
        """The estimated factor ``(C,)`` on the noise variance, and so on every other variance."""
        return self.scores.weight.new_ones(1)

    def dispersion_without(self) -> Tensor:
        """The same, estimated without each row: ``(n, C)``."""
        return self.scores.weight.new_ones(1, 1)

    # What follows from the posterior

    def effects(self, X: Rows, along: Tensor | None = None) -> Tensor:
        found = self.posterior.effects(X, self.inputs, self.scores.steps.to(self.device), along)
        if isinstance(drift := self.drift(X), Tensor):
            found += to_tensor(self.weight[:, None], self.device) * project(drift[:, None], along)
        return found

    def total_effects(self, X: Rows, along: Tensor) -> Array:
        # inv(H) is symmetric, so the queries can push on the training rows, all at once.
        steps = self.scores.steps
        pushed = self.posterior.total_effect(self.rows, X, along.reshape(-1, *steps.shape[1:]))
        drift = float((along * self.drift(X)).sum())
        return np.asarray(to_numpy((pushed.cpu() * steps.flatten(1)).sum(1)) + drift * self.weight)

    @property
    def narrow(self) -> bool:
        return self.scores.narrow

    @property
    def criteria(self) -> tuple[str, ...]:
        return CRITERIA

    def drift(self, X: Rows) -> Tensor | float:
        """A further fall ``(m, C)`` in the latent for each unit of weight that is removed."""
        return self.penalty_per_row and self._drift(self.posterior, self.scores, X)

    def _drift(self, posterior: Posterior, scores: RowScores, X: Rows) -> Tensor:
        # At the optimum the penalty balances all the rows' pulls, so a unit of it is their mean.
        pulled = posterior.total_effect(X, self.inputs, scores.pull(slice(None)).to(self.device))
        return -pulled * (self.penalty_per_row / float(self.weight.sum()))

    def predict(self, X: Rows, method: str) -> Array:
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
        check_option("criterion", criterion, CRITERIA)
        scores = self.scores
        if criterion == "residual":
            return to_numpy(torch.linalg.vector_norm(scores.linearization.residual, dim=1))
        if criterion == "leverage":
            return self.leverage
        if criterion == "loo_loss":
            self.warn_if_doubtful()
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

    def warn_if_doubtful(self) -> None:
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
