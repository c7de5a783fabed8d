"""The noise variance that a ridge fit estimates, with all its rows and without each."""

import torch
from torch import Tensor

from memorable.fit.scores import RowScores
from memorable.posterior.features import Features
from memorable.posterior.weight_space import WeightSpace

# Fewer residual degrees of freedom than this, for each row, are lost in rounding.
_LEAST_FREEDOM = 1e-10


def dispersions(
    scores: RowScores, features: Features, penalty: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor]:
    """Weighted squared residuals over their degrees of freedom, ``(C,)`` and ``(n, C)``.

    ``penalty`` ``(d,)`` and ``weights`` ``(C, d)`` are in the coordinates of ``features``.
    """
    fit, present = scores.linearization, (scores.weight > 0).double()[:, None]
    own = scores.pull(slice(None)).flatten(1) * fit.residual
    squares, freedom = own.sum(0), present.sum() - scores.leverage.sum()
    if isinstance(fit.posterior, WeightSpace):
        # Without a row the weights move by -u step, with u = inv(H) phi. The objective falls by
        # step * residual, and the rest is the change in its penalty.
        inverse, steps = fit.posterior.inverse, scores.steps.flatten(1)
        curved, along = features.quadratics_and_times(
            (inverse * penalty @ inverse)[None], inverse @ (penalty * weights).T
        )
        fall = steps * (fit.residual - 2 * along + steps * curved)
        gain = 1 / (1 - scores.leverage[:, None])
        lost = present - scores.weight[:, None] * curved * gain
    else:  # a diagonal cannot say how the other rows' terms move
        fall, lost = own, present - scores.leverage[:, None]

    def ratio(total: Tensor, count: Tensor) -> Tensor:
        defined = count > _LEAST_FREEDOM * present.sum()
        return torch.where(defined, total.clamp(min=0) / count, torch.nan)

    return ratio(squares, freedom), ratio(squares - fall, freedom - lost)
