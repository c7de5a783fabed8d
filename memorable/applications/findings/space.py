"""Rows as points, so that the distance between two says how unlike they are.

It is made from the rows as the user gave them, and depends on neither the model nor the units.
"""

from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.preprocessing import OneHotEncoder, normalize

from memorable.applications.findings.cells import (
    as_strings,
    columns_of,
    holds_numbers,
    holds_text,
)
from memorable.copies import row_hashes
from memorable.devices import Array

# Points of up to this many coordinates are searched faster as a dense array.
_WIDEST_DENSE = 300
# Among fewer rows, whole numbers may all differ by chance.
_FEWEST_IDS = 50
# Such a column is kept if, without it, so many others would equal a row by chance. It may then be a
# day or a year, and all that tells the rows apart.
_MOST_TWINS = 2


def as_points(cells: Any) -> Any:
    """A float32 array or CSR matrix. A different category, or a usual step in a number, is 1."""
    if sparse.issparse(cells):
        return _directions_and_sizes(cells.astype(np.float32))
    if isinstance(cells, pd.DataFrame):
        columns = columns_of(cells)
        ids = [holds_numbers(x) and _numbers_the_rows(_floats(x)) for x in columns]
        blocks = list(map(_coordinates, columns))
    else:
        flat = cells.reshape(len(cells), -1).T
        ids = [_numbers_the_rows(column.astype(float)) for column in flat]
        blocks = [_numbers(column.astype(float)) for column in flat]
    rest = [block for block, skip in zip(blocks, ids, strict=True) if not skip]
    if any(ids) and _twins_by_chance(rest, len(cells)) > _MOST_TWINS:
        rest = blocks
    return _stacked(rest, len(cells))


def _twins_by_chance(blocks: list[Any], n_rows: int) -> float:
    """How many others would equal a row, if these columns were independent."""
    twins = float(n_rows)
    for block in (block for block in blocks if block is not None):
        counts = np.unique(row_hashes(block), return_counts=True)[1]
        twins *= int(counts @ (counts - 1)) / (n_rows * (n_rows - 1))
    return twins


def _directions_and_sizes(counts: Any) -> Any:
    """Rows of length 1, as suits counts of words, and a last column for how long they were."""
    lengths = sparse.linalg.norm(counts, axis=1)
    sizes = np.log(lengths, where=lengths > 0, out=np.zeros(len(lengths)))
    sizes = np.where(lengths > 0, sizes - np.median(sizes), 0).round(5)[:, None] / 2
    return sparse.hstack([normalize(counts), sparse.csr_array(sizes)], "csr", np.float32)


def _floats(column: pd.Series) -> Array:
    return np.asarray(column.to_numpy(float, na_value=np.nan))


def _stacked(blocks: list[Any], n_rows: int) -> Any:
    blocks = [block for block in blocks if block is not None] or [np.zeros((n_rows, 1))]
    if sum(block.shape[1] for block in blocks if sparse.issparse(block)) > _WIDEST_DENSE:
        return sparse.hstack(list(map(sparse.csr_array, blocks)), format="csr", dtype=np.float32)
    return np.hstack([x.toarray() if sparse.issparse(x) else x for x in blocks], dtype=np.float32)


def _coordinates(column: pd.Series) -> Any:
    if column.dtype.kind in "mM":
        column = (column - column.min()).dt.total_seconds()
    if holds_numbers(column):
        return _numbers(_floats(column))
    if holds_text(column):
        with suppress(ValueError):  # it has no words
            words = TfidfVectorizer(sublinear_tf=True, token_pattern=r"\w+", dtype=np.float32)
            return words.fit_transform(as_strings(column))
    encoder = OneHotEncoder(dtype=np.float32)
    return encoder.fit_transform(pd.factorize(as_strings(column))[0][:, None]) * 0.5**0.5


def _numbers(values: Array) -> Array | None:
    """In units of the mean distance from the median, among the values that differ from it.

    A standard deviation would magnify a rare flag, or a pixel that is nearly always blank.
    """
    known = np.isfinite(values)
    if not known.any():
        return None
    values = np.where(known, values - np.median(values[known]), 0)
    if values.any():
        values /= abs(values[values != 0]).mean()
    return (values[:, None] if known.all() else np.c_[values, ~known]).astype(np.float32)


def _numbers_the_rows(values: Array) -> bool:
    """Whether these are IDs, which would hide every duplicate: all whole, different and close."""
    n = len(values)
    close = n >= _FEWEST_IDS and n - 1 <= np.ptp(values) <= 10 * n and not (values % 1).any()
    return bool(close and len(np.unique(values)) == n)
