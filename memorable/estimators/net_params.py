"""The parameters of a ``MemorableNet``: checking them, and turning them into a recipe."""

import copy
import math
from typing import Any

import numpy as np
import torch
from torch import nn

from memorable.devices import CPU, move, to_numpy
from memorable.families.net import defaults
from memorable.families.net.laplace import HESSIANS
from memorable.families.net.mlp import MLP
from memorable.families.net.network import Network
from memorable.families.net.randomness import draw_seed
from memorable.families.net.recipe import Recipe
from memorable.fit import Data
from memorable.likelihoods import Gaussian, Likelihood
from memorable.modules import duplicate
from memorable.validation import check_flag, check_number, check_option

PREFIXES = ("module__", "optimizer__", "callbacks__")


def _hidden_sizes(net: Any) -> tuple[int, ...]:
    sizes = net.hidden_layer_sizes
    return tuple(sizes) if np.iterable(sizes) else (sizes,)


def check_params(net: Any) -> None:
    """Raise a ``ValueError`` for a bad parameter."""
    unknown = [name for name in net._routed_names if not name.startswith(PREFIXES)]
    if unknown:
        raise ValueError(
            f"MemorableNet has no parameters {unknown}. Besides its own, it takes those that "
            f"start with one of {list(PREFIXES)}."
        )
    check_number("prior_precision", net.prior_precision, above=0, also=["evidence"])
    check_number("noise", net.noise, above=0, also=["auto"])
    check_option("hessian", net.hessian, HESSIANS)
    for size in _hidden_sizes(net):
        check_number("Each of hidden_layer_sizes", size, at_least=1, integer=True)
    check_flag("standardize", net.standardize)
    check_number("max_epochs", net.max_epochs, at_least=0, integer=True, also=["auto"])
    check_number("lr", net.lr, above=0, also=["auto"])
    check_number("batch_size", net.batch_size, at_least=1, integer=True, also=["auto", -1])
    if not (net.optimizer is None or callable(net.optimizer)):
        raise ValueError(f"optimizer must be a torch optimizer class; got {net.optimizer!r}.")
    if not (net.callbacks is None or isinstance(net.callbacks, list | tuple)):
        raise ValueError(f"callbacks must be a list; got {net.callbacks!r}.")
    _check_module(net)


def _check_module(net: Any) -> None:
    module, arguments = net.module, net._routed("module__")
    if not (module is None or callable(module)):
        raise ValueError(f"module must be None, a torch module or its class; got {module!r}.")
    if isinstance(module, torch.jit.ScriptModule):
        raise ValueError(
            "module is a TorchScript module, whose layers are hidden. Give its source."
        )
    if module is None and arguments:
        raise ValueError(
            f"module__{next(iter(arguments))} needs a module class. The default network is "
            "sized by hidden_layer_sizes."
        )
    if net.max_epochs == 0 and (arguments or not isinstance(module, nn.Module)):
        raise ValueError(
            "max_epochs=0 takes the weights as given, so it needs a trained module instance "
            "and no module__ parameters."
        )


def write_recipe(net: Any, data: Data, likelihood: Likelihood) -> Recipe:
    """The recipe for these rows. ``"evidence"`` starts from a precision of 1."""
    n_rows = int(np.count_nonzero(data.weight))
    size = defaults.batch_size(n_rows) if net.batch_size == "auto" else int(net.batch_size)
    size = n_rows if size == -1 else min(size, n_rows)
    steps = math.ceil(n_rows / size)
    source = net.module
    if source is None:
        source = MLP.sized(
            data,
            likelihood,
            tuple(map(int, _hidden_sizes(net))),
            standardize=net.standardize,
            full_batch=steps == 1,
        )
    elif isinstance(source, nn.Module):
        eager = getattr(source, "_orig_mod", source)  # what torch.compile wraps
        source = duplicate(eager).cpu()
    if net.optimizer is torch.optim.LBFGS and steps > 1:
        raise ValueError("LBFGS needs the whole objective at each step: set batch_size=-1.")
    epochs = int(defaults.n_epochs(steps) if net.max_epochs == "auto" else net.max_epochs)
    lr = defaults.learning_rate(epochs * steps, source, net.optimizer)
    callbacks = {f"callbacks__{k}": v for k, v in net._routed("callbacks__").items()}
    if net.callbacks:
        callbacks["callbacks"] = list(net.callbacks)
    return Recipe(
        source=source,
        module_arguments=move(duplicate(net._routed("module__")), CPU),
        example=data.X[:2].copy(),
        likelihood=likelihood,
        precision=1.0 if net.prior_precision == "evidence" else float(net.prior_precision),
        batch_size=size,
        steps_per_epoch=steps,
        n_epochs=epochs,
        lr=float(lr if net.lr == "auto" else net.lr),
        optimizer=net.optimizer or torch.optim.Adam,
        optimizer_arguments=copy.deepcopy(net._routed("optimizer__")),
        callbacks=copy.deepcopy(callbacks),
        seed=draw_seed(net.random_state),
    )


def with_noise(
    net: Any, data: Data, likelihood: Likelihood, network: Network | None = None
) -> Likelihood:
    """The likelihood, with any noise of each target. ``max_epochs=0`` needs ``network``."""
    if not likelihood.quadratic:
        return likelihood
    if net.noise != "auto":
        noise = np.full(data.target.shape[1], float(net.noise))
    elif net.max_epochs == 0 and network is not None:
        latent = move(network, torch.device(net.device_)).latent(data.X)
        noise = defaults.noise_of_fit(data, to_numpy(latent))
    else:
        noise = defaults.noise_before_training(data)
    return Gaussian(tuple(noise.tolist()))
