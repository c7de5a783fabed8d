import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.datasets import load_breast_cancer, load_wine, make_blobs
from sklearn.exceptions import ConvergenceWarning
from sklearn.preprocessing import scale

from memorable import MemorableGP
from memorable.families.gp import covariance, posterior
from tests.models.gp.helpers import (
    KINDS,
    bernoulli_moments,
    dense_features,
    fixed_gp,
    frozen,
    make_data,
    rbf,
)
from tests.oracles import DenseOracle, shared_jacobian

unreliable = pytest.mark.filterwarnings("ignore:One Newton step")


@pytest.mark.parametrize("n", [50, 250], ids=["float64", "mixed precision"])
@pytest.mark.parametrize("variance", [1, 100, 1000])
def test_bernoulli_is_at_its_fixed_point(variance, n):
    X, y = make_data("binary", n)
    weight = np.arange(n) % 3 / 1.0
    gp = fixed_gp("binary", output_scale=variance, length_scale=0.5).fit(X, y, weight)
    mean, spread = gp.predict_latent(X)
    _, residual, curvature = bernoulli_moments(mean, spread, y)
    K = rbf(gp, X, X)
    assert_allclose(mean, K @ (weight * residual), rtol=0, atol=1e-5)
    expected = np.linalg.solve(np.eye(n) + K * (weight * curvature), K)
    assert_allclose(spread, np.diag(expected), rtol=1e-5)
    assert_allclose((gp.residuals_, gp.lambda_), (residual, curvature), atol=1e-8)
    assert_allclose(gp.predict_proba(X)[:, 1], y - residual, atol=1e-8)
    assert_allclose(gp.leverage_, weight * curvature * np.diag(expected), atol=1e-5)


@pytest.mark.filterwarnings("ignore:The inducing points are far")
@pytest.mark.parametrize("n_inducing", ["all", 20])
@pytest.mark.parametrize("variance", [4, 100])
@pytest.mark.parametrize("kind", KINDS)
def test_representer_identity_holds(kind, variance, n_inducing):
    X, y = make_data(kind)
    weight = np.arange(50) % 3 / 2
    gp = fixed_gp(kind, output_scale=variance, n_inducing=n_inducing, prior_mean=0.3)
    mean, spread = (each.reshape(50, -1) for each in gp.fit(X, y, weight).predict_latent(X))
    phi = dense_features(gp, X)
    K = phi @ phi.T
    pull = weight[:, None] * gp.residuals_.reshape(50, -1)
    assert_allclose(mean - 0.3, K @ pull, atol=1e-5)
    curvature = gp._fit.scores.linearization.curvature.numpy()
    for c, own in enumerate(spread.T):
        expected = np.linalg.solve(np.eye(50) + K * (weight * curvature[:, c, c]), K)
        assert_allclose(own, np.diag(expected) + variance - np.diag(K), rtol=1e-5)


def test_mixed_precision_changes_nothing(monkeypatch):
    X, y = make_data("softmax", 200)
    gp = fixed_gp("softmax", kernel="matern32", output_scale=30, tol=1e-9)
    mixed = gp.fit(X, y).predict_latent(X)
    monkeypatch.setattr(covariance, "_SMALL", np.inf)
    assert_allclose(mixed, gp.fit(X, y).predict_latent(X), rtol=1e-8, atol=1e-8)


@pytest.mark.parametrize(("kind", "rtol"), [("gaussian", 1e-6), ("poisson", 0.01)])
def test_leverage_is_the_derivative_of_the_fit(kind, rtol):
    """For counts a refit moves the variances too, which leverage leaves out: hence 1%."""
    X, y = make_data(kind)
    y = y + 10.0
    gp = fixed_gp(kind, tol=1e-9).fit(X, y)
    for row in gp.most_memorable(50, "leverage")[5::11]:
        nudge = 1e-3 * (np.arange(50) == row)
        up, down = (frozen(gp).fit(X, y + sign * nudge).predict(X[[row]]) for sign in (1, -1))
        assert_allclose((up - down) / 2e-3, gp.leverage_[row], rtol=rtol)


def test_bernoulli_leverage_is_the_derivative_of_the_mean_at_fixed_variance():
    X, y = make_data("binary")
    gp = fixed_gp("binary").fit(X, y)
    (start, spread), K = gp.predict_latent(X), rbf(gp, X, X)

    def probability(target):
        mean = start
        for _ in range(3):
            _, residual, curvature = bernoulli_moments(mean, spread, target)
            mean = mean + np.linalg.solve(np.eye(50) + K * curvature, K @ residual - mean)
        return target - bernoulli_moments(mean, spread, target)[1]

    for row in (0, 7, 21):
        nudge = 1e-4 * (np.arange(50) == row)
        slope = (probability(y + nudge) - probability(y - nudge))[row] / 2e-4
        assert_allclose(slope, gp.leverage_[row], rtol=1e-5)


@unreliable
@pytest.mark.parametrize(
    ("load", "coupled", "least"),
    [(load_breast_cancer, True, 0.99), (load_wine, True, 0.99), (load_wine, False, 0.95)],
)
def test_leave_one_out_follows_refits(load, coupled, least, monkeypatch):
    if not coupled:
        monkeypatch.setattr(posterior, "MOST_COUPLED_WEIGHTS", 0)
    X, y = load(return_X_y=True)
    X, y = scale(X)[:: len(X) // 50], y[:: len(X) // 50]
    gp, rows = fixed_gp("binary", length_scale=4.0).fit(X, y), np.arange(0, len(X), 4)
    refits = [frozen(gp).fit(np.delete(X, row, 0), np.delete(y, row)) for row in rows]
    for method, predict in (
        ("latent", lambda model, X: model.predict_latent(X)[0]),
        ("predict_proba", lambda model, X: model.predict_proba(X)),
    ):
        full, loo = predict(gp, X[rows]), gp.loo_predict(method)[rows]
        true = np.concatenate([predict(m, X[[row]]) for m, row in zip(refits, rows, strict=True)])
        assert np.corrcoef((full - loo).ravel(), (full - true).ravel())[0, 1] > least
        assert np.linalg.norm(loo - true) < 0.15 * np.linalg.norm(full - true)


@unreliable
@pytest.mark.parametrize("kind", ["poisson", "binary", "softmax"])
def test_scores_equal_a_dense_newton_step(kind):
    X, y = make_data(kind)
    weight = np.arange(50) % 3 / 2
    gp = fixed_gp(kind, length_scale=1.5, n_inducing=25, tol=1e-9).fit(X, y, weight)
    residual = gp.residuals_.reshape(50, -1)
    jacobian = shared_jacobian(dense_features(gp, X), residual.shape[1])
    oracle = DenseOracle(
        jacobian, residual, gp._fit.scores.linearization.curvature.numpy(), 1.0, weight
    )
    assert_allclose(gp.leverage_, oracle.leverage(), atol=1e-7)
    influence = gp.influence(X[:4], output="latent").reshape(4, 50, -1)
    assert_allclose(influence, oracle.influence(jacobian[:4]), atol=1e-6)
    for group in ([1, 2, 4], range(1, 50, 2)):
        fall = gp.predict_latent(X)[0] - gp.predict_without(X, list(group), "latent")
        assert_allclose(fall.reshape(50, -1), oracle.effect(jacobian, group), atol=1e-5)


@unreliable
@pytest.mark.parametrize("coupled", [True, False])
def test_leaving_one_out_is_removing_a_group_of_one(coupled, monkeypatch):
    if not coupled:
        monkeypatch.setattr(posterior, "MOST_COUPLED_WEIGHTS", 0)
    X, y = make_data("softmax")
    gp = fixed_gp("softmax", n_inducing=25).fit(X, y)
    without = gp.predict_without(X[[3]], [3], "predict_proba")
    assert_allclose(gp.loo_predict("predict_proba")[[3]], without, atol=1e-6)
    assert without[0, y[3]] < gp.predict_proba(X[[3]])[0, y[3]]


@pytest.mark.parametrize("kind", KINDS)
def test_a_refit_equals_a_frozen_fit_and_leaves_the_original(kind):
    X, y = make_data(kind)
    gp, weight = fixed_gp(kind, normalize_y=True).fit(X, y), np.arange(50) % 2 * 1.5
    before = gp.predict_latent(X)
    refit = gp._fit.refit(weight)
    assert_allclose(refit.leverage, frozen(gp).fit(X, y, weight).leverage_, atol=1e-5)
    assert_allclose(gp.predict_latent(X), before, rtol=0)
    empty = gp._fit.refit(np.zeros(50)).latent(X)
    assert_allclose(empty, gp.prior_mean_)


def test_stopping_early_warns():
    with pytest.warns(ConvergenceWarning, match="fixed point.*unreliable"):
        gp = fixed_gp("binary", output_scale=100, max_iter=2).fit(*make_data("binary"))
    assert np.isfinite(gp.leverage_).all()


@pytest.mark.parametrize(("seed", "variance"), [(2, 100), (3, 1000), (7, 10_000), (14, 100)])
def test_well_separated_classes_reach_the_fixed_point(seed, variance):
    X, y = make_blobs(30 + 20 * seed, centers=2 + seed % 4, cluster_std=0.2, random_state=seed)
    gp = fixed_gp("softmax", length_scale=1.0 + seed % 3, output_scale=variance, max_iter=150)
    mean = gp.fit(X, y).predict_latent(X)[0]
    assert_allclose(mean, rbf(gp, X, X) @ gp.residuals_, rtol=0, atol=1e-3)


@pytest.mark.parametrize("seed", [0, 19, 34])
def test_the_defaults_converge_on_a_few_tight_clusters(seed):
    X, y = make_blobs(30, cluster_std=0.1, random_state=seed)
    assert MemorableGP(max_iter=150).fit(X, y).score(X, y) == 1
