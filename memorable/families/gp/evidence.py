"""The ELBO with q at its optimum, and its gradient in the hyperparameters."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from memorable.devices import Array
from memorable.families.gp.distinct_rows import Sample
from memorable.families.gp.elbo import Elbo, StandIns
from memorable.families.gp.inducing import whiten
from memorable.families.gp.search import Search, noise_of
from memorable.families.gp.solver import solve
from memorable.likelihoods import Likelihood

# While the kernel moves, the inducing points stay, so their covariance needs this relative jitter.
_JITTER = 1e-10
# At each step, q is improved until it gains this share of what the search itself stops at.
_INNER_SHARE, _MAX_ITER = 0.1, 50
# The search stops once two steps together gain fewer nats than this, plus this much for each row.
_GAIN, _GAIN_PER_ROW = 0.02, 5e-4


def least_gain(sample: Sample) -> float:
    """The gain in nats below which a search has settled."""
    return _GAIN + _GAIN_PER_ROW * len(sample.X)


@dataclass(frozen=True)
class Bound:
    """The ELBO under one kernel, and the fit that attains it."""

    elbo: float
    #: Its slope in each block of the kernel matrix.
    slopes: list[Tensor]
    #: The expected sum of squared errors, over the noise.
    squares: float
    sites: StandIns
    #: Each row's residual times its weight, and 1 minus its leverage, ``(n, C)``.
    pull: Tensor
    slack: Tensor


class Evidence:
    """The ELBO as a function of the search vector. q starts from the best point so far."""

    def __init__(self, search: Search, sample: Sample, sites: StandIns) -> None:
        self.search, self.sample = search, sample
        #: The inducing points; ``None`` stands for a full GP with Gaussian noise.
        self.points: Tensor | None = None
        self.best, self.best_vector = -np.inf, np.zeros(len(search.bounds))
        #: As in ``Bound``, at the best point.
        self.sites, self.pull, self.slack = sites, sample.target, sample.target

    def __call__(self, vector: Array) -> tuple[float, Array]:
        with torch.enable_grad():
            hyperparameters, log_prior = self.search.at(vector)
            kernel, likelihood = hyperparameters.kernel, hyperparameters.likelihood
            X, Z = self.sample.X, self.points
            if Z is None:
                blocks = [kernel(X, X)]
            else:
                inner = kernel(Z, Z)
                inner = inner + torch.diag(
                    (_JITTER * inner.diagonal().mean() + 1e-300).expand(len(Z))
                )
                blocks = [inner, kernel(X, Z), kernel.diagonal(X)]
            with torch.no_grad():
                compute = self._exact if Z is None else self._sparse
                bound = compute(likelihood, *blocks)
            if bound is None or not math.isfinite(value := bound.elbo + log_prior.item()):
                return -np.inf, np.zeros_like(vector)
            # A function with the gradient of the ELBO, which autograd takes through the kernel.
            pairs = zip(blocks, bound.slopes, strict=True)
            gradient = self.search.gradient(log_prior + sum((b * s).sum() for b, s in pairs))
        if likelihood.quadratic:  # the noise is normalised over count rows, not their weight
            count, log_noise = self.sample.count, math.log(2 * math.pi * noise_of(likelihood))
            value += (float(self.sample.weight.sum()) - count) * log_noise / 2
            gradient[-1] = (bound.squares - count) / 2
        if not np.isfinite(gradient).all():
            return -np.inf, np.zeros_like(vector)
        if value > self.best:
            self.best, self.best_vector = value, vector.copy()
            self.sites, self.pull, self.slack = bound.sites, bound.pull, bound.slack
        return value, gradient

    def _sparse(
        self, likelihood: Likelihood, inner: Tensor, cross: Tensor, prior: Tensor
    ) -> Bound | None:
        sample, sites = self.sample, self.sites
        factor, failed = torch.linalg.cholesky_ex(inner)
        if failed:
            return None
        phi = whiten(cross, factor)
        remainder = (prior - (phi * phi).sum(1)).clamp(min=0)
        if likelihood.quadratic:
            sites = StandIns.guess(likelihood, sample.target, sample.prior_mean)
        objective = Elbo(likelihood, phi, remainder, sample.target, sample.prior_mean)
        enough = _INNER_SHARE * least_gain(sample)
        state, _, _ = solve(
            objective, sample.weight[None], sites, 1e-3, _MAX_ITER, least_gain=enough
        )
        held, pull = (
            sample.weight * state.covariance.precision[0],
            sample.weight * state.residual[0],
        )
        slope = pull.T @ state.coef[0]
        identity = torch.eye(len(factor), dtype=factor.dtype, device=factor.device)
        for c in range(len(held)):
            slope += (phi @ (identity - state.covariance.matrix[0, c])).mul_(held[c, :, None])
        # At the optimum of q, the ELBO depends on the features through Phi Phi' alone.
        of_cross = torch.linalg.solve_triangular(factor, slope, upper=False, left=False)
        of_inner = torch.linalg.solve_triangular(factor.T, phi.T @ of_cross, upper=True) / -2
        leverage = held * state.covariance.variance[0]
        squares = (pull * (sample.target.T - sample.prior_mean - state.mean[0])).sum()
        squares = squares + (leverage + held * remainder).sum()
        slopes = [of_inner, of_cross, held.sum(0) / -2]
        elbo = state.elbo[0].item()
        return Bound(elbo, slopes, squares.item(), state.sites(), pull.T, 1 - leverage.T)

    def _exact(self, likelihood: Likelihood, covariance: Tensor) -> Bound | None:
        """For a full GP with Gaussian noise, whose ELBO is its marginal likelihood."""
        sample = self.sample
        root = (sample.weight * likelihood.curvature(sample.target)[:, 0, 0]).sqrt()
        scaled = root[:, None] * covariance * root
        scaled.diagonal().add_(1)
        factor, failed = torch.linalg.cholesky_ex(scaled)
        if failed:
            return None
        inverse = torch.cholesky_inverse(factor)
        target = root * (sample.target[:, 0] - sample.prior_mean)
        solved, slack = inverse @ target, inverse.diagonal().clone()
        normalizer = sample.weight @ likelihood.loss(sample.target, sample.target)
        elbo = -target @ solved / 2 - factor.diagonal().log().sum() - normalizer
        squares = solved @ solved + (1 - slack).sum()
        slope = inverse.addr_(solved, solved, alpha=-1).mul_(root[:, None] / -2).mul_(root)
        sites = StandIns.guess(likelihood, sample.target, sample.prior_mean)
        pull = (root * solved)[:, None]
        return Bound(elbo.item(), [slope], squares.item(), sites, pull, slack[:, None])
