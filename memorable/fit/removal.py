"""Predictions without some training rows: each row alone, or a group together."""

import warnings

import numpy as np

from memorable.devices import CPU, Array, move, to_numpy, to_tensor
from memorable.exceptions import UnreliableScoresWarning, name_rows
from memorable.fit.fit import Fit
from memorable.fit.long_steps import untrusted
from memorable.rows import Rows

# Unreliable rows matter once they are this share of the rows, or of the leave-one-out deviance.
_MATTERING_ROWS, _MATTERING_DEVIANCE = 0.01, 0.1


def loo_step(fit: Fit, method: str) -> Array:
    """Each training row's prediction without it, by one Newton step."""
    return fit.respond(fit.scores.loo_latent.to(fit.device), fit.loo_variance, method)


def loo_predict(fit: Fit, method: str, *, refine: bool) -> Array:
    """``loo_step``, with the rows that it fails for either refitted or named in a warning."""
    if not refine:
        _warn_if_unreliable(fit)
    result = loo_step(fit, method)
    if refine and len(rows := np.flatnonzero(fit.unreliable)):
        result[rows] = fit.refit_each(rows, method)
    return result


def predict_without(fit: Fit, X: Rows, rows: Array, method: str, *, refine: bool) -> Array:
    """Predict without these rows: after one Newton step that removes them all, or a real refit."""
    rows, scores = rows[fit.weight[rows] > 0], fit.scores
    if not len(rows):
        return fit.predict(X, method)
    if refine:
        if len(rows) == np.count_nonzero(fit.weight):
            raise ValueError("No row is left to refit on.")
        return fit.without(rows).predict(X, method)
    group = to_tensor(rows, CPU, None)
    held, pull = move((scores.held(group), scores.pull(group)), fit.device)
    fall, variance = fit.posterior.remove(X, fit.rows[rows], held, pull)
    if fall.isnan().any():
        raise ValueError(
            "The rows that are left do not determine the fit, up to rounding, so the "
            "prediction is undefined. Remove fewer rows, or strengthen the penalty."
        )
    if (
        not _warn_if_class_removed(fit, rows)
        and (off := untrusted(fit, X, rows, fall, method)).any()
    ):
        warnings.warn(
            "One Newton step is too long to trust for this group, so the answer may be far from a "
            f"refit's for query {name_rows(off)}. Pass refine=True to refit.",
            UnreliableScoresWarning,
            stacklevel=3,
        )
    return fit.respond(fit.latent(X) - fall, lambda: variance() + fit.unseen_variance(X), method)


def _warn_if_unreliable(fit: Fit) -> None:
    fit.warn_if_undefined()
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


def _warn_if_class_removed(fit: Fit, rows: Array) -> bool:
    codes, classes, present = fit.data.codes, fit.data.classes, fit.weight > 0
    if codes is None or classes is None:
        return False
    present[rows] = False
    lost = np.setdiff1d(codes[rows], codes[present])
    if len(lost):
        warnings.warn(
            f"No row of class {classes[lost].tolist()} is left, and one Newton step "
            "understates that change. Pass refine=True to refit.",
            UnreliableScoresWarning,
            stacklevel=4,
        )
    return bool(len(lost))
