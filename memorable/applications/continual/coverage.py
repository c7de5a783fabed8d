"""Choosing each row for how much of the whole task's function it holds in place.

With ``K`` the posterior kernel between rows' margins, holding row j removes the share
``K(i, j)^2 / (K(j, j) + r)`` of row i's variance. Each pick is the row that removes most over all
the rows, given those that were picked before.
"""

import numpy as np
import torch
from torch import Tensor

from memorable.devices import Array, to_numpy
from memorable.posterior.jacobians import Block, joined
from memorable.posterior.kronecker import Kronecker
from memorable.rows import Matrix

#: The rows that stand for a task, and the most of them that are picked.
POOL_ROWS, MOST_PICKS = 1800, 600
#: A row counts by this power of its lambda.
POWER = 0.3
# r is this share of the mean variance, as in the penalty that will hold the rows.
_RIDGE = 0.3


def margin_kernel(posterior: Kronecker, X: Matrix, along: Tensor) -> Array:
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


def cover(kernel: Array, weight: Array, groups: Array, count: int) -> Array:
    """The positions of ``count`` rows in the order in which they are picked; groups take turns."""
    kernel = kernel / np.float64(kernel.diagonal().mean() or 1)
    own, gains = kernel.diagonal().copy(), weight @ kernel**2
    # What the picks so far have taken off the kernel is ``taken' taken``.
    taken, free = np.zeros((count, len(weight))), np.ones(len(weight), dtype=bool)
    picks, waiting = np.empty(count, dtype=np.intp), free.copy()
    for step in range(count):
        waiting = waiting if waiting.any() else free.copy()
        picks[step] = pick = np.where(waiting, gains / (own + _RIDGE), -np.inf).argmax()
        free[pick], waiting = False, waiting & (groups != groups[pick])
        before = taken[:step]
        taken[step] = u = (kernel[pick] - before[:, pick] @ before) / np.sqrt(own[pick] + _RIDGE)
        shared = kernel @ (weight * u) - (before @ (weight * u)) @ before
        gains += u * (u * (weight @ u**2) - 2 * shared)
        own -= u**2
    return picks
