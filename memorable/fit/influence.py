"""Each training row's effect on the outputs of queries."""

from collections.abc import Callable

import numpy as np
from torch import Tensor
from tqdm.auto import tqdm

from memorable.devices import CPU, Array, move, to_numpy, to_tensor
from memorable.fit.fit import Fit
from memorable.fit.outputs import QueryOutput
from memorable.memory import chunks, require_memory
from memorable.posterior.formulas import centre_step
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


def centre_effects(
    centre: Fit, X: Rows, measure: QueryOutput, candidates: Array, inclusion_prob: float
) -> Array:
    """Each candidate's effect from weight 0 to its full weight, as ``influence`` shapes it.

    ``centre`` has the candidates at ``inclusion_prob`` of their weight. The output is linearized
    there, since a datamodel is additive.
    """
    device, scores, rows = centre.device, centre.scores, to_tensor(candidates, CPU, None)
    held, pull = scores.held(rows) / inclusion_prob, scores.pull(rows) / inclusion_prob
    steps = centre_step(scores.linearization.variance[rows], held, pull, inclusion_prob).to(device)
    posterior, Z = centre.posterior, centre.rows[candidates]
    along = move(measure, device).gradient(centre.latent(X))
    return _per_query(
        measure,
        len(candidates),
        lambda part: posterior.effects(X[part], Z, steps, None if along is None else along[part]),
    )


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
