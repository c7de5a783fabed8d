"""Whatever a model takes as its rows, as a matrix in which distances mean something."""

from typing import Any

import numpy as np
from scipy import sparse
from sklearn.compose import ColumnTransformer
from sklearn.feature_extraction.text import HashingVectorizer, TfidfTransformer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

from memorable.devices import Array

# A column with more values than this is free text, if it has spaces. Its words get so many columns.
_CATEGORIES, _WORDS = 64, 2**12


class Encoder:
    """Numbers keep their scales; categories, words and empty cells get columns of their own."""

    def __init__(self, X: Any) -> None:
        self._numeric: Array | None = None
        numbers, others = self._split(X)
        self._others = None
        if others.shape[1]:
            parts = [(str(at), *_encoding(column, at)) for at, column in enumerate(others.T)]
            self._others = ColumnTransformer(parts).fit(others)
        if sparse.issparse(numbers):
            self._unit = float(np.abs(_finite(numbers.data)).max(initial=0)) or 1.0
            return
        known = np.isfinite(numbers)
        self._gaps = np.flatnonzero(~known.all(0))
        self._centre = _finite(numbers).sum(0) / known.sum(0).clip(1)
        spreads = _finite(numbers - self._centre).std(0)
        self._unit = float(spreads.max(initial=0)) or 1.0

    def __call__(self, X: Any) -> Any:
        """float32, and sparse if the rows are, or hold text."""
        numbers, others = self._split(X)
        if sparse.issparse(numbers):
            numbers.data = _finite(numbers.data) / self._unit
            return _as_csr(numbers)
        parts: list[Any] = [
            _finite(numbers - self._centre) / self._unit,
            ~np.isfinite(numbers[:, self._gaps]),
            *([] if self._others is None else [self._others.transform(others)]),
        ]
        if sparse.issparse(parts[-1]) and parts[-1].shape[1] >= _WORDS:
            return _as_csr(sparse.hstack([sparse.csr_array(each, dtype=float) for each in parts]))
        dense = (each.toarray() if sparse.issparse(each) else each for each in parts)
        return np.hstack([each.astype(np.float32) for each in dense])

    def _split(self, X: Any) -> tuple[Any, Array]:
        """The numbers in float64, and all the other columns as text."""
        import pandas as pd

        if sparse.issparse(X):
            return sparse.csr_array(X, dtype=np.float64, copy=True), np.empty((X.shape[0], 0))
        if not hasattr(X, "iloc"):
            X = np.asarray(X, dtype=object if isinstance(X, list | tuple) else None)
            X = X.reshape(len(X), -1)
        table = pd.DataFrame(X).infer_objects()
        if self._numeric is None:
            self._numeric = np.array([each.kind in "biufmM" for each in table.dtypes])
        numbers = table.iloc[:, self._numeric].apply(pd.to_numeric, errors="coerce")
        others = table.iloc[:, ~self._numeric].astype(object)
        return (
            numbers.to_numpy(np.float64, na_value=np.nan),
            others.where(others.notna(), "").map(str).to_numpy(object),
        )


def _encoding(column: Array, at: int) -> tuple[Any, Any]:
    values = set(column)
    if len(values) > _CATEGORIES and any(" " in each for each in values):
        words = HashingVectorizer(n_features=_WORDS, alternate_sign=False, norm=None)
        return make_pipeline(words, TfidfTransformer()), at
    return OneHotEncoder(handle_unknown="ignore", max_categories=_CATEGORIES), [at]


def _finite(values: Array) -> Array:
    return np.nan_to_num(values, posinf=0, neginf=0)


def _as_csr(X: Any) -> Any:
    """With the 32-bit indices that scikit-learn's trees need."""
    X = sparse.csr_array(X, dtype=np.float32)
    return sparse.csr_array(
        (X.data, X.indices.astype(np.int32), X.indptr.astype(np.int32)), X.shape
    )
