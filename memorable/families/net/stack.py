"""Training many copies of a network at once, each on its own subset, under ``torch.func.vmap``."""

import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import torch
from torch import Tensor, nn, optim
from torch.func import functional_call, vmap
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from memorable.devices import CPU, Array, is_out_of_memory, move, to_tensor
from memorable.families.net.batches import Batches
from memorable.families.net.network import Network, as_latent, own_dtype, trained
from memorable.families.net.randomness import NOISE, Stream
from memorable.families.net.recipe import Recipe, blew_up, device_rows
from memorable.families.net.training import add_prior_gradient
from memorable.fit import Fit, NotStackableError, Stack, StackPlan
from memorable.memory import chunks
from memorable.modules import duplicate, recording

if TYPE_CHECKING:
    from memorable.families.net.trainer import NetFit

# These treat every number alone, so one of them over a stack is one for each model.
_ELEMENTWISE = (
    *(optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam),
    *(optim.SGD, optim.RMSprop, optim.Adagrad, optim.Adadelta),
)
_DROPOUTS = (functional.dropout, functional.dropout1d, functional.dropout2d, functional.dropout3d)
# A CPU gains nothing once the working memory of a stack has outgrown its cache.
_CACHE_BYTES = 2**25


class _Dropouts(TorchFunctionMode):
    """Replaces each dropout by a product with the next of ``masks``, or lists the dropouts.

    ``vmap``'s own random numbers would depend on a model's place in the stack.
    """

    def __init__(self, masks: list[Tensor] | None) -> None:
        super().__init__()
        self._masks = None if masks is None else iter(masks)
        self.found: list[tuple[Callable[..., Tensor], torch.Size, float]] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func not in _DROPOUTS or not kwargs["training"]:
            return func(*args, **(kwargs or {}))
        if self._masks is None:
            self.found.append((func, args[0].shape, kwargs["p"]))
            return args[0]
        return (torch.Tensor.mul_ if kwargs["inplace"] else torch.mul)(args[0], next(self._masks))


class NetStack(Stack):
    """Each model has the first weights, batches and dropout masks that a refit would have."""

    @recording()
    def __init__(self, recipe: Recipe, network: Network, plan: StackPlan) -> None:
        _check_recipe(recipe)
        self._recipe, self._network, self._plan = recipe, network, plan
        data, self._dtype = plan.fit.data, own_dtype(network.module)
        self._X, self._input_dtype = device_rows(data.X, network, plan.device)
        self._target = to_tensor(data.target, plan.device, self._dtype)
        self._queries = to_tensor(plan.queries, plan.device, None)
        self._module = duplicate(network.module).to(plan.device)
        self._dropouts: list[tuple[Callable[..., Tensor], torch.Size, float]] = []
        n_weights = sum(each.numel() for each in self._module.state_dict().values())
        working = self._dtype.itemsize * (5 * n_weights + 3 * recipe.batch_size * network.width)
        self.bytes_per_model = working + 48 * len(data.weight) + 16 * self._n_outputs()
        self.best_size = 1024
        if plan.device.type == "cpu":
            self.best_size = int(np.clip(_CACHE_BYTES // working, 2, 128))
        self._try_a_step()

    def _n_outputs(self) -> int:
        return len(self._queries) * self._network.n_latent

    def _try_a_step(self) -> None:
        rows = torch.arange(self._recipe.batch_size, device=self._X.device)
        x = self._X[rows].to(self._input_dtype)
        try:
            with Stream(0, NOISE, x.device), _Dropouts(None) as dropouts, torch.enable_grad():
                duplicate(self._module).train()(x.clone())
            self._dropouts = dropouts.found
            state, streams = self._first_state([0, 1]), self._streams([0, 1])
            with torch.enable_grad():
                self._module.train()
                self._forward(state, torch.stack([x, x]), self._masks(streams)).sum().backward()
            self._predict(state, self._queries[:2], 2)
        except Exception as error:  # anything can come out of a user's forward
            if is_out_of_memory(error):
                raise
            cause = str(error).strip().splitlines()[0][:300]
            raise NotStackableError(
                f"The module does not run under torch.func.vmap ({cause})."
            ) from error

    @recording()
    def train(self, masks: Array, seeds: Array) -> Tensor:
        state, failed = self._trained(masks, seeds)
        latent = self._predict(state, self._queries, len(masks)).double()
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

    def _trained(self, masks: Array, seeds: Array) -> tuple[dict[str, Tensor], Tensor]:
        """The stacked parameters and buffers after training, and which models diverged."""
        recipe, device, count = self._recipe, self._plan.device, len(masks)
        numbers = [int(seed) for seed in seeds]
        weights = self._plan.weights(masks)
        batches = [recipe.batches(*pair) for pair in zip(weights, numbers, strict=True)]
        decay = to_tensor([recipe.precision / each.total for each in batches], device, self._dtype)
        state, streams = self._first_state(numbers), self._streams(numbers)
        learned = [each for each in state.values() if each.requires_grad]
        decays = [decay.reshape(-1, *[1] * (each.ndim - 1)) for each in learned]
        options = recipe.optimizer_options(device)
        optimizer = recipe.optimizer(learned, **options)
        self._module.train()
        losses, last = [], recipe.n_epochs * recipe.steps_per_epoch - 1
        for step, (x, target, factor) in enumerate(self._steps(batches)):
            with torch.enable_grad():
                latent = self._forward(state, x, self._masks(streams))
            latent.backward(recipe.loss_gradient(latent.detach(), target, factor))
            with torch.no_grad():
                for weight, share in zip(learned, decays, strict=True):
                    add_prior_gradient(weight, share)
                if step in (0, last):
                    losses.append((recipe.likelihood.loss(latent, target) * factor).sum(1))
            optimizer.param_groups[0]["lr"] = options["lr"] * recipe.decay(step)
            optimizer.step()
            optimizer.zero_grad()
        sound = [each.detach().reshape(count, -1).isfinite().all(1) for each in learned]
        return state, blew_up(losses[0], losses[-1]) | ~torch.stack(sound).all(0)

    def _steps(self, batches: list[Batches]) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """The rows, targets and factors of each step, with the models along the first axis."""
        for _ in range(self._recipe.n_epochs):
            rows, factors = zip(*(each.epoch() for each in batches), strict=True)
            index = to_tensor(np.stack(rows, 1), self._X.device, None).flatten(1)
            factor = to_tensor(np.stack(factors, 1), self._X.device, self._dtype)
            for step in range(len(index)):
                x, target = (
                    each.index_select(0, index[step]).unflatten(0, (len(batches), -1))
                    for each in (self._X, self._target)
                )
                yield x.to(self._input_dtype), target, factor[step]

    def _first_state(self, seeds: list[int]) -> dict[str, Tensor]:
        """The parameters and buffers of each seed's new module, stacked."""
        built = {seed: _state(self._recipe.build(seed)) for seed in set(seeds)}
        learned = trained(self._module)
        return {
            name: torch.stack([built[seed][name].detach() for seed in seeds])
            .to(self._plan.device)
            .requires_grad_(name in learned)
            for name in built[seeds[0]]
        }

    def _streams(self, seeds: list[int]) -> list[Stream]:
        return [Stream(seed, NOISE, self._plan.device) for seed in seeds if self._dropouts]

    def _masks(self, streams: list[Stream]) -> list[Tensor]:
        """For each dropout, the next mask of each model."""
        ones = [self._target.new_ones(shape) for _, shape, _ in self._dropouts]
        drawn = []
        for stream in streams:
            with stream:
                drawn.append([f(x, p) for (f, _, p), x in zip(self._dropouts, ones, strict=True)])
        return [torch.stack(same) for same in zip(*drawn, strict=True)]

    def _forward(self, state: dict[str, Tensor], x: Tensor, masks: list[Tensor]) -> Tensor:
        def one(state: dict[str, Tensor], x: Tensor, masks: list[Tensor]) -> Tensor:
            if not masks:
                return as_latent(functional_call(self._module, state, (x,)), n_latent)
            with _Dropouts(masks):
                return as_latent(functional_call(self._module, state, (x,)), n_latent)

        n_latent = self._network.n_latent
        latent: Tensor = vmap(one)(state, x, masks)
        return latent

    def _predict(self, state: dict[str, Tensor], queries: Tensor, count: int) -> Tensor:
        self._module.eval()
        parts = []
        with torch.no_grad():
            for rows in chunks(len(queries), count * self._network.width):
                x = queries[rows].to(self._input_dtype)
                parts.append(self._forward(state, x.expand(count, *x.shape).clone(), []))
        return torch.cat(parts, 1)


def _state(module: nn.Module) -> dict[str, Tensor]:
    return {**dict(module.named_parameters()), **dict(module.named_buffers())}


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
