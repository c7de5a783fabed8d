"""The stored sketches of one block of rows, and the linear algebra on them.

Each value of a sketch is weighted by the inverse of its mean square over the block. That corrects
the Kronecker approximation, as in George et al., *Fast Approximate Natural Gradient Descent in a
Kronecker-factored Eigenbasis* (NeurIPS 2018).
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from memorable.devices import CPU, Array, to_numpy, to_tensor
from memorable.families.gradients.gains import Steps
from memorable.families.gradients.store import Store
from memorable.memory import CHUNK_VALUES, chunks

# Added to each value's mean square, in units of the mean over all values.
_FLOOR = 0.3
_PANEL_ROWS = 256


def storage_type(precision: torch.dtype) -> torch.dtype:
    """A direction's entries are scaled to about 1, where half precision has three good digits."""
    return torch.float64 if precision is torch.float64 else torch.float16


@dataclass(frozen=True)
class Block:
    """Its rows are in the order of its shards, each of which is written whole or not at all."""

    store: Store
    name: str
    #: The positions of the rows in each shard.
    shards: list[Array]
    device: torch.device
    precision: torch.dtype

    @property
    def positions(self) -> Array:
        """Of all its rows."""
        return np.concatenate(self.shards)

    @property
    def losses(self) -> Array:
        """Of all its rows."""
        return np.asarray(self._rows()[1])

    @property
    def own_effects(self) -> Array:
        """The product of each row's step with minus its own gradient."""
        return np.asarray(self.store[f"{self.name}-solved"][2])

    def has(self, shard: int) -> bool:
        """Whether that shard is written."""
        return all(f"{self.name}-{shard}-{each}" in self.store for each in ("directions", "rows"))

    def write(self, shard: int, size: int, found: Iterable[tuple[Array, Tensor, Tensor]]) -> None:
        """From the batches that ``Sketch.of`` gives for a shard's rows."""
        n = len(self.shards[shard])
        directions = torch.empty(n, size, dtype=storage_type(self.precision), device=CPU)
        rows = np.empty((2, n))
        for part, values, sketches in found:
            # A well-fitted row's squares would underflow.
            largest = torch.maximum(sketches.amax(1, True), -sketches.amin(1, True))
            sketches /= largest.clamp(min=torch.finfo(sketches.dtype).tiny)
            typical = torch.linalg.vector_norm(sketches, 2, 1, True) / math.sqrt(size)
            sketches /= torch.where(typical > 0, typical, 1)
            directions[torch.from_numpy(part)] = sketches.to(CPU, directions.dtype)
            rows[:, part] = to_numpy(largest.double() * typical)[:, 0], to_numpy(values)
        self.store[f"{self.name}-{shard}-directions"] = to_numpy(directions)
        self.store[f"{self.name}-{shard}-rows"] = rows

    def solve(self, inside: Array, noise: float) -> None:
        """Find the ``steps``, unless that is done, for a model that had the rows ``inside``."""
        if all(f"{self.name}-{each}" in self.store for each in ("metric", "mix", "solved")):
            return
        n, metric = len(self.positions), []
        gram = torch.zeros(n, n, dtype=self.precision, device=self.device)
        for _, stripe in self._stripes():
            metric.append(1 / (stripe.square().mean(0) + _FLOOR))
            stripe *= metric[-1].sqrt()
            for part in chunks(n, CHUNK_VALUES // _PANEL_ROWS):  # only the lower half is needed
                gram[part, : part.stop].addmm_(stripe[part], stripe[: part.stop].T)
        sizes = self._sizes()
        whole = (gram.tril() + gram.tril(-1).T).double() * sizes * sizes[:, None]
        steps = Steps.of(whole, self._tensor(inside[self.positions]), noise)
        own = -(whole * steps.mix).sum(0)
        self.store[f"{self.name}-metric"] = to_numpy(torch.cat(metric))
        self.store[f"{self.name}-mix"] = to_numpy((sizes[:, None] * steps.mix).to(self.precision))
        self.store[f"{self.name}-solved"] = to_numpy(torch.stack([steps.weights, steps.pulls, own]))

    def steps(self) -> Steps:
        """What ``solve`` found."""
        weights, pulls, _ = map(self._tensor, self.store[f"{self.name}-solved"])
        sizes = self._sizes()
        mix = (
            self._tensor(self.store[f"{self.name}-mix"]) / torch.where(sizes > 0, sizes, 1)[:, None]
        )
        return Steps(mix, weights, pulls)

    def products(self, sketches: Tensor) -> Tensor:
        """``(m, n)``: the weighted products of other sketches with the rows'."""
        metric = self._tensor(self.store[f"{self.name}-metric"])
        parts = ((sketches[:, at] * metric[at]) @ stripe.T for at, stripe in self._stripes())
        return sum(parts, sketches.new_zeros(())).double() * self._sizes()

    def mixed(self, mix: Tensor) -> Tensor:
        """A weighted sum of the rows' sketches."""
        mix = (mix * self._sizes()).to(self.precision)
        return torch.cat([mix @ stripe for _, stripe in self._stripes()])

    def weighted(self, sketch: Tensor) -> Tensor:
        """What gives the weighted product with this sketch, by a plain one."""
        return sketch * self._tensor(self.store[f"{self.name}-metric"])

    def _tensor(self, values: Array) -> Tensor:
        return to_tensor(values, self.device, None)

    def _rows(self) -> Array:
        names = (f"{self.name}-{shard}-rows" for shard in range(len(self.shards)))
        return np.concatenate([self.store[name] for name in names], 1)

    def _sizes(self) -> Tensor:
        return self._tensor(self._rows()[0])

    def _stripes(self) -> Iterator[tuple[slice, Tensor]]:
        """The directions, some columns at a time. A file is let go of between stripes."""
        names = [f"{self.name}-{shard}-directions" for shard in range(len(self.shards))]
        for at in chunks(self.store[names[0]].shape[1], len(self.positions)):
            yield (
                at,
                torch.cat([self._tensor(self.store[x][:, at]) for x in names]).to(self.precision),
            )
