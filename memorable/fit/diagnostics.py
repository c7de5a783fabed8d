"""The classical diagnostics, in the form that holds for any likelihood and any penalty.

The number of parameters becomes the sum of the leverages. With no penalty, the values are those
of R's ``cooks.distance``, ``rstandard`` and ``rstudent``.
"""

from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from memorable.devices import CPU, Array, as_output, to_numpy, to_tensor
from memorable.fit.with_posterior import HasPosterior
from memorable.likelihoods import Likelihood

if TYPE_CHECKING:
    import pandas as pd


def diagnostics(fit: HasPosterior) -> "pd.DataFrame":
    """Every per-row score in one table."""
    residual = as_output(fit.scores.linearization.residual)
    columns = {
        "residual": residual if residual.ndim == 1 else fit.memorability("residual"),
        "leverage": fit.leverage,
        "lambda": fit.curvature_trace,
        "loo_loss": fit.memorability("loo_loss"),
        "loo_unreliable": fit.unreliable,
    }
    for name, column in _classical_columns(fit).items():
        columns[name] = as_output(column.reshape(len(residual), -1))
    return as_table(columns, fit.data.index)


def as_table(columns: dict[str, Array], index: Any) -> "pd.DataFrame":
    """A DataFrame, in which a column with several values per row becomes numbered columns."""
    import pandas as pd

    table = {}
    for name, values in columns.items():
        if values.ndim == 1:
            table[name] = values
        else:
            table.update({f"{name}_{j}": each for j, each in enumerate(values.T)})
    return pd.DataFrame(table, index=index)


def _is_exact(fit: HasPosterior) -> Tensor:
    """``(C,)``: where the noise is estimated from errors that are only rounding."""
    likelihood, present = fit.likelihood, fit.weight > 0
    if not likelihood.free_dispersion:
        return torch.tensor(False, device=CPU)
    target = fit.data.target[present]
    perfect = to_numpy(likelihood.link(to_tensor(target, CPU)))
    gap = abs(perfect - to_numpy(fit.scores.linearization.latent)[present])
    return to_tensor(np.sqrt((gap**2).mean(0)) <= rounding_error(likelihood, target), CPU, None)


def _classical_columns(fit: HasPosterior) -> dict[str, Tensor]:
    """The columns that apply, each ``(n,)`` or ``(n, n_targets)``."""
    scores, target = fit.scores, fit.data.target
    noise, noise_without = fit.dispersion(), fit.dispersion_without()
    latent, residual = scores.linearization.latent, scores.linearization.residual
    exact = _is_exact(fit)
    n_parameters = scores.leverage.sum() * scores.steps.shape[2]
    moved = scores.steps.flatten(1) * scores.shift / torch.where(exact, torch.inf, noise)
    columns = {"cooks_distance": moved.sum(1) / n_parameters}
    if scores.steps.shape[1] > 1:
        return columns
    deviance = fit.likelihood.deviance(latent[..., None], to_tensor(target, CPU)[..., None])
    deviance = scores.weight[:, None] * deviance.clamp(min=0)
    sign, slack = torch.where(exact, torch.nan, residual.sign()), 1 - scores.leverage[:, None]
    slack = torch.where(scores.undefined[:, None], torch.nan, slack)
    fall = deviance + scores.pull(slice(None)).flatten(1) * scores.shift
    columns["standardized_residual"] = sign * (deviance / (noise * slack)).sqrt()
    columns["studentized_residual"] = sign * (fall / noise_without).sqrt()
    return columns


# The linear solvers keep their error under this share of the spread of the targets.
_SOLVED = 1e-10
# A deviance is a difference of large terms, so its root keeps half the digits; iterations too.
_ITERATED = 1e-6


def rounding_error(likelihood: Likelihood, target: Array) -> Array:
    """``(C,)``: the error in the latent that a perfect model of these targets may still show."""
    if not likelihood.quadratic:
        return np.full(target.shape[1], _ITERATED)
    with np.errstate(over="ignore"):
        single = (target == target.astype(np.float32)).all(0)
    # Targets that float32 holds exactly were rounded to it, unless they are short anyway.
    single &= (target * 256 != (target * 256).round()).any(0)
    unit = np.where(single, 2 * np.finfo(np.float32).eps, 16 * np.finfo(np.float64).eps)
    return np.asarray(_SOLVED * target.std(0) + unit * abs(target).mean(0))
