"""One call that finds what is wrong with the training rows, and tests whether cleaning helps."""

import warnings
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from sklearn.base import is_classifier
from sklearn.utils import _safe_indexing, check_random_state, column_or_1d, get_tags
from tqdm.auto import tqdm

from memorable.applications.findings import examples
from memorable.applications.findings.cells import as_cells, joined
from memorable.applications.findings.cleanings import Cleaner, differ
from memorable.applications.findings.curve import BLOCKS, Trial, cleaning_curve, trials_by_folds
from memorable.applications.findings.effects import row_effects
from memorable.applications.findings.exhibits import Showcase
from memorable.applications.findings.likeness import Neighbourhoods
from memorable.applications.findings.report import AuditReport, Context
from memorable.applications.findings.scoring import HeldOut, blocks_of, check_scorer, choose_scorer
from memorable.applications.findings.slices import weak_slices
from memorable.applications.findings.space import as_points
from memorable.applications.labels.folds import judge_by_folds
from memorable.applications.labels.judgement import Judgement
from memorable.applications.labels.splits import make_splits, units_of
from memorable.applications.labels.training import Training, to_retrain
from memorable.devices import Array
from memorable.estimators.unwrap import Parts
from memorable.exceptions import UnreliableScoresWarning
from memorable.fit.diagnostics import as_table
from memorable.fit.groups import Groups
from memorable.rows import count_rows, like_training, row_index, warn_of_other_order
from memorable.samples import with_targets
from memorable.validation import check_no_missing_targets, check_targets

# Fewer test rows than this say less of a cleaning than the training rows' own folds do.
_FEWEST_TEST_ROWS = 100
# A model that guesses suspects over this share of the labels. One that only never predicts a rare
# class does not.
_MANY_SUSPECTS = 0.1


def audit(
    estimator: Any,
    X: Any,
    y: Any = None,
    *,
    X_test: Any = None,
    y_test: Any = None,
    groups: Any = None,
    scoring: Any = None,
    cv: Any = 5,
    params: Any = None,
    random_state: Any = None,
) -> AuditReport:
    """Find what is wrong with the training rows, and whether cleaning them gives a better model.

    It looks for wrong labels, duplicates, test rows that leak, outliers, harmful rows and weak
    slices. It then refits with some rows dropped or relabelled, and recommends a cleaning only if
    its gain on other rows is beyond noise. Read more in the :doc:`guide </guide/audit>`.

    Parameters
    ----------
    estimator : estimator or Pipeline
        Any classifier or regressor, fitted or not. It is not changed.
    X, y : array-like
        The training rows, as the estimator takes them, and their labels or targets. The rows may be
        a table, texts or images. A dataset that holds its labels needs no ``y``.
    X_test, y_test : array-like, default=None
        Held-out rows. They are searched for leaks. With ``y_test``, those that do not leak also
        score the cleanings and the rows' effects, if there are 100 or more. They have then helped
        to choose, as a validation set does.
    groups : array-like of shape (n_rows,), default=None
        A label for each row, such as its patient. No group is both trained on and scored.
    scoring : str or callable, default=None
        A scikit-learn scorer, which the cleanings and the rows' effects are judged by. The default
        is accuracy, or balanced accuracy for a model that favours rare classes. For a regressor it
        is R², or D² under the model's own quantile, Poisson, Gamma or Tweedie loss.
    cv : int, splitter or iterable of splits, default=5
        The folds. A number keeps each group, or else each set of duplicates, in one fold.
    params : dict, default=None
        The other arguments of the estimator's ``fit``, such as ``sample_weight``.
    random_state : int or RandomState, default=None
        Shuffles the folds, and seeds an estimator that has no seed. The default gives the same
        result each time.

    Returns
    -------
    report : AuditReport
        It prints as a summary, and ``to_html`` writes it as a page.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from sklearn.linear_model import LogisticRegression
    >>> from memorable import audit
    >>> X, y = load_iris(return_X_y=True)
    >>> y[7] = 2  # a wrong label
    >>> report = audit(LogisticRegression(max_iter=1000), X, y)
    >>> report.rows.probability.idxmax()
    7
    >>> report.rows.duplicate_of[142].item()  # two of the flowers have the same measurements
    101
    """
    (X, y), (X_test, y_test) = with_targets(X, y), with_targets(X_test, y_test)
    generator = check_random_state(0 if random_state is None else random_state)
    parts, estimator = Parts.of(estimator, params=params), to_retrain(estimator, decides=True)
    warn_of_other_order(X, y=y, sample_weight=parts.weight)
    warn_of_other_order(X_test, y_test=y_test)
    if get_tags(parts.model).input_tags.pairwise:
        raise ValueError("estimator takes a precomputed kernel, which does not show the rows.")
    name, seed = type(parts.model).__name__, int(generator.randint(2**30))
    training = replace(Training.of(estimator, X, y, parts.weight, parts.params), seed=seed)
    index, y_test = (
        row_index(y if row_index(X) is None else X),
        _test_labels(training, X_test, y_test),
    )
    y, classifies, n_rows = training.y, is_classifier(estimator), len(training.y)
    check_scorer(training.template, scoring)
    groups = None if groups is None else Groups.read(groups, n_rows, row_index(X))
    training = training.told(groups)

    with tqdm(total=5, desc="Auditing", unit="stage", delay=2, leave=False) as bar:
        cells = as_cells(X)
        all_cells = cells if X_test is None else joined(cells, as_cells(X_test))
        all_points = as_points(all_cells)
        near = Neighbourhoods.of(points := all_points[:n_rows])
        first, isolation = near.first_duplicates(), near.isolation()
        leaks, test = near.leaks(all_points[n_rows:]), None
        if y_test is not None and len(y_test) - len(leaks) >= _FEWEST_TEST_ROWS:
            fresh = np.setdiff1d(np.arange(len(y_test)), leaks.test_row)
            queries = _safe_indexing(like_training(X_test, X), fresh)
            test = HeldOut(queries, y_test[fresh], None, blocks_of(fresh, BLOCKS, generator))
        bar.update()

        split = partial(make_splits, X=X, y=y, groups=groups, copies=first, classifies=classifies)
        splits, halves = split(cv, seed=seed), split(2, seed=seed)[0]
        judgement = judge_by_folds(training, splits, fitted=estimator)
        scoring, scorer = choose_scorer(training.template, scoring, y, judgement.predicted)
        bar.update()

        cleaner = Cleaner(y, classifies, first, isolation > 1)
        steps, units = cleaner.steps(training.present, judgement), units_of(groups, first)
        trials: Iterator[Trial] = trials_by_folds(training, splits, units, generator)
        if test is not None:
            trials = iter([Trial(training.present, judgement, test)])
        curve, score = cleaning_curve(training, cleaner, steps, trials, scoring, scorer)
        kept, labels = np.arange(n_rows), y.copy()
        for best in np.flatnonzero(curve.recommended):
            kept, labels = cleaner.apply(list(steps)[best], kept, judgement)
        bar.update()

        effects, no_effects = _effects_or_reason(training, halves, test, scoring)
        bar.update()

    errors = _errors(y, judgement, classifies=classifies)
    slices = weak_slices(cells, y if classifies else None, errors, halves, units)
    slices["score"] = classifies - slices.pop("error")
    duplicate_of = np.where(first == np.arange(n_rows), -1, first)
    conflicts = np.flatnonzero(differ(y, y[first]))
    columns = {"probability": judgement.probability, "suggested_label": judgement.suggested}
    columns |= {"duplicate_of": duplicate_of, "outlier": cleaner.outlier, "effect": effects}
    rows = as_table(columns, index)

    show = Showcase(all_cells, n_rows, (index, y), (row_index(X_test), y_test))
    shown = {
        "suspects": examples.suspects(show, rows, y, points, classifies=classifies),
        "duplicates": examples.duplicates(show, duplicate_of, conflicts, points),
        "leaks": examples.leaks(show, leaks, n_rows),
        "outliers": examples.highest(show, isolation, above=1),
        "harmful": examples.highest(show, effects, above=0),
    }
    n_test, error = None if X_test is None else count_rows(X_test), float(np.nanmean(errors))
    possibly = int(((judgement.scores > judgement.threshold) & (rows.probability <= 0.5)).sum())
    guesses = classifies and _only_guesses(y, judgement)
    context = Context(
        name, classifies, n_test, test is not None, error, guesses, possibly, no_effects, shown
    )
    keep = np.isin(np.arange(n_rows), kept)
    return AuditReport(
        rows, conflicts, leaks, slices, curve, keep, labels, scoring, score, _context=context
    )


def _test_labels(training: Training, X_test: Any, y_test: Any) -> Array | None:
    if X_test is not None and not count_rows(X_test):
        raise ValueError("X_test has no rows.")
    if y_test is None:
        return None
    if X_test is None or count_rows(X_test) != count_rows(y_test):
        raise ValueError(
            f"X_test must have a row for each of the {count_rows(y_test):,} in y_test."
        )
    if not is_classifier(training.template):
        return check_targets(y_test)
    check_no_missing_targets(y_test)
    labels: Array = column_or_1d(y_test)
    if not set(labels.tolist()) & set(training.y.tolist()):
        raise ValueError(f"y_test has labels such as {labels[0]!r}, and none that y has.")
    return labels


def _errors(y: Array, judgement: Judgement, *, classifies: bool) -> Array:
    """Whether each held-out prediction is wrong, or by how much; NaN where there is none."""
    predicted = judgement.predicted.reshape(y.shape)
    errors = differ(y, predicted) if classifies else abs(y - predicted).reshape(len(y), -1).mean(1)
    return np.where(np.isnan(judgement.scores), np.nan, errors)


def _only_guesses(y: Array, judgement: Judgement) -> bool:
    """Whether the held-out predictions meet the labels no more often than in any other order."""
    judged = ~np.isnan(judgement.scores)
    given, predicted = y[judged], judgement.predicted[judged]
    if not (judgement.scores > judgement.threshold).sum() > _MANY_SUSPECTS * len(given):
        return False
    one, other = np.array([[np.mean(x == k) for k in np.unique(given)] for x in (given, predicted)])
    chance = one @ other
    variance = (chance + chance**2 - (one * other) @ (one + other)) / len(given)  # as for kappa
    return bool(np.mean(given == predicted) <= chance + 2 * np.sqrt(max(variance, 0)))


def _effects_or_reason(
    training: Training, halves: tuple[Array, Array], test: HeldOut | None, scoring: str
) -> tuple[Array, str]:
    """A model whose rows cannot be traced, as behind SMOTE, still gets every other finding."""
    try:
        return row_effects(training, halves, test, scoring), ""
    except (ValueError, MemoryError) as error:
        warnings.warn(f"The rows' effects are NaN. {error}", UnreliableScoresWarning, stacklevel=3)
        return np.full(len(training.y), np.nan), str(error)
