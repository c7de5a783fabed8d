from dataclasses import replace

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.base import clone
from sklearn.datasets import load_breast_cancer, load_diabetes, load_wine

from memorable import MemorableLogistic, MemorableRidge
from memorable.devices import move
from memorable.families.linear.descent import newton
from memorable.families.linear.objective import Objective
from memorable.fit import StackPlan


def stacked(model, X, candidates, masks, device="cpu"):
    plan = StackPlan(model._fit, candidates, 0.5, X[::9], torch.device(device))
    return model._fit.trainer.stack(plan).train(masks, np.arange(len(masks))).cpu().numpy()


@pytest.mark.parametrize(
    ("model", "load", "container", "atol"),
    [
        (MemorableRidge(), load_diabetes, np.asarray, 1e-8),
        (MemorableRidge(0, fit_intercept=False), load_diabetes, sparse.csr_array, 1e-8),
        (MemorableLogistic(), load_breast_cancer, np.asarray, 1e-3),
        (MemorableLogistic(1e4), load_breast_cancer, np.asarray, 1e-3),
        (MemorableLogistic(), load_wine, sparse.csr_array, 1e-3),
        (MemorableLogistic(1e4), load_wine, np.asarray, 1e-3),
        (MemorableLogistic(hessian="classwise"), load_wine, np.asarray, 1e-3),
    ],
)
def test_a_stack_equals_fits_on_its_subsets(model, load, container, atol):
    X, y = load(return_X_y=True)
    rng = np.random.default_rng(0)
    weight, candidates = rng.uniform(0.5, 2, len(X)), np.flatnonzero(np.arange(len(X)) % 4)
    masks = rng.random((5, len(candidates))) < 0.5
    latents = stacked(clone(model).fit(container(X), y, weight), container(X), candidates, masks)
    for mask, latent in zip(masks, latents, strict=True):
        keep = np.setdiff1d(np.arange(len(X)), candidates[~mask])
        expected = clone(model).fit(X[keep], y[keep], weight[keep]).predict_latent(X[::9])[0]
        assert_allclose(latent.reshape(expected.shape), expected, rtol=0, atol=atol)


@pytest.mark.parametrize("load", [load_breast_cancer, load_wine])
def test_weakly_penalised_subsets_stay_in_the_stack_and_ignore_each_other(load, monkeypatch):
    X, y = load(return_X_y=True)
    masks = np.random.default_rng(0).random((6, len(X))) < 0.5
    model = MemorableLogistic(1e4).fit(X, y)
    plan = StackPlan(model._fit, np.arange(len(X)), 0.5, X[::9], torch.device("cpu"))
    stack = model._fit.trainer.stack(plan)
    monkeypatch.setattr(type(model._fit), "refit", None)
    together = stack.train(masks, np.arange(6))
    assert together.isfinite().all()
    assert_allclose(stack.train(masks[:1], np.arange(1)), together[:1], atol=1e-5)


def test_newton_steps_run_on_a_second_device(second_device):
    X, y = np.random.default_rng(0).normal(size=(12, 2)), np.arange(12) % 3
    model = MemorableLogistic().fit(X, y)
    design = move(model._fit.solution.design, torch.device(second_device))
    start = torch.zeros(2, 2, 3, dtype=torch.float64, device=second_device)
    weights, done = newton(
        model._fit.trainer.objective(design, np.ones(12)),
        start,
        start.new_ones(2, 12),
        lambda gradient, _: gradient.abs().amax((1, 2)) < 1e-7,
        12,
    )
    assert done.all()
    assert_allclose(weights.cpu(), model._fit.solution.weights.expand(2, -1, -1), atol=1e-6)


def test_a_subset_that_lacks_a_class_or_is_empty_stays_finite():
    X, y = load_wine(return_X_y=True)
    masks = np.stack([y != 0, y == 2, y < 0])
    latents = stacked(MemorableLogistic().fit(X, y), X, np.arange(len(X)), masks)
    p = torch.tensor(latents).softmax(-1).numpy()
    binary = MemorableLogistic(2.0).fit(X[y != 0], y[y != 0])
    assert_allclose(p[0, :, 1:], binary.predict_proba(X[::9]), atol=1e-8)
    assert_allclose(p[1, :, 2], 1)
    assert_allclose(p[2], 1 / 3)


def test_a_ridge_subset_that_loses_a_column_takes_the_minimum_norm_fit():
    X, y = load_diabetes(return_X_y=True)
    X = np.c_[X, np.arange(len(X)) < 2]
    masks = np.array([[False, False], [True, False]])
    latents = stacked(MemorableRidge(0).fit(X, y), X, np.arange(2), masks)
    expected = MemorableRidge(0).fit(X[2:, :-1], y[2:]).predict(X[::9, :-1])
    assert_allclose(latents[0, :, 0], expected)


@pytest.mark.parametrize("family", [MemorableRidge, MemorableLogistic])
def test_a_stack_runs_on_a_second_device(family, second_device):
    rng = np.random.default_rng(0)
    X, y, masks = rng.normal(size=(30, 2)), np.arange(30) % 3, rng.random((3, 10)) < 0.5
    model = family().fit(X, y)
    expected = stacked(model, X, np.arange(10), masks)
    assert_allclose(stacked(model, X, np.arange(10), masks, second_device), expected, atol=1e-6)


def test_float32_steps_are_taken_only_where_rounding_allows_and_never_decide(monkeypatch):
    X, y = load_wine(return_X_y=True)
    X, masks = X / X.std(0), np.random.default_rng(0).random((3, 80)) < 0.5
    model = MemorableLogistic().fit(X, y)
    retrainer = model._fit.retrainer(torch.device("cpu"))
    assert retrainer.prepare(X, accuracy=2e-4).rough is not None
    assert retrainer.prepare(X, accuracy=1e-9).rough is None
    expected, real = stacked(model, X, np.arange(80), masks), Objective.in_float32
    wrong = real(model._fit.trainer.objective(model._fit.solution.design, np.ones(len(X))))
    wrong = replace(wrong, target=wrong.target.roll(1, 1))
    monkeypatch.setattr(type(retrainer), "_rough", lambda *arguments: wrong)
    assert_allclose(stacked(model, X, np.arange(80), masks), expected, rtol=0, atol=4e-4)


@pytest.mark.parametrize("load", [load_breast_cancer, load_wine])
def test_a_centre_that_starts_from_the_full_fit_is_the_cold_fit(load):
    X, y = load(return_X_y=True)
    weight = np.where(np.arange(len(X)) % 3, 0.3, 1.0)
    full, cold = (MemorableLogistic().fit(X, y, each)._fit for each in (None, weight))
    warm = full.refit(weight)
    assert warm.solution.n_steps < cold.solution.n_steps
    assert_allclose(warm.latent(X), cold.latent(X), rtol=0, atol=1e-7)
    assert_allclose(warm.leverage, cold.leverage, rtol=0, atol=1e-6)
