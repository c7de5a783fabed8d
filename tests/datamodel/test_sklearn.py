"""Life among scikit-learn's tools, and bad input."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import config_context
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.exceptions import NotFittedError
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV, cross_validate
from sklearn.naive_bayes import MultinomialNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.svm import SVC
from sklearn.utils.estimator_checks import parametrize_with_checks
from sklearn.utils.validation import check_is_fitted

from memorable import LocalDatamodel, MemorableLogistic, MemorableRidge
from memorable.families.linear.trainer import LinearTrainer
from tests.datamodel.helpers import classification, few_subsets, fitted, regression, relative_error

SMALL = {"n_subsets": 8, "n_validation": 4}


@pytest.mark.filterwarnings("ignore::memorable.exceptions.UnreliableScoresWarning")
@parametrize_with_checks(
    [
        LocalDatamodel(MemorableLogistic(), **SMALL),
        LocalDatamodel(MemorableRidge(), **SMALL),
        LocalDatamodel(Ridge(), n_subsets=4, n_validation=0, weight_estimator="difference"),
    ]
)
def test_scikit_learn_checks(estimator, check):
    check(estimator)


def test_the_model_fitted_on_all_rows_passes_through():
    data = classification()
    X, y = pd.DataFrame(data["X"], columns=list("abcd")), np.array(list("xyz"))[data["y"]]
    pipeline = make_pipeline(StandardScaler(), MemorableLogistic())
    model = fitted(pipeline, {"X": X, "y": y, "candidates": data["candidates"]})
    assert not hasattr(pipeline[-1], "coef_")
    pipeline.fit(X, y)
    for method in ("predict_proba", "predict_log_proba", "decision_function"):
        assert_allclose(getattr(model, method)(X), getattr(pipeline, method)(X))
    for name in ("residuals_", "leverage_", "lambda_"):
        assert_allclose(getattr(model, name), getattr(pipeline[-1], name), rtol=1e-13)
    assert_array_equal(model.classes_, pipeline.classes_)
    assert_array_equal(model.predict(X), pipeline.predict(X))
    assert model.score(X, y) == pipeline.score(X, y)
    assert model.feature_names_in_.tolist() == list("abcd")
    with pytest.raises(ValueError, match="feature names"):
        model.predict(X[list("dcba")])
    plain = fitted(Ridge(), regression(), n_validation=0)
    assert not any(hasattr(plain, name) for name in ("predict_proba", "leverage_", "classes_"))


def test_both_placements_in_a_pipeline_give_the_same_weights():
    data = classification()
    data |= {"X": 50 * data["X"] + 7, "X_query": 50 * data["X_query"] + 7}
    outside = fitted(make_pipeline(StandardScaler(), MemorableLogistic()), data)
    assert (outside.engine_, outside.weight_estimator_) == ("stacked", "guided")
    with config_context(enable_metadata_routing=True):
        last = clone(outside).set_params(estimator=MemorableLogistic())
        last.set_fit_request(candidates=True, X_query=True, y_query=True)
        inside = make_pipeline(StandardScaler(), last, transform_input=["X_query"]).fit(**data)
    assert_allclose(inside[-1].weights_, outside.weights_, atol=1e-7)


def test_without_freezing_the_whole_pipeline_is_refitted():
    ours, theirs = (make_pipeline(StandardScaler(), r(50.0)) for r in (MemorableRidge, Ridge))
    data = {**regression(), "sample_weight": 1.0 + np.arange(90) % 2}
    settings = {"n_validation": 0, "weight_estimator": "regression"}
    expected = fitted(theirs, data, **settings).weights_
    assert_allclose(fitted(ours, data, freeze=False, **settings).weights_, expected, atol=1e-8)
    assert relative_error(fitted(ours, data, **settings).weights_, expected) > 0.05


@pytest.mark.parametrize("last", [MemorableRidge(), Ridge()])
def test_a_pipeline_may_pick_columns_by_name(last):
    data = regression()
    frame = pd.DataFrame(data["X"], columns=list("abcd")).assign(e=list("uvw") * 30)
    frame.index = frame.index[::-1]
    encoder = make_column_transformer(("passthrough", ["b", "a"]), (OneHotEncoder(), ["e"]))
    rows, settings = encoder.fit_transform(frame), {"n_validation": 0}
    by_name = fitted(
        make_pipeline(encoder, last), data | {"X": frame, "X_query": frame[:8]}, **settings
    )
    expected = fitted(last, data | {"X": rows, "X_query": rows[:8]}, **settings)
    assert abs(expected.weights_).max() > 0.01
    assert_allclose(by_name.weights_, expected.weights_, atol=1e-7)


@pytest.mark.parametrize("last", [MemorableLogistic(), MultinomialNB()])
def test_rows_may_be_text(last):
    texts = ["good film", "bad film", "good plot", "bad plot", "dull cast", "fine cast"] * 2
    data = {"X": [*texts, "zany"], "y": [1, 0, 1, 0, 0, 1] * 2 + [1], "X_query": ["zany cast"]}
    data |= {"y_query": [1], "candidates": np.isin(np.arange(13), [4, 12])}
    model = fitted(make_pipeline(CountVectorizer(), last), data, n_validation=0)
    assert model.weights_[0, 0] < 0 < model.weights_[0, 1]


def test_cross_validation_and_grid_search_slice_the_candidates(tmp_path):
    X, y, candidates = (classification()[name] for name in ("X", "y", "candidates"))
    candidates = np.random.default_rng(0).permutation(candidates)
    model = LocalDatamodel(MemorableLogistic(), n_subsets=32, checkpoint=tmp_path, random_state=0)
    options = {"return_estimator": True, "return_indices": True, "error_score": "raise"}
    result = cross_validate(model, X, y, cv=2, params={"candidates": candidates}, **options)
    for fold, train in zip(result["estimator"], result["indices"]["train"], strict=True):
        assert_array_equal(fold.candidates_, np.flatnonzero(candidates[train]))
    search = GridSearchCV(model, {"estimator__C": [1e-4, 1.0]}, cv=2, scoring="neg_log_loss")
    assert search.fit(X, y, candidates=candidates).best_params_ == {"estimator__C": 1.0}
    alone = clone(model).set_params(checkpoint=None).fit(X, y, candidates=candidates)
    assert_array_equal(search.best_estimator_.weights_, alone.weights_)
    assert len(list(tmp_path.iterdir())) == 5


@few_subsets
@pytest.mark.parametrize("method", ["difference", "guided"])
@pytest.mark.parametrize("state", [0, None])
def test_a_pickled_model_warm_starts_without_repeating_a_subset(method, state):
    data, settings = classification(), {"weight_estimator": method}
    first = fitted(MemorableLogistic(), data, random_state=state, **settings)
    model = pickle.loads(pickle.dumps(first))
    masks = np.eye(20, dtype=bool)
    assert_array_equal(model.predict_subset(masks), first.predict_subset(masks))
    model.set_params(warm_start=True, n_subsets=50).fit(**data)
    assert model.n_fits_ == 18 + (method == "guided")
    cold = fitted(
        first.estimator, data, n_subsets=50, random_state=first._progress.seed, **settings
    )
    assert_allclose(model.weights_, cold.weights_, atol=1e-5)
    assert model.additivity_ == pytest.approx(cold.additivity_, abs=1e-4)


def test_a_warm_start_refuses_another_experiment_and_keeps_the_last_fit():
    data = regression()
    model = fitted(MemorableRidge(), data, warm_start=True)
    weights = model.weights_
    with pytest.raises(ValueError, match="has changed"):
        model.fit(**{**data, "y": data["y"] + 1})
    with pytest.raises(ValueError, match="cannot decrease"):
        model.set_params(n_subsets=16).fit(**data)
    with pytest.raises(ValueError, match="has changed"):
        model.set_params(n_subsets=64, estimator__alpha=2.0).fit(**data)
    assert model.weights_ is weights


DATA = classification()


@pytest.mark.parametrize(
    ("parameters", "arguments", "message"),
    [
        ({}, {"X": np.where(DATA["X"] > 2, np.nan, DATA["X"])}, "NaN"),
        ({}, {"y": DATA["y"][:-1]}, "inconsistent numbers"),
        ({}, {"y": np.zeros(90), "y_query": None}, "one class"),
        ({}, {"y": np.c_[DATA["y"], DATA["y"]]}, "1d array"),
        ({}, {"sample_weight": -np.ones(90)}, "negative"),
        ({}, {"candidates": np.arange(90)}, "Indices are refused"),
        ({}, {"candidates": np.ones(5, dtype=bool)}, "90 rows"),
        ({}, {"candidates": np.zeros(90, dtype=bool)}, "all False"),
        ({}, {"X_query": DATA["X_query"][:, :3]}, "row of X_query"),
        ({}, {"X_query": DATA["X_query"][0]}, "table of one row"),
        ({}, {"X_query": DATA["X_query"][:0]}, "at least one row"),
        ({}, {"X_query": DATA["X_query"] * np.nan}, "X_query contains NaN"),
        ({}, {"X_query": None}, "y_query needs X_query"),
        ({}, {"y_query": [0]}, "8 queries"),
        ({}, {"y_query": np.full(8, 7)}, "unknown labels"),
        ({"device": "cuda:99"}, {}, "not available"),
        ({"n_subsets": 1}, {}, "n_subsets"),
        ({"n_repeats": 1.5}, {}, "n_repeats"),
        ({"n_jobs": 0}, {}, "n_jobs"),
        ({"inclusion_prob": 1}, {}, "inclusion_prob"),
        ({"inclusion_prob": 0.2, "paired": True}, {}, "paired=True needs"),
        ({"engine": "gpu"}, {}, "engine"),
        ({"output": "probability"}, {}, "output"),
        ({"weight_estimator": "lasso"}, {}, "weight_estimator"),
        ({"checkpoint": __file__}, {}, "must name a folder"),
        ({"estimator": SVC(), "output": "probability"}, {}, "output"),
        ({"estimator": SVC(kernel="precomputed")}, {}, "precomputed"),
        ({"estimator": StandardScaler()}, {}, "classifier or a regressor"),
        ({"estimator": MemorableRidge(), "output": "margin"}, {}, "needs a classifier"),
        ({"estimator": MemorableRidge(), "output": "loss"}, {"y_query": None}, "needs y_query"),
        ({"estimator": KNeighborsClassifier()}, {"sample_weight": 2.0}, "not take sample_weight"),
    ],
)
def test_bad_input_is_named_before_any_training(parameters, arguments, message, monkeypatch):
    monkeypatch.setattr(LinearTrainer, "train", lambda *_: pytest.fail("trained"))
    model = LocalDatamodel(**{"estimator": MemorableLogistic(), **parameters})
    with pytest.raises(ValueError, match=message):
        model.fit(**{**DATA, **arguments})
    with pytest.raises(NotFittedError):
        check_is_fitted(model)


def test_results_too_large_for_memory_are_refused_before_any_training(monkeypatch):
    monkeypatch.setattr(LinearTrainer, "train", lambda *_: pytest.fail("trained"))
    X = np.zeros((2000, 1))
    with pytest.raises(MemoryError, match="weight_estimator='difference'"):
        LocalDatamodel(MemorableRidge(), n_subsets=10**10).fit(X, X[:, 0])


@pytest.mark.parametrize("masks", [np.ones(20, dtype=bool), np.ones((1, 90)), np.full((1, 20), 2)])
def test_bad_masks_are_refused(masks):
    with pytest.raises(ValueError, match="masks must"):
        fitted(MemorableRidge(), regression()).predict_subset(masks)
