"""The model that a job works on, found inside whatever the user passed."""

import copy
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.base import is_classifier, is_regressor
from sklearn.exceptions import NotFittedError
from sklearn.pipeline import make_pipeline
from sklearn.utils import get_tags

from memorable.devices import Array
from memorable.estimators.base import MemorableModel, scoring_on_demand
from memorable.estimators.foreign import kinds
from memorable.estimators.foreign.adoption import describe, no_formula
from memorable.estimators.foreign.wrapped import WrappedModel
from memorable.estimators.pipelines import (
    is_fitted,
    is_sampler,
    params_of_last_step,
    take_apart,
    transform,
)
from memorable.estimators.refit import Params, read_params, refit
from memorable.estimators.same_rows import same_rows, same_samples
from memorable.fit import Fit
from memorable.fit.diagnostics import as_table
from memorable.fit.groups import Groups
from memorable.rows import Rows, count_rows, row_index
from memorable.samples import Samples, as_rows, is_dataset, with_targets

# Predictions for the same rows may differ by this share of their spread.
_SAME_LATENT = 1e-4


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
    def given_rows(self) -> Any:
        """The training rows as the model was given them; those of a dataset are not read."""
        return self.model._given_rows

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

    def as_estimator(self, fit: Fit) -> Any:
        """Another fit of the same trainer, as a fitted estimator behind the same steps."""
        model = copy.copy(self.model)
        with scoring_on_demand():
            model._keep(fit)
        return make_pipeline(*self.steps, model) if self.steps else model

    def one_query(self, query: Any) -> Any:
        """A single query, given with or without its row axis, as the model takes it."""
        first = self.steps[0] if self.steps else self.model
        if is_dataset(query):
            query = as_rows(query)
        elif isinstance(query, str):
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
            if flat or (not self.steps and shape == _shape_of_a_row(self.given_rows)):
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
        if isinstance(self.model, WrappedModel):  # its rows may be of any kind
            ours, theirs = map(self.fit.latent, (self.fit.rows, self.rows(X)[self.positions]))
            return bool(np.allclose(ours, theirs, rtol=0, atol=_SAME_LATENT * float(ours.std())))
        own, given = self.given_rows, self.model._as_given(self.transform(X))
        if isinstance(own, Samples) or isinstance(given, Samples):
            return same_samples(own, given[self.positions])
        return same_rows(own, given, self.positions, transformed=bool(self.steps))


def unwrap(
    estimator: Any,
    X: Any = None,
    y: Any = None,
    weight: Any = None,
    *,
    params: Any = None,
    sure: bool = False,
) -> Subject:
    """Look inside a fitted estimator, or fit a clone of an unfitted one.

    Every job, Display and datamodel gets its ``Fit`` from here. Another library's model becomes one
    of ours, and ``weight`` then says what it was fitted with. ``sure`` says that the caller has
    just fitted the estimator on these rows, so they need no check.
    """
    X, y = with_targets(X, y)
    params, weight = read_params(estimator, params, weight)
    ours, given = isinstance(final_model(estimator), MemorableModel), is_fitted(estimator)
    if given and ours and not sure and (weight is not None or params):
        raise ValueError(
            "The estimator is fitted already, so it cannot take sample_weight or params."
        )
    if not given and (X is None or y is None):
        raise NotFittedError("The estimator is not fitted. Fit it, or pass X and y.")
    fitted = estimator if given else refit(estimator, X, y, weight, params=params)
    steps, model = take_apart(fitted)
    model = final_model(model)  # a search may have swapped it
    samplers = [step for step in steps if is_sampler(step)]
    if not isinstance(model, MemorableModel):
        own = params_of_last_step(fitted, params)
        return _adopted(model, steps, X, y, weight, own, sure=sure or not given)
    positions = _positions(samplers, len(model._fit.weight))
    index = model._fit.data.index if X is None and not samplers else row_index(X)
    n_given = count_rows(X) if X is not None else None if samplers else len(positions)
    subject = Subject(model, steps, positions, index, n_given)
    if (given and not sure) or samplers:
        subject._check_same_rows(X, y, resampled=bool(samplers))
    return subject


def _adopted(
    model: Any, steps: list[Any], X: Any, y: Any, weight: Any, params: Params, *, sure: bool
) -> Subject:
    if X is None or y is None:
        raise ValueError(f"{type(model).__name__} does not keep its training rows. Pass X and y.")
    samplers, n_given, kept = [step for step in steps if is_sampler(step)], count_rows(X), None
    if samplers:
        kept = _positions(samplers, len(getattr(samplers[-1], "sample_indices_", [0])))
        if kept.max() >= n_given:
            raise ValueError("These are not the rows that the estimator was fitted on: too few.")
    ours = kinds.adopt(model, steps, X, y, weight, params, kept, sure=sure)
    return Subject(ours, steps, np.arange(n_given) if kept is None else kept, row_index(X), n_given)


def _shape_of_a_row(rows: Any) -> tuple[int, ...] | None:
    first = rows[:1].load() if isinstance(rows, Samples) else rows
    return None if isinstance(first, dict) else tuple(first.shape[1:])


def final_model(estimator: Any) -> Any:
    """The classifier or regressor at the heart of ``estimator``, fitted or not."""
    model = take_apart(estimator)[1]
    known = hasattr(model, "__sklearn_tags__") and not isinstance(model, type)
    if not known or not (is_classifier(model) or is_regressor(model)):
        raise ValueError(
            "estimator must be a classifier or a regressor, or a Pipeline or search that ends in "
            f"one; got {model!r}."
        )
    if get_tags(model).input_tags.pairwise:
        raise ValueError("estimator takes a precomputed kernel, whose rows cannot be removed.")
    return model


def has_loo_formula(estimator: Any, params: Params | None = None) -> bool:
    """Whether its ``Fit`` has ``scores``: leverage and leave-one-out. It need not be fitted."""
    model = take_apart(estimator)[1]
    if isinstance(model, MemorableModel):
        return not isinstance(model, WrappedModel)
    kind = kinds.kind_of(model, params_of_last_step(estimator, params or {}))
    return kind is not None and kind.has_scores


def require_formula(model: Any, params: Params | None = None, *, scores: bool = False) -> None:
    """Refuse, before anything is fitted, a model without influence, or without all ``scores``."""
    model = model.estimator if isinstance(model, WrappedModel) else model
    if not (has_loo_formula(model, params) or (not scores and kinds.kind_of(model, params))):
        raise no_formula(describe(model, kinds.obstacle(model, params)), scores=scores)


def by_position(positions: Array, index: Any, columns: dict[str, Array]) -> Any:
    """A table about some rows: under their index labels, and with their positions as ``row``."""
    return as_table({"row": positions, **columns}, positions if index is None else index[positions])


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
