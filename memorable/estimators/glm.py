"""Poisson, Gamma and Tweedie regression."""

from typing import Any

import torch
from sklearn.base import RegressorMixin
from sklearn.metrics import d2_tweedie_score

from memorable.estimators.linear import LinearModel
from memorable.fit import Data, Trainer
from memorable.likelihoods import Likelihood, Poisson, Tweedie
from memorable.validation import check_number


class MemorableGLM(RegressorMixin, LinearModel):  # type: ignore[misc]
    """Regression for counts, claims and costs that knows what would change without any row.

    It minimises ``sum_i s_i deviance_i / 2 + alpha |w|^2 / 2``, with a log link. For counts with
    exposure, fit the rate ``count / exposure`` with the exposure as its sample weight. ``X`` may
    be sparse. Read more in the :ref:`guide <glm>`.

    Parameters
    ----------
    alpha : float or "loo", default=1.0
        The penalty, 0 or more. scikit-learn's ``PoissonRegressor`` and its kin penalise the *mean*
        loss, so their ``alpha`` is this one divided by the sum of the sample weights. ``"loo"``
        takes the value with the least leave-one-out deviance.
    likelihood : {"poisson", "gamma", "tweedie"}, default="poisson"
        For counts; for positive amounts; and for amounts that are often exactly 0.
    power : float, default=1.5
        For ``"tweedie"``: the variance grows as the mean to this power, which is from 1 to 2.
    fit_intercept : bool, default=True
        The intercept is not penalised, and it counts in the leverage.
    tol : float, default=1e-8
        Stop when a Newton step would move no log mean ``f`` by more than ``tol * (1 + |f|)``.
    max_iter : int, default=2000
        The most passes over the data.
    device : str or torch.device, default="auto"
        Where to compute; ``"auto"`` takes CUDA where there is one.

    Attributes
    ----------
    coef_ : ndarray of shape (n_features,)
        The coefficients of the log mean.
    intercept_ : float
        Its intercept.
    residuals_ : ndarray of shape (n_rows,)
        ``(y - mean) / mean ** (power - 1)``, without sample weights. Poisson has power 1, and
        Gamma 2.
    leverage_ : ndarray of shape (n_rows,)
        How far a row's fit follows its own target.
    lambda_ : ndarray of shape (n_rows,)
        The curvature of each row's loss, at its own target.
    loo_unreliable_ : ndarray of bool, shape (n_rows,)
        The rows whose own log mean moves by more than 1 when they are left out, which is too far
        for one Newton step. ``loo_predict(refine=True)`` refits them.
    alpha_ : float
        The penalty that was used.
    alphas_, loo_losses_ : ndarray of shape (n_alphas,)
        With ``alpha="loo"``: the penalties tried, and the mean leave-one-out deviance of each.
    hessian_ : str
        ``"exact"``, or ``"diag"`` where rows and features both exceed 12,000.
    n_iter_ : int
        The passes over the data that the fit took.
    device_ : str
        The device of the fit.

    Examples
    --------
    >>> import numpy as np
    >>> from memorable import MemorableGLM
    >>> X, counts = np.arange(8)[:, None], [1, 1, 2, 19, 3, 5, 6, 9]
    >>> model = MemorableGLM().fit(X, counts)
    >>> model.most_memorable(1).tolist()
    [3]
    >>> model.predict(X[[3]]).round(1), model.predict_without(X[[3]], [3], refine=True).round(1)
    (array([5.]), array([2.4]))
    """

    _likelihoods = ("poisson", "gamma", "tweedie")

    def __init__(
        self,
        alpha: float | str = 1.0,
        *,
        likelihood: str = "poisson",
        power: float = 1.5,
        fit_intercept: bool = True,
        tol: float = 1e-8,
        max_iter: int = 2000,
        device: str | torch.device = "auto",
    ) -> None:
        self.alpha = alpha
        self.likelihood = likelihood
        self.power = power
        self.fit_intercept = fit_intercept
        self.tol = tol
        self.max_iter = max_iter
        self.device = device

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Return D², the share of the deviance that is explained, as scikit-learn's GLMs do.

        Parameters
        ----------
        X : array-like of shape (n_queries, n_features)
            Queries.
        y : array-like of shape (n_queries,)
            Their targets.
        sample_weight : array-like of shape (n_queries,), default=None
            Their weights.

        Returns
        -------
        score : float
            1 at best, and 0 for a model that predicts the mean.
        """
        predicted, power = self.predict(X), getattr(self._fit.likelihood, "power", 1)
        return float(d2_tweedie_score(y, predicted, sample_weight=sample_weight, power=power))

    def _regression_likelihood(self) -> Likelihood:
        if self.likelihood == "poisson":
            return Poisson()
        return Tweedie(2.0 if self.likelihood == "gamma" else float(self.power), self.likelihood)

    def _check_params(self) -> None:
        check_number("alpha", self.alpha, at_least=0, also=["loo"])
        check_number("power", self.power, at_least=1, at_most=2)
        super()._check_params()

    def _tune(self, data: Data, likelihood: Likelihood) -> Trainer:
        if not data.weight @ data.target[:, 0] > 0:
            raise ValueError("y is 0 on every row that has weight, so its log mean has no optimum.")
        trainer = self._unpenalised(data, likelihood, "auto", self.tol, self.max_iter)
        return self._at_alpha(trainer, self.alpha, None)
