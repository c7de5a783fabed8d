"""Which foreign models have a formula, and adopting one together with the steps in front of it."""

import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.base import clone
from sklearn.utils import _safe_indexing, indexable

from memorable.devices import Array
from memorable.estimators.base import MemorableModel
from memorable.estimators.foreign import wrapped
from memorable.estimators.foreign.adoption import Adoption, Kind
from memorable.estimators.foreign.linear import LINEAR
from memorable.estimators.foreign.skorch_nets import SKORCH
from memorable.estimators.pipelines import is_sampler, transform
from memorable.exceptions import UnreliableScoresWarning
from memorable.rows import count_rows
from memorable.validation import check_sample_weight, encode_labels

_KINDS = (LINEAR, SKORCH, wrapped.TREES)


def kind_of(model: Any) -> Kind | None:
    """How a model's formula is read, if it has one. It need not be fitted."""
    return next((each for each in _KINDS if each.holds(model) and not each.obstacle(model)), None)


def obstacle(model: Any) -> str | None:
    """The setting that keeps a model of a known class from having a formula."""
    return next((each.obstacle(model) for each in _KINDS if each.holds(model)), None)


def adopt(
    fitted: Any, steps: list[Any], X: Any, y: Any, weight: Any, kept: Array | None, *, sure: bool
) -> MemorableModel:
    """Our estimator for a fitted model and the rows that its steps were fitted on.

    ``kept`` are the rows that samplers passed on. ``sure`` says that the rows are known to be
    those that were fitted, and otherwise they are checked.
    """
    X, y = indexable(X, y)
    weight = None if weight is None else check_sample_weight(weight, count_rows(X))
    if kept is not None:
        X, y = _safe_indexing(X, kept), _safe_indexing(y, kept)
        weight = None if weight is None else weight[kept]
    kind, first = kind_of(fitted), None
    for rows in _versions(steps, X, y):
        _check_columns_and_classes(fitted, rows, y)
        if kind is None:
            adoption = wrapped.adopt(fitted, rows, y, weight, obstacle(fitted))
        else:
            adoption = kind.adopt(fitted, rows, y, weight)
        # Checking a linear model may cost a refit, so do it only if there is a reason for doubt.
        known = sure and kind is LINEAR and not (steps and adoption.caution)
        mismatch = None if known else adoption.mismatch()
        first = first or (adoption, mismatch)
        if mismatch is None:
            return _accepted(adoption)
    assert first is not None
    name, (adoption, mismatch) = type(fitted).__name__, first
    crossed = " A step that cross-fits, as TargetEncoder does, needs folds that repeat." * bool(
        steps
    )
    if not sure:
        raise ValueError(
            f"These are not the rows that the {name} was fitted on: {mismatch}. Pass its training "
            "rows in their order, and any sample weights to from_fitted, and do not change its "
            f"parameters after fit.{crossed} Or pass an unfitted estimator to a job."
        )
    caution = UnreliableScoresWarning(
        f"The rows that the {name} saw could not be made again: {mismatch}. Its effects are "
        f"unreliable.{crossed} LocalDatamodel measures them by retraining."
    )
    return _accepted(replace(adoption, caution=caution))


def _versions(steps: list[Any], X: Any, y: Any) -> Iterator[Any]:
    """The rows that the model may have seen. A step can treat its training rows specially."""
    yield transform(steps, X)
    if steps and not any(map(is_sampler, steps)):
        for step in steps:
            X = clone(step).fit_transform(X, y)
        yield X


def _check_columns_and_classes(fitted: Any, X: Any, y: Any) -> None:
    names = getattr(fitted, "feature_names_in_", None)
    columns = list(getattr(X, "columns", ()))
    if names is not None and set(names) == set(columns) and list(names) != columns:
        raise ValueError(f"The columns of X must be in the order of fit: {list(names)}.")
    if hasattr(fitted, "classes_") and np.ndim(fitted.classes_[0]) == 0:
        classes = np.asarray(fitted.classes_)
        absent = np.setdiff1d(np.arange(len(classes)), encode_labels(y, classes))
        if len(absent):
            raise ValueError(
                "These are not the rows that the estimator was fitted on: y has no row of class "
                f"{classes[absent].tolist()}."
            )


def _accepted(adoption: Adoption) -> MemorableModel:
    if adoption.caution is not None:
        warnings.warn(adoption.caution, stacklevel=5)
    return adoption.model
