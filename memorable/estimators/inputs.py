"""Validating the tables that users pass, in the form that a family takes."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import validate_data

from memorable.codec import stored
from memorable.devices import Array
from memorable.fit import Data
from memorable.likelihoods import Likelihood, categorical
from memorable.memory import CHUNK_VALUES, as_dense, require_memory, require_room_for_blocks
from memorable.rows import Matrix
from memorable.validation import (
    check_no_missing_targets,
    check_number,
    check_numeric_columns,
    encode_labels,
)

# A larger X is borrowed, not copied, by a family that takes it as it is.
_COPIED_BYTES = 2**25


@stored("inputs.form")
@dataclass(frozen=True)
class InputForm:
    """How a family wants ``X``."""

    #: The types that are kept. Any other becomes the first.
    dtypes: tuple[str, ...] = ("float64",)
    #: Whether rows are made dense and contiguous.
    dense: bool = True
    #: Whether a row may have more than one axis.
    any_shape: bool = False

    @property
    def options(self) -> dict[str, Any]:
        """For scikit-learn's ``check_array``."""
        return {
            "dtype": [np.dtype(name) for name in self.dtypes],
            "order": "C" if self.dense else None,
            "accept_sparse": "csr",
            "allow_nd": self.any_shape,
        }

    def queries(self, estimator: Any, X: Any) -> Matrix:
        """Rows with the columns that ``estimator`` was fitted on."""
        check_numeric_columns(X)
        self._require_room(X, copied=False)
        X = validate_data(estimator, X, reset=False, **self.options)
        return as_dense(X) if self.dense else X

    def training(self, estimator: Any, X: Any, y: Any, **options: bool) -> tuple[Matrix, Array]:
        """Rows and their targets; ``options`` are those of ``validate_data``."""
        check_numeric_columns(X)
        check_no_missing_targets(y)
        self._require_room(X, copied=self.dense)
        X, y = validate_data(estimator, X, y, **self.options, **options)
        return as_dense(X) if self.dense else X, y

    def _require_room(self, X: Any, *, copied: bool) -> None:
        """Refuse an array or a table whose conversion would not fit."""
        if not sparse.issparse(X) and math.prod(getattr(X, "shape", ())) > CHUNK_VALUES:
            own = str(X.dtype if hasattr(X, "dtype") else np.asarray(X[:1]).dtype)
            kept = own in self.dtypes
            size = np.dtype(own if kept else self.dtypes[0]).itemsize * math.prod(X.shape)
            require_memory(size * (copied or not kept), "A copy of X", "Use fewer rows or columns.")

    def to_keep(self, data: Data) -> Data:
        """Data that its owner cannot change unnoticed; dense forms copy it as they validate."""
        if self.dense:
            return data
        if not sparse.issparse(data.X) and data.X.nbytes > _COPIED_BYTES:
            return data.borrowed()
        return replace(data, X=data.X.copy())


def read_labels(
    X: Matrix, y: Array, weight: Array, index: Any, known: Any = None, *, blocks: bool = True
) -> tuple[Data, Likelihood]:
    """A classifier's data, and the likelihood for its number of classes.

    ``known`` lists the classes, if ``y`` may lack some. ``blocks`` says that each row will have a
    classes x classes block.
    """
    check_classification_targets(y)
    classes, codes = np.unique(y, return_inverse=True)
    if known is not None:
        classes, codes = np.asarray(known), encode_labels(y, np.asarray(known))
    present = classes[np.unique(codes[weight > 0])]
    if len(present) < 2 and known is None:
        raise ValueError(
            "A classifier needs two classes or more with positive weight, but y has only "
            f"one class: {present.tolist()[0]!r}."
        )
    if blocks:
        require_room_for_blocks(len(codes), len(classes))
    what = f"The logits of {len(codes):,} rows and {len(classes):,} classes"
    require_memory(8 * 16 * len(codes) * len(classes), what, "If y is a quantity, use a regressor.")
    likelihood = categorical(len(classes))
    return Data(X, likelihood.encode(codes), weight, codes, classes, index), likelihood


def check_class_weight(class_weight: Any) -> None:
    """Require ``None``, ``"balanced"`` or a dict of weights."""
    if isinstance(class_weight, Mapping):
        for label, weight in class_weight.items():
            check_number(f"class_weight[{label!r}]", weight, at_least=0)
    elif class_weight is not None and str(class_weight) != "balanced":
        raise ValueError(f"class_weight must be None, 'balanced' or a dict; got {class_weight!r}.")


def with_class_weights(data: Data, class_weight: Any) -> Data:
    """The data with each row's weight times that of its class."""
    if class_weight is None:
        return data
    classes = np.asarray(data.classes)
    totals = np.bincount(np.asarray(data.codes), data.weight, len(classes))
    if isinstance(class_weight, Mapping):
        by_class = compute_class_weight(dict(class_weight), classes=classes, y=classes)
    else:
        by_class = totals[totals > 0].mean() / np.where(totals > 0, totals, np.inf)
    if np.count_nonzero(totals * by_class) < 2:
        raise ValueError("class_weight leaves fewer than two classes with positive weight.")
    return replace(data, weight=data.weight * by_class[data.codes], class_weight=by_class)


def check_like(X: Matrix, shape: tuple[int, ...], known: str, *, tokens: bool) -> None:
    """Require rows of the shape that was fitted, and whole numbers where those are tokens.

    ``known`` says in words where ``shape`` comes from, with ``{}`` in its place.
    """
    if X.shape[1:] != shape:
        raise ValueError(f"Rows of X have shape {X.shape[1:]}, but {known.format(shape)}.")
    if tokens and (X % 1).any():
        raise ValueError("The module takes integer tokens, but X holds fractions.")
