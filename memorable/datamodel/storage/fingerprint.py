"""A key for data and parameters that outlives the releases of every library.

Pickles and reprs change between releases, so only values are hashed, each in one fixed spelling.
An estimator counts as its class name and the parameters that differ from their defaults. Any
change to this spelling orphans every checkpoint that exists.
"""

import functools
import hashlib
import inspect
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch
from scipy import sparse

from memorable.devices import Array, to_numpy
from memorable.memory import chunks
from memorable.samples import Samples

# Parameters that say where and how loudly a model trains, and not what it learns.
_NO_EFFECT = frozenset({"device", "n_jobs", "verbose", "memory", "pre_dispatch"})
# An object of unknown kind may lead anywhere (a logger, say), so it is followed only this deep.
_DEEPEST_OBJECT = 3


def fingerprint(*values: Any) -> str:
    """Twenty hexadecimal digits."""
    digest = hashlib.sha256()
    for token in _spell(values, ()):
        data = token.encode(errors="backslashreplace") if isinstance(token, str) else token
        digest.update(len(data).to_bytes(8, "little"))
        digest.update(data)
    return digest.hexdigest()[:20]


def types_of(X: Any) -> list[Any]:
    """The types that a model may treat differently: a table's, with the order of any categories."""
    if not (hasattr(X, "columns") and hasattr(X, "dtypes")):
        return [str(X.dtype)] if hasattr(X, "dtype") else []
    return [[str(each), getattr(each, "categories", None)] for each in X.dtypes]


def learned(value: Any) -> Any:
    """The fitted attributes of an estimator and of those inside it, which a key leaves out."""
    if isinstance(value, list | tuple):
        return [learned(each) for each in value]
    if hasattr(value, "node_count"):  # a tree of scikit-learn's
        return [value.threshold, value.value]
    if isinstance(value, type) or not hasattr(value, "get_params"):
        return value
    state = vars(value)
    return {name: learned(state[name]) for name in state if name.endswith("_") or name == "steps"}


def _spell(value: Any, parents: tuple[int, ...], depth: int = 0) -> Iterator[str | bytes]:
    if value is None or isinstance(value, bool | np.bool_):
        yield str(value)
    elif isinstance(value, str):
        yield f"'{value}"
    elif isinstance(value, Real):
        yield str(int(value)) if isinstance(value, Integral) else float(value).hex()
    elif isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        yield from _spell_numbers(np.atleast_1d(value))
    elif id(value) in parents:
        yield "cycle"
    else:
        kind, parts = _take_apart(value)
        yield f"{kind}({len(parts)})"
        depth += kind == "object"
        for part in parts if depth <= _DEEPEST_OBJECT else ():
            yield from _spell(part, (*parents, id(value)), depth)


def _spell_numbers(array: Array) -> Iterator[str | bytes]:
    yield "x".join(map(str, array.shape))
    digest = hashlib.sha256()
    for rows in chunks(len(array), array[:1].size):
        digest.update(np.ascontiguousarray(array[rows], dtype="<f8").data)
    yield digest.digest()


def _take_apart(value: Any) -> tuple[str, list[Any]]:
    """A name for the kind of value, and the simpler values that it is made of."""
    if isinstance(value, list | tuple):
        return "list", list(value)
    if isinstance(value, Samples):
        return "samples", ["".join(map(fingerprint, value.inputs()))]
    if isinstance(value, Mapping):
        return "dict", sorted(value.items(), key=lambda item: str(item[0]))
    if isinstance(value, set | frozenset):
        return "set", sorted(value, key=str)
    if isinstance(value, type):
        return "class", [value.__name__, _own_source(value)]
    if isinstance(value, torch.Tensor):
        return "tensor", [None if torch.nn.parameter.is_lazy(value) else to_numpy(value.double())]
    if sparse.issparse(value):
        matrix = sparse.csr_matrix(value, copy=True)
        matrix.sum_duplicates()
        return "sparse", [matrix.shape, matrix.indptr, matrix.indices, matrix.data]
    if hasattr(value, "get_params"):
        return "estimator", [type(value), _chosen_parameters(value)]
    if hasattr(value, "columns") and hasattr(value, "dtypes"):  # pandas or polars
        columns = value.items() if hasattr(value, "iloc") else ((c.name, c) for c in value)
        return "frame", list(columns)
    if hasattr(value, "__array__"):
        array = np.asarray(value)
        if array.dtype.kind in "biuf":
            return "array", [array]
        if array.size and isinstance(array.flat[0], np.ndarray):  # rows of unequal length
            return "array", [array.shape, *array.flat]
        return "array", [array.shape, "\0".join(map(str, array.flat))]
    return _take_object_apart(value)


def _take_object_apart(value: Any) -> tuple[str, list[Any]]:
    if isinstance(value, functools.partial):
        return "partial", [value.func, value.args, value.keywords]
    if inspect.isfunction(value):
        # Not its text: two lambdas on one line have the same, and a console keeps none.
        cells = []
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # not yet assigned
                cells.append(cell.cell_contents)
        body = [value.__code__, value.__defaults__, cells] if _is_own(value) else []
        return "function", [value.__name__, *body]
    if inspect.iscode(value):
        return "code", [value.co_code.hex(), value.co_names, value.co_consts]
    if isinstance(value, np.random.RandomState):
        return "generator", list(value.get_state())
    if inspect.isroutine(value) or inspect.ismodule(value) or isinstance(value, np.ufunc):
        return "named", [value.__name__]
    if not hasattr(value, "__dict__"):
        return "text", [re.sub(r" at 0x\w+", "", str(value))]
    public = {name: each for name, each in vars(value).items() if not name.startswith("_")}
    if isinstance(value, torch.nn.Module):
        public.pop("training", None)
        tensors = [*value.parameters(recurse=False), *value.buffers(recurse=False)]
        own = public if _is_own(type(value)) else _changed(type(value), public, named=True)
        return "module", [type(value), own, tensors, list(value.children())]
    return "object", [type(value), public]


def _chosen_parameters(estimator: Any) -> dict[str, Any]:
    given = estimator.get_params(deep=False)
    return _changed(type(estimator), {k: v for k, v in given.items() if k not in _NO_EFFECT})


def _changed(cls: type, values: dict[str, Any], *, named: bool = False) -> dict[str, Any]:
    """The values that are not the constructor's defaults; if ``named``, only its arguments."""
    defaults = {name: each.default for name, each in _arguments(cls).items()}
    return {
        name: value
        for name, value in values.items()
        if (not named if name not in defaults else not _is_default(value, defaults[name]))
    }


def _is_default(value: Any, default: Any) -> bool:
    if value is default or default is inspect.Parameter.empty:
        return value is default
    return list(_spell(value, ())) == list(_spell(default, ()))


def _arguments(cls: type) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(cls.__init__).parameters  # type: ignore[misc]


def _is_own(definition: Any) -> bool:
    """Whether the user wrote this class or function. A library's code changes with its release."""
    package = (definition.__module__ or "").partition(".")[0]
    if package == "memorable" or package in sys.stdlib_module_names:
        return False
    path = getattr(sys.modules.get(package), "__file__", None) or ""
    return package == "__main__" or not re.search(r"(site|dist)-packages", path)


def _own_source(cls: type) -> str | None:
    with suppress(OSError, TypeError):
        return inspect.getsource(cls) if _is_own(cls) else None
    return None
