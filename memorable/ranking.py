"""Picking the rows with the most extreme scores."""

import numpy as np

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
