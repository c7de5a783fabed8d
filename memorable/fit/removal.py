"""Predictions without some training rows: each row alone, or a group together."""

import warnings

import numpy as np
import torch
from torch import Tensor

from memorable.devices import CPU, Array, to_numpy, to_tensor
from memorable.exceptions import UnreliableScoresWarning, name_rows
from memorable.fit.change import Change, require_defined, untrusted
from memorable.fit.fit import Fit, HasEffects, require
from memorable.fit.with_posterior import HasPosterior
from memorable.likelihoods import Likelihood
from memorable.memory import chunks
from memorable.rows import Rows

# Groups of over this share of the weight are refitted. There are at most ten, so that is cheap.
_FEW = 0.1
# A probability of 0 has a latent as if it were up to 0.001.
_FLOORS = 0.01

# Unreliable rows matter once they are this share of the rows, or of the leave-one-out deviance.
_MATTERING_ROWS, _MATTERING_DEVIANCE = 0.01, 0.1


def loo_step(fit: HasPosterior, method: str) -> Array:
    """Each training row's prediction without it, by one Newton step."""
    return fit.respond(fit.scores.loo_latent.to(fit.device), fit.loo_variance, method)


def loo_predict(fit: HasPosterior, method: str, *, refine: bool) -> Array:
    """``loo_step``, with the rows that it fails for either refitted or named in a warning."""
    if not refine:
        warn_if_unreliable(fit)
    result = loo_step(fit, method)
    if refine and len(rows := np.flatnonzero(fit.unreliable)):
        result[rows] = fit.refit_each(rows, method)
    return result


def predict_without(fit: Fit, X: Rows, rows: Array, method: str, *, refine: bool) -> Array:
    """Predict without these rows: after one Newton step that removes them all, or a real refit."""
    rows = rows[fit.weight[rows] > 0]
    if not len(rows):
        return fit.predict(X, method)
    if refine:
        return refit_without(fit, rows).predict(X, method)
    if not isinstance(fit, HasPosterior):
        return _by_sum(require(fit, HasEffects), X, rows, method)
    fit.data.check_unchanged()
    change = Change.without(fit, rows)
    fall, variance = change.at(X)
    _check_step(change, X, fall, method, "for query {}")
    return fit.respond(fit.latent(X) - fall, variance, method)


def _by_sum(fit: HasEffects, X: Rows, rows: Array, method: str) -> Array:
    """From the rows' effects; or by a refit, if they are many or no latent gives ``method``.

    Tied votes take a refit too, since any smooth effect at all would break the tie.
    """
    latent, classes, own = fit.latent(X), fit.data.classes, fit.predict(X, method)
    implied = fit.likelihood.respond(latent, method, classes)
    same = np.shape(own) == implied.shape and (
        np.allclose(own, implied, atol=_FLOORS)
        if implied.dtype.kind == "f"
        else (own == implied).all()
    )
    jumps = method == "predict" and bool((leads(fit.likelihood, latent) == 0).any())
    if jumps or not same or not adds_up(fit, fit.weight[rows].sum()):
        return refit_without(fit, rows).predict(X, method)
    fit.warn_if_doubtful()
    parts = chunks(len(latent), fit.data.target.size // 4)
    fall = torch.cat([fit.effects(X[part])[:, rows].sum(1) for part in parts])
    return fit.likelihood.respond(latent - fall, method, classes)


def leads(likelihood: Likelihood, latent: Tensor) -> Tensor:
    """How far each row's likeliest class is ahead of the next; infinite for a regressor."""
    if not likelihood.classifies:
        return latent.new_full(latent.shape[:1], torch.inf)
    first, second = likelihood.logits(latent).topk(2).values.T
    return torch.sub(first, second)


def adds_up(fit: HasEffects, weight: Array | float) -> Array:
    """Whether rows of this total weight are few enough for the sum of their effects to serve."""
    return np.asarray(weight <= _FEW * fit.weight.sum())


def refit_without(fit: Fit, rows: Array) -> Fit:
    """A real refit without these rows, which all have weight."""
    if len(rows) == np.count_nonzero(fit.weight):
        raise ValueError("No row is left to refit on.")
    return fit.without(rows)


def checked_steps(change: Change) -> Tensor:
    """The steps of rows that leave together, with a warning if they are too long to trust."""
    steps, fall = change.steps()
    _check_step(change, change.Z, fall, "latent", "as a whole")
    return steps


def _check_step(change: Change, X: Rows, fall: Tensor, method: str, where: str) -> None:
    require_defined(fall)
    if _warn_if_class_removed(change.fit, change.leaving):
        return
    if (off := untrusted(change, X, fall, method)).any():
        warnings.warn(
            "One Newton step is too long to trust for this group, so the answer may be far from a "
            f"refit's {where.format(name_rows(off))}. Pass refine=True to refit.",
            UnreliableScoresWarning,
            stacklevel=4,
        )


def warn_if_unreliable(fit: HasPosterior) -> None:
    """Name the rows whose leave-one-out step is undefined, or unreliable enough to matter."""
    fit.warn_if_doubtful()
    scores = fit.scores
    flagged = fit.unreliable & ~to_numpy(scores.undefined)
    if not flagged.any():
        return
    deviance = fit.likelihood.deviance(scores.loo_latent, to_tensor(fit.data.target, CPU))
    share = to_numpy((scores.weight * deviance).nan_to_num())
    if flagged.mean() > _MATTERING_ROWS or share[flagged].sum() > _MATTERING_DEVIANCE * share.sum():
        warnings.warn(
            f"One Newton step is an unreliable leave-one-out for {name_rows(flagged)} (see "
            "loo_unreliable_). Pass refine=True to refit just those, or strengthen the penalty.",
            UnreliableScoresWarning,
            stacklevel=4,
        )


def _warn_if_class_removed(fit: HasPosterior, rows: Array) -> bool:
    codes, classes, present = fit.data.codes, fit.data.classes, fit.weight > 0
    if codes is None or classes is None or fit.quadratic:
        return False
    present[rows] = False
    lost = np.setdiff1d(codes[rows], codes[present])
    if len(lost):
        warnings.warn(
            f"No row of class {classes[lost].tolist()} is left, and one Newton step "
            "understates that change. Pass refine=True to refit.",
            UnreliableScoresWarning,
            stacklevel=5,
        )
    return bool(len(lost))
