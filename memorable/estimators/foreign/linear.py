"""Adopting a fitted scikit-learn linear model.

Its objective is solved again, to the true optimum, and every effect is taken there. The
coefficients that predict stay the user's.
"""

import warnings
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning

from memorable.devices import Array, to_numpy, to_tensor
from memorable.estimators.foreign import objectives, wrapped
from memorable.estimators.foreign.adoption import Adoption, Kind
from memorable.estimators.foreign.linear_trainer import AveragedLoss, PenalisedIntercept
from memorable.estimators.linear import LinearModel
from memorable.estimators.refit import Params, refit
from memorable.families.linear.trainer import LinearFit, LinearTrainer
from memorable.fit import HasPosterior
from memorable.rows import Matrix, count_rows

# A model has stopped short if its latents miss the optimum's by this share of their spread.
_STOPPED_SHORT = 0.05
# Within this share it counts as being at the optimum.
_CONVERGED = 0.01
# Rows are the fitted ones if the model's objective exceeds the optimum's by no more than this share
# of what the loss of a typical row would add, plus this many times the excess of a fresh fit.
_SHARE_OF_A_ROW, _TIMES_A_REFIT = 1e-3, 10
# Two runs of a solver on the same rows end no further apart than this, however short they stop.
_ALIKE = 0.5


@dataclass(frozen=True)
class Solved:
    """The optimum of a model's objective, and our estimator that is yet to keep it."""

    model: LinearModel
    optimum: LinearFit

    @classmethod
    def of(cls, fitted: Any, X: Any, y: Any, weight: Array | None) -> "Solved":
        """Read the objective and minimise it."""
        total = count_rows(X) if weight is None else weight.sum()
        objective = objectives.read_objective(fitted, float(total))
        model = objective.model
        model.device_ = str(model._check_setup())
        trainer = cast(LinearTrainer, model._tune(*model._read(X, y, weight)))
        if objective.intercept_norm:
            trainer = PenalisedIntercept(**vars(trainer), intercept_norm=objective.intercept_norm)
        if objective.penalty_per_weight:
            trainer = AveragedLoss(**vars(trainer), penalty_per_weight=objective.penalty_per_weight)
        return cls(model, trainer.train(trainer.data.weight))

    def rows(self, X: Any) -> Matrix:
        """Queries as the optimum takes them."""
        return self.model._form.queries(self.model, X)

    def at(self, fitted: Any) -> LinearFit:
        """The fit, predicting with this model's coefficients."""
        coef, intercept = self.optimum.coef, np.zeros_like(self.optimum.intercept)
        given = fitted.coef_.toarray() if hasattr(fitted.coef_, "toarray") else fitted.coef_
        if given.size != coef.size:
            raise ValueError(
                f"These are not the rows that the estimator was fitted on: X and y call for "
                f"coefficients of shape {coef.shape}, and it has {given.shape}."
            )
        given = np.array(given, dtype=float).reshape(coef.shape)
        return replace(
            self.optimum, coef=given, intercept=intercept + fitted.intercept_, given=True
        )

    def excess(self, fit: LinearFit) -> float:
        """How far a fit's objective is above the optimum's, beyond rounding."""
        best = _objective(self.optimum)
        return max(0.0, _objective(fit) - best - 1e-12 * abs(best))


def _distance(fit: HasPosterior, other: HasPosterior) -> float:
    """How far a fit's latents are from another's, over the spread of those."""
    own, best = fit.latent(fit.rows), other.latent(fit.rows)
    gap, weight = own - best, to_tensor(fit.weight, fit.device)
    if fit.likelihood.competing:
        gap = gap - gap.mean(1, keepdim=True)
    spread = weight @ (best - weight @ best / weight.sum()).square().sum(1)
    size = weight @ best.square().sum(1)  # a constant latent has no spread
    return float((weight @ gap.square().sum(1) / (spread + 1e-12 * size)).sqrt().nan_to_num())


def _objective(fit: LinearFit) -> float:
    target, weight = (to_tensor(each, fit.device) for each in (fit.data.target, fit.weight))
    loss = weight @ fit.likelihood.deviance(fit.latent(fit.rows), target)
    squares = np.square(fit.coef).sum()
    squares += getattr(fit.trainer, "intercept_norm", 0) * np.square(fit.intercept).sum()
    return float(loss + fit.trainer.delta * squares) / 2


def _slope(fit: LinearFit) -> float:
    """The largest entry of the objective's gradient in the coefficients, per unit of weight."""
    residual = fit.likelihood.residual(fit.latent(fit.rows), to_tensor(fit.data.target, fit.device))
    pull = cast(Matrix, fit.rows).T @ (fit.weight[:, None] * to_numpy(residual))
    return float(np.abs(pull.T - fit.trainer.delta * fit.coef).max() / fit.weight.sum())


def adopt(fitted: Any, X: Any, y: Any, weight: Array | None, params: Params) -> Adoption:
    """Our estimator for the same objective, with the user's coefficients."""
    solved = Solved.of(fitted, X, y, weight)
    fit, name = solved.at(fitted), type(fitted).__name__
    solved.model._keep(fit)

    def mismatch() -> str | None:
        scores, excess = fit.scores, solved.excess(fit)
        gains = (scores.pull(slice(None)).flatten(1) * scores.shift).sum(1)[scores.weight > 0] / 2
        allowed = _SHARE_OF_A_ROW * float(gains.nanmean().nan_to_num())
        if excess <= allowed or _distance(fit, solved.optimum) < 1e-6:
            return None
        # Only the solver itself can say how far short it stops on these rows.
        template = clone(fitted).set_params(**objectives.chosen_penalty(fitted))
        with warnings.catch_warnings(action="ignore"):
            again = solved.at(refit(template, X, y, weight, 0, keep_seeds=True))
        alike = _distance(fit, again) < _ALIKE
        if getattr(fitted, "solver", None) == "lbfgs" and np.max(fitted.n_iter_) < fitted.max_iter:
            # With many rows it stops further short than other rows would take it. Its own rule,
            # that the slope is under tol, still tells them apart.
            alike &= _slope(again) > fitted.tol or _slope(fit) <= 2 * fitted.tol
        if alike and excess <= allowed + _TIMES_A_REFIT * solved.excess(again):
            return None
        return "its coefficients are not those that they give"

    distance, caution = _distance(fit, solved.optimum), None
    if (
        distance > _STOPPED_SHORT
        and getattr(fitted, "rank_", np.inf) < fit.coef.shape[1]
        and not mismatch()
    ):
        why = "columns of such different scales that its solver ignores some"
        return wrapped.adopt(fitted, X, y, weight, params, why)
    if distance > _STOPPED_SHORT:
        caution = ConvergenceWarning(
            f"This {name} stopped short of its optimum: its outputs are off by {distance:.0%} of "
            "their spread. Its predictions are kept, but every score and effect is that of the "
            "optimum. Scale X, raise max_iter or lower tol, and fit it again."
        )
    return Adoption(solved.model, mismatch, caution, lambda: distance <= _CONVERGED)


def refits_alike(fitted: Any, fit: Any) -> bool:
    """Whether clones end at our optimum on any rows, and are read as our fits are."""
    same = objectives.solves_one_problem(fitted) and objectives.keeps_its_objective(fitted)
    read_alike = fit.likelihood.quadratic != fit.likelihood.classifies
    stacks = fit.trainer.form == "exact" or not fit.likelihood.quadratic
    return same and read_alike and stacks and _distance(fit, fit.refit(fit.weight)) <= _CONVERGED


LINEAR = Kind(objectives.is_linear, objectives.obstacle, adopt, HasPosterior, refits_alike)
