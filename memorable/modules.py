"""Copying torch modules, and differentiating them, whatever state they and torch are in."""

import copy
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.overrides import TorchFunctionMode

T = TypeVar("T")


@contextmanager
def recording() -> Iterator[None]:
    """Undo a caller's ``torch.no_grad()`` or ``torch.inference_mode()``. Also a decorator.

    Autograd refuses tensors that were made in inference mode, so make or copy its inputs inside.
    """
    with torch.inference_mode(False), torch.enable_grad():
        yield


class Detaching(TorchFunctionMode):
    """Lets ``copy.deepcopy`` pass tensors that a forward pass left behind, without their graphs.

    The weight of a layer under ``weight_norm`` or ``spectral_norm`` is one.
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **(kwargs or {}))


def duplicate(value: T) -> T:
    """A deep copy of a module, or of what holds one, that can be trained and pickled."""
    copies: dict[int, Any] = {}
    with recording(), Detaching():
        result = copy.deepcopy(value, copies)
    for each in copies.values():
        if isinstance(each, nn.Module) and parametrize.is_parametrized(each):
            each.__class__ = type(parametrized(*_description(each)))
    return result


def parametrized(base: type, names: tuple[str, ...]) -> Any:
    """An empty layer that computes these tensors from its ``parametrizations``.

    torch's own class for such a layer refuses to be pickled. Pickles name this function instead:
    never move it.
    """

    def computed(name: str) -> property:
        return property(
            lambda layer: layer.parametrizations[name](),
            lambda layer, value: layer.parametrizations[name].right_inverse(value),
        )

    members = {name: computed(name) for name in names} | {"__reduce_ex__": _reduce}
    return object.__new__(type(f"Parametrized{base.__name__}", (base,), members))


def _description(layer: Any) -> tuple[type, tuple[str, ...]]:
    return parametrize.type_before_parametrizations(layer), tuple(layer.parametrizations)


def _reduce(layer: nn.Module, protocol: int) -> tuple[Any, ...]:
    # weight_norm adds a local function there, which only renames the keys of old checkpoints.
    state = layer.__getstate__() | {"_load_state_dict_pre_hooks": OrderedDict()}
    return parametrized, _description(layer), state
