"""A cached trunk against an uncached one, and a few directions against all the classes."""

import pickle

import numpy as np
import pytest
import torch
from scipy.stats import spearmanr
from torch import nn

from memorable import find_label_issues, metric_influence
from memorable.estimators import net_setup
from memorable.families.net import laplace
from memorable.likelihoods import Softmax, directions
from tests.datamodel.helpers import fitted, relative_error
from tests.models.net.nets import (
    assert_close,
    autograd_jacobian,
    cnn,
    dense_oracle,
    quick,
    rows,
    seeded,
    unfinished,
)

pytestmark = unfinished
X, y = rows(40, (2, 4, 4))
SEEN = []


class Counting(nn.Module):
    def forward(self, x):
        SEEN.append(len(x))
        return x


class Model(nn.Module):
    def __init__(self, also=(), functional=False):
        super().__init__()
        self.stem = nn.Sequential(
            Counting(), nn.Conv2d(2, 3, 1), nn.BatchNorm2d(3), nn.Dropout(0.5)
        )
        self.block = nn.Sequential(nn.Conv2d(3, 2, 3), nn.ReLU(inplace=True))
        self.drop, self.head, self.functional = nn.Dropout(0.3), nn.Linear(8, 3), functional
        self.requires_grad_(False)
        for name in ("head", *also):
            self.get_submodule(name).requires_grad_(True)

    def forward(self, x):
        x = torch.flatten(self.block(self.stem(x)), 1)
        return self.head(
            nn.functional.dropout(x, 0.3, self.training) if self.functional else self.drop(x)
        )


@pytest.mark.parametrize(
    "module", [seeded(Model), seeded(lambda: Model(["block"])), lambda: seeded(Model)]
)
def test_a_cached_trunk_gives_what_an_uncached_one_does(module, monkeypatch):
    cached = (
        pickle.loads(pickle.dumps(quick(module).fit(X, y)))
        if isinstance(module, nn.Module)
        else quick(module).fit(X, y)
    )
    monkeypatch.setattr(net_setup, "fits_in_memory", lambda size: False)
    plain = quick(module).fit(X, y)
    assert cached._fit.trainer.trunk is not None
    assert plain._fit.trainer.trunk is None
    assert_close(cached.leverage_, plain.leverage_, 1e-5)
    assert_close(cached.influence(X[:4]), plain.influence(X[:4]), 1e-5)
    refits = (each.predict_without(X, [0, 1], "latent", refine=True) for each in (cached, plain))
    assert_close(*refits, 1e-5)
    assert_close(cached.net_.predict_proba(X), plain.predict_proba(X), 1e-5)
    assert not cached.net_.module_.stem[2].running_mean.any()


def test_a_frozen_trunk_runs_once_for_each_row():
    many, labels = rows(600, (2, 4, 4))
    SEEN.clear()
    data = {"X": many, "y": labels, "X_query": many[:5] + 1}
    model = fitted(quick(seeded(Model)), data, n_subsets=4, n_validation=0)
    assert model.engine_ == "stacked"
    assert 605 <= sum(SEEN) < 700


@pytest.mark.parametrize("module", [Model, seeded(lambda: Model(functional=True))])
def test_a_trunk_that_varies_or_a_tail_that_is_no_chain_is_not_cached(module):
    assert quick(module).fit(X, y)._fit.trainer.trunk is None


def test_all_the_directions_add_up_to_the_curvature():
    latent = 30 * torch.randn(50, 6, generator=torch.Generator().manual_seed(0)).double() ** 3
    target, likelihood = torch.eye(6).double()[np.arange(50) % 6], Softmax(6)
    basis, core = directions.leading_roots(latent, target, 5)
    whole = likelihood.curvature(latent)
    torch.testing.assert_close(basis.mT @ core @ basis, whole)
    roots = directions.mixed_roots(latent, torch.eye(6).double().expand(50, 6, 6))
    torch.testing.assert_close(roots.mT @ roots, whole)


def blobs(n, n_classes):
    rng = np.random.default_rng(0)
    labels = np.arange(n) % n_classes
    return rng.normal(size=(n_classes, 12))[labels] + 0.6 * rng.normal(size=(n, 12)), labels


@pytest.mark.filterwarnings("ignore:The network has memorised")
@pytest.mark.parametrize("costly", [False, True])
def test_a_few_directions_give_nearly_what_all_the_classes_do(costly, monkeypatch):
    if costly:
        data, net = rows(300, (2, 4, 4), 6), quick(cnn, module__n_out=6, max_epochs=40)
    else:
        data, net = blobs(600, 40), quick(hidden_layer_sizes=(24,), max_epochs=60)
    module = net.fit(*data).net_.module_
    monkeypatch.setattr(laplace, "_EVERY_DIRECTION_WORK", 0)
    few = pickle.loads(pickle.dumps(quick(module, max_epochs=0, hessian="kron").fit(*data)))
    monkeypatch.setattr(laplace, "_directions", lambda *_: None)
    every = quick(module, max_epochs=0, hessian="kron").fit(*data)
    assert few._fit.scores.linearization.variance.shape[1:] == ((2, 2) if costly else (4, 4))
    assert_close(few.lambda_, every.lambda_)
    assert spearmanr(few.leverage_, every.leverage_)[0] > (0.94 if costly else 0.99)
    assert relative_error(few.leverage_, every.leverage_) < 0.2
    queries = data[0][:20] + 0.1, data[1][:20]
    for output in ("margin", "loss", "latent"):
        found, expected = (each.influence(*queries, output=output) for each in (few, every))
        assert relative_error(found, expected) < 0.2
    for ask in (
        lambda model: model.memorability("loo_loss"),
        lambda model: find_label_issues(model).sort_values("row").score,
        lambda model: (
            metric_influence(model, X_test=queries[0], y_test=queries[1]).sort_values("row").effect
        ),
    ):
        assert spearmanr(ask(few), ask(every))[0] > 0.95


def test_a_few_directions_are_near_the_dense_formulas_for_a_diagonal_hessian():
    X, y = blobs(200, 40)
    model = quick(hessian="diag", max_epochs=300).fit(X, y)
    assert model._fit.scores.narrow
    oracle, queries = dense_oracle(model, X, y), X[:5] + 0.1
    jacobian, curvature = oracle.jacobian, oracle.curvature
    solved = jacobian / (np.einsum("ncp,ncp->p", jacobian, curvature @ jacobian) + 1)
    pulls = np.einsum("nc,ncp->np", oracle.residual, solved)
    effects = np.einsum("mcp,np->mnc", autograd_jacobian(model, queries)[1], pulls)
    x = np.linalg.eigvals(curvature @ solved @ jacobian.transpose(0, 2, 1)).real
    assert_close(model.lambda_, np.einsum("ncc->n", curvature))
    assert relative_error(model.influence(queries, output="latent"), effects) < 0.05
    assert relative_error(model.leverage_, (x / (1 + x)).sum(1)) < 0.2


@pytest.mark.filterwarnings("ignore:Over 1% of the subsets")
def test_a_datamodel_of_many_classes_is_guided():
    many, labels = blobs(400, 40)
    data = {"X": many[:360], "y": labels[:360], "X_query": many[360:], "y_query": labels[360:]}
    net = quick(hidden_layer_sizes=(24,), max_epochs=60)
    assert fitted(net, data, n_subsets=4, n_validation=12).lds_ > 0.6
