"""Noticing a network that is still far from its optimum."""

import warnings

import numpy as np
import torch
from sklearn.exceptions import ConvergenceWarning

from memorable.devices import to_tensor
from memorable.families.net.network import Network, trained
from memorable.families.net.recipe import Centre, Recipe
from memorable.fit import Data, Fit
from memorable.likelihoods import Likelihood
from memorable.modules import recording

# The rows that are enough to see a large gradient; fewer where they pass so many activations.
_SAMPLE, _SAMPLE_VALUES = 2048, 2**27
# The length of the finite difference, relative to that of the weights.
_NUDGE = 1e-3
# A fit is unfinished if one step down its gradient would remove this share of its objective.
_UNFINISHED = 0.1


def warn_if_unfinished(fit: Fit, network: Network, recipe: Recipe) -> None:
    """Warn if more training would do more than any one row does."""
    gain, objective = room_to_improve(
        network, fit.data, fit.likelihood, recipe.precision, recipe.prior_centre(recipe.seed)
    )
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
    network: Network,
    data: Data,
    likelihood: Likelihood,
    precision: float,
    centre: Centre | None = None,
) -> tuple[float, float]:
    """How far the best step down the gradient would lower the objective, and the objective.

    A Newton step would gain at least as much. The objective is measured from a perfect fit.
    """
    rows, device, dtype = np.flatnonzero(data.weight), network.device, network.dtype
    most = int(np.clip(_SAMPLE_VALUES // max(1, network.width), _SAMPLE // 8, _SAMPLE))
    if len(rows) > most:
        rows = np.sort(np.random.default_rng(0).choice(rows, most, replace=False))
    X, target = data.X[rows], to_tensor(data.target[rows], device)
    weight = to_tensor(data.weight[rows] * (data.weight.sum() / data.weight[rows].sum()), device)
    module = network.working_copy(dtype)
    weights = list(trained(module).values())
    parts = list(network.slices(len(rows), 4 * network.width, "Gradient"))

    def latent_of(part: slice) -> torch.Tensor:
        return network.run(module, X[part], dtype).double()

    away = [
        each.detach() - (0 if centre is None else centre[name].to(device))
        for name, each in trained(module).items()
    ]
    gradient, latents = [precision * each for each in away], []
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
            for vector in (away, gradient)
        )
        objective = (weight @ likelihood.deviance(before, target) + precision * norm**2) / 2
        if not slope > 0:
            return 0.0, float(objective)
        length = _NUDGE * torch.stack([each.norm() for each in weights]).double().norm().clamp(
            min=1
        )
        for each, direction in zip(weights, gradient, strict=True):
            each.add_(direction * (length / slope))
        change = (torch.cat([latent_of(part) for part in parts]) - before) / length
        bends = likelihood.bend(before, change)
        return float(slope**2 / (2 * (weight @ bends + precision))), float(objective)
