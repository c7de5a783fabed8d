"""The exact posterior against dense autograd, against linear models, and against refits."""

import copy

import numpy as np
import pytest
import torch
from scipy.optimize import minimize_scalar
from sklearn.linear_model import LogisticRegression, PoissonRegressor, Ridge
from torch import nn

from memorable import MemorableLogistic, MemorableNet, MemorableRidge, memory
from memorable.posterior import gauss_newton, jacobians
from tests.models.net.nets import (
    LBFGS,
    assert_close,
    autograd_jacobian,
    cnn,
    dense_oracle,
    mlp,
    quick,
    rows,
    seeded,
    unfinished,
)


def problem(name, n):
    X, y = rows(n, (2, 4, 4) if name == "cnn" else (4,))
    return {
        "softmax": (X, y, {"module": mlp}),
        "cnn": (X, y, {"module": cnn}),
        "default": (3 * X + 5, y, {}),
        "one logit": (X, y % 2, {"module": mlp, "module__n_out": 1}),
        "two logits": (X, y % 2, {"module": mlp, "module__n_out": 2}),
        "gaussian": (X, 100 + 5.0 * y, {"likelihood": "gaussian"}),
        "two targets": (X, np.c_[y, 10.0 * (y == 1)], {"likelihood": "gaussian"}),
        "poisson": (X, y, {"likelihood": "poisson"}),
    }[name]


def assert_matches_oracle(model, X, y, weight, only=""):
    oracle, queries = dense_oracle(model, X, y, weight, only), X[:4] + 0.1
    latent, jacobian = autograd_jacobian(model, queries, only)
    n_averaged = 1 if model.likelihood == "categorical" else latent.shape[1]
    assert_close(model.residuals_, oracle.residual)
    assert_close(model.lambda_, np.einsum("ncc->n", oracle.curvature) / n_averaged)
    assert_close(model.leverage_, oracle.leverage() / n_averaged)
    influence = model.influence(queries, output="latent")
    for row in (0, 2, len(X) - 1):
        assert_close(influence[:, row], oracle.effect(jacobian, [row]))
    assert not influence[:, 1].any()
    own = model.predict_latent(X)[0] - model.loo_predict("latent")
    assert_close(own[2], oracle.effect(oracle.jacobian[2], [2]))
    mean, variance = model.predict_latent(queries)
    assert_close(mean, latent)
    assert_close(variance, np.einsum("mcc->mc", oracle.variance(jacobian)))
    fall = mean - model.predict_without(queries, [0, 1, 3, 5], "latent")
    assert_close(fall, oracle.effect(jacobian, [0, 3, 5]))


def weights(n):
    weight = np.random.default_rng(1).uniform(0.5, 3, n)
    weight[1] = 0
    return weight


@unfinished
@pytest.mark.filterwarnings("ignore:One Newton step")
class TestAgainstDenseAutograd:
    @pytest.mark.parametrize(
        ("n", "space"), [(14, gauss_newton.ExactFunctions), (100, gauss_newton.ExactWeights)]
    )
    @pytest.mark.parametrize(
        "name",
        [
            *("softmax", "cnn", "default", "one logit", "two logits"),
            *("gaussian", "two targets", "poisson"),
        ],
    )
    def test_exact_in_the_smaller_space(self, name, n, space):
        X, y, settings = problem(name, n)
        model = quick(hessian="exact", prior_precision=0.7, **settings).fit(X, y, weights(n))
        assert type(model._fit.scores.linearization.posterior) is space
        assert_matches_oracle(model, X, y, weights(n))

    @pytest.mark.parametrize("n", [12, 50])
    @pytest.mark.parametrize("name", ["softmax", "two logits"])
    def test_last_layer_is_exact_for_that_layer(self, name, n):
        X, y, settings = problem(name, n)
        model = quick(hessian="last_layer", module__width=10, **settings).fit(X, y, weights(n))
        assert_matches_oracle(model, X, y, weights(n), only="3.")

    def test_a_frozen_backbone_is_neither_trained_nor_in_the_posterior(self):
        (X, y), module = rows(), seeded(mlp)
        module[0].requires_grad_(False)
        model = quick(module, hessian="exact").fit(X, y, weights(60))
        assert torch.equal(model.net_.module_[0].weight, module[0].weight)
        assert not torch.equal(model.net_.module_[3].weight, module[3].weight)
        assert_matches_oracle(model, X, y, weights(60), only="3.")

    @pytest.mark.parametrize("n", [14, 100])
    @pytest.mark.parametrize("hessian", ["exact", "kron", "diag", "last_layer"])
    def test_chunk_size_changes_nothing(self, hessian, n, monkeypatch):
        X, y, _ = problem("cnn", n)
        module = quick(cnn).fit(X, y).net_.module_.double()

        def results():
            model = MemorableNet(module, max_epochs=0, hessian=hessian).fit(X, y)
            return model.leverage_, model.influence(X[:9]), model.predict_without(X, [1], "latent")

        whole = results()
        for owner in (memory, jacobians):
            monkeypatch.setattr(owner, "CHUNK_VALUES", 500 if n == 14 else 6000)
        for found, expected in zip(results(), whole, strict=True):
            assert_close(found, expected, 1e-8)

    def test_leave_one_out_keeps_its_digits_when_the_network_interpolates(self):
        X, y = rows(10, (30,))
        layer = seeded(lambda: nn.Linear(30, 1, bias=False).double())
        model = MemorableNet(layer, likelihood="gaussian", noise=1e-8, max_epochs=0).fit(X, y)
        inverse = np.linalg.inv(X @ X.T + 1e-8 * np.eye(10))
        errors = y - model.predict(X)
        expected = errors / (1e-8 * np.diag(inverse)) - errors
        assert_close(model.predict(X) - model.loo_predict(), expected, 1e-4)
        with pytest.raises(ValueError, match="up to rounding"):
            model.predict_without(X, [0])

    @pytest.mark.parametrize("n", [14, 60])
    def test_evidence_maximises_the_laplace_marginal_likelihood(self, n):
        X, y = rows(n)
        module = quick(mlp, max_epochs=100).fit(X, y).net_.module_
        model = MemorableNet(module, max_epochs=0, prior_precision="evidence").fit(X, y)
        oracle = dense_oracle(model, X, y)
        gram = np.einsum("ncp,ncd,ndq->pq", oracle.jacobian, oracle.curvature, oracle.jacobian)
        norm = sum(float(p.detach().square().sum()) for p in module.parameters())

        def cost(delta):
            return delta * norm + np.linalg.slogdet(gram / delta + np.eye(len(gram)))[1]

        best = minimize_scalar(cost, bounds=(1e-3, 100), method="bounded").x
        assert model.prior_precision_ == pytest.approx(best, rel=1e-3)
        assert_close(model.leverage_, oracle.leverage())


def with_ones(X):
    return np.c_[X, np.ones(len(X))]


def linear_net(**settings):
    return MemorableNet(hidden_layer_sizes=(), standardize=False, **{**LBFGS, **settings})


def test_one_linear_layer_is_ridge():
    X, y = rows()
    y, weight = X @ [1, -2, 0, 3] + y, weights(60)
    net = linear_net(likelihood="gaussian", noise=1.0, prior_precision=3.0).fit(X, y, weight)
    ridge = MemorableRidge(3.0, fit_intercept=False).fit(with_ones(X), y, weight)
    assert_close(net.leverage_, ridge.leverage_)
    assert_close(net.influence(X[:5]), ridge.influence(with_ones(X[:5])))
    refit = Ridge(3.0, fit_intercept=False).fit(with_ones(X[4:]), y[4:], weight[4:])
    assert_close(net.predict_without(X, range(4)), refit.predict(with_ones(X)))


@pytest.mark.parametrize("n_classes", [2, 3])
def test_one_linear_layer_is_logistic_regression(n_classes):
    X, y = rows(n_classes=n_classes)
    net, wide = linear_net(prior_precision=2.0).fit(X, y), with_ones(X)
    stock = LogisticRegression(C=0.5, fit_intercept=False, solver="newton-cholesky", tol=1e-12)
    assert_close(net.predict_proba(X), stock.fit(wide, y).predict_proba(wide))
    ours = MemorableLogistic(0.5, fit_intercept=False).fit(wide, y)
    assert_close(net.leverage_, ours.leverage_)
    assert_close(net.influence(X[:5]), ours.influence(wide[:5]), 1e-5)


def test_one_linear_layer_is_poisson_regression():
    X, y = rows()
    stock = PoissonRegressor(alpha=1 / 60, fit_intercept=False, solver="newton-cholesky", tol=1e-12)
    expected = stock.fit(with_ones(X), y).predict(with_ones(X))
    assert_close(linear_net(likelihood="poisson").fit(X, y).predict(X), expected)


def test_minibatches_reach_the_weighted_optimum():
    (X, y), weight = rows(), weights(60)
    settings = {"hidden_layer_sizes": (), "standardize": False, "prior_precision": 5.0}
    model = quick(batch_size=16, max_epochs=150, **settings).fit(X, y, weight)
    optimum = linear_net(prior_precision=5.0).fit(X, y, weight)
    assert_close(model.decision_function(X), optimum.decision_function(X), 0.01)


@pytest.mark.parametrize("name", ["softmax", "one logit"])
def test_representer_identity(name):
    X, y, settings = problem(name, 60)
    module = seeded(lambda: mlp(settings.get("module__n_out", 3)).double())
    model = MemorableNet(module, prior_precision=2.0, **LBFGS).fit(X, y, weights(60))
    pull = weights(60)[:, None] * model.residuals_.reshape(60, -1)
    found = np.einsum("ncp,nc->p", autograd_jacobian(model, X)[1], pull)
    flat = nn.utils.parameters_to_vector(model.net_.module_.parameters()).detach().numpy()
    assert_close(found, 2.0 * flat, 1e-5)


def test_leverage_is_the_derivative_of_a_fit_in_its_own_target():
    X, y = rows()
    model, bumped = linear_net(likelihood="poisson").fit(X, y), y + 1e-3 * (np.arange(60) == 7)
    change = linear_net(likelihood="poisson").fit(X, bumped).predict(X) - model.predict(X)
    assert change[7] / 1e-3 == pytest.approx(model.leverage_[7], rel=1e-3)


@pytest.mark.parametrize(("hessian", "floor"), [("exact", 0.9), ("kron", 0.8)])
def test_influence_tracks_warm_refits(hessian, floor):
    (X, y), queries = rows(120), rows(20, seed=1)[0]
    settings = {**LBFGS, "prior_precision": 2.0, "hessian": hessian}
    model = MemorableNet(seeded(lambda: mlp(width=4).double()), **settings).fit(X, y)
    warm = MemorableNet(copy.deepcopy(model.net_.module_), **{**settings, "max_epochs": 3})
    warm.fit(X, y)
    changes = [
        model._fit.latent(queries) - warm._fit.refit(1.0 * (np.arange(120) != row)).latent(queries)
        for row in range(12)
    ]
    predicted = model.influence(queries, output="latent")[:, :12]
    assert np.corrcoef(predicted.ravel(), np.stack(changes, 1).ravel())[0, 1] > floor
