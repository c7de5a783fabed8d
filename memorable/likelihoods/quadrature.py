"""The logistic and softmax functions averaged over a latent with independent Gaussian outputs.

Nothing is sampled, and the error does not grow with the variance: the logistic is right to about
1e-10, and softmax to about 1e-5.
"""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import softplus

from memorable.devices import to_tensor
from memorable.likelihoods.gumbel import log_cdf_and_log_slope
from memorable.memory import chunks

_HERMITE = np.polynomial.hermite_e.hermegauss(28)
_LOGISTIC_NODES = 0.6 * np.arange(-40, 41)
_RACE_NODES = 32
# Each integrand is passed over several times, so a chunk is kept within the processor's cache.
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
    slices = list(chunks(len(mean), _CACHE_FACTOR * values_per_row)) or [slice(0)]
    parts = [function(mean[rows], variance[rows]) for rows in slices]
    return parts[0] if len(parts) == 1 else tuple(map(torch.cat, zip(*parts, strict=True)))


def logistic(margin: Tensor, variance: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """``E softplus(f)``, ``log E sigmoid(f)`` and ``E sigmoid'(f)``, at mean ``-margin <= 0``."""
    # sigmoid(f) = exp(f) sigmoid(-f) turns a far tail into a closed-form factor times an
    # integral near the centre, so that tiny probabilities keep their relative precision.
    far = margin > variance / 2
    mean = torch.stack([-margin, torch.where(far, margin - variance, -margin)], 1)
    values = margin.new_empty(len(margin), 3)
    narrow = variance <= 1
    for rule, rows, n_nodes in (
        (_over_gaussian, narrow.nonzero()[:, 0], len(_HERMITE[0])),
        (_over_logistic, (~narrow).nonzero()[:, 0], len(_LOGISTIC_NODES)),
    ):
        if len(rows):
            values[rows] = torch.stack(_in_chunks(rule, mean[rows], variance[rows], n_nodes), 1)
    loss, p, slope = values.T[0], values.T[1], values.T[2]
    log_factor = torch.where(far, variance / 2 - margin, 0.0)
    slope = torch.where(far, (p - slope).clamp(min=0) * log_factor.exp(), slope)
    return loss, log_factor + p.clamp(min=1e-300).log(), slope


def _over_gaussian(mean: Tensor, variance: Tensor) -> tuple[Tensor, ...]:
    """Gauss-Hermite quadrature. The loss is taken at the first mean, the rest at the second."""
    nodes, weights = (to_tensor(part, mean.device) for part in _HERMITE)
    weights, offsets = weights / weights.sum(), variance.sqrt()[:, None] * nodes
    p = torch.sigmoid(mean[:, 1:] + offsets)
    return softplus(mean[:, :1] + offsets) @ weights, p @ weights, (p - p * p) @ weights


def _over_logistic(mean: Tensor, variance: Tensor) -> tuple[Tensor, ...]:
    """The same by parts, for a Gaussian that is wider than the logistic density."""
    nodes = to_tensor(_LOGISTIC_NODES, mean.device)
    weights = torch.sigmoid(nodes) * torch.sigmoid(-nodes)
    weights, width = weights / weights.sum(), (2 * variance).sqrt()
    u = ((nodes - mean[:, :, None]) / width[:, None, None]).clamp(max=26)
    tail, bell = torch.erfc(u), torch.exp(-(u * u).clamp(max=700)) @ weights / math.sqrt(math.pi)
    loss = width / 2 * (bell[:, 0] - (u[:, 0] * tail[:, 0]) @ weights)
    return loss, tail[:, 1] @ weights / 2, bell[:, 1] / width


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
    measure = log_cdf.sum(1).clamp(min=-300).exp() * stretch * step
    peak = log_slope[..., :1]  # factored out, so that a hopeless class keeps a finite logarithm
    slope = (log_slope - peak).clamp(min=-300).exp()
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
