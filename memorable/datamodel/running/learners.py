"""Retraining the wrapped estimator on one subset, and reading its outputs."""

import dataclasses
from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import torch
from torch import Tensor

from memorable.datamodel.arguments import Problem, Queries
from memorable.datamodel.scoring import Score
from memorable.datamodel.subsets import exposed_groups
from memorable.datamodel.units import Units
from memorable.devices import Array, move, to_numpy
from memorable.estimators.base import MemorableModel
from memorable.estimators.pipelines import is_sampler, last_step, leading_steps
from memorable.estimators.unwrap import Subject
from memorable.fit import Fit, NotStackableError, Stack, StackPlan
from memorable.fit.effects import Effects
from memorable.fit.influence import Centre
from memorable.fit.outputs import QueryOutput
from memorable.memory import chunks
from memorable.rows import Rows, join_rows

# A latent this many times the size of the targets and of the full model's latents has diverged.
_DIVERGED = 1e4


def can_freeze(estimator: Any) -> bool:
    """Whether this is one of our families, behind transformers that keep every row."""
    resamples = any(is_sampler(step) for step in leading_steps(estimator))
    return not resamples and isinstance(last_step(estimator), MemorableModel)


@dataclasses.dataclass(frozen=True)
class Task:
    """What is retrained, and what is recorded of it."""

    #: The user's estimator, and its clone that was fitted on all rows.
    estimator: Any
    fitted: Any
    problem: Problem
    queries: Queries
    output: str
    inclusion_prob: float
    #: If there is one, its score is recorded in place of the outputs.
    scorer: Any

    @property
    def targets(self) -> str:
        """An output whose measure holds all that is needed of the queries' targets."""
        return self.output if self.scorer is None else "loss"


class Learner(ABC):
    """What the engines need of the wrapped estimator. It is sent to workers, so it pickles."""

    #: Whether outputs may differ between runs on one subset.
    stochastic = True
    #: Whether its models are ``Fit`` values whose effects can be averaged into a guide.
    averages_effects = False
    #: Whether it has a ``centre``, and whether ``engine="auto"`` asks for its ``stack``.
    has_centre = stacks = False
    #: The weight of each training row, and its position in ``classes_`` for a classifier.
    weight: Array
    codes: Array | None
    units: Units
    inclusion_prob: float
    measure: QueryOutput
    score: Score | None = None
    #: The outputs of the model fitted on all rows, ``(recorded rows, outputs per row)``.
    full_outputs: Array
    largest_latent: float

    @abstractmethod
    def run(self, mask: Array, seed: int) -> Array:
        """Train on the base set and the candidate rows in ``mask``; the ``(columns,)`` outputs."""

    @abstractmethod
    def refit(self, mask: Array, seed: int) -> Fit:
        """The model that ``run`` reads, for a learner that ``averages_effects``."""

    @abstractmethod
    def outputs_of(self, fit: Fit) -> Array:
        """What ``run`` gives for one of those fits."""

    @property
    @abstractmethod
    def recorded(self) -> Rows:
        """The recorded rows, as those fits take them."""

    @abstractmethod
    def centre(self) -> Centre:
        """Fit at the centre, for the one-fit weights of the recorded rows."""

    @property
    def has_guide(self) -> bool:
        """Whether a formula gives effects on what is recorded."""
        follows = self.score is None or self.score.mix is not None
        return follows and (self.averages_effects or self.has_centre)

    @property
    def live(self) -> Array:
        """Which units have any weight."""
        return self.units.having(self.weight > 0)

    @property
    def exposed(self) -> dict[int, Array]:
        """For each class with no row in the base set, the units that hold its rows."""
        rows = exposed_groups(self.weight, self.codes, self.units.rows)
        return {code: np.unique(self.units.members[each]) for code, each in rows.items()}

    def mask_of(self, fit: Fit) -> Array:
        """The ``live`` units that one of those fits was trained on."""
        return self.units.having(fit.weight > 0)

    def effects(self, fit: Fit, n_queries: int, dampings: tuple[int, ...], *, own: bool) -> Effects:
        """What each unit does at that fit: to the first recorded outputs, and to itself."""
        queries = self.recorded[: n_queries if self.score is None else None]
        measure = dataclasses.replace(self.measure, target=self.measure.target[: queries.shape[0]])
        found = fit.effects_by_damping(queries, measure, self.units.rows, dampings, own=own)
        effects = self.units.total(found.on_queries, 2)
        if self.score is not None:
            latent = fit.latent(queries)
            scores = [self._on_score(each, latent, slice(None)) for each in effects]
            effects = np.stack(scores)[:, None, :, None]
        return Effects(effects, found.own)

    def centre_effects(self, centre: Centre, n_asked: int) -> Array:
        """What each unit does at the centre to the first columns, ``(n_asked, N)``."""
        width = self.measure.target.shape[1] if self.measure.name == "latent" else 1
        weights = np.zeros((n_asked, len(self.units)))
        n_queries = n_asked // width if self.score is None else len(self.measure.target)
        # Each call is a pass over the candidates, so these chunks are larger than usual.
        for rows in chunks(n_queries, len(self.units.rows) * width // 4):
            part = self.units.total(centre.effects(rows), 1)
            if self.score is None:
                by_column = np.moveaxis(part, 1, -1).reshape(-1, len(self.units))
                weights[rows.start * width : rows.stop * width] = by_column
            else:
                weights += self._on_score(part, centre.latent[rows], rows)
        return weights

    def _on_score(self, effects: Array, latent: Tensor, queries: slice) -> Array:
        assert self.score is not None
        q = self.inclusion_prob
        return self.score.contract(effects, latent, queries, q * (1 - q))

    def stack(self) -> Stack:
        """A trainer for many subsets at once."""
        raise NotStackableError(
            "only this package's estimators stack, and scikit-learn's ridge and logistic "
            "regression once they converge; both need freeze=True"
        )

    def outputs(self, latent: Tensor) -> Array:
        """``(..., recorded rows, C)`` latents as ``(..., columns)`` outputs; NaN if diverged."""
        if self.score is None:
            outputs = to_numpy(move(self.measure, latent.device)(latent).flatten(-2))
        else:
            outputs = self.score.of_latents(latent)
        diverged = to_numpy(latent.abs().amax((-2, -1)) > self.largest_latent)
        return np.where(diverged[..., None], np.nan, outputs) if diverged.any() else outputs

    def _note_full_fit(self, task: Task, latent: Tensor, targets: Array) -> None:
        if not latent.isfinite().all():
            raise ValueError("The model fitted on all rows gives outputs that are not finite.")
        self.units, self.inclusion_prob = task.problem.units, task.inclusion_prob
        self.largest_latent = _DIVERGED * max(1, float(latent.abs().max()), np.abs(targets).max())
        self.measure = dataclasses.replace(self.measure, name=task.output)
        if task.scorer is None:
            self.full_outputs = self.outputs(latent).reshape(len(latent), -1)
        else:
            X, y = task.queries.blocks[0]
            self.score = Score.of(task.scorer, task.fitted, X, y, self.measure, latent)
            self.full_outputs = np.full((1, 1), self.score.of_model(task.fitted))


class FrozenLearner(Learner):
    """One of our families, with its tuned quantities and any transformers held fixed."""

    def __init__(self, task: Task, subject: Subject, device: torch.device) -> None:
        fit, blocks = subject.fit, []
        for (X, y), at in zip(task.queries.blocks, task.queries.positions, strict=True):
            # A step may treat its training rows specially. Otherwise they are ready as they are.
            blocks.append((subject.rows(X) if at is None or subject.steps else fit.rows[at], y))
        self.stochastic, self.weight, self.codes = (
            fit.trainer.stochastic,
            fit.weight,
            fit.data.codes,
        )
        self.averages_effects, self.has_centre = fit.trainer.averages_effects, fit.has_scores
        measures = [QueryOutput.of(fit, X, y, task.targets) for X, y in blocks]
        target = torch.cat([each.target.cpu() for each in measures])
        self.measure = dataclasses.replace(measures[0], target=target)
        rows = join_rows([X for X, _ in blocks])
        self.plan = StackPlan(fit, task.problem.candidates, task.inclusion_prob, rows, device)
        self._note_full_fit(task, fit.latent(rows), fit.data.target)
        #: Only for a scorer that needs more than latents.
        self._subject = subject if self.score is not None and not self.score.exact else None
        self.stacks = self._subject is None and fit.has_scores and fit.trainer.stacks

    @property
    def recorded(self) -> Rows:
        return self.plan.queries

    def run(self, mask: Array, seed: int) -> Array:
        return self.outputs_of(self.refit(mask, seed))

    def refit(self, mask: Array, seed: int) -> Fit:
        return self.plan.fit.refit(self.plan.weights(mask), seed)

    def outputs_of(self, fit: Fit) -> Array:
        if self._subject is None or self.score is None:
            return self.outputs(fit.latent(self.recorded))
        return np.array([self.score.of_model(self._subject.as_estimator(fit))])

    def stack(self) -> Stack:
        if self._subject is not None:
            raise NotStackableError("scoring needs more of a model than its latent at the queries")
        return self.plan.fit.trainer.stack(self.plan)

    def centre(self) -> Centre:
        plan = self.plan
        return Centre(plan.centre, plan.queries, self.measure, plan.candidates, plan.inclusion_prob)
