"""Inverting ``H``, and knowing how far to trust the inverse."""

import torch
from torch import Tensor

EPSILON = torch.finfo(torch.float64).eps

#: The relative error of an inverse that still counts as exact.
ACCURATE = 1e-10


def inverse_from_factor(factor: Tensor) -> Tensor:
    """``inv(L L')``. Off the CPU, torch's own routine would wait to hear whether it failed."""
    if factor.is_cpu:
        return torch.cholesky_inverse(factor).mT
    identity = torch.eye(factor.shape[-1], dtype=factor.dtype, device=factor.device)
    half: Tensor = torch.linalg.solve_triangular(factor, identity, upper=False)
    return half.mT @ half


def try_inverse(matrices: Tensor) -> tuple[Tensor, Tensor]:
    """Inverses of symmetric matrices, and an estimate of each one's relative error.

    A Cholesky factorisation succeeds on about half of all singular matrices, so success proves
    nothing. ``eps sum_j H_jj inv(H)_jj`` does, whatever the scales of the columns. Where the
    factorisation fails, the error is infinite and the inverse means nothing.
    """
    factor, failed = torch.linalg.cholesky_ex(matrices)
    diagonal = factor.diagonal(dim1=-2, dim2=-1)
    diagonal.copy_(torch.where(failed[..., None] == 0, diagonal, 1.0))
    inverse = inverse_from_factor(factor)
    products = matrices.diagonal(dim1=-2, dim2=-1) * inverse.diagonal(dim1=-2, dim2=-1)
    error = (EPSILON * products.sum(-1)).nan_to_num(nan=torch.inf, posinf=torch.inf)
    return inverse, torch.where(failed == 0, error, torch.inf)


def stable_inverse(matrices: Tensor) -> tuple[Tensor, float]:
    """``try_inverse`` and its worst error, but always finite: it nudges what is singular."""
    inverse, errors = try_inverse(matrices)
    error = float(errors.max())
    if error < 1:
        return inverse, error
    diagonal = matrices.diagonal(dim1=-2, dim2=-1)
    nudge = torch.where(diagonal > 1e-150, 1e3 * EPSILON * matrices.shape[-1] * diagonal, 1.0)
    return try_inverse(matrices + torch.diag_embed(nudge))[0], error
