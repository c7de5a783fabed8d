"""From held-out logits, on any scale, to the chance of each label and of a blunder."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
from torch import Tensor

from memorable.applications.labels.search import minimise
from memorable.devices import CPU, to_numpy, to_tensor

# The share of blunders among very few rows. Without them, a quarter of the labels that got a chance
# over 99% were right, in 500 samples of 60 to 500 rows. The share fades over so many rows, or it
# would blur banking77's surest ranks.
_BLUNDERS, _FADE = 0.2, 1200


@dataclass(frozen=True)
class Labelled:
    """Labels ``(1, n)``; and ``(K, n)``, the logs of q and of ``e * blunder``."""

    labels: Tensor
    log_q: Tensor
    log_blunders: Tensor
    blunders: float


@dataclass(frozen=True)
class Calibration:
    """How a model's logits bear on the labels, before any noise is supposed."""

    #: A log slope, and a bias for each class.
    values: Tensor
    #: ``(K, K)``: the rows by their likeliest label and their given one.
    seen: Tensor
    #: From 1 for very few rows, or very few outside the commonest class, to 0 for many.
    few: float
    #: The share of the labels' entropy that the model explains.
    explained: float

    @classmethod
    def of(cls, z: Tensor, labels: Tensor) -> Self:
        """With wide priors about a slope of 2 and the classes' log shares."""
        size, n = z.shape
        given = to_tensor(np.eye(size), CPU)[labels[0]]
        counts = to_numpy(given.sum(0)) + 0.5
        start = np.r_[math.log(2), np.log(counts / counts.sum())]
        centre, spreads = to_tensor(start, CPU), to_tensor(np.r_[1, np.full(size, 3.0)], CPU)

        def loss(values: Tensor) -> Tensor:
            prior = ((values - centre) / spreads).square().sum() / 2
            return prior - _calibrated(values, z).gather(0, labels).sum()

        values, left = minimise(loss, start, np.r_[counts.sum(), 1 + counts / 4], 4 * z.numel())
        seen = _likeliest(_calibrated(values, z)) @ given + 0.1 / size
        few = math.exp(-min(n, 2 * (counts.sum() - counts.max())) / _FADE)
        return cls(values, seen, few, 1 + left / (counts @ start[1:]))

    def read(self, z: Tensor, labels: Tensor) -> Labelled:
        """A blunder goes to a class that is plausible, and that the model is seen to confuse."""
        log_q = _calibrated(self.values, z)
        confused = (self.seen / self.seen.sum(1, keepdim=True)).T @ _likeliest(log_q)
        share = max(_BLUNDERS * self.few, 1e-300)
        log_blunders = ((confused.log() + log_q) / 2).log_softmax(0) + math.log(share)
        return Labelled(labels, log_q, log_blunders, share)


def _calibrated(values: Tensor, z: Tensor) -> Tensor:
    return (values[0].exp() * z + values[1:, None]).log_softmax(0)


def _likeliest(log_q: Tensor) -> Tensor:
    """One-hot, but shared between ties, so that rounding decides nothing."""
    return (50 * log_q).softmax(0)
