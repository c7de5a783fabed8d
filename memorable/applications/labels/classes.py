"""Judging labels by held-out logits: each one's chance of being wrong, and a list to look at."""

import numpy as np
from scipy.special import expit, logit, softmax

from memorable.applications.labels.judgement import Judgement
from memorable.applications.labels.noise import odds_of_wrong
from memorable.devices import Array

# The list takes every row with a chance over 30%, and most often none under 3%. That floor cuts
# the list on Adult as it is from 9% of the rows to 2%, and leaves it whole with a tenth flipped.
_HIGHEST, _LOWEST = float(logit(0.3)), -3.5
# Among its surest rows, a good model misses about as many labels as are wrong, and its odds are
# sound. One full-grown tree misses 33% where 20% are flipped, and gives them all low odds.
_OFTEN = 0.15
# Mistakes go one way if they outnumber those the other way by this many standard errors, which one
# pair of classes in a hundred does by chance.
_ONE_WAY = 2.5
# Added to probabilities, since a forest's 0 means only that none of its trees voted that way.
# It is a hundredth of one vote in a hundred, so it changes no order.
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
    usual, scores = present & known, np.full(len(codes), np.nan)
    if not usual.any():
        return Judgement(scores, scores, classes[codes], classes[codes], 0.0)
    logits = np.where(known[:, None], logits, 0)
    odds, other = odds_of_wrong(logits, codes, usual)
    scores[known] = odds[known]
    if n_wrong is None:
        wrong = _count_wrong(softmax(logits[usual], 1), codes[usual])
        n_wrong = int(wrong.sum())
        if not (_follows_a_pattern(wrong) or _is_never_sure(logits[usual], codes[usual])):
            n_wrong = min(n_wrong, int((scores[usual] > _LOWEST).sum()))
    threshold = _cut(scores[usual], n_wrong)
    predicted = np.where(known, logits.argmax(1), codes)
    suggested = np.where((scores > threshold) | (predicted != codes), other, codes)
    return Judgement(scores, expit(scores), classes[predicted], classes[suggested], threshold)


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


def _is_never_sure(logits: Array, codes: Array) -> bool:
    """Whether even the model's surest tenth of the rows often has another label.

    It then cannot tell its own errors from wrong labels, and low odds clear no row.
    """
    margins = np.diff(np.partition(logits, -2)[:, -2:])[:, 0]
    surest = margins >= np.quantile(margins, 0.9)
    return bool(np.mean(logits[surest].argmax(1) != codes[surest]) > _OFTEN)


def _cut(scores: Array, count: int) -> float:
    """The threshold that about ``count`` rows pass, and any row with a fair chance."""
    values, ties = np.unique(scores, return_counts=True)
    last = int(np.argmin(abs(len(scores) - ties.cumsum() - count)))
    # Halfway to the next score, so that rounding moves no row across it.
    return min(float(np.r_[values, np.inf][last : last + 2].mean()), _HIGHEST)
