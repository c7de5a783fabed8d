"""Targets under which the kept rows pull on the fit as all the rows did.

At the optimum the rows' pulls ``J' s alpha`` add up to the prior's. Dividing a weight by its chance
keeps that sum right on average, but it also multiplies the noise in that row's label. So each kept
row keeps just the pull that it had, and the dropped rows' pull is handed to the kept ones as the
least change in their targets that has the same effect on the latent.
"""

import math

import numpy as np
import torch
from torch import Tensor

from memorable.applications.continual.records import Records
from memorable.devices import CPU, Array, to_numpy, to_tensor
from memorable.fit import HasPosterior
from memorable.posterior.base import Posterior
from memorable.posterior.formulas import block_diagonal
from memorable.rows import Matrix

# The kept rows take their turns in blocks of at most this many latent outputs.
_BLOCK_OUTPUTS = 1024
# Later sweeps pass on what other blocks, or targets at the end of their range, could not take.
_SWEEPS = 2
# A direction in which the memory has less leverage than this is not worth a change of targets.
_DAMPING = 0.03


def hand_over(fit: HasPosterior, owner: Array, pool: Records, kept: Array, chance: Array) -> Array:
    """The new targets ``(k, C)`` of the ``kept`` rows, for weights divided by ``chance``.

    ``fit`` is on copies of the rows of ``pool``; ``owner`` is the row of each copy.
    """
    device, scores, likelihood = fit.device, fit.scores, fit.likelihood
    posterior, size, in_range = fit.posterior, scores.steps.shape[1], likelihood.nearest_target
    pull = np.zeros_like(pool.target)
    np.add.at(pull, owner, to_numpy(scores.pull(slice(None)).flatten(1)))
    first_copy = to_tensor(np.searchsorted(owner, kept), CPU, None)
    curvature = scores.curvature(first_copy).to(device)
    noise = likelihood.target_per_residual(scores.linearization.latent[first_copy]).to(device)
    X, weight = pool.X[kept], to_tensor(pool.weight[kept, None] / chance[:, None], device)

    def effect(Z: Matrix, pulls: Tensor) -> Tensor:
        return _effect(posterior, X, Z, pulls.reshape(len(pulls), size, -1))

    # A target moves by noise * pull / weight. At its new weight, a row would pull this much more.
    excess = to_tensor(pull[kept] * (1 / chance[:, None] - 1), device)
    target = in_range(to_tensor(pool.target[kept], device) - noise * excess / weight)
    dropped = np.setdiff1d(np.arange(len(pool)), kept)
    owed = effect(pool.X[dropped], to_tensor(pull[dropped], device))
    n_blocks = min(len(kept), math.ceil(len(kept) * size / _BLOCK_OUTPUTS))
    for turn in range(_SWEEPS * n_blocks):
        block = np.arange(turn % n_blocks, len(kept), n_blocks)
        rows = to_tensor(block, device, None)
        held = block_diagonal(weight[rows, :, None] * curvature[rows])
        system = posterior.covariance(X[block], X[block]).reshape(held.shape) @ held
        system.diagonal().add_(_DAMPING)
        wanted = held @ torch.linalg.solve(system, owed[rows].reshape(len(held), -1))
        step = noise[rows] * wanted.reshape(len(block), -1) / weight[rows]
        change = in_range(target[rows] + step) - target[rows]
        owed = owed - effect(X[block], weight[rows] * change / noise[rows])
        target = target.index_add(0, rows, change)
    return to_numpy(in_range(target))


def _effect(posterior: Posterior, X: Matrix, Z: Matrix, pull: Tensor) -> Tensor:
    """How far the pulls ``(k, B, T)`` of the rows ``Z`` move the latent at ``X``, ``(m, C)``."""
    no_curvature = pull.new_zeros(len(pull), pull.shape[1], pull.shape[1])
    return posterior.remove(X, Z, no_curvature, pull)[0]
