from itertools import combinations

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression, Ridge

from memorable import MemorableLogistic, MemorableRidge, find_flip_set
from tests.applications.cases import (
    blobs,
    each_classifier,
    each_regressor,
    encoder,
    frame,
    gp,
    line,
    nested,
    net,
)


def logistic():
    return LogisticRegression(solver="newton-cholesky", tol=1e-12)


def refit(model, X, y, rows):
    return model.fit(np.delete(X, rows, 0), np.delete(y, rows, 0))


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize("query", [[-0.7, 0.5], [0.7, 0.5]])
def test_the_set_flips_scikit_learn_too_and_no_row_can_be_put_back(n_classes, query):
    X, y = blobs(n_classes, spread=1.6)
    flip = find_flip_set(MemorableLogistic(), X, y, query=query, max_rows=16)
    assert flip
    assert flip.before == logistic().fit(X, y).predict([query])[0]
    assert flip.after == refit(logistic(), X, y, flip.rows).predict([query])[0] != flip.before
    for fewer in combinations(flip.rows, len(flip.rows) - 1):
        assert refit(logistic(), X, y, list(fewer)).predict([query])[0] == flip.before


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("side", [1, -1])
def test_the_set_is_as_small_as_an_exhaustive_search_finds(seed, side):
    X, y = line(12, seed)
    model, query = MemorableRidge().fit(X, y), np.array([[1.0, 1.0]])

    def furthest(size):
        return max(side * model.predict_without(query, r)[0] for r in combinations(range(12), size))

    threshold = side * (furthest(1) + furthest(2)) / 2
    flip = find_flip_set(model, query=query, threshold=threshold, max_rows=6)
    assert len(flip.rows) == 2
    assert flip.after == pytest.approx(refit(Ridge(), X, y, flip.rows).predict(query)[0])


def test_outliers_that_mask_each_other_are_found_together():
    X, y = line()
    X[:3], y[:3] = [30, 0], -30
    flip = find_flip_set(MemorableRidge(alpha=0), X, y, coefficient=0)
    assert sorted(flip.rows) == [0, 1, 2]
    assert flip.before < 0 < flip.after
    assert flip.after == pytest.approx(Ridge(0).fit(X[3:], y[3:]).coef_[0])


def test_a_coefficient_is_found_by_its_name_behind_a_pipeline():
    X, y = frame()
    pipe = nested(MemorableLogistic()).fit(X, y)
    flip = find_flip_set(pipe, X, coefficient="remainder__b", max_rows=0.3)
    rows = encoder().fit_transform(X)
    assert flip.before == pytest.approx(logistic().fit(rows, y).coef_[0, -1])
    assert flip.after == pytest.approx(refit(logistic(), rows, y, flip.rows).coef_[0, -1])
    assert flip.before * flip.after < 0


def test_target_picks_the_class_or_the_output():
    X, y = blobs(3, spread=1.6)
    query, labels = [-0.6, 1.0], np.array(["a", "b", "c"])[y]
    model = MemorableLogistic().fit(X, labels)
    for target in "bc":
        flip = find_flip_set(model, query=query, target=target, max_rows=0.5)
        assert refit(logistic(), X, labels, flip.rows).predict([query])[0] == flip.after == target
    flip = find_flip_set(model, coefficient=0, target="c", max_rows=0.5)
    assert refit(logistic(), X, labels, flip.rows).coef_[2, 0] * model.coef_[2, 0] < 0

    X, y = line()
    Y = np.c_[y, line(seed=1)[1]]
    flip = find_flip_set(MemorableRidge(), X, Y, coefficient=1, target=1, max_rows=0.5)
    assert refit(Ridge(), X, Y, flip.rows).coef_[1, 1] * Ridge().fit(X, Y).coef_[1, 1] < 0


@pytest.mark.parametrize("threshold", [0.3, 0.8])
def test_a_probability_crosses_its_threshold(threshold):
    X, y = blobs(spread=1.6)
    flip = find_flip_set(MemorableLogistic(), X, y, query=[0, 0], threshold=threshold, max_rows=0.5)
    after = refit(logistic(), X, y, flip.rows).predict_proba([[0, 0]])[0, 1]
    assert flip.after == pytest.approx(after)
    assert (flip.before - threshold) * (after - threshold) < 0


@each_classifier
def test_every_classifier_flips_by_losing_rows_of_the_predicted_class(model):
    X, y = blobs(spread=1.2)
    flip = find_flip_set(model, X, y, query=[-0.6, 0], max_rows=0.3, random_state=0)
    assert (flip.before, flip.after) == (0, 1)
    assert (y[flip.rows] == 0).mean() > 0.7


@each_regressor
def test_every_regressor_crosses_a_threshold(model):
    X, y = line()
    flip = find_flip_set(model, X, y, query=[0, 0], threshold=0.15, max_rows=0.5, random_state=0)
    assert flip.before < 0.15 < flip.after


def test_a_rate_crosses_its_threshold_in_a_real_gp_refit():
    X, _ = line(40)
    y = np.random.default_rng(0).poisson(5, 40)
    model = gp(likelihood="poisson").fit(X, y)
    flip = find_flip_set(model, query=[0, 0], threshold=4, max_rows=0.5)
    frozen = gp(likelihood="poisson").set_params(**model.frozen_params())
    assert flip.after == pytest.approx(refit(frozen, X, y, flip.rows).predict([[0, 0]])[0])
    assert flip.after < 4 < flip.before


def test_a_networks_flip_holds_under_the_other_seeds():
    X, y = blobs(spread=1.2)
    model = net().fit(X, y)
    flip = find_flip_set(model, query=[-0.6, 0], max_rows=0.3, n_repeats=4, random_state=0)
    weight = 1.0 - np.isin(np.arange(90), flip.rows)
    for seed in np.random.RandomState(0).randint(2**30, size=3):
        assert model._fit.refit(weight, seed).predict(np.array([[-0.6, 0]]), "predict")[0] == 1


def test_it_says_when_it_finds_none():
    flip = find_flip_set(MemorableRidge(), *line(), coefficient=0, max_rows=5)
    assert not flip
    assert (flip.rows.tolist(), flip.after) == ([], None)
    assert "No set of up to 5 rows" in str(flip)


def test_the_last_row_of_a_class_stays():
    X, y = np.array([[0.0], [1], [9], [10]]), np.array([0, 0, 1, 1])
    assert not find_flip_set(MemorableLogistic(), X, y, query=[-5], max_rows=1.0)


def test_only_candidates_are_removed_and_refits_stay_few():
    X, y = line(2000)
    allowed = np.arange(2000) % 2 == 0
    flip = find_flip_set(
        MemorableRidge(), X, y, coefficient=0, threshold=0.96, max_rows=0.3, candidates=allowed
    )
    assert allowed[flip.rows].all()
    assert flip.n_refits < 20 < len(flip.rows)
    assert refit(Ridge(), X, y, flip.rows).coef_[0] < 0.96
    assert refit(Ridge(), X, y, flip.rows[:-1]).coef_[0] > 0.96


def test_a_second_device_finds_the_same_set(second_device):
    options = {"coefficient": 0, "threshold": 0.9, "max_rows": 10}
    first, second = (
        find_flip_set(MemorableRidge(device=device), *line(20), **options)
        for device in ("cpu", second_device)
    )
    assert first.rows.tolist() == second.rows.tolist() != []


@pytest.mark.parametrize(
    ("model", "options", "cause"),
    [
        (MemorableLogistic(), {}, "either query or coefficient"),
        (MemorableLogistic(), {"query": [0, 0], "coefficient": 0}, "either query"),
        (MemorableLogistic(), {"query": [0, 0], "threshold": 0.5}, "two classes"),
        (MemorableLogistic(), {"query": [-2, 0], "target": 0}, "already"),
        (MemorableLogistic(), {"query": [0, 0], "target": 7}, "unknown"),
        (MemorableLogistic(), {"coefficient": 0}, "choose one with target"),
        (MemorableRidge(), {"query": [0, 0]}, "threshold"),
        (MemorableRidge(), {"coefficient": 2}, "coefficient"),
        (MemorableRidge(), {"coefficient": "age"}, "no feature 'age'"),
        (MemorableRidge(), {"coefficient": 0, "target": 0}, "one output"),
        (MemorableRidge(), {"coefficient": 0, "max_rows": 0}, "max_rows"),
        (MemorableRidge(), {"coefficient": 0, "candidates": [900]}, "out of range"),
        (gp(), {"coefficient": 0}, "no coefficients"),
    ],
)
def test_bad_input_is_named(model, options, cause):
    with pytest.raises(ValueError, match=cause):
        find_flip_set(model, *blobs(3), **options)
