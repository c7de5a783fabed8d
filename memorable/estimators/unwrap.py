"""The model that a job works on, found inside whatever the user passed."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.exceptions import NotFittedError
from sklearn.frozen import FrozenEstimator
from sklearn.utils.validation import check_is_fitted

from memorable.devices import Array
from memorable.estimators.base import MemorableModel
from memorable.estimators.clones import fit_clone
from memorable.estimators.delegation import inner
from memorable.estimators.pipelines import (
    is_sampler,
    is_search,
    last_step,
    leading_steps,
    transform,
)
from memorable.estimators.same_rows import same_rows
from memorable.fit import Fit
from memorable.fit.diagnostics import as_table
from memorable.fit.groups import Groups
from memorable.rows import Rows, count_rows, row_index


@dataclass(frozen=True)
class Subject:
    """A fitted model, the steps in front of it, and where its rows are in the user's table."""

    model: MemorableModel
    steps: list[Any]
    #: For each of the model's rows, its position in the user's table.
    positions: Array
    #: The index of the user's DataFrame, if it is known.
    index: Any
    #: The rows of the user's table, if that is known: a sampler may have dropped the last ones.
    n_given: int | None

    @property
    def fit(self) -> Fit:
        """The model as a value."""
        return self.model._fit

    @property
    def present(self) -> Array:
        """The model's rows that have weight, and so can be removed."""
        return np.flatnonzero(self.fit.weight > 0)

    def classes(self) -> list[Array]:
        """The rows of ``present`` in each class; a regressor's are all in one."""
        codes, rows = self.fit.data.codes, self.present
        if codes is None:
            return [rows]
        return [rows[codes[rows] == code] for code in range(len(self.model.classes_))]

    def groups(self, groups: Any) -> Groups:
        """The groups of the model's rows, from a label for each row of the user's table."""
        if self.n_given is None:
            raise ValueError("groups need X, when a sampler has dropped rows.")
        return Groups.read(groups, self.n_given, self.index).among(self.positions)

    def transform(self, X: Any) -> Any:
        """Queries as the model takes them."""
        return transform(self.steps, X)

    def rows(self, X: Any) -> Rows:
        """Queries as the fit takes them."""
        return self.check(self.transform(X))

    def check(self, X: Any) -> Rows:
        """The same, for queries that have been through the steps."""
        return self.model._check_queries(X)

    def one_query(self, query: Any) -> Any:
        """A single query, given with or without its row axis, as the model takes it."""
        first = self.steps[0] if self.steps else self.model
        if isinstance(query, str):
            query = [query]
        elif hasattr(query, "iloc") and query.ndim == 1 and hasattr(first, "n_features_in_"):
            unknown = dict.fromkeys(query.index[query.isna()], object)  # NaN may be missing text
            query = query.to_frame().T.infer_objects().astype(unknown)
        elif sparse.issparse(query):
            query = query.reshape(1, -1) if query.ndim == 1 else query
        elif not hasattr(query, "columns"):
            shape = np.shape(query)
            if not shape:
                raise ValueError(f"query must be a row of features; got {query!r}.")
            flat = shape == (getattr(first, "n_features_in_", None),)
            if flat or (not self.steps and shape == self.fit.data.X.shape[1:]):
                query = [query] if isinstance(query, list) else np.asarray(query)[None]
        if count_rows(query) != 1:
            raise ValueError(f"query must be one row; got shape {np.shape(query)}.")
        return self.transform(query)

    def _check_same_rows(self, X: Any, y: Any, *, resampled: bool) -> None:
        n_rows, mismatch = len(self.positions), None
        for name, given in (("X", X), ("y", y)):
            size = n_rows if given is None else count_rows(given)
            if given is not None and (
                size <= self.positions.max() if resampled else size != n_rows
            ):
                mismatch = f"{name} has {size:,} rows, and the model has {n_rows:,}"
        if mismatch is None and y is not None and not self._has_targets(y):
            mismatch = "y differs"
        # A step may treat its training rows specially, as TargetEncoder does. Then y must vouch.
        vouched = y is not None and bool(self.steps)
        if mismatch is None and X is not None and not vouched and not self._has_rows(X):
            hint = " (if a step cross-fits, as TargetEncoder does, pass y too)"
            mismatch = f"X differs{hint if self.steps else ''}"
        if mismatch is not None:
            raise ValueError(
                f"These are not the rows that the estimator was fitted on: {mismatch}. Pass its "
                "training rows in their order, or an unfitted estimator to fit on these."
            )

    def _has_targets(self, y: Any) -> bool:
        given, own = np.asarray(y)[self.positions], self.fit.data.y
        if self.fit.data.codes is None:
            given = given.astype(float)
        return given.size == own.size and bool((given.reshape(own.shape) == own).all())

    def _has_rows(self, X: Any) -> bool:
        return same_rows(self.fit.rows, self.rows(X), self.positions, transformed=bool(self.steps))


def unwrap(estimator: Any, X: Any = None, y: Any = None, weight: Any = None) -> Subject:
    """Look inside a fitted estimator, or fit a clone of an unfitted one.

    Every job, Display and datamodel gets its ``Fit`` from here.
    """
    final_model(estimator)
    given = is_fitted(estimator)
    if given and weight is not None:
        raise ValueError("The estimator is fitted already, so it cannot take sample_weight.")
    if not given and (X is None or y is None):
        raise NotFittedError("The estimator is not fitted. Fit it, or pass X and y.")
    fitted = estimator if given else fit_clone(estimator, X, y, weight)
    steps, model = _take_apart(fitted)
    model = final_model(model)  # a search may have swapped it
    samplers = [step for step in steps if is_sampler(step)]
    positions = _positions(samplers, len(model.leverage_))
    index = model._fit.data.index if X is None and not samplers else row_index(X)
    n_given = count_rows(X) if X is not None else None if samplers else len(positions)
    subject = Subject(model, steps, positions, index, n_given)
    if given or samplers:
        subject._check_same_rows(X, y, resampled=bool(samplers))
    return subject


def final_model(estimator: Any) -> MemorableModel:
    """The estimator of this package at the heart of ``estimator``, fitted or not."""
    model = _take_apart(estimator)[1]
    if not isinstance(model, MemorableModel):
        raise ValueError(
            "estimator must be a MemorableRidge, MemorableLogistic, MemorableGLM, MemorableGP or "
            f"MemorableNet, or a Pipeline or search that ends in one; got {model!r}."
        )
    return model


def is_fitted(estimator: Any) -> bool:
    """Whether the model at the end has been fitted."""
    try:
        check_is_fitted(_take_apart(estimator)[1])
    except NotFittedError:
        return False
    return True


def by_position(positions: Array, index: Any, columns: dict[str, Array]) -> Any:
    """A table about some rows: under their index labels, and with their positions as ``row``."""
    return as_table({"row": positions, **columns}, positions if index is None else index[positions])


def _take_apart(estimator: Any) -> tuple[list[Any], Any]:
    """The steps and the model inside any nesting of Pipelines, searches and wrappers."""
    steps, model = leading_steps(estimator), last_step(estimator)
    if isinstance(model, FrozenEstimator):
        wrapped = model.estimator
    elif hasattr(model, "predict_subset"):  # a LocalDatamodel
        wrapped = inner(model)
    elif is_search(model):
        if not model.refit:
            raise ValueError("A search needs refit=True, or it keeps no model to look at.")
        wrapped = getattr(model, "best_estimator_", model.estimator)
    else:
        return steps, model
    more, model = _take_apart(wrapped)
    return steps + more, model


def _positions(samplers: list[Any], n_rows: int) -> Array:
    """Follow the model's rows back through the samplers."""
    positions = np.arange(n_rows)
    for sampler in reversed(samplers):
        kept = np.asarray(getattr(sampler, "sample_indices_", []))
        if len(kept) <= positions.max() or len(np.unique(kept)) != len(kept):
            raise ValueError(
                f"{type(sampler).__name__} adds rows, or does not say which it kept "
                "(sample_indices_), so the model's rows cannot be traced back to yours. Use "
                "class_weight or sample weights, or resample first and pass the result."
            )
        positions = kept[positions]
    return positions
