"""Ranking the training rows by how likely their label or target is to be wrong."""

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from sklearn.base import is_classifier

from memorable.applications.labels.cost import folds_are_cheaper
from memorable.applications.labels.folds import (
    judge_by_folds,
    judge_fit_by_folds,
    judge_probabilities,
)
from memorable.applications.labels.judgement import Judgement
from memorable.applications.labels.one_fit import copies_vouch, judge_fit
from memorable.applications.labels.splits import make_splits
from memorable.applications.labels.training import Training, to_retrain
from memorable.applications.labels.transformed import Transformed
from memorable.applications.torch_jobs import held_out_probabilities, with_module_read
from memorable.devices import Array
from memorable.estimators.foreign.cloned import Table
from memorable.estimators.torch_model import TorchModel
from memorable.estimators.unwrap import Parts, Subject, by_position, unwrap
from memorable.fit import HasPosterior, require
from memorable.fit.groups import Groups
from memorable.ranking import top_rows
from memorable.rows import count_rows, row_index, warn_of_other_order
from memorable.samples import with_targets
from memorable.validation import check_number, check_targets

if TYPE_CHECKING:
    import pandas as pd

WRONG, POSSIBLY = "probably wrong", "possibly wrong"
RARE, ORDINARY, UNJUDGED = "rare but right", "ordinary", "not judged"

# A row is rare past this multiple of the mean leverage: the classical 3p/n.
_RARE = 3


def find_label_issues(
    estimator: Any = None,
    X: Any = None,
    y: Any = None,
    *,
    threshold: float | None = None,
    cv: Any = None,
    pred_probs: Any = None,
    groups: Any = None,
    sample_weight: Any = None,
    params: Any = None,
) -> "pd.DataFrame":
    """Give each training row the chance that its label or target is wrong, and rank the rows.

    Each row is judged by a prediction that has not seen it. That comes from one fit where the model
    has a leave-one-out formula, and otherwise from refits over folds. A linear model of
    scikit-learn's takes the folds too where they are much faster, as on text. Read more in the
    :ref:`guide <label_issues>`.

    Parameters
    ----------
    estimator : estimator or Pipeline, default=None
        Any classifier or regressor, fitted or not. It is not changed.
    X, y : array-like, default=None
        The training rows and their labels or targets. One of this package's models needs neither
        once it is fitted; in a Pipeline it needs ``X`` only to know the index of your DataFrame.
    threshold : float, default=None
        If you give one, just the rows whose score is past it are probably wrong, whatever their
        probability, and none is possibly wrong.
    cv : int, splitter or iterable of splits, default=None
        The folds. If you give them, they are used for any model. By default, a model that takes
        no formula gets five. A number gives shuffled folds, the same each time, stratified for a
        classifier, and with the copies of a row in one fold. Any splitter is used as it is.
    pred_probs : array-like of shape (n_rows, n_classes), default=None
        Each row's probabilities from a model that was not trained on it. Only ``y`` is then needed,
        and nothing is fitted. The columns follow the sorted labels, unless a DataFrame names them.
    groups : array-like of shape (n_rows,), default=None
        A label for each row, such as its patient. Folds are then used for any model, and a row is
        judged without its whole group. A splitter in ``cv`` is given these.
    sample_weight : array-like of shape (n_rows,), default=None
        The weights to fit with. Rows of weight 0 are judged, but say nothing of the others.
    params : dict, default=None
        The other arguments of the estimator's ``fit``. As in scikit-learn's cross-validation, those
        with an entry for each row are cut to each fold.

    Returns
    -------
    table : DataFrame
        Every training row, the most suspect first, under the index of your DataFrame.
        ``table.attrs["threshold"]`` is the score past which rows are suspected. The columns:

        row
            The position in ``X``.
        given_label, suggested_label
            The label or target, and what the other rows predict. Several targets are numbered.
        score
            For a classifier, the log-odds that the label is wrong. For a regressor, the size of the
            error in robust standard deviations. NaN, with a warning, for a row that no other row
            says anything about.
        probability
            The chance that the label or target is wrong. Its sum is the expected number of those.
        verdict
            ``"probably wrong"`` if that is over a half. ``"possibly wrong"`` for the rest of a
            longer list, which misses few wrong rows. Otherwise ``"rare but right"`` where leverage
            is over three times its mean, or ``"ordinary"``; or ``"not judged"`` if no split in
            ``cv`` held the row out.
        residual, leverage
            As from ``memorability``; NaN without a formula.
        loo_unreliable
            Whether the row moves its own fit so far that the size of its score is rough; NaN
            without a formula.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from memorable import MemorableLogistic, find_label_issues
    >>> X, y = load_iris(return_X_y=True)
    >>> y[7] = 2  # a wrong label
    >>> table = find_label_issues(MemorableLogistic(), X, y)
    >>> table.loc[table.verdict == "probably wrong", ["given_label", "suggested_label"]]
       given_label  suggested_label
    7            2                0
    """
    check_number("threshold", threshold, also=[None])
    estimator, X, y = with_module_read(estimator, X, y)
    if isinstance(estimator, TorchModel) and pred_probs is None:
        X, (y, pred_probs) = None, held_out_probabilities(estimator, y, cv, params)
    X, y = with_targets(X, y)
    if pred_probs is None:
        parts = Parts.of(estimator, sample_weight, params)
        warn_of_other_order(X, y=y, sample_weight=parts.weight)
        return _from_estimator(parts, X, y, cv, groups).table(threshold)
    if groups is not None or sample_weight is not None:
        raise ValueError(
            "pred_probs and models from from_torch are not refitted, so they take no groups or "
            "sample_weight."
        )
    given, judgement = judge_probabilities(pred_probs, y, getattr(estimator, "classes_", None))
    if X is not None and count_rows(X) != len(given):
        raise ValueError(f"X has {count_rows(X):,} rows, and y has {len(given):,}.")
    return _Found(np.arange(len(given)), _index(X, y, pred_probs), given, judgement).table(
        threshold
    )


def rank_labels(subject: Subject) -> "pd.DataFrame":
    """The table of ``find_label_issues``, from a fit's formula."""
    return _by_formula(subject).table(None)


@dataclass(frozen=True)
class _Found:
    """The judgement of the rows at these positions in the user's table."""

    positions: Array
    index: Any
    given: Array
    judgement: Judgement
    #: What only a formula tells: whether each row is rare, and more columns.
    rare: Array | bool = False
    more: dict[str, Array] = field(default_factory=dict)

    def table(self, threshold: float | None) -> "pd.DataFrame":
        found, scores = self.judgement, self.judgement.scores
        wrong = found.probability > 0.5 if threshold is None else scores > threshold
        threshold = found.threshold if threshold is None else threshold
        cases = {
            UNJUDGED: np.logical_not(found.judged),
            WRONG: wrong,
            POSSIBLY: scores > threshold,
            RARE: (self.rare | np.isnan(scores)) & found.vouched,
        }
        columns = {
            "given_label": self.given.reshape(found.suggested.shape),
            "suggested_label": found.suggested,
            "score": scores,
            "probability": found.probability,
            "verdict": np.select(list(cases.values()), list(cases), ORDINARY),
        }
        unknown = dict.fromkeys(("residual", "leverage", "loo_unreliable"), np.nan * scores)
        table = by_position(self.positions, self.index, columns | unknown | self.more)
        table = table.iloc[top_rows(scores, len(scores))].copy()
        table.attrs["threshold"] = float(threshold)
        return table


def _from_estimator(parts: Parts, X: Any, y: Any, cv: Any, groups: Any) -> _Found:
    """By the formula if there is one that is worth its time, and otherwise by folds."""
    if inner := Transformed.of(parts.estimator, y):
        bare = Parts.of(inner.estimator, parts.weight, parts.params)
        found = _from_estimator(bare, X, inner.target, cv, groups)
        given, judgement = check_targets(y)[found.positions], inner.undo(found.judgement)
        return replace(found, index=_index(X, y), given=given, judgement=judgement)
    # Folds judge every row, whatever rows a sampler adds or drops.
    free, known = cv is None and groups is None, parts.has(HasPosterior) and not parts.samplers
    by_formula = free and (parts.ours or (known and not folds_are_cheaper(parts, X, y)))
    if by_formula or (parts.ours and parts.fitted):
        subject = unwrap(parts, X, y)
        if free and isinstance(subject.fit, HasPosterior):
            return _by_formula(subject)
        judgement = _by_own_folds(subject, cv, None if groups is None else subject.groups(groups))
        return _Found(subject.positions, subject.index, subject.fit.data.y, judgement)
    estimator = to_retrain(parts.estimator)
    training = Training.of(estimator, X, y, parts.weight, parts.params)
    given = training.y
    groups = None if groups is None else Groups.read(groups, len(given), row_index(X))
    training = training.told(groups)
    splits = make_splits(cv, X, given, groups, classifies=is_classifier(estimator))
    judgement = judge_by_folds(training, splits, estimator)
    return _Found(np.arange(len(given)), _index(X, y), given, judgement)


def _by_formula(subject: Subject) -> _Found:
    fit = require(subject.fit, HasPosterior)
    judgement = _by_own_folds(subject, None, None) if copies_vouch(fit) else judge_fit(fit)
    rare = fit.leverage > _RARE * fit.leverage[subject.present].mean()
    more = {
        "residual": fit.memorability("residual"),
        "leverage": fit.leverage,
        "loo_unreliable": fit.unreliable,
    }
    return _Found(subject.positions, subject.index, fit.data.y, judgement, rare, more)


def _by_own_folds(subject: Subject, cv: Any, groups: Groups | None) -> Judgement:
    data, rows = subject.fit.data, subject.given_rows
    rows = rows.values if isinstance(rows, Table) else rows
    splits = make_splits(cv, rows, data.y, groups, classifies=data.codes is not None)
    return judge_fit_by_folds(subject, splits)


def _index(*tables: Any) -> Any:
    """The first index that one of these tables has."""
    return next((index for index in map(row_index, tables) if index is not None), None)
