"""A real refit on some of the rows, as something that a scorer can call."""

from collections.abc import Callable
from typing import Any

from sklearn.base import BaseEstimator
from sklearn.metrics import accuracy_score, r2_score
from sklearn.utils import get_tags
from sklearn.utils.metaestimators import available_if

from memorable.devices import Array
from memorable.estimators.unwrap import Subject
from memorable.fit import Fit


def _method(name: str) -> Callable[..., Array]:
    def call(self: "Retrained", X: Any) -> Array:
        return self.refit.predict(self.subject.rows(X), name)

    call.__name__ = name
    method: Callable[..., Array] = available_if(lambda self: name in self.refit.methods)(call)
    return method


class Retrained(BaseEstimator):  # type: ignore[misc]
    """The user's fitted steps, then a refit."""

    def __init__(self, subject: Subject, refit: Fit) -> None:
        self.subject, self.refit = subject, refit
        if refit.likelihood.classifies:
            self.classes_ = refit.data.classes

    predict = _method("predict")
    predict_proba = _method("predict_proba")
    predict_log_proba = _method("predict_log_proba")
    decision_function = _method("decision_function")

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The accuracy, or R²."""
        metric = accuracy_score if self.refit.likelihood.classifies else r2_score
        return float(metric(y, self.predict(X), sample_weight=sample_weight))

    def __sklearn_tags__(self) -> Any:
        return get_tags(self.subject.model)
