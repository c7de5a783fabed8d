"""Refusing, before it is trained, a network that would not fit in memory.

The counts of copies are measured peaks, with some room.
"""

from itertools import pairwise

import torch
from torch import nn

from memorable.families.net.mlp import MLP
from memorable.families.net.network import Network, own_dtype
from memorable.families.net.recipe import Recipe
from memorable.memory import CHUNK_VALUES, require_memory
from memorable.modules import trained
from memorable.posterior.kronecker import WIDEST_FACTOR

# Bytes for each weight: to try a user's module on a few rows in float64, if the weight is trained
# and if it is frozen, and to train and score any network.
_PROBED, _FROZEN, _TRAINED = 176, 32, 64


def large_tables(module: nn.Module) -> tuple[str, ...]:
    """The trained embeddings whose gradient for one row would fill a chunk of memory."""
    layers = [each for each in module.modules() if isinstance(each, nn.Embedding | nn.EmbeddingBag)]
    large = {id(each.weight) for each in layers if each.weight.numel() > CHUNK_VALUES}
    names = tuple(name for name, weight in trained(module).items() if id(weight) in large)
    return names if len(names) < len(trained(module)) else ()


def require_room_for_weights(source: MLP | nn.Module) -> None:
    """For a module, or for the plan of one that is yet to be built."""
    if isinstance(source, MLP):
        count = sum((n_in + 1) * n_out for n_in, n_out in pairwise(source.sizes))
        needed, remedy = _TRAINED * count, "Lower hidden_layer_sizes, or use fewer features."
    else:
        count = sum(each.numel() for each in source.parameters())
        large = large_tables(source)
        needed = sum(
            each.numel() * (_PROBED if each.requires_grad and name not in large else _FROZEN)
            for name, each in source.named_parameters()
        )
        remedy = "Freeze some layers with requires_grad=False, or use a smaller module."
    require_memory(needed, f"A network of {count:,} weights", remedy)


def require_room_for_batches(recipe: Recipe, network: Network, device: torch.device) -> None:
    """The activations of one batch, and their gradients."""
    require_memory(
        2 * own_dtype(network.module).itemsize * recipe.batch_size * network.width,
        f"Training on batches of {recipe.batch_size:,} rows",
        "Lower batch_size.",
        device,
    )


def require_room_for_factors(network: Network, device: torch.device) -> None:
    """Every Kronecker factor with its basis, and the work of decomposing the widest."""
    weights = [network.module.get_parameter(key[0]) for key in network.layout.matrices]
    sides = [side for each in weights for side in (len(each), each[0].numel())]
    squares = [side**2 for side in sides if side <= WIDEST_FACTOR]
    require_memory(
        2 * network.dtype.itemsize * sum(squares)
        + 32 * max(squares, default=0)
        + _TRAINED * sum(each.numel() for each in weights),
        "hessian='kron' for this network",
        "Use hessian='last_layer' or 'diag', freeze some layers, or make them narrower.",
        device,
    )
