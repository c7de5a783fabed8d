"""The two ways in which scikit-learn's linear objectives differ from ours."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from memorable.codec import stored
from memorable.devices import Array, to_tensor
from memorable.families.linear.conditioning import Moments
from memorable.families.linear.objective import Objective
from memorable.families.linear.trainer import LinearFit, LinearTrainer
from memorable.fit import HasPosterior, NotStackableError, Stack, StackPlan
from memorable.posterior.classwise import gram_diagonals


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


@stored("foreign.averaged_fit")
@dataclass(frozen=True, eq=False)
class AveragedFit(LinearFit):
    """A row that leaves takes its share of the penalty with it."""

    trainer: AveragedLoss

    @property
    def penalty_per_row(self) -> float:
        return 1.0

    def refit_each(self, rows: Array, method: str) -> Array:
        return HasPosterior.refit_each(self, rows, method)
