"""Which training rows, or groups of them, hurt a held-out score."""

from typing import TYPE_CHECKING, Any

import numpy as np
from sklearn.metrics import get_scorer_names

from memorable.applications.scorer_metric import ScorerMetric
from memorable.applications.torch_jobs import metric_table, with_module_read
from memorable.estimators.torch_model import TorchModel
from memorable.estimators.unwrap import by_position, unwrap
from memorable.fit import HasEffects, require
from memorable.fit.diagnostics import as_table
from memorable.fit.group_removal import leave_out
from memorable.fit.groups import check_refine
from memorable.fit.metric import METRICS, Metric, group_effects, row_effects
from memorable.memory import explaining_shortage
from memorable.ranking import top_rows
from memorable.samples import with_targets

if TYPE_CHECKING:
    import pandas as pd


@explaining_shortage("The influence on the metric", "Use fewer held-out rows, or smaller groups.")
def metric_influence(
    estimator: Any,
    X: Any = None,
    y: Any = None,
    *,
    X_test: Any,
    y_test: Any = None,
    metric: Any = "loss",
    groups: Any = None,
    refine: bool = False,
    sample_weight_test: Any = None,
) -> "pd.DataFrame":
    """Rank the training rows, or groups of them, by how much they worsen a held-out metric.

    Read more in the :ref:`guide <harmful_rows>`.

    Parameters
    ----------
    estimator : estimator or Pipeline
        Any classifier or regressor. If it is not fitted, a clone is fitted on ``X`` and ``y``.
        Or a model from :func:`~memorable.from_torch`, whose groups are the sums of their rows.
    X, y : array-like, default=None
        The training rows and their labels or targets. A fitted Pipeline needs ``X`` only to know
        the index of your DataFrame.
    X_test : array-like of shape (n_queries, n_features)
        Held-out rows, as ``estimator.predict`` takes them.
    y_test : array-like of shape (n_queries,) or (n_queries, n_targets)
        Their labels or targets. It may be ``None`` if your own ``metric`` needs none.
    metric : {"loss", "error"}, scorer name or callable, default="loss"
        A scikit-learn scorer's name, such as ``"roc_auc"``, is higher when better. The others are
        lower when better. ``"loss"`` is the mean of the loss that the model minimises:
        the log-loss for a classifier, and half the squared error for ridge. ``"error"`` is a
        regressor's mean squared error, or the mean probability that a classifier gives to wrong
        classes. A function ``metric(y, prediction)`` gets torch tensors, and returns one number by
        differentiable operations. For a classifier, ``y`` holds positions in ``classes_`` and
        ``prediction`` has a column of probabilities for each class. All are taken at the latent
        mean.
    groups : array-like of shape (n_rows,), default=None
        A label for each training row. Each group is then left out as a whole.
    refine : bool, default=False
        Really refit without each group whose Newton step cannot be trusted.
    sample_weight_test : array-like of shape (n_queries,), default=None
        The weights of the held-out rows in the mean. A function gets them as ``sample_weight``.

    Returns
    -------
    table : DataFrame
        The most harmful first. ``effect`` is the metric with the row or group minus without it, so
        a harmful one's is positive, or negative under a scorer. ``attrs`` has the ``"method"`` and
        its ``"fidelity"``. Rows come under the index of your DataFrame, with their
        positions in ``row``; their effects are of first order in the change of the predictions.
        Groups have their labels in ``group``, and the metric is computed anew without each.

    See Also
    --------
    LocalDatamodel : With ``scoring``, the same from more refits, and for a scorer of your own.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from memorable import MemorableLogistic, metric_influence
    >>> X, y = load_iris(return_X_y=True)
    >>> y[4] = 2  # a wrong label
    >>> table = metric_influence(
    ...     MemorableLogistic(), X[::2], y[::2], X_test=X[1::2], y_test=y[1::2]
    ... )
    >>> table.row.iloc[0].item()
    2
    """
    table: pd.DataFrame
    estimator, X, y = with_module_read(estimator, X, y)
    if isinstance(estimator, TorchModel):
        unused = {"refine": refine, "sample_weight_test": sample_weight_test}
        table = metric_table(estimator, X_test, y_test, metric, groups, **unused)
        return table
    scores = isinstance(metric, str) and metric in get_scorer_names()
    if not (scores or callable(metric) or (isinstance(metric, str) and metric in METRICS)):
        raise ValueError(
            f"metric must be one of {list(METRICS)}, the name of a scikit-learn scorer, or a "
            f"function; got {metric!r}."
        )
    X_test, y_test = with_targets(X_test, y_test)
    if y_test is None and not callable(metric):
        raise ValueError(f"metric={metric!r} needs y_test.")
    check_refine(refine, groups)
    subject = unwrap(estimator, X, y)
    fit, queries = subject.fit, subject.rows(X_test)
    given = queries, y_test, metric, sample_weight_test
    measure = (
        ScorerMetric.named(subject, *given, refits=refine) if scores else Metric.of(fit, *given)
    )
    sign, able = -1 if scores else 1, require(fit, HasEffects)
    if groups is None:
        effects = row_effects(able, queries, measure)
        order = top_rows(sign * effects, len(effects))
        table = by_position(subject.positions[order], subject.index, {"effect": effects[order]})
    else:
        removal = leave_out(fit, subject.groups(groups), refine=refine)
        effects = group_effects(removal, queries, measure)
        order = top_rows(sign * effects, len(effects))
        table = as_table({"group": removal.groups.labels[order], "effect": effects[order]}, order)
    exact = groups is not None and removal.refitted.all()
    table.attrs |= {"method": "retraining", "fidelity": np.nan} if exact else able.origin()
    return table
