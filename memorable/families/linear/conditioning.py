"""Choosing coordinates in which ``H`` is small and can be inverted accurately.

- Most data needs only centring.
- Collinear or nearly collinear columns are whitened by an SVD, and their null space is dropped
  in the original units, which gives the minimum-norm fit.
- With more features than rows, the coordinates are those of the span of the rows. That is the
  function-space form: sizes depend on n, not on d. Huge columns are kept out of that span.
"""

import math
import warnings
from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy import linalg, sparse
from scipy.linalg.lapack import dpstrf
from torch import Tensor

from memorable.devices import Array, to_numpy, to_tensor
from memorable.exceptions import UnreliableScoresWarning
from memorable.families.linear.design import SPARSE_DENSITY, Design, centred_products, raw_features
from memorable.families.linear.split_design import SplitDesign, reduced
from memorable.posterior.inversion import ACCURATE, EPSILON, try_inverse
from memorable.rows import Matrix

_CENTRING_ROWS = 2048
# A column is huge if its sum of squares is this many times that of a whole table of small columns,
# and this many times the penalty.
_DWARFS, _UNPENALISED, _MOST_HUGE = 100, 1e4, 2000
# Sparse rows are centred only in columns whose mean is this share of their root mean square.
_NEARLY_CONSTANT = 0.95


def centred_design(X: Matrix, weight: Tensor, intercept: bool, *, stay_sparse: bool) -> Design:
    """Centring alone."""
    d = X.shape[1]
    mean = weight.new_zeros(d)
    if intercept:
        mean = raw_features(X, weight.device).transposed_times(weight[:, None])[:, 0] / weight.sum()
    if intercept and stay_sparse and sparse.issparse(X):
        # Such a column is nearly full already, and would be confused with the intercept.
        squares = to_tensor(to_numpy(weight / weight.sum()) @ X.astype(float).power(2), mean.device)
        mean = torch.where(mean.abs() > _NEARLY_CONSTANT * squares.sqrt(), mean, 0.0)
    return Design(mean, intercept, _with_intercept(weight.new_ones(d), intercept))


@dataclass(frozen=True)
class Moments:
    """A design, with ``Phi' S Phi`` and ``Phi' S y`` in its coordinates."""

    design: Design
    gram: Tensor
    pull: Tensor

    @classmethod
    def of(cls, design: Design, X: Matrix, weight: Tensor, target: Tensor) -> "Moments":
        """Take both in one pass."""
        scale = weight[:, None]
        grams, pull = design(X).grams_and_transposed_times(scale, scale * target)
        _require_finite(grams)
        return cls(design, grams[0], pull)


def accurate_moments(
    X: Matrix, weight: Tensor, target: Tensor, penalty: float, intercept: bool
) -> Moments:
    """Moments in the cheapest coordinates that are accurate at this penalty."""
    if X.shape[1] + intercept < int((weight > 0).sum()) or X.shape[1] == 1:
        return _by_columns(X, weight, target, penalty, intercept)
    centred = centred_design(X, weight, intercept, stay_sparse=False)
    huge = _huge_columns(X, weight, penalty)
    if not huge.any():
        design = _span(X, weight, penalty, centred)
        return Moments.of(design if len(design.norms) else centred, X, weight, target)
    others = X[:, ~huge]
    mean = centred.mean[to_tensor(~huge, weight.device, None)]
    rest = _span(others, weight, penalty, Design(mean, False, torch.ones_like(mean)))
    inner = _by_columns(reduced(X, huge, rest), weight, target, penalty, intercept)
    shared = centred.mean, intercept, inner.design.norms
    design = SplitDesign(*shared, anchors=rest.anchors, huge=huge, rest=rest, inner=inner.design)
    return replace(inner, design=design)


def _by_columns(
    X: Matrix, weight: Tensor, target: Tensor, penalty: float, intercept: bool
) -> Moments:
    # The intercept absorbs any centre, so the mean of a sample of the rows saves a pass.
    n, d = X.shape
    thin = sparse.issparse(X) and X.nnz < SPARSE_DENSITY * n * d
    every = max(1, n // _CENTRING_ROWS)
    every = every if weight[::every].any() else 1
    design = centred_design(X[::every], weight[::every], intercept, stay_sparse=thin)
    moments = Moments.of(design, X, weight, target)
    if try_inverse(moments.gram + torch.diag(penalty * design.norms))[1] < ACCURATE:
        return moments
    centred = centred_design(X, weight, intercept, stay_sparse=False)
    design = _whitened(X, weight, penalty, centred)
    # There are no features if X is all zeros and there is no intercept.
    return Moments.of(design if len(design.norms) else centred, X, weight, target)


def _huge_columns(X: Matrix, weight: Tensor, penalty: float) -> Array:
    """The columns whose rounding error, once mixed with the others, would matter."""
    with np.errstate(over="ignore"):
        squares = to_numpy(weight) @ (
            X.astype(float).power(2) if sparse.issparse(X) else np.square(X, dtype=float)
        )
    _require_finite(to_tensor(squares, weight.device))
    used = squares[squares > 0]
    small = len(used) * np.quantile(used, 0.1) if len(used) else 0.0
    huge: Array = squares > max(_DWARFS * small, _UNPENALISED * penalty)
    # So many would span the rows by themselves, and cost their cube.
    return huge if huge.sum() <= max(X.shape[0], _MOST_HUGE) else np.zeros_like(huge)


def _span(X: Matrix, weight: Tensor, penalty: float, centred: Design) -> Design:
    if sparse.issparse(X):
        return _sparse_row_space(X, weight, penalty, centred)
    return _row_space(X, weight, centred)


def _require_finite(squares: Tensor) -> None:
    if not squares.isfinite().all():
        raise ValueError("The squares of X overflow float64. Scale X.")


def _with_intercept(norms: Tensor, intercept: bool) -> Tensor:
    return torch.cat([norms, norms.new_zeros(int(intercept))])


def _noise_level(n: int, d: int) -> float:
    """The relative size below which a singular value is rounding error."""
    return EPSILON * (10 + min(n, d) + math.sqrt(max(n, d)))


def _whitened(X: Matrix, weight: Tensor, penalty: float, centred: Design) -> Design:
    n, d = X.shape
    triangle = weight.new_zeros(d, d)
    for rows, phi in centred(X).chunks():
        scaled = weight[rows, None].sqrt() * phi[:, :d]
        triangle = torch.linalg.qr(torch.cat([triangle, scaled]), mode="r").R
    # A column's rounding error follows its size before centring, so that is the scale to judge
    # rank in. On the centred scale a constant column would pass for a real one.
    scale = (triangle.square().sum(0) + weight.sum() * centred.mean**2).sqrt()
    scale = torch.where(scale > 0, scale, 1.0)
    _, values, directions = torch.linalg.svd(triangle / scale)
    noise = _noise_level(n, d) * max(1.0, float(values[0]))
    rank = int((values > noise).sum())
    null = directions[rank:].T
    if d - rank > 1:  # turned so that no small column blurs a direction among the huge ones
        turn = linalg.qr(to_numpy(null / scale[:, None]).T, mode="economic", pivoting=True)[0]
        null = null @ to_tensor(turn, null.device)
    null = torch.linalg.qr(torch.where(null.abs() > noise, null, 0.0) / scale[:, None]).Q
    basis = directions[:rank].T / (scale[:, None] * values[:rank])
    basis = basis - null @ (null.T @ basis)
    norms = weight.new_ones(rank)
    if penalty > 0:
        root = torch.linalg.qr(torch.cat([triangle @ basis, math.sqrt(penalty) * basis]), "r").R
        basis = torch.linalg.solve_triangular(root, basis, upper=True, left=False)
        _, lengths, turn = torch.linalg.svd(basis, full_matrices=False)
        basis, norms = basis @ turn.T, lengths**2
    intercept = centred.intercept
    return Design(centred.mean, intercept, _with_intercept(norms, intercept), basis, null=null)


def _row_space(X: Matrix, weight: Tensor, centred: Design) -> Design:
    """Principal axes: orthonormal in the original units, with a diagonal Gram matrix."""
    present = weight > 0
    rows = (to_tensor(X[to_numpy(present)], weight.device) - centred.mean).mul_(
        weight[present, None].sqrt()
    )
    directions, values, _ = torch.linalg.svd(rows.T, full_matrices=False)
    size = values[0] + (weight.sum() * centred.mean.square().sum()).sqrt()
    _require_finite(size**2)
    rank = int((values > _noise_level(*rows.shape) * size).sum())
    norms = _with_intercept(weight.new_ones(rank), centred.intercept)
    return Design(centred.mean, centred.intercept, norms, directions[:, :rank].contiguous())


def _sparse_row_space(X: Matrix, weight: Tensor, penalty: float, centred: Design) -> Design:
    """An orthonormal basis of the rows that is never formed, from a pivoted Cholesky factor."""
    X = X[to_numpy(weight > 0)].astype(float)
    products = to_numpy(centred_products(X, X, centred.mean))
    size = products.diagonal().max() + float(centred.mean @ centred.mean)
    _require_finite(torch.tensor(size, device=weight.device))
    factor, pivots, rank, _ = dpstrf(products, tol=len(products) * EPSILON * size, lower=True)
    root = to_tensor(factor[:rank, :rank], weight.device).tril()
    smallest = float(root[-1, -1]) ** 2 if rank else size
    if EPSILON * size > 1e-6 * (smallest + penalty / float(weight.max())):
        warnings.warn(
            "The columns of this sparse X differ so much in scale that the fit keeps fewer than "
            "six digits. Scale them (MaxAbsScaler), or pass X as a dense array.",
            UnreliableScoresWarning,
            stacklevel=2,
        )
    identity = torch.eye(rank, dtype=root.dtype, device=root.device)
    basis = torch.linalg.solve_triangular(root.T, identity, upper=True)
    norms = _with_intercept(weight.new_ones(rank), centred.intercept)
    return Design(centred.mean, centred.intercept, norms, basis, anchors=X[pivots[:rank] - 1])
