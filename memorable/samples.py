"""Rows that are not one table: a dict of arrays, a torch ``Dataset`` or a Hugging Face dataset."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np
import torch
from scipy import sparse
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset
from xxhash import xxh32_intdigest

from memorable.codec import stored
from memorable.devices import Array, to_numpy, to_tensor
from memorable.rows import plain_column

#: What a module takes: one tensor, or tensors by keyword. Rows are along the first axis.
Batch: TypeAlias = Tensor | dict[str, Tensor]

_LABELS = ("labels", "label")
# So many rows are read at a time, and read twice to see whether they are random.
_AT_ONCE, _READ_TWICE = 256, 24
# A row has changed if its mark moves by this share of its norm.
_ROUNDING = 1e-5


@stored("samples.columns")
@dataclass(frozen=True)
class _Columns:
    """A dict of arrays, or of lists of unequal rows, as a map-style dataset."""

    values: dict[str, Any]

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> "_Columns":
        values = {name: _copy_of(column) for name, column in given.items()}
        lengths = {name: len(column) for name, column in values.items()}
        if len(set(lengths.values())) != 1:
            raise ValueError(
                f"Each entry of X must hold every row, but their lengths are {lengths}."
            )
        return cls(values)

    def __len__(self) -> int:
        return len(next(iter(self.values.values())))

    def __getitem__(self, row: int) -> dict[str, Any]:
        return {name: column[row] for name, column in self.values.items()}


def _on_host(value: Any) -> Any:
    """A tensor as an array, and anything else as it is. NumPy has no bfloat16."""
    if not isinstance(value, Tensor):
        return value
    return to_numpy(value.float() if value.dtype is torch.bfloat16 else value)


def _copy_of(column: Any) -> Any:
    if not np.iterable(column) or isinstance(column, str):
        raise ValueError(f"Each entry of X must hold every row; got {column!r}.")
    column = _on_host(column)
    try:
        return np.array(column)
    except ValueError:  # rows of unequal length
        return list(column)


@stored("samples.samples")
@dataclass(frozen=True, eq=False)
class Samples:
    """Some rows of one dataset or of several. They are read when they are needed, and not kept."""

    sources: tuple[Any, ...]
    #: ``(n, 2)``: the source of each row, and its position there.
    places: Array
    collate: Callable[[list[Any]], Any] | None = None
    #: If the rows of the first source are watched: what ``_mark`` gave when each was first read.
    marks: Array | None = None

    @classmethod
    def of(cls, source: Any) -> "Samples":
        """All the rows of anything with a length and items."""
        source = _Columns.of(source) if isinstance(source, Mapping) else source
        return cls((source,), np.c_[np.zeros(len(source), dtype=np.intp), np.arange(len(source))])

    @property
    def shape(self) -> tuple[int]:
        """Rows may differ in shape, so this is only their number."""
        return (len(self.places),)

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, rows: Any) -> "Samples":
        rows = rows[0] if isinstance(rows, tuple) else rows  # scikit-learn asks for [rows, ...]
        return replace(self, places=self.places[rows].reshape(-1, 2))

    def copy(self) -> "Samples":
        """It cannot be changed, so it is its own copy."""
        return self

    def join(self, others: Sequence[Any]) -> "Samples":
        """These rows, and then those."""
        sources, places = self.sources, [self.places]
        for other in others:
            other = other if isinstance(other, Samples) else Samples.of(other)
            places.append(other.places + np.array([len(sources), 0]))
            sources += other.sources
        return replace(self, sources=sources, places=np.concatenate(places))

    def items(self) -> Iterator[Any]:
        """Each row as its dataset gives it."""
        for start in range(0, len(self), _AT_ONCE):
            part = self.places[start : start + _AT_ONCE]
            for run in np.split(part, np.flatnonzero(np.diff(part[:, 0])) + 1):
                source, rows = self.sources[run[0, 0]], run[:, 1].tolist()
                several = getattr(source, "__getitems__", None)
                items = several(rows) if several else [source[row] for row in rows]
                if self.marks is not None and not run[0, 0]:
                    self._check(rows, items)
                yield from items

    def inputs(self) -> Iterator[Any]:
        """Each row without its label."""
        return (_split(item)[0] for item in self.items())

    def watched(self) -> "Samples":
        """The same rows, which refuse to be read once they have changed."""
        ours = isinstance(self.sources[0], _Columns)  # a copy that nobody else holds
        return self if ours else replace(self, marks=np.full(len(self.sources[0]), np.nan))

    def _check(self, rows: list[int], items: list[Any]) -> None:
        assert self.marks is not None
        now, size = np.array([_mark(_split(item)[0]) for item in items]).T
        before = self.marks[rows]
        if (changed := np.abs(now - before) > _ROUNDING * size + 1e-12 * np.abs(now)).any():
            raise ValueError(
                f"Row {rows[changed.argmax()]} of the dataset was changed after fit. A dataset is "
                "not copied: leave it as it was, or fit again."
            )
        self.marks[rows] = np.where(np.isnan(before), now, before)

    def load(self) -> Batch:
        """All these rows as one batch, on the CPU."""
        if self.collate is None:
            rows = list(self.inputs())
            if isinstance(rows[0], Mapping):
                return {name: _stacked([row[name] for row in rows]) for name in _numeric(rows[0])}
            return _stacked(rows)
        batch = self.collate([without_text(item) for item in self.items()])
        batch = _split(tuple(batch) if isinstance(batch, list) else batch)[0]
        if isinstance(batch, Mapping):
            return {name: _finite(torch.as_tensor(batch[name])) for name in _numeric(batch)}
        return _finite(torch.as_tensor(batch))

    def targets(self) -> Array | None:
        """The labels that the rows carry, if they do."""
        if not len(self) or _split(next(self[:1].items()))[1] is None:
            return None
        return np.array([np.asarray(_split(item)[1]).tolist() for item in self.items()])

    def check_repeatable(self) -> None:
        """Refuse rows that differ each time that they are read."""
        some = self[:: max(1, len(self) // _READ_TWICE)][:_READ_TWICE]
        if not same_batch(some.load(), some.load()):
            raise ValueError(
                "The dataset gives other values each time that a row is read, as random "
                "augmentation does, so a row has no score of its own. Take the random steps out "
                "of the dataset and of collate_fn, and pass them as MemorableNet(augment=...)."
            )


@stored("samples.loaded")
@dataclass(frozen=True, eq=False)
class Loaded:
    """Rows that were read once and are held as one batch, on any device."""

    batch: Batch

    @property
    def shape(self) -> tuple[int]:
        """Their number."""
        return (len(tensors_of(self.batch)[0]),)

    def __getitem__(self, rows: slice | Array | Tensor) -> "Loaded":
        if isinstance(rows, slice):
            return Loaded(mapped(lambda each: each[rows], self.batch))
        device = tensors_of(self.batch)[0].device
        index = rows if isinstance(rows, Tensor) else to_tensor(rows, device, torch.int64)
        return Loaded(mapped(lambda each: each.index_select(0, index), self.batch))

    def load(self) -> Batch:
        """The batch itself, which must not be written to."""
        return self.batch


def is_dataset(X: Any) -> bool:
    """Whether these rows come in one of the forms that ``Samples`` stands for."""
    if isinstance(X, IterableDataset | DataLoader):
        raise ValueError(
            f"A {type(X).__name__} does not say which row is which. Pass a map-style Dataset, "
            "such as loader.dataset."
        )
    if sparse.issparse(X):  # one of SciPy's formats is a dict
        return False
    return isinstance(X, Samples | Mapping | Dataset) or hasattr(X, "__getitems__")


def as_rows(X: Any) -> Any:
    """Any rows, in a form that can be counted and indexed as a table can."""
    return Samples.of(X) if is_dataset(X) and not isinstance(X, Samples) else plain_column(X)


def as_arrays(X: Any) -> Any:
    """Any rows as an array or a dict of arrays, for a library that knows no ``Samples``."""
    if not isinstance(X, Samples):
        return X
    batch = X.load()
    return (
        to_numpy(batch) if isinstance(batch, Tensor) else {k: to_numpy(x) for k, x in batch.items()}
    )


def with_targets(X: Any, y: Any) -> tuple[Any, Any]:
    """``as_rows``, and the labels that the rows carry unless ``y`` is given."""
    X = as_rows(X)
    return X, X.targets() if y is None and isinstance(X, Samples) else plain_column(y)


def mapped(function: Callable[[Tensor], Tensor], batch: Batch) -> Batch:
    """A batch with each of its tensors changed."""
    if isinstance(batch, Tensor):
        return function(batch)
    return {name: function(each) for name, each in batch.items()}


def concatenated(parts: list[Any]) -> Batch:
    """Batches of one form, as one."""
    if isinstance(parts[0], Tensor):
        return torch.cat(parts)
    return {name: torch.cat([each[name] for each in parts]) for name in parts[0]}


def tensors_of(batch: Batch) -> list[Tensor]:
    """Its one tensor, or all of them."""
    return [batch] if isinstance(batch, Tensor) else [batch[name] for name in sorted(batch)]


def one_tensor(batch: Batch) -> Tensor:
    """The batch, for a model that was fitted on one tensor."""
    if not isinstance(batch, Tensor):
        raise ValueError(
            f"X and the training rows must both be dicts of {list(batch)}, or neither."
        )
    return batch


def check_same_form(queries: Batch, fitted: Batch) -> None:
    """Require the keys that were fitted."""
    given, known = (sorted(x) if isinstance(x, dict) else "one tensor" for x in (queries, fitted))
    if given != known:
        raise ValueError(f"The rows of X hold {given}, but those that were fitted hold {known}.")


def same_batch(left: Batch, right: Batch) -> bool:
    """Whether two batches hold the same values, up to rounding."""
    ours, theirs = tensors_of(left), tensors_of(right)
    return [each.shape for each in ours] == [each.shape for each in theirs] and all(
        torch.allclose(a.double(), b.double(), rtol=1e-6, atol=0)
        for a, b in zip(ours, theirs, strict=True)
    )


def _mark(value: Any) -> tuple[float, float]:
    """A number that follows a row's values, and the size of those that rounding can change.

    A hash would not do: a file that is decoded on another machine may round differently.
    """
    if isinstance(value, str | bytes):
        return float(
            xxh32_intdigest(value.encode(errors="replace") if isinstance(value, str) else value)
        ), 0.0
    if isinstance(value, Mapping):
        value = [value[name] for name in sorted(value)]
    elif (flat := _flat(value)) is not None:
        size = float(np.sqrt(flat @ flat)) if flat.dtype.kind == "f" else 0.0
        return float(flat @ _irregular(len(flat))), size
    parts = np.reshape([_mark(each) for each in value] if np.iterable(value) else [], (-1, 2))
    return float(parts[:, 0] @ _irregular(len(parts))), float(parts[:, 1].sum())


def _flat(value: Any) -> Array | None:
    with suppress(ValueError):  # parts of unequal length
        if (array := np.ravel(_on_host(value))).dtype.kind in "biuf":
            return array.astype(np.float64 if array.dtype.kind == "f" else np.int64, copy=False)
    return None


@lru_cache(maxsize=256)
def _irregular(count: int) -> Array:
    """Factors from 1 to 2 with no period."""
    return 1 + np.arange(count) * 0.6180339887498949 % 1


def _split(item: Any) -> tuple[Any, Any]:
    """The input of a row or of a batch, and its label or ``None``."""
    if isinstance(item, Mapping):
        label = next((item[name] for name in _LABELS if name in item), None)
        return {name: each for name, each in item.items() if name not in _LABELS}, label
    if not isinstance(item, tuple):
        return item, None
    if len(item) not in (1, 2):
        raise ValueError(
            f"A dataset's rows must be x or (x, y), but these have {len(item)} parts. Give several "
            "inputs as a dict, with the names that the module's forward takes."
        )
    return _split(item[0])[0] if isinstance(item[0], Mapping) else item[0], (*item, None)[1]


def is_text(value: Any) -> bool:
    """Whether a field holds strings, or nothing."""
    first = value[0] if isinstance(value, list | tuple) and value else value
    return isinstance(first, str | None)


def _numeric(fields: Mapping[str, Any]) -> list[str]:
    names = [name for name, value in fields.items() if not is_text(value)]
    if not names:
        raise ValueError("The rows hold only text. Tokenize them first, or in collate_fn.")
    return names


def without_text(item: Any) -> Any:
    """A tokenized row often still has its text, which a padding ``collate_fn`` cannot take."""
    if not isinstance(item, Mapping) or all(map(is_text, _split(item)[0].values())):
        return item
    return {name: value for name, value in item.items() if not is_text(value)}


def _stacked(rows: list[Any]) -> Tensor:
    values = [_on_host(each) for each in rows]
    if len(shapes := {np.shape(each) for each in values}) > 1:
        raise ValueError(
            f"The rows differ in shape, as {shapes.pop()} and {shapes.pop()} do. Pass a collate_fn "
            "that pads them."
        )
    if (array := np.array(values)).dtype.kind not in "biuf":
        raise ValueError(f"The rows must hold numbers; got {type(rows[0]).__name__}.")
    return _finite(torch.from_numpy(array))


def _finite(values: Tensor) -> Tensor:
    if values.is_floating_point() and values.isnan().any():
        raise ValueError("X contains NaN.")
    return values
