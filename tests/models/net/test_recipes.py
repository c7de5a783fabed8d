"""An optimizer's own decay, bfloat16 and half-precision weights, against plain torch."""

import copy

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal
from torch import nn
from torch.nn.functional import cross_entropy

from memorable import MemorablePast
from tests.datamodel.helpers import few_subsets, fitted, relative_error
from tests.models.net.nets import assert_close, cnn, mlp, quick, rows, seeded, unfinished
from tests.models.net.test_stack import masks_for, stack_of

pytestmark = [unfinished, few_subsets]
X, y = rows(60)
SGD = {"optimizer": torch.optim.SGD, "optimizer__momentum": 0.9}


def plain_loop(start, kept, kind, **options):
    """Ten full-batch steps along a cosine; the logits of five rows."""
    module = copy.deepcopy(start)
    optimizer = kind(module.parameters(), 0.1, **options)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10)
    for _ in range(10):
        optimizer.zero_grad()
        cross_entropy(module(torch.tensor(X[kept])), torch.tensor(y[kept])).backward()
        optimizer.step()
        schedule.step()
    return module(torch.tensor(X[:5])).detach().numpy()


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (torch.optim.SGD, {"momentum": 0.9, "nesterov": True, "weight_decay": 0.2}),
        (torch.optim.Adam, {"weight_decay": 0.2}),
        (torch.optim.AdamW, {}),
    ],
)
def test_an_optimizer_with_its_own_decay_trains_as_in_a_plain_loop(kind, options):
    start, routed = seeded(mlp).double(), {f"optimizer__{k}": v for k, v in options.items()}
    model = quick(start, optimizer=kind, lr=0.1, **routed).fit(X, y)
    assert model.prior_precision_ == pytest.approx(60 * options.get("weight_decay", 0.01))
    assert_close(model.decision_function(X[:5]), plain_loop(start, slice(None), kind, **options))
    stack, plan = stack_of(model, X)
    masks = masks_for(plan, 2)
    expected = [plain_loop(start, each > 0, kind, **options) for each in plan.weights(masks)]
    assert_close(stack.train(masks, np.arange(2)).numpy(), np.array(expected))


@pytest.mark.parametrize(("given", "whole"), [(1.0, 30), (10.0, 40)])
def test_under_a_decay_influence_is_that_of_real_refits(given, whole):
    """A row takes its share of the decay with it. Without that, these are off by over 6%."""
    settings = {"likelihood": "gaussian", "noise": 1.0, "lr": 0.3, "max_epochs": 200}
    start = seeded(lambda: nn.Linear(4, 1).double())
    model = quick(start, prior_precision=given, optimizer__weight_decay=0.5, **SGD, **settings)
    model.fit(X, X[:, 0] + y)
    assert model.prior_precision_ == whole
    refits = np.array([model.predict_without(X, [row], refine=True) for row in range(8)]).T
    assert relative_error(model.influence(X)[:, :8], model.predict(X)[:, None] - refits) < 0.02
    own = (
        model.predict(X) - each for each in (model.loo_predict(), np.resize(refits.diagonal(), 60))
    )
    assert relative_error(*(each[:8] for each in own)) < 0.02


def test_decays_that_differ_between_layers_count_by_their_weights():
    groups = [("*.bias", {"weight_decay": 0})]
    model = quick(mlp, optimizer__weight_decay=0.1, optimizer__param_groups=groups).fit(X, y)
    assert model.prior_precision_ == pytest.approx(60 * 0.1 * 42 / 51)


def test_tasks_refuse_a_decay_that_would_undo_earlier_ones():
    with pytest.raises(ValueError, match="weight decay"):
        MemorablePast(quick(optimizer=torch.optim.AdamW), memory_size=9).partial_fit(X, y)


@pytest.mark.parametrize(("module", "shape"), [(None, (4,)), (cnn, (2, 4, 4))])
def test_bfloat16_changes_only_the_rounding(module, shape):
    images, labels = rows(60, shape)
    settings = {"hessian": "kron", "batch_size": 30, "lr": 0.02, **SGD}
    exact, rounded = (
        quick(module, precision=each, **settings).fit(images, labels)
        for each in ("float32", "bfloat16")
    )
    assert {each.dtype for each in rounded.net_.module_.parameters()} == {torch.float32}
    data = {"X": images, "y": labels, "X_query": images[:5] + 1, "y_query": labels[:5]}
    for ask in (
        lambda model: model.decision_function(images),
        lambda model: model.leverage_,
        lambda model: fitted(model, data, n_subsets=2, n_validation=2).validation_retrained_,
    ):
        assert 1e-5 < relative_error(ask(rounded), ask(exact)) < 0.05


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("max_epochs", [0, 5])
def test_half_precision_weights_give_what_their_float32_values_do(dtype, max_epochs):
    half, queries = seeded(mlp).to(dtype), torch.tensor(X).to(dtype)
    model = quick(half, max_epochs=max_epochs).fit(torch.utils.data.TensorDataset(queries), y)
    wide = quick(copy.deepcopy(half).float(), max_epochs=max_epochs).fit(queries.float().numpy(), y)
    assert_array_equal(model.leverage_, wide.leverage_)
    assert half[0].weight.dtype is dtype
    built = quick(lambda: mlp().to(dtype))
    assert fitted(built, {"X": X, "y": y}, n_subsets=2, n_validation=0).engine_ == "stacked"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"precision": "float16"}, "precision"),
        ({"precision": "bfloat16", "module": seeded(mlp).double()}, "float32"),
        ({"precision": "bfloat16", "optimizer": torch.optim.LBFGS}, "LBFGS"),
    ],
)
def test_a_precision_that_cannot_be_followed_is_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        quick(**settings).fit(X, y)
