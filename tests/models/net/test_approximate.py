"""The Kronecker and diagonal posteriors."""

import numpy as np
import pytest
import torch
from scipy.linalg import block_diag
from scipy.stats import spearmanr
from sklearn.datasets import load_digits
from torch import nn

from memorable import MemorableNet
from memorable.families.net import laplace
from memorable.posterior import kronecker
from tests.models.net.nets import (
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


def analysed(model, X, y, hessian, weight=None):
    return MemorableNet(model.net_.module_, max_epochs=0, hessian=hessian).fit(X, y, weight)


def kronecker_basis(hessian, shapes):
    """The basis over all weights, from the partial traces of each (weight, bias) block of H."""
    parts, start = [], 0
    for n_out, n_in in shapes:
        size = n_out * (n_in + 1)
        order = np.c_[np.arange(n_out * n_in).reshape(n_out, -1), np.arange(size - n_out, size)]
        index = start + order.ravel()
        block = hessian[np.ix_(index, index)].reshape(n_out, n_in + 1, n_out, n_in + 1)
        left, right = (np.linalg.eigh(np.einsum(s, block))[1] for s in ("aibi->ab", "aiaj->ij"))
        parts.append(np.kron(left, right)[np.argsort(order.ravel())])
        start += size
    return block_diag(*parts)


@unfinished
@pytest.mark.parametrize("hessian", ["kron", "diag"])
def test_approximations_are_the_exact_diagonal_in_their_basis(hessian):
    (X, y), weight = rows(), np.linspace(0, 2, 60)
    model = quick(seeded(mlp).double(), hessian=hessian).fit(X, y, weight)
    oracle = dense_oracle(model, X, y, weight)
    whole = np.linalg.inv(oracle.inverse_hessian())
    basis = kronecker_basis(whole, [(6, 4), (3, 6)]) if hessian == "kron" else np.eye(len(whole))
    inverse = basis / np.diag(basis.T @ whole @ basis) @ basis.T
    queries = X[:5] + 0.1
    jacobian = autograd_jacobian(model, queries)[1]
    variance = model.predict_latent(queries)[1]
    assert_close(variance, np.einsum("mcp,pq,mcq->mc", jacobian, inverse, jacobian))
    cross = np.einsum("mcp,pq,ndq->mcnd", jacobian, inverse, oracle.jacobian)
    assert_close(model._fit.scores.linearization.posterior.covariance(queries, X).numpy(), cross)
    effects = np.einsum("mcnd,nd->mnc", cross, weight[:, None] * oracle.residual)
    assert_close(model.influence(queries, output="latent"), effects)
    fall = model.decision_function(queries) - model.predict_without(queries, [3, 9], "latent")
    assert_close(fall, effects[:, [3, 9]].sum(1))
    own = oracle.jacobian @ inverse @ oracle.jacobian.transpose(0, 2, 1)
    shares = np.linalg.eigvals(weight[:, None, None] * oracle.curvature @ own).real
    assert_close(model.leverage_, (shares / (1 + shares)).sum(1))


@unfinished
def test_a_convolution_is_rotated_like_its_dense_jacobian():
    X, y = rows(40, (2, 4, 4))
    layers = seeded(lambda: [nn.Conv2d(2, 3, 3), nn.Tanh(), nn.Conv2d(3, 3, 2), nn.Flatten()])
    model = quick(nn.Sequential(*layers).double(), hessian="kron").fit(X, y)
    posterior, oracle = model._fit.scores.linearization.posterior, dense_oracle(model, X, y)
    left, right = (each.numpy() for each in posterior.bases[0])
    weight, bias = oracle.jacobian[..., :54].reshape(40, 3, 3, 18), oracle.jacobian[..., 54:57]
    rotated = left.T @ np.concatenate([weight, bias[..., None]], 3) @ right
    values = np.einsum("ncoi,ncd,ndoi->oi", rotated, oracle.curvature, rotated)
    assert_close(1 / posterior.inverse[0].numpy(), values + 1)
    assert_close(next(posterior.coordinates(X))[0].grads.numpy(), rotated)


def digits_cnn():
    first = [nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(*first, nn.Flatten(), nn.Linear(36, 10))


@pytest.mark.parametrize(
    ("settings", "n"),
    [
        ({"hidden_layer_sizes": (12,)}, 400),
        ({"hidden_layer_sizes": (100,)}, 120),  # wide enough for pooled eigenvalues
        ({"module": digits_cnn, "max_epochs": 40}, 1000),  # long enough for a sketch
    ],
)
def test_kron_ranks_leverage_as_the_exact_hessian_does(settings, n):
    X, y = load_digits(return_X_y=True)
    X, y = X[:n].reshape(n, 1, 8, 8) / 16, y[:n]
    exact = MemorableNet(hessian="exact", random_state=0, **settings).fit(X, y)
    kron = analysed(exact, X, y, "kron")
    assert spearmanr(kron.leverage_, exact.leverage_)[0] >= 0.95
    assert kron.leverage_.sum() == pytest.approx(exact.leverage_.sum(), rel=0.3)
    both = [model.influence(X[:10]).ravel() for model in (kron, exact)]
    assert np.corrcoef(*both)[0, 1] > 0.6


@unfinished
@pytest.mark.parametrize(
    ("shortcut", "tolerance"),
    [
        ({"_NARROW": 2}, 0.05),
        ({"_SKETCH_DIRECTIONS": 1}, 0.15),
        ({"_BASIS_POSITIONS": 0, "_BASIS_LEAST_ROWS": 200}, 0.15),
    ],
)
def test_shortcuts_for_large_problems_change_leverage_little(shortcut, tolerance, monkeypatch):
    X, y = rows(600, (2, 4, 4))
    wide = seeded(lambda: nn.Sequential(cnn(40), nn.Tanh(), nn.Linear(40, 3)))
    model = quick(wide, hessian="kron", max_epochs=4).fit(X, y)
    for name, value in shortcut.items():
        monkeypatch.setattr(kronecker, name, value)
    change = analysed(model, X, y, "kron").leverage_ - model.leverage_
    assert 0 < np.linalg.norm(change) < tolerance * np.linalg.norm(model.leverage_)


@unfinished
def test_float32_curvature_is_harmless():
    X, y = rows(100, (2, 4, 4))
    single = quick(cnn, hessian="kron").fit(X, y)
    double = MemorableNet(single.net_.module_.double(), max_epochs=0, hessian="kron").fit(X, y)
    assert_close(single.leverage_, double.leverage_, 1e-4)
    assert_close(single.influence(X[:5]), double.influence(X[:5]), 1e-4)


@unfinished
@pytest.mark.parametrize("hessian", ["kron", "diag"])
def test_an_approximate_variance_past_one_stays_finite_and_keeps_its_sign(hessian):
    X, y = rows(12)
    model = quick(likelihood="gaussian", noise=1e-3, hessian=hessian).fit(X, y)
    assert (model.predict_latent(X)[1] / 1e-3).max() > 1
    assert ((model.leverage_ > 0) & (model.leverage_ < 1)).all()
    assert (np.diag(model.influence(X)) * model.residuals_ > 0).all()


@unfinished
@pytest.mark.parametrize("hessian", ["exact", "kron", "diag", "last_layer"])
def test_saturated_logits_give_finite_scores(hessian):
    (X, y), module = rows(), seeded(mlp)
    with torch.no_grad():
        module[3].weight *= 3000
    model = MemorableNet(module, max_epochs=0, hessian=hessian).fit(X, y)
    assert np.isfinite(model.diagnostics().to_numpy(float)).all()
    assert np.isfinite(model.influence(X[:3])).all()


@unfinished
def test_auto_records_its_choice(monkeypatch):
    X, y = rows()
    assert quick().fit(X, y).hessian_ == "exact"
    monkeypatch.setattr(laplace, "_EXACT_WORK", 1000)
    assert quick().fit(X, y).hessian_ == "sites"
    assert quick(cnn).fit(*rows(60, (2, 4, 4))).hessian_ == "sites"
    monkeypatch.setattr(laplace, "_SITES_OUTPUTS", 100)
    assert quick().fit(X, y).hessian_ == "kron"
    assert quick(cnn).fit(*rows(60, (2, 4, 4))).hessian_ == "kron"


@unfinished
def test_sides_and_heads_that_are_too_large_fall_back(monkeypatch):
    X, y = rows()
    model = quick(mlp, hessian="diag").fit(X, y)
    monkeypatch.setattr(kronecker, "WIDEST_FACTOR", 1)
    assert_close(analysed(model, X, y, "kron").leverage_, model.leverage_)
    monkeypatch.undo()
    exact = analysed(model, X, y, "last_layer")
    monkeypatch.setattr(laplace, "_EXACT_HEAD", 1)
    factored = analysed(model, X, y, "last_layer")
    assert isinstance(factored._fit.scores.linearization.posterior, kronecker.Kronecker)
    assert spearmanr(factored.leverage_, exact.leverage_)[0] > 0.9
