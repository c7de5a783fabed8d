"""Eval mode in which gradients can still be taken, on every device."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

_RECURRENT = (nn.RNN.forward, nn.LSTM.forward, nn.GRU.forward)


def differentiable_eval(module: nn.Module) -> nn.Module:
    """Turn off dropout and batch statistics, in place.

    cuDNN's recurrent layers refuse a backward pass in eval mode. Without dropout they compute the
    same in training mode, so they are left in that. A TransformerEncoder has a shortcut, which it
    takes only without gradients and which gives other values at padding, so that is turned off.
    """
    for layer in module.modules():
        layer.training = type(layer).forward in _RECURRENT
        if layer.training:
            vars(layer)["dropout"] = 0.0
        if isinstance(layer, nn.TransformerEncoder):
            layer.use_nested_tensor = False
    return module


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """``differentiable_eval`` for the length of a block."""
    before = [
        (vars(layer), name, vars(layer)[name])
        for layer in module.modules()
        for name in ("training", "dropout", "use_nested_tensor")
        if name in vars(layer)
    ]
    differentiable_eval(module)
    try:
        yield
    finally:
        for attributes, name, value in before:
            attributes[name] = value
