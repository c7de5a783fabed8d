"""Any classifier or regressor as a ``Fit``: it predicts, and is retrained by fitting a clone."""

import warnings
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Self, cast

import numpy as np
import torch
from sklearn.pipeline import Pipeline
from sklearn.utils import _safe_indexing
from torch import Tensor

from memorable.codec import stored
from memorable.devices import CPU, Array, to_numpy, to_tensor
from memorable.estimators.base import scoring_on_demand
from memorable.estimators.foreign.halves import Halves, check_fidelity
from memorable.estimators.foreign.losses import loss_of
from memorable.estimators.foreign.readout import Readout, ask
from memorable.estimators.pipelines import take_apart, transform
from memorable.estimators.refit import Params, check_retrainable, check_starts_afresh, refit
from memorable.exceptions import UnreliableScoresWarning
from memorable.fit import CRITERIA, HasEffects, HasPosterior, HasScores, Trainer
from memorable.fit.baseline import baseline
from memorable.fit.effects import Effects, HasOpinions, own_change
from memorable.fit.outputs import QueryOutput
from memorable.likelihoods import EachLabel, Likelihood
from memorable.memory import chunks
from memorable.posterior.formulas import trace
from memorable.rows import count_rows
from memorable.validation import check_option


@stored("foreign.table")
@dataclass(frozen=True)
class Table:
    """Rows as the user holds them: an array, a DataFrame, a list of texts."""

    values: Any
    #: The rows that come after these. They may be of another type, so the two are not joined.
    rest: "Table | None" = None

    @classmethod
    def joined(cls, parts: list[Any]) -> "Table":
        """One table after another. Its rows can then be taken only in ascending order."""
        return cls(parts[0], cls.joined(parts[1:]) if parts[1:] else None)

    def join(self, others: Sequence["Table"]) -> "Table":
        """These rows, and then those."""
        return Table.joined([part for table in (self, *others) for part in table.parts])

    @property
    def parts(self) -> list[Any]:
        """The tables, as the user's estimator takes them."""
        return [self.values, *(self.rest.parts if self.rest else [])]

    @property
    def shape(self) -> tuple[int, ...]:
        """The number of rows comes first."""
        return sum(map(count_rows, self.parts)), *getattr(self.values, "shape", ())[1:]

    def __getitem__(self, rows: slice | Array) -> "Table":
        positions, taken = np.arange(self.shape[0])[rows], []
        for part in self.parts:
            size = count_rows(part)
            if (positions < size).any():
                taken.append(_safe_indexing(part, positions[positions < size]))
            positions = positions[positions >= size] - size
        return Table.joined(taken or [_safe_indexing(self.values, slice(0))])


@stored("foreign.clone_trainer")
@dataclass(frozen=True, eq=False)
class CloneTrainer(Trainer):
    """Fits a clone on the rows that have weight. Class weights are left to the clone."""

    #: Unfitted.
    template: Any
    #: What the model is, and why it has no formula, for messages.
    description: str
    #: One rule that reads every fit. By default each fit chooses its own.
    readout: Readout | None = None
    #: The other arguments of ``fit``.
    params: Params | None = None
    #: The labels or targets as the user holds them, since a model may need their type or shape.
    y: Any = None
    #: Whether ``template`` is known to hold no trained weights.
    untrained: bool = False
    #: The refits behind a fit's effects, and what decides their rows and seeds.
    n_subsets: int = 16
    seed: int = 0
    #: If a step in front chooses features: all the steps, unfitted, and the rows before them.
    front: tuple[list[Any], Any] | None = None

    stochastic = adopts = True

    def train(self, weight: Array, seed: int | None = None, near: Any = None) -> "CloneFit":
        if not self.untrained:
            check_starts_afresh(self.template)
        data = self.data
        # Rows that the first fit had at weight 0 stay so, since a step before the model sees them.
        rows = np.flatnonzero((weight > 0) | (data.weight == 0))
        given = None if (weight[rows] == 1).all() else weight
        X, y = data.X.values, data.y if self.y is None else self.y
        with scoring_on_demand():
            model = refit(self.template, X, y, given, seed, rows=rows, params=self.params)
        return self.fit_of(model, weight, rows)

    def fit_of(self, model: Any, weight: Array, rows: Array) -> "CloneFit":
        """A model that was given these rows, as a fit."""
        return CloneFit(self, weight, model, rows)


@stored("foreign.clone_fit")
@dataclass(frozen=True, eq=False)
class CloneFit(HasScores, HasEffects):
    """Its scores come from its predictions for its own rows, and its effects from some refits."""

    trainer: CloneTrainer
    model: Any
    #: The positions of the rows that ``model.fit`` was given.
    given: Array

    retrains: ClassVar[bool] = True

    @cached_property
    def halves(self) -> Halves:
        """They are trained when an effect is first asked for."""
        check_retrainable(self.trainer.template)
        baseline(self)  # which warns if refits are not this model's training
        return Halves.of(self, self.trainer.n_subsets, self.trainer.seed)

    @cached_property
    def fidelity(self) -> float:
        """The LDS of its effects on other refits."""
        trainer = self.trainer
        return check_fidelity(
            self, self.halves, trainer.n_subsets, trainer.seed, self._with_steps()
        )

    def _with_steps(self) -> "CloneFit":
        """The same fit, as one whose refits train the steps in front of it too."""
        if self.trainer.front is None:
            return self
        (steps, X), own = self.trainer.front, self.trainer
        template = Pipeline(
            [*((f"step{at}", x) for at, x in enumerate(steps)), ("last", own.template)]
        )
        params = {f"last__{name}": value for name, value in (own.params or {}).items()}
        data = replace(own.data, X=Table(X))
        trainer = replace(own, data=data, template=template, params=params, readout=self.readout)
        return replace(self, trainer=trainer)

    def effects(self, X: Any, along: Tensor | None = None) -> Tensor:
        return to_tensor(
            self.halves.effects(self, X, None if along is None else to_numpy(along)), CPU
        )

    def origin(self) -> dict[str, Any]:
        return (
            {"method": "retraining", "fidelity": self.fidelity}
            if self.retrains
            else super().origin()
        )

    def warn_if_doubtful(self) -> None:
        self.origin()  # the check warns

    @property
    def description(self) -> str:
        return self.trainer.description

    @cached_property
    def readout(self) -> Readout:
        """How the model's outputs are read as latents."""
        return self.trainer.readout or Readout.of(
            self.model, [self.data.X.values], multi_label=isinstance(self.likelihood, EachLabel)
        )

    @property
    def judged_by(self) -> Likelihood:
        return loss_of(self.trainer.template) if self.likelihood.quadratic else self.likelihood

    def refit(self, weight: Array, seed: int | None = None) -> Self:
        return cast(Self, replace(self.trainer, readout=self.readout).train(weight, seed, self))

    @property
    def methods(self) -> tuple[str, ...]:
        return tuple(
            each for each in super().methods if each == "latent" or hasattr(self.model, each)
        )

    @property
    def criteria(self) -> tuple[str, ...]:
        if not self.likelihood.classifies:
            return ("residual",)
        scores = {"predict_proba", "decision_function"} & set(self.methods)
        return ("residual", "lambda") if scores else ()

    def rows_between(self, X: Any) -> Table | None:
        """Each column in an order of its own."""
        values, rng = X.values, np.random.default_rng(0)
        if isinstance(values, np.ndarray) and values.ndim == 2:
            return Table(rng.permuted(values, axis=0))
        if not (hasattr(values, "iloc") and values.ndim == 2):
            return None
        mixed = values.copy()
        for at in range(values.shape[1]):
            mixed.isetitem(at, values.iloc[rng.permutation(len(values)), at].array)
        return Table(mixed)

    def latent(self, X: Any) -> Tensor:
        return to_tensor(self.readout(self.model, X.parts), CPU)

    def predict(self, X: Any, method: str) -> Array:
        if method == "latent":
            return self.likelihood.respond(self.latent(X), method, self.data.classes)
        return ask(self.model, method, X.values)

    def memorability(self, criterion: str) -> Array:
        check_option("criterion", criterion, CRITERIA)
        if criterion not in self.criteria:
            raise ValueError(
                f"The criterion {criterion!r} works for {HasPosterior.wanted[1]}. For "
                f"{self.trainer.description}, use one of {list(self.criteria)}, or give "
                "memory_damage scores of your own."
            )
        latent, target = self.latent(self.rows), to_tensor(self.data.target, CPU)
        values = to_numpy(self._criterion(criterion, latent, target))
        if np.ptp(values) <= 1e-9 * (1 if self.likelihood.classifies else float(target.std())):
            warnings.warn(
                f"The criterion {criterion!r} is the same for every row, so it ranks nothing: "
                f"{self.trainer.description} reproduces the rows that it was fitted on.",
                UnreliableScoresWarning,
                stacklevel=3,
            )
        return values

    def _criterion(self, name: str, latent: Tensor, target: Tensor) -> Tensor:
        if name == "lambda":
            return trace(self.likelihood.curvature(latent))
        norm: Tensor = torch.linalg.vector_norm(self.likelihood.residual(latent, target), dim=1)
        return norm


class ReadFit(CloneFit, HasOpinions):
    """A clone with a formula. Rows that it was given are taken out, and the others are put in."""

    retrains = False

    @property
    @abstractmethod
    def follows_rows(self) -> bool | None:
        """Whether the formula gives the model from its rows; ``None`` if that cannot be told."""

    @abstractmethod
    def own_effects(self) -> Array:
        """Each row's effect on its own latent, ``(n, C)``."""

    @property
    def criteria(self) -> tuple[str, ...]:
        return (*super().criteria, "loo_loss")

    def seen_rows(self) -> tuple[Any, Array]:
        """All the rows as the last step sees them, and the weights that they have or would have."""
        data, steps = self.data, take_apart(self.model)[0]
        try:
            return transform(steps, data.X.values), data.weight
        except ValueError:  # say, a category that only the absent rows have: those get no effect
            inside = np.isin(np.arange(len(data.weight)), self.given)
            stand_ins = np.where(inside, np.arange(len(inside)), self.given[0])
            return transform(steps, data.X[stand_ins].values), data.weight * inside

    def opinions(
        self, X: Any, measure: QueryOutput, candidates: Array, wanted: tuple[int, ...], *, own: bool
    ) -> Effects:
        along, width = measure.gradient(self.latent(X)), measure.target.shape[1]
        found = np.empty(
            (1, X.shape[0], len(candidates), width if along is None else 1), np.float32
        )
        for part in chunks(X.shape[0], len(self.weight) * width // 4):
            effects = self.effects(X[part], None if along is None else along[part])
            found[0, part] = to_numpy(effects)[:, candidates]
        if not own:
            return Effects(found, None)
        theirs = replace(measure, target=to_tensor(self.data.target[candidates], CPU))
        shift = to_tensor(self.own_effects()[candidates], CPU)
        inside = to_tensor(self.weight[candidates] > 0, CPU, None)
        moved = own_change(theirs, self.latent(self.data.X[candidates]), shift, inside)
        return Effects(found, to_numpy(moved)[None])

    def _criterion(self, name: str, latent: Tensor, target: Tensor) -> Tensor:
        if name != "loo_loss":
            return super()._criterion(name, latent, target)
        without = latent - to_tensor(self.own_effects(), CPU)
        return self.likelihood.loss(without, target) - self.likelihood.loss(latent, target)
