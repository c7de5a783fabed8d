"""Picking the rows with the most extreme scores."""

import numpy as np
from scipy.stats import rankdata

from memorable.devices import Array


def top_rows(scores: Array, k: int, groups: Array | None = None) -> Array:
    """The positions of the ``k`` highest scores, or of ``k`` in each group; highest first.

    Ties keep their order, and NaN comes last.
    """
    order = np.argsort(-scores, kind="stable")
    if groups is None:
        return order[:k]
    keep = np.zeros(len(order), dtype=bool)
    for group in np.unique(groups):
        keep[np.flatnonzero(groups[order] == group)[:k]] = True
    return order[keep]


def moved_columns(retrained: Array) -> Array:
    """The columns that differ between subsets by more than rounding, if there are enough."""
    if len(retrained) < 3:
        return np.zeros(retrained.shape[1], dtype=bool)
    return np.asarray(np.ptp(retrained, axis=0) > 1e-12 * np.abs(retrained).max(0))


def mean_rank_correlation(predicted: Array, retrained: Array) -> float:
    """The LDS of ``(subsets, columns)``. Outputs that retraining never moves do not count."""
    moved = moved_columns(retrained)
    if not moved.any():
        return np.nan
    a, b = (rankdata(x[:, moved], axis=0) - (len(x) + 1) / 2 for x in (predicted, retrained))
    size = np.sqrt((a**2).sum(0) * (b**2).sum(0))
    return float(((a * b).sum(0) / np.where(size > 0, size, 1)).mean())
