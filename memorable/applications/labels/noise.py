"""The log-odds that each label is wrong, from logits that have not seen it.

The logits are first calibrated to ``q``, the chance of each *label*. That undoes class weights. A
label is then taken to be a noisy copy of a true class k:

    P(class k | row)           = (1 - e) * softmax(slope * (1 - q ** -bend) / bend + bias)_k
                                 + e * blunder_k
    P(label g | class k, row) ∝ T_kg * q_g ** lure

A model that has learned the noise never lets ``q`` fall below its rate, and ``bend`` stretches that
floor away again. A model trained on few rows is sometimes sure and wrong, which is a ``blunder``.
``T`` says how each class gets labelled. People's mistakes go to the labels that look plausible, by
``lure``, which is 0 for mistakes made at random.

Few rows fit little noise and a vague model about as well as much noise and a sharp one. So several
levels of noise are fitted, and their answers are averaged by how well each explains the labels.
"""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import softplus

from memorable.applications.labels.calibration import Calibration, Labelled
from memorable.applications.labels.search import minimise
from memorable.devices import CPU, Array, to_numpy, to_tensor
from memorable.memory import chunks
from memorable.modules import recording

# The log-odds of a wrong label, before any is seen: their mean and standard deviation.
_LEVEL = -4.0, 2.0
# Up to so many rows, that prior is cut into these parts.
_FEW_ROWS, _LEVELS = 2000, [(mean, 0.75) for mean in (-6.0, -4.5, -3.0, -1.5)]
# Over many rows, noise also gains likelihood by mending the shape of a weak model. So as blunders
# fade, each class pays this much times its share of wrong labels, or its part of the second number.
# Without that, wine quality in five classes is expected to be 26% wrong as it is; with it, 2%.
_PRICE_OF_A_CLASS, _PRICE_IN_ALL = 50, 250
# A model that explains less than this share of the labels' entropy pays more in proportion, up to
# so many times. Otherwise a middle class, as of wine quality, is taken for noise from its sides.
_WEAK, _MOST_PRICE = 0.2, 2.0
# Mistakes that are lured too strongly cannot be told from overlap. One annotator's labels of
# CIFAR-10N have a lure of 0.14. A limit of 0.3 suspects 1.3% of the true labels, and this 0.5%.
_MOST_LURE = 0.15
# A bend of 1 undoes a floor closely. Adult with a tenth flipped takes 0.5 to 1.3.
_MOST_BEND = 2.0
# The logits of the bend and the lure, before any label is seen. With a smaller bend, boosting on
# flipped Adult finds a tenth of the wrong labels where this finds half.
_SHAPE = -1.0, -2.0
# A model has a floor if its lowest hundredth of q is over this share of the rate at which labels
# turn up in its lowest tenth. On flipped Adult that is 0.57 for boosting, and 0.39 for a linear
# model; it is 0.1 for the true odds, and 0.02 on Adult as it is.
_FLOOR = 0.25
# The bend can take log-odds into the thousands, which no model earns. Past this they grow slowly.
_SURE = 5.0
# The fits read up to about this many logits.
_MOST_LOGITS = 2_000_000


@recording()
def odds_of_wrong(logits: Array, codes: Array, usual: Array) -> tuple[Array, Array]:
    """Each row's log-odds, and its likeliest other class. Only the ``usual`` rows are fitted."""
    standard = logits - logits.mean(1, keepdims=True)
    standard -= standard[usual].mean(0)
    standard /= standard[usual].std() or 1

    def columns(rows: Array | slice) -> tuple[Tensor, Tensor]:
        """Each row as a column, which is several times as fast for a few classes."""
        # The labels get their first axis in torch, as gather in torch 2.5 misreads NumPy's strides.
        return to_tensor(standard[rows].T.copy(), CPU), to_tensor(codes[rows], CPU, None)[None]

    rows, size = np.flatnonzero(usual), logits.shape[1]
    stride = math.ceil(len(rows) * size / _MOST_LOGITS)
    rows = rows[np.lexsort((standard[rows, codes[rows]], codes[rows]))][stride // 2 :: stride]
    model = Calibration.of(*columns(rows))
    fits, weights = _fit_levels(model, model.read(*columns(rows)))
    odds, other = np.empty(len(codes)), np.empty(len(codes), np.intp)
    for part in chunks(len(codes), 8 * size * len(fits)):
        read = model.read(*columns(part))
        each = torch.stack([_joint(values, read).log_softmax(0) for values in fits])
        classes = (each + weights[:, None, None]).logsumexp(0)
        others = classes.scatter(0, read.labels, -math.inf)
        odds[part] = to_numpy(others.logsumexp(0) - classes.gather(0, read.labels)[0])
        other[part] = to_numpy(others).argmax(0)
    return np.minimum(odds, _SURE) + np.log1p(np.maximum(odds - _SURE, 0)), other


def _bend_is_in_doubt(rows: Labelled) -> bool:
    """Two classes say little of it, and it spoils the tails of a model that has no floor.

    Few rows show no tails.
    """
    if len(log_q := rows.log_q) > 2 or rows.labels.numel() <= _FEW_ROWS:
        return False
    low = log_q <= log_q.quantile(0.1, 1, keepdim=True)
    rate = (low.gather(0, rows.labels).sum() + 1) / low.sum()
    return bool(log_q.quantile(0.01, 1).exp().mean() < _FLOOR * rate)


def _parts(values: Tensor) -> tuple[Tensor, ...]:
    """The log slope; the logits of the bend and the lure; biases; strays; confusions; and log T.

    Off its diagonal, log T is a stray for each label, plus a confusion for each pair of classes.
    """
    size = math.isqrt(len(values) - 2) - 1
    slope, shape, bias, strays, pairs = values.split([1, 2, size, size, size**2])
    pairs = pairs.reshape(size, size) * (size > 2)
    off = strays + pairs - math.log(size - 1)
    return slope, shape, bias, strays, pairs, (off - off.diag().diag()).log_softmax(1)


def _joint(values: Tensor, rows: Labelled) -> Tensor:
    """``(K, n)``: the log-probability of each true class together with the row's label."""
    slope, shape, bias, _, _, log_t = _parts(values)
    bend, lure = _MOST_BEND * shape[0].sigmoid() + 1e-9, _MOST_LURE * shape[1].sigmoid()
    lure = lure * (len(log_t) > 2)  # a mistake between two classes has nowhere else to go
    stretched = torch.expm1(-bend * rows.log_q.clamp(min=-100))
    true = (stretched * (-slope.exp() / bend) + bias[:, None]).log_softmax(0)
    true = torch.logaddexp(true + math.log1p(-rows.blunders), rows.log_blunders)
    pull = lure * rows.log_q
    copied = log_t.index_select(1, rows.labels[0]) + pull.gather(0, rows.labels)
    return true + copied - (log_t.exp() @ pull.exp()).log()


def _fit_levels(model: Calibration, rows: Labelled) -> tuple[list[Tensor], Tensor]:
    """The values that are fitted at each level of noise, and the log of each one's weight."""
    levels = _LEVELS if rows.labels.numel() <= _FEW_ROWS else [_LEVEL]
    work = len(levels) * rows.log_q.numel()
    fits = [
        _fit_noise(model, rows, level, work, from_above=level is levels[-1]) for level in levels
    ]
    before = (np.array(levels)[:, 0] - _LEVEL[0]) / _LEVEL[1]
    weights = to_tensor(-np.array([loss for _, loss in fits]) - before**2 / 2, CPU)
    return [values for values, _ in fits], weights.log_softmax(0)


def _fit_noise(
    model: Calibration, rows: Labelled, level: tuple[float, float], work: int, *, from_above: bool
) -> tuple[Tensor, float]:
    """``from_above`` starts as if every label that differs from the likeliest one were wrong."""
    size, n = rows.log_q.shape
    price = min(_PRICE_OF_A_CLASS, _PRICE_IN_ALL / size) * (1 - model.few) ** 2
    price *= _WEAK / float(np.clip(model.explained, _WEAK / _MOST_PRICE, _WEAK))
    counts = to_numpy(model.seen.sum(0)) + 0.5
    shares = to_tensor(np.log(counts) - np.log(counts).mean(), CPU)
    usual_shape, doubted = to_tensor(_SHAPE, CPU), _bend_is_in_doubt(rows)

    def loss(values: Tensor) -> Tensor:
        slope, shape, bias, strays, pairs, log_t = _parts(values)
        # Labels may stray evenly, or by their classes' shares, so the prior is halfway between.
        mean = strays.mean(0, keepdim=True)
        apart, off_level = strays - mean - shares / 2, (mean - level[0]) / level[1]
        off_shape = (shape - usual_shape)[int(doubted) :] / 2
        normal = torch.cat([slope, off_shape, bias, 2 * apart, off_level])
        # Most pairs are not confused and a few are, much: Student's t with two degrees of freedom.
        prior = normal.square().sum() / 2 + 1.5 * torch.log1p(pairs.square() / 2).sum()
        prior = prior + price * (size - log_t.exp().trace())
        if doubted:  # any real bend must then gain about five in log-likelihood
            prior = prior + softplus(shape[0] + 8)
        return prior - _joint(values, rows).logsumexp(0).sum()

    other = ~np.eye(size, dtype=bool)
    kept = to_numpy(model.seen.diag())[:, None] + 1 + price
    wrong = to_numpy(model.seen) if from_above else kept * math.exp(level[0]) / (size - 1) * other
    strays = np.log((wrong / kept).mean(0, where=other))
    pairs = np.log((wrong + 1) / (1 + kept * np.exp(strays))) * other
    start = np.r_[math.log(2), _SHAPE, np.zeros(size), strays + math.log(size - 1), pairs.ravel()]
    wrong = wrong * other / 4
    evidence = np.r_[n / 4, n / 100, n / 1000, counts / 4, 4 + wrong.sum(0), wrong.ravel()]
    return minimise(loss, start, 1 + evidence, work)
