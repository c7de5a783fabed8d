"""Each training option, against the optimum of the loss that it stands for."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics import log_loss
from torch import nn
from torch.nn.functional import cross_entropy

from memorable import MemorableNet, MemorablePast
from tests.datamodel.helpers import fitted
from tests.models.net.nets import LBFGS, assert_close, mlp, quick, rows, seeded, unfinished

pytestmark = unfinished
X, y = rows(60)


@pytest.mark.parametrize("n_classes", [2, 3])
def test_the_weights_and_residuals_are_those_of_torchs_loss(n_classes):
    labels, start = y % n_classes, seeded(lambda: nn.Linear(4, n_classes).double())
    settings = {"class_weight": {0: 3.0}, "label_smoothing": 0.2, "prior_mean": "initial"}
    model = MemorableNet(start, prior_precision=5, **settings, **LBFGS).fit(X, labels)
    module = model.net_.module_
    logits = module(torch.tensor(X))
    losses = cross_entropy(logits, torch.tensor(labels), label_smoothing=0.2, reduction="none")
    (pull,) = torch.autograd.grad(losses.sum(), logits, retain_graph=True)
    assert_close(model.residuals_, -pull[:, 1 if n_classes == 2 else slice(None)].numpy())
    pairs = zip(module.parameters(), start.parameters(), strict=True)
    objective = losses @ torch.tensor(np.where(labels == 0, 3.0, 1))
    objective = objective + 5 / 2 * sum((a - b).square().sum() for a, b in pairs)
    assert (
        max(each.abs().max() for each in torch.autograd.grad(objective, module.parameters())) < 1e-5
    )
    refit = model.predict_without(X[:9], [7], "latent", refine=True)
    assert_close(
        model.influence(X[:9], output="latent")[:, 7], model.decision_function(X[:9]) - refit, 0.1
    )


@pytest.mark.parametrize(
    "settings", [{"prior_mean": "initial"}, {"label_smoothing": 0.2}, {"validation_fraction": 0.3}]
)
def test_stacks_follow_them_too(settings):
    net = quick(seeded(mlp).double(), max_epochs=60, lr=0.1, prior_precision=0.5, **settings)
    data = {"X": X, "y": y, "X_query": X[:5] + 1}
    options = {"n_subsets": 2, "n_validation": 2, "weight_estimator": "difference", "paired": True}
    found = (fitted(net, data, engine=each, **options) for each in ("stacked", "joblib"))
    assert_allclose(*(each.validation_retrained_ for each in found), atol=1e-6)


def test_early_stopping_keeps_the_best_epoch_and_refits_repeat_it():
    noisy = np.where(np.arange(60) % 3, y, (y + 1) % 3)
    settings = {"max_epochs": 300, "lr": 0.05, "prior_precision": 1e-3, "hidden_layer_sizes": (32,)}
    model = quick(validation_fraction=0.25, **settings).fit(X, noisy)
    held, losses = model.validation_rows_, model.net_.history[:, "valid_loss"]
    assert abs(np.bincount(noisy[held]) - np.bincount(noisy) / 4).max() <= 0.5
    assert len(losses) == np.argmin(losses) + 11
    assert log_loss(noisy[held], model.predict_proba(X[held])) == pytest.approx(min(losses))
    assert not model.influence(X[:3])[:, held].any()
    assert_allclose(model._fit.refit(model._fit.weight).latent(X), model.decision_function(X))


def test_classes_may_name_outputs_that_no_row_has():
    labels = np.array(["a", "d", "c"])[y]
    model = quick(mlp, module__n_out=5, classes=list("abcde"), max_epochs=60).fit(X, labels)
    assert_array_equal(model.classes_, list("abcde"))
    assert model.predict_proba(X)[:, [1, 4]].mean() < 0.1
    with pytest.raises(ValueError, match="list them all in classes"):
        quick(mlp, module__n_out=5).fit(X, labels)


def test_augment_acts_in_training_alone_and_follows_the_seed():
    negated = quick(mlp, augment=torch.neg).fit(X, y)
    assert_allclose(negated.predict_proba(X), quick(mlp).fit(-X, y).predict_proba(X))
    state = torch.get_rng_state()
    first, again = (quick(augment=lambda x: x + torch.randn_like(x)).fit(X, y) for _ in range(2))
    assert_array_equal(first.leverage_, again.leverage_)
    assert torch.equal(state, torch.get_rng_state())
    assert not np.allclose(first.leverage_, quick().fit(X, y).leverage_)


def own_loop(module, loader):
    optimizer = torch.optim.Adam(module.parameters(), 0.05, weight_decay=1 / len(loader.dataset))
    for _ in range(60):
        for x, labels in loader:
            optimizer.zero_grad()
            cross_entropy(module(x), labels).backward()
            optimizer.step()


def test_a_users_loop_trains_the_fit_and_every_subset():
    start = seeded(lambda: nn.Linear(4, 3))
    own, ours = quick(start, train_fn=own_loop).fit(X, y), quick(start, **LBFGS).fit(X, y)
    assert_close(own.leverage_, ours.leverage_, 0.05)
    data = {"X": X, "y": y, "X_query": X[:9] + 0.5}
    model = fitted(own, data, n_subsets=4, n_validation=8)
    assert model.engine_ == "joblib"
    assert model.lds_ > 0.8
    with pytest.raises(ValueError, match="0 or 1"):
        own.fit(X, y, sample_weight=2.0)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"prior_mean": "other"}, "prior_mean"),
        ({"validation_fraction": 1}, "validation_fraction"),
        ({"validation_fraction": 0.001}, "holds out none"),
        ({"label_smoothing": 1}, "label_smoothing"),
        ({"label_smoothing": 0.1, "likelihood": "poisson"}, "needs likelihood"),
        ({"classes": [2, 1, 0]}, "sorted"),
        ({"classes": [0, 1]}, "unknown labels"),
        ({"augment": 3}, "a function"),
        ({"augment": lambda x: None}, "must return a batch"),
        ({"train_fn": lambda *_: None}, "changed no weight"),
        ({"train_fn": own_loop, "validation_fraction": 0.2}, "unused"),
        ({"module": seeded(mlp), "max_epochs": 0, "augment": torch.neg}, "is for training"),
    ],
)
def test_bad_options_are_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        quick(**settings).fit(X, y)


def test_continual_learning_refuses_what_it_would_ignore():
    with pytest.raises(ValueError, match="label_smoothing"):
        MemorablePast(quick(label_smoothing=0.1), memory_size=9).partial_fit(X, y)
