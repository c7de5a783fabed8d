"""Training one network with skorch, on the summed objective divided by the total weight."""

import copy
import dataclasses
import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeAlias

import torch
from skorch import NeuralNet
from skorch.callbacks import EarlyStopping, LRScheduler, PassthroughScoring
from torch import Tensor, nn
from tqdm.auto import tqdm

from memorable.codec import stored
from memorable.devices import CPU, Array, to_numpy, to_tensor
from memorable.families.net.footprint import require_room_for_batches
from memorable.families.net.mlp import MLP
from memorable.families.net.network import Network, as_latent, own_dtype, trained
from memorable.families.net.randomness import NOISE, Stream
from memorable.families.net.recipe import Recipe, blew_up, device_rows
from memorable.fit import Data
from memorable.modules import duplicate, recording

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
        self.X, self.input_dtype = device_rows(data.X, network, device)
        self.target = to_tensor(data.target, device, own_dtype(network.module))
        self.y = self.target if data.codes is None else to_tensor(data.codes, device, None)
        self.barred = None if allowed is None else to_tensor(~allowed, device, None)
        self.batches = recipe.batches(data.weight, seed)
        self.stream: AbstractContextManager[None] = nullcontext()
        if not isinstance(recipe.source, MLP):
            self.stream = Stream(seed, NOISE, device)

    def epoch(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Batches as skorch's callbacks expect them."""
        rows, factors = self.batches.epoch()
        index = to_tensor(rows, self.X.device, None)
        factor = to_tensor(factors, self.X.device, self.target.dtype)
        for step in range(len(rows)):
            self.rows, self.factor = index[step], factor[step]
            yield self.X.index_select(0, self.rows), self.y.index_select(0, self.rows)

    def backward(
        self, module: nn.Module, weights: list[nn.Parameter], x: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Leave this batch's gradient in ``weights``; return the objective and the output."""
        recipe, total = self.recipe, self.batches.total
        target = self.target.index_select(0, self.rows)
        with self.stream:
            output = module(x.to(self.input_dtype, copy=recipe.optimizer is torch.optim.LBFGS))
            extra = None if self.extra is None else self.extra(module) / total
        output = output[0] if isinstance(output, tuple) else output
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
            for weight in weights:
                add_prior_gradient(weight, decay)
                flat = weight.reshape(-1)
                loss = loss.add(flat @ flat, alpha=decay / 2)
        return loss, output.detach()


def add_prior_gradient(weight: Tensor, decay: float | Tensor) -> None:
    """Add ``decay * weight`` to the gradient, which is missing or sparse for some weights."""
    gradient = torch.zeros_like(weight) if weight.grad is None else weight.grad.to_dense()
    if isinstance(decay, Tensor):
        weight.grad = gradient.addcmul_(weight, decay)
    else:
        weight.grad = gradient.add_(weight, alpha=decay)


@stored("net.skorch")
class Net(NeuralNet):  # type: ignore[misc]
    """The skorch net inside a ``MemorableNet``. For a classifier it predicts class positions."""

    def train_on(self, run: Run, data: Data) -> None:
        """As ``partial_fit``, except that Ctrl-C is not swallowed."""
        self._run, self._weights = run, list(trained(self.module_).values())
        scheduled = any(isinstance(each, LRScheduler) for _, each in self.callbacks_)
        self._decay = 1.0 if not scheduled else None
        epochs = range(self.max_epochs)
        dataset = self.get_dataset(data.X, to_numpy(run.y))
        self.notify("on_train_begin", X=dataset.X, y=dataset.y)
        try:
            for _ in tqdm(epochs, desc="Training", unit="epoch", delay=5, leave=False):
                self.notify("on_epoch_begin", dataset_train=dataset, dataset_valid=None)
                self.run_single_epoch(run.epoch(), True, "train", self._step)
                self.notify("on_epoch_end", dataset_train=dataset, dataset_valid=None)
                if not self.callbacks:
                    self.history[-1]["batches"].clear()
        except KeyboardInterrupt:  # which is also how skorch stops early
            stoppers = [each for _, each in self.callbacks_ if isinstance(each, EarlyStopping)]
            if not any(each.misses_ >= each.patience for each in stoppers):
                raise
        if blew_up(*run.losses):
            raise diverged("the loss rose from {:.3g} to {:.3g}".format(*run.losses))
        self.notify("on_train_end", X=dataset.X, y=dataset.y)
        del self._run, self._weights

    def _step(self, batch: tuple[Tensor, Tensor]) -> dict[str, Tensor]:
        run, results = self._run, []
        if self._decay is not None:  # as a ratio, so that a callback's own changes stand
            before, self._decay = self._decay, run.recipe.decay(run.step)
            for group in self.optimizer_.param_groups:
                group["lr"] *= self._decay / before
        if self.callbacks or not run.step:
            self.module_.train()

        def closure() -> Tensor:
            for weight in self._weights:
                weight.grad = None
            results.append(run.backward(self.module_, self._weights, batch[0]))
            if self.callbacks:
                named = list(self.module_.named_parameters())
                self.notify("on_grad_computed", named_parameters=named, batch=batch, training=True)
            return results[-1][0]

        self.optimizer_.step(closure)
        run.step += 1
        loss, output = results[0]
        run.losses[run.step > 1] = value = loss.item()
        if not math.isfinite(value):
            raise diverged(f"the loss is {value} in epoch {len(self.history)}")
        return {"loss": loss, "y_pred": output}

    def retire(self) -> None:
        """Move to the CPU, and drop the gradients and the optimizer's state."""
        names = {id(weight): name for name, weight in self.module_.named_parameters()}
        self.module_.zero_grad()
        self.optimizer_.state.clear()
        for layer in self.module_.modules():
            held = layer.__dict__  # weight_norm leaves a weight there, with its graph
            held.update({k: v.detach() for k, v in held.items() if isinstance(v, Tensor)})
        self.device = "cpu"
        moved = dict(self.module_.to(CPU).eval().named_parameters())
        for group in self.optimizer_.param_groups:  # leaving some devices makes new parameters
            group["params"][:] = [moved[names[id(weight)]] for weight in group["params"]]

    def __getstate__(self) -> dict[str, Any]:
        # skorch would pickle the module apart, where cloudpickle cannot reach a script's classes.
        return dict(vars(self))

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)

    def get_default_callbacks(self) -> list[tuple[str, Any]]:
        return [("train_loss", PassthroughScoring(name="train_loss", on_train=True))]

    def infer(self, x: Any, **fit_params: Any) -> Any:
        dtype = torch.int64 if self.tokens_ else own_dtype(self.module_)
        return self.module_(torch.as_tensor(x).to(self.device, dtype, copy=True))

    def get_iterator(self, dataset: Any, training: bool = False) -> Any:
        loader = super().get_iterator(dataset, training)
        loader.generator = torch.Generator()  # or else it draws a seed from the default one
        return loader

    def predict_proba(self, X: Any) -> Array:
        """Class probabilities, or the expected target."""
        latent, likelihood = as_latent(self.forward(X), self.n_latent_), self.likelihood_
        if likelihood.classifies:
            return to_numpy(likelihood.logits(latent).softmax(-1))
        return to_numpy(likelihood.mean(latent))

    def predict(self, X: Any) -> Array:
        """Positions in ``classes_``, or the expected target."""
        values = self.predict_proba(X)
        return values.argmax(1) if self.likelihood_.classifies else values


def diverged(sign: str) -> ValueError:
    """The error for a run that blew up."""
    return ValueError(f"Training diverged: {sign}. Lower lr, or scale X and y.")


def _initialized(recipe: Recipe, network: Network, module: nn.Module, device: torch.device) -> Net:
    options = {f"optimizer__{k}": v for k, v in recipe.optimizer_options(device).items()}
    net = Net(
        module,
        criterion=nn.Identity,
        optimizer=recipe.optimizer,
        lr=options.pop("optimizer__lr"),
        max_epochs=recipe.n_epochs,
        batch_size=recipe.batch_size,
        train_split=None,
        device=device,
        **options,
        **copy.deepcopy(recipe.callbacks),
    )
    net.tokens_, net.n_latent_ = network.tokens, network.n_latent
    net.likelihood_ = recipe.likelihood
    try:
        net.initialize()
    except TypeError as error:
        raise ValueError(f"The optimizer or a callback cannot be built: {error}") from error
    if any(group.get("weight_decay") for group in net.optimizer_.param_groups):
        raise ValueError(
            "The optimizer has a weight decay of its own, which the posterior would not know of. "
            "Set optimizer__weight_decay=0, and use prior_precision."
        )
    for name, callback in net.callbacks_:
        scores_held_out = getattr(callback, "on_train", True) is False
        if scores_held_out or str(getattr(callback, "monitor", "")).startswith("valid_"):
            raise ValueError(
                f"Callback {name!r} needs a validation split, but MemorableNet trains on every "
                "row. Give it monitor='train_loss' or on_train=True."
            )
    return net


@recording()
def train(
    recipe: Recipe,
    network: Network,
    data: Data,
    device: torch.device,
    seed: int,
    extra: Extra | None = None,
    allowed: Array | None = None,
) -> tuple[Net, Network]:
    """A trained skorch net, and ``network`` with a copy of its module; both are on the CPU."""
    module = recipe.build(seed).to(device)
    net = _initialized(recipe, network, module, device)
    if recipe.n_epochs:
        require_room_for_batches(recipe, network, device)
        net.train_on(Run(recipe, network, data, device, seed, extra, allowed), data)
    net.retire()
    if set(trained(module)) != set(network.layout.names):
        raise ValueError(
            "A callback froze or unfroze parameters during training, so the objective changed on "
            "the way. Set requires_grad on the module before fitting."
        )
    if not all(weight.isfinite().all() for weight in module.parameters()):
        if recipe.n_epochs:
            raise diverged("some weights are not finite")
        raise ValueError("Some of the module's weights are NaN or infinite.")
    return net, dataclasses.replace(network, module=duplicate(module))
