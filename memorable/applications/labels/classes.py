"""The odds that each label is wrong, from logits that have not seen it.

A row of a rare class has low odds of its own label even when that is right, so the logits alone
mislead. They are fitted to the labels with a model of how labels go wrong:

    P(label g | row) = kept * p_g + stray_g,    p = softmax(slope * logits + bias)

``p`` is the chance of each true class. A label is copied from the true class with chance ``kept``,
and otherwise is ``g``, whatever the row, with chance ``stray_g``. So a class whose label seldom
turns up among the rows of other classes gets the benefit of the doubt.
"""

import math

import numpy as np
from scipy.linalg import block_diag
from scipy.optimize import minimize
from scipy.special import expit, log_softmax, softmax

from memorable.applications.labels.judgement import Judgement
from memorable.devices import Array

# Before any row is seen, this many labels count as kept for each one that strays. There is one
# stray for each class: half of them are spread evenly, and half by the classes' shares.
_KEPT_BEFORE = 18
# Normal priors: on the log of the spread of the true logits, and on each bias about its class's
# log share.
_USUAL_LOG_SPREAD, _BIAS_SPREAD = math.log(2), 3.0
# Labels may stray evenly, or by their classes' shares. So the log of each ``stray_g`` has a normal
# prior about a line in the log share, whose slope is 1/2 give or take the second of these.
_STRAY_SPREAD, _SLOPE_SPREAD = 0.5, 0.5
# People's errors also depend on the row, so that model is only roughly true. More rows than this
# add nothing to the evidence that a label is off the line.
_EVIDENCE_ROWS = 800
# By default no row is flagged below these log-odds, a chance of 2%.
_LOWEST = -4.0
# Mistakes go one way if they outnumber those the other way by this many standard errors.
_ONE_WAY = 2.5
# Beyond the estimated count, rows are flagged until this many of them can be expected to be clean.
_EXTRA_CLEAN = 1.0
# Added to probabilities, since a forest's 0 means only that none of its trees voted that way.
_LEAST_PROBABILITY = 1e-4


def as_logits(probabilities: Array) -> Array:
    """Finite logits, in the order of the probabilities."""
    return np.asarray(np.log(probabilities + _LEAST_PROBABILITY))


def judge_labels(
    logits: Array, codes: Array, classes: Array, present: Array, n_wrong: int | None = None
) -> Judgement:
    """Score the rows of ``logits`` ``(n, K)``. Only the ``present`` ones say what is usual.

    About ``n_wrong`` of those pass the threshold. By default it is estimated from the logits.
    """
    known = np.asarray(np.isfinite(logits).all(1))
    usual, rows = present & known, np.arange(len(codes))
    if not usual.any():
        return Judgement(np.full(len(codes), np.nan), classes[codes], 0.0)
    logits = np.where(known[:, None], logits, 0)
    standard = logits - logits.mean(1, keepdims=True)
    standard -= standard[usual].mean(0)
    standard /= standard[usual].std() or 1
    slope, bias, stray_odds = _fit_noise(standard[usual], codes[usual])
    true = slope * standard + bias
    own, true[rows, codes] = true[rows, codes], -np.inf
    scores = np.where(known, true.max(1) - own + stray_odds[codes], np.nan)
    if n_wrong is None:
        wrong = _count_wrong(softmax(logits[usual], 1), codes[usual])
        n_wrong = int(wrong.sum())
        if not _follows_a_pattern(wrong):
            n_wrong = min(n_wrong, int((scores[usual] > _LOWEST).sum()))
    threshold = _cut(scores[usual], n_wrong)
    suggested = np.where((true.max(1) > own) & known | (scores > threshold), true.argmax(1), codes)
    return Judgement(scores, classes[suggested], threshold)


def _fit_noise(logits: Array, codes: Array) -> tuple[float, Array, Array]:
    """The likeliest slope and biases; and by label, log P(it | another class) / P(it | it)."""
    n, size = logits.shape
    counts, own = np.bincount(codes, minlength=size) + 0.5, logits[np.arange(n), codes]
    before = np.r_[(1 + size * counts / n) / 2, _KEPT_BEFORE * size]  # stray labels, and kept ones
    shares = np.log(counts / n)
    start = np.r_[_USUAL_LOG_SPREAD, shares, shares / 2 + np.log(n / 20 / size**0.5), np.log(n)]
    # Steps in these units change the loss about equally, however unequal the classes are.
    units = np.r_[n, 1 + counts / 4, 1 + counts / 20, 1 + n / 20] ** -0.5
    off_the_line = _STRAY_SPREAD**2 * min(1, _EVIDENCE_ROWS / n)
    about_a_line = off_the_line * np.eye(size) + _SLOPE_SPREAD**2 * np.outer(shares, shares)
    precision = block_diag(1, np.eye(size) / _BIAS_SPREAD**2, np.linalg.inv(about_a_line + 1e4), 0)

    def unpack(step: Array) -> tuple[float, Array, Array]:
        values = start + units * step
        return math.exp(values[0]), values[1 : size + 1], log_softmax(values[size + 1 :])

    def loss(step: Array) -> tuple[float, Array]:
        slope, bias, log_chances = unpack(step)
        p, chances = softmax(slope * logits + bias, 1), np.exp(log_chances)
        copied = chances[-1] * p[np.arange(n), codes]
        likelihood = copied + chances[codes]
        kept = copied / likelihood
        seen = before + np.r_[np.bincount(codes, 1 - kept, size), kept.sum()]
        gradient = np.r_[
            slope * kept @ (np.einsum("nk,nk->n", p, logits) - own),
            kept @ p - np.bincount(codes, kept, size),
            seen.sum() * chances - seen,
        ]
        pull = precision @ (units * step)
        value = pull @ (units * step) / 2 - np.log(likelihood).sum() - before @ log_chances
        return value, units * (gradient + pull)

    bounds = [(-30 / unit, 30 / unit) for unit in units]
    options = {"ftol": 1e-14, "gtol": 1e-7, "maxcor": 30}
    best = minimize(loss, 0 * start, jac=True, method="L-BFGS-B", bounds=bounds, options=options)
    slope, bias, log_chances = unpack(best.x)
    return slope, bias, log_chances[:-1] - np.logaddexp(log_chances[:-1], log_chances[-1])


def _count_wrong(probabilities: Array, codes: Array) -> Array:
    """The wrong rows by label and class, by confident learning (Northcutt, Jiang and Chuang, 2021).

    A row clearly belongs to a class if it is as likely to as that class's rows are on average. The
    rows of a label are taken to be spread over the true classes as its clear rows are. Each other
    class then claims its share of them, and a row counts if it is claimed and its label loses.
    """
    size = probabilities.shape[1]
    wrong = np.zeros((size, size), dtype=np.intp)
    counts = np.bincount(codes, minlength=size)
    own = np.bincount(codes, probabilities[np.arange(len(codes)), codes], size)
    usual = np.where(counts > 0, own / counts.clip(min=1) - 1e-9, np.inf)
    for label in np.flatnonzero(counts):
        p = probabilities[codes == label]
        clear = (p * (p >= usual))[(p >= usual).any(1)]
        placed = np.bincount(clear.argmax(1), minlength=size)
        shares = np.round(len(p) * placed / max(len(clear), 1))
        shares[label] = 0
        places = (p[:, [label]] - p)[:, shares > 0].argsort(0).argsort(0)
        claimed = (places < shares[shares > 0]).any(1) & (p.argmax(1) != label)
        wrong[label] = np.bincount(p[claimed].argmax(1), minlength=size)
    return wrong


def _follows_a_pattern(wrong: Array) -> bool:
    """Whether a quarter of those mistakes go one way between two of several classes.

    Classes that only overlap are taken for each other about equally. A model learns a pattern, and
    so gives the wrong labels odds that are too good to cut by.
    """
    excess = wrong - wrong.T
    clear = excess > _ONE_WAY * np.sqrt(wrong + wrong.T)
    return len(wrong) > 2 and bool(4 * excess[clear].sum() > wrong.sum())


def _cut(scores: Array, count: int) -> float:
    """The threshold that about ``count`` rows pass, and more if they are nearly sure."""
    rest = np.sort(scores)[::-1][count:]
    count += int(((expit(-rest).cumsum() < _EXTRA_CLEAN) & (rest > 0)).sum())
    values, ties = np.unique(scores, return_counts=True)
    last = int(np.argmin(abs(len(scores) - ties.cumsum() - count)))
    # Halfway to the next score, so that rounding moves no row across it.
    return float(np.r_[values, max(values[-1], 0) + 1][last : last + 2].mean())
