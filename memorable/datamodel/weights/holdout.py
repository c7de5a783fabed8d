"""Pairs of subsets that take no part in the estimate, and all that they measure."""

from dataclasses import dataclass

import numpy as np

from memorable.codec import stored
from memorable.datamodel.weights.tally import Columns, Estimate
from memorable.devices import Array
from memorable.ranking import moved_columns


def summarize(outputs: Array) -> Array:
    """``(pairs, 2, repeats, columns)`` as ``(pairs, 4, columns)``.

    The four are both mean outputs, the variance between runs, and the variance of the mean gap.
    """
    n_repeats, means = outputs.shape[2], outputs.mean(2)
    if n_repeats == 1:
        return np.concatenate([means, np.zeros_like(means)], axis=1)
    noise = outputs.var(2, ddof=1).mean(1)
    gap_noise = (outputs[:, 0] - outputs[:, 1]).var(1, ddof=1) / n_repeats
    return np.concatenate([means, noise[:, None], gap_noise[:, None]], axis=1)


@stored("datamodel.holdout")
@dataclass(frozen=True)
class Holdout:
    """The masks ``(pairs, 2, N)`` and summaries ``(pairs, 4, n_asked)`` of held-out pairs."""

    pairs: Array
    summaries: Array
    n_repeats: int

    @property
    def masks(self) -> Array:
        """``(subsets, N)``"""
        return self.pairs.reshape(-1, self.pairs.shape[2])

    @property
    def retrained(self) -> Array:
        """Mean outputs, ``(subsets, n_asked)``."""
        return self.summaries[:, :2].reshape(-1, self.summaries.shape[2])

    def noise_variance(self) -> float:
        """The variance between runs on one subset, averaged over columns."""
        return float(self.summaries[:, 2].mean()) if len(self.pairs) else np.nan

    def omega(self, columns: Columns, estimate: Estimate, inclusion_prob: float) -> float:
        """The mean squared gap within a pair, less its noise and each query's own weight."""
        if not len(self.pairs):
            return np.nan
        gaps, noise = self.summaries[:, 0] - self.summaries[:, 1], self.summaries[:, 3].copy()
        at, own = entries = columns.own_entries()
        signs = self.pairs[:, 0, own].astype(float) - self.pairs[:, 1, own]
        gaps[:, at] -= signs * np.nan_to_num(estimate.weights[entries])
        noise[:, at] += (signs * np.nan_to_num(estimate.errors[entries])) ** 2
        differing = 2 * min(inclusion_prob, 1 - inclusion_prob)
        return max(0.0, float((gaps**2 - noise).mean()) / differing)

    def r_squared(self, predicted: Array) -> tuple[float, float]:
        """R² over all columns together, and the most that the noise between runs allows."""
        retrained = self.retrained
        if not moved_columns(retrained).any():
            return np.nan, np.nan
        total = retrained.var(0).mean()
        error = ((predicted - retrained) ** 2).mean()
        return float(1 - error / total), float(1 - self.noise_variance() / self.n_repeats / total)
