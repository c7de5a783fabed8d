"""What is kept of the subsets, and the difference estimator, which needs only running sums.

A draw gives one equation ``y = x . w + constant + noise`` per column. For a single subset, x is
its mask. For a pair, x and y are half the difference of its two subsets, in which the constant
and every interaction of even order cancel.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from memorable.codec import stored
from memorable.datamodel.budget import ShrunkForecast, UnbiasedForecast
from memorable.devices import Array
from memorable.memory import chunks


@stored("datamodel.columns")
@dataclass(frozen=True)
class Columns:
    """The recorded columns. Those past ``n_asked`` are there for their own weight alone."""

    n_asked: int
    #: For each column, the candidate whose output it is, or -1.
    own: Array

    def own_entries(self) -> tuple[Array, Array]:
        """Where, in a ``(n_asked, N)`` array, a candidate meets its own output."""
        columns = np.flatnonzero(self.own[: self.n_asked] >= 0)
        return columns, self.own[columns]

    def mean_over_others(self, values: Array, power: int = 2) -> float:
        """A column's sum of ``values ** power``, without its own entry; the mean over columns."""
        parts = chunks(len(values), values.shape[1])
        total = sum(np.nansum(values[part] ** power) for part in parts)
        return float(total - np.nansum(values[self.own_entries()] ** power)) / len(values)


@dataclass(frozen=True)
class Estimate:
    """Weights and their standard errors, ``(n_asked, N)``."""

    weights: Array
    errors: Array
    #: The own weight of each column past ``n_asked``.
    own_weights: Array
    forecast: UnbiasedForecast | ShrunkForecast


class Tally(ABC):
    """Takes in the draws of one stream."""

    def __init__(self, columns: Columns, n_candidates: int, paired: bool) -> None:
        self.columns, self.paired = columns, paired
        self.n_draws = 0
        self.mask_sum, self.output_sum = np.zeros(n_candidates), np.zeros(len(columns.own))

    @property
    def n_subsets(self) -> int:
        """The subsets taken in."""
        return self.n_draws * (2 if self.paired else 1)

    @property
    def n_equations(self) -> int:
        """The draws, less the one that the constant uses up."""
        return self.n_draws - (0 if self.paired else 1)

    def add(self, masks: Array, outputs: Array) -> None:
        """Take in masks ``(draws, subsets, N)`` and mean outputs ``(draws, subsets, columns)``."""
        if self.paired:
            x = (masks[:, 0].astype(np.float32) - masks[:, 1]) / 2
            self._add(x, (outputs[:, 0] - outputs[:, 1]) / 2)
        else:
            self._add(masks[:, 0].astype(np.float32), outputs[:, 0])
        self.n_draws += len(masks)
        self.mask_sum += masks.sum((0, 1))
        self.output_sum += outputs.sum((0, 1))

    @abstractmethod
    def _add(self, x: Array, y: Array) -> None:
        """Take in equations."""


@stored("datamodel.record")
class Record(Tally):
    """Every equation, for a regression."""

    def __init__(self, columns: Columns, n_candidates: int, paired: bool) -> None:
        super().__init__(columns, n_candidates, paired)
        self.x: list[Array] = []
        self.y: list[Array] = []

    def _add(self, x: Array, y: Array) -> None:
        self.x.append((2 * x).astype(np.int8))
        self.y.append(np.ascontiguousarray(y))

    def restated(self, kept: Array, y: Array | None = None) -> "Record":
        """The equations of the ``kept`` draws alone; with other values, if ``y`` is given."""
        other = Record(self.columns, len(self.mask_sum), self.paired)
        other.x, other.n_draws = [np.concatenate(self.x)[kept]], int(kept.sum())
        other.y = [(np.concatenate(self.y) if y is None else y)[kept]]
        return other

    def equations(self) -> tuple[Array, Array]:
        """New arrays ``(draws, N)`` and ``(draws, columns)``, with the constant taken out."""
        x, y = np.concatenate(self.x) / 2, np.concatenate(self.y)
        if not self.paired:
            x -= x.mean(0)
            y -= y[0].copy()  # so that a constant output becomes exactly 0
            y -= y.mean(0)
        return x, y


@stored("datamodel.sums")
class Sums(Tally):
    """Sums of squares and products, whose size does not depend on the number of draws."""

    def __init__(self, columns: Columns, n_candidates: int, paired: bool) -> None:
        super().__init__(columns, n_candidates, paired)
        n_columns = len(columns.own)
        self.xx, self.xy = np.zeros(n_candidates), np.zeros((columns.n_asked, n_candidates))
        self.own_xy = np.zeros(n_columns - columns.n_asked)
        # Outputs are summed as offsets from the first, so that squares do not cancel later.
        self.origin, self.y, self.yy = np.zeros((3, n_columns))

    def _add(self, x: Array, y: Array) -> None:
        if not self.paired and not self.n_draws:
            self.origin = y[0].copy()
        x, y, n_asked = x.astype(np.float64), y - self.origin, self.columns.n_asked
        self.xx += np.einsum("dn,dn->n", x, x)
        self.y += y.sum(0)
        self.yy += np.einsum("dk,dk->k", y, y)
        for part in chunks(n_asked, x.shape[1]):
            self.xy[part] += y[:, part].T @ x
        self.own_xy += np.einsum("dk,dk->k", x[:, self.columns.own[n_asked:]], y[:, n_asked:])

    def difference(self) -> Estimate:
        """The mean output with each candidate minus the mean without: a slope on it alone."""
        n_asked, extra = self.columns.n_asked, self.columns.own[self.columns.n_asked :]
        centring = 0 if self.paired else 1 / self.n_draws
        xx = self.xx - centring * self.mask_sum**2
        xx[xx < 1e-6] = np.nan
        yy, mean = self.yy - centring * self.y**2, centring * self.y
        freedom = self.n_equations - 1 if self.n_equations > 1 else np.nan
        weights, errors = np.empty_like(self.xy), np.empty_like(self.xy)
        for part in chunks(n_asked, len(xx)):
            weights[part] = (self.xy[part] - np.outer(mean[part], self.mask_sum)) / xx
            unexplained = yy[part, None] / xx - weights[part] ** 2
            errors[part] = np.sqrt(unexplained.clip(min=0) / freedom)
        own = (self.own_xy - mean[n_asked:] * self.mask_sum[extra]) / xx[extra]
        error = self.columns.mean_over_others(errors)
        omega = self.columns.mean_over_others(weights) - error
        return Estimate(weights, errors, own, UnbiasedForecast(omega, error * self.n_draws))
