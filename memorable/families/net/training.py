"""Training one network inside a skorch net, which keeps its history and calls its callbacks."""

import copy
import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np
import torch
from skorch import NeuralNet
from skorch.callbacks import EarlyStopping, LRScheduler
from torch import Tensor, nn
from tqdm.auto import tqdm

from memorable.codec import stored
from memorable.devices import CPU, Array, move, to_numpy, to_tensor
from memorable.families.net.eval_mode import evaluating
from memorable.families.net.footprint import require_room_for_batches
from memorable.families.net.inputs import as_inputs, bytes_of, has_room_for, padded_by_batch
from memorable.families.net.loop import Feed, Loop, Step, blew_up
from memorable.families.net.network import (
    Network,
    as_latent,
    call,
    channels_last,
    main_output,
    own_dtype,
)
from memorable.families.net.own_loop import run_own_loop
from memorable.families.net.recipe import ELEMENTWISE, Recipe
from memorable.families.net.trunk import training_mode
from memorable.fit import Data
from memorable.modules import recording, trained
from memorable.samples import Samples, mapped

#: An extra term of the summed objective, as a function of the module that is being trained.
Extra: TypeAlias = Callable[[nn.Module], Tensor]

# Training stops when the held-out loss has not fallen for this many epochs.
_PATIENCE = 10
# The logit of a class that is ruled out: its probability is 0 even in float64.
_RULED_OUT = -1e4
# On a CPU, a larger dataset is read batch by batch, so that memory does not grow with its rows.
_MOST_HELD_BYTES = 2**27


class _Run:
    """The epochs of one net. Without callbacks or held-out rows, it reads nothing until the end."""

    def __init__(
        self,
        net: "Net",
        recipe: Recipe,
        feed: Feed,
        data: Data,
        seed: int,
        extra: Extra | None,
        allowed: Array | None,
    ) -> None:
        self._net, self._recipe, self._feed, self._data = net, recipe, feed, data
        device, module = feed.network.device, net.module_
        self._barred = None if allowed is None else to_tensor(~allowed, device, None)
        self._loop = Loop(
            *(recipe, feed, data.weight[None], np.array([seed])),
            weights=dict(trained(module)),
            optimizer=net.optimizer_,
            forward=self._forward,
            scheduled=not any(isinstance(each, LRScheduler) for _, each in net.callbacks_),
            extra=None if extra is None else lambda: extra(module),
        )
        #: For each epoch, the objective at its first step, at its last, and on average.
        self._losses: list[Tensor] = []

    def train(self) -> None:
        """As ``partial_fit``, except that Ctrl-C is not swallowed."""
        net, recipe, best = self._net, self._recipe, None
        chooses = recipe.held_out is not None and recipe.stop_after is None
        dataset = net.get_dataset(self._data.X, to_numpy(self._feed.y))
        training_mode(net.module_, recipe.tail)
        net.notify("on_train_begin", X=dataset.X, y=dataset.y)
        epochs = self._loop.epochs(), "Training", recipe.epochs_to_run
        try:
            for steps in tqdm(*epochs, unit="epoch", delay=5, leave=False):
                net.notify("on_epoch_begin", dataset_train=dataset, dataset_valid=None)
                self._epoch(steps)
                if chooses or (net.callbacks and recipe.held_out is not None):
                    net.history.record("valid_loss", loss := self._held_out_loss())
                if chooses and (best is None or loss < best[0]):
                    best = loss, copy.deepcopy(net.module_.state_dict())
                    net.best_epoch_ = len(net.history)
                net.notify("on_epoch_end", dataset_train=dataset, dataset_valid=None)
                if chooses and len(net.history) >= net.best_epoch_ + _PATIENCE:
                    break
        except KeyboardInterrupt:  # which is also how skorch stops early
            stoppers = [each for _, each in net.callbacks_ if isinstance(each, EarlyStopping)]
            if not any(each.misses_ >= each.patience for each in stoppers):
                raise
        losses = self._write_history(0)
        if blew_up(first := losses[0, 0], last := losses[-1, 1]):
            raise diverged(f"the loss rose from {first:.3g} to {last:.3g}")
        if best is not None:
            net.module_.load_state_dict(best[1])
        net.notify("on_train_end", X=dataset.X, y=dataset.y)

    def _epoch(self, steps: Iterator[Step]) -> None:
        take = self._with_callbacks if self._net.callbacks else self._loop.take
        losses = torch.cat([take(step) for step in steps])
        self._losses.append(torch.stack([losses[0], losses[-1], losses.mean()]))
        if self._net.callbacks or losses.is_cpu:  # where a divergence is seen at no cost
            self._write_history(len(self._losses) - 1)

    def _write_history(self, first: int) -> Array:
        """Record ``train_loss`` from this epoch on."""
        losses, history = to_numpy(torch.stack(self._losses[first:])), self._net.history
        lowest = min((history[at]["train_loss"] for at in range(first)), default=math.inf)
        for at, loss in enumerate(losses[:, 2].tolist(), first):
            if not math.isfinite(loss):
                raise diverged(f"the loss is {loss} in epoch {at + 1}")
            history[at].update(train_loss=loss, train_loss_best=loss < lowest)
            lowest = min(lowest, loss)
        return losses

    def _with_callbacks(self, step: Step) -> Tensor:
        net, batch = self._net, (step.x, self._feed.y.index_select(0, step.rows[0]))
        net.notify("on_batch_begin", batch=batch, training=True)
        training_mode(net.module_, self._recipe.tail)
        named = {"named_parameters": list(net.module_.named_parameters()), "batch": batch}
        self._loop.on_gradient = lambda: net.notify("on_grad_computed", **named, training=True)
        loss = self._loop.take(step)
        net.history.record_batch("train_loss", loss.item())
        net.history.record_batch("train_batch_size", len(batch[1]))
        net.history.record("train_batch_count", len(net.history[-1]["batches"]))
        net.notify("on_batch_end", batch=batch, training=True, loss=loss[0], y_pred=self._output)
        return loss

    def _forward(self, step: Step) -> Tensor:
        again = self._recipe.optimizer is torch.optim.LBFGS
        x = mapped(Tensor.clone, step.x) if again else step.x
        output = main_output(call(self._net.module_, x))
        self._output = output.detach()
        latent = as_latent(output, self._feed.network.n_latent)
        if self._barred is not None:
            latent = latent.masked_fill(self._barred[step.rows[0]], _RULED_OUT)
        return latent[None]

    def _held_out_loss(self) -> float:
        """The mean loss of the rows that decide when to stop."""
        rows, network, data = np.asarray(self._recipe.held_out), self._feed.network, self._data
        index, module = to_tensor(rows, network.device, None), self._net.module_
        with evaluating(module), torch.no_grad():
            outputs = [
                call(module, self._feed(index[part]))
                for part in network.slices(len(rows), 2 * network.width, "Validating")
            ]
        latent = torch.cat([as_latent(each, network.n_latent) for each in outputs]).double()
        losses = self._recipe.likelihood.loss(latent, to_tensor(data.target[rows], network.device))
        share = data.class_weight
        weight = None if share is None else share[np.asarray(data.codes)[rows]]
        return float(np.average(to_numpy(losses), weights=weight))


@stored("net.skorch")
class Net(NeuralNet):  # type: ignore[misc]
    """The skorch net inside a ``MemorableNet``. For a classifier it predicts class positions."""

    def around(self, module: nn.Module) -> "Net":
        """The same net with another module, whose parameters have the same names."""
        net, old = copy.copy(self), {id(p): name for name, p in self.module_.named_parameters()}
        net.__dict__.update(module=module, module_=module, optimizer_=copy.copy(self.optimizer_))
        new = dict(module.named_parameters())
        net.optimizer_.param_groups = [
            {**group, "params": [new[old[id(weight)]] for weight in group["params"]]}
            for group in self.optimizer_.param_groups
        ]
        return net

    def retire(self) -> None:
        """Move to the CPU, and drop the gradients and the optimizer's state."""
        names = {id(weight): name for name, weight in self.module_.named_parameters()}
        self.module_.zero_grad()
        self.optimizer_.state.clear()
        for layer in self.module_.modules():
            held = layer.__dict__  # weight_norm leaves a weight there, with its graph
            held.update({k: v.detach() for k, v in held.items() if isinstance(v, Tensor)})
        self.device = "cpu"
        _restride(self.module_, Tensor.contiguous)
        moved = dict(self.module_.to(CPU).eval().named_parameters())
        for group in self.optimizer_.param_groups:  # leaving some devices makes new parameters
            group["params"][:] = [moved[names[id(weight)]] for weight in group["params"]]

    def __getstate__(self) -> dict[str, Any]:
        # skorch would pickle the module apart, where cloudpickle cannot reach a script's classes.
        return dict(vars(self))

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)

    def get_default_callbacks(self) -> list[tuple[str, Any]]:
        return []

    def infer(self, x: Any, **fit_params: Any) -> Any:
        dtype = torch.int64 if self.tokens_ else own_dtype(self.module_)
        x = dict(x) if isinstance(x, Mapping) else torch.as_tensor(x)
        output = call(self.module_, as_inputs(x, dtype, torch.device(self.device)))
        return output if isinstance(output, tuple) else main_output(output)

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


def _restride(module: nn.Module, layout: Callable[[Tensor], Tensor]) -> None:
    for weight in trained(module).values():
        if weight.ndim == 4:
            weight.data = layout(weight.data)


def own_decay(recipe: Recipe, network: Network) -> tuple[float, bool]:
    """``Recipe.weight_decay`` and ``decoupled``, from the optimizer as skorch builds it."""
    plain = dataclasses.replace(recipe, callbacks={})
    with network.holding(network.dtype) as module:
        optimizer = _initialized(plain, network, module, CPU).optimizer_
    groups = optimizer.param_groups
    sizes = [sum(x.numel() for x in group["params"] if x.requires_grad) for group in groups]
    decay = np.average([group.get("weight_decay", 0) for group in groups], weights=sizes)
    coupled = type(optimizer) in ELEMENTWISE and not isinstance(optimizer, torch.optim.AdamW)
    return float(decay), not coupled or any(x.get("decoupled_weight_decay") for x in groups)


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
    for name, callback in net.callbacks_:
        scores_held_out = getattr(callback, "on_train", True) is False
        watched = str(getattr(callback, "monitor", ""))
        known = recipe.held_out is not None and watched == "valid_loss"
        if scores_held_out or (watched.startswith("valid_") and not known):
            raise ValueError(
                f"Callback {name!r} needs a validation split. Give it monitor='train_loss' or "
                "on_train=True; with validation_fraction, it may also watch 'valid_loss'."
            )
    return net


@recording()
def train(
    recipe: Recipe,
    network: Network,
    module: nn.Module,
    data: Data,
    device: torch.device,
    seed: int,
    extra: Extra | None = None,
    allowed: Array | None = None,
) -> tuple[Net, Network]:
    """Train ``module`` in place. Returns a skorch net and a network that hold it, on the CPU."""
    ours = recipe.n_epochs and not (recipe.train_fn or recipe.callbacks)
    if network.channels_last and ours and recipe.optimizer in ELEMENTWISE:
        _restride(module, channels_last)
    device = device if recipe.n_epochs else CPU
    net = _initialized(recipe, network, module.to(device), device)
    if recipe.n_epochs:
        require_room_for_batches(recipe, network, device)
        feed = Feed(data, move(network, device), hold=_worth_holding(data.X, device))
        if recipe.train_fn is None:
            _Run(net, recipe, feed, data, seed, extra, allowed).train()
        else:
            run_own_loop(module, recipe, feed, data.sample_weight, seed)
    net.retire()
    if set(trained(module)) != {*network.layout.names, *network.layout.left_out}:
        raise ValueError(
            "A callback froze or unfroze parameters during training, so the objective changed on "
            "the way. Set requires_grad on the module before fitting."
        )
    if not all(weight.isfinite().all() for weight in module.parameters()):
        if recipe.n_epochs:
            raise diverged("some weights are not finite")
        raise ValueError("Some of the module's weights are NaN or infinite.")
    return net, dataclasses.replace(network, module=module, state=None)


def _worth_holding(X: Any, device: torch.device) -> bool:
    large = device.type == "cpu" and isinstance(X, Samples) and bytes_of(X) > _MOST_HELD_BYTES
    return not (large or padded_by_batch(X)) and has_room_for(X, device)
