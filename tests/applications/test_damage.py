import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import log_loss, roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from memorable import MemorableLogistic, MemorableRidge, memory_damage
from memorable.families.linear.trainer import LinearTrainer
from tests.applications.cases import blobs, each_classifier, each_regressor, gp, line, net

TEST = dict(zip(["X_test", "y_test"], line(seed=1), strict=True))


def points(table):
    return table[table.fraction > 0].set_index("order").score


def test_scores_equal_scikit_learns_refits_without_the_right_rows():
    X, y = line()
    weight = np.arange(80) % 4
    table = memory_damage(
        MemorableRidge(5), X, y, criteria="residual", fractions=0.25, sample_weight=weight, **TEST
    )
    size = abs(y - Ridge(5).fit(X, y, weight).predict(X))
    ranked = [row for row in np.argsort(size) if weight[row]]
    for order, kept in {"most": ranked[:-15], "least": ranked[15:]}.items():
        refit = Ridge(5).fit(X[kept], y[kept], weight[kept])
        assert points(table)[order] == pytest.approx(refit.score(*TEST.values()), abs=1e-10)
    full = Ridge(5).fit(X, y, weight).score(*TEST.values())
    np.testing.assert_allclose(table.score[table.fraction == 0], [full] * 7)
    assert set(table.n_removed) == {0, 15}
    assert points(table)["random"].nunique() == 5


@pytest.mark.parametrize("freeze", [True, False])
def test_freeze_decides_whether_the_transformers_are_refitted(freeze):
    X, y = line()
    pipe = make_pipeline(StandardScaler(), MemorableRidge(30))
    options = {"criteria": {"size": abs(X[:, 0])}, "orders": "most", "n_random": 0}
    table = memory_damage(pipe, X, y, fractions=0.5, freeze=freeze, **options, **TEST)
    kept = np.argsort(abs(X[:, 0]))[:40]
    scale = StandardScaler().fit(X if freeze else X[kept]).transform
    expected = Ridge(30).fit(scale(X[kept]), y[kept]).score(scale(TEST["X_test"]), TEST["y_test"])
    assert points(table)["most"] == pytest.approx(expected)


@pytest.mark.parametrize(
    "scoring", ["neg_log_loss", "roc_auc", None, lambda m, X, y: m.score(X, y)]
)
def test_per_class_removal_and_any_scorer_match_a_real_refit(scoring):
    (X, y), (X_test, y_test) = blobs(spread=2.5), blobs(spread=2.5, seed=1)
    X, y = X[(y == 0) | (np.arange(90) < 45)], y[(y == 0) | (np.arange(90) < 45)]
    model = MemorableLogistic().fit(X, y)
    options = {"criteria": "lambda", "fractions": 0.4, "per_class": True, "n_random": 0}
    table = memory_damage(model, X_test=X_test, y_test=y_test, scoring=scoring, **options)
    ranked = np.argsort(-model.lambda_)
    kept = np.concatenate([ranked[y[ranked] == c][round(0.4 * sum(y == c)) :] for c in (0, 1)])
    refit = LogisticRegression(solver="newton-cholesky", tol=1e-12).fit(X[kept], y[kept])
    p = refit.predict_proba(X_test)[:, 1]
    named = {"neg_log_loss": -log_loss(y_test, p), "roc_auc": roc_auc_score(y_test, p)}
    assert points(table)["most"] == pytest.approx(named.get(scoring, refit.score(X_test, y_test)))


def test_a_gp_is_scored_by_its_own_predictive_probabilities():
    X, y = blobs(3, spread=1.5, n_rows=45)
    model = gp().fit(X, y)
    options = {"criteria": "leverage", "fractions": 0.2, "n_random": 0, "orders": "most"}
    table = memory_damage(model, X_test=X, y_test=y, scoring="neg_log_loss", **options)
    kept = model.least_memorable(36, "leverage")
    refit = gp().set_params(**model.frozen_params()).fit(X[kept], y[kept])
    assert points(table)["most"] == pytest.approx(-log_loss(y, refit.predict_proba(X)), rel=1e-5)


@each_classifier
def test_losing_the_largest_residuals_rids_a_classifier_of_wrong_labels(model):
    (X, y), (X_test, y_test) = blobs(3, spread=0.6), blobs(3, spread=0.6, seed=1)
    y[:9] = (y[:9] + 1) % 3
    options = {"criteria": "residual", "fractions": 0.1, "n_random": 0, "random_state": 0}
    table = memory_damage(
        model, X, y, X_test=X_test, y_test=y_test, scoring="neg_log_loss", **options
    )
    assert points(table)["most"] > 0.7 * points(table)["least"]


@each_regressor
def test_a_gaussian_model_skips_lambda_and_is_rid_of_its_outliers(model):
    X, y = line()
    y[:8] += 5
    table = memory_damage(model, X, y, fractions=0.1, n_random=0, random_state=0, **TEST)
    assert set(table.criterion) == {"residual", "leverage"}
    scores = points(table[table.criterion == "residual"])
    assert scores["most"] > scores["least"] + 0.1


def test_repeats_of_a_network_differ_and_a_seed_reproduces_them():
    model = net(likelihood="gaussian").fit(*line())
    options = {"criteria": "leverage", "orders": "most", "fractions": 0.2, "n_repeats": 2, **TEST}
    first, second = (memory_damage(model, n_random=0, random_state=0, **options) for _ in "ab")
    pd.testing.assert_frame_equal(first, second)
    assert first.score.nunique() == 4


def test_workers_change_nothing():
    tables = [
        memory_damage(MemorableRidge(), *line(), n_jobs=n_jobs, random_state=0, **TEST)
        for n_jobs in (1, 2)
    ]
    pd.testing.assert_frame_equal(*tables)


def test_a_class_that_is_removed_is_never_predicted():
    X, y = blobs(3, spread=0.3)
    options = {"criteria": {"last": y}, "orders": "most", "n_random": 0, "fractions": [1 / 3, 0.9]}
    table = memory_damage(MemorableLogistic(), X, y, X_test=X, y_test=y, **options)
    np.testing.assert_allclose(table.score, [1, 2 / 3, 1 / 3])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"criteria": "size"}, "criteria"),
        ({"criteria": {"mine": [1, 2]}}, "shape"),
        ({"criteria": {"random": np.ones(80)}}, "baseline"),
        ({"criteria": [], "n_random": 0}, "nothing to measure"),
        ({"fractions": [1]}, "fractions"),
        ({"orders": "best"}, "orders"),
        ({"n_repeats": 0}, "n_repeats"),
        ({"per_class": True}, "classifier"),
        ({"scoring": "speed"}, "scoring"),
        ({"scoring": ["r2"]}, "one scorer"),
        ({"y_test": [1.0]}, "inconsistent"),
        ({"y_test": None}, "y_test"),
        ({"X_test": np.ones((80, 3))}, "features"),
        ({"freeze": False}, "unfitted"),
        ({"sample_weight": np.ones(80)}, "fitted already"),
    ],
)
def test_bad_input_is_named_before_any_retraining(options, cause, monkeypatch):
    model = MemorableRidge().fit(*line())
    monkeypatch.setattr(LinearTrainer, "train", None)
    with pytest.raises(ValueError, match=cause):
        memory_damage(model, *line(), **(TEST | options))
