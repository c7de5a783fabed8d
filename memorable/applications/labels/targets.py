"""How far each target is from its prediction, in robust standard deviations."""

import numpy as np
from scipy.stats import norm

from memorable.applications.labels.judgement import Judgement
from memorable.applications.labels.mixture import chance_of_mistake
from memorable.devices import CPU, Array, to_numpy, to_tensor
from memorable.fit.diagnostics import rounding_error
from memorable.likelihoods import Likelihood

#: The median size of standard normal noise.
MEDIAN_ERROR = float(norm.ppf(0.75))
# The chance that normal noise alone gets any row listed.
_FALSE_ALARM = 0.05
# Targets pile up at a value that this share of them has.
_PILE = 0.1
# Fewer rows than this outside the pile cannot say what is usual for them.
_FEWEST_OUTSIDE = 5
# The most that a row can score for being outside the pile alone.
_OUTSIDE_SCORE = 3


def standard_errors(
    likelihood: Likelihood, latent: Array, target: Array, weight: Array, variance: Array | float = 0
) -> tuple[Array, Array]:
    """Signed deviance residuals ``(n, C)``, and the least spread ``(C,)`` that they can have.

    A weight divides the variance of its row's noise, and ``variance`` is that of the latent. A row
    of weight 0 is judged as one of the mean weight.
    """
    present, f, y = weight > 0, to_tensor(latent, CPU), to_tensor(target, CPU)
    weight = np.where(present, weight, weight[present].mean())[:, None]
    gap = target - to_numpy(likelihood.mean(f))
    precision = weight * to_numpy(likelihood.curvature(f).diagonal(dim1=1, dim2=2))
    if likelihood.quadratic:
        squares = precision * gap**2
    else:
        squares = weight * to_numpy(likelihood.deviance(f[..., None], y[..., None])).clip(min=0)
    errors = np.sign(gap) * np.sqrt(squares / (1 + precision * variance))
    if not likelihood.free_dispersion:  # small counts have a median error near 0, and yet are noisy
        return errors, np.ones(errors.shape[1])
    rounding = rounding_error(likelihood, target[present])
    return errors, rounding * np.sqrt(np.nan_to_num(precision[present]).mean(0))


def quantile_errors(predicted: Array, target: Array, weight: Array) -> Array:
    """Errors ``(n, C)`` under the pinball loss, on the scale of standard normal noise.

    That loss expects a set share of the targets above the prediction, and prices the two sides
    differently. So each side has its own scale, and 0 is where the median target lies.
    """
    present = weight > 0
    gaps = (target - predicted) * np.sqrt(np.where(present, weight, weight[present].mean()))[
        :, None
    ]
    return np.stack([_two_sided(gap, gap[present & ~np.isnan(gap)]) for gap in gaps.T], 1)


def _two_sided(gaps: Array, usual: Array) -> Array:
    above, below = usual[usual > 0], -usual[usual < 0]
    if min(len(above), len(below)) < _FEWEST_OUTSIDE:
        return np.asarray(gaps - np.median(usual))
    level = len(below) / (len(above) + len(below))
    low, middle, high = norm.ppf([level / 2, level, (1 + level) / 2])
    scales = np.median(above) / (high - middle), np.median(below) / (middle - low)
    return np.asarray(middle + gaps / np.where(gaps > 0, *scales))


def spread(errors: Array, least: Array, target: Array, present: Array) -> Array:
    """The robust standard deviation ``(C,)`` of each target's errors."""
    pairs = zip(errors[present].T, target[present].T, strict=True)
    found = np.maximum([_spread(*pair) for pair in pairs], least)
    return np.asarray(np.where(found > 0, found, 1))


def judge_targets(errors: Array, spreads: Array, predicted: Array, present: Array) -> Judgement:
    """Score each row by the largest of its errors. It is wrong if any of its targets is."""
    sizes = abs(errors) / spreads
    right = np.prod([1 - chance_of_mistake(each, present) for each in sizes.T], axis=0)
    threshold = float(norm.isf(_FALSE_ALARM / (2 * errors.size)))
    return Judgement(sizes.max(1), 1 - right, predicted, predicted, threshold)


def _spread(errors: Array, target: Array) -> float:
    """From the median error; or from the rows outside a pile, such as zeros, if that is more."""
    errors, target = errors[~np.isnan(errors)], target[~np.isnan(errors)]
    if not len(errors):
        return 0.0
    usual = float(np.median(abs(errors))) / MEDIAN_ERROR
    values, counts = np.unique(target, return_counts=True)
    outside = errors[target != values[counts.argmax()]]
    if counts.max() < max(2, _PILE * len(target)) or len(outside) < _FEWEST_OUTSIDE:
        return usual
    centre = float(np.median(outside))
    scatter = float(np.median(abs(outside - centre))) / MEDIAN_ERROR
    return max(usual, scatter + abs(centre) / _OUTSIDE_SCORE)
