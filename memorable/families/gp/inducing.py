"""Choosing inducing points by pivoted Cholesky, and the whitened features that they define."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy.linalg.lapack import dpstrf
from torch import Tensor

from memorable.codec import stored
from memorable.devices import Array, to_numpy, to_tensor
from memorable.families.gp.kernels import Kernel
from memorable.memory import chunks
from memorable.posterior.features import FeatureMap, Features
from memorable.rows import Matrix

# A point whose remainder is below this share of the largest prior variance adds only rounding.
# Leaving such points out is what makes jitter unnecessary.
_RANK_TOLERANCE = 1e-12
# Pivots are taken from this many of the least explained rows at a time, for as long as they
# have this share of the largest remainder outside that block.
_BLOCK, _NEARLY = 384, 0.9


@stored("gp.whitening")
@dataclass(frozen=True)
class Whitening(FeatureMap):
    """``phi(x) = inv(L) k(Z, x)``, with ``L L' = k(Z, Z)``."""

    kernel: Kernel
    #: ``Z``, ``(m, d)``
    points: Tensor
    #: ``L``, ``(m, m)``
    factor: Tensor

    def __call__(self, X: Matrix) -> Features:
        device = self.points.device
        shape = (X.shape[0], len(self.points))
        return Features(shape, device, lambda rows: self._read(to_tensor(X[rows], device)))

    def project(self, X: Matrix) -> tuple[Tensor, Tensor]:
        """The features ``(n, m)``, and the prior variance that they leave out ``(n,)``."""
        features = self(X)
        phi, remainder = self.points.new_empty(features.shape), self.points.new_empty(X.shape[0])
        for rows, part in features.chunks():
            phi[rows], remainder[rows] = part, self._remainder(X[rows], part)
        return phi, remainder

    def remainder(self, X: Matrix) -> Tensor:
        """The prior variance that the features leave out, ``(n,)``."""
        return torch.cat([self._remainder(X[rows], part) for rows, part in self(X).chunks()])

    @property
    def rounding(self) -> float:
        """A remainder up to this is rounding error."""
        return _RANK_TOLERANCE * float(self.kernel.diagonal(self.points).max())

    def extended(self, X: Tensor, floor: float) -> "Whitening":
        """With enough of these rows as further points that no remainder exceeds ``floor``."""
        phi, remainder = self.project(to_numpy(X))
        X, phi = X[remainder > floor], phi[remainder > floor]
        if not len(X):
            return self
        schur = to_numpy(self.kernel(X, X) - phi @ phi.T)
        lower, pivots, rank, _ = dpstrf(schur, tol=floor, lower=True)
        chosen = to_tensor(pivots[:rank] - 1, X.device, torch.int64)
        factor = torch.block_diag(self.factor, to_tensor(np.tril(lower[:rank, :rank]), X.device))
        factor[len(self.points) :, : len(self.points)] = phi[chosen]
        return Whitening(self.kernel, torch.cat([self.points, X[chosen]]), factor)

    def _read(self, X: Tensor) -> Tensor:
        return whiten(self.kernel(X, self.points), self.factor)

    def _remainder(self, X: Matrix, phi: Tensor) -> Tensor:
        prior = self.kernel.diagonal(to_tensor(X, phi.device))
        return (prior - (phi * phi).sum(1)).clamp(min=0)


def whiten(cross: Tensor, factor: Tensor) -> Tensor:
    """``cross inv(L)'``."""
    phi: Tensor = torch.linalg.solve_triangular(factor.T, cross, upper=True, left=False)
    return phi


def pivoted_cholesky(kernel: Kernel, X: Tensor, most: int) -> tuple[Array, Whitening]:
    """Up to ``most`` rows, each the one that those before it explain least.

    That order reaches outliers first, so that they keep their leverage.
    """
    n, most = len(X), min(most, len(X))
    remainder = kernel.diagonal(X).clone()
    largest = float(remainder.max())
    if not np.isfinite(largest):
        raise ValueError("The kernel's variance is not finite on these rows. Scale X and y.")
    if largest <= 0:  # a linear kernel on rows of zeros: the one feature is zero
        return np.zeros(1, dtype=np.intp), Whitening(kernel, X[:1].clone(), X.new_ones(1, 1))
    floor = _RANK_TOLERANCE * largest
    size = n if n <= 2 * most else _BLOCK
    features, factor = X.new_zeros(n if n > size else 0, most), X.new_zeros(most, most)
    chosen = np.empty(0, dtype=np.intp)
    while (done := len(chosen)) < most:
        left = to_numpy(remainder)
        order = np.argsort(-left, kind="stable")
        block = to_tensor(order[:size], X.device, torch.int64)
        known = features[block, :done] if done else X.new_zeros(len(block), 0)
        schur = to_numpy(torch.addmm(kernel(X[block], X[block]), known, known.T, alpha=-1))
        if not np.isfinite(schur).all():
            raise ValueError("The kernel is not finite on these rows. Scale X, or the kernel.")
        if schur.diagonal().max() <= floor:
            break
        np.fill_diagonal(schur, left[order[:size]])  # so that rounding breaks no ties
        rival = _NEARLY * left[order[size]] if n > size else 0.0
        lower, pivots, rank, _ = dpstrf(schur, tol=max(floor, rival), lower=True)
        rank = min(rank, most - done)
        rows = order[pivots[:rank] - 1]
        chosen, new = np.concatenate([chosen, rows]), to_tensor(rows, X.device, torch.int64)
        corner = to_tensor(np.tril(lower[:rank, :rank]), X.device)
        factor[done : done + rank, done : done + rank] = corner
        if n <= size:
            break
        earlier, points = features[new, :done], X[new]
        factor[done : done + rank, :done] = earlier
        for part in chunks(n, 8 * (X.shape[1] + most)):
            cross = kernel(X[part], points) - features[part, :done] @ earlier.T
            features[part, done : done + rank] = columns = whiten(cross, corner)
            remainder[part] -= (columns * columns).sum(1)
        remainder[new] = 0
        if float(remainder.max()) <= floor:
            break
    rank, points = len(chosen), X[to_tensor(chosen, X.device, torch.int64)]
    return chosen, Whitening(kernel, points, factor[:rank, :rank].clone())
