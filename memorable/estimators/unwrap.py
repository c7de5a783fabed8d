"""The model that a job works on, found inside whatever the user passed."""

import copy
import warnings
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.base import is_classifier, is_regressor
from sklearn.exceptions import NotFittedError
from sklearn.pipeline import make_pipeline
from sklearn.utils import get_tags
from torch.nn import Module

from memorable.devices import Array
from memorable.estimators.base import MemorableModel, scoring_on_demand
from memorable.estimators.foreign import kinds
from memorable.estimators.foreign.adoption import Kind, describe
from memorable.estimators.foreign.cloned import CloneFit
from memorable.estimators.foreign.wrapped import WrappedModel
from memorable.estimators.pipelines import (
    is_fitted,
    is_sampler,
    last_step,
    params_of_last_step,
    take_apart,
    transform,
)
from memorable.estimators.refit import Params, read_params, refit
from memorable.estimators.same_rows import same_rows, same_samples
from memorable.fit import Fit, HasPosterior
from memorable.fit.diagnostics import as_table
from memorable.fit.fit import refusal
from memorable.fit.groups import Groups
from memorable.rows import Rows, count_rows, is_ragged, plain_column, row_index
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
        if count_rows(rows := self.queries(query)) != 1:
            shape = (len(query),) if is_ragged(query) else np.shape(query)
            raise ValueError(f"query must be one row; got shape {shape}.")
        return rows

    def queries(self, query: Any) -> Any:
        """Some queries, or a single one without its row axis, as the model takes them."""
        first = self.steps[0] if self.steps else self.model
        query = plain_column(query)
        if is_dataset(query):
            query = as_rows(query)
        elif isinstance(query, str):
            query = [query]
        elif hasattr(query, "iloc") and query.ndim == 1 and hasattr(first, "n_features_in_"):
            unknown = dict.fromkeys(query.index[query.isna()], object)  # NaN may be missing text
            query = query.to_frame().T.infer_objects().astype(unknown)
        elif sparse.issparse(query):
            query = query.reshape(1, -1) if query.ndim == 1 else query
        elif not (hasattr(query, "columns") or is_ragged(query)):
            shape = np.shape(query)
            if not shape:
                raise ValueError(f"query must be a row of features; got {query!r}.")
            flat = shape == (getattr(first, "n_features_in_", None),)
            if flat or (not self.steps and shape == _shape_of_a_row(self.given_rows)):
                query = [query] if isinstance(query, list) else np.asarray(query)[None]
            elif len(shape) == 1 and np.asarray(query).dtype.kind in "biuf":
                raise ValueError(f"query must be one row, or a table of rows; got shape {shape}.")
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


@dataclass(frozen=True)
class Parts:
    """What the user passed, taken apart. A call does that once, and hands the result on."""

    estimator: Any
    #: The transformers and samplers, and the classifier or regressor after them.
    steps: list[Any]
    model: Any
    #: The arguments of the estimator's ``fit``, apart from the sample weights; and those.
    params: Params
    weight: Any

    @classmethod
    def of(cls, estimator: Any, weight: Any = None, params: Any = None) -> "Parts":
        """Of any nesting of Pipelines and searches, fitted or not."""
        steps, model = take_apart(estimator)
        if isinstance(model, Module):
            raise ValueError(
                "This needs to know how the torch module is trained. Wrap it in MemorableNet, or "
                "for a LocalDatamodel give from_torch your own retrain function."
            )
        known = hasattr(model, "__sklearn_tags__") and not isinstance(model, type)
        if not known or not (is_classifier(model) or is_regressor(model)):
            raise ValueError(
                "estimator must be a classifier or a regressor, or a Pipeline or search that ends "
                f"in one; got {model!r}."
            )
        return cls(estimator, steps, model, *read_params(estimator, params, weight))

    @cached_property
    def fitted(self) -> bool:
        """Whether the model is, and any search around it."""
        return is_fitted(self.estimator)

    @property
    def ours(self) -> bool:
        """Whether the model is one of this package's."""
        return isinstance(self.model, MemorableModel)

    @property
    def samplers(self) -> list[Any]:
        """The steps that drop or add training rows."""
        return [step for step in self.steps if is_sampler(step)]

    @property
    def can_freeze(self) -> bool:
        """Whether it is ours, behind nothing but transformers that keep every row."""
        return self.ours and not self.samplers and last_step(self.estimator) is self.model

    @cached_property
    def own_params(self) -> Params:
        """Those of ``params`` that reach the model."""
        return params_of_last_step(self.estimator, self.params)

    @cached_property
    def reading(self) -> tuple[Kind | None, str | None]:
        """``kinds.kind_of`` another library's model."""
        return kinds.kind_of(self._inner, self.own_params)

    def has(self, ability: type[Fit]) -> bool:
        """Whether its fit will have this ability."""
        if self.ours and not isinstance(self.model, WrappedModel):
            return issubclass(HasPosterior, ability)
        return issubclass(CloneFit if self.reading[0] is None else self.reading[0].ability, ability)

    def require(self, ability: type[Fit]) -> None:
        """Refuse a model that will not, before anything is fitted."""
        if not self.has(ability):
            raise refusal(describe(self._inner, self.reading[1]), ability)

    @property
    def _inner(self) -> Any:
        return self.model.estimator if isinstance(self.model, WrappedModel) else self.model


def unwrap(estimator: Any, X: Any = None, y: Any = None, *, sure: bool = False) -> Subject:
    """Look inside a fitted estimator or its ``Parts``, or fit a clone of an unfitted one.

    Every job, Display and datamodel gets its ``Fit`` from here. Another library's model becomes one
    of ours. ``sure`` says that the caller has just fitted the estimator on these rows, so they
    need no check.
    """
    parts = estimator if isinstance(estimator, Parts) else Parts.of(estimator)
    X, y = with_targets(X, y)
    if get_tags(parts.model).input_tags.pairwise:
        raise ValueError("estimator takes a precomputed kernel, whose rows cannot be removed.")
    if not parts.fitted:
        if X is None or y is None:
            raise NotFittedError("The estimator is not fitted. Fit it, or pass X and y.")
        fitted = refit(parts.estimator, X, y, parts.weight, params=parts.params)
        parts, sure = Parts.of(fitted, parts.weight, parts.params), True
    if not parts.ours:
        subject, caution = adopted(parts, X, y, sure=sure)
        if caution is not None:
            warnings.warn(caution, stacklevel=3)
        return subject
    if not sure and (parts.weight is not None or parts.params):
        raise ValueError(
            "The estimator is fitted already, so it cannot take sample_weight or params."
        )
    model, samplers = parts.model, parts.samplers
    positions = _positions(samplers, len(model._fit.weight))
    index = model._fit.data.index if X is None and not samplers else row_index(X)
    n_given = count_rows(X) if X is not None else None if samplers else len(positions)
    subject = Subject(model, parts.steps, positions, index, n_given)
    if not sure or samplers:
        subject._check_same_rows(X, y, resampled=bool(samplers))
    return subject


def adopted(parts: Parts, X: Any, y: Any, *, sure: bool) -> tuple[Subject, Warning | None]:
    """Another library's fitted model as one of ours, and what makes its effects rough."""
    model, steps, samplers = parts.model, parts.steps, parts.samplers
    if X is None or y is None:
        raise ValueError(f"{type(model).__name__} does not keep its training rows. Pass X and y.")
    n_given, kept = count_rows(X), None
    if samplers:
        kept = _positions(samplers, len(getattr(samplers[-1], "sample_indices_", [0])))
        if kept.max() >= n_given:
            raise ValueError("These are not the rows that the estimator was fitted on: too few.")
    found = kinds.adopt(model, steps, X, y, parts.weight, parts.own_params, kept, sure=sure)
    positions = np.arange(n_given) if kept is None else kept
    return Subject(found.model, steps, positions, row_index(X), n_given), found.caution


def _shape_of_a_row(rows: Any) -> tuple[int, ...] | None:
    first = rows[:1].load() if isinstance(rows, Samples) else rows
    return None if isinstance(first, dict) else tuple(first.shape[1:])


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
