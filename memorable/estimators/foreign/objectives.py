"""The objective that each of scikit-learn's linear models really minimises."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn import linear_model as sk

from memorable.estimators.foreign.adoption import unknown_setting
from memorable.estimators.foreign.ridge_classifier import RidgeOnLabels
from memorable.estimators.glm import MemorableGLM
from memorable.estimators.linear import LinearModel
from memorable.estimators.logistic import MemorableLogistic
from memorable.estimators.ridge import MemorableRidge

# A subclass may fit in another way, so only these classes themselves count.
_RIDGES = (sk.LinearRegression, sk.Ridge, sk.RidgeCV)
_RIDGE_CLASSIFIERS = (sk.RidgeClassifier, sk.RidgeClassifierCV)
_LOGISTICS = (sk.LogisticRegression, sk.LogisticRegressionCV)
_POWERS = {sk.PoissonRegressor: 1, sk.GammaRegressor: 2, sk.TweedieRegressor: None}
# The settings that are read, or that only say how the optimum is found or the penalty chosen.
_NAMES = """
    C Cs alpha alphas class_weight fit_intercept intercept_scaling l1_ratio l1_ratios link
    multi_class penalty power refit copy_X cv dual gcv_mode max_iter n_jobs random_state scoring
    solver store_cv_results store_cv_values tol use_legacy_attributes verbose warm_start
"""
_KNOWN = frozenset(_NAMES.split())


@dataclass(frozen=True)
class Equivalent:
    """Our unfitted estimator with the same optimum, and what its parameters cannot say."""

    model: LinearModel
    #: The penalty on the intercept, over that on a coefficient.
    intercept_norm: float = 0.0
    #: For a loss that is averaged over the rows: the penalty for each unit of sample weight.
    penalty_per_weight: float = 0.0


def is_linear(model: Any) -> bool:
    """Whether this is one of the known classes, whatever its parameters."""
    return type(model) in (*_RIDGES, *_RIDGE_CLASSIFIERS, *_LOGISTICS, *_POWERS)


def is_ridge(model: Any) -> bool:
    """Whether its loss is a sum of squares, so that all its outputs share one Hessian."""
    return type(model) in (*_RIDGES, *_RIDGE_CLASSIFIERS)


def obstacle(model: Any) -> str | None:
    """The setting that leaves a linear model with no formula, if there is one."""
    params = model.get_params(deep=False)
    if unknown := unknown_setting(model, _KNOWN):
        return unknown
    if len(np.unique(params.get("alpha", 0))) > 1:
        return "an alpha for each target"
    if type(model) in _LOGISTICS:
        return _logistic_obstacle(model, params)
    if type(model) in _POWERS:
        power, link = _power(model), params.get("link", "auto")
        if not (power == 0 or 1 <= power <= 2) or link == ("identity" if power else "log"):
            return f"power={power!r} and link={link!r}"
    return None


def _logistic_obstacle(model: Any, params: dict[str, Any]) -> str | None:
    if _penalty(model) not in ("l2", None):
        return "an L1 penalty"
    if not params.get("refit", True):
        return "refit=False"
    style, several = params.get("multi_class"), len(getattr(model, "classes_", ())) > 2
    if several and (style == "ovr" or model.solver == "liblinear"):
        return "one model for each class"
    return (
        "multi_class='multinomial' for two classes"
        if style == "multinomial" and not several
        else None
    )


def _penalty(model: Any) -> str | None:
    """Up to scikit-learn 1.7 ``penalty`` names it. After that, ``l1_ratio`` does."""
    penalty = getattr(model, "penalty", "deprecated")
    if penalty not in ("deprecated", "elasticnet"):
        return None if penalty is None else str(penalty)
    if getattr(model, "C", None) == math.inf:
        return None
    ratios = model.l1_ratio if hasattr(model, "C") else getattr(model, "l1_ratio_", model.l1_ratios)
    mixed = not isinstance(ratios, str) and np.any(ratios)
    return "elasticnet" if mixed else "l2"


def _power(model: Any) -> float:
    return float(_POWERS[type(model)] or model.power)


def solves_one_problem(model: Any) -> bool:
    """Whether this is a bare linear model, whose fit on given rows has no randomness."""
    if not is_linear(model) or hasattr(model, "cv") or getattr(model, "dual", False):
        return False
    return getattr(model, "solver", None) not in ("sag", "saga")


def keeps_its_objective(model: Any) -> bool:
    """Whether its penalty and its class weights are the same on any rows."""
    averaged = type(model) in _POWERS and model.alpha > 0
    return not averaged and getattr(model, "class_weight", None) != "balanced"


def chosen_penalty(model: Any) -> dict[str, Any]:
    """The parameters that hold a fitted ``...CV`` model to the penalty that it chose."""
    if hasattr(model, "C_"):
        return {"Cs": np.ravel(model.C_)[:1].tolist()}
    return {"alphas": [model.alpha_]} if hasattr(model, "alpha_") else {}


def read_objective(model: Any, total_weight: float) -> Equivalent:
    """The objective of a fitted model whose sample weights have this sum."""
    kind, intercept = type(model), bool(model.fit_intercept)
    if kind in _LOGISTICS:
        C = float(np.ravel(model.C_ if hasattr(model, "Cs") else model.C)[0])
        C = math.inf if _penalty(model) is None else C
        ours = MemorableLogistic(C, fit_intercept=intercept, class_weight=model.class_weight)
        # liblinear's intercept is the coefficient of a column that holds intercept_scaling.
        penalised = intercept and model.solver == "liblinear"
        return Equivalent(ours, model.intercept_scaling**-2.0 if penalised else 0.0)
    alpha = float(np.ravel(getattr(model, "alpha_", getattr(model, "alpha", 0)))[0])
    if kind in _RIDGES:
        return Equivalent(MemorableRidge(alpha, fit_intercept=intercept))
    if kind in _RIDGE_CLASSIFIERS:
        weights = model.class_weight
        return Equivalent(RidgeOnLabels(alpha, fit_intercept=intercept, class_weight=weights))
    power, delta = _power(model), alpha * total_weight
    if power == 0:
        return Equivalent(MemorableRidge(delta, fit_intercept=intercept), 0.0, alpha)
    named: dict[str, Any] = {"likelihood": {1.0: "poisson", 2.0: "gamma"}.get(power, "tweedie")}
    named |= {"power": power} if 1 < power < 2 else {}
    return Equivalent(MemorableGLM(delta, fit_intercept=intercept, **named), 0.0, alpha)
