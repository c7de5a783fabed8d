"""Other places to start the search for a kernel, for the waves that the last search missed."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from memorable.devices import Array, to_numpy, to_tensor
from memorable.families.gp.kernels import ModuleKernel, NamedKernel, typical_length_scale
from memorable.families.gp.search import Start
from memorable.families.gp.waves import Wave
from memorable.modules import duplicate

# A length scale within this factor of a wave's has already been tried on it.
_NEAR = 1.5
# Beside a wave, the other features start at most this many times as long as at first.
_LONGEST = 4.0
# Under this many length scales to its period, GPyTorch's default periodic kernel is like an RBF.
_PERIOD_PER_SCALE = 7.5


def named_starts(first: Start, best: Start, wave: Wave) -> Iterator[Start]:
    """The ``best`` named kernel so far, with the wave's length scales and the first variance."""
    kernel, columns = first.kernel, list(wave.columns)
    if not (isinstance(kernel, NamedKernel) and isinstance(best.kernel, NamedKernel)):
        return
    usual, learned = to_numpy(kernel.length_scale), to_numpy(best.kernel.length_scale)
    choices = [np.full(usual.shape, wave.length_scale.min())]
    if usual.size > 1:
        # The other features keep short scales that they have learned, or else give them up, since
        # a search can also pass noise off as a kernel that is short in everything.
        choices = [np.minimum(learned, _LONGEST * usual), _LONGEST * usual]
        for scales in choices:
            scales[columns] = wave.length_scale
        choices = choices[: 1 + (np.max(choices[1] / choices[0]) > _LONGEST)]
    for scales in choices:
        offsets = best.offsets
        if offsets is not None and usual.size > 1:
            offsets = np.where(np.isnan(offsets), np.nan, np.log(scales / usual))
            offsets[columns] = np.nan  # a wave's features leave the prior that the others share
            offsets -= np.nansum(offsets) / max(np.isfinite(offsets).sum(), 1)
        if kernel.name != "linear" and np.abs(np.log(scales / learned)).max() > math.log(_NEAR):
            moved = replace(kernel, length_scale=to_tensor(scales, kernel.variance.device))
            yield replace(best, kernel=moved, offsets=offsets)


@dataclass(frozen=True)
class Scale:
    """A parameter of a GPyTorch kernel that is in the units of ``X``."""

    #: The name of the raw parameter in the whole kernel.
    name: str
    #: Its line, where the parameter has one for each part of a mixture.
    line: int
    #: The columns that its kernel reads.
    columns: Array
    #: It is ``factor * length ** power``, for a period or a length scale.
    factor: float
    power: int
    is_period: bool

    def set(self, module: Any, lengths: dict[int, float]) -> None:
        """Set it for these columns, unless its constraint forbids that."""
        raw = module.get_parameter(self.name)
        constraint = module.constraint_for_parameter_name(self.name)
        value = constraint.transform(raw.detach()).clone()
        line = value.view(-1, value.shape[-1])[self.line]
        for place, column in enumerate(self.columns.tolist()):
            if column in lengths:
                line[place % len(line)] = self.factor * lengths[column] ** self.power
        wanted = constraint.inverse_transform(value)
        raw.data = torch.where(wanted.isfinite(), wanted, raw.data)


def scales_of(module: Any, columns: Array, prefix: str = "", sliced: bool = False) -> list[Scale]:
    """The trainable scales of a kernel and its parts, when it is given these columns."""
    from gpytorch import kernels

    if not sliced and getattr(module, "active_dims", None) is not None:
        columns = columns[to_numpy(module.active_dims).astype(np.intp).ravel()]
    roles = {"raw_lengthscale": (1.0, 1, False)}
    for kinds, own in (
        (kernels.PeriodicKernel, {"raw_period_length": (1.0, 1, True)}),
        (kernels.CosineKernel, {"raw_period_length": (0.5, 1, True)}),
        (
            kernels.SpectralMixtureKernel,
            {"raw_mixture_means": (1.0, -1, True), "raw_mixture_scales": (0.05, -1, False)},
        ),
    ):
        roles = own if isinstance(module, kinds) else roles
    found = [
        Scale(prefix + name, line, columns, *roles[name])
        for name, raw in module.named_parameters(recurse=False)
        if name in roles and raw.requires_grad
        for line in range(raw.numel() // raw.shape[-1])
    ]
    for name, part in module.named_children():
        # A ScaleKernel takes over its part's active_dims.
        taken = isinstance(module, kernels.ScaleKernel)
        found += scales_of(part, columns, f"{prefix}{name}.", taken)
    return found


def fit_units(module: Any, X: Array, weight: Array) -> None:
    """Start the scales that are still at GPyTorch's default from the spread of the rows."""
    if any(module.named_priors()):  # they are in the units that the user had in mind
        return
    scales = scales_of(module, np.arange(X.shape[1]))
    for scale in [each for each in scales if not module.get_parameter(each.name).any()]:
        lengths = typical_length_scale(X[:, scale.columns], weight, centred=True, learned=True)
        if module.get_parameter(scale.name).shape[-1] == 1:
            lengths = np.full(len(lengths), math.hypot(*X[:, scale.columns].std(0)) or 1.0)
        lengths = lengths * (_PERIOD_PER_SCALE / (1 + scale.line) if scale.is_period else 1)
        scale.set(module, dict(zip(scale.columns.tolist(), lengths, strict=True)))


def module_starts(start: Start, scale: Scale, wave: Wave) -> Iterator[Start]:
    """``start`` with one scale of its GPyTorch kernel set for a wave, if that scale can be."""
    assert isinstance(start.kernel, ModuleKernel)
    if not np.isin(wave.columns, scale.columns).all() or (scale.is_period and not wave.period):
        return
    module, steps = duplicate(start.kernel.module), dict(start.steps)
    lengths = np.array([wave.period]) if scale.is_period else wave.length_scale
    scale.set(module, dict(zip(wave.columns, lengths, strict=True)))
    if scale.is_period:
        moved = module.get_parameter(scale.name) != start.kernel.module.get_parameter(scale.name)
        steps[scale.name] = np.where(to_numpy(moved), 0.05 / wave.cycles, steps.get(scale.name, 1))
    yield replace(start, kernel=replace(start.kernel, module=module), steps=steps)
