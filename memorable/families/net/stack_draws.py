"""The shuffles and dropout masks of a whole stack, drawn at once and on its device.

A generator hands out its numbers in turn, so a model's share would depend on its place in the
stack. Here number i of a model is a hash of its seed and of i (SplitMix64), and of nothing else.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from memorable.devices import CPU, Array, to_numpy, to_tensor

# The separate uses of one seed.
_PASSES, _FILLERS, _DROPOUT = range(3)
_GOLDEN = 0x9E3779B97F4A7C15 - 2**64
_MIXERS = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64))
# The rows that one model may have waiting, unless an epoch has more.
_ROWS_AHEAD = 2**13

# For each kind of dropout, the axes of an input that has a batch of rows; None if it drops values
# one by one and not whole channels.
_DROPOUTS = {
    functional.dropout: None,
    functional.dropout1d: 3,
    functional.dropout2d: 0,  # it takes every input for a batch
    functional.dropout3d: 5,
}


def random_bits(key: Tensor, position: Tensor) -> Tensor:
    """The 64 bits at each position of each key's stream. The two broadcast."""
    bits = key + (position + 1) * _GOLDEN
    for shift, factor in _MIXERS:
        bits = _folded(bits, shift).mul_(factor)
    return _folded(bits, 31)


def _folded(bits: Tensor, shift: int) -> Tensor:
    return (bits >> shift).bitwise_and_(2 ** (64 - shift) - 1).bitwise_xor_(bits)


def _keys(seeds: Array, use: int, device: torch.device) -> Tensor:
    return random_bits(to_tensor(seeds, CPU, torch.int64), torch.tensor(use, device=CPU)).to(device)


class StackBatches:
    """The scheme of ``Batches`` for k models, whose weights are ``(k, n)``."""

    def __init__(
        self, weights: Array, size: int, n_steps: int, seeds: Array, device: torch.device
    ) -> None:
        self._size, self._n_steps, self._device = size, n_steps, device
        #: Each model's objective is divided by this, ``(k,)``.
        self.totals = np.where(weights.any(1), weights.sum(1), 1.0)
        self._share = to_tensor(weights / self.totals[:, None], device)
        self._counts = counts = np.count_nonzero(weights, axis=1).clip(min=1)[:, None]
        present = np.argsort(weights == 0, axis=1, kind="stable")[:, : counts.max()]
        self._present = to_tensor(present, device, torch.int64)
        self._padding = to_tensor(np.arange(counts.max()) >= counts, device, None)

        # A model with no more rows than a batch has one pass, repeated to fill every batch.
        few, length = counts <= size, n_steps * size
        passed = np.where(few, counts, length - length % counts)
        self._streams = [
            (
                _keys(seeds, use, device)[:, None],
                taken,
                to_tensor(np.hstack([counts, taken]), device, torch.int64),
            )
            for use, taken in ((_PASSES, passed), (_FILLERS, np.where(few, 0, length - passed)))
            if taken.any()
        ]
        place, in_batch = np.arange(length), np.arange(size) % counts
        beyond = np.where(place < passed, 0, passed.max() - passed)
        column = np.where(few, np.tile(in_batch, n_steps), place + beyond)
        copies = size // counts + (in_batch < size % counts)
        self._column = to_tensor(column, device, torch.int64)
        self._scale = to_tensor(np.where(few, 1 / copies.clip(min=1), counts / size), device)

    @staticmethod
    def bytes_for(n_rows: int) -> int:
        """About the most memory that the batches of one model take."""
        return 128 * max(n_rows, _ROWS_AHEAD)

    def epochs(self, n_epochs: int, dtype: torch.dtype) -> Iterator[tuple[Tensor, Tensor]]:
        """The rows and factors of each epoch, both ``(n_steps, k, size)``."""
        ahead = max(1, _ROWS_AHEAD // (self._n_steps * self._size))
        for first in range(0, n_epochs, ahead):
            count = min(ahead, n_epochs - first)
            shape = (len(self._share), count, self._n_steps, self._size)
            parts = [self._stretch(*each, first, first + count) for each in self._streams]
            rows = torch.cat(parts, 2).gather(2, self._column[:, None].expand(-1, count, -1))
            factor = self._share.gather(1, rows.flatten(1)).reshape(shape)
            factor = factor.mul_(self._scale[:, None, None]).to(dtype)
            rows, factor = (each.reshape(shape).permute(1, 2, 0, 3) for each in (rows, factor))
            for epoch in range(count):
                yield rows[epoch].contiguous(), factor[epoch]

    def _stretch(self, key: Tensor, taken: Array, sizes: Tensor, first: int, stop: int) -> Tensor:
        """``taken`` rows for each epoch, from one shuffle after another; padded to the most.

        ``sizes`` holds the models' counts of rows and ``taken`` again, on the device.
        """
        last = -(-stop * taken // self._counts)
        n_shuffles, width = (
            int((last - first * taken // self._counts).max()),
            self._present.shape[1],
        )
        counts, starts = sizes[:, :1], sizes[:, 1:] * (first + self._range(stop - first))
        earliest = starts[:, :1] // counts
        shuffles = self._shuffles(random_bits(key, earliest + self._range(n_shuffles)))
        position = (starts - earliest * counts)[..., None] + self._range(int(taken.max()))
        position = position + position // counts[..., None] * (width - counts[..., None])
        position = position.clamp_(max=n_shuffles * width - 1)
        return shuffles.flatten(1).gather(1, position.flatten(1)).reshape(position.shape)

    def _shuffles(self, keys: Tensor) -> Tensor:
        """Each model's rows in the order of a random number that goes with the row itself.

        So two subsets with one seed meet their common rows in the same order.
        """
        rows, low = self._present[:, None], 2 ** self._share.shape[1].bit_length() - 1
        tagged = random_bits(keys[..., None], rows).bitwise_and_(~low).bitwise_or_(rows)
        tagged = tagged.masked_fill_(self._padding[:, None], 2**63 - 1 - low)
        if self._device.type == "cpu":  # where NumPy sorts six times as fast
            return to_tensor(np.sort(to_numpy(tagged)), CPU, None).bitwise_and_(low)
        return tagged.sort().values.bitwise_and_(low)

    def _range(self, stop: int) -> Tensor:
        return torch.arange(stop, device=self._device)


class Dropouts(TorchFunctionMode):
    """Within it, each dropout takes its mask from the next stretch of the stream of ``key``.

    ``key`` is one of ``keys``, or under ``vmap`` all of them.
    """

    key: Tensor

    def __init__(self, seeds: Array, device: torch.device) -> None:
        super().__init__()
        self.keys, self._used = _keys(seeds, _DROPOUT, device), 0

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func not in _DROPOUTS or not kwargs["training"]:
            return func(*args, **(kwargs or {}))
        x, p, batched = args[0], kwargs["p"], _DROPOUTS[func]
        if p == 0:
            return x
        n_axes = x.ndim if batched is None else 2 if batched in (0, x.ndim) else 1
        shape = [*x.shape[:n_axes], *[1] * (x.ndim - n_axes)]
        mask = self.mask(self.key, shape, p, x.dtype)
        return x.mul_(mask) if kwargs["inplace"] else x * mask

    def mask(self, key: Tensor, shape: Sequence[int], p: float, dtype: torch.dtype) -> Tensor:
        """The next mask of each key: 0 with chance ``p``, to five digits, and 1 on average."""
        first, size = self._used, math.prod(shape)
        self._used += (size + 3) // 4
        bits = random_bits(key[..., None], torch.arange(first, self._used, device=key.device))
        n_dropped = min(round(p * 2**16), 2**16 - 1)
        # Four numbers from each; a view would be quicker, but older torch cannot vmap one.
        parts = (bits[..., None] >> torch.arange(0, 64, 16, device=key.device)).to(torch.int16)
        kept = parts.flatten(-2)[..., :size] >= n_dropped - 2**15
        scale = 2**16 / (2**16 - n_dropped) if p < 1 else 0
        return kept.reshape(*key.shape, *shape).to(dtype).mul_(scale)
