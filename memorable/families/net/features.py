"""What a network has learned to see in a row: the input of its last weight matrix."""

from dataclasses import replace

import torch
from torch import Tensor

from memorable.families.net.network import Layout, Network
from memorable.rows import Rows


def last_hidden(network: Network, X: Rows) -> Tensor:
    """``(m, width)``, as a mean over positions. With no such matrix, the latent stands in."""
    if not network.layout.matrices:
        return network.latent(X)
    head = replace(network, layout=Layout(dict(list(network.layout.matrices.items())[-1:])))
    directions = torch.zeros(X.shape[0], 1, network.n_latent, device=network.device)
    return torch.cat([layers[0].inputs.mean(2) for layers in head.factors(X, directions)]).double()
