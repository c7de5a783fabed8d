"""Computing in the precision of the weights, where torch is set to use less."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from memorable.devices import true_float32

_DEVICES = ("cpu", "cuda")


@contextmanager
def without_autocast() -> Iterator[None]:
    """Undo a caller's ``torch.autocast``. Also a decorator."""
    with ExitStack() as stack:
        for each in filter(torch.is_autocast_enabled, _DEVICES):
            stack.enter_context(torch.autocast(each, enabled=False))
        yield


def end_autocast(layer: nn.Module, inputs: Any) -> None:
    """A hook that turns off the autocast around a layer, for the rest of that block.

    A Hugging Face Trainer with ``bf16`` or ``fp16`` leaves one in its model's ``forward``.
    """
    for each in _DEVICES:
        torch.set_autocast_enabled(each, False)


def rounding(module: nn.Module, device: torch.device, dtype: torch.dtype) -> torch.dtype:
    """A type with the digits that the module's products keep.

    TF32 has those of float16, and cuDNN uses it by default for convolutions and recurrent layers.
    """
    cudnn = device.type == "cuda" and (
        any(each.ndim > 2 for each in module.parameters())
        or any(isinstance(each, nn.RNNBase) for each in module.modules())
    )
    return torch.float16 if dtype is torch.float32 and (cudnn or not true_float32()) else dtype
