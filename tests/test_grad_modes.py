"""Every result is the same under ``torch.no_grad()`` and ``torch.inference_mode()``."""

import pickle
from contextlib import nullcontext

import numpy as np
import pandas as pd
import pytest
import torch
from gpytorch.kernels import RBFKernel, ScaleKernel
from torch import nn

import memorable as mm
from tests.models.net.nets import quick, rows, seeded, unfinished

pytestmark = [unfinished, pytest.mark.filterwarnings("ignore::memorable.UnreliableScoresWarning")]

X, y = rows(24, n_classes=2)
QUERIES = X[:2] + 0.1


def module():
    layers = nn.Linear(4, 3), nn.BatchNorm1d(3), nn.PReLU(), nn.Linear(3, 2)
    return nn.Sequential(*layers)


MODELS = {
    "ridge": mm.MemorableRidge,
    "logistic": mm.MemorableLogistic,
    "gp": lambda: mm.MemorableGP(likelihood="gaussian", n_inducing=6),
    "gpytorch": lambda: mm.MemorableGP(ScaleKernel(RBFKernel()), likelihood="gaussian"),
    "module": lambda: quick(seeded(module), max_epochs=2, hessian="kron"),
}


def answers(model):
    datamodel = mm.LocalDatamodel(model, n_subsets=4, n_validation=0, random_state=0)
    return [
        model.diagnostics(),
        model.predict_latent(QUERIES)[1],
        model.loo_predict(),
        model.influence(QUERIES),
        model.predict_without(QUERIES, [0, 1], "latent"),
        mm.find_label_issues(model),
        mm.memory_damage(
            model,
            X_test=X,
            y_test=y,
            fractions=[0.2],
            orders=["most"],
            criteria="leverage",
            n_random=0,
            random_state=0,
        ),
        datamodel.fit(X, y, X_query=QUERIES).weights_,
    ]


def assert_same(found, expected):
    for one, other in zip(found, expected, strict=True):
        pd.testing.assert_frame_equal(pd.DataFrame(one), pd.DataFrame(other), rtol=1e-9)


@pytest.mark.parametrize("name", MODELS)
def test_a_model_answers_alike_wherever_it_was_made_and_is_asked(name):
    outside = MODELS[name]().fit(X, y)
    expected = answers(outside)
    with torch.inference_mode():
        inside = pickle.loads(pickle.dumps(MODELS[name]().fit(X, y)))
        assert_same(answers(outside), expected)
        assert torch.is_inference_mode_enabled()
    assert_same(answers(inside), expected)
    with torch.no_grad():
        assert_same(answers(inside), expected)


def test_the_gpytorch_model_has_gradients_wherever_it_was_built():
    with torch.inference_mode():
        gp = pickle.loads(pickle.dumps(MODELS["gpytorch"]().fit(X, y)))
        exported = gp.model_
    x = torch.tensor(QUERIES, requires_grad=True)
    exported(x).mean.sum().backward()
    nudged = gp.predict(QUERIES + 1e-6) - gp.predict(QUERIES - 1e-6)
    np.testing.assert_allclose(x.grad.sum(1), nudged / 2e-6, rtol=1e-3)


@pytest.mark.parametrize("name", ["logistic", "module"])
def test_continual_learning_carries_on_alike_across_modes(name):
    def learn(first, second):
        model = MODELS[name]()
        with first():
            past = mm.MemorablePast(model, memory_size=4, random_state=0)
            past = pickle.loads(pickle.dumps(past.partial_fit(X[:12], y[:12], classes=[0, 1])))
        with second():
            return past.partial_fit(X[12:], y[12:]).predict_proba(QUERIES)

    expected = learn(nullcontext, nullcontext)
    np.testing.assert_allclose(learn(torch.inference_mode, nullcontext), expected)
    np.testing.assert_allclose(learn(torch.no_grad, torch.inference_mode), expected)
