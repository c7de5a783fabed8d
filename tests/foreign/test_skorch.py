"""skorch nets against real refits. A module of one layer makes the optimum unique."""

import pickle

import numpy as np
import pytest
import torch
from skorch import NeuralNetBinaryClassifier, NeuralNetClassifier, NeuralNetRegressor
from skorch.dataset import ValidSplit
from torch import nn

from memorable import MemorableSampler, explain_prediction, from_fitted, memory_damage
from tests.foreign.data import problem

DECAY = 0.3


def trained(face, module, X, y, decay=DECAY, **options):
    """Full-batch gradient descent with momentum, which reaches the optimum here."""
    torch.manual_seed(0)
    settings = {"max_epochs": 60, "lr": 0.3, "batch_size": -1, "train_split": None, "verbose": 0}
    descent = {"optimizer__momentum": 0.5, "optimizer__weight_decay": decay}
    return face(module().double(), **settings | descent | options).fit(X, y)


def rows_for(kind):
    X, y, _, queries = problem(kind, 40)
    if kind == "several":
        return X, y, queries
    codes = np.unique(y, return_inverse=True)[1]
    return X, codes, queries


def scores(net, X):
    return np.log(net.predict_proba(X)) if hasattr(net, "classes_") else net.predict(X)


WEIGHTS = torch.tensor([1.0, 2.0, 0.5], dtype=torch.float64)


@pytest.mark.parametrize(
    ("kind", "face", "module", "options"),
    [
        ("classes", NeuralNetClassifier, lambda: nn.Sequential(nn.Linear(4, 3), nn.Softmax(1)), {}),
        (
            "classes",
            NeuralNetClassifier,
            lambda: nn.Linear(4, 3),
            {"criterion": nn.CrossEntropyLoss, "criterion__weight": WEIGHTS},
        ),
        ("binary", NeuralNetBinaryClassifier, lambda: nn.Linear(4, 1), {}),
        ("several", NeuralNetRegressor, lambda: nn.Linear(4, 2), {}),
    ],
)
def test_effects_are_those_of_refitting_at_the_same_total_penalty(kind, face, module, options):
    X, y, queries = rows_for(kind)
    y = y.astype(float) if kind == "binary" else y
    net = trained(face, module, X, y, **options)
    weights, generator = [each.clone() for each in net.module_.parameters()], torch.get_rng_state()
    ours = from_fitted(net, X, y)
    assert torch.equal(generator, torch.get_rng_state())
    assert all(map(torch.equal, weights, net.module_.parameters()))
    assert net.module_.training

    method = "predict" if kind == "several" else "predict_log_proba"
    np.testing.assert_allclose(getattr(ours, method)(queries), scores(net, queries), atol=1e-9)
    w = WEIGHTS.numpy()[y] if "criterion__weight" in options else np.ones(40)
    refit = trained(face, module, X[1:], y[1:], DECAY * w.sum() / w[1:].sum(), **options)
    true = scores(net, queries) - scores(refit, queries)
    found = scores(net, queries) - ours.predict_without(queries, [0], method)
    assert np.linalg.norm(found - true) < 0.03 * np.linalg.norm(true)
    again = pickle.loads(pickle.dumps(ours))
    np.testing.assert_allclose(again.influence(queries), ours.influence(queries))


def test_rows_that_were_held_out_have_no_effect_and_other_rows_are_refused():
    X, y, queries = rows_for("classes")
    options = {"criterion": nn.CrossEntropyLoss, "train_split": ValidSplit(5)}
    net = trained(NeuralNetClassifier, lambda: nn.Linear(4, 3), X, y, **options)
    ours = from_fitted(net, X, y)
    assert ours.prior_precision_ == pytest.approx(32 * DECAY)
    assert ours.influence(queries).any(0).tolist() == [False] * 8 + [True] * 32
    assert explain_prediction(net, X, y, query=queries[0])["row"].min() >= 8
    for wrong in ((X[5:], y[5:]), (X[::-1].copy(), y[::-1].copy())):
        with pytest.raises(ValueError, match="not the rows"):
            from_fitted(net, *wrong)


def test_a_loss_with_no_formula_has_no_leverage():
    net = NeuralNetRegressor(nn.Linear(4, 1), criterion=nn.L1Loss)
    with pytest.raises(ValueError, match=r"L1Loss.*LocalDatamodel"):
        MemorableSampler(net, criterion="coverage").fit(*problem("real")[:2])


class Line(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 3).double()

    def forward(self, X):
        return self.layer(X).softmax(1)


def test_jobs_retrain_the_users_net_and_keep_its_validation_rows_out():
    X, y, queries = rows_for("classes")
    settings = {"max_epochs": 40, "lr": 0.3, "batch_size": -1, "verbose": 0}
    settings |= {"optimizer__momentum": 0.5, "optimizer__weight_decay": DECAY}
    net = NeuralNetClassifier(Line, train_split=ValidSplit(5), **settings).fit(X, y)
    ours, generator = pickle.loads(pickle.dumps(from_fitted(net, X, y))), torch.get_rng_state()
    found = ours.predict_without(queries, np.arange(8, 16), "predict_proba", refine=True)
    assert torch.equal(generator, torch.get_rng_state())
    true = NeuralNetClassifier(Line, train_split=None, **settings).fit(X[16:], y[16:])
    np.testing.assert_allclose(found, true.predict_proba(queries), atol=1e-3)
    assert np.abs(found - net.predict_proba(queries)).max() > 0.02
    few = {"criteria": "leverage", "orders": "most", "fractions": [0.25], "n_random": 0}
    assert memory_damage(net, X, y, X_test=X, y_test=y, **few)["n_removed"].tolist() == [0, 8]


@pytest.mark.parametrize("criterion", [nn.MSELoss, nn.L1Loss])
def test_a_module_that_was_trained_in_place_is_not_retrained(criterion):
    X, y, _ = rows_for("several")
    net = trained(NeuralNetRegressor, lambda: nn.Linear(4, 2), X, y, criterion=criterion)
    with pytest.raises(ValueError, match="first weights are lost"):
        memory_damage(net, X, y, X_test=X, y_test=y)
