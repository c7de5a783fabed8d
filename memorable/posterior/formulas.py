"""Leverage and the removal of rows, from residuals, curvatures and variances alone.

Every function is batched over leading axes. Curvatures and residuals come already multiplied by
their sample weights. A group of rows is one large block, so it takes the same formulas.
"""

import torch
from torch import Tensor

#: Past this gain, the other rows do not determine the fit: leverage is 1 up to rounding.
UNDEFINED_GAIN = 1e9


def trace(blocks: Tensor) -> Tensor:
    """The trace of each block."""
    return blocks.diagonal(dim1=-2, dim2=-1).sum(-1)


def product(left: Tensor, right: Tensor) -> Tensor:
    """``left @ right``, without the overhead of a batched product where blocks are scalars."""
    return left * right if left.shape[-1] == 1 else left @ right


def leverage(variance: Tensor, curvature: Tensor) -> Tensor:
    """``tr(s Lambda V)``."""
    return (curvature * variance).sum((-2, -1))


def removal_gain(variance: Tensor, curvature: Tensor) -> Tensor:
    """``inv(I - s Lambda V)``, and NaN where it does not exist.

    Times ``s alpha`` it is the step whose effect on a query is ``J(x) inv(H) J_i' step``.
    ``V`` times it is the variance without the row. A negative curvature adds a row instead.
    """
    size = variance.shape[-1]
    identity = torch.eye(size, dtype=variance.dtype, device=variance.device)
    slack = identity - product(curvature, variance)
    gain = slack.reciprocal() if size == 1 else torch.linalg.inv_ex(slack).inverse
    # The trace is the sum of 1 / (1 - eigenvalue), so it is large when any eigenvalue nears 1.
    total = trace(gain)[..., None, None]
    return torch.where((total > 0) & (total < UNDEFINED_GAIN), gain, torch.nan)


def variance_without(variance: Tensor, curvature: Tensor) -> Tensor:
    """``V inv(I - s Lambda V)``: a row's variance once its curvature has left ``H``."""
    return product(variance, removal_gain(variance, curvature))


def corrected_variance(variance: Tensor, gain: Tensor, curvature: Tensor) -> Tensor:
    """A row's variance under an approximate ``H``, with its own share made exact.

    ``gain`` takes out the curvature that the approximation holds for the row, and the true one is
    put in. The eigenvalues of ``s Lambda V`` then lie in [0, 1), whatever the approximation.
    """
    return variance_without(product(variance, gain), -curvature)


def centre_step(
    variance: Tensor, curvature: Tensor, residual: Tensor, inclusion_prob: float
) -> Tensor:
    """The step from weight 0 to full weight, for a row fitted at ``inclusion_prob`` of it.

    ``curvature`` and ``residual`` carry the full weight.
    """
    down = removal_gain(variance, inclusion_prob * curvature)
    up = removal_gain(variance, (inclusion_prob - 1) * curvature)
    return product(down, product(up, residual))


def block_diagonal(blocks: Tensor) -> Tensor:
    """``(..., k, B, B)`` blocks as one ``(..., k B, k B)`` matrix."""
    spread = torch.diag_embed(blocks.movedim(-3, -1), dim1=-4, dim2=-2)
    return spread.flatten(-4, -3).flatten(-2)
