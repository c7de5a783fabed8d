"""Rows that were not fitted, against fits that include them."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.base import clone
from sklearn.linear_model import Ridge

from memorable import MemorableGLM, MemorableLogistic, MemorableRidge, UnreliableScoresWarning
from tests.families import every_kind
from tests.questions.cases import fitted, fixed_gp, ignore_long_steps, problem

MODELS = {
    "binary": (MemorableLogistic(class_weight={0: 1, 1: 2}), "binary"),
    "softmax": (MemorableLogistic(), "softmax"),
    "poisson": (MemorableGLM(), "poisson"),
    "gp-binary": (fixed_gp("categorical", n_inducing=30), "binary"),
    "gp-softmax": (fixed_gp("categorical", n_inducing=20), "softmax"),
}


@pytest.mark.parametrize("task", ["gaussian", "two targets"])
@pytest.mark.parametrize(("d", "hold"), [(4, np.asarray), (90, np.asarray), (4, sparse.csr_array)])
def test_ridge_with_rows_added_or_relabelled_is_a_refit(task, d, hold):
    X, y, _ = problem(d=d, task=task)
    model, queries = MemorableRidge().fit(hold(X[:45]), y[:45]), X[::7] + 1
    found = model.predict_with(queries, hold(X[45:]), y[45:])
    assert_allclose(found, Ridge().fit(X, y).predict(queries), atol=1e-9)
    y[[3, 8]] += 5
    found = model.predict_with(queries, X[[3, 8]], y[[3, 8]], without=[3, 8])
    assert_allclose(found, Ridge().fit(X[:45], y[:45]).predict(queries), atol=1e-9)


@pytest.mark.filterwarnings("ignore:With no penalty")
@pytest.mark.parametrize("alpha", [0, 1])
def test_a_category_that_no_training_row_has(alpha):
    X, y, _ = problem()
    X = np.c_[X, np.arange(60) >= 58]
    model, whole = MemorableRidge(alpha).fit(X[:58], y[:58]), MemorableRidge(alpha).fit(X, y)
    assert_allclose(model.predict_with(X, X[58:], y[58:]), whole.predict(X), atol=1e-9)
    leverage = model.score_rows(X[58:59]).leverage[0]
    assert_allclose(leverage, MemorableRidge(1e-9 + alpha).fit(X[:59], y[:59]).leverage_[-1], 1e-6)


def test_a_gaussian_gp_with_rows_added_is_a_refit():
    X, y, _ = problem()
    model = fixed_gp().fit(X[:50], y[:50])
    whole = fixed_gp().set_params(**model.frozen_params()).set_params(inducing_points=X).fit(X, y)
    assert_allclose(model.predict_with(X + 1, X[50:], y[50:]), whole.predict(X + 1), atol=1e-7)
    again = clone(whole).fit(X[:51], y[:51]).diagnostics().iloc[-1]
    found = model.score_rows(X[50:], y[50:]).iloc[0]
    assert_allclose(found, again[found.index].astype(float), atol=1e-7)


@pytest.mark.parametrize("name", MODELS)
def test_added_and_relabelled_rows_give_most_of_a_refits_change(name):
    model, task = MODELS[name]
    X, y, _ = problem(204, task=task)
    model, method = clone(model).fit(X[:200], y[:200]), "predict" + "_proba" * (task != "poisson")
    before, wrong = getattr(model, method)(X), (y[:2] + 1) % 2
    for rows, labels, without in ((X[200:], y[200:], None), (X[:2], wrong, [0, 1])):
        refit = model.predict_with(X, rows, labels, method, without=without, refine=True)
        found = model.predict_with(X, rows, labels, method, without=without)
        assert abs(found - refit).max() < 0.1 * abs(before - refit).max()
    if not name.startswith("gp"):
        y[:2] = wrong
        assert_allclose(refit, getattr(clone(model).fit(X[:200], y[:200]), method)(X), 1e-6)


@pytest.mark.parametrize("name", ["ridge", "two targets", *MODELS])
def test_scores_are_those_of_a_fit_with_the_row(name):
    model, task = MODELS.get(name, (MemorableRidge(), name.replace("ridge", "gaussian")))
    X, y, _ = problem(403, task=task)
    X[-1] *= 2
    model = clone(model).fit(X[:400], y[:400])
    table = model.score_rows(X[400:], y[400:])
    assert table.columns.tolist() == ["leverage", "lambda", "residual"]
    again = clone(model).set_params(**getattr(model, "frozen_params", dict)())
    for place in range(2 if name.startswith("gp") else 3):  # the last needs an inducing point
        rows = np.r_[:400, 400 + place]
        expected = again.fit(X[rows], y[rows]).diagnostics().iloc[-1][table.columns].astype(float)
        assert_allclose(table.iloc[place], expected, 1e-9 if name not in MODELS else 0.05)


def test_a_novel_row_has_the_highest_leverage_even_far_from_all_inducing_points():
    X, y, _ = problem(100)
    frame = pd.DataFrame(X, index=np.arange(100)[::-1], columns=list("abcd"))
    frame.iloc[-1] = 30.0
    model = fixed_gp(n_inducing=50).fit(frame[:80], y[:80])
    assert model.score_rows(frame[80:]).leverage.idxmax() == 0


def test_without_a_label_a_row_is_scored_as_if_it_had_its_prediction():
    X, y, _ = problem(task="poisson")
    model = MemorableGLM().fit(X, y)
    table = model.score_rows(2 * X[:1])
    again = MemorableGLM().fit(np.r_[X, 2 * X[:1]], np.r_[y, model.predict(2 * X[:1])])
    assert_allclose(table.iloc[0], [again.leverage_[-1], again.lambda_[-1]], 1e-6)


def test_a_badly_wrong_row_does_not_overshoot_and_a_large_change_warns():
    X, y, _ = problem(100, task="binary")
    model, far = MemorableLogistic().fit(X, y), np.array([[12.0, -6, 0, 0]])
    with pytest.warns(UnreliableScoresWarning, match="too much for the formula"):
        found = model.predict_with(far, np.repeat(far, 9, 0), [0] * 9, "latent")
    refit = model.predict_with(far, np.repeat(far, 9, 0), [0] * 9, "latent", refine=True)
    assert abs(found - refit) < 0.05 * abs(model.decision_function(far) - refit)


@ignore_long_steps
@every_kind
def test_a_row_that_is_put_back_changes_nothing(kind):
    model, X, y = fitted(kind)
    row = [13]  # its weight is 1
    found = model.predict_with(X, X[row], y[row], "latent", without=row)
    assert_allclose(found, model.predict_latent(X)[0], atol=1e-4)
    table = model.score_rows(X, y)
    assert np.isfinite(table).all(axis=None)
    assert (table.leverage >= 0).all()


def test_bad_new_rows_are_named():
    model, X, y = fitted("softmax")
    cases = {
        r"unknown labels \[7\]": lambda: model.predict_with(X, X[:1], [7]),
        "2 new rows": lambda: model.predict_with(X, X[:2], y[:3]),
        "y_new": lambda: model.predict_with(X, X[:1], None),
        "features": lambda: model.predict_with(X, X[:2, :2], y[:2]),
        r"without \[40\] are out of range": lambda: model.predict_with(X, X, y, without=[40]),
        "NaN": lambda: model.score_rows(X * np.nan),
        "40 new rows": lambda: model.score_rows(X, y[:3]),
    }
    for message, question in cases.items():
        with pytest.raises(ValueError, match=message):
            question()
