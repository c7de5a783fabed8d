"""What the posteriors share whose model is linear in features: a sum of rows is one solve."""

from abc import abstractmethod
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from memorable.devices import Array, to_tensor
from memorable.memory import chunks
from memorable.posterior.base import Posterior, project
from memorable.posterior.features import FeatureMap
from memorable.rows import Rows

# Runs of up to this many rows, on average, are not worth a matrix product each.
_SHORT_RUN = 32


class OverFeatures(Posterior):
    """Each output has one weight for each of the d features."""

    feature_map: FeatureMap

    @abstractmethod
    def solve(self, vectors: Tensor) -> Tensor:
        """``inv(H)`` times gradients ``(m, B, d)`` in the weights of each output."""

    def weight_steps(self, Z: Rows, steps: Tensor, sizes: Array) -> Tensor:
        """The change of the weights ``(G, C, d)`` behind ``summed_effects``."""
        (k, size, n_targets), flat, features = steps.shape, steps.flatten(1), self.feature_map(Z)
        pulls = flat.new_zeros(len(sizes), flat.shape[1], features.shape[1])
        if k <= _SHORT_RUN * len(sizes):
            runs = to_tensor(np.repeat(np.arange(len(sizes)), sizes), flat.device, None)
            for rows, phi in features.chunks(pulls[0].numel()):
                pulls.index_add_(0, runs[rows], flat[rows, :, None] * phi[:, None])
        else:
            for place, (start, stop) in enumerate(pairwise([0, *np.cumsum(sizes).tolist()])):
                pulls[place] = self.feature_map(Z[start:stop]).transposed_times(flat[start:stop]).T
        solved = self.solve(pulls.reshape(len(sizes) * n_targets, size, -1))
        return solved.reshape(len(sizes), size * n_targets, -1)

    def summed_effects(self, X: Rows, Z: Rows, steps: Tensor, sizes: Array) -> Tensor:
        features, starts, parts = self.feature_map(X), np.r_[0, np.cumsum(sizes)], []
        for runs in chunks(len(sizes), steps[0].numel() * features.shape[1]):
            rows = slice(starts[runs.start], starts[runs.stop])
            change = self.weight_steps(Z[rows], steps[rows], sizes[runs])
            parts.append(features.times(change.flatten(0, 1).T).reshape(-1, *change.shape[:2]))
        return torch.cat(parts, 1)

    def mixed_effects(
        self, X: Rows, Z: Rows, steps: Tensor, mixes: Tensor, directions: Tensor | None = None
    ) -> Tensor:
        (k, size, n_targets), m, flat = steps.shape, X.shape[0], steps.flatten(1)
        if len(mixes) > 1 and len(mixes) * (m + k) > m * k:  # the pairs are fewer
            return super().mixed_effects(X, Z, steps, mixes, directions)
        left, right, parts = self.feature_map(X), self.feature_map(Z), []
        for some in chunks(len(mixes), flat.shape[1] * max(m, k, left.shape[1]) // 4):
            pulls = right.transposed_times((mixes[some].T[..., None] * flat[:, None]).flatten(1))
            change = self.solve(pulls.T.reshape(-1, size, left.shape[1])).flatten(0, 1)
            parts.append(project(left.times(change.T).reshape(m, -1, size * n_targets), directions))
        return torch.cat(parts, 1)
