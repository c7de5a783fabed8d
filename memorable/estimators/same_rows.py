"""Whether a table holds the rows that a model was fitted on, whatever the scale of a column."""

import operator
from typing import Any

import numpy as np
import torch
from scipy import sparse

from memorable.devices import Array
from memorable.memory import chunks
from memorable.rows import Matrix
from memorable.samples import Batch, Samples, same_batch

# Rows that were saved, or transformed again, may differ by this share of a column's range.
_OF_RANGE = 1e-4
# A transformer may give columns of nothing but rounding error, as PCA does past the rank.
_ROUNDINGS, _MOST_NOISE = 100, 1e-6


def same_rows(own: Matrix, given: Matrix, positions: Array, *, transformed: bool) -> bool:
    """Whether ``given[positions]`` is ``own``, up to rounding."""
    gap, low, high = np.array(0.0), np.array(np.inf), np.array(-np.inf)
    for part in chunks(own.shape[0], own.size // own.shape[0]):
        ours = own[part].astype(float)
        gap = np.maximum(gap, _by_column(abs(ours - given[positions[part]])))
        low, high = np.minimum(low, -_by_column(-ours)), np.maximum(high, _by_column(ours))
    epsilon = np.finfo(own.dtype if own.dtype.kind == "f" else float).eps
    size = np.maximum(high, -low)
    allowed = _OF_RANGE * (high - low) + _ROUNDINGS * np.finfo(float).eps * size
    if transformed:
        allowed += min(_ROUNDINGS * epsilon * (high - low).max(), _MOST_NOISE)
    return bool((gap <= allowed).all())


def same_samples(own: Any, given: Any) -> bool:
    """The same, where either is a dataset. One that is the very same need not be read."""
    if isinstance(own, Samples) and isinstance(given, Samples):
        sources = map(operator.is_, own.sources, given.sources)
        if all(sources) and np.array_equal(own.places, given.places):
            return True

    def batch(rows: Any) -> Batch:
        return rows.load() if isinstance(rows, Samples) else torch.tensor(rows)

    return all(same_batch(batch(own[x]), batch(given[x])) for x in chunks(len(own), 1, 256))


def _by_column(values: Matrix) -> Array:
    most = values.max(0)
    return np.ravel(most.toarray() if sparse.issparse(most) else most)
