"""Taking a fixed number of rows: drawn with unequal chances, or dealt among groups."""

from typing import Any

import numpy as np

from memorable.devices import Array

# This share of a draw follows the weights alone, so that no row stands for a vast number.
_WEIGHT_SHARE = 0.2


def capped_chances(size: Array, k: int) -> Array:
    """Chances that sum to ``k``, in proportion to a positive ``size`` but never over 1."""
    ranked = np.sort(size)[::-1]
    # With the j largest certain, the others share k - j. Take the least j for which that is valid.
    scales = (k - np.arange(k)) / ranked[::-1].cumsum()[::-1][:k]
    return np.asarray(np.minimum(1, size * scales[np.argmax(scales * ranked[:k] <= 1)]))


def systematic_draw(chances: Array, k: int, generator: Any) -> Array:
    """Exactly ``k`` distinct positions, each with its chance: a systematic sample, shuffled."""
    order = generator.permutation(len(chances))
    edges = chances[order].cumsum()[:-1]
    return np.asarray(order[np.searchsorted(edges, generator.uniform() + np.arange(k), "right")])


def blend(scores: Array, weight: Array) -> Array:
    """Positive shares that follow the scores, but for a part that follows the weights."""
    by_weight, by_score = weight / weight.sum(), scores / (scores.sum() or 1)
    return np.asarray(_WEIGHT_SHARE * by_weight + (1 - _WEIGHT_SHARE) * by_score)


def draw(scores: Array, weight: Array, k: int, rng: Any) -> tuple[Array, Array]:
    """The sorted positions of ``k`` rows drawn by their scores, and the chance that each had.

    A sum over them of anything divided by its chance is unbiased for the sum over all rows.
    """
    if k >= len(scores):
        return np.arange(len(scores)), np.ones(len(scores))
    chances = capped_chances(blend(scores, weight), k)
    rows = np.unique(systematic_draw(chances, k, rng))
    return rows, chances[rows]


def turns(groups: Array) -> Array:
    """For each row, how many rows of its group come before it."""
    by_group = np.argsort(groups, kind="stable")
    ordered = groups[by_group]
    turn = np.empty(len(groups), dtype=np.intp)
    turn[by_group] = np.arange(len(groups)) - np.searchsorted(ordered, ordered)
    return turn


def in_turns(groups: Array) -> Array:
    """Positions in the order of a deal: each group's first row, then each one's second, and on.

    Any first few of them are shared as evenly as the groups' sizes allow. Within a round the rows
    keep their order.
    """
    return np.argsort(turns(groups), kind="stable")


def quotas(groups: Array, k: int, *, even: bool) -> Array:
    """How many of ``k`` rows each group gets: one each, and the rest evenly or by their sizes."""
    groups, sizes = np.sort(groups), np.bincount(groups)
    due = turns(groups) / (1 if even else sizes[groups])
    return np.bincount(groups[np.lexsort((-sizes[groups], due))[:k]], minlength=len(sizes))
