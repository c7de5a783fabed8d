"""The methods by which every estimator says what would change without some rows, or with more."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any

from sklearn.utils.validation import check_is_fitted

from memorable.devices import Array
from memorable.fit import Fit, HasEffects, HasPosterior, addition, removal, require
from memorable.fit.diagnostics import as_table
from memorable.fit.group_removal import leave_out
from memorable.fit.groups import Groups, check_refine
from memorable.fit.influence import group_influence, helpful_sign, influence, most_influential
from memorable.fit.outputs import QueryOutput
from memorable.memory import explaining_shortage
from memorable.rows import Rows, row_index, select_rows
from memorable.samples import as_rows, with_targets
from memorable.validation import check_flag, check_number, check_option

if TYPE_CHECKING:
    import pandas as pd

_FEWER = "Pass fewer rows or queries at a time."


class WhatIf(ABC):
    """The part of ``MemorableModel`` that changes the training rows in thought."""

    _fit: Fit

    @abstractmethod
    def _check_queries(self, X: Any) -> Rows:
        """Rows as the fit takes them."""

    @property
    def method_(self) -> str:
        """Where the effects come from: ``"formula"`` or ``"retraining"``."""
        check_is_fitted(self)
        return str(require(self._fit, HasEffects).origin()["method"])

    @property
    def fidelity_(self) -> float:
        """The :term:`LDS` of the effects on refits that took no part in them; NaN for a formula."""
        check_is_fitted(self)
        return float(require(self._fit, HasEffects).origin()["fidelity"])

    def _with_query_targets(self, X: Any, y: Any) -> tuple[Any, Any]:
        """A classifier explains its own prediction, whatever labels the queries carry."""
        check_is_fitted(self)
        return (as_rows(X), y) if self._fit.likelihood.classifies else with_targets(X, y)

    @explaining_shortage("Leaving out rows", "Use smaller groups, or fewer rows.")
    def loo_predict(
        self, method: str = "predict", *, refine: bool = False, groups: Any = None
    ) -> Array:
        """Predict each training row as if it had been left out, from the one fit.

        This is exact for ridge and for Gaussian GPs, and one Newton step otherwise. It warns
        when the rows in ``loo_unreliable_`` are over 1% of the rows or 10% of the deviance, and
        for any group whose step cannot be trusted.

        Parameters
        ----------
        method : str, default="predict"
            ``"predict"``, ``"latent"`` (the mean of ``predict_latent``), or for a classifier
            ``"predict_proba"``, ``"predict_log_proba"`` or ``"decision_function"``.
        refine : bool, default=False
            Really refit without each row in ``loo_unreliable_``, or without each such group, at
            the cost of one fit each.
        groups : array-like of shape (n_rows,), default=None
            A label for each training row. A row is then left out with its whole group. A pandas
            Series is matched by its index.

        Returns
        -------
        predictions : ndarray
            As from ``cross_val_predict`` with ``LeaveOneOut`` or ``LeaveOneGroupOut``, except that
            all that was tuned on the full data stays fixed.
        """
        self._check_method(method)
        check_flag("refine", refine)
        if groups is None:
            return removal.loo_predict(require(self._fit, HasPosterior), method, refine=refine)
        if not refine:  # sums of effects cannot say what a model makes of rows that it never saw
            require(self._fit, HasPosterior, "Or pass refine=True, to refit without each group.")
        found = leave_out(self._fit, self._groups(groups), refine=refine, method=method)
        return found.loo_predict(method)

    @explaining_shortage("Influence", _FEWER)
    def influence(
        self,
        X: Any,
        y: Any = None,
        *,
        output: str = "auto",
        groups: Any = None,
        refine: bool = False,
    ) -> Array:
        """Estimate each query's output with each training row, minus without it.

        Parameters
        ----------
        X : array-like of shape (n_queries, n_features)
            Queries.
        y : array-like of shape (n_queries,), default=None
            Their labels or targets, for a margin or a loss. A classifier's default is the class
            that the full model predicts.
        output : {"auto", "latent", "loss", "margin"}, default="auto"
            A margin is ``log p / (1 - p)`` of class ``y``, at the latent mean. ``"auto"`` is the
            margin for a classifier and the latent for a regressor.
        groups : array-like of shape (n_rows,), default=None
            A label for each training row. There is then one column for each group, in the order of
            ``numpy.unique(groups)``. A group is left out as a whole, which is not the sum of its
            rows' effects.
        refine : bool, default=False
            Really refit without each group whose Newton step cannot be trusted.

        Returns
        -------
        influence : ndarray of shape (n_queries, n_rows) or (n_queries, n_rows, n_outputs)
            A row that supports a prediction has a positive margin and a negative loss. The third
            axis is there only for the latent of a model with several outputs.
        """
        X, y = self._with_query_targets(X, y)
        X = self._check_queries(X)
        check_refine(refine, groups)
        measure = QueryOutput.of(self._fit, X, y, output)
        if groups is None:
            return influence(require(self._fit, HasEffects), X, measure)
        found = leave_out(self._fit, self._groups(groups), refine=refine)
        return group_influence(found, X, measure)

    @explaining_shortage("Influence", _FEWER)
    def most_influential(
        self, X: Any, k: int, y: Any = None, *, output: str = "auto", order: str = "absolute"
    ) -> tuple[Array, Array]:
        """Find the training rows with the most ``influence`` on each query.

        It never holds the influence on more than a few queries, so it serves millions of rows.

        Parameters
        ----------
        X : array-like of shape (n_queries, n_features)
            Queries.
        k : int
            How many rows for each query, or all of them where there are fewer.
        y : array-like of shape (n_queries,), default=None
            As in ``influence``.
        output : {"auto", "latent", "loss", "margin"}, default="auto"
            As in ``influence``. It must be one number for each query.
        order : {"absolute", "helpful", "harmful"}, default="absolute"
            A helpful row raises the margin or lowers the loss. It raises a latent, or, if ``y``
            is given, moves it towards ``y``. A harmful row does the opposite.

        Returns
        -------
        rows : ndarray of int of shape (n_queries, k)
            Positions in the training data, the most influential first.
        effects : ndarray of shape (n_queries, k)
            Their entries of ``influence``.
        """
        X, y = self._with_query_targets(X, y)
        X, fit = self._check_queries(X), require(self._fit, HasEffects)
        check_number("k", k, at_least=0, integer=True)
        check_option("order", order, ("absolute", "helpful", "harmful"))
        measure = QueryOutput.of(fit, X, y, output)
        if measure.name == "latent" and measure.target.shape[1] > 1:
            raise ValueError(
                f"The latent has {measure.target.shape[1]} outputs, so it cannot rank rows. Use "
                "output='loss', or a classifier's 'margin'."
            )
        if order == "absolute":
            return most_influential(fit, X, measure, k, None)
        sign = helpful_sign(fit, X, y, measure)
        return most_influential(fit, X, measure, k, sign if order == "helpful" else -sign)

    @explaining_shortage("Removing these rows", _FEWER)
    def predict_without(
        self, X: Any, rows: Any, method: str = "predict", *, refine: bool = False
    ) -> Array:
        """Predict as if some training rows had been left out together.

        This is one Newton step for the whole group, so it sees rows that mask each other. It is
        exact for ridge and for Gaussian GPs. Otherwise it warns where the step is too long to
        trust, as it often is for a large group that was chosen for its effect.

        Parameters
        ----------
        X : array-like of shape (n_queries, n_features)
            Queries.
        rows : array-like of int, or boolean mask of shape (n_rows,)
            Positions of the training rows to leave out. A pandas Series is matched by its index.
        method : str, default="predict"
            As in ``loo_predict``.
        refine : bool, default=False
            Really refit without the rows, with all that was tuned held fixed.

        Returns
        -------
        predictions : ndarray
            As from ``method``.
        """
        self._check_method(method)
        check_flag("refine", refine)
        X, rows = self._check_queries(X), self._select(rows)
        return removal.predict_without(self._fit, X, rows, method, refine=refine)

    @explaining_shortage("Adding these rows", _FEWER)
    def predict_with(
        self,
        X: Any,
        X_new: Any,
        y_new: Any,
        method: str = "predict",
        *,
        without: Any = None,
        refine: bool = False,
    ) -> Array:
        """Predict as if some rows had been added to the training data, or relabelled.

        This is exact for ridge and for Gaussian GPs. Otherwise it warns where the change is too
        large to trust. A new row that reaches where the fit has no weights costs one real refit:
        a category that no training row has, say, or a point that a GP needs as an inducing point.

        Parameters
        ----------
        X : array-like of shape (n_queries, n_features)
            Queries.
        X_new : array-like of shape (n_new, n_features)
            The rows to add. Each has a sample weight of 1.
        y_new : array-like of shape (n_new,) or (n_new, n_targets)
            Their labels, which must be among ``classes_``, or their targets.
        method : str, default="predict"
            As in ``loo_predict``.
        without : array-like of int, or boolean mask of shape (n_rows,), default=None
            Training rows to leave out at the same time. To relabel rows, name them here, and add
            them again with their new labels.
        refine : bool, default=False
            Really refit, with all that was tuned held fixed.

        Returns
        -------
        predictions : ndarray
            As from ``method``.
        """
        self._check_method(method)
        check_flag("refine", refine)
        X_new, y_new = with_targets(X_new, y_new)
        if y_new is None:
            raise ValueError("y_new must hold the new rows' labels. Without them, use score_rows.")
        X, fit = self._check_queries(X), require(self._fit, HasPosterior)
        rows = self._select([] if without is None else without, "without")
        new = addition.new_rows(fit, self._check_queries(X_new), y_new)
        return addition.predict_with(fit, X, new, rows, method, refine=refine)

    @explaining_shortage("Scoring these rows", _FEWER)
    def score_rows(self, X: Any, y: Any = None) -> "pd.DataFrame":
        """Score rows that were not fitted, each as if it alone had been added.

        A high leverage says that the model would learn much from the row, and it needs no label.
        That serves to choose the rows to label next, and to find novel ones.

        Parameters
        ----------
        X : array-like of shape (n_new, n_features)
            The rows to score.
        y : array-like of shape (n_new,) or (n_new, n_targets), default=None
            Their labels or targets. Without them, a row is taken to leave its prediction as it is.

        Returns
        -------
        table : DataFrame
            One line per row, with the index of ``X`` if that is a DataFrame. The columns are
            ``leverage``, ``lambda`` and, given ``y``, ``residual``: what ``diagnostics`` would show
            for the row in a fit that includes it.
        """
        X, y = with_targets(X, y)
        rows = self._check_queries(X)
        return as_table(
            addition.score_rows(require(self._fit, HasPosterior), rows, y), row_index(X)
        )

    def _check_method(self, method: str) -> None:
        check_is_fitted(self)
        check_option("method", method, self._fit.likelihood.methods)

    def _select(self, rows: Any, name: str = "rows") -> Array:
        return select_rows(rows, len(self._fit.weight), self._fit.data.index, name)

    def _groups(self, groups: Any) -> Groups:
        return Groups.read(groups, len(self._fit.weight), self._fit.data.index)
