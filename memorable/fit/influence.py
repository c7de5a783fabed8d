"""Each training row's effect on the outputs of queries."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from memorable.devices import Array, to_numpy
from memorable.fit.fit import Fit, HasEffects
from memorable.fit.group_removal import GroupRemoval
from memorable.fit.outputs import QueryOutput
from memorable.memory import chunks, require_memory
from memorable.rows import Rows


def influence(fit: HasEffects, X: Rows, measure: QueryOutput) -> Array:
    """With each row minus without it, ``(m, n)``; ``(m, n, C)`` for a latent of several outputs."""
    fit.warn_if_doubtful()
    latent, result = fit.latent(X), _allocate(measure, len(fit.weight), "rows")
    for part in _query_chunks(fit, measure):
        result[part] = to_numpy(_changes(fit, X, measure, latent, part))
    return result[..., 0] if result.shape[2] == 1 else result


def _changes(fit: HasEffects, X: Rows, measure: QueryOutput, latent: Tensor, part: slice) -> Tensor:
    """``(m, n, W)`` for some of the queries."""
    if measure.name == "latent" or not fit.narrow:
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
    fit: HasEffects, X: Rows, measure: QueryOutput, k: int, sign: Tensor | None
) -> tuple[Array, Array]:
    """The ``k`` rows with the highest influence times each query's ``sign``, or else in size.

    Returns their positions and their influence, both ``(m, k)``. NaN comes last.
    """
    fit.warn_if_doubtful()
    latent, k = fit.latent(X), min(k, len(fit.weight))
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


def _query_chunks(fit: HasEffects, measure: QueryOutput) -> Iterable[slice]:
    # Each chunk is one pass over the training rows, so these chunks are larger than usual.
    n_queries, n_latent = measure.target.shape
    if measure.name == "margin" and fit.narrow:
        n_latent = 1
    parts = list(chunks(n_queries, len(fit.weight) * n_latent // 4))
    bar: Iterable[slice] = tqdm(parts, desc="Influence", unit="chunk", delay=5, leave=False)
    return bar
