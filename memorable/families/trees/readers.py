"""Which estimators are tree ensembles that can be read. No library is imported to find out."""

from typing import Any

from memorable.families.trees import boosters
from memorable.families.trees.boosting import Boosting
from memorable.families.trees.ensemble import Ensemble, Rowset
from memorable.families.trees.forest import Forest
from memorable.families.trees.settings import library

# A subclass may fit in another way, so a class counts only under its own name and package.
_FORESTS = ("sklearn.RandomForest", "sklearn.ExtraTrees")
_BOOSTERS: dict[str, type[boosters.Booster]] = {
    "sklearn.GradientBoosting": boosters.GradientBoosting,
    "sklearn.HistGradientBoosting": boosters.HistGradientBoosting,
    "lightgbm.LGBM": boosters.LightGBM,
    "xgboost.XGB": boosters.XGBoost,
}


def _name(model: Any) -> str:
    name = type(model).__name__.removesuffix("Classifier").removesuffix("Regressor")
    return f"{library(model)}.{name}"


def is_ensemble(model: Any) -> bool:
    """Whether this is one of the known classes, whatever its parameters."""
    return _name(model) in (*_FORESTS, *_BOOSTERS)


def read_ensemble(model: Any, rows: Rowset, log_floor: float | None) -> Ensemble:
    """Read a fitted ensemble.

    ``log_floor`` is ``None`` unless the latent is read from probabilities. Then it is the logarithm
    of what a probability of 0 counts as.
    """
    if _name(model) in _FORESTS:
        return Forest(model, rows, log_floor)
    return Boosting(_BOOSTERS[_name(model)](model), rows, normalized=log_floor is not None)
