"""Rows as a module takes them, and keeping them on its device."""

from typing import Any

import torch
from torch import Tensor

from memorable.devices import CPU, to_tensor
from memorable.memory import fits_in_memory
from memorable.samples import Batch, Loaded, Samples, mapped, tensors_of

# Rows are held only if this many copies would fit: reading them makes some, and so do refits.
_COPIES = 4
# The rows that show how large a dataset is.
_MEASURED_ROWS = 16


def as_inputs(X: Any, dtype: torch.dtype, device: torch.device, *, copy: bool = True) -> Batch:
    """Rows as a module takes them: by default a copy, since it may write to them.

    One tensor becomes ``dtype``. In a dict only floats do, and integers stay integers.
    """
    x = _as_batch(X)
    if not isinstance(x, dict):
        return x.to(device, dtype, copy=copy)

    def convert(each: Tensor) -> Tensor:
        whole = torch.bool if each.dtype is torch.bool else torch.int64
        return each.to(device, dtype if each.is_floating_point() else whole, copy=copy)

    return mapped(convert, x)


def _as_batch(X: Any) -> Batch:
    if isinstance(X, Samples | Loaded):
        return X.load()
    return X if isinstance(X, Tensor | dict) else to_tensor(X, CPU, None)


def bytes_of(X: Any) -> float:
    """About the memory that all these rows take as one batch."""
    some = X[:: max(1, X.shape[0] // _MEASURED_ROWS)]
    return float(sum(x.nbytes for x in tensors_of(_as_batch(some))) * X.shape[0] / some.shape[0])


def has_room_for(X: Any, device: torch.device) -> bool:
    """Whether ``loaded`` can take these rows."""
    size = _COPIES * bytes_of(X)
    return fits_in_memory(size, device) and (not isinstance(X, Samples) or fits_in_memory(size))


def loaded(X: Any, device: torch.device) -> Loaded:
    """All these rows on the device, in the types that they have."""
    return Loaded(mapped(lambda each: each.to(device), _as_batch(X)))


def padded_by_batch(X: Any) -> bool:
    """Whether a ``collate_fn`` makes the batches, so that short rows need little padding."""
    return isinstance(X, Samples) and X.collate is not None


def near(X: Any, device: torch.device) -> Any:
    """The rows, sent to a device in one copy if they fit there, for work in chunks."""
    stay = device.type == "cpu" or isinstance(X, Loaded) or padded_by_batch(X)
    return X if stay or not has_room_for(X, device) else loaded(X, device)
