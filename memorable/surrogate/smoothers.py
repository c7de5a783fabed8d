"""Smoothers, each of which says how far a training row's residual carries to a query.

That factor is a *gain*. The gains ``(m, n)`` are kept as two factors, so that nothing needs a
matrix of rows by rows. Each smoother has a few *strengths*, from local to broad.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from scipy import linalg, sparse
from scipy.special import gammaincc
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.linear_model import ridge_regression
from sklearn.metrics.pairwise import euclidean_distances
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import StandardScaler
from sklearn.utils.extmath import row_norms, safe_sparse_dot

from memorable.devices import Array
from memorable.memory import chunks

#: Other columns for the same rows, dense or sparse.
Lens: TypeAlias = Callable[[Any], Any]

# A kernel has as many landmarks as this many values allow, within these bounds.
_VALUES, _FEWEST_LANDMARKS, _MOST_LANDMARKS = 2e7, 200, 600
# The noise of kernel regression, where a row's kernel with itself is about 1.
_NOISES = (0.03, 0.3, 3.0, 30.0)
# The numbers of neighbours, and the least numbers of rows in a leaf.
_NEIGHBOURS, _LEAF_SIZES = (1.5, 5, 15), (3, 10, 40)
_TREES, _TRIED_COLUMNS = 24, 24
# A column that matters to the trees is cut at so many quantiles.
_CUTS, _MATTERS = 11, 1e-3


class Smoother(ABC):
    """The gains of some queries at a strength are their ``left`` times ``right.T``."""

    #: ``(n, r)``; if sparse, by column, so that its transpose is ready for products.
    right: Any
    n_strengths: int

    @abstractmethod
    def left(self, Z: Any, strengths: list[int]) -> list[Any]:
        """``(m, r)`` for each of these strengths."""

    @abstractmethod
    def own(self, strength: int) -> Array:
        """``(n,)``: each row's gain on itself."""

    def carry(self, Z: Any, values: Array) -> Iterator[Array]:
        """The gains times ``values`` ``(n, k)``, at each strength."""
        gathered = self.right.T @ values
        return (left @ gathered for left in self.left(Z, list(range(self.n_strengths))))


class KernelRegression(Smoother):
    """Ridge regression on Nyström features, for each noise and each of the rows' ``precisions``.

    The kernel is Gaussian, with a ``width`` in mean squared distances; or else linear.
    """

    def __init__(
        self, Z: Any, landmarks: Any, lens: Lens, width: float | None, precisions: list[Array]
    ) -> None:
        self._lens, self._width, self._landmarks = lens, width, lens(landmarks)
        self._unit = float(euclidean_distances(self._landmarks, squared=True).mean()) or 1.0
        self._whitening = None
        if width is not None or self._landmarks.shape[1] >= landmarks.shape[0]:
            root = _root(self._kernel(self._landmarks), 1e-4)
            self._whitening = linalg.lapack.strtri(root)[0]
        self.right, self._roots = self._features(Z), []
        for precision in precisions:
            gram = np.zeros((self.right.shape[1],) * 2)
            for part in chunks(*self.right.shape):
                rows = self.right[part] * np.sqrt(precision[part, None], dtype=np.float32)
                gram += rows.T @ rows
            self._roots += [_root(gram, noise) for noise in _NOISES]
        self.n_strengths = len(self._roots)

    def left(self, Z: Any, strengths: list[int]) -> list[Any]:
        features = self._features(Z).T
        return [_solve(self._roots[each], features).T for each in strengths]

    def own(self, strength: int) -> Array:
        whitened = linalg.solve_triangular(self._roots[strength], self.right.T, trans=1)
        return np.asarray(row_norms(whitened.T, squared=True))

    def carry(self, Z: Any, values: Array) -> Iterator[Array]:
        if values.shape[1] > Z.shape[0]:  # solve on the narrower side
            return super().carry(Z, values)
        features, gathered = self._features(Z), self.right.T @ values
        return (features @ _solve(root, gathered) for root in self._roots)

    def _features(self, Z: Any) -> Array:
        whitened = self._whitening is not None
        width = self._landmarks.shape[0] if whitened else 1 + self._landmarks.shape[1]
        found = np.ones((Z.shape[0], width), np.float32)
        for part in chunks(Z.shape[0], 4 * max(self._landmarks.shape)):
            rows = self._lens(Z[part])
            if self._whitening is None:
                rows = (2 / self._unit) ** 0.5 * (rows.toarray() if sparse.issparse(rows) else rows)
                found[part, 1:] = rows
            else:
                found[part] = self._kernel(rows) @ self._whitening
        return found

    def _kernel(self, rows: Any) -> Array:
        """The constant stands for an intercept."""
        found: Array = 2 * safe_sparse_dot(rows, self._landmarks.T, dense_output=True)
        if self._width is None:
            return found / self._unit + 1
        found -= row_norms(rows, squared=True)[:, None] + row_norms(self._landmarks, squared=True)
        return np.asarray(np.exp((found / (self._width * self._unit)).clip(-30, 0)) + 0.3)


def _root(gram: Array, noise: float) -> Array:
    """Its products were taken in float32, so the noise must also cover their rounding."""
    gram = gram.astype(np.float64)
    gram[np.diag_indices_from(gram)] += noise + 1e-6 * (np.diag(gram) + np.trace(gram) / 10)
    return np.asarray(linalg.cholesky(gram, overwrite_a=True, check_finite=False), np.float32)


def _solve(root: Array, values: Array) -> Array:
    return np.asarray(linalg.cho_solve((root, False), values, check_finite=False))


class Neighbours(Smoother):
    """A row's gain is 1 / k, times its chance to be among the k nearest rows of a subset."""

    n_strengths = len(_NEIGHBOURS)

    def __init__(self, Z: Any, share: Array) -> None:
        self._share, self._search = share, NearestNeighbors(algorithm="brute").fit(Z)
        self.right = sparse.csc_array(sparse.identity(len(share), dtype=np.float32))

    def left(self, Z: Any, strengths: list[int]) -> list[Any]:
        n = len(self._share)
        count = min(n, int(3 * max(_NEIGHBOURS) / self._share.mean()))
        near = self._search.kneighbors(Z, count, return_distance=False)
        nearer = self._share[near].cumsum(1) - self._share[near]
        gains = (gammaincc(_NEIGHBOURS[each], nearer) / _NEIGHBOURS[each] for each in strengths)
        return [_scatter(each, near, n) for each in gains]

    def own(self, strength: int) -> Array:
        return np.full(len(self._share), 1 / _NEIGHBOURS[strength])


class SharedLeaves(Smoother):
    """A row's gain is its share of the query's leaf, on average over some trees.

    The trees are cut back until each leaf holds ``size`` rows.
    """

    def __init__(self, forest: Any, leaves: Array, size: int, precisions: list[Array]) -> None:
        self._forest, trees = forest, [each.tree_ for each in forest.estimators_]
        self._first = np.cumsum([0, *(tree.node_count for tree in trees)])
        homes = (
            first + _homes(tree, size) for first, tree in zip(self._first, trees, strict=False)
        )
        self._homes = np.concatenate(list(homes))
        self.right = self._marks(leaves, np.ones(self._first[-1])).tocsc()
        self._gains = [1 / (self.right.T @ each + 0.5) / len(trees) for each in precisions]
        self.n_strengths = len(precisions)

    def left(self, Z: Any, strengths: list[int]) -> list[Any]:
        leaves = self._forest.apply(Z)
        return [self._marks(leaves, self._gains[each]) for each in strengths]

    def own(self, strength: int) -> Array:
        return np.asarray(self.right @ self._gains[strength])

    def _marks(self, leaves: Array, values: Array) -> Any:
        nodes = self._homes[leaves + self._first[:-1]]
        return _scatter(values[nodes], nodes, self._first[-1])


def _homes(tree: Any, size: int) -> Array:
    """For each node, the highest one above it with too few rows for two such leaves; or itself."""
    homes, counts = np.arange(tree.node_count), tree.n_node_samples
    level = homes[:1]
    while len(level := level[tree.children_left[level] >= 0]):
        children = np.stack([tree.children_left[level], tree.children_right[level]])
        merged = (homes[level] != level) | (counts[level] < 2 * size)
        homes[children] = np.where(merged, homes[level], children)
        level = children.ravel()
    return homes


def _scatter(values: Array, columns: Array, width: int) -> Any:
    starts = np.arange(0, values.size + 1, values.shape[1])
    parts = (
        values.ravel().astype(np.float32),
        columns.ravel().astype(np.int32),
        starts.astype(np.int32),
    )
    return sparse.csr_array(parts, (len(values), width))


def _scaled(factors: Array, Z: Any) -> Any:
    factors = factors.astype(np.float32)
    return sparse.csr_array(Z.multiply(factors)) if sparse.issparse(Z) else Z * factors


def _steps(landmarks: Array, importance: Array) -> Lens:
    """Whether each column is past each of its quantiles, which is all that a tree can see."""
    levels = np.arange(1, _CUTS + 1) / (_CUTS + 1)
    columns = np.flatnonzero(importance >= min(_MATTERS, importance.max()))
    cuts = [np.unique(np.quantile(landmarks[:, at], levels, method="lower")) for at in columns]
    counts = np.array([len(each) for each in cuts])
    factors = np.sqrt(np.sqrt(importance[columns]) / counts).repeat(counts).astype(np.float32)
    return lambda Z: (Z[:, columns.repeat(counts)] > np.concatenate(cuts)) * factors


def smoothers(Z: Any, outputs: Array, share: Array, precisions: list[Array]) -> Iterator[Smoother]:
    """For rows that are in a subset with the chances ``share``, and a model's mean ``outputs``."""
    (n, d), present = Z.shape, np.flatnonzero(share)
    count = min(int(np.clip(_VALUES // n, _FEWEST_LANDMARKS, _MOST_LANDMARKS)), len(present))
    odds = (precisions[-1] + 0.1 * precisions[0])[present]  # a classifier's boundary needs most
    landmarks = Z[np.random.default_rng(0).choice(present, count, False, odds / odds.sum())]
    spread = StandardScaler(with_mean=False).fit(Z).scale_
    forest = ExtraTreesRegressor(
        _TREES,
        min_samples_leaf=min(_LEAF_SIZES),
        max_features=min(d, max(_TRIED_COLUMNS, int(d**0.5))),
        random_state=0,
    ).fit(Z, outputs if outputs.shape[1] > 1 else outputs[:, 0])
    importance = forest.feature_importances_
    solver = "lsqr" if sparse.issparse(Z) else "cholesky"
    standard = _scaled(1 / spread, Z).astype(np.float64)
    slopes = ridge_regression(standard, outputs, 0.1, solver=solver, tol=1e-2).reshape(-1, d)
    del standard

    plain, steps = (
        partial(_scaled, np.ones(d)),
        None if sparse.issparse(Z) else _steps(landmarks, importance),
    )
    kernels: list[tuple[Lens | None, float | None]] = [
        (plain, None),
        (plain, 1.0),
        (partial(_scaled, np.sqrt(np.linalg.norm(slopes, axis=0)) / spread), None),  # sparse models
        (partial(_scaled, importance**0.25 / spread), 1.0),  # models that scale their columns
        (steps, None),  # sums of stumps
        (steps, 0.5),
    ]
    for lens, width in kernels:
        if lens is not None:
            yield KernelRegression(Z, landmarks, lens, width, precisions)
    yield Neighbours(Z, share)
    leaves = forest.apply(Z)
    for size in _LEAF_SIZES:
        yield SharedLeaves(forest, leaves, size, precisions)
