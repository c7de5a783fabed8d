"""The user's rows in one of three forms: a DataFrame, an array of numbers, or a sparse matrix."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from memorable.samples import Samples, as_arrays

# A sparse matrix of up to this many columns is a table. A wider one is taken for counts of words.
_WIDEST_TABLE = 500


def as_cells(X: Any) -> Any:
    """Text becomes a DataFrame of one column. Images keep their axes."""
    if sparse.issparse(X):
        return X.toarray() if X.shape[1] <= _WIDEST_TABLE else sparse.csr_array(X)
    if isinstance(X, Samples):
        X = list(X.inputs()) if isinstance(next(X.inputs()), Mapping | str) else as_arrays(X)
    if hasattr(X, "hash_rows"):  # polars
        X = pd.DataFrame(X.to_dict(as_series=False))
    elif isinstance(X, list | tuple) and isinstance(X[0], Mapping):
        X = pd.DataFrame([_spread(row) for row in X])
    if hasattr(X, "iloc"):
        frame = X.to_frame("text" if X.name is None else X.name) if X.ndim == 1 else X
        return frame.reset_index(drop=True).infer_objects()
    values = np.asarray(X, dtype=object if isinstance(X, list | tuple) else None)
    if values.dtype.kind in "biuf":
        return values.reshape(-1, 1) if values.ndim == 1 else values
    if values.ndim > 2:
        return values.astype(float)
    frame = pd.DataFrame({"text": values} if values.ndim == 1 else values).infer_objects()
    return frame.to_numpy(float) if all(map(holds_numbers, columns_of(frame))) else frame


def _spread(row: Mapping[str, Any]) -> dict[str, Any]:
    """One cell for each number of a field; token ids become words."""
    cells: dict[str, Any] = {}
    for name, value in row.items():
        if (values := np.asarray(value)).ndim == 0:
            cells[name] = values.item()
        elif values.dtype.kind == "f":
            cells |= {f"{name}[{at}]": each for at, each in enumerate(values.ravel().tolist())}
        else:
            cells[name] = " ".join(map(str, values.ravel().tolist()))
    return cells


def columns_of(frame: pd.DataFrame) -> list[pd.Series]:
    """By position, since names may repeat."""
    return [frame.iloc[:, at] for at in range(frame.shape[1])]


def holds_numbers(column: pd.Series) -> bool:
    """Categories do not, even if they are named by numbers."""
    return bool(column.dtype.kind in "biuf")


def holds_text(column: pd.Series) -> bool:
    """Whether its values are sentences, and not the names of categories."""
    if column.dtype.kind != "O":
        return False
    values = pd.Series(as_strings(column).unique())
    words = values.str.count(r"\S+").median()
    return bool(words >= 2 and len(values) > 0.2 * len(column))


def as_strings(column: pd.Series) -> pd.Series:
    """Every kind of missing value is the empty string."""
    return column.astype(object).where(column.notna(), "").map(str).astype(object)


def joined(cells: Any, test: Any) -> Any:
    """The training rows and then the test rows, which must have the same columns."""
    if isinstance(cells, pd.DataFrame) and isinstance(test, pd.DataFrame):
        if cells.shape[1] == test.shape[1] and set(cells.columns) == set(test.columns):
            test = test if cells.columns.equals(test.columns) else test[cells.columns]
        elif not cells.shape[1] == test.shape[1] == 1:
            raise ValueError(f"X_test has columns {list(test)}, and X has {list(cells)}.")
    if cells.shape[1:] != test.shape[1:]:
        raise ValueError(f"X_test has rows of shape {test.shape[1:]}, and X of {cells.shape[1:]}.")
    if isinstance(cells, pd.DataFrame):
        test = pd.DataFrame(test).set_axis(cells.columns, axis=1).infer_objects()
        return pd.concat([cells, test], ignore_index=True).infer_objects()
    if sparse.issparse(cells) or sparse.issparse(test):
        return sparse.vstack([sparse.csr_array(cells), sparse.csr_array(test)], format="csr")
    return np.concatenate([cells, np.asarray(test)])
