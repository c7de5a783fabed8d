"""Looking inside Pipelines, however deeply they are nested."""

from typing import Any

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
