"""``predict_without`` is near a refit, or says that it may not be."""

import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.base import clone
from sklearn.datasets import load_wine, make_classification, make_moons
from sklearn.preprocessing import scale

from memorable import MemorableGLM, MemorableGP, MemorableLogistic, UnreliableScoresWarning
from tests.families import every_kind, make, rough


def problem(name):
    if name == "binary":
        return MemorableLogistic(), *make_classification(300, 8, flip_y=0.05, random_state=1)
    if name == "softmax":
        X, y = load_wine(return_X_y=True)
        return MemorableLogistic(), scale(X[:, :6]), y
    if name == "gp":
        model = MemorableGP(learn_hyperparameters=False, n_inducing=15)
        return model, *make_moons(100, noise=0.35, random_state=2)
    rng = np.random.default_rng(3)
    X = rng.normal(size=(300, 4))
    return MemorableGLM(), X, rng.poisson(np.exp(X[:, 0] / 2))


@pytest.mark.parametrize("name", ["binary", "softmax", "gp", "poisson"])
def test_it_warns_of_bad_answers_and_seldom_of_good_ones(name):
    model, X, y = problem(name)
    model.fit(X, y)
    method, found = "predict" if name == "poisson" else "predict_proba", []
    for query in 0.7 * X[::25, None]:
        for size in (2, 10, len(X) // 5):
            rows = np.argsort(-model.influence(query)[0])[:size]
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                step = model.predict_without(query, rows, method)
            refit = model.predict_without(query, rows, method, refine=True)
            found.append((abs(step - refit).max() / refit.sum(), bool(caught)))
    error, warned = map(np.array, zip(*found, strict=True))
    assert error.max() > 0.05 > error[~warned].max()
    assert warned[error < 0.005].mean() < 0.1


@rough
@every_kind
def test_refine_is_a_real_refit(kind):
    model, X, y = make(kind)
    params = model.fit(X, y).frozen_params() if kind.startswith("gp") else {}
    if kind.startswith("net"):
        params = {"standardize": False, "noise": 0.5}
    expected = clone(model.set_params(**params)).fit(X[5:], y[5:]).predict_latent(X)[0]
    found = model.fit(X, y).predict_without(X, range(5), "latent", refine=True)
    assert_allclose(found, expected, atol=1e-5)
    with pytest.raises(ValueError, match="No row is left"):
        model.predict_without(X, range(40), refine=True)


def test_a_network_warns_when_a_query_moves_far():
    model, X, y = make("net-softmax")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        rows = np.argsort(-model.fit(X, y).influence(X[:1])[0])[:10]
    with pytest.warns(UnreliableScoresWarning, match="too long to trust"):
        model.predict_without(X[:1], rows, "latent")
