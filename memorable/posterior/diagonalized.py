"""Posteriors of a network, each a change of coordinates that makes ``inv(H)`` diagonal.

They are built from a ``root`` ``(n, R, C)`` of the weighted curvature, ``root' root = s Lambda``,
so that ``H = U' U + delta I`` where ``U`` stacks the Jacobians taken along the roots.
"""

from abc import abstractmethod
from collections.abc import Iterator

import torch
from torch import Tensor

from memorable.posterior.base import Posterior
from memorable.posterior.jacobians import Blocks, cross, joined, merged
from memorable.rows import Rows


class Diagonalized(Posterior):
    """``J(x) inv(H) J(z)'`` is ``coordinates(x) diag(scales) coordinates(z)'``."""

    @abstractmethod
    def coordinates(self, X: Rows, directions: Tensor | None = None) -> Iterator[Blocks]:
        """Successive chunks of the Jacobian along ``directions`` ``(m, K, C)``, transformed."""

    @abstractmethod
    def scales(self) -> list[Tensor]:
        """The diagonal, one ``(O, I)`` or 0-d tensor for each block."""

    def variance(self, X: Rows) -> Tensor:
        scales, parts = self.scales(), []
        for blocks in self.coordinates(X):
            grams = [block.gram(scale) for block, scale in zip(blocks, scales, strict=True)]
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

    def total_effect(self, X: Rows, Z: Rows, steps: Tensor) -> Tensor:
        # The sum is one step in the weights, so no pair of rows is visited.
        pulls: list[Tensor] = []
        for blocks in self.coordinates(Z, steps.mT):
            parts = [block.grads[:, 0].T @ block.inputs for block in blocks]
            pulls = [a.add_(b) for a, b in zip(pulls, parts, strict=True)] if pulls else parts
        moves = [pull * scale for pull, scale in zip(pulls, self.scales(), strict=True)]
        falls = [
            torch.stack(
                [b.grads @ (b.inputs @ s.T)[:, :, None] for b, s in zip(blocks, moves, strict=True)]
            ).sum((0, 3))
            for blocks in self.coordinates(X)
        ]
        return torch.cat(falls).double()

    def cross(self, X: Rows, left: Tensor | None, Z: Rows, right: Tensor | None) -> Tensor:
        """``covariance`` along directions ``(m, K, C)`` and ``(k, K', C)``: ``(m, K, k, K')``."""
        scales = self.scales()
        parts = [
            cross(blocks, self.coordinates(Z, right), scales)
            for blocks in merged(self.coordinates(X, left))
        ]
        return joined(parts).double()
