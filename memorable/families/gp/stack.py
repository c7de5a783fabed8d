"""Retraining a GP on many subsets at once, under its frozen prior."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from memorable.devices import Array, to_tensor
from memorable.families.gp.covariance import Covariance, Factoring
from memorable.families.gp.elbo import Elbo, StandIns, State
from memorable.families.gp.inducing import whiten
from memorable.families.gp.posterior import Process
from memorable.families.gp.solver import MEMORY
from memorable.families.gp.stack_solver import solve_stack
from memorable.fit import Stack, StackPlan
from memorable.posterior.features import Features
from memorable.posterior.weight_space import hessian

# Subsets stop here, which leaves their latents within about 1e-3 of a refit's.
_TOL = 3e-4
# The data informs a direction if its curvature there is this share of the prior's.
_INFORMED = 0.01
# The tolerance of each round in the informed directions.
_ROUND_TOLS = (0.03, _TOL, _TOL, _TOL)
# On a CPU, the models of one stack should share about this much memory; more is only slower.
_CPU_BYTES, _MOST_MODELS = 2**28, 256


def _best_size(bytes_per_model: int, device: torch.device) -> int:
    on_cpu = int(np.clip(_CPU_BYTES // bytes_per_model, 2, _MOST_MODELS))
    return on_cpu if device.type == "cpu" else _MOST_MODELS


class SiteStack(Stack):
    """Site updates batched over the subsets, which all start from the full fit.

    Batching alone gains little, as each subset factors its own ``H``. But the data informs only a
    few directions of the features. The updates work in those, and what that misses of each
    variance is held fixed. It is then measured with all features, until that changes nothing.
    """

    def __init__(
        self,
        objective: Elbo,
        queries: Tensor,
        plan: StackPlan,
        fit: Process,
        max_iter: int,
    ) -> None:
        self.plan, self.sites, self.max_iter = plan, fit.sites, max_iter
        (n, m), size = objective.features.shape, len(fit.coef)
        weight = to_tensor(plan.fit.weight, plan.device)[None, None]
        held = (weight[0] * fit.sites.precision).amax(0)
        values, vectors = torch.linalg.eigh(Features.of(objective.features).grams(held[:, None])[0])
        rank, vectors = max(1, int((values > _INFORMED).sum())), vectors.flip(1)
        features = objective.features @ vectors
        self.objective = replace(objective, features=features, rank=rank if 2 * rank < m else None)
        self.queries, self.coef = queries @ vectors, fit.coef @ vectors
        self.whole, self.remainder = Factoring(features, size, mixed=True), objective.remainder
        if self.objective.rank is not None:
            leading = Factoring(features[:, :rank], size, mixed=False)
            self.remainder = self._remainder(weight, leading(weight, fit.sites.precision[None], 0))
        per_output = 8 * m * m + (5 * MEMORY + 6 * size + 20) * (n + m) + len(queries)
        self.bytes_per_model = 8 * size * per_output
        self.best_size = _best_size(self.bytes_per_model, plan.device)

    def train(self, masks: Array, seeds: Array) -> Tensor:
        weight = to_tensor(self.plan.weights(masks), self.plan.device)
        if self.objective.rank is None:
            return self._solve_whole(weight)
        sites, coef, before = self.sites, self.coef.expand(len(masks), -1, -1), None
        remainder = self.remainder.expand(len(masks), -1, -1)
        for tol in _ROUND_TOLS:
            objective = replace(self.objective, remainder=remainder)
            state, distance = solve_stack(objective, weight, sites, tol, self.max_iter, coef)
            moved = ((state.coef - coef) @ objective.features.T).abs().amax((1, 2))
            # The moves shrink geometrically, so the last two say what is left.
            if before is not None:
                distance = distance.maximum(moved * (2 * moved / (before + _TOL)).clamp(max=1))
            if tol == _TOL and (distance <= _TOL).all():
                break
            sites, coef, before = (
                replace(sites, precision=state.covariance.precision),
                state.coef,
                moved,
            )
            remainder = self._remainder(state.weight, state.covariance)
        latent, unsettled = self._latent(state, distance), ~(distance <= _TOL)
        if unsettled.any():  # such a subset leans on other directions than the full fit does
            latent[unsettled] = self._solve_whole(weight[unsettled])
        return latent

    def _solve_whole(self, weight: Tensor) -> Tensor:
        whole = replace(self.objective, rank=None)
        return self._latent(*solve_stack(whole, weight, self.sites, _TOL, self.max_iter))

    def _remainder(self, weight: Tensor, leading: Covariance) -> Tensor:
        whole = self.whole(weight, leading.precision, _TOL / 2)
        return self.objective.remainder + whole.variance - leading.variance

    def _latent(self, state: State, distance: Tensor) -> Tensor:
        latent = (state.coef @ self.queries.T).mT + self.objective.prior_mean
        return torch.where((distance <= _TOL)[:, None, None], latent, torch.nan)


class GaussianStack(Stack):
    """Exact: the posterior of the base rows is the prior of every subset.

    Each subset then takes one solve, in its own rows or in the features, whichever are fewer.
    """

    def __init__(self, objective: Elbo, queries: Tensor, plan: StackPlan) -> None:
        sites = StandIns.guess(objective.likelihood, objective.target, objective.prior_mean)
        phi, device, n = objective.features, plan.device, len(plan.candidates)
        base = to_tensor(plan.weights(np.zeros(n, dtype=bool)), device)
        held = (base * sites.precision[0])[:, None, None]
        factor = torch.linalg.cholesky(hessian(Features.of(phi), held, phi.new_ones(phi.shape[1])))
        coef = torch.cholesky_solve(phi.T @ (base * sites.shift).T, factor)[:, 0]
        rows = to_tensor(plan.candidates, device, torch.int64)
        root = (to_tensor(plan.fit.weight, device) * sites.precision[0])[rows].sqrt()
        self.base_latent = queries @ coef + objective.prior_mean
        self.errors = root * (objective.target[rows, 0] - objective.prior_mean - phi[rows] @ coef)
        self.features, self.queries = (
            root[:, None] * whiten(phi[rows], factor),
            whiten(queries, factor),
        )
        size, self.gram = phi.shape[1], None
        if plan.inclusion_prob * n <= size and n <= 8 * size:
            size, self.gram = n, self.features @ self.features.T
        self.bytes_per_model = 8 * (3 * size * size + 4 * n + len(queries))
        self.best_size = _best_size(self.bytes_per_model, device)

    def train(self, masks: Array, seeds: Array) -> Tensor:
        device = self.features.device
        if self.gram is None:
            inside = to_tensor(masks, device)
            systems = Features.of(self.features).grams(inside.T)
            coef = _solve_with_prior(systems, (inside * self.errors) @ self.features)
        else:  # each subset's rows come first, and rows of weight 0 pad it to a common length
            order = np.argsort(~masks, axis=1, kind="stable")[:, : max(1, masks.sum(1).max())]
            inside = to_tensor(np.take_along_axis(masks, order, 1), device)
            rows = to_tensor(order, device, torch.int64)
            systems = self.gram[rows[:, :, None], rows[:, None]]
            systems = systems.mul_(inside[:, None]).mul_(inside[..., None])
            pull = _solve_with_prior(systems, inside * self.errors[rows])
            coef = pull.new_zeros(masks.shape).scatter(1, rows, pull) @ self.features
        return (self.base_latent + coef @ self.queries.T)[..., None]


def _solve_with_prior(systems: Tensor, right: Tensor) -> Tensor:
    """``inv(I + systems) right``, or NaN where that cannot be factored."""
    systems.diagonal(dim1=1, dim2=2).add_(1)
    factor, failed = torch.linalg.cholesky_ex(systems)
    solved = torch.cholesky_solve(right[..., None], factor)[..., 0]
    return torch.where(failed[:, None] == 0, solved, torch.nan)
