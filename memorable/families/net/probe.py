"""Trying a module on a few rows, to learn how it works and to refuse what would mislead."""

import dataclasses
from collections import Counter
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from memorable.devices import CPU, Array, is_out_of_memory, to_tensor
from memorable.families.net.footprint import require_room_for_weights
from memorable.families.net.mlp import MLP
from memorable.families.net.network import (
    Layout,
    Network,
    as_latent,
    own_dtype,
    trained,
)
from memorable.families.net.randomness import NOISE, Stream, generator
from memorable.families.net.recipe import Recipe
from memorable.families.net.taps import Taps
from memorable.fit import Data
from memorable.likelihoods import Likelihood
from memorable.modules import duplicate, recording

_PROBE_ROWS = 5


def probe_rows(X: Array) -> Array:
    """A few rows from across the data."""
    return X.take(np.linspace(0, len(X) - 1, _PROBE_ROWS).astype(int), axis=0)


def are_integers(X: Array) -> bool:
    """Whether every value is a whole number."""
    return X.dtype.kind in "iub" or bool((X % 1 == 0).all())


def takes_tokens(module: nn.Module, X: Array) -> bool:
    """Whether the module needs integers. A ``ValueError`` if it cannot take ``X`` in any form."""
    if not trained(module):
        raise ValueError("The module has no parameter to train: it has none, or all are frozen.")
    if own_dtype(module) not in (torch.float32, torch.float64):
        raise ValueError(f"The module is in {own_dtype(module)}; convert it with module.float().")
    flat = X.reshape(len(X), -1)
    extremes = X[[flat.min(1).argmin(), flat.max(1).argmax()]]  # tokens must be in the vocabulary
    rows, errors = np.concatenate([probe_rows(X), extremes]), list[Exception]()
    for dtype in (own_dtype(module), torch.int64):
        if errors and not are_integers(X):
            break
        try:
            with torch.no_grad():
                module(to_tensor(rows, CPU, dtype).clone())
            return dtype is torch.int64
        except Exception as error:  # anything can come out of a user's forward
            if is_out_of_memory(error):
                raise
            errors.append(error)
    causes = " As integers: ".join(f"{type(e).__name__}: {e}." for e in errors)
    raise ValueError(f"The module cannot take rows of shape {X.shape[1:]}. {causes}") from errors[0]


def check_output(module: nn.Module, x: Tensor, likelihood: Likelihood, n_latent: int) -> None:
    """Require one latent output for each row, and logits rather than probabilities."""
    output = module(x.clone())
    output = output[0] if isinstance(output, tuple) else output
    if not isinstance(output, Tensor):
        raise ValueError(f"The module must return a tensor; got {type(output).__name__}.")
    two_classes = likelihood.classifies and n_latent == 1
    shapes = [(n_latent,), *[()] * (n_latent == 1), *[(2,)] * two_classes]
    if output.shape not in [(len(x), *shape) for shape in shapes]:
        raise ValueError(
            f"For {len(x)} rows the module returns shape {tuple(output.shape)}, but y calls for "
            f"{' or '.join(str((len(x), *shape)) for shape in shapes)}."
        )
    if not output.requires_grad:
        raise ValueError("The module's output depends on none of its trainable parameters.")
    step = output.grad_fn
    while step is not None and step.name().startswith(("View", "Squeeze", "Unsqueeze")):
        step = step.next_functions[0][0]
    squashed = step is not None and step.name().startswith(("Softmax", "Sigmoid"))
    if likelihood.classifies and squashed:
        raise ValueError(
            "The module returns probabilities, and MemorableNet needs logits. Remove its final "
            "softmax or sigmoid."
        )


def describe(module: nn.Module, X: Array, likelihood: Likelihood, n_latent: int) -> Network:
    """All that is to be known about a module on the CPU, whatever values its weights take."""
    with Stream(0, NOISE), recording():
        module = duplicate(module).eval()
        tokens, dtype = takes_tokens(module, X), own_dtype(module)
        plain = Layout({}, others=tuple(trained(module)), vectorized=False)
        network = Network(module, n_latent, tokens, plain, 0, dtype, dtype)
        rows = probe_rows(X)
        check_output(module, network.inputs(rows, dtype), likelihood, n_latent)
        if _runs_in_float64(network, rows):
            network = dataclasses.replace(network, latent_dtype=torch.float64, dtype=torch.float64)
        network = dataclasses.replace(network, width=_check_rows_are_apart(network, rows))
        return dataclasses.replace(network, layout=_find_layout(network, rows), dtype=dtype)


def describe_recipe(recipe: Recipe, data: Data) -> Network:
    """The untrained network of a recipe."""
    if isinstance(recipe.source, MLP):
        require_room_for_weights(recipe.source)
    module, n_latent = recipe.build(recipe.seed), data.target.shape[1]
    if not isinstance(recipe.source, MLP):
        require_room_for_weights(module)
        return describe(module, data.X, recipe.likelihood, n_latent)
    linear = {name: m for name, m in module.named_children() if isinstance(m, nn.Linear)}
    layout = Layout({(f"{name}.weight", f"{name}.bias"): 1 for name in linear})
    width = sum(layer.in_features + layer.out_features for layer in linear.values())
    return Network(module, n_latent, False, layout, width, torch.float64, own_dtype(module))


def _runs_in_float64(network: Network, rows: Array) -> bool:
    try:
        output = network.working_copy(torch.float64)(network.inputs(rows, torch.float64))
    except (RuntimeError, ValueError):  # its forward names float32 somewhere
        return False
    return as_latent(output, network.n_latent).dtype is torch.float64


def _agree(left: Tensor, right: Tensor) -> bool:
    tolerance = torch.finfo(right.dtype).eps ** 0.5
    return left.shape == right.shape and not (left - right).norm() > tolerance * right.norm()


def _check_rows_are_apart(network: Network, rows: Array) -> int:
    """Require that a row's output depends on that row alone; return its count of activations."""
    module, runs = network.working_copy(network.dtype), list[list[tuple[str, Tensor]]]()
    for name, layer in module.named_modules():

        def record(layer: nn.Module, inputs: Any, output: Any, name: str = name) -> None:
            output = output[0] if isinstance(output, tuple) else output
            if isinstance(output, Tensor):
                runs[-1].append((f"{name or 'module'!r} ({type(layer).__name__})", output.clone()))

        layer.register_forward_hook(record)
    firsts = []
    for batch in (rows, rows[[0] * (len(rows) - 1) + [-1]]):
        runs.append([])
        output = module(network.inputs(batch, network.dtype))
        firsts.append(as_latent(output, network.n_latent)[0])
    if not _agree(*firsts):
        culprits = (
            name
            for (name, one), (_, other) in zip(*runs, strict=False)
            if one.shape[:1] == (len(rows),) and not _agree(one[0].double(), other[0].double())
        )
        raise ValueError(
            f"In eval mode, the output of layer {next(culprits, 'module')} for one row is random "
            "or depends on the other rows of its batch, so a row has no Jacobian of its own. "
            "BatchNorm needs track_running_stats=True, and dropout must follow self.training."
        )
    return (rows.size + sum(output.numel() for _, output in runs[0])) // len(rows)


def _find_layout(network: Network, rows: Array) -> Layout:
    """Tap every parameter for which that gives what autograd gives, one row at a time."""
    module, m = network.working_copy(network.dtype), len(rows)
    draws = generator(0, NOISE)
    with torch.no_grad():  # weights that start at zero would hide the layers before them
        for parameter in trained(module).values():
            if not parameter.any():
                parameter.normal_(0, 0.1, generator=draws)
    network = dataclasses.replace(network, module=module)
    x, names = network.inputs(rows, network.dtype), network.layout.others
    along = torch.randn(m, 1, network.n_latent, generator=draws, dtype=network.dtype, device=CPU)
    truth = dict(zip(names, network.row_by_row(module, x, along, names), strict=True))
    wanted = set(names)
    while True:
        layout, wrong = _try_taps(network, rows, along, wanted, truth)
        if not wrong:
            break
        wanted -= wrong
    others = tuple(name for name in names if name not in layout.tapped)
    layout = dataclasses.replace(layout, others=others)
    try:
        batched = dataclasses.replace(network, layout=layout).row_by_row(module, x, along, others)
        vectorized = all(_agree(a, truth[name]) for name, a in zip(others, batched, strict=True))
    except Exception:  # control flow, recurrent layers and custom functions all fail differently
        vectorized = False
    return dataclasses.replace(layout, vectorized=vectorized)


def _try_taps(
    network: Network, rows: Array, along: Tensor, wanted: set[str], truth: dict[str, Tensor]
) -> tuple[Layout, set[str]]:
    """The layout that tapping ``wanted`` gives, and the parameters that it gets wrong."""
    module = network.module
    with Taps(module, len(rows), wanted) as taps:
        latent = as_latent(module(network.inputs(rows, network.dtype)), network.n_latent)
    matrices = {key: sum(call[0].shape[2] for call in calls) for key, calls in taps.calls.items()}
    layout = Layout(matrices, tuple(taps.copies))
    names = layout.tapped
    if not names:
        return layout, set()
    parameters = [module.get_parameter(name) for name in names]
    stray = torch.autograd.grad(latent.sum(), parameters, allow_unused=True)
    wrong = {name for name, gradient in zip(names, stray, strict=True) if gradient is not None}
    wrong |= {name for name, count in Counter(names).items() if count > 1}
    if wrong:
        return layout, wrong
    trial = dataclasses.replace(network, layout=layout, width=0)
    chunks = list(trial.blocks(rows, along))
    groups = [*matrices, *[layout.norms] * bool(layout.norms)]
    for position, group in enumerate(groups):
        found = torch.cat([chunk[position].dense() for chunk in chunks])
        n_out = len(module.get_parameter(group[0])) if group in matrices else 1
        expected = torch.cat([truth[name].reshape(len(rows), n_out, -1) for name in group], 2)
        if not _agree(found.flatten(1), expected.flatten(1)):
            wrong |= set(group)
    return layout, wrong
