"""Training many copies of a network at once, each on its own subset."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, cast

import numpy as np
import torch
from torch import Tensor, optim

from memorable.devices import CPU, Array, is_out_of_memory, move, to_tensor
from memorable.families.net.layer_stack import LayerStack, State, named_state
from memorable.families.net.network import Network, own_dtype, trained
from memorable.families.net.recipe import Recipe, blew_up, device_rows
from memorable.families.net.stack_draws import Dropouts, StackBatches
from memorable.families.net.steps import add_prior_gradient
from memorable.families.net.trunk import training_mode
from memorable.fit import Fit, NotStackableError, Stack, StackPlan
from memorable.memory import chunks
from memorable.modules import duplicate, recording
from memorable.rows import Rows
from memorable.samples import Samples

if TYPE_CHECKING:
    from memorable.families.net.trainer import NetFit

# These treat every number alone, so one of them over a stack is one for each model.
_ELEMENTWISE = (
    *(optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam),
    *(optim.SGD, optim.RMSprop, optim.Adagrad, optim.Adadelta),
)
# A CPU gains nothing once the working memory of a stack has outgrown its cache. A model that takes
# over half of this is trained alone.
_CACHE_BYTES = 2**25


class NetStack(Stack):
    """Each model has the first weights and the batches of a refit, and dropout masks of its own.

    A step makes the same calls for any number of models, and never waits for the device.
    """

    @recording()
    def __init__(self, recipe: Recipe, network: Network, plan: StackPlan) -> None:
        _check_recipe(recipe)
        if not trains_on_tensors(recipe, plan.fit.data.X) or isinstance(plan.queries, Samples):
            raise NotStackableError("A dataset, a dict, augment and train_fn serve one at a time.")
        self._recipe, self._network, self._plan = recipe, network, plan
        data, self._dtype = plan.fit.data, own_dtype(network.module)
        self._X, self._input_dtype = device_rows(data.X, network, plan.device)
        self._target = to_tensor(data.target, plan.device, self._dtype)
        self._queries = to_tensor(plan.queries, plan.device, None)
        self.layers = LayerStack(duplicate(network.module).to(plan.device), network.n_latent)
        n_weights = sum(each.numel() for each in named_state(network.module).values())
        working = self._dtype.itemsize * (5 * n_weights + 3 * recipe.batch_size * network.width)
        n_outputs = len(self._queries) * network.n_latent
        self.bytes_per_model = working + StackBatches.bytes_for(len(data.weight)) + 16 * n_outputs
        self.best_size = 1024
        if plan.device.type == "cpu":
            self.best_size = int(np.clip(_CACHE_BYTES // working, 1, 128))
        self._try_a_step()

    def _try_a_step(self) -> None:
        seeds, device = np.arange(2), self._plan.device
        x = self._X[: self._recipe.batch_size].to(self._input_dtype)
        try:
            state = self._first_state(seeds)
            training_mode(self.layers.module, self._recipe.tail)
            with torch.enable_grad():
                self.layers(state, torch.stack([x, x]), Dropouts(seeds, device)).sum().backward()
            self._predict(state, self._queries[:2], seeds)
        except Exception as error:  # anything can come out of a user's forward
            if is_out_of_memory(error):
                raise
            cause = str(error).strip().partition("\n")[0][:300]
            raise NotStackableError(
                f"The module does not run under torch.func.vmap ({cause})."
            ) from error

    @recording()
    def train(self, masks: Array, seeds: Array) -> Tensor:
        state, failed = self._trained(masks, seeds)
        latent = self._predict(state, self._queries, seeds).double()
        failed = failed | ~latent.flatten(1).isfinite().all(1)
        return latent.masked_fill(failed[:, None, None], math.nan)

    @recording()
    def fits(self, masks: Array, seeds: Array) -> list[Fit | None]:
        state, failed = move(self._trained(masks, seeds), CPU)
        fit = cast("NetFit", self._plan.fit)
        return [
            None
            if failed[j]
            else fit.with_state({name: each[j] for name, each in state.items()}, weight)
            for j, weight in enumerate(self._plan.weights(masks))
        ]

    def _trained(self, masks: Array, seeds: Array) -> tuple[State, Tensor]:
        """The stacked parameters and buffers after training, and which models diverged."""
        recipe, device, weights = self._recipe, self._plan.device, self._plan.weights(masks)
        batches = StackBatches(weights, recipe.batch_size, recipe.steps_per_epoch, seeds, device)
        state, dropouts = self._first_state(seeds), Dropouts(seeds, device)
        learned = [each for each in state.values() if each.requires_grad]
        decay = to_tensor(recipe.precision / batches.totals, device, self._dtype)
        decays = [decay.reshape(-1, *[1] * (each.ndim - 1)) for each in learned]
        options = recipe.optimizer_options(device)
        centres = [each.detach().clone() if recipe.from_start else None for each in learned]
        optimizer = recipe.optimizer(learned, **options)
        training_mode(self.layers.module, recipe.tail)
        losses, last = [], recipe.epochs_to_run * recipe.steps_per_epoch - 1
        for step, (x, target, factor) in enumerate(self._steps(batches)):
            with torch.enable_grad():
                latent = self.layers(state, x, dropouts)
            latent.backward(recipe.loss_gradient(latent.detach(), target, factor))
            with torch.no_grad():
                for weight, share, centre in zip(learned, decays, centres, strict=True):
                    add_prior_gradient(weight, share, centre)
                if step in (0, last):
                    losses.append((recipe.likelihood.loss(latent, target) * factor).sum(1))
            optimizer.param_groups[0]["lr"] = options["lr"] * recipe.decay(step)
            optimizer.step()
            optimizer.zero_grad()
        sound = [each.detach().reshape(len(masks), -1).isfinite().all(1) for each in learned]
        return state, blew_up(losses[0], losses[-1]) | ~torch.stack(sound).all(0)

    def _steps(self, batches: StackBatches) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """The rows, targets and factors of each step, with the models along the first axis."""
        epochs = batches.epochs(self._dtype)
        for _ in range(self._recipe.epochs_to_run):
            rows, factor = next(epochs)
            for step in range(len(rows)):
                index = rows[step].flatten()
                x, target = (
                    each.index_select(0, index).unflatten(0, rows.shape[1:])
                    for each in (self._X, self._target)
                )
                yield x.to(self._input_dtype), target, factor[step]

    def _first_state(self, seeds: Array) -> State:
        """The parameters and buffers of each seed's new module, stacked."""
        built = {seed: named_state(self._recipe.build(seed)) for seed in set(seeds.tolist())}
        learned = trained(self.layers.module)
        stacked = {
            name: torch.stack([built[seed][name].detach() for seed in seeds.tolist()])
            for name in named_state(self.layers.module)
        }
        return {
            name: each.to(self._plan.device).requires_grad_(name in learned)
            for name, each in stacked.items()
        }

    def _predict(self, state: State, queries: Tensor, seeds: Array) -> Tensor:
        self.layers.module.eval()
        parts, dropouts = [], Dropouts(seeds, self._plan.device)
        with torch.no_grad():
            for rows in chunks(len(queries), len(seeds) * self._network.width):
                x = queries[rows].to(self._input_dtype)
                parts.append(self.layers(state, x.expand(len(seeds), *x.shape).clone(), dropouts))
        return torch.cat(parts, 1)


def trains_on_tensors(recipe: Recipe, X: Rows) -> bool:
    """Whether a step is our own, on rows of one array as they are."""
    return not (isinstance(X, Samples) or recipe.augment or recipe.train_fn)


def _check_recipe(recipe: Recipe) -> None:
    if not recipe.n_epochs:
        raise NotStackableError("With max_epochs=0 it is not known how the network was trained.")
    if recipe.callbacks:
        raise NotStackableError("skorch callbacks work on one network at a time.")
    if recipe.optimizer not in _ELEMENTWISE or "param_groups" in recipe.optimizer_arguments:
        name = getattr(recipe.optimizer, "__name__", recipe.optimizer)
        raise NotStackableError(
            f"The optimizer {name} has parameter groups, or may not treat each weight alone."
        )
