"""A classifier that met only some of the classes, made to answer for them all."""

from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.metaestimators import available_if

from memorable.devices import Array

# A class with no row scores this far below the best one, or as the worst if that is lower.
_UNSEEN_ODDS = np.log(1e-3)


def _has(name: str) -> Any:
    return available_if(lambda self: hasattr(self.model, name) or len(self.seen) == 1)


class WithAllClasses(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """The classes of the fitted ``model`` stand for ``seen``, in order."""

    def __init__(self, model: Any, classes: Any, seen: Array) -> None:
        self.model, self.classes, self.seen = model, classes, seen
        self.classes_ = classes

    def predict(self, X: Any) -> Array:
        """One of the classes that were seen."""
        return np.asarray(self.seen[np.searchsorted(self.model.classes_, self.model.predict(X))])

    @_has("predict_proba")  # type: ignore[untyped-decorator]
    def predict_proba(self, X: Any) -> Array:
        """0 for the other classes."""
        return self._spread(self.model.predict_proba(X), 0.0)

    @_has("predict_log_proba")  # type: ignore[untyped-decorator]
    def predict_log_proba(self, X: Any) -> Array:
        """Minus infinity for the other classes."""
        with np.errstate(divide="ignore"):
            return self._spread(self.model.predict_log_proba(X), -np.inf)

    @_has("decision_function")  # type: ignore[untyped-decorator]
    def decision_function(self, X: Any) -> Array:
        """Low, but finite, for the other classes."""
        if len(self.seen) == 1:
            scores = 0 * self.model.predict_proba(X)
        elif (scores := self.model.decision_function(X)).ndim == 1:
            scores = np.c_[-scores, scores] / 2
        lowest = np.minimum(scores.min(1), scores.max(1) + _UNSEEN_ODDS)
        whole = self._spread(scores, lowest[:, None])
        return np.diff(whole)[:, 0] if whole.shape[1] == 2 else whole

    def _spread(self, values: Array, fill: Array | float) -> Array:
        whole = np.full((len(values), len(self.classes)), fill)
        whole[:, np.searchsorted(self.classes, self.seen)] = values
        return whole
