"""Trying a module on a few rows, to learn how it works and to refuse what would mislead."""

import dataclasses
import warnings
from collections import Counter
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from memorable.devices import CPU, Array, is_out_of_memory
from memorable.exceptions import UnreliableScoresWarning
from memorable.families.net.footprint import large_tables
from memorable.families.net.inputs import as_inputs
from memorable.families.net.mlp import MLP
from memorable.families.net.network import (
    Layout,
    Network,
    call,
    main_output,
    own_dtype,
)
from memorable.families.net.randomness import NOISE, PrivateRandom, generator
from memorable.families.net.recipe import Recipe
from memorable.families.net.taps import Taps, as_matrices
from memorable.fit import Data
from memorable.likelihoods import Likelihood
from memorable.modules import recording, trained
from memorable.samples import Batch, Samples, tensors_of

_PROBE_ROWS = 5
# A module runs in its own precision, and not in float64, past so many activations in a row and
# so many in all the rows.
_HEAVY_ROW, _HEAVY_DATA = 2**13, 2**24


def probe_rows(X: Any) -> Any:
    """A few rows from across the data."""
    return X[np.linspace(0, len(X) - 1, _PROBE_ROWS).astype(int)]


def are_integers(X: Array) -> bool:
    """Whether every value is a whole number."""
    return X.dtype.kind in "iub" or bool((X % 1 == 0).all())


def takes_tokens(module: nn.Module, X: Any) -> bool:
    """Whether the module needs integers. A ``ValueError`` if it cannot take ``X`` in any form."""
    if isinstance(X, Samples):
        rows, errors = probe_rows(X).load(), list[Exception]()
        whole = isinstance(rows, Tensor) and are_integers(rows.numpy())
    else:
        flat = X.reshape(len(X), -1)
        extremes = X[[flat.min(1).argmin(), flat.max(1).argmax()]]  # a vocabulary must hold them
        rows, errors = np.concatenate([probe_rows(X), extremes]), list[Exception]()
    for dtype in (own_dtype(module), torch.int64):
        if errors and not (whole if isinstance(X, Samples) else are_integers(X)):
            break
        try:
            with torch.no_grad():
                call(module, as_inputs(rows, dtype, CPU))
            return dtype is torch.int64
        except Exception as error:  # anything can come out of a user's forward
            if is_out_of_memory(error):
                raise
            errors.append(error)
    causes = " As integers: ".join(f"{type(e).__name__}: {e}." for e in errors)
    form = f"the keys {list(rows)}" if isinstance(rows, dict) else f"shape {tuple(rows.shape[1:])}"
    raise ValueError(f"The module cannot take rows of {form}. {causes}") from errors[0]


def check_output(module: nn.Module, x: Batch, likelihood: Likelihood, n_latent: int) -> None:
    """Require one latent output for each row, and logits rather than probabilities."""
    output, m = main_output(call(module, x)), len(tensors_of(x)[0])
    if not isinstance(output, Tensor):
        raise ValueError(
            "The module must return a tensor, a tuple that starts with one, or something with "
            f"logits; got {type(output).__name__}."
        )
    two_classes = likelihood.classifies and n_latent == 1
    shapes = [(n_latent,), *[()] * (n_latent == 1), *[(2,)] * two_classes]
    if output.shape not in [(m, *shape) for shape in shapes]:
        raise ValueError(
            f"For {m} rows the module returns shape {tuple(output.shape)}, but y calls for "
            f"{' or '.join(str((m, *shape)) for shape in shapes)}."
            + " If y lacks some of the classes, list them all in classes."
            * likelihood.classifies
        )
    if not output.requires_grad:
        raise ValueError("The module's output depends on none of its trainable parameters.")
    if likelihood.classifies and returns_probabilities(output):
        raise ValueError(
            "The module returns probabilities, and MemorableNet needs logits. Remove its final "
            "softmax or sigmoid."
        )


def returns_probabilities(output: Tensor) -> bool:
    """Whether its last step is a softmax or a sigmoid."""
    step = output.grad_fn
    while step is not None and step.name().startswith(("View", "Squeeze", "Unsqueeze")):
        step = step.next_functions[0][0]
    return step is not None and step.name().startswith(("Softmax", "Sigmoid"))


def describe_forward(module: nn.Module, X: Any, likelihood: Likelihood, n_latent: int) -> Network:
    """How a module on the CPU runs, without yet asking for gradients."""
    if not trained(module):
        raise ValueError("The module has no parameter to train: it has none, or all are frozen.")
    dtype, large, rows = own_dtype(module), large_tables(module), probe_rows(X)
    every = Layout({}, others=tuple(trained(module)))
    network = Network(module, n_latent, False, every, 0, dtype, dtype)
    with PrivateRandom(0, NOISE), recording():
        own = list(trained(module).values())
        with network.holding(dtype):
            network = dataclasses.replace(network, tokens=takes_tokens(module, X))
            check_output(module, network.inputs(rows, dtype), likelihood, n_latent)
            _check_weights_are_lent(network.run(module, rows, dtype), own)
        width = _width(network, rows)
        heavy = width > _HEAVY_ROW and width * len(X) > _HEAVY_DATA
        precise = torch.float64 if not heavy and _runs_in_float64(network, rows) else dtype
        others = tuple(name for name in every.others if name not in large)
        plain = Layout({}, others=others, vectorized=False, left_out=large)
        network = dataclasses.replace(
            network, layout=plain, width=width, latent_dtype=precise, dtype=precise
        )
        _check_rows_are_apart(network, rows)
        _warn_if_padding_counts(network, X)
        return dataclasses.replace(network, channels_last=_takes_channels_last(network, rows))


def describe(module: nn.Module, X: Any, likelihood: Likelihood, n_latent: int) -> Network:
    """All that is to be known about a module on the CPU, whatever values its weights take."""
    network, rows = describe_forward(module, X, likelihood, n_latent), probe_rows(X)
    with PrivateRandom(0, NOISE), recording():
        layout = dataclasses.replace(_find_layout(network, rows), left_out=network.layout.left_out)
        network = dataclasses.replace(network, layout=layout, dtype=own_dtype(module))
        # Gradients that are taken row by row are not tried in that layout.
        return dataclasses.replace(
            network, channels_last=network.channels_last and not layout.others
        )


def describe_start(recipe: Recipe, module: nn.Module, data: Data) -> Network:
    """The network of a module that a recipe has built."""
    n_latent = data.target.shape[1]
    if not isinstance(recipe.source, MLP):
        network = describe(module, data.X, recipe.likelihood, n_latent)
    else:
        network = _describe_mlp(module, n_latent)
    if recipe.bfloat16 and network.dtype is torch.float64:
        raise ValueError(
            "precision='bfloat16' needs weights in float32. Convert the module with float(); the "
            "default network takes float64 only if X or y is far from 0 and needs scaling."
        )
    return dataclasses.replace(network, bfloat16=recipe.bfloat16)


def _describe_mlp(module: nn.Module, n_latent: int) -> Network:
    linear = {name: m for name, m in module.named_children() if isinstance(m, nn.Linear)}
    layout = Layout({(f"{name}.weight", f"{name}.bias"): 1 for name in linear})
    width = sum(layer.in_features + layer.out_features for layer in linear.values())
    return Network(module, n_latent, False, layout, width, torch.float64, own_dtype(module))


def _check_weights_are_lent(latent: Tensor, own: list[nn.Parameter]) -> None:
    if any(x is not None for x in torch.autograd.grad(latent.sum(), own, allow_unused=True)):
        raise ValueError(
            "The module's forward reaches a parameter through an object that is not one of its "
            "layers, so that parameter cannot be differentiated. Read it from the layer instead."
        )


def _runs_in_float64(network: Network, rows: Array) -> bool:
    try:
        with network.holding(torch.float64) as module:
            return network.run(module, rows, torch.float64).dtype is torch.float64
    except (RuntimeError, ValueError):  # its forward names float32 somewhere
        return False


def _takes_channels_last(network: Network, rows: Array) -> bool:
    if all(each.ndim != 4 for each in network.module.parameters()):
        return False
    try:
        with dataclasses.replace(network, channels_last=True).holding(network.dtype) as module:
            network.run(module, rows, network.dtype)
            network.run(module.train(), rows, network.dtype).sum().backward()
    except RuntimeError:  # its forward asks for a view
        return False
    return True


def _agree(left: Tensor, right: Tensor, *passed_through: torch.dtype) -> bool:
    tolerance = max(torch.finfo(each).eps for each in (right.dtype, *passed_through)) ** 0.5
    return left.shape == right.shape and not (left - right).norm() > tolerance * right.norm()


def _outputs(network: Network, rows: Any) -> list[tuple[str, Tensor]]:
    """What each layer gives, in order, and last the latent."""
    found: list[tuple[str, Tensor]] = []
    with network.holding(network.dtype) as module, torch.no_grad():
        for name, layer in module.named_modules():

            def record(layer: nn.Module, inputs: Any, output: Any, name: str = name) -> None:
                if isinstance(output := main_output(output), Tensor) and not output.is_nested:
                    found.append((f"{name or 'module'!r} ({type(layer).__name__})", output.clone()))

            layer.register_forward_hook(record)
        latent = network.run(module, rows, network.dtype)
    return [*found, ("'module'", latent)]


def _width(network: Network, rows: Any) -> int:
    """The activations of one row."""
    inputs = tensors_of(network.inputs(rows, network.dtype))
    outputs = [output for _, output in _outputs(network, rows)[:-1]]
    return sum(each.numel() for each in (*inputs, *outputs)) // len(rows)


def _check_rows_are_apart(network: Network, rows: Any) -> None:
    """Require that a row's output depends on that row alone."""
    others = [0] * (len(rows) - 1) + [-1]
    runs = [_outputs(network, batch) for batch in (rows, rows[others])]
    latent = runs[0][-1][1]
    repeats = _agree(latent, _outputs(network, rows)[-1][1])
    if repeats and isinstance(rows, Samples) and rows.collate is not None:
        alone = [_outputs(network, rows[[i]])[-1][1] for i in range(len(rows))]
        if not _agree(torch.cat(alone).float(), latent.float()):  # a part may stay in float32
            raise ValueError(
                "A row's output depends on how far collate_fn pads it, or on the other rows of "
                "its batch, so it has no score of its own. Give the module an attention mask."
            )
    if not (repeats and _agree(latent[0], runs[1][-1][1][0])):
        same = slice(1) if repeats else slice(None)
        runs[1] = runs[1] if repeats else _outputs(network, rows)
        culprits = (
            name
            for (name, one), (_, other) in zip(*runs, strict=False)
            if one.shape[:1] == (len(rows),)
            and not _agree(one[same].double(), other[same].double())
        )
        raise ValueError(
            f"In eval mode, the output of layer {next(culprits, 'module')} for one row is random "
            "or depends on the other rows of its batch, so a row has no Jacobian of its own. "
            "BatchNorm needs track_running_stats=True, and dropout must follow self.training."
        )


def _warn_if_padding_counts(network: Network, X: Any) -> None:
    """Rows that were padded beforehand have scores, but those may hang on the padding."""
    if not isinstance(X, Samples) or X.collate is not None:
        return
    batch = probe_rows(X).load()
    mask = batch.get("attention_mask") if isinstance(batch, dict) else None
    if not isinstance(batch, dict) or mask is None or mask.ndim != 2 or mask.all():
        return
    row = int(mask.sum(1).argmin())
    padded = {name: each[row : row + 1] for name, each in batch.items()}
    bare = {
        k: x[:, mask[row] > 0] if x.shape[1:2] == mask.shape[1:] else x for k, x in padded.items()
    }
    if mask[row, 0] or not mask[row].any():  # only padding on the left moves the tokens
        return
    with suppress(RuntimeError):  # the module takes rows of one length only
        alone, among = (_outputs(network, each)[-1][1].float() for each in (bare, padded))
        if not _agree(alone, among):
            warnings.warn(
                "A row's output depends on how far it is padded on the left, so its scores hold "
                "for this padding alone. Pad on the right, or give the module position_ids.",
                UnreliableScoresWarning,
                stacklevel=2,
            )


def _find_layout(network: Network, rows: Array) -> Layout:
    """Tap every parameter for which that gives what autograd gives, one row at a time."""
    draws, state = generator(0, NOISE), network.tensors()
    for name in network.layout.names:  # weights that start at zero would hide the layers before
        if not state[name].any():
            state[name] = torch.empty_like(state[name]).normal_(0, 0.1, generator=draws)
    network = dataclasses.replace(network, state=state, channels_last=False)
    with network.holding(network.dtype):
        return _tapped_layout(network, rows, draws)


def _tapped_layout(network: Network, rows: Array, draws: torch.Generator) -> Layout:
    module, m = network.module, len(rows)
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
    try:
        with Taps(module, len(rows), wanted) as taps:
            latent = network.run(module, rows, network.dtype)
    except RuntimeError:  # a lookup that all rows shared now has an axis of rows
        if not taps.copies:
            raise
        return network.layout, {[*taps.copies][-1]}
    matrices = {key: sum(each[0].shape[2] for each in calls) for key, calls in taps.calls.items()}
    layout = Layout(matrices, tuple(taps.copies), transposed=tuple(sorted(taps.transposed)))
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
    kinds = [call[1].dtype for calls in taps.calls.values() for call in calls]  # under autocast
    for position, group in enumerate(groups):
        found = torch.cat([chunk[position].dense() for chunk in chunks])
        expected = torch.cat([truth[name] for name in group], 2)
        if group in matrices:
            shapes = [(len(rows), *module.get_parameter(name).shape) for name in group]
            parts = [truth[name].view(shape) for name, shape in zip(group, shapes, strict=True)]
            expected = as_matrices(parts, transposed=group[0] in layout.transposed)
        if not _agree(found.flatten(1), expected.flatten(1), *kinds):
            wrong |= set(group)
    return layout, wrong
