"""Checking what arrives against what came before, and turning it into records."""

from typing import Any

import numpy as np
from sklearn.base import is_classifier
from sklearn.utils import get_tags
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets, unique_labels

from memorable.applications.continual.records import Records
from memorable.devices import Array
from memorable.estimators.inputs import check_like
from memorable.estimators.staged import input_form, regression_likelihood
from memorable.likelihoods import Likelihood, categorical
from memorable.memory import require_memory
from memorable.validation import (
    check_no_missing_targets,
    check_sample_weight,
    check_targets,
    encode_labels,
)


def read_batch(
    past: Any, state: Any, model: Any, X: Any, y: Any, classes: Any, sample_weight: Any
) -> tuple[Records, Likelihood]:
    """A batch's rows of positive weight, and their likelihood.

    ``past`` is the draft of a ``MemorablePast``, whose description of the data and counts this
    sets, and ``state`` is what it has learned so far. ``model`` is the clone that will be trained;
    its class weights move into the records.
    """
    first, several = state is None, get_tags(model).target_tags.multi_output
    X, y = input_form(model).training(past, X, y, reset=first, multi_output=several)
    if not first:
        check_like(X, state.memory.X.shape[1:], "earlier rows had {}", tokens=state.takes_tokens)
    weight = check_sample_weight(sample_weight, X.shape[0])
    likelihood: Likelihood
    if is_classifier(model):
        y = _codes(past, y, classes)
        likelihood = categorical(len(past.classes_))
        require_memory(
            8 * 4 * len(y) * len(past.classes_),
            f"The targets of {len(y):,} rows and {len(past.classes_):,} classes",
            "Pass fewer rows at a time. If y is a quantity, use a regressor.",
        )
        weight *= _take_class_weights(model, past.classes_)[y]
        target = likelihood.encode(y)
    elif classes is not None:
        raise ValueError("classes is for a classifier, and the estimator is a regressor.")
    else:
        likelihood = regression_likelihood(model)
        y = target = likelihood.encode(check_targets(y))
        if not first and y.shape[1] != (expected := state.memory.y.shape[1]):
            raise ValueError(f"y has {y.shape[1]} targets, but earlier batches had {expected}.")
    if not weight.any():
        raise ValueError("class_weight leaves no row of this batch with positive weight.")
    position = past.n_rows_seen_ + np.arange(len(y))
    batch = Records(X, y, weight, weight, target, position, np.full(len(y), past.n_batches_))
    past.n_rows_seen_, past.n_batches_ = past.n_rows_seen_ + len(y), past.n_batches_ + 1
    return batch if weight.all() else batch.take(np.flatnonzero(weight)), likelihood


def _codes(past: Any, y: Array, classes: Any) -> Array:
    """Positions in ``classes_``, which the first call settles."""
    if classes is not None:
        classes = list(classes) if isinstance(classes, set | range) else classes
        check_no_missing_targets(classes)
        if np.ndim(classes) != 1:
            raise ValueError(f"classes must be a list of labels; got {classes!r}.")
        classes = unique_labels(classes) if len(classes) else np.array([])
    if not past.n_batches_:
        if classes is None:
            check_classification_targets(y)
        past.classes_ = np.unique(y) if classes is None else classes
        if len(past.classes_) < 2:
            raise ValueError(
                "A classifier needs two classes or more, but there is at most one class: "
                f"{past.classes_.tolist()}. Pass every class that will come as classes= in the "
                "first call to partial_fit."
            )
    elif classes is not None and classes.tolist() != past.classes_.tolist():
        raise ValueError(
            f"classes={classes.tolist()} differs from the first call's, {past.classes_.tolist()}."
        )
    try:
        return encode_labels(y, past.classes_)
    except ValueError as error:
        raise ValueError(
            f"{error} Pass every class that will come as classes= in the first call to partial_fit."
        ) from None


def _take_class_weights(model: Any, classes: Array) -> Array:
    """The weight of each class. The model must not apply them again to rows that it keeps."""
    given = getattr(model, "class_weight", None)
    if given is None:
        return np.ones(len(classes))
    model.set_params(class_weight=None)
    return np.asarray(compute_class_weight(dict(given), classes=classes, y=classes))
