"""What the linear estimators share."""

import warnings
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from memorable.devices import Array
from memorable.estimators.base import MemorableModel, classifies
from memorable.estimators.inputs import InputForm
from memorable.families.linear.coefficients import coef_without, dfbeta, jackknife_errors
from memorable.families.linear.forms import choose_form
from memorable.families.linear.penalty_path import default_alphas, loo_deviances
from memorable.families.linear.trainer import LinearFit, LinearTrainer
from memorable.fit import Data
from memorable.fit.intervals import jackknife_plus
from memorable.likelihoods import Likelihood
from memorable.validation import check_flag, check_number


class LinearModel(MemorableModel):
    """A model whose latent is ``X @ coef_.T + intercept_``."""

    fit_intercept: bool
    _fit: LinearFit
    _form = InputForm(("float64", "float32"), dense=False)

    def dfbeta(self, *, scaled: bool = False) -> Array:
        """Estimate the coefficients with each training row, minus without it.

        This is exact for ridge, and one Newton step otherwise.

        Parameters
        ----------
        scaled : bool, default=False
            Divide by each coefficient's posterior standard deviation, which gives DFBETAS. For
            ridge, that uses the noise estimated without the row. For a softmax, it is that of the
            coefficient less its mean over the classes. It needs ``hessian_="exact"``.

        Returns
        -------
        dfbeta : ndarray of shape (n_rows, n_coefficients) or (n_rows, n_outputs, n_coefficients)
            The intercept comes first if there is one, as in R.
        """
        check_is_fitted(self)
        check_flag("scaled", scaled)
        return dfbeta(self._fit, scaled=scaled)

    def coef_without(self, rows: Any, *, refine: bool = False) -> Array:
        """Estimate the coefficients as if some training rows had been left out together.

        This is exact for ridge. Otherwise it is one Newton step, with a warning where that is too
        long to trust.

        Parameters
        ----------
        rows : array-like of int, or boolean mask of shape (n_rows,)
            Positions of the training rows to leave out. A pandas Series is matched by its index.
        refine : bool, default=False
            Really refit without the rows, at the same penalty.

        Returns
        -------
        coef : ndarray
            Shaped as ``coef_``.
        """
        check_is_fitted(self)
        check_flag("refine", refine)
        return coef_without(self._fit, self._select(rows), refine=refine).reshape(self.coef_.shape)

    def coef_se(self, groups: Any = None, *, refine: bool = False) -> Array:
        """Estimate the coefficients' standard errors by the jackknife, from the one fit.

        They come from the spread of the coefficients when each row is left out in turn, so they
        hold when the noise differs between rows. They say nothing of a penalty's bias. It needs
        ``hessian_="exact"``.

        Parameters
        ----------
        groups : array-like of shape (n_rows,), default=None
            A label for each training row. Whole groups are then left out, so that the errors hold
            when the rows of a group are correlated.
        refine : bool, default=False
            Really refit without each row or group whose Newton step cannot be trusted.

        Returns
        -------
        errors : ndarray
            Shaped as ``coef_``. NaN for a coefficient that the other rows do not determine once
            some group is left out, such as that of a dummy for the group.
        """
        check_is_fitted(self)
        check_flag("refine", refine)
        groups = None if groups is None else self._groups(groups)
        return jackknife_errors(self._fit, groups, refine=refine).reshape(self.coef_.shape)

    @available_if(lambda model: not classifies(model))  # type: ignore[untyped-decorator]
    def predict_interval(self, X: Any, level: float = 0.9) -> Array:
        """Predict bounds that hold a new row's target with a given probability, by jackknife+.

        They assume only that new rows are drawn as the training rows were. The probability is an
        average over queries, and the bounds are about as wide for every query.

        Parameters
        ----------
        X : array-like of shape (n_queries, n_features)
            Queries.
        level : float, default=0.9
            The share of new targets that the bounds are to hold.

        Returns
        -------
        bounds : ndarray of shape (n_queries, 2) or (n_queries, n_targets, 2)
            The lower and the upper bound. Every row that has weight counts once towards them.
        """
        X = self._check_queries(X)
        check_number("level", level, above=0, below=1)
        return jackknife_plus(self._fit, X, level)

    def _check_params(self) -> None:
        check_flag("fit_intercept", self.fit_intercept)
        if hasattr(self, "max_iter"):
            check_number("tol", self.tol, above=0)
            check_number("max_iter", self.max_iter, at_least=1, integer=True)

    def _unpenalised(
        self, data: Data, likelihood: Likelihood, hessian: str, tol: float, max_iter: int
    ) -> LinearTrainer:
        """The trainer, with its penalty still to be set."""
        n_outputs = data.target.shape[1] if likelihood.competing else 1
        self.hessian_ = form = choose_form(hessian, data.X, n_outputs, torch.device(self.device_))
        intercept = bool(self.fit_intercept)
        return LinearTrainer(data, likelihood, self.device_, 0.0, intercept, form, tol, max_iter)

    def _at_alpha(self, trainer: LinearTrainer, alpha: Any, grid: Array | None) -> LinearTrainer:
        """The trainer at ``alpha``; for ``"loo"``, at the best of the grid."""
        if isinstance(alpha, str):
            self.alphas_ = default_alphas(trainer) if grid is None else grid
            self.loo_losses_ = loo_deviances(trainer, self.alphas_)
            alpha = best_of("alpha", self.alphas_, self.loo_losses_)
        self.alpha_ = float(alpha)
        return replace(trainer, delta=self.alpha_)

    def _keep(self, fit: LinearFit) -> None:
        super()._keep(fit)
        flat = len(fit.coef) == 1 and not fit.likelihood.classifies
        self.coef_: Array = fit.coef[0] if flat else fit.coef
        self.intercept_: Any = float(fit.intercept[0]) if flat else fit.intercept
        if hasattr(self, "max_iter"):
            self.n_iter_ = fit.solution.n_steps
        if (free := fit.unidentified).any():
            names = getattr(self, "feature_names_in_", np.arange(len(free)))[free].tolist()
            warnings.warn(
                f"With no penalty, the data do not determine the coefficients of columns "
                f"{names[:10]}{' and others' * (len(names) > 10)}: they are constant or collinear, "
                "or outnumber the rows. coef_ is the solution of least norm, so do not read "
                "those values, or their dfbeta, one by one. Drop columns, or add a penalty.",
                UserWarning,
                stacklevel=4,
            )


def best_of(name: str, grid: Array, losses: Array) -> float:
    """The value with the least loss."""
    if np.isnan(losses).all():
        raise ValueError(
            f"{name}='loo' found no value with a defined leave-one-out loss: there are too few "
            "rows, or no fit converged. Give a number."
        )
    return float(grid[np.nanargmin(losses)])


def check_grid(name: str, values: Any) -> Array | None:
    """A grid of penalties as a new float array, or ``None`` for the default."""
    if values is None:
        return None
    grid = np.array(values)
    if grid.ndim != 1 or not grid.size:
        raise ValueError(f"{name} must be a list of positive numbers; got {values!r}.")
    for value in grid.tolist():
        check_number(f"Each of {name}", value, above=0)
    return grid.astype(float)
