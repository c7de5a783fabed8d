"""The leave-one-out loss at many penalties."""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from memorable.devices import Array, to_numpy, to_tensor
from memorable.families.linear.conditioning import accurate_moments, centred_design
from memorable.families.linear.newton import solve
from memorable.families.linear.trainer import LinearTrainer
from memorable.fit.scores import RowScores
from memorable.posterior.formulas import removal_gain
from memorable.rows import Matrix


def default_alphas(trainer: LinearTrainer) -> Array:
    """Penalties from negligible for the narrowest column to crushing for all.

    There are four a decade for least squares, and two where each costs a fit.
    """
    X, weight = trainer.data.X, to_tensor(trainer.data.weight, trainer.device)
    design = centred_design(X, weight, trainer.intercept, stay_sparse=False)
    bend = trainer.objective(design, trainer.data.weight, many_passes=False).constant(weight)[1]
    spreads = sum(bend * weight[rows] @ phi.square() for rows, phi in design(X).chunks())
    spread = to_numpy(torch.as_tensor(spreads))[: X.shape[1]]
    total = spread.sum() or 1.0
    narrowest = spread[spread > 1e-12 * total].min(initial=total)
    if X.shape[1] >= X.shape[0]:  # then it is the rows that set the scale
        narrowest = total / X.shape[0]
    low, high = math.floor(math.log10(narrowest)) - 5, math.ceil(math.log10(total)) + 2
    return np.logspace(low, high, (4 if trainer.likelihood.quadratic else 2) * (high - low) + 1)


def loo_deviances(trainer: LinearTrainer, deltas: Array) -> Array:
    """The weighted mean leave-one-out deviance at each penalty; NaN where it is undefined."""
    data, weight = trainer.data, to_tensor(trainer.data.weight, trainer.device)
    if trainer.likelihood.quadratic:
        target = to_tensor(data.target, trainer.device)
        return _squared_errors(data.X, target, weight, deltas, trainer.intercept)
    # Follow the path from the strongest penalty, each fit starting from the one before.
    weakest, gram = replace(trainer, delta=deltas.min()).coordinates(data.weight)
    tol = max(trainer.tol, 1e-5)  # ample for ranking the losses
    losses, last = np.empty(len(deltas)), None
    for position in tqdm(np.argsort(-deltas), desc="Choosing the penalty", delay=5, leave=False):
        objective = replace(weakest, delta=deltas[position])
        if last is None:
            last = trainer.solve_cold(objective, gram, weight)
        else:
            start, precondition = last.weights, objective.preconditioner(last.posterior)
            last = solve(
                objective, trainer.form, weight, start, precondition, tol, trainer.max_iter
            )
        scores = RowScores.of(objective.linearize(last.posterior, last.weights, weight), weight)
        loss = weight @ trainer.likelihood.deviance(scores.loo_latent, objective.target)
        losses[position] = float(loss / weight.sum()) if last.status == "converged" else np.nan
    return losses


def _squared_errors(
    X: Matrix, target: Tensor, weight: Tensor, alphas: Array, intercept: bool
) -> Array:
    """Least squares gives the whole path from one eigendecomposition."""
    middle = math.sqrt(alphas.min() * alphas.max())
    target = target - weight @ target / weight.sum() * intercept
    moments = accurate_moments(X, weight, target, float(alphas.min()), intercept)
    design, gram = moments.design, moments.gram
    # In coordinates where H is the identity at the middle penalty, it is diagonal at every one.
    root = torch.linalg.cholesky(gram + torch.diag(middle * design.norms))
    whiten = torch.linalg.solve_triangular(root.T, torch.diag(torch.ones_like(root[0])), upper=True)
    _, lengths, turn = torch.linalg.svd(design.norms.sqrt()[:, None] * whiten)
    axes = whiten @ turn.T
    spread = ((gram @ axes) * axes).sum(0).clamp(min=0)
    if intercept:
        lengths[-1] = 0
    inverse = 1 / (spread[:, None] + lengths[:, None] ** 2 * to_tensor(alphas, weight.device))

    pull = axes.T @ moments.pull
    weights = (inverse[:, :, None] * pull[:, None]).flatten(1)
    total = weight.new_zeros(len(alphas))
    for rows, phi in design(X).chunks(weights.shape[1]):
        phi = phi @ axes
        residual = target[rows, None] - (phi @ weights).reshape(len(phi), len(alphas), -1)
        variance = (phi.square() @ inverse)[..., None, None]
        gain = removal_gain(variance, weight[rows, None, None, None])[..., 0]
        total += weight[rows] @ (gain * residual).square().mean(2)
    return to_numpy(total / weight.sum())
