"""Numbering a booster's leaves, from marks that are equal for the rows of one leaf."""

import numpy as np

from memorable.devices import Array


def marks_of(leaves: Array | None, scores: Array) -> Array:
    """The leaves ``(rounds, m, C)`` if they are public. If not, a leaf's rows take one step."""
    return np.diff(scores, axis=0, prepend=0) if leaves is None else leaves


class Leaves:
    """The leaves of each round, numbered from 0 through all its trees."""

    def __init__(self, marks: Array, rounding: float) -> None:
        """From the training rows' marks. Those within ``rounding`` are one leaf."""
        ordered = np.sort(marks.transpose(0, 2, 1))
        #: For each tree of each round, the marks halfway from one leaf to the next.
        self._borders = [
            [((tree[1:] + tree[:-1]) / 2)[np.diff(tree) > rounding] for tree in trees]
            for trees in ordered
        ]
        self.sizes = [sum(len(tree) + 1 for tree in trees) for trees in self._borders]

    def __call__(self, marks: Array) -> Array:
        """The numbers ``(rounds, m, C)`` of the leaves with these marks."""
        numbers = np.empty(marks.shape, dtype=np.int32)
        for stage, trees in enumerate(self._borders):
            first = 0
            for output, borders in enumerate(trees):
                numbers[stage, :, output] = first + borders.searchsorted(marks[stage, :, output])
                first += len(borders) + 1
        return numbers
