"""Ranking the training rows by how likely their label or target is to be wrong."""

from typing import TYPE_CHECKING, Any

import numpy as np
from sklearn.base import clone
from sklearn.compose import TransformedTargetRegressor
from sklearn.dummy import DummyRegressor
from sklearn.linear_model import LinearRegression

from memorable.applications.labels.cost import folds_are_cheaper
from memorable.applications.labels.folds import (
    judge_by_folds,
    judge_fit_by_folds,
    judge_probabilities,
)
from memorable.applications.labels.judgement import Judgement
from memorable.applications.labels.one_fit import judge_fit
from memorable.applications.torch_jobs import held_out_probabilities
from memorable.devices import Array
from memorable.estimators.pipelines import ending_in
from memorable.estimators.torch_model import TorchModel
from memorable.estimators.unwrap import Parts, Subject, by_position, unwrap
from memorable.fit import HasPosterior, require
from memorable.ranking import top_rows
from memorable.rows import count_rows, row_index
from memorable.samples import with_targets
from memorable.validation import check_number, check_targets

if TYPE_CHECKING:
    import pandas as pd

WRONG, RARE, ORDINARY = "probably wrong", "rare but right", "ordinary"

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
    params: Any = None,
) -> "pd.DataFrame":
    """Rank the training rows by how strongly the other rows contradict their label or target.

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
        The score past which a row is probably wrong. For a classifier, the default lets as many
        rows pass as seem to be wrong; pass 0 for just those that are likelier wrong than right.
        For a regressor it is the value that normal noise passes, on any row, in 5% of data
        sets.
    cv : int, splitter or iterable of splits, default=None
        The folds. If you give them, they are used for any model. By default, a model that takes
        no formula gets five. A number gives shuffled folds, the same each time, and stratified for
        a classifier. Each row must be held out exactly once.
    pred_probs : array-like of shape (n_rows, n_classes), default=None
        Each row's probabilities from a model that was not trained on it. Only ``y`` is then needed,
        and nothing is fitted. The columns follow the sorted labels, unless a DataFrame names them.
    params : dict, default=None
        The other arguments of the estimator's ``fit``, such as ``sample_weight``. As in
        scikit-learn's cross-validation, those with an entry for each row are cut to each fold.

    Returns
    -------
    table : DataFrame
        Every training row, the most suspect first, under the index of your DataFrame.
        ``table.attrs["threshold"]`` is the threshold that was used. The columns:

        row
            The position in ``X``.
        given_label, suggested_label
            The label or target, and what the other rows predict. Several targets are numbered.
        score
            For a classifier, the log-odds that the row belongs to the likeliest other class and not
            to the given one. For a regressor, the size of the error in robust standard deviations.
            NaN, with a warning, for a row that no other row says anything about.
        verdict
            ``"probably wrong"`` past the threshold: these are the rows to look at. Otherwise
            ``"rare but right"`` where leverage is over three times its mean, or ``"ordinary"``.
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
    if isinstance(estimator, TorchModel) and pred_probs is None:
        X, (y, pred_probs) = None, held_out_probabilities(estimator, y, cv, params)
    X, y = with_targets(X, y)
    if pred_probs is None:
        return _from_estimator(Parts.of(estimator, params=params), X, y, cv, threshold)
    given, judgement = judge_probabilities(pred_probs, y, getattr(estimator, "classes_", None))
    if X is not None and count_rows(X) != len(given):
        raise ValueError(f"X has {count_rows(X):,} rows, and y has {len(given):,}.")
    return _plain_table(_positions_in(X, y, pred_probs), given, judgement, threshold)


def _from_estimator(
    parts: Parts, X: Any, y: Any, cv: Any, threshold: float | None
) -> "pd.DataFrame":
    """By the formula if there is one that is worth its time, and otherwise by folds."""
    if isinstance(parts.model, TransformedTargetRegressor) and y is not None:
        return _of_transformed_targets(parts, X, y, cv, threshold)
    # Folds judge every row, whatever rows a sampler adds or drops.
    known = parts.has(HasPosterior) and not parts.samplers
    by_formula = cv is None and (parts.ours or (known and not folds_are_cheaper(parts, X, y)))
    if by_formula or (parts.ours and parts.fitted):
        subject = unwrap(parts, X, y)
        if cv is None and isinstance(subject.fit, HasPosterior):
            return rank_labels(subject, threshold)
        given, judgement = judge_fit_by_folds(subject, cv)
        return _plain_table((subject.positions, subject.index), given, judgement, threshold)
    given, judgement = judge_by_folds(parts, X, y, cv)
    return _plain_table(_positions_in(X, y), given, judgement, threshold)


def _of_transformed_targets(
    parts: Parts, X: Any, y: Any, cv: Any, threshold: float | None
) -> "pd.DataFrame":
    """Errors are judged where the regressor inside measures them, and shown in the units of y."""
    wrapper, given = parts.model, check_targets(y)
    inner = getattr(wrapper, "regressor_", wrapper.regressor) or LinearRegression()
    if not hasattr(wrapper, "transformer_"):
        wrapper = clone(wrapper).set_params(regressor=DummyRegressor()).fit(given, given)
    change, columns = wrapper.transformer_, given.reshape(len(given), -1)
    target = np.asarray(change.transform(columns.copy()))
    target = target[:, 0] if columns.shape[1] == 1 else target
    bare = Parts.of(ending_in(parts.estimator, inner), parts.weight, parts.params)
    table = _from_estimator(bare, X, target, cv, threshold)
    shown = {
        side: [x for x in table.columns if x.startswith(side)] for side in ("given", "suggested")
    }
    table[shown["given"]] = columns[table.row]
    table[shown["suggested"]] = np.asarray(
        change.inverse_transform(table[shown["suggested"]].to_numpy())
    )
    if row_index(X) is None and row_index(y) is not None:
        table.index = row_index(y)[table.row]
    return table


def _positions_in(*tables: Any) -> tuple[Array, Any]:
    """Every position in these tables, and the first index that one of them has."""
    given = [table for table in tables if table is not None]
    indexes = (index for index in map(row_index, given) if index is not None)
    return np.arange(count_rows(given[0])), next(indexes, None)


def _plain_table(
    rows: tuple[Array, Any], given: Array, judgement: Judgement, threshold: float | None
) -> "pd.DataFrame":
    unknown = dict.fromkeys(("residual", "leverage", "loo_unreliable"), np.full(len(given), np.nan))
    return _table(rows, given, judgement, threshold, False, unknown)


def rank_labels(subject: Subject, threshold: float | None = None) -> "pd.DataFrame":
    """The table of ``find_label_issues``, from a fit's formula."""
    fit, rows = require(subject.fit, HasPosterior), (subject.positions, subject.index)
    rare = fit.leverage > _RARE * fit.leverage[subject.present].mean()
    columns = {
        "residual": fit.memorability("residual"),
        "leverage": fit.leverage,
        "loo_unreliable": fit.unreliable,
    }
    return _table(rows, fit.data.y, judge_fit(fit), threshold, rare, columns)


def _table(
    rows: tuple[Array, Any],
    given: Array,
    judgement: Judgement,
    threshold: float | None,
    rare: Array | bool,
    more: dict[str, Array],
) -> "pd.DataFrame":
    """The table for ``rows``, which are positions and the index that they point into."""
    scores, threshold = judgement.scores, judgement.threshold if threshold is None else threshold
    right = (rare | np.isnan(scores)) & judgement.vouched
    columns = {
        "given_label": given,
        "suggested_label": judgement.suggested,
        "score": scores,
        "verdict": np.select([scores > threshold, right], [WRONG, RARE], ORDINARY),
    }
    table = by_position(*rows, columns | more).iloc[top_rows(scores, len(scores))].copy()
    table.attrs["threshold"] = float(threshold)
    return table
