"""Rows that leave a fit together, or join it, and whether one Newton step says what that does."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from memorable.devices import CPU, Array, move, to_numpy, to_tensor
from memorable.fit.with_posterior import RELIABLE_STEP, HasPosterior
from memorable.rows import Rows


@dataclass(frozen=True)
class Change:
    """k rows. The curvature and residual of one that joins count as negative."""

    fit: HasPosterior
    #: The positions of the training rows that leave. They come first in ``Z``.
    leaving: Array
    Z: Rows
    #: ``(k, B, B)`` and ``(k, B, T)``, weighted.
    held: Tensor
    pull: Tensor
    #: The weight that leaves, less that which joins.
    weight: float

    @classmethod
    def without(cls, fit: HasPosterior, rows: Array) -> "Change":
        """These training rows leave. It is for the caller to check that they are unchanged."""
        at = to_tensor(rows, CPU, None)
        held, pull = move((fit.scores.held(at), fit.scores.pull(at)), fit.device)
        Z, weight = fit.data.X[rows], float(fit.weight[rows].sum())
        if isinstance(drift := fit.drift(Z), Tensor):  # these rows no longer resist the drift
            pull = pull + weight * held @ drift.reshape(pull.shape)
        return cls(fit, rows, Z, held, pull, weight)

    def at(self, X: Rows) -> tuple[Tensor, Callable[[], Tensor]]:
        """The fall ``(m, C)`` in the latent, and what computes the variance afterwards."""
        fall, variance = self.fit.posterior.remove(X, self.Z, self.held, self.pull)
        return fall + self.drift(X), lambda: variance() + self.fit.unseen_variance(X)

    def steps(self) -> tuple[Tensor, Tensor]:
        """Steps ``(k, B, T)`` whose effects and the drift add up to the fall; the fall at ``Z``."""
        steps, fall = self.fit.posterior.joint_steps(self.Z, self.held, self.pull)
        return steps, fall + self.drift(self.Z)

    def drift(self, X: Rows) -> Tensor | float:
        """The part of the fall that comes from the change of the total weight."""
        return self.weight * self.fit.drift(X)


def require_defined(fall: Tensor) -> None:
    """Refuse a step that does not exist."""
    if fall.isnan().any():
        raise ValueError(
            "The rows that are left do not determine the fit, up to rounding, so the answer is "
            "undefined. Remove fewer rows, strengthen the penalty, or pass refine=True."
        )


# A group whose rows move their own latents by less than this, in sum, needs no check.
_SHORT = 0.1
# The error is taken to be twice the next step, plus or minus this share of the first one's square.
# That covers the third-order terms, where the next step happens to cancel at a query.
_THIRD_ORDER = 0.02
# The error that matters: in a probability, or relative to a mean; and in a latent.
_IN_MEAN, _IN_LATENT = 0.03, 0.2
# The relative error of an effect that matters, where a group takes some of the penalty with it.
_PENALTY_ERROR = 0.02


def moves_penalty(fit: HasPosterior, weight: Array | float) -> Array:
    """Whether removing this much weight takes too much of the penalty along to count as linear."""
    if not fit.penalty_per_row:
        return np.zeros(np.shape(weight), dtype=bool)
    latent = fit.scores.linearization.latent
    shrinkage = (fit.scores.drift + 0 * latent).norm() / (latent - latent.mean(0)).norm()
    # The drift of all the weight is the share of the latent that the penalty holds back.
    return np.asarray(weight * float(shrinkage.nan_to_num(0, 0)) > _PENALTY_ERROR)


def untrusted(change: Change, X: Rows, fall: Tensor, method: str) -> Array:
    """The queries whose answer by ``method`` may be off, if this change is taken as one step.

    ``fall`` ``(m, C)`` is what that step does to their latents.
    """
    fit, likelihood = change.fit, change.fit.likelihood
    length = likelihood.step_length(fall)
    if moves_penalty(fit, abs(change.weight)):
        return np.ones(len(fall), dtype=bool)
    if fit.trainer.stochastic:  # its loss is not convex, so a further step would prove nothing
        return to_numpy(length > RELIABLE_STEP)
    alone = likelihood.step_length(fit.scores.shift[to_tensor(change.leaving, CPU, None)])
    if fit.quadratic or (len(alone) == len(change.pull) and alone.sum() < _SHORT):
        return np.zeros(len(fall), dtype=bool)
    found, further = fit.latent(X) - fall, 2 * _next_step(change, X)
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


def _next_step(change: Change, X: Rows) -> Tensor:
    """What a second step under the same Hessian would add to the latents at ``X``."""
    fit, Z, held, pull = change.fit, change.Z, change.held, change.pull
    likelihood, scores, posterior = fit.likelihood, fit.scores, fit.posterior
    everyone, target = fit.rows, to_tensor(fit.data.target, fit.device)
    kept = scores.weight.index_fill(0, to_tensor(change.leaving, CPU, None), 0)
    before, kept = move((scores.linearization.latent, kept), fit.device)
    fall = posterior.total_effect(everyone, Z, posterior.joint_steps(Z, held, pull)[0])
    # What the step left undone: the part of each residual's change that is not linear.
    left = likelihood.residual(before - fall, target) - likelihood.residual(before, target)
    left = kept[:, None, None] * (
        left[..., None] - likelihood.curvature(before, target) @ fall[..., None]
    )
    at_queries, at_group = (posterior.total_effect(each, everyone, left) for each in (X, Z))
    return at_queries + posterior.remove(X, Z, held, held @ at_group[..., None])[0]
