"""The coordinates in which a linear model is solved: ``phi(x) = [(x - mean) T, 1]``."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from memorable.codec import stored
from memorable.devices import to_numpy, to_tensor
from memorable.memory import chunks
from memorable.posterior.features import FeatureMap, Features
from memorable.posterior.sparse_features import SparseFeatures
from memorable.rows import Matrix

#: Sparse rows under this density stay sparse, and so are centred in few columns at most.
SPARSE_DENSITY = 0.05


@stored("linear.design")
@dataclass(frozen=True)
class Design(FeatureMap):
    """A change of coordinates that leaves the model and its penalty as they are."""

    #: ``(d,)``; zeros where there is no intercept to absorb it.
    mean: Tensor
    intercept: bool
    #: The penalty over delta: the diagonal of ``T'T``, which is diagonal; 0 for a free intercept.
    norms: Tensor
    #: ``T``, or ``None`` for the identity. With ``anchors``, ``T = (anchors - mean)' basis``.
    basis: Tensor | None = None
    #: Sparse training rows that span the others.
    anchors: Matrix = None
    #: The orthonormal directions ``(d, d - rank)`` that ``T`` omits; ``None`` if ``T'T = I``.
    null: Tensor | None = None

    def __call__(self, X: Matrix) -> Features:
        device = self.mean.device
        most_centred = SPARSE_DENSITY * len(self.mean)
        if sparse.issparse(X) and self.basis is None and self.mean.count_nonzero() <= most_centred:
            ones = sparse.csr_array(np.ones((X.shape[0], 1)))
            if self.mean.any():
                X = sparse.csr_array(X) - ones @ sparse.csr_array(to_numpy(self.mean)[None])
            return SparseFeatures(
                sparse.hstack([X, ones][: 1 + self.intercept], "csr", np.float64), device
            )
        return Features((X.shape[0], len(self.norms)), device, lambda rows: self._read(X[rows]))

    def coefficients(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Weights ``(K, len(norms))`` as coefficients ``(K, d)`` and intercepts ``(K,)``."""
        coef = weights[:, : len(self.norms) - self.intercept]
        if self.basis is not None:
            coef = coef @ self.basis.T
        if self.anchors is not None:
            spread = to_tensor(to_numpy(coef) @ self.anchors, coef.device)
            coef = spread - coef.sum(1, keepdim=True) * self.mean
        return coef, (weights[:, -1] if self.intercept else 0) - coef @ self.mean

    def omitted(self, X: Matrix) -> Tensor:
        """The squared length ``(m,)`` of the part of ``x - mean`` that the features omit."""
        if self.basis is None:
            return self.mean.new_zeros(X.shape[0])
        if self.null is not None:
            return squared_lengths(X, self.mean, self.null)
        kept = (
            self(X).quadratics(torch.diag(self.norms)[None])[:, 0] - self.intercept * self.norms[-1]
        )
        return (squared_lengths(X, self.mean) - kept).clamp(min=0)

    def omitted_by_coefficient(self) -> Tensor:
        """As ``omitted``, for the direction of the intercept and of each coefficient."""
        if self.basis is None:
            slopes = torch.zeros_like(self.mean)
        elif self.null is not None:
            slopes = self.null.square().sum(1)
        else:
            slopes = 1 - self.coefficients(torch.diag(self.norms))[0].square().sum(0)
        origin = np.zeros((1, len(self.mean)))
        return torch.cat([self.omitted(origin), slopes.clamp(min=0)])

    def _read(self, X: Matrix) -> Tensor:
        phi = self.mean.new_empty(X.shape[0], len(self.norms))
        slopes = phi[:, : len(self.norms) - self.intercept]
        if self.basis is None:
            torch.sub(to_tensor(X, phi.device), self.mean, out=slopes)
        elif self.anchors is not None:
            slopes.copy_(centred_products(X, self.anchors, self.mean) @ self.basis)
        else:
            for rows in chunks(*X.shape):
                slopes[rows] = (to_tensor(X[rows], phi.device) - self.mean) @ self.basis
        if self.intercept:
            phi[:, -1] = 1
        return phi


def raw_features(X: Matrix, device: torch.device) -> Features:
    """``X`` as it is."""
    if sparse.issparse(X):
        return SparseFeatures(X, device)
    return Features(X.shape, device, lambda rows: to_tensor(X[rows], device))


def centred_products(X: Matrix, anchors: Matrix, mean: Tensor) -> Tensor:
    """``(X - mean) (anchors - mean)'``, with neither factor made dense."""
    centre, device = to_numpy(mean), mean.device
    products = to_tensor(X @ anchors.T, device) - to_tensor(X @ centre, device)[:, None]
    return products.sub_(to_tensor(anchors @ centre, device) - mean @ mean)


def squared_lengths(X: Matrix, mean: Tensor, along: Tensor | None = None) -> Tensor:
    """The squared length of each ``x - mean``, or of its projection on orthonormal columns."""
    parts = []
    for rows in chunks(*X.shape):
        centred = to_tensor(X[rows], mean.device) - mean
        parts.append((centred if along is None else centred @ along).square().sum(1))
    return torch.cat(parts)
