"""The fit on all rows against which refits are compared, and checks of that comparison.

An effect is the difference of two fits that were made in the same way. A model that another library
trained was not made as its refits are, so a refit on all its rows stands in for it.
"""

import warnings
from collections.abc import Callable
from enum import Enum
from weakref import WeakKeyDictionary

import numpy as np
import torch

from memorable.devices import CPU, Array, to_numpy, to_tensor
from memorable.exceptions import UnreliableScoresWarning
from memorable.fit.fit import Fit

# Outputs are the same within this share of their spread: rounding, or a solver's tolerance.
_ROUNDING, _TOLERANCE = 1e-4, 0.02
# They differ as seeds do within this many times the gap between two seeds, the largest of so many.
_TIMES_THE_NOISE, _SEEDS = 2.0, 3
# A model whose loss is this many times that of its refits did not learn from these rows.
_WORSE = 1.2
#: The training rows at which fits are compared.
COMPARED_ROWS = 2000

_BASELINES: "WeakKeyDictionary[Fit, Fit]" = WeakKeyDictionary()


class Match(Enum):
    """How a refit on all rows compares with the model that it should repeat."""

    EXACT = "exact"
    WITHIN_NOISE = "within the noise of seeds"
    OFF = "off"


def compare(given: Array, refitted: Callable[[int | None], Array]) -> Match:
    """``refitted`` gives the same outputs after a refit with a seed, or with the model's own."""
    first, spread = refitted(None), np.linalg.norm(given - given.mean(0))
    gap = np.linalg.norm(given - first)
    if gap <= _ROUNDING * spread + 1e-9 * np.linalg.norm(given):
        return Match.EXACT
    gaps = (np.linalg.norm(refitted(seed) - first) for seed in range(1, 1 + _SEEDS))
    close = gap <= _TOLERANCE * spread or any(gap <= _TIMES_THE_NOISE * each for each in gaps)
    return Match.WITHIN_NOISE if close else Match.OFF


def warn_of_other_training() -> None:
    """For a ``Match.OFF``."""
    warnings.warn(
        "A refit on all the rows does not give this model, so these results are those of another "
        "training. Pass the rows that it was fitted on, and give what else fit was told in params, "
        "such as sample_weight, init_score or eval_set. A model from load_model has lost its "
        "settings: set them again.",
        UnreliableScoresWarning,
        stacklevel=4,
    )


def match_of(fit: Fit) -> Match:
    """Refit on all rows, and keep that as the ``baseline``."""
    some = slice(None, None, max(1, len(fit.weight) // COMPARED_ROWS))
    rows, losses = fit.rows[some], []
    target, weight = (to_tensor(each[some], CPU) for each in (fit.data.target, fit.weight))
    # Many models give their training rows their own targets, and then differ only between them.
    between = fit.rows_between(rows)

    def outputs(model: Fit) -> Array:
        latent = model.latent(rows).cpu()
        losses.append(float(weight @ fit.likelihood.deviance(latent, target)))
        return to_numpy(latent if between is None else torch.cat([latent, model.latent(between)]))

    def refitted(seed: int | None) -> Array:
        again = fit.refit(fit.weight, seed)
        _BASELINES.setdefault(fit, again)
        return outputs(again)

    match = compare(outputs(fit), refitted)
    if match is not Match.WITHIN_NOISE or losses[0] <= _WORSE * max(losses[1:]):
        return match
    for seed in range(_SEEDS, 2 * _SEEDS):
        refitted(1 + seed)
    return Match.OFF if losses[0] > _WORSE * max(losses[1:]) + np.ptp(losses[1:]) else match


def baseline(fit: Fit) -> Fit:
    """``fit`` as its refits are made. It warns if that is another model."""
    if not fit.adopted:
        return fit
    if fit not in _BASELINES:
        if not fit.trainer.stochastic:  # the optimum; adopting has warned if that is far away
            _BASELINES[fit] = fit.refit(fit.weight)
        elif match_of(fit) is Match.OFF:
            del _BASELINES[fit]
            warn_of_other_training()
            return fit.refit(fit.weight)
    return _BASELINES[fit]
