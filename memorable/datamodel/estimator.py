"""The public face of the datamodel."""

import math
import os
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import MetaEstimatorMixin, is_classifier
from sklearn.utils import get_tags
from sklearn.utils.validation import check_is_fitted

from memorable.datamodel.arguments import Problem
from memorable.datamodel.measurement import measure
from memorable.datamodel.own_training import fitted_state
from memorable.datamodel.report import predict_outputs
from memorable.datamodel.running.progress import (
    Progress,
)
from memorable.datamodel.settings import check_settings
from memorable.devices import Array
from memorable.estimators import delegation
from memorable.estimators.state import VersionedEstimator, all_or_nothing, forget_fit
from memorable.estimators.torch_model import TorchModel
from memorable.estimators.unwrap import Parts
from memorable.samples import with_targets
from memorable.validation import check_number


class LocalDatamodel(MetaEstimatorMixin, VersionedEstimator):  # type: ignore[misc]
    """Measure, by retraining, what each candidate row adds to each query's output.

    Models are trained on a fixed base set plus random subsets of the candidates, and their outputs
    are explained as a sum of one weight per candidate. Read more in the
    :doc:`guide </guide/datamodel>`.

    Parameters
    ----------
    estimator : classifier or regressor
        Any scikit-learn estimator or Pipeline. It is cloned, never changed.
    n_subsets : int, default=256
        The subsets that the weights are estimated from; rounded up to even if they are paired. A
        guided network gives useful weights from 2.
    n_repeats : int, default=1
        The models trained on each subset, with different seeds. This package's convex models need
        only one, and ignore it. At equal cost, more subsets are better than more repeats.
    inclusion_prob : float, default=0.5
        The probability that a candidate is in a subset.
    weight_estimator : {"auto", "difference", "regression", "guided"}, default="auto"
        ``"difference"`` is the mean output with a candidate minus the mean without: unbiased and
        noisy, and its memory does not grow with ``n_subsets``. ``"regression"`` is a ridge
        regression of outputs on masks. ``"guided"`` centres that regression on a guide, the
        first guess of a formula or of kernel smoothers, and needs far fewer subsets. ``"auto"`` is
        guided wherever a guide can be had.
    paired : bool or "auto", default="auto"
        Draw each subset with its complement, on the same seeds. That cancels pairwise
        interactions but halves the equations. ``"auto"`` pairs this package's estimators when they
        are guided at ``inclusion_prob=0.5``.
    output : {"auto", "latent", "loss", "margin"}, default="auto"
        As in ``influence``: by default the margin of a classifier and the latent of a regressor.
    n_validation : int or "auto", default="auto"
        Extra subsets, held out from the estimate, that give ``lds_``, ``additivity_``,
        ``prior_lds_``, ``noise_variance_`` and ``omega_``. Each costs one fit for this package's
        convex models, and ``max(2, n_repeats)`` otherwise. With 0 those attributes are NaN.
        ``"auto"`` is half of ``n_subsets``, from 4 to 32; for convex or unguided models it is 32.
    n_prior_fits : int or "auto", default="auto"
        The most retrained models whose effects are averaged into the guide, rounded up to even
        if they are paired. ``"auto"`` takes 32, 64 or 128: it stops when twice as many would
        gain under 1%. Convex models take their guide from one fit, and ignore this.
    self_influence : bool, default=True
        Also record each candidate's own output, for ``self_influence_``. With few queries and
        very many candidates, ``False`` saves time. ``True`` needs an encoder to accept the
        categories that a subset lacks, as with ``handle_unknown="ignore"``.
    freeze : bool, default=True
        For this package's estimators, hold all that was tuned on the full data fixed, including
        the transformers of a Pipeline that ends in one. With ``False``, and for any other
        estimator, each subset gets the model that a fresh clone would fit.
    engine : {"auto", "stacked", "joblib"}, default="auto"
        ``"stacked"`` trains many models as one tensor program on ``device``; what cannot be
        stacked falls back to joblib with a warning. ``"auto"`` stacks this package's estimators,
        and scikit-learn's ridge and logistic regression. Under Dask, the workers train the stacks.
    device : str or torch.device, default="auto"
        Where stacks train; ``"auto"`` takes CUDA if there is one, and each Dask worker chooses for
        itself. Single fits on this machine use the wrapped estimator's own device.
    n_jobs : int, default=None
        The workers of the joblib engine; -1 is one per core.
    checkpoint : path, default=None
        A folder that keeps finished subsets. A fit with the same data and parameters resumes from
        it. Different runs can share one folder.
    warm_start : bool, default=False
        Keep the subsets of the last fit, and train only those that a larger ``n_subsets`` adds.
    verbose : bool, default=True
        Show a progress bar once retraining has taken two seconds.
    random_state : int, RandomState or None, default=None
        Decides the subsets, the seeds they are trained with, and the default queries. With a
        ``checkpoint``, ``None`` takes a seed from the data and parameters, so that a rerun resumes.
    scoring : str or callable, default=None
        A scikit-learn scorer. Its one score over all the queries is then the only output, and the
        weights are data values: Banzhaf values at ``inclusion_prob=0.5``. Higher is better.

    Attributes
    ----------
    weights_ : ndarray of shape (n_queries, n_candidates) or (n_queries, n_candidates, n_outputs)
        Each query's output with a candidate minus without it, averaged over subsets. NaN, with a
        warning, for a candidate that was in every subset or in none, unless a guide gives
        its effect.
    weights_se_ : ndarray
        Their standard errors, including the uncertainty that shrinkage leaves and the guide's own
        error. NaN where there are too few subsets to tell, which is never so with 12 or more, nor
        for a guided network.
    candidates_ : ndarray of shape (n_candidates,)
        The candidates' positions in the training data.
    groups_ : ndarray
        With ``groups``, the sorted labels of the candidates' groups, which then take their place.
    query_indices_ : ndarray of shape (n_queries,) or None
        The queries' positions in the training data, unless ``X_query`` was given.
    intercept_ : ndarray of shape (n_queries,) or (n_queries, n_outputs)
        The additive model's output with no candidates: its estimate for the base set alone.
    self_influence_ : ndarray of shape (n_candidates,) or (n_candidates, n_outputs)
        Each candidate's weight on its own output, under its own label. Not with groups or scoring.
    noise_variance_ : float
        The variance of an output between runs on one subset, averaged over queries.
    omega_ : float
        The sum of a query's squared weights, other than its own, averaged over queries.
    fidelity_ : float
        The same as ``lds_``.
    lds_, prior_lds_ : float
        The rank correlation between predicted and retrained outputs on the held-out subsets,
        averaged over queries: of the weights, and (when guided) of the guide alone.
    additivity_ : float
        The R² of those predictions, over all queries together.
    validation_masks_ : ndarray of bool of shape (n_validation, n_candidates)
        The held-out subsets.
    validation_predicted_, validation_retrained_ : ndarray of shape (n_validation, n_queries, ...)
        Their predicted and retrained outputs.
    n_subsets_ : int
        The subsets in the estimate. Any whose training failed are left out, with a warning.
    n_fits_ : int
        The models that the last ``fit`` trained: on all rows, for the guide, on subsets, and on
        held-out subsets.
    output_, weight_estimator_, engine_ : str
        What was used.
    paired_ : bool
        Whether the subsets were paired.
    estimator_ : estimator
        The model fitted on all rows. Predictions, ``score``, ``classes_``, ``residuals_``,
        ``leverage_`` and ``lambda_`` come from it.

    See Also
    --------
    plan_budget : The subsets that the difference estimator needs, before any training.

    Examples
    --------
    >>> import numpy as np
    >>> from sklearn.datasets import load_diabetes
    >>> from memorable import LocalDatamodel, MemorableRidge
    >>> X, y = load_diabetes(return_X_y=True)
    >>> datamodel = LocalDatamodel(MemorableRidge(), n_subsets=64, random_state=0)
    >>> datamodel = datamodel.fit(X[5:], y[5:], candidates=np.arange(437) < 100, X_query=X[:5])
    >>> datamodel.weights_.shape
    (5, 100)
    >>> datamodel.lds_ > 0.98
    True
    """

    _progress: Progress
    scoring: Any = None  # for a saved datamodel that has no such parameter

    def __init__(
        self,
        estimator: Any,
        *,
        n_subsets: int = 256,
        n_repeats: int = 1,
        inclusion_prob: float = 0.5,
        weight_estimator: str = "auto",
        paired: bool | str = "auto",
        output: str = "auto",
        n_validation: int | str = "auto",
        n_prior_fits: int | str = "auto",
        self_influence: bool = True,
        freeze: bool = True,
        engine: str = "auto",
        device: str | torch.device = "auto",
        n_jobs: int | None = None,
        checkpoint: str | os.PathLike[str] | None = None,
        warm_start: bool = False,
        verbose: bool | int = True,
        random_state: Any = None,
        scoring: Any = None,
    ) -> None:
        self.estimator = estimator
        self.n_subsets = n_subsets
        self.n_repeats = n_repeats
        self.inclusion_prob = inclusion_prob
        self.weight_estimator = weight_estimator
        self.paired = paired
        self.output = output
        self.n_validation = n_validation
        self.n_prior_fits = n_prior_fits
        self.self_influence = self_influence
        self.freeze = freeze
        self.engine = engine
        self.device = device
        self.n_jobs = n_jobs
        self.checkpoint = checkpoint
        self.warm_start = warm_start
        self.verbose = verbose
        self.random_state = random_state
        self.scoring = scoring

    classes_ = delegation.attribute("classes_")
    n_features_in_ = delegation.attribute("n_features_in_")
    feature_names_in_ = delegation.attribute("feature_names_in_")
    residuals_ = delegation.attribute("residuals_", of_last_step=True)
    leverage_ = delegation.attribute("leverage_", of_last_step=True)
    lambda_ = delegation.attribute("lambda_", of_last_step=True)

    @property
    def fidelity_(self) -> float:
        """``lds_``, under the name that every result has for it."""
        check_is_fitted(self)
        return float(self.lds_)

    predict = delegation.method("predict")
    predict_proba = delegation.method("predict_proba")
    predict_log_proba = delegation.method("predict_log_proba")
    decision_function = delegation.method("decision_function")

    @all_or_nothing
    def fit(
        self,
        X: Any,
        y: Any = None,
        *,
        candidates: Any = None,
        X_query: Any = None,
        y_query: Any = None,
        sample_weight: Any = None,
        groups: Any = None,
        params: Any = None,
    ) -> Self:
        """Fit the estimator on all rows, retrain it on subsets, and estimate the weights.

        Parameters
        ----------
        X : array-like, DataFrame or sparse matrix of shape (n_rows, n_features)
            Training rows, in any form that the estimator takes.
        y : array-like of shape (n_rows,) or (n_rows, n_targets)
            Labels or targets.
        candidates : boolean array-like of shape (n_rows,), default=None
            The rows that get weights; by default, all. The others are in every subset.
        X_query : array-like of shape (n_queries, n_features), default=None
            The rows whose outputs are explained. By default they are the training rows with their
            own labels, or a sample of 1,000 of them.
        y_query : array-like of shape (n_queries,), default=None
            The labels or targets of ``X_query``, for a margin or a loss. A classifier's default
            is the class that the full model predicts.
        sample_weight : array-like of shape (n_rows,), default=None
            Non-negative weights. A candidate is in a subset with all its weight, or not at all.
        groups : array-like of shape (n_rows,), default=None
            A label for each row. Each group then goes in or out as a whole, and gets one weight.
        params : dict, default=None
            The other arguments of the estimator's ``fit``. As in scikit-learn's cross-validation,
            those with an entry for each row are cut to each subset.

        Returns
        -------
        self : object
            The fitted estimator. If fitting fails, the estimator is left as it was.
        """
        if isinstance(self.estimator, TorchModel):
            rows = {"candidates": candidates, "groups": groups}
            unused = {"sample_weight": sample_weight, "params": params}
            self.__dict__ = fitted_state(self, (X, y), (X_query, y_query), rows, unused)
            return self
        parts = Parts.of(self.estimator, sample_weight, params)
        settings, params, sample_weight = check_settings(self, parts), parts.params, parts.weight
        if self.scoring is not None or not is_classifier(self.estimator):
            X_query, y_query = with_targets(X_query, y_query)
        problem = Problem.checked(X, y, sample_weight, candidates, groups, X_query, y_query, params)
        goes_on = self.warm_start and self.__sklearn_is_fitted__()
        earlier = (self._progress, self.estimator_) if goes_on else (None, None)
        forget_fit(self)
        self.__dict__.update(measure(self, problem, settings, *earlier))
        return self

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Score the model fitted on all rows.

        Parameters
        ----------
        X : array-like of shape (n_queries, n_features)
            Any rows that the wrapped estimator takes.
        y : array-like of shape (n_queries,) or (n_queries, n_targets)
            Their labels or targets.
        sample_weight : array-like of shape (n_queries,), default=None
            Their weights.

        Returns
        -------
        score : float
            As from ``estimator_.score``.
        """
        check_is_fitted(self)
        weighted = {} if sample_weight is None else {"sample_weight": sample_weight}
        return float(self.estimator_.score(X, y, **weighted))

    def predict_subset(self, masks: Any) -> Array:
        """Predict the queries' outputs after training on the base set and some candidates.

        The prediction starts from the mean output over the subsets, so it is best for masks that
        hold about ``inclusion_prob`` of the candidates.

        Parameters
        ----------
        masks : boolean array-like of shape (n_masks, n_candidates)
            Which candidates are in, in the order of ``candidates_``; or which of ``groups_``.

        Returns
        -------
        outputs : ndarray of shape (n_masks, n_queries) or (n_masks, n_queries, n_outputs)
            NaN for a mask that moves a candidate whose weight is NaN.
        """
        check_is_fitted(self)
        masks, n = np.asarray(masks), self.weights_.shape[1]
        if masks.ndim != 2 or masks.shape[1] != n:
            raise ValueError(
                f"masks must have shape (n_masks, {n}), one column per candidate; got "
                f"{masks.shape}."
            )
        if masks.dtype != bool and not np.isin(masks, (0, 1)).all():
            raise ValueError("masks must be boolean.")
        return predict_outputs(self.weights_, self._progress.tally, masks.astype(bool))

    def subsets_needed(self, correlation: float) -> int:
        """Estimate how many more subsets an accuracy needs; ``warm_start`` can then add them.

        Parameters
        ----------
        correlation : float
            The wanted correlation between the estimated and the true weights, other than a
            query's own. If the outputs are additive, it is also that of ``predict_subset`` with
            the truth, over random subsets.

        Returns
        -------
        n_more : int
            0 if the accuracy is reached already. It is rough while there are far fewer subsets
            than candidates, so ask again after adding some.
        """
        check_is_fitted(self)
        check_number("correlation", correlation, above=0, below=1)
        known = self._forecast.omega > 0 and np.isfinite(self.weights_se_).any(axis=1).all()
        if not known:
            raise ValueError(
                "The subsets so far show no effect of the candidates to plan from. Raise "
                "n_subsets or n_validation."
            )
        n_draws = math.ceil(self._forecast.draws_for(correlation))
        return max(0, n_draws * (2 if self.paired_ else 1) - self.n_subsets_)

    def __dir__(self) -> list[str]:
        # A notebook's repr reads all that is listed, and these are computed when they are read.
        names = set(object.__dir__(self)) - {"residuals_", "leverage_", "lambda_"}
        return sorted(name for name in names if hasattr(self, name))

    def __sklearn_is_fitted__(self) -> bool:
        return "estimator_" in vars(self)

    def __sklearn_tags__(self) -> Any:
        model = delegation.inner(self)
        tags = delegation.adopt_tags(super().__sklearn_tags__(), model)
        tags.non_deterministic = get_tags(model).non_deterministic
        if tags.classifier_tags is not None:
            tags.classifier_tags.multi_label = tags.target_tags.multi_output = False
        return tags
