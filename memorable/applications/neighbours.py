"""Nearest neighbours, at a cost that is linear in the rows."""

from typing import Any

import numpy as np
from sklearn.cluster import MiniBatchKMeans
from sklearn.decomposition import TruncatedSVD
from sklearn.neighbors import NearestNeighbors
from tqdm.auto import tqdm

from memorable.devices import Array

# Up to this many rows, the search is exact.
_EXACT = 10_000
# Beyond that, the rows are clustered into cells of about this size. A query looks in so many of the
# nearest cells, which are found along so many principal directions.
_CELL, _PROBES, _DIRECTIONS = 500, 12, 32


def nearest(points: Any, queries: Any, k: int) -> tuple[Array, Array]:
    """The Euclidean distances and positions ``(m, k)`` of each query's nearest points, in order."""
    k = min(k, points.shape[0])
    if points.shape[0] <= _EXACT:
        return _search(points, queries, k)
    cells, probed = _cells(points, queries)
    distances, found = np.full((len(probed), k), np.inf), np.zeros((len(probed), k), np.intp)
    for cell in tqdm(np.unique(probed), "Comparing rows", unit="cell", delay=2, leave=False):
        members, asking = np.flatnonzero(cells == cell), np.flatnonzero((probed == cell).any(1))
        more, at = _search(points[members], queries[asking], min(k, len(members)))
        more, at = np.c_[distances[asking], more], np.c_[found[asking], members[at]]
        best = np.argsort(more, axis=1, kind="stable")[:, :k]
        distances[asking], found[asking] = (np.take_along_axis(x, best, 1) for x in (more, at))
    return distances, found


def without_itself(distances: Array, found: Array, own: Array) -> tuple[Array, Array]:
    """One neighbour fewer: query i loses point ``own[i]``, or else its furthest."""
    others = np.argsort(found == own[:, None], axis=1, kind="stable")[:, :-1]
    return np.take_along_axis(distances, others, 1), np.take_along_axis(found, others, 1)


def _search(points: Any, queries: Any, k: int) -> tuple[Array, Array]:
    distances, found = NearestNeighbors(n_neighbors=k).fit(points).kneighbors(queries)
    return distances, found


def _cells(points: Any, queries: Any) -> tuple[Array, Array]:
    """The cell of each point, and the cells ``(m, probes)`` in which each query looks."""
    n_points, width = points.shape
    if width > _DIRECTIONS:
        sample = points[:: n_points // _EXACT]
        directions = TruncatedSVD(_DIRECTIONS, n_iter=2, random_state=0).fit(sample)
        points, queries = directions.transform(points), directions.transform(queries)
    clusters = MiniBatchKMeans(max(1, n_points // _CELL), n_init=1, random_state=0).fit(points)
    used = np.unique(clusters.labels_)
    probed = _search(clusters.cluster_centers_[used], queries, min(_PROBES, len(used)))[1]
    return clusters.labels_, used[probed]
