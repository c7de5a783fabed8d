"""``MemorableGP``."""

import copy
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted

from memorable.devices import CPU, as_output, move, to_numpy
from memorable.estimators.base import MemorableModel
from memorable.families.gp.kernels import NamedKernel, check_kernel
from memorable.families.gp.prior import choose_prior
from memorable.families.gp.trainer import GPFit, GPTrainer
from memorable.fit import Data, Trainer
from memorable.likelihoods import Likelihood
from memorable.modules import duplicate, recording
from memorable.validation import check_flag, check_number

# GPyTorch models are built on first use and kept outside the estimator, so pickles hold none.
_EXPORTED: WeakKeyDictionary[GPFit, Any] = WeakKeyDictionary()


class MemorableGP(MemorableModel):
    """A variational Gaussian process that says which training rows it leans on.

    It classifies or regresses, as ``likelihood`` says. It is the full GP on small data, and uses
    inducing points on large. Residuals and curvatures are expectations over the latent.

    Parameters
    ----------
    kernel : {"rbf", "matern12", "matern32", "matern52", "linear"} or Kernel, default="rbf"
        A name, or any GPyTorch kernel, which is copied. All classes share it. ``"linear"`` has no
        intercept.
    likelihood : {"categorical", "gaussian", "poisson"}, default="categorical"
        ``"categorical"`` makes a classifier (logit link for two classes, softmax for more). The
        others make a regressor of one target.
    length_scale : "auto", float or array-like of shape (n_features,), default="auto"
        Of a named kernel; the start, if it is learned. ``"auto"`` takes one per feature from its
        spread, so that ``X`` needs no scaling, and learns them under a prior that keeps their
        ratios moderate. For a linear kernel that is not learned, it is 1.
    output_scale : "auto" or float, default="auto"
        The variance that multiplies the kernel; the start, if it is learned. ``"auto"`` is 10 for
        a classifier, the variance of a Gaussian target, and 1 for counts or a GPyTorch kernel.
    noise : "auto" or float, default="auto"
        The variance of Gaussian noise on a row of weight 1; the start, if it is learned.
        ``"auto"`` is a tenth of the target's variance; if it is learned, on a row of mean weight.
    prior_mean : float, default=None
        The prior mean of the latent, in the units of ``y``. By default 0, or see ``normalize_y``.
    n_inducing : "auto", "all" or int, default="auto"
        The most inducing points to choose among the rows, by pivoted Cholesky. ``"all"`` is the
        full GP. ``"auto"`` is the full GP up to 2,000 rows with Gaussian noise and 1,000 without,
        and has 512 points beyond; both numbers fall with the number of classes.
    inducing_points : array-like, default=None
        Positions of training rows, a mask of them, or points of shape (n_points, n_features), to
        use in place of that choice. Give points if clones are to be fitted on other rows.
    learn_hyperparameters : bool, default=True
        Learn the kernel and the noise on the evidence lower bound (ELBO), or hold them fixed.
    normalize_y : bool, default=True
        Centre the prior on the mean of ``y`` (its logarithm, for counts), and measure
        ``output_scale`` and ``noise`` in units of a Gaussian target's variance.
    max_tuning_rows : int or None, default=4096
        Learn the hyperparameters on a sample of this many rows, or on all of them if ``None``.
    tol : float, default=1e-6
        Stop once another full step would change no latent mean, and no variance relative to
        itself, by more than this.
    max_iter : int, default=500
        The most steps to take. A ``ConvergenceWarning`` says when they were not enough; a smaller
        ``output_scale`` needs fewer.
    device : str or torch.device, default="auto"
        Where to compute. ``"auto"`` takes CUDA where there is one.
    random_state : int, RandomState or None, default=None
        Draws the sample of ``max_tuning_rows``, the only random step. ``None`` is the same as 0.

    Attributes
    ----------
    residuals_ : ndarray of shape (n_rows,) or (n_rows, n_classes)
        Minus the expected gradient of each row's loss in its latent, unweighted.
    leverage_ : ndarray of shape (n_rows,)
        How far each row's fit follows its own target.
    lambda_ : ndarray of shape (n_rows,)
        The trace of each row's expected curvature, unweighted.
    loo_unreliable_ : ndarray of bool of shape (n_rows,)
        The rows whose one-step leave-one-out value should not be trusted.
    length_scale_ : float or ndarray of shape (n_features,)
        Of a named kernel.
    output_scale_ : float
        In the units of ``output_scale``.
    noise_ : float
        Of a Gaussian likelihood, in the units of ``noise``.
    prior_mean_ : float
        In the units of ``y``.
    y_scale_ : float
        Its square takes ``output_scale_`` and ``noise_`` to the units of ``y``.
    inducing_points_ : ndarray of shape (n_points, n_features)
        Without those that the others determine up to rounding, such as copies.
    elbo_ : float
        The ELBO, summed over the rows. For a full Gaussian GP, the log marginal likelihood.
    n_iter_ : int
        The steps taken to the fixed point, once the hyperparameters were settled.
    classes_ : ndarray of shape (n_classes,)
        The labels of a classifier.
    device_ : str
        The device of the fit.
    n_features_in_ : int
        The number of features.
    feature_names_in_ : ndarray of shape (n_features,)
        Their names, if ``X`` had them.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from memorable import MemorableGP
    >>> X, y = load_iris(return_X_y=True)
    >>> gp = MemorableGP().fit(X, y)
    >>> gp.predict(X[[0, 50, 100]])
    array([0, 1, 2])
    >>> gp.most_memorable(1)
    array([83])
    """

    _fit: GPFit

    def __init__(
        self,
        kernel: Any = "rbf",
        *,
        likelihood: str = "categorical",
        length_scale: Any = "auto",
        output_scale: float | str = "auto",
        noise: float | str = "auto",
        prior_mean: float | None = None,
        n_inducing: int | str = "auto",
        inducing_points: Any = None,
        learn_hyperparameters: bool = True,
        normalize_y: bool = True,
        max_tuning_rows: int | None = 4096,
        tol: float = 1e-6,
        max_iter: int = 500,
        device: str | torch.device = "auto",
        random_state: Any = None,
    ) -> None:
        self.kernel = kernel
        self.likelihood = likelihood
        self.length_scale = length_scale
        self.output_scale = output_scale
        self.noise = noise
        self.prior_mean = prior_mean
        self.n_inducing = n_inducing
        self.inducing_points = inducing_points
        self.learn_hyperparameters = learn_hyperparameters
        self.normalize_y = normalize_y
        self.max_tuning_rows = max_tuning_rows
        self.tol = tol
        self.max_iter = max_iter
        self.device = device
        self.random_state = random_state

    @property
    def model_(self) -> Any:
        """The fit as a ``gpytorch.models.ApproximateGP``, whose output is ``predict_latent``.

        It is a float64 copy on the CPU, in eval mode. Training it does not change this estimator.
        """
        check_is_fitted(self)
        from memorable.families.gp.export import VariationalModel

        fit = self._fit
        if fit not in _EXPORTED:
            with recording():
                whitening, process = duplicate((fit.trainer.whitening, fit.process))
                _EXPORTED[fit] = VariationalModel(whitening, process, self.prior_mean_)
        return _EXPORTED[fit]

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """Predict the most probable class, or the expected target.

        Parameters
        ----------
        X : array-like of shape (n_queries, n_features)
            Queries.
        return_std : bool, default=False
            For a regressor, also return the standard deviation of a new target. It includes the
            noise; ``predict_latent`` leaves that out.

        Returns
        -------
        y : ndarray of shape (n_queries,)
            Predictions.
        std : ndarray of shape (n_queries,)
            Only if ``return_std``.
        """
        if not return_std:
            return super().predict(X)
        X = self._check_queries(X)
        fit, likelihood = self._fit, self._fit.likelihood
        if likelihood.classifies:
            raise ValueError("return_std needs a regressor; use predict_proba or predict_latent.")
        latent, variance = fit.latent(X), fit.variance(X)
        spread = likelihood.predictive_variance(latent, variance[:, 0].clamp(min=0))
        return fit.respond(latent, lambda: variance, "predict"), as_output(spread.sqrt())

    def frozen_params(self) -> dict[str, Any]:
        """Return the parameters under which a fit on any rows keeps all that this one tuned.

        That is the kernel, noise, prior mean, target scaling and inducing points, which
        ``loo_predict``, ``influence`` and ``predict_without`` hold fixed too.

        Returns
        -------
        params : dict
            For ``set_params``.

        Examples
        --------
        >>> import numpy as np
        >>> from sklearn.base import clone
        >>> from sklearn.datasets import make_friedman1
        >>> from memorable import MemorableGP
        >>> X, y = make_friedman1(60, noise=1.0, random_state=0)
        >>> gp = MemorableGP(likelihood="gaussian").fit(X, y)
        >>> refit = clone(gp).set_params(**gp.frozen_params()).fit(X[1:], y[1:])
        >>> np.allclose(refit.predict(X[:1]), gp.loo_predict()[0])
        True
        """
        check_is_fitted(self)
        kernel = self._fit.trainer.whitening.kernel
        params: dict[str, Any] = {
            "output_scale": kernel.variance.item(),
            "prior_mean": self.prior_mean_,
            "inducing_points": self.inducing_points_.copy(),
            "learn_hyperparameters": False,
            "normalize_y": False,
        }
        if self._fit.likelihood.quadratic:
            params["noise"] = self._fit.likelihood.noise_variance
        if isinstance(kernel, NamedKernel):
            return params | {"kernel": kernel.name, "length_scale": copy.copy(self.length_scale_)}
        return params | {"kernel": duplicate(kernel.module)}

    def _check_params(self) -> None:
        check_kernel(self.kernel)
        scales = self.length_scale
        for scale in np.ravel(scales).tolist() if np.ndim(scales) else [scales]:
            check_number("length_scale", scale, above=0, also=[] if np.ndim(scales) else ["auto"])
        check_number("output_scale", self.output_scale, above=0, also=["auto"])
        check_number("noise", self.noise, above=0, also=["auto"])
        check_number("prior_mean", self.prior_mean, also=[None])
        check_number("n_inducing", self.n_inducing, at_least=1, integer=True, also=["auto", "all"])
        check_flag("learn_hyperparameters", self.learn_hyperparameters)
        check_flag("normalize_y", self.normalize_y)
        check_number("max_tuning_rows", self.max_tuning_rows, at_least=2, integer=True, also=[None])
        check_number("tol", self.tol, above=0)
        check_number("max_iter", self.max_iter, at_least=1, integer=True)
        check_random_state(self.random_state)

    def _tune(self, data: Data, likelihood: Likelihood) -> Trainer:
        with torch.inference_mode(False), torch.no_grad():  # learning needs gradients of its own
            prior = move(choose_prior(self, data, likelihood, torch.device(self.device_)), CPU)
        self.prior_mean_, self.y_scale_ = prior.mean, prior.y_scale
        self.inducing_points_, kernel = prior.points, prior.whitening.kernel
        self.output_scale_ = kernel.variance.item() / prior.y_scale**2
        if isinstance(kernel, NamedKernel):
            scales = to_numpy(kernel.length_scale)
            self.length_scale_ = scales.copy() if scales.ndim else float(scales)
        if likelihood.quadratic:
            self.noise_ = float(np.mean(prior.likelihood.noise_variance)) / prior.y_scale**2
        fixed = prior.whitening, prior.mean, self.tol, self.max_iter
        return GPTrainer(data, prior.likelihood, self.device_, *fixed)

    def _keep(self, fit: GPFit) -> None:
        super()._keep(fit)
        self.elbo_, self.n_iter_ = fit.elbo, fit.n_iter
