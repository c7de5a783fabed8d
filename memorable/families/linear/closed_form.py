"""Least squares, solved directly."""

import dataclasses

import torch
from torch import Tensor

from memorable.families.linear.conditioning import Moments
from memorable.families.linear.newton import Optimum
from memorable.families.linear.objective import Objective
from memorable.fit import Linearization
from memorable.posterior.inversion import stable_inverse
from memorable.posterior.weight_space import WeightSpace


def solve_directly(moments: Moments, delta: float, level: Tensor) -> Optimum:
    """From the moments of targets less their ``level``, which goes back into the intercept."""
    design = moments.design
    inverse, _ = stable_inverse(moments.gram + torch.diag(delta * design.norms))
    weights = (inverse @ moments.pull).T.contiguous()
    weights[:, -1] += level
    posterior = WeightSpace(design, inverse, inverse.new_ones(1, 1))
    return Optimum(weights[None], posterior, 0.0, 1, "converged", 0.0)


def without_cancellation(fit: Linearization, objective: Objective, weight: Tensor) -> Linearization:
    """Compute residuals and ``1 - leverage`` directly, for a model that could interpolate.

    With as many principal axes as rows, both are sums of small terms of the form
    ``penalty / (spread + penalty)``, and need not be differences of nearly equal numbers.
    """
    design = objective.design
    on_axes = design.basis is not None and design.anchors is None and design.null is None
    if not on_axes or len(design.norms) != int((weight > 0).sum()):
        return fit
    level = objective.likelihood.level(objective.target, weight) * design.intercept
    root = weight.sqrt()[:, None]
    axes = root * objective.features.dense()
    spread = axes.square().sum(0)
    axes = axes / spread.sqrt()
    unfitted = objective.penalty / (spread + objective.penalty)
    residual = (axes * unfitted) @ (axes.T @ (root * (objective.target - level))) / root
    slack = torch.where(weight > 0, axes.square() @ unfitted, 1.0)
    return dataclasses.replace(
        fit,
        residual=torch.where(root > 0, residual, fit.residual),
        gain=torch.where(slack > 0, 1 / slack, torch.nan)[:, None, None],
    )
