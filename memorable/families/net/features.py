"""What a network has learned to see in a row: the input of its last weight matrix."""

from dataclasses import replace

import torch
from torch import Tensor

from memorable.families.net.network import Network
from memorable.rows import Rows


def last_hidden(network: Network, X: Rows) -> Tensor:
    """``(m, width)``, as a mean over the positions that reach the latent, and so over no padding.

    With no such matrix, the latent stands in."""
    if not network.layout.matrices:
        return network.latent(X)
    head = replace(network, layout=network.layout.last())
    directions = torch.arange(1, network.n_latent + 1, device=network.device).expand(
        X.shape[0], 1, -1
    )
    parts = []
    for (layer,) in head.factors(X, directions):
        used = layer.grads.any(2) | ~layer.grads.any((2, 3))[..., None]
        parts.append((layer.inputs * used).sum(2) / used.sum(2))
    return torch.cat(parts).double()
