"""Rows with their history: the form of a batch, of the memory, and of the two together."""

from dataclasses import dataclass

import numpy as np

from memorable.codec import stored
from memorable.devices import Array
from memorable.rows import Matrix, join_rows


@stored("stream.records")
@dataclass(frozen=True)
class Records:
    """Every field has one entry for each row."""

    X: Matrix
    #: Positions in ``classes_`` ``(n,)``, or a regressor's targets ``(n, C)``.
    y: Array
    #: As given, times any class weight. Always positive.
    sample_weight: Array
    #: The weight of all the rows that this one stands for.
    weight: Array
    #: ``(n, C)``: what training holds the row to. At first, ``y`` as the likelihood takes it.
    target: Array
    #: Among all the rows seen.
    position: Array
    #: Which call brought the row.
    batch: Array

    def __len__(self) -> int:
        return len(self.y)

    @property
    def codes(self) -> Array:
        """Each row's class. A regressor's rows are all in class 0."""
        return self.y if self.y.ndim == 1 else np.zeros(len(self), dtype=np.intp)

    def take(self, rows: Array) -> "Records":
        """A copy of the rows at these positions."""
        return Records(**{name: values[rows] for name, values in vars(self).items()})

    def then(self, later: "Records") -> "Records":
        """A copy of these rows, followed by the ``later`` ones."""
        fields = {name: join_rows([own, vars(later)[name]]) for name, own in vars(self).items()}
        return Records(**fields)
