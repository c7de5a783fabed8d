"""Training one network with skorch, on the summed objective divided by the total weight."""

import copy
import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import torch
from skorch import NeuralNet
from skorch.callbacks import EarlyStopping, LRScheduler, PassthroughScoring
from torch import Tensor, nn
from tqdm.auto import tqdm

from memorable.codec import stored
from memorable.devices import CPU, Array, to_numpy
from memorable.families.net.footprint import require_room_for_batches
from memorable.families.net.network import (
    Network,
    as_inputs,
    as_latent,
    call,
    main_output,
    own_dtype,
    trained,
)
from memorable.families.net.own_loop import run_own_loop
from memorable.families.net.recipe import Recipe, blew_up
from memorable.families.net.steps import Extra, Run
from memorable.families.net.trunk import training_mode
from memorable.fit import Data
from memorable.modules import duplicate, recording
from memorable.samples import Batch

# Training stops when the held-out loss has not fallen for this many epochs.
_PATIENCE = 10


@stored("net.skorch")
class Net(NeuralNet):  # type: ignore[misc]
    """The skorch net inside a ``MemorableNet``. For a classifier it predicts class positions."""

    def train_on(self, run: Run, data: Data) -> None:
        """As ``partial_fit``, except that Ctrl-C is not swallowed."""
        self._run, self._weights = run, trained(self.module_)
        scheduled = any(isinstance(each, LRScheduler) for _, each in self.callbacks_)
        self._decay = 1.0 if not scheduled else None
        epochs, best = range(run.recipe.epochs_to_run), None
        chooses = run.recipe.held_out is not None and run.recipe.stop_after is None
        dataset = self.get_dataset(data.X, to_numpy(run.y))
        self.notify("on_train_begin", X=dataset.X, y=dataset.y)
        try:
            for _ in tqdm(epochs, desc="Training", unit="epoch", delay=5, leave=False):
                self.notify("on_epoch_begin", dataset_train=dataset, dataset_valid=None)
                self.run_single_epoch(run.epoch(), True, "train", self._step)
                if chooses or (self.callbacks and run.recipe.held_out is not None):
                    self.history.record("valid_loss", loss := run.held_out_loss(self.module_))
                if chooses and (best is None or loss < best[0]):
                    best = loss, copy.deepcopy(self.module_.state_dict())
                    self.best_epoch_ = len(self.history)
                self.notify("on_epoch_end", dataset_train=dataset, dataset_valid=None)
                if not self.callbacks:
                    self.history[-1]["batches"].clear()
                if chooses and len(self.history) >= self.best_epoch_ + _PATIENCE:
                    break
        except KeyboardInterrupt:  # which is also how skorch stops early
            stoppers = [each for _, each in self.callbacks_ if isinstance(each, EarlyStopping)]
            if not any(each.misses_ >= each.patience for each in stoppers):
                raise
        if blew_up(*run.losses):
            raise diverged("the loss rose from {:.3g} to {:.3g}".format(*run.losses))
        if best is not None:
            self.module_.load_state_dict(best[1])
        self.notify("on_train_end", X=dataset.X, y=dataset.y)
        del self._run, self._weights

    def _step(self, batch: tuple[Batch, Tensor]) -> dict[str, Tensor]:
        run, results = self._run, []
        if self._decay is not None:  # as a ratio, so that a callback's own changes stand
            before, self._decay = self._decay, run.recipe.decay(run.step)
            for group in self.optimizer_.param_groups:
                group["lr"] *= self._decay / before
        if self.callbacks or not run.step:
            training_mode(self.module_, run.recipe.tail)

        def closure() -> Tensor:
            for weight in self._weights.values():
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
        run = Run(recipe, network, data, device, seed, extra, allowed)
        if recipe.train_fn is None:
            net.train_on(run, data)
        else:
            run_own_loop(module, run, seed)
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
    return net, dataclasses.replace(network, module=duplicate(module))
