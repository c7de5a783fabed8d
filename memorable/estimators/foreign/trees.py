"""A fitted tree ensemble as a ``Fit``. It has influence, with its splits held fixed."""

from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from torch import Tensor

from memorable.codec import stored
from memorable.devices import CPU, Array, to_numpy, to_tensor
from memorable.estimators.foreign.cloned import CloneFit, CloneTrainer
from memorable.estimators.pipelines import take_apart, transform
from memorable.families.trees import Ensemble, Rowset, read_ensemble
from memorable.fit.effects import Effects, HasOpinions, own_change
from memorable.fit.outputs import QueryOutput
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
class TreeFit(CloneFit, HasOpinions):
    """Rows that it was given are taken out, and the trainer's other rows are put in."""

    retrains = False

    @property
    def ensemble(self) -> Ensemble:
        """The model's leaves, and what each row does to them."""
        if self not in _ENSEMBLES:
            _ENSEMBLES[self] = self._read()
        return _ENSEMBLES[self]

    def _read(self) -> Ensemble:
        data, readout, (steps, model) = self.data, self.readout, take_apart(self.model)
        codes = np.zeros(len(self.weight), dtype=np.intp) if data.codes is None else data.codes
        rows = Rowset(None, data.target, codes, data.weight, self.given)
        try:
            rows = replace(rows, X=transform(steps, data.X.values))
        except ValueError:  # say, a category that only the absent rows have: those get no effect
            stand_ins = np.where(rows.inside, np.arange(len(codes)), self.given[0])
            X = transform(steps, data.X[stand_ins].values)
            rows = replace(rows, X=X, weight=data.weight * rows.inside)
        return read_ensemble(
            model, rows, readout.log_floor if readout.method.endswith("proba") else None
        )

    @property
    def criteria(self) -> tuple[str, ...]:
        return (*super().criteria, "loo_loss")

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

    def opinions(
        self, X: Any, measure: QueryOutput, candidates: Array, wanted: tuple[int, ...], *, own: bool
    ) -> Effects:
        found = to_numpy(self.effects(X, measure.gradient(self.latent(X))))[None][:, :, candidates]
        if not own:
            return Effects(found, None)
        theirs = replace(measure, target=to_tensor(self.data.target[candidates], CPU))
        shift = to_tensor(self.ensemble.own_effects()[candidates], CPU)
        inside = to_tensor(self.weight[candidates] > 0, CPU, None)
        moved = own_change(theirs, self.latent(self.data.X[candidates]), shift, inside)
        return Effects(found, to_numpy(moved)[None])

    def _criterion(self, name: str, latent: Tensor, target: Tensor) -> Tensor:
        if name != "loo_loss":
            return super()._criterion(name, latent, target)
        without = latent - to_tensor(self.ensemble.own_effects(), CPU)
        return self.likelihood.loss(without, target) - self.likelihood.loss(latent, target)
