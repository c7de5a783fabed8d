"""Choosing each row for how much of the whole function it holds in place.

With ``K`` the posterior kernel between rows' margins, holding row j removes the share
``K(i, j)^2 / (K(j, j) + r)`` of row i's variance. Each pick is the row that removes most over all
the rows, given those that were picked before.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from memorable.applications.draws import draw, turns
from memorable.devices import Array, to_numpy, to_tensor
from memorable.fit import HasPosterior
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
_TINY = 1e-100


class Misfit(NamedTuple):
    """How the rows' own targets pull on a model that is fitted to them."""

    #: ``(n, T)``: the Pearson residuals, along each row's direction.
    z: Array
    #: ``(n,)``: the size of a row's pull for each unit of ``z``.
    reach: Array


def cover(
    kernel: Array,
    weight: Array,
    groups: Array,
    count: int,
    shares: Array | None = None,
    misfit: Misfit | None = None,
) -> Array:
    """The positions of ``count`` rows, in the order in which they are picked.

    The groups take turns, evenly or as often as their ``shares`` say. With a ``misfit``, a row's
    gain is divided by ``1 + z^2``, for its residual plus the pull of the earlier picks on it.
    """
    z, reach = misfit or (np.zeros((len(weight), 1)), np.ones(len(weight)))
    balance = z.copy()
    kernel = kernel / np.float64(kernel.diagonal().mean() or 1)
    own, gains = kernel.diagonal().copy(), weight @ kernel**2
    # What the picks so far have taken off the kernel is ``taken' taken``.
    taken, picks = np.zeros((count, len(weight))), np.empty(count, dtype=np.intp)
    share = np.ones(len(weight)) if shares is None else shares[groups]
    due = np.where(share > 0, 0, np.inf)
    for step in range(count):
        worth = gains / (own + _RIDGE) / (1 + (balance**2).sum(1))
        picks[step] = pick = np.where(due == due.min(), worth, -np.inf).argmax()
        balance += np.outer(kernel[pick] * reach[pick] / reach, z[pick])
        due[groups == groups[pick]] += 1 / share[pick]
        due[pick], before = np.inf, taken[:step]
        taken[step] = u = (kernel[pick] - before[:, pick] @ before) / np.sqrt(own[pick] + _RIDGE)
        shared = kernel @ (weight * u) - (before @ (weight * u)) @ before
        gains += u * (u * (weight @ u**2) - 2 * shared)
        own -= u**2
    return picks


def covering_rows(
    fit: HasPosterior,
    rows: Array,
    codes: Array,
    importance: Array,
    quota: Array,
    rng: Any,
    own_targets: bool = False,
) -> tuple[Array, Array]:
    """Cover these ``rows`` of a fit with ``quota[c]`` rows of each code c; a regressor's are all 0.

    Returns their sorted positions in ``rows``, and for each the summed importance of the rows that
    are most like it, itself included. Pass ``own_targets`` if a model will learn from the targets
    of the picks as they are.
    """
    whole, stands_for = _misfit(fit) if own_targets else None, np.full(len(rows), np.nan)
    pools = _pools(importance, codes, quota, rng)
    for pool, chance, shares in tqdm(pools, desc="Covering", unit="pool", delay=2, leave=False):
        at, counts = rows[pool], importance[pool] / chance
        kernel, spread = correlations(fit, at, codes[pool])
        misfit = whole and Misfit(whole.z[at], np.maximum(whole.reach[at] * spread, _TINY))
        picks = cover(kernel, counts, codes[pool], shares.sum(), shares, misfit)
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


def _misfit(fit: HasPosterior) -> Misfit:
    """For every row of a fit, with a reach that is yet to be multiplied by the row's spread.

    A regressor's residuals are scaled to a mean square of 1 for each target.
    """
    point = fit.scores.linearization
    # The expected curvature: an observed one would make the size of z depend on its sign.
    variance = to_numpy(fit.likelihood.curvature_diagonal(point.latent)).clip(min=_TINY)
    residual, total = to_numpy(point.residual), variance.sum(1)
    if fit.likelihood.classifies:
        z = np.linalg.norm(residual, axis=1, keepdims=True) / np.sqrt(total)[:, None]
    else:
        z = residual / np.sqrt(variance)
        usual = np.average(z**2, axis=0, weights=fit.weight) * z.shape[1]
        z = z / np.sqrt(np.where(usual > 0, usual, 1))
    return Misfit(z, fit.weight * np.sqrt(total))


def directions(likelihood: Likelihood, latent: Tensor, codes: Array) -> Tensor:
    """``(n, C)``: the gradient of each row's margin, or for a regressor of its summed outputs."""
    if not likelihood.classifies:
        return torch.ones_like(latent)
    return likelihood.margin_gradient(latent, to_tensor(likelihood.encode(codes), latent.device))


def correlations(fit: HasPosterior, rows: Array, codes: Array) -> tuple[Array, Array]:
    """The rows' posterior correlations and standard deviations, along their ``directions``.

    The covariance itself would favour the outliers, whose labels a model then has to learn from.
    """
    X, latent = fit.rows[rows], fit.scores.linearization.latent[rows].to(fit.device)
    along = directions(fit.likelihood, latent, codes)
    steps = along.reshape(len(rows), *fit.scores.steps.shape[1:])
    kernel = to_numpy(fit.posterior.effects(X, X, steps, along)[..., 0])
    spread = np.sqrt(kernel.diagonal().clip(min=0))
    unit = np.where(spread > 0, spread, np.inf)
    return kernel / unit / unit[:, None], spread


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
