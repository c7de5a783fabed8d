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
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from scipy.optimize import minimize
from threadpoolctl import threadpool_limits
from torch import Tensor
from torch.nn.functional import softplus

from memorable.devices import CPU, Array, to_numpy, to_tensor
from memorable.memory import chunks
from memorable.modules import recording

# Unless a comment names other data, the figures here are from 500 samples of 60 to 500 rows, of
# seven data sets under seven models, with up to a fifth of the labels flipped.

# The log-odds of a wrong label, before any is seen: their mean and standard deviation.
_LEVEL = -4.0, 2.0
# Up to so many rows, that prior is cut into these parts. More parts change nothing.
_FEW_ROWS, _LEVELS = 2000, [(mean, 0.75) for mean in (-6.0, -4.5, -3.0, -1.5)]
# The share of blunders among very few rows. Without them, a quarter of the labels that get a chance
# over 99% are right. The share fades over so many rows, or it would blur banking77's surest ranks.
_BLUNDERS, _FADE = 0.2, 1200
# Over many rows, noise also gains likelihood by mending the shape of a weak model. So as blunders
# fade, each class pays this much times its share of wrong labels, or its part of the second number.
# Without that, wine quality in five classes is expected to be 26% wrong as it is; with it, 2%.
_PRICE_OF_A_CLASS, _PRICE_IN_ALL = 50, 250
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
# The fits read up to about this many logits at each step, and so many in all their steps, within
# these limits. On banking77 that is 25 steps, and any more change the expected count by under 2%.
_MOST_LOGITS, _WORK, _STEPS = 2_000_000, 2e7, (25, 500)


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
    model = _Predictions.of(*columns(rows))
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


@dataclass(frozen=True)
class _Rows:
    """Labels ``(1, n)``; and ``(K, n)``, the logs of q and of ``e * blunder``."""

    labels: Tensor
    log_q: Tensor
    log_blunders: Tensor
    blunders: float


@dataclass(frozen=True)
class _Predictions:
    """How a model's logits bear on the labels, before any noise is supposed."""

    #: A log slope, and a bias for each class.
    calibration: Tensor
    #: ``(K, K)``: the rows by their likeliest label and their given one.
    seen: Tensor
    #: From 1 for very few rows, or very few outside the commonest class, to 0 for many.
    few: float

    @classmethod
    def of(cls, z: Tensor, labels: Tensor) -> Self:
        """With wide priors about a slope of 2 and the classes' log shares."""
        size, n = z.shape
        given = to_tensor(np.eye(size), CPU)[labels[0]]
        counts = to_numpy(given.sum(0)) + 0.5
        start = np.r_[math.log(2), np.log(counts / counts.sum())]
        centre, spreads = to_tensor(start, CPU), to_tensor(np.r_[1, np.full(size, 3.0)], CPU)

        def loss(values: Tensor) -> Tensor:
            prior = ((values - centre) / spreads).square().sum() / 2
            return prior - _calibrated(values, z).gather(0, labels).sum()

        values = _minimise(loss, start, np.r_[counts.sum(), 1 + counts / 4], 4 * z.numel())[0]
        seen = _likeliest(_calibrated(values, z)) @ given + 0.1 / size
        return cls(values, seen, math.exp(-min(n, 2 * (counts.sum() - counts.max())) / _FADE))

    def read(self, z: Tensor, labels: Tensor) -> _Rows:
        """A blunder goes to a class that is plausible, and that the model is seen to confuse."""
        log_q = _calibrated(self.calibration, z)
        confused = (self.seen / self.seen.sum(1, keepdim=True)).T @ _likeliest(log_q)
        share = max(_BLUNDERS * self.few, 1e-300)
        log_blunders = ((confused.log() + log_q) / 2).log_softmax(0) + math.log(share)
        return _Rows(labels, log_q, log_blunders, share)


def _calibrated(values: Tensor, z: Tensor) -> Tensor:
    return (values[0].exp() * z + values[1:, None]).log_softmax(0)


def _likeliest(log_q: Tensor) -> Tensor:
    """One-hot, but shared between ties, so that rounding decides nothing."""
    return (50 * log_q).softmax(0)


def _bend_is_in_doubt(rows: _Rows) -> bool:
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


def _joint(values: Tensor, rows: _Rows) -> Tensor:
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


def _fit_levels(model: _Predictions, rows: _Rows) -> tuple[list[Tensor], Tensor]:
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
    model: _Predictions, rows: _Rows, level: tuple[float, float], work: int, *, from_above: bool
) -> tuple[Tensor, float]:
    """``from_above`` starts as if every label that differs from the likeliest one were wrong."""
    size, n = rows.log_q.shape
    price = min(_PRICE_OF_A_CLASS, _PRICE_IN_ALL / size) * (1 - model.few) ** 2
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
    return _minimise(loss, start, 1 + evidence, work)


def _minimise(
    loss: Callable[[Tensor], Tensor], start: Array, curvature: Array, work: int
) -> tuple[Tensor, float]:
    """The best values and their loss. A rough ``curvature`` for each evens out the steps."""
    units = curvature**-0.5

    def with_gradient(step: Array) -> tuple[float, Array]:
        value = loss(values := to_tensor(start + units * step, CPU).requires_grad_())
        return float(value.detach()), units * to_numpy(torch.autograd.grad(value, values)[0])

    steps = int(np.clip(_WORK / work, *_STEPS))
    options = {"ftol": 1e-11, "gtol": 1e-6, "maxiter": steps, "maxcor": 40}
    with threadpool_limits(1, "blas"):  # its idle threads would slow torch's fourfold
        best = minimize(with_gradient, 0 * start, jac=True, method="L-BFGS-B", options=options)
    return to_tensor(start + units * best.x, CPU), float(best.fun)
