"""The effects of one trained module's rows.

The rows are dealt at random into blocks, and each block is solved by itself. So time grows in
proportion to the rows, and memory does not grow. A block is sketched and stored in shards.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from memorable.codec import stored
from memorable.devices import Array, to_numpy, to_tensor
from memorable.families.gradients.batches import checksum, lengths
from memorable.families.gradients.block import Block
from memorable.families.gradients.curvature import curvature_along
from memorable.families.gradients.gains import NOISE
from memorable.families.gradients.losses import PerRow
from memorable.families.gradients.reader import Chunk
from memorable.families.gradients.sketch import Sketch
from memorable.families.gradients.store import Store
from memorable.families.gradients.trial import Setup, not_finite, spread
from memorable.modules import State
from memorable.samples import Samples
from memorable.validation import bar_options

BLOCK_ROWS, _SHARD_ROWS = 2048, 256
# The rows that settle the axes, and those on which the curvature is measured.
_AXES_ROWS, _CURVATURE_ROWS = 512, 256


@stored("gradients.plan")
@dataclass(frozen=True)
class Plan:
    """What is the same for every module that is explained on one set of rows."""

    rows: Samples
    #: For each block, the positions of the rows in each of its shards.
    blocks: list[list[Array]]
    sketch_size: int
    memory: float
    seed: int
    noise: float = NOISE

    @classmethod
    def of(cls, rows: Samples, sketch_size: int, memory: float, seed: int) -> "Plan":
        """A shard holds rows of like length."""
        order, sizes = np.random.default_rng(seed).permutation(len(rows)), lengths(rows)
        blocks = []
        for block in np.array_split(order, math.ceil(len(rows) / BLOCK_ROWS)):
            block = block[np.lexsort((block, sizes[block]))]
            blocks.append(np.array_split(block, math.ceil(len(block) / _SHARD_ROWS)))
        return cls(rows, blocks, sketch_size, memory, seed)

    def groups(self, n_queries: int) -> list[slice]:
        """As many queries at a time as ``memory`` holds."""
        count = max(1, int(self.memory // (8 * self.sketch_size + 32 * len(self.rows))))
        return [slice(start, start + count) for start in range(0, n_queries, count)]

    def sample(self, count: int) -> Array:
        """The positions of some rows, short and long."""
        first = np.concatenate(self.blocks[0])
        return first[spread(self.rows[first], count)]


@stored("gradients.attribution")
@dataclass(frozen=True)
class Attribution:
    """All that is computed is kept in the store, and what the store has is not computed again."""

    setup: Setup
    plan: Plan
    store: Store
    #: The checksum of the axes, which starts the name of all that was computed along them.
    name: str = ""

    def complete(self, inside: Array | None = None, *, verbose: bool = True) -> "Attribution":
        """Do what is left of the work, for a module that was trained on the rows ``inside``."""
        sample, n = self.plan.sample(_AXES_ROWS), len(self.plan.rows)
        options = {"desc": "Gradients", "unit": "row", "delay": 2, **bar_options(verbose)}
        with tqdm(total=len(sample) + n, **options) as bar:
            name = str(self.store["name"][0]) if "name" in self.store else ""
            if any(f"{name}-{each}" not in self.store for each in ("sides", "axes")):
                name = self._fit_sketch(sample, bar)
            bar.update(len(sample) - bar.n)
            named = replace(self, name=name)
            named._solve(np.ones(n, dtype=bool) if inside is None else inside, bar)
        return named

    def _solve(self, inside: Array, bar: tqdm) -> None:
        sketch, loss, rows = self._sketch(), self.setup.loss, self.plan.rows
        for block in self._blocks():
            for shard, places in enumerate(block.shards):
                if block.has(shard):
                    bar.update(len(places))
                else:
                    found = self._sketches(sketch, loss, rows[places], "loss", bar)
                    block.write(shard, sketch.size, found)
            block.solve(inside, self.plan.noise)
        if f"{self.name}-scale" not in self.store:
            self.store[f"{self.name}-scale"] = np.array([self._newton_scale(sketch, inside)])

    @property
    def losses(self) -> Array:
        """Of each row."""
        return self._in_order([block.losses for block in self._blocks()])

    @property
    def own_effects(self) -> Array:
        """How much each row lowers its own loss."""
        return self._in_order([block.own_effects for block in self._blocks()]) * self._scale

    def effects(self, function: PerRow, queries: Samples, *, summed: bool = False) -> Array:
        """Each row's on the function at each query, ``(m, n)``; or ``(1, n)`` on their sum."""
        asked = self._asked(function, queries, summed=summed)
        parts = [to_numpy(block.products(asked) @ block.steps().mix) for block in self._blocks()]
        return self._in_order(parts) * self._scale

    def readouts(self, query: Samples, rows: Array) -> Iterator[tuple[State, float]]:
        """For each row, weights whose product with its gradient is its effect; and that effect.

        They are the part of the query's gradient that the block's other rows do not explain.
        """
        sketch, asked = self._sketch(), self._asked(self.setup.measured, query)
        for row in rows:
            block = next(each for each in self._blocks() if row in each.positions)
            place, steps = block.positions.tolist().index(row), block.steps()
            products, vector = block.products(asked)[0], torch.zeros_like(asked[0])
            if gain := float(steps.mix[place, place]) * self._scale:
                vector = gain * block.weighted(
                    asked[0] - block.mixed(steps.explaining(products, place))
                )
            effect = float(products @ steps.mix[:, place]) * self._scale
            yield sketch.lift(self.setup.reader, vector), effect

    @property
    def _scale(self) -> float:
        return float(self.store[f"{self.name}-scale"][0])

    def _blocks(self) -> list[Block]:
        reader = self.setup.reader
        return [
            Block(self.store, f"{self.name}-{number}", shards, reader.device, reader.precision)
            for number, shards in enumerate(self.plan.blocks)
        ]

    def _in_order(self, by_block: list[Array]) -> Array:
        order = np.concatenate([block.positions for block in self._blocks()])
        return np.concatenate(by_block, -1)[..., np.argsort(order)]

    def _sketch(self) -> Sketch:
        sides, axes = (self.store[f"{self.name}-{each}"] for each in ("sides", "axes"))
        return Sketch.of_arrays(sides, axes, self.setup.reader.device)

    def _fit_sketch(self, sample: Array, bar: tqdm) -> str:
        reader, plan = self.setup.reader, self.plan

        def checked() -> Iterator[Chunk]:
            for chunk in reader.gradients(self.setup.loss, plan.rows[sample]):
                factors = (x for uses in chunk.uses for use in uses for x in use if x is not None)
                _require_finite("loss", sample[chunk.positions], chunk.values, *factors)
                yield chunk
                bar.update(len(chunk.positions))

        sketch = Sketch.fit(reader, checked(), plan.sketch_size, plan.memory, plan.seed)
        name = checksum(arrays := sketch.arrays())
        self.store[f"{name}-sides"], self.store[f"{name}-axes"] = arrays
        self.store["name"] = np.array([name])
        return name

    def _sketches(
        self, sketch: Sketch, function: PerRow, rows: Samples, name: str, bar: tqdm | None = None
    ) -> Iterator[tuple[Array, Tensor, Tensor]]:
        for part, values, found in sketch.of(self.setup.reader, function, rows):
            _require_finite(name, rows.places[part, 1], values, found)
            yield part, values, found
            if bar is not None:
                bar.update(len(part))

    def _asked(self, function: PerRow, queries: Samples, *, summed: bool = False) -> Tensor:
        sketch, reader = self._sketch(), self.setup.reader
        shape = 1 if summed else len(queries), sketch.size
        asked = torch.zeros(shape, dtype=reader.precision, device=reader.device)
        for part, _, found in self._sketches(sketch, function, queries, "measure"):
            asked.index_add_(0, to_tensor(part * (not summed), reader.device, None), found)
        return asked

    def _newton_scale(self, sketch: Sketch, inside: Array) -> float:
        """The kernel's curvature over the training loss's own, along a random sum of steps."""
        rng, reader = np.random.default_rng(self.plan.seed), self.setup.reader
        block = self._blocks()[0]
        steps, kept = block.steps(), inside[block.positions]
        mix = steps.mix @ to_tensor(rng.choice([-1, 1], len(kept)), reader.device)
        vector = block.mixed(mix)
        slopes = to_numpy(block.products(vector[None])[0])
        if not slopes[kept].any():
            return 0.0
        rows = rng.permutation(np.flatnonzero(inside))[:_CURVATURE_ROWS]
        step, losses = sketch.lift(reader, block.weighted(vector)), self.losses[rows]
        each = curvature_along(self.setup, self.plan.rows[rows], losses, step, slopes[kept])
        of_rows = ((to_numpy(steps.weights) * slopes)[kept] ** 2).sum()
        return float((of_rows + self.plan.noise * to_numpy(mix) @ slopes) / (each * inside.sum()))


def _require_finite(name: str, positions: Array, *values: Tensor) -> None:
    """The first axis of each tensor runs over the rows at these positions."""
    sums = torch.stack(
        [x[:, None].sum([*range(1, x.ndim + 1)], dtype=torch.float32) for x in values]
    )
    if not sums.isfinite().all():
        raise not_finite(name, positions[to_numpy(~sums.isfinite().all(0))])
