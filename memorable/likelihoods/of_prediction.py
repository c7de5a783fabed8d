"""The loss of another library's regressor, as a function of its prediction."""

from dataclasses import dataclass

import torch
from torch import Tensor

from memorable.likelihoods.base import Likelihood
from memorable.likelihoods.gaussian import Gaussian


@dataclass(frozen=True, kw_only=True)
class OfMean(Gaussian):
    """The loss of a likelihood with a log link. Only ``loss`` and ``residual`` follow it."""

    inner: Likelihood

    def loss(self, latent: Tensor, target: Tensor) -> Tensor:
        return self.inner.loss(_positive(latent).log(), target)

    def residual(self, latent: Tensor, target: Tensor) -> Tensor:
        return self.inner.residual(_positive(latent).log(), target) / _positive(latent)


@dataclass(frozen=True, kw_only=True)
class Pinball(Gaussian):
    """The loss that a quantile minimises. Only ``loss`` and ``residual`` follow it."""

    quantile: float

    def loss(self, latent: Tensor, target: Tensor) -> Tensor:
        return (self.residual(latent, target) * (target - latent)).sum(-1)

    def residual(self, latent: Tensor, target: Tensor) -> Tensor:
        return self.quantile - (target < latent).to(latent.dtype)


def _positive(mean: Tensor) -> Tensor:
    """A first-order effect can take a small mean below 0."""
    return mean.clamp(min=torch.finfo(torch.float32).eps * 1e-3)
