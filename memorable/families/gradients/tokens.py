"""Splitting the slope of one row's loss, along a step of the weights, among its tokens."""

from contextlib import suppress

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from memorable.devices import Array, to_numpy
from memorable.families.gradients.reader import backward
from memorable.families.gradients.trial import Setup
from memorable.modules import State, recording
from memorable.samples import Samples


@recording()
def token_slopes(setup: Setup, row: Samples, step: State) -> Array:
    """In the shape of the row's loss."""
    names = list(step)

    def losses(module: nn.Module) -> Tensor:
        return setup.loss(module, setup.reader.batch(row))[0]

    def along(gradients: list[Tensor]) -> Tensor:
        return torch.stack(
            [(x * step[name]).sum() for name, x in zip(names, gradients, strict=True)]
        ).sum()

    with setup.reader.lend() as module:
        # The gradient is linear in the tokens' weights, so a second backward pass splits it. Fused
        # attention allows none, and nor do some other layers.
        with suppress(RuntimeError), sdpa_kernel(SDPBackend.MATH):
            values = losses(module)
            weights = torch.ones_like(values, requires_grad=True)
            parameters = [module.get_parameter(name) for name in names]
            found = torch.autograd.grad(
                values, parameters, weights, create_graph=True, materialize_grads=True
            )
            total = along([each.to_dense() for each in found])
            slopes = torch.autograd.grad(total, weights)[0]
            if abs(slopes.sum() - total) <= 1e-2 * slopes.abs().sum():
                return to_numpy(slopes.double())
        values = losses(module)
        each_token = (losses(module).flatten()[token] for token in range(values.numel()))
        slopes = torch.stack([along(backward(module, each, names)) for each in each_token])
    return to_numpy(slopes.double().view(values.shape))
