"""Coefficients without rows, their errors, intervals, and the rows that significance hangs on."""

from itertools import combinations

import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, stats
from sklearn.base import clone
from sklearn.linear_model import Ridge

from memorable import (
    MemorableGLM,
    MemorableLogistic,
    MemorableRidge,
    UnreliableScoresWarning,
    find_flip_set,
)
from tests.questions.cases import problem


def jackknife(model, X, y, groups, weight):
    labels = np.unique(groups[weight > 0])
    coefs = [clone(model).fit(X, y, weight * (groups != label)).coef_ for label in labels]
    return np.sqrt((len(labels) - 1) * np.var(coefs, axis=0))


@pytest.mark.parametrize("task", ["gaussian", "two targets"])
@pytest.mark.parametrize(("d", "hold"), [(4, np.asarray), (40, np.asarray), (4, sparse.csr_array)])
def test_ridge_coefficients_and_errors_are_those_of_refits(task, d, hold):
    X, y, groups = problem(30, d, task)
    X, weight = X + 3, np.r_[0, np.linspace(0.5, 2, 29)]
    model = MemorableRidge().fit(hold(X), y, weight)
    expected = Ridge().fit(X, y, weight * (groups != "d")).coef_
    assert_allclose(model.coef_without(groups == "d"), expected, atol=1e-9)
    assert_array_equal(model.coef_without([]), model.coef_)
    assert_allclose(model.coef_se(groups), jackknife(Ridge(), X, y, groups, weight), 1e-8)
    assert_allclose(model.coef_se(), jackknife(Ridge(), X, y, np.arange(30), weight), 1e-8)


@pytest.mark.parametrize("task", ["binary", "softmax", "poisson"])
def test_other_coefficients_and_errors_are_near_those_of_refits(task):
    X, y, _ = problem(400, task=task)
    model, groups = (
        MemorableGLM() if task == "poisson" else MemorableLogistic(),
        np.arange(400) % 16,
    )
    refit = clone(model).fit(X[8:], y[8:]).coef_
    error = model.fit(X, y).coef_without(range(8)) - refit
    assert abs(error).max() < 0.05 * abs(model.coef_ - refit).max()
    assert_allclose(model.coef_without(range(8), refine=True), refit, atol=1e-7)
    assert_allclose(model.coef_se(groups), jackknife(model, X, y, groups, np.ones(400)), 0.05)
    assert_allclose(model.coef_se(), model.coef_se(np.arange(400)))
    with pytest.warns(UnreliableScoresWarning, match="too long"):
        model.coef_without(np.argsort(model.dfbeta().reshape(400, -1)[:, 1])[:80])


@pytest.mark.parametrize("task", ["gaussian", "two targets"])
def test_intervals_are_the_jackknife_plus_of_refits(task):
    X, y, _ = problem(45, task=task)
    refits = [Ridge().fit(X[:39], y[:39], np.arange(39) != row) for row in range(39)]
    errors = np.array([abs(y[row] - each.predict(X)[row]) for row, each in enumerate(refits)])
    without = np.array([each.predict(X[39:]) for each in refits])
    # With 39 rows at 90%, the bounds are the 4th smallest and the 36th smallest.
    lower, upper = (
        np.sort(without - errors[:, None], 0)[3],
        np.sort(without + errors[:, None], 0)[35],
    )
    model = MemorableRidge().fit(X[:39], y[:39])
    assert_allclose(model.predict_interval(X[39:]), np.stack([lower, upper], -1))
    with pytest.raises(ValueError, match="needs 99 training rows"):
        model.predict_interval(X, 0.99)
    with pytest.raises(ValueError, match="level must be"):
        model.predict_interval(X, 90)
    assert not hasattr(MemorableLogistic(), "predict_interval")


@pytest.mark.parametrize(("task", "d"), [("gaussian", 4), ("gaussian", 60), ("poisson", 4)])
def test_intervals_cover_their_level(task, d):
    covered = []
    for seed in range(20):
        X, y, _ = problem(600, d, task, seed)
        model = MemorableGLM() if task == "poisson" else MemorableRidge()
        lower, upper = model.fit(X[:100], y[:100]).predict_interval(X[100:]).T
        covered.append((lower <= y[100:]) & (y[100:] <= upper))
        assert task != "poisson" or lower.min() >= 0
    assert 0.88 < np.mean(covered) < 0.94


def weak_finding(name):
    """An unpenalised model whose coefficient 1 is significant, and statsmodels' p-value."""
    X, y, _ = problem(120, task="poisson" if name == "gamma" else name, seed=2)
    y = y + 0.5 if name == "gamma" else y
    model, family = {
        "gaussian": (MemorableRidge(0), sm.families.Gaussian()),
        "binary": (MemorableLogistic(C=np.inf), sm.families.Binomial()),
        "poisson": (MemorableGLM(0), sm.families.Poisson()),
        "gamma": (MemorableGLM(0, likelihood="gamma"), sm.families.Gamma(sm.families.links.Log())),
    }[name]

    def p_value(without):
        kept = np.delete(np.arange(120), without)
        glm = sm.GLM(y[kept], sm.add_constant(X[kept]), family)
        return glm.fit(use_t=name in ("gaussian", "gamma"), tol=1e-13).pvalues[2]

    return model, X, y, p_value


@pytest.mark.parametrize("name", ["gaussian", "binary", "poisson", "gamma"])
def test_significance_ends_as_statsmodels_says(name):
    model, X, y, p_value = weak_finding(name)
    flip = find_flip_set(model, X, y, coefficient=1, significance=0.05, max_rows=0.3)
    assert_allclose([flip.before, flip.after], [p_value([]), p_value(flip.rows)], 1e-5)
    assert p_value(flip.rows[:-1]) < 0.05 < flip.after
    assert "p-value from" in flip.message


def test_no_fewer_groups_end_significance():
    model, X, y, p_value = weak_finding("poisson")
    groups = np.array(list("abcdefghij"))[np.arange(120) % 10]
    flip = find_flip_set(model, X, y, coefficient=1, significance=0.05, groups=groups, max_rows=5)
    assert_array_equal(np.sort(flip.rows), np.flatnonzero(np.isin(groups, flip.groups)))
    assert_allclose(flip.after, p_value(flip.rows), 1e-5)
    assert flip.after > 0.05
    fewer = combinations("abcdefghij", len(flip.groups) - 1)
    assert max(p_value(np.flatnonzero(np.isin(groups, each))) for each in fewer) < 0.05


def test_significance_by_the_jackknife_over_groups():
    model, X, y, _ = weak_finding("gaussian")
    groups = np.arange(120) % 20
    options = {"significance": 0.05, "standard_error": "jackknife", "max_rows": 12}
    flip = find_flip_set(model, X, y, coefficient=1, groups=groups, **options)
    weight = 1.0 - np.isin(groups, flip.groups)
    error = jackknife(Ridge(1e-12), X, y, groups, weight)[1]
    t = Ridge(1e-12).fit(X, y, weight).coef_[1] / error
    assert_allclose(flip.after, 2 * stats.t(19 - len(flip.groups)).sf(abs(t)), 1e-6)
    assert flip.after > 0.05


def test_groups_flip_a_prediction():
    X, y, _ = problem(120, task="binary")
    groups, model = np.arange(120) // 4, MemorableLogistic().fit(X, y)
    query = X[np.argsort(abs(model.decision_function(X)))[20]]
    flip = find_flip_set(model, query=query, groups=groups, candidates=range(2, 120), max_rows=0.3)
    kept = ~np.isin(groups, flip.groups)
    assert clone(model).fit(X[kept], y[kept]).predict([query]) == flip.after != flip.before
    assert 0 not in flip.groups
    assert f"{len(flip.groups)} of the 30 groups ({len(flip.rows)} rows)" in flip.message


def test_bad_questions_of_significance_are_named():
    model, X, y, _ = weak_finding("gaussian")
    cases = {
        "not significant at 0.001": {"coefficient": 3, "significance": 0.001},
        "needs a coefficient": {"query": X[0], "threshold": 0, "significance": 0.05},
        "significance must be": {"coefficient": 0, "significance": 5},
        "needs significance": {"coefficient": 0, "standard_error": "jackknife"},
    }
    for message, options in cases.items():
        with pytest.raises(ValueError, match=message):
            find_flip_set(model, X, y, **options)


def test_a_coefficient_that_the_data_do_not_determine_has_no_error():
    X, y, _ = problem()
    with pytest.warns(UserWarning, match="do not determine"):
        model = MemorableRidge(0).fit(np.c_[X, X[:, 0]], y)
    expected = np.r_[np.nan, MemorableRidge(0).fit(X, y).coef_se()[1:], np.nan]
    assert_allclose(model.coef_se(), expected)
    with pytest.raises(ValueError, match="collinear"):
        find_flip_set(model, coefficient=0, significance=0.05)
