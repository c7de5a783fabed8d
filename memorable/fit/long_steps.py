"""Judging whether one Newton step is too long to say what a group's removal does."""

import numpy as np
import torch
from torch import Tensor

from memorable.devices import CPU, Array, move, to_numpy, to_tensor
from memorable.fit.fit import RELIABLE_STEP, Fit
from memorable.rows import Rows

# A group whose rows move their own latents by less than this, in sum, needs no check.
_SHORT = 0.1
# The error is taken to be twice the next step, plus or minus this share of the first one's square.
# That covers the third-order terms, where the next step happens to cancel at a query.
_THIRD_ORDER = 0.02
# The error that matters: in a probability, or relative to a mean; and in a latent.
_IN_MEAN, _IN_LATENT = 0.03, 0.2


def untrusted(fit: Fit, X: Rows, rows: Array, fall: Tensor, method: str) -> Array:
    """The queries whose answer by ``method`` may be off, if these rows' removal is one step.

    ``fall`` ``(m, C)`` is what that step does to their latents.
    """
    likelihood, group = fit.likelihood, to_tensor(rows, CPU, None)
    length = likelihood.step_length(fall)
    if fit.trainer.stochastic:  # its loss is not convex, so a further step would prove nothing
        return to_numpy(length > RELIABLE_STEP)
    if fit.quadratic or likelihood.step_length(fit.scores.shift[group]).sum() < _SHORT:
        return np.zeros(len(fall), dtype=bool)
    found, further = fit.latent(X) - fall, 2 * _next_step(fit, X, rows)
    slack = _THIRD_ORDER * length[:, None] * fall
    errors = torch.stack([further + slack, further - slack])
    if method not in ("predict", "predict_proba"):
        trusted = likelihood.step_length(errors) <= _IN_LATENT
    elif not likelihood.classifies:
        trusted = likelihood.step_length(errors) <= _IN_MEAN  # the latent is a logarithm
    elif method == "predict":
        trusted = likelihood.logits(found + errors).argmax(-1) == likelihood.logits(found).argmax(
            -1
        )
        trusted &= errors.isfinite().all(-1)
    else:
        gap = likelihood.mean(found + errors) - likelihood.mean(found)
        trusted = gap.abs().amax(-1) <= _IN_MEAN
    return to_numpy(~trusted.all(0))


def _next_step(fit: Fit, X: Rows, rows: Array) -> Tensor:
    """What a second step under the same Hessian would add to the latents at ``X``."""
    likelihood, scores, posterior = fit.likelihood, fit.scores, fit.posterior
    everyone, group = fit.rows, to_tensor(rows, CPU, None)
    Z, target = everyone[rows], to_tensor(fit.data.target, fit.device)
    held, pull, before, kept = move(
        (
            scores.held(group),
            scores.pull(group),
            scores.linearization.latent,
            scores.weight.index_fill(0, group, 0),
        ),
        fit.device,
    )
    fall = posterior.remove(everyone, Z, held, pull)[0]
    # What the step left undone: the part of each residual's change that is not linear.
    left = likelihood.residual(before - fall, target) - likelihood.residual(before, target)
    left = kept[:, None, None] * (
        left[..., None] - likelihood.curvature(before, target) @ fall[..., None]
    )
    none = held.new_zeros(()).expand(len(left), *held.shape[1:])
    at_queries, at_group = (posterior.remove(each, everyone, none, left)[0] for each in (X, Z))
    return at_queries + posterior.remove(X, Z, held, held @ at_group[..., None])[0]
