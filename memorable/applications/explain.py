"""The training rows that most support one prediction, and those that most oppose it."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np
from sklearn.base import is_classifier
from sklearn.utils.validation import check_is_fitted

from memorable.applications.torch_jobs import ORIGIN, labels_of, with_module_read
from memorable.datamodel import LocalDatamodel
from memorable.devices import Array
from memorable.estimators.torch_model import TorchModel
from memorable.estimators.unwrap import Parts, by_position, unwrap
from memorable.fit import HasEffects, require
from memorable.ranking import top_rows
from memorable.rows import count_rows, row_index
from memorable.validation import check_number

if TYPE_CHECKING:
    import pandas as pd


def explain_prediction(
    estimator: Any,
    X: Any = None,
    y: Any = None,
    *,
    query: Any,
    y_query: Any = None,
    k: int = 5,
    target: int | None = None,
) -> "pd.DataFrame":
    """Find the training rows that most support one prediction, and that most oppose it.

    A supporter raises a classifier's margin or a regressor's prediction, or lowers a loss. Read
    more in the :ref:`guide <explaining>`.

    Parameters
    ----------
    estimator : estimator, Pipeline or LocalDatamodel
        Any classifier or regressor, or a model from :func:`~memorable.from_torch`.
        Its ``influence`` is used. If it is not fitted, a clone
        is fitted on ``X`` and ``y``. Or a fitted :class:`~memorable.LocalDatamodel` around any
        estimator, whose ``weights_`` are used.
    X, y : array-like, default=None
        The training rows and their labels or targets. Another library's model needs both. A
        fitted Pipeline that ends in one of ours needs ``X`` only to know your DataFrame's index.
    query : array-like or int
        One row or several, as ``estimator.predict`` takes them. For a datamodel, positions among
        its queries.
    y_query : label or float, default=None
        For a classifier, the class whose margin is explained; by default, the predicted one. For
        a regressor, the true target: the loss is then explained in place of the prediction. A
        datamodel settled this when it was fitted.
    k : int, default=5
        The most rows on each side.
    target : int, default=None
        Which prediction to explain, if a regressor has several targets.

    Returns
    -------
    table : DataFrame
        The supporters and then the opponents, each strongest first, under the index of your
        DataFrame. The columns are ``row`` (the position in ``X``), ``side`` (``"supports"`` or
        ``"opposes"``), ``label`` (where it is known), ``effect`` (the output with the row minus
        without it) and, from a datamodel, ``effect_se``. With several queries, ``query`` has
        their positions. ``table.attrs`` has the ``"output"``, the ``"method"`` and its
        ``"fidelity"``.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from memorable import MemorableLogistic, explain_prediction
    >>> X, y = load_iris(return_X_y=True)
    >>> table = explain_prediction(MemorableLogistic(), X[:-1], y[:-1], query=X[-1], k=1)
    >>> table[["side", "label"]].to_numpy().tolist()
    [['supports', 2], ['opposes', 1]]
    """
    check_number("k", k, at_least=1, integer=True)
    check_number("target", target, at_least=0, integer=True, also=[None])
    if isinstance(estimator, LocalDatamodel):
        if y_query is not None:
            raise ValueError("A datamodel takes y_query when it is fitted, not here.")
        several = np.ndim(query) == 1 and np.asarray(query).dtype.kind in "iu"
        queries = list(query) if several else [query]
        table = _together(
            [_from_datamodel(estimator, X, y, at, k, target) for at in queries], queries
        )
        table.attrs |= {"method": "retraining", "fidelity": estimator.fidelity_}
        return table
    estimator, X, y = with_module_read(estimator, X, y)
    if isinstance(estimator, TorchModel):
        effects, known = estimator.influence(query, y_query), labels_of(estimator)
        columns = ({**known, "effect": _one_target(each, target)} for each in effects)
        every = np.arange(effects.shape[1])
        tables = [_both_sides(every, None, each, estimator.output_, k) for each in columns]
        table = _together(tables, range(len(tables)))
        table.attrs |= ORIGIN
        return table
    subject = unwrap(estimator, X, y)
    rows, classifies = subject.queries(query), subject.fit.likelihood.classifies
    output = "margin" if classifies else "latent" if y_query is None else "loss"
    if y_query is not None and np.size(y_query) % count_rows(rows):
        raise ValueError(f"y_query must have an entry for each of the {count_rows(rows)} queries.")
    if y_query is not None:
        y_query = np.ravel(y_query) if classifies else np.reshape(y_query, (count_rows(rows), -1))
    elif classifies:
        y_query = subject.model.predict(rows)
    labels = subject.fit.data.y
    tables = [
        _both_sides(
            subject.positions,
            subject.index,
            {"label": labels, "effect": _one_target(each, target)},
            output,
            k,
        )
        for each in subject.model.influence(rows, y_query, output=output)
    ]
    table = _together(tables, range(len(tables)))
    table.attrs |= require(subject.fit, HasEffects).origin()
    if classifies:
        table.attrs["class"] = y_query.tolist() if len(tables) > 1 else y_query.tolist()[0]
    return table


def _together(tables: list["pd.DataFrame"], queries: Iterable[int]) -> "pd.DataFrame":
    import pandas as pd

    if len(tables) == 1:
        return tables[0]
    for table, query in zip(tables, queries, strict=True):
        table.insert(0, "query", query)
    return pd.concat(tables)


def _from_datamodel(
    datamodel: LocalDatamodel, X: Any, y: Any, query: Any, k: int, target: int | None
) -> "pd.DataFrame":
    check_is_fitted(datamodel)
    if np.ndim(query):
        raise ValueError(
            "For a datamodel, query is a position among the queries that it was fitted with. To "
            "use influence on a new row, pass its estimator_."
        )
    check_number("query", query, at_least=0, below=len(datamodel.weights_), integer=True)
    if datamodel.output_ == "latent" and is_classifier(datamodel) and datamodel.output != "auto":
        raise ValueError(
            "A classifier's latent does not say which rows support a class. Fit the datamodel "
            "with output='margin'."
        )
    if hasattr(datamodel, "groups_"):
        raise ValueError(
            "This datamodel has weights for groups, not rows. Read weights_[query] beside groups_."
        )
    rows, index = datamodel.candidates_, row_index(X)
    if isinstance(model := datamodel.estimator_, TorchModel):
        X, y = None, labels_of(model).get("label")
    elif (parts := Parts.of(model)).can_freeze:
        subject = unwrap(parts, X, y)
        y, index = subject.fit.data.y, subject.index
    for name, given in (("X", X), ("y", y)):
        if given is not None and count_rows(given) <= rows.max():
            raise ValueError(f"{name} must hold all the datamodel's training rows, in their order.")
    columns = {} if y is None else {"label": np.asarray(y)[rows]}
    columns["effect"] = _one_target(datamodel.weights_[query], target)
    columns["effect_se"] = _one_target(datamodel.weights_se_[query], target)
    return _both_sides(rows, index, columns, datamodel.output_, k)


def _one_target(values: Array, target: int | None) -> Array:
    if values.ndim == 1:
        if target is not None:
            raise ValueError("target is for the prediction of a regressor with several targets.")
        return values
    check_number("With several targets, target", target, below=values.shape[1], integer=True)
    return values[:, target]


def _both_sides(
    positions: Array, index: Any, columns: dict[str, Array], output: str, k: int
) -> "pd.DataFrame":
    support = -columns["effect"] if output == "loss" else columns["effect"]
    supporters, opponents = top_rows(support, k), top_rows(-support, k)
    rows = np.r_[supporters[support[supporters] > 0], opponents[support[opponents] < 0]]
    chosen = {name: values[rows] for name, values in columns.items()}
    side = np.where(support[rows] > 0, "supports", "opposes")
    table = by_position(positions[rows], index, {"side": side, **chosen})
    table.attrs["output"] = output
    return table
