"""Choosing a device, and the one crossing between NumPy and torch.

Fitted state always rests on the CPU and moves to the device for the length of a call. That is
why a model fitted on a GPU unpickles and works on a machine without one.
"""

import copy
import dataclasses
from typing import Any, TypeAlias, TypeVar, cast

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import sparse
from torch import Tensor

Array: TypeAlias = NDArray[Any]

CPU = torch.device("cpu")
T = TypeVar("T")


def resolve_device(device: str | torch.device) -> torch.device:
    """The device that a ``device`` parameter names, or a ``ValueError`` if it cannot be used."""
    if isinstance(device, str) and device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        probe = torch.ones(1, dtype=torch.float64, device=torch.device(device))
        probe.item()
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:  # varies by backend
        cause = str(error).strip().splitlines()[0][:200]
        raise ValueError(
            f"device={device!r} is not available for float64 arithmetic here ({cause}). "
            "Use device='auto' or device='cpu'."
        ) from error
    return probe.device


def surviving_device(name: str) -> torch.device:
    """The device of an earlier fit, or the CPU if this machine does not have it."""
    try:
        return resolve_device(name)
    except ValueError:
        return CPU


def to_tensor(
    values: Any, device: torch.device, dtype: torch.dtype | None = torch.float64
) -> Tensor:
    """Host values as a dense tensor. It may share their memory, so never write to it."""
    array = values.toarray() if sparse.issparse(values) else np.asarray(values)
    if not (array.flags.writeable and array.dtype.isnative) or min(array.strides, default=0) < 0:
        array = array.astype(array.dtype.newbyteorder("="))
    return torch.from_numpy(array).to(device=device, dtype=dtype)


def to_numpy(tensor: Tensor) -> Array:
    """A tensor's values on the host. They may share its memory."""
    return tensor.detach().cpu().numpy()


def as_output(values: Tensor) -> Array:
    """A new array, without its last axis if that has length 1."""
    array = to_numpy(values)
    return np.array(array[..., 0] if array.shape[-1] == 1 else array)


def move(state: T, device: torch.device) -> T:
    """``state`` with its tensors on ``device``; the original is left as it is.

    It looks inside dataclasses, dicts, lists, tuples and torch modules.
    """
    moved: Any = state
    if isinstance(state, Tensor):
        moved = state.to(device)
    elif isinstance(state, torch.nn.Module):
        if any(t.device != device for t in (*state.parameters(), *state.buffers())):
            moved = copy.deepcopy(state).to(device)
    elif dataclasses.is_dataclass(state):
        moved = object.__new__(type(state))
        vars(moved).update(move(vars(state), device))
    elif isinstance(state, dict):
        moved = {key: move(value, device) for key, value in state.items()}
    elif type(state) in (list, tuple):
        moved = type(moved)(move(value, device) for value in moved)
    return cast(T, moved)
