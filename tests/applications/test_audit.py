"""The audit, against planted faults and real refits."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from imblearn.over_sampling import SMOTE
from imblearn.pipeline import make_pipeline as make_imbalanced
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn.base import clone
from sklearn.compose import TransformedTargetRegressor
from sklearn.datasets import load_digits
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression, PoissonRegressor, QuantileRegressor, Ridge
from sklearn.metrics import get_scorer, mean_poisson_deviance, roc_auc_score
from sklearn.model_selection import (
    FixedThresholdClassifier,
    LeaveOneGroupOut,
    TimeSeriesSplit,
    train_test_split,
)
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier

from memorable import MemorableLogistic, UnreliableScoresWarning, audit
from memorable.applications import neighbours
from tests.applications.cases import blobs, frame, line, nested

TREE = DecisionTreeClassifier(random_state=0)


def cloud(n_rows=600, width=8, flips=0.0, seed=0):
    rng = np.random.default_rng(seed)
    clean, wrong = rng.integers(0, 2, n_rows), rng.random(n_rows) < flips
    X = rng.normal(size=(n_rows, width))
    X[:, :2] += 3 * clean[:, None]
    return X, clean ^ wrong, wrong


def faulty():
    """Rows 590 to 592 copy rows 0 to 2, of which the last two only nearly; row 5 is far out."""
    X, y, _ = cloud()
    X[590:593], y[590:593] = X[:3] + np.c_[[0, 0.01, 0.01]], y[:3] ^ [0, 0, 1]
    X[5, 4] = 30
    return X, y


def test_each_planted_fault_is_found_and_nothing_else():
    (X, y), X_test = faulty(), cloud(50, seed=1)[0]
    X_test[[7, 9]] = X[[20, 21]] + [[0], [0.01]]
    report = audit(LogisticRegression(), X, y, X_test=X_test)
    repeats = report.rows.duplicate_of
    assert repeats[repeats >= 0].to_dict() == {590: 0, 591: 1, 592: 2}
    assert report.conflicts.tolist() == [592]
    assert np.flatnonzero(report.rows.outlier).tolist() == [5]
    assert report.leaks[["test_row", "row"]].values.tolist() == [[7, 20], [9, 21]]
    assert report.leaks.distance[0] == 0 < report.leaks.distance[1] < 0.1
    assert "2 of 50 test rows" in repr(report)


@pytest.mark.parametrize("width", [2, 8])
def test_clean_data_needs_nothing(width):
    X, y, _ = cloud(width=width)
    report = audit(LogisticRegression(), X, y)
    assert "Nothing needs doing." in repr(report)
    assert report.keep.all()
    np.testing.assert_array_equal(report.labels, y)
    assert (report.rows.duplicate_of == -1).all()
    assert not report.rows.outlier.any()
    assert report.leaks.empty


def test_the_recommended_cleaning_gains_on_fresh_rows():
    X, y = load_digits(n_class=5, return_X_y=True)
    X, X_test, y, y_test = train_test_split(X / 16, y, train_size=500, random_state=0)
    y[::3] = np.random.default_rng(0).permutation(y[::3])
    model = LogisticRegression(C=30, solver="newton-cg")
    report = audit(model, X, y, cv=3)
    best = report.curve[report.curve.recommended].squeeze()
    assert best.n_rows == (~report.keep | (report.labels != y)).sum()
    before = clone(model).fit(X, y).score(X_test, y_test)
    after = clone(model).fit(X[report.keep], report.labels[report.keep]).score(X_test, y_test)
    assert after > before + 0.02
    assert after - before == pytest.approx(best.gain, abs=3 * best.standard_error)


def test_a_gain_on_test_rows_and_its_error_are_those_of_a_real_refit():
    (X, y, _), (X_test, y_test, _) = cloud(flips=0.2), cloud(900, seed=1)
    X_test[:100], y_test[:100] = X[:100], y[:100]  # which would reward a model that memorises
    report = audit(TREE, X, y, X_test=X_test, y_test=y_test)
    best = report.curve[report.curve.recommended].squeeze()
    before, after = (
        clone(TREE).fit(*rows).predict(X_test[100:]) == y_test[100:]
        for rows in ((X, y), (X[report.keep], report.labels[report.keep]))
    )
    gains = 1.0 * after - before
    assert (report.score, best.gain) == pytest.approx((before.mean(), gains.mean()))
    assert best.standard_error == pytest.approx(gains.std() / len(gains) ** 0.5, rel=0.3)


class Spy(LogisticRegression):
    """Records the rows of each fit and of each prediction, by their first column."""

    log = None

    def fit(self, X, y):
        self.seen_ = set(X[:, 0])
        return super().fit(X, y)

    def predict_proba(self, X):
        Spy.log.append(("judged", self.seen_, set(X[:, 0])))
        return super().predict_proba(X)


@pytest.mark.parametrize("grouped", [False, True])
def test_the_rows_that_score_a_cleaning_take_no_part_in_choosing_it(grouped, monkeypatch):
    X, y, _ = cloud(150, flips=0.1)
    groups = np.arange(150) // 5 if grouped else np.arange(150)
    group_of = dict(zip(X[:, 0], groups, strict=True))
    monkeypatch.setattr(Spy, "log", [])

    def scoring(model, X, y):
        Spy.log.append(("scored", model.seen_, set(X[:, 0])))
        return np.mean(model.predict(X) == y)

    audit(Spy(), X, y, scoring=scoring, groups=groups if grouped else None, cv=3)
    used, n_scored = set(), 0
    for (kind, seen, asked), before in zip(Spy.log[3:], Spy.log[2:], strict=False):
        if kind == "judged":
            used = (used if before[0] == "judged" and n_scored else set()) | seen | asked
        else:
            assert not {group_of[x] for x in asked} & {group_of[x] for x in used | seen}
            n_scored += 1
    assert n_scored > 20


@pytest.mark.parametrize("with_test", [False, True])
def test_effects_follow_refits_without_each_row(with_test):
    (X, y), (X_test, y_test) = line(200), line(2000, seed=1)
    y += 0.5  # so that the effects on the test rows are more than noise
    y[:10] += 3
    test = {"X_test": X_test, "y_test": y_test} if with_test else {}
    effects = audit(Ridge(), X, y, **test).rows.effect
    if not with_test:
        assert abs(effects[:10]).mean() > 5 * abs(effects[10:]).mean()
        return

    def error(rows):
        return np.mean((Ridge().fit(X[rows], y[rows]).predict(X_test) - y_test) ** 2)

    expected = [error(slice(None)) - error(np.arange(200) != row) for row in range(20)]
    np.testing.assert_allclose(effects[:20], expected, rtol=0.1, atol=2e-4)


@pytest.mark.parametrize("scoring", ["neg_log_loss", "roc_auc"])
def test_effects_are_on_the_score_that_was_asked_for(scoring):
    rng = np.random.default_rng(0)
    y = (rng.random(20_150) < 0.25).astype(int)
    X = rng.normal(size=(len(y), 6)) + 0.6 * y[:, None]
    (X, X_test), (y, y_test) = np.split(X, [150]), np.split(y, [150])
    report = audit(LogisticRegression(), X, y, X_test=X_test, y_test=y_test, scoring=scoring)

    def score(rows):
        return get_scorer(scoring)(LogisticRegression().fit(X[rows], y[rows]), X_test, y_test)

    lost = np.array([score(np.arange(150) != row) for row in range(60)]) - score(slice(None))
    assert np.linalg.norm(report.rows.effect[:60] - lost) < 0.5 * np.linalg.norm(lost)


@pytest.mark.filterwarnings("ignore:These effects predict fresh refits of DecisionTree")
@pytest.mark.parametrize(
    "model",
    [
        DecisionTreeClassifier(class_weight="balanced", random_state=0),
        FixedThresholdClassifier(LogisticRegression(), threshold=0.4),
    ],
)
def test_a_score_that_moves_in_steps_still_finds_the_harmful_rows(model):
    X, y, wrong = cloud(400, width=2, flips=0.15)
    report = audit(model, X, y)
    assert report.scoring == "balanced_accuracy"
    assert roc_auc_score(wrong, report.rows.effect) > 0.8


def test_balanced_effects_count_each_class_equally():
    X, y, _ = cloud(3200, width=2, flips=0.1)
    rows = np.flatnonzero((y == 0) | (np.arange(3200) % 4 == 0))
    (X, X_test), (y, y_test) = np.split(X[rows], [150]), np.split(y[rows], [150])
    test = {"X_test": X_test, "y_test": y_test, "scoring": "balanced_accuracy"}
    effects = audit(LogisticRegression(), X, y, **test).rows.effect[:40]

    def error(rows):
        chances = LogisticRegression(tol=1e-9).fit(X[rows], y[rows]).predict_proba(X_test)
        return np.mean([chances[y_test == label, 1 - label].mean() for label in (0, 1)])

    added = error(slice(None)) - np.array([error(np.arange(150) != row) for row in range(40)])
    assert np.linalg.norm(effects - added) < 0.2 * np.linalg.norm(added)


def test_a_scorer_that_takes_no_weights_is_given_none():
    (X, y), (X_test, y_test) = line(200), line(300, seed=1)
    report = audit(Ridge(), X, y, X_test=X_test, y_test=y_test, scoring="neg_max_error")
    assert report.score == pytest.approx(-abs(Ridge().fit(X, y).predict(X_test) - y_test).max())
    assert np.isfinite(report.rows.effect).all()


def test_a_poisson_models_effects_are_on_its_own_loss():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(2200, 3))
    y = rng.poisson(np.exp(1 + X[:, 0])).astype(float)
    (X, X_test), (y, y_test) = np.split(X, [200]), np.split(y, [200])
    model = PoissonRegressor(alpha=0.1, tol=1e-9)
    effects = audit(model, X, y, X_test=X_test, y_test=y_test).rows.effect

    def loss(rows):
        return mean_poisson_deviance(y_test, model.fit(X[rows], y[rows]).predict(X_test)) / 2

    added = loss(slice(None)) - np.array([loss(np.arange(200) != row) for row in range(40)])
    assert np.linalg.norm(effects[:40] - added) < 0.2 * np.linalg.norm(added)


def test_a_weak_slice_is_named_and_none_is_made_up():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"a": rng.normal(size=1500), "colour": rng.choice(list("rgbk"), 1500)})
    y = X.a + 0.3 * rng.normal(size=1500)
    assert audit(nested(Ridge()), X, y, cv=2).slices.empty
    y += (X.colour == "g") * rng.normal(size=1500)
    found = audit(nested(Ridge()), X, y, cv=2).slices.squeeze()
    assert (found.rule, found["size"]) == ("colour is g", (X.colour == "g").sum())
    assert -found.score == pytest.approx(abs(y - X.a)[X.colour == "g"].mean(), rel=0.15)


@pytest.mark.parametrize(
    "hold",
    [
        lambda X: X * np.geomspace(1e-4, 1e4, 8) + 3,
        lambda X: X.tolist(),
        lambda X: pd.DataFrame(X, index=np.arange(600)[::-1]),
        lambda X: pd.DataFrame(X).add_prefix("x").assign(id=range(600)),
        lambda X: pl.DataFrame(X),
        sparse.csr_matrix,
    ],
    ids=["units", "lists", "index", "a column of IDs", "polars", "sparse"],
)
def test_how_the_rows_are_held_changes_no_finding(hold):
    X, y = faulty()
    X, model = (
        hold(X),
        make_pipeline(StandardScaler(with_mean=not sparse.issparse(hold(X))), Ridge()),
    )
    rows = audit(model, X, y, cv=2).rows
    assert rows.duplicate_of[rows.duplicate_of >= 0].tolist() == [0, 1, 2]
    assert np.flatnonzero(rows.outlier).tolist() == [5]
    assert rows.index.tolist() == list(
        getattr(X, "index", range(600)) if hasattr(X, "iloc") else range(600)
    )


def test_texts_have_near_duplicates_and_outliers():
    rng = np.random.default_rng(0)
    topics = [[f"{topic}{word}" for word in range(30)] for topic in "ab"]
    y = np.arange(200) % 2
    texts = [" ".join(rng.choice(topics[label], 14)) for label in y]
    texts[100], texts[102], texts[7] = (
        texts[0].upper() + "!",
        texts[2] + " a1",
        "wholly other words",
    )
    rows = audit(make_pipeline(TfidfVectorizer(), LogisticRegression()), texts, y, cv=2).rows
    assert rows.duplicate_of[rows.duplicate_of >= 0].to_dict() == {100: 0, 102: 2}
    assert np.flatnonzero(rows.outlier).tolist() == [7]


def test_a_fitted_pipeline_and_its_data_are_left_as_they_were():
    X, y = frame()
    model = nested(MemorableLogistic()).fit(X, y)
    before = pickle.dumps((model, X, y)), np.random.get_state()[1].tolist()  # noqa: NPY002
    report = audit(model, X, y, cv=3)
    assert (pickle.dumps((model, X, y)), np.random.get_state()[1].tolist()) == before  # noqa: NPY002
    assert report.rows.index.equals(X.index)
    again = pickle.loads(pickle.dumps(audit(clone(model), X, y, cv=3)))
    pd.testing.assert_frame_equal(again.rows, report.rows)
    assert again.to_html() == report.to_html()


@pytest.mark.parametrize(
    ("model", "scoring"),
    [
        (QuantileRegressor(quantile=0.9, alpha=0), "d2_pinball"),
        (PoissonRegressor(alpha=0), "d2_tweedie"),
        (TransformedTargetRegressor(Ridge(), func=np.log1p, inverse_func=np.expm1), "r2"),
    ],
)
@pytest.mark.filterwarnings("ignore:These effects predict fresh refits of QuantileRegressor")
def test_the_honest_tail_of_a_skewed_target_is_kept(model, scoring):
    X, _ = line(200)
    y = np.random.default_rng(1).poisson(np.exp(1 + 0.7 * X[:, 0]))
    report = audit(model, X, y, cv=2)
    assert (report.scoring, report.keep.all()) == (scoring, True)
    np.testing.assert_array_equal(report.labels, y)


def test_a_time_series_keeps_its_first_rows_unjudged():
    X, y = line(200)
    y[150] += 5
    report = audit(Ridge(), X, y, cv=TimeSeriesSplit(3))
    assert report.rows.probability.isna().sum() == 50
    assert report.rows.probability.idxmax() == 150
    assert "50 rows not judged" in repr(report)


@pytest.mark.parametrize("groups", [np.arange(30), np.arange(30) % 3], ids=["rows", "sites"])
def test_folds_of_one_row_or_one_group_still_give_errors(groups):
    X, y = line(30)
    y[3] += 9
    curve = audit(Ridge(), X, y, groups=groups, cv=LeaveOneGroupOut(), scoring="r2").curve
    assert len(curve) > 0
    assert np.isfinite(curve[["gain", "standard_error"]]).all(axis=None)


def test_rows_of_weight_zero_neither_train_nor_score():
    X, y = line(200)
    y[100:] = 50
    report = audit(Ridge(), X, y, params={"sample_weight": np.arange(200) < 100}, cv=3)
    assert report.score > 0.85
    assert report.rows.effect.isna().tolist() == [False] * 100 + [True] * 100


def test_a_model_whose_rows_cannot_be_traced_gets_all_but_the_effects():
    X, y = blobs(spread=0.6)
    y[:20] = np.where(np.arange(20) == 3, 1 - y[:20], y[:20])
    with pytest.warns(UnreliableScoresWarning, match="effects are NaN.*SMOTE"):
        report = audit(make_imbalanced(SMOTE(), LogisticRegression(class_weight="balanced")), X, y)
    assert (report.rows.probability.idxmax(), report.scoring) == (3, "balanced_accuracy")
    assert "not measured" in repr(report)


def test_bad_input_is_named():
    (X, y), (table, labels) = blobs(), frame()
    for cause, given, options in [
        ("classifier or a regressor", (StandardScaler(), X, y), {}),
        ("precomputed", (SVC(kernel="precomputed"), X @ X.T, y), {}),
        ("pass X and y", (TREE, X), {}),
        ("inconsistent numbers", (TREE, X[1:], y), {}),
        ("X_test must have", (TREE, X, y), {"y_test": y}),
        ("X_test has no rows", (TREE, X, y), {"X_test": X[:0]}),
        ("X_test has rows of shape", (TREE, X, y), {"X_test": X[:, :1]}),
        ("X_test has columns", (nested(TREE), table, labels), {"X_test": table.add_prefix("x")}),
        ("none that y has", (TREE, X, y), {"X_test": X, "y_test": labels}),
        ("one scorer", (TREE, X, y), {"scoring": ["accuracy"]}),
        ("scoring", (TREE, X, y), {"scoring": "best"}),
        ("cv must be", (TREE, X, y), {"cv": 1}),
    ]:
        with pytest.raises(ValueError, match=cause):
            audit(*given, **options)


@pytest.mark.parametrize("hold", [np.asarray, sparse.csr_array])
def test_the_search_by_cells_finds_nearly_all_the_true_neighbours(hold, monkeypatch):
    monkeypatch.setattr(neighbours, "_EXACT", 500)
    monkeypatch.setattr(neighbours, "_CELL", 20)
    X = load_digits().data
    distances, found = neighbours.nearest(hold(X), hold(X[:300]), 5)
    exact = cdist(X[:300], X)
    np.testing.assert_allclose(distances, np.take_along_axis(exact, found, 1), atol=1e-5)
    assert np.isclose(distances, np.sort(exact)[:, :5], atol=1e-5).mean() > 0.98
