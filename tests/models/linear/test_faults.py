"""Inputs on which tools of this kind have given wrong numbers."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import Ridge

from memorable import MemorableLogistic, MemorableRidge, UnreliableScoresWarning

rng = np.random.default_rng(0)
X = rng.normal(size=(60, 3))
y = X @ [1, -2, 0.5] + rng.normal(size=60)
labels = (y + rng.normal(size=60) > 0).astype(int)
one_hot = np.eye(4)[np.arange(60) % 4]
both = pytest.mark.parametrize(
    ("family", "target"),
    [(MemorableRidge, y), (MemorableLogistic, labels)],
    ids=["ridge", "logistic"],
)


def test_three_rows_by_hand():
    # The mean of (0, 3, 9) is 4. Without each row in turn it is 6, 4.5 and 1.5.
    model = MemorableRidge().fit(np.zeros((3, 1)), [0, 3, 9])
    assert_allclose(model.residuals_, [-4, -1, 5])
    assert_allclose(model.leverage_, 1 / 3)
    assert_allclose(model.loo_predict(), [6, 4.5, 1.5])
    assert_allclose(model.influence([[0.0]]), [[-2, -0.5, 2.5]])
    assert_allclose(model.memorability("loo_loss"), [10, 0.625, 15.625])


@both
def test_a_row_of_weight_zero_keeps_its_place_and_has_no_effect(family, target):
    model, rest = family().fit(X, target, np.arange(60) != 7), np.arange(60) != 7
    assert model.leverage_[7] == 0
    assert not model.influence(X[:4])[:, 7].any()
    assert len(model.diagnostics()) == 60
    assert_allclose(model.leverage_[rest], family().fit(X[rest], target[rest]).leverage_)
    assert_allclose(model.loo_predict("latent")[7], model.predict_latent(X)[0][7])


@both
def test_removing_a_weight_of_two_removes_both_copies(family, target):
    weighted = family().fit(X, target, np.r_[2, np.ones(59)])
    copied = family().fit(np.r_[X, X[:1]], np.r_[target, target[:1]])
    assert_allclose(weighted.coef_, copied.coef_, atol=1e-9)
    assert_allclose(
        weighted.predict_without(X, [0], "latent"), copied.predict_without(X, [0, 60], "latent")
    )


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("scales", [1, [1e5, 1, 1e-4, 1, 1, 1, 1, 1]])
def test_collinear_columns_without_a_penalty_give_the_minimum_norm_fit(scales, container):
    full = np.c_[X, one_hot, np.full(60, 0.1)]
    with pytest.warns(UserWarning, match=r"columns \[3, 4, 5, 6, 7\]"):
        model = MemorableRidge(0).fit(container(full * scales), y)
    expected = np.linalg.pinv(full - full.mean(0), rcond=1e-10) @ y
    assert_allclose(model.coef_ * scales, expected, atol=1e-9)
    assert_allclose(model.leverage_.sum(), 7)


def test_collinear_logistic_columns_sum_their_leverage_to_the_rank():
    with pytest.warns(UserWarning, match=r"columns \[3, 4, 5, 6\]"):
        model = MemorableLogistic(np.inf).fit(np.c_[X, one_hot], labels)
    reduced = MemorableLogistic(np.inf).fit(np.c_[X, one_hot[:, 1:]], labels)
    assert_allclose(model.leverage_, reduced.leverage_, atol=1e-8)
    assert_allclose(model.leverage_.sum(), 7)
    assert abs(model.coef_[0, 3:].sum()) < 1e-9


@pytest.mark.parametrize("alpha", [0, 1e-14])
def test_an_ill_conditioned_basis_gives_the_leverage_of_an_orthogonal_one(alpha):
    t = np.linspace(1, 2, 60)
    powers = t[:, None] ** np.arange(1, 8)
    model = MemorableRidge(alpha).fit(powers, y)
    stacked = np.r_[np.c_[np.ones(60), powers], alpha**0.5 * np.eye(8)[1:]]
    basis = np.linalg.qr(stacked)[0][:60]
    assert np.linalg.cond(stacked) > 1e8
    assert_allclose(model.leverage_, (basis**2).sum(1), atol=1e-7)
    assert_allclose(y - model.residuals_, basis @ (basis.T @ y), atol=1e-6)


@both
def test_a_huge_offset_changes_no_score(family, target):
    moved, model = family().fit(X + 1e7, target), family().fit(X, target)
    assert_allclose(moved.leverage_, model.leverage_, atol=1e-7)
    assert_allclose(moved.residuals_, model.residuals_, atol=1e-7)


def test_wide_unscaled_data_keeps_its_leave_one_out_exact():
    wide = 1e5 * np.random.default_rng(1).normal(size=(20, 300))
    model = MemorableRidge().fit(wide, y[:20])
    refits = [
        Ridge(solver="svd").fit(np.delete(wide, i, 0), np.delete(y[:20], i)).predict(wide[[i]])[0]
        for i in range(20)
    ]
    assert 1 - model.leverage_.min() < 1e-11
    assert_allclose(model.loo_predict(), refits, atol=1e-8)


def test_a_category_seen_once_is_named_and_can_be_refitted():
    lonely = np.c_[X, np.arange(60) == 11]
    with pytest.warns(UnreliableScoresWarning, match=r"row \[11\].*undefined"):
        model = MemorableRidge(0).fit(lonely, y)
    assert_allclose(model.leverage_[11], 1)
    with pytest.warns(UnreliableScoresWarning, match=r"row \[11\]"):
        assert np.flatnonzero(np.isnan(model.loo_predict())).tolist() == [11]
    rest = MemorableRidge(0).fit(np.delete(X, 11, 0), np.delete(y, 11))
    assert_allclose(model.loo_predict(refine=True)[11], rest.predict(X[[11]])[0])
    for group in ([11], np.arange(20)):
        with pytest.raises(ValueError, match="do not determine"):
            model.predict_without(lonely, group)


def test_twin_outliers_mask_each_other_until_both_go():
    twins, targets = np.r_[X, [[200, 0, 0]] * 2], np.r_[y, -200, -200]
    model, query = MemorableRidge().fit(twins, targets), [[1.0, 0, 0]]
    together = model.predict(query) - model.predict_without(query, [60, 61])
    assert np.abs(model.influence(query)[0, 60:]).max() < 0.01 < 1 < abs(together[0])
    assert_allclose(model.predict_without(query, [60, 61]), Ridge().fit(X, y).predict(query))


@pytest.mark.parametrize(
    ("rows", "classes"),
    [
        (X, X[:, 0] > 0),
        (X, np.digitize(X[:, 0], [-0.5, 0.5])),
        (np.c_[X, (labels == 1) & (np.arange(60) < 9)], labels),
    ],
    ids=["binary", "softmax", "in part"],
)
@pytest.mark.filterwarnings("ignore:Leverage is 1")
def test_separable_classes_are_named_and_score_finitely(rows, classes):
    with pytest.warns(ConvergenceWarning, match="separable"):
        model = MemorableLogistic(np.inf).fit(rows, classes)
    assert np.isfinite(model.residuals_).all()
    assert model.leverage_.sum() > 1


def test_saturated_logits_keep_their_ranking():
    model = MemorableLogistic(1e4).fit(100 * X, X[:, 0] > 0)
    margin = np.abs(model.decision_function(100 * X))
    assert margin.max() > 100
    assert_allclose(np.log(model.memorability("lambda")[margin < 600]), -margin[margin < 600], 1e-4)


def test_a_fit_stopped_early_says_that_its_scores_are_unreliable():
    with pytest.warns(ConvergenceWarning, match="scores are unreliable"):
        MemorableLogistic(max_iter=1).fit(X, labels)


@pytest.mark.parametrize("n", [2, 60], ids=["wide", "tall"])
def test_overflow_is_an_error(n):
    with pytest.raises(ValueError, match="overflow"):
        MemorableRidge().fit(1e200 * X[:n], y[:n])


def test_a_column_of_targets_is_a_vector():
    column, vector = MemorableRidge().fit(X, y[:, None]), MemorableRidge().fit(X, y)
    pd.testing.assert_frame_equal(column.diagnostics(), vector.diagnostics())
    actual, expected = column.loo_predict(), vector.loo_predict()
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert actual.shape == y.shape
    assert_allclose(actual, expected)


@pytest.mark.parametrize("density", [0.01, 0.2])
@pytest.mark.parametrize("family", [MemorableRidge, MemorableLogistic])
def test_sparse_rows_are_never_made_dense_whole(family, density, monkeypatch):
    rows = sparse.random(15_000, 20, density=density, random_state=0, format="csr")
    target = np.arange(15_000) % 3
    dense = family().fit(rows.toarray(), target)
    sizes, toarray = [0], sparse.csr_matrix.toarray
    monkeypatch.setattr(
        sparse.csr_matrix, "toarray", lambda self: sizes.append(self.shape[0]) or toarray(self)
    )
    model = family().fit(rows, target)
    assert_allclose(model.leverage_, dense.leverage_, atol=1e-9)
    assert_allclose(model.influence(rows[:3]), dense.influence(rows[:3]), atol=1e-9)
    assert max(sizes) < 15_000 / 3


def test_later_changes_to_x_are_harmless_or_refused():
    small = X.copy()
    model = MemorableRidge().fit(small, y)
    before = model.influence(X[:2])
    small *= 2
    assert_allclose(model.influence(X[:2]), before)

    large = np.random.default_rng(0).normal(size=(430_000, 10))
    model = MemorableRidge().fit(large, large.sum(1))
    assert np.isfinite(model.influence(large[:1])).all()
    large[5, 2] += 1
    with pytest.raises(ValueError, match="changed in place"):
        model.influence(large[:1])


def test_auto_approximates_what_is_too_large_and_exact_is_refused_at_once():
    rows = sparse.identity(400_000, format="csr")
    target = np.arange(400_000) % 2
    tracemalloc.start()
    with pytest.raises(MemoryError, match=r"GB.*hessian='diag'"):
        MemorableLogistic(hessian="exact").fit(rows, target)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1e8
    assert MemorableLogistic().fit(rows[:13_000, :13_000], target[:13_000]).hessian_ == "diag"
