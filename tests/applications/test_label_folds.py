"""``find_label_issues`` for models with no formula, and from probabilities alone."""

import pickle

import numpy as np
import pandas as pd
import pytest
from imblearn.over_sampling import SMOTE
from imblearn.pipeline import make_pipeline as make_imbalanced
from scipy import sparse
from scipy.stats import norm
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.cluster import KMeans
from sklearn.ensemble import (
    HistGradientBoostingClassifier,
    HistGradientBoostingRegressor,
    RandomForestClassifier,
    RandomForestRegressor,
)
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression, RidgeClassifier
from sklearn.model_selection import (
    GridSearchCV,
    GroupKFold,
    KFold,
    StratifiedKFold,
    cross_val_predict,
)
from sklearn.multiclass import OutputCodeClassifier
from sklearn.naive_bayes import GaussianNB, MultinomialNB
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier

from memorable import MemorableLogistic, UnreliableScoresWarning, find_label_issues, from_fitted
from tests.applications.cases import blobs, frame, line, nested
from tests.families import with_l1

NAMES = np.array(["c", "a", "b"])
L1 = with_l1(1)
BOOSTED = HistGradientBoostingClassifier(max_iter=10, min_samples_leaf=10)


def wrong(table):
    return sorted(table.row[table.verdict == "probably wrong"])


def listed(table):
    return sorted(table.row[table.verdict.isin(["probably wrong", "possibly wrong"])])


def flipped(n_classes=3):
    """Rows sorted by class, which only shuffled folds can serve, with two wrong labels."""
    X, clean = blobs(n_classes, spread=0.6)
    centres = np.array([X[clean == each].mean(0) for each in range(n_classes)])
    X, clean = X[np.lexsort((np.linalg.norm(X - centres[clean], axis=1), clean))], np.sort(clean)
    y = clean.copy()
    y[[4, 61]] = (y[[4, 61]] + 1) % n_classes
    return X, NAMES[y], NAMES[clean]


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize(
    "model",
    [
        BOOSTED,
        KNeighborsClassifier(),
        SVC(kernel="linear", class_weight={"a": 1, "c": 2}),
        SVC(kernel="linear", decision_function_shape="ovo"),
        OutputCodeClassifier(GaussianNB(), code_size=6, random_state=0),
    ],
    ids=["boosting", "zero probabilities", "decision values", "pairwise values", "labels only"],
)
def test_any_classifier_gives_our_table(model, n_classes):
    X, y, clean = flipped(n_classes)
    table, ours = find_label_issues(model, X, y), find_label_issues(MemorableLogistic(), X, y)
    assert listed(table) == wrong(ours) == [4, 61]  # bare votes cannot make a row probably wrong
    assert table.suggested_label[[4, 61]].tolist() == clean[[4, 61]].tolist()
    assert table.columns.tolist() == ours.columns.tolist()
    assert table[["residual", "leverage", "loo_unreliable"]].isna().all(axis=None)


@pytest.mark.parametrize("n_targets", [1, 2])
def test_a_regressors_scores_are_its_cross_validated_errors_on_a_robust_scale(n_targets):
    X, y = line()
    y[9] += 5
    y, cv = np.c_[y, 1e6 * line(seed=1)[1]][:, :n_targets].squeeze(), KFold(4)
    table = find_label_issues(KNeighborsRegressor(), X, y, cv=cv)
    errors = abs(y - cross_val_predict(KNeighborsRegressor(), X, y, cv=cv)).reshape(len(y), -1)
    expected = (errors * norm.ppf(0.75) / np.median(errors, axis=0)).max(1)
    np.testing.assert_allclose(table.sort_index().score, expected)
    assert table.row.iloc[0] == 9


def test_folds_equal_their_probabilities_under_the_frames_index():
    (X, y), model = frame(), nested(GaussianNB())
    splits = list(GroupKFold(3).split(X, groups=np.arange(len(y)) // 6))
    p = cross_val_predict(model, X, y, cv=splits, method="predict_proba")
    table = find_label_issues(model, X, y, cv=splits)
    pd.testing.assert_frame_equal(table, find_label_issues(y=y, pred_probs=p))
    assert table.given_label.tolist() == y[table.index].tolist()
    shuffled = pd.DataFrame(p, y.index, ["no", "yes"]).iloc[::-1, ::-1]
    other = find_label_issues(y=y, pred_probs=shuffled)
    pd.testing.assert_frame_equal(table.sort_index(), other.sort_index(), atol=1e-4)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda model, X, y: model.fit(X, y),
        lambda model, X, y: FrozenEstimator(model.fit(X, y)),
        lambda model, X, y: make_pipeline("passthrough", FrozenEstimator(model.fit(X, y))),
        lambda model, X, y: GridSearchCV(model, {}, cv=2).fit(X, y),
    ],
    ids=["fitted", "frozen", "frozen step", "search"],
)
def test_a_fitted_model_is_refitted_the_same_each_time_and_left_as_it_was(wrap):
    X, y, _ = flipped()
    model = wrap(RandomForestClassifier(3), X, y)
    before = pickle.dumps(model)
    table = find_label_issues(model, X, y, cv=3)
    assert pickle.dumps(model) == before
    pd.testing.assert_frame_equal(table, find_label_issues(RandomForestClassifier(3), X, y, cv=3))


def test_texts_and_precomputed_kernels_are_split_by_row():
    texts, y = ["good film", "good book", "bad film", "bad play"] * 10, [1, 1, 0, 0] * 10
    y[5] = 0
    assert wrong(
        find_label_issues(make_pipeline(CountVectorizer(), MultinomialNB()), texts, y)
    ) == [5]
    X, y, _ = flipped()
    assert listed(find_label_issues(SVC(kernel="precomputed"), X @ X.T, y)) == [4, 61]


@pytest.mark.filterwarnings("ignore:The least populated class")
def test_the_only_row_of_a_class_has_no_score():
    X, y, _ = flipped()
    y[0] = "A"
    with pytest.warns(UnreliableScoresWarning, match=r"row \[0\]"):
        table = find_label_issues(KNeighborsClassifier(), X, y)
    assert wrong(table) == [4, 61]
    assert np.isnan(table.score[0])
    assert table.suggested_label[0] == "A"


def test_a_class_with_no_rows_may_have_a_column_and_equal_probabilities_accuse_no_row():
    y = np.arange(40) % 2 * 2
    p = 0.05 + 0.85 * np.eye(3)[y]
    p[3] = [0.05, 0.9, 0.05]
    table = find_label_issues(y=y, pred_probs=p)
    assert table.row.iloc[0] == 3
    assert wrong(find_label_issues(y=y, pred_probs=np.full((40, 2), 0.5))) == []


def test_bad_input_is_named():
    (X, y), tree = blobs(), DecisionTreeClassifier()
    p, frozen = np.eye(2)[y], FrozenEstimator(GaussianNB().fit(X, y))
    for cause, given, options in [
        ("pass X and y", (tree, X), {}),
        ("classifier or a regressor", (KMeans(), X, y), {}),
        ("classifier or a regressor", (StandardScaler(), X, y), {}),
        ("classifier or a regressor", (None, X, y), {}),
        ("FrozenEstimator", (CalibratedClassifierCV(frozen), X, y), {}),
        ("inconsistent numbers", (tree, X[1:], y), {}),
        ("one class", (tree, X, 0 * y), {}),
        ("1d array", (tree, X, p), {}),
        ("y is missing", (tree, X, [None, *NAMES[y[1:]]]), {}),
        ("cv must be", (tree, X, y), {"cv": 1}),
        ("must not train on", (tree, X, y), {"cv": [(np.arange(60), np.arange(59, 90))]}),
        ("positions among", (tree, X, y), {"cv": [(np.arange(60), np.arange(60, 91))]}),
        ("one split or more", (tree, X, y), {"cv": []}),
        ("two groups", (tree, X, y), {"groups": 0 * y}),
        ("one label for each", (tree, X, y), {"groups": y[1:]}),
        ("negative", (tree, X, y), {"sample_weight": y - 1}),
        ("no groups", (None, None, y), {"pred_probs": p, "groups": y}),
        ("needs y", (), {"pred_probs": p}),
        ("89 rows", (None, None, y), {"pred_probs": p[1:]}),
        ("89 rows", (None, X[1:], y), {"pred_probs": p}),
        ("sum to 1", (None, None, y), {"pred_probs": 3 * p - 1}),
        ("NaN", (None, None, y), {"pred_probs": p * np.nan}),
        ("4 columns for 2", (None, None, NAMES[y]), {"pred_probs": np.c_[p, p] / 2}),
        ("indexes", (None, None, pd.Series(y)), {"pred_probs": pd.DataFrame(p, range(1, 91))}),
    ]:
        with pytest.raises(ValueError, match=cause):
            find_label_issues(*given, **options)


@pytest.mark.parametrize("fitted", [False, True])
@pytest.mark.parametrize(
    ("model", "by_formula"),
    [
        (LogisticRegression(), True),
        (RidgeClassifier(), True),
        (GridSearchCV(make_pipeline(StandardScaler(), LogisticRegression()), {}, cv=2), True),
        (LogisticRegression(solver="saga", tol=0.01, **L1), False),
        (BOOSTED, False),
        (make_imbalanced(SMOTE(), LogisticRegression()), False),
        (GridSearchCV(Pipeline([("last", RidgeClassifier())]), {"last": [BOOSTED]}, cv=2), False),
    ],
    ids=["logistic", "ridge", "search", "l1", "boosting", "sampler", "a search that swaps"],
)
def test_a_model_goes_by_its_formula_if_it_has_one_and_else_by_folds(model, by_formula, fitted):
    X, y, _ = flipped()
    table = find_label_issues(clone(model).fit(X, y) if fitted else model, X, y)
    assert sorted(table.row[:2]) == wrong(table) == [4, 61]
    assert table.leverage.notna().all() == by_formula


def test_trees_from_from_fitted_bring_their_rows_and_weights():
    X, y, _ = flipped()
    X = pd.DataFrame(X, index=np.arange(90)[::-1])
    model = from_fitted(clone(BOOSTED).fit(X, y), X, y)
    pd.testing.assert_frame_equal(find_label_issues(model), find_label_issues(BOOSTED, X, y))
    (X, y), forest = line(), RandomForestRegressor(5, random_state=0)
    weight, cv = 1.0 + 8 * (np.arange(80) % 2), KFold(4)
    table = find_label_issues(from_fitted(clone(forest).fit(X, y, weight), X, y, weight), cv=cv)
    predicted = cross_val_predict(forest, X, y, cv=cv, params={"sample_weight": weight})
    errors = np.sqrt(weight) * abs(y - predicted)
    np.testing.assert_allclose(
        table.sort_index().score, errors * norm.ppf(0.75) / np.median(errors)
    )


@pytest.mark.parametrize("loss", ["poisson", "gamma"])
def test_trees_of_counts_or_costs_are_judged_by_their_own_noise(loss):
    rng = np.random.default_rng(0)
    X = rng.integers(0, 4, (600, 1))
    mean = 3 * 4.0 ** X[:, 0]
    y = rng.poisson(mean) * 1.0 if loss == "poisson" else rng.gamma(20, mean / 20)
    row = int(X.argmin())
    y[row] = 20  # an error that is within the noise of the large ones
    model = HistGradientBoostingRegressor(loss=loss, max_iter=50, learning_rate=0.15)
    table = find_label_issues(model, X, y, cv=3)
    assert wrong(table[:1]) == [row]
    assert len(wrong(table)) <= 2


def test_wide_sparse_rows_take_folds_unless_the_formula_is_asked_for():
    rng = np.random.default_rng(0)
    X = sparse.random(1100, 3000, 0.004, "csr", random_state=0)
    y, model = (X @ rng.normal(size=3000) > 0).astype(int), LogisticRegression()
    folds = StratifiedKFold(5, shuffle=True, random_state=0)
    held_out = cross_val_predict(model, X, y, cv=folds, method="predict_proba")
    assert find_label_issues(model, X, y).equals(find_label_issues(y=y, pred_probs=held_out))
    assert find_label_issues(from_fitted(model.fit(X, y), X, y)).leverage.notna().all()
    assert find_label_issues(LogisticRegression(), X[:, :200], y).leverage.notna().all()
