"""Features that are mostly zeros. torch's sparse kernels are in beta, so SciPy multiplies."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from memorable.devices import to_numpy, to_tensor
from memorable.memory import chunks
from memorable.posterior.features import Features
from memorable.rows import Matrix


class SparseFeatures(Features):
    """A float64 CSR matrix on the host, whose products cost in proportion to its non-zeros."""

    def __init__(self, matrix: Matrix, device: torch.device) -> None:
        super().__init__(matrix.shape, device, lambda rows: to_tensor(matrix[rows], device))
        self._matrix = matrix

    def resident(self) -> Features:
        return self

    def times(self, right: Tensor) -> Tensor:
        return to_tensor(self._matrix @ to_numpy(right), self.device)

    def times_transposed(self, left: Tensor) -> Tensor:
        return self.times(left.T).T.contiguous()

    def transposed_times(self, right: Tensor) -> Tensor:
        return to_tensor(self._matrix.T @ to_numpy(right), self.device)

    def grams(self, weights: Tensor) -> Tensor:
        grams = weights.new_empty(weights.shape[1], self.shape[1], self.shape[1])
        left = self._matrix.T.tocsr()
        for position, weight in enumerate(to_numpy(weights).T):
            scaled = self._matrix.multiply(weight[:, None]).tocsr()
            grams[position] = to_tensor(left @ scaled, self.device)
        return grams

    def quadratics(self, matrices: Tensor) -> Tensor:
        result = np.empty((self.shape[0], len(matrices)))
        for position, matrix in enumerate(np.ascontiguousarray(to_numpy(matrices))):
            for rows in chunks(*self.shape):
                part = self._matrix[rows]
                result[rows, position] = np.ravel(part.multiply(part @ matrix).sum(axis=1))
        return to_tensor(result, self.device)

    def grams_and_transposed_times(self, weights: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
        return self.grams(weights), self.transposed_times(right)

    def quadratics_and_times(self, matrices: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
        return self.quadratics(matrices), self.times(right)

    def entries(self, values_per_entry: int) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        listed = self._matrix.tocoo()
        listed.sum_duplicates()
        for part in chunks(listed.nnz, values_per_entry):
            yield (
                to_tensor(listed.row[part], self.device, torch.int64),
                to_tensor(listed.col[part], self.device, torch.int64),
                to_tensor(listed.data[part], self.device),
            )
