"""Rows, whatever holds them, and the user's selections of them."""

from collections.abc import Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np
from scipy import sparse

from memorable.devices import Array


class Rows(Protocol):
    """Validated rows on the host. The shared core only counts them, and takes some of them."""

    @property
    def shape(self) -> tuple[int, ...]:
        """The number of rows comes first."""

    def __getitem__(self, rows: slice | Array, /) -> "Rows":
        """The rows in a slice, or at integer positions."""


#: Rows that are known to be a NumPy array or a SciPy CSR matrix.
Matrix: TypeAlias = Any


def count_rows(X: Any) -> int:
    """The length of any table."""
    return int(X.shape[0] if hasattr(X, "shape") else len(X))


def join_rows(parts: Sequence[Matrix]) -> Matrix:
    """A copy of these rows, one part after another; sparse if any part is."""
    if any(sparse.issparse(part) for part in parts):
        return sparse.vstack([sparse.csr_array(part) for part in parts], format="csr")
    return np.concatenate(parts)


def row_index(X: Any) -> Any:
    """The index of a pandas object, and ``None`` for any other input."""
    return X.index if hasattr(X, "iloc") else None


def select_rows(rows: Any, n_rows: int) -> Array:
    """Sorted, distinct row positions, from positions or a boolean mask."""
    chosen = np.atleast_1d(np.asarray(list(rows) if isinstance(rows, set) else rows))
    if chosen.dtype == bool:
        if chosen.shape != (n_rows,):
            raise ValueError(f"A mask of rows must have shape ({n_rows},); got {chosen.shape}.")
        return np.flatnonzero(chosen)
    if chosen.ndim != 1 or (chosen.size and chosen.dtype.kind not in "iu"):
        raise ValueError(
            "rows must be a list of integer positions or a boolean mask; got "
            f"{chosen.dtype} values of shape {chosen.shape}."
        )
    outside = chosen[(chosen < -n_rows) | (chosen >= n_rows)]
    if outside.size:
        raise ValueError(
            f"rows {outside[:10].tolist()} are out of range for {n_rows} training rows. "
            "Give positions, not index labels."
        )
    return np.unique(chosen.astype(np.intp) % n_rows)
