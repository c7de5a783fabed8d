"""A user's rows, in the batches that their own collation gives. A batch is only ever moved."""

import re
from collections.abc import Callable, Iterator, Mapping
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, StackDataset, default_collate
from xxhash import xxh3_64

from memorable.codec import stored
from memorable.devices import CPU, Array, to_numpy
from memorable.memory import chunks
from memorable.samples import Samples, is_text, without_text

Collate = Callable[[list[Any]], Any]

_READ_ROWS = 32


def as_samples(data: Any, collate: Collate | None, name: str) -> Samples:
    """Any map-style rows, a DataLoader over them, a dict of columns or a tuple of arrays."""
    if isinstance(data, DataLoader):
        data, collate = _dataset_of(data, name), collate or data.collate_fn
    if isinstance(data, IterableDataset) or not hasattr(data, "__getitem__"):
        raise ValueError(
            f"{name} must say which row is which, and a {type(data).__name__} does not. Pass a "
            "map-style Dataset, a list of rows or a tuple of arrays."
        )
    if isinstance(data, Mapping) and any(hasattr(each, "__getitems__") for each in data.values()):
        raise ValueError(f"{name} holds several splits. Pass one of {list(data)}.")
    if isinstance(data, tuple):
        parts = [_indexable(each) for each in data]
        if len(lengths := {len(each) for each in parts}) != 1:
            raise ValueError(f"The parts of {name} differ in length: {sorted(lengths)}.")
        data = StackDataset(*parts)
    rows = data if isinstance(data, Samples) else Samples.of(_indexable(data))
    if not len(rows):
        raise ValueError(f"{name} has no rows.")
    return replace(rows, collate=Collation.of(collate or rows.collate, rows))


def as_queries(queries: Any, y: Any, rows: Samples) -> Samples:
    """Queries, collated as these training ``rows`` are. One row alone counts as one query."""
    if isinstance(queries, DataLoader):
        return as_samples(queries, None, "queries")
    first = next(rows[:1].items())
    first = tuple(first) if isinstance(first, list) and np.ndim(first[0]) else first
    if y is not None and isinstance(first, Mapping):
        raise ValueError("These rows are dicts, so put each query's label in its dict.")
    if y is not None:
        queries = (queries, y)
    elif isinstance(first, tuple | list) and isinstance(queries, Tensor | np.ndarray):
        first = first[0]  # inputs without their labels
    listed = isinstance(queries, list)
    if not listed and _depth(queries) is not None and _depth(queries) == _depth(first):
        queries = [queries]
    return as_samples(queries, rows.collate, "queries")


def with_labels(rows: Samples, labels: Array) -> Samples:
    """Rows whose batches are ``(inputs, labels)``, from rows that are only inputs."""
    pairs = list(zip(rows.items(), labels.tolist(), strict=True))
    return replace(Samples.of(pairs), collate=partial(_collate_pairs, rows.collate))


def _collate_pairs(collate: Any, pairs: list[tuple[Any, int]]) -> tuple[Any, Tensor]:
    inputs, labels = zip(*pairs, strict=True)
    batch = collate(list(inputs))
    return batch[0] if isinstance(batch, tuple | list) else batch, torch.tensor(labels, device=CPU)


def _depth(value: Any) -> int | None:
    """The axes of the first field, or ``None`` for a dataset."""
    if isinstance(value, Mapping):
        return _depth(value[min(value)]) if value else None
    if isinstance(value, tuple):
        return _depth(value[0]) if value else None
    if isinstance(value, list):
        return 1 + ((_depth(value[0]) or 0) if value else 0)
    return 0 if np.isscalar(value) else getattr(value, "ndim", None)


def _dataset_of(loader: DataLoader[Any], name: str) -> Any:
    if isinstance(loader.dataset, IterableDataset):
        return loader.dataset
    if loader.batch_sampler is None:
        raise ValueError(f"{name} has batch_size=None, so its items are batches. Pass the rows.")
    sampler: Any = getattr(loader.batch_sampler, "sampler", loader.sampler)
    if hasattr(sampler, "indices") and len(set(sampler.indices)) < len(loader.dataset):  # type: ignore[arg-type]
        raise ValueError(
            f"The sampler of {name} draws only some rows of its dataset. Pass "
            "torch.utils.data.Subset(loader.dataset, loader.sampler.indices)."
        )
    return loader.dataset


def _indexable(values: Any) -> Any:
    if isinstance(values, Mapping):
        return Samples.of(values).sources[0]
    if sparse.issparse(values):
        return values.toarray()
    return values.to_numpy() if hasattr(values, "to_numpy") else values


@stored("gradients.collation")
@dataclass(frozen=True)
class Collation:
    """The user's ``collate_fn``, if any. It gets copies of the rows, as some pop their fields."""

    function: Collate | None
    #: One that pads cannot take the text that tokenized rows often still have.
    takes_text: bool = True

    @classmethod
    def of(cls, function: Collate | None, rows: Samples) -> "Collation":
        if isinstance(function, Collation):
            function = function.function
        collation = cls(None if function is default_collate else function)
        items = list(rows[:2].items())
        try:
            collation(items)
        except Exception:  # anything can come out of a user's function
            if not (isinstance(items[0], Mapping) and any(map(is_text, items[0].values()))):
                raise
            return replace(collation, takes_text=False)
        return collation

    def __call__(self, items: list[Any]) -> Any:
        items = [copy(each) if isinstance(each, Mapping) else each for each in items]
        return (self.function or _stack)(items if self.takes_text else [*map(without_text, items)])


def _stack(items: list[Any]) -> Any:
    """torch's ``default_collate``, except that a list of numbers in a dict is one tensor."""

    def plain(value: Any, *, field: bool = False) -> Any:
        if isinstance(value, Mapping):
            return {key: plain(x, field=True) for key, x in value.items() if x is not None}
        if isinstance(value, tuple):
            return type(value)(*value) if hasattr(value, "_fields") else tuple(map(plain, value))
        if isinstance(value, np.ndarray) or (field and isinstance(value, list)):
            return value if is_text(value) else torch.from_numpy(np.array(value))
        return value

    try:
        return default_collate([plain(each) for each in items])
    except (RuntimeError, TypeError, ValueError) as error:
        raise ValueError(
            f"The rows cannot be stacked ({error}). Pass a collate_fn, such as one that pads them."
        ) from error


def collated(rows: Samples, device: torch.device, dtype: torch.dtype) -> Any:
    """These rows as one new batch on the device, with its floats in ``dtype``."""
    assert rows.collate is not None
    batch = rows.collate(list(rows.items()))  # it is copied, since a module may write to it
    return _each_tensor(
        lambda x: x.detach().to(device, dtype if x.is_floating_point() else x.dtype, copy=True),
        batch,
    )


def _each_tensor(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, Mapping):
        result: Any = copy(value) if hasattr(value, "__setitem__") else {}
        for name, each in value.items():
            result[name] = _each_tensor(function, each)
        return result
    if isinstance(value, tuple | list):
        parts = [_each_tensor(function, each) for each in value]
        return type(value)(*parts) if hasattr(value, "_fields") else type(value)(parts)
    return value.to(function(torch.empty(0, device=CPU)).device) if hasattr(value, "to") else value


def leaves(value: Any) -> Iterator[Any]:
    """The arrays, strings and other plain values in a row or a batch, in a fixed order."""
    if isinstance(value, Mapping):
        for name in sorted(value, key=str):
            yield from leaves(value[name])
    elif isinstance(value, tuple | list) and not (value and type(value[0]) in (int, float)):
        for each in value:
            yield from leaves(each)
    elif hasattr(value, "to_dict") and not hasattr(value, "__array__"):  # a graph, say
        yield from leaves(value.to_dict())
    else:
        yield value


def lengths(rows: Samples) -> Array:
    """The values in each row. Rows of like length waste the least on padding."""

    def length(leaf: Any) -> int:
        if isinstance(leaf, Tensor | np.ndarray):
            return int(np.prod(leaf.shape))
        return len(leaf) if isinstance(leaf, str | list | tuple) else 1

    def longest(item: Any) -> int:
        found = list(leaves(item))
        numbers = [each for each in found if not isinstance(each, str)]
        # Text counts only where it is all that there is to tokenize.
        return max(
            1, sum(map(length, numbers if max(map(length, numbers), default=0) > 1 else found))
        )

    return np.array([longest(each) for each in rows.items()])


def checksum_of_rows(rows: Samples) -> str:
    """Of the batches that they make, which are read one after another."""
    assert rows.collate is not None
    parts = (list(rows[part].items()) for part in chunks(len(rows), 1, _READ_ROWS))
    return checksum([checksum(rows.collate(each)) for each in parts])


def checksum(value: Any) -> str:
    """Of every value in nested tensors, arrays, numbers and strings."""
    digest = xxh3_64()
    for leaf in leaves(value):
        if isinstance(leaf, Tensor):
            leaf = leaf.detach().to_dense()
            digest.update(f"{leaf.dtype}{tuple(leaf.shape)}".encode())
            digest.update(to_numpy(leaf.contiguous().reshape(-1).view(torch.uint8)).data)
        elif hasattr(leaf, "__array__") and np.asarray(leaf).dtype != object:
            digest.update(np.ascontiguousarray(leaf).reshape(-1).view(np.uint8).data)
        else:  # without the address that a plain object shows
            digest.update(re.sub(r" at 0x\w+", "", repr(leaf)).encode(errors="backslashreplace"))
    return digest.hexdigest()
