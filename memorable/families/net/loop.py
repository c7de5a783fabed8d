"""The one training loop. It trains k models in step; a single network is the case k = 1.

Each model minimises its summed loss and prior, divided by its total weight. A step makes the same
calls for any k, and never waits for the device.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from memorable.devices import Array, to_numpy, to_tensor
from memorable.families.net.batches import Batches
from memorable.families.net.inputs import as_inputs, loaded
from memorable.families.net.mlp import MLP
from memorable.families.net.network import Network, own_dtype
from memorable.families.net.randomness import NOISE, PrivateRandom
from memorable.families.net.recipe import Recipe
from memorable.families.net.stack_draws import StackBatches
from memorable.fit import Data
from memorable.modules import State
from memorable.samples import Batch, Loaded, mapped, tensors_of


class Feed:
    """The training rows and their targets, ready to be cut into batches on a network's device."""

    def __init__(self, data: Data, network: Network, *, hold: bool) -> None:
        """With ``hold``, the rows are read once. Otherwise each batch is read when it is due."""
        self.network, device, dtype = network, network.device, own_dtype(network.module)
        self._dtype = torch.int64 if network.tokens else dtype
        self._X = data.X
        if hold:  # bytes stay bytes until they are in a batch
            held = loaded(data.X, device).batch
            self._X = Loaded(mapped(lambda x: x.to(dtype) if x.is_floating_point() else x, held))
            if network.tokens:
                self._X = Loaded(as_inputs(held, torch.int64, device, copy=False))
        self.target = to_tensor(data.target, device, dtype)
        #: As a user's loss or callback takes them: positions in ``classes_``, or else the targets.
        self.y = self.target if data.codes is None else to_tensor(data.codes, device, None)

    def __call__(self, index: Tensor) -> Batch:
        """These rows, as the module takes them. It may write to them."""
        held = isinstance(self._X, Loaded)
        rows = self._X[index if held else to_numpy(index)]
        return as_inputs(rows, self._dtype, self.network.device, copy=not held)


def augmented(augment: Callable[[Batch], Batch] | None, x: Batch) -> Batch:
    """A batch as training sees it."""
    if augment is None:
        return x
    count, changed = len(tensors_of(x)[0]), augment(x)
    if not isinstance(changed, Tensor | dict) or len(tensors_of(changed)[0]) != count:
        raise ValueError("augment must return a batch like the one that it is given.")
    return changed


class Step(NamedTuple):
    """One batch for each model."""

    #: The rows of one model after those of another.
    x: Batch
    #: Their positions, and the factors on their losses; both ``(k, size)``.
    rows: Tensor
    factor: Tensor


@dataclass
class Loop:
    """One run of a recipe, for the models with these ``(k, n)`` row weights and ``(k,)`` seeds."""

    recipe: Recipe
    feed: Feed
    row_weights: Array
    seeds: Array
    #: The trained parameters. In a stack they have the models along a first axis.
    weights: State
    optimizer: Any
    #: The latents ``(k, size, C)`` of a step.
    forward: Callable[[Step], Tensor]
    #: Whether the learning rate follows the recipe.
    scheduled: bool = True
    #: A further term of the summed objective.
    extra: Callable[[], Tensor] | None = None
    #: Called once the gradient is in ``weights``.
    on_gradient: Callable[[], None] = lambda: None
    n_steps: int = field(default=0, init=False)

    def __post_init__(self) -> None:
        recipe, device, seed = self.recipe, self.feed.network.device, int(self.seeds[0])
        sizes = recipe.batch_size, recipe.steps_per_epoch
        # A first fit is compared with its refits, even in a later release, so its order is fixed.
        self._batches: Batches | StackBatches = (
            Batches(self.row_weights[0], *sizes, seed, device)
            if self.seeds.tolist() == [recipe.seed]
            else StackBatches(self.row_weights, *sizes, self.seeds, device)
        )
        dtype = self.feed.target.dtype
        self._prior = to_tensor(recipe.precision / self._batches.totals, device, dtype)
        self._centre = {
            name: weight.detach().clone()
            for name, weight in self.weights.items()
            if recipe.from_start
        }
        self._noise: AbstractContextManager[None] = nullcontext()
        if recipe.augment or not isinstance(recipe.source, MLP):
            self._noise = PrivateRandom(seed, NOISE, device)

    def epochs(self) -> Iterator[Iterator[Step]]:
        """The steps of each epoch."""
        for index, factor in self._batches.epochs(self.recipe.epochs_to_run, self._prior.dtype):
            yield (self._drawn(index[step], factor[step]) for step in range(len(index)))

    def _drawn(self, index: Tensor, factor: Tensor) -> Step:
        x = self.feed(index.flatten())
        with self._noise if self.recipe.augment else nullcontext():
            return Step(augmented(self.recipe.augment, x), index, factor)

    def take(self, step: Step, *, report: bool = True) -> Tensor:
        """Move the weights. Returns each model's objective before that; empty unless ``report``."""
        if self.scheduled and self.n_steps:  # as a ratio, so that a callback's own changes stand
            ratio = self.recipe.rate(self.n_steps) / self.recipe.rate(self.n_steps - 1)
            for group in self.optimizer.param_groups:
                group["lr"] *= ratio
        found = []

        def closure() -> Tensor:
            found.append(self._gradient(step, report))
            self.on_gradient()
            return found[-1].sum()

        self.optimizer.step(closure)
        self.n_steps += 1
        return found[0]

    def _gradient(self, step: Step, report: bool) -> Tensor:
        likelihood, total = self.recipe.likelihood, float(self._batches.totals[0])
        target = self.feed.target.index_select(0, step.rows.flatten())
        target = target.unflatten(0, step.rows.shape)
        for weight in self.weights.values():
            weight.grad = None
        with torch.enable_grad(), self._noise:
            with self.feed.network.rounding():
                latent = self.forward(step).to(target.dtype)
            extra = None if self.extra is None else self.extra() / total
        pull = likelihood.rough_residual(latent.detach(), target).mul_(-step.factor[..., None])
        if extra is None or not extra.requires_grad:
            latent.backward(pull)
        else:
            torch.autograd.backward([latent, extra], [pull, torch.ones_like(extra)])
        with torch.no_grad():
            penalty = self._add_prior(report)
            if not report:
                return pull.new_empty(0)
            loss = (likelihood.loss(latent, target) * step.factor).sum(1) + penalty
            return loss if extra is None else loss + extra

    def _add_prior(self, report: bool) -> Tensor | float:
        """Add its gradient to one that may be missing or sparse, and ``report`` its value."""
        squares: Tensor | float = 0.0
        for name, weight in self.weights.items():
            weight.grad = (
                torch.zeros_like(weight) if weight.grad is None else weight.grad.to_dense()
            )
            if self.recipe.precision:
                away = weight - self._centre[name] if self._centre else weight
                shape = (-1, *[1] * (weight.ndim - 1))[: weight.ndim]
                weight.grad.addcmul_(away, self._prior.reshape(shape))
                if report:
                    squares = squares + away.square().reshape(len(self._prior), -1).sum(1)
        return self._prior * squares / 2


def blew_up(first_loss: Any, last_loss: Any) -> Any:
    """Whether a loss has run away, even if it has not overflowed yet."""
    return last_loss > 1e6 * (abs(first_loss) + 1)
