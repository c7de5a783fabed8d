"""MemorableNet as a scikit-learn estimator."""

import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse
from sklearn.utils.estimator_checks import parametrize_with_checks
from torch import nn

from memorable import MemorableNet, memory
from memorable.families.net import trainer
from tests.models.net.nets import assert_close, cnn, mlp, quick, rows, seeded, unfinished

pytestmark = unfinished
HESSIANS = ["exact", "kron", "last_layer", "diag"]


@parametrize_with_checks(
    [quick(max_epochs=20, lr=0.1), quick(likelihood="gaussian", max_epochs=20, lr=0.1)]
)
def test_scikit_learn_checks(estimator, check):
    check(estimator)


def surface(model, X):
    return [
        model.diagnostics().to_numpy(float),
        model.loo_predict("latent"),
        model.influence(X[:3]),
        model.influence(X[:3], np.arange(3), output="loss"),
        model.predict_without(X[:3], [0, 1], "latent"),
        *model.predict_latent(X[:3]),
    ]


def assert_same_surface(left, right, X, tolerance=1e-12):
    for found, expected in zip(surface(left, X), surface(right, X), strict=True):
        assert_close(found, expected, tolerance)


@pytest.mark.filterwarnings("ignore:One Newton step")
class TestWholeSurface:
    @pytest.mark.parametrize("hessian", HESSIANS)
    def test_it_survives_pickling_and_queries_change_nothing(self, hessian):
        X, y = rows(30, (2, 4, 4))
        model = quick(cnn, hessian=hessian).fit(X, y)
        stored = pickle.dumps(model)
        assert_same_surface(pickle.loads(stored), model, X)
        again = pickle.loads(stored)
        again._keep(again._fit.refit(np.ones(30)))
        assert_same_surface(again, model, X)
        assert model.hessian_ == hessian

    @pytest.mark.parametrize("hessian", HESSIANS)
    def test_a_row_s_influence_on_itself_is_its_leave_one_out_shift(self, hessian):
        X, y = rows()
        model = quick(hessian=hessian).fit(X, y)
        own = np.einsum("nnc->nc", model.influence(X, output="latent"))
        assert_close(own, model.decision_function(X) - model.loo_predict("latent"))

    @pytest.mark.parametrize(("hessian", "n"), [("exact", 9), ("exact", 40), ("kron", 40)])
    def test_it_runs_on_a_second_device(self, hessian, n, second_device):
        X, y = rows(n)
        models = [quick(hessian=hessian, max_epochs=3, device=d) for d in (second_device, "cpu")]
        assert_same_surface(*(model.fit(X, y) for model in models), X, 1e-6)
        assert models[0].device_.startswith(second_device)
        assert_same_surface(pickle.loads(pickle.dumps(models[0])), models[1], X, 1e-6)

    def test_a_convolution_is_scored_on_a_second_device(self, second_device):
        X, y = rows(12, (2, 4, 4))
        settings = {"module": seeded(cnn).double(), "max_epochs": 0, "hessian": "diag"}
        there, here = (quick(device=d, **settings).fit(X, y) for d in (second_device, "cpu"))
        assert_close(there.leverage_, here.leverage_)

    @pytest.mark.parametrize("module", [None, mlp])
    @pytest.mark.parametrize("context", [lambda: torch.device("meta"), torch.no_grad])
    def test_the_caller_s_torch_settings_do_not_matter(self, context, module):
        X, y = rows()
        with context():
            model = quick(module, device="cpu").fit(X, y)
            influence = model.influence(X[:2])
        assert_close(influence, quick(module).fit(X, y).influence(X[:2]))


@pytest.mark.parametrize(
    "convert",
    [
        lambda X, y: (X, np.array(["a", "b", "c"])[y]),
        lambda X, y: (X, (y + 1).astype(np.int32)),
        lambda X, y: (pd.DataFrame(X), pd.Series(y)),
        lambda X, y: (X.astype(np.float32), y),
        lambda X, y: (sparse.csr_array(X), y),
        lambda X, y: (torch.tensor(X), torch.tensor(y)),
        lambda X, y: (X.reshape(-1, 2, 2), y),
    ],
)
def test_the_form_of_the_data_does_not_matter(convert):
    X, y = rows()
    X = X.astype(np.float32).astype(float)
    plain, (other_X, other_y) = quick().fit(X, y), convert(X, y)
    other = quick().fit(other_X, other_y)
    assert_close(other.influence(other_X[:3]), plain.influence(X[:3]))


@pytest.mark.parametrize("output", [nn.Identity(), nn.Flatten(0)])
def test_targets_and_outputs_do_not_broadcast(output):
    X, _ = rows()
    module = nn.Sequential(seeded(lambda: nn.Linear(4, 1)), output)
    for y in (X[:, 0], X[:, :1]):
        assert (
            quick(module, likelihood="gaussian", lr=0.2, max_epochs=40).fit(X, y).score(X, y) > 0.99
        )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"likelihood": "probit"}, "likelihood"),
        ({"hessian": "full"}, "hessian"),
        ({"prior_precision": 0}, "prior_precision"),
        ({"prior_precision": np.nan}, "prior_precision"),
        ({"noise": -1}, "noise"),
        ({"hidden_layer_sizes": (4, 0)}, "hidden_layer_sizes"),
        ({"max_epochs": 0}, "trained module instance"),
        ({"max_epochs": 1.5}, "max_epochs"),
        ({"lr": 0}, "lr"),
        ({"batch_size": 0}, "batch_size"),
        ({"standardize": "yes"}, "standardize"),
        ({"optimizer": "adam"}, "optimizer"),
        ({"callbacks": 3}, "callbacks"),
        ({"module": "mlp"}, "module"),
        ({"module": dict}, "torch.nn.Module"),
        ({"module__width": 3}, "needs a module class"),
        ({"epochs": 3}, "epochs"),
        ({"random_state": "x"}, "random_state"),
        ({"device": "cuda:99"}, "device"),
        ({"module": nn.PReLU, "likelihood": "gaussian"}, "returns shape"),
    ],
)
def test_a_bad_parameter_is_named_before_any_training(settings, message, monkeypatch):
    monkeypatch.delattr(trainer, "train")
    model = MemorableNet(**settings)
    with pytest.raises(ValueError, match=message):
        model.fit(*rows())
    assert not [name for name in vars(model) if name.endswith("_")]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda X, y: (X * np.nan, y), "NaN"),
        (lambda X, y: (X, y[1:]), "inconsistent"),
        (lambda X, y: (X, 0 * y), "one class"),
        (lambda X, y: (X, y, -np.ones(60)), "negative"),
    ],
)
def test_bad_data_leaves_the_last_fit_as_it_was(spoil, message):
    X, y = rows()
    model = quick().fit(X, y)
    before = model.predict_proba(X)
    with pytest.raises(ValueError, match=message):
        model.fit(*spoil(X, y))
    np.testing.assert_array_equal(model.predict_proba(X), before)


def test_queries_of_another_shape_are_refused():
    X, y = rows(20, (2, 4, 4))
    with pytest.raises(ValueError, match=r"\(2, 4, 4\) was fitted"):
        quick().fit(X, y).predict(X.reshape(20, 2, 2, 8))


def test_an_exact_hessian_that_cannot_fit_is_refused_before_training(monkeypatch):
    monkeypatch.delattr(trainer, "train")
    monkeypatch.setattr(memory, "free_bytes", lambda device=None: 10**8)
    with pytest.raises(MemoryError, match="hessian='kron'"):
        MemorableNet(hidden_layer_sizes=(500,), hessian="exact").fit(*rows(2000))
