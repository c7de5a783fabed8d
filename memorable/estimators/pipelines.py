"""Looking inside Pipelines and searches, however deeply they are nested."""

import copy
from typing import Any

from sklearn.exceptions import NotFittedError
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import TunedThresholdClassifierCV
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import check_is_fitted

from memorable.modules import duplicate
from memorable.rows import own_copy


def last_step(estimator: Any) -> Any:
    """The estimator at the end of any nesting of Pipelines."""
    return last_step(estimator.steps[-1][1]) if isinstance(estimator, Pipeline) else estimator


def leading_steps(estimator: Any) -> list[Any]:
    """The transformers and samplers before ``last_step``, in order."""
    if not isinstance(estimator, Pipeline):
        return []
    steps = [step for _, step in estimator.steps[:-1] if not isinstance(step, str | None)]
    return steps + leading_steps(estimator.steps[-1][1])


def is_sampler(step: Any) -> bool:
    """Whether a step changes the training rows, and is skipped when predicting."""
    return hasattr(step, "fit_resample")


def is_search(estimator: Any) -> bool:
    """Whether this chooses among settings of its ``estimator``, as ``GridSearchCV`` does."""
    chooses = hasattr(estimator, "refit") and hasattr(estimator, "estimator")
    return chooses and not isinstance(estimator, TunedThresholdClassifierCV)


def transform(steps: list[Any], X: Any) -> Any:
    """Queries as the estimator after these fitted steps sees them."""
    X = own_copy(X) if steps else X
    for step in steps:
        X = X if is_sampler(step) else step.transform(X)
    return X


def inside(model: Any) -> Any:
    """What a search, a ``FrozenEstimator`` or a datamodel wraps; ``None`` for anything else."""
    if isinstance(model, FrozenEstimator):
        return model.estimator
    if hasattr(model, "predict_subset"):  # a LocalDatamodel
        return getattr(model, "estimator_", model.estimator)
    if not is_search(model):
        return None
    if not model.refit:
        raise ValueError("A search needs refit=True, or it keeps no model to look at.")
    return getattr(model, "best_estimator_", model.estimator)


def is_fitted(estimator: Any) -> bool:
    """Whether the model at the end has been fitted, and so has any search around it."""
    model = last_step(estimator)
    wrapped = inside(model)
    try:
        check_is_fitted(model)
    except NotFittedError:
        return False
    return wrapped is None or is_fitted(wrapped)


def params_of_last_step(estimator: Any, params: dict[str, Any]) -> dict[str, Any]:
    """Those arguments of ``fit`` that reach the model inside any Pipelines and searches."""
    if isinstance(estimator, Pipeline):
        name, last = estimator.steps[-1]
        own = {
            key: x for key, x in params.items() if "__" not in key or key.startswith(f"{name}__")
        }
        return params_of_last_step(
            last, {key.removeprefix(f"{name}__"): x for key, x in own.items()}
        )
    if (wrapped := inside(estimator)) is None:
        return params
    return params_of_last_step(wrapped, {key: x for key, x in params.items() if key != "groups"})


def take_apart(estimator: Any) -> tuple[list[Any], Any]:
    """The steps and the model inside any nesting of Pipelines, searches and wrappers."""
    steps, model = leading_steps(estimator), last_step(estimator)
    wrapped = inside(model)
    if wrapped is None:
        return steps, model
    more, model = take_apart(wrapped)
    return steps + more, model


def fitted_copy(estimator: Any) -> Any:
    """A deep copy. skorch's own pickles its module, and so fails on a class from a function."""
    copies: dict[int, Any] = {}
    for part in (estimator, *estimator.get_params().values()):
        if hasattr(part, "initialized_") and id(part) not in copies:
            copies[id(part)] = new = object.__new__(type(part))
            vars(new).update(duplicate(vars(part)))
    return copy.deepcopy(estimator, copies)


def ending_in(estimator: Any, model: Any) -> Any:
    """A copy of any Pipelines, with no searches in between, and ``model`` as the last step."""
    if not isinstance(estimator, Pipeline):
        wrapped = inside(estimator)
        return model if wrapped is None else ending_in(wrapped, model)
    pipeline, (name, last) = copy.copy(estimator), estimator.steps[-1]
    pipeline.steps = [*copy.deepcopy(estimator.steps[:-1]), (name, ending_in(last, model))]
    return pipeline
