"""Groups and scores in a datamodel, against every subset of a small problem."""

import itertools
from functools import partial

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import f1_score, get_scorer, make_scorer
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor

from memorable import MemorableGP, MemorableLogistic, MemorableRidge, explain_prediction
from tests.datamodel.helpers import classification, few_subsets, fitted, regression, relative_error
from tests.models.net.nets import quick, unfinished

pytestmark = [few_subsets, unfinished]
GROUPS = np.r_[np.repeat(list("dcbae"), [8, 1, 5, 2, 4]), ["base"] * 70]


def banzhaf(estimator, data, units, output):
    """The mean output with each unit minus without it, over all the subsets."""
    labels = np.unique(units[data["candidates"]])
    masks = np.array(list(itertools.product([False, True], repeat=len(labels))))
    kept = [~data["candidates"] | np.isin(units, labels[mask]) for mask in masks]
    values = np.array([output(clone(estimator).fit(data["X"][k], data["y"][k])) for k in kept])
    return np.array([values[each].mean(0) - values[~each].mean(0) for each in masks.T]).T


@pytest.mark.parametrize("method", ["auto", "regression", "difference"])
@pytest.mark.parametrize("estimator", [MemorableRidge(), Ridge()])
def test_groups_get_their_mean_effect_over_all_subsets(estimator, method):
    data = regression()
    truth = banzhaf(estimator, data, GROUPS, lambda model: model.predict(data["X_query"]))
    model = fitted(estimator, data | {"groups": GROUPS}, n_subsets=4096, weight_estimator=method)
    assert model.groups_.tolist() == list("abcde")
    assert relative_error(model.weights_, truth) < (0.06 if method == "difference" else 0.01)
    assert model.predict_subset(np.ones((2, 5), dtype=bool)).shape == (2, 8)
    assert not hasattr(model, "self_influence_")


@pytest.mark.parametrize(
    "estimator", [quick(max_epochs=60), RandomForestClassifier(20, min_samples_leaf=3)]
)
def test_a_guide_that_is_averaged_serves_groups(estimator):
    data = classification(n_candidates=90) | {"groups": np.arange(90) // 3}
    model = fitted(estimator, data, n_subsets=8, n_validation=16)
    assert model.weights_.shape == (8, 30)
    assert model.prior_lds_ > 0.4


def test_groups_are_matched_by_index_and_name_their_own_checkpoint(tmp_path):
    data = regression()
    data["X"], data["X_query"] = pd.DataFrame(data["X"]), pd.DataFrame(data["X_query"])
    shuffled = pd.Series(GROUPS, dtype="category").sample(frac=1, random_state=0)
    other = np.where(data["candidates"], GROUPS[19::-1][np.arange(90) % 20], "base")
    first, again, third = (
        fitted(MemorableRidge(), data | {"groups": each}, checkpoint=tmp_path)
        for each in (GROUPS, shuffled, other)
    )
    assert_array_equal(first.weights_, again.weights_)
    assert again.n_fits_ < 4 < third.n_fits_
    with pytest.raises(ValueError, match="weights for groups"):
        explain_prediction(first, query=0)


def test_a_group_that_holds_a_whole_class_is_named():
    data = classification(n_candidates=90)
    groups = np.where(data["y"] == 2, "all of 2", (np.arange(90) % 16).astype(str))
    with pytest.warns(UserWarning, match="class|group") as caught:
        model = fitted(MemorableLogistic(), data | {"groups": groups}, n_validation=0)
    assert any("group ['all of 2'] are NaN" in str(each.message) for each in caught)
    assert np.isnan(model.weights_).all(0).tolist() == [False] * (len(model.groups_) - 1) + [True]


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        (np.arange(90) // 7, r"only some of the rows of group \[2\]"),
        ([None, *range(89)], "missing"),
        (np.arange(3), "one label for each"),
    ],
)
def test_bad_groups_are_refused(groups, message):
    with pytest.raises(ValueError, match=message):
        fitted(MemorableRidge(), regression() | {"groups": groups})


@pytest.mark.parametrize(
    ("estimator", "scoring", "engine"),
    [
        (MemorableRidge(), "r2", "stacked"),
        (Ridge(), "neg_mean_absolute_error", "stacked"),
        (KNeighborsRegressor(), "neg_mean_squared_error", "joblib"),
        (MemorableLogistic(), "neg_log_loss", "stacked"),
        (LogisticRegression(tol=1e-8), "roc_auc", "stacked"),
        (MemorableRidge(), lambda model, X, y: model.coef_[0], "joblib"),
    ],
)
def test_a_score_gives_banzhaf_values_within_their_errors(estimator, scoring, engine):
    make = classification if hasattr(estimator, "C") else regression
    data = make(n_classes=2, n_rows=20, n_candidates=5, n_queries=40)
    scorer, queries = get_scorer(scoring), (data["X_query"], data["y_query"])
    truth = banzhaf(estimator, data, np.arange(20), lambda model: scorer(model, *queries))
    model = fitted(estimator, data, n_subsets=128, n_validation=4, scoring=scoring)
    assert (model.engine_, model.output_, model.weights_.shape) == (engine, "score", (1, 5))
    assert (abs(model.weights_ - truth) < 4 * model.weights_se_ + 1e-9).all()
    assert relative_error(model.weights_[0], truth) < 0.25


@pytest.mark.parametrize(
    ("estimator", "scoring", "least"),
    [
        (MemorableLogistic(), "neg_log_loss", 0.8),
        (MemorableLogistic(), "accuracy", 0.5),
        (MemorableLogistic(), make_scorer(f1_score, average="macro"), 0.5),
        (MemorableRidge(), "r2", 0.6),
        (quick(max_epochs=60), "neg_log_loss", 0.4),
        (RandomForestClassifier(30, min_samples_leaf=3), "accuracy", 0.2),
    ],
)
def test_a_scores_guide_needs_few_subsets(estimator, scoring, least):
    make = regression if scoring == "r2" else classification
    data = make(n_rows=200, n_candidates=150, n_queries=200)
    model = fitted(estimator, data, n_subsets=12, n_validation=32, scoring=scoring)
    assert model.weight_estimator_ == "guided"
    assert model.lds_ > least


def test_a_gps_score_is_that_of_its_averaged_probabilities():
    data = classification(2, n_rows=40, n_candidates=6)
    model = fitted(MemorableGP(), data, n_subsets=2, n_validation=2, scoring="neg_log_loss")
    weight = np.r_[model.validation_masks_[0], np.ones(34)]
    refit = MemorableGP(**model.estimator_.frozen_params()).fit(data["X"], data["y"], weight)
    expected = get_scorer("neg_log_loss")(refit, data["X_query"], data["y_query"])
    assert_allclose(model.validation_retrained_[0], expected, rtol=1e-3)


def test_groups_and_a_score_go_together_and_each_scorer_has_its_own_checkpoint(tmp_path):
    data = regression() | {"groups": GROUPS}
    for name in ("r2", "neg_mean_squared_error"):
        score = partial(get_scorer(name), X=data["X_query"], y_true=data["y_query"])
        truth = banzhaf(Ridge(), data, GROUPS, score)
        model = fitted(MemorableRidge(), data, n_subsets=256, scoring=name, checkpoint=tmp_path)
        assert relative_error(model.weights_[0], truth) < 0.1


@pytest.mark.parametrize(
    ("settings", "more", "message"),
    [
        ({"scoring": "nonsense"}, {}, "scoring"),
        ({"scoring": ["accuracy", "f1"]}, {}, "one scorer"),
        ({"scoring": "accuracy", "output": "loss"}, {}, "takes the place of output"),
        ({"scoring": "accuracy"}, {"y_query": None}, "needs y_query"),
        ({"scoring": lambda *_: np.nan}, {}, "gives nan"),
    ],
)
def test_bad_scoring_is_refused(settings, more, message):
    with pytest.raises(ValueError, match=message):
        fitted(KNeighborsClassifier(), classification() | more, **settings)
