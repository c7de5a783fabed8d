"""Class labels under label smoothing. Targets stay one-hot, so that margins keep their meaning."""

import math
from dataclasses import dataclass

from torch import Tensor

from memorable.codec import stored
from memorable.likelihoods.categorical import Bernoulli, Categorical, Softmax


class _Smoothed(Categorical):
    """The loss of a target that gives the share ``smoothing`` evenly to all the classes."""

    smoothing: float

    def loss(self, latent: Tensor, target: Tensor) -> Tensor:
        even = -self.logits(latent).log_softmax(-1).mean(-1)
        return (1 - self.smoothing) * super().loss(latent, target) + self.smoothing * even

    def residual(self, latent: Tensor, target: Tensor) -> Tensor:
        return self._soft(target) - self.mean(latent)

    def rough_residual(self, latent: Tensor, target: Tensor) -> Tensor:
        return super().rough_residual(latent, self._soft(target))

    def deviance(self, latent: Tensor, target: Tensor) -> Tensor:
        count = max(2, target.shape[-1])
        other = self.smoothing / count
        own = 1 - (count - 1) * other
        entropy = -own * math.log(own) - (count - 1) * other * math.log(other)
        return 2 * (self.loss(latent, target) - entropy)

    def _soft(self, target: Tensor) -> Tensor:
        return (1 - self.smoothing) * target + self.smoothing / max(2, target.shape[-1])


@stored("likelihood.smoothed_bernoulli")
@dataclass(frozen=True)
class SmoothedBernoulli(_Smoothed, Bernoulli):
    """Two classes."""

    smoothing: float


@stored("likelihood.smoothed_softmax")
@dataclass(frozen=True)
class SmoothedSoftmax(_Smoothed, Softmax):
    """Three or more."""

    smoothing: float


def smoothed(n_classes: int, smoothing: float) -> Categorical:
    """As ``categorical``."""
    return SmoothedBernoulli(smoothing) if n_classes == 2 else SmoothedSoftmax(n_classes, smoothing)
