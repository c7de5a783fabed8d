"""Logistic regression, binary and multinomial."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from sklearn.base import ClassifierMixin

from memorable.estimators.inputs import check_class_weight, with_class_weights
from memorable.estimators.linear import LinearModel, best_of, check_grid
from memorable.families.linear.penalty_path import loo_deviances
from memorable.fit import Data, Trainer
from memorable.likelihoods import Likelihood
from memorable.validation import check_number, check_option


class MemorableLogistic(ClassifierMixin, LinearModel):  # type: ignore[misc]
    """Logistic regression that knows what would change without any of its rows.

    It minimises ``sum_i s_i loss_i + |w|^2 / (2 C)``, as
    :class:`sklearn.linear_model.LogisticRegression` does, but to the true optimum whatever the
    scale of the features. More than two classes take a softmax. ``X`` may be sparse.

    Parameters
    ----------
    C : float or "loo", default=1.0
        The inverse of the penalty; ``np.inf`` for none. ``"loo"`` takes the one of ``Cs`` with the
        least leave-one-out log-loss.
    fit_intercept : bool, default=True
        The intercept is not penalised, and it counts in the leverage.
    class_weight : dict or "balanced", default=None
        Multiplies the sample weights. It stays fixed when rows are left out.
    Cs : array-like, default=None
        The values that ``C="loo"`` tries; by default, two to a decade from 1e-4 to 1e4.
    hessian : {"auto", "exact", "classwise", "diag"}, default="auto"
        ``"auto"`` is exact while ``(n_classes - 1) * min(n_rows, n_features)`` is at most 8,000
        (12,000 for two classes). Past that, the scores ignore the coupling between classes
        (``"classwise"``), or between features too (``"diag"``). The fit is exact under each.
    tol : float, default=1e-8
        Stop when a Newton step would move no logit ``f`` by more than ``tol * (1 + |f|)``.
    max_iter : int, default=2000
        The most passes over the data.
    device : str or torch.device, default="auto"
        Where to compute; ``"auto"`` takes CUDA where there is one.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The labels, sorted.
    coef_ : ndarray of shape (1, n_features) or (n_classes, n_features)
        The coefficients.
    intercept_ : ndarray of shape (1,) or (n_classes,)
        The intercepts. That of a class whose rows all have weight 0 is -100.
    residuals_ : ndarray of shape (n_rows,) or (n_rows, n_classes)
        The label minus its probability, without sample weights.
    leverage_ : ndarray of shape (n_rows,)
        How far a row's fit follows its own label; under 1 for each latent output but one.
    lambda_ : ndarray of shape (n_rows,)
        The curvature of each row's loss, ``sum_c p_c (1 - p_c)``, or ``p (1 - p)`` for two classes.
    loo_unreliable_ : ndarray of bool, shape (n_rows,)
        The rows whose own logits move by more than 1 when they are left out, which is too far for
        one Newton step. ``loo_predict(refine=True)`` refits them.
    C_ : float
        The value that was used.
    Cs_, loo_losses_ : ndarray of shape (n_Cs,)
        With ``C="loo"``: the values tried, and the mean leave-one-out log-loss of each.
    hessian_ : str
        The form of the Hessian behind the scores.
    n_iter_ : int
        The passes over the data that the fit took.
    device_ : str
        The device of the fit.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from memorable import MemorableLogistic
    >>> X, y = load_iris(return_X_y=True)
    >>> y[7] = 2  # a wrong label
    >>> model = MemorableLogistic().fit(X, y)
    >>> model.most_memorable(1, "residual").tolist()
    [7]
    >>> model.loo_predict(refine=True)[7].item()
    0
    """

    def __init__(
        self,
        C: float | str = 1.0,
        *,
        fit_intercept: bool = True,
        class_weight: Mapping[Any, float] | str | None = None,
        Cs: Any = None,
        hessian: str = "auto",
        tol: float = 1e-8,
        max_iter: int = 2000,
        device: str | torch.device = "auto",
    ) -> None:
        self.C = C
        self.fit_intercept = fit_intercept
        self.class_weight = class_weight
        self.Cs = Cs
        self.hessian = hessian
        self.tol = tol
        self.max_iter = max_iter
        self.device = device

    def _likelihood_name(self) -> str:
        return "categorical"

    def _check_params(self) -> None:
        check_number("C", self.C, above=0, also=[math.inf, "loo"])
        check_grid("Cs", self.Cs)
        check_option("hessian", self.hessian, ("auto", "exact", "classwise", "diag"))
        super()._check_params()
        check_class_weight(self.class_weight)

    def _tune(self, data: Data, likelihood: Likelihood) -> Trainer:
        data = with_class_weights(data, self.class_weight)
        trainer = self._unpenalised(data, likelihood, self.hessian, self.tol, self.max_iter)
        if isinstance(self.C, str):
            grid = check_grid("Cs", self.Cs)
            self.Cs_ = np.logspace(-4, 4, 17) if grid is None else grid
            self.loo_losses_ = loo_deviances(trainer, 1 / self.Cs_) / 2
            self.C_ = best_of("C", self.Cs_, self.loo_losses_)
        else:
            self.C_ = float(self.C)
        return replace(trainer, delta=1 / self.C_)
