"""Real models, against real refits."""

from itertools import product

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.special import logit
from scipy.stats import spearmanr
from sklearn.base import clone
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import r2_score
from sklearn.naive_bayes import GaussianNB
from sklearn.svm import SVC, LinearSVC
from sklearn.tree import DecisionTreeClassifier

from memorable import LocalDatamodel, MemorableLogistic, MemorableRidge, UnreliableScoresWarning
from tests.datamodel.helpers import classification, few_subsets, fitted, regression, relative_error

EXACT = LogisticRegression(solver="newton-cholesky", tol=1e-10)


def exhaustive_weights(output, n_rows, n_candidates):
    """The mean output with each of the first rows minus without, over all their subsets."""
    masks = np.array(list(product([False, True], repeat=n_candidates)))
    base = np.ones(n_rows - n_candidates, dtype=bool)
    outputs = np.array([output(np.r_[mask, base]) for mask in masks])
    return np.stack([outputs[z].mean(0) - outputs[~z].mean(0) for z in masks.T], axis=1)


def test_three_rows_checked_by_hand():
    # A constant feature makes ridge the mean of y: 0 alone, 3 or 6 with one more, 6 with both.
    data = {"X": np.zeros((3, 1)), "y": [0, 6, 12], "candidates": [False, True, True]}
    model = fitted(MemorableRidge(), {**data, "X_query": [[0.0]]}, n_subsets=40)
    assert_allclose(model.weights_, [[1.5, 4.5]], atol=1e-6)
    assert_array_equal(model.candidates_, [1, 2])


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize("output", ["margin", "loss"])
def test_weights_and_self_influence_equal_the_average_over_every_subset(n_classes, output):
    data = classification(n_classes, n_candidates=5)
    rows, labels = np.r_[data["X_query"], data["X"][:5]], np.r_[data["y_query"], data["y"][:5]]

    def retrain(kept):
        model = clone(EXACT).fit(data["X"][kept], data["y"][kept])
        p = model.predict_proba(rows)[np.arange(13), labels]
        return logit(p) if output == "margin" else -np.log(p)

    truth = exhaustive_weights(retrain, 90, 5)
    for estimator in (MemorableLogistic(), EXACT):
        model = fitted(estimator, data, output=output, paired=True, n_validation=0)
        assert relative_error(model.weights_, truth[:8]) < 0.01
        assert relative_error(model.self_influence_, np.diag(truth[8:])) < 0.01


@pytest.mark.parametrize("estimator", [MemorableRidge(), Ridge()])
def test_several_targets_with_sample_weights_match_weighted_refits(estimator):
    data = regression(n_candidates=4)
    X, y, weight = data["X"], np.c_[data["y"], 100 + data["X"][:, 0] ** 2], np.arange(90) % 6
    rows = np.r_[data["X_query"], X[:4]]
    truth = exhaustive_weights(lambda z: Ridge().fit(X, y, weight * z).predict(rows), 90, 4)
    data |= {"y": y, "y_query": None, "sample_weight": weight}
    model = fitted(estimator, data, paired=True)
    assert relative_error(model.weights_, truth[:8]) < 1e-3
    assert relative_error(model.self_influence_, truth[8 + np.arange(4), np.arange(4)]) < 1e-3
    assert not model.weights_[:, 0].any()
    assert not model.weights_se_[:, 0].any()
    assert model.predict_subset(np.ones((3, 4), dtype=bool)).shape == (3, 8, 2)
    assert_allclose(model.intercept_, Ridge().fit(X[4:], y[4:], weight[4:]).predict(rows[:8]), 1e-2)


@pytest.mark.parametrize("output", ["margin", "latent", "loss"])
def test_weights_have_the_shape_sign_and_units_of_influence(output):
    data = {**classification(n_rows=300, n_candidates=10), "y_query": None}
    model = fitted(MemorableLogistic(), data, output=output)
    influence = model.estimator_.influence(data["X_query"], output=output)[:, :10]
    assert model.weights_.shape == model.weights_se_.shape == influence.shape
    assert relative_error(model.weights_, influence) < 0.1


@few_subsets
@pytest.mark.parametrize("q", [0.5, 0.2])
def test_the_guide_makes_few_subsets_enough(q):
    data = classification(n_rows=400, n_candidates=150, n_queries=20)
    guided, plain = (
        fitted(MemorableLogistic(), data, weight_estimator=method, inclusion_prob=q)
        for method in ("auto", "regression")
    )
    assert (guided.weight_estimator_, guided.paired_) == ("guided", q == 0.5)
    assert min(guided.lds_, guided.prior_lds_, guided.additivity_) > 0.9
    assert plain.lds_ < 0.6
    assert np.isnan(plain.prior_lds_)


def test_held_out_scores_come_from_real_refits_and_leave_the_weights_alone():
    data = regression()
    model = fitted(MemorableRidge(), data, n_validation=10)
    masks = model.validation_masks_
    kept = np.c_[masks, np.ones((10, 70), dtype=bool)]
    truth = np.array(
        [Ridge().fit(data["X"][z], data["y"][z]).predict(data["X_query"]) for z in kept]
    )
    predicted = model.predict_subset(masks)
    assert_allclose(model.validation_retrained_, truth)
    assert_allclose(model.validation_predicted_, predicted)
    ranks = [spearmanr(a, b)[0] for a, b in zip(predicted.T, truth.T, strict=True)]
    assert model.lds_ == pytest.approx(np.mean(ranks))
    r2 = r2_score(truth, predicted, multioutput="variance_weighted")
    assert model.additivity_ == pytest.approx(r2)

    without = fitted(MemorableRidge(), data, n_validation=0, n_repeats=5)
    assert_allclose(without.weights_, model.weights_, atol=1e-12)
    assert (model.n_fits_, without.n_fits_) == (1 + 32 + 1 + 10, 1 + 32 + 1)
    assert np.isnan([without.lds_, without.additivity_, without.omega_]).all()
    assert without.noise_variance_ == 0


def test_default_queries_are_a_seeded_sample_of_the_training_rows(monkeypatch):
    monkeypatch.setattr("memorable.datamodel.arguments.MOST_DEFAULT_QUERIES", 30)
    data = {**classification(), "X_query": None, "y_query": None}
    model = fitted(MemorableLogistic(), data)
    rows = model.query_indices_
    assert len(np.unique(rows)) == 30
    assert not np.array_equal(rows, fitted(model.estimator, data, random_state=1).query_indices_)
    given = fitted(
        model.estimator, {**data, "X_query": data["X"][rows], "y_query": data["y"][rows]}
    )
    assert given.query_indices_ is None
    assert_allclose(given.weights_, model.weights_, atol=1e-7)
    assert relative_error(given.self_influence_, model.self_influence_) < 0.02


@pytest.mark.parametrize("estimator", [MemorableLogistic(), EXACT])
def test_the_form_of_labels_and_rows_changes_nothing(estimator):
    data, names = classification(), np.array(["pear", "apple", "fig"])
    expected = fitted(estimator, data, n_validation=0).weights_
    index = np.random.default_rng(0).integers(0, 9, 90)
    forms = [
        {"y": names[data["y"]], "y_query": names[data["y_query"]]},
        {name: (value + (name[0] == "y")).tolist() for name, value in data.items()}
        | {"candidates": data["candidates"].tolist()},
        {"X": sparse.coo_matrix(data["X"]), "X_query": sparse.csc_array(data["X_query"])},
        {
            "X": pd.DataFrame(data["X"], index=index, columns=list("abcd")),
            "y": pd.Series(data["y"], index=index, dtype="category"),
            "candidates": pd.Series(data["candidates"], index=index, dtype="boolean"),
            "X_query": pd.DataFrame(data["X_query"], columns=list("abcd")),
        },
    ]
    for form in forms:
        assert_allclose(
            fitted(estimator, data | form, n_validation=0).weights_, expected, atol=1e-5
        )


@few_subsets
@pytest.mark.parametrize(
    "estimator",
    [DecisionTreeClassifier(), RandomForestClassifier(3), GaussianNB(), LinearSVC()],
    ids=lambda estimator: type(estimator).__name__,
)
def test_any_classifier_finds_the_one_row_that_a_prediction_rests_on(estimator):
    X = np.r_[np.random.default_rng(0).normal(size=(40, 2)), [[9.0, 9.0]]]
    y = np.r_[X[:40, 0] > 0, False]
    data = {"X": X, "y": y, "candidates": np.arange(41) > 34, "X_query": [[8.5, 8.5]]}
    model = fitted(estimator, {**data, "y_query": [False]}, n_validation=0)
    assert np.isfinite(model.weights_).all()
    assert model.weights_[0, -1] > 2 * abs(model.weights_[0, :-1]).max()
    assert model.self_influence_.argmax() == 5


@few_subsets
@pytest.mark.parametrize("estimator", [MemorableLogistic(), EXACT])
def test_no_subset_lacks_a_class(estimator):
    data = {**classification(), "y_query": np.full(8, 3)}
    data["y"][:3] = 3, 3, 4
    with (
        pytest.warns(UnreliableScoresWarning, match=r"no row of class \[3, 4\]"),
        pytest.warns(UnreliableScoresWarning, match=r"weights of row \[2\] are NaN"),
    ):
        model = fitted(estimator, data, n_subsets=64, paired=True)
    assert model.n_subsets_ == 64
    assert abs(np.delete(model.weights_, 2, axis=1)).max() < 20
    assert model.self_influence_[:2].min() > 0.5


def test_scores_for_pairs_of_classes_are_not_taken_for_logits():
    with pytest.raises(ValueError, match="one score per class"):
        fitted(SVC(decision_function_shape="ovo"), classification(3))


@few_subsets
def test_no_subset_is_empty():
    with pytest.warns(UnreliableScoresWarning, match="no row of the data"):
        model = LocalDatamodel(Ridge(), n_subsets=40, random_state=0).fit(np.eye(3), [0, 1, 5])
    assert model.n_subsets_ == 40
    assert model.self_influence_[2] > 0 > model.self_influence_[0]


@pytest.mark.parametrize("method", ["difference", "regression", "guided"])
def test_outputs_that_never_move_get_weights_of_zero(method):
    model = fitted(MemorableRidge(), {**regression(), "y": np.zeros(90)}, weight_estimator=method)
    assert not model.weights_.any()
    assert not model.weights_se_.any()
    with pytest.raises(ValueError, match="no effect"):
        model.subsets_needed(0.9)


@few_subsets
@pytest.mark.parametrize("method", ["difference", "guided"])
def test_chunk_size_changes_nothing(method, monkeypatch):
    settings = {"weight_estimator": method, "output": "latent"}
    whole = fitted(MemorableLogistic(), classification(), **settings)
    monkeypatch.setattr("memorable.memory.CHUNK_VALUES", 50)
    parts = fitted(MemorableLogistic(), classification(), **settings)
    for name in ("weights_", "weights_se_", "self_influence_", "intercept_", "omega_"):
        assert_allclose(getattr(parts, name), getattr(whole, name), atol=1e-5)
