"""What the ``"auto"`` settings of training come to."""

import math
from typing import Any

import numpy as np
import torch
from sklearn.linear_model import RidgeCV
from sklearn.neighbors import NearestNeighbors

from memorable.devices import Array
from memorable.families.net.mlp import MLP, moments
from memorable.fit import Data
from memorable.memory import CHUNK_VALUES

_NOISE_ROWS = 1000
# A smaller share of the variance would leave the prior no say, and leverage at 1.
_LEAST_NOISE = 0.01


def batch_size(n_rows: int) -> int:
    """All the rows while they are few, and then as many as keep an epoch's steps in bounds."""
    if n_rows <= 256:
        return n_rows
    return 128 if n_rows <= 100_000 else 512


def n_epochs(steps_per_epoch: int) -> int:
    """More rows get more steps, but fewer passes."""
    return max(10, math.ceil(200 / math.sqrt(steps_per_epoch)))


def learning_rate(n_steps: int, source: Any, optimizer: Any) -> float:
    """The first rate. Short runs must cover the same distance as long ones, in longer steps."""
    if optimizer is torch.optim.LBFGS:
        return 1.0
    highest = 0.01  # for a network whose shape is not known
    if isinstance(source, MLP):
        highest = 0.03 * min(1, math.sqrt(64 / max(source.sizes[:-1])))
    return min(highest, max(0.002, 0.6 / math.sqrt(max(1, n_steps))))


def noise_before_training(data: Data) -> Array:
    """Each target's noise variance, as the lesser of two estimates that err on the high side.

    They are the leave-one-out error of ridge regression, and half the mean squared gap between
    nearest neighbours. Both use distinct rows, since a copy would vouch for its original.
    """
    n_targets, present = data.target.shape[1], np.flatnonzero(data.weight)
    variance = moments(data.target, data.weight)[1] ** 2
    most = max(_NOISE_ROWS, CHUNK_VALUES // max(200, data.X[0].size))
    present = present[:: math.ceil(len(present) / most)]
    table = np.hstack([data.X[present].reshape(len(present), -1), data.target[present]])
    table = np.unique(table, axis=0)
    table = table[:: math.ceil(len(table) / _NOISE_ROWS)]
    if len(table) < 5:
        return variance
    mean, spread = moments(table, np.ones(len(table)))
    table = (table - mean) / spread
    X, y = table[:, :-n_targets], table[:, -n_targets:]
    ridge = RidgeCV(np.logspace(-2, 4, 7), store_cv_results=True).fit(X, y)
    linear = ridge.cv_results_.reshape(len(y), n_targets, -1).mean(0).min(1)
    nearest = NearestNeighbors(n_neighbors=1).fit(X).kneighbors(return_distance=False)[:, 0]
    local = ((y - y[nearest]) ** 2).mean(0) / 2
    return np.asarray(variance * np.minimum(linear, local).clip(_LEAST_NOISE, 1))


def noise_of_fit(data: Data, latent: Array) -> Array:
    """Each target's mean squared error under a network that was trained elsewhere."""
    error = np.average((data.target - latent) ** 2, axis=0, weights=data.weight)
    return np.asarray(np.maximum(error, 1e-6 * moments(data.target, data.weight)[1] ** 2))
