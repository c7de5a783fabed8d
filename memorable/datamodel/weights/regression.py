"""Ridge regression of outputs on masks, with or without a guide, as a Bayesian linear model.

A column's weights are ``scale * guide + u``, plus a term of its own for the candidate that is the
query, since that weight can dwarf the rest. ``u_i`` is normal with a variance proportional to
``spread_i``. The share of the variance of y that u explains sets the penalty. It is averaged over
its posterior: with fewer equations than candidates the data barely tell signal from noise, and a
single best penalty often claims that there is no signal and hence no error.

All the algebra is in the eigenbasis of the masks, where each column's covariance is diagonal.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from memorable.devices import Array
from memorable.memory import chunks

# The log-odds of signal against noise. The prior is mostly uniform over the signal's share.
_LOG_ODDS = np.r_[np.arange(-9, 7, 0.5), np.arange(7, 24, 1.5)]
_SIGNAL, _NOISE = expit(_LOG_ODDS), expit(-_LOG_ODDS)
_START = _SIGNAL * _NOISE + 0.03
_TINY = 1e-300
# A guess at a column's variance counts as so many equations, within this factor of what they say.
_BELIEF_EQUATIONS, _BELIEF_RANGE = 4, 10


def _ratio(top: Array, bottom: Array) -> Array:
    """``top / bottom``, and 0 where ``bottom`` is not positive."""
    result: Array = top / np.where(bottom > 0, bottom, np.inf)
    return result


def principal_axes(gram: Array) -> tuple[Array, Array]:
    """The eigenvalues of a Gram matrix that are not rounding error, and their vectors."""
    values, vectors = np.linalg.eigh(gram)
    kept = values > 1e-10 * values[-1]
    return values[kept], vectors[:, kept]


class Targets(NamedTuple):
    """Some columns' equations, ``(rank, columns)``."""

    y: Array
    #: What the guide's weights predict for them; zeros without a guide.
    guide: Array
    #: The sum of squares of y that no weights could explain, ``(columns,)``.
    rest: Array
    #: The candidate that each column belongs to, or -1.
    own: Array


@dataclass(frozen=True)
class MaskBasis:
    """Masks as orthogonal equations: ``x diag(spread) x'`` is ``diag(values)``."""

    #: ``(rank, N)``
    x: Array
    values: Array
    spread: Array
    n_equations: int

    def respread(self, spread: Array) -> tuple["MaskBasis", Array]:
        """The design under other prior variances, and the rotation of its equations."""
        values, vectors = np.linalg.eigh((self.x * spread) @ self.x.T)
        return MaskBasis(vectors.T @ self.x, values, spread, self.n_equations), vectors.T

    def own_masks(self, own: Array) -> Array:
        """Each column's own candidate in the equations; zeros where there is none."""
        masks: Array = self.x[:, own] * (own >= 0)
        return masks

    @property
    def unit(self) -> float:
        """The variance of an average equation when u has variance ``spread``."""
        return float(self.values.sum() / self.n_equations)


class _Products(NamedTuple):
    """Inner products under the inverse covariance, of y, the guide g and the own mask o."""

    yy: Array
    yg: Array
    gg: Array
    yo: Array
    go: Array
    oo: Array

    def beside_own(self) -> tuple[Array, Array, Array]:
        """``yy``, ``yg`` and ``gg`` once o is projected out."""
        on_y, on_g = _ratio(self.yo, self.oo), _ratio(self.go, self.oo)
        gg = self.gg - on_g * self.go
        return self.yy - on_y * self.yo, self.yg - on_g * self.yo, gg * (gg > 1e-9 * self.gg)

    def residual(self, n_equations: int) -> tuple[Array, Array]:
        """The sum of squares that g and o leave, and its degrees of freedom."""
        yy, yg, gg = self.beside_own()
        squares = np.maximum(yy - _ratio(yg**2, gg), 1e-15 * self.yy)
        return squares, n_equations - (gg > 0).astype(int) - (self.oo > 0)


class Regression:
    """The posterior of every column's weights."""

    def __init__(self, design: MaskBasis, targets: Targets, believed: Array | None = None) -> None:
        self.design, self.targets = design, targets
        self.signal, self.noise, self.evidence = self._shares()
        products = self._products(self.signal, self.noise, paired_off=True)
        squares, freedom = products.residual(design.n_equations)
        variance = squares / np.maximum(freedom - 2, 1) * (freedom > 0)
        #: Multiplies both shares. Its posterior has no mean until three equations are left over.
        self.variance = np.where(freedom > 2, variance, np.nan)
        if believed is not None:
            bounds = variance / _BELIEF_RANGE, variance * _BELIEF_RANGE
            believed = np.where(freedom > 2, believed.clip(*bounds), believed)
            total = squares * (freedom > 0) + _BELIEF_EQUATIONS * believed
            self.variance = variance = total / (freedom.clip(min=0) + _BELIEF_EQUATIONS)

        _, yg, gg = products.beside_own()
        self.scale, self.scale_variance = _pooled_scales(_ratio(yg, gg), _ratio(variance, gg), gg)
        own = _ratio(products.yo - self.scale * products.go, products.oo)
        factor, self.own_variance = shrink(own, _ratio(variance, products.oo))
        self.own_term, self.own_per_scale = factor * own, -factor * _ratio(products.go, products.oo)

    def weights(self, columns: slice, guide: Array | float) -> tuple[Array, Array]:
        """Means and standard errors ``(columns, N)``, given the guide's weights there."""
        design, own = self.design, self.targets.own[columns]
        gain, left, sensitivity, masks = self._terms(columns)
        back = design.x * design.spread
        has_own = np.flatnonzero(own >= 0)
        at_own = has_own, own[has_own]

        mean = (gain * left).T @ back
        mean[at_own] += self.own_term[columns][has_own]
        # The share of each weight's prior variance that lies along each equation.
        reach = design.x * back / design.values[:, None]
        unmoved = 1 - gain * design.values[:, None]
        variance = unmoved.T @ reach
        variance += (1 - reach.sum(0)).clip(min=0)
        variance *= np.outer(self.weight_variance[columns], design.spread)
        if len(has_own):
            slope = -(gain * masks)[:, has_own].T @ back
            slope[np.arange(len(has_own)), own[has_own]] += 1
            variance[has_own] += self.own_variance[columns][has_own, None] * slope**2
        if isinstance(guide, np.ndarray):
            mean += self.scale[columns, None] * guide
            slope = guide - (gain * sensitivity).T @ back
            slope[at_own] += self.own_per_scale[columns][has_own]
            variance += self.scale_variance[columns, None] * slope**2
        return mean, np.sqrt(variance.clip(min=0))

    def own_weights(self, guide: Array | float) -> Array:
        """The mean of each column's own weight, given the guide's value for it."""
        gain, left, _, masks = self._terms(slice(None))
        u = np.einsum("rk,rk,rk->k", gain, left, masks) * self.design.spread[self.targets.own]
        weights: Array = self.scale * guide + self.own_term + u
        return weights

    @property
    def weight_variance(self) -> Array:
        """Each column's prior variance of u, per unit of ``spread``."""
        variance: Array = self.variance * self.signal / self.design.unit
        return variance

    def _terms(self, columns: slice) -> tuple[Array, Array, Array, Array]:
        """The ridge gain, what is left of y for u, how the scale moves that, and own masks."""
        y, guide = self.targets.y[:, columns], self.targets.guide[:, columns]
        masks = self.design.own_masks(self.targets.own[columns])
        signal = self.signal[columns]
        gain = signal / self.design.unit * self._precision(signal, self.noise[columns])
        left = y - self.scale[columns] * guide - self.own_term[columns] * masks
        return gain, left, guide + self.own_per_scale[columns] * masks, masks

    def _precision(self, signal: Array, noise: Array) -> Array:
        precision: Array = 1 / (np.outer(self.design.values / self.design.unit, signal) + noise)
        return precision

    def _products(self, signal: Array, noise: Array, *, paired_off: bool) -> _Products:
        """For every share and every column, or with one share for each column."""
        y, guide, rest, own = self.targets
        parts = []
        for part in chunks(len(own), 64 * len(y)):
            a, g, o = y[:, part], guide[:, part], self.design.own_masks(own[part])
            factors = ((a, a), (a, g), (g, g), (a, o), (g, o), (o, o))
            if paired_off:
                precision = self._precision(signal[part], noise[part])
                parts.append([np.einsum("rk,rk,rk->k", precision, *pair) for pair in factors])
            else:
                precision = self._precision(signal, noise)
                parts.append([precision.T @ (left * right) for left, right in factors])
        yy, *others = np.concatenate(parts, axis=-1)
        return _Products(yy + rest / (noise if paired_off else noise[:, None]), *others)

    def _shares(self) -> tuple[Array, Array, float]:
        """Each column's expected shares of signal and noise, by restricted likelihood."""
        design = self.design
        products = self._products(_SIGNAL, _NOISE, paired_off=False)
        squares, freedom = products.residual(design.n_equations)
        volume = -np.log(self._precision(_SIGNAL, _NOISE)).sum(0)
        volume += (design.n_equations - len(design.values)) * np.log(_NOISE)
        fixed = (np.log(np.where(p > 0, p, 1)) for p in (products.oo, products.beside_own()[2]))
        deviance = volume[:, None] + sum(fixed) + freedom.min(0) * np.log(squares + _TINY)
        informative = (products.yy[0] > 0) & (freedom.min(0) > 0)
        posterior, evidence = pool(-deviance * informative / 2, _START)
        return _SIGNAL @ posterior, _NOISE @ posterior, evidence


def _pooled_scales(estimate: Array, variance: Array, information: Array) -> tuple[Array, Array]:
    """Pull each column's scale towards the common one, so a useless guide costs next to nothing."""
    measured = information > 0
    if not (variance > 0).any():
        return estimate, variance
    precision = measured / (variance + np.median(variance[variance > 0]))
    share = precision / precision.sum()
    common = share @ estimate
    factor, remaining = shrink(estimate - common, variance)
    scale = np.where(measured, common + factor * (estimate - common), common)
    return scale, remaining + (1 - factor * measured) ** 2 * (share**2 @ variance)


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
