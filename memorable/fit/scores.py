"""The per-row results of one fit, computed once from its linearization."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from memorable.codec import stored
from memorable.memory import chunks
from memorable.posterior import formulas
from memorable.posterior.base import Posterior

# 1 - leverage is a difference; past this gain it has lost too many digits to trust.
_ROUNDING_GAIN = 1e7


@stored("fit.linearization")
@dataclass(frozen=True)
class Linearization:
    """A fit as the formulas see it: float64, unweighted, and in the units of ``y``."""

    posterior: Posterior
    #: ``(n, C)``
    latent: Tensor
    #: ``(n, C)``
    residual: Tensor
    #: ``(n, B, B)``
    curvature: Tensor
    #: ``posterior.variance`` of the training rows, ``(n, B, B)``.
    variance: Tensor
    #: For an approximate ``H`` only: the curvature with which each row sits in it, ``(n, B, B)``
    #: or a view expanded to that. The eigenvalues of ``s held V`` must be under 1, for a group
    #: too. Zeros say that ``H`` is spread so thinly over the rows that it holds none of them.
    held: Tensor | None = None
    #: ``formulas.removal_gain``, where the family can compute it without cancellation.
    gain: Tensor | None = None
    #: The residual with which each row pulled on the model, if that is not the one it has now. It
    #: lies along that one.
    pulled: Tensor | None = None

    @property
    def pull(self) -> Tensor:
        """What removing a row takes away, ``(n, C)``."""
        return self.residual if self.pulled is None else self.pulled

    def scored(self, weight: Tensor) -> "RowScores":
        """What leaving out each row does, at these weights."""
        return RowScores.of(self, weight)


@stored("fit.row_scores")
@stored("foreign.drifting_scores")  # as version 2 tagged those with a drift
@dataclass(frozen=True)
class RowScores:
    """What leaving out each row does, by one Newton step."""

    linearization: Linearization
    #: ``(n,)``
    weight: Tensor
    #: ``tr(s Lambda V)``, ``(n,)``
    leverage: Tensor
    #: ``inv(I - s Lambda V) s alpha``, ``(n, B, T)``; NaN where it is undefined.
    steps: Tensor
    #: The row's latent with it minus without it, ``(n, C)``.
    shift: Tensor
    #: Where rounding has spoiled the step, ``(n,)``.
    imprecise: Tensor
    #: ``Fit.drift`` at the training rows.
    drift: Tensor | float = 0.0

    #: Whether directions of the latent cost so much that only those that matter are followed.
    narrow: ClassVar[bool] = False

    @classmethod
    def of(cls, fit: Linearization, weight: Tensor) -> "RowScores":
        """Apply the formulas to every row, a chunk at a time."""
        n, size, _ = fit.variance.shape
        parts = []
        for rows in chunks(n, 4 * size * size):
            variance, scale = fit.variance[rows], weight[rows, None, None]
            curvature, own = scale * fit.curvature[rows], variance
            held = curvature if fit.held is None else scale * fit.held[rows]
            if fit.gain is None:
                gain = formulas.removal_gain(variance, held)
                imprecise = ~(formulas.trace(gain) < _ROUNDING_GAIN)
            else:
                gain = fit.gain[rows]
                imprecise = formulas.trace(gain).isnan()
            if fit.held is not None:
                own = formulas.corrected_variance(variance, gain, curvature)
            steps = formulas.product(gain, scale * fit.pull[rows].reshape(len(gain), size, -1))
            shift = formulas.product(variance, steps).flatten(1)
            parts.append((formulas.leverage(own, curvature), steps, shift, imprecise))
        leverage, steps, shift, imprecise = map(torch.cat, zip(*parts, strict=True))
        return cls(fit, weight, leverage, steps, shift, imprecise)

    @property
    def loo_latent(self) -> Tensor:
        """Each row's latent without that row, ``(n, C)``."""
        return self.linearization.latent - self.shift - self.weight[:, None] * self.drift

    @property
    def undefined(self) -> Tensor:
        """The rows without which the others do not determine the fit."""
        return self.shift.isnan().any(1)

    @property
    def curvature_trace(self) -> Tensor:
        """``(n,)``"""
        return formulas.trace(self.linearization.curvature)

    def curvature(self, rows: Tensor | slice) -> Tensor:
        """The unweighted curvature of these rows, ``(k, B, B)``."""
        return self.linearization.curvature[rows]

    def variance(self, rows: Tensor | slice) -> Tensor:
        """The variance of their latents, ``(k, B, B)``."""
        return self.linearization.variance[rows]

    def held(self, rows: Tensor | slice) -> Tensor:
        """The weighted curvature that ``H`` holds for these rows, ``(k, B, B)``."""
        held = (
            self.linearization.curvature
            if self.linearization.held is None
            else self.linearization.held
        )
        return self.weight[rows, None, None] * held[rows]

    def pull(self, rows: Tensor | slice) -> Tensor:
        """The weighted residual of these rows, ``(k, B, T)``."""
        weighted = self.weight[rows, None] * self.linearization.pull[rows]
        return weighted.reshape(-1, *self.steps.shape[1:])

    def loo_variance(self, rows: slice = slice(None)) -> Tensor:
        """Each of these rows' variance without that row, ``(k, B, B)``."""
        if self.linearization.gain is not None:
            return formulas.product(self.variance(rows), self.linearization.gain[rows])
        return formulas.variance_without(self.variance(rows), self.held(rows))


# Each direction of a latent costs a deep network a backward pass, so its rows keep only a few. A
# row's residual is one of them, and so is its step.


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
        gain = formulas.removal_gain(self.variance, held)
        own = formulas.corrected_variance(self.variance, gain, curvature)
        # What is left out is taken to have the variance of what is kept.
        leverage = formulas.leverage(own, curvature) * torch.where(kept > 0, self.trace / kept, 1)
        pull = self.basis @ (weight[:, None] * self.pull)[..., None]
        steps = self.basis.mT @ (gain @ pull)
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
        return basis.mT @ core @ basis
