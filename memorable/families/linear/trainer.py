"""One trainer for the linear models of every likelihood, and its fit."""

import warnings
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import torch
from sklearn.exceptions import ConvergenceWarning
from torch import Tensor

from memorable.codec import stored
from memorable.devices import CPU, Array, move, resident, to_numpy, to_tensor
from memorable.exceptions import UnreliableScoresWarning
from memorable.families.linear.closed_form import solve_directly, without_cancellation
from memorable.families.linear.conditioning import accurate_moments, centred_design
from memorable.families.linear.descent_stack import DescentStack, Retrainer
from memorable.families.linear.design import Design, raw_features, squared_lengths
from memorable.families.linear.direct_stack import DirectStack
from memorable.families.linear.dispersion import dispersion, dispersion_without
from memorable.families.linear.newton import Optimum, solve
from memorable.families.linear.objective import Objective
from memorable.fit import (
    HasPosterior,
    Linearization,
    NotStackableError,
    Stack,
    StackPlan,
    Stacks,
)
from memorable.posterior.classwise import gram_diagonals
from memorable.posterior.inversion import stable_inverse
from memorable.rows import Matrix

# The relative error of inv(H) past which a fit warns.
_TOLERABLE_ERROR = 1e-4
# A coefficient is determined if less than this share of its direction lies outside the rows' span.
_IDENTIFIED = 1e-12
# A part of a row that is this small, beside the whole, is rounding error.
_ROUNDING = 1e-12


@stored("linear.trainer")
@dataclass(frozen=True, eq=False)
class LinearTrainer(Stacks):
    """Minimises ``sum_i s_i loss_i + delta |coef|^2 / 2``; an intercept is not penalised."""

    delta: float
    intercept: bool
    #: "exact", "classwise" or "diag"
    form: str
    tol: float
    max_iter: int

    def train(self, weight: Array, seed: int | None = None, near: Any = None) -> "LinearFit":
        X, likelihood = self.data.X, self.likelihood
        contrasts, offset = self._free_outputs(weight)
        if not (weight.any() and contrasts.size):
            return LinearFit(self, weight, np.zeros((len(offset), X.shape[1])), offset, None)
        scale = to_tensor(weight, self.device)
        if likelihood.quadratic and self.form == "exact":
            # Centring y too keeps a large mean from leaking into the slopes through rounding.
            target = to_tensor(self.data.target, self.device)
            level = likelihood.level(target, scale) * self.intercept
            moments = accurate_moments(X, scale, target - level, self.delta, self.intercept)
            optimum = solve_directly(moments, self.delta, level)
        elif near is not None and near.data is self.data and near.can_start(weight):
            optimum = self._solve_warm(resident(near.solution, self.device), weight)
            self._warn_if_untrusted(optimum)
        else:
            optimum = self.solve_cold(*self.coordinates(weight), scale)
            self._warn_if_untrusted(optimum)
        weights = to_tensor(contrasts, self.device) @ optimum.weights[0]
        coef, intercept = map(to_numpy, optimum.design.coefficients(weights))
        return LinearFit(self, weight, coef.copy(), intercept + offset, move(optimum, CPU))

    def stack(self, plan: StackPlan) -> Stack:
        if not self.likelihood.quadratic:
            return DescentStack(plan, cast(LinearFit, plan.centre).retrainer(plan.device))
        if self.form != "exact":
            raise NotStackableError("Stacked ridge needs hessian='exact'.")
        return DirectStack(plan, cast(LinearFit, plan.fit).solution.design, self.delta)

    def objective(self, design: Design, weight: Array, *, many_passes: bool = True) -> Objective:
        """The problem at these weights, in the coordinates of ``design`` and on its device."""
        X, device = self.data.X, design.mean.device
        contrasts, offset = (to_tensor(each, device) for each in self._free_outputs(weight))
        target = to_tensor(np.asfortranarray(self.data.target), device)
        features = design(X)
        if many_passes and (design.anchors is not None or isinstance(X, np.ndarray)):
            features = features.resident()
        return Objective(design, features, self.likelihood, target, self.delta, contrasts, offset)

    def coordinates(self, weight: Array) -> tuple[Objective, Tensor]:
        """The problem in well-conditioned coordinates, and their Gram matrix or its diagonal."""
        X, scale = self.data.X, to_tensor(weight, self.device)
        if self.form != "diag":
            moments = accurate_moments(X, scale, scale[:, None], self.delta, self.intercept)
            design, gram = moments.design, moments.gram
        elif self.delta == 0:
            raise ValueError(
                "hessian='diag', which 'auto' takes for a problem this large, needs a penalty. "
                "Add one, or use hessian='exact'."
            )
        else:
            design = centred_design(X, scale, self.intercept, stay_sparse=True)
            gram = gram_diagonals(design(X), scale[:, None])[0]
        return self.objective(design, weight), gram

    def solve_cold(self, objective: Objective, gram: Tensor, weight: Tensor) -> Optimum:
        """Start from a constant latent. There, ``H`` is about the Gram matrix, scaled."""
        level, bend = objective.constant(weight)
        if gram.ndim == 1:
            inverse = 1 / (bend * gram + objective.penalty)
        else:
            inverse, _ = stable_inverse(bend * gram + torch.diag(objective.penalty))

        def precondition(slope: Tensor) -> Tensor:
            return slope * inverse if gram.ndim == 1 else slope @ inverse

        start = gram.new_zeros(1, len(level), len(gram))
        if self.intercept:
            start[0, :, -1] = level
        elif gram.ndim == 2 and level.any():  # the nearest that the features come to a constant
            ones = objective.features.transposed_times(weight[:, None]).T
            start[0] = precondition(bend * level[:, None] * ones)
        return solve(objective, self.form, weight, start, precondition, self.tol, self.max_iter)

    def _solve_warm(self, near: Optimum, weight: Array) -> Optimum:
        objective, scale = self.objective(near.design, weight), to_tensor(weight, self.device)
        precondition = objective.preconditioner(near.posterior)
        return solve(
            objective, self.form, scale, near.weights, precondition, self.tol, self.max_iter
        )

    def _free_outputs(self, weight: Array) -> tuple[Array, Array]:
        # Without an intercept, the penalty gives even an absent outcome a finite optimum.
        target, held = self.data.target, not self.intercept and self.delta > 0
        seen = self.likelihood.seen(weight, target) | held
        return self.likelihood.free_outputs(seen, target.shape[1])

    def _warn_if_untrusted(self, optimum: Optimum) -> None:
        if optimum.status == "separable":
            warnings.warn(
                "Some classes, or some targets of 0, are separable from the other rows. With no "
                "penalty the fit then has no optimum, and the scores of the separated rows are "
                "unreliable. Use a finite C, or a positive alpha.",
                ConvergenceWarning,
                stacklevel=5,
            )
        elif optimum.status == "max_iter":
            remedy = "Scale X" if self.likelihood.quadratic else "Raise max_iter"
            warnings.warn(
                f"The fit stopped after {optimum.n_steps} steps, with outputs still moving by "
                f"{optimum.leftover:.1e} of their size. That can exceed one row's effect, so the "
                f"scores are unreliable. {remedy}, or strengthen the penalty.",
                ConvergenceWarning,
                stacklevel=5,
            )
        elif optimum.error > _TOLERABLE_ERROR:
            warnings.warn(
                "The outputs are so saturated that the Hessian is singular up to rounding, and "
                "the scores are unreliable. Strengthen the penalty.",
                UnreliableScoresWarning,
                stacklevel=5,
            )


@stored("linear.fit")
@dataclass(frozen=True, eq=False)
class LinearFit(HasPosterior):
    """A model whose latent is ``X @ coef.T + intercept``."""

    trainer: LinearTrainer
    #: ``(C, d)`` and ``(C,)``
    coef: Array
    intercept: Array
    #: ``None`` if too few rows or classes have weight for there to be one.
    optimum: Optimum | None
    #: Whether ``coef`` and ``intercept`` are another solver's, and so only near the optimum.
    given: bool = False

    @property
    def adopted(self) -> bool:
        return self.given

    @property
    def solution(self) -> Optimum:
        """The optimum, which there must be."""
        if self.optimum is None:
            raise ValueError("Too few rows or classes have positive weight to fit a model.")
        return self.optimum

    @property
    def converged(self) -> bool:
        return self.optimum is None or self.optimum.status != "max_iter"

    @property
    def unidentified(self) -> Array:
        """Which coefficients could be changed at no cost, ``(d,)``."""
        design, d = self.solution.design, self.coef.shape[1]
        if self.trainer.delta > 0 or len(design.norms) - design.intercept == d:
            return np.zeros(d, dtype=bool)
        return to_numpy(design.omitted_by_coefficient()[1:] > _IDENTIFIED)

    def can_start(self, weight: Array) -> bool:
        """Whether this fit's coordinates and optimum suit a fit at ``weight``, as at a centre."""
        solved = self.optimum is not None and self.optimum.status == "converged"
        return solved and bool(((weight <= self.weight) & (self.weight <= 16 * weight)).all())

    def latent(self, X: Matrix) -> Tensor:
        coef, intercept = (to_tensor(each, self.device) for each in (self.coef, self.intercept))
        return raw_features(X, self.device).times(coef.T) + intercept

    def linearize(self) -> Linearization:
        optimum, weight = resident(self.solution, self.device), to_tensor(self.weight, self.device)
        objective = self.trainer.objective(optimum.design, self.weight, many_passes=False)
        fit = objective.linearize(optimum.posterior, optimum.weights, weight)
        return without_cancellation(fit, objective, weight) if self.quadratic else fit

    def unseen_variance(self, X: Matrix) -> Tensor | float:
        delta, size = self.trainer.delta, self.scores.steps.shape[1]
        if delta == 0:
            return 0.0
        omitted = resident(self.solution, self.device).design.omitted(X)[:, None, None]
        return omitted * torch.eye(size, dtype=omitted.dtype, device=omitted.device) / delta

    def shared_variance(self, X: Matrix) -> Tensor | float:
        delta, size = self.trainer.delta, self.scores.steps.shape[1]
        if delta == 0 or not self.likelihood.competing or self.trainer.form != "exact":
            return 0.0
        design = resident(self.solution, self.device).design
        return (squared_lengths(X, 0 * design.mean) - design.omitted(X))[:, None] / (size * delta)

    def unspanned(self, X: Matrix) -> Array:
        design = resident(self.solution, self.device).design
        if design.basis is None:
            return super().unspanned(X)
        # Where the omitted part is a difference of squares, it keeps only half the digits.
        rounding = _ROUNDING if design.null is None else _ROUNDING**2
        return to_numpy(design.omitted(X) > rounding * squared_lengths(X, design.mean))

    def dispersion(self) -> Tensor:
        return dispersion(self) if self.likelihood.free_dispersion else super().dispersion()

    def dispersion_without(self) -> Tensor:
        if not self.likelihood.free_dispersion:
            return super().dispersion_without()
        design = self.solution.design
        penalty = self.trainer.delta * design.norms
        return dispersion_without(self, design(self.rows), penalty, self.solution.weights[0])

    def refit_each(self, rows: Array, method: str) -> Array:
        if self.quadratic:
            return super().refit_each(rows, method)
        latent = self.retrainer(self.device).without_each(rows)
        return self.respond(latent, latent.clone, method)

    def retrainer(self, device: torch.device) -> Retrainer:
        """What solves the problem at other weights, from this fit and its one factor."""
        trainer, optimum = self.trainer, resident(self.solution, device)
        objective = trainer.objective(optimum.design, self.weight)
        return Retrainer(self, objective, optimum, trainer.max_iter)
