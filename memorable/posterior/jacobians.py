"""The Jacobian of a network, kept in the factored form that its layers give it.

A layer with an ``(O, I)`` weight sees inputs ``a`` and receives gradients ``g`` at T positions,
and its share of a row's Jacobian is ``sum_t g_t a_t'``. Where T = 1 that product is never formed.
K counts the directions in the latent along which the Jacobian was taken.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import TypeAlias

import torch
from torch import Tensor

from memorable.codec import stored
from memorable.memory import CHUNK_VALUES, chunks
from memorable.rows import Rows


@stored("posterior.block")
@dataclass(frozen=True)
class Block:
    """Columns of a Jacobian that are one outer product for each row and direction."""

    #: ``(m, K, O)``
    grads: Tensor
    #: ``(m, I)``
    inputs: Tensor

    @staticmethod
    def of(columns: Tensor) -> "Block":
        """Columns ``(m, K, P)`` that have no structure."""
        return Block(columns, columns.new_ones(len(columns), 1))

    def dense(self) -> Tensor:
        """``(m, K, O I)``."""
        return (self.grads[..., None] * self.inputs[:, None, None, :]).flatten(2)

    def squares(self) -> Tensor:
        """The diagonal of ``J' J``, summed over the rows, as ``(O, I)``."""
        if self.inputs.shape[1] == 1:  # a product with one column is slow
            return (self.grads * self.inputs[:, None]).square_().sum((0, 1))[:, None]
        return self.grads.square().sum(1).T @ self.inputs.square()

    def gram(self, scale: Tensor) -> Tensor:
        """``J diag(scale) J'`` for each row, ``(m, K, K)``. ``scale`` is ``(O, I)`` or 0-d."""
        squares = self.inputs.square()
        if squares.shape[1] == 1:
            return (self.grads * scale.reshape(-1)) @ self.grads.mT * squares[:, None]
        weight = squares @ scale.T if scale.ndim else scale * squares.sum(1, keepdim=True)
        return (self.grads * weight[:, None, :]) @ self.grads.mT

    def cross(self, other: "Block", scale: Tensor) -> Tensor:
        """``J diag(scale) J_other'`` as ``(m, K, k, K')``."""
        (m, size, width), (k, other_size, _) = self.grads.shape, other.grads.shape
        if not scale.ndim or scale.shape[1] == 1:
            left = (self.grads * scale.reshape(-1)).flatten(0, 1)
            product = (left @ other.grads.flatten(0, 1).T).reshape(m, size, k, other_size)
            if self.inputs.shape[1] == 1:  # a product with one column is slow
                return product.mul_(self.inputs[:, :, None, None]).mul_(other.inputs)
            return product * (self.inputs @ other.inputs.T)[:, None, :, None]
        # The sum over inputs does not depend on the direction, so all K cost about as much as one.
        # Nor is it taken twice for a run of outputs that have the same scales.
        changes = (scale[1:] != scale[:-1]).any(1)
        starts = torch.cat([changes.new_ones(1), changes])
        distinct, run = scale, torch.arange(width, device=scale.device)
        if scale.is_cpu:  # elsewhere, counting the runs would wait for the device
            distinct, run = scale[starts], starts.cumsum(0) - 1
        parts, right = [], other.grads.permute(1, 2, 0).contiguous()
        for rows in chunks(m, 2 * width * max(k, scale.shape[1])):
            scaled = (self.inputs[rows, None, :] * distinct).flatten(0, 1)
            inner = (scaled @ other.inputs.T).reshape(-1, len(distinct), k)
            columns = [
                self.grads[rows] @ inner.index_select(1, run).mul_(right[b])
                for b in range(other_size)
            ]
            parts.append(joined([column[..., None] for column in columns], 3))
        return joined(parts)


@dataclass(frozen=True)
class Layer:
    """One layer's share of a Jacobian."""

    #: ``(m, K, O, T)``
    grads: Tensor
    #: ``(m, I, T)``
    inputs: Tensor
    #: Whether the weight can act at several positions, so that the sum has to be formed.
    shared: bool = False
    #: False for parameters that are not one matrix; they come as O columns with I = T = 1.
    matrix: bool = True

    def block(self, left: Tensor | None = None, right: Tensor | None = None) -> Block:
        """This share, in the bases ``left`` ``(O, O)`` and ``right`` ``(I, I)`` where given."""
        m, size, width, positions = self.grads.shape
        if not self.shared:
            return Block(_turn(self.grads[..., 0], left), _turn(self.inputs[..., 0], right))
        grads, inputs = self.grads.reshape(m, size * width, positions), self.inputs.mT
        if positions < size * width:
            total = grads @ _turn(inputs, right)
        else:
            total = _turn(grads @ inputs, right)
        total = total.reshape(m, size, width, -1)
        return Block.of((total if left is None else left.T @ total).flatten(2))

    def pieces(self, left: Tensor | None = None, right: Tensor | None = None) -> Iterator[Block]:
        """``block``, for as few rows at a time as keep what is formed in a processor's cache.

        The factors of all the rows are turned together first, where that is the cheaper way.
        """
        m, size, width, positions = self.grads.shape
        grads, inputs = self.grads, self.inputs
        if self.shared and right is not None and positions < size * width:
            inputs, right = (inputs.mT @ right).mT, None
        if self.shared and left is not None and positions < inputs.shape[1]:
            grads, left = (grads.mT @ left).mT, None
        for rows in chunks(m, 4 * size * width * inputs.shape[1] * self.shared):
            yield replace(self, grads=grads[rows], inputs=inputs[rows]).block(left, right)


def joined(parts: list[Tensor], axis: int = 0) -> Tensor:
    """``torch.cat``, without its copy where there is only one part."""
    return parts[0] if len(parts) == 1 else torch.cat(parts, axis)


def _turn(vectors: Tensor, basis: Tensor | None) -> Tensor:
    return vectors if basis is None else vectors @ basis


class JacobianMap(ABC):
    """What turns rows into Jacobians. Subclasses are dataclasses, as posteriors are."""

    @abstractmethod
    def layers(self, X: Rows, directions: Tensor | None = None) -> Iterator[list[Layer]]:
        """The Jacobians of successive chunks of ``X``, along ``directions`` ``(m, K, C)``.

        By default the directions are the C latent outputs.
        """

    def factors(self, X: Rows, directions: Tensor | None = None) -> Iterator[list[Layer]]:
        """As ``layers``, for a caller that takes ``pieces``, so that chunks may be larger."""
        return self.layers(X, directions)

    def blocks(self, X: Rows, directions: Tensor | None = None) -> Iterator[list[Block]]:
        """As ``layers``, in the weights' own basis."""
        return ([layer.block() for layer in chunk] for chunk in self.layers(X, directions))


Blocks: TypeAlias = list[Block]


def together(parts: Iterable[Blocks]) -> Blocks:
    """Chunks of rows, as one."""
    return [
        Block(joined([b.grads for b in same]), joined([b.inputs for b in same]))
        for same in zip(*parts, strict=True)
    ]


def merged(parts: Iterable[Blocks]) -> Iterator[Blocks]:
    """Chunks joined into larger ones, for work that takes a pass over other rows for each."""
    held: list[Blocks] = []

    size = 0
    for blocks in parts:
        held.append(blocks)
        size += sum(block.grads.numel() + block.inputs.numel() for block in blocks)
        if size > 8 * CHUNK_VALUES:
            whole, held, size = together(held), [], 0
            yield whole
    if held:
        yield together(held)


def dense(blocks: Blocks) -> Tensor:
    """The whole Jacobian, ``(m, K, P)``."""
    return torch.cat([block.dense() for block in blocks], 2)


def cross(left: Blocks, others: Iterable[Blocks], scales: list[Tensor]) -> Tensor:
    """``J diag(scales) J_other'`` against every chunk of ``others``, ``(m, K, k, K')``."""
    parts = []
    for right in others:
        total = left[0].cross(right[0], scales[0])
        for mine, theirs, scale in zip(left[1:], right[1:], scales[1:], strict=True):
            total += mine.cross(theirs, scale)
        parts.append(total)
    return joined(parts, 2)
