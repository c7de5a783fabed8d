"""Keeping or dropping training rows by their memorability."""

import copy
import warnings
from dataclasses import replace
from numbers import Integral
from typing import Any, Self

import numpy as np
from sklearn.base import MetaEstimatorMixin, clone, is_classifier
from sklearn.utils import _safe_indexing, check_random_state, get_tags, indexable

from memorable.applications import coverage
from memorable.applications.draws import blend, capped_chances, quotas, systematic_draw
from memorable.devices import Array
from memorable.estimators.pipelines import is_fitted, is_sampler
from memorable.estimators.refit import refit
from memorable.estimators.state import VersionedEstimator, all_or_nothing, forget_fit
from memorable.estimators.unwrap import Parts, Subject, unwrap
from memorable.fit import CRITERIA, HasPosterior, require
from memorable.ranking import top_rows
from memorable.samples import with_targets
from memorable.validation import check_flag, check_number, check_option, check_sample_weight


class MemorableSampler(MetaEstimatorMixin, VersionedEstimator):  # type: ignore[misc]
    """Keep or drop the most memorable training rows.

    It is a step for an :class:`imblearn.pipeline.Pipeline`, which resamples when it fits and never
    when it predicts. A scikit-learn Pipeline cannot drop rows. Read more in the
    :ref:`guide <sampling>`.

    Parameters
    ----------
    estimator : estimator or Pipeline
        The model that scores the rows: any classifier or regressor that
        :ref:`has the criterion <foreign-jobs>`, or a Pipeline that ends in one. A
        clone is fitted. To reuse a fit on the same rows, wrap it in a
        :class:`~sklearn.frozen.FrozenEstimator`.
    k : int or float, default=0.5
        How many rows to select, or what share of them. Rows of weight 0 are never selected.
    criterion : {"residual", "leverage", "lambda", "loo_loss", "coverage"}, default="leverage"
        A score, as in ``memorability``; a row whose score is undefined counts as the most
        memorable. Or ``"coverage"``, which selects a varied set of typical rows, and is the best
        for keeping very few. It needs a model that has leverage, and ``selection="top"``.
    action : {"keep", "drop"}, default="keep"
        What to do with the selected rows. To keep the least memorable, drop the others.
    selection : {"top", "weighted"}, default="top"
        ``"top"`` takes the highest scores. ``"weighted"`` draws without replacement, with chances
        that are four fifths proportional to the scores and one fifth uniform. Together with
        ``sample_weight_``, the kept rows are then a coreset.
    per_class : bool, default=False
        Select ``k`` rows, or that share, from each class.
    random_state : int, RandomState or None, default=None
        Decides a weighted draw, and which rows coverage compares when there are many.

    Attributes
    ----------
    sample_indices_ : ndarray of shape (n_kept,)
        The positions of the rows that are kept, in ascending order.
    sample_weight_ : ndarray of shape (n_kept,)
        Their sample weights. If they were drawn to be kept, each is divided by its chance, so that
        any weighted sum over them is unbiased for the sum over all rows.
    scores_ : ndarray of shape (n_rows,)
        The memorability of every row. For coverage, it is 1 if the row is selected, and else 0.
    estimator_ : estimator
        The model that was fitted on all rows.
    n_features_in_ : int
        The number of features.
    feature_names_in_ : ndarray of shape (n_features,)
        Their names, if ``X`` had them.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from memorable import MemorableLogistic, MemorableSampler
    >>> X, y = load_iris(return_X_y=True)
    >>> sampler = MemorableSampler(MemorableLogistic(), k=10, per_class=True)
    >>> X_kept, y_kept = sampler.fit_resample(X, y)
    >>> X_kept.shape
    (30, 4)
    >>> MemorableLogistic().fit(X_kept, y_kept).score(X, y) > 0.9
    True
    """

    def __init__(
        self,
        estimator: Any,
        k: float = 0.5,
        *,
        criterion: str = "leverage",
        action: str = "keep",
        selection: str = "top",
        per_class: bool = False,
        random_state: Any = None,
    ) -> None:
        self.estimator = estimator
        self.k = k
        self.criterion = criterion
        self.action = action
        self.selection = selection
        self.per_class = per_class
        self.random_state = random_state

    @all_or_nothing
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit the model, and choose the rows.

        Parameters
        ----------
        X : array-like, DataFrame or sparse matrix of shape (n_rows, n_features)
            Training rows, in any form that the estimator takes.
        y : array-like of shape (n_rows,) or (n_rows, n_targets)
            Labels or targets.
        sample_weight : array-like of shape (n_rows,), default=None
            Non-negative weights for the model. A frozen model keeps those that it was fitted with.

        Returns
        -------
        self : object
            The fitted sampler. If fitting fails, it is left as it was.
        """
        self._check_params()
        generator = check_random_state(self.random_state)
        forget_fit(self)
        self.estimator_ = fitted = refit(self.estimator, X, y, sample_weight)
        frozen = is_fitted(clone(self.estimator))
        parts = Parts.of(fitted)  # one of ours keeps its own weights
        parts = parts if parts.ours else replace(parts, weight=sample_weight)
        subject = unwrap(parts, X, y, sure=not frozen)
        if any(map(is_sampler, subject.steps)):
            raise ValueError("estimator drops rows itself. Put its sampler before this one.")
        for name in ("n_features_in_", "feature_names_in_"):
            if hasattr(fitted, name):
                setattr(self, name, getattr(fitted, name))
        if self.criterion == "coverage":
            self.scores_ = self._cover(subject, generator)
        else:
            self.scores_ = subject.model.memorability(self.criterion)
        chance, selected = self._select(subject, self.scores_, generator)
        kept = np.flatnonzero(selected if self.action == "keep" else ~selected)
        self._check_kept(subject, kept)
        weight = check_sample_weight(sample_weight, len(chance))
        if frozen:
            weight = _frozen_weights(subject, None if sample_weight is None else weight)
        weight = weight[kept]
        self.sample_indices_ = kept
        self.sample_weight_ = weight / chance[kept] if self.action == "keep" else weight
        return self

    def fit_resample(self, X: Any, y: Any, sample_weight: Any = None) -> tuple[Any, Any]:
        """Fit the model, and return the rows that are kept.

        Parameters
        ----------
        X, y, sample_weight
            As in :meth:`fit`.

        Returns
        -------
        X_kept, y_kept : array-like
            The rows at ``sample_indices_``. A DataFrame keeps its index and its types.
        """
        X, y = indexable(*with_targets(X, y))
        kept = self.fit(X, y, sample_weight).sample_indices_
        return _safe_indexing(X, kept), _safe_indexing(y, kept)

    def get_metadata_routing(self) -> Any:
        """Return the metadata requests, in which ``fit_resample`` follows ``set_fit_request``.

        Returns
        -------
        routing : MetadataRequest
            As in scikit-learn.
        """
        routing = super().get_metadata_routing()
        resample = getattr(routing, "fit_resample", None)  # importing imbalanced-learn adds it
        if resample is not None and resample.requests.get("sample_weight") is None:
            resample.add_request(param="sample_weight", alias=routing.fit.requests["sample_weight"])
        return routing

    def _check_params(self) -> None:
        parts = Parts.of(self.estimator)
        if isinstance(self.k, Integral):
            check_number("k", self.k, at_least=int(self.action == "keep"), integer=True)
        else:
            check_number("k, as a share,", self.k, at_least=0, at_most=1)
        check_option("criterion", self.criterion, (*CRITERIA, "coverage"))
        check_option("action", self.action, ("keep", "drop"))
        check_option("selection", self.selection, ("top", "weighted"))
        check_flag("per_class", self.per_class)
        if self.per_class and not is_classifier(parts.model):
            raise ValueError("per_class=True needs a classifier.")
        if self.criterion == "coverage":
            parts.require(HasPosterior)
            if self.selection != "top":
                raise ValueError("criterion='coverage' draws nothing, so leave selection='top'.")

    def _count(self, n_rows: int) -> int:
        """How many of so many rows are selected."""
        k = int(self.k) if isinstance(self.k, Integral) else round(self.k * n_rows)
        return min(max(k, int(self.action == "keep" and self.k > 0)), n_rows)

    def _cover(self, subject: Subject, generator: Any) -> Array:
        """1 for each row that coverage selects. The classes keep their shares, if they can."""
        fit, rows = require(subject.fit, HasPosterior), subject.present
        codes = np.zeros(len(rows), np.intp) if fit.data.codes is None else fit.data.codes[rows]
        if self.per_class:
            quota = np.array([self._count(size) for size in np.bincount(codes)])
        else:
            quota = quotas(codes, self._count(len(rows)), even=False)
        counts = (fit.weight * fit.curvature_trace**coverage.POWER)[rows]
        picked, _ = coverage.covering_rows(
            fit, rows, codes, counts, quota, generator, own_targets=True
        )
        return np.isin(np.arange(len(fit.weight)), rows[picked]).astype(float)

    def _select(self, subject: Subject, scores: Array, generator: Any) -> tuple[Array, Array]:
        """Each row's chance of being selected, and whether it was."""
        scores = np.nan_to_num(scores, nan=np.nextafter(np.nanmax(scores, initial=0), np.inf))
        chance, selected = np.zeros(len(scores)), np.zeros(len(scores), dtype=bool)
        for rows in subject.classes() if self.per_class else [subject.present]:
            k = self._count(len(rows))
            if self.selection == "top" or k in (0, len(rows)):
                chosen = rows[top_rows(scores[rows], k)]
                chance[chosen] = 1
            else:
                chance[rows] = _chances(scores[rows], k)
                chosen = rows[systematic_draw(chance[rows], k, generator)]
            selected[chosen] = True
        return chance, selected

    def _check_kept(self, subject: Subject, kept: Array) -> None:
        if not np.isin(subject.present, kept).any():
            raise ValueError(f"k={self.k!r} with action={self.action!r} leaves no rows.")
        if subject.fit.data.codes is None:
            return
        labels = subject.fit.data.y
        lost = np.setdiff1d(labels[subject.present], labels[np.intersect1d(kept, subject.present)])
        if len(lost):
            warnings.warn(
                f"No row of class {lost.tolist()} is kept. Change k, or use per_class=True.",
                UserWarning,
                stacklevel=3,
            )

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "sample_indices_")

    def __sklearn_tags__(self) -> Any:
        tags, inner = super().__sklearn_tags__(), get_tags(self.estimator)
        tags.input_tags, tags.target_tags = map(copy.copy, (inner.input_tags, inner.target_tags))
        tags.target_tags.required = True
        return tags


def _frozen_weights(subject: Subject, given: Array | None) -> Array:
    """The sample weights that a frozen model was fitted with, unless it had none."""
    own = subject.fit.data.sample_weight
    if given is None:
        return own
    if (own != 1).any() and not np.allclose(given[own > 0], own[own > 0], rtol=1e-9, atol=0):
        raise ValueError(
            "sample_weight differs from the weights that the frozen model was fitted with. Leave "
            "it out to keep those."
        )
    return given


def _chances(scores: Array, k: int) -> Array:
    """Chances that sum to ``k``, in proportion to the smoothed scores but never over 1."""
    return capped_chances(blend(scores.clip(min=0), np.ones(len(scores))), k)
