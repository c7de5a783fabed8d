"""The chance that a label or target is wrong, against planted truth; and the folds behind it."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse, stats
from scipy.special import softmax
from sklearn.datasets import load_digits, load_iris
from sklearn.ensemble import (
    GradientBoostingClassifier,
    HistGradientBoostingClassifier,
    HistGradientBoostingRegressor,
)
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge
from sklearn.model_selection import (
    GroupKFold,
    KFold,
    RepeatedKFold,
    TimeSeriesSplit,
    cross_val_predict,
)
from sklearn.neighbors import KNeighborsClassifier
from xgboost import XGBClassifier

from memorable import MemorableLogistic, find_label_issues
from memorable.copies import first_copies
from tests.applications.cases import blobs, line


def in_order(*args, **options):
    return find_label_issues(*args, **options).sort_values("row")


def overlapping(n_rows, gap, share=0.5, flips=0.0, seed=0):
    rng = np.random.default_rng(seed)
    clean, wrong = (rng.random(n_rows) < share).astype(int), rng.random(n_rows) < flips
    return rng.normal(size=(n_rows, 4)) + gap * clean[:, None], clean ^ wrong, wrong


@pytest.mark.parametrize(
    "model", [LogisticRegression(), HistGradientBoostingClassifier(max_iter=40, max_depth=2)]
)
def test_rows_are_wrong_about_as_often_as_their_chance_says(model):
    X, y, wrong = overlapping(6000, 1.3, share=0.3, flips=0.1)
    table = in_order(model, X, y)
    assert table.probability.sum() == pytest.approx(wrong.sum(), rel=0.2)
    for low, high in [(0, 0.1), (0.1, 0.5), (0.5, 0.9), (0.9, 1)]:
        among = table.probability.between(low, high).to_numpy()
        assert wrong[among].mean() == pytest.approx(table.probability[among].mean(), abs=0.1)
    np.testing.assert_array_equal(table.verdict == "probably wrong", table.probability > 0.5)
    possibly = table[table.verdict == "possibly wrong"]
    assert table.attrs["threshold"] < possibly.score.min() <= possibly.score.max() <= 0


def test_the_chances_of_several_classes_are_those_of_bayes_rule():
    rng = np.random.default_rng(0)
    logits, confusion = rng.normal(0, 4, (20_000, 3)), [[0.8, 0.2, 0], [0, 0.95, 0.05], [0, 0, 1]]
    joint = softmax(logits, 1)[:, :, None] * confusion
    y = (rng.random((len(joint), 1)) > joint.sum(1).cumsum(1)).sum(1)
    joint = joint[np.arange(len(y)), :, y]
    expected = 1 - joint[np.arange(len(y)), y] / joint.sum(1)
    table = in_order(y=y, pred_probs=softmax(0.3 * logits + [1, 0, 0], 1))
    assert abs(table.probability - expected).quantile(0.99) < 0.1


@pytest.mark.parametrize("class_weight", [None, "balanced"])
def test_a_clean_minority_that_overlaps_is_not_probably_wrong(class_weight):
    X, y, _ = overlapping(3000, 0.5, share=0.2)
    table = in_order(LogisticRegression(class_weight=class_weight), X, y)
    assert (table.verdict == "probably wrong").groupby(y).mean().max() < 0.01


def flipped_iris(share, seed):
    (X, clean), rng = load_iris(return_X_y=True), np.random.default_rng(seed)
    wrong = rng.permutation(150) < share * 150
    return X, (clean + wrong * rng.integers(1, 3, 150)) % 3, wrong


def test_a_fifth_of_few_labels_wrong_is_not_taken_for_overlap():
    cases = [flipped_iris(0.2, seed) for seed in range(4)]
    chances = np.array([in_order(KNeighborsClassifier(15), X, y).probability for X, y, _ in cases])
    wrong = np.array([case[2] for case in cases])
    assert chances.sum() == pytest.approx(wrong.sum(), rel=1 / 3)
    assert wrong[chances > 0.5].mean() > 0.8
    assert (chances > 0.5)[wrong].mean() > 0.6


@pytest.mark.parametrize(
    "model", [GradientBoostingClassifier(n_estimators=10), XGBClassifier(n_estimators=10, n_jobs=1)]
)
def test_few_rows_find_a_wrong_label_and_are_never_sure_of_the_models_own_blunders(model):
    X, y, _ = flipped_iris(0, 0)
    y[7] = 2
    chances = in_order(model, X, y).probability
    assert chances[7] > 0.5
    assert chances.drop(7).max() < 0.95


def test_the_chances_of_few_rows_move_little_when_the_predictions_do():
    X, y, _ = flipped_iris(0.05, 0)
    logits = np.log(cross_val_predict(LogisticRegression(C=0.1), X, y, method="predict_proba"))
    jitter = np.random.default_rng(0).normal(0, 0.1, logits.shape)
    path = [in_order(y=y, pred_probs=softmax(logits + at * jitter, 1)) for at in np.arange(11) / 10]
    assert abs(np.diff([table.probability for table in path], axis=0)).max() < 0.1


def test_the_chances_of_targets_are_those_of_the_planted_mixture():
    X, y = line(4000)
    rng, mean = np.random.default_rng(1), X @ [1.0, -0.5]
    wrong = rng.random(len(y)) < 0.1
    y = np.where(wrong, mean + rng.normal(0, 4, len(y)), y)
    wide, narrow = 0.1 * stats.norm.pdf(y, mean, 4), 0.9 * stats.norm.pdf(y, mean, 0.3)
    table = in_order(LinearRegression(), X, y)
    assert abs(table.probability - wide / (wide + narrow)).quantile(0.95) < 0.15
    assert wrong[table.verdict == "probably wrong"].mean() > 0.9
    assert table.probability.sum() == pytest.approx(wrong.sum(), rel=0.3)


def test_a_heavy_tail_of_honest_errors_is_only_possibly_wrong():
    X, _ = line(5000)
    table = in_order(Ridge(), X, X[:, 0] + np.random.default_rng(1).standard_t(3, 5000))
    counts = table.verdict.value_counts()
    assert counts["possibly wrong"] > 5 * counts.get("probably wrong", 0) + 30


@pytest.mark.parametrize("quantile", [0.1, 0.9])
def test_a_quantile_model_finds_wrong_targets_on_both_sides(quantile):
    X, y = line(1000)
    y[:20] += 2.2 * np.resize([1, -1], 20)
    model = HistGradientBoostingRegressor(loss="quantile", quantile=quantile, max_depth=2)
    found = in_order(model.set_params(max_iter=60, learning_rate=0.3), X, y).probability > 0.5
    assert min(found[0:20:2].mean(), found[1:20:2].mean()) >= 0.7
    assert found[20:].mean() < 0.01


@pytest.mark.parametrize("cv", [None, GroupKFold(3)])
def test_groups_and_weights_reach_the_folds(cv):
    (X, y), groups, weight = line(), np.arange(80) // 4, 1.0 + np.arange(80) % 3
    X = pd.DataFrame(X, index=np.arange(80) + 500)
    backwards = pd.Series(groups, X.index)[::-1]
    table = in_order(Ridge(), X, y, cv=cv, groups=backwards, sample_weight=weight)
    options = {"groups": groups, "params": {"sample_weight": weight}}
    expected = cross_val_predict(Ridge(), X, y, cv=cv or GroupKFold(), **options)
    np.testing.assert_allclose(table.suggested_label, expected)


def test_weights_go_by_position_as_they_did_in_fit_and_another_order_is_pointed_out():
    X, y = line()
    X = pd.DataFrame(X, index=np.arange(80)[::-1])
    weight = pd.Series(1.0 + np.arange(80) % 3)
    expected = in_order(Ridge(), X, y, sample_weight=weight.to_numpy()).score
    for given in {"sample_weight": weight}, {"params": {"sample_weight": weight}}:
        with pytest.warns(UserWarning, match="sample_weight has the index of X in another order"):
            np.testing.assert_allclose(in_order(Ridge(), X, y, **given).score, expected)


def test_wrong_labels_that_outnumber_a_rare_class_are_found():
    X, y, wrong = overlapping(10_000, 1.2, share=0.01, flips=0.05)
    chances = in_order(LogisticRegression(), X, y).probability
    assert chances.sum() == pytest.approx(wrong.sum(), rel=0.2)
    assert wrong[chances > 0.5].mean() > 0.9


def test_a_weak_model_does_not_take_a_middle_class_for_noise():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(5000, 3))
    clean = np.digitize(1.5 * np.tanh(X[:, 0]) + 1.4 * rng.normal(size=5000), [-0.7, 0.9])
    wrong = rng.random(5000) < 0.1
    table = in_order(LogisticRegression(), X, (clean + wrong * rng.integers(1, 3, 5000)) % 3)
    assert (table.probability[~wrong] > 0.5).mean() < 0.005


def test_a_time_series_is_judged_by_its_past_alone():
    X, y = line(120)
    y[[3, 100]] += 5
    table = in_order(Ridge(), X, y, cv=TimeSeriesSplit(3))
    assert (table.verdict[:30] == "not judged").all()
    assert table[:30][["score", "probability"]].isna().all(axis=None)
    np.testing.assert_allclose(
        table.suggested_label[90:], Ridge().fit(X[:90], y[:90]).predict(X[90:])
    )
    assert table.row[table.verdict == "probably wrong"].tolist() == [100]


def test_a_row_that_is_held_out_twice_gets_the_mean_prediction():
    (X, y), splits = (
        line(),
        list(RepeatedKFold(n_splits=2, n_repeats=2, random_state=0).split(range(80))),
    )
    each = [cross_val_predict(Ridge(), X, y, cv=cv) for cv in (splits[:2], splits[2:])]
    np.testing.assert_allclose(in_order(Ridge(), X, y, cv=splits).suggested_label, np.mean(each, 0))


@pytest.mark.parametrize("model", [KNeighborsClassifier(9), MemorableLogistic(C=100)])
def test_copies_do_not_vouch_for_a_wrong_label(model):
    X, y = blobs(spread=0.6)
    X, wrong = np.c_[X, 0.5 * np.eye(90)], np.arange(90) < 3
    rows = np.r_[np.arange(90), np.repeat(range(3), 3)]
    X, y, wrong = X[rows], (y ^ wrong)[rows], wrong[rows]
    assert wrong[find_label_issues(model, X, y).row[:12]].all()
    parted = in_order(model, X, y, cv=KFold(shuffle=True, random_state=0))
    assert parted.score[wrong].mean() < in_order(model, X, y).score[wrong].mean()


@pytest.mark.parametrize(
    "hold",
    [
        lambda X: X,
        lambda X: X.tolist(),
        sparse.csr_matrix,
        lambda X: pd.DataFrame(X, index=np.arange(len(X))[::-1]),
        lambda X: pd.DataFrame({"cell": X.tolist()}),
        lambda X: [str(row) for row in X.tolist()],
        lambda X: [{"pixels": row} for row in X],
        lambda X: X.reshape(-1, 8, 8),
    ],
)
def test_copies_are_found_whatever_holds_the_rows(hold):
    rows = np.array([0, 1, 0, 2, 1, 0, 3])
    assert first_copies(hold(load_digits().data[rows])).tolist() == [0, 1, 0, 3, 1, 0, 6]
