"""Whitened sites: their algebra against dense Jacobians, and their effects against retraining."""

import pickle

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits
from torch import nn

from memorable.families.net import laplace, whitened
from memorable.fit import StackPlan
from memorable.fit.outputs import QueryOutput
from memorable.likelihoods import Softmax, directions
from memorable.posterior import sites
from memorable.posterior.jacobians import dense
from memorable.ranking import mean_rank_correlation
from tests.datamodel.helpers import few_subsets, fitted
from tests.models.net.nets import assert_close, autograd_jacobian, quick, rows, seeded, unfinished

pytestmark = [unfinished, few_subsets]


def two_layers():
    first = nn.Conv2d(2, 5, 3, stride=2, padding=1), nn.Tanh(), nn.Flatten()
    return nn.Sequential(*first, nn.Linear(20, 4)).double()


@pytest.mark.parametrize("narrow", [False, True])
def test_scores_are_the_dense_formulas_in_the_whitened_coordinates(narrow, monkeypatch):
    monkeypatch.setattr(sites, "FEWEST_SITES", 100)
    monkeypatch.setattr(whitened, "_KEPT_VALUES", 16)
    monkeypatch.setattr(laplace, "_EVERY_DIRECTION_WORK", 0 if narrow else np.inf)
    X, y = rows(30, (2, 4, 4), 4)
    model = pickle.loads(pickle.dumps(quick(seeded(two_layers), hessian="sites").fit(X, y)))
    posterior = model._fit.posterior
    turned = posterior.jacobians.source
    latent, jacobian = autograd_jacobian(model, X)
    layers = np.split(jacobian, np.cumsum([90, 5, 80]), 2)
    parts = []
    for weight, bias, left, right in zip(
        layers[::2], layers[1::2], turned.lefts, turned.network.readers.values(), strict=True
    ):
        matrix = np.concatenate([weight.reshape(*bias.shape, -1), bias[..., None]], 3)
        parts.append((left.numpy().T @ matrix @ right.numpy()).reshape(30, 4, -1))
    assert parts[0].shape[2] == 16
    features = np.concatenate(parts[::-1], 2)
    assert_close(dense(next(posterior.jacobians.blocks(X))).numpy(), features)

    p = torch.tensor(latent).softmax(1).numpy()
    curvature = p[:, :, None] * (np.eye(4) - p[:, None])
    if narrow:
        basis, core = directions.leading_roots(torch.tensor(latent), torch.eye(4)[y], 2)
        curvature = (basis.mT @ core @ basis).numpy()
    hessian = np.einsum("ncp,ncd,ndq->pq", features, curvature, features)
    damping = 3 * np.trace(hessian) / 30
    inverse = np.linalg.inv(hessian + damping * np.eye(len(hessian)))
    cross = np.einsum("mcp,pq,ndq->mcnd", features, inverse, features)
    own = np.einsum("ncnd->ncd", cross)
    residual, softer = (
        np.eye(4)[y] - p,
        1 - torch.tensor(latent / 2).softmax(1).numpy()[range(30), y],
    )
    pull = residual * (softer / residual[range(30), y])[:, None]
    steps = np.linalg.solve(np.eye(4) - curvature @ own, pull[..., None])[..., 0]
    assert_close(model.influence(X, output="latent"), np.einsum("mcnd,nd->mnc", cross, steps))
    assert_close(model.residuals_, residual)
    if not narrow:
        assert_close(model.leverage_, np.einsum("ncd,ncd->n", curvature, own))


def test_a_random_last_direction_stands_for_all_the_others():
    latent = torch.tensor(rows(1, (6,))[0]).expand(40_000, -1)
    signs = torch.tensor(np.random.default_rng(0).choice([-1.0, 1.0], (40_000, 1, 6)))
    basis, core = directions.leading_roots(latent, torch.eye(6)[:1].expand(40_000, -1), 2, signs)
    whole = Softmax(6).curvature(latent[0]).numpy()
    assert_close((basis.mT @ core @ basis).mean(0).numpy(), whole, 0.02)


def digits_cnn():
    first = nn.Conv2d(1, 4, 3), nn.Tanh(), nn.Conv2d(4, 8, 3), nn.Tanh()
    return nn.Sequential(*first, nn.Flatten(), nn.Linear(128, 10))


def digits():
    X, y = load_digits(return_X_y=True)
    X = X.reshape(-1, 1, 8, 8).astype(np.float32) / 16
    return {"X": X[:300], "y": y[:300], "X_query": X[-40:], "y_query": y[-40:]}


def test_one_fit_of_a_cnn_predicts_retraining_in_rank_and_in_size():
    X, y, queries, labels = digits().values()
    model = quick(digits_cnn, max_epochs=30, hessian="sites").fit(X, y)
    fit, masks = model._fit, np.random.default_rng(0).random((48, 300)) < 0.5
    stack = fit.trainer.stack(StackPlan(fit, np.arange(300), 0.5, queries, fit.device))
    latents = torch.stack([stack.train(masks, 48 * run + np.arange(48)) for run in range(3)])
    margins = QueryOutput.of(fit, queries, labels, "margin")(latents).mean(0)
    truth, offsets = (each - each.mean(0) for each in (margins[..., 0].numpy(), masks * 1.0))
    kron = quick(model.net_.module_, max_epochs=0, hessian="kron").fit(X, y)
    ours, theirs = (offsets @ each.influence(queries, labels).T for each in (model, kron))
    assert mean_rank_correlation(ours, truth) > max(
        0.6, mean_rank_correlation(theirs, truth) + 0.05
    )
    assert 0.5 < (ours * truth).sum() / (ours * ours).sum() < 2


def test_the_guide_sees_the_rows_as_augment_leaves_them():
    data = digits()
    net = quick(digits_cnn, max_epochs=30, augment=lambda x: x.flip(2))
    model = fitted(net, data | {"X": data["X"][:, :, ::-1]}, n_subsets=4, n_validation=16)
    assert model.engine_ == "stacked"
    assert model.prior_lds_ > 0.6


def test_the_evidence_is_taken_over_the_weights_themselves(monkeypatch):
    monkeypatch.setattr(sites, "FEWEST_SITES", 100)
    X, y = rows(60, (2, 4, 4), 4)
    whitened_, kron = (
        quick(two_layers, hessian=each, prior_precision="evidence").fit(X, y)
        for each in ("sites", "kron")
    )
    assert whitened_.prior_precision_ == pytest.approx(kron.prior_precision_)
