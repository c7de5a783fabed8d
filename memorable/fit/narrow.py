"""The scores of a classifier whose rows each keep only a few directions of their latent.

Each direction costs a backward pass. A row's residual is one of them, and so is its step.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from memorable.codec import stored
from memorable.fit.scores import Linearization, RowScores
from memorable.memory import require_memory
from memorable.posterior import formulas


@stored("fit.narrow_linearization")
@dataclass(frozen=True, kw_only=True)
class NarrowLinearization(Linearization):
    """Its ``curvature``, ``held`` and ``variance`` are ``(n, K, K)``, in each row's ``basis``.

    Here a ``held`` of ``None`` says that ``H`` holds no row's curvature.
    """

    #: ``(n, K, C)``, orthonormal.
    basis: Tensor
    #: ``(n,)``: that of the whole curvature.
    trace: Tensor

    def scored(self, weight: Tensor) -> "NarrowScores":
        kept = formulas.trace(self.curvature)
        curvature = weight[:, None, None] * self.curvature
        held = weight[:, None, None] * (0 * curvature if self.held is None else self.held)
        own = formulas.corrected_variance(self.variance, held, curvature)
        # What is left out is taken to have the variance of what is kept.
        leverage = formulas.leverage(own, curvature) * torch.where(kept > 0, self.trace / kept, 1)
        pull = self.basis @ (weight[:, None] * self.pull)[..., None]
        steps = self.basis.mT @ (formulas.removal_gain(self.variance, held) @ pull)
        shift = (self.basis.mT @ (self.variance @ (self.basis @ steps)))[..., 0]
        return NarrowScores(self, weight, leverage, steps, shift, shift.isnan().any(1))


@stored("fit.narrow_scores")
@dataclass(frozen=True)
class NarrowScores(RowScores):
    """Whole blocks are formed only for the rows that a caller asks about."""

    linearization: NarrowLinearization

    narrow = True

    @property
    def curvature_trace(self) -> Tensor:
        return self.linearization.trace

    def curvature(self, rows: Tensor | slice) -> Tensor:
        return self._whole(self.linearization.curvature[rows], rows)

    def variance(self, rows: Tensor | slice) -> Tensor:
        core = self.linearization.variance[rows]
        usual = formulas.trace(core) / core.shape[1]
        whole = self._whole(core - usual[:, None, None] * torch.eye(core.shape[1]), rows)
        whole.diagonal(dim1=1, dim2=2).add_(usual[:, None])
        return whole

    def held(self, rows: Tensor | slice) -> Tensor:
        if self.linearization.held is not None:
            return self._whole(self.weight[rows, None, None] * self.linearization.held[rows], rows)
        size = self.steps.shape[1]
        return self.weight.new_zeros(()).expand(len(self.weight[rows]), size, size)

    def loo_variance(self, rows: slice = slice(None)) -> Tensor:
        if self.linearization.held is not None:
            return super().loo_variance(rows)
        return self.variance(rows)

    def _whole(self, core: Tensor, rows: Tensor | slice) -> Tensor:
        basis = self.linearization.basis[rows]
        what = f"Class-by-class blocks for {len(basis):,} rows"
        require_memory(16 * len(basis) * basis.shape[2] ** 2, what, "Use fewer rows or classes.")
        return basis.mT @ core @ basis
