"""Judging rows by the leave-one-out formula, and what to do where it fails.

One Newton step cannot undo a label that the fit has memorised: the row's residual is near 0, and so
is the step. A convex model is then refitted without such rows. A network is too costly to retrain
unasked, and may have been trained elsewhere, so its rows are compared with their neighbours.
"""

import math
import warnings
from dataclasses import replace

import numpy as np
from tqdm.auto import tqdm

from memorable.applications.labels.classes import judge_labels
from memorable.applications.labels.judgement import Judgement
from memorable.applications.labels.targets import (
    MEDIAN_ERROR,
    judge_targets,
    spread,
    standard_errors,
)
from memorable.applications.labels.votes import judge_by_votes, nearest_others
from memorable.copies import first_copies, without_common_values
from memorable.devices import Array, to_numpy
from memorable.exceptions import UnreliableScoresWarning
from memorable.fit import HasFeatures, HasPosterior
from memorable.fit.removal import loo_step
from memorable.memory import chunks

# Two to ten refits rank alike, with an average precision of 0.97 on memorised digits. Five leave
# most rows to train on even where all of them are memorised.
_REFITS = 5
# A network's errors are mostly its own once they are this many times the likelihood's noise. On
# clean counts, the formula lists no row at 1.1 times, and lists some from 2.1 times on.
_MISFIT = 2
# A network has memorised once it fits this share of the labels that their neighbours contradict.
# On flipped digits the share is under 0.1 before that and over 0.9 after, when the neighbours'
# average precision is 0.98 and the formula's 0.85. The same share of unreliable steps marks a
# regressor; a sound one has under 0.01.
_MEMORISED = 0.5
# Folds take over once a row's copies have this much leverage. With every row doubled, they rank as
# the formula does where it reaches 0.25, and better at 0.35: 0.78 against 0.58.
_HELD_BY_COPIES = 0.2
_OR_FOLDS = ", or pass pred_probs from networks retrained over folds"


def judge_fit(fit: HasPosterior) -> Judgement:
    """Score every training row."""
    fit.warn_if_doubtful()
    codes, classes = fit.data.codes, fit.data.classes
    return _targets(fit) if codes is None or classes is None else _labels(fit, codes, classes)


def copies_vouch(fit: HasPosterior) -> bool:
    """Whether copies of a row hold up its label when it alone is left out. It then needs folds.

    A network is not retrained unasked.
    """
    if fit.trainer.stochastic:
        return False
    present = np.flatnonzero(fit.weight)
    first = without_common_values(first_copies(fit.rows[present]))
    leverage = np.nan_to_num(fit.leverage[present])
    return bool((np.bincount(first, leverage)[first] - leverage > _HELD_BY_COPIES).any())


def _labels(fit: HasPosterior, codes: Array, classes: Array) -> Judgement:
    present = fit.weight > 0
    logits = to_numpy(fit.likelihood.logits(fit.scores.loo_latent)).copy()
    fitted = to_numpy(fit.likelihood.logits(fit.scores.linearization.latent)).argmax(1) == codes
    # A fit that holds more rows by their own pull than it gets wrong may hide wrong labels.
    held = present & fitted & fit.unreliable & np.isfinite(logits).all(1)
    vouched: Array | bool = True
    if held.sum() >= (present & ~fitted).sum():
        features = fit.learned_features() if isinstance(fit, HasFeatures) else None
        if features is not None:
            judgement = judge_by_votes(to_numpy(features), codes, classes, present)
            vouched = ~(present & (judgement.scores > judgement.threshold))
            learned = fitted[present & (judgement.probability > 0.5)]
            # If the formula overturns most of the labels that were fitted, it singles out none.
            overturned = (held & (logits.argmax(1) != codes)).sum() > _MEMORISED * present.sum()
            memorised = len(learned) and learned.mean() >= _MEMORISED
            if memorised or overturned:
                return _from_neighbours(judgement, "labels", _OR_FOLDS)
        elif held.any():
            logits[held] = _refit_without(fit, np.flatnonzero(held), codes)
    judgement = judge_labels(moderated(fit, logits, codes), codes, classes, present)
    return replace(judgement, vouched=vouched)


def _refit_without(fit: HasPosterior, rows: Array, codes: Array) -> Array:
    """These rows' logits from a few refits, each without an even share of every class's rows."""
    order, logits = np.argsort(codes[rows], kind="stable"), []
    parts = [order[start::_REFITS] for start in range(min(_REFITS, len(rows)))]
    for part in tqdm(parts, desc="Refitting", unit="fit", delay=2, leave=False):
        latent = fit.without(rows[part]).latent(fit.rows[rows[part]])
        logits.append(to_numpy(fit.likelihood.logits(latent)))
    return np.asarray(np.concatenate(logits)[np.argsort(np.concatenate(parts))])


def moderated(fit: HasPosterior, logits: Array, codes: Array) -> Array:
    """Each class's log-odds against the label, averaged over their variance by MacKay's rule."""
    rows, size = np.arange(len(codes)), fit.scores.steps.shape[1]
    apart = np.empty((len(codes), size))
    for part in chunks(len(codes), size**2):
        variance = to_numpy(fit.loo_variance(part))
        apart[part] = each = np.einsum("ncc->nc", variance)
        if size > 1:  # two classes have one latent, which is that difference
            own = np.arange(len(each)), codes[part]
            apart[part] += each[own][:, None] - 2 * variance[own]
    odds = logits - logits[rows, codes, None]
    return np.asarray(odds / np.sqrt(1 + math.pi * apart.clip(min=0) / 8))


def _targets(fit: HasPosterior) -> Judgement:
    target, weight, present = fit.data.target, fit.weight, fit.weight > 0
    latent = to_numpy(fit.scores.linearization.latent)
    own, least = standard_errors(fit.likelihood, latent, target, weight)
    misfit = (np.median(abs(own[present]), axis=0) > _MISFIT * MEDIAN_ERROR).any()
    memorised = fit.unreliable[present].mean() > _MEMORISED
    features = (
        fit.learned_features() if isinstance(fit, HasFeatures) and (misfit or memorised) else None
    )
    if features is None or present.sum() < 2:
        variance = np.einsum("ncc->nc", to_numpy(fit.loo_variance())).clip(min=0)
        latent = to_numpy(fit.scores.loo_latent)
        errors, least = standard_errors(fit.likelihood, latent, target, weight, variance)
        spreads = spread(errors, least, target, present)
        return judge_targets(errors, spreads, loo_step(fit, "predict"), present)
    neighbours = nearest_others(to_numpy(features), present)
    if misfit:
        # The formula takes the network to follow each row to within the noise, and it does not, as
        # with large counts. What it leaves is smooth, so a row must stand out from its neighbours.
        local = np.median(abs(own[neighbours]), axis=1) / MEDIAN_ERROR
        spreads = np.maximum(spread(own, least, target, present), local)
        return judge_targets(own, spreads, fit.predict(fit.rows, "predict"), present)
    latent = np.median(latent[neighbours], axis=1)
    errors, least = standard_errors(fit.likelihood, latent, target, weight)
    predicted = np.median(fit.data.y[neighbours], axis=1)
    judgement = judge_targets(errors, spread(errors, least, target, present), predicted, present)
    return _from_neighbours(judgement, "targets")


def _from_neighbours(judgement: Judgement, what: str, other_remedy: str = "") -> Judgement:
    warnings.warn(
        f"The network has memorised its {what}, so one fit cannot tell a wrong row from a rare "
        "one. Each row was judged by its neighbours in the last hidden layer, and none is called "
        f"rare but right. Retrain it with a stronger prior_precision or fewer epochs"
        f"{other_remedy}.",
        UnreliableScoresWarning,
        stacklevel=7,
    )
    return replace(judgement, vouched=False)
