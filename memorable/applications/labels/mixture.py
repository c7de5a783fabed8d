"""The chance that a target is wrong, from the size of its error.

Errors are taken to be a mixture. Most are the model's own, and follow Student's t, whose tails are
as heavy as the data say. The rest are mistakes, and follow a much wider Cauchy distribution.
"""

import numpy as np
from scipy.optimize import minimize
from scipy.special import betaln, expit, log_expit

from memorable.devices import Array

# The least and most of: the scale of the model's errors, in robust standard deviations; one over
# their degrees of freedom; the scale of mistakes; and the log-odds of a mistake. Within these, the
# model's errors have a variance, and a larger error is always likelier to be a mistake.
_BOUNDS = (0.3, 1.5), (1e-3, 0.4), (4.0, 1e3), (-30.0, 0.0)
# Before any row is seen: so many imagined wrong and right targets, and the price in log-likelihood
# of tails with one degree of freedom. So a lone error among normal ones counts as a mistake from
# about 4 deviations on, and is not taken for a heavy tail.
_WRONG_BEFORE, _RIGHT_BEFORE, _HEAVY_TAILS = 0.5, 10, 10
# The median error is 0.67 where the errors themselves set their unit.
_SET_BY_ERRORS = 0.67
# Errors are fitted at up to this many of their quantiles.
_MOST_ERRORS = 20_000


def chance_of_mistake(errors: Array, present: Array) -> Array:
    """For ``errors`` in robust standard deviations. Only the ``present`` ones say what is usual."""
    sizes = np.minimum(abs(errors), 1e100)
    usual = np.sort(sizes[present & ~np.isnan(sizes)])
    if not len(usual):
        return np.full(len(errors), np.nan)
    stride = -(-len(usual) // _MOST_ERRORS)
    usual = usual[stride // 2 :: stride]

    def loss(logs: Array) -> float:
        prior = _WRONG_BEFORE * log_expit(logs[3]) + _RIGHT_BEFORE * log_expit(-logs[3])
        prior -= _HEAVY_TAILS * np.exp(logs[1])
        return float(-np.logaddexp(*_parts(usual, logs)).mean() - prior / (stride * len(usual)))

    bounds = np.r_[np.log(_BOUNDS[:3]), _BOUNDS[3:]]
    if np.median(usual) < _SET_BY_ERRORS:  # the unit then came from a pile, or from known noise
        bounds[0, 0] = 0
    start, options = np.array([0, -2.5, 2, -4]), {"ftol": 1e-13, "gtol": 1e-8}
    best = minimize(loss, start, method="L-BFGS-B", jac="3-point", bounds=bounds, options=options)
    right, wrong = _parts(sizes, best.x)
    return np.asarray(expit(wrong - right))


def _parts(sizes: Array, logs: Array) -> tuple[Array, Array]:
    """The log-density of being right with this error, and of being wrong with it."""
    scale, heaviness, wide = np.exp(logs[:3])
    right = _log_t(sizes, 1 / heaviness, scale) + log_expit(-logs[3])
    return right, _log_t(sizes, 1, wide) + log_expit(logs[3])


def _log_t(x: Array, freedom: float, scale: float) -> Array:
    """As ``scipy.stats.t.logpdf``, whose checks would take most of the fit's time."""
    constant = betaln(0.5, freedom / 2) + np.log(scale * freedom**0.5)
    return np.asarray(-(freedom + 1) / 2 * np.log1p((x / scale) ** 2 / freedom) - constant)
