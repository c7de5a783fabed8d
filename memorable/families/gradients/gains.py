"""From the Gram matrix of a block of rows' sketches to their effects.

A row's sketch is ``s u``, with a size ``s`` and a direction ``u`` of length 1. The curvature of its
loss is taken to follow ``s``, as a cross-entropy's does. So the rows' kernel is
``K = sqrt(s_i s_j) u_i' u_j``, with ``s`` in units of its mean. A row moves a query by its pull,
times its gain in a kernel regression on the model's other rows:

    cov(query, row) / (var(row) + noise).

That is a damped Newton step, in one form for the rows that the model had and those that it lacked.
"""

from typing import NamedTuple

import torch
from torch import Tensor

#: In units of the mean of the kernel's diagonal. For one model, 3 to 10 do about equally well. Less
#: damping shows more of a model's luck, which a mean over retrained models takes out again.
NOISE, NOISE_IN_A_MEAN = 5.0, 1.5


class Steps(NamedTuple):
    """The steps of the weights that a block's rows cause, if the curvature is the kernel's."""

    #: ``(n, n)``: column i mixes the sketches into the step of row i.
    mix: Tensor
    #: What each sketch is multiplied by in the kernel.
    weights: Tensor
    pulls: Tensor

    @classmethod
    def of(cls, gram: Tensor, inside: Tensor, noise: float) -> "Steps":
        """For a model that was trained on the rows ``inside``."""
        sizes, kept = gram.diagonal().sqrt(), inside.to(gram.dtype)
        lengths = (sizes / sizes.mean()).nan_to_num(0).sqrt()
        weights = torch.where(sizes > 0, lengths / sizes, 0)
        kernel = gram * weights * weights[:, None]
        regressors = kernel * kept * kept[:, None]
        regressors.diagonal().add_(noise)
        gains = torch.cholesky_inverse(torch.linalg.cholesky(regressors))
        leverage = (1 - noise * gains.diagonal()).sum() / kept.sum().clamp(min=1)
        if not inside.all():
            across = kernel[:, ~inside] * kept[:, None]
            explained = gains @ across
            variance = (kernel.diagonal()[~inside] - (across * explained).sum(0)).clamp(min=0)
            gains[:, ~inside] = (noise * gains[:, ~inside] - explained) / (variance + noise)
        # A Newton step pulls by sqrt(s). But where most rows have a direction of their own,
        # training has fitted each, and what is left of its gradient says little of how it pulled.
        pulls = lengths ** (1 - 2 * (1 + noise) * leverage).clamp(min=0)
        pulls = pulls * (sizes.sum() / (pulls * lengths).sum()).nan_to_num(0)
        pulls = pulls * torch.where(sizes > 0, 1, 0)
        return cls(-weights[:, None] * gains * pulls, weights, pulls)

    def explaining(self, products: Tensor, row: int) -> Tensor:
        """The mix of the other rows' sketches that explains a query, for a model that had them all.

        ``products`` are the query's with each sketch.
        """
        inverse = -self.mix * torch.where(self.pulls > 0, self.weights / self.pulls, 0)
        solved = inverse @ products
        return solved - inverse[:, row] * (solved[row] / inverse[row, row])
