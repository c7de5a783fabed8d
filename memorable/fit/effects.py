"""What each candidate does at one retrained model: taken out if it is in, and put in if it is out.

Either way the latent at x with the row, minus without it, is ``J(x) inv(H) J_i' t_i`` for a step
``t_i``. Steps and variances are written in K orthonormal directions of each row's latent, which
are one or all C of them.
"""

from abc import abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from memorable.devices import Array
from memorable.fit.fit import Fit
from memorable.fit.outputs import QueryOutput
from memorable.likelihoods import Likelihood
from memorable.posterior.formulas import product, removal_gain
from memorable.rows import Rows

#: The opinions that a family may offer. A network's are its dampings: the prior's own, the usual
#: one, and a strong one.
OPINIONS = LEAST, USUAL, STRONG = 0, 1, 2

# Newton's method takes so many steps, or stops when it has settled if it can see that for free.
_MOST_STEPS, _SETTLED = 48, 1e-7


@dataclass(frozen=True)
class Effects:
    """One model's effects, with minus without, in each of D opinions.

    W is C for the latent output, and 1 for the others.
    """

    #: ``(D, m, N, W)``
    on_queries: Array
    #: ``(D, N, W)``: each candidate's effect on its own output, if that was asked for.
    own: Array | None


class HasOpinions(Fit):
    """One fit is a noisy witness, so a datamodel averages what its retrained models say."""

    @abstractmethod
    def opinions(
        self,
        X: Rows,
        measure: QueryOutput,
        candidates: Array,
        wanted: tuple[int, ...],
        *,
        own: bool,
    ) -> Effects:
        """What these sorted training rows do to the queries' outputs, and if ``own`` to their own.

        A row of weight 0 in this fit is put in at the weight that ``data`` gives it, and any other
        is taken out. ``wanted`` are some of ``OPINIONS``; a family that has only one gives that.
        """


def step_in(
    likelihood: Likelihood,
    latent: Tensor,
    target: Tensor,
    weight: Tensor,
    basis: Tensor,
    variance: Tensor,
) -> Tensor:
    """The step ``(k, K)`` that puts each row in: the root of ``t = s alpha(f + V t)``.

    The other rows' losses stay quadratic, and the row's own is exact. One Newton step would
    overshoot for a row that the model gets badly wrong, whose curvature is near 0 until it moves.
    ``basis`` is ``(k, K, C)``, and ``variance`` is ``(k, K, K)`` in it.
    """
    steps, weight = torch.zeros_like(variance[..., :1]), weight[:, None, None]
    response = product(basis.mT, variance)
    for _ in range(_MOST_STEPS):
        moved = latent + product(response, steps)[..., 0]
        pull = weight * (basis @ likelihood.residual(moved, target)[..., None])
        if basis.shape[1] < basis.shape[2]:  # one direction, so no block need be formed
            curvature = weight * likelihood.bend(moved, basis[:, 0])[:, None, None]
        else:
            curvature = weight * (basis @ likelihood.curvature(moved, target) @ basis.mT)
        change = product(removal_gain(variance, -curvature), pull - steps)
        if likelihood.quadratic:
            return change[..., 0]
        # The curvature changes by at most e ** length on the way.
        length = likelihood.step_length(product(response, change)[..., 0]).clamp(min=1e-300)
        steps = steps + change * (length.log1p() / length)[:, None, None]
        if steps.is_cpu and not (length > _SETTLED).any():
            break
    return steps[..., 0]


def output_change(measure: QueryOutput, latent: Tensor, effects: Tensor, inside: Tensor) -> Tensor:
    """With minus without ``(m, k, W)``, from the effects ``(m, k, C)`` on latents ``(m, C)``.

    ``latent`` is with the rows that are ``inside``, and without the others.
    """
    sign = torch.where(inside, 1.0, -1.0).to(effects.dtype)[..., None]
    return sign * measure.change(latent, sign * effects, slice(None))


def own_change(measure: QueryOutput, latent: Tensor, shift: Tensor, inside: Tensor) -> Tensor:
    """As ``output_change``, ``(k, W)``, where each row moves its own latent by ``shift``."""
    return output_change(measure, latent, shift[:, None], inside[:, None])[:, 0]
