from dataclasses import replace

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from memorable.fit import StackPlan
from tests.models.gp.helpers import KINDS, fixed_gp, make_data

CPU = torch.device("cpu")


def stack_and_masks(gp, X, n_candidates, device=CPU):
    plan = StackPlan(gp._fit, np.arange(len(X) - n_candidates, len(X)), 0.5, 1.2 * X[:9], device)
    masks = np.random.default_rng(0).random((4, n_candidates)) < 0.5
    masks[0], masks[1] = False, True
    return plan, gp._fit.trainer.stack(plan), masks


@pytest.mark.parametrize(
    ("n", "n_candidates", "n_inducing", "variance"),
    [(50, 20, "all", 4), (50, 50, "all", 4), (90, 70, 20, 4), (70, 40, "all", 100)],
)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.filterwarnings("ignore:The inducing points are far")
def test_stacks_equal_refits(kind, n, n_candidates, n_inducing, variance):
    X, y = make_data(kind, n)
    gp = fixed_gp(kind, n_inducing=n_inducing, output_scale=variance, normalize_y=True)
    gp.set_params(length_scale=0.7).fit(X, y, np.arange(n) % 4 / 2)
    plan, stack, masks = stack_and_masks(gp, X, n_candidates)
    latents = stack.train(masks, np.arange(4))
    refits = [gp._fit.refit(w).latent(plan.queries) for w in plan.weights(masks)]
    tolerance = 1e-8 if kind == "gaussian" else 5e-4
    assert_allclose(latents, torch.stack(refits), rtol=0, atol=tolerance)
    assert_allclose(stack.train(masks[3:], np.arange(1)), latents[3:], rtol=0, atol=tolerance)


@pytest.mark.parametrize("informed", [0.01, 5.0], ids=["enough directions", "too few"])
@pytest.mark.parametrize("kind", ["poisson", "binary", "softmax"])
def test_stacks_in_the_informed_directions_equal_refits(kind, informed, monkeypatch):
    monkeypatch.setattr("memorable.families.gp.stack._INFORMED", informed)
    X, y = make_data(kind, 120)
    gp = fixed_gp(kind, kernel="matern52", length_scale=6.0, output_scale=30).fit(X, y)
    plan, stack, masks = stack_and_masks(gp, X, 100)
    assert stack.objective.rank < 60
    refits = [gp._fit.refit(w).latent(plan.queries) for w in plan.weights(masks)]
    assert_allclose(stack.train(masks, np.arange(4)), torch.stack(refits), rtol=0, atol=5e-4)


def test_a_subset_that_does_not_converge_is_nan():
    X, y = make_data("binary")
    gp = fixed_gp("binary", output_scale=100).fit(X, y)
    gp._fit = replace(gp._fit, trainer=replace(gp._fit.trainer, max_iter=2))
    _, stack, masks = stack_and_masks(gp, X, 30)
    failed = stack.train(masks, np.arange(4)).isnan()
    assert failed[[0, 2, 3]].all()
    assert not failed[1].any()


@pytest.mark.parametrize("kind", ["gaussian", "binary"])
def test_stacks_train_on_a_second_device(kind, second_device):
    X, y = make_data(kind, 16)
    gp = fixed_gp(kind, output_scale=1.0, length_scale=4.0).fit(X, y)
    _, here, masks = stack_and_masks(gp, X, 8)
    there = stack_and_masks(gp, X, 8, torch.device(second_device))[1].train(masks, np.arange(4))
    assert there.device.type == second_device
    assert_allclose(there.cpu(), here.train(masks, np.arange(4)), atol=1e-8)


@pytest.mark.parametrize(("kind", "variance"), [("binary", 300), ("softmax", 30), ("softmax", 2e3)])
def test_stacks_in_float32_equal_refits(kind, variance, monkeypatch):
    for name in ("_SMALL", "_PAIRED_FROM"):
        monkeypatch.setattr(f"memorable.families.gp.covariance.{name}", 0)
    X, y = make_data(kind, 60)
    gp = fixed_gp(kind, length_scale=0.7, output_scale=variance).fit(X, y, 1.0 + np.arange(60) % 7)
    plan, stack, masks = stack_and_masks(gp, X, 30)
    refits = [gp._fit.refit(w).latent(plan.queries) for w in plan.weights(masks)]
    assert_allclose(stack.train(masks, np.arange(4)), torch.stack(refits), rtol=0, atol=5e-4)
