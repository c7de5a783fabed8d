"""Choosing each row for how much of the whole function it holds in place.

With ``K`` the posterior kernel between rows' margins, holding row j removes the share
``K(i, j)^2 / (K(j, j) + r)`` of row i's variance. Each pick is the row that removes most over all
the rows, given those that were picked before.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from memorable.applications.draws import draw, turns
from memorable.devices import Array, to_numpy, to_tensor
from memorable.fit import Fit
from memorable.likelihoods import Likelihood
from memorable.posterior.jacobians import Block, joined
from memorable.posterior.kronecker import Kronecker
from memorable.rows import Matrix

#: The rows of a pool, whose kernel is formed, and about the most of them that are picked.
POOL_ROWS, MOST_PICKS = 1800, 600
#: A row counts by this power of its lambda.
POWER = 0.3
# r is this share of the mean variance, as in the penalty that holds the rows of a task.
_RIDGE = 0.3


def cover(
    kernel: Array,
    weight: Array,
    groups: Array,
    count: int,
    shares: Array | None = None,
    appeal: Array | float = 1.0,
) -> Array:
    """The positions of ``count`` rows, in the order in which they are picked.

    The groups take turns, evenly or as often as their ``shares`` say. A row's gain is multiplied by
    its ``appeal``.
    """
    kernel = kernel / np.float64(kernel.diagonal().mean() or 1)
    own, gains = kernel.diagonal().copy(), weight @ kernel**2
    # What the picks so far have taken off the kernel is ``taken' taken``.
    taken, picks = np.zeros((count, len(weight))), np.empty(count, dtype=np.intp)
    share = np.ones(len(weight)) if shares is None else shares[groups]
    due = np.where(share > 0, 0, np.inf)
    for step in range(count):
        worth = np.where(due == due.min(), appeal * gains / (own + _RIDGE), -np.inf)
        picks[step] = pick = worth.argmax()
        due[groups == groups[pick]] += 1 / share[pick]
        due[pick], before = np.inf, taken[:step]
        taken[step] = u = (kernel[pick] - before[:, pick] @ before) / np.sqrt(own[pick] + _RIDGE)
        shared = kernel @ (weight * u) - (before @ (weight * u)) @ before
        gains += u * (u * (weight @ u**2) - 2 * shared)
        own -= u**2
    return picks


def covering_rows(
    fit: Fit,
    rows: Array,
    codes: Array,
    importance: Array,
    quota: Array,
    rng: Any,
    appeal: Array | float = 1.0,
) -> tuple[Array, Array]:
    """Cover these ``rows`` of a fit with ``quota[c]`` rows of each code c; a regressor's are all 0.

    Returns their sorted positions in ``rows``, and for each the summed importance of the rows that
    are most like it, itself included.
    """
    appeal, stands_for = np.broadcast_to(appeal, len(rows)), np.full(len(rows), np.nan)
    pools = _pools(importance, codes, quota, rng)
    for pool, chance, shares in tqdm(pools, desc="Covering", unit="pool", delay=2, leave=False):
        kernel, counts = correlations(fit, rows[pool], codes[pool]), importance[pool] / chance
        picks = cover(kernel, counts, codes[pool], shares.sum(), shares, appeal[pool])
        nearest = kernel[:, picks].argmax(1)
        nearest[picks] = np.arange(len(picks))
        stands_for[pool[picks]] = np.bincount(nearest, counts)
    picked = np.flatnonzero(~np.isnan(stands_for))
    return picked, stands_for[picked]


def _pools(
    importance: Array, codes: Array, quota: Array, rng: Any
) -> list[tuple[Array, Array, Array]]:
    """Disjoint pools: the rows, their chances of being in a pool, and each code's picks there."""
    n_pools = math.ceil(quota.sum() / MOST_PICKS)
    room, chance = n_pools * POOL_ROWS, np.zeros(len(codes))
    for code in np.flatnonzero(quota):
        own = np.flatnonzero(codes == code)
        size = len(own) if len(codes) <= room else room * quota[code] // quota.sum()
        drawn, chance[own[drawn]] = draw(importance[own], np.ones(len(own)), size, rng)
    rows = np.flatnonzero(chance)
    rows = rng.permutation(rows) if n_pools > 1 else rows
    # A code's first rows mark its picks. Dealing those first gives each pool its part of them.
    marked = turns(codes[rows]) < quota[codes[rows]]
    order = np.lexsort((codes[rows], ~marked))
    dealt = [(rows[order[at::n_pools]], marked[order[at::n_pools]]) for at in range(n_pools)]
    return [
        (pool, chance[pool], np.bincount(codes[pool[marks]], minlength=len(quota)))
        for pool, marks in dealt
    ]


def agreement(fit: Fit) -> Array:
    """How well each row's target agrees with the fit: ``1 / (1 + z^2)``, for its Pearson residual.

    A regressor's residuals are scaled to a mean square of 1 for each target.
    """
    squares = to_numpy(fit.scores.linearization.residual) ** 2
    squares = squares / np.maximum(fit.curvature_trace, 1e-100)[:, None]
    if not fit.likelihood.classifies:
        usual = np.average(squares, axis=0, weights=fit.weight) * squares.shape[1]
        squares = squares / np.where(usual > 0, usual, 1)
    return np.asarray(1 / (1 + squares.sum(1)))


def directions(likelihood: Likelihood, latent: Tensor, codes: Array) -> Tensor:
    """``(n, C)``: the gradient of each row's margin, or for a regressor of its summed outputs."""
    if not likelihood.classifies:
        return torch.ones_like(latent)
    return likelihood.margin_gradient(latent, to_tensor(likelihood.encode(codes), latent.device))


def correlations(fit: Fit, rows: Array, codes: Array) -> Array:
    """The posterior correlation between these training rows, along their ``directions``.

    The covariance itself would favour the outliers, whose labels a model then has to learn from.
    """
    X, latent = fit.rows[rows], fit.scores.linearization.latent[rows].to(fit.device)
    along = directions(fit.likelihood, latent, codes)
    steps = along.reshape(len(rows), *fit.scores.steps.shape[1:])
    kernel = to_numpy(fit.posterior.effects(X, X, steps, along)[..., 0])
    spread = np.sqrt(np.where(kernel.diagonal() > 0, kernel.diagonal(), np.inf))
    return np.asarray(kernel / spread / spread[:, None])


def factored_kernel(posterior: Kronecker, X: Matrix, along: Tensor) -> Array:
    """``(n, n)``, along one direction ``(n, C)`` of each row.

    A layer's variances are taken as one factor for each output times one for each input. A pair of
    rows then costs the layer's width, and not its number of weights.
    """
    total = along.new_zeros((len(along), len(along)), dtype=torch.float32)
    layers = zip(*posterior.coordinates(X, along[:, None]), strict=True)
    for parts, variance in zip(layers, posterior.inverse, strict=True):
        by_output, by_input = variance.mean(1), variance.mean(0) / variance.mean()
        block = Block(
            (joined([each.grads for each in parts]) * by_output.sqrt()).float(),
            (joined([each.inputs for each in parts]) * by_input.sqrt()).float(),
        )
        total += block.cross(block, total.new_ones(()))[:, 0, :, 0]
    return to_numpy(total)
