"""Whitened gradients in a fixed number of values.

A row's gradient in an ``(O, I)`` matrix is ``sum_t g_t a_t'``, and its sketch is
``sum_t (L' g_t) (R' a_t)'``, so the gradient is never formed. ``L`` and ``R`` turn each side to its
principal axes, divide those by the root of their spread, and add them up in groups with random
signs. Inner products of sketches are then, on average, those of the gradients under the inverse
root of a damped Kronecker approximation to their second moments.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import brentq
from torch import Tensor, nn

from memorable.codec import stored
from memorable.devices import CPU, Array, to_numpy, to_tensor
from memorable.families.gradients.losses import PerRow
from memorable.families.gradients.reader import Chunk, Factors, Reader
from memorable.modules import State
from memorable.samples import Samples

# Added to each axis's mean square, in units of the mean over all axes.
_FLOOR = 0.1
# A wider side is cut into runs that are turned apart, as eigenvectors cost the cube of the width.
_WIDEST_RUN = 1024
# However little of the gradients a matrix holds, it keeps so many values.
_FEWEST_VALUES = 16


@stored("gradients.side")
@dataclass(frozen=True)
class Side:
    """``L`` or ``R``, with ``size`` columns."""

    #: The matrix itself; or a factor for each axis, where they are not turned before ``_folded``.
    values: Tensor
    size: int

    def project(self, x: Tensor) -> Tensor:
        """One of the ``Factors``, as ``(m, T, size)``."""
        if not x.is_floating_point():
            tokens = x.clamp(min=0)
            found = self.values.new_zeros(*x.shape, self.size)
            scale = self.values[tokens] * (x >= 0)
            return found.scatter_(2, tokens[..., None] % self.size, scale[..., None])
        x = x.mT.to(self.values.dtype)
        return x @ self.values if self.values.ndim == 2 else _folded(x, self.values, self.size)

    def lift(self, x: Tensor) -> Tensor:
        """The matrix times ``(size, k)``."""
        if self.values.ndim == 2:
            return self.values @ x
        groups = torch.arange(len(self.values), device=x.device) % self.size
        return x[groups].mul_(self.values[:, None])


def _folded(x: Tensor, scale: Tensor, size: int) -> Tensor:
    """``x * scale``, with entry j of the last axis added to group ``j % size``."""
    total = x[..., :size] * scale[:size]
    for start in range(size, len(scale), size):
        part = slice(start, start + size)
        total[..., : len(scale[part])].addcmul_(x[..., part], scale[part])
    return total


@stored("gradients.sketch")
@dataclass(frozen=True)
class Sketch:
    """``L`` and ``R`` for each of a reader's matrices."""

    sides: list[tuple[Side, Side]]

    @property
    def size(self) -> int:
        """The values of one row."""
        return sum(left.size * right.size for left, right in self.sides)

    @classmethod
    def fit(
        cls, reader: Reader, chunks: Iterable[Chunk], size: int, memory: float, seed: int
    ) -> "Sketch":
        """From the gradients of some rows. It has about ``size`` values, unless they have fewer."""
        moments = _Moments(reader, memory)
        for chunk in chunks:
            moments.add(chunk)
        shapes, totals = [each.shape for each in reader.matrices], moments.totals()
        axes = [
            [_Axes.of(pair.pop(0), width) for width in x]
            for pair, x in zip(moments.sums, shapes, strict=True)
        ]
        mean = totals / np.prod(shapes, 1)
        scales = np.where(mean > 0, mean + 1e-12 * mean.max(), np.inf) ** -0.25
        energy = mean * scales**2 * [left.energy * right.energy for left, right in axes]
        rng, sides = np.random.default_rng(seed), []
        for (left, right), sizes, scale in zip(
            axes, _sizes(shapes, energy, size), scales, strict=True
        ):
            sides.append((left.side(sizes[0], scale, rng), right.side(sizes[1], 1, rng)))
        return cls(sides)

    def arrays(self) -> tuple[Array, Array]:
        """The width, size and number of axes of each side, and all their values in a row."""
        sides = [side for pair in self.sides for side in pair]
        layout = np.array([(len(x.values), x.size, x.values.ndim) for x in sides])
        return layout, np.concatenate([to_numpy(each.values).ravel() for each in sides])

    @classmethod
    def of_arrays(cls, layout: Array, values: Array, device: torch.device = CPU) -> "Sketch":
        """What gave those ``arrays``."""
        sides, start = [], 0
        for width, size, ndim in layout.tolist():
            shape = (width, size)[:ndim]
            part = values[start : (start := start + math.prod(shape))].reshape(shape)
            sides.append(Side(to_tensor(part, device, None), size))
        return cls(list(zip(sides[::2], sides[1::2], strict=True)))

    def of(
        self, reader: Reader, function: PerRow, rows: Samples
    ) -> Iterator[tuple[Array, Tensor, Tensor]]:
        """For each batch: its positions, the function's values, and the sketches ``(m, size)``."""
        pairs = list(zip(reader.matrices, self.sides, strict=True))
        readers = {x.key: R.values.to(reader.dtype) for x, (_, R) in pairs if R.values.ndim == 2}
        for positions, values, uses in reader.gradients(function, rows, readers, self.size):
            found, start = values.new_zeros(len(values), self.size, dtype=reader.precision), 0
            for matrix, (L, R) in pairs:
                part = found[:, start : (start := start + L.size * R.size)]
                for left, right in uses.pop(0):
                    if right is None:
                        part += R.project(L.project(left)).flatten(1)
                        continue
                    read = matrix.key in readers and left.is_floating_point()
                    right = right.mT.to(found.dtype) if read else R.project(right)
                    part += (L.project(left).mT @ right).flatten(1)
            yield positions, values, found

    def lift(self, reader: Reader, vector: Tensor) -> State:
        """The weights whose product with any gradient is that of ``vector`` with its sketch."""
        found, start = State(), 0
        for matrix, (L, R) in zip(reader.matrices, self.sides, strict=True):
            part = vector[start : (start := start + L.size * R.size)].view(L.size, R.size)
            found |= matrix.split(L.lift(R.lift(part.T).T), reader.module)
        return found


class _Moments:
    """The second moments of each side of each matrix, as ``(runs, width of a run, the same)``."""

    def __init__(self, reader: Reader, memory: float) -> None:
        tables = (x for x in reader.module.modules() if isinstance(x, nn.Embedding))
        hidden = {x.shape[1] + 1 - len(x.key) for x in reader.matrices}
        vocabularies = {len(each.weight) for each in tables} - hidden
        # Tokens are nearly their own principal axes, and there are many.
        lexical = [x.table or x.shape[0] in vocabularies for x in reader.matrices]
        widths = sum(sum(x.shape[skip:]) for x, skip in zip(reader.matrices, lexical, strict=True))
        widest = int(np.clip(memory / reader.precision.itemsize / widths, 1, _WIDEST_RUN))
        self._like, self._count = torch.empty(0, dtype=reader.precision, device=reader.device), 0

        def zeros(width: int, most: int) -> Tensor:
            n_runs = math.ceil(width / most)
            return self._like.new_zeros(n_runs, *[math.ceil(width / n_runs)] * 2)

        self.sums = [
            [zeros(x.shape[0], 1 if skip else widest), zeros(x.shape[1], widest)]
            for x, skip in zip(reader.matrices, lexical, strict=True)
        ]

    def add(self, chunk: Chunk) -> None:
        """Each row counts alike, however large its gradient."""
        norms = [[self._norms(each) for each in uses] for uses in chunk.uses]
        squares = torch.zeros_like(chunk.values, dtype=torch.float64)
        for one, other in (pair for same in norms for pair in same):
            squares += (one.double() * other).square().sum(1)
        weight = torch.where(squares > 1e-30, squares**-0.5, 0).to(self._like)[:, None]
        self._count += len(weight)
        for (outputs, inputs), uses, same in zip(self.sums, chunk.uses, norms, strict=True):
            for (left, right), (left_norm, right_norm) in zip(uses, same, strict=True):
                _add_squares(outputs, left, weight * right_norm)
                if right is None:
                    _add_squares(inputs, left.mT, weight)
                else:
                    _add_squares(inputs, right, weight * left_norm)

    def _norms(self, factors: Factors) -> tuple[Tensor, Tensor]:
        """At each position."""
        left, right = (
            self._like.new_ones(1, 1)
            if x is None
            else torch.linalg.vector_norm(x, dim=1, dtype=self._like.dtype)
            if x.is_floating_point()
            else (x >= 0).to(self._like)
            for x in factors
        )
        return left, right

    def totals(self) -> Array:
        """About the mean square of a row's gradient in each matrix."""
        traces = [x.diagonal(0, 1, 2).sum() for _, x in self.sums]
        return to_numpy(torch.stack(traces).double()) / max(1, self._count)


def _add_squares(total: Tensor, x: Tensor, weight: Tensor) -> None:
    run = total.shape[1]
    if not x.is_floating_point():
        squares = (weight.square() * (x >= 0)).flatten()
        total[:, 0, 0].index_add_(0, x.clamp(min=0).flatten(), squares)
        return
    scaled = (x.mT * weight[..., None]).flatten(0, 1)
    if run == 1:
        total[:, 0, 0] += scaled.square_().sum(0)
        return
    for number in range(len(total)):
        part = scaled[:, number * run : (number + 1) * run]
        total[number, : part.shape[1], : part.shape[1]].addmm_(part.T, part)


class _Axes(NamedTuple):
    """The principal axes of one side, run by run."""

    width: int
    #: ``(runs, run, run)``, and their mean squares ``(runs, run)`` in units of the mean.
    vectors: Tensor
    values: Tensor

    @classmethod
    def of(cls, moments: Tensor, width: int) -> "_Axes":
        mean = moments.diagonal(0, 1, 2).sum() / width
        moments = moments / mean.clamp(min=torch.finfo(mean.dtype).tiny)
        if moments.shape[1] == 1:  # a vocabulary has too many runs for a GPU's batched solver
            return cls(width, torch.ones_like(moments), moments[:, 0])
        values, vectors = torch.linalg.eigh(moments)
        return cls(width, vectors, values.clamp(min=0))

    @property
    def factors(self) -> Tensor:
        return (self.values + _FLOOR) ** -0.25

    @property
    def energy(self) -> float:
        """The sum of the mean squares after whitening."""
        return float((self.values * self.factors**2).sum())

    def side(self, size: int, scale: float, rng: np.random.Generator) -> Side:
        """The axes are dealt to the groups from the strongest down, which keeps those apart."""
        n_runs, run = self.values.shape
        signs = to_tensor(rng.choice([-scale, scale], (n_runs, run)), self.values.device)
        vectors = self.vectors * (self.factors * signs).to(self.vectors.dtype)[:, None]
        if run == 1:
            return Side(vectors.flatten(), size)
        groups = self.values.flatten().argsort(descending=True).argsort().view(n_runs, run) % size
        found = vectors.new_zeros(n_runs, run, size)
        found.scatter_add_(2, groups[:, None].expand_as(vectors), vectors)
        return Side(found.flatten(0, 1)[: self.width], size)


def _sizes(shapes: list[tuple[int, int]], energy: Array, size: int) -> list[tuple[int, int]]:
    """The sizes of both sides. The noise is least where each value holds the same energy."""
    whole = np.prod(shapes, 1)

    def shares(log_rate: float) -> Array:
        wanted = np.exp(log_rate) * energy / (energy.sum() or 1)
        return np.asarray(np.minimum(np.maximum(wanted, _FEWEST_VALUES), whole))

    rate = 0.0 if shares(0).sum() >= size else 60.0
    if shares(0).sum() < size < shares(60).sum():
        rate = brentq(lambda each: shares(each).sum() - size, 0, 60)
    found = []
    for shape, count in zip(shapes, shares(rate).astype(int).tolist(), strict=True):
        narrow = min(*shape, math.isqrt(count))
        wide = min(max(shape), count // narrow)
        found.append((narrow, wide) if shape[0] <= shape[1] else (wide, narrow))
    return found
