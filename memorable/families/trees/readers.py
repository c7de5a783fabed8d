"""Which estimators are tree ensembles that can be read. No library is imported to find out."""

from typing import Any

from memorable.families.trees import boosters
from memorable.families.trees.boosting import Boosting
from memorable.families.trees.ensemble import Ensemble, Rowset
from memorable.families.trees.forest import Forest

# A subclass may fit in another way, so a class counts only under its own name and package.
_FORESTS = ("sklearn.RandomForest", "sklearn.ExtraTrees")
_BOOSTERS: dict[str, type[boosters.Booster]] = {
    "sklearn.GradientBoosting": boosters.GradientBoosting,
    "sklearn.HistGradientBoosting": boosters.HistGradientBoosting,
    "lightgbm.LGBM": boosters.LightGBM,
    "xgboost.XGB": boosters.XGBoost,
}
_MEANS = {"criterion": ("gini", "entropy", "log_loss", "squared_error", "friedman_mse", "poisson")}


def _name(model: Any) -> str:
    name = type(model).__name__.removesuffix("Classifier").removesuffix("Regressor")
    return f"{type(model).__module__.partition('.')[0]}.{name}"


def is_ensemble(model: Any) -> bool:
    """Whether this is one of the known classes, whatever its parameters."""
    return _name(model) in (*_FORESTS, *_BOOSTERS)


def obstacle(model: Any) -> str | None:
    """The parameter of an ensemble that leaves it with no formula, if there is one."""
    params, name = model.get_params(deep=False), _name(model)
    for key, values in (_MEANS if name in _FORESTS else _BOOSTERS[name].supported).items():
        if params.get(key) not in values:
            return f"{key}={params[key]!r}"
    return None


def read_ensemble(model: Any, rows: Rowset, log_floor: float | None) -> Ensemble:
    """Read a fitted ensemble.

    ``log_floor`` is ``None`` unless the latent is read from probabilities. Then it is the logarithm
    of what a probability of 0 counts as.
    """
    if _name(model) in _FORESTS:
        return Forest(model, rows, log_floor)
    return Boosting(_BOOSTERS[_name(model)](model), rows, normalized=log_floor is not None)
