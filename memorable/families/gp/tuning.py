"""Learning the kernel and the noise, by L-BFGS on the ELBO with q at its optimum."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from scipy.optimize import minimize
from torch import Tensor
from tqdm.auto import tqdm

from memorable.devices import Array, to_numpy, to_tensor
from memorable.families.gp.distinct_rows import Sample
from memorable.families.gp.elbo import Objective, Sites
from memorable.families.gp.inducing import pivoted_cholesky, whiten
from memorable.families.gp.kernels import Kernel, ModuleKernel, NamedKernel
from memorable.families.gp.solver import solve
from memorable.likelihoods import Gaussian, Likelihood

# While the kernel moves, the inducing points stay, so their covariance needs this relative jitter.
_JITTER = 1e-10
# At each step, q is improved until it gains this share of what the search itself stops at.
_INNER_SHARE, _MAX_ITER = 0.1, 50
# The search stops once two steps together gain fewer nats than this, plus this much for each row.
_GAIN, _GAIN_PER_ROW = 0.02, 5e-4
# Inducing points are chosen again after this many steps, as the kernel has changed most by then.
_FIRST_STEPS, _MOST_STEPS = 5, 100


@dataclass(frozen=True)
class Hyperparameters:
    """A kernel, and the likelihood with its noise."""

    kernel: Kernel
    likelihood: Likelihood


class _Search:
    """The free parameters as one vector: logarithms of ratios to the start, or a kernel's own."""

    def __init__(self, start: Hyperparameters, sample: Sample, pooled: bool) -> None:
        self.start, self.pooled = start, pooled
        kernel, likelihood = start.kernel, start.likelihood
        self.leaves: dict[str, Tensor] = {}
        self.bounds: list[tuple[float, float]] = []
        # The range of a variance: past it the fit no longer changes, or rounding takes over.
        unit, most = (1.0, 1e3) if likelihood.classifies else (sample.spread, 1e4)
        if isinstance(kernel, NamedKernel):
            prior = float(kernel.diagonal(sample.X).mean()) or 1.0
            self._add("variance", (), 1e-6 * unit / prior, most * unit / prior)
            if kernel.name != "linear":
                self._add("common", (), 1e-4, 1e4)
            if kernel.length_scale.numel() > 1:
                self._add("each", kernel.length_scale.shape, 1e-4, 1e4)
        else:
            for name, parameter in kernel.module.named_parameters():
                if parameter.requires_grad:
                    self.leaves[f"module.{name}"] = parameter
                    self.bounds += [(-np.inf, np.inf)] * parameter.numel()
        if likelihood.quadratic:
            noise = float(np.mean(likelihood.noise_variance)) / float(sample.weight.mean())
            self._add("noise", (), 1e-6 * unit / noise, most * unit / noise)

    def _add(self, name: str, shape: tuple[int, ...], low: float, high: float) -> None:
        self.leaves[name] = leaf = self.start.kernel.variance.new_zeros(shape).requires_grad_()
        self.bounds += [(min(0, math.log(low)), max(0, math.log(high)))] * leaf.numel()

    def vector(self) -> Array:
        return np.concatenate([to_numpy(leaf).ravel() for leaf in self.leaves.values()])

    def at(self, vector: Array) -> tuple[Hyperparameters, Tensor]:
        """The hyperparameters there, and the logarithm of their prior."""
        kernel, likelihood, leaves = self.start.kernel, self.start.likelihood, self.leaves
        ends = np.cumsum([leaf.numel() for leaf in leaves.values()])
        with torch.no_grad():
            for leaf, part in zip(leaves.values(), np.split(vector, ends[:-1]), strict=True):
                leaf.copy_(to_tensor(part.copy(), leaf.device).reshape(leaf.shape))
        log_prior = zero = kernel.variance.new_zeros(())
        if isinstance(kernel, ModuleKernel):
            for _, module, prior, value, _ in kernel.module.named_priors():
                log_prior = log_prior + prior.log_prob(value(module)).sum()
        else:
            each = leaves.get("each", zero)
            length_scale = kernel.length_scale * (leaves.get("common", zero) + each).exp()
            variance = kernel.variance * leaves["variance"].exp()
            kernel = NamedKernel(kernel.name, length_scale, variance)
            log_prior = -(each * each).sum() / 2 if self.pooled else zero
        if likelihood.quadratic:
            likelihood = Gaussian(
                float(np.mean(likelihood.noise_variance)) * leaves["noise"].exp().item()
            )
        return Hyperparameters(kernel, likelihood), log_prior


class _Evidence:
    """The ELBO as a function of the search vector. q starts from the best point so far."""

    def __init__(self, search: _Search, sample: Sample, points: Tensor | None) -> None:
        self.search, self.sample, self.points = search, sample, points
        self.sites = Sites.guess(search.start.likelihood, sample.target, sample.prior_mean)
        self.best, self.best_vector = -np.inf, search.vector()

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
                bound = self._exact if Z is None else self._sparse
                elbo, slopes, squares, sites = bound(likelihood, *blocks)
            if not math.isfinite(value := (elbo + log_prior).item()):
                return -np.inf, np.zeros_like(vector)
            # A function with the gradient of the ELBO, which autograd takes through the kernel.
            total = log_prior + sum((b * s).sum() for b, s in zip(blocks, slopes, strict=True))
            if likelihood.quadratic:
                ratio, count = self.search.leaves["noise"], self.sample.count
                total = total + ratio * (squares - count) / 2
                value += (float(self.sample.weight.sum()) - count) * ratio.item() / 2
            leaves = list(self.search.leaves.values())
            parts = torch.autograd.grad(total, leaves, materialize_grads=True)
        gradient = np.concatenate([to_numpy(part).ravel() for part in parts])
        if not np.isfinite(gradient).all():
            return -np.inf, np.zeros_like(vector)
        if value > self.best:
            self.best, self.best_vector, self.sites = value, vector.copy(), sites
        return value, gradient

    def _sparse(
        self, likelihood: Likelihood, inner: Tensor, cross: Tensor, prior: Tensor
    ) -> tuple[Tensor, list[Tensor], Tensor, Sites]:
        """The ELBO, its slope in each block, the squared error over the noise, and the sites."""
        sample, sites = self.sample, self.sites
        factor, failed = torch.linalg.cholesky_ex(inner)
        if failed:
            return inner.new_tensor(-np.inf), [], inner, sites
        phi = whiten(cross, factor)
        remainder = (prior - (phi * phi).sum(1)).clamp(min=0)
        if likelihood.quadratic:
            sites = Sites.guess(likelihood, sample.target, sample.prior_mean)
        objective = Objective(likelihood, phi, remainder, sample.target, sample.prior_mean)
        enough = _INNER_SHARE * _enough(sample)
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
        squares = (pull * (sample.target.T - sample.prior_mean - state.mean[0])).sum()
        squares = squares + (held * (state.covariance.variance[0] + remainder)).sum()
        return state.elbo[0], [of_inner, of_cross, held.sum(0) / -2], squares, state.sites()

    def _exact(
        self, likelihood: Likelihood, covariance: Tensor
    ) -> tuple[Tensor, list[Tensor], Tensor, Sites]:
        """The same for a full GP with Gaussian noise, whose ELBO is its marginal likelihood."""
        sample = self.sample
        root = (sample.weight * likelihood.curvature(sample.target)[:, 0, 0]).sqrt()
        scaled = root[:, None] * covariance * root
        scaled.diagonal().add_(1)
        factor, failed = torch.linalg.cholesky_ex(scaled)
        if failed:
            return root.new_tensor(-np.inf), [], root, self.sites
        inverse = torch.cholesky_inverse(factor)
        target = root * (sample.target[:, 0] - sample.prior_mean)
        solved = inverse @ target
        normalizer = sample.weight @ likelihood.loss(sample.target, sample.target)
        elbo = -target @ solved / 2 - factor.diagonal().log().sum() - normalizer
        squares = solved @ solved + (1 - inverse.diagonal()).sum()
        slope = inverse.addr_(solved, solved, alpha=-1).mul_(root[:, None] / -2).mul_(root)
        return elbo, [slope], squares, self.sites


def learn(
    start: Hyperparameters, sample: Sample, inducing: int | Tensor, *, pooled: bool
) -> tuple[Hyperparameters, bool]:
    """The hyperparameters that maximise the ELBO, and whether the search settled.

    ``inducing`` is a number of points to choose, or the points. If ``pooled``, the logarithm of
    each length scale has a standard normal prior about what they have in common. A GPyTorch kernel
    is trained in place.
    """
    search = _Search(start, sample, pooled)
    if not search.leaves:
        return start, True
    n = len(sample.X)
    evidence = _Evidence(search, sample, None)
    with tqdm(desc="Learning the kernel", unit="step", delay=5, leave=False) as progress:
        if isinstance(inducing, Tensor):
            evidence.points = inducing
        elif inducing < n:
            for steps in (_FIRST_STEPS, 0):
                kernel = search.at(evidence.best_vector)[0].kernel
                evidence.points = pivoted_cholesky(kernel, sample.X, inducing)[1].points
                if steps:
                    _ascend(evidence, steps, progress)
        elif not start.likelihood.quadratic:
            evidence.points = sample.X
        settled = _ascend(evidence, _MOST_STEPS, progress)
    return search.at(evidence.best_vector)[0], settled


def _enough(sample: Sample) -> float:
    return _GAIN + _GAIN_PER_ROW * len(sample.X)


def _ascend(evidence: _Evidence, most_steps: int, progress: Any) -> bool:
    start, evidence.best = evidence.best_vector, -np.inf
    first, slope = evidence(start)
    if not math.isfinite(first):
        return False
    # L-BFGS-B's first step within bounds is the gradient itself, so give that length 1.
    scale = max(float(np.linalg.norm(slope)), 1e-12)
    values, enough = [first], _enough(evidence.sample)

    def cost(vector: Array) -> tuple[float, Array]:
        value, gradient = (first, slope) if np.array_equal(vector, start) else evidence(vector)
        return (first - value) / scale if math.isfinite(value) else 1.0, -gradient / scale

    def after_step(_: Array) -> None:
        progress.update()
        values.append(evidence.best)
        if len(values) > 2 and values[-1] - values[-3] < enough:
            raise StopIteration

    options = {"maxiter": most_steps, "maxls": 5, "maxcor": 20, "gtol": 1e-4 / scale, "ftol": 0}
    minimize(
        cost,
        start,
        jac=True,
        method="L-BFGS-B",
        bounds=evidence.search.bounds,
        callback=after_step,
        options=options,
    )
    return len(values) <= most_steps
