"""A fitted tree ensemble as a ``Fit``. It has influence, with its splits held fixed."""

from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from torch import Tensor

from memorable.codec import stored
from memorable.devices import CPU, Array, to_numpy, to_tensor
from memorable.estimators.foreign.cloned import CloneTrainer, ReadFit
from memorable.estimators.pipelines import take_apart, transform
from memorable.families.trees import Ensemble, Rowset, read_ensemble
from memorable.rows import count_rows

# They are large, and quick to make again, so they are kept beside a fit and never saved with it.
_ENSEMBLES: "WeakKeyDictionary[TreeFit, Ensemble]" = WeakKeyDictionary()


@stored("foreign.tree_trainer")
@dataclass(frozen=True, eq=False)
class TreeTrainer(CloneTrainer):
    """Each refit grows new trees."""

    def fit_of(self, model: Any, weight: Array, rows: Array) -> "TreeFit":
        return TreeFit(self, weight, model, rows)


@stored("foreign.tree_fit")
@dataclass(frozen=True, eq=False)
class TreeFit(ReadFit):
    """The formula holds every split where it is."""

    @property
    def follows_rows(self) -> bool | None:
        return self.ensemble.follows_rows

    @property
    def ensemble(self) -> Ensemble:
        """The model's leaves, and what each row does to them."""
        if self not in _ENSEMBLES:
            _ENSEMBLES[self] = self._read()
        return _ENSEMBLES[self]

    def _read(self) -> Ensemble:
        data, readout, model = self.data, self.readout, take_apart(self.model)[1]
        codes = np.zeros(len(self.weight), dtype=np.intp) if data.codes is None else data.codes
        X, weight = self.seen_rows()
        rows = Rowset(X, data.target, codes, weight, self.given)
        return read_ensemble(
            model, rows, readout.log_floor if readout.method.endswith("proba") else None
        )

    def effects(self, X: Any, along: Tensor | None = None) -> Tensor:
        steps, found, done = take_apart(self.model)[0], [], 0
        for part in X.parts:
            directions = None if along is None else to_numpy(along[done : done + count_rows(part)])
            found.append(self.ensemble.effects(transform(steps, part), directions))
            done += count_rows(part)
        return to_tensor(found[0] if len(found) == 1 else np.concatenate(found), CPU)

    def total_effects(self, X: Any, along: Tensor) -> Array:
        rows = transform(take_apart(self.model)[0], X.values)
        return self.ensemble.total_effects(rows, to_numpy(along))

    def own_effects(self) -> Array:
        return self.ensemble.own_effects()
