"""Splitting the slope of one row's loss, along a step of the weights, among its tokens."""

from collections.abc import Mapping
from contextlib import suppress

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from memorable.devices import Array, to_numpy
from memorable.families.gradients.batches import leaves
from memorable.families.gradients.reader import backward
from memorable.families.gradients.trial import Setup
from memorable.families.net.taps import as_matrices
from memorable.modules import State, recording
from memorable.samples import Samples


@recording()
def token_slopes(setup: Setup, row: Samples, step: State) -> Array:
    """In the shape of the row's loss; or if that is one number, of its input tokens."""
    with setup.reader.lend() as module, torch.no_grad():
        whole = setup.loss(module, setup.reader.batch(row)).ndim < 2
    return (_by_position if whole else _by_loss)(setup, row, step)


def _by_position(setup: Setup, row: Samples, step: State) -> Array:
    """The slope that the layers have at each position. What acts on none is shared evenly."""
    reader, batch = setup.reader, setup.reader.batch(row)
    named = [batch["input_ids"]] if isinstance(batch, Mapping) and "input_ids" in batch else []
    inputs = (x for x in (*named, *leaves(batch)) if isinstance(x, Tensor) and x.ndim == 2)
    tokens = next((each for each in inputs if not each.is_floating_point()), None)
    if tokens is None:
        raise ValueError(
            "These rows have no tokens. To split an effect in another way, let the loss return "
            "(rows, parts)."
        )
    slopes = torch.zeros(tokens.shape[1], dtype=reader.precision, device=reader.device)
    rest = slopes.sum()
    for matrix, uses in zip(
        reader.matrices, next(reader.gradients(setup.loss, row)).uses, strict=True
    ):
        parts = [step[name][None] for name in matrix.key]
        moved = as_matrices(parts, transposed=matrix.transposed).reshape(matrix.shape)
        for left, right in uses:
            along = (
                left[0].to(moved).T @ moved
                if left.is_floating_point()
                else moved[left[0]] * (left >= 0).T
            )
            found = along.trace() if right is None else (along * right[0].T).sum(1)
            if found.shape == slopes.shape:
                slopes += found
            else:
                rest += found.sum()
    real = slopes != 0 if slopes.any() else slopes == 0  # padding has no slope
    return to_numpy((slopes + rest * real / real.sum()).double())


def _by_loss(setup: Setup, row: Samples, step: State) -> Array:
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
