"""The log-odds that each label is wrong, from logits that have not seen it.

The logits are first calibrated to ``q``, the chance of each *label*. That undoes class weights. A
label is then taken to be a noisy copy of a true class k, and all of this is fitted by likelihood:

    P(class k | row)           = softmax(slope * (1 - q ** -bend) / bend + bias)_k
    P(label g | class k, row) ∝ T_kg * q_g ** lure

A model that has learned the noise never lets ``q`` fall below its rate, and ``bend`` stretches that
floor away again. ``T`` says how each class gets labelled. People's mistakes go to the labels that
look plausible, by ``lure``, which is 0 for mistakes made at random.
"""

import math
from collections.abc import Callable

import numpy as np
import torch
from scipy.optimize import minimize
from threadpoolctl import threadpool_limits
from torch import Tensor
from torch.nn.functional import softplus

from memorable.devices import CPU, Array, to_numpy, to_tensor
from memorable.memory import chunks
from memorable.modules import recording

# Where classes overlap, the labels hardly tell noise from overlap. So each class starts with this
# many imagined right labels, or with its share of the second number. With 2% of two overlapping
# classes flipped, 5 labels called 2 to 3 times as many right rows wrong as 20, and 50 hardly any.
_RIGHT_OF_A_CLASS, _RIGHT_IN_ALL = 50, 250
# And with this many wrong ones, so that one clear mistake among clean labels can be found.
_WRONG_OF_A_CLASS = 0.5
# Mistakes that are lured too strongly cannot be told from overlap either. One annotator's labels
# of CIFAR-10N have a lure of 0.14. A limit of 0.3 suspects 1.3% of the true labels, and this 0.5%.
_MOST_LURE = 0.15
# A bend of 1 undoes a floor closely. Adult with a tenth flipped takes 0.5 to 1.3.
_MOST_BEND = 2.0
# A model has a floor if its lowest hundredth of q is over this share of the rate at which labels
# turn up in its lowest tenth. On flipped Adult that is 0.57 for boosting, and 0.39 for a linear
# model; it is 0.1 for the true odds, and 0.02 on Adult as it is.
_FLOOR = 0.25
# The fit reads up to about this many logits at each step, and so many in all its steps, within
# these limits. On banking77 that is 25 steps, and any more change the expected count by under 2%.
_MOST_LOGITS, _WORK, _STEPS = 2_000_000, 2e7, (25, 500)


@recording()
def odds_of_wrong(logits: Array, codes: Array, usual: Array) -> tuple[Array, Array]:
    """Each row's log-odds, and its likeliest other class. Only the ``usual`` rows are fitted."""
    standard = logits - logits.mean(1, keepdims=True)
    standard -= standard[usual].mean(0)
    standard /= standard[usual].std() or 1
    rows, size = np.flatnonzero(usual), logits.shape[1]
    stride = math.ceil(len(rows) * size / _MOST_LOGITS)
    rows = rows[np.lexsort((standard[rows, codes[rows]], codes[rows]))][stride // 2 :: stride]
    # From here on each row is a column, which is several times as fast for a few classes.
    # The labels get their first axis in torch, as gather in torch 2.5 misreads NumPy's strides.
    z, labels = to_tensor(standard[rows].T.copy(), CPU), to_tensor(codes[rows], CPU, None)[None]
    counts = np.bincount(codes[rows], minlength=size) + 0.5
    calibration = _calibrate(z, labels, counts)
    noise = _fit_noise(_calibrated(calibration, z), labels, counts)
    odds, other = np.empty(len(codes)), np.empty(len(codes), np.intp)
    for part in chunks(len(codes), 8 * size):
        z, labels = to_tensor(standard[part].T.copy(), CPU), to_tensor(codes[part], CPU, None)[None]
        joint = _joint(noise, _calibrated(calibration, z), labels)
        others = joint.scatter(0, labels, -math.inf)
        odds[part] = to_numpy(others.logsumexp(0) - joint.gather(0, labels)[0])
        other[part] = to_numpy(others).argmax(0)
    return odds, other


def _calibrated(values: Tensor, z: Tensor) -> Tensor:
    return (values[0].exp() * z + values[1:, None]).log_softmax(0)


def _calibrate(z: Tensor, labels: Tensor, counts: Array) -> Tensor:
    """A log slope and biases, with wide priors about a slope of 2 and the classes' log shares."""
    start = np.r_[math.log(2), np.log(counts / counts.sum())]
    centre, spreads = to_tensor(start, CPU), to_tensor(np.r_[1, np.full(len(counts), 3.0)], CPU)

    def loss(values: Tensor) -> Tensor:
        prior = ((values - centre) / spreads).square().sum() / 2
        return prior - _calibrated(values, z).gather(0, labels).sum()

    return _minimise(loss, start, np.r_[counts.sum(), 1 + counts / 4], 4 * z.numel())


def _bend_is_in_doubt(log_q: Tensor, labels: Tensor) -> bool:
    """Two classes say little of it, and it spoils the tails of a model that has no floor."""
    if len(log_q) > 2:
        return False
    low = log_q <= log_q.quantile(0.1, 1, keepdim=True)
    rate = (low.gather(0, labels).sum() + 1) / low.sum()
    return bool(log_q.quantile(0.01, 1).exp().mean() < _FLOOR * rate)


def _parts(values: Tensor) -> tuple[Tensor, ...]:
    """The log slope; the logits of the bend and the lure; biases; strays; confusions; and log T.

    Off its diagonal, log T is a stray for each label, plus a confusion for each pair of classes.
    """
    size = math.isqrt(len(values) - 2) - 1
    slope, shape, bias, strays, pairs = values.split([1, 2, size, size, size**2])
    pairs = pairs.reshape(size, size) * (size > 2)
    off = strays + pairs
    return slope, shape, bias, strays, pairs, (off - off.diag().diag()).log_softmax(1)


def _joint(values: Tensor, log_q: Tensor, labels: Tensor) -> Tensor:
    """``(K, n)``: the log-probability of each true class together with the row's label."""
    slope, shape, bias, _, _, log_t = _parts(values)
    bend, lure = _MOST_BEND * shape[0].sigmoid() + 1e-9, _MOST_LURE * shape[1].sigmoid()
    lure = lure * (len(log_q) > 2)  # a mistake between two classes has nowhere else to go
    stretched = torch.expm1(-bend * log_q.clamp(min=-100))
    true = (stretched * (-slope.exp() / bend) + bias[:, None]).log_softmax(0)
    pull = lure * log_q
    copied = log_t.index_select(1, labels[0]) + pull.gather(0, labels)
    return true + copied - (log_t.exp() @ pull.exp()).log()


def _fit_noise(log_q: Tensor, labels: Tensor, counts: Array) -> Tensor:
    size, n = log_q.shape
    right, shares = min(_RIGHT_OF_A_CLASS, _RIGHT_IN_ALL / size), to_tensor(np.log(counts), CPU)

    doubted = _bend_is_in_doubt(log_q, labels)

    def loss(values: Tensor) -> Tensor:
        slope, shape, bias, strays, pairs, log_t = _parts(values)
        kept = log_t.trace()
        imagined = right * kept + _WRONG_OF_A_CLASS * (log_t.sum() - kept) / (size - 1)
        # Labels may stray evenly, or by their classes' shares, so the prior is halfway between.
        apart = strays - shares / 2
        normal = torch.cat([slope, (shape[int(doubted) :] + 2) / 2, bias / 3, apart - apart.mean()])
        # Most pairs are not confused and a few are, much: Student's t with two degrees of freedom.
        prior = normal.square().sum() / 2 + 1.5 * torch.log1p(pairs.square() / 2).sum()
        if doubted:  # any real bend must then gain about five in log-likelihood
            prior = prior + softplus(shape[0] + 8)
        return prior - imagined - _joint(values, log_q, labels).logsumexp(0).sum()

    # Start as if every label that differs from the likeliest one were wrong.
    seen = np.full((size, size), 1 / size)
    np.add.at(seen, (to_numpy(log_q).argmax(0), to_numpy(labels[0])), 1)
    kept, other = seen.diagonal()[:, None] + right, ~np.eye(size, dtype=bool)
    strays = np.log((seen / kept).mean(0, where=other))
    pairs = np.log((seen + 1) / (1 + kept * np.exp(strays))) * other
    start = np.r_[math.log(2), -2, -2, np.zeros(size), strays, pairs.ravel()]
    wrong = seen * other / 4
    evidence = np.r_[n / 4, n / 100, n / 1000, counts / 4, wrong.sum(0), wrong.ravel()]
    return _minimise(loss, start, 1 + evidence, log_q.numel())


def _minimise(
    loss: Callable[[Tensor], Tensor], start: Array, curvature: Array, work: int
) -> Tensor:
    """A rough ``curvature`` for each value makes all steps change the loss about equally."""
    units = curvature**-0.5

    def with_gradient(step: Array) -> tuple[float, Array]:
        value = loss(values := to_tensor(start + units * step, CPU).requires_grad_())
        return float(value.detach()), units * to_numpy(torch.autograd.grad(value, values)[0])

    options = {"ftol": 1e-11, "gtol": 1e-6, "maxiter": int(np.clip(_WORK / work, *_STEPS))}
    with threadpool_limits(1, "blas"):  # its idle threads would slow torch's fourfold
        best = minimize(with_gradient, 0 * start, jac=True, method="L-BFGS-B", options=options)
    return to_tensor(start + units * best.x, CPU)
