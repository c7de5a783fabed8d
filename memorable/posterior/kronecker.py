"""Posteriors that keep only the diagonal of ``H``: in a Kronecker basis, or in the weights' own.

Each layer's basis is the eigenvectors of the two partial traces of its block of ``H``, and the
diagonal in that basis is exact. This is the eigenvalue correction of George et al., *Fast
Approximate Natural Gradient Descent in a Kronecker-factored Eigenbasis* (NeurIPS 2018).
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

from memorable.codec import stored
from memorable.devices import to_numpy, to_tensor
from memorable.memory import chunks
from memorable.posterior.diagonalized import Diagonalized
from memorable.posterior.jacobians import Block, Blocks, JacobianMap, Layer, joined
from memorable.rows import Rows

#: A side of a layer that is wider than this keeps its own basis: eigenvectors cost its cube.
WIDEST_FACTOR = 4700
# A basis need not be exact, so a sample of this many rows, or positions in them, settles it.
_BASIS_POSITIONS, _BASIS_LEAST_ROWS = 16_384, 512
# The directions, over all rows, that a sketch keeps at least.
_SKETCH_DIRECTIONS = 8192
# The solved queries that share one pass over the other rows may take so many chunks of memory.
_QUERY_CHUNKS = 64
# Past this many outputs, those whose summed eigenvalues are within this ratio are pooled.
_NARROW, _RUN_RATIO = 64, 1.25

#: For each layer, the bases of its outputs and of its inputs; ``None`` is the identity.
Bases: TypeAlias = list[tuple[Tensor | None, Tensor | None]]


def eigenbases(jacobians: JacobianMap, X: Rows, root: Tensor) -> Bases:
    """The Kronecker basis of each layer."""
    layers = next(jacobians.layers(X[:1], root[:1]))
    sums = [
        [
            layer.grads.new_zeros(size, size) if layer.matrix and size <= WIDEST_FACTOR else None
            for size in (layer.grads.shape[2], layer.inputs.shape[1])
        ]
        for layer in layers
    ]
    wanted = [
        _BASIS_POSITIONS // layer.inputs.shape[2] + 2 * layer.inputs.shape[1] for layer in layers
    ]
    X, root = sample(X, root, max(_BASIS_LEAST_ROWS, *wanted))
    strides = [max(1, len(root) // max(_BASIS_LEAST_ROWS, count)) for count in wanted]
    done = 0
    for chunk in jacobians.factors(X, root):
        for layer, (left, right), stride in zip(chunk, sums, strides, strict=True):
            rows = slice(-done % stride, None, stride)
            _add_partial_traces(layer.grads[rows], layer.inputs[rows], left, right)
        done += len(chunk[0].grads)
    return [(_eigenvectors(left), _eigenvectors(right)) for left, right in sums]


def sketched(root: Tensor) -> Tensor:
    """Fewer directions for each row, mixed by random signs so that ``U' U`` is right on average.

    Each direction costs a backward pass, and many rows average the noise away.
    """
    n, rank, _ = root.shape
    size = sketch_size(n)
    return root if size >= rank else signs((n, size, rank), root.device) @ root


def sketch_size(n_rows: int) -> int:
    """The directions that each row keeps in a sketch."""
    return math.ceil(_SKETCH_DIRECTIONS / n_rows)


def signs(shape: tuple[int, int, int], device: torch.device, seed: int = 0) -> Tensor:
    """Random signs, scaled so that their outer products sum to about I along the middle axis."""
    drawn = np.random.default_rng(seed).choice([-1.0, 1.0], shape)
    return to_tensor(drawn / math.sqrt(shape[1]), device)


def sample(X: Rows, root: Tensor, size: int) -> tuple[Rows, Tensor]:
    """Rows drawn evenly along their summed curvature, with roots that make up for the rest."""
    mass = to_numpy(root.square().sum((1, 2)))
    if len(mass) <= size or not mass.any():
        return X, root
    edges = np.floor(np.cumsum(mass) * (size / mass.sum()) + 0.5)
    count = np.diff(edges, prepend=0)
    rows = np.flatnonzero(count)
    scale = to_tensor(np.sqrt(count[rows] / mass[rows] * (mass.sum() / size)), root.device)
    return X[rows], root[to_tensor(rows, root.device, None)] * scale[:, None, None]


def _add_partial_traces(
    grads: Tensor, inputs: Tensor, left: Tensor | None, right: Tensor | None
) -> None:
    grads, inputs = grads.permute(0, 3, 1, 2), inputs.mT  # positions count as rows
    if left is not None:
        scaled = (grads * inputs.norm(dim=2)[:, :, None, None]).flatten(0, 2)
        left.addmm_(scaled.T, scaled)
    if right is not None:
        scaled = (inputs * grads.square().sum((2, 3)).sqrt()[:, :, None]).flatten(0, 1)
        right.addmm_(scaled.T, scaled)


def _eigenvectors(factor: Tensor | None) -> Tensor | None:
    if factor is None:
        return None
    vectors: Tensor = torch.linalg.eigh(factor.double().nan_to_num(0, 0, 0)).eigenvectors
    return vectors.to(factor.dtype).contiguous()


def _rotated(chunk: list[Layer], bases: Bases | None) -> Blocks:
    if bases is None:
        return [layer.block() for layer in chunk]
    return [layer.block(*pair) for layer, pair in zip(chunk, bases, strict=True)]


def diagonal(jacobians: JacobianMap, X: Rows, root: Tensor, bases: Bases | None) -> list[Tensor]:
    """The diagonal of ``U' U`` in these bases, one ``(O, I)`` tensor for each block."""
    totals: list[Tensor] = []
    for chunk in jacobians.factors(X, root):
        for number, pieces in enumerate(_pieces(chunk, bases)):
            for piece in pieces:
                if number == len(totals):
                    totals.append(piece.squares())
                else:
                    totals[number] += piece.squares()
    return totals


def _pieces(chunk: list[Layer], bases: Bases | None) -> list[Iterator[Block]]:
    pairs = [(None, None)] * len(chunk) if bases is None else bases
    return [layer.pieces(*pair) for layer, pair in zip(chunk, pairs, strict=True)]


def _pooled(values: Tensor, precision: float) -> Tensor:
    """A wide layer's eigenvalues ``(O, I)``, averaged over runs of outputs of like magnitude.

    The cost of a pair of rows then grows with the number of runs, not with O.
    """
    if len(values) <= _NARROW or values.shape[1] == 1:
        return values
    host = to_numpy(values)
    size = np.maximum.accumulate(host.sum(1, dtype=np.float64)) + precision
    level = np.floor(np.log(size / size[-1]) / np.log(_RUN_RATIO))
    _, starts, run, count = np.unique(level, True, True, True)
    means = np.add.reduceat(host, starts) / count[:, None]
    return to_tensor(means[run], values.device, values.dtype)


@stored("posterior.kronecker")
@dataclass(frozen=True)
class Kronecker(Diagonalized):
    """``H`` as a diagonal in ``bases``, or in the weights' own basis if there are none."""

    jacobians: JacobianMap
    bases: Bases | None
    #: The reciprocals of that diagonal.
    inverse: list[Tensor]

    @staticmethod
    def of(
        jacobians: JacobianMap, bases: Bases | None, values: list[Tensor], precision: float
    ) -> "Kronecker":
        """The posterior for the ``values`` that ``diagonal`` gave, under this prior."""
        if bases is not None:  # only a basis puts the outputs in order of magnitude
            pairs = zip(values, bases, strict=True)
            values = [v if left is None else _pooled(v, precision) for v, (left, _) in pairs]
        return Kronecker(jacobians, bases, [1 / (each + precision) for each in values])

    def coordinates(self, X: Rows, directions: Tensor | None = None) -> Iterator[Blocks]:
        return (_rotated(chunk, self.bases) for chunk in self.jacobians.layers(X, directions))

    def scales(self) -> list[Tensor]:
        return self.inverse

    def pieces(self, X: Rows, directions: Tensor | None) -> Iterator[list[Iterator[Block]]]:
        return (_pieces(chunk, self.bases) for chunk in self.jacobians.factors(X, directions))

    def cross(self, X: Rows, left: Tensor | None, Z: Rows, right: Tensor | None) -> Tensor:
        first = next(self.jacobians.layers(X[:1], None if left is None else left[:1]))
        if not any(layer.shared for layer in first):
            return super().cross(X, left, Z, right)
        # The queries are solved and turned back, so that the many other rows need no turning.
        size, parts = first[0].grads.shape[1] * sum(each.numel() for each in self.inverse), []
        for rows in chunks(X.shape[0], size // _QUERY_CHUNKS):
            solved = self._solved(X[rows], None if left is None else left[rows])
            found = [_products(solved, chunk) for chunk in self.jacobians.factors(Z, right)]
            parts.append(joined(found, 2))
        return joined(parts).double()

    def _solved(self, X: Rows, directions: Tensor | None) -> list[Tensor]:
        """``J inv(H)`` in the weights' own basis: ``(m, K, O, I)`` for each layer."""
        solved: list[Tensor] = []
        done, pairs = 0, self.bases or [(None, None)] * len(self.inverse)
        for chunk in self.jacobians.factors(X, directions):
            m, size = chunk[0].grads.shape[:2]
            shapes = [(X.shape[0], size, x.grads.shape[2], x.inputs.shape[1]) for x in chunk]
            solved = solved or [chunk[0].grads.new_empty(shape) for shape in shapes]
            for layer, (left, right), scale, own in zip(
                chunk, pairs, self.inverse, solved, strict=True
            ):
                turned = layer.block(left, right).dense() * scale.flatten()
                turned = turned.reshape(m, *own.shape[1:])
                turned = turned if right is None else turned @ right.T
                own[done : done + m] = turned if left is None else left @ turned
            done += m
        return solved


def _products(solved: list[Tensor], chunk: list[Layer]) -> Tensor:
    """``(m, K, k, K')``, between queries that are solved and a chunk of other rows."""
    (m, size), (k, other) = solved[0].shape[:2], chunk[0].grads.shape[:2]
    total = solved[0].new_zeros(k * other, m * size)
    for theirs, layer in zip(solved, chunk, strict=True):
        flat = theirs.reshape(m * size, -1)
        for rows in chunks(k, other * flat.shape[1] // 8):
            own = replace(layer, grads=layer.grads[rows], inputs=layer.inputs[rows]).block()
            formed = own.grads if layer.shared or not layer.matrix else own.dense()
            total[rows.start * other : rows.stop * other].addmm_(formed.flatten(0, 1), flat.T)
    return total.T.reshape(m, size, k, other)
