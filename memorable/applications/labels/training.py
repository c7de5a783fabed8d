"""The user's training, ready to be repeated on any of its rows."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from sklearn.base import is_regressor
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import FixedThresholdClassifier, TunedThresholdClassifierCV
from sklearn.pipeline import Pipeline
from sklearn.utils import column_or_1d, indexable
from sklearn.utils.metadata_routing import get_routing_for_object
from sklearn.utils.multiclass import check_classification_targets

from memorable.devices import Array
from memorable.estimators.base import scoring_on_demand
from memorable.estimators.pipelines import inside, is_fitted, is_search
from memorable.estimators.refit import Params, as_trained, check_starts_afresh, refit
from memorable.fit.groups import Groups
from memorable.validation import check_no_missing_targets, check_sample_weight, check_targets


@dataclass(frozen=True)
class Training:
    """An unfitted estimator, and all that its ``fit`` takes."""

    template: Any
    X: Any
    y: Array
    weight: Array | None
    params: Params
    #: For each ``random_state`` that the user left unset.
    seed: int = 0

    @classmethod
    def of(cls, estimator: Any, X: Any, y: Any, weight: Any, params: Params) -> Self:
        """Check the arguments. ``estimator`` comes from ``to_retrain``."""
        if X is None or y is None:
            raise ValueError("This model is judged by refitting it over folds, so pass X and y.")
        X, given = indexable(X, check_targets(y) if is_regressor(estimator) else check_labels(y))
        if weight is not None and ((weight := check_sample_weight(weight, len(given))) == 1).all():
            weight = None
        template, params = as_trained(estimator, params)
        if is_fitted(estimator):
            check_starts_afresh(template)
        return cls(template, X, given, weight, params)

    def told(self, groups: Groups | None) -> Self:
        """With the groups in ``params``, if the estimator is a search whose splitter needs them."""
        splitter = getattr(self.template, "cv", None) if is_search(self.template) else None
        if groups is None or not hasattr(splitter, "get_metadata_routing"):
            return self
        wanted = get_routing_for_object(splitter).consumes("split", ["groups"])
        return replace(self, params=dict.fromkeys(wanted, groups.codes) | self.params)

    @property
    def present(self) -> Array:
        """The rows that have weight."""
        return np.arange(len(self.y)) if self.weight is None else np.flatnonzero(self.weight)

    def fit(self, rows: Array, *, labels: Array | None = None, seed: int | None = None) -> Any:
        """A clone fitted on these rows. ``labels`` replace ``y``, and ``seed`` every seed."""
        rows, weight = np.intersect1d(rows, self.present), self.weight
        with scoring_on_demand():
            return refit(
                self.template,
                self.X,
                self.y if labels is None else labels,
                None if weight is None or (weight[rows] == 1).all() else weight,
                seed or self.seed,
                rows=rows,
                params=self.params,
                keep_seeds=not seed,
            )


def check_labels(y: Any) -> Array:
    """A classifier's labels, of two classes or more."""
    check_no_missing_targets(y)
    labels: Array = column_or_1d(y)
    if labels.dtype.kind == "f":  # as pandas' nullable integers and booleans have become
        labels = labels.astype(getattr(getattr(y, "dtype", None), "numpy_dtype", labels.dtype))
    check_classification_targets(labels)
    if len(np.unique(labels)) < 2:
        raise ValueError("y holds one class only, so no label can be contradicted.")
    return labels


def to_retrain(estimator: Any, *, decides: bool = False) -> Any:
    """The estimator with a search settled, and its last step thawed: a clone must learn afresh.

    A wrapper that only moves the threshold of a decision is kept if the result ``decides``.
    """
    if isinstance(estimator, Pipeline):
        (name, last), params = estimator.steps[-1], estimator.get_params(deep=False)
        steps = [*estimator.steps[:-1], (name, to_retrain(last, decides=decides))]
        return type(estimator)(**params | {"steps": steps})
    if isinstance(estimator, TunedThresholdClassifierCV | FixedThresholdClassifier) and not decides:
        return to_retrain(getattr(estimator, "estimator_", estimator.estimator))
    unsettled = is_search(estimator) and not hasattr(estimator, "best_estimator_")
    if not unsettled and inside(estimator) is not None:
        return to_retrain(inside(estimator), decides=decides)
    parts = estimator.get_params().values() if hasattr(estimator, "get_params") else []
    if any(isinstance(p, FrozenEstimator) and hasattr(p, "predict") for p in parts):
        raise ValueError(
            f"{type(estimator).__name__} holds a FrozenEstimator, which cannot be refitted without "
            "the rows to judge. Unfreeze it, or pass pred_probs."
        )
    return estimator
