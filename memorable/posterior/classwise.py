"""Approximate posteriors of a model that is linear in shared features, for too many weights.

Both drop the blocks of ``H`` between outputs. ``Diagonal`` drops those between features too.
"""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from memorable.codec import stored
from memorable.posterior.base import project
from memorable.posterior.features import FeatureMap, Features
from memorable.posterior.formulas import product, removal_gain
from memorable.posterior.over_features import OverFeatures
from memorable.rows import Rows


@dataclass(frozen=True)
class SeparateOutputs(OverFeatures):
    """One inverse for each of the B outputs, along the first axis of ``inverse``."""

    feature_map: FeatureMap
    inverse: Tensor

    @abstractmethod
    def solve(self, vectors: Tensor) -> Tensor:
        """``inv(H)`` times ``(m, B, d)``, or times ``(m, 1, d)`` for every output."""

    @abstractmethod
    def own_variance(self, features: Features) -> Tensor:
        """Each output's variance, ``(m, B)``."""

    def held(self, features: Features, variance: Tensor, curvature: Tensor) -> Tensor:
        """The share ``(n, B)`` of each row's weighted curvature ``(n, B)`` that ``H`` holds."""
        return torch.ones_like(curvature)

    def variance(self, X: Rows) -> Tensor:
        return torch.diag_embed(self.own_variance(self.feature_map(X)))

    def covariance(self, X: Rows, Z: Rows) -> Tensor:
        return torch.diag_embed(self._cross(X, Z), dim1=1, dim2=3)

    def effects(self, X: Rows, Z: Rows, steps: Tensor, directions: Tensor | None = None) -> Tensor:
        return project((self._cross(X, Z)[..., None] * steps).flatten(2), directions)

    def joint_steps(self, Z: Rows, curvature: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        own = torch.diag_embed(curvature.diagonal(dim1=1, dim2=2))  # all that this H can hold
        return super().joint_steps(Z, own, residual)

    def _cross(self, X: Rows, Z: Rows) -> Tensor:
        """Each output's covariance, ``(m, k, B)``."""
        right, size, parts = self.feature_map(Z), len(self.inverse), []
        for _, phi in self.feature_map(X).chunks(size * right.shape[1]):
            cross = right.times(self.solve(phi[:, None]).flatten(0, 1).T)
            parts.append(cross.reshape(-1, len(phi), size).transpose(0, 1))
        return torch.cat(parts)


@stored("posterior.classwise")
@dataclass(frozen=True)
class Classwise(SeparateOutputs):
    """A full ``(d, d)`` inverse for each output."""

    def solve(self, vectors: Tensor) -> Tensor:
        return (vectors.transpose(0, 1) @ self.inverse).transpose(0, 1)

    def own_variance(self, features: Features) -> Tensor:
        return features.quadratics(self.inverse)


@stored("posterior.diagonal")
@dataclass(frozen=True)
class Diagonal(SeparateOutputs):
    """The reciprocals ``(B, d)`` of the diagonal of ``H``."""

    def solve(self, vectors: Tensor) -> Tensor:
        return vectors * self.inverse

    def own_variance(self, features: Features) -> Tensor:
        return self._sum_over_features(features, lambda row, share: share)

    def held(self, features: Features, variance: Tensor, curvature: Tensor) -> Tensor:
        # The share that makes the row's variance what it is once its terms leave the diagonal.
        without = self._sum_over_features(
            features, lambda row, share: share / (1 - curvature[row] * share).clamp(min=1e-6)
        )
        return ((1 / variance - 1 / without) / curvature).nan_to_num(0, 0, 0).clamp(0, 1)

    def joint_steps(self, Z: Rows, curvature: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        # A diagonal cannot see that rows overlap, so their single effects are added.
        steps = product(removal_gain(self.variance(Z), curvature), residual)
        return steps, self.total_effect(Z, Z, steps)

    def steps_by_group(
        self, Z: Rows, curvature: Tensor, residual: Tensor, size: int
    ) -> tuple[Tensor, Tensor]:
        steps = product(removal_gain(self.variance(Z), curvature), residual)
        return super().steps_by_group(Z, torch.zeros_like(curvature), steps, size)

    def remove(
        self, X: Rows, Z: Rows, curvature: Tensor, residual: Tensor
    ) -> tuple[Tensor, Callable[[], Tensor]]:
        steps = self.joint_steps(Z, curvature, residual)[0] if curvature.any() else residual
        return self.total_effect(X, Z, steps), lambda: self.variance(X)

    def _sum_over_features(
        self, features: Features, term: Callable[[Tensor, Tensor], Tensor]
    ) -> Tensor:
        by_feature = self.inverse.T.contiguous()
        total = by_feature.new_zeros(features.shape[0], len(self.inverse))
        for row, column, value in features.entries(len(self.inverse)):
            total.index_add_(0, row, term(row, value[:, None] ** 2 * by_feature[column]))
        return total


def gram_diagonals(features: Features, weights: Tensor) -> Tensor:
    """The diagonals ``(K, d)`` of ``features.grams(weights)``."""
    total = weights.new_zeros(features.shape[1], weights.shape[1])
    for row, column, value in features.entries(weights.shape[1]):
        total.index_add_(0, column, value[:, None] ** 2 * weights[row])
    return total.T
