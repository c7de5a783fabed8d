"""The parameters of a ``MemorableNet``: checking them, and turning them into a recipe."""

import copy
import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn

from memorable.devices import CPU, Array, move, to_numpy
from memorable.estimators.inputs import check_class_weight
from memorable.families.net import defaults
from memorable.families.net.laplace import HESSIANS
from memorable.families.net.mlp import MLP
from memorable.families.net.network import Network
from memorable.families.net.randomness import draw_seed
from memorable.families.net.recipe import Recipe, widened
from memorable.fit import Data
from memorable.likelihoods import Gaussian, Likelihood
from memorable.memory import CHUNK_VALUES, chunks
from memorable.modules import duplicate
from memorable.samples import Samples, tensors_of
from memorable.validation import check_flag, check_number, check_option

_FOR_CLASSES = ("classes", "class_weight", "label_smoothing")
_FOR_TRAINING = ("validation_fraction", "augment", "train_fn")
#: What continual learning cannot follow.
ONE_FIT_ONLY = (*_FOR_CLASSES, "prior_mean", "validation_fraction", "collate_fn", "train_fn")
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
    check_option("precision", net.precision, ("float32", "bfloat16"))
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
    _check_training(net)


def _check_training(net: Any) -> None:
    check_option("prior_mean", net.prior_mean, ("zero", "initial"))
    check_number("validation_fraction", net.validation_fraction, above=0, below=1, also=[None])
    check_number("label_smoothing", net.label_smoothing, at_least=0, below=1)
    check_class_weight(net.class_weight)
    for name in ("augment", "collate_fn", "train_fn"):
        if not (getattr(net, name) is None or callable(getattr(net, name))):
            raise ValueError(f"{name} must be a function or None; got {getattr(net, name)!r}.")
    if net.likelihood != "categorical" and (given := changed(net, _FOR_CLASSES)):
        raise ValueError(f"{given[0]} needs likelihood='categorical'.")
    if net.classes is not None and not (
        np.ndim(net.classes) == 1 and np.array_equal(net.classes, np.unique(net.classes))
    ):
        raise ValueError(
            "classes must be distinct and sorted, as the module's outputs are taken to be. For "
            "another order, use the outputs' positions as the labels."
        )
    if net.classes is not None and len(net.classes) < 2:
        raise ValueError("classes must hold two labels or more.")
    if net.max_epochs == 0 and (given := changed(net, ("prior_mean", *_FOR_TRAINING))):
        raise ValueError(
            f"{given[0]} is for training, and max_epochs=0 takes the weights as given."
        )
    if net.train_fn and (given := changed(net, ("validation_fraction", "callbacks", "optimizer"))):
        raise ValueError(f"train_fn takes the place of our training loop, so {given[0]} is unused.")


def changed(net: Any, names: Iterable[str]) -> list[str]:
    """Those of these parameters that are not at their defaults."""
    values = ((name, getattr(net, name)) for name in names)
    return [name for name, x in values if not (x is None or (np.isscalar(x) and x in (0, "zero")))]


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


def check_label_names(module: Any, classes: Any) -> None:
    """A module's outputs stand for the sorted labels. A Hugging Face model may say otherwise."""
    names = getattr(getattr(module, "config", None), "id2label", None) or {}
    own = [str(names[position]).lower() for position in sorted(names)]
    given = [str(label).lower() for label in classes]
    if classes.dtype.kind in "OUST" and set(given) <= set(own) and given != own:
        raise ValueError(
            f"The module's config.id2label has its outputs in the order {list(names.values())}, "
            f"but they would be read as the sorted labels {classes.tolist()}. Give each label as "
            "its position: the key that it has in id2label."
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
            as_one_array(data),
            likelihood,
            tuple(map(int, _hidden_sizes(net))),
            standardize=net.standardize,
            full_batch=steps == 1 and net.precision == "float32",
        )
    elif isinstance(source, nn.Module):
        eager = getattr(source, "_orig_mod", source)  # what torch.compile wraps
        source = widened(duplicate(eager).cpu())
    if net.optimizer is torch.optim.LBFGS and net.precision != "float32":
        raise ValueError("LBFGS needs an exact objective: set precision='float32'.")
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
        from_start=net.prior_mean == "initial",
        augment=net.augment,
        train_fn=net.train_fn,
        bfloat16=net.precision == "bfloat16",
    )


def as_one_array(data: Data, *, targets_will_do: bool = False) -> Data:
    """The data with its rows in an array: of a large dataset, only an even sample of them."""
    if not isinstance(data.X, Samples):
        return data
    first = data.X[:1].load()
    if isinstance(first, dict) or data.X.collate is not None:
        if not targets_will_do:
            raise ValueError("A dict, or rows that collate_fn pads, need a module to take them.")
        return replace(data, X=np.zeros((len(data.weight), 1)))
    rows = np.flatnonzero(data.weight)
    rows = rows[:: math.ceil(len(rows) * first.numel() / CHUNK_VALUES)]
    parts = [tensors_of(data.X[rows[part]].load())[0] for part in chunks(len(rows), 1, 256)]
    return Data(to_numpy(torch.cat(parts)), data.target[rows], data.weight[rows])


def hold_out(net: Any, data: Data, seed: int) -> tuple[Data, Array]:
    """The data with the rows of ``validation_fraction`` at weight 0, and those rows."""
    order = np.random.default_rng(seed).permutation(np.flatnonzero(data.weight))
    codes = np.zeros(len(order), dtype=np.intp) if data.codes is None else data.codes[order]
    parts = (order[codes == code] for code in np.unique(codes))
    share = net.validation_fraction
    rows = np.sort(np.concatenate([x[: min(round(share * len(x)), len(x) - 1)] for x in parts]))
    if not len(rows):
        raise ValueError(f"validation_fraction={share} holds out none of {len(order):,} rows.")
    return replace(data, weight=data.weight * ~np.isin(np.arange(len(data.weight)), rows)), rows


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
        noise = defaults.noise_before_training(as_one_array(data, targets_will_do=True))
    return Gaussian(tuple(noise.tolist()))
