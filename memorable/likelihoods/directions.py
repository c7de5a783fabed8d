"""The few directions of a softmax's curvature that matter, without any classes x classes block.

Put the classes in any order. With ``r_j`` the probability of those after class j, and ``q_j`` their
shares of it, the curvature is exactly the sum over j of

    p_j r_j / (p_j + r_j) (e_j - q_j) (e_j - q_j)'.

With the label first, the first direction is the residual's. With the likeliest rivals next, the
terms that are left out are small.
"""

import torch
from torch import Tensor
from torch.nn.functional import one_hot


def leading_roots(
    latent: Tensor, target: Tensor, count: int, signs: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Orthonormal directions ``(n, K, C)``, and the first K terms in them, ``(n, K, K)``.

    With random ``signs`` ``(n, 1, C)``, the last term is on average the sum of all that remain.
    """
    order = (latent + torch.where(target > 0, torch.inf, 0)).topk(count).indices
    left, directions, sizes = latent.log_softmax(1), [], []
    for step in range(count - (signs is not None)):
        own = one_hot(order[:, step], latent.shape[1]).bool()
        log_p, left = left.masked_fill(~own, 0).sum(1), left.masked_fill(own, -torch.inf)
        directions.append(own.to(latent.dtype) - left.softmax(1))
        sizes.append(1 / ((-log_p).exp() + (-left.logsumexp(1)).exp()))
    if signs is not None:
        directions.append(mixed_roots(left, signs)[:, 0])
        sizes.append(left.logsumexp(1).exp())
    basis, upper = torch.linalg.qr(torch.stack(directions, 2))
    return basis.mT, (upper * torch.stack(sizes, 1)[:, None]) @ upper.mT


def mixed_roots(latent: Tensor, signs: Tensor) -> Tensor:
    """``(n, R, C)``; with random ``signs`` of that shape, each outer product averages to it."""
    p = latent.softmax(1)[:, None]
    scaled = signs * p.sqrt()
    return scaled - scaled.sum(2, keepdim=True) * p
