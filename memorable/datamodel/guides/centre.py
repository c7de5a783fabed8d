"""The guide of convex models: the influence in one fit that stands for an average subset."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from memorable.datamodel.guides.contract import Guide
from memorable.datamodel.learner import Learner
from memorable.datamodel.weights.equations import Equations, Guess
from memorable.datamodel.weights.mean_effects import MeanEffects
from memorable.datamodel.weights.tally import Estimate, Record
from memorable.devices import CPU, Array, move, to_numpy, to_tensor
from memorable.fit import HasPosterior, StackPlan, require
from memorable.fit.outputs import QueryOutput
from memorable.memory import chunks
from memorable.posterior.base import project
from memorable.posterior.formulas import centre_step, product
from memorable.rows import Rows


@dataclass(frozen=True)
class FormulaAtCentre(Guide):
    """For a fit with a posterior."""

    #: That fit and the recorded rows. It may only stand for the model that is retrained.
    plan: StackPlan
    #: Whether that model's latent is the fit's prediction, and not its latent.
    of_mean: bool = False

    n_fits = 1

    def estimate(
        self, learner: Learner, record: Record, averaged: MeanEffects | None
    ) -> tuple[Estimate, Array | None]:
        plan, columns, equations = self.plan, record.columns, Equations(record, learner.live)
        fit = require(plan.centre, HasPosterior)
        task = plan.queries, learner.measure, plan.candidates, plan.inclusion_prob
        centre, width = Centre(fit, *task, of_mean=self.of_mean), learner.full_outputs.shape[1]
        weights = np.zeros((columns.n_asked, len(learner.units)))
        # Each call is a pass over the candidates, so these chunks are larger than usual.
        for rows in chunks(learner.n_guided(columns.n_asked), len(plan.candidates) * width // 4):
            at = slice(rows.start * width, rows.stop * width) if learner.score is None else slice(1)
            weights[at] += learner.by_column(centre.effects(rows), centre.latent[rows], rows)
        extra, others = columns.own[columns.n_asked :], slice(columns.n_asked // width, None)
        own, predictions = np.zeros(len(extra)), np.zeros((len(equations.y), len(extra)))
        if len(extra):
            own = centre.own_effects(others, extra[::width]).ravel()
        if predictions.size:
            mixed = centre.mixed_effects(others, equations.design.x)
            predictions = np.moveaxis(mixed, 1, 0).reshape(predictions.shape)
        return equations.solve(Guess(weights, own, predictions)), weights


class Centre:
    """Each candidate's effect from weight 0 to its full weight, on the outputs of queries.

    ``fit`` has the candidates at ``inclusion_prob`` of their weight. The output is linearized
    there, since a datamodel is additive. An effect for which the formula is undefined is 0. With
    ``of_mean``, the measure takes a regressor's predictions in place of its latent.
    """

    def __init__(
        self,
        fit: HasPosterior,
        X: Rows,
        measure: QueryOutput,
        candidates: Array,
        inclusion_prob: float,
        *,
        of_mean: bool = False,
    ) -> None:
        scores, rows = fit.scores, to_tensor(candidates, CPU, None)
        held, pull = scores.held(rows) / inclusion_prob, scores.pull(rows) / inclusion_prob
        variance = scores.variance(rows)
        steps = centre_step(variance, held, pull, inclusion_prob).nan_to_num(0, 0, 0)
        self._steps, self._variance = move((steps, variance), fit.device)
        self._posterior, self._X, self._Z = fit.posterior, X, fit.rows[candidates]
        latent = fit.latent(X)
        #: What the measure takes, at the queries.
        self.latent = fit.likelihood.mean(latent) if of_mean else latent
        self._along = move(measure, fit.device).gradient(self.latent)
        if of_mean and not fit.likelihood.quadratic:
            slope = fit.likelihood.mean_slope(latent)[:, 0]
            self._along = slope if self._along is None else slope * self._along
        drift = project((fit.drift(X) + torch.zeros_like(latent))[:, None], self._along)
        self._drift, self._weight = to_numpy(drift), fit.weight[candidates, None] / inclusion_prob

    def effects(self, queries: slice) -> Array:
        """``(m, N, W)``, where W is C for the latent output and 1 for the others."""
        X, along = self._select(queries)
        found = to_numpy(self._posterior.effects(X, self._Z, self._steps, along))
        return found + self._weight * self._drift[queries] if self._drift.any() else found

    def mixed_effects(self, queries: slice, mixes: Array) -> Array:
        """Sums ``(m, G, W)`` of ``effects`` with the factors ``(G, N)``, in linear time."""
        X, along = self._select(queries)
        factors = to_tensor(mixes, self._steps.device)
        found = to_numpy(self._posterior.mixed_effects(X, self._Z, self._steps, factors, along))
        return np.asarray(found + mixes @ self._weight * self._drift[queries])

    def own_effects(self, queries: slice, candidates: Array) -> Array:
        """``(m, W)``, for queries that are the candidates at these positions."""
        at = to_tensor(candidates, self._steps.device, None)
        shift = product(self._variance[at], self._steps[at]).flatten(1)
        found = to_numpy(project(shift[:, None], self._select(queries)[1])[:, 0])
        return np.asarray(found + self._weight[candidates] * self._drift[queries, 0])

    def _select(self, queries: slice) -> tuple[Rows, Tensor | None]:
        return self._X[queries], None if self._along is None else self._along[queries]
