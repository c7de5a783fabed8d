"""What every kind of tree ensemble answers."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from memorable.devices import Array


@dataclass(frozen=True)
class Rowset:
    """The rows to find effects for: those that an ensemble was fitted on, and maybe others."""

    #: As the ensemble's own ``predict`` takes them.
    X: Any
    #: ``(n, C)``, as the likelihoods take it.
    target: Array
    #: ``(n,)`` positions in ``classes_``; all 0 for a regressor.
    codes: Array
    #: ``(n,)``: the sample weight that each row has, or would have if it were put in.
    weight: Array
    #: The positions of the rows that ``fit`` was given, in its order.
    fitted: Array

    @property
    def inside(self) -> Array:
        """``(n,)``: whether ``fit`` was given each row."""
        return np.bincount(self.fitted, minlength=len(self.weight)) > 0


class Ensemble(ABC):
    """A fitted ensemble and its rows. An effect is the latent with a row minus without it.

    The latent is a regressor's prediction, or a classifier's logits. A row that was fitted is taken
    out, and any other is put in.
    """

    #: Whether the leaves hold the values that these rows give them. ``None`` if that cannot be
    #: told, because each tree saw some of the rows, and which is not public.
    follows_rows: bool | None

    @abstractmethod
    def effects(self, X: Any, directions: Array | None = None) -> Array:
        """Each row's effect on each query, ``(m, n, C)``.

        With ``directions`` ``(m, C)``, each query's effects are projected on its direction, and
        the result is ``(m, n, 1)``.
        """

    @abstractmethod
    def total_effects(self, X: Any, directions: Array) -> Array:
        """The sum ``(n,)`` of those over the queries, to first order, in one pass over the rows."""

    @abstractmethod
    def own_effects(self) -> Array:
        """Each row's effect on itself, ``(n, C)``."""


def scatter(values: Array, columns: Array, width: int) -> Any:
    """A sparse matrix in which each row holds its ``values`` at its ``columns``."""
    starts = np.arange(0, values.size + 1, values[0].size)
    return sparse.csr_array((values.ravel(), columns.ravel(), starts), (len(values), width))
