"""The guide for any estimator: kernel smoothers, mixed with its own formula if it has one."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.optimize import nnls

from memorable.datamodel.guides.contract import AveragedGuide
from memorable.datamodel.learner import Learner
from memorable.datamodel.weights.averaged import estimate_from_effects
from memorable.datamodel.weights.mean_effects import MeanEffects
from memorable.datamodel.weights.tally import Columns, Estimate, Record
from memorable.devices import CPU, Array, to_numpy, to_tensor
from memorable.estimators.pipelines import take_apart, transform
from memorable.fit import Fit
from memorable.fit.effects import Effects
from memorable.memory import chunks
from memorable.surrogate import Surrogate

# The shares that the formula and the smoothers are believed to earn, as they did for boosted trees.
# The belief counts as so many outputs. Those move together, so a draw gives at most so many.
_SHARES, _BELIEF, _INDEPENDENT = np.array([0.85, 0.25]), 12, 32
_LEAST_CORRELATION = 0.1


@dataclass(frozen=True)
class SurrogateKernels(AveragedGuide):
    """For a learner that fits clones."""

    formula: AveragedGuide | None

    def opinions(
        self, learner: Learner, model: Fit, n_asked: int, wanted: tuple[int, ...], *, own: bool
    ) -> Effects:
        if self.formula is None:
            return Effects(np.zeros((0, n_asked, len(learner.units)), np.float32), None)
        return self.formula.opinions(learner, model, n_asked, wanted, own=own)

    def latents(self, learner: Learner, models: list[Fit], n_asked: int) -> Array:
        """At the training rows, and then at the queries."""
        rows: Any = learner.plan.fit.rows
        rows = rows.join([learner.plan.queries[: learner.n_guided(n_asked)]])
        try:
            return np.array([to_numpy(each.latent(rows)) for each in models])
        except ValueError:  # say, an encoder that refuses the categories which its subset lacked
            return np.full((len(models), rows.shape[0], learner.measure.target.shape[1]), np.nan)

    def estimate(
        self, learner: Learner, record: Record, averaged: MeanEffects | None
    ) -> tuple[Estimate, Array | None]:
        if averaged is not None and (found := _surrogate(learner, averaged)) is not None:
            q, columns = learner.plan.inclusion_prob, record.columns
            weights, own = _weights(learner, *found, averaged, columns)
            factor, share = (
                _shares(averaged, weights, found[0].correlation, columns, q)
                if self.formula
                else (0.0, 1.0)
            )
            weights *= share
            averaged = averaged.mixed(factor, weights, own, q)
            # The weights were fitted to these draws, which so understate their errors. Against
            # long runs, about half of what the probes leave was error, and the rest interactions.
            faithful = 1.0 if self.formula else max(found[0].correlation, _LEAST_CORRELATION)
            del found, weights
            return estimate_from_effects(
                averaged, record, learner.live, q, faithful=faithful, spend=True
            )
        return super().estimate(learner, record, averaged if self.formula else None)


def _surrogate(learner: Learner, seen: MeanEffects) -> tuple[Surrogate, Any, Array] | None:
    """With the steps before the model, and the queries' latents; unless too few draws were seen."""
    if seen.latents is None or (good := np.isfinite(seen.latents).all((1, 2, 3))).sum() < 2:
        return None
    fit: Any = learner.plan.fit
    latents, doubled = seen.latents[good], seen.doubled[: len(seen.latents)][good]
    n, units = len(fit.weight), learner.units
    inside, share = np.ones((*latents.shape[:2], n), dtype=bool), np.ones(n)
    inside[..., units.rows] = np.stack([doubled > 0, doubled < 0], 1)[
        :, : inside.shape[1], units.members
    ]
    share[units.rows] = learner.plan.inclusion_prob
    steps, live = take_apart(fit.model)[0], fit.weight > 0
    rows = transform(steps, fit.rows.values)
    found = Surrogate.of(
        rows, fit.data, fit.likelihood, share * live, inside & live, latents[:, :, :n]
    )
    return found, steps, latents[:, :, n:].reshape(-1, latents.shape[2] - n, latents.shape[3])


def _weights(
    learner: Learner,
    surrogate: Surrogate,
    steps: Any,
    latents: Array,
    seen: MeanEffects,
    columns: Columns,
) -> tuple[Array, Array]:
    """``(n_asked, N)`` without the candidates' effects on themselves; and those, by column."""
    queries: Any = learner.plan.queries
    fit, units, width = learner.plan.fit, learner.units, learner.full_outputs.shape[1]
    count, latent = latents.shape[1], to_tensor(latents, CPU)
    gradient = replace(learner.measure, target=learner.measure.target[:count]).gradient(latent)
    along, centre = None if gradient is None else to_numpy(gradient.mean(0)), latent.mean(0)
    weights = np.zeros((columns.n_asked, len(units)), np.float32)
    for rows in chunks(count, len(fit.weight) * width // 2):
        X = transform(steps, queries[rows].values)
        effects = surrogate.effects(X, None if along is None else along[rows])[:, units.rows]
        at = slice(rows.start * width, rows.stop * width) if learner.score is None else slice(1)
        weights[at] += learner.by_column(effects, centre[rows], rows)

    x, y = seen.equations(learner.plan.inclusion_prob)
    weights *= surrogate.scale(y[:, : columns.n_asked], x.astype(np.float32) @ weights.T)[:, None]
    own, entries = np.zeros(len(columns.own)), columns.own_entries()
    own[entries[0]], weights[entries] = weights[entries], 0
    if len(extra := units.rows[columns.own[columns.n_asked :: width]]):
        shift = surrogate.correlation * surrogate.own_effects()[extra]
        theirs = replace(learner.measure, target=learner.measure.target[count:])
        slopes = theirs.gradient(to_tensor(np.nanmean(seen.latents[:, :, extra], (0, 1)), CPU))  # type: ignore[index]
        own[columns.n_asked :] = (
            shift.ravel() if slopes is None else (shift * to_numpy(slopes)).sum(1)
        )
    return weights, own


def _shares(
    formula: MeanEffects, weights: Array, correlation: float, columns: Columns, q: float
) -> tuple[float, float]:
    """The factors on the formula and on the ``weights`` that predict the draws best."""
    (x, y), draws = formula.equations(q), np.arange(len(formula.draws))
    y = (y - formula.predict_own(x, draws, columns.own)[0])[:, : columns.n_asked]
    values = np.array([y, formula.predict(x, draws)[0], x @ weights.T])
    if formula.outputs.shape[1] == 1:
        values -= values.mean(1, keepdims=True)
    spread = np.linalg.norm(values[0], axis=0)
    values = (values[..., spread > 0] / spread[spread > 0]).reshape(3, -1)
    sizes = np.linalg.norm(values, axis=1)
    if not sizes.all():
        return float(sizes[1] > 0), float(sizes[1] == 0)
    # The formula is put on the scale of the weights, which the outputs have set already.
    told = values[1:].T * [sizes[2] / sizes[1], 1]
    belief = sizes[2] ** 2 * _BELIEF / (len(x) * min(columns.n_asked, _INDEPENDENT))
    # The weights were made from these draws, so they get no more credit than the probes gave them.
    moments = np.minimum(values[0] @ told, [np.inf, correlation * sizes[0] * sizes[2]])
    root = np.linalg.cholesky(told.T @ told + belief * np.eye(2))
    shares = nnls(root.T, np.linalg.solve(root, moments + belief * _SHARES))[0]
    return float(shares[0] * sizes[2] / sizes[1]), float(shares[1])
