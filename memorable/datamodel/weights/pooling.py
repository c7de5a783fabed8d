"""Empirical Bayes on a grid: each column has its own value, and the columns share a prior."""

import numpy as np

from memorable.devices import Array

# The starting prior counts as much as this many columns, so that a few cannot overrule it.
_PRIOR_COLUMNS = 2
_EM_STEPS = 30

# The variance of a true value, in units of the variance of its estimate.
_SPREADS = np.r_[0, 4.0 ** np.arange(-1, 20)]


def pool(log_likelihood: Array, start: Array) -> tuple[Array, float]:
    """The posterior ``(grid, columns)`` under the mixture that fits best, and the log evidence."""
    peak = log_likelihood.max(0)
    likelihood = np.exp((log_likelihood - peak).clip(min=-200))
    prior = start = start / start.sum()
    for _ in range(_EM_STEPS):
        counts = prior * (likelihood @ (1 / (prior @ likelihood)))
        prior = (counts + _PRIOR_COLUMNS * start) / (len(peak) + _PRIOR_COLUMNS)
    evidence = prior @ likelihood
    return prior[:, None] * likelihood / evidence, float((peak + np.log(evidence)).sum())


def shrink(estimate: Array, variance: Array) -> tuple[Array, Array]:
    """The factor by which to shrink each estimate towards 0, and the variance that remains.

    The true values are taken to come from a mixture of normals, so a few may be very large. An
    estimate of variance 0 is left as it is.
    """
    factor, remaining, open_ = np.ones(len(estimate)), np.zeros(len(estimate)), variance > 0
    if open_.any():
        total = 1 + _SPREADS[:, None]
        squared = estimate[open_] ** 2 / variance[open_]
        start = 1 / np.arange(1, len(_SPREADS) + 1)
        posterior, _ = pool(-(np.log(total) + squared / total) / 2, start)
        kept = _SPREADS / (1 + _SPREADS)
        factor[open_] = mean = kept @ posterior
        doubt = ((kept[:, None] - mean) ** 2 * posterior).sum(0)
        remaining[open_] = variance[open_] * (mean + doubt * squared)
    return factor, remaining
