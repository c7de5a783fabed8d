"""Ridge regression."""

from typing import Any

import torch
from sklearn.base import RegressorMixin

from memorable.estimators.linear import LinearModel, check_grid
from memorable.fit import Data, Trainer
from memorable.likelihoods import Likelihood
from memorable.validation import check_number, check_option


class MemorableRidge(RegressorMixin, LinearModel):  # type: ignore[misc]
    """Ridge regression that knows, exactly, what would change without any of its rows.

    It minimises ``sum_i s_i |y_i - f_i|^2 / 2 + alpha |w|^2 / 2``, which has the same solution as
    :class:`sklearn.linear_model.Ridge`. ``X`` may be sparse, and ``y`` may have several columns.

    Parameters
    ----------
    alpha : float or "loo", default=1.0
        The penalty, 0 or more. With 0 and collinear columns, the fit is the one of least norm.
        ``"loo"`` takes the one of ``alphas`` with the least leave-one-out squared error.
    fit_intercept : bool, default=True
        The intercept is not penalised, and it counts in the leverage.
    alphas : array-like, default=None
        The positive penalties that ``alpha="loo"`` tries. By default there are four to a decade,
        over a range that follows the scale of ``X``.
    hessian : {"auto", "exact", "diag"}, default="auto"
        ``"auto"`` is exact unless rows and features both exceed 12,000. ``"diag"`` keeps the fit
        exact, but the scores then ignore correlation between features.
    device : str or torch.device, default="auto"
        Where to compute; ``"auto"`` takes CUDA where there is one.

    Attributes
    ----------
    coef_ : ndarray of shape (n_features,) or (n_targets, n_features)
        The coefficients.
    intercept_ : float or ndarray of shape (n_targets,)
        The intercept.
    residuals_ : ndarray of shape (n_rows,) or (n_rows, n_targets)
        ``y - f``, without sample weights.
    leverage_ : ndarray of shape (n_rows,)
        The diagonal of the hat matrix. It sums to the effective degrees of freedom.
    lambda_ : ndarray of shape (n_rows,)
        The curvature of each row's loss, which is 1 here. It is not the weight precision that
        ``BayesianRidge.lambda_`` is.
    loo_unreliable_ : ndarray of bool, shape (n_rows,)
        The rows whose leverage is so near 1 that rounding spoils their leave-one-out value.
    alpha_ : float
        The penalty that was used.
    alphas_, loo_losses_ : ndarray of shape (n_alphas,)
        With ``alpha="loo"``: the penalties tried, and the mean squared leave-one-out error of each.
    hessian_ : str
        The form of the Hessian behind the scores.
    device_ : str
        The device of the fit.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from memorable import MemorableRidge
    >>> X, y = load_diabetes(return_X_y=True)
    >>> model = MemorableRidge(alpha=0.1).fit(X, y)
    >>> model.most_memorable(3, "leverage").tolist()
    [322, 123, 261]
    >>> model.influence(X[:5]).shape
    (5, 442)
    """

    _multi_output = True

    def __init__(
        self,
        alpha: float | str = 1.0,
        *,
        fit_intercept: bool = True,
        alphas: Any = None,
        hessian: str = "auto",
        device: str | torch.device = "auto",
    ) -> None:
        self.alpha = alpha
        self.fit_intercept = fit_intercept
        self.alphas = alphas
        self.hessian = hessian
        self.device = device

    def _likelihood_name(self) -> str:
        return "gaussian"

    def _check_params(self) -> None:
        check_number("alpha", self.alpha, at_least=0, also=["loo"])
        check_grid("alphas", self.alphas)
        check_option("hessian", self.hessian, ("auto", "exact", "diag"))
        super()._check_params()

    def _tune(self, data: Data, likelihood: Likelihood) -> Trainer:
        trainer = self._unpenalised(data, likelihood, self.hessian, tol=1e-9, max_iter=10_000)
        if isinstance(self.alpha, str) and trainer.form != "exact":
            raise ValueError("alpha='loo' needs hessian='exact'. Set that, or give a number.")
        return self._at_alpha(trainer, self.alpha, check_grid("alphas", self.alphas))
