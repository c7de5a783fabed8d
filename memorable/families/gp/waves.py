"""Short-scale structure that a fit has left in its residuals, found without fitting anything.

Residuals are ``(n, C)``, and carry their rows' weights. Each statistic is divided by the residuals'
own size, so that one outlier cannot raise it. Strengths are in nats: about minus the logarithm of
the chance that noise alone would show as much.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import combinations, permutations

import numpy as np
from scipy.fft import next_fast_len, rfft

from memorable.devices import Array
from memorable.memory import chunks

# A good length scale for a wave, as a share of its period, and of the distance between neighbours.
_SCALE_PER_PERIOD, _SCALE_PER_REACH = 0.25, 1.7
# A wave must be this much stronger than the best that noise gives among all that was looked at.
_MARGIN = 4.0
# The share of the residuals' variance that is worth another search, with a period and without.
# Real tables often leave some agreement between neighbours, which no shorter scale would remove.
_LEAST_PERIODIC_SHARE, _LEAST_SHARE = 0.05, 0.3
# A feature with fewer distinct values has no shape that a long length scale would miss.
_FEWEST_VALUES = 6
# Pairs of features, and triples, are looked at where there are at most this many of them.
_MOST_VIEWS = 128
_NEIGHBOURS = (1, 4, 16)
_MOST_PERIODOGRAMS, _MOST_WAVES, _MOST_PERIODS = 3, 3, 4
# A periodogram's grid has this many cells for each usual gap between values, and is this many
# times as long as the feature's range, within a limit for each distinct value.
_CELLS_PER_GAP, _PADDING, _MOST_CELLS_PER_VALUE = 2, 4, 64


@dataclass(frozen=True)
class Wave:
    """Residuals that vary together over short distances in some features."""

    columns: tuple[int, ...]
    #: One for each of those columns, in its units.
    length_scale: Array
    #: About how much of the residuals' variance it is.
    share: float
    strength: float
    #: If it repeats along its one column: its period, and how many of them the rows span.
    period: float | None = None
    cycles: float = 0.0


def find_waves(X: Array, residual: Array, expected: Array) -> list[Wave]:
    """The waves that noise would not explain, the strongest first.

    ``expected`` is the variance of each residual under the fit. Residuals that are far smaller, as
    those of a class that is told apart, leave nothing to gain however well they agree.
    """
    size = np.minimum((residual * residual).sum(0) / np.maximum(expected.sum(0), 1e-300), 1)
    shuffled = np.random.default_rng(0).permutation(len(X))  # equal rows come sorted by target
    X, residual = X[shuffled], residual[shuffled]
    ordered = np.sort(X, axis=0)
    features = np.flatnonzero((ordered[1:] > ordered[:-1]).sum(0) + 1 >= _FEWEST_VALUES)
    if not len(features):
        return []
    ranks = np.empty((len(features), len(X)))
    np.put_along_axis(ranks, X.T[features].argsort(kind="stable"), np.arange(len(X)) / len(X), 1)
    waves = []
    for views, n_strips in _views(len(features), len(X)):
        z, share = _agreement(ranks, views, n_strips, residual, size)
        large = share > _LEAST_SHARE
        view, count = np.unravel_index((z * large[:, None]).argmax(), z.shape)
        strength = max(z[view, count], 0) ** 2 / 2 - math.log(z.size * len(size))
        columns = features[views[view]]
        if strength > _MARGIN and large[view]:
            reach = np.full(len(columns), 0.5 / n_strips)
            reach[-1] = _NEIGHBOURS[count] * n_strips ** (len(columns) - 1) / len(X)
            scale = _SCALE_PER_REACH * reach * _dense_extent(ordered[:, columns])
            waves.append(Wave(tuple(columns.tolist()), scale, share[view], strength))
        if len(columns) == 1:
            for column in features[np.argsort(-np.abs(z).max(1))[:_MOST_PERIODOGRAMS]].tolist():
                wave = _Periodogram(X, column, residual, size).highest()
                if wave.strength > _MARGIN and wave.share > _LEAST_PERIODIC_SHARE:
                    waves.append(wave)
    return sorted(waves, key=lambda wave: -wave.strength)[:_MOST_WAVES]


def find_periods(X: Array, target: Array, weight: Array, columns: Array) -> list[Wave]:
    """The likeliest periods of a target that may have a trend, whether or not they are strong."""
    waves: list[Wave] = []
    for column in columns.tolist():
        x, root = X[:, column], np.sqrt(weight[:, :1])
        if len(np.unique(x)) >= _FEWEST_VALUES:
            trend = np.vander((x - x.min()) / np.ptp(x), 3)
            coef = np.linalg.lstsq(root * trend, root * target, rcond=None)[0]
            waves += _Periodogram(X, column, weight * (target - trend @ coef), 1.0).peaks()
    return sorted(waves, key=lambda wave: -wave.strength)[:_MOST_PERIODS]


def _dense_extent(ordered: Array) -> Array:
    """The range of each sorted column, without its gaps and outliers."""
    step = max(len(ordered) // 8, 1)
    extent: Array = np.median(ordered[step:] - ordered[:-step], axis=0) * len(ordered) / step
    return np.asarray(np.where(extent > 0, extent, ordered[-1] - ordered[0]))


def _views(n_features: int, n_rows: int) -> Iterator[tuple[Array, int]]:
    """Sets of features ``(views, width)``, and the strips into which all but their last are cut."""
    yield np.arange(n_features)[:, None], 1
    for width, choose, count, n_strips in (
        (2, permutations, math.perm, 4),  # a wave along one feature that changes with another
        (2, combinations, math.comb, math.ceil(n_rows ** (1 / 2) / 1.5)),
        (3, combinations, math.comb, math.ceil(n_rows ** (1 / 3) / 1.5)),
    ):
        if 0 < count(n_features, width) <= _MOST_VIEWS:
            yield np.array(list(choose(range(n_features), width))), n_strips


def _agreement(
    ranks: Array, views: Array, n_strips: int, residual: Array, size: Array
) -> tuple[Array, Array]:
    """How far residuals agree with those of their next few neighbours, in each view.

    The rows are put in order along the view's last feature, within strips of its others. Returns
    a standard score for each of ``_NEIGHBOURS``, and the largest correlation.
    """
    width = views.shape[1]
    strips, squares = np.floor(ranks * n_strips), (residual * residual).sum() + 1e-300
    z, share = np.zeros((2, len(views), len(_NEIGHBOURS)))
    for part in chunks(len(views), 16 * residual.size):
        key = ranks[views[part, -1]]
        for place in range(width - 1):
            key += strips[views[part, place]] * n_strips**place
        r = residual.T.take(key.argsort(), axis=1)
        powers = np.stack([r, r * r])
        sums = powers.cumsum(3)
        for place, k in enumerate(_NEIGHBOURS[: 4 - width]):
            agreed, spread = np.einsum(
                "...i,...i", powers[..., :-k], sums[..., k:] - sums[..., :-k]
            )
            z[part, place] = (size[:, None] * agreed / np.sqrt(spread + 1e-300)).max(0)
            share[part, place] = agreed.sum(0) / (k * squares)
    return z, share.max(1)


class _Periodogram:
    """The power at each frequency of residuals at uneven places. Noise has a power of ``size``."""

    def __init__(self, X: Array, column: int, residual: Array, size: Array | float) -> None:
        self.column, self.extent, self.n_rows = column, float(np.ptp(X[:, column])), len(X)
        # Rounded, so that the grid is the same in any units.
        x = np.round((X[:, column] - X[:, column].min()) / self.extent * 2.0**40) / 2.0**40
        gaps = np.diff(np.unique(x))
        cell = float(np.median(gaps)) / _CELLS_PER_GAP
        length = next_fast_len(round(min(_PADDING / cell, _MOST_CELLS_PER_VALUE * len(gaps))), True)
        # Each row is shared between two cells. A grid that is too short wraps around, which
        # leaves the power right at the frequencies that it has.
        left, part = np.divmod(x / cell, 1)
        cells = (np.concatenate([left, left + 1]) % length).astype(np.intp)
        shares = np.stack([1 - part, part])
        grid = [np.bincount(cells, (shares * each).ravel(), length) for each in residual.T]
        spectrum = rfft(grid)[:, : length // (2 * _CELLS_PER_GAP) + 2]
        scale = size / ((residual * residual).sum(0) + 1e-300)
        self.power = (np.abs(spectrum) ** 2 * scale[:, None]).max(0)
        #: The cycles over the whole range from one frequency to the next.
        self.step, self.n_values = 1 / (length * cell), len(gaps) + 1
        self.first = min(math.ceil(1 / self.step), len(self.power) - 2)  # one whole cycle

    def highest(self) -> Wave:
        wave = self._wave(self.first + int(self.power[self.first : -1].argmax()))
        return replace(wave, strength=wave.strength - math.log(len(self.power)))

    def peaks(self) -> Iterator[Wave]:
        """The highest peak of each half octave.

        A trend raises all low frequencies, so a peak also counts by how far it stands above the
        frequencies around it.
        """
        low, end = self.first, len(self.power) - 1
        while low < end:
            high = min(math.ceil(low * math.sqrt(2)), end)
            at = low + int(self.power[low:high].argmax())
            if self.power[at] >= max(self.power[at - 1], self.power[at + 1]):
                reach = at // 3 + 4 * self.first
                around = np.median(self.power[max(at - reach, 1) : at + reach]) + 1e-12
                yield replace(self._wave(at), strength=self.power[at] ** 2 / around)
            low = high

    def _wave(self, at: int) -> Wave:
        before, power, after = self.power[at - 1 : at + 2].tolist()
        bend = 2 * power - before - after
        shift = max(-0.5, min((after - before) / (2 * bend), 0.5)) if bend > 0 else 0.0
        cycles = (at + shift) * self.step
        period, share = self.extent / cycles, 2 * power / self.n_rows
        length_scale = np.array([_SCALE_PER_PERIOD * period])
        return Wave((self.column,), length_scale, share, power, period, min(cycles, self.n_values))
