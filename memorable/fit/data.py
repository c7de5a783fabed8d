"""The rows, targets and weights that a model is trained on."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from xxhash import xxh3_64

from memorable.codec import stored
from memorable.devices import Array
from memorable.memory import chunks


@stored("fit.data")
@dataclass(frozen=True)
class Data:
    """Validated training rows, on the host."""

    #: ``Rows``, of the kind that the family takes.
    X: Any
    #: ``(n, C)`` float64, as the likelihoods take it.
    target: Array
    #: ``(n,)`` float64, with class weights included. Rows of weight 0 are scored but not learned.
    weight: Array
    #: Positions in ``classes``; both are ``None`` for a regressor.
    codes: Array | None = None
    classes: Array | None = None
    #: The index of the DataFrame that was fitted, if any.
    index: Any = None
    #: The factor of each class in ``weight``, if there is one.
    class_weight: Array | None = None
    #: Of ``X``, if that is the caller's own array and so may change.
    checksum: int | None = None

    @property
    def y(self) -> Array:
        """The labels or targets, ``(n,)`` or ``(n, n_targets)``."""
        if self.classes is not None:
            return np.asarray(self.classes[self.codes])
        return self.target[:, 0] if self.target.shape[1] == 1 else self.target

    @property
    def sample_weight(self) -> Array:
        """``weight`` without the class weights; 0 for a class of weight 0."""
        if self.class_weight is None:
            return self.weight
        return np.asarray(
            self.weight / np.where(self.class_weight > 0, self.class_weight, 1)[self.codes]
        )

    def borrowed(self) -> "Data":
        """The same data, able to tell whether its owner has changed ``X`` since."""
        return replace(self, checksum=_checksum(self.X))

    def check_unchanged(self) -> None:
        """Refuse borrowed rows that are no longer those that were fitted."""
        if self.checksum is not None and self.checksum != _checksum(self.X):
            raise ValueError(
                "The training array was changed in place after fit. An array this large is not "
                "copied: leave it as it was, or fit on a copy."
            )


def _checksum(X: Array) -> int:
    X, digest = X.T if X.flags.f_contiguous else X, xxh3_64()
    for rows in chunks(*X.shape):
        digest.update(np.ascontiguousarray(X[rows]).data)
    return digest.intdigest()
