import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.linear_model import Ridge, RidgeCV

from memorable import MemorableRidge


def problem(n, d, n_targets=1, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(2, 1, size=(n, d))
    y = 100 + X @ rng.normal(size=(d, n_targets)) + rng.normal(size=(n, n_targets))
    weight = rng.integers(1, 7, n).astype(float)
    return X, (y[:, 0] if n_targets == 1 else y), weight, rng.normal(2, 1, size=(4, d))


def refit(X, y, weight, without, **params):
    keep = np.setdiff1d(np.arange(len(X)), without)
    return Ridge(solver="svd", **params).fit(X[keep], y[keep], weight[keep])


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array, sparse.csc_matrix])
@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize(
    ("n", "d", "n_targets"), [(30, 4, 1), (30, 4, 3), (15, 40, 1), (15, 40, 2)]
)
def test_every_removal_equals_a_real_weighted_refit(n, d, n_targets, fit_intercept, container):
    X, y, weight, queries = problem(n, d, n_targets)
    params = {"alpha": 0.7, "fit_intercept": fit_intercept}
    model = MemorableRidge(**params).fit(container(X), y, weight)
    full = refit(X, y, weight, [], **params)
    refits = [refit(X, y, weight, [i], **params) for i in range(n)]

    assert_allclose(model.coef_, full.coef_, atol=1e-8)
    assert_allclose(model.intercept_, full.intercept_, atol=1e-8)
    assert_allclose(model.residuals_, y - full.predict(X), atol=1e-8)
    loo = [each.predict(X[[i]])[0] for i, each in enumerate(refits)]
    assert_allclose(model.loo_predict(), loo, rtol=0, atol=1e-8)
    effects = np.stack([full.predict(queries) - each.predict(queries) for each in refits], 1)
    assert_allclose(model.influence(container(queries)), effects, atol=1e-8)
    for group in ([0, 3], np.arange(10)):
        expected = refit(X, y, weight, group, **params).predict(queries)
        assert_allclose(model.predict_without(queries, group), expected, rtol=0, atol=1e-8)
    changes = np.stack([full.coef_ - each.coef_ for each in refits])
    assert_allclose(model.dfbeta()[..., -d:], changes, atol=1e-8)
    if fit_intercept:
        changes = [full.intercept_ - each.intercept_ for each in refits]
        assert_allclose(model.dfbeta()[..., 0], changes, atol=1e-8)


def test_influence_on_the_loss_equals_refits():
    X, y, weight, queries = problem(20, 3)
    targets = np.array([95.0, 100, 105, 110])
    model = MemorableRidge().fit(X, y, weight)

    def loss(without):
        return (targets - refit(X, y, weight, without).predict(queries)) ** 2 / 2

    expected = np.stack([loss([]) - loss([i]) for i in range(20)], 1)
    assert_allclose(model.influence(queries, targets, output="loss"), expected, atol=1e-8)


def test_classical_diagnostics_equal_statsmodels():
    X, y, _, _ = problem(40, 3)
    model = MemorableRidge(alpha=0).fit(X, y)
    table, peer = model.diagnostics(), sm.OLS(y, sm.add_constant(X)).fit().get_influence()
    assert_allclose(table["leverage"], peer.hat_matrix_diag, atol=1e-8)
    assert_allclose(table["cooks_distance"], peer.cooks_distance[0], atol=1e-8)
    assert_allclose(table["standardized_residual"], peer.resid_studentized_internal, atol=1e-8)
    assert_allclose(table["studentized_residual"], peer.resid_studentized_external, atol=1e-8)
    assert_allclose(model.dfbeta(), peer.dfbeta, atol=1e-8)
    assert_allclose(model.dfbeta(scaled=True), peer.dfbetas, atol=1e-8)


def test_weighted_diagnostics_of_each_target_are_those_of_its_rescaled_rows():
    X, y, weight, _ = problem(40, 3, 2)
    table, root = MemorableRidge(alpha=0).fit(X, y, weight).diagnostics(), np.sqrt(weight)
    design = root[:, None] * sm.add_constant(X)
    peers = [sm.OLS(root * column, design).fit().get_influence() for column in y.T]
    for j, peer in enumerate(peers):
        assert_allclose(table[f"studentized_residual_{j}"], peer.resid_studentized_external)
    assert_allclose(table["cooks_distance"], np.mean([p.cooks_distance[0] for p in peers], 0))


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("alpha", [0.01, 10])
@pytest.mark.parametrize("d", [3, 12, 40])
def test_penalised_diagnostics_use_the_noise_of_a_real_refit(d, alpha, container):
    X, y, weight, _ = problem(20, d, 2)
    weight[3] = 0
    design, penalty = sm.add_constant(X), np.diag([0] + [alpha] * d)

    def solve(weight):
        inverse = np.linalg.inv(design.T * weight @ design + penalty)
        coef = inverse @ design.T * weight @ y
        freedom = np.count_nonzero(weight) - np.trace(design @ inverse @ design.T * weight)
        return coef, inverse, weight @ (y - design @ coef) ** 2 / freedom

    model = MemorableRidge(alpha).fit(container(X), y, weight)
    found = model.diagnostics().filter(like="studentized").to_numpy()
    (coef, inverse, _), dfbetas = solve(weight), model.dfbeta(scaled=True)
    for i in np.flatnonzero(weight):
        other, other_inverse, noise = solve(weight * (np.arange(20) != i))
        spread = noise * (1 / weight[i] + design[i] @ other_inverse @ design[i])
        assert_allclose(found[i], (y[i] - design[i] @ other) / np.sqrt(spread), rtol=1e-5)
        expected = (coef - other) / np.sqrt(np.outer(inverse.diagonal(), noise))
        assert_allclose(dfbetas[i], expected.T, rtol=1e-5, atol=1e-7)


def test_studentized_residuals_stay_finite_under_a_diagonal_hessian():
    X, y, weight, _ = problem(20, 40)
    table = MemorableRidge(hessian="diag").fit(X, y, weight).diagnostics()
    assert np.isfinite(table["studentized_residual"]).all()
    assert_allclose(np.sign(table["studentized_residual"]), np.sign(table["residual"]))


@pytest.mark.parametrize(("n", "d"), [(30, 4), (10, 25)])
def test_latent_variance_includes_the_directions_that_no_row_spans(n, d):
    X, y, weight, queries = problem(n, d)
    design, probes = sm.add_constant(X), sm.add_constant(queries)
    hessian = design.T @ (weight[:, None] * design) + np.diag([0] + [0.5] * d)
    expected = np.diag(probes @ np.linalg.solve(hessian, probes.T))
    hat = design @ np.linalg.solve(hessian, design.T * weight)
    for rows in (X, sparse.csr_array(X)):
        model = MemorableRidge(0.5).fit(rows, y, weight)
        noise = weight @ (y - model.predict(X)) ** 2 / (n - hat.trace())
        assert_allclose(model.predict_latent(queries)[1], noise * expected, rtol=1e-8)


def test_the_unpenalised_variance_is_statsmodels_for_each_target():
    X, y, weight, queries = problem(30, 4, 2)
    y[:, 1] *= 1000
    variance = MemorableRidge(0).fit(X, y, weight).predict_latent(queries)[1]
    for ours, target in zip(variance.T, y.T, strict=True):
        peer = sm.WLS(target, sm.add_constant(X), weight).fit()
        assert_allclose(ours, peer.get_prediction(sm.add_constant(queries)).se_mean ** 2)


@pytest.mark.parametrize(("n", "d", "n_targets"), [(60, 8, 1), (60, 8, 3), (20, 50, 1)])
def test_the_leave_one_out_path_equals_ridge_cv(n, d, n_targets):
    X, y, _, _ = problem(n, d, n_targets)
    model = MemorableRidge("loo").fit(X, y)
    peer = RidgeCV(model.alphas_, store_cv_results=True).fit(X, y)
    expected = peer.cv_results_.reshape(-1, len(model.alphas_)).mean(0)
    assert_allclose(model.loo_losses_, expected, rtol=1e-6)
    assert_allclose(model.coef_, Ridge(model.alpha_).fit(X, y).coef_, atol=1e-7)
    assert model.alpha_ == peer.alpha_


def test_the_weighted_path_equals_refits_and_follows_the_scale_of_x():
    X, y, weight, _ = problem(25, 12)
    model = MemorableRidge("loo", alphas=[30, 0.1]).fit(X, y, weight)
    for alpha, loss in zip(model.alphas_, model.loo_losses_, strict=True):
        loo = [refit(X, y, weight, [i], alpha=alpha).predict(X[[i]])[0] for i in range(25)]
        assert_allclose(loss, np.average((y - loo) ** 2, weights=weight))
    chosen = [MemorableRidge("loo").fit(scale * X, y).alpha_ for scale in (1, 1e5)]
    assert_allclose(chosen[1], 1e10 * chosen[0])


def test_diag_keeps_the_fit_exact_and_the_scores_close_on_sparse_data():
    rng = np.random.default_rng(0)
    X = sparse.random(300, 200, density=0.03, random_state=0, format="csr")
    y = X @ rng.normal(size=(200, 2)) + rng.normal(size=(300, 2))
    exact, rough = (MemorableRidge(3, hessian=form).fit(X, y) for form in ("exact", "diag"))
    assert (exact.hessian_, rough.hessian_) == ("exact", "diag")
    assert_allclose(rough.coef_, exact.coef_, atol=1e-7)
    assert np.corrcoef(rough.leverage_, exact.leverage_)[0, 1] > 0.98
