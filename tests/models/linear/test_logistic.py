import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.special import log_softmax
from scipy.stats import spearmanr
from sklearn.datasets import load_breast_cancer, load_digits, load_wine
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.preprocessing import scale

from memorable import MemorableLogistic, UnreliableScoresWarning
from tests.oracles import DenseOracle, shared_jacobian

one_step = pytest.mark.filterwarnings("ignore:One Newton step")


def problem(n, d, n_classes, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(1, 1, size=(n, d))
    logits = (X - 1) @ rng.normal(size=(d, n_classes)) / d**0.5 + rng.gumbel(size=(n, n_classes))
    return X, logits.argmax(1), rng.uniform(0.5, 3, n), rng.normal(1, 1, size=(4, d))


def reference(**params):
    return LogisticRegression(solver="newton-cholesky", tol=1e-12, max_iter=500, **params)


def jacobian(X, n_outputs):
    return shared_jacobian(np.c_[X, np.ones(len(X))], n_outputs)


def dense_oracle(X, y, weight, C):
    p = reference(C=C).fit(X, y, weight).predict_proba(X)
    residual = np.eye(p.shape[1])[y] - p
    curvature = p[:, :, None] * (np.eye(p.shape[1]) - p[:, None, :])
    if p.shape[1] == 2:
        residual, curvature = residual[:, 1:], curvature[:, 1:, 1:]
    penalty = np.tile([1 / C] * X.shape[1] + [0], residual.shape[1])
    return DenseOracle(jacobian(X, residual.shape[1]), residual, curvature, penalty, weight)


@pytest.mark.parametrize("class_weight", [None, "balanced", {0: 3, 1: 0.5}])
@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize("n_classes", [2, 4])
def test_coefficients_equal_scikit_learns(n_classes, fit_intercept, class_weight):
    X, y, weight, _ = problem(80, 5, n_classes)
    weight = None if class_weight == "balanced" else weight
    params = {"C": 3.0, "fit_intercept": fit_intercept, "class_weight": class_weight}
    model, peer = (
        MemorableLogistic(**params).fit(X, y, weight),
        reference(**params).fit(X, y, weight),
    )
    assert_allclose(model.coef_, peer.coef_, atol=1e-6)
    assert_allclose(model.intercept_, peer.intercept_, atol=1e-6)
    assert_allclose(model.predict_proba(X), peer.predict_proba(X), atol=1e-6)


@pytest.mark.parametrize("C", [1.0, 1e4])
@pytest.mark.parametrize("load", [load_breast_cancer, load_wine])
def test_the_representer_identity_holds_on_unscaled_features(load, C):
    X, y = load(return_X_y=True)
    model = MemorableLogistic(C).fit(X, y)
    residuals = model.residuals_.reshape(len(X), -1)
    assert_allclose(model.coef_ / C, residuals.T @ X, atol=1e-7)
    assert_allclose(residuals.sum(0), 0, atol=1e-9)


@one_step
@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize(
    ("n", "d", "n_classes"), [(40, 3, 2), (40, 3, 4), (16, 25, 2), (16, 25, 3)]
)
def test_every_score_equals_a_dense_newton_step(n, d, n_classes, container):
    X, y, weight, queries = problem(n, d, n_classes)
    model = MemorableLogistic(2.0).fit(container(X), y, weight)
    oracle = dense_oracle(X, y, weight, 2.0)
    probes = jacobian(queries, oracle.residual.shape[1])

    def check(ours, expected):
        assert_allclose(np.reshape(ours, expected.shape), expected, atol=1e-7)

    check(model.residuals_, oracle.residual)
    check(model.lambda_, np.einsum("ncc->n", oracle.curvature))
    check(model.leverage_, oracle.leverage())
    check(model.influence(queries, output="latent"), oracle.influence(probes))
    own = np.einsum("nnc->nc", oracle.influence(oracle.jacobian))
    check(model.decision_function(X) - model.loo_predict("decision_function"), own)
    check(model.predict_latent(queries)[1], np.einsum("mcc->mc", oracle.variance(probes)))
    for group in ([1, 2], np.arange(6)):
        without = model.predict_without(queries, group, "decision_function")
        check(model.decision_function(queries) - without, oracle.effect(probes, group))
    units = np.roll(np.eye(d + 1), 1, axis=0)  # the intercept first
    steps = oracle.influence(shared_jacobian(units, probes.shape[1]))
    check(model.dfbeta(), steps.transpose(1, 2, 0))


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.filterwarnings("ignore:One Newton step is too long")
def test_margin_and_loss_are_those_of_the_prediction_without_the_row(n_classes):
    X, y, weight, queries = problem(30, 3, n_classes)
    model, labels = MemorableLogistic().fit(X, y, weight), np.array([0, 1, 1, 0])

    def own(without):
        return model.predict_without(queries, without, "predict_proba")[np.arange(4), labels]

    full, without = own([])[:, None], np.stack([own([i]) for i in range(30)], 1)
    margins = np.log(full / (1 - full)) - np.log(without / (1 - without))
    assert_allclose(model.influence(queries, labels), margins, atol=1e-10)
    assert_allclose(model.influence(queries, labels, output="loss"), np.log(without / full))
    assert_allclose(model.influence(queries), model.influence(queries, model.predict(queries)))


@one_step
def test_leave_one_out_tracks_real_refits_on_breast_cancer():
    X, y = load_breast_cancer(return_X_y=True)
    X = scale(X)
    model, peer = MemorableLogistic().fit(X, y), reference(warm_start=True)
    refits = [
        peer.fit(np.delete(X, i, 0), np.delete(y, i)).decision_function(X[[i]])[0]
        for i in range(len(X))
    ]
    full = model.decision_function(X)
    assert np.corrcoef(full - model.loo_predict("decision_function"), full - refits)[0, 1] > 0.99


def test_leverage_is_the_derivative_of_the_fit_in_its_own_label():
    X, y, weight, _ = problem(40, 3, 2)
    model, step = MemorableLogistic().fit(X, y, weight), 1e-5
    for i in range(5):
        # Moving a share of a row's weight to the other label moves its label by that share.
        split = np.r_[weight, step * weight[i]]
        split[i] *= 1 - step
        moved = reference().fit(np.r_[X, X[[i]]], np.r_[y, 1 - y[i]], split)
        change = moved.predict_proba(X[[i]])[0, 1 - y[i]] - model.predict_proba(X[[i]])[0, 1 - y[i]]
        assert_allclose(model.leverage_[i], change / step, rtol=1e-3)


def test_unpenalised_diagnostics_equal_statsmodels():
    X, y, _, _ = problem(80, 3, 2)
    fit = sm.GLM(y, sm.add_constant(X), sm.families.Binomial()).fit(tol=1e-14)
    model, peer = MemorableLogistic(np.inf).fit(X, y), fit.get_influence()
    table, slack = model.diagnostics(), 1 - peer.hat_matrix_diag
    assert_allclose(table["leverage"], peer.hat_matrix_diag, atol=1e-8)
    assert_allclose(table["cooks_distance"], peer.cooks_distance[0], atol=1e-8)
    assert_allclose(table["standardized_residual"], fit.resid_deviance / slack**0.5, atol=1e-8)
    williams = fit.resid_deviance**2 + (1 - slack) / slack * fit.resid_pearson**2
    assert_allclose(table["studentized_residual"] ** 2, williams, atol=1e-8)
    assert_allclose(model.dfbeta(), peer.d_params, atol=1e-8)
    assert_allclose(model.dfbeta(scaled=True), peer.dfbetas, atol=1e-8)


@pytest.mark.parametrize("n_classes", [2, 3])
def test_unreliable_rows_are_flagged_and_refining_refits_them(n_classes):
    X, y, weight, _ = problem(50, 16, n_classes)
    model = MemorableLogistic(100.0).fit(X, y, weight)
    peer = reference(C=100.0)
    refits = np.concatenate(
        [
            peer.fit(*(np.delete(a, i, 0) for a in (X, y, weight))).decision_function(X[[i]])
            for i in range(50)
        ]
    )
    with pytest.warns(UnreliableScoresWarning, match="refine=True"):
        errors = np.abs(model.loo_predict("decision_function") - refits).reshape(50, -1).max(1)
    flagged = model.loo_unreliable_
    assert errors[flagged].max() > 1 > errors[~flagged].max()
    refined = model.loo_predict("decision_function", refine=True)
    assert_allclose(refined[flagged], refits[flagged], atol=1e-5)


@one_step
@pytest.mark.parametrize("n_classes", [2, 3])
def test_the_path_holds_each_fits_leave_one_out_loss(n_classes):
    X, y, weight, _ = problem(90, 10, n_classes)
    model = MemorableLogistic("loo", Cs=[10, 1e-3, 0.1]).fit(X, y, weight)
    fits = [MemorableLogistic(C).fit(X, y, weight) for C in model.Cs_]
    losses = [log_loss(y, fit.loo_predict("predict_proba"), sample_weight=weight) for fit in fits]
    assert_allclose(model.loo_losses_, losses, rtol=1e-4)
    assert model.C_ == 0.1
    assert_allclose(model.coef_, fits[2].coef_, atol=1e-8)


@pytest.mark.parametrize(("form", "least"), [("classwise", 0.99), ("diag", 0.95)])
@pytest.mark.filterwarnings("ignore:One Newton step is too long")
def test_approximate_hessians_keep_the_fit_the_ranking_and_the_signs(form, least):
    X, y = load_digits(return_X_y=True)
    X, y = X[:400] / 16, y[:400]
    exact, rough = MemorableLogistic().fit(X, y), MemorableLogistic(hessian=form).fit(X, y)
    assert rough.hessian_ == form
    assert_allclose(rough.coef_, exact.coef_, atol=1e-6)
    assert spearmanr(rough.leverage_, exact.leverage_)[0] > least
    assert (rough.memorability("loo_loss") > 0).all()
    change = rough.decision_function(X[:3]) - rough.predict_without(X[:3], [5], "latent")
    assert_allclose(rough.influence(X[:3], output="latent")[:, 5], change, atol=1e-10)


def test_a_class_without_weight_is_masked_and_keeps_its_column():
    X, y, _, queries = problem(60, 3, 3)
    model = MemorableLogistic().fit(X, y, y != 1)
    # A two-class softmax at C is the binary fit at 2 C.
    binary = MemorableLogistic(2.0).fit(X[y != 1], y[y != 1])
    assert_allclose(model.predict_proba(queries)[:, [0, 2]], binary.predict_proba(queries))
    assert_allclose(model.leverage_[y != 1], binary.leverage_)
    assert_allclose(model.predict_log_proba(X), log_softmax(model.decision_function(X), axis=1))


@pytest.mark.parametrize("n_classes", [2, 3])
def test_a_tall_problem_with_a_rare_feature_reaches_the_optimum(n_classes):
    X, y, weight, _ = problem(6000, 6, n_classes)
    X = np.c_[
        X * [1, 1, 1, 10, 100, 0.01], np.arange(6000) < 4, 5 * np.eye(n_classes)[y][:, 0] + X[:, 0]
    ]
    model, peer = MemorableLogistic(100.0).fit(X, y, weight), reference(C=100.0).fit(X, y, weight)
    assert_allclose(model.decision_function(X), peer.decision_function(X), atol=1e-6)


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize("d", [3, 30])
def test_dfbetas_divide_by_the_posterior_deviation_of_a_dense_hessian(d, n_classes):
    X, y = np.random.default_rng(0).normal(size=(15, d)), np.arange(15) % n_classes
    model = MemorableLogistic(fit_intercept=False).fit(X, y)
    p = model.predict_proba(X)[:, int(n_classes == 2) :]
    size = p.shape[1]
    blocks = [
        np.kron(np.diag(a) - np.outer(a, a), np.outer(x, x)) for a, x in zip(p, X, strict=True)
    ]
    centre = np.kron(np.eye(size) - (size > 1) / size, np.eye(d))
    covariance = centre @ np.linalg.inv(sum(blocks) + np.eye(size * d)) @ centre
    divisor = (model.dfbeta() / model.dfbeta(scaled=True))[0]
    assert_allclose(divisor.ravel(), np.sqrt(covariance.diagonal()), rtol=1e-6)
