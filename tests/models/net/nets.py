"""Small networks, small data, and a dense oracle built by plain autograd."""

import copy

import numpy as np
import pytest
import torch
from scipy.special import expit, softmax
from torch import nn

from memorable import MemorableNet
from tests.oracles import DenseOracle

#: For tests of formulas and plumbing, which hold at any weights.
unfinished = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

LBFGS = {
    "optimizer": torch.optim.LBFGS,
    "optimizer__line_search_fn": "strong_wolfe",
    "optimizer__tolerance_grad": 1e-12,
    "optimizer__tolerance_change": 1e-18,
    "optimizer__history_size": 20,
    "batch_size": -1,
    "max_epochs": 20,
    "random_state": 0,
}


def seeded(make, seed=0):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        return make()


def mlp(n_out=3, width=6, dropout=0.0):
    return nn.Sequential(
        nn.Linear(4, width), nn.Tanh(), nn.Dropout(dropout), nn.Linear(width, n_out)
    )


def cnn(n_out=3):
    return nn.Sequential(
        nn.Conv2d(2, 3, 3, padding=1),
        nn.BatchNorm2d(3),
        nn.ReLU(inplace=True),
        nn.Dropout2d(0.1),
        nn.Conv2d(3, 4, 2, stride=2, bias=False),
        nn.ReLU(inplace=True),
        nn.Flatten(),
        nn.Dropout(0.2),
        nn.Linear(16, n_out),
    )


def rows(n=60, shape=(4,), n_classes=3, seed=0):
    """Rows with noisy labels that depend on their first values."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, *shape))
    scores = X.reshape(n, -1)[:, :n_classes] + 0.5 * rng.normal(size=(n, n_classes))
    return X, scores.argmax(1)


def quick(module=None, **settings):
    defaults = {"max_epochs": 10, "random_state": 0, "hidden_layer_sizes": (6,)}
    return MemorableNet(module, **{**defaults, **settings})


def autograd_jacobian(model, X, only=""):
    """Latents (m, C) and Jacobians (m, C, P) in the parameters whose names start with ``only``."""
    module = copy.deepcopy(model.net_.module_).double().eval()
    named = module.named_parameters()
    weights = [p for name, p in named if p.requires_grad and name.startswith(only)]
    latents, jacobians = [], []
    for row in np.asarray(X):
        output = module(torch.tensor(row[None], dtype=torch.int64 if row.dtype == int else float))
        output = (output[0] if isinstance(output, tuple) else output).reshape(-1)
        if len(output) == 2 and model.residuals_.ndim == 1:
            output = output[1:] - output[:1]
        latents.append(output.detach().numpy())
        for value in output:
            found = torch.autograd.grad(value, weights, retain_graph=True, materialize_grads=True)
            jacobians.append(
                torch.cat([each.to_dense().flatten() for each in found]).detach().numpy()
            )
    return np.array(latents), np.reshape(jacobians, (len(X), len(latents[0]), -1))


def dense_oracle(model, X, y, weight=None, only=""):
    latent, jacobian = autograd_jacobian(model, X, only)
    identity, target = np.eye(latent.shape[1]), np.reshape(y, (len(y), -1))
    if model.likelihood == "gaussian":
        residual = (target - latent) / model.noise_
        curvature = np.tile(identity / model.noise_, (len(X), 1, 1))
    elif model.likelihood == "poisson":
        residual, curvature = target - np.exp(latent), np.exp(latent)[:, :, None]
    elif latent.shape[1] == 1:
        residual, curvature = target - expit(latent), (expit(latent) * expit(-latent))[:, :, None]
    else:
        p = softmax(latent, 1)
        residual, curvature = identity[y] - p, p[:, :, None] * (identity - p[:, None, :])
    return DenseOracle(jacobian, residual, curvature, model.prior_precision_, weight)


def assert_close(found, expected, tolerance=1e-6):
    expected = np.reshape(expected, np.shape(found))
    assert np.abs(expected).max() > 0
    np.testing.assert_allclose(found, expected, atol=tolerance * np.abs(expected).max(), rtol=0)
