"""Sound data on which the audit could be fooled into a finding, or into harmful advice."""

import numpy as np
import pandas as pd
import pytest
from imblearn.over_sampling import SMOTE
from imblearn.pipeline import make_pipeline as make_imbalanced
from scipy import sparse
from sklearn.compose import make_column_transformer
from sklearn.datasets import make_blobs, make_classification
from sklearn.linear_model import LogisticRegression, Ridge, SGDClassifier
from sklearn.model_selection import FixedThresholdClassifier, GridSearchCV, GroupKFold
from sklearn.pipeline import make_pipeline
from sklearn.tree import DecisionTreeClassifier
from sklearn.utils.class_weight import compute_sample_weight

from memorable import audit
from memorable.applications.findings.slices import weak_slices
from tests.applications.cases import blobs, line


@pytest.mark.filterwarnings("ignore:The rows' effects are NaN")
@pytest.mark.parametrize("how", ["sampler", "weights", "threshold"])
def test_a_rebalanced_model_is_not_told_to_drop_its_rare_class(how):
    X, y = make_classification(3000, 10, weights=[0.9], class_sep=0.6, flip_y=0, random_state=1)
    (X, X_test), (y, y_test) = np.split(X, [2000]), np.split(y, [2000])
    model = {
        "sampler": make_imbalanced(SMOTE(random_state=0), LogisticRegression()),
        "threshold": FixedThresholdClassifier(LogisticRegression(), threshold=0.1),
    }.get(how, LogisticRegression())
    params = {"sample_weight": compute_sample_weight("balanced", y)} if how == "weights" else None
    report = audit(model, X, y, X_test=X_test, y_test=y_test, params=params)
    assert report.scoring == "balanced_accuracy"
    assert not report.curve.recommended.any()


def test_the_luck_of_training_is_not_taken_for_a_gain():
    X, y = make_classification(3600, 10, class_sep=0.8, flip_y=0, random_state=0)
    (X, X_test), (y, y_test) = np.split(X, [600]), np.split(y, [600])
    curve = audit(SGDClassifier(), X, y, X_test=X_test, y_test=y_test).curve
    scores = [SGDClassifier(random_state=at).fit(X, y).score(X_test, y_test) for at in range(40)]
    assert not curve.recommended.any()
    assert 0.5 < curve.standard_error.median() / np.std(scores) < 2


def repeats_and_leaks(model, X, y, n_train):
    report = audit(model, X[:n_train], y[:n_train], X_test=X[n_train:])
    return (report.rows.duplicate_of >= 0).sum() + len(report.leaks)


def test_a_day_that_alone_tells_the_rows_apart_is_not_an_id():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"day": np.arange(500), "offer": rng.integers(0, 2, 500)})
    assert repeats_and_leaks(Ridge(), X, 2.0 * X.day + rng.normal(size=500), 350) == 0


def test_an_id_hides_no_copies_however_many():
    X = pd.DataFrame(line(200)[0]).add_prefix("x")
    X = pd.concat([X, X[:100]], ignore_index=True).assign(id=np.arange(300))
    assert repeats_and_leaks(Ridge(), X, X.x0, 200) == 100


@pytest.mark.filterwarnings("ignore:The least populated", "ignore:y_pred contains classes")
@pytest.mark.filterwarnings("ignore:No row in the other folds", "ignore:These effects predict")
def test_one_tiny_class_does_not_block_a_sure_gain():
    X, y = make_blobs(400, 4, centers=3, cluster_std=2, random_state=0)
    y[:100], y[-2:] = np.random.default_rng(0).integers(0, 3, 100), 3
    tree = DecisionTreeClassifier(class_weight="balanced", random_state=0)
    assert audit(tree, X, y).curve.recommended.any()


@pytest.mark.parametrize("class_weight", [None, "balanced"])
def test_a_model_of_a_rare_class_is_not_said_to_guess(class_weight):
    X, y = np.random.default_rng(0).normal(size=(1000, 3)), np.arange(1000) < 15
    X[y, 0] += 2.2 if class_weight else 1
    assert "guessing" not in repr(audit(LogisticRegression(class_weight=class_weight), X, y))


def test_rows_that_share_a_rare_category_are_not_duplicates():
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(1500, 2))).add_prefix("x")
    X["shop"] = rng.integers(0, 200, 1500).astype(str)
    model = make_pipeline(make_column_transformer(("passthrough", ["x0", "x1"])), Ridge())
    assert repeats_and_leaks(model, X, X.x0 + rng.normal(size=1500), 1200) <= 3


def test_wide_sparse_rows_that_differ_in_size_are_not_copies():
    rng = np.random.default_rng(0)
    amounts, columns = rng.uniform(1, 100, 1500), rng.integers(0, 600, 1500)
    X = sparse.csr_array((amounts, (np.arange(1500), columns)))
    X = sparse.vstack([X, X[[5]]], "csr")
    amounts = np.r_[amounts, amounts[5]]
    leaks = audit(Ridge(), X[:1200], amounts[:1200], X_test=X[1200:]).leaks
    np.testing.assert_allclose(amounts[1200 + leaks.test_row], amounts[leaks.row], rtol=0.02)
    assert leaks[leaks.distance == 0].test_row.tolist() == [300]


def test_the_luck_of_a_few_groups_is_not_a_weak_slice():
    rng, groups = np.random.default_rng(0), np.repeat(np.arange(40), 25)
    halves, found = (np.arange(500), np.arange(500, 1000)), 0
    for _ in range(100):
        errors = abs(rng.normal(size=40)[groups] + 0.2 * rng.normal(size=1000))
        found += (
            len(weak_slices(rng.normal(size=(40, 4))[groups], None, errors, halves, groups)) > 0
        )
    assert found <= 5


@pytest.mark.filterwarnings("ignore:The least populated", "ignore:Only one class")
@pytest.mark.parametrize("scoring", ["roc_auc", "neg_log_loss"])
def test_folds_that_lack_a_class_leave_the_score_to_the_others(scoring):
    X, y = line(300)[0], np.arange(300) < 4
    report = audit(LogisticRegression(), X, y, scoring=scoring)
    assert np.isfinite([report.score, *report.curve.gain]).all()


@pytest.mark.filterwarnings("ignore:R.2 score is not well-defined")
def test_a_score_that_is_undefined_is_not_a_clean_bill():
    report = audit(Ridge(), *line(5))
    assert np.isnan(report.score)
    assert "could not be scored" in repr(report)
    assert "could not be scored" in report.to_html()


def test_a_model_that_only_guesses_gives_no_clean_bill():
    X, y = blobs(3)
    y = pd.Series(y).sample(frac=1, random_state=0)
    with pytest.warns(UserWarning, match="y has the index of X in another order"):
        report = audit(LogisticRegression(), pd.DataFrame(X), y)
    assert "no better than guessing" in repr(report)


def test_the_groups_reach_a_search_that_needs_them():
    (X, y), groups = line(), np.arange(80) // 4
    search = GridSearchCV(Ridge(), {"alpha": [1e-3]}, cv=GroupKFold(2))
    expected = audit(Ridge(1e-3), X, y, groups=groups).score
    assert audit(search, X, y, groups=groups).score == pytest.approx(expected)


@pytest.mark.parametrize(("dtype", "kind"), [("Int64", "i"), ("boolean", "b")])
def test_nullable_labels_keep_their_kind(dtype, kind):
    X, y = blobs()
    assert audit(LogisticRegression(), X, pd.Series(y).astype(dtype)).labels.dtype.kind == kind
