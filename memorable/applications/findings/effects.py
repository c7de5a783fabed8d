"""How much each row hurts the score on rows that the model has not seen."""

from typing import Any

import numpy as np
from sklearn.base import is_classifier
from sklearn.utils import _safe_indexing

from memorable.applications.findings.scoring import HeldOut, weighs_classes
from memorable.applications.labels.training import Training
from memorable.applications.metric_influence import metric_influence
from memorable.devices import Array
from memorable.estimators.pipelines import ending_in
from memorable.estimators.refit import cut
from memorable.estimators.unwrap import Parts, unwrap

# A classifier's other scores count predicted labels, and move in steps that one row seldom makes.
_OF_CHANCES = ("roc_auc", "average_precision", "neg_log_loss", "neg_brier", "d2_")
# A scorer of the user's own, which is named "score", cannot be traced.
_OF_TARGETS = {"r2": "error", "score": "error", "d2_pinball": "loss", "d2_tweedie": "loss"}


def row_effects(
    training: Training, halves: tuple[Array, Array], test: HeldOut | None, scoring: str
) -> Array:
    """On the test rows; or, without any, each half's effects on the other half.

    A row counts for twice as much among half as many, so those effects are halved.
    """
    effects, present = np.full(len(training.y), np.nan), training.present
    if test is not None:
        effects[present] = _effects(training, scoring, present, test.X, test.y, None)
        return effects
    first, second = (np.intersect1d(half, present) for half in halves)
    for rows, others in ((first, second), (second, first)):
        queries = [cut(x, others, len(effects)) for x in (training.X, training.y, training.weight)]
        effects[rows] = _effects(training, scoring, rows, *queries) * len(rows) / len(present)
    return effects


def _effects(
    training: Training, scoring: str, rows: Array, X_test: Any, y_test: Array, weights: Any
) -> Array:
    X, y, n_rows = _safe_indexing(training.X, rows), training.y[rows], len(training.y)
    params = {name: cut(value, rows, n_rows) for name, value in training.params.items()}
    weight = cut(training.weight, rows, n_rows)
    model = Training(training.template, X, y, weight, params, training.seed).fit(np.arange(len(y)))
    if not (parts := Parts.of(model, weight, params)).ours:
        model = ending_in(model, unwrap(parts, X, y, sure=True).model)
    asked = np.arange(len(y_test))
    metric = _OF_TARGETS.get(scoring, scoring)
    if is_classifier(model):
        asked = asked[np.isin(y_test, y)]
        metric = scoring if scoring.startswith(_OF_CHANCES) else "error"
        if metric == "error" and weighs_classes(scoring):
            codes = np.unique(y_test, return_inverse=True)[1]
            weights = (1 if weights is None else weights) / np.bincount(codes, weights)[codes]
    table = metric_influence(
        model,
        X,
        y,
        X_test=_safe_indexing(X_test, asked),
        y_test=y_test[asked],
        metric=metric,
        sample_weight_test=cut(weights, asked, len(y_test)),
    )
    effects = np.full(len(rows), np.nan)
    effects[table.row] = -table.effect if metric == scoring else table.effect
    return effects
