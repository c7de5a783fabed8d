"""Fitting a clone of any estimator, with sample weights and a seed."""

import warnings
from typing import Any

from sklearn import config_context, get_config
from sklearn.base import clone
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline
from sklearn.utils.metadata_routing import get_routing_for_object
from sklearn.utils.validation import has_fit_parameter
from torch.nn import Module

from memorable.estimators.pipelines import is_search, last_step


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
    if weight is None:
        model.fit(X, y)
    elif (name := _requested_name(model)) is not None:
        model.fit(X, y, **{name: weight})
    else:
        with config_context(enable_metadata_routing=False):
            model.fit(X, y, **{_weight_argument(model): weight})
    return model


def _requested_name(model: Any) -> str | None:
    """The name under which metadata routing takes weights to the final model, if it is set up."""
    if not get_config()["enable_metadata_routing"] or (final := _final(model)) is model:
        return None
    routing = get_routing_for_object(final)
    request = routing.fit.requests.get("sample_weight") if hasattr(routing, "fit") else True
    name = request if isinstance(request, str) else "sample_weight"
    if request and routing.consumes("fit", [name]):
        return name
    if request is False or get_routing_for_object(model).consumes("fit", [name]):
        raise ValueError(
            f"sample_weight would not reach {type(final).__name__}, which does not request it. "
            "Call its set_fit_request(sample_weight=True)."
        )
    return None


def _final(model: Any) -> Any:
    """The model inside any nesting of Pipelines and searches."""
    model = last_step(model)
    return _final(model.estimator) if is_search(model) else model


def _weight_argument(model: Any) -> str:
    """The name under which ``fit`` takes weights for the final model, without metadata routing."""
    if isinstance(model, Pipeline):
        name, step = model.steps[-1]
        return f"{name}__{_weight_argument(step)}"
    if has_fit_parameter(model, "sample_weight"):
        return "sample_weight"
    wrapped = getattr(model, "estimator", getattr(model, "regressor", None))
    if wrapped is None:
        raise ValueError(f"{type(model).__name__} does not take sample_weight.")
    return _weight_argument(wrapped)


def check_retrainable(estimator: Any) -> None:
    """Refuse a model that ignores ``fit``, and warn of a part that does."""
    if isinstance(_final(estimator), FrozenEstimator):
        raise ValueError(
            "A FrozenEstimator cannot be retrained, so no row would have any effect. Pass the "
            "model inside it, which is its estimator attribute."
        )
    for name, part in estimator.get_params().items():
        if isinstance(part, FrozenEstimator) and hasattr(part, "predict"):
            warnings.warn(
                f"{name} is a FrozenEstimator, which is not retrained. What the rows do through "
                "it is not measured.",
                UserWarning,
                stacklevel=5,
            )


def check_starts_afresh(template: Any) -> None:
    """Refuse the clone of a fitted skorch net whose module was trained in place."""
    if hasattr(template, "initialize") and isinstance(getattr(template, "module", None), Module):
        raise ValueError(
            "This needs retraining, but skorch trained the module in place, so its first weights "
            "are lost. Give skorch the module's class, or pass an unfitted net to LocalDatamodel "
            "or to memory_damage(freeze=False)."
        )
