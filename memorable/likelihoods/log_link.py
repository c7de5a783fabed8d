"""Targets that are never negative, whose latent is the logarithm of their mean."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from memorable.codec import stored
from memorable.devices import Array
from memorable.exceptions import name_rows
from memorable.likelihoods.base import MASKED_LATENT, Expectations, Likelihood

# Counts that vary no more than Poisson noise does may still have a trend.
_LEAST_LOG_SPREAD = 0.3


class LogLink(Likelihood):
    """What they share."""

    def mean(self, latent: Tensor) -> Tensor:
        return latent.exp()

    def link(self, mean: Tensor) -> Tensor:
        return mean.log()

    def mean_slope(self, latent: Tensor) -> Tensor:
        return torch.diag_embed(latent.exp())

    def encode(self, y: Array) -> Array:
        if (y < 0).any():
            raise ValueError(
                f"likelihood={self.name!r} needs y >= 0; y is negative for {name_rows(y < 0)}."
            )
        return super().encode(y)

    def nearest_target(self, target: Tensor) -> Tensor:
        return target.clamp(min=0)

    def outcomes(self, target: Array) -> Array:
        return target

    def free_outputs(self, seen: Array, n_outputs: int) -> tuple[Array, Array]:
        return super().free_outputs(seen, n_outputs)[0], np.where(seen, 0, MASKED_LATENT)


@stored("likelihood.poisson")
@dataclass(frozen=True)
class Poisson(LogLink):
    """Counts, or rates whose sample weight is their exposure."""

    name = "poisson"

    def loss(self, latent: Tensor, target: Tensor) -> Tensor:
        return (latent.exp() - target * latent + torch.lgamma(target + 1)).sum(-1)

    def deviance(self, latent: Tensor, target: Tensor) -> Tensor:
        return 2 * (torch.xlogy(target, target) - target * (latent + 1) + latent.exp()).sum(-1)

    def residual(self, latent: Tensor, target: Tensor) -> Tensor:
        return target - latent.exp()

    def curvature(self, latent: Tensor, target: Tensor | None = None) -> Tensor:
        return self.mean_slope(latent)

    def loss_and_residual(self, latent: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        mean = latent.exp()
        return (mean - target * latent).sum(-1), target - mean

    def first_guess(self, target: Tensor, level: float) -> Tensor:
        return (target + math.exp(min(level, math.log(0.5)))).log()

    def latent_units(self, mean: Array, spread: Array) -> tuple[Array, Array] | None:
        if not mean.all():
            return None
        # The spread of a log-normal rate that explains the variance beyond Poisson's.
        of_log = np.sqrt(np.log1p(((spread**2 - mean) / mean**2).clip(min=0)))
        return of_log.clip(min=_LEAST_LOG_SPREAD), np.log(mean)

    def expect(self, mean: Tensor, variance: Tensor, target: Tensor) -> Expectations:
        raised = self.predictive_latent(mean, variance)
        loss = self.loss(raised, target) + (target * variance).sum(1) / 2
        return Expectations(loss, self.residual(raised, target), self.curvature(raised))

    def predictive_latent(self, mean: Tensor, variance: Tensor) -> Tensor:
        return mean + variance / 2

    def predictive_variance(self, mean: Tensor, variance: Tensor) -> Tensor:
        rate = self.predictive_latent(mean, variance).exp()
        return rate + rate**2 * variance.expm1()


@stored("likelihood.tweedie")
@dataclass(frozen=True)
class Tweedie(LogLink):
    """A variance in proportion to ``mean ** power``, for a power from 1 to 2; 2 is the Gamma.

    The loss is half the deviance, which is convex in the latent over that range.
    """

    power: float
    name: str = "tweedie"

    free_dispersion = True

    def loss(self, latent: Tensor, target: Tensor) -> Tensor:
        p, positive = self.power, target > 0
        excess = torch.where(positive, target.log() - latent, 0.0)
        scaled = excess.exp() * _power_less_one(excess, 1 - p) - _power_less_one(excess, 2 - p)
        if p < 2:
            scaled = torch.where(positive, scaled, 1 / (2 - p))
        return (scaled * ((2 - p) * latent).exp()).sum(-1)

    def residual(self, latent: Tensor, target: Tensor) -> Tensor:
        return (target - latent.exp()) / self.target_per_residual(latent)

    def curvature(self, latent: Tensor, target: Tensor | None = None) -> Tensor:
        p, mean = self.power, latent.exp()
        blend = mean if target is None else (2 - p) * mean + (p - 1) * target
        return torch.diag_embed(blend / self.target_per_residual(latent))

    def target_per_residual(self, latent: Tensor) -> Tensor:
        return ((self.power - 1) * latent).exp()

    def encode(self, y: Array) -> Array:
        if self.power == 2 and (y <= 0).any():
            raise ValueError(
                f"likelihood={self.name!r} needs y > 0 (its power is 2); y is 0 or negative for "
                f"{name_rows(y <= 0)}. For zeros, use likelihood='tweedie' with a power under 2."
            )
        return super().encode(y)

    def nearest_target(self, target: Tensor) -> Tensor:
        return target.clamp(min=math.exp(MASKED_LATENT) * (self.power == 2))


def _power_less_one(log: Tensor, power: float) -> Tensor:
    """``(x ** power - 1) / power`` from ``log x``, which keeps its digits as the power nears 0."""
    return (power * log).expm1() / power if power else log
