"""The penalised loss of a linear model, and its Hessian in each of three forms."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from memorable.families.linear.design import Design
from memorable.fit import Linearization
from memorable.likelihoods import Likelihood
from memorable.posterior.classwise import Classwise, Diagonal, SeparateOutputs, gram_diagonals
from memorable.posterior.features import Features
from memorable.posterior.formulas import trace
from memorable.posterior.inversion import stable_inverse
from memorable.posterior.weight_space import WeightSpace, hessian, variances

LinearPosterior = WeightSpace | SeparateOutputs


@dataclass(frozen=True)
class Objective:
    """``sum_i s_i loss(y_i, Q W phi_i + offset) + sum penalty W^2 / 2``.

    Weights ``W`` come as ``(k, R, d)`` and sample weights as ``(k, n)``, for k problems at once.
    """

    design: Design
    features: Features
    likelihood: Likelihood
    target: Tensor
    delta: float
    #: ``Q``, ``(C, R)``
    contrasts: Tensor
    #: ``(C,)``: far below 0 for a class without weight, which has no finite optimum.
    offset: Tensor

    @property
    def penalty(self) -> Tensor:
        """The prior precision of each feature's weight, ``(d,)``."""
        return self.delta * self.design.norms

    @cached_property
    def _has_offset(self) -> bool:
        return bool(self.offset.any())

    def in_float32(self) -> "Objective":
        """The same at half the precision, for ``latent`` and ``gradient`` alone."""
        return replace(
            self,
            design=replace(self.design, norms=self.design.norms.float()),
            features=Features.of(self.features.dense().float()),
            target=self.target.float(),
            contrasts=self.contrasts.float(),
            offset=self.offset.float(),
        )

    def constant(self, weight: Tensor) -> tuple[Tensor, float]:
        """A constant latent ``(R,)`` to start from, and the mean expected curvature there."""
        level = self.likelihood.level(self.target, weight).nan_to_num(0, 0, 0)
        curvature = self.likelihood.curvature((level + self.offset)[None])[0]
        bend = (self.contrasts.T @ curvature @ self.contrasts).diagonal().mean()
        return level @ self.contrasts, float(bend)

    def latent(self, weights: Tensor, features: Features | None = None) -> Tensor:
        """``(k, n, C)``, of the training rows by default. Rows are the last axis in memory."""
        flat = (self.contrasts @ weights).flatten(0, 1)
        latent = (features or self.features).times_transposed(flat)
        latent = latent.reshape(len(weights), len(self.offset), -1).mT
        return latent + self.offset if self._has_offset else latent

    def evaluate(self, weights: Tensor, sample_weight: Tensor) -> tuple[Tensor, Tensor]:
        """The objective ``(k,)`` and its gradient ``(k, R, d)``."""
        loss, residual = self.likelihood.loss_and_residual(self.latent(weights), self.target)
        value = (loss * sample_weight).sum(1) + (self.penalty * weights * weights).sum((1, 2)) / 2
        return value, self._gradient(weights, sample_weight, residual)

    def gradient(self, weights: Tensor, sample_weight: Tensor) -> Tensor:
        """The gradient alone, which is faster."""
        residual = self.likelihood.rough_residual(self.latent(weights), self.target)
        return self._gradient(weights, sample_weight, residual)

    def _gradient(self, weights: Tensor, sample_weight: Tensor, residual: Tensor) -> Tensor:
        weighted = residual.mT.mul_(sample_weight[:, None]).flatten(0, 1)
        pull = self.features.transposed_times(weighted.T).T
        pull = self.contrasts.T @ pull.reshape(len(weights), len(self.offset), -1)
        return self.penalty * weights - pull

    def curvature(self, latent: Tensor) -> Tensor:
        """``(..., n, B, B)``. Least-squares targets share one Hessian, so B is 1 for them."""
        if self.likelihood.quadratic:
            return self.likelihood.curvature(latent[..., :1])
        return self.likelihood.curvature(latent, self.target)

    def factor(self, form: str, weights: Tensor, weight: Tensor) -> tuple[LinearPosterior, float]:
        """``H`` at ``weights`` ``(1, R, d)`` in the named form, and its inverse's error."""
        latent = self.latent(weights)[0]
        if form == "exact":
            curvature, contrasts = weight[:, None, None] * self.curvature(latent), self.contrasts
            if len(contrasts) > 1:
                curvature = contrasts.T @ curvature @ contrasts
            inverse, error = stable_inverse(hessian(self.features, curvature, self.penalty))
            return WeightSpace(self.design, inverse, contrasts), error
        latent = latent[:, :1] if self.likelihood.quadratic else latent
        own = weight[:, None] * self.likelihood.curvature_diagonal(latent, self.target)
        # A masked class has next to no curvature, and its free intercept needs some.
        penalty = self.penalty + (self.offset[: own.shape[1], None] != 0)
        if form == "classwise":
            inverse, error = stable_inverse(self.features.grams(own) + torch.diag_embed(penalty))
            return Classwise(self.design, inverse), error
        return Diagonal(self.design, 1 / (gram_diagonals(self.features, own) + penalty)), 0.0

    def sketch(self, weights: Tensor, weight: Tensor, n_rows: int) -> WeightSpace:
        """A cheap likeness of the exact ``H``, from about ``n_rows`` rows, to precondition with."""
        curvature = weight[:, None, None] * self.curvature(self.latent(weights)[0])
        curvature = self.contrasts.T @ curvature @ self.contrasts
        size = trace(curvature)
        # Systematic sampling in proportion to curvature: it needs no random numbers.
        chance = (n_rows * size / size.sum()).clamp(max=1)
        passed = chance.cumsum(0)
        taken = passed.floor() > (passed - chance).floor()
        own, parts, diagonal = curvature.diagonal(dim1=1, dim2=2), [], self.penalty
        for rows, phi in self.features.chunks():
            parts.append(phi[taken[rows]])
            diagonal = diagonal + own[rows].T @ phi.square()
        scaled = curvature[taken] / chance[taken, None, None]
        rough = hessian(Features.of(torch.cat(parts)), scaled, self.penalty)
        # A sample misses rare features, and would call their directions flat.
        rough.diagonal().clamp_(min=diagonal.flatten())
        return WeightSpace(self.design, stable_inverse(rough)[0], self.contrasts)

    def preconditioner(self, posterior: LinearPosterior) -> Callable[[Tensor], Tensor]:
        """``inv(H)`` as a function of gradients ``(k, R, d)``."""
        if isinstance(posterior, WeightSpace):
            return lambda slope: (slope.flatten(1) @ posterior.inverse).reshape(slope.shape)
        return lambda slope: self.contrasts.T @ posterior.solve(self.contrasts @ slope)

    def linearize(
        self, posterior: LinearPosterior, weights: Tensor, weight: Tensor
    ) -> Linearization:
        """The fit at ``weights`` ``(1, R, d)``, as the shared formulas take it."""
        if isinstance(posterior, WeightSpace) and len(posterior.contrasts) == 1:
            spread, latent = self.features.quadratics_and_times(
                posterior.inverse[None], weights[0].T
            )
            residual = self.likelihood.residual(latent, self.target)
            curvature = self.curvature(latent)
            return Linearization(posterior, latent, residual, curvature, spread[..., None])
        latent = self.latent(weights)[0].contiguous()
        curvature, held = self.curvature(latent), None
        if isinstance(posterior, WeightSpace):
            variance = posterior.from_contrasts(variances(self.features, posterior.inverse))
        else:
            own, spread = curvature.diagonal(dim1=1, dim2=2), posterior.own_variance(self.features)
            share = posterior.held(self.features, spread, weight[:, None] * own)
            variance, held = torch.diag_embed(spread), torch.diag_embed(share * own)
        residual = self.likelihood.residual(latent, self.target).contiguous()
        return Linearization(posterior, latent, residual, curvature, variance, held)
