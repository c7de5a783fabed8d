"""Noticing a network that is still far from its optimum."""

import warnings
from dataclasses import replace

import numpy as np
import torch
from sklearn.exceptions import ConvergenceWarning

from memorable.devices import CPU, Array, to_tensor
from memorable.families.net.inputs import near
from memorable.families.net.network import Network
from memorable.families.net.recipe import Recipe
from memorable.fit import Data, HasPosterior
from memorable.likelihoods import Likelihood
from memorable.modules import State, recording

# The rows that are enough to see a large gradient; fewer where they pass so many activations.
_SAMPLE, _SAMPLE_VALUES = 2048, 2**24
# The length of the finite difference, relative to that of the weights.
_NUDGE = 1e-3
# A fit is unfinished if one step down its gradient would remove this share of its objective.
_UNFINISHED = 0.1
# A trained module has under this share of a constant's loss on so many rows, and a step down its
# gradient would gain under that share.
_FITS, _GLANCE, _SETTLED = 0.5, 128, 0.1


def _prior(recipe: Recipe, weight: Array) -> tuple[float, State | None]:
    precision = recipe.precision if recipe.decoupled else recipe.prior_precision(weight)
    centre = recipe.prior_centre(recipe.seed)
    if centre is not None and precision > recipe.precision:  # the optimizer's part pulls to 0
        centre = {name: each * (recipe.precision / precision) for name, each in centre.items()}
    return precision, centre


def is_at_rest(network: Network, data: Data, likelihood: Likelihood, recipe: Recipe) -> bool:
    """Whether the rows' pull and the prior's leave less of a gradient than the prior's alone."""
    return room_to_improve(network, data, likelihood, *_prior(recipe, data.weight))[2]


def is_trained(network: Network, data: Data, likelihood: Likelihood) -> bool:
    """Whether it fits the rows far better than a constant does, and not by a lucky start."""
    rows = np.flatnonzero(data.weight)
    rows = rows[:: max(1, len(rows) // _GLANCE)]
    some = Data(data.X[rows], data.target[rows], np.ones(len(rows)))
    target, latent = to_tensor(some.target, CPU), network.latent(some.X).cpu()
    constant = likelihood.link(
        target.mean(0).clamp(min=1e-9 if likelihood.classifies else -torch.inf)
    )
    own, plain = (
        float(likelihood.deviance(x, target).sum()) / 2
        for x in (latent, constant.expand_as(latent))
    )
    if not own < _FITS * plain or target.shape[1] > 1:  # luck serves only a single output
        return own < _FITS * plain
    return room_to_improve(network, some, likelihood, 1e-9)[0] < _SETTLED * plain


def warn_if_unfinished(fit: HasPosterior, network: Network, recipe: Recipe) -> None:
    """Warn if more training would do more than any one row does."""
    prior = _prior(recipe, fit.weight)
    gain, objective, _ = room_to_improve(network, fit.data, fit.likelihood, *prior)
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
            stacklevel=5,
        )


@recording()
def room_to_improve(
    network: Network,
    data: Data,
    likelihood: Likelihood,
    precision: float,
    centre: State | None = None,
) -> tuple[float, float, bool]:
    """How far the best step down the gradient would lower the objective; that; and ``is_at_rest``.

    A Newton step would gain at least as much. The objective is measured from a perfect fit.
    """
    rows, device, dtype = np.flatnonzero(data.weight), network.device, network.dtype
    most = int(np.clip(_SAMPLE_VALUES // max(1, network.width), _SAMPLE // 8, _SAMPLE))
    if len(rows) > most:
        rows = np.sort(np.random.default_rng(0).choice(rows, most, replace=False))
    X, target = near(data.X[rows], device), to_tensor(data.target[rows], device)
    weight = to_tensor(data.weight[rows] * (data.weight.sum() / data.weight[rows].sum()), device)
    state, names = network.tensors(), network.layout.names
    parts = list(network.slices(len(rows), 4 * network.width, "Gradient"))
    away = [state[name] - (0 if centre is None else centre[name].to(device)) for name in names]
    gradient, latents = [precision * each for each in away], []
    with network.holding(dtype) as module:
        weights = [module.get_parameter(name) for name in names]
        for part in parts:
            latent = network.run(module, X[part], dtype).double()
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
            return 0.0, float(objective), True
        length = _NUDGE * network.weights().norm().clamp(min=1)
        for name, direction in zip(names, gradient, strict=True):
            state = state | {name: state[name] + (direction * (length / slope)).to(dtype)}
        change = (replace(network, state=state, latent_dtype=dtype).latent(X) - before) / length
        bends = likelihood.bend(before, change)
        gain = slope**2 / (2 * (weight @ bends + precision))
        return float(gain), float(objective), bool(slope < precision * norm)
