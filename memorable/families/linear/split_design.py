"""Coordinates for wide data in which a few columns dwarf the others, as a timestamp does.

The span of the rows is found by mixing columns, and mixed with a huge one the others round away.
So the huge columns stay as they are, and only the rest are reduced to their span. That leaves
about as many features as rows, which ``inner`` conditions as it would any tall table.
"""

from dataclasses import dataclass

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from memorable.codec import stored
from memorable.devices import Array, to_numpy, to_tensor
from memorable.families.linear.design import Design
from memorable.posterior.features import Features
from memorable.rows import Matrix


def reduced(X: Matrix, huge: Array, rest: Design) -> Array:
    """The coordinates of the other columns under ``rest``, and then the huge columns."""
    apart = X[:, huge].toarray() if sparse.issparse(X) else X[:, huge]
    return np.hstack([to_numpy(rest(X[:, ~huge]).dense()), apart])


@stored("linear.split_design")
@dataclass(frozen=True, kw_only=True)
class SplitDesign(Design):
    """``inner`` of ``reduced``. Its ``intercept`` and ``norms`` are those of ``inner``."""

    #: A mask of the columns.
    huge: Array
    rest: Design
    inner: Design

    def __call__(self, X: Matrix) -> Features:
        def read(rows: slice) -> Tensor:
            return self.inner(reduced(X[rows], self.huge, self.rest)).dense()

        return Features((X.shape[0], len(self.norms)), self.mean.device, read)

    def coefficients(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        coef, intercept = self.inner.coefficients(weights)
        coef, shift = self._expand(coef)
        return coef, intercept + shift

    def omitted(self, X: Matrix) -> Tensor:
        outside = self.rest.omitted(X[:, ~self.huge])
        return outside + self.inner.omitted(reduced(X, self.huge, self.rest))

    def omitted_by_coefficient(self) -> Tensor:
        slopes = torch.zeros_like(self.mean)
        if self.inner.null is not None:
            slopes = self._expand(self.inner.null.T)[0].square().sum(0)
        slopes[to_tensor(~self.huge, slopes.device, None)] += self.rest.omitted_by_coefficient()[1:]
        return torch.cat([self.omitted(np.zeros((1, len(slopes)))), slopes])

    def _expand(self, coef: Tensor) -> tuple[Tensor, Tensor]:
        """Coefficients of the reduced columns as those of all, and what the intercept gains."""
        rank = len(self.rest.norms)
        others, shift = self.rest.coefficients(coef[:, :rank])
        places = np.argsort(np.argsort(self.huge, kind="stable"))
        return torch.cat([others, coef[:, rank:]], 1)[
            :, to_tensor(places, coef.device, None)
        ], shift
