"""The hyperparameters that are learned, as one vector that is zero at the start."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from memorable.devices import Array, to_numpy, to_tensor
from memorable.families.gp.distinct_rows import Sample
from memorable.families.gp.kernels import Kernel, ModuleKernel, NamedKernel
from memorable.likelihoods import Gaussian, Likelihood
from memorable.modules import duplicate

#: Past this prior variance of a logit, a fit is slow and hardly changes.
MOST_LOGIT_VARIANCE = 1e3


def noise_of(likelihood: Likelihood) -> float:
    """The variance of Gaussian noise."""
    return float(np.mean(likelihood.noise_variance))


@dataclass(frozen=True)
class Start:
    """Hyperparameters from which a search can begin."""

    kernel: Kernel
    likelihood: Likelihood
    #: The logarithm of each length scale over its default, less what they have in common. These
    #: have a standard normal prior, except where they are NaN. ``None`` stands for no prior.
    offsets: Array | None = None
    #: For parameters of a GPyTorch kernel, by name: how far a unit step moves their logarithms.
    #: A period that the rows span many times needs far shorter steps than the rest.
    steps: dict[str, Array] = field(default_factory=dict)


class Search:
    """Positive parameters move by factors, so that their units do not matter."""

    def __init__(self, start: Start, sample: Sample) -> None:
        self.start = start
        kernel, likelihood = start.kernel, start.likelihood
        self.leaves: dict[str, Tensor] = {}
        self.bounds: list[tuple[float, float]] = []
        self._raw: dict[str, Tensor] = {}
        # The range of a variance: past it the fit no longer changes, or rounding takes over.
        unit, most = (1.0, MOST_LOGIT_VARIANCE) if likelihood.classifies else (sample.spread, 1e4)
        if isinstance(kernel, NamedKernel):
            prior = float(kernel.diagonal(sample.X).mean()) or 1.0
            self._add("variance", (), 1e-6 * unit / prior, most * unit / prior)
            if kernel.name != "linear":
                self._add("common", (), 1e-4, 1e4)
            if kernel.length_scale.numel() > 1:
                self._add("each", kernel.length_scale.shape, 1e-4, 1e4)
        else:
            self._module = duplicate(kernel.module)
            for name, parameter in kernel.module.named_parameters():
                if parameter.requires_grad:
                    self.leaves[f"module.{name}"] = torch.zeros_like(parameter).requires_grad_()
                    self.bounds += [(-np.inf, np.inf)] * parameter.numel()
        if likelihood.quadratic:
            noise = noise_of(likelihood) / float(sample.weight.mean())
            # Last, since Evidence fills in this slope by itself.
            self._add("noise", (), 1e-6 * unit / noise, most * unit / noise)

    def _add(self, name: str, shape: tuple[int, ...], low: float, high: float) -> None:
        self.leaves[name] = leaf = self.start.kernel.variance.new_zeros(shape).requires_grad_()
        self.bounds += [(min(0, math.log(low)), max(0, math.log(high)))] * leaf.numel()

    def at(self, vector: Array) -> tuple[Start, Tensor]:
        """The hyperparameters there, and the logarithm of their prior.

        A GPyTorch kernel is this search's own copy, which the next call changes.
        """
        kernel, likelihood, leaves = self.start.kernel, self.start.likelihood, self.leaves
        ends = np.cumsum([leaf.numel() for leaf in leaves.values()])
        with torch.no_grad():
            for leaf, part in zip(leaves.values(), np.split(vector, ends[:-1]), strict=True):
                leaf.copy_(to_tensor(part.copy(), leaf.device).reshape(leaf.shape))
        log_prior = zero = kernel.variance.new_zeros(())
        offsets = self.start.offsets
        if isinstance(kernel, ModuleKernel):
            self._move_module(kernel.module)
            kernel = ModuleKernel(self._module, kernel.variance)
            try:
                for _, module, prior, value, _ in self._module.named_priors():
                    log_prior = log_prior + prior.log_prob(value(module)).sum()
            except ValueError:  # outside the prior's support
                log_prior = zero - math.inf
        else:
            each = leaves.get("each", zero)
            length_scale = kernel.length_scale * (leaves.get("common", zero) + each).exp()
            variance = kernel.variance * leaves["variance"].exp()
            kernel = NamedKernel(kernel.name, length_scale, variance)
            if offsets is not None:
                moved = to_tensor(offsets, zero.device) + each
                log_prior, offsets = -moved.nan_to_num(0).square().sum() / 2, to_numpy(moved)
        if likelihood.quadratic:
            likelihood = Gaussian(noise_of(likelihood) * leaves["noise"].exp().item())
        return Start(kernel, likelihood, offsets, self.start.steps), log_prior

    def gradient(self, value: Tensor) -> Array:
        """The gradient in the vector of a function of what ``at`` last gave."""
        if self._raw:
            parameters = [self._module.get_parameter(name) for name in self._raw]
            slopes = torch.autograd.grad(value, parameters, materialize_grads=True)
            pairs = zip(self._raw.values(), slopes, strict=True)
            value = torch.stack([(raw * slope).sum() for raw, slope in pairs]).sum()
        parts = torch.autograd.grad(value, list(self.leaves.values()), materialize_grads=True)
        return np.concatenate([to_numpy(part).ravel() for part in parts])

    def _move_module(self, start: Any) -> None:
        for name, raw, constraint in start.named_parameters_and_constraints():
            if not raw.requires_grad:
                continue
            step, raw = self.leaves[f"module.{name}"], raw.detach()
            if name in self.start.steps:
                step = step * to_tensor(self.start.steps[name], raw.device)
            enforced = constraint is not None and constraint.enforced
            if enforced and constraint.upper_bound.isinf().all():
                low = constraint.lower_bound
                value = low + (constraint.transform(raw) - low) * step.exp()
                self._raw[name] = constraint.inverse_transform(value)
            else:
                self._raw[name] = raw + step
            self._module.get_parameter(name).data = self._raw[name].detach()
