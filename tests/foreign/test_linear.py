"""scikit-learn's linear models against real refits of the user's own estimator."""

import pickle

import numpy as np
import pytest
from scipy import sparse
from sklearn import linear_model as sk
from sklearn.base import clone, is_classifier
from sklearn.compose import make_column_transformer
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.impute import SimpleImputer
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler, TargetEncoder
from sklearn.svm import SVC
from sklearn.utils import get_tags

from memorable import (
    MemorableLogistic,
    UnreliableScoresWarning,
    find_flip_set,
    from_fitted,
)
from tests.families import with_l1
from tests.foreign.data import mixed_frame, problem

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
TIGHT = {"tol": 1e-10, "solver": "newton-cholesky"}
LIBLINEAR = {"tol": 1e-10, "solver": "liblinear"}


def latent(model, X):
    if is_classifier(model):
        return model.decision_function(X)
    return (
        np.log(model.predict(X)) if get_tags(model).target_tags.positive_only else model.predict(X)
    )


def refitted_effects(model, X, y, w, queries, rows):
    def fitted(kept):
        return latent(clone(model).fit(X[kept], y[kept], sample_weight=w[kept]), queries)

    everything = np.arange(len(y))
    full = fitted(everything)
    return np.stack([full - fitted(np.delete(everything, row)) for row in rows], 1)


def error(found, true):
    return np.linalg.norm(found - true) / np.linalg.norm(true)


@pytest.mark.parametrize(
    ("kind", "model", "tolerance"),
    [
        ("real", sk.LinearRegression(), 1e-8),
        ("several", sk.Ridge(30), 1e-8),
        ("real", sk.Ridge(np.array([30.0]), fit_intercept=False), 1e-8),
        ("binary", sk.RidgeClassifier(30, class_weight={"no": 1, "yes": 3}), 1e-8),
        ("classes", sk.RidgeClassifier(30), 1e-8),
        ("binary", sk.LogisticRegression(C=0.1, **TIGHT), 0.02),
        ("binary", sk.LogisticRegression(C=np.inf, **TIGHT), 0.03),
        ("classes", sk.LogisticRegression(C=0.1, class_weight={3: 2, 5: 1, 9: 3}, **TIGHT), 0.02),
        ("binary", sk.LogisticRegression(C=0.05, **LIBLINEAR), 0.02),
        ("binary", sk.LogisticRegression(C=0.05, intercept_scaling=3, **LIBLINEAR), 0.02),
        ("counts", sk.PoissonRegressor(alpha=1, **TIGHT), 0.02),
        ("positive", sk.GammaRegressor(alpha=1, **TIGHT), 0.02),
        ("counts", sk.TweedieRegressor(power=1.4, alpha=0.5, **TIGHT), 0.02),
        ("real", sk.TweedieRegressor(power=0, alpha=0.5, **TIGHT), 0.02),
    ],
)
def test_effects_are_those_of_refitting_the_users_estimator(kind, model, tolerance):
    X, y, w, queries = problem(kind)
    model = clone(model).fit(X, y, sample_weight=w)
    before, rows = pickle.dumps(model), np.arange(8)
    ours = from_fitted(model, X, y, w)
    true = refitted_effects(model, X, y, w, np.r_[queries, X[rows]], rows)
    assert error(ours.influence(queries, output="latent")[:, rows], true[:6]) < tolerance
    own = (latent(model, X) - ours.loo_predict("latent", refine=True))[rows]
    assert error(own, true[6 + rows, rows]) < tolerance
    together = latent(model, queries) - ours.predict_without(queries, rows[:4], "latent")
    refit = clone(model).fit(X[4:], y[4:], sample_weight=w[4:])
    assert error(together, latent(model, queries) - latent(refit, queries)) < 2 * tolerance
    assert ours.predict(X) == pytest.approx(model.predict(X))
    for method in ("predict_proba", "decision_function"):
        assert hasattr(ours, method) == hasattr(model, method)
        if hasattr(model, method):
            assert getattr(ours, method)(X) == pytest.approx(getattr(model, method)(X), rel=1e-12)
    assert pickle.dumps(model) == before
    again = pickle.loads(pickle.dumps(ours))
    np.testing.assert_array_equal(again.influence(queries), ours.influence(queries))


@pytest.mark.parametrize(
    ("kind", "model", "fixed"),
    [
        ("real", sk.RidgeCV([1, 10, 100]), lambda m: sk.Ridge(m.alpha_)),
        ("classes", sk.RidgeClassifierCV([10, 100]), lambda m: sk.RidgeClassifier(m.alpha_)),
        (
            "classes",
            sk.LogisticRegressionCV(Cs=[0.03, 0.1], cv=2),
            lambda m: sk.LogisticRegression(C=np.ravel(m.C_)[0], **TIGHT),
        ),
        (
            "real",
            GridSearchCV(sk.Ridge(), {"alpha": [3, 30]}, cv=2),
            lambda m: m.best_estimator_,
        ),
        ("binary", sk.LogisticRegression(C=0.1), lambda m: sk.LogisticRegression(C=0.1, **TIGHT)),
    ],
)
def test_what_was_tuned_stays_fixed_and_a_loose_tolerance_does_no_harm(kind, model, fixed):
    X, y, w, queries = problem(kind)
    model = clone(model).fit(X, y, sample_weight=w)
    found = from_fitted(model, X, y, w).influence(queries, output="latent")[:, :6]
    assert error(found, refitted_effects(fixed(model), X, y, w, queries, range(6))) < 0.02


@pytest.mark.parametrize("model", [sk.LogisticRegression(**TIGHT), sk.RidgeClassifier()])
def test_balanced_class_weights_are_those_that_the_fit_used(model):
    X, y, _, queries = problem("binary")
    shares = {label: len(y) / 2 / np.sum(y == label) for label in np.unique(y)}
    found = [
        from_fitted(clone(model).set_params(class_weight=each).fit(X, y), X, y).influence(queries)
        for each in ("balanced", shares)
    ]
    np.testing.assert_allclose(*found, atol=1e-8)


@pytest.mark.parametrize("as_given", [np.asarray, sparse.csr_matrix])
def test_a_penalised_intercept_with_more_columns_than_rows(as_given):
    rng = np.random.default_rng(0)
    X, y = rng.random((36, 60)) * (rng.random((36, 60)) < 0.2), np.arange(30) % 3 == 0
    X, queries, model = as_given(X[:30]), as_given(X[30:]), sk.LogisticRegression(**LIBLINEAR)
    ours = from_fitted(model.fit(X, y), X, y)
    true = refitted_effects(model, X, y, np.ones(30), queries, range(6))
    assert error(ours.influence(queries, output="latent")[:, :6], true) < 0.05
    rows, asked = (
        np.c_[sparse.csr_matrix(each).toarray(), np.ones(each.shape[0])] for each in (X, queries)
    )
    p = model.predict_proba(X)[:, 1]
    hessian = rows.T * (p * (1 - p)) @ rows + np.eye(61)
    variance = np.diag(asked @ np.linalg.solve(hessian, asked.T))
    np.testing.assert_allclose(ours.predict_latent(queries)[1], variance, rtol=1e-5)


@pytest.mark.parametrize(
    ("kind", "model"),
    [
        ("real", sk.Ridge()),
        ("real", sk.Ridge(solver="lsqr")),
        ("classes", sk.LogisticRegression()),
        ("binary", sk.LogisticRegression(solver="saga", random_state=0)),
        ("binary", sk.LogisticRegression(solver="liblinear")),
        ("counts", sk.PoissonRegressor()),
    ],
)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_only_the_fitted_rows_are_accepted(kind, model, dtype):
    X, y, w, _ = problem(kind)
    X = X.astype(dtype)
    model = clone(model).fit(X, y)
    order = np.random.default_rng(0).permutation(len(y))
    leverage = from_fitted(model, X, y).leverage_
    np.testing.assert_allclose(from_fitted(model, X[order], y[order]).leverage_, leverage[order])
    changed = y.copy()
    changed[0] = y[y != y[0]][0]
    for wrong in ((X, changed), (X[10:], y[10:]), (X, y, w), (X[:, ::-1], y), (X[:, :3], y)):
        with pytest.raises(ValueError, match="not the rows"):
            from_fitted(model, *wrong)


def test_a_missing_share_of_many_rows_is_noticed_under_a_loose_solver():
    rng = np.random.default_rng(0)
    X = (rng.random((10_000, 40)) < np.geomspace(0.5, 0.001, 40)).astype(float)
    y = X @ rng.normal(size=40) + rng.logistic(size=len(X)) > 0
    model = sk.LogisticRegression().fit(X, y)
    from_fitted(model, X[::-1], y[::-1])
    with pytest.raises(ValueError, match="not the rows"):
        from_fitted(model, X[500:], y[500:])


def test_a_group_takes_its_share_of_an_averaged_penalty():
    X, y, _, _ = problem("counts", 400)
    model = sk.PoissonRegressor(**TIGHT).fit(X, y)
    with pytest.warns(UnreliableScoresWarning, match="refine=True"):
        found = from_fitted(model, X, y).predict_without(X, np.arange(40))
    true = clone(model).fit(X[40:], y[40:]).predict(X)
    assert error(found - model.predict(X), true - model.predict(X)) < 0.1  # the share that left


def test_a_model_that_stopped_far_short_keeps_its_predictions_and_warns():
    X, y, _, queries = problem("binary")
    scale = np.array([1000, 1, 0.01, 1])
    X, queries = X * scale, queries * scale
    with pytest.warns(ConvergenceWarning):
        model = sk.LogisticRegression(max_iter=4).fit(X, y)
    with pytest.warns(ConvergenceWarning, match="stopped short"):
        ours = from_fitted(model, X, y)
    np.testing.assert_allclose(ours.predict_proba(queries), model.predict_proba(queries))
    best = MemorableLogistic().fit(X, y)
    np.testing.assert_allclose(*(m.influence(queries, output="latent") for m in (ours, best)))


def test_a_pipeline_in_a_search_comes_back_as_a_pipeline():
    X, y = mixed_frame()
    numbers = make_pipeline(SimpleImputer(), StandardScaler())
    columns = make_column_transformer((OneHotEncoder(), ["town"]), remainder=numbers)
    pipeline = Pipeline([("columns", columns), ("model", sk.LogisticRegression(**TIGHT))])
    search = GridSearchCV(pipeline, {"model__C": [0.1, 0.3]}, cv=2).fit(X, y)
    before = pickle.dumps(search)
    ours, best = from_fitted(search, X, y), search.best_estimator_
    assert list(ours.named_steps) == ["columns", "model"]
    assert ours[0] is not best[0]
    np.testing.assert_allclose(ours.predict_proba(X), search.predict_proba(X))
    rows = best[0].transform(X)
    true = refitted_effects(best[-1], rows, y.to_numpy(), np.ones(len(y)), rows[:9], range(5))
    assert error(ours[-1].influence(rows[:9], output="latent")[:, :5], true) < 0.02
    assert pickle.dumps(search) == before


def test_a_step_that_cross_fits_gives_the_rows_that_the_model_saw():
    X, y = mixed_frame()
    encoder = TargetEncoder(cv=3)
    if "random_state" in encoder.get_params() and encoder.random_state is None:
        encoder.set_params(random_state=0)
    else:
        encoder.set_params(cv=KFold(3))
    X, y = X[["town"]], y + X["age"] / 100
    pipeline = make_pipeline(encoder, sk.Ridge()).fit(X, y)
    seen = clone(encoder).fit_transform(X, y)
    residuals = from_fitted(pipeline, X, y)[-1].residuals_
    np.testing.assert_allclose(residuals, y - pipeline[-1].predict(seen))


def test_folds_that_do_not_repeat_give_a_warning_and_other_rows_are_still_refused():
    X, y = mixed_frame()
    X, y = X[["town"]], y + X["age"] / 100
    pipeline = make_pipeline(TargetEncoder(), sk.Ridge()).fit(X, y)
    with pytest.warns(UnreliableScoresWarning, match="folds that repeat"):
        ours = from_fitted(pipeline, X, y)
    np.testing.assert_allclose(ours.predict(X), pipeline.predict(X))
    with pytest.raises(ValueError, match="not the rows"):
        from_fitted(pipeline, X[5:], y[5:])


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (sk.Lasso(), "Lasso"),
        (SVC(), "SVC"),
        (sk.LogisticRegression(**with_l1(1), solver="saga"), "an L1 penalty"),
        (sk.LogisticRegression(**with_l1(0.5)), "an L1 penalty"),
        (sk.LogisticRegressionCV(refit=False), "refit=False"),
        (sk.Ridge(positive=True), "positive=True"),
        (sk.Ridge([1, 2]), "an alpha for each target"),
        (sk.TweedieRegressor(power=0, link="log"), "link='log'"),
    ],
)
def test_no_formula_is_refused_with_the_way_on(model, cause):
    with pytest.raises(ValueError, match=f"{cause} has none.*LocalDatamodel"):
        find_flip_set(model, *problem("binary")[:2], coefficient=0)


def test_it_must_be_fitted():
    with pytest.raises(NotFittedError):
        from_fitted(sk.Ridge(), *problem("real")[:2])
