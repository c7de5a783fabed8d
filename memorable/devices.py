"""Choosing a device, and the one crossing between NumPy and torch.

Fitted state always has its home on the CPU, so a model fitted on a GPU unpickles and works on a
machine without one. A copy stays on the device between calls, until memory there runs short.
"""

import dataclasses
import re
import threading
import warnings
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import cache, lru_cache
from typing import Any, TypeAlias, TypeVar, cast

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import sparse
from torch import Tensor

from memorable.modules import duplicate, recording

Array: TypeAlias = NDArray[Any]

CPU = torch.device("cpu")
T = TypeVar("T")

# torch loads CUDA's linear algebra on first use, and two threads must not do that at once.
_FIRST_USE = threading.Lock()
# How CUDA, its libraries and the CPU's allocators say so in a plain RuntimeError.
_OUT_OF_MEMORY = re.compile("out of memory|ALLOC(ATION)?_FAILED|DefaultCPUAllocator|bad_alloc")
# By the ``id`` of some state on the CPU: what is kept of it on each other device.
_KEPT: dict[int, dict[torch.device, Any]] = {}


def resolve_device(device: str | torch.device) -> torch.device:
    """The device that a ``device`` parameter names, or a ``ValueError`` if it cannot be used."""
    auto = isinstance(device, str) and device == "auto"
    name = ("cuda" if torch.cuda.is_available() else "cpu") if auto else device
    try:
        with _FIRST_USE:
            return _tried(torch.empty(0, device=torch.device(name)).device)
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:  # varies by backend
        cause = str(error).strip().partition("\n")[0][:200]
        if not auto:
            raise ValueError(
                f"device={device!r} is not available for float64 arithmetic here ({cause}). "
                "Use device='auto' or device='cpu'."
            ) from error
    warnings.warn(
        f"There is a CUDA device, but it cannot be used ({cause}), so the CPU is. Pass "
        "device='cpu' to silence this.",
        UserWarning,
        stacklevel=2,
    )
    return CPU


@cache
def _tried(device: torch.device) -> torch.device:
    """A device on which a kernel, a product and a factorisation have run."""
    one = torch.ones(1, 1, dtype=torch.float64, device=device)
    torch.linalg.cholesky_ex(one @ one).L.item()
    return device


def surviving_device(name: str) -> torch.device:
    """The device of an earlier fit, or the CPU if this machine does not have it."""
    try:
        return resolve_device(name)
    except ValueError:
        return CPU


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an error says that memory ran out, on any device."""
    named = _OUT_OF_MEMORY.search(str(error)) is not None
    return named or isinstance(error, MemoryError | torch.OutOfMemoryError)


def true_float32() -> bool:
    """Whether float32 products have their full precision, which a torch setting can give up."""
    with suppress(RuntimeError):  # raised once the setting differs between backends
        return torch.get_float32_matmul_precision() == "highest"
    return False


def to_tensor(
    values: Any, device: torch.device, dtype: torch.dtype | None = torch.float64
) -> Tensor:
    """Host values as a dense tensor. It may share their memory, so never write to it."""
    array = values.toarray() if sparse.issparse(values) else np.asarray(values)
    if not (array.flags.writeable and array.dtype.isnative) or min(array.strides, default=0) < 0:
        array = array.astype(array.dtype.newbyteorder("="))
    return torch.from_numpy(array).to(device=device, dtype=dtype)


@lru_cache(maxsize=64)
def constant(values: tuple[float, ...], device: torch.device, dtype: torch.dtype) -> Tensor:
    """A few numbers that stay on the device, as copying them there would wait for it each time."""
    with recording():
        return torch.tensor(values, device=device, dtype=dtype)


def to_numpy(tensor: Tensor) -> Array:
    """A tensor's values on the host. They may share its memory."""
    return tensor.detach().cpu().numpy()


def as_output(values: Tensor) -> Array:
    """A new array, without its last axis if that has length 1."""
    array = to_numpy(values)
    return np.array(array[..., 0] if array.shape[-1] == 1 else array)


def move(state: T, device: torch.device) -> T:
    """``state`` with its tensors on ``device``; the original is left as it is.

    It looks inside dataclasses, dicts, lists, tuples and torch modules, unless they have a
    ``moved_to`` of their own.
    """
    moved: Any = state
    if isinstance(state, Tensor):
        moved = state.to(device)
    elif hasattr(type(state), "moved_to"):
        moved = moved.moved_to(device)
    elif isinstance(state, torch.nn.Module):
        if any(t.device != device for t in (*state.parameters(), *state.buffers())):
            moved = duplicate(state).to(device)
    elif dataclasses.is_dataclass(type(state)):
        moved = object.__new__(type(state))
        vars(moved).update(move(vars(state), device))
    elif isinstance(state, dict):
        moved = {key: move(value, device) for key, value in state.items()}
    elif type(state) in (list, tuple):
        moved = type(moved)(move(value, device) for value in moved)
    return cast(T, moved)


def kept(owner: Any, device: torch.device, make: Callable[[], T]) -> T:
    """What ``make`` puts on a device, made once while ``owner`` lives. It must not refer to that.

    Nothing is kept for the CPU, which has the owner itself.
    """
    if device.type == "cpu":
        return make()
    if id(owner) not in _KEPT:
        weakref.finalize(owner, _KEPT.pop, id(owner), None)
    copies = _KEPT.setdefault(id(owner), {})
    if (found := copies.get(device)) is None:
        with recording():
            found = copies[device] = make()
    return cast(T, found)


def resident(state: T, device: torch.device) -> T:
    """``move`` for fitted state, which never changes, and so stays on the device between calls."""
    return kept(state, device, lambda: move(state, device))


def evict(device: torch.device) -> bool:
    """Drop all that is kept on a device, and say whether there was any."""
    dropped = [copies.pop(device, None) for copies in list(_KEPT.values())]
    return any(each is not None for each in dropped)
