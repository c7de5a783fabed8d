"""q's covariance for given sites. This is where the time goes: O(C n m^2) for each model.

Far from the fixed point float32 is enough. Near it, the change since the last float64 result is
small, and float32 is enough for that change. So a fit needs few passes in float64.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from memorable.devices import to_tensor, true_float32
from memorable.memory import CHUNK_VALUES
from memorable.posterior.features import Features
from memorable.posterior.inversion import inverse_from_factor

# Under this many multiplications a pass, float32 saves less than its conversions cost.
_SMALL = 3e6
# From this many covariances at a time, it pays to keep the products of pairs of features.
_PAIRED_FROM = 32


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


class _Paired(Features):
    """Features that keep the product of each pair of columns, for very many small Gram matrices.

    All of those are then one matrix product, of half the size, and so are all the quadratics.
    """

    def __init__(self, phi: Tensor) -> None:
        n, m = phi.shape
        super().__init__((n, m), phi.device, phi.__getitem__)
        first, second = to_tensor(np.triu_indices(m), phi.device, torch.int64)
        columns, place = phi.T.contiguous(), np.zeros((m, m), dtype=np.int64)
        place[np.triu_indices(m)] = np.arange(len(first))
        self._products = columns.index_select(0, first).mul_(columns.index_select(0, second))
        self._upper, self._twice = first * m + second, (first != second) + 1
        self._place = to_tensor(np.maximum(place, place.T).ravel(), phi.device, None)

    def grams(self, weights: Tensor) -> Tensor:
        packed, m = weights.T @ self._products.T, self.shape[1]
        return packed.gather(1, self._place.expand(len(packed), -1)).reshape(-1, m, m)

    def quadratics(self, matrices: Tensor) -> Tensor:
        packed = matrices.flatten(1).gather(1, self._upper.expand(len(matrices), -1))
        return (packed.mul_(self._twice) @ self._products).T


class Factoring:
    """Makes covariances from features ``(n, m)``."""

    def __init__(self, features: Tensor, n_outputs: int, *, mixed: bool, n_models: int = 1) -> None:
        self.exact, self.rough = Features.of(features), None
        size = features.numel() * features.shape[1]
        if mixed and n_outputs * size > _SMALL and true_float32():
            paired = n_models * n_outputs >= _PAIRED_FROM and size <= 8 * CHUNK_VALUES
            self.rough = (_Paired if paired else Features.of)(features.float())

    def __call__(
        self, weight: Tensor, precision: Tensor, allowed: float, near: Covariance | None = None
    ) -> Covariance:
        """The covariance, with a relative error of at most ``allowed``, by the cheapest way."""
        if self.rough is not None:
            result = None
            if near is None or float(near.rounding.max()) <= allowed:
                result = covariance_of(self.rough, weight, precision, None)
            elif float(_updated_error(weight, precision, near).max()) <= allowed:
                result = covariance_of(self.rough, weight, precision, near)
            if result is not None and float(result.error.max()) <= 2 * allowed:
                return result
        return covariance_of(self.exact, weight, precision, None)


def site_change(weight: Tensor, covariance: Covariance, precision: Tensor) -> Tensor:
    """About the most that these sites would change a variance, relative to itself, ``(k,)``."""
    # Stand-ins that hold almost nothing count in proportion to what they hold.
    spread = weight * covariance.variance
    held = spread * torch.maximum(covariance.precision, precision)
    change = spread * (precision - covariance.precision).abs()
    return (change / (held + held.mean(2, keepdim=True) + 1e-12)).amax((1, 2))


def _updated_error(weight: Tensor, precision: Tensor, near: Covariance) -> Tensor:
    return near.error + near.rounding * site_change(weight, near, precision)


def covariance_of(
    features: Features, weight: Tensor, precision: Tensor, near: Covariance | None
) -> Covariance:
    """At the features' precision: from nothing, or as a change from ``near``. It never waits."""
    dtype, held = features.read(slice(0)).dtype, weight * precision
    added = held if near is None else weight * (precision - near.precision)
    hessian = features.grams(added.flatten(0, 1).T.to(dtype)).unflatten(0, held.shape[:2])
    if near is None:
        hessian.diagonal(dim1=2, dim2=3).add_(1)
    else:
        hessian = near.hessian + hessian
    factor, failed = torch.linalg.cholesky_ex(hessian)
    pivots = factor.diagonal(dim1=2, dim2=3)
    half_logdet = torch.where(failed == 0, pivots.double().log().sum(2), torch.nan)
    pivots.masked_fill_(failed[..., None] != 0, 1)
    matrix = inverse_from_factor(factor)
    change = matrix if near is None else (matrix - near.matrix).to(dtype)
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
        error = rounding if dtype == torch.float32 else torch.zeros_like(rounding)
    return Covariance(precision, hessian, matrix, variance, divergence, rounding, error)
