"""The greedy search for a flip set. What it removes are units: rows, or whole groups of them."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from memorable.applications.flip_goals import Goal
from memorable.devices import Array
from memorable.fit import HasEffects
from memorable.fit.groups import Groups
from memorable.ranking import top_rows

# In a set up to this size, each unit is tried for whether it can be put back.
_POLISHED = 16


@dataclass
class FlipSearch:
    """A greedy search in which every verdict comes from a real refit."""

    fit: HasEffects
    #: The user's model. Where effects cost refits, its own rank the rows all along.
    given: HasEffects
    goal: Goal
    groups: Groups | None
    #: The seeds under which a flip must hold, besides the model's own.
    seeds: list[int]
    progress: Any
    n_refits: int = 0
    least_gap: float = math.inf
    #: The refit without the last set that flipped, which is the smallest.
    flipped: HasEffects | None = None

    def run(self, free: Array, budget: int) -> Array:
        """A set that flips, or no units."""
        self.least_gap = float(self.goal.gaps(self.fit)[0].min())
        current, removed = self.fit, free[:0]
        while len(batch := self._next_units(current, free, len(removed), budget)):
            n_failed, removed = len(removed), np.r_[removed, batch]
            current, free = self._refit(removed), np.setdiff1d(free, batch)
            if self._has_flipped(removed, current):
                return self._polish(self._shorten(removed, n_failed))
        return free[:0]

    def rows_of(self, units: Array) -> Array:
        """The rows of these units, in their order."""
        if self.groups is None or not len(units):
            return units
        return np.concatenate([self.groups.rows(unit) for unit in units.tolist()])

    def _next_units(self, current: HasEffects, free: Array, n_gone: int, budget: int) -> Array:
        """Half of the units that the formula says are still needed, on the most promising way."""
        plans, room = [], budget - n_gone
        gaps, ways = self.goal.gaps(current)
        effects = self.goal.effects(self.given if current.retrains else current, ways, self.groups)
        for gap, effect in zip(gaps, effects, strict=True):
            units = free[top_rows(effect[free], (effect[free] > 0).sum())]
            units = _spare(current, units, self.groups)[:room]
            left = gap - np.r_[0, effect[units].cumsum()]
            plans.append((np.count_nonzero(left >= 0) if left[-1] < 0 else room, left[-1], units))
        n_needed, _, units = min(plans, key=lambda plan: plan[:2])
        # Steps grow with the set, which bounds the refits even where the formula is far off.
        return units[: max(1, n_needed // 2, n_gone // 8)]

    def _shorten(self, units: Array, n_failed: int) -> Array:
        """Bisect the last batch, which may have overshot."""
        while len(units) > n_failed + 1:
            middle = (n_failed + len(units)) // 2
            if self._has_flipped(units[:middle]):
                units = units[:middle]
            else:
                n_failed = middle
        return units

    def _polish(self, units: Array) -> Array:
        """Put back single units of a small set, until none can be."""
        for place in range(len(units) - 1, -1, -1) if 1 < len(units) <= _POLISHED else []:
            if self._has_flipped(fewer := np.delete(units, place)):
                return self._polish(fewer)
        return units

    def _has_flipped(self, units: Array, refit: HasEffects | None = None) -> bool:
        refit = refit or self._refit(units)
        gap = float(self.goal.gaps(refit)[0].min())
        self.least_gap = min(self.least_gap, gap)
        others = (self.goal.gaps(self._refit(units, seed))[0].min() for seed in self.seeds)
        if not (gap < 0 and all(other < 0 for other in others)):
            return False
        self.flipped = refit
        return True

    def _refit(self, units: Array, seed: int | None = None) -> HasEffects:
        self.n_refits += 1
        self.progress.update()
        return self.fit.without(self.rows_of(units), seed)


def _spare(fit: HasEffects, units: Array, groups: Groups | None) -> Array:
    """The leading units that can go together: a row of each class, or two in all, must stay."""
    codes, present = fit.data.codes, fit.weight > 0
    classes = [present] if codes is None else [present & (codes == c) for c in np.unique(codes)]
    for members in classes:
        counts = (members if groups is None else groups.totals(members))[units]
        fits = counts.cumsum() <= members.sum() - (2 if codes is None else 1)
        units = units[fits | (counts == 0)]
    return units
