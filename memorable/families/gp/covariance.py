"""q's covariance for given sites. This is where the time goes: O(C n m^2) for each model.

Far from the fixed point float32 is enough. Near it, the change since the last float64 result is
small, and float32 is enough for that change. So a fit needs few passes in float64.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from memorable.devices import true_float32
from memorable.posterior.features import Features

# Under this many multiplications a pass, float32 saves less than its conversions cost.
_SMALL = 3e6


@dataclass(frozen=True)
class Covariance:
    """The part of q that the sites determine, for k models."""

    #: The sites, ``(k, C, n)``.
    precision: Tensor
    #: ``H`` and its inverse, ``(k, C, m, m)``.
    hessian: Tensor
    matrix: Tensor
    #: Of each row's latent, without the remainder, ``(k, C, n)``.
    variance: Tensor
    #: Its share of the divergence from the prior, ``(k,)``; NaN if ``H`` could not be factored.
    divergence: Tensor
    #: The relative error that a whole pass in float32 would leave in a variance, ``(k,)``.
    rounding: Tensor
    #: The relative error that float32 has left, ``(k,)``.
    error: Tensor


class Factoring:
    """Makes covariances from features ``(n, m)``."""

    def __init__(self, features: Tensor, n_outputs: int, *, mixed: bool) -> None:
        self.exact, self.rough = features, None
        if mixed and n_outputs * features.numel() * features.shape[1] > _SMALL and true_float32():
            self.rough = features.float()

    def __call__(
        self, weight: Tensor, precision: Tensor, allowed: float, near: Covariance | None = None
    ) -> Covariance:
        """The covariance, with a relative error of at most ``allowed``, by the cheapest way."""
        if self.rough is not None:
            result = None
            if near is None or float(near.rounding.max()) <= allowed:
                result = _compute(self.rough, weight, precision, None)
            elif float(_updated_error(weight, precision, near).max()) <= allowed:
                result = _compute(self.rough, weight, precision, near)
            if result is not None and float(result.error.max()) <= 2 * allowed:
                return result
        return _compute(self.exact, weight, precision, None)


def site_change(weight: Tensor, covariance: Covariance, precision: Tensor) -> Tensor:
    """About the most that these sites would change a variance, relative to itself, ``(k,)``."""
    # Sites that hold almost nothing count in proportion to what they hold.
    spread = weight * covariance.variance
    held = spread * torch.maximum(covariance.precision, precision)
    change = spread * (precision - covariance.precision).abs()
    return (change / (held + held.mean(2, keepdim=True) + 1e-12)).amax((1, 2))


def _updated_error(weight: Tensor, precision: Tensor, near: Covariance) -> Tensor:
    return near.error + near.rounding * site_change(weight, near, precision)


def _compute(phi: Tensor, weight: Tensor, precision: Tensor, near: Covariance | None) -> Covariance:
    features, held = Features.of(phi), weight * precision
    added = held if near is None else weight * (precision - near.precision)
    hessian = features.grams(added.flatten(0, 1).T.to(phi.dtype)).unflatten(0, held.shape[:2])
    if near is None:
        hessian.diagonal(dim1=2, dim2=3).add_(1)
    else:
        hessian = near.hessian + hessian
    factor, failed = torch.linalg.cholesky_ex(hessian)
    pivots = factor.diagonal(dim1=2, dim2=3)
    half_logdet = torch.where(failed == 0, pivots.double().log().sum(2), torch.nan)
    if failed.any():
        factor = torch.where(
            failed[..., None, None] == 0, factor, torch.eye(phi.shape[1], device=phi.device)
        )
    matrix = torch.cholesky_inverse(factor).mT
    change = matrix if near is None else (matrix - near.matrix).to(phi.dtype)
    variance = features.quadratics(change.flatten(0, 1)).T.reshape(held.shape).double()
    variance = (variance if near is None else near.variance + variance).clamp(min=0)
    divergence = (half_logdet - (held * variance).sum(2) / 2).sum(1)
    # As in ``inversion.try_inverse``, this bounds the condition number at the best scaling.
    condition = hessian.diagonal(dim1=2, dim2=3) * matrix.diagonal(dim1=2, dim2=3)
    rounding = torch.finfo(torch.float32).eps / 4 * condition.double().sum(2).amax(1)
    rounding = torch.where(divergence.isfinite(), rounding, torch.inf)
    if near is not None:
        error = torch.where(rounding.isfinite(), _updated_error(weight, precision, near), torch.inf)
    else:
        error = rounding if phi.dtype == torch.float32 else torch.zeros_like(rounding)
    return Covariance(precision, hessian, matrix, variance, divergence, rounding, error)
