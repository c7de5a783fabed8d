"""Which rows each step of a first fit sees."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from memorable.devices import Array, to_tensor
from memorable.families.net.randomness import ORDER
from memorable.memory import chunks


class Batches:
    """Epochs of ``n_steps`` batches of ``size`` rows, drawn from the rows of positive weight.

    Every shuffle is of all the rows, and the absent ones are then struck out. So two subsets with
    one seed meet their common rows in the same order. An epoch starts with whole passes, and
    fills what is left from a queue of its own, so that the two stay in step from epoch to epoch
    and yet every row is seen equally often, give or take one.
    """

    def __init__(
        self, weight: Array, size: int, n_steps: int, seed: int, device: torch.device
    ) -> None:
        self._device = device
        self._present, self._shape = weight > 0, (n_steps, size)
        self._count = int(self._present.sum())
        #: The objective is divided by this, so that a learning rate has its usual meaning.
        self.totals = np.array([weight.sum() or 1.0])
        self._share = weight / self.totals
        self._passes, self._fillers = np.random.default_rng([seed, ORDER]).spawn(2)
        self._queue = np.empty(0, dtype=np.int64)

    def epochs(self, n_epochs: int, dtype: torch.dtype) -> Iterator[tuple[Tensor, Tensor]]:
        """As ``StackBatches.epochs``, for one model. Many epochs go to the device at once."""
        for part in chunks(n_epochs, self._shape[0] * self._shape[1]):
            rows, factors = zip(*(self.epoch() for _ in range(part.start, part.stop)), strict=True)
            index = to_tensor(np.array(rows)[:, :, None], self._device, None)
            factor = to_tensor(np.array(factors)[:, :, None], self._device, dtype)
            yield from ((index[epoch], factor[epoch]) for epoch in range(len(index)))

    def epoch(self) -> tuple[Array, Array]:
        """Rows ``(n_steps, size)``, and factors that make each batch's loss an unbiased one."""
        n_steps, size = self._shape
        if not self._count:
            return np.zeros(self._shape, dtype=np.int64), np.zeros(self._shape)
        if self._count <= size:  # every batch holds every row, and repeats share their weight
            order = self._shuffled(self._passes) if self._count < size else self._present.nonzero()
            rows = np.resize(order, size)
            factor = self._share[rows] / np.bincount(rows)[rows]
            return np.tile(rows, (n_steps, 1)), np.tile(factor, (n_steps, 1))
        n_passes, n_left = divmod(n_steps * size, self._count)
        parts = [self._shuffled(self._passes) for _ in range(n_passes)]
        if len(self._queue) < n_left:
            self._queue = np.concatenate([self._queue, self._shuffled(self._fillers)])
        rows = np.concatenate([*parts, self._queue[:n_left]]).reshape(self._shape)
        self._queue = self._queue[n_left:]
        return rows, self._share[rows] * (self._count / size)

    def _shuffled(self, rng: np.random.Generator) -> Array:
        order = rng.permutation(len(self._present))
        return order[self._present[order]]
