"""The stored form of fitted values: plain arrays, numbers and strings, with a version.

A class is stored under a tag, so a file names none of them, and they are free to move. Objects
that the user gave, such as a torch module, a kernel or a pandas index, pass through as they are.
"""

from collections.abc import Callable
from dataclasses import is_dataclass
from importlib import import_module
from typing import Any, TypeAlias, TypeVar

import numpy as np
import torch

from memorable.devices import CPU, to_numpy, to_tensor

#: Raise this when a stored field is renamed or reshaped, and add the step to ``migration.py``.
VERSION = 3

#: ``{"kind": ..., "value": ...}``. A value that is held twice is one node, which pickle keeps.
Node: TypeAlias = dict[str, Any]

# A tag starts with one of these words. Importing that module makes its classes known.
_HOMES = {
    "likelihood": "likelihoods",
    "posterior": "posterior",
    "fit": "fit",
    "samples": "samples",
    "linear": "families.linear.trainer",
    "gp": "families.gp.trainer",
    "net": "families.net.trainer",
    "gradients": "families.gradients.attribution",
    "inputs": "estimators.inputs",
    "foreign": "estimators.foreign.kinds",
    "skorch": "estimators.foreign.skorch_trainer",
    "datamodel": "datamodel",
    "stream": "applications.continual.stream",
    "tasks": "applications.continual.tasks",
}
_CLASSES: dict[str, type] = {}
_TAGS: dict[type, str] = {}

C = TypeVar("C", bound=type)


def stored(tag: str) -> Callable[[C], C]:
    """Mark a class whose instances are saved with an estimator. Never change or reuse a tag.

    A dataclass is stored by its attributes. Any other class keeps its own ``__getstate__``.
    """

    def register(cls: C) -> C:
        _CLASSES[tag], _TAGS[cls] = cls, tag
        cls.__reduce__ = _reduce  # type: ignore[assignment]
        return cls

    return register


def _reduce(self: Any) -> tuple[Any, ...]:
    if is_dataclass(self):
        return decode, (encode(self),)
    blank = {"version": VERSION, "root": {"kind": _TAGS[type(self)], "value": {}}}
    return decode, (blank,), self.__getstate__()


def encode(value: Any) -> dict[str, Any]:
    """The stored form of a value. It may share the value's arrays."""
    nodes: dict[int, Node] = {}

    def visit(each: Any) -> Any:
        if id(each) in nodes:
            return nodes[id(each)]
        node: Node
        if type(each) in (list, tuple):
            node = {"kind": type(each).__name__, "value": [visit(part) for part in each]}
        elif type(each) is dict or (is_dataclass(each) and type(each) in _TAGS):
            parts = each if type(each) is dict else vars(each)
            kind = _TAGS.get(type(each), "dict")
            node = {"kind": kind, "value": {name: visit(part) for name, part in parts.items()}}
        elif type(each) is torch.Tensor:  # an axis that only repeats its values is stored once
            once = each[tuple(slice(None if step else 1) for step in each.stride())]
            node = {"kind": "tensor", "value": to_numpy(once), "shape": list(each.shape)}
        elif isinstance(each, np.ndarray):
            node = {"kind": "array", "value": each}
        elif isinstance(each, torch.dtype):
            node = {"kind": "dtype", "value": str(each).removeprefix("torch.")}
        else:
            return each
        nodes[id(each)] = node
        return node

    return {"version": VERSION, "root": visit(value)}


def decode(saved: dict[str, Any]) -> Any:
    """The value that ``encode`` stored, on the CPU. Pickles name this function: never move it."""
    check_version(saved["version"])
    values: dict[int, Any] = {}

    def visit(node: Any) -> Any:
        if type(node) is not dict:
            return node
        if id(node) not in values:
            values[id(node)] = build(node["kind"], node["value"], node)
        return values[id(node)]

    def build(kind: str, value: Any, node: Node) -> Any:
        if kind in ("list", "tuple"):
            return (list if kind == "list" else tuple)(map(visit, value))
        if kind == "tensor":
            return to_tensor(value, CPU, None).expand(node["shape"])
        if kind in ("array", "dtype"):
            return value if kind == "array" else getattr(torch, value)
        parts = {name: visit(part) for name, part in value.items()}
        if kind == "dict":
            return parts
        built: Any = object.__new__(class_of(kind))
        vars(built).update(parts)
        return built

    return visit(saved["root"])


def class_of(tag: str) -> type:
    """The class that is stored under a tag."""
    import_module(f"memorable.{_HOMES[tag.partition('.')[0]]}")
    return _CLASSES[tag]


def check_version(version: int) -> None:
    """Refuse what a later release saved."""
    if version > VERSION:
        raise ValueError(
            f"This model was saved with state version {version}, and this release reads versions "
            f"up to {VERSION}. Upgrade scikit-memorable."
        )
