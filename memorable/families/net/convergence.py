"""Noticing a network that is still far from its optimum."""

import warnings

import numpy as np
import torch
from sklearn.exceptions import ConvergenceWarning

from memorable.devices import to_tensor
from memorable.families.net.network import Network, as_latent, trained
from memorable.families.net.recipe import Recipe
from memorable.fit import Data, Fit
from memorable.likelihoods import Likelihood
from memorable.modules import recording

# The rows that are enough to see a large gradient.
_SAMPLE = 2048
# The length of the finite difference, relative to that of the weights.
_NUDGE = 1e-3
# A fit is unfinished if one step down its gradient would remove this share of its objective.
_UNFINISHED = 0.1


def warn_if_unfinished(fit: Fit, network: Network, recipe: Recipe) -> None:
    """Warn if more training would do more than any one row does."""
    gain, objective = room_to_improve(network, fit.data, fit.likelihood, recipe.precision)
    scores = fit.scores
    one_row = float((scores.pull(slice(None)).flatten(1) * scores.shift).sum(1).max()) / 2
    if gain > _UNFINISHED * objective and gain > one_row:
        remedy = "Raise max_epochs, change lr, or scale X and y."
        if not recipe.n_epochs:
            remedy = "Check that it was trained on these rows, with this prior_precision."
        warnings.warn(
            "The network is far from its optimum: one more step could remove "
            f"{min(gain / objective, 1):.0%} of the objective, which is more than any row's "
            f"effect, so the scores are unreliable. {remedy}",
            ConvergenceWarning,
            stacklevel=3,
        )


@recording()
def room_to_improve(
    network: Network, data: Data, likelihood: Likelihood, precision: float
) -> tuple[float, float]:
    """How far the best step down the gradient would lower the objective, and the objective.

    A Newton step would gain at least as much. The objective is measured from a perfect fit.
    """
    rows, device, dtype = np.flatnonzero(data.weight), network.device, network.dtype
    if len(rows) > _SAMPLE:
        rows = np.sort(np.random.default_rng(0).choice(rows, _SAMPLE, replace=False))
    X, target = data.X[rows], to_tensor(data.target[rows], device)
    weight = to_tensor(data.weight[rows] * (data.weight.sum() / data.weight[rows].sum()), device)
    module = network.working_copy(dtype)
    weights = list(trained(module).values())
    parts = list(network.slices(len(rows), 4 * network.width, "Gradient"))

    def latent_of(part: slice) -> torch.Tensor:
        return as_latent(module(network.inputs(X[part], dtype)), network.n_latent).double()

    gradient, latents = [precision * each.detach() for each in weights], []
    with torch.enable_grad():
        for part in parts:
            latent = latent_of(part)
            latents.append(latent.detach())
            pull = weight[part, None] * likelihood.residual(latents[-1], target[part])
            found = torch.autograd.grad(latent, weights, pull, materialize_grads=True)
            gradient = [total - each for total, each in zip(gradient, found, strict=True)]
    with torch.no_grad():
        before = torch.cat(latents)
        norm, slope = (
            torch.stack([each.double().norm() for each in vector]).norm()
            for vector in (weights, gradient)
        )
        objective = (weight @ likelihood.deviance(before, target) + precision * norm**2) / 2
        if not slope > 0:
            return 0.0, float(objective)
        length = _NUDGE * norm.clamp(min=1)
        for each, direction in zip(weights, gradient, strict=True):
            each.add_(direction * (length / slope))
        change = (torch.cat([latent_of(part) for part in parts]) - before) / length
        bends = (change[:, None, :] @ likelihood.curvature(before) @ change[:, :, None])[:, 0, 0]
        return float(slope**2 / (2 * (weight @ bends + precision))), float(objective)
