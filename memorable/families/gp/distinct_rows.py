"""The training rows in a form that depends neither on their order nor on how weight is spelled."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from memorable.devices import Array, to_tensor
from memorable.fit import Data


@dataclass(frozen=True)
class Sample:
    """The rows on which hyperparameters are learned."""

    X: Tensor
    target: Tensor
    weight: Tensor
    prior_mean: float
    #: The mean square of a Gaussian target about the prior mean; otherwise 1.
    spread: float
    #: How many observations of the noise these rows are.
    count: float


@dataclass(frozen=True)
class DistinctRows:
    """The distinct rows of positive weight, sorted, with the weights of copies added up."""

    X: Array
    target: Array
    weight: Array

    @staticmethod
    def of(data: Data) -> "DistinctRows":
        """Merge and sort."""
        present = np.flatnonzero(data.weight)
        table = np.column_stack([data.X[present], data.target[present]])
        table += 0.0  # -0.0 becomes 0.0
        keys = table.view(np.dtype((np.void, table.itemsize * table.shape[1])))[:, 0]
        order = keys.argsort(kind="stable")
        table, rows = table[order], present[order]
        first = np.flatnonzero(np.r_[True, (table[1:] != table[:-1]).any(1)])
        weight = np.add.reduceat(data.weight[rows], first)
        return DistinctRows(data.X[rows[first]], data.target[rows[first]], weight)

    def sample(
        self,
        most: int,
        random_state: np.random.RandomState,
        prior_mean: float,
        spread: float,
        device: torch.device,
    ) -> Sample:
        """At most ``most`` of the rows, drawn at random."""
        n = len(self.X)
        rows = np.arange(n) if n <= most else np.sort(random_state.permutation(n)[:most])
        # Copies of a row agree exactly. Counted as observations, they would drive the noise to
        # zero, so they count once, unless another target at the same place shows them to be chance.
        same = (self.X[1:] == self.X[:-1]).all(1)
        contested = np.r_[False, same] | np.r_[same, False]
        count = np.where(contested, np.maximum(self.weight, 1), 1)[rows].sum()
        X, target, weight = (to_tensor(part[rows], device) for part in vars(self).values())
        return Sample(X, target, weight, prior_mean, spread, float(count))
