"""Retraining the wrapped estimator on one subset, and reading its outputs."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from memorable.datamodel.arguments import Problem, Queries
from memorable.datamodel.scoring import Score
from memorable.datamodel.subsets import exposed_groups
from memorable.devices import Array, move, to_numpy
from memorable.estimators.foreign.cloned import CloneFit
from memorable.fit import Fit, NotStackableError, Stack, StackPlan, Stacks
from memorable.fit.outputs import QueryOutput
from memorable.rows import Rows, join_rows

# A latent this many times the size of the targets and of the full model's latents has diverged.
_DIVERGED = 1e4


@dataclass(frozen=True)
class Task:
    """What is retrained, and what is recorded of it."""

    #: The clone of the user's estimator that was fitted on all rows.
    fitted: Any
    problem: Problem
    queries: Queries
    output: str
    inclusion_prob: float
    #: If there is one, its score is recorded in place of the outputs.
    scorer: Any
    device: torch.device


class Learner:
    """What the engines need of the wrapped estimator. It is sent to workers, so it pickles."""

    #: Whether outputs may differ between runs on one subset.
    stochastic: bool
    #: The outputs of the model fitted on all rows, ``(recorded rows, outputs per row)``.
    full_outputs: Array

    def __init__(
        self, task: Task, fit: Fit, blocks: list[Rows], as_estimator: Callable[[Fit], Any]
    ) -> None:
        """``fit`` is of all the rows, and ``blocks`` are the recorded rows as it takes them."""
        self.units, self.stochastic = task.problem.units, fit.trainer.stochastic
        rows, needed = join_rows(blocks), task.output if task.scorer is None else "loss"
        self.plan = StackPlan(fit, self.units.rows, task.inclusion_prob, rows, task.device)
        labelled = zip(blocks, task.queries.blocks, strict=True)
        measures = [QueryOutput.of(fit, X, y, needed) for X, (_, y) in labelled]
        target = torch.cat([each.target.cpu() for each in measures])
        self.measure = QueryOutput(task.output, fit.judged_by, target)
        if task.output != "loss":
            self.measure = replace(self.measure, likelihood=fit.likelihood)
        latent = fit.latent(rows)
        if latent.shape != target.shape:
            raise ValueError(
                f"{fit.description} gives {latent.shape[1]} outputs for a row, where the targets "
                f"call for {target.shape[1]}."
            )
        if not latent.isfinite().all():
            raise ValueError("The model fitted on all rows gives outputs that are not finite.")
        self._largest = _DIVERGED * max(1, float(latent.abs().max()), np.abs(fit.data.target).max())
        self.score: Score | None = None
        self.full_outputs = self.outputs(latent).reshape(len(latent), -1)
        if task.scorer is not None:
            X, y = task.queries.blocks[0]
            self.score = Score.of(task.scorer, task.fitted, X, y, self.measure, latent)
            self.full_outputs = np.full((1, 1), self.score.of_model(task.fitted))
        #: Only for a scorer that needs more than latents.
        self._as_estimator = None if self.score is None or self.score.exact else as_estimator

    def __getstate__(self) -> dict[str, Any]:
        """Workers fit clones, so they do without the model of all rows, which may be large."""
        if not isinstance(fit := self.plan.fit, CloneFit):
            return vars(self)
        bare = replace(fit, trainer=replace(fit.trainer, readout=fit.readout), model=None)
        return vars(self) | {"plan": replace(self.plan, fit=bare)}

    @property
    def live(self) -> Array:
        """Which units have any weight."""
        return self.units_of(self.plan.fit)

    @property
    def exposed(self) -> dict[int, Array]:
        """For each class with no row in the base set, the units that hold its rows."""
        rows = exposed_groups(self.plan.fit.weight, self.plan.fit.data.codes, self.units.rows)
        return {code: np.unique(self.units.members[each]) for code, each in rows.items()}

    @property
    def stacks(self) -> bool:
        """Whether ``engine="auto"`` asks for its ``stack``."""
        trainer = self.plan.fit.trainer
        return self._as_estimator is None and isinstance(trainer, Stacks) and trainer.stacks

    def units_of(self, fit: Fit) -> Array:
        """The units that a fit learned from."""
        return self.units.having(fit.weight > 0)

    def refit(self, mask: Array, seed: int) -> Fit:
        """Train on the base set and the candidate rows in ``mask``."""
        return self.plan.fit.refit(self.plan.weights(mask), seed)

    def stack(self) -> Stack:
        """A trainer for many subsets at once."""
        if not isinstance(trainer := self.plan.fit.trainer, Stacks):
            raise NotStackableError(
                "only this package's estimators stack, and scikit-learn's ridge and logistic "
                "regression once they converge; both need freeze=True"
            )
        if self._as_estimator is not None:
            raise NotStackableError("scoring needs more of a model than its latent at the queries")
        return trainer.stack(self.plan)

    def outputs_of(self, fit: Fit) -> Array:
        """What is recorded of a fit, ``(columns,)``."""
        if self._as_estimator is None or self.score is None:
            return self.outputs(fit.latent(self.plan.queries))
        return np.array([self.score.of_model(self._as_estimator(fit))])

    def outputs(self, latent: Tensor) -> Array:
        """``(..., recorded rows, C)`` latents as ``(..., columns)`` outputs; NaN if diverged."""
        if self.score is None:
            outputs = to_numpy(move(self.measure, latent.device)(latent).flatten(-2))
        else:
            outputs = self.score.of_latents(latent)
        diverged = to_numpy(latent.abs().amax((-2, -1)) > self._largest)
        return np.where(diverged[..., None], np.nan, outputs) if diverged.any() else outputs

    def by_column(self, effects: Array, latent: Tensor, queries: slice) -> Array:
        """Effects ``(m, candidate rows, W)`` on some queries, as those of units on columns.

        The result is ``(m W, N)``; or, ``(1, N)``, these queries' share of the effects on a score.
        """
        effects, q = self.units.total(effects, 1), self.plan.inclusion_prob
        if self.score is None:
            return np.moveaxis(effects, 1, -1).reshape(-1, len(self.units))
        return self.score.contract(effects, latent, queries, q * (1 - q))[None]

    def n_guided(self, n_asked: int) -> int:
        """The first recorded rows, on which a guide must give effects for so many columns."""
        width = self.full_outputs.shape[1]
        return n_asked // width if self.score is None else len(self.measure.target)
