"""The law of a Gaussian plus a standard Gumbel variable, read from a table.

With its distribution function ``F``, the table holds ``log(-log F)`` and ``log(F' / F)``. Both are
straight lines for a Gumbel variable alone, which is why they interpolate well. The axes are
``r = 1 / sqrt(1 + variance)`` and the distance ``z`` from the Gaussian's mean, in units of 1 / r.
"""

from functools import cache

import numpy as np
import torch
from scipy.interpolate import make_interp_spline
from scipy.special import log_ndtr, logsumexp
from torch import Tensor
from torch.nn.functional import grid_sample

from memorable.devices import Array, to_tensor

_LOWEST, _HIGHEST = -6.0, 16.0
_LOG_ROOT_2PI = 0.5 * np.log(2 * np.pi)


def _by_quadrature(z: Array, r: float) -> Array:
    """One line of the table. The narrower variable is integrated out, so the rest is smooth."""
    spread = np.sqrt(1 - r * r)
    if spread < r:
        nodes = np.arange(-12, 12, 0.25)
        log_weight = np.log(0.25) - nodes**2 / 2 - _LOG_ROOT_2PI
        log_rate = (spread * nodes - z[:, None]) / r
        below = -np.exp(log_rate)
        above, density = np.log(-np.expm1(below)), log_rate + below - np.log(r)
    else:
        nodes = np.arange(-4.5, 20 + min(80, _HIGHEST / max(r, 0.01)), 0.4)
        log_weight = np.log(0.4) - nodes - np.exp(-nodes)
        u = (z[:, None] - r * nodes) / spread
        below, above = log_ndtr(u), log_ndtr(-u)
        density = -(u**2) / 2 - _LOG_ROOT_2PI - np.log(spread)
    below, above, density = logsumexp(np.stack([below, above, density]) + log_weight, axis=2)
    log_cdf = np.where(below < above, below, np.log1p(-np.exp(np.minimum(above, -0.5))))
    return np.stack([np.log(-log_cdf), density - log_cdf])


@cache
def _table(device: torch.device, dtype: torch.dtype) -> Tensor:
    """Quadrature on a coarse grid, refined by splines until linear interpolation is enough."""
    if dtype != torch.float64:
        return _table(device, torch.float64).to(dtype)
    z, r = np.linspace(_LOWEST, _HIGHEST, 89), np.sin(np.linspace(0, np.pi / 2, 41))
    table = np.stack([_by_quadrature(z, each) for each in r], axis=1)
    table = make_interp_spline(r, table, k=5, axis=1)(np.linspace(0, 1, 385))
    table = make_interp_spline(z, table, k=5, axis=2)(np.linspace(_LOWEST, _HIGHEST, 2049))
    return to_tensor(np.ascontiguousarray(table[None]), device)


def log_cdf_and_log_slope(distance: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
    """``log F`` and ``log(F' / F)`` at ``distance`` ``(n, C, T)``, for variances ``(n, C)``."""
    r = (1 + variance).rsqrt()[..., None]
    z = distance * r
    across = (z - _LOWEST) * (2 / (_HIGHEST - _LOWEST)) - 1
    grid = torch.stack([across, (2 * r - 1).expand_as(z)], -1).flatten(0, 1)[None]
    table = _table(z.device, z.dtype)
    values = grid_sample(table, grid, padding_mode="border", align_corners=True)
    # Past the table, where 1 - F is under 1e-7, both fall along their tangents.
    beyond = (z - _HIGHEST).clamp(min=0) * r.reciprocal().clamp(max=_HIGHEST)
    values = values.reshape(2, *z.shape) - beyond
    return -values[0].exp(), values[1] + r.log()
