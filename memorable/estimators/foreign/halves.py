"""A model with no formula, refitted on halves of its rows; and the effects that they give."""

import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from tqdm.auto import tqdm

from memorable.codec import stored
from memorable.copies import first_copies, without_common_values
from memorable.devices import CPU, Array, to_numpy, to_tensor
from memorable.exceptions import UnreliableScoresWarning
from memorable.fit import Fit
from memorable.fit.outputs import QueryOutput
from memorable.memory import cause_of_failure, chunks
from memorable.ranking import mean_rank_correlation
from memorable.surrogate import Surrogate

# The check takes a tenth of the rows as its queries, and at most this many.
_CHECKED_ROWS, _FEWEST_CHECKS = 100, 6
# A fidelity is no better than chance if over this share of so many shuffled checks reach it.
_CHANCE, _SHUFFLES = 0.05, 200
# Refitting the steps of a Pipeline too may lower a fidelity by this much without a warning.
_LOST_TO_STEPS = 0.3

# They are large, and the refits give them again, so they are never saved.
_SURROGATES: "WeakKeyDictionary[Halves, Surrogate]" = WeakKeyDictionary()


@stored("foreign.halves")
@dataclass(frozen=True, eq=False)
class Halves:
    """Pairs of refits, each on the rows that the other lacks. They serve every later query."""

    pairs: list[list[Fit]]

    @classmethod
    def of(cls, fit: Fit, n_subsets: int, seed: int) -> "Halves":
        """A pair that fails is left out, with a warning."""
        rng = np.random.default_rng([seed, 0])
        masks = rng.random(((n_subsets + 1) // 2, len(fit.weight))) < 0.5
        return cls(_refits(fit, [[each, ~each] for each in masks], rng, "Retraining"))

    def effects(self, fit: Fit, X: Any, along: Array | None) -> Array:
        """As ``HasEffects.effects``."""
        models = [each for pair in self.pairs for each in pair]
        offsets = np.array([each.weight > 0 for each in models], np.float32) - 0.5
        if self not in _SURROGATES:
            inside = offsets.reshape(len(self.pairs), 2, -1) > 0
            latents = np.array([to_numpy(each.latent(fit.rows)) for each in models])
            latents, share = latents.reshape(*inside.shape, -1), (fit.weight > 0) / 2
            X_all = fit.data.X.values
            _SURROGATES[self] = Surrogate.of(
                X_all, fit.data, fit.likelihood, share, inside, latents
            )
        surrogate, parts = _SURROGATES[self], []
        for rows in chunks(X.shape[0], fit.data.target.size // 2):
            found = surrogate.effects(X[rows].values)
            retrained = np.array([to_numpy(each.latent(X[rows])) for each in models])
            predicted = np.moveaxis(offsets @ found, 1, 0)
            if fit.likelihood.competing:  # the classes share the factor that suits the margin
                top = np.eye(found.shape[2])[retrained.mean(0).argmax(1)]
                pair = to_tensor(retrained, CPU), to_tensor(top, CPU)
                gradient = to_numpy(fit.likelihood.margin_gradient(*pair).mean(0))
                retrained = to_numpy(fit.likelihood.margin(*pair))[..., None]
                predicted = (predicted * gradient).sum(2, keepdims=True)
            # A row does about half as much among all the rows as it does among half of them.
            found = found * surrogate.scale(retrained, predicted)[:, None] / 2
            parts.append(found if along is None else found @ along[rows, :, None])
        return np.concatenate(parts)


def check_fidelity(fit: Fit, halves: Halves, n_subsets: int, seed: int, truth: Fit) -> float:
    """The LDS of ``influence`` on fresh halves, at rows that none of those halves holds.

    ``truth`` is what is refitted on them: the fit itself, or its whole Pipeline if that can be.
    """
    rng, present = np.random.default_rng([seed, 1]), np.flatnonzero(fit.weight)
    rows = np.sort(rng.choice(present, np.clip(len(present) // 10, 1, _CHECKED_ROWS), False))
    masks = rng.random((max(n_subsets // 2, _FEWEST_CHECKS), len(fit.weight))) < 0.5
    first = without_common_values(first_copies(truth.data.X.values))
    masks[:, np.isin(first, first[rows])] = False  # a query's own copy is too easy to find
    X, name = fit.rows[rows], "margin" if fit.likelihood.classifies else "latent"
    measure = QueryOutput(name, fit.likelihood, to_tensor(fit.data.target[rows], CPU))
    models = [each for (each,) in _refits(fit, [[each] for each in masks], rng, "Checking")]
    retrained = np.array([to_numpy(measure(each.latent(X))).ravel() for each in models])
    kept = np.array([each.weight > 0 for each in models], dtype=float)
    parts = [
        kept
        @ to_numpy(
            measure.change(fit.latent(X[at]), to_tensor(halves.effects(fit, X[at], None), CPU), at)
        )
        for at in chunks(len(rows), fit.data.target.size // 4)
    ]
    predicted = np.moveaxis(np.concatenate(parts), 1, 0).reshape(retrained.shape)
    found = frozen = mean_rank_correlation(predicted, retrained)
    if truth is not fit:
        with suppress(ValueError):  # as for a category that a half lacks
            latents = [truth.refit(each.weight, seed).latent(truth.rows[rows]) for each in models]
            retrained = np.array([to_numpy(measure(each)).ravel() for each in latents])
            found = mean_rank_correlation(predicted, retrained)
    chance = [
        mean_rank_correlation(rng.permutation(predicted), retrained) for _ in range(_SHUFFLES)
    ]
    if found < frozen - _LOST_TO_STEPS:
        warnings.warn(
            f"These effects predict fresh refits of the whole Pipeline poorly (fidelity_ is "
            f"{found:.2f}). They hold its steps fixed, and those depend much on the rows. "
            "LocalDatamodel refits the steps too.",
            UnreliableScoresWarning,
            stacklevel=5,
        )
    elif found <= np.quantile(chance, 1 - _CHANCE):
        warnings.warn(
            f"These effects predict fresh refits of {fit.description} no better than chance "
            f"(fidelity_ is {found:.2f}). Its seed may matter more than its rows. Raise n_subsets "
            "in from_fitted, or average over seeds with LocalDatamodel.",
            UnreliableScoresWarning,
            stacklevel=5,
        )
    return found


def _refits(fit: Fit, draws: list[list[Array]], rng: Any, what: str) -> list[list[Fit]]:
    """The subsets of one draw share their seed."""
    found, cause = [], None
    for masks in tqdm(draws, desc=what, unit="draw", delay=2, leave=False):
        seed = int(rng.integers(2**31))
        try:
            found.append([_refit(fit, mask, seed, rng.choice) for mask in masks])
        except Exception as error:  # any estimator may raise anything; it is reported below
            failure = cause_of_failure(error)
            cause = cause or failure
    if cause is not None:
        size = len(draws[0])
        message = (
            f"{size * (len(draws) - len(found))} of {size * len(draws)} halves of the rows were "
            f"left out, since a refit of {fit.description} failed. The first cause was {cause}"
        )
        if len(found) < 2:
            raise ValueError(f"{message} LocalDatamodel takes larger subsets, by inclusion_prob.")
        warnings.warn(message, UnreliableScoresWarning, stacklevel=6)
    return found


def _refit(fit: Fit, mask: Array, seed: int, choose: Callable[[Array], int]) -> Fit:
    """With a row of every class, so that no output is undefined."""
    weight, codes = fit.weight * mask, fit.data.codes
    for code in () if codes is None else np.setdiff1d(codes[fit.weight > 0], codes[weight > 0]):
        row = choose(np.flatnonzero((codes == code) & (fit.weight > 0)))
        weight[row] = fit.weight[row]
    again = fit.refit(weight, seed)
    if not again.latent(fit.rows[:_CHECKED_ROWS]).isfinite().all():
        raise ValueError("its outputs are not finite.")
    return again
