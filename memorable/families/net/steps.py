"""The batches of one training run, and the gradient of the objective on each."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from memorable.devices import Array, move, to_numpy, to_tensor
from memorable.families.net.eval_mode import evaluating
from memorable.families.net.mlp import MLP
from memorable.families.net.network import (
    Network,
    as_inputs,
    as_latent,
    call,
    main_output,
    own_dtype,
)
from memorable.families.net.randomness import NOISE, Stream
from memorable.families.net.recipe import Recipe, device_rows
from memorable.fit import Data
from memorable.samples import Batch, Samples, mapped, tensors_of

#: An extra term of the summed objective, as a function of the module that is being trained.
Extra: TypeAlias = Callable[[nn.Module], Tensor]

# The logit of a class that is ruled out: its probability is 0 even in float64.
_RULED_OUT = -1e4


class Run:
    """One run's data on the device, and its place in them."""

    def __init__(
        self,
        recipe: Recipe,
        network: Network,
        data: Data,
        device: torch.device,
        seed: int,
        extra: Extra | None = None,
        allowed: Array | None = None,
    ) -> None:
        self.recipe, self.extra, self.step = recipe, extra, 0
        #: The first step's loss, and the latest.
        self.losses = [0.0, 0.0]
        self.data, self.network, self.device = data, network, device
        self.X, self.input_dtype = (
            None,
            torch.int64 if network.tokens else own_dtype(network.module),
        )
        if not isinstance(data.X, Samples):
            self.X = device_rows(data.X, network, device)[0]
        self.centre = move(recipe.prior_centre(seed), device)
        self.target = to_tensor(data.target, device, own_dtype(network.module))
        self.y = self.target if data.codes is None else to_tensor(data.codes, device, None)
        self.barred = None if allowed is None else to_tensor(~allowed, device, None)
        self.batches = recipe.batches(data.weight, seed)
        self.stream: AbstractContextManager[None] = nullcontext()
        if recipe.augment or not isinstance(recipe.source, MLP):
            self.stream = Stream(seed, NOISE, device)

    def epoch(self) -> Iterator[tuple[Batch, Tensor]]:
        """Batches as skorch's callbacks expect them."""
        rows, factors = self.batches.epoch()
        index = to_tensor(rows, self.device, None)
        factor = to_tensor(factors, self.device, self.target.dtype)
        for step in range(len(rows)):
            self.rows, self.factor = index[step], factor[step]
            yield self.inputs(rows[step], self.rows), self.y.index_select(0, self.rows)

    def inputs(self, rows: Array, index: Tensor) -> Batch:
        """One batch as the module trains on it. ``index`` is ``rows`` on the device."""
        if self.X is None:
            x = as_inputs(self.data.X[rows], self.input_dtype, self.device)
        else:
            x = self.X.index_select(0, index).to(self.input_dtype)
        if self.recipe.augment is None:
            return x
        with self.stream:
            changed: Batch = self.recipe.augment(x)
        if not isinstance(changed, Tensor | dict) or len(tensors_of(changed)[0]) != len(rows):
            raise ValueError("augment must return a batch like the one that it is given.")
        return changed

    def held_out_loss(self, module: nn.Module) -> float:
        """The mean loss of the rows that decide when to stop."""
        rows, network = np.asarray(self.recipe.held_out), self.network
        with evaluating(module), torch.no_grad():
            outputs = [
                call(module, as_inputs(self.data.X[rows[part]], self.input_dtype, self.device))
                for part in network.slices(len(rows), 2 * network.width, "Validating")
            ]
        latent = torch.cat([as_latent(each, network.n_latent) for each in outputs]).double()
        losses = self.recipe.likelihood.loss(latent, to_tensor(self.data.target[rows], self.device))
        share = self.data.class_weight
        weight = None if share is None else share[np.asarray(self.data.codes)[rows]]
        return float(np.average(to_numpy(losses), weights=weight))

    def backward(
        self, module: nn.Module, weights: dict[str, nn.Parameter], x: Batch
    ) -> tuple[Tensor, Tensor]:
        """Leave this batch's gradient in ``weights``; return the objective and the output."""
        recipe, total = self.recipe, self.batches.total
        target = self.target.index_select(0, self.rows)
        with self.stream:
            again = recipe.optimizer is torch.optim.LBFGS
            output = main_output(call(module, mapped(Tensor.clone, x) if again else x))
            extra = None if self.extra is None else self.extra(module) / total
        latent = as_latent(output, target.shape[1])
        if self.barred is not None:
            latent = latent.masked_fill(self.barred[self.rows], _RULED_OUT)
        fixed = latent.detach()
        loss = recipe.likelihood.loss(fixed, target) @ self.factor
        gradient = recipe.loss_gradient(fixed, target, self.factor)
        if extra is None or not extra.requires_grad:
            latent.backward(gradient)
        else:
            torch.autograd.backward([latent, extra], [gradient, torch.ones_like(extra)])
            loss = loss + extra.detach()
        with torch.no_grad():
            decay = recipe.precision / total
            for name, weight in weights.items():
                centre = None if self.centre is None else self.centre[name]
                add_prior_gradient(weight, decay, centre)
                flat = (weight if centre is None else weight - centre).reshape(-1)
                loss = loss.add(flat @ flat, alpha=decay / 2)
        return loss, output.detach()


def add_prior_gradient(weight: Tensor, decay: float | Tensor, centre: Tensor | None = None) -> None:
    """Add ``decay * (weight - centre)`` to the gradient, which may be missing or sparse."""
    away = weight if centre is None else weight - centre
    gradient = torch.zeros_like(weight) if weight.grad is None else weight.grad.to_dense()
    if isinstance(decay, Tensor):
        weight.grad = gradient.addcmul_(away, decay)
    else:
        weight.grad = gradient.add_(away, alpha=decay)
