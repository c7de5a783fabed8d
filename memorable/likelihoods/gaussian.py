"""Squared error."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from memorable.codec import stored
from memorable.devices import Array, constant
from memorable.likelihoods.base import Expectations, Likelihood


@stored("likelihood.gaussian")
@dataclass(frozen=True)
class Gaussian(Likelihood):
    """Independent targets, with one noise variance for all or one each."""

    noise: float | tuple[float, ...] = 1.0

    name = "gaussian"
    quadratic = free_dispersion = True

    @property
    def noise_variance(self) -> float | tuple[float, ...]:
        return self.noise

    def _precision(self, latent: Tensor) -> Tensor:
        if isinstance(self.noise, tuple):
            noise = constant(self.noise, latent.device, latent.dtype)
            return noise.reciprocal().expand(latent.shape[-1])
        return latent.new_full(latent.shape[-1:], 1 / self.noise)

    def loss(self, latent: Tensor, target: Tensor) -> Tensor:
        normalizer = (2 * math.pi / self._precision(latent)).log().sum()
        return (self.deviance(latent, target) + normalizer) / 2

    def deviance(self, latent: Tensor, target: Tensor) -> Tensor:
        return (self.residual(latent, target) * (target - latent)).sum(-1)

    def residual(self, latent: Tensor, target: Tensor) -> Tensor:
        return (target - latent) * self._precision(latent)

    def curvature(self, latent: Tensor, target: Tensor | None = None) -> Tensor:
        return torch.diag(self._precision(latent)).expand(*latent.shape, -1)

    def mean(self, latent: Tensor) -> Tensor:
        return latent

    def link(self, mean: Tensor) -> Tensor:
        return mean

    def mean_slope(self, latent: Tensor) -> Tensor:
        return torch.diag_embed(torch.ones_like(latent))

    def step_length(self, step: Tensor) -> Tensor:
        return (step.abs() * self._precision(step).sqrt()).amax(-1)

    def latent_units(self, mean: Array, spread: Array) -> tuple[Array, Array]:
        return spread, mean

    def expect(self, mean: Tensor, variance: Tensor, target: Tensor) -> Expectations:
        loss = self.loss(mean, target) + (self._precision(mean) * variance).sum(1) / 2
        return Expectations(loss, self.residual(mean, target), self.curvature(mean))

    def predictive_latent(self, mean: Tensor, variance: Tensor) -> Tensor:
        return mean

    def predictive_variance(self, mean: Tensor, variance: Tensor) -> Tensor:
        return variance + mean.new_tensor(self.noise)
