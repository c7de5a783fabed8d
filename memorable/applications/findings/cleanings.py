"""The cleanings to try: which rows each one drops or relabels."""

from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from memorable.applications.labels.judgement import Judgement
from memorable.copies import first_of_each
from memorable.devices import Array
from memorable.ranking import top_rows

DROP, RELABEL = "drop suspects", "relabel suspects"
DEDUPLICATE, TRIM = "drop duplicates", "drop outliers"

#: An action, and the share of the rows that it takes if those are suspects.
Step: TypeAlias = tuple[str, float]

# How many suspects are taken, as multiples of the expected number of wrong labels.
_SIZES = {DROP: (0.5, 1, 2), RELABEL: (0.5, 1)}
# That number counts as at least this share of the rows, and no step takes more than this share.
_LEAST_SHARE, _MOST_SHARE = 0.005, 0.5


@dataclass(frozen=True)
class Cleaner:
    """Cleans all the rows, or the training rows of one split."""

    y: Array
    classifies: bool
    #: For each row, the first of its set of duplicates; and whether it is an outlier.
    duplicates: Array
    outlier: Array

    def apply(self, step: Step, rows: Array, judgement: Judgement) -> tuple[Array, Array]:
        """The ``rows`` that are left, and labels for all of ``y``. No class is lost."""
        (action, share), y = step, self.y
        if action == DEDUPLICATE:  # copies with different labels all have their say
            labels = np.unique(y[rows], return_inverse=True, axis=0 if y.ndim > 1 else None)[1]
            first = first_of_each(self.duplicates[rows] * len(rows) + labels.ravel())
            chosen = rows[first != np.arange(len(rows))]
        elif action == TRIM:
            chosen = rows[self.outlier[rows]]
        else:
            judged = rows[np.isfinite(judgement.scores[rows])]
            chosen = judged[top_rows(judgement.scores[judged], round(share * len(judged)))]
        if self.classifies:
            chosen = chosen[np.isin(y[chosen], y[np.setdiff1d(rows, chosen)])]
        if action != RELABEL:
            return np.setdiff1d(rows, chosen), y
        relabelled = y.copy()
        relabelled[chosen] = judgement.suggested[chosen].reshape(y[chosen].shape)
        return rows, relabelled

    def count(self, rows: Array, left: Array, labels: Array) -> int:
        """How many of ``rows`` a cleaning dropped or relabelled."""
        return len(rows) - len(left) + int(differ(labels, self.y).sum())

    def steps(self, rows: Array, judgement: Judgement) -> dict[Step, int]:
        """The cleanings that change any of these rows, each with the number that it changes."""
        known = judgement.probability[rows][np.isfinite(judgement.probability[rows])]
        expected = max(known.sum() / max(len(known), 1), _LEAST_SHARE)
        steps = [(x, min(size * expected, _MOST_SHARE)) for x in _SIZES for size in _SIZES[x]]
        # Bare votes, as from one tree, make few labels probably wrong, so try the longer list too.
        listed = (judgement.scores[rows] > judgement.threshold).sum() / max(len(known), 1)
        if listed > 2 * max(_SIZES[DROP]) * expected:
            steps.insert(len(_SIZES[DROP]), (DROP, min(float(listed), _MOST_SHARE)))
        distinct = {
            (step[0], self.count(rows, *self.apply(step, rows, judgement))): step
            for step in [*steps, (DEDUPLICATE, 0.0), (TRIM, 0.0)]
        }
        return {step: count for (_, count), step in distinct.items() if count}


def differ(labels: Array, others: Array) -> Array:
    """Whether each row's label, or any of its targets, is not the same in the two."""
    return np.asarray((labels != others).reshape(len(labels), -1).any(1))
