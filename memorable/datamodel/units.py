"""What a subset is made of: candidate rows, or whole groups of them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from memorable.devices import Array
from memorable.fit.groups import Groups


@dataclass(frozen=True)
class Units:
    """N units, each of which is in a subset or out of it as a whole."""

    #: Sorted positions of the candidate rows.
    rows: Array
    #: The group of each of those rows, unless each is a unit of its own.
    groups: Groups | None = None

    @classmethod
    def grouped(cls, rows: Array, groups: Groups) -> "Units":
        """The groups that the candidates make up, given those of all the training rows."""
        taken = groups.among(rows).sizes
        if (split := (taken > 0) & (taken < groups.sizes)).any():
            raise ValueError(
                f"candidates holds only some of the rows of {groups.name(split)}. A group goes "
                "in or out as a whole, so take all of its rows or none."
            )
        kept, codes = np.unique(groups.codes[rows], return_inverse=True)
        return cls(rows, Groups(groups.labels[kept], codes))

    def __len__(self) -> int:
        return len(self.rows if self.groups is None else self.groups)

    @property
    def members(self) -> Array:
        """The unit of each candidate row."""
        return np.arange(len(self.rows)) if self.groups is None else self.groups.codes

    def total(self, values: Array, axis: int) -> Array:
        """Sums over each unit, along an axis that has one entry for each candidate row."""
        if self.groups is None:
            return values
        n, moved = len(self.rows), np.moveaxis(values, axis, 0)
        pool: Any = sparse.csr_array((np.ones(n), (self.members, np.arange(n))), (len(self), n))
        sums: Array = pool @ moved.reshape(n, -1)
        return np.moveaxis(sums.reshape(-1, *moved.shape[1:]), 0, axis)

    def having(self, flags: Array) -> Array:
        """The units that hold a flagged training row."""
        return np.asarray(self.total(flags[self.rows], 0) > 0)
