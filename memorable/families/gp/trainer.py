"""A GP under a fixed prior, and its fit."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from memorable.codec import stored
from memorable.devices import CPU, Array, move, resident, to_numpy, to_tensor
from memorable.families.gp.convergence import check_fixed_point, warn_if_far
from memorable.families.gp.elbo import Elbo, StandIns
from memorable.families.gp.inducing import Whitening
from memorable.families.gp.posterior import AtRows, Factorized, Process, linearize
from memorable.families.gp.solver import solve
from memorable.families.gp.stack import GaussianStack, SiteStack
from memorable.fit import Data, HasPosterior, Linearization, Stack, StackPlan, Stacks
from memorable.memory import chunks
from memorable.posterior.formulas import variance_without
from memorable.rows import Matrix


@stored("gp.trainer")
@dataclass(frozen=True, eq=False)
class GPTrainer(Stacks):
    """Maximises the ELBO. The kernel, the inducing points and the noise stay fixed."""

    whitening: Whitening
    prior_mean: float
    tol: float
    max_iter: int

    def train(self, weight: Array, seed: int | None = None, near: Any = None) -> "GPFit":
        device = self.device
        objective = self.objective(device)
        if near is None or self.likelihood.quadratic:
            sites = StandIns.guess(self.likelihood, objective.target, self.prior_mean)
        else:
            sites = move(near.process.sites, device)
        scale = to_tensor(weight, device)[None]
        state, distance, n_iter = solve(objective, scale, sites, self.tol, self.max_iter)
        check_fixed_point(state, distance.item(), self.tol, n_iter)
        if near is None:
            warn_if_far(objective, state)
        q = Factorized(self.whitening, state.covariance.matrix[0].double())
        found = Process(q, state.coef[0], state.sites()), AtRows.of(state, self.prior_mean)
        return GPFit(self, weight, *move(found, CPU), state.elbo.item(), n_iter)

    def stack(self, plan: StackPlan) -> Stack:
        objective = self.objective(plan.device)
        queries = resident(self.whitening, plan.device).project(plan.queries)[0]
        if self.likelihood.quadratic:
            return GaussianStack(objective, queries, plan)
        process = move(cast(GPFit, plan.fit).process, plan.device)
        return SiteStack(objective, queries, plan, process, self.max_iter)

    def objective(self, device: torch.device) -> Elbo:
        """The ELBO, with the features of every training row."""
        features, remainder = resident(self.whitening, device).project(self.data.X)
        target = to_tensor(self.data.target, device)
        return Elbo(self.likelihood, features, remainder, target, self.prior_mean)


@stored("gp.fit")
@dataclass(frozen=True, eq=False)
class GPFit(HasPosterior):
    """A variational posterior. Its predictions are averages over the latent."""

    trainer: GPTrainer
    process: Process
    at_rows: AtRows
    elbo: float
    n_iter: int

    def latent(self, X: Matrix) -> Tensor:
        features = resident(self.trainer.whitening, self.device)(X)
        return features.times(resident(self.process, self.device).coef.T) + self.trainer.prior_mean

    def predict(self, X: Matrix, method: str) -> Array:
        parts = chunks(X.shape[0], len(self.process.coef) ** 2)  # each row has a C-by-C variance
        return np.concatenate([HasPosterior.predict(self, X[rows], method) for rows in parts])

    def linearize(self) -> Linearization:
        process, found = move((self.process, self.at_rows), self.device)
        objective = cache(lambda: self.trainer.objective(self.device))
        weight = to_tensor(self.weight, self.device)
        return linearize(process, found, self.likelihood, weight, objective)

    def variance(self, X: Matrix) -> Tensor:
        return resident(self.process, self.device).q.variance(X) + self.unseen_variance(X)

    def unseen_variance(self, X: Matrix) -> Tensor:
        remainder = resident(self.trainer.whitening, self.device).remainder(X)
        return torch.diag_embed(remainder[:, None].expand(-1, len(self.process.coef)))

    def unspanned(self, X: Matrix) -> Array:
        return (
            to_numpy(resident(self.trainer.whitening, self.device).remainder(X)) > self._left_out()
        )

    def derivatives(
        self, latent: Tensor, variance: Callable[[], Tensor], target: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        if self.likelihood.quadratic:
            return super().derivatives(latent, variance, target)
        marginals, zeros = variance().diagonal(dim1=1, dim2=2), torch.zeros_like(latent)
        known = zeros if target is None else target  # the curvature is the same for any target
        expected = self.likelihood.expect(latent, marginals.clamp(min=0), known)
        return zeros if target is None else expected.residual, expected.curvature

    def refit_on(self, data: Data) -> "GPFit":
        new = to_tensor(data.X[len(self.weight) :], CPU)
        whitening = self.trainer.whitening.extended(new, self._left_out())
        return replace(self.trainer, data=data, whitening=whitening).train(data.weight)

    def _left_out(self) -> float:
        """The most prior variance that the inducing points leave out of a training row."""
        whitening = resident(self.trainer.whitening, self.device)
        return max(float(whitening.remainder(self.rows).max()), whitening.rounding)

    def loo_variance(self, rows: slice = slice(None)) -> Tensor:
        # q's own variance, as a refit would have it, and not that of the coupled classes.
        q = resident(self.process, self.device).q
        own = q.own_variance(q.feature_map(self.rows[rows]))[..., None, None]
        held = (self.scores.weight * self.process.sites.precision).T[rows].to(self.device)
        without = variance_without(own, held[..., None, None])[..., 0, 0]
        return torch.diag_embed(without) + self.unseen_variance(self.rows[rows])

    def predictive_latent(self, latent: Tensor, variance: Callable[[], Tensor]) -> Tensor:
        if self.likelihood.quadratic:
            return latent
        marginals = variance().diagonal(dim1=1, dim2=2).clamp(min=0)
        return self.likelihood.predictive_latent(latent, marginals)
