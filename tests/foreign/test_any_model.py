"""Models with no formula, whose effects come from a few refits."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.stats import spearmanr
from sklearn import ensemble, metrics
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin, clone, is_classifier
from sklearn.compose import make_column_transformer
from sklearn.dummy import DummyRegressor
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import ElasticNet, HuberRegressor, Lasso, LogisticRegression, Ridge
from sklearn.multiclass import OneVsRestClassifier
from sklearn.naive_bayes import GaussianNB, MultinomialNB
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.svm import SVC, SVR, LinearSVC

import memorable as mm
from memorable.surrogate.encoding import Encoder
from tests.families import with_l1

pytestmark = pytest.mark.filterwarnings("ignore:Additivity is poor")
N = 200
RNG = np.random.default_rng(0)
ROWS = RNG.normal(size=(N + 30, 4))
SIGNAL = np.c_[np.sin(ROWS[:, 0]) + ROWS[:, 1], ROWS[:, 2] - ROWS[:, 0]]
VALUES = SIGNAL + RNG.normal(0, 0.6, SIGNAL.shape)
X, QUERIES = ROWS[:N], ROWS[N:]
TARGETS = {
    "real": VALUES[:, 0],
    "targets": VALUES * [1, 1000],
    "binary": (VALUES[:, 0] > 0).astype(int),
    "classes": np.c_[VALUES, np.zeros(len(VALUES))].argmax(1),
    "labels": (VALUES > 0).astype(int),
}
MASKS = RNG.random((30, N)) < 0.5


class OnlyPredicts(ClassifierMixin, BaseEstimator):
    def fit(self, X, y):
        self.model_, self.classes_ = KNeighborsClassifier(3).fit(X, y), np.unique(y)
        return self

    def predict(self, X):
        return self.model_.predict(X)


def output(model, queries, y):
    """What ``influence`` measures, or something that rises with it: ``(queries, outputs)``."""
    if not is_classifier(model):
        return model.predict(queries).reshape(len(y), -1)
    if y.ndim == 2:
        p = model.predict_proba(queries)
        return np.stack([each[:, 1] for each in p], 1) if isinstance(p, list) else p
    if hasattr(model, "predict_proba"):
        return model.predict_proba(queries)[np.arange(len(y)), y, None]
    if hasattr(model, "decision_function"):
        return ((2 * y - 1) * model.decision_function(queries))[:, None]
    return (model.predict(queries) == y)[:, None]


def lds(effects, model, rows, y, queries):
    """Against plain refits on fresh halves."""
    part = (lambda mask: rows[mask]) if hasattr(rows, "shape") else (lambda m: np.array(rows)[m])
    real = np.array([output(clone(model).fit(part(m), y[:N][m]), queries, y[N:]) for m in MASKS])
    real, told = real.reshape(30, -1), np.tensordot(MASKS, effects, (1, 1)).reshape(30, -1)
    pairs = [(a, b) for a, b in zip(real.T, told.T, strict=True) if np.ptp(a * 1.0)]
    return np.mean([spearmanr(a, b)[0] if np.ptp(b) else 0 for a, b in pairs])


def both_ways(model, rows, y, queries):
    """The effects from ``from_fitted`` and from a datamodel; and the fidelity of the first."""
    ours = mm.from_fitted(clone(model).fit(rows, y[:N]), rows, y[:N], random_state=0)
    last, seen = (
        (ours[-1], ours[:-1].transform(queries)) if hasattr(ours, "steps") else (ours, queries)
    )
    assert last.method_ == "retraining"
    datamodel = mm.LocalDatamodel(model, n_subsets=16, n_validation=0, random_state=0)
    datamodel.fit(rows, y[:N], X_query=queries, y_query=y[N:])
    assert datamodel.weight_estimator_ == "guided"
    assert np.isfinite(datamodel.weights_se_).all()
    return last.influence(seen, y[N:]), datamodel.weights_, last.fidelity_


@pytest.mark.parametrize(
    ("model", "kind", "least"),
    [
        (HuberRegressor(), "real", 0.8),
        (SVR(), "real", 0.75),
        (KNeighborsRegressor(), "targets", 0.6),
        (SVC(), "binary", 0.65),
        (KNeighborsClassifier(9), "classes", 0.6),
        (GaussianNB(), "classes", 0.55),
        (OnlyPredicts(), "binary", 0.3),
        (KNeighborsClassifier(9), "labels", 0.6),
        (OneVsRestClassifier(LogisticRegression()), "labels", 0.75),
    ],
)
def test_sixteen_refits_predict_fresh_ones(model, kind, least):
    *found, fidelity = both_ways(model, X, TARGETS[kind], QUERIES)
    measured = [lds(each, model, X, TARGETS[kind], QUERIES) for each in found]
    assert min(measured) > least
    assert fidelity == pytest.approx(measured[0], abs=0.17 if least > 0.5 else 0.25)


def test_effects_are_in_real_units():
    model, y = KernelRidge(kernel="rbf", gamma=0.1), TARGETS["real"]
    effects, weights, _ = both_ways(model, X, y, QUERIES)
    whole = clone(model).fit(X, y[:N]).predict(QUERIES)
    without = [clone(model).fit(np.delete(X, i, 0), np.delete(y[:N], i)) for i in range(60)]
    real = np.array([whole - each.predict(QUERIES) for each in without]).T
    assert np.corrcoef(real.ravel(), effects[:, :60].ravel())[0, 1] > 0.85
    assert (real * effects[:, :60]).sum() / (effects[:, :60] ** 2).sum() == pytest.approx(
        1, abs=0.3
    )
    halves = np.array([clone(model).fit(X[m], y[:N][m]).predict(QUERIES) for m in MASKS])
    told = (MASKS - MASKS.mean(0)) @ weights.T
    assert (told * halves).sum() / (told**2).sum() == pytest.approx(1, abs=0.15)


def test_text_is_served_sparse_and_raw():
    y, rng = TARGETS["classes"], np.random.default_rng(1)
    texts = [" ".join(f"w{x}" for x in rng.integers(8 * k, 8 * k + 30, 8)) for k in y]
    pipeline = make_pipeline(TfidfVectorizer(), MultinomialNB())
    for model in (pipeline, ensemble.VotingClassifier([("only", pipeline)], voting="soft")):
        for each in both_ways(model, texts[:N], y, texts[N:])[:2]:
            assert lds(each, model, texts[:N], y, texts[N:]) > 0.65


def test_a_table_with_categories_and_empty_cells_needs_no_encoding():
    y = TARGETS["real"]
    frame = pd.DataFrame(ROWS * [1, 1e6, 1, 1], columns=list("abcd"), index=np.arange(N + 30)[::-1])
    frame["b"] = frame.b.mask(np.arange(N + 30) % 9 == 0)
    frame["a"] = pd.cut(frame.a, [-9, -0.5, 0.5, 9], labels=["low", "middle", "high"])
    model = ensemble.HistGradientBoostingRegressor(
        loss="absolute_error", max_iter=15, min_samples_leaf=8
    )
    for each in both_ways(model, frame[:N], y, frame[N:])[:2]:
        assert lds(each, model, frame[:N], y, frame[N:]) > 0.4


def test_rows_are_encoded_alike_whatever_holds_them():
    plain = Encoder(X)(QUERIES)
    for form in (
        pd.DataFrame,
        lambda x: x.tolist(),
        lambda x: 1e30 * x + 1e33,
        lambda x: x.astype(object),
    ):
        assert_allclose(Encoder(form(X))(form(QUERIES)), plain, atol=1e-5)
    assert sparse.issparse(Encoder(sparse.coo_array(X))(sparse.csc_matrix(QUERIES)))
    dated = pd.DataFrame(
        {"day": pd.to_datetime(["2020-01-01", None, "2020-01-03"]), "n": pd.array([1, 2, None])}
    )
    assert abs(Encoder(dated)(dated)[[0, 2], 0]).min() > 0.5


def counted(model):
    class Counted(type(model)):
        fits = 0

        def fit(self, X, y):
            Counted.fits += 1
            return super().fit(X, y)

    return Counted(**model.get_params())


def test_new_queries_need_no_training_and_do_not_depend_on_each_other():
    model, y = counted(SVR()), TARGETS["real"][:N]
    ours = mm.from_fitted(model.fit(X, y), X, y, n_subsets=8, random_state=0)
    assert model.fits == 1 + 1 + 8 + 6  # the user's, its repeat, the halves and the check
    effects = ours.influence(QUERIES)
    assert_allclose(ours.influence(QUERIES[3:4]), effects[3:4], atol=1e-5)
    assert_array_equal(ours.most_influential(QUERIES, 1)[0][:, 0], abs(effects).argmax(1))
    fall = ours.predict(QUERIES) - ours.predict_without(QUERIES, [3, 5])
    assert_allclose(fall, effects[:, [3, 5]].sum(1), atol=1e-5)
    groups = np.arange(N) % 20
    assert_allclose(ours.influence(QUERIES, groups=groups), effects @ np.eye(20)[groups], atol=1e-5)
    assert model.fits == 16
    assert_allclose(
        ours.predict_without(QUERIES, np.arange(50)), SVR().fit(X[50:], y[50:]).predict(QUERIES)
    )


def test_a_saved_result_gives_the_same_effects():
    y = TARGETS["binary"][:N]
    ours = mm.from_fitted(SVC().fit(X, y), X, y, n_subsets=8)
    loaded = pickle.loads(pickle.dumps(ours))
    assert_allclose(loaded.influence(QUERIES), ours.influence(QUERIES), atol=1e-5)
    assert loaded.fidelity_ == ours.fidelity_


def test_a_formula_says_that_nothing_was_retrained():
    y = TARGETS["real"][:N]
    for model in (Ridge(), ensemble.ExtraTreesRegressor(3)):
        ours = mm.from_fitted(model.fit(X, y), X, y)
        assert ours.method_ == "formula"
        assert np.isnan(ours.fidelity_)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(
    ("model", "kind", "error"),
    [
        (Lasso(0.15, tol=1e-12), "real", 1e-6),
        (ElasticNet(0.2, tol=1e-12), "targets", 0.01),
        (LogisticRegression(C=0.1, **with_l1(1), solver="liblinear", tol=1e-8), "binary", 0.03),
        (LinearSVC(C=0.1, tol=1e-10, class_weight={0: 2}), "binary", 1e-3),
        (LinearSVC(C=0.1, tol=1e-10, intercept_scaling=3), "classes", 0.05),
    ],
)
def test_on_an_active_set_one_fit_gives_what_refits_do(model, kind, error, weighted):
    y, weight = TARGETS[kind][:N], 1.0 + weighted * (np.arange(N) % 3)
    ours = mm.from_fitted(clone(model).fit(X, y, weight), X, y, weight)
    assert ours.method_ == "formula"
    effects, errors = ours.influence(QUERIES, output="latent"), []
    method = "decision_function" if is_classifier(model) else "predict"
    for row in range(30):
        without = clone(model).fit(*(np.delete(each, row, 0) for each in (X, y, weight)))
        real = getattr(ours, method)(QUERIES) - getattr(without, method)(QUERIES)
        errors.append(np.linalg.norm(effects[:, row] - real) / (np.linalg.norm(real) + 1e-4))
    assert np.median(errors) < error  # for a few rows the active set changes


def test_a_sparse_model_of_other_rows_has_no_formula():
    y = TARGETS["real"][:N]
    with pytest.warns(mm.UnreliableScoresWarning, match="does not give this model"):
        assert mm.from_fitted(Lasso(0.05).fit(X, -y), X, y).method_ == "retraining"


def test_rows_of_weight_zero_have_no_effect():
    y, weight = TARGETS["real"][:N], np.arange(N) % 3
    effects = mm.from_fitted(SVR().fit(X, y, weight), X, y, weight).influence(QUERIES)
    sizes = [abs(effects[:, weight == each]).mean() for each in range(3)]
    assert 0 == sizes[0] < sizes[1] < sizes[2]


def test_the_jobs_find_a_planted_row_and_say_how():
    y, y_test = TARGETS["real"][:N].copy(), TARGETS["real"][N:]
    worst = np.linalg.norm(X - QUERIES[0], axis=1).argmin()
    y[worst] += 15
    model = make_pipeline(StandardScaler(), KNeighborsRegressor()).fit(X, y)
    harmful = mm.metric_influence(model, X, y, X_test=QUERIES, y_test=y_test, metric="r2")
    assert harmful.row.iloc[0] == worst
    assert harmful.effect.iloc[0] < 0
    table = mm.explain_prediction(model, X, y, query=QUERIES[:3], k=1)
    assert table["query"].tolist() == [0, 0, 1, 1, 2, 2]
    assert table.row.iloc[0] == worst
    assert table.attrs["method"] == harmful.attrs["method"] == "retraining"
    assert table.attrs["fidelity"] > 0.5


@pytest.mark.parametrize(
    "model",
    [
        SVC(),
        KNeighborsClassifier(4),
        OnlyPredicts(),
        ensemble.RandomForestClassifier(10, random_state=0),
    ],
)
def test_a_flip_set_flips_a_real_refit(model):
    y = TARGETS["binary"][:N]
    query = QUERIES[[abs(SIGNAL[N:, 0]).argmin()]]
    flip = mm.find_flip_set(clone(model).fit(X, y), X, y, query=query, max_rows=40, n_repeats=1)
    assert flip.found
    without = clone(model).fit(np.delete(X, flip.rows, 0), np.delete(y, flip.rows))
    assert flip.before != flip.after == without.predict(query)[0]


@pytest.mark.parametrize(
    ("name", "kind", "least"),
    [("roc_auc", "binary", 0.8), ("neg_log_loss", "classes", 0.97), ("r2", "real", 0.97)],
)
def test_effects_on_a_scorer_are_those_of_refits(name, kind, least):
    rng = np.random.default_rng(2)
    rows = rng.normal(size=(2060, 3))
    noisy = rows + rng.normal(size=rows.shape)
    y = {"binary": noisy[:, 0] > 0.8, "classes": noisy.argmax(1), "real": noisy[:, 0]}[kind]
    model, scorer = (
        Ridge() if kind == "real" else LogisticRegression(tol=1e-8),
        metrics.get_scorer(name),
    )
    test, weight = (rows[60:], y[60:]), 1 + np.arange(2000) % 3
    table = mm.metric_influence(
        model,
        rows[:60],
        y[:60],
        X_test=test[0],
        y_test=test[1],
        metric=name,
        sample_weight_test=weight,
    )
    scores = [
        scorer(clone(model).fit(rows[:60][kept], y[:60][kept]), *test, sample_weight=weight)
        for kept in ~np.eye(61, 60, -1, dtype=bool)
    ]
    real, told = scores[0] - np.array(scores[1:]), table.effect.sort_index().to_numpy()
    assert np.corrcoef(real, told)[0, 1] > least
    assert real @ told / (told @ told) == pytest.approx(1, abs=0.25)


@pytest.mark.parametrize("kind", ["real", "classes"])
@pytest.mark.parametrize("family", ["RandomForest", "HistGradientBoosting"])
def test_trees_sum_their_effects_over_the_test_rows_in_one_pass(family, kind):
    y = TARGETS[kind]
    model = getattr(ensemble, family + ("Regressor" if kind == "real" else "Classifier"))
    ours = mm.from_fitted(model(min_samples_leaf=10).fit(X, y[:N]), X, y[:N])
    each = ours.influence(QUERIES, y[N:], output="loss").mean(0)
    together = mm.metric_influence(ours, X_test=QUERIES, y_test=y[N:]).effect.sort_index()
    assert np.corrcoef(each, together)[0, 1] > 0.9
    assert each @ together / (together @ together) == pytest.approx(1, abs=0.2)


class Noise(RegressorMixin, BaseEstimator):
    def __init__(self, random_state=0):
        self.random_state = random_state

    def fit(self, X, y):
        self.coef_ = np.random.default_rng(self.random_state).normal(size=(X.shape[1], 40))
        return self

    def predict(self, X):
        return np.sin(X @ self.coef_).sum(1)


def test_effects_that_are_no_better_than_chance_warn():
    y = TARGETS["real"][:N]
    with pytest.warns(mm.UnreliableScoresWarning, match="no better than chance"):
        mm.from_fitted(Noise().fit(X, y), X, y, random_state=0)


def test_a_model_that_no_row_moves_has_no_effects():
    y = TARGETS["real"][:N]
    ours = mm.from_fitted(DummyRegressor(strategy="constant", constant=1).fit(X, y), X, y)
    assert not ours.influence(QUERIES).any()


def test_subsets_that_fail_cost_only_themselves():
    y = TARGETS["real"][:N]
    with pytest.warns(mm.UnreliableScoresWarning, match="left out.*n_neighbors"):
        ours = mm.from_fitted(KNeighborsRegressor(91).fit(X, y), X, y, n_subsets=24, random_state=0)
    assert ours.fidelity_ > 0.4
    with pytest.raises(ValueError, match=r"n_neighbors.*inclusion_prob"):
        mm.from_fitted(KNeighborsRegressor(150).fit(X, y), X, y)


def test_the_only_row_of_a_class_stays_in_every_half():
    y = np.r_[2, TARGETS["binary"][1:N]]
    effects = mm.from_fitted(SVC().fit(X, y), X, y, random_state=0).influence(QUERIES)
    assert np.isfinite(effects).all()


def test_an_encoder_that_refuses_other_rows_leaves_a_datamodel_unguided():
    frame = pd.DataFrame({"x": X[:40, 0], "kind": [f"k{max(i, 20)}" for i in range(40)]})
    model = make_pipeline(
        make_column_transformer((OneHotEncoder(), ["kind"]), remainder="passthrough"), SVR()
    )
    datamodel = mm.LocalDatamodel(model, n_subsets=16, self_influence=False, random_state=0)
    assert np.isnan(datamodel.fit(frame, TARGETS["real"][:40], X_query=frame[:3]).prior_lds_)


def test_error_bars_cover_the_weights_of_a_long_run():
    data = {"X": X[:60], "y": TARGETS["real"][:60], "X_query": QUERIES}
    settings = {"n_validation": 0, "self_influence": False, "random_state": 0}
    short = mm.LocalDatamodel(SVR(), n_subsets=16, **settings).fit(**data)
    long = mm.LocalDatamodel(SVR(), n_subsets=800, weight_estimator="regression", **settings)
    z = (short.weights_ - long.fit(**data).weights_) / np.hypot(short.weights_se_, long.weights_se_)
    assert 0.9 < np.mean(abs(z) < 1.96) < 0.99


def test_a_resumed_run_has_the_same_guide_and_trains_nothing_again(tmp_path):
    data = {"X": X, "y": TARGETS["real"][:N], "X_query": QUERIES}
    settings = {"n_validation": 0, "random_state": 0}
    mm.LocalDatamodel(SVR(), n_subsets=10, checkpoint=tmp_path, **settings).fit(**data)
    resumed = mm.LocalDatamodel(SVR(), n_subsets=40, checkpoint=tmp_path, **settings).fit(**data)
    fresh = mm.LocalDatamodel(SVR(), n_subsets=40, **settings).fit(**data)
    assert resumed.n_fits_ == 1 + 30
    assert_allclose(resumed.weights_, fresh.weights_, atol=1e-5)
