"""Stacked training is the same training as a refit."""

import numpy as np
import pytest
import torch
from scipy.stats import ks_2samp
from skorch.callbacks import EpochTimer
from torch import nn

from memorable.families.net.stack_draws import Dropouts, StackBatches
from memorable.fit import NotStackableError, StackPlan
from tests.models.net.nets import (
    LBFGS,
    assert_close,
    cnn,
    mlp,
    quick,
    rows,
    seeded,
    unfinished,
)
from tests.models.net.test_datasets import FORMS
from tests.models.net.test_modules import MODULES, TOKENS, data, tied

pytestmark = unfinished
CPU = torch.device("cpu")


def stack_of(model, X, device=CPU):
    plan = StackPlan(model._fit, np.arange(len(X) // 3, len(X)), 0.5, X[:5], device)
    return model._fit.trainer.stack(plan), plan


def masks_for(plan, count):
    return np.random.default_rng(0).random((count, len(plan.candidates))) < 0.5


def refits(model, plan, masks, seeds):
    pairs = zip(plan.weights(masks), seeds, strict=True)
    return np.stack([model._fit.refit(w, seed).latent(plan.queries) for w, seed in pairs])


def mixed():
    hooked = nn.Linear(6, 6)
    hooked.register_forward_hook(doubled)
    images = nn.Conv2d(2, 4, 3, padding="same", groups=2), nn.Dropout(0.1), nn.GroupNorm(2, 4)
    flat = nn.Flatten(), nn.Linear(12, 6), nn.GELU(), hooked, nn.Dropout(0.3), nn.Linear(6, 3)
    return nn.Sequential(
        *images, nn.AvgPool2d(2), nn.Linear(2, 2), nn.Conv2d(4, 3, 1), *flat
    ).double()


def doubled(layer, inputs, output):
    return 2 * output


class Wrapped(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(x), x


def with_the_stacks_masks(seed, use, device):
    dropouts = Dropouts(np.array([seed]), device)
    dropouts.key = dropouts.keys[0]
    return dropouts


CASES = {
    "default": (rows(), {}),
    "full batch": (rows(), {"batch_size": -1}),
    "two logits": (rows(n_classes=2), {"module": mlp, "module__n_out": 2}),
    "gaussian": (rows(), {"likelihood": "gaussian"}),
    "poisson": (rows(), {"likelihood": "poisson"}),
    "momentum": (rows(), {"optimizer": torch.optim.SGD, "optimizer__momentum": 0.9}),
    "own decay": (rows(), {"optimizer": torch.optim.SGD, "optimizer__weight_decay": 0.3}),
    "AdamW": (rows(), {"optimizer": torch.optim.AdamW, "optimizer__weight_decay": 2.0}),
    "augment": (rows(), {"augment": lambda x: x.flip(1).mul_(2)}),
    "instance": (rows(), {"module": seeded(lambda: mlp(dropout=0.3))}),
    "tied weights": (rows(), {"module": tied}),
    "batch norm and dropout": (rows(60, (2, 4, 4)), {"module": lambda: cnn().double()}),
    "pools, groups and layers without a rule": (rows(60, (2, 4, 4)), {"module": mixed}),
    "a class of its own": (rows(60, (2, 4, 4)), {"module": lambda: Wrapped(cnn().double())}),
    "tokens": (data(TOKENS), {"module": MODULES["embedding"][0]}),
    "unused layer": (rows(), {"module": MODULES["unused layer"][0]}),
    "frozen": (rows(), {"module": MODULES["partly frozen"][0]}),
}


@pytest.mark.parametrize("name", CASES)
def test_each_model_is_the_refit_of_its_own_mask_and_seed(name, monkeypatch):
    (X, y), settings = CASES[name]
    model = quick(**{"batch_size": 16, "max_epochs": 5, "hessian": "diag", **settings})
    stack, plan = stack_of(model.fit(X, y, np.linspace(0.5, 2, len(X))), X)
    masks, seeds = masks_for(plan, 3), np.array([5, 5, 2**31 + 9])
    before, together = torch.get_rng_state(), stack.train(masks, seeds).numpy()
    assert torch.equal(torch.get_rng_state(), before)
    monkeypatch.setattr("memorable.families.net.loop.PrivateRandom", with_the_stacks_masks)
    assert_close(together, refits(model, plan, masks, seeds), 1e-4)
    assert_close(stack.train(masks[2:], seeds[2:]).numpy(), together[2:], 1e-4)
    assert np.abs(together[0] - together[1]).max() > 1e-3


@pytest.mark.parametrize("form", FORMS)
def test_a_dict_or_a_dataset_is_stacked_as_its_arrays_are(form):
    (X, y), (module, convert) = rows(), FORMS[form]
    found = []
    for net, given in ((quick(module), convert(X, y)), (quick(mlp), X)):
        fit = net.set_params(batch_size=16).fit(given, y)._fit
        stack, plan = stack_of(net, fit.rows)
        found.append(stack.train(masks_for(plan, 3), np.arange(3)).numpy())
    assert_close(*found, 1e-5)


@pytest.mark.parametrize(
    "settings", [{"module__dropout": 0.2}, {"augment": lambda x: x + torch.randn_like(x)}]
)
def test_other_seeds_agree_with_refits_in_distribution(settings):
    X, y = rows()
    model = quick(mlp, batch_size=32, lr=0.05, **settings).fit(X, y)
    stack, plan = stack_of(model, X)
    masks = np.tile(masks_for(plan, 1), (40, 1))
    stacked = stack.train(masks, np.arange(40)).numpy()
    looped = refits(model, plan, masks, np.arange(100, 140))
    outputs = zip(stacked.reshape(40, -1).T, looped.reshape(40, -1).T, strict=True)
    assert min(ks_2samp(*pair).pvalue for pair in outputs) > 1e-3
    assert stacked.std(0).mean() == pytest.approx(looped.std(0).mean(), rel=0.2)


@pytest.mark.parametrize("outlier", [300, 1e6])  # the loss stays finite, or overflows
def test_a_model_that_diverges_is_nan_and_harms_no_other(outlier):
    X, y = rows()
    X[-1] = outlier
    settings = {"likelihood": "gaussian", "noise": 1.0, "optimizer": torch.optim.SGD}
    model = quick(nn.Linear, module__in_features=4, module__out_features=1, **settings)
    model.fit(X, y, np.r_[np.ones(59), 0])
    model._fit.data.weight[-1] = 1
    stack, plan = stack_of(model, X)
    masks = np.ones((2, len(plan.candidates)), bool)
    masks[0, -1] = False
    latent = stack.train(masks, np.arange(2))
    assert latent[1].isnan().all()
    assert_close(latent[:1].numpy(), refits(model, plan, masks[:1], [0]), 1e-4)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"module": seeded(mlp), "max_epochs": 0}, "max_epochs=0"),
        ({"callbacks": [EpochTimer()]}, "callbacks"),
        ({"augment": lambda x: x + x.mean(0)}, "each row"),
        ({"augment": lambda x: x.flip(0) if torch.rand(()) < 0.3 else x}, "each row"),
        ({**LBFGS, "max_epochs": 1}, "LBFGS"),
        ({"module": lambda: nn.Sequential(nn.AlphaDropout(), mlp())}, "vmap"),
    ],
)
def test_what_cannot_be_stacked_says_why(settings, reason):
    X, y = rows()
    with pytest.raises(NotStackableError, match=reason):
        stack_of(quick(**settings).fit(X, y), X)


def test_a_stack_runs_on_a_second_device(second_device):
    X, y = rows()
    model = quick(max_epochs=2, batch_size=32).fit(X, y)
    stack, plan = stack_of(model, X, torch.device(second_device, 0))
    masks, seeds = masks_for(plan, 2), np.arange(2)
    assert_close(stack.train(masks, seeds).cpu().numpy(), refits(model, plan, masks, seeds), 1e-4)


def test_batches_are_even_unbiased_and_blind_to_the_rest_of_the_stack(monkeypatch):
    monkeypatch.setattr("memorable.families.net.stack_draws._ROWS_AHEAD", 100)  # two epochs
    rng, counts = np.random.default_rng(0), np.array([0, 3, 8, 9, 20, 31, 40])
    weights = rng.permuted(np.arange(40) < counts[:, None], axis=1) * rng.uniform(1, 2, 40)

    def drawn(models):
        epochs = StackBatches(weights[models], 8, 5, models, CPU).epochs(63, torch.float64)
        return [torch.cat(each).numpy() for each in zip(*epochs, strict=True)]

    index, factor = drawn(np.arange(7))
    assert not factor[:, 0].any()
    for j in range(1, 7):
        alone = drawn(np.array([j]))
        assert np.array_equal(alone[0][:, 0], index[:, j])
        assert np.array_equal(alone[1][:, 0], factor[:, j])
        share = np.bincount(index[:, j].ravel(), factor[:, j].ravel(), 40) / len(index)
        np.testing.assert_allclose(share, weights[j] / weights[j].sum(), rtol=0.013)
    passes = index[:, 6].reshape(63, 40)
    assert (np.sort(passes) == np.arange(40)).all()
    assert len(np.unique(passes, axis=0)) == 63


@pytest.mark.parametrize("p", [0.1, 0.5, 0.9])
def test_dropout_masks_are_fair_and_independent(p):
    dropouts = Dropouts(np.arange(3), CPU)
    masks = torch.cat([dropouts.mask(dropouts.keys, (40_001,), p, torch.float64) for _ in "ab"])
    np.testing.assert_allclose((masks == 0).double().mean(1), p, atol=0.01)
    np.testing.assert_allclose(masks.amax(1), 1 / (1 - p), rtol=1e-3)
    shifted = torch.cat([masks[:, 1:], masks[:, :-1]])
    assert (shifted.corrcoef() - torch.eye(12)).abs().max() < 0.02
