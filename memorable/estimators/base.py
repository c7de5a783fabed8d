"""The one base class of the estimators: validate, tune a ``Trainer``, keep its ``Fit``, answer."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from sklearn.metrics import accuracy_score, r2_score
from sklearn.utils import ClassifierTags, RegressorTags
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from memorable.devices import Array, as_output, resolve_device
from memorable.estimators.inputs import InputForm, read_labels
from memorable.estimators.state import VersionedEstimator, all_or_nothing, forget_fit
from memorable.estimators.what_if import WhatIf
from memorable.fit import Data, Fit, HasPosterior, HasScores, Trainer, require
from memorable.fit.diagnostics import diagnostics
from memorable.likelihoods import Gaussian, Likelihood, Poisson
from memorable.memory import chunks, explaining_shortage
from memorable.ranking import top_rows
from memorable.rows import Rows, row_index
from memorable.samples import with_targets
from memorable.validation import (
    check_flag,
    check_number,
    check_option,
    check_sample_weight,
    check_targets,
)

if TYPE_CHECKING:
    import pandas as pd

_FEWER_QUERIES = "Pass fewer queries at a time."

# The fitted attributes that need a fit's scores.
_SCORES: dict[str, Callable[[HasPosterior], Array]] = {
    "residuals_": lambda fit: as_output(fit.scores.linearization.residual),
    "leverage_": lambda fit: fit.leverage,
    "lambda_": lambda fit: fit.curvature_trace,
    "loo_unreliable_": lambda fit: fit.unreliable,
}
_SCORES_WAIT = ContextVar("scores_wait", default=False)


@contextmanager
def scoring_on_demand() -> Iterator[None]:
    """Models that are fitted within compute their rows' scores only if those are read."""
    token = _SCORES_WAIT.set(True)
    try:
        yield
    finally:
        _SCORES_WAIT.reset(token)


def likelihood_name(model: "MemorableModel") -> str:
    """That of the fit if there is one, and otherwise that which the parameters ask for."""
    return model._fit.likelihood.name if hasattr(model, "_fit") else model._likelihood_name()


def classifies(model: "MemorableModel") -> bool:
    """Whether this is a classifier."""
    return likelihood_name(model) == "categorical"


class MemorableModel(WhatIf, VersionedEstimator, ABC):
    """An estimator that says which rows it leans on, and what would change without them."""

    device: str | torch.device
    #: It rests on the CPU, and no query changes it.
    _fit: Fit

    # What a family fills in

    _form = InputForm()
    _likelihoods: tuple[str, ...] = ("categorical", "gaussian", "poisson")
    #: Whether a Gaussian likelihood may have several targets.
    _multi_output = False
    #: Whether a fit may hold, in place of its rows, what a frozen part makes of them.
    _shortcuts = True

    def _likelihood_name(self) -> str:
        return str(self.likelihood)

    def _regression_likelihood(self) -> Likelihood:
        """With unit noise, if it has any."""
        return Gaussian() if self._likelihood_name() == "gaussian" else Poisson()

    @abstractmethod
    def _check_params(self) -> None:
        """Raise a ``ValueError`` for a bad parameter."""

    @abstractmethod
    def _tune(self, data: Data, likelihood: Likelihood) -> Trainer:
        """Settle all that stays fixed when rows are removed, and set its fitted attributes."""

    def _carry_on(self, trainer: Any, last: Any) -> Trainer:
        """The trainer for a stream's next batch, given the fit on the last one."""
        return trainer  # type: ignore[no-any-return]

    @property
    def _given_rows(self) -> Any:
        """The training rows as ``_as_given`` leaves them."""
        return self._fit.rows

    def _as_given(self, X: Any) -> Any:
        """Validated queries, before anything that the fit computes from them once and keeps."""
        return self._check_queries(X)

    def _keep(self, fit: Any) -> None:
        """Keep a fit, and set the attributes that describe it."""
        self._fit = fit
        for name in _SCORES:
            self.__dict__.pop(name, None)
        if not _SCORES_WAIT.get():
            self.__dict__.update({name: read(fit) for name, read in _SCORES.items()})

    def _warn_of_scores(self) -> None:
        """Say, once after a fit, what makes its scores doubtful."""
        if isinstance(self._fit, HasPosterior):
            self._fit.warn_if_doubtful()

    if not TYPE_CHECKING:  # or any misspelt name would pass

        def __getattr__(self, name: str) -> Any:
            fit = vars(self).get("_fit")
            if name in _SCORES and isinstance(fit, HasPosterior):
                return _SCORES[name](fit)
            return object.__getattribute__(self, name)  # which raises, in a descriptor's own words

    # Fitting

    @all_or_nothing
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit the model and score every training row.

        Parameters
        ----------
        X : array-like of shape (n_rows, n_features)
            Training rows. The model keeps them, to answer what would change without them.
        y : array-like of shape (n_rows,) or (n_rows, n_targets)
            Labels or targets.
        sample_weight : array-like of shape (n_rows,), default=None
            Non-negative weights. Leaving a row out removes all of its weight.

        Returns
        -------
        self : object
            The fitted estimator. If fitting fails, the estimator is left as it was.
        """
        forget_fit(self, "_fit")
        self.device_ = str(self._check_setup())
        trainer = self._tune(*self._read(X, y, sample_weight))
        self._keep(trainer.train(trainer.data.weight))
        if not _SCORES_WAIT.get():
            self._warn_of_scores()
        return self

    def _check_setup(self) -> torch.device:
        check_option("likelihood", self._likelihood_name(), self._likelihoods)
        self._check_params()
        return resolve_device(self.device)

    def _read(self, X: Any, y: Any, sample_weight: Any) -> tuple[Data, Likelihood]:
        index, several = row_index(X), self._multi_output and likelihood_name(self) == "gaussian"
        X, y = self._form.training(self, X, y, multi_output=several, copy=self._form.dense)
        return self._encode(X, y, sample_weight, index)

    def _read_labels(self, X: Any, y: Array, weight: Array, index: Any) -> tuple[Data, Likelihood]:
        return read_labels(X, y, weight, index)

    def _encode(self, X: Any, y: Array, sample_weight: Any, index: Any) -> tuple[Data, Likelihood]:
        weight = check_sample_weight(sample_weight, X.shape[0])
        if classifies(self):
            data, likelihood = self._read_labels(X, y, weight, index)
            self.classes_ = np.asarray(data.classes)
        else:
            likelihood = self._regression_likelihood()
            data = Data(X, likelihood.encode(check_targets(y)), weight, index=index)
        return self._form.to_keep(data), likelihood

    # Predicting

    def predict(self, X: Any) -> Array:
        """Predict the most probable class, or the expected target.

        Parameters
        ----------
        X : array-like of shape (n_queries, n_features)
            Queries.

        Returns
        -------
        y : ndarray of shape (n_queries,) or (n_queries, n_targets)
            Predictions.
        """
        return self._predict(X, "predict")

    @available_if(classifies)  # type: ignore[untyped-decorator]
    def predict_proba(self, X: Any) -> Array:
        """Predict the probability of each class.

        Parameters
        ----------
        X : array-like of shape (n_queries, n_features)
            Queries.

        Returns
        -------
        probabilities : ndarray of shape (n_queries, n_classes)
            Columns in the order of ``classes_``.
        """
        return self._predict(X, "predict_proba")

    @available_if(classifies)  # type: ignore[untyped-decorator]
    def predict_log_proba(self, X: Any) -> Array:
        """Predict the log-probability of each class.

        Parameters
        ----------
        X : array-like of shape (n_queries, n_features)
            Queries.

        Returns
        -------
        log_probabilities : ndarray of shape (n_queries, n_classes)
            Finite even where a probability rounds to 0.
        """
        return self._predict(X, "predict_log_proba")

    @available_if(classifies)  # type: ignore[untyped-decorator]
    def decision_function(self, X: Any) -> Array:
        """Predict the logits of ``predict_proba``.

        Parameters
        ----------
        X : array-like of shape (n_queries, n_features)
            Queries.

        Returns
        -------
        logits : ndarray of shape (n_queries,) or (n_queries, n_classes)
            For two classes, the log-odds of ``classes_[1]``.
        """
        return self._predict(X, "decision_function")

    def predict_latent(self, X: Any) -> tuple[Array, Array]:
        """Predict the posterior mean and variance of the latent output ``f``.

        Parameters
        ----------
        X : array-like of shape (n_queries, n_features)
            Queries.

        Returns
        -------
        mean, variance : ndarray of shape (n_queries,) or (n_queries, n_outputs)
            The variance is each output's own, without observation noise. For ridge it is in
            the units of ``y`` squared, at the noise that the residuals show.
        """
        X, fit = self._check_queries(X), require(self._fit, HasPosterior)
        latent, block = fit.latent(X), fit.scores.steps.shape[1] ** 2
        variance = torch.cat(
            [
                fit.variance(X[rows]).diagonal(dim1=1, dim2=2).clone()
                for rows in chunks(len(latent), block)
            ]
        )
        variance = (variance + fit.shared_variance(X)).clamp(min=0)
        variance = variance * fit.dispersion().to(latent.device)
        return as_output(latent), as_output(variance.expand_as(latent))

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Return the accuracy of a classifier, or the R² of a regressor.

        Parameters
        ----------
        X : array-like of shape (n_queries, n_features)
            Queries.
        y : array-like of shape (n_queries,) or (n_queries, n_targets)
            Their labels or targets.
        sample_weight : array-like of shape (n_queries,), default=None
            Their weights.

        Returns
        -------
        score : float
            Higher is better.
        """
        X, y = with_targets(X, y)
        metric = accuracy_score if classifies(self) else r2_score
        return float(metric(y, self.predict(X), sample_weight=sample_weight))

    # The training rows

    def memorability(self, criterion: str = "residual") -> Array:
        """Score every training row; higher is more memorable.

        Parameters
        ----------
        criterion : {"residual", "leverage", "lambda", "loo_loss"}, default="residual"
            ``"residual"``, the norm of ``residuals_``, finds rows to inspect. ``"leverage"`` finds
            the edge of the data, and ``"lambda"`` the decision boundary. ``"loo_loss"`` is the
            rise in a row's own loss when it is left out.

        Returns
        -------
        scores : ndarray of shape (n_rows,)
            In the order of the training rows.
        """
        check_is_fitted(self)
        return require(self._fit, HasScores).memorability(criterion)

    def most_memorable(
        self, k: int = 10, criterion: str = "residual", per_class: bool = False
    ) -> Array:
        """Find the training rows with the highest ``memorability``.

        Parameters
        ----------
        k : int, default=10
            How many rows, or all of them where there are fewer.
        criterion : {"residual", "leverage", "lambda", "loo_loss"}, default="residual"
            As in ``memorability``.
        per_class : bool, default=False
            Take ``k`` rows from each class.

        Returns
        -------
        rows : ndarray of int
            Positions in the training data, the most memorable first.
        """
        return self._top_rows(self.memorability(criterion), k, per_class)

    def least_memorable(
        self, k: int = 10, criterion: str = "residual", per_class: bool = False
    ) -> Array:
        """Find the training rows with the lowest ``memorability``.

        Parameters
        ----------
        k : int, default=10
            How many rows, or all of them where there are fewer.
        criterion : {"residual", "leverage", "lambda", "loo_loss"}, default="residual"
            As in ``memorability``.
        per_class : bool, default=False
            Take ``k`` rows from each class.

        Returns
        -------
        rows : ndarray of int
            Positions in the training data, the least memorable first.
        """
        return self._top_rows(-self.memorability(criterion), k, per_class)

    def diagnostics(self) -> "pd.DataFrame":
        """Collect every per-row score in one table.

        Returns
        -------
        table : DataFrame
            One line per training row, with the index of the DataFrame that was fitted. The
            columns are ``residual`` (its norm, for several outputs), ``leverage``, ``lambda``,
            ``loo_loss``, ``loo_unreliable`` and ``cooks_distance``. A model with one latent output
            adds ``standardized_residual`` and ``studentized_residual``; ridge has those two for
            each target, numbered.
        """
        check_is_fitted(self)
        return diagnostics(require(self._fit, HasPosterior))

    def _predict(self, X: Any, method: str) -> Array:
        X = self._check_queries(X)
        with explaining_shortage("Predicting", _FEWER_QUERIES):
            return self._fit.predict(X, method)

    def _check_queries(self, X: Any) -> Rows:
        check_is_fitted(self)
        rows: Rows = self._form.queries(self, X)
        return rows

    def _top_rows(self, scores: Array, k: int, per_class: bool) -> Array:
        check_number("k", k, at_least=0, integer=True)
        check_flag("per_class", per_class)
        if per_class and self._fit.data.codes is None:
            raise ValueError("per_class=True needs a classifier.")
        return top_rows(scores, k, self._fit.data.codes if per_class else None)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_fit")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = tags.input_tags.sparse = True
        if classifies(self):
            tags.estimator_type, tags.classifier_tags = "classifier", ClassifierTags()
        else:
            tags.estimator_type, tags.regressor_tags = "regressor", RegressorTags()
            tags.target_tags.positive_only = likelihood_name(self) != "gaussian"
            tags.target_tags.multi_output = (
                self._multi_output and likelihood_name(self) == "gaussian"
            )
        return tags
