"""Posteriors of a network, each a change of coordinates that makes ``inv(H)`` diagonal.

They are built from a ``root`` ``(n, R, C)`` of the weighted curvature, ``root' root = s Lambda``,
so that ``H = U' U + delta I`` where ``U`` stacks the Jacobians taken along the roots.
"""

import math
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from memorable.memory import chunks
from memorable.posterior.base import Posterior
from memorable.posterior.jacobians import Block, Blocks, cross, joined, merged
from memorable.rows import Rows


class Diagonalized(Posterior):
    """``J(x) inv(H) J(z)'`` is ``coordinates(x) diag(scales) coordinates(z)'``."""

    @abstractmethod
    def coordinates(self, X: Rows, directions: Tensor | None = None) -> Iterator[Blocks]:
        """Successive chunks of the Jacobian along ``directions`` ``(m, K, C)``, transformed."""

    @abstractmethod
    def scales(self) -> list[Tensor]:
        """The diagonal, one ``(O, I)`` or 0-d tensor for each block."""

    def pieces(self, X: Rows, directions: Tensor | None) -> Iterator[Sequence[Iterable[Block]]]:
        """``coordinates``, with each block in runs of rows. Override where a whole one is large."""
        return ([[block] for block in blocks] for blocks in self.coordinates(X, directions))

    def variance(self, X: Rows) -> Tensor:
        return self.variance_along(X, None)

    def variance_along(self, X: Rows, directions: Tensor | None) -> Tensor:
        """``variance`` in ``directions`` ``(m, K, C)``, if they are given."""
        scales, parts = self.scales(), []
        for chunk in self.pieces(X, directions):
            grams = [
                joined([piece.gram(scale) for piece in pieces])
                for pieces, scale in zip(chunk, scales, strict=True)
            ]
            total = torch.stack(grams).sum(0).double()
            parts.append((total + total.mT) / 2)
        return torch.cat(parts)

    def covariance(self, X: Rows, Z: Rows) -> Tensor:
        return self.cross(X, None, Z, None)

    def effects(self, X: Rows, Z: Rows, steps: Tensor, directions: Tensor | None = None) -> Tensor:
        # Steps go in at unit length, since those of well-fitted rows underflow in float32.
        length = steps.abs().amax(1, keepdim=True).clamp(min=torch.finfo(steps.dtype).tiny)
        along = None if directions is None else directions[:, None, :]
        unit = self.cross(X, along, Z, (steps / length).mT)
        return unit[..., 0].mul_(length[:, 0, 0]).mT

    def mixed_effects(
        self, X: Rows, Z: Rows, steps: Tensor, mixes: Tensor, directions: Tensor | None = None
    ) -> Tensor:
        m, k, scales = X.shape[0], len(steps), self.scales()
        shapes = [(b.grads.shape[-1], b.inputs.shape[-1]) for b in next(self.coordinates(Z[:1]))]
        n_weights, per_pair = sum(map(math.prod, shapes)), sum(map(sum, shapes))
        if len(mixes) > 1 and len(mixes) * (m + k) * n_weights > m * k * per_pair:
            return super().mixed_effects(X, Z, steps, mixes, directions)
        along, parts = None if directions is None else directions[:, None, :], []
        for some in chunks(len(mixes), max(n_weights, min(k, 1024) * per_pair) // 8):
            pulls = self._pulls(Z, steps, mixes[some])
            moves = [pull.mul_(scale) for pull, scale in zip(pulls, scales, strict=True)]
            falls = [
                torch.stack([_moved(blocks, moves, g) for g in range(len(moves[0]))], 1)
                for blocks in self.coordinates(X, along)
            ]
            parts.append(torch.cat(falls))
        return torch.cat(parts, 1).double()

    def _pulls(self, Z: Rows, steps: Tensor, mixes: Tensor) -> list[Tensor]:
        """Each mix of the rows' gradients along their steps: ``(G, O, I)`` for each block."""
        pulls: list[Tensor] = []
        for blocks in self.coordinates(Z, steps.mT):
            count = len(blocks[0].grads)
            own, mixes = mixes[:, :count].to(blocks[0].grads.dtype), mixes[:, count:]
            parts = [(b.grads[:, 0].T * own[:, None]) @ b.inputs for b in blocks]
            pulls = [a.add_(b) for a, b in zip(pulls, parts, strict=True)] if pulls else parts
        return pulls

    def cross(self, X: Rows, left: Tensor | None, Z: Rows, right: Tensor | None) -> Tensor:
        """``covariance`` along directions ``(m, K, C)`` and ``(k, K', C)``: ``(m, K, k, K')``."""
        scales = self.scales()
        parts = [
            cross(blocks, self.coordinates(Z, right), scales)
            for blocks in merged(self.coordinates(X, left))
        ]
        return joined(parts).double()


def _moved(blocks: Blocks, moves: list[Tensor], g: int) -> Tensor:
    """The change ``(m, K)`` in a chunk's latents when each block's weights make its move g."""
    each = [
        b.grads @ (b.inputs @ move[g].T)[:, :, None] for b, move in zip(blocks, moves, strict=True)
    ]
    return torch.stack(each).sum((0, 3))
