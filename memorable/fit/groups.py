"""The user's labels that sort the training rows into groups."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from memorable.devices import Array
from memorable.exceptions import name_rows
from memorable.rows import in_row_order
from memorable.validation import check_flag


@dataclass(frozen=True, eq=False)
class Groups:
    """G groups, in the order of ``numpy.unique``."""

    #: ``(G,)``
    labels: Array
    #: ``(n,)``: the position in ``labels`` of each row's group.
    codes: Array

    @classmethod
    def read(cls, groups: Any, n_rows: int, index: Any) -> "Groups":
        """Check one label for each row. ``index`` is that of the rows, if they have one."""
        import pandas as pd

        groups = in_row_order(groups, index, "groups")
        # NumPy would turn a NaN in a list of strings into the label "nan".
        given = np.asarray(groups, dtype=object if isinstance(groups, list | tuple) else None)
        if given.shape not in ((n_rows,), (n_rows, 1)):
            raise ValueError(
                f"groups must hold one label for each of the {n_rows:,} training rows; got shape "
                f"{given.shape}."
            )
        if (missing := pd.isna(given.ravel())).any():
            raise ValueError(
                f"groups is missing (None or NaN) for {name_rows(missing)}. Give those rows a "
                "label: one for them all, or one each."
            )
        codes, distinct = pd.factorize(given.ravel())  # far quicker than sorting every string
        try:
            labels, order = np.unique(distinct, return_inverse=True)
        except TypeError as error:
            raise ValueError(f"groups mixes labels that cannot be sorted: {error}.") from error
        return cls(labels, order[codes])

    def __len__(self) -> int:
        return len(self.labels)

    def among(self, rows: Array) -> "Groups":
        """The same groups, of these rows only. Some may be left empty."""
        return Groups(self.labels, self.codes[rows])

    def totals(self, values: Array) -> Array:
        """The sum ``(G,)`` of one value for each row."""
        return np.bincount(self.codes, values, len(self))

    @cached_property
    def sizes(self) -> Array:
        """The rows in each group, ``(G,)``."""
        return np.bincount(self.codes, minlength=len(self))

    def rows(self, groups: int | slice) -> Array:
        """The rows of one group, or of a run of groups one after another."""
        run = groups if isinstance(groups, slice) else slice(groups, groups + 1)
        order, starts = self._sorted
        return order[starts[run.start] : starts[run.stop]]

    def of_size(self, size: int) -> Array:
        """The rows ``(g, size)`` of the groups that have exactly so many."""
        order, starts = self._sorted
        return np.asarray(order[starts[:-1][self.sizes == size, None] + np.arange(size)])

    def name(self, chosen: Array, most: int = 10) -> str:
        """The groups where the mask ``chosen`` holds, as text for a message."""
        labels = self.labels[chosen]
        shown = labels[:most].astype(str) if labels.dtype.kind in "mM" else labels[:most]
        more = f" and {len(labels) - most} more" if len(labels) > most else ""
        return f"{'group' if len(labels) == 1 else 'groups'} {shown.tolist()}{more}"

    @cached_property
    def _sorted(self) -> tuple[Array, Array]:
        return np.argsort(self.codes, kind="stable"), np.r_[0, self.sizes.cumsum()]


def check_refine(refine: Any, groups: Any) -> None:
    """Check ``refine`` where it serves only groups."""
    check_flag("refine", refine)
    if refine and groups is None:
        raise ValueError("refine=True needs groups. For single rows, give each a label of its own.")
