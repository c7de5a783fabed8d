"""A group is left out as a whole, and the answer is a refit's, or says that it may not be."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge
from sklearn.model_selection import LeaveOneGroupOut, cross_val_predict

from memorable import MemorableGLM, MemorableLogistic, MemorableRidge, UnreliableScoresWarning
from tests.families import every_kind
from tests.questions.cases import fitted, fixed_gp, ignore_long_steps, problem


def by_refits(model, X, y, groups, method="predict", **params):
    cv = LeaveOneGroupOut()
    return cross_val_predict(model, X, y, groups=groups, cv=cv, method=method, params=params)


@pytest.mark.parametrize("task", ["gaussian", "two targets"])
@pytest.mark.parametrize(("d", "hold"), [(4, np.asarray), (90, np.asarray), (4, sparse.csr_array)])
def test_ridge_is_leave_one_group_out(task, d, hold):
    X, y, groups = problem(d=d, task=task)
    weight = np.r_[np.linspace(0.5, 2, 58), 0, 0]
    model = MemorableRidge(alpha=0.7).fit(hold(X), y, weight)
    expected = by_refits(Ridge(alpha=0.7), X, y, groups, sample_weight=weight)
    assert_allclose(model.loo_predict(groups=groups), expected, atol=1e-9)

    effects = model.influence(hold(X[:5] + 1), groups=groups)
    for column, label in enumerate(np.unique(groups)):
        refit = Ridge(alpha=0.7).fit(X, y, weight * (groups != label))
        fall = model.predict(X[:5] + 1) - refit.predict(X[:5] + 1)
        assert_allclose(effects[:, column], fall, atol=1e-9)


def test_a_gaussian_gp_is_leave_one_group_out():
    X, y, groups = problem()
    model = fixed_gp().fit(X, y)
    expected = by_refits(fixed_gp().set_params(**model.frozen_params()), X, y, groups)
    assert_allclose(model.loo_predict(groups=groups), expected, atol=1e-7)


@ignore_long_steps
@every_kind
def test_groups_agree_with_predict_without_in_every_family(kind):
    model, X, y = fitted(kind)
    groups = np.r_[np.arange(36) % 4, 7, 8, 9, 9]
    method = "predict_proba" if hasattr(model, "classes_") else "predict"
    left_out, latent = model.loo_predict(method, groups=groups), model.predict_latent(X)[0]
    effects = model.influence(X, output="latent", groups=groups)
    for column, label in enumerate(np.unique(groups)):
        rows = groups == label
        assert_allclose(left_out[rows], model.predict_without(X[rows], rows, method), atol=1e-5)
        fall = latent - model.predict_without(X, rows, "latent")
        assert_allclose(effects[:, column], fall, atol=1e-4)
    alone = model.influence(X, y, output="loss", groups=np.arange(40))
    assert_allclose(alone, model.influence(X, y, output="loss"), atol=1e-5)


def test_rows_that_mask_each_other_are_seen():
    X, y, _ = problem()
    X[:6], y[:6], groups = [9, 0, 0, 0], -9, np.maximum(np.arange(60), 5)
    model = MemorableRidge().fit(X, y)
    together, summed = model.influence(X[:1], groups=groups)[0, 0], model.influence(X[:1])[0, :6]
    assert_allclose(together, model.predict(X[:1]) - Ridge().fit(X[6:], y[6:]).predict(X[:1]))
    assert abs(together) > 5 * abs(summed.sum())


@pytest.mark.parametrize("task", ["binary", "softmax", "poisson"])
def test_a_long_step_is_flagged_and_can_be_refined(task):
    X, y, _ = problem(400, task=task)
    groups = np.arange(400) % 20
    y[groups == 3] = 12 if task == "poisson" else (X[groups == 3, 0] < 0)
    X[groups == 3] *= 3
    model = MemorableGLM() if task == "poisson" else MemorableLogistic()
    method = "predict" if task == "poisson" else "predict_proba"
    expected = by_refits(model, X, y, groups, method)
    with pytest.warns(UnreliableScoresWarning, match=r"too long to trust for group \[3\]"):
        step = model.fit(X, y).loo_predict(method, groups=groups)
    assert abs(step - expected)[groups == 3].max() > 0.02
    assert_allclose(step[groups != 3], expected[groups != 3], atol=0.01, rtol=0.01)
    refined = model.loo_predict(method, groups=groups, refine=True)
    assert_allclose(refined[groups == 3], expected[groups == 3], rtol=1e-5, atol=1e-8)
    effect = model.influence(X[:9], output="latent", groups=groups, refine=True)[:, 3]
    without = model.predict_without(X[:9], groups == 3, "latent", refine=True)
    assert_allclose(effect, model.predict_latent(X[:9])[0] - without, atol=1e-8)


def test_a_group_that_holds_a_whole_class():
    X, y, _ = problem(300, task="softmax")
    groups = np.where(y == 2, "rare", (np.arange(300) % 20).astype(str))
    model = MemorableLogistic().fit(X, y)
    with pytest.warns(UnreliableScoresWarning, match=r"some class .* group \['rare'\]"):
        model.loo_predict("predict_proba", groups=groups)
    refined = model.loo_predict("predict_proba", groups=groups, refine=True)[y == 2]
    pair = LogisticRegression(C=2, tol=1e-10).fit(X[y < 2], y[y < 2]).predict_proba(X[y == 2])
    assert_allclose(refined, np.c_[pair, 0 * pair[:, 0]], atol=1e-5)


def test_a_group_that_holds_the_only_rows_of_a_category():
    X, y, groups = problem()
    X = np.c_[X, groups == "c"]
    assert_allclose(
        MemorableRidge().fit(X, y).loo_predict(groups=groups), by_refits(Ridge(), X, y, groups)
    )
    model, expected = MemorableRidge(alpha=0).fit(X, y), by_refits(LinearRegression(), X, y, groups)
    with pytest.warns(UnreliableScoresWarning, match=r"without group \['c'\].*category"):
        found = model.loo_predict(groups=groups)
    assert_allclose(found, np.where(groups == "c", np.nan, expected))
    assert_allclose(model.loo_predict(groups=groups, refine=True), expected)
    with pytest.warns(UnreliableScoresWarning, match="undefined"):
        undefined = np.isnan(model.influence(X, groups=groups))
    assert_array_equal(undefined, np.tile(np.unique(groups) == "c", (60, 1)))


def test_labels_as_people_hold_them():
    X, y, groups = problem()
    frame = pd.DataFrame(X, index=np.arange(60)[::-1] + 100)
    model, series = MemorableRidge().fit(frame, y), pd.Series(groups, frame.index)
    codes = np.unique(groups, return_inverse=True)[1]
    expected = model.influence(frame[:3], groups=codes)
    for held in (
        groups.tolist(),
        groups.astype(str),
        series.sample(frac=1, random_state=0),
        series.to_frame().sample(frac=1, random_state=0),
        series.astype("string"),
        series.astype(pd.CategoricalDtype([*"zedcba", "alone"])),
        codes / 7,
        np.datetime64("2020-01-01") + codes,
    ):
        assert_allclose(model.influence(frame[:3], groups=held), expected)


def test_bad_labels_are_named():
    X, y, groups = problem()
    model, gap = MemorableRidge().fit(X, y), np.arange(60) == 7
    cases = [
        (r"missing.*row \[7\]", np.where(gap, None, groups)),
        (r"missing.*row \[7\]", np.where(gap, np.nan, groups).tolist()),
        (r"missing.*row \[7\]", pd.Series(groups, dtype="category").mask(gap)),
        (r"missing.*row \[7\]", pd.Series(range(60), dtype="Int64").mask(gap)),
        ("one label for each of the 60", groups[1:]),
        ("one label for each of the 60", "site"),
        ("cannot be sorted", np.where(gap, 1, groups)),
        ("two groups or more", np.zeros(60)),
        ("cannot be matched", pd.Series(groups)[::-1]),
    ]
    for message, held in cases:
        with pytest.raises(ValueError, match=message):
            model.loo_predict(groups=held)
    with pytest.raises(ValueError, match="refine=True needs groups"):
        model.influence(X, refine=True)
