"""Telling the user when a fit's numbers cannot be trusted."""

import warnings

import torch
from sklearn.exceptions import ConvergenceWarning

from memorable.devices import Array, to_numpy
from memorable.exceptions import UnreliableScoresWarning, name_rows
from memorable.families.gp.elbo import Elbo, State

# The leverage that a row may miss, if the inducing points explain under half of its prior
# variance, and otherwise.
_MISSED_IF_FAR, _MISSED_IF_NEAR = 0.1, 0.75
_FLOAT64_OVER_FLOAT32 = torch.finfo(torch.float64).eps / torch.finfo(torch.float32).eps
_MOST_ROUNDING = 1e-4


def check_fixed_point(state: State, distance: float, tol: float, n_iter: int) -> None:
    """Refuse a posterior that does not exist, and warn of one that is not accurate."""
    if not state.elbo.isfinite().all():
        raise ValueError(
            "The posterior overflowed, or is singular up to rounding. Lower output_scale, "
            "raise noise, or scale X and the sample weights."
        )
    if not distance <= tol:
        warnings.warn(
            f"The GP is {distance:.1e} from its fixed point after {n_iter} steps (tol={tol}), so "
            "its scores are unreliable. Raise max_iter, or lower output_scale.",
            ConvergenceWarning,
            stacklevel=4,
        )
    rounding = state.covariance.rounding.item() * _FLOAT64_OVER_FLOAT32
    if rounding > _MOST_ROUNDING:
        warnings.warn(
            f"The posterior is nearly singular: rounding may change scores by {rounding:.0e} of "
            "their size. Raise noise, lower output_scale, or even out the sample weights.",
            UnreliableScoresWarning,
            stacklevel=4,
        )


def far_rows(objective: Elbo, state: State) -> Array:
    """Compare each leverage with what it would be if the remainder were the row's own."""
    held, phi = state.weight[0] * state.covariance.precision[0], objective.features
    leverage, own = held * state.covariance.variance[0], held * objective.remainder
    missed = ((1 - leverage) * own / (1 + own)).amax(0)
    unexplained = objective.remainder > torch.linalg.vector_norm(phi, dim=1) ** 2
    return to_numpy((missed > _MISSED_IF_NEAR) | (unexplained & (missed > _MISSED_IF_FAR)))


def warn_if_far(objective: Elbo, state: State) -> None:
    """Name the ``far_rows``."""
    far = far_rows(objective, state)
    if far.any():
        warnings.warn(
            f"The inducing points are far from {name_rows(far)}, so leverage and influence are "
            "understated there, next to the full GP's. Raise n_inducing, or add those rows to "
            "inducing_points.",
            UnreliableScoresWarning,
            stacklevel=4,
        )
