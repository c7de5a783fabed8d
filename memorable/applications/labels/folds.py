"""Judging rows for a model with no formula: by refits over folds, or by given probabilities."""

import warnings
from collections.abc import Iterable, Iterator
from functools import partial
from numbers import Integral
from typing import Any, TypeAlias

import numpy as np
from sklearn.base import is_classifier, is_regressor
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import (
    FixedThresholdClassifier,
    KFold,
    StratifiedKFold,
    TunedThresholdClassifierCV,
    check_cv,
)
from sklearn.pipeline import Pipeline
from sklearn.utils import _safe_indexing, check_array, column_or_1d, get_tags, indexable
from sklearn.utils.multiclass import check_classification_targets
from tqdm.auto import tqdm

from memorable.applications.labels.classes import as_logits, judge_labels
from memorable.applications.labels.judgement import Judgement
from memorable.applications.labels.targets import judge_targets, spread, standard_errors
from memorable.devices import Array
from memorable.estimators.base import scoring_on_demand
from memorable.estimators.foreign.losses import loss_of
from memorable.estimators.foreign.readout import ask
from memorable.estimators.pipelines import inside, is_fitted, is_search
from memorable.estimators.refit import Params, as_trained, check_starts_afresh, refit
from memorable.estimators.unwrap import Parts, Subject
from memorable.exceptions import UnreliableScoresWarning, name_rows
from memorable.families.net.randomness import undisturbed
from memorable.fit import Fit
from memorable.fit.baseline import Match, baseline, compare, warn_of_other_training
from memorable.likelihoods import Gaussian, Likelihood
from memorable.rows import row_index
from memorable.validation import (
    check_no_missing_targets,
    check_number,
    check_sample_weight,
    check_targets,
    encode_labels,
)

# Probabilities may have been rounded, or kept in half precision.
_SUM_TOLERANCE = 0.05
# A predicted count or cost is taken to be at least this share of the mean target.
_LEAST_MEAN = 1e-3
# The rows at which a fitted model is compared with its refits.
_COMPARED_ROWS = 300

#: For each fold: a clone fitted on the others, and the fold's positions and rows.
Refits: TypeAlias = Iterator[tuple[Any, Array, Any]]


def judge_by_folds(parts: Parts, X: Any, y: Any, cv: Any) -> tuple[Array, Judgement]:
    """The labels or targets, and their scores under clones that did not see them."""
    estimator, model, weight, params = parts.estimator, parts.model, parts.weight, parts.params
    if X is None or y is None:
        raise ValueError("This model is judged by refitting it over folds, so pass X and y.")
    given = check_targets(y) if is_regressor(model) else _check_labels(y)
    X, given = indexable(X, given)
    weight = None if weight is None else check_sample_weight(weight, len(given))
    refits = _refits(_to_retrain(estimator), X, given, weight, params, cv)
    return _judge(refits, given, np.ones(len(given)) if weight is None else weight, model)


def judge_fit_by_folds(subject: Subject, cv: Any) -> tuple[Array, Judgement]:
    """The same for a model that knows its rows, with any steps before it held fixed."""
    fit, model = baseline(subject.fit), subject.model
    folds = _folds(cv, np.zeros(len(fit.weight)), fit.data.y, fit.likelihood.classifies)
    refits = (
        (_Refit(fit.without(np.setdiff1d(subject.present, train))), test, fit.rows[test])
        for train, test in folds
    )
    return _judge(refits, fit.data.y, fit.weight, getattr(model, "estimator", model))


class _Refit:
    """A fit, with the methods that a clone would have."""

    def __init__(self, fit: Fit) -> None:
        self.classes_, self.get_params = fit.data.classes, dict
        self.seen = None if fit.data.codes is None else np.unique(fit.data.y[fit.weight > 0])
        for name in fit.methods:
            setattr(self, name, partial(fit.predict, method=name))


def _judge(refits: Refits, given: Array, weight: Array, model: Any) -> tuple[Array, Judgement]:
    if is_regressor(model):
        return _targets(refits, given, weight, _likelihood(model))
    classes, codes = np.unique(given, return_inverse=True)
    logits, unseen = np.empty((len(codes), len(classes))), np.zeros(len(codes), bool)
    for fitted, rows, X_rows in refits:
        known, found = np.asarray(fitted.classes_), _logits(fitted, X_rows)
        shared = np.isin(known, classes)  # a network may have more outputs than y has classes
        logits[rows] = found.min()
        logits[np.ix_(rows, encode_labels(known[shared], classes))] = found[:, shared]
        unseen[rows] = ~np.isin(given[rows], getattr(fitted, "seen", known))
    if unseen.any():
        logits[unseen] = np.nan
        warnings.warn(
            f"No row in the other folds has the label of {name_rows(unseen)}, so the score is NaN.",
            UnreliableScoresWarning,
            stacklevel=5,
        )
    return given, judge_labels(logits, codes, classes, weight > 0)


def _targets(
    refits: Refits, given: Array, weight: Array, likelihood: Likelihood
) -> tuple[Array, Judgement]:
    target = given.reshape(len(given), -1)
    predicted = np.empty(target.shape)
    for fitted, rows, X_rows in refits:
        predicted[rows] = _finite(ask(fitted, "predict", X_rows)).reshape(len(rows), -1)
    latent = predicted
    if not likelihood.quadratic:
        latent = np.log(np.maximum(predicted, _LEAST_MEAN * target.mean(0)))
    errors, least = standard_errors(likelihood, latent, target, weight)
    spreads = spread(errors, least, target, weight > 0)
    shape = (-1,) if target.shape[1] == 1 else target.shape
    return given.reshape(shape), judge_targets(errors, spreads, predicted.reshape(shape))


def _likelihood(regressor: Any) -> Likelihood:
    """The noise that its loss stands for: that of counts and costs grows with their size."""
    return getattr(loss_of(regressor), "inner", Gaussian())


def judge_probabilities(probabilities: Any, y: Any, classes: Any) -> tuple[Array, Judgement]:
    """The labels, and their scores. ``classes`` names the columns, if a fitted model is at hand."""
    if y is None:
        raise ValueError("pred_probs needs y, the labels to judge.")
    given, index, own = _check_labels(y), row_index(y), row_index(probabilities)
    values = check_array(probabilities, dtype=np.float64, input_name="pred_probs")
    if len(values) != len(given):
        raise ValueError(f"pred_probs has {len(values):,} rows, and y has {len(given):,}.")
    if index is not None and own is not None and not own.equals(index):
        if own.is_unique and index.is_unique and index.isin(own).all():
            values = values[own.get_indexer(index)]
        elif not np.array_equal(own, np.arange(len(own))):
            raise ValueError("pred_probs and y have different indexes, so rows cannot be matched.")
    improper = (values < 0).any(1) | (abs(values.sum(1) - 1) > _SUM_TOLERANCE)
    if improper.any():
        raise ValueError(
            "pred_probs must have a column for each class, and rows that are not negative and sum "
            f"to 1; that fails for {name_rows(improper)}."
        )
    classes = _columns(probabilities, values.shape[1], np.unique(given), classes)
    codes = encode_labels(given, classes)
    return given, judge_labels(as_logits(values), codes, classes, np.ones(len(codes), bool))


def _columns(probabilities: Any, size: int, labels: Array, classes: Any) -> Array:
    """The class of each column of the probabilities."""
    names = list(getattr(probabilities, "columns", []))
    if set(labels.tolist()) <= set(names):
        return np.asarray(names)
    classes = labels if classes is None else np.asarray(classes)
    if len(classes) == size:
        return np.asarray(classes)
    if labels.dtype.kind in "iu" and labels[0] >= 0 and labels[-1] < size:
        return np.arange(size)
    raise ValueError(
        f"pred_probs has {size} columns for {len(classes)} classes. Give a DataFrame whose columns "
        "are the labels."
    )


def _check_labels(y: Any) -> Array:
    check_no_missing_targets(y)
    labels: Array = column_or_1d(y)
    check_classification_targets(labels)
    if len(np.unique(labels)) < 2:
        raise ValueError("y holds one class only, so no label can be contradicted.")
    return labels


def _to_retrain(estimator: Any) -> Any:
    """The estimator with a search settled, and its last step thawed: a clone must learn afresh."""
    if isinstance(estimator, Pipeline):
        (name, last), params = estimator.steps[-1], estimator.get_params(deep=False)
        steps = [*estimator.steps[:-1], (name, _to_retrain(last))]
        return type(estimator)(**params | {"steps": steps})
    if isinstance(estimator, TunedThresholdClassifierCV | FixedThresholdClassifier):
        return _to_retrain(getattr(estimator, "estimator_", estimator.estimator))  # it only decides
    unsettled = is_search(estimator) and not hasattr(estimator, "best_estimator_")
    if not unsettled and inside(estimator) is not None:
        return _to_retrain(inside(estimator))
    parts = estimator.get_params().values() if hasattr(estimator, "get_params") else []
    if any(isinstance(p, FrozenEstimator) and hasattr(p, "predict") for p in parts):
        raise ValueError(
            f"{type(estimator).__name__} holds a FrozenEstimator, which cannot be refitted without "
            "the rows to judge. Unfreeze it, or pass pred_probs."
        )
    return estimator


def _folds(cv: Any, X: Any, y: Array, classifies: bool) -> Iterable[tuple[Array, Array]]:
    cv = 5 if cv is None else cv
    if isinstance(cv, Integral):
        check_number("cv", cv, at_least=2, at_most=len(y), integer=True)
        cv = (StratifiedKFold if classifies else KFold)(int(cv), shuffle=True, random_state=0)
    with undisturbed():
        folds = list(check_cv(cv, y, classifier=classifies).split(X, y))
    held_out = np.sort(np.concatenate([test for _, test in folds]))
    if not np.array_equal(held_out, np.arange(len(y))) or any(np.isin(*f).any() for f in folds):
        raise ValueError("cv must hold out every row exactly once, as KFold does.")
    bar: Iterable[tuple[Array, Array]] = tqdm(folds, "Refitting", unit="fold", delay=2, leave=False)
    return bar


def _refits(
    estimator: Any, X: Any, y: Array, weight: Array | None, params: Params, cv: Any
) -> Refits:
    (template, params), pairwise = (
        as_trained(estimator, params),
        get_tags(estimator).input_tags.pairwise,
    )
    present = np.arange(len(y)) if weight is None else np.flatnonzero(weight)
    weight = None if weight is None or (weight[present] == 1).all() else weight
    checked = is_fitted(estimator) and not pairwise
    if checked:
        check_starts_afresh(template)
    sample, outputs = _safe_indexing(X, slice(None, None, max(1, len(y) // _COMPARED_ROWS))), []

    def trained(rows: Array, seed: int | None = None) -> Any:
        with scoring_on_demand():
            return refit(
                template, X, y, weight, seed or 0, rows=rows, params=params, keep_seeds=not seed
            )

    for train, test in _folds(cv, X, y, is_classifier(estimator)):
        model = trained(train := np.intersect1d(train, present))
        outputs += [_outputs(model, sample)] if checked else []
        yield model, test, _safe_indexing(_safe_indexing(X, train, axis=1) if pairwise else X, test)
    if not (checked and _stands_apart(given := _outputs(estimator, sample), np.array(outputs))):
        return
    if compare(given, lambda seed: _outputs(trained(present, seed), sample)) is Match.OFF:
        warn_of_other_training()


def _stands_apart(given: Array, folds: Array) -> bool:
    """Whether a model is further from its folds than they are from their mean.

    If it is not, no refit on all the rows is needed to show that they repeat its training.
    """
    if given.shape != folds.shape[1:]:
        return False
    return bool(np.linalg.norm(given - folds.mean(0)) ** 2 > np.var(folds, axis=0).sum())


def _outputs(model: Any, X: Any) -> Array:
    if not is_classifier(model):
        return _finite(ask(model, "predict", X))
    logits = _logits(model, X)
    return np.asarray(logits - logits.mean(1, keepdims=True))


def _logits(model: Any, X: Any) -> Array:
    """A value for each of the model's classes, higher for a likelier one, on any scale."""
    if hasattr(model, "predict_proba"):
        return as_logits(_finite(ask(model, "predict_proba", X)))
    by_pairs = any(isinstance(v, str) and v == "ovo" for v in model.get_params().values())
    if hasattr(model, "decision_function") and not (by_pairs and len(model.classes_) > 2):
        values = _finite(ask(model, "decision_function", X))
        return np.c_[-values, values] / 2 if values.ndim == 1 else values
    return as_logits(np.ravel(ask(model, "predict", X))[:, None] == model.classes_)


def _finite(predictions: Any) -> Array:
    name = "the estimator's predictions"
    return np.asarray(check_array(predictions, dtype=np.float64, ensure_2d=False, input_name=name))
