"""Which layers of a module an approximate Hessian covers, and how well."""

import re

from torch import nn

from memorable.devices import Array
from memorable.families.net.network import Layout, Network
from memorable.families.net.probe import probe_rows
from memorable.modules import trained
from memorable.posterior.kronecker import WIDEST_FACTOR

_MATRIX_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)


def last_layer(network: Network, X: Array) -> Layout:
    """The parameters of the last Linear or convolution layer that runs and is trained."""
    layout, ran = network.layout, list[nn.Module]()
    with network.holding(network.dtype) as module:
        for layer in module.modules():
            if isinstance(layer, _MATRIX_LAYERS) and trained(layer):
                layer.register_forward_hook(lambda layer, *_: ran.append(layer))
        network.run(module, probe_rows(X), network.dtype)
        own = {id(parameter) for layer in ran[-1:] for parameter in layer.parameters()}
        names = tuple(name for name, parameter in trained(module).items() if id(parameter) in own)
    if names and set(names) <= set(layout.others):  # such as one under weight_norm
        return Layout({}, others=names, vectorized=layout.vectorized)
    if not layout.matrices:
        raise ValueError(
            "hessian='last_layer' needs a Linear or convolution layer with trainable weights, and "
            "this module has none. Use hessian='kron' or 'exact'."
        )
    return layout.last()


def weaker_layers(module: nn.Module, layout: Layout, *, factored: bool) -> dict[str, str]:
    """The layers that get less than two Kronecker factors, and what they get, in module order."""
    found = dict.fromkeys(layout.names, "diagonal") | dict.fromkeys(layout.left_out, "left out")
    for key in layout.matrices if factored else ():
        sides = layout.shape(module, key)
        kept = ("diagonal", "one factor", "")[sum(side <= WIDEST_FACTOR for side in sides)]
        found |= dict.fromkeys(key, kept)
    return named_layers(module, found)


def named_layers(module: nn.Module, found: dict[str, str]) -> dict[str, str]:
    """What is said of some parameters, said of their layers."""
    return {_layer_of(name): found[name] for name in trained(module) if found.get(name)}


def _layer_of(parameter: str) -> str:
    """The name of a parameter's layer, or its own if it belongs to the whole module."""
    return re.sub(r"\.parametrizations\..*|\.[^.]*$", "", parameter)
