"""The two ways in which scikit-learn's linear objectives differ from ours."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from memorable.codec import stored
from memorable.devices import Array, to_tensor
from memorable.families.linear.conditioning import Moments
from memorable.families.linear.objective import Objective
from memorable.families.linear.trainer import LinearFit, LinearTrainer
from memorable.fit import Fit, NotStackableError, Stack, StackPlan
from memorable.fit.scores import RowScores
from memorable.posterior.base import project
from memorable.posterior.classwise import gram_diagonals
from memorable.rows import Rows


@stored("foreign.penalised_intercept")
@dataclass(frozen=True, eq=False)
class PenalisedIntercept(LinearTrainer):
    """liblinear's objective, which adds ``delta * intercept_norm * intercept^2 / 2``."""

    intercept_norm: float

    def coordinates(self, weight: Array) -> tuple[Objective, Tensor]:
        # Such an intercept cannot absorb a centring, so it joins coordinates that have none.
        design = LinearTrainer.coordinates(replace(self, intercept=False), weight)[0].design
        norms = torch.cat([design.norms, design.norms.new_full((1,), self.intercept_norm)])
        design, scale = replace(design, intercept=True, norms=norms), to_tensor(weight, self.device)
        if self.form == "diag":
            gram = gram_diagonals(design(self.data.X), scale[:, None])[0]
        else:
            gram = Moments.of(design, self.data.X, scale, scale[:, None]).gram
        return self.objective(design, weight), gram


@stored("foreign.averaged_loss")
@dataclass(frozen=True, eq=False)
class AveragedLoss(LinearTrainer):
    """The GLMs' objective. Their loss is a mean, so ``delta`` follows the total weight."""

    penalty_per_weight: float

    def train(self, weight: Array, seed: int | None = None, near: Any = None) -> "AveragedFit":
        scaled = replace(self, delta=self.penalty_per_weight * float(weight.sum()))
        return AveragedFit(**vars(LinearTrainer.train(scaled, weight, seed, near)))

    def stack(self, plan: StackPlan) -> Stack:
        raise NotStackableError("The penalty of a scikit-learn GLM differs between subsets.")


@stored("foreign.drifting_scores")
@dataclass(frozen=True)
class DriftingScores(RowScores):
    """The scores of rows whose removal also moves the penalty."""

    #: ``Fit.drift`` at the training rows.
    drift: Tensor

    @property
    def loo_latent(self) -> Tensor:
        return super().loo_latent - self.weight[:, None] * self.drift


@stored("foreign.averaged_fit")
@dataclass(frozen=True, eq=False)
class AveragedFit(LinearFit):
    """A row that leaves takes its share of the penalty with it."""

    trainer: AveragedLoss

    @cached_property
    def scores(self) -> RowScores:
        plain = LinearFit(self.trainer, self.weight, self.coef, self.intercept, self.optimum)
        return DriftingScores(**vars(plain.scores), drift=_drift(plain, self.rows).cpu())

    def drift(self, X: Rows) -> Tensor:
        return _drift(self, X)

    def effects(self, X: Rows, along: Tensor | None = None) -> Tensor:
        weight = to_tensor(self.weight[:, None], self.device)
        return super().effects(X, along) + weight * project(self.drift(X)[:, None], along)

    def refit_each(self, rows: Array, method: str) -> Array:
        return Fit.refit_each(self, rows, method)


def _drift(fit: LinearFit, X: Rows) -> Tensor:
    """At the optimum the penalty balances all the rows' pulls, so a unit of it is their mean."""
    pull = fit.scores.pull(slice(None)).to(fit.device)
    return -fit.posterior.total_effect(X, fit.rows, pull) / float(fit.weight.sum())
