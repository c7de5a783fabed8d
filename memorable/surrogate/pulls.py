"""How hard a row pulls on a model that lacks it. Losses differ, so there are a few guesses."""

import numpy as np
from scipy.optimize import minimize

from memorable.devices import CPU, Array, to_numpy, to_tensor
from memorable.likelihoods import Likelihood

# A hinge loss pulls fully on rows whose residual is well over this.
_HINGE = 0.2
# Even the surest row keeps this share of the largest curvature.
_LEAST_CURVATURE = 0.02


class Pulls:
    """From the rows' targets, and their latents ``(n, C)`` in models that lacked them."""

    def __init__(self, likelihood: Likelihood, target: Array, latent: Array, weight: Array) -> None:
        self._likelihood, self._target, self._weight = likelihood, target, weight[:, None]
        #: ``(n,)``: how much of the model's attention each row takes up, if that differs.
        self.curvature: Array | None = None
        if likelihood.quadratic:
            errors = np.abs(target - latent)[weight > 0]
            self._typical = np.median(errors, axis=0) + 1e-3 * errors.mean(0) + 1e-300
        else:
            self._calibration = _calibrate(likelihood, target, latent, weight)
            p = self._probability(latent)
            self.curvature = (4 * p * (1 - p)).max(1) + _LEAST_CURVATURE

    def __call__(self, latent: Array) -> Array:
        """``(guesses, n, C)``, in float32. A regressor's are in typical errors."""
        if self._likelihood.quadratic:  # squared error, Huber's and absolute error
            residual = (self._target - latent) / self._typical
            found = [residual, np.tanh(residual), np.tanh(3 * residual)]
        else:  # log-loss, counting labels, the hinge, and a loss that gives up on hopeless rows
            residual = self._target - self._probability(latent)
            size = np.abs(residual).clip(1e-12, 1)
            size = size.max(1, keepdims=True) if self._likelihood.competing else size
            found = [
                residual,
                self._target - self._target.mean(0),
                residual * np.tanh(size / _HINGE) / size,
                residual * np.sqrt(1 - size),
            ]
        return np.array([self._weight * each for each in found], dtype=np.float32)

    def _probability(self, latent: Array) -> Array:
        slope, offset = self._calibration
        return to_numpy(self._likelihood.mean(to_tensor(slope * latent + offset, CPU)))


def _calibrate(
    likelihood: Likelihood, target: Array, latent: Array, weight: Array
) -> tuple[float, Array]:
    """The slope and offsets that make logits of any scores, under a weak prior."""
    spread = float(latent.std()) or 1.0
    scores, labels = latent / spread, to_tensor(target, CPU)

    def objective(values: Array) -> tuple[float, Array]:
        logits = to_tensor(values[0] * scores + values[1:], CPU)
        loss, residual = map(to_numpy, likelihood.loss_and_residual(logits, labels))
        pull, prior = weight[:, None] * residual, np.r_[0.01 * values[0], values[1:]]
        slopes = np.r_[(pull * scores).sum(), pull.sum(0)]
        return float((weight * loss).sum() + prior @ values / 2), prior - slopes

    best = minimize(objective, np.eye(1 + latent.shape[1])[0], jac=True, method="L-BFGS-B").x
    return best[0] / spread, best[1:]
