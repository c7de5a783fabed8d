"""Correcting a softmax GP's kernel by its leave-one-out loss.

q treats the classes as independent, while the data couple them. The ELBO pays for that gap at
each row whose latent is uncertain, so it prefers length scales that are too long to predict best.
Leave-one-out does not, and each fit gives it at no further cost.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from memorable.families.gp.convergence import far_rows
from memorable.families.gp.distinct_rows import Sample
from memorable.families.gp.elbo import Elbo, StandIns
from memorable.families.gp.inducing import pivoted_cholesky
from memorable.families.gp.kernels import NamedKernel
from memorable.families.gp.search import MOST_LOGIT_VARIANCE, Start
from memorable.families.gp.solver import solve
from memorable.likelihoods import Likelihood
from memorable.posterior.formulas import variance_without

# Each change is made at most this often, and is kept if it gains this many standard errors.
_MOST_REPEATS, _CLEAR = 3, 1.0
_TOL, _MAX_ITER = 0.05, 50


@dataclass(frozen=True)
class _Trial:
    """A kernel, with each row's loss when it is left out of the fit."""

    kernel: NamedKernel
    losses: Tensor
    sites: StandIns
    #: The rows that the inducing points are too far from.
    n_far: int


def corrected(
    learned: Start, sample: Sample, inducing: int | Tensor, sites: StandIns
) -> NamedKernel:
    """The learned kernel, after each change that clearly lowers the leave-one-out loss."""
    assert isinstance(learned.kernel, NamedKernel)

    def attempt(kernel: NamedKernel, sites: StandIns) -> _Trial:
        return _try(kernel, learned.likelihood, sample, inducing, sites)

    def improved(best: _Trial, change: Callable[[NamedKernel], NamedKernel | None]) -> _Trial:
        for _ in range(_MOST_REPEATS):
            if (kernel := change(best.kernel)) is None:
                break
            trial = attempt(kernel, best.sites)
            if trial.n_far > best.n_far or not _gain(best, trial, sample.weight) > _CLEAR:
                break
            best = trial
        return best

    best = improved(improved(attempt(learned.kernel, sites), _shorter), _taller)
    if (
        learned.offsets is None
        or best.kernel.length_scale.numel() == 1
        or not _shorter(best.kernel)
    ):
        return best.kernel
    # A scale for each column was fitted to these very rows, which flatters its leave-one-out loss.
    # So scales that follow the columns' ranges win unless they are clearly worse.
    plain = improved(attempt(_by_range(best.kernel, sample), best.sites), _shorter)
    worse = plain.n_far > best.n_far or not _gain(best, plain, sample.weight) > -_CLEAR
    return best.kernel if worse else plain.kernel


def _shorter(kernel: NamedKernel) -> NamedKernel | None:
    """A linear kernel's scales would only repeat its variance."""
    return (
        None if kernel.name == "linear" else replace(kernel, length_scale=kernel.length_scale / 2)
    )


def _taller(kernel: NamedKernel) -> NamedKernel | None:
    variance = (4 * kernel.variance).clamp(max=MOST_LOGIT_VARIANCE)
    return replace(kernel, variance=variance) if variance > 1.5 * kernel.variance else None


def _by_range(kernel: NamedKernel, sample: Sample) -> NamedKernel:
    """Scales in proportion to the columns' ranges, which leave rows as far apart on average."""
    X, share = sample.X, sample.weight / sample.weight.sum()
    spread, ranges = share @ (X - share @ X).square(), X.amax(0) - X.amin(0)
    varies = ranges > 0
    apart = [(spread / each.square())[varies].sum() for each in (ranges, kernel.length_scale)]
    scales = torch.where(varies, ranges * (apart[0] / apart[1]).sqrt(), kernel.length_scale)
    return replace(kernel, length_scale=scales)


def _try(
    kernel: NamedKernel,
    likelihood: Likelihood,
    sample: Sample,
    inducing: int | Tensor,
    sites: StandIns,
) -> _Trial:
    points, most = (sample.X, inducing) if isinstance(inducing, int) else (inducing, len(inducing))
    phi, remainder = pivoted_cholesky(kernel, points, most)[1].project(sample.X)
    objective = Elbo(likelihood, phi, remainder, sample.target, sample.prior_mean)
    state = solve(objective, sample.weight[None], sites, _TOL, _MAX_ITER)[0]
    own, held = state.covariance.variance[0], sample.weight * state.covariance.precision[0]
    variance = variance_without(own[..., None, None], held[..., None, None])[..., 0, 0]
    latent = state.mean[0] + sample.prior_mean - variance * sample.weight * state.residual[0]
    averaged = likelihood.predictive_latent(latent.T, (variance + remainder).T)
    losses = likelihood.loss(averaged, sample.target)
    return _Trial(kernel, losses, state.sites(), int(far_rows(objective, state).sum()))


def _gain(before: _Trial, after: _Trial, weight: Tensor) -> float:
    """The fall in the summed loss, in standard errors."""
    gains = weight * (before.losses - after.losses)
    return float(gains.sum() / (math.sqrt(len(gains)) * torch.std(gains)))
