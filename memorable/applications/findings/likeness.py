"""Rows that are too like another, or too unlike all: duplicates, leaks and outliers."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from sklearn.utils.extmath import row_norms

from memorable.applications.neighbours import nearest, without_itself
from memorable.copies import first_of_each, row_hashes
from memorable.devices import Array

_NEIGHBOURS = 10
# A near duplicate is within this share of the distance to the last of those neighbours. In
# banking77 that is a query with one more common word. In few dimensions the share is less, so that
# so many pairs in all are that near by chance.
_NEAR, _BY_CHANCE = 0.35, 0.1
# An outlier's mean distance to its neighbours is this many interquartile ranges over the upper
# quartile, which is Tukey's "far out". It is also at least the second number, without which 4% of a
# normal cloud in two dimensions would be outliers.
_FENCE, _LEAST_GAP = 3.0, 2.0
# In many dimensions all distances are alike, but angles are not. So a row that is further out than
# most is also an outlier if its cosine with its neighbours is under this share of the median one.
_UNRELATED = 1 / 3


@dataclass(frozen=True)
class Neighbourhoods:
    """The nearest neighbours of each distinct training row."""

    #: The distinct rows, in an order that does not depend on that of the data.
    points: Any
    #: The position of the first row at each of those points, and the point of each row.
    first: Array
    point_of: Array
    #: ``(points, k)``, nearest first.
    distances: Array
    found: Array

    @classmethod
    def of(cls, points: Any) -> Self:
        """Search among these rows."""
        _, first, point_of = np.unique(row_hashes(points), return_index=True, return_inverse=True)
        points = points[first]
        found = without_itself(*nearest(points, points, _NEIGHBOURS + 1), np.arange(len(first)))
        return cls(points, first, point_of, *found)

    def first_duplicates(self) -> Array:
        """For each row, the first row of its set of exact and near duplicates."""
        one, place = np.nonzero(self._near(self.distances))
        links = np.ones(len(one)), (one, self.found[one, place])
        graph = sparse.csr_matrix(links, shape=(len(self.first),) * 2)  # with 32-bit indices
        return first_of_each(connected_components(graph, directed=False)[1][self.point_of])

    def leaks(self, queries: Any) -> pd.DataFrame:
        """The test rows that duplicate a training row, each with the nearest such row."""
        if not queries.shape[0]:
            return pd.DataFrame({"test_row": 0, "row": 0, "distance": 0.0}, index=[])
        distances, found = nearest(self.points, queries, _NEIGHBOURS)
        gap = queries - self.points[found[:, 0]]  # the search's own distance is never quite 0
        distances[:, 0] = np.sqrt(_squares(gap))
        rows = np.flatnonzero(self._near(distances)[:, 0])
        columns = {"row": self.first[found[rows, 0]], "distance": distances[rows, 0]}
        return pd.DataFrame({"test_row": rows} | columns)

    def isolation(self) -> Array:
        """How far each row is from its neighbours, as a multiple of what makes an outlier."""
        if self.distances.shape[1] < _NEIGHBOURS:
            return np.zeros(len(self.point_of))
        apart = self.distances.mean(1)[self.point_of]
        low, middle, high = np.quantile(apart, [0.25, 0.5, 0.75])
        far = apart / max(high + _FENCE * (high - low), _LEAST_GAP)
        squares = _squares(self.points).clip(min=1e-12)
        own, others = squares[:, None], squares[self.found]
        cosines = (own + others - self.distances**2) / (2 * np.sqrt(own * others))
        related = cosines.mean(1)[self.point_of]
        unrelated = _UNRELATED * np.median(related) / related.clip(min=0.01)
        return np.asarray(np.maximum(far, unrelated * (apart > max(middle, 1))))

    def _near(self, distances: Array) -> Array:
        """Of rows that fill a ball in m dimensions, s^m lie within the share s of its radius."""
        if self.distances.shape[1] < _NEIGHBOURS:
            return np.asarray(distances == 0)
        half = _NEIGHBOURS // 2
        growth = np.log(self.distances[:, -1] / self.distances[:, half - 1].clip(min=1e-12))
        inverse_dimension = growth.mean() / (1 / np.arange(half, _NEIGHBOURS)).sum()
        # Neighbours in other categories make m seem large, but a row varies only in what it holds.
        held = np.max((self.points != 0).sum(1))
        inverse_dimension = max(inverse_dimension, 1 / max(held, 1))
        share = (_BY_CHANCE / (_NEIGHBOURS * len(self.first))) ** inverse_dimension
        return np.asarray(distances <= min(_NEAR, share) * distances[:, -1:])


def _squares(points: Any) -> Array:
    """The squared length of each point."""
    return np.asarray(row_norms(points, squared=True), float)
