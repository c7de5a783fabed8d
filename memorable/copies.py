"""Which rows are exact copies of each other, whatever holds them."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from scipy import sparse
from xxhash import xxh3_64_intdigest

from memorable.devices import Array
from memorable.samples import Samples

# More equal rows than this, or than this share of the rows, are a common value and not copies, as
# in a table of a few categories. A model that met none of them could not predict them.
_MOST_COPIES, _MOST_SHARE = 10, 0.05


def first_copies(X: Any) -> Array:
    """For each row, the position of the first row that equals it."""
    return first_of_each(row_hashes(X))


def first_of_each(values: Array) -> Array:
    """For each value, the position at which it first occurs."""
    _, first, inverse = np.unique(values, return_index=True, return_inverse=True)
    return np.asarray(first[inverse])


def without_common_values(first: Array) -> Array:
    """The same positions, where each row of a large set stands for itself."""
    large = np.bincount(first)[first] > min(_MOST_COPIES, _MOST_SHARE * len(first))
    return np.where(large, np.arange(len(first)), first)


def row_hashes(X: Any) -> Array:
    """64 bits for each row."""
    import pandas as pd

    rows: Iterable[bytes]
    if sparse.issparse(X):
        X = sparse.csr_array(X, dtype=np.float64, copy=True)
        X.sum_duplicates()
        X.eliminate_zeros()
        parts = map(slice, X.indptr[:-1], X.indptr[1:])
        rows = (X.indices[at].tobytes() + X.data[at].tobytes() for at in parts)
    elif hasattr(X, "hash_rows"):  # polars
        return np.asarray(X.hash_rows())
    elif hasattr(X, "iloc"):
        try:
            return np.asarray(pd.util.hash_pandas_object(X, index=False))
        except (TypeError, ValueError):  # cells that hold lists
            rows = map(_as_bytes, X.to_numpy())
    else:
        rows = map(_as_bytes, X.inputs() if isinstance(X, Samples) else _by_row(X))
    return np.fromiter(map(xxh3_64_intdigest, rows), np.uint64)


def _by_row(X: Any) -> Any:
    return X if isinstance(X, list | tuple) else np.asarray(X)


def _as_bytes(value: Any) -> bytes:
    if isinstance(value, Mapping):
        return _as_bytes([[name, value[name]] for name in sorted(value, key=str)])
    if hasattr(value, "detach"):  # a tensor, on any device
        value = value.detach().cpu().double()
    if hasattr(value, "__array__") or hasattr(value, "__array_interface__"):
        value = np.asarray(value)
        if value.dtype.kind in "biuf":
            return bytes((value + 0).tobytes())  # which turns -0.0 into 0.0
        value = value.tolist()
    if isinstance(value, list | tuple):
        return b"\0,".join(map(_as_bytes, value))
    return repr(value).encode(errors="replace")
