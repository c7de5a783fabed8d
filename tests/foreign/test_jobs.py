"""The jobs and Displays, given other libraries' models directly."""

import pickle

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from imblearn.pipeline import make_pipeline as make_sampling_pipeline
from imblearn.under_sampling import RandomUnderSampler
from sklearn.base import clone
from sklearn.ensemble import ExtraTreesRegressor, HistGradientBoostingClassifier
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import Lasso, LogisticRegression, Ridge
from sklearn.multiclass import OutputCodeClassifier
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC

from memorable import (
    MemorableLogistic,
    MemorableRidge,
    MemorableSampler,
    UnreliableScoresWarning,
    explain_prediction,
    find_flip_set,
    find_label_issues,
    from_fitted,
    memory_damage,
    plotting,
)
from tests.foreign.data import mixed_frame, problem

EXACT = LogisticRegression(solver="newton-cholesky", tol=1e-12)
BOOSTED = HistGradientBoostingClassifier(max_iter=5, categorical_features="from_dtype")
FEW = {"fractions": [0.3], "n_random": 1, "random_state": 0}


@pytest.mark.parametrize("fitted", [False, True])
def test_every_job_answers_for_a_logistic_regression_as_for_ours(fitted):
    X, y, _, queries = problem("binary", 60)
    X, queries = (pd.DataFrame(each, np.arange(len(each))[::-1]) for each in (X, queries))

    def answers(model):
        model = make_pipeline(StandardScaler(), clone(model))
        model = model.fit(X, y) if fitted else model
        sampler = MemorableSampler(FrozenEstimator(model) if fitted else model).fit(X, y)
        return [
            find_label_issues(model, X, y),
            explain_prediction(model, X, y, query=queries.iloc[0]),
            memory_damage(model, X, y, X_test=X, y_test=y, **FEW),
            pd.DataFrame(sampler.scores_),
            pd.DataFrame(find_flip_set(model, X, y, coefficient=3, max_rows=0.5).rows),
        ]

    for theirs, ours in zip(answers(EXACT), answers(MemorableLogistic()), strict=True):
        pd.testing.assert_frame_equal(theirs, ours, atol=1e-6)


def test_the_displays_draw_other_libraries_models():
    X, y, _, queries = problem("binary", 60)
    X, query = X[:, :2], queries[0, :2]
    linear, trees = clone(EXACT).fit(X, y), clone(BOOSTED).fit(X, y)
    plotting.ResidualLeverageDisplay.from_estimator(linear, X, y)
    plotting.RetrainingDisplay.from_estimator(linear, X, y, n_rows=3)
    images = np.tile(X, 2).reshape(-1, 2, 2)
    for model in (linear, trees):
        shown = plotting.MemoryMapDisplay.from_estimator(model, X, y, criterion="residual")
        wrong = model.predict_proba(X)[np.arange(60), (y == "no").astype(int)]
        np.testing.assert_allclose(shown.scores, wrong)
        plotting.ExplanationDisplay.from_estimator(model, X, y, query=query)
        plotting.ImageGridDisplay.from_estimator(model, X, y, images=images, criterion="lambda")
    with pytest.raises(ValueError, match="HistGradientBoostingClassifier has none"):
        plotting.RetrainingDisplay.from_estimator(trees, X, y)
    plt.close("all")


def test_trees_explain_a_row_of_a_frame_and_keep_their_predictions():
    X, y = mixed_frame()
    model = clone(BOOSTED).fit(X, y)
    before, ours = pickle.dumps(model), from_fitted(model, X, y)
    assert pickle.dumps(model) == before
    np.testing.assert_array_equal(ours.predict_proba(X), model.predict_proba(X))
    effects = pd.Series(ours.influence(X[7:8])[0], X.index)
    for estimator, query in ((model, X.iloc[7]), (ours, X[7:8]), (BOOSTED, X[7:8])):
        table = explain_prediction(estimator, X, y, query=query, k=2)
        np.testing.assert_allclose(table["effect"], effects[table.index])
        assert table.index[0] == effects.idxmax()
    stored = pickle.dumps(ours)
    assert b"families.trees" not in stored
    model.fit(X[:50], y[:50])
    X["age"] = X["age"][::-1].to_numpy()
    for each in (ours, pickle.loads(stored)):
        np.testing.assert_allclose(each.influence(mixed_frame()[0][7:8])[0], effects)
    for question in (ours.loo_predict, ours.diagnostics):
        with pytest.raises(ValueError, match=r"has none.*LocalDatamodel"):
            question()


def test_texts_and_samplers_lead_back_to_the_users_rows():
    texts = [f"{a} {b} card" for a in ("lost", "new", "stolen", "old") for b in "xyzuvw"]
    y = np.array(["lost" in each or "stolen x" in each for each in texts])
    steps = TfidfVectorizer(token_pattern=r"\w+"), RandomUnderSampler(random_state=0)
    theirs, ours = (
        explain_prediction(make_sampling_pipeline(*steps, model), texts, y, query="lost x", k=1)
        for model in (EXACT, MemorableLogistic())
    )
    pd.testing.assert_frame_equal(theirs, ours)


@pytest.mark.parametrize(
    ("kind", "model"),
    [("real", Lasso(0.1)), ("classes", KNeighborsClassifier()), ("binary", LinearSVC())],
)
def test_damage_to_any_estimator_is_that_of_refitting_it(kind, model):
    X, y, _, _ = problem(kind)
    (X, X_test), (y, y_test) = np.split(X, 2), np.split(y, 2)
    table = memory_damage(model, X, y, X_test=X_test, y_test=y_test, **FEW)
    assert "leverage" not in set(table["criterion"])
    sampler = MemorableSampler(model, 0.3, criterion="residual", action="drop")
    true = clone(model).fit(*sampler.fit_resample(X, y)).score(X_test, y_test)
    most = table.query("criterion == 'residual' and order == 'most' and fraction > 0")
    assert most["score"].item() == pytest.approx(true)
    if kind == "real":
        np.testing.assert_allclose(sampler.scores_, abs(y - sampler.estimator_.predict(X)))


def test_a_fitted_models_sample_weights_reach_damage():
    X, y, w, _ = problem("real")
    asked = {"X_test": X, "y_test": y, "sample_weight": w, **FEW}
    theirs = memory_damage(Ridge().fit(X, y, w), X, y, **asked)
    pd.testing.assert_frame_equal(theirs, memory_damage(MemorableRidge(), X, y, **asked))


def test_a_model_that_reproduces_its_rows_says_that_residuals_rank_nothing():
    X, y, _, _ = problem("real")
    y[4] += 20
    model = from_fitted(ExtraTreesRegressor(10, random_state=0).fit(X, y), X, y)
    with pytest.warns(UnreliableScoresWarning, match="ranks nothing"):
        model.memorability("residual")
    assert model.most_memorable(1, "loo_loss") == [4]


def test_a_job_that_cannot_serve_a_model_says_which_ones_it_can():
    X, y, _, _ = problem("classes")
    neighbours, codes = KNeighborsClassifier(), OutputCodeClassifier(LinearSVC())
    scored = {"X_test": X, "y_test": y, **FEW}
    cases = {
        "linear models.*skorch nets. ": lambda: find_flip_set(BOOSTED, X, y, coefficient=0),
        r"\['residual', 'lambda'\]": lambda: MemorableSampler(neighbours).fit(X, y),
        "scores of your own": lambda: memory_damage(codes, X, y, **scored),
        "Pass X and y": lambda: explain_prediction(clone(EXACT).fit(X, y), query=X[0]),
    }
    for message, job in cases.items():
        with pytest.raises(ValueError, match=message):
            job()
    assert len(memory_damage(codes, X, y, criteria={"own": X[:, 0]}, **scored)) == 6
