"""The logistic and softmax functions averaged over a latent with independent Gaussian outputs.

Nothing is sampled, and the error does not grow with the variance: the logistic is right to about
1e-10, and softmax to about 1e-5.
"""

import math
from collections.abc import Callable

import numpy as np
import torch
from scipy.stats import kstwobign
from torch import Tensor

from memorable.devices import constant
from memorable.likelihoods.gumbel import log_cdf_and_log_slope
from memorable.memory import chunks

# A logistic variable is a Gaussian whose spread is twice a Kolmogorov variable. These are nodes for
# that spread, evenly spaced in its logarithm, and their weights.
_SPREADS = 0.42 * np.exp(0.16 * np.arange(20))
_SHARES = _SPREADS * kstwobign.pdf(_SPREADS / 2)
_MIXTURE = tuple(_SPREADS**2), tuple(_SHARES / _SHARES.sum())
_RACE_NODES = 32
# Each integrand is passed over several times, so a chunk is kept within a CPU's cache.
_CACHE_FACTOR = 64


def softmax(mean: Tensor, variance: Tensor, wanted: slice = slice(None)) -> tuple[Tensor, ...]:
    """Those ``wanted`` of ``E logsumexp(f)``, ``log E p_c``, and ``E p_c p_k`` for c != k."""
    values = _RACE_NODES * mean.shape[1]
    return _in_chunks(lambda *moments: _race(*moments)[wanted], mean, variance, values)


def _in_chunks(
    function: Callable[[Tensor, Tensor], tuple[Tensor, ...]],
    mean: Tensor,
    variance: Tensor,
    values_per_row: int,
) -> tuple[Tensor, ...]:
    factor = _CACHE_FACTOR * mean.itemsize // 8 if mean.is_cpu else 1
    slices = list(chunks(len(mean), factor * values_per_row)) or [slice(0)]
    parts = [function(mean[rows], variance[rows]) for rows in slices]
    return parts[0] if len(parts) == 1 else tuple(map(torch.cat, zip(*parts, strict=True)))


def logistic(margin: Tensor, variance: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """``E softplus(f)``, ``log E sigmoid(f)`` and ``E sigmoid'(f)``, at mean ``-margin <= 0``."""
    # sigmoid(f) = exp(f) sigmoid(-f) turns a far tail into a closed-form factor times an
    # integral near the centre, so that tiny probabilities keep their relative precision.
    far = margin > variance / 2
    mean = torch.stack([-margin, torch.where(far, margin - variance, -margin)], 1)
    loss, p, slope = _in_chunks(_over_spreads, mean, variance, len(_SPREADS))
    log_factor = torch.where(far, variance / 2 - margin, 0.0)
    slope = torch.where(far, (p - slope).clamp(min=0) * log_factor.exp(), slope)
    return loss, log_factor + p.clamp(min=torch.finfo(p.dtype).tiny).log(), slope


def _over_spreads(mean: Tensor, variance: Tensor) -> tuple[Tensor, ...]:
    """In closed form at each node. The loss is taken at the first mean, the rest at the second."""
    squares, weights = (constant(each, mean.device, mean.dtype) for each in _MIXTURE)
    width = (2 * (variance[:, None] + squares)).sqrt()
    u = (-mean[:, :, None] / width[:, None]).clamp(max=math.sqrt(-2.25 * _floor(mean)))
    tail, bell = torch.erfc(u), torch.exp(-u * u) / math.sqrt(math.pi)
    loss = width * (bell[:, 0] - u[:, 0] * tail[:, 0])
    return loss @ weights / 2, tail[:, 1] @ weights / 2, bell[:, 1] / width @ weights


def _floor(like: Tensor) -> float:
    """A logarithm so low that it counts as 0. Below it, products are subnormal and slow."""
    return -300.0 if like.dtype == torch.float64 else -35.0


def _race(mean: Tensor, variance: Tensor) -> tuple[Tensor, ...]:
    """The three expectations of ``softmax``.

    Softmax gives the chance that ``f_c`` plus Gumbel noise is the largest. Those sums are
    independent, so each expectation is one integral over the level of the winner, for any number
    of classes. Narrow classes end near the lowest level, so the grid widens from there.
    """
    lowest = (mean - (9 + 32 * variance).sqrt()).amax(1, keepdim=True)
    span = (mean + (32 * variance).sqrt()).amax(1, keepdim=True) + 16 - lowest
    unit = 3 * (1 + variance.amin(1, keepdim=True)).sqrt()
    step = torch.log1p(span / unit) / (_RACE_NODES - 1)
    stretch = unit * (step * torch.arange(_RACE_NODES, dtype=mean.dtype, device=mean.device)).exp()
    level = lowest + stretch - unit
    log_cdf, log_slope = log_cdf_and_log_slope(level[:, None] - mean[..., None], variance)
    measure = log_cdf.sum(1).clamp(min=_floor(mean)).exp() * stretch * step
    peak = log_slope[..., :1]  # factored out, so that a hopeless class keeps a finite logarithm
    slope = (log_slope - peak).clamp(min=_floor(mean)).exp()
    wins = slope * measure[:, None]
    scale = peak.exp()
    winner = (scale.mT @ wins)[:, 0]
    total = winner.sum(1, keepdim=True)
    apart = 1 - torch.eye(mean.shape[1], dtype=mean.dtype, device=mean.device)
    return (
        (winner * level / total).sum(1) - np.euler_gamma,
        (wins.sum(2) / total).log() + peak[..., 0],
        wins @ slope.mT * (scale * scale.mT * apart),
    )
