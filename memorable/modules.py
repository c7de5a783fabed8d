"""Copying torch modules, lending them other weights, and differentiating them in any state."""

import copy
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, TypeAlias, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.overrides import TorchFunctionMode

T = TypeVar("T")

#: Parameters and buffers by name.
State: TypeAlias = dict[str, Tensor]

_LOCKS: "WeakKeyDictionary[nn.Module, threading.RLock]" = WeakKeyDictionary()


def _lock(module: nn.Module) -> threading.RLock:
    """What keeps other threads out while a module holds weights that are not its own."""
    return _LOCKS.setdefault(module, threading.RLock())


def named_state(module: nn.Module) -> State:
    """A module's parameters and buffers."""
    with _lock(module):
        return {**dict(module.named_parameters()), **dict(module.named_buffers())}


def trained(module: nn.Module) -> dict[str, nn.Parameter]:
    """The parameters that are not frozen."""
    with _lock(module):
        return {name: p for name, p in module.named_parameters() if p.requires_grad}


class Holding:
    """Within ``with``, a module computes with ``state`` in place of its own tensors.

    Its layers get other attribute dicts for that time. So a change of mode, a hook, or a tensor
    that ``forward`` caches never reaches the module. Unlike under ``functional_call``, a backward
    pass in the block sees the same weights. The block can be entered many times.
    """

    def __init__(self, module: nn.Module, state: State) -> None:
        self._module, self._lock = module, _lock(module)
        with self._lock:
            lent = {id(own): state[name] for name, own in named_state(module).items()}
            self._waiting = [(layer, _with(lent, vars(layer))) for layer in module.modules()]

    def __enter__(self) -> nn.Module:
        self._lock.acquire()
        self._swap()
        return self._module

    def __exit__(self, *exception: object) -> None:
        self._swap()
        self._lock.release()

    def _swap(self) -> None:
        waiting, self._waiting = self._waiting, [(x, vars(x)) for x, _ in self._waiting]
        for layer, attributes in waiting:
            object.__setattr__(layer, "__dict__", attributes)


def _with(lent: dict[int, Tensor], value: Any) -> Any:
    """A copy of nested containers, with some of the tensors in them replaced."""
    if type(value) in (dict, OrderedDict):
        return type(value)({key: _with(lent, each) for key, each in value.items()})
    if type(value) in (list, tuple, set):
        return type(value)(_with(lent, each) for each in value)
    return lent.get(id(value), value)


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
    alone = _lock(value) if isinstance(value, nn.Module) else nullcontext()
    with alone, recording(), Detaching():
        result = copy.deepcopy(value, copies)
    for each in copies.values():
        if isinstance(each, nn.Module) and parametrize.is_parametrized(each):
            each.__class__ = type(parametrized(*_description(each)))
        hooks = vars(each)["_forward_hooks"] if isinstance(each, nn.Module) else {}
        hooks.update({key: needs_grad for key, hook in hooks.items() if _is_input_hook(hook)})
    return result


def needs_copy_to_pickle(module: nn.Module) -> bool:
    """Whether only its ``duplicate`` can be pickled."""
    hooks = (hook for each in module.modules() for hook in vars(each)["_forward_hooks"].values())
    return any(map(parametrize.is_parametrized, module.modules())) or any(
        map(_is_input_hook, hooks)
    )


def _is_input_hook(hook: Any) -> bool:
    return getattr(hook, "__name__", None) == "make_inputs_require_grads"


def needs_grad(layer: nn.Module, inputs: Any, output: Tensor) -> None:
    """Hugging Face's ``enable_input_require_grads`` hook. Pickles name this: never move it."""
    output.requires_grad_()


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
