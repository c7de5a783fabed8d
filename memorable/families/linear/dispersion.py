"""The size of the noise that a linear fit estimates, with all its rows and without each."""

import torch
from torch import Tensor

from memorable.fit import HasPosterior
from memorable.posterior.features import Features
from memorable.posterior.weight_space import WeightSpace

# Fewer residual degrees of freedom than this, for each row, are lost in rounding.
_LEAST_FREEDOM = 1e-10
# So is a smaller share of the squares, when one row's fall is taken from them.
_LEAST_REST = 1e-13


def dispersion(fit: HasPosterior) -> Tensor:
    """Pearson's squared residuals over their degrees of freedom, ``(C,)``."""
    own, present = _squares(fit)
    return _ratio(own.sum(0), present.sum() - fit.scores.leverage.sum(), present)


def dispersion_without(
    fit: HasPosterior, features: Features, penalty: Tensor, weights: Tensor
) -> Tensor:
    """The same without each row, ``(n, C)``; exact for ridge.

    ``penalty`` ``(d,)`` and ``weights`` ``(C, d)`` are in the coordinates of ``features``.
    """
    scores, (own, present) = fit.scores, _squares(fit)
    posterior, gain = scores.linearization.posterior, 1 / (1 - scores.leverage[:, None])
    if not isinstance(posterior, WeightSpace):  # a diagonal cannot say how the other rows move
        fall, lost = own, present - scores.leverage[:, None]
    elif not fit.quadratic:  # to first order, as in R
        fall, lost = own * gain, present
    else:
        # Without a row the weights move by -u step, with u = inv(H) phi. The objective falls by
        # step * residual, and the rest is the change in its penalty.
        inverse, steps = posterior.inverse, scores.steps.flatten(1)
        curved, along = features.quadratics_and_times(
            (inverse * penalty @ inverse)[None], inverse @ (penalty * weights).T
        )
        fall = steps * (scores.linearization.residual - 2 * along + steps * curved)
        lost = present - scores.weight[:, None] * curved * gain
    rest = own.sum(0) - fall
    rest = torch.where(rest <= _LEAST_REST * own.sum(0), 0, rest)
    return _ratio(rest, present.sum() - scores.leverage.sum() - lost, present)


def _squares(fit: HasPosterior) -> tuple[Tensor, Tensor]:
    """Each row's weighted squared Pearson residual ``(n, C)``, and whether it counts ``(n, 1)``."""
    found, weight = fit.scores.linearization, fit.scores.weight[:, None]
    expected = fit.likelihood.curvature_diagonal(found.latent)
    return weight * found.residual**2 / expected, (weight > 0).double()


def _ratio(total: Tensor, count: Tensor, present: Tensor) -> Tensor:
    defined = count > _LEAST_FREEDOM * present.sum()
    return torch.where(defined, total.clamp(min=0) / count, torch.nan)
