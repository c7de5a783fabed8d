"""The arguments of one ``fit``, checked, and the columns that retraining must report."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.utils import _safe_indexing, indexable

from memorable.datamodel.storage.fingerprint import fingerprint
from memorable.datamodel.subsets import Units, Use, uniforms
from memorable.devices import Array
from memorable.fit.groups import Groups
from memorable.rows import count_rows, in_row_order, is_ragged, like_training, row_index
from memorable.samples import Samples, as_rows, with_targets
from memorable.validation import check_no_missing_targets, check_sample_weight, encode_labels

#: Without ``X_query``, at most this many training rows are queries.
MOST_DEFAULT_QUERIES = 1000


@dataclass(frozen=True)
class Queries:
    """The rows whose outputs are recorded: the m queries, then candidates for their own sake."""

    #: Tables as the wrapped estimator takes them, each with its labels or ``None``.
    blocks: list[tuple[Any, Any]]
    #: m
    count: int
    #: Positions of the queries in the training data, unless they came from ``X_query``.
    indices: Array | None
    #: For each recorded row, the candidate or the group of candidates that it is in, or -1.
    own: Array
    #: For each candidate, the recorded row that gives its self-influence, if that is wanted.
    selves: Array | None
    #: For each block, where its rows are in the training data, unless they came from ``X_query``.
    positions: list[Array | None]


@dataclass(frozen=True)
class Problem:
    """The data, in the form that the caller gave it."""

    X: Any
    y: Any
    sample_weight: Array | None
    units: Units
    X_query: Any
    y_query: Any
    #: The other arguments of the estimator's ``fit``.
    params: dict[str, Any]

    @classmethod
    def checked(
        cls,
        X: Any,
        y: Any,
        sample_weight: Any,
        candidates: Any,
        groups: Any,
        X_query: Any,
        y_query: Any,
        params: dict[str, Any],
    ) -> "Problem":
        """Check what does not depend on the wrapped estimator."""
        (X, y), X_query = with_targets(X, y), as_rows(X_query)
        if y is None:
            raise ValueError("LocalDatamodel requires y to be passed, but the target y is None.")
        X, y = indexable(X, y)
        check_no_missing_targets(y)
        n_rows = count_rows(X)
        if not n_rows:
            raise ValueError("X has no rows.")
        if sample_weight is not None:
            sample_weight = check_sample_weight(sample_weight, n_rows)
        if X_query is not None:
            _check_query_shape(X, X_query, y_query)
            X_query, y_query = indexable(like_training(X_query, X), y_query)
            check_no_missing_targets(y_query)
        elif y_query is not None:
            raise ValueError("y_query needs X_query; the default queries carry their own y.")
        index = row_index(y) if row_index(X) is None else row_index(X)  # a Pipeline keeps y's
        units = Units(_check_candidates(in_row_order(candidates, index, "candidates"), n_rows))
        if groups is not None:
            units = Units.grouped(units.rows, Groups.read(groups, n_rows, index))
        return cls(X, y, sample_weight, units, X_query, y_query, params)

    @property
    def candidates(self) -> Array:
        """Sorted positions of the candidate rows."""
        return self.units.rows

    def check_query_targets(self, output: str, classifies: bool) -> None:
        """Require labels that the output can use."""
        if classifies and self.y_query is not None:
            encode_labels(self.y_query, np.unique(np.asarray(self.y)))
        if output == "loss" and not classifies and self.X_query is not None:
            if self.y_query is None:
                raise ValueError("output='loss' needs y_query for a regressor.")
            if not np.isfinite(np.asarray(self.y_query, dtype=float)).all():
                raise ValueError("y_query contains NaN or infinity.")

    def rows(self, positions: Array) -> tuple[Any, Any]:
        """``X`` and ``y`` at these positions."""
        return _safe_indexing(self.X, positions), _safe_indexing(self.y, positions)

    def queries(self, seed: int, self_influence: bool) -> Queries:
        """Choose the rows to record."""
        n_rows, n_candidates = count_rows(self.X), len(self.candidates)
        selves, indices = np.full(n_candidates, -1), None
        if self.X_query is None:
            order = np.argsort(uniforms((seed, Use.QUERIES), 0, n_rows), kind="stable")
            indices = np.sort(order[:MOST_DEFAULT_QUERIES])
            position = np.full(n_rows, -1)
            position[self.candidates] = np.arange(n_candidates)
            blocks, own = [self.rows(indices)], position[indices]
            selves[own[own >= 0]] = np.flatnonzero(own >= 0)
        else:
            keys = _row_keys(_safe_indexing(self.X, self.candidates))
            known = {key: number for number, key in enumerate(keys)}
            own = np.array([known.get(key, -1) for key in _row_keys(self.X_query)])
            blocks = [(self.X_query, self.y_query)]
        count, missing = len(own), np.flatnonzero(selves < 0)
        own = np.where(own >= 0, self.units.members[own], -1)
        self_influence = self_influence and self.units.groups is None
        positions = [indices]
        if self_influence and len(missing):
            positions.append(self.candidates[missing])
            selves[missing] = count + np.arange(len(missing))
            blocks.append(self.rows(self.candidates[missing]))
            own = np.concatenate([own, missing])
        return Queries(blocks, count, indices, own, selves if self_influence else None, positions)


def _check_candidates(candidates: Any, n_rows: int) -> Array:
    if candidates is None:
        return np.arange(n_rows)
    mask = np.asarray(candidates)
    if mask.dtype == object and all(isinstance(each, bool | np.bool_) for each in mask.flat):
        mask = mask.astype(bool)
    if mask.dtype != bool:
        raise ValueError(
            f"candidates must be a boolean mask over the rows; got {mask.dtype} values. Indices "
            "are refused because cross-validation would not remap them: use "
            "np.isin(np.arange(len(y)), indices)."
        )
    if mask.shape != (n_rows,):
        raise ValueError(f"candidates has shape {mask.shape}, but there are {n_rows} rows.")
    if not mask.any():
        raise ValueError("candidates is all False; at least one row must be a candidate.")
    return np.flatnonzero(mask)


def _check_query_shape(X: Any, X_query: Any, y_query: Any) -> None:
    if np.isscalar(X_query) or not count_rows(X_query):
        raise ValueError("X_query must hold at least one row.")
    shape, expected = (np.shape(rows[:1] if type(rows) is list else rows) for rows in (X_query, X))
    alike = shape[1:] == expected[1:] or (len(shape) == len(expected) and is_ragged(X))
    if not (alike or isinstance(X, Samples) or isinstance(X_query, Samples)):
        raise ValueError(
            f"Each row of X_query has shape {shape[1:]}, but those of X have {expected[1:]}. Give "
            "a single query as a table of one row. As the last step of a Pipeline, name X_query "
            "in transform_input."
        )
    if y_query is not None and np.shape(y_query)[:1] != (count_rows(X_query),):
        raise ValueError(
            f"y_query has shape {np.shape(y_query)}, but there are {count_rows(X_query)} queries."
        )


def _row_keys(X: Any) -> list[int]:
    """A hash of each row's values."""
    if isinstance(X, Samples):
        return [hash(fingerprint(row)) for row in X.inputs()]
    if sparse.issparse(X):
        X = sparse.csr_matrix(X, dtype=np.float64).sorted_indices()
        parts = (np.split(part, X.indptr[1:-1]) for part in (X.indices.astype(np.int64), X.data))
        return [hash(at.tobytes() + values.tobytes()) for at, values in zip(*parts, strict=True)]
    rows = np.asarray(X, dtype=object if isinstance(X, list) else None)
    if rows.dtype.kind in "biuf":
        return [hash(row.astype(np.float64).tobytes()) for row in rows]
    return [hash(repr(row)) for row in rows.tolist()]
