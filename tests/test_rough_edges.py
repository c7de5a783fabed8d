"""Ordinary inputs and estimators that sit at the edge of what scikit-learn itself takes."""

import pickle
import warnings

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.ensemble import StackingClassifier
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.feature_selection import RFECV
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import Lasso, LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV, KFold, PredefinedSplit
from sklearn.naive_bayes import GaussianNB, MultinomialNB
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, TargetEncoder
from sklearn.svm import SVC

from memorable import (
    LocalDatamodel,
    MemorableRidge,
    audit,
    explain_prediction,
    find_flip_set,
    find_label_issues,
    from_fitted,
    memory_damage,
    metric_influence,
)
from memorable.estimators.refit import refit

pytestmark = pytest.mark.filterwarnings("ignore::memorable.exceptions.UnreliableScoresWarning")

RNG = np.random.default_rng(0)
X = RNG.normal(size=(80, 3))
TARGET = X @ [1, -1, 0.5] + 0.5 * RNG.normal(size=80)
Y = (TARGET > 0).astype(int)
LABELS = np.array(["no", "yes"], dtype=object)[Y]
TOKENS = [[*["aa", "bb", "cc"][: 1 + row % 3], LABELS[row - row % 2]] for row in range(80)]
TEXTS = np.array([" ".join(each) for each in TOKENS], dtype=object)
SPLITS = list(KFold(3).split(X))


def datamodel(estimator, n_subsets=8, **settings):
    return LocalDatamodel(estimator, n_subsets=n_subsets, random_state=0, verbose=False, **settings)


JOBS = {
    "from_fitted": lambda m, X, y: from_fitted(m, X, y)[-1].fidelity_,
    "explain": lambda m, X, y: explain_prediction(m, X, y, query=X[:2]).effect,
    "flip": lambda m, X, y: find_flip_set(m, X, y, query=X[:1], max_rows=3).n_refits,
    "metric": lambda m, X, y: metric_influence(m, X, y, X_test=X[:20], y_test=y[:20]).effect,
    "labels": lambda m, X, y: find_label_issues(m, X, y).select_dtypes("number"),
    "audit": lambda m, X, y: str(audit(m, X, y)),
    "damage": lambda m, X, y: (
        memory_damage(m, X, y, X_test=X[:20], y_test=y[:20], fractions=[0.2]).score
    ),
    "datamodel": lambda m, X, y: datamodel(m).fit(X, y, X_query=X[:3], y_query=y[:3]).weights_,
}


@pytest.mark.parametrize("job", JOBS)
def test_arrow_columns_give_what_numpy_arrays_give(job):
    pytest.importorskip("pyarrow")
    model = make_pipeline(CountVectorizer(), MultinomialNB()).fit(TEXTS, LABELS)
    texts, labels = (pd.array(each, dtype="string[pyarrow]") for each in (TEXTS, LABELS))
    assert_array_equal(JOBS[job](model, texts, labels), JOBS[job](model, TEXTS, LABELS))


@pytest.mark.parametrize("job", JOBS)
def test_jobs_leave_the_global_generator_alone(job):
    model = make_pipeline(CountVectorizer(), MultinomialNB()).fit(TEXTS, LABELS)
    before = pickle.dumps(np.random.get_state())  # noqa: NPY002
    JOBS[job](model, TEXTS, LABELS)
    assert pickle.dumps(np.random.get_state()) == before  # noqa: NPY002


@pytest.mark.parametrize("job", ["explain", "datamodel"])
def test_token_lists_of_unequal_length_give_what_their_texts_give(job):
    of_tokens = make_pipeline(CountVectorizer(analyzer=list), MultinomialNB()).fit(TOKENS, LABELS)
    of_texts = make_pipeline(CountVectorizer(), MultinomialNB()).fit(TEXTS, LABELS)
    assert_allclose(JOBS[job](of_tokens, TOKENS, LABELS), JOBS[job](of_texts, TEXTS, LABELS))


def test_both_remedies_for_a_rare_category_are_named_and_work():
    table = pd.DataFrame({"a": X[:, 0], "c": [*"pqr", *"xy" * 38, "x"]})

    def fit(encoder, **settings):
        step = make_column_transformer((encoder, ["c"]), remainder="passthrough")
        model = datamodel(make_pipeline(step, SVC()), **settings)
        return model.fit(table, Y, X_query=table[-5:], y_query=Y[-5:])

    with pytest.raises(ValueError, match=r'handle_unknown="ignore".*self_influence=False'):
        fit(OneHotEncoder())
    assert np.isfinite(fit(OneHotEncoder(), self_influence=False).weights_).all()
    assert np.isfinite(fit(OneHotEncoder(handle_unknown="ignore")).self_influence_).all()


def test_a_refit_sets_no_deprecated_seed():
    with warnings.catch_warnings():
        warnings.simplefilter("error", FutureWarning)
        refit(make_pipeline(TargetEncoder(), Ridge()), np.arange(80)[:, None] % 5, TARGET, seed=1)


@pytest.mark.parametrize(
    ("form", "offset"), [(np.asarray, 1.7e9), (sparse.csr_matrix, 30.0)], ids=["dense", "sparse"]
)
def test_lasso_effects_match_refits_when_a_column_is_far_from_zero(form, offset):
    near = X * [10, 1, 1]
    near[::3, 2] = near[1::3, 2] = 0
    far, lasso = form(near + np.array([offset, 0, 0])), Lasso(0.01, tol=1e-12, max_iter=10**5)
    table = explain_prediction(clone(lasso).fit(far, TARGET), far, TARGET, query=far[:2], k=80)
    full = clone(lasso).fit(near, TARGET).predict(near[:2])
    others = ~np.eye(80, dtype=bool)
    left_out = np.array([clone(lasso).fit(near[k], TARGET[k]).predict(near[:2]) for k in others])
    assert table.attrs["method"] == "formula"
    assert_allclose(table.effect, (full - left_out)[table.row, table["query"]], atol=1e-6)


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (CalibratedClassifierCV(SVC(), cv=SPLITS), "fixed splits"),
        (CalibratedClassifierCV(SVC(), cv=PredefinedSplit(np.arange(80) % 3)), "fixed splits"),
        (StackingClassifier([("a", GaussianNB().fit(X, Y))], cv="prefit"), "cv='prefit'"),
    ],
)
def test_a_cv_that_needs_all_the_rows_is_refused_with_the_cause(model, cause):
    model.fit(X, Y)
    for job in ("from_fitted", "datamodel"):
        with pytest.raises(ValueError, match=f"^{type(model).__name__} cannot be .*{cause}"):
            JOBS[job](model, X, Y)


@pytest.mark.filterwarnings("ignore:.*is a FrozenEstimator")
def test_such_a_cv_is_taken_where_it_is_not_run_again():
    search = GridSearchCV(LogisticRegression(), {"C": [1.0]}, cv=SPLITS).fit(X, Y)
    assert_array_equal(from_fitted(search, X, Y).predict(X), search.predict(X))
    datamodel(make_pipeline(RFECV(Ridge(), cv=SPLITS), MemorableRidge())).fit(X, TARGET)
    held = [("a", FrozenEstimator(GaussianNB().fit(X, Y)))]
    datamodel(StackingClassifier(held, cv="prefit")).fit(X, Y)


def test_weights_scale_with_targets_whose_squares_overflow_single_precision():
    small, large = (
        datamodel(KNeighborsRegressor(3), 32).fit(X, TARGET * scale, X_query=X[:5] + 0.1)
        for scale in (1.0, 2.0**70)
    )
    assert_allclose(large.weights_ / 2.0**70, small.weights_, atol=1e-9)
    assert_allclose(large.weights_se_ / 2.0**70, small.weights_se_, atol=1e-9)
