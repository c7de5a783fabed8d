"""Each training row's effect on the outputs of queries."""

from collections.abc import Callable

import numpy as np
from torch import Tensor
from tqdm.auto import tqdm

from memorable.devices import CPU, Array, move, to_numpy, to_tensor
from memorable.fit.fit import Fit
from memorable.fit.outputs import QueryOutput
from memorable.memory import chunks, require_memory
from memorable.posterior.base import project
from memorable.posterior.formulas import centre_step, product
from memorable.rows import Rows


def influence(fit: Fit, X: Rows, measure: QueryOutput) -> Array:
    """With each row minus without it, ``(m, n)``; ``(m, n, C)`` for a latent of several outputs."""
    fit.warn_if_undefined()
    latent = fit.latent(X)
    return _per_query(
        measure,
        len(fit.weight),
        lambda part: measure.change(latent[part], fit.effects(X[part]), part),
    )


class Centre:
    """Each candidate's effect from weight 0 to its full weight, on the outputs of queries.

    ``fit`` has the candidates at ``inclusion_prob`` of their weight. The output is linearized
    there, since a datamodel is additive. An effect for which the formula is undefined is 0.
    """

    def __init__(
        self, fit: Fit, X: Rows, measure: QueryOutput, candidates: Array, inclusion_prob: float
    ) -> None:
        scores, rows = fit.scores, to_tensor(candidates, CPU, None)
        held, pull = scores.held(rows) / inclusion_prob, scores.pull(rows) / inclusion_prob
        variance = scores.linearization.variance[rows]
        steps = centre_step(variance, held, pull, inclusion_prob).nan_to_num(0, 0, 0)
        self._steps, self._variance = move((steps, variance), fit.device)
        self._posterior, self._X, self._Z = fit.posterior, X, fit.rows[candidates]
        self._along = move(measure, fit.device).gradient(fit.latent(X))

    def effects(self, queries: slice) -> Array:
        """``(m, N, W)``, where W is C for the latent output and 1 for the others."""
        X, along = self._select(queries)
        return to_numpy(self._posterior.effects(X, self._Z, self._steps, along))

    def mixed_effects(self, queries: slice, mixes: Array) -> Array:
        """Sums ``(m, G, W)`` of ``effects`` with the factors ``(G, N)``, in linear time."""
        X, along = self._select(queries)
        factors = to_tensor(mixes, self._steps.device)
        return to_numpy(self._posterior.mixed_effects(X, self._Z, self._steps, factors, along))

    def own_effects(self, queries: slice, candidates: Array) -> Array:
        """``(m, W)``, for queries that are the candidates at these positions."""
        at = to_tensor(candidates, self._steps.device, None)
        shift = product(self._variance[at], self._steps[at]).flatten(1)
        return to_numpy(project(shift[:, None], self._select(queries)[1])[:, 0])

    def _select(self, queries: slice) -> tuple[Rows, Tensor | None]:
        return self._X[queries], None if self._along is None else self._along[queries]


def _per_query(measure: QueryOutput, n_rows: int, compute: Callable[[slice], Tensor]) -> Array:
    """Fill an ``(m, n_rows[, C])`` result, a chunk of queries at a time."""
    n_queries, n_latent = measure.target.shape
    width = n_latent if measure.name == "latent" else 1
    # Each chunk is one pass over the training rows, so these chunks are larger than usual.
    parts = list(chunks(n_queries, n_rows * n_latent // 4))
    require_memory(
        8 * n_rows * (n_queries * width + parts[0].stop * n_latent),
        f"The influence of {n_rows:,} rows on {n_queries:,} queries",
        "Pass fewer queries at a time.",
    )
    result = np.empty((n_queries, n_rows, width))
    for part in tqdm(parts, desc="Influence", unit="chunk", delay=5, leave=False):
        result[part] = to_numpy(compute(part))
    return result[..., 0] if width == 1 else result
