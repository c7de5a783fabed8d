"""Fitting a clone of any estimator, with sample weights and a seed."""

from typing import Any

from sklearn import get_config
from sklearn.base import clone
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import has_fit_parameter


def fit_clone(
    estimator: Any,
    X: Any,
    y: Any,
    weight: Any,
    seed: int | None = None,
    *,
    keep_seeds: bool = False,
) -> Any:
    """Fit a clone. A ``seed`` sets each ``random_state`` in it, or just the unset ones."""
    model = clone(estimator)
    if seed is not None:
        names = sorted(
            name
            for name, value in model.get_params().items()
            if name.rpartition("__")[2] == "random_state" and not (keep_seeds and value is not None)
        )
        model.set_params(**{name: int(seed) + offset for offset, name in enumerate(names)})
    model.fit(X, y, **({} if weight is None else {weight_argument(model): weight}))
    return model


def weight_argument(estimator: Any) -> str:
    """The name under which ``fit`` takes sample weights for the last step."""
    if isinstance(estimator, Pipeline):
        if get_config()["enable_metadata_routing"]:
            return "sample_weight"
        name, step = estimator.steps[-1]
        return f"{name}__{weight_argument(step)}"
    if not (hasattr(estimator, "estimator") or has_fit_parameter(estimator, "sample_weight")):
        raise ValueError(f"{type(estimator).__name__} does not take sample_weight.")
    return "sample_weight"
