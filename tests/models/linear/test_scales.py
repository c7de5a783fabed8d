"""Columns of very different sizes, and coefficients that the data do not determine."""

import warnings

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.special import expit

from memorable import MemorableGLM, MemorableLogistic, MemorableRidge

pytestmark = pytest.mark.filterwarnings("ignore:One Newton step")


def words_and(kind, n, d, seed=0):
    rng = np.random.default_rng(seed)
    words = rng.random((n + 5, d)) * (rng.random((n + 5, d)) < 0.04 + 3 / d)
    time = 1.7e9 + 86400 * rng.permutation(n + 5)
    huge = {
        "seconds": [time],
        "nanoseconds": [1e9 * time],
        "close": [1.7e9 + rng.random(n + 5)],
        "several": [1e3 * time, 1e6 * rng.normal(size=n + 5), 1e12 * (rng.random(n + 5) < 0.2)],
        "graded": [10**k * rng.normal(size=n + 5) for k in np.linspace(1, 10, 7)],
    }[kind]
    X = np.column_stack([words[:, :3], *huge, words[:, 3:]])
    return X[:n], words[:n] @ rng.normal(size=d) + 0.3 * rng.normal(size=n), X[n:]


def newton(X, y, queries, classifies):
    """The latents, leverage and variance in float64, from standardised columns."""
    centre, scale = X.mean(0), np.maximum(X.std(0), 1)
    A, Q = (np.c_[(each - centre) / scale, np.ones(len(each))] for each in (X, queries))
    penalty, w = np.r_[1 / scale**2, 0], np.zeros(A.shape[1])
    for _ in range(40 if classifies else 2):
        mean = expit(A @ w) if classifies else A @ w
        bend = mean * (1 - mean) if classifies else np.ones(len(y))
        inverse = np.linalg.inv(A.T * bend @ A + np.diag(penalty))
        w += inverse @ (A.T @ (y - mean) - penalty * w)
    leverage = bend * (A @ inverse * A).sum(1)
    noise = 1 if classifies else ((y - mean) ** 2).sum() / (len(y) - leverage.sum())
    return Q @ w, leverage, noise * (Q @ inverse * Q).sum(1)


@pytest.mark.parametrize("kind", ["seconds", "nanoseconds", "close", "several", "graded"])
@pytest.mark.parametrize(("n", "d"), [(50, 120), (300, 200)])
@pytest.mark.parametrize("family", [MemorableRidge, MemorableLogistic])
def test_a_huge_column_does_not_erase_the_others(kind, n, d, family):
    X, y, queries = words_and(kind, n, d)
    y = y > np.median(y) if family is MemorableLogistic else y
    latent, leverage, variance = newton(X, y, queries, family is MemorableLogistic)
    for form in (np.asarray, sparse.csr_array):
        model = family().fit(form(X), y)
        assert_allclose(model.leverage_, leverage, atol=1e-7)
        found = model.predict_latent(form(queries))
        assert_allclose(found[0], latent, atol=1e-6)  # an offset of 1e9 leaves seven digits
        assert_allclose(found[1], variance, rtol=1e-6)


@pytest.mark.parametrize("kind", ["seconds", "nanoseconds", "close", "several"])
@pytest.mark.parametrize("family", [MemorableRidge, MemorableLogistic])
def test_nor_does_it_under_a_diagonal_hessian(kind, family):
    X, y, queries = words_and(kind, 50, 120)
    y = y > np.median(y) if family is MemorableLogistic else y
    model = family(hessian="diag").fit(sparse.csr_array(X), y)
    expected = newton(X, y, queries, family is MemorableLogistic)[0]
    assert_allclose(model.predict_latent(queries)[0], expected, atol=1e-6)


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_effects_on_coefficients_beside_two_equal_timestamps_are_those_of_refits(form):
    X, y, _ = words_and("seconds", 30, 60)
    X = np.c_[X, X[:, 3]]
    model, refit = MemorableRidge().fit(form(X), y), MemorableRidge().fit(X[1:], y[1:])
    assert_allclose(model.predict(X), newton(X[:, :-1], y, X[:, :-1], False)[0], atol=1e-7)
    assert_allclose(model.coef_[3], model.coef_[-1], rtol=1e-6)
    assert_allclose(model.dfbeta()[0, 1:], model.coef_ - refit.coef_, rtol=1e-5, atol=1e-12)
    assert np.isfinite(model.dfbeta(scaled=True)).all()


@pytest.mark.parametrize("model", [MemorableRidge(0), MemorableLogistic(np.inf), MemorableGLM(0)])
def test_coefficients_that_the_data_do_not_determine_are_named(model):
    rng = np.random.default_rng(0)
    X, y = pd.DataFrame(rng.normal(size=(80, 3)), columns=list("abc")), rng.integers(0, 2, 80)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        model.fit(X * [1e-8, 1, 1e8], y)
    with pytest.warns(UserWarning, match=r"do not determine .* \['a', 'b', 'sum'\]"):
        model.fit(X.assign(sum=X.a + 100 * X.b), y)
    with pytest.warns(UserWarning, match=r"\['one'\]"):
        model.fit(X.assign(one=1.0), y)
