"""Checks of parameters and data. Each failure is a ``ValueError`` that names its cause."""

import math
from collections.abc import Collection
from numbers import Integral, Real
from typing import Any

import numpy as np
from sklearn.utils import check_array

from memorable.devices import Array
from memorable.exceptions import name_rows


def check_option(name: str, value: Any, options: Collection[Any]) -> None:
    """Require one of a few named choices."""
    if not any(isinstance(value, type(option)) and value == option for option in options):
        raise ValueError(f"{name} must be one of {list(options)}; got {value!r}.")


def bar_options(verbose: bool | int) -> dict[str, Any]:
    """For tqdm. Any value of ``disable`` would overrule the user's ``TQDM_DISABLE``."""
    return {} if verbose else {"disable": True}


def check_flag(name: str, value: Any) -> None:
    """Require ``True`` or ``False``."""
    if not isinstance(value, bool | np.bool_):
        raise ValueError(f"{name} must be True or False; got {value!r}.")


def check_number(
    name: str,
    value: Any,
    *,
    above: float | None = None,
    at_least: float | None = None,
    below: float | None = None,
    at_most: float | None = None,
    integer: bool = False,
    also: Collection[Any] = (),
) -> None:
    """Require a finite number within bounds, or one of the values in ``also``."""
    if any(isinstance(value, type(other)) and value == other for other in also):
        return
    number: Any = value
    if (
        isinstance(value, Integral if integer else Real)
        and not isinstance(value, bool)
        and math.isfinite(number)
        and (above is None or number > above)
        and (at_least is None or number >= at_least)
        and (below is None or number < below)
        and (at_most is None or number <= at_most)
    ):
        return
    bounds = {">": above, ">=": at_least, "<": below, "<=": at_most}
    limits = " and".join(f" {sign} {bound}" for sign, bound in bounds.items() if bound is not None)
    others = "".join(f", or {other!r}" for other in also)
    kind = "an integer" if integer else "a finite number"
    raise ValueError(f"{name} must be {kind}{limits}{others}; got {value!r}.")


def check_sample_weight(sample_weight: Any, n_rows: int) -> Array:
    """A new float64 array of one non-negative weight per row; ones by default."""
    if sample_weight is None:
        return np.ones(n_rows)
    if isinstance(sample_weight, Real):
        sample_weight = np.full(n_rows, sample_weight)
    weight: Array = check_array(
        sample_weight, ensure_2d=False, dtype=np.float64, copy=True, input_name="sample_weight"
    )
    if weight.shape != (n_rows,):
        raise ValueError(f"sample_weight has shape {weight.shape}, but there are {n_rows} rows.")
    if (weight < 0).any():
        raise ValueError(f"sample_weight is negative for {name_rows(weight < 0)}.")
    if not weight.any():
        raise ValueError("Every sample weight is zero; at least one must be positive.")
    return weight


def check_targets(y: Any) -> Array:
    """A regressor's targets, as a new float64 array."""
    try:
        values: Array = check_array(y, ensure_2d=False, dtype=np.float64, copy=True, input_name="y")
    except ValueError as error:
        raise ValueError(f"A regressor needs finite numbers in y: {error}") from error
    return values


def check_no_missing_targets(y: Any) -> None:
    """Refuse ``None``, NaN and ``pd.NA`` among text labels, which cannot even be sorted."""
    values = np.asarray(y)
    if y is not None and values.dtype == object and values.ndim:
        import pandas as pd

        missing = pd.isna(values).reshape(len(values), -1).any(axis=1)
        if missing.any():
            raise ValueError(f"y is missing (None or NaN) for {name_rows(missing)}.")


def check_numeric_columns(X: Any) -> None:
    """Name the columns of a pandas or polars frame that hold text, categories or dates."""
    if not (hasattr(X, "columns") and hasattr(X, "dtypes")):
        return
    columns = enumerate(zip(X.columns, X.dtypes, strict=True))
    names = [name for position, (name, dtype) in columns if not _holds_numbers(X, position, dtype)]
    if names:
        raise ValueError(
            f"Columns {names[:10]} of X are not numbers. Encode them first, for example with a "
            "OneHotEncoder in a ColumnTransformer."
        )


def _holds_numbers(X: Any, position: int, dtype: Any) -> bool:
    if hasattr(dtype, "is_numeric"):  # polars
        return bool(dtype.is_numeric()) or str(dtype) == "Boolean"
    if dtype == np.dtype(object):  # numbers, or text: pandas 2 stores it this way by default
        try:
            X.iloc[:, position].dropna().astype(float)
        except (TypeError, ValueError):
            return False
        return True
    kind = dtype.categories.dtype.kind if hasattr(dtype, "categories") else dtype.kind
    return kind in "biufc"


def encode_labels(y: Any, classes: Array) -> Array:
    """The position in ``classes`` of each label."""
    position = {label: code for code, label in enumerate(classes.tolist())}
    labels = np.asarray(y).ravel().tolist()
    unknown = [label for label in dict.fromkeys(labels) if label not in position]
    if unknown:
        raise ValueError(
            f"y holds unknown labels {unknown[:10]}; the classes are {classes.tolist()}."
        )
    return np.array([position[label] for label in labels], dtype=np.intp)
