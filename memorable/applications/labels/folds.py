"""Judging rows for a model with no formula: by refits over folds, or by given probabilities."""

import warnings
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from sklearn.base import is_classifier, is_regressor
from sklearn.utils import _safe_indexing, check_array, get_tags
from tqdm.auto import tqdm

from memorable.applications.labels.classes import as_logits, judge_labels
from memorable.applications.labels.judgement import Judgement
from memorable.applications.labels.splits import Splits
from memorable.applications.labels.targets import (
    judge_targets,
    quantile_errors,
    spread,
    standard_errors,
)
from memorable.applications.labels.training import Training, check_labels
from memorable.applications.labels.transformed import Transformed
from memorable.devices import Array
from memorable.estimators.foreign.losses import loss_of
from memorable.estimators.foreign.readout import ask
from memorable.estimators.foreign.wrapped import WrappedModel
from memorable.estimators.pipelines import is_fitted, take_apart
from memorable.estimators.unwrap import Subject
from memorable.exceptions import UnreliableScoresWarning, name_rows
from memorable.fit import Fit
from memorable.fit.baseline import Match, baseline, compare, warn_of_other_training
from memorable.likelihoods import Gaussian, Likelihood
from memorable.likelihoods.of_prediction import Pinball
from memorable.rows import row_index
from memorable.validation import encode_labels

# Probabilities may have been rounded, or kept in half precision.
_SUM_TOLERANCE = 0.05
# A predicted count or cost is taken to be at least this share of the mean target.
_LEAST_MEAN = 1e-3
# The rows at which a fitted model is compared with its refits.
_COMPARED_ROWS = 300

#: For each fold: a clone fitted on the others, and the fold's positions and rows.
Refits: TypeAlias = Iterator[tuple[Any, Array, Any]]


def judge_by_folds(training: Training, splits: Splits, fitted: Any = None) -> Judgement:
    """Score each row under clones that did not see it. They should be like the ``fitted`` model."""
    if inner := Transformed.of(training.template, training.y):
        bare = replace(training, template=inner.estimator, y=inner.target)
        return inner.undo(judge_by_folds(bare, splits))
    weight = np.ones(len(training.y)) if training.weight is None else training.weight
    model = take_apart(training.template)[1]
    return _judge(_refits(training, splits, fitted), training.y, weight, model)


def judge_fit_by_folds(subject: Subject, splits: Splits) -> Judgement:
    """The same for a model that knows its rows, with any steps before it held fixed."""
    fit, model = baseline(subject.fit), subject.model
    refits = (
        (_Refit(fit.without(np.setdiff1d(subject.present, train))), test, fit.rows[test])
        for train, test in _with_progress(splits)
    )
    return _judge(refits, fit.data.y, fit.weight, model)


class _Refit:
    """A fit, with the methods that a clone would have."""

    def __init__(self, fit: Fit) -> None:
        self.classes_, self.get_params = fit.data.classes, dict
        self.seen = None if fit.data.codes is None else np.unique(fit.data.y[fit.weight > 0])
        for name in fit.methods:
            setattr(self, name, partial(fit.predict, method=name))


def _judge(refits: Refits, given: Array, weight: Array, model: Any) -> Judgement:
    """A row that is held out several times gets the mean of its predictions."""
    classes = None if is_regressor(model) else np.unique(given)
    total = np.zeros((len(given), given[0].size if classes is None else len(classes)))
    times, held_out = np.zeros(len(given)), np.zeros(len(given), bool)
    for fitted, rows, X_rows in refits:
        held_out[rows] = True
        if classes is None:
            found = _finite(ask(fitted, "predict", X_rows)).reshape(len(rows), -1)
        else:
            seen = np.isin(given[rows], getattr(fitted, "seen", fitted.classes_))
            found, rows = _logits_of(classes, fitted, X_rows)[seen], rows[seen]
        total[rows] += found
        times[rows] += 1
    if (unseen := held_out & (times == 0)).any():
        warnings.warn(
            f"No row in the other folds has the label of {name_rows(unseen)}, so the score is NaN.",
            UnreliableScoresWarning,
            stacklevel=5,
        )
    mean = total / np.where(times > 0, times, np.nan)[:, None]
    if classes is None:
        judgement = _targets(mean, given.reshape(mean.shape), weight, _loss(model))
    else:
        judgement = judge_labels(mean, encode_labels(given, classes), classes, weight > 0)
    return replace(judgement, judged=held_out)


def _logits_of(classes: Array, fitted: Any, X: Any) -> Array:
    known, found = np.asarray(fitted.classes_), _logits(fitted, X)
    shared = np.isin(known, classes)  # a network may have more outputs than y has classes
    logits = np.full((len(found), len(classes)), found.min())
    logits[:, encode_labels(known[shared], classes)] = found[:, shared]
    return logits


def _loss(model: Any) -> Likelihood:
    return loss_of(model.estimator if isinstance(model, WrappedModel) else model)


def _targets(predicted: Array, target: Array, weight: Array, loss: Likelihood) -> Judgement:
    """By the noise that the loss stands for: that of counts and costs grows with their size."""
    likelihood, latent = getattr(loss, "inner", Gaussian()), predicted
    if not likelihood.quadratic:
        latent = np.log(np.maximum(predicted, _LEAST_MEAN * target.mean(0)))
    errors, least = standard_errors(likelihood, latent, target, weight)
    if isinstance(loss, Pinball) and loss.quantile != 0.5:
        errors, least = quantile_errors(predicted, target, weight), np.zeros_like(least)
    spreads = spread(errors, least, target, weight > 0)
    predicted = predicted[:, 0] if target.shape[1] == 1 else predicted
    return judge_targets(errors, spreads, predicted, weight > 0)


def judge_probabilities(probabilities: Any, y: Any, classes: Any) -> tuple[Array, Judgement]:
    """The labels, and their scores. ``classes`` names the columns, if a fitted model is at hand."""
    if y is None:
        raise ValueError("pred_probs needs y, the labels to judge.")
    given, index, own = check_labels(y), row_index(y), row_index(probabilities)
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


def _with_progress(splits: Splits) -> Iterable[tuple[Array, Array]]:
    bar: Iterable[tuple[Array, Array]] = tqdm(
        splits, "Refitting", unit="fold", delay=2, leave=False
    )
    return bar


def _refits(training: Training, splits: Splits, fitted: Any) -> Refits:
    X, pairwise = training.X, get_tags(training.template).input_tags.pairwise
    checked = fitted is not None and is_fitted(fitted) and not pairwise
    stride = max(1, len(training.y) // _COMPARED_ROWS)
    sample, outputs = _safe_indexing(X, slice(None, None, stride)), []
    for train, test in _with_progress(splits):
        model = training.fit(train := np.intersect1d(train, training.present))
        outputs += [_outputs(model, sample)] if checked else []
        yield model, test, _safe_indexing(_safe_indexing(X, train, axis=1) if pairwise else X, test)

    def whole(seed: int | None) -> Array:
        return _outputs(training.fit(training.present, seed=seed), sample)

    apart = checked and _stands_apart(given := _outputs(fitted, sample), np.array(outputs))
    if apart and compare(given, whole) is Match.OFF:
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
