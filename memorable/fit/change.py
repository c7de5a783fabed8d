"""Rows that leave a fit together, or join it, in the form that the posterior takes."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from memorable.devices import CPU, Array, move, to_tensor
from memorable.fit.fit import Fit
from memorable.rows import Rows


@dataclass(frozen=True)
class Change:
    """k rows. The curvature and residual of one that joins count as negative."""

    fit: Fit
    #: The positions of the training rows that leave. They come first in ``Z``.
    leaving: Array
    Z: Rows
    #: ``(k, B, B)`` and ``(k, B, T)``, weighted.
    held: Tensor
    pull: Tensor
    #: The weight that leaves, less that which joins.
    weight: float

    @classmethod
    def without(cls, fit: Fit, rows: Array) -> "Change":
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
