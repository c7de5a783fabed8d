"""Jackknife+ prediction intervals (Barber, Candès, Ramdas and Tibshirani, 2021)."""

import math

import numpy as np
import torch
from tqdm.auto import tqdm

from memorable.devices import Array, to_numpy, to_tensor
from memorable.fit.with_posterior import HasPosterior
from memorable.memory import chunks
from memorable.rows import Rows


def jackknife_plus(fit: HasPosterior, X: Rows, level: float) -> Array:
    """Bounds ``(m, 2)``, or ``(m, n_targets, 2)``.

    Each row offers the prediction without it, plus and minus its own leave-one-out error, and the
    bounds are quantiles of those. A row with no leave-one-out offers an infinite error.
    """
    likelihood, device = fit.likelihood, fit.device
    present = to_tensor(np.flatnonzero(fit.weight), device, None)
    # Rounded first, since (1 - 0.9) * 10 is a little under 1.
    rank = math.floor(round((1 - level) * (len(present) + 1), 9))
    if rank < 1:
        raise ValueError(
            f"An interval at level={level} needs {math.ceil(round(level / (1 - level), 6)):,} "
            f"training rows or more, and there are {len(present):,}. Lower the level."
        )
    target = to_tensor(fit.data.target, device)
    errors = (target - likelihood.mean(fit.scores.loo_latent.to(device))).abs()[present]
    latent = fit.latent(X)
    bounds = np.empty((*latent.shape, 2))
    parts = list(chunks(len(latent), target.numel() // 2))
    for part in tqdm(parts, desc="Intervals", unit="chunk", delay=5, leave=False):
        without = likelihood.mean(latent[part, None] - fit.effects(X[part])[:, present])
        for side, sign in enumerate((-1, 1)):
            offers = to_numpy((sign * without + errors).nan_to_num(torch.inf, torch.inf))
            offers.partition(-rank, axis=1)
            bounds[part, :, side] = sign * offers[:, -rank]
    bounds = to_numpy(likelihood.nearest_target(to_tensor(bounds, device)))
    return bounds[:, 0] if bounds.shape[1] == 1 else bounds
