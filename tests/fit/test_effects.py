"""Putting rows in and taking them out at one retrained model, against real refits."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch import nn

from memorable import MemorableNet
from memorable.estimators.unwrap import unwrap
from memorable.fit import site_effects
from memorable.fit.effects import LEAST, USUAL, step_in
from memorable.fit.outputs import QueryOutput
from memorable.likelihoods import Bernoulli, Poisson, Softmax
from tests.datamodel.helpers import relative_error
from tests.models.net.nets import LBFGS, rows, seeded

CANDIDATES = np.arange(6)


def convex_net(n_out, **settings):
    return MemorableNet(seeded(lambda: nn.Linear(4, n_out).double()), **LBFGS, **settings)


def problem(name):
    X, y = rows(154)
    return X, {
        "gaussian net": lambda: (convex_net(2, likelihood="gaussian"), np.c_[y, X[:, 0] * y]),
        "poisson net": lambda: (convex_net(1, likelihood="poisson"), y),
        "binary net": lambda: (convex_net(1), y % 2),
        "softmax net": lambda: (convex_net(3), y),
    }[name]()


def retrained(name):
    """A weighted fit that lacks every other candidate, and queries with their targets."""
    X, (model, y) = problem(name)
    weight = np.random.default_rng(0).uniform(0.5, 2, 150)
    full = unwrap(model.fit(X[:150], y[:150], sample_weight=weight)).fit
    return full.without(CANDIDATES[::2]), X[150:], y[150:]


def by_refits(fit, X, measures):
    """For each measure, the effects ``(m, N, W)``, from one real refit for each candidate."""
    latents, here = [], fit.latent(X)
    for row in CANDIDATES:
        weight = fit.weight.copy()
        weight[row] = fit.data.weight[row] - weight[row]
        latents.append(fit.refit(weight).latent(X))
    sign = np.where(fit.weight[CANDIDATES] > 0, 1, -1)[:, None]
    return [sign * (m(here) - m(torch.stack(latents))).transpose(0, 1).numpy() for m in measures]


@pytest.mark.parametrize(
    ("name", "tolerance"),
    [
        ("gaussian net", 1e-5),
        *((f"{name} net", 0.05) for name in ("poisson", "binary", "softmax")),
    ],
)
def test_rows_put_in_and_taken_out_match_real_refits(name, tolerance):
    fit, X, y = retrained(name)
    X, y = np.r_[X, fit.rows[CANDIDATES]], np.r_[y, fit.data.y[CANDIDATES]]
    outputs = ("latent", "loss", "margin")[: 2 + fit.likelihood.classifies]
    measures = [QueryOutput.of(fit, X, y, output) for output in outputs]
    for measure, truth in zip(measures, by_refits(fit, X, measures), strict=True):
        found = fit.opinions(X, measure, CANDIDATES, (LEAST,), own=True)
        for side in (slice(0, None, 2), slice(1, None, 2)):  # the least damping is the prior's
            assert relative_error(found.on_queries[0][:, side], truth[:, side]) < tolerance
        assert relative_error(found.own[0], truth[4 + CANDIDATES, CANDIDATES]) < tolerance


def test_moving_a_row_along_its_residual_alone_is_close_to_moving_it_freely(monkeypatch):
    fit, X, y = retrained("softmax net")
    task = X, QueryOutput.of(fit, X, y, "margin"), np.arange(150), (USUAL,)
    free = fit.opinions(*task, own=True)
    monkeypatch.setattr(site_effects, "_EVERY_DIRECTION_WORK", 0)
    monkeypatch.setattr("memorable.memory.CHUNK_VALUES", 2000)
    along = fit.opinions(*task, own=True)
    assert 0 < relative_error(along.on_queries, free.on_queries) < 0.05
    assert relative_error(along.own, free.own) < 0.05


def test_a_badly_wrong_row_is_put_in_far_better_than_by_one_newton_step():
    X, y = rows(40)
    X[0], y = 6 * X[0], (X[:, 0] > 0).astype(int)
    y[0] = 1 - y[0]
    full = unwrap(convex_net(1).fit(X, y)).fit
    fit, measure = full.without([0]), QueryOutput.of(full, X[:1], y[:1], "latent")
    truth = float(full.latent(X[:1]) - fit.latent(X[:1]))
    known = fit.scores.linearization
    v, curvature, residual = (
        float(x[0]) for x in (known.variance, known.curvature, known.residual)
    )
    newton = v * residual / (1 + v * curvature)
    found = fit.opinions(X[:1], measure, np.array([0]), (LEAST,), own=True).own.item()
    assert abs(found - truth) < 0.25 * abs(newton - truth)


@pytest.mark.parametrize("likelihood", [Bernoulli(), Softmax(4), Poisson()])
def test_the_step_in_solves_the_rows_own_loss_at_any_scale(likelihood):
    rng, size = np.random.default_rng(0), getattr(likelihood, "n_classes", 1)
    latent = torch.tensor(rng.normal(size=(200, size)) * (10 if likelihood.classifies else 3))
    target = torch.tensor(likelihood.encode(rng.integers(0, 2, 200))).double()
    root = torch.tensor(rng.normal(size=(200, size, size)) * 10 ** rng.uniform(-2, 2, (200, 1, 1)))
    variance, weight = root @ root.mT, torch.tensor(rng.uniform(0, 3, 200))
    basis = torch.eye(size).double().expand_as(variance)
    steps = step_in(likelihood, latent, target, weight, basis, variance)
    moved = latent + (variance @ steps[..., None])[..., 0]
    assert_allclose(steps, weight[:, None] * likelihood.residual(moved, target), atol=1e-8)
