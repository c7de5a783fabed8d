"""Training many copies of a network at once, each on its own subset."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from memorable.devices import Array, is_out_of_memory, move, to_numpy
from memorable.families.net.eval_mode import evaluating
from memorable.families.net.inputs import has_room_for, loaded
from memorable.families.net.layer_stack import LayerStack
from memorable.families.net.loop import Feed, Loop, augmented, blew_up
from memorable.families.net.network import Network, own_dtype
from memorable.families.net.randomness import NOISE, PrivateRandom
from memorable.families.net.recipe import ELEMENTWISE, Recipe
from memorable.families.net.stack_draws import Dropouts, StackBatches
from memorable.families.net.trunk import training_mode
from memorable.fit import Fit, NotStackableError, Stack, StackPlan
from memorable.memory import chunks
from memorable.modules import State, duplicate, named_state, recording, trained
from memorable.samples import Batch, Loaded, mapped, tensors_of

# A CPU gains little once the working memory of a stack has outgrown its cache. A model that fits
# there alone still gains from sharing each call with a few others; a larger one does not.
_CACHE_BYTES, _FEW_MODELS = 2**25, 8
# The draws on which augment must treat each row alone.
_AUGMENT_TRIALS = 16


class NetStack(Stack):
    """Each model has the first weights and the batches of a refit, and dropout masks of its own."""

    @recording()
    def __init__(
        self,
        recipe: Recipe,
        network: Network,
        plan: StackPlan,
        as_fit: Callable[[State, Array], Fit],
    ) -> None:
        self._as_fit = as_fit
        _check_recipe(recipe)
        data, device = plan.fit.data, plan.device
        if not (has_room_for(data.X, device) and has_room_for(plan.queries, device)):
            raise NotStackableError("A stack holds all its rows in memory, and these are too many.")
        self._recipe, self._network, self._plan = recipe, move(network, device), plan
        self._feed, self._dtype = Feed(data, self._network, hold=True), own_dtype(network.module)
        self._queries = loaded(plan.queries, device)
        self.layers = LayerStack(duplicate(network.module).to(device), network.n_latent)
        n_weights = sum(each.numel() for each in named_state(network.module).values())
        working = self._dtype.itemsize * (5 * n_weights + 3 * recipe.batch_size * network.width)
        n_outputs = plan.queries.shape[0] * network.n_latent
        self.bytes_per_model = working + StackBatches.bytes_for(len(data.weight)) + 16 * n_outputs
        self.best_size = 1024
        if device.type == "cpu":
            few = _FEW_MODELS if working <= _CACHE_BYTES else 1
            self.best_size = int(np.clip(_CACHE_BYTES // working, few, 128))
        self._try_a_step()

    def _try_a_step(self) -> None:
        seeds, device = np.arange(2), self._plan.device
        index = torch.arange(self._recipe.batch_size, device=device).repeat(2)
        if self._recipe.augment is not None:
            self._check_augment()
        try:
            state = {
                name: torch.stack([each.detach()] * 2).requires_grad_(each.requires_grad)
                for name, each in named_state(self.layers.module).items()
            }
            training_mode(self.layers.module, self._recipe.tail)
            with torch.enable_grad(), self._network.rounding():
                latent = self._forward(state, self._feed(index), Dropouts(seeds, device))
            latent.sum().backward()
            self._predict(state, self._queries[:2], seeds)
        except Exception as error:  # anything can come out of a user's forward
            if is_out_of_memory(error):
                raise
            cause = str(error).strip().partition("\n")[0][:300]
            raise NotStackableError(
                f"The module does not run under torch.func.vmap ({cause})."
            ) from error

    def _check_augment(self) -> None:
        """It gets all the models' rows as one batch, so none of one's may reach another's."""
        size, fit = self._recipe.batch_size, self._plan.fit
        x = move(self._network, fit.device).inputs(fit.rows[:size], self._dtype)

        def beside(other: Callable[[Tensor], Tensor], trial: int) -> list[Tensor]:
            with PrivateRandom(trial, NOISE, fit.device):
                both = mapped(lambda each: torch.cat([each, other(each)]), x)
                return [each[:size] for each in tensors_of(augmented(self._recipe.augment, both))]

        def marked(rows: Tensor) -> Tensor:
            return rows * math.nan if rows.is_floating_point() else rows.roll(1, 0)

        for trial in range(_AUGMENT_TRIALS):
            for plain, found in zip(
                beside(Tensor.clone, trial), beside(marked, trial), strict=True
            ):
                if found.isnan().any() if found.is_floating_point() else (found != plain).any():
                    raise NotStackableError("augment must treat each row of a batch on its own.")

    @recording()
    def train(self, masks: Array, seeds: Array) -> Tensor:
        state, failed = self._trained(masks, seeds)
        latent = self._predict(state, self._queries, seeds).double()
        failed = failed | ~latent.flatten(1).isfinite().all(1)
        return latent.masked_fill(failed[:, None, None], math.nan)

    @recording()
    def fits(self, masks: Array, seeds: Array) -> list[Fit | None]:
        state, failed = self._trained(masks, seeds)
        weights = self._plan.weights(masks)
        return [
            None if bad else self._as_fit({name: x[j] for name, x in state.items()}, weights[j])
            for j, bad in enumerate(to_numpy(failed))
        ]

    def _trained(self, masks: Array, seeds: Array) -> tuple[State, Tensor]:
        """The stacked parameters and buffers after training, and which models diverged."""
        recipe, device = self._recipe, self._plan.device
        state, dropouts = self._first_state(seeds), Dropouts(seeds, device)
        learned = {name: each for name, each in state.items() if each.requires_grad}
        loop = Loop(
            *(recipe, self._feed, self._plan.weights(masks), seeds),
            weights=learned,
            optimizer=recipe.optimizer(learned.values(), **recipe.optimizer_options(device)),
            forward=lambda step: self._forward(state, step.x, dropouts),
        )
        training_mode(self.layers.module, recipe.tail)
        ends, losses = (0, recipe.epochs_to_run * recipe.steps_per_epoch - 1), []
        for steps in loop.epochs():
            for step in steps:
                if len(loss := loop.take(step, report=loop.n_steps in ends)):
                    losses.append(loss)
        state = {name: each.detach() for name, each in state.items()}
        sound = [state[name].reshape(len(masks), -1).isfinite().all(1) for name in learned]
        return state, blew_up(losses[0], losses[-1]) | ~torch.stack(sound).all(0)

    def _forward(self, state: State, x: Batch, dropouts: Dropouts) -> Tensor:
        by_model = mapped(lambda each: each.unflatten(0, (len(dropouts.keys), -1)), x)
        return self.layers(state, by_model, dropouts)

    def _first_state(self, seeds: Array) -> State:
        """The parameters and buffers of each seed's new module, stacked."""
        built = {seed: self._recipe.first_state(seed) for seed in set(seeds.tolist())}
        learned = trained(self.layers.module)
        return {
            name: torch.stack([built[seed][name] for seed in seeds.tolist()])
            .to(own.device, own.dtype)
            .requires_grad_(name in learned)
            for name, own in named_state(self.layers.module).items()
        }

    def _predict(self, state: State, queries: Loaded, seeds: Array) -> Tensor:
        parts, dropouts, count = [], Dropouts(seeds, self._plan.device), len(seeds)
        with torch.no_grad(), evaluating(self.layers.module):
            for rows in chunks(queries.shape[0], count * self._network.width):
                x = self._network.inputs(queries[rows], self._dtype)
                x = mapped(lambda each: each.expand(count, *each.shape).clone(), x)
                parts.append(self.layers(state, x, dropouts))
        return torch.cat(parts, 1)


def _check_recipe(recipe: Recipe) -> None:
    if not recipe.n_epochs:
        raise NotStackableError("With max_epochs=0 it is not known how the network was trained.")
    if recipe.train_fn:
        raise NotStackableError("train_fn trains one network at a time.")
    if recipe.callbacks:
        raise NotStackableError("skorch callbacks work on one network at a time.")
    if recipe.optimizer not in ELEMENTWISE or "param_groups" in recipe.optimizer_arguments:
        name = getattr(recipe.optimizer, "__name__", recipe.optimizer)
        raise NotStackableError(
            f"The optimizer {name} has parameter groups, or may not treat each weight alone."
        )
