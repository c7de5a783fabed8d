"""From what the user gives a ``MemorableNet`` to its rows and its trainer."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from sklearn.utils import check_array, check_consistent_length, column_or_1d
from torch import nn

from memorable.devices import Array
from memorable.estimators.inputs import with_class_weights
from memorable.estimators.net_params import hold_out, with_noise, write_recipe
from memorable.families.net.convergence import is_trained
from memorable.families.net.footprint import require_room_for_factors
from memorable.families.net.laplace import Method
from memorable.families.net.probe import describe_forward, describe_start
from memorable.families.net.randomness import draw_seed
from memorable.families.net.recipe import Recipe
from memorable.families.net.trainer import NetTrainer, first_module
from memorable.families.net.training import own_decay
from memorable.families.net.trunk import Tail, TailSource, Trunk
from memorable.fit import Data
from memorable.likelihoods import Likelihood, smoothed
from memorable.memory import fits_in_memory
from memorable.modules import named_state
from memorable.samples import Samples, as_rows, is_dataset
from memorable.validation import check_no_missing_targets


def as_samples(X: Any, collate: Any) -> Samples | None:
    """Checked rows, unless they are one table. A ``collate_fn`` may take a list of anything."""
    listed = isinstance(X, list) and X and (collate is not None or isinstance(X[0], dict))
    if not (listed or is_dataset(X) or (collate is not None and hasattr(X, "__len__"))):
        return None
    rows = as_rows(X) if is_dataset(X) else Samples.of(list(X) if listed else np.array(X))
    if not len(rows):
        raise ValueError("X has no rows.")
    checked: Samples = replace(rows, collate=collate)
    checked.check_repeatable()
    return checked


def targets_for(X: Samples, y: Any, *, several: bool) -> Array:
    """The labels or targets that are given, or else those that the rows carry."""
    y = X.targets() if y is None else y
    if y is None:
        raise ValueError("These rows carry no labels, so MemorableNet requires y to be passed.")
    check_no_missing_targets(y)
    y = check_array(y, ensure_2d=False, dtype=None, input_name="y")
    check_consistent_length(X, y)
    return np.asarray(y if several and y.ndim > 1 else column_or_1d(y))


def make_trainer(net: Any, data: Data, likelihood: Likelihood, *, shortcuts: bool) -> NetTrainer:
    """Settle all that stays fixed when rows are removed."""
    device, held_out, trunk = torch.device(net.device_), None, None
    if net.validation_fraction is not None:
        data, held_out = hold_out(net, data, draw_seed(net.random_state))
    data = with_class_weights(data, net.class_weight)
    if net.label_smoothing:
        likelihood = smoothed(len(net.classes_), float(net.label_smoothing))
    recipe = replace(write_recipe(net, data, likelihood), held_out=held_out)
    module = first_module(recipe)
    if shortcuts and (trunk := _trunk_of(recipe, module, data)) is not None:
        sees_whole = recipe.augment or recipe.train_fn or recipe.callbacks
        if sees_whole or not _same_each_time(recipe, module) or not _fits(trunk):
            recipe, trunk = replace(recipe, tail=trunk.chain), None
        else:
            data, module = (
                replace(data, X=trunk.features(data.X, device)),
                Tail(module, trunk.chain),
            )
            source = module if recipe.from_instance else TailSource(recipe.maker, trunk.chain)
            recipe = replace(recipe, source=source, example=data.X[:2].copy())
    network = describe_start(recipe, module, data)
    unasked = net.max_epochs == "auto" and recipe.from_instance and not recipe.train_fn
    if unasked and is_trained(network, data, likelihood):
        raise ValueError(
            "This module fits these rows already, so it seems to be trained. Pass max_epochs=0 to "
            "take it as it is, or a number of epochs to train a copy further."
        )
    recipe = _with_own_decay(net, recipe, *own_decay(recipe, network))
    method = Method.choose(net.hessian, network, data, device)
    if method.name == "kron":
        require_room_for_factors(network, device)
    likelihood = with_noise(net, data, likelihood, network)
    recipe = replace(recipe, likelihood=likelihood)
    trainer = NetTrainer(
        data, likelihood, net.device_, recipe, network, method, trunk=trunk, untrained=True
    )
    return trainer.at_best_evidence() if net.prior_precision == "evidence" else trainer


def _with_own_decay(net: Any, recipe: Recipe, decay: float, decoupled: bool) -> Recipe:
    """An optimizer's decay takes the place of the default prior, and adds to any other."""
    if not decay:
        return recipe
    if net.prior_precision == "evidence":
        raise ValueError(
            "The optimizer's weight decay sets the prior, so 'evidence' cannot choose it. Set "
            "optimizer__weight_decay=0, or leave prior_precision as it is."
        )
    precision = 0.0 if net.prior_precision == 1 and not recipe.from_start else recipe.precision
    return replace(recipe, precision=precision, weight_decay=decay, decoupled=decoupled)


def _trunk_of(recipe: Recipe, module: nn.Module, data: Data) -> Trunk | None:
    if not _frozen(module):
        return None
    whole = describe_forward(module, data.X, recipe.likelihood, data.target.shape[1])
    return Trunk.find(whole, data.X)


def _same_each_time(recipe: Recipe, module: nn.Module) -> bool:
    """Whether every seed builds the same frozen weights, as a pretrained model's loader does."""
    own, other = named_state(module), recipe.first_state(recipe.seed + 1)
    return all(torch.equal(own[name], other[name].to(own[name])) for name in _frozen(module))


def _frozen(module: nn.Module) -> list[str]:
    return [name for name, each in module.named_parameters() if not each.requires_grad]


def _fits(trunk: Trunk) -> bool:
    size = trunk.bytes_of_features()
    return size < np.inf and fits_in_memory(4 * size)  # refits and stacks take copies
