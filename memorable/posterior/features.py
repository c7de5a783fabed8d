"""A feature matrix that is read one chunk at a time, and the products taken with it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from itertools import pairwise

import torch
from torch import Tensor

from memorable.memory import chunks, fits_in_memory
from memorable.rows import Rows

# Rows per chunk, so that a chunk is still in the processor's cache when it is used again.
_CACHED_ROWS = 4096
# Symmetric products are cut into strips of at least this many columns, to skip their lower half.
_STRIP_COLUMNS = 48
_NARROW_COLUMNS = 512


class Features:
    """An ``(n, d)`` float64 matrix ``Phi``; ``read(rows)`` makes a slice of it on ``device``."""

    def __init__(
        self, shape: tuple[int, int], device: torch.device, read: Callable[[slice], Tensor]
    ) -> None:
        self.shape, self.device, self.read = shape, device, read

    @staticmethod
    def of(matrix: Tensor) -> "Features":
        """Features that are already in memory."""
        return Features((matrix.shape[0], matrix.shape[1]), matrix.device, matrix.__getitem__)

    def chunks(self, values_per_row: int = 0) -> Iterator[tuple[slice, Tensor]]:
        """Slices and their rows, sized for work that takes ``values_per_row`` besides."""
        n, d = self.shape
        most = _CACHED_ROWS if self.device.type == "cpu" else None
        for rows in chunks(n, max(d, values_per_row), most):
            yield rows, self.read(rows)

    def dense(self) -> Tensor:
        """The whole matrix."""
        return self.read(slice(0, self.shape[0]))

    def resident(self) -> "Features":
        """The same features for repeated use: kept whole on the device, if there is ample room."""
        n, d = self.shape
        if not fits_in_memory(4 * 8 * n * d, self.device):
            return self
        matrix = torch.empty(n, d, dtype=torch.float64, device=self.device)
        for rows, phi in self.chunks():
            matrix[rows] = phi
        return Features.of(matrix)

    def times(self, right: Tensor) -> Tensor:
        """``Phi @ right``."""
        return torch.cat([phi @ right for _, phi in self.chunks()])

    def times_transposed(self, left: Tensor) -> Tensor:
        """``left @ Phi'``: the transpose of ``times``, with the rows last in memory."""
        parts = [left @ phi.T for _, phi in self.chunks()]
        return parts[0] if len(parts) == 1 else torch.cat(parts, 1)

    def transposed_times(self, right: Tensor) -> Tensor:
        """``Phi' @ right``."""
        total = right.new_zeros(right.shape[1], self.shape[1])
        for rows, phi in self.chunks():
            total.addmm_(right[rows].T, phi)
        return total.T

    def grams(self, weights: Tensor) -> Tensor:
        """``Phi' diag(w) Phi`` for each of the K columns of ``weights``, as ``(K, d, d)``."""
        d, count = self.shape[1], weights.shape[1]
        if count >= d:  # the rows' outer products are then the smaller thing to form
            flat = weights.new_zeros(count, d * d)
            for rows, phi in self.chunks(d * d):
                flat.addmm_(weights[rows].T, (phi[:, :, None] * phi[:, None, :]).flatten(1))
            return flat.reshape(count, d, d)
        strips = self._strips()
        lanes = _lanes(count * d)
        sums = [weights.new_zeros(lanes, d - lo, count * (hi - lo)) for lo, hi in strips]
        for rows, phi in self.chunks(count * strips[0][1]):
            phi, scale = _in_lanes(phi, lanes), _in_lanes(weights[rows], lanes)[..., None]
            for (lo, hi), total in zip(strips, sums, strict=True):
                scaled = (scale * phi[:, :, None, lo:hi]).flatten(2)
                total[: len(phi)].baddbmm_(phi[..., lo:].mT, scaled)
        grams = weights.new_empty(count, d, d)
        for (lo, hi), total in zip(strips, sums, strict=True):
            strip = total.sum(0).T.reshape(count, hi - lo, d - lo)
            grams[:, lo:, lo:hi] = strip.mT
            grams[:, lo:hi, lo:] = strip
        return grams

    def quadratics(self, matrices: Tensor) -> Tensor:
        """``phi' S phi`` for each row and each of K matrices ``(K, d, d)``, as ``(n, K)``."""
        count = matrices.shape[0]
        strips = self._strips()
        folded = []
        for lo, hi in strips:
            beyond = matrices[:, lo:hi, hi:] + matrices[:, hi:, lo:hi].mT
            strip = torch.cat([matrices[:, lo:hi, lo:hi], beyond], 2)
            folded.append(strip.flatten(0, 1).T.contiguous())
        total, lanes = matrices.new_zeros(self.shape[0], count), _lanes(count * self.shape[1])
        for rows, phi in self.chunks(count * strips[0][1]):
            split = _in_lanes(phi, lanes)
            for (lo, hi), strip in zip(strips, folded, strict=True):
                half = torch.bmm(split[..., lo:], strip.expand(len(split), -1, -1))
                total[rows] += half.reshape(len(phi), count, -1).mul_(phi[:, None, lo:hi]).sum(2)
        return total

    def grams_and_transposed_times(self, weights: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
        """Both products from one reading of the rows."""
        total = right.new_zeros(right.shape[1], self.shape[1])
        tapped = self._tapped(lambda rows, phi: total.addmm_(right[rows].T, phi))
        return tapped.grams(weights), total.T

    def quadratics_and_times(self, matrices: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
        """Both products from one reading of the rows."""
        # Small results, allocated between the chunks, would keep the chunks' memory from reuse.
        product = right.new_empty(self.shape[0], right.shape[1])
        tapped = self._tapped(lambda rows, phi: product[rows].copy_(phi @ right))
        return tapped.quadratics(matrices), product

    def entries(self, values_per_entry: int) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """The rows, columns and values of the non-zero entries, a chunk at a time."""
        for rows, phi in self.chunks(self.shape[1] * values_per_entry):
            row, column = phi.nonzero(as_tuple=True)
            yield row + rows.start, column, phi[row, column]

    def _tapped(self, tap: Callable[[slice, Tensor], object]) -> "Features":
        def read(rows: slice) -> Tensor:
            phi = self.read(rows)
            tap(rows, phi)
            return phi

        return Features(self.shape, self.device, read)

    def _strips(self) -> list[tuple[int, int]]:
        d = self.shape[1]
        n_strips = min(8, max(1, d // _STRIP_COLUMNS)) if self.shape[0] * d > 2**16 else 1
        return list(pairwise(-(-d * i // n_strips) for i in range(n_strips + 1)))


def _lanes(n_columns: int) -> int:
    """A narrow product threads poorly, so it is taken in two lanes of rows, side by side."""
    return 2 if n_columns <= _NARROW_COLUMNS else 1


def _in_lanes(rows: Tensor, lanes: int) -> Tensor:
    return rows.reshape(1 if len(rows) % lanes else lanes, -1, rows.shape[1])


class FeatureMap(ABC):
    """What turns rows into features. Subclasses are dataclasses, as posteriors are."""

    @abstractmethod
    def __call__(self, X: Rows) -> Features:
        """The features of ``X``, on the map's device."""
