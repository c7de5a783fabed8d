"""Each training row's effect on the outputs of queries."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from memorable.devices import CPU, Array, move, to_numpy, to_tensor
from memorable.fit.fit import Fit
from memorable.fit.group_removal import GroupRemoval
from memorable.fit.outputs import QueryOutput
from memorable.memory import chunks, require_memory
from memorable.posterior.base import project
from memorable.posterior.formulas import centre_step, product
from memorable.rows import Rows


def influence(fit: Fit, X: Rows, measure: QueryOutput) -> Array:
    """With each row minus without it, ``(m, n)``; ``(m, n, C)`` for a latent of several outputs."""
    fit.warn_if_undefined()
    latent, result = fit.latent(X), _allocate(measure, len(fit.weight), "rows")
    for part in _query_chunks(fit, measure):
        result[part] = to_numpy(_changes(fit, X, measure, latent, part))
    return result[..., 0] if result.shape[2] == 1 else result


def _changes(fit: Fit, X: Rows, measure: QueryOutput, latent: Tensor, part: slice) -> Tensor:
    """``(m, n, W)`` for some of the queries."""
    if measure.name == "latent" or not (fit.has_scores and fit.scores.narrow):
        return measure.change(latent[part], fit.effects(X[part]), part)
    latent, target = latent[part], measure.target[part]
    along = measure.likelihood.margin_gradient(latent, target)
    margins = fit.effects(X[part], along)
    if measure.name == "margin":
        return margins
    return measure.change(latent, margins * (along / along.square().sum(1, True))[:, None], part)


def group_influence(removal: GroupRemoval, X: Rows, measure: QueryOutput) -> Array:
    """As ``influence``, with one column for each group."""
    latent, result = removal.whole.latent(X), _allocate(measure, len(removal.groups), "groups")
    for run, effects in removal.effects(X):
        result[:, run] = to_numpy(measure.change(latent, effects, slice(None)))
    return result[..., 0] if result.shape[2] == 1 else result


def most_influential(
    fit: Fit, X: Rows, measure: QueryOutput, k: int, sign: Tensor | None
) -> tuple[Array, Array]:
    """The ``k`` rows with the highest influence times each query's ``sign``, or else in size.

    Returns their positions and their influence, both ``(m, k)``. NaN comes last.
    """
    fit.warn_if_undefined()
    latent, k = fit.latent(X), min(k, len(fit.weight))
    require_memory(16 * len(latent) * k, f"{k:,} rows for each query", "Lower k.")
    rows, effects = np.empty((len(latent), k), dtype=np.intp), np.empty((len(latent), k))
    for part in _query_chunks(fit, measure):
        values = _changes(fit, X, measure, latent, part)[..., 0]
        keys = values.abs() if sign is None else sign[part] * values
        top = keys.nan_to_num_(-torch.inf).topk(k).indices
        rows[part], effects[part] = to_numpy(top), to_numpy(values.gather(1, top))
    return rows, effects


def helpful_sign(fit: Fit, X: Rows, y: Any, measure: QueryOutput) -> Tensor:
    """``(m, 1)``: 1 where a row helps a query by raising its output, and -1 by lowering it."""
    if measure.name == "latent" and y is not None:
        towards = QueryOutput.of(fit, X, y, "loss").target
        return torch.where(fit.likelihood.residual(fit.latent(X), towards) < 0, -1, 1)
    return measure.target.new_full((X.shape[0], 1), -1 if measure.name == "loss" else 1)


class Centre:
    """Each candidate's effect from weight 0 to its full weight, on the outputs of queries.

    ``fit`` has the candidates at ``inclusion_prob`` of their weight. The output is linearized
    there, since a datamodel is additive. An effect for which the formula is undefined is 0. With
    ``of_mean``, the measure takes a regressor's predictions in place of its latent.
    """

    def __init__(
        self,
        fit: Fit,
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


def _allocate(measure: QueryOutput, count: int, what: str) -> Array:
    n_queries, n_latent = measure.target.shape
    width = n_latent if measure.name == "latent" else 1
    at_once = next(chunks(n_queries, count * n_latent // 4)).stop
    require_memory(
        8 * count * (n_queries * width + at_once * n_latent),
        f"The influence of {count:,} {what} on {n_queries:,} queries",
        "Pass fewer queries at a time, or use most_influential or metric_influence.",
    )
    return np.empty((n_queries, count, width))


def _query_chunks(fit: Fit, measure: QueryOutput) -> Iterable[slice]:
    # Each chunk is one pass over the training rows, so these chunks are larger than usual.
    n_queries, n_latent = measure.target.shape
    if measure.name == "margin" and fit.has_scores and fit.scores.narrow:
        n_latent = 1
    parts = list(chunks(n_queries, len(fit.weight) * n_latent // 4))
    bar: Iterable[slice] = tqdm(parts, desc="Influence", unit="chunk", delay=5, leave=False)
    return bar
