"""Retraining the wrapped estimator on one subset, and reading its outputs."""

import dataclasses
from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import torch
from sklearn.base import clone, is_classifier
from torch import Tensor

from memorable.datamodel.arguments import Problem, Queries
from memorable.devices import CPU, Array, move, to_numpy, to_tensor
from memorable.estimators.base import MemorableModel
from memorable.estimators.clones import fit_clone
from memorable.estimators.foreign.readout import Readout
from memorable.estimators.pipelines import is_sampler, last_step, leading_steps
from memorable.estimators.unwrap import unwrap
from memorable.fit import Fit, NotStackableError, Stack, StackPlan
from memorable.fit.effects import Effects
from memorable.fit.influence import Centre
from memorable.fit.outputs import QueryOutput
from memorable.likelihoods import Gaussian, Likelihood, categorical
from memorable.rows import Rows, count_rows, join_rows
from memorable.validation import encode_labels

# A latent this many times the size of the targets and of the full model's latents has diverged.
_DIVERGED = 1e4


def can_freeze(estimator: Any) -> bool:
    """Whether this is one of our families, behind transformers that keep every row."""
    resamples = any(is_sampler(step) for step in leading_steps(estimator))
    return not resamples and isinstance(last_step(estimator), MemorableModel)


class Learner(ABC):
    """What the engines need of the wrapped estimator. It is sent to workers, so it pickles."""

    #: Whether outputs may differ between runs on one subset.
    stochastic = True
    #: Whether its models are ``Fit`` values whose effects can be averaged into a guide.
    averages_effects = False
    #: The weight of each training row, and its position in ``classes_`` for a classifier.
    weight: Array
    codes: Array | None
    candidates: Array
    measure: QueryOutput
    #: The outputs of the model fitted on all rows, ``(recorded rows, outputs per row)``.
    full_outputs: Array
    largest_latent: float

    @abstractmethod
    def latent(self, mask: Array, seed: int) -> Tensor:
        """Train on the base set and the candidates in ``mask``; ``(recorded rows, C)``."""

    def refit(self, mask: Array, seed: int) -> Fit:
        """The model that ``latent`` reads, for a learner whose models are ``Fit`` values."""
        raise NotImplementedError

    @property
    def recorded(self) -> Rows:
        """The recorded rows, as those fits take them."""
        raise NotImplementedError

    @property
    def live(self) -> Array:
        """Which candidates have any weight."""
        return np.asarray(self.weight[self.candidates] > 0)

    def mask_of(self, fit: Fit) -> Array:
        """The ``live`` candidates that one of those fits was trained on."""
        return np.asarray(fit.weight[self.candidates] > 0)

    def outputs_of(self, fit: Fit) -> Array:
        """Its ``outputs``."""
        return self.outputs(fit.latent(self.recorded))

    def effects(self, fit: Fit, n_queries: int, dampings: tuple[int, ...], *, own: bool) -> Effects:
        """What each candidate does at that fit: to the first recorded rows, and to itself."""
        measure = dataclasses.replace(self.measure, target=self.measure.target[:n_queries])
        queries = self.recorded[:n_queries]
        return fit.effects_by_damping(queries, measure, self.candidates, dampings, own=own)

    def stack(self) -> Stack:
        """A trainer for many subsets at once."""
        raise NotStackableError("only this package's estimators stack, and only with freeze=True")

    def outputs(self, latent: Tensor) -> Array:
        """``(..., recorded rows, C)`` latents as ``(..., columns)`` outputs; NaN if diverged."""
        outputs = to_numpy(move(self.measure, latent.device)(latent).flatten(-2))
        diverged = to_numpy(latent.abs().amax((-2, -1)) > self.largest_latent)
        return np.where(diverged[..., None], np.nan, outputs) if diverged.any() else outputs

    def _note_full_fit(self, latent: Tensor, targets: Array) -> None:
        if not latent.isfinite().all():
            raise ValueError("The model fitted on all rows gives outputs that are not finite.")
        self.largest_latent = _DIVERGED * max(1, float(latent.abs().max()), np.abs(targets).max())
        self.full_outputs = self.outputs(latent).reshape(len(latent), -1)


class FrozenLearner(Learner):
    """One of our families, with its tuned quantities and any transformers held fixed."""

    def __init__(
        self,
        fitted: Any,
        problem: Problem,
        queries: Queries,
        output: str,
        inclusion_prob: float,
        device: torch.device,
    ) -> None:
        subject = unwrap(fitted)
        fit, blocks = subject.fit, [(subject.rows(X), y) for X, y in queries.blocks]
        self.stochastic, self.candidates = fit.trainer.stochastic, problem.candidates
        self.weight, self.codes = fit.weight, fit.data.codes
        self.averages_effects = fit.trainer.averages_effects
        measures = [QueryOutput.of(fit, X, y, output) for X, y in blocks]
        target = torch.cat([each.target.cpu() for each in measures])
        self.measure = dataclasses.replace(measures[0], target=target)
        rows = join_rows([X for X, _ in blocks])
        self.plan = StackPlan(fit, self.candidates, inclusion_prob, rows, device)
        self._note_full_fit(fit.latent(rows), fit.data.target)

    @property
    def recorded(self) -> Rows:
        return self.plan.queries

    def latent(self, mask: Array, seed: int) -> Tensor:
        return self.refit(mask, seed).latent(self.plan.queries)

    def refit(self, mask: Array, seed: int) -> Fit:
        return self.plan.fit.refit(self.plan.weights(mask), seed)

    def stack(self) -> Stack:
        return self.plan.fit.trainer.stack(self.plan)

    def centre(self) -> Centre:
        """Fit at the centre, for the one-fit weights of the recorded rows."""
        plan = self.plan
        return Centre(plan.centre, plan.queries, self.measure, plan.candidates, plan.inclusion_prob)


class ClonedLearner(Learner):
    """Any estimator: a fresh clone is fitted on the subset's rows."""

    def __init__(self, fitted: Any, problem: Problem, queries: Queries, output: str) -> None:
        self.template, self.candidates = clone(fitted), problem.candidates
        self.problem, self.tables = problem, [X for X, _ in queries.blocks]
        n_rows = count_rows(problem.X)
        self.weight = np.ones(n_rows) if problem.sample_weight is None else problem.sample_weight
        self.readout = Readout.of(fitted, self.tables)
        latent = self.readout(fitted, self.tables)
        likelihood: Likelihood
        if is_classifier(fitted):
            classes = np.asarray(fitted.classes_)
            self.codes = encode_labels(problem.y, classes)
            likelihood = link = categorical(len(classes))
            labels = [fitted.predict(X) if y is None else y for X, y in queries.blocks]
            target = np.concatenate([link.encode(encode_labels(y, classes)) for y in labels])
        else:
            self.codes, likelihood, target = None, Gaussian(), np.zeros_like(latent)
            if output == "loss":
                values = [np.asarray(y, float).reshape(len(y), -1) for _, y in queries.blocks]
                target = np.concatenate(values)
        if target.shape != latent.shape:
            raise ValueError(
                f"{type(fitted).__name__}.{self.readout.method} gives {latent.shape[1]} columns, "
                f"where the targets call for {target.shape[1]}."
            )
        self.measure = QueryOutput(output, likelihood, to_tensor(target, CPU))
        targets = target if is_classifier(fitted) else np.asarray(problem.y, dtype=float)
        self._note_full_fit(to_tensor(latent, CPU), targets)

    def latent(self, mask: Array, seed: int) -> Tensor:
        # Rows of weight 0 always stay, as in the full fit, so that they have no effect.
        kept = np.ones(len(self.weight), dtype=bool)
        kept[self.candidates[~mask]] = False
        rows = np.flatnonzero(kept | (self.weight == 0))
        weight = None if self.problem.sample_weight is None else self.weight[rows]
        model = fit_clone(self.template, *self.problem.rows(rows), weight, seed)
        return to_tensor(self.readout(model, self.tables), CPU)
