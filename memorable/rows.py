"""Rows, whatever holds them, and the user's selections of them."""

import copy
import warnings
from collections.abc import Mapping, Sequence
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
    """The length of any table, or of the entries of a dict."""
    if isinstance(X, Mapping) and not sparse.issparse(X):
        return count_rows(next(iter(X.values()), ()))
    if hasattr(X, "shape"):
        return int(X.shape[0])
    return len(X if hasattr(X, "__len__") else np.asarray(X))


def plain_column(values: Any) -> Any:
    """A pandas array or Index that Arrow holds, in NumPy; scikit-learn cannot take its rows.

    ``df["label"].values`` is one, if the labels are strings. Anything else is left as it is.
    """
    storage = str(getattr(getattr(values, "dtype", None), "storage", ""))
    return np.asarray(values) if "pyarrow" in storage and row_index(values) is None else values


def is_ragged(rows: Any) -> bool:
    """Whether these are lists of unequal length, such as the tokens of some texts."""
    if not isinstance(rows, list | tuple):
        return False
    return len({len(row) for row in rows if isinstance(row, list | tuple) or np.ndim(row)}) > 1


def join_rows(parts: Sequence[Matrix]) -> Matrix:
    """A copy of these rows, one part after another; sparse if any part is."""
    for part in parts:
        if hasattr(part, "join"):  # not an array; it may join arrays too
            return part[:0].join(parts) if part is not parts[0] else part.join(parts[1:])
    if any(sparse.issparse(part) for part in parts):
        return sparse.vstack([sparse.csr_array(part) for part in parts], format="csr")
    return np.concatenate(parts)


def own_copy(X: Any) -> Any:
    """Rows that another library may write to, as a step with ``copy=False`` does."""
    if isinstance(X, list):
        return copy.deepcopy(X) if X and not isinstance(X[0], str) else list(X)
    return X.copy() if hasattr(X, "copy") else X


def like_training(X: Any, training: Any) -> Any:
    """A DataFrame of queries with the order of columns and the categories of the training rows.

    LightGBM and XGBoost read both by position.
    """
    names, own = (list(getattr(each, "columns", ())) for each in (X, training))
    if not (names and own) or len(set(own)) < len(own):
        return X
    if set(names) != set(own):
        strings = all(isinstance(name, str) for name in (*names, *own))
        if strings and len(names) == len(own):
            raise ValueError(f"The queries have columns {names}, and the training rows have {own}.")
        return X
    X = X if names == own else X[own]
    if hasattr(X, "iloc") and hasattr(training, "iloc"):
        for name, dtype in training.dtypes.items():
            if dtype == "category" and (X[name].isin(dtype.categories) | X[name].isna()).all():
                X = X.astype({name: object}).astype({name: dtype})
            elif dtype.kind == "f" and X[name].dtype == object:  # as a row of mixed types has them
                X = X.astype({name: dtype})
    return X


def row_index(X: Any) -> Any:
    """The index of a pandas object, and ``None`` for any other input."""
    return X.index if hasattr(X, "iloc") else None


def in_row_order(values: Any, index: Any, name: str) -> Any:
    """One value for each row. A pandas Series is matched to the rows' ``index``, never by position.

    Where the rows have no index, labels out of order could be positions or those of a shuffled
    table that a Pipeline turned into an array, so they are refused.
    """
    own = row_index(values)
    if own is None:
        return values
    import pandas as pd

    labels = pd.RangeIndex(len(own)) if index is None else index
    if own.equals(labels):
        return values
    if index is not None and own.is_unique and index.is_unique and len(own) == len(index):
        positions = own.get_indexer(labels)
        if (positions >= 0).all():
            return values.iloc[positions]
    known = "the model saw none" if index is None else "it differs, or has repeats"
    raise ValueError(
        f"{name} is a pandas Series whose index cannot be matched to that of the training rows: "
        f"{known}. If it is in the order of the rows, pass {name}.to_numpy()."
    )


def warn_of_other_order(X: Any, **by_position: Any) -> None:
    """Of any Series among these that has the index of ``X``, but not in its order."""
    index = row_index(X)
    for name, values in by_position.items():
        own = row_index(values)
        if index is None or own is None or len(own) != len(index) or own.equals(index):
            continue
        if own.is_unique and own.isin(index).all():
            warnings.warn(
                f"{name} has the index of X in another order. As in scikit-learn, it goes by "
                f"position. To match the indexes, pass {name}.loc[X.index].",
                UserWarning,
                stacklevel=3,
            )


def select_rows(rows: Any, n_rows: int, index: Any = None, name: str = "rows") -> Array:
    """Sorted, distinct row positions, from positions or a boolean mask.

    ``index`` is that of the rows, if they came in a DataFrame.
    """
    if hasattr(rows, "iloc"):
        rows = rows.infer_objects()
        if rows.ndim == 1 and rows.dtype.kind == "b":
            if rows.isna().any():
                raise ValueError(f"The mask {name} has missing values.")
            rows = in_row_order(rows, index, name).to_numpy(bool)
    elif hasattr(rows, "get_indexer") and index is not None and not _is_positions(index):
        rows = _positions_of(rows, index, name)
    chosen = np.atleast_1d(np.asarray(list(rows) if isinstance(rows, set) else rows))
    if chosen.dtype == bool:
        if chosen.shape != (n_rows,):
            raise ValueError(f"A mask of rows must have shape ({n_rows},); got {chosen.shape}.")
        return np.flatnonzero(chosen)
    if chosen.ndim != 1 or (chosen.size and chosen.dtype.kind not in "iu"):
        raise ValueError(
            f"{name} must be a list of integer positions or a boolean mask; got "
            f"{chosen.dtype} values of shape {chosen.shape}."
        )
    outside = chosen[(chosen < -n_rows) | (chosen >= n_rows)]
    if outside.size:
        raise ValueError(
            f"{name} {outside[:10].tolist()} are out of range for {n_rows} training rows. "
            "Give positions, not index labels."
        )
    return np.unique(chosen.astype(np.intp) % n_rows)


def _is_positions(index: Any) -> bool:
    return bool(np.array_equal(index, np.arange(len(index))))


def _positions_of(labels: Any, index: Any, name: str) -> Array:
    """A pandas Index holds labels, even where those are integers."""
    if not (index.is_unique and labels.isin(index).all()):
        raise ValueError(
            f"{name} is a pandas Index, whose labels do not each name one training row. If it "
            f"holds positions, pass {name}.to_numpy()."
        )
    return np.asarray(index.get_indexer(labels))
