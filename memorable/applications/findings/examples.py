"""Choosing the rows that the page shows for each kind of finding."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from sklearn.utils.extmath import row_norms

from memorable.applications.findings.exhibits import Exhibit, Showcase, as_text
from memorable.applications.neighbours import nearest
from memorable.devices import Array
from memorable.ranking import top_rows

_MOST_SUSPECTS, _MOST_OTHERS, _WITNESSES = 50, 20, 3
# Suspects are shown down to this chance, if there is room.
_WORTH_A_LOOK = 0.2


@dataclass(frozen=True)
class Example:
    """A row, the number that it is listed by, and the rows that it is shown beside."""

    row: Exhibit
    value: float
    beside: tuple[Exhibit, ...] = ()
    suggested: str = ""


def suspects(
    show: Showcase, rows: pd.DataFrame, y: Array, points: Any, *, classifies: bool
) -> list[Example]:
    """Each beside the nearest trusted rows; for a classifier, those with the suggested label."""
    chance, examples = rows.probability.to_numpy(), []
    suggested = rows.filter(like="suggested_label").to_numpy().reshape(y.shape)
    chosen = top_rows(chance, min(_MOST_SUSPECTS, int((chance > _WORTH_A_LOOK).sum())))
    kinds = suggested[chosen] if classifies else np.zeros(len(chosen))
    for kind in np.unique(kinds):
        pool = np.flatnonzero((chance <= _WORTH_A_LOOK) & (y == kind if classifies else True))
        asking = chosen[kinds == kind]
        found = pool[nearest(points[pool], points[asking], _WITNESSES)[1]] if len(pool) else None
        for at, row in enumerate(asking):
            beside = () if found is None else tuple(map(show, found[at]))
            examples.append(Example(show(row), chance[row], beside, as_text(suggested[row])))
    return sorted(examples, key=lambda example: -example.value)


def duplicates(show: Showcase, first: Array, conflicts: Array, points: Any) -> list[Example]:
    """Those whose labels conflict come first."""
    agreeing = np.setdiff1d(np.flatnonzero(first >= 0), conflicts)
    return [
        Example(show(row), _distance(points[[row]] - points[[first[row]]]), (show(first[row]),))
        for row in np.r_[conflicts, agreeing][:_MOST_OTHERS]
    ]


def _distance(gap: Any) -> float:
    return float(row_norms(gap)[0])


def leaks(show: Showcase, table: pd.DataFrame, n_rows: int) -> list[Example]:
    """The nearest first."""
    lines = table.sort_values("distance", kind="stable").head(_MOST_OTHERS).itertuples()
    return [Example(show(n_rows + x.test_row), x.distance, (show(x.row),)) for x in lines]


def highest(show: Showcase, values: Array, above: float) -> list[Example]:
    """The rows with the highest values."""
    chosen = top_rows(values, min(_MOST_OTHERS, int((values > above).sum())))
    return [Example(show(row), values[row]) for row in chosen]
