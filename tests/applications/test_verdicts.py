"""Verdicts on data as people hold it: rare classes, memorised labels, weights, piles of zeros."""

import numpy as np
import pytest
import statsmodels.api as sm
import torch
from cleanlab.filter import find_label_issues as cleanlab_issues
from scipy import sparse
from scipy.special import expit, logit
from scipy.stats import norm
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedKFold, cross_val_predict
from torch import nn

from memorable import (
    MemorableGLM,
    MemorableLogistic,
    MemorableNet,
    MemorableRidge,
    UnreliableScoresWarning,
    find_label_issues,
)
from memorable.applications import neighbours
from tests.applications.cases import blobs, gp, line, net

unconverged = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
CLASSICAL = ["cooks_distance", "standardized_residual", "studentized_residual"]


def flagged(*args, **options):
    table = find_label_issues(*args, **options).sort_values("row")
    return (table.verdict == "probably wrong").to_numpy()


def listed(*args, **options):
    """The longer list, which is the one that compares with cleanlab's."""
    table = find_label_issues(*args, **options).sort_values("row")
    return table.verdict.isin(["probably wrong", "possibly wrong"]).to_numpy()


def two_classes(share, seed, n_rows=1500):
    rng = np.random.default_rng(seed)
    y = (np.arange(n_rows) < share * n_rows).astype(int)
    return rng.normal(size=(n_rows, 3)) + 1.5 * y[:, None], y, rng


def overtrained(X, y, n_outputs, loss):
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(X.shape[1], 96), nn.ReLU(), nn.Linear(96, n_outputs))
    optimizer = torch.optim.Adam(module.parameters(), 0.03)
    for _ in range(300):
        optimizer.zero_grad()
        loss(module(torch.tensor(X, dtype=torch.float32)), torch.tensor(y)).backward()
        optimizer.step()
    return module


@pytest.mark.parametrize("share", [0.01, 0.05, 0.2, 0.5])
def test_at_any_class_share_the_verdict_keeps_up_with_cleanlab(share):
    counts = np.zeros((2, 2))  # ours and theirs: the clean rows flagged, and the flips found
    for seed, rate in enumerate([0, 0, 0.03, 0.03]):
        X, clean, rng = two_classes(share, seed)
        flipped = rng.random(len(X)) < rate
        y = clean ^ flipped
        folds = StratifiedKFold(shuffle=True, random_state=0)  # in order, one would get every flip
        p = cross_val_predict(LogisticRegression(), X, y, cv=folds, method="predict_proba")
        found = np.array([listed(MemorableLogistic(), X, y), cleanlab_issues(y, p, n_jobs=1)])
        counts += found.astype(int) @ np.c_[~flipped, flipped]
    # The rows at the ends of the lists differ by chance. Ours is the longer only for rows that are
    # probably wrong, so each clean row beyond that must come with two more flips.
    chance = 1 + 0.03 * counts[1]
    assert counts[0, 0] <= counts[1, 0] + chance[0] + max(0, counts[0, 1] - counts[1, 1]) / 2
    assert counts[0, 1] >= counts[1, 1] - chance[1]


@pytest.mark.parametrize("class_weight", [None, "balanced"])
def test_a_clean_rare_class_is_not_wrong_for_being_rare(class_weight):
    X, y, _ = two_classes(0.02, 0)
    found = flagged(MemorableLogistic(class_weight=class_weight), X, y)
    assert found[y == 1].mean() < 0.25
    assert found.mean() < 0.01


def test_the_score_is_the_true_log_odds_of_a_wrong_label():
    rng = np.random.default_rng(0)
    true, stray = rng.normal(-2, 4, 40_000), np.array([0.1, 0.02])  # to label 0, and to label 1
    p = stray[1] + (1 - stray.sum()) * expit(true)
    y = (rng.random(len(p)) < p).astype(int)
    miscalibrated = expit(0.4 * true + 1)
    table = find_label_issues(y=y, pred_probs=np.c_[1 - miscalibrated, miscalibrated])
    wrong = np.where(y, stray[1] * expit(-true) / p, stray[0] * expit(true) / (1 - p))
    near = abs(logit(wrong)) < 4
    np.testing.assert_allclose(table.sort_index().score[near], logit(wrong[near]), atol=0.3)


def test_the_order_of_rows_the_names_of_classes_and_sparsity_change_no_score():
    X, y = blobs(3, spread=1.5)
    order, names = np.random.default_rng(0).permutation(len(y)), np.array(["c", "a", "b"])
    table = find_label_issues(MemorableLogistic(), X, y).sort_index().iloc[order]
    other = find_label_issues(MemorableLogistic(), sparse.csr_array(X[order]), names[y[order]])
    np.testing.assert_allclose(other.sort_index().score, table.score, atol=1e-4)
    assert other.sort_index().verdict.tolist() == table.verdict.tolist()


def test_labels_of_weight_zero_change_no_other_score():
    X, y = blobs(spread=1.5)
    masked = MemorableLogistic().fit(np.r_[X, X], np.r_[y, 1 - y], np.repeat([1, 0], len(y)))
    np.testing.assert_allclose(
        find_label_issues(masked).sort_index().score[: len(y)],
        find_label_issues(MemorableLogistic(), X, y).sort_index().score,
        atol=1e-4,
    )


@unconverged
@pytest.mark.parametrize("most_rows", [10_000, 200])
def test_a_network_that_memorised_wrong_labels_says_so_and_finds_them(most_rows, monkeypatch):
    monkeypatch.setattr(neighbours, "_EXACT", most_rows)
    monkeypatch.setattr(neighbours, "_CELL", 10)
    X, clean = load_digits(n_class=4, return_X_y=True)
    X, clean, flipped = X[:300] / 16, clean[:300], np.arange(300) % 11 == 0
    y = (clean + flipped * (1 + np.arange(300) % 3)) % 4
    module = overtrained(X, y, 4, nn.functional.cross_entropy)
    model = MemorableNet(module, max_epochs=0, hessian="kron").fit(X, y)
    assert model.score(X, y) == 1
    with pytest.warns(UnreliableScoresWarning, match="memorised its labels.*Retrain"):
        table = find_label_issues(model).sort_index()
    found = table.verdict.isin(["probably wrong", "possibly wrong"])
    assert found[flipped].mean() > 0.7
    assert found[~flipped].mean() < 0.03
    assert (table.suggested_label == clean)[found & flipped].mean() > 0.9
    assert "rare but right" not in set(table.verdict)


def test_a_network_that_memorised_its_targets_calls_no_row_right():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(60, 5))
    y = (X[:, :1] + 0.1 * rng.normal(size=(60, 1)) + 5 * (np.arange(60) < 3)[:, None]).astype("f4")
    module = overtrained(X, y, 1, nn.functional.mse_loss)
    model = MemorableNet(module, likelihood="gaussian", max_epochs=0).fit(X, y[:, 0])
    with pytest.warns(UnreliableScoresWarning, match="memorised its targets"):
        assert "rare but right" not in set(find_label_issues(model).verdict)


def test_a_linear_model_that_memorised_wrong_labels_is_refitted_without_them():
    rng = np.random.default_rng(0)
    X, clean = blobs(spread=0.6, n_rows=120)
    X, flipped = np.c_[X, 0.3 * np.eye(120)], rng.random(120) < 0.06  # a column for each row
    model = MemorableLogistic(C=1e5).fit(X, clean ^ flipped)
    assert model.score(X, clean ^ flipped) == 1
    np.testing.assert_array_equal(flagged(model), flipped)


def test_precision_weights_give_the_standardized_residuals_of_weighted_least_squares():
    X, y = line(40)
    weight = np.exp(np.random.default_rng(0).uniform(0, 6, 40))
    root = np.sqrt(weight)
    fit = sm.OLS(root * y, root[:, None] * sm.add_constant(X)).fit()
    expected = abs(fit.get_influence().resid_studentized_internal)
    table = find_label_issues(MemorableRidge(alpha=0).fit(X, y, weight)).sort_index()
    np.testing.assert_allclose(table.score, expected * norm.ppf(0.75) / np.median(expected))


@pytest.mark.parametrize("make", [gp, net])
def test_a_rate_is_judged_by_its_exposure(make):
    rng = np.random.default_rng(1)
    X, exposure = rng.normal(size=(150, 1)), np.exp(rng.uniform(-1, 6, 150))
    mean = exposure * np.exp(0.2 * X[:, 0])
    counts, row = rng.poisson(mean), np.argmax(exposure * (abs(X[:, 0]) < 0.5))
    counts[row] = mean[row] + 8 * np.sqrt(mean[row])
    model = make(likelihood="poisson").fit(X, counts / exposure, exposure)
    assert np.flatnonzero(flagged(model)).tolist() == [row]


@pytest.mark.parametrize("share", [0.3, 0.7, 0.95])
@pytest.mark.parametrize("predictable", [True, False])
def test_a_pile_at_one_value_makes_no_outliers_of_the_rest_and_hides_none(share, predictable):
    rng = np.random.default_rng(0)
    rest = np.arange(600) >= share * 600
    X = np.c_[rest * predictable, rest * rng.normal(size=600)]
    y = 7.5 + rest * rng.normal(10, 2, 600)
    y[-1] += 30
    assert np.flatnonzero(flagged(MemorableRidge(alpha=1e-6), X, y)).tolist() == [599]


@pytest.mark.parametrize("likelihood", ["poisson", "gamma", "tweedie"])
def test_a_glm_judges_a_rate_by_its_exposure_whatever_the_zeros(likelihood):
    rng = np.random.default_rng(0)
    X, exposure = rng.normal(size=(1000, 2)), np.exp(rng.uniform(-2, 1, 1000))
    exposure[0] = 500
    claims = rng.poisson(0.2 * exposure * np.exp(0.3 * X[:, 0]))  # mostly none
    total = {
        "poisson": claims,
        "gamma": rng.gamma(20 * exposure, np.exp(0.3 * X[:, 0])),
        "tweedie": rng.gamma(claims, 1000),
    }[likelihood]
    y = total / exposure
    model = MemorableGLM(1e-6, likelihood=likelihood)
    assert flagged(model.fit(X, y, exposure)).sum() <= 1
    y[0] *= 5
    assert y[0] < y.max() or likelihood == "gamma"  # only its exposure gives it away
    table = find_label_issues(model.fit(X, y, exposure))
    assert (table.row.iloc[0], table.verdict.iloc[0]) == (0, "probably wrong")
    assert (table.verdict == "probably wrong").sum() <= 2


@pytest.mark.parametrize("likelihood", ["gamma", "tweedie"])
def test_an_exact_glm_has_no_cooks_distance_and_no_verdict(likelihood):
    X, _ = line()
    model = MemorableGLM(0, likelihood=likelihood).fit(X, 1e4 * np.exp(X @ [0.3, -0.7]))
    assert (model.diagnostics().cooks_distance == 0).all()
    assert not flagged(model).any()


def test_counts_that_are_mostly_zero_make_no_outliers_of_the_rest():
    rng = np.random.default_rng(0)
    y = rng.poisson(20, 150) * (np.arange(150) < 12)
    assert not flagged(gp(likelihood="poisson"), rng.normal(size=(150, 1)), y).any()


@unconverged
@pytest.mark.parametrize("factor", [1.1, 3])
def test_a_network_finds_just_the_wrong_one_among_large_counts(factor):
    X, _ = line(150)
    y = np.random.default_rng(0).poisson(1e7 * np.exp(0.3 * X[:, 0])).astype(float)
    row = int(np.argmin((X**2).sum(1)))
    y[row] *= factor
    assert np.flatnonzero(flagged(net(likelihood="poisson"), X, y)).tolist() == [row]


@pytest.mark.parametrize(
    ("scale", "offset", "dtype"), [(1, 0, "f8"), (1e-9, 0, "f8"), (1, 1e9, "f8"), (1, 0, "f4")]
)
def test_rounding_error_gives_no_diagnostics_and_no_verdict(scale, offset, dtype):
    X, noisy = line()
    X, beta = X.astype(dtype), np.array([0.3, -1.7], dtype)
    Y = np.c_[scale * (X @ beta) + offset, noisy]
    exact, alone, both = (MemorableRidge(alpha=0).fit(X, y).diagnostics() for y in (*Y.T, Y))
    assert (exact.cooks_distance == 0).all()
    assert exact[CLASSICAL[1:]].isna().all(axis=None)
    np.testing.assert_allclose(both.cooks_distance, alone.cooks_distance / 2)
    assert not flagged(MemorableRidge(alpha=0), X, Y[:, 0]).any()


@pytest.mark.parametrize(("scale", "offset"), [(1e-9, 0), (1, 1e11)])
def test_small_real_errors_are_not_taken_for_rounding(scale, offset):
    X, y = line()
    models = [MemorableRidge(alpha=0).fit(X, each) for each in (y, scale * y + offset)]
    np.testing.assert_allclose(*(m.diagnostics()[CLASSICAL] for m in models), atol=1e-3)
    np.testing.assert_allclose(
        *(find_label_issues(m).sort_index().score for m in models), atol=1e-3
    )


def test_the_one_error_in_exact_data_has_an_infinite_studentized_residual():
    X, _ = line()
    for row in range(6):
        y = X @ [0.3, -1.7] + (np.arange(len(X)) == row)
        table = MemorableRidge(alpha=0).fit(X, y).diagnostics()
        assert np.flatnonzero(np.isinf(table.studentized_residual)).tolist() == [row]


@pytest.mark.parametrize("step", [3, 5])
def test_one_class_always_taken_for_the_next_is_found_as_cleanlab_finds_it(step):
    X, clean = load_digits(return_X_y=True)
    wrong, model = np.arange(len(X)) % step == 0, LogisticRegression(max_iter=1000)
    y = (clean + wrong) % 10
    ours = listed(model, X / 16, y)
    p = cross_val_predict(model, X / 16, y, method="predict_proba")
    theirs = cleanlab_issues(y, p, n_jobs=1)
    assert (ours & wrong).sum() > 0.95 * (theirs & wrong).sum()
    assert wrong[ours].mean() > 0.95 * wrong[theirs].mean()


def test_a_formula_that_overturns_most_labels_gives_way_to_the_neighbours():
    X, clean = load_digits(return_X_y=True)
    X, wrong = X[:400] / 16, np.arange(400) % 10 == 0
    y = (clean[:400] + wrong * (1 + np.arange(400) // 10 % 9)) % 10
    net = MemorableNet(max_epochs=10, prior_precision=1e-6, hessian="kron", random_state=0)
    net.set_params(hidden_layer_sizes=(2000,))
    with pytest.warns(UnreliableScoresWarning, match="neighbours"):
        table = find_label_issues(net, X, y).sort_values("row")
    assert wrong[np.argsort(-table.score.to_numpy())[:40]].mean() > 0.75
