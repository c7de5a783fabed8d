"""The exact posterior of a model that is linear in features shared by its outputs.

The latent is ``f = Q W phi(x)``, so ``J = Q (x) phi`` is never formed. ``Q`` ``(B, R)`` holds
orthonormal contrasts: softmax does not see the sum of its logits, so R = B - 1 directions are
enough, and leaving the other out is what keeps ``H`` regular when intercepts are free.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from memorable.codec import stored
from memorable.memory import chunks
from memorable.posterior.base import project
from memorable.posterior.features import FeatureMap, Features
from memorable.posterior.formulas import removal_gain
from memorable.posterior.over_features import OverFeatures
from memorable.rows import Rows


def _pairs(size: int) -> list[tuple[int, int]]:
    return [(a, b) for a in range(size) for b in range(a, size)]


def hessian(features: Features, curvature: Tensor, penalty: Tensor | None = None) -> Tensor:
    """``H`` as ``(..., R d, R d)``, for weighted curvatures ``(n, ..., R, R)`` and a penalty."""
    batch, size, d = curvature.shape[1:-2], curvature.shape[-1], features.shape[1]
    pairs = _pairs(size)
    upper = curvature.flatten(-2)[..., [a * size + b for a, b in pairs]]
    grams = features.grams(upper.flatten(1)).reshape(*batch, len(pairs), d, d)
    total = grams[..., 0, :, :]
    if size > 1:
        blocks = grams.new_empty(*batch, size, d, size, d)
        for position, (a, b) in enumerate(pairs):
            blocks[..., a, :, b, :] = blocks[..., b, :, a, :] = grams[..., position, :, :]
        total = blocks.reshape(*batch, size * d, size * d)
    if penalty is not None:
        total.diagonal(dim1=-2, dim2=-1).add_(penalty.repeat(size))
    return total


def variances(features: Features, inverse: Tensor) -> Tensor:
    """``(I (x) phi) inv(H) (I (x) phi)'`` for each row, as ``(n, R, R)``."""
    n, d = features.shape
    size = len(inverse) // d
    if size == 1:
        return features.quadratics(inverse[None])[:, :, None]
    blocks, pairs = inverse.reshape(size, d, size, d), _pairs(size)
    upper = features.quadratics(torch.stack([blocks[a, :, b] for a, b in pairs]))
    position = {pair: index for index, pair in enumerate(pairs)}
    mirrored = [position[min(a, b), max(a, b)] for a in range(size) for b in range(size)]
    return upper[:, mirrored].reshape(n, size, size)


@stored("posterior.weight_space")
@dataclass(frozen=True)
class WeightSpace(OverFeatures):
    """``inv(H)`` held whole, ``(R d, R d)``, with the contrasts ``Q``."""

    feature_map: FeatureMap
    inverse: Tensor
    contrasts: Tensor

    def variance(self, X: Rows) -> Tensor:
        return self.from_contrasts(variances(self.feature_map(X), self.inverse))

    def covariance(self, X: Rows, Z: Rows) -> Tensor:
        right, parts = self.feature_map(Z), []
        for _, phi in self.feature_map(X).chunks(self.contrasts.shape[0] * len(self.inverse)):
            solved = self._solve_jacobian(phi)
            cross = right.times(solved.flatten(0, 2).T).reshape(-1, *solved.shape[:3])
            parts.append(cross.permute(1, 2, 0, 3) @ self.contrasts.T)
        return torch.cat(parts)

    def effects(self, X: Rows, Z: Rows, steps: Tensor, directions: Tensor | None = None) -> Tensor:
        right, parts = self.feature_map(Z), []
        size, rank = self.contrasts.shape
        steps = self.contrasts.T @ steps
        for rows, phi in self.feature_map(X).chunks(size * len(self.inverse) // 8):
            along = None if directions is None else directions[rows]
            if size == 1:
                cross = right.times(self._solve_jacobian(phi).flatten(1).T).T
                parts.append(project(cross[:, :, None] * steps[:, 0], along))
                continue
            solved = self._solve_jacobian(phi, along)
            flat = solved.reshape(-1, len(self.inverse))
            columns = [
                flat @ (steps[others] * psi[:, None, :]).flatten(1).T
                for others, psi in right.chunks(rank * right.shape[1])
            ]
            parts.append(torch.cat(columns, 1).reshape(*solved.shape[:2], -1).mT)
        return torch.cat(parts)

    def remove(
        self, X: Rows, Z: Rows, curvature: Tensor, residual: Tensor
    ) -> tuple[Tensor, Callable[[], Tensor]]:
        few = max(residual.shape[0] * residual.shape[1], X.shape[0] // 8) <= len(self.inverse)
        if few or not curvature.any():
            return super().remove(X, Z, curvature, residual)
        # With many rows or queries for the weights, the group is cheaper as one block of weights.
        group, contrasts = self.feature_map(Z), self.contrasts
        rank, d = contrasts.shape[1], group.shape[1]
        share = hessian(group, contrasts.T @ curvature @ contrasts)
        inverse = self.inverse @ removal_gain(self.inverse, share)
        pull = group.transposed_times((contrasts.T @ residual).flatten(1))
        step = inverse @ pull.reshape(d, rank, -1).transpose(0, 1).flatten(0, 1)
        change = torch.einsum("br,rdt->dbt", contrasts, step.reshape(rank, d, -1)).flatten(1)
        without = WeightSpace(self.feature_map, inverse, contrasts)
        return self.feature_map(X).times(change), lambda: without.variance(X)

    def solve(self, vectors: Tensor) -> Tensor:
        reduced = self.contrasts.T @ vectors
        return self.contrasts @ (reduced.flatten(1) @ self.inverse).reshape(reduced.shape)

    def _solve_jacobian(self, phi: Tensor, directions: Tensor | None = None) -> Tensor:
        """``J inv(H)`` as ``(m, B, R, d)``, or ``(m, 1, R, d)`` along ``directions``."""
        (m, d), rank = phi.shape, self.contrasts.shape[1]
        if directions is not None:
            gradient = (directions @ self.contrasts)[:, :, None] * phi[:, None, :]
            return (gradient.flatten(1) @ self.inverse).reshape(m, 1, rank, d)
        solved = torch.stack([phi @ self.inverse[r * d : (r + 1) * d] for r in range(rank)], 1)
        return (self.contrasts @ solved).reshape(m, -1, rank, d)

    def from_contrasts(self, blocks: Tensor) -> Tensor:
        """Variances ``(n, R, R)`` between contrasts as ``(n, B, B)`` between outputs."""
        if len(self.contrasts) == 1:
            return blocks
        parts = chunks(len(blocks), self.contrasts.numel())
        return torch.cat([self.contrasts @ blocks[rows] @ self.contrasts.T for rows in parts])
