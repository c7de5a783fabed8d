import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.gaussian_process.kernels import RBF

from memorable import UnreliableScoresWarning
from memorable.families.gp import evidence, prior
from memorable.families.gp.distinct_rows import DistinctRows
from memorable.families.gp.elbo import StandIns
from memorable.families.gp.inducing import pivoted_cholesky
from memorable.families.gp.kernels import NamedKernel
from memorable.families.gp.search import Search, Start
from memorable.likelihoods import Gaussian
from tests.models.gp.helpers import KINDS, fixed_gp, make_data, make_gp


def test_each_pivot_is_nearly_the_least_explained_row():
    X = np.random.default_rng(0).normal(size=(1000, 3))
    one = torch.ones((), dtype=torch.float64)
    rows, whitening = pivoted_cholesky(NamedKernel("rbf", one, one), torch.tensor(X), 80)
    factor = np.linalg.cholesky(RBF()(X[rows]))
    assert_allclose(whitening.factor, factor, atol=1e-9)
    remainders = 1 - np.cumsum(np.linalg.solve(factor, RBF()(X[rows], X)) ** 2, axis=0)
    assert (np.diag(factor)[1:] ** 2 >= 0.9 * remainders.max(1)[:-1]).all()


@pytest.mark.parametrize("kind", ["gaussian", "binary"])
def test_an_outlier_keeps_its_leverage_or_is_named(kind):
    X, y = make_data(kind, 150)
    X[-1] = 12
    gp = fixed_gp(kind, length_scale=2.0, n_inducing=30).fit(X, y)
    assert gp.most_memorable(1, "leverage") == 149
    assert_allclose(gp.leverage_, fixed_gp(kind, length_scale=2.0).fit(X, y).leverage_, atol=0.01)
    with pytest.warns(UnreliableScoresWarning, match=r"far from row \[149\]"):
        gp.set_params(inducing_points=np.arange(100)).fit(X, y)
    assert gp.least_memorable(1, "leverage") == 149


def test_rows_masks_and_points_name_the_same_inducing_points():
    X, y = make_data("binary")
    mask = np.arange(50) % 5 > 0
    fits = [
        fixed_gp("binary", length_scale=1.5, inducing_points=points).fit(X, y)
        for points in (mask, np.flatnonzero(mask).tolist(), X[mask], np.tile(X[mask], (2, 1)))
    ]
    assert_array_equal(fits[0].inducing_points_, X[mask])
    for gp in fits[1:]:
        assert len(gp.inducing_points_) == 40
        assert_allclose(gp.leverage_, fits[0].leverage_, atol=1e-7)


def test_large_data_turns_sparse_and_holds_nothing_n_by_n(monkeypatch):
    monkeypatch.setattr(prior, "_MOST_POINTS", 40)
    X, y = make_data("gaussian", 100_000)  # n by n would be 80 GB
    gp = make_gp("gaussian", max_tuning_rows=300).fit(X, y)
    assert len(gp.inducing_points_) <= 40
    assert_allclose(np.std(gp.loo_predict() - y), 0.4, rtol=0.03)


@pytest.mark.parametrize("kind", KINDS)
def test_order_and_the_spelling_of_weights_change_nothing(kind):
    X, y = make_data(kind, 60)
    weight = np.arange(60) % 3
    gp = make_gp(kind, n_inducing=25, max_tuning_rows=30)
    weighted = gp.fit(X, y, weight).predict_latent(X)
    rows = np.random.default_rng(0).permutation(np.repeat(np.arange(60), weight))
    assert_allclose(gp.fit(X[rows], y[rows]).predict_latent(X), weighted, rtol=1e-7, atol=1e-8)


@pytest.mark.parametrize(
    ("kind", "kernel", "sparse"),
    [
        ("gaussian", "matern12", False),
        ("gaussian", "matern52", True),
        ("poisson", "rbf", True),
        ("binary", "matern32", True),
        ("softmax", "rbf", True),
        ("binary", "linear", True),
    ],
)
def test_the_gradient_of_the_elbo_matches_differences(kind, kernel, sparse, monkeypatch):
    monkeypatch.setattr(evidence, "_INNER_SHARE", 0)
    X, y = make_data(kind, 30)
    gp = fixed_gp(kind, kernel=kernel, length_scale=[1.0, 2.0]).fit(X, y, np.arange(30) % 3 + 0.5)
    sample = DistinctRows.of(gp._fit.data).sample(30, None, 0.1, 1.0, torch.device("cpu"))
    likelihood = Gaussian(0.3) if kind == "gaussian" else gp._fit.likelihood
    search = Search(Start(gp._fit.trainer.whitening.kernel, likelihood, np.zeros(2)), sample)
    elbo = evidence.Evidence(search, sample, StandIns.guess(likelihood, sample.target, 0.1))
    elbo.points = sample.X[: 2 if kernel == "linear" else 10] if sparse else None
    at = elbo.best_vector + 0.2
    slopes = [(elbo(at + d)[0] - elbo(at - d)[0]) / 0.02 for d in 0.01 * np.eye(len(at))]
    assert_allclose(elbo(at)[1], slopes, rtol=5e-3, atol=5e-3)
