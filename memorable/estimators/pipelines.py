"""Looking inside Pipelines and searches, however deeply they are nested."""

from typing import Any

from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline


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
    return hasattr(estimator, "refit") and hasattr(estimator, "estimator")


def transform(steps: list[Any], X: Any) -> Any:
    """Queries as the estimator after these fitted steps sees them."""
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


def take_apart(estimator: Any) -> tuple[list[Any], Any]:
    """The steps and the model inside any nesting of Pipelines, searches and wrappers."""
    steps, model = leading_steps(estimator), last_step(estimator)
    wrapped = inside(model)
    if wrapped is None:
        return steps, model
    more, model = take_apart(wrapped)
    return steps + more, model
