import numpy as np
import pytest
import statsmodels.api as sm
from cleanlab.filter import find_label_issues as cleanlab_issues
from scipy.special import expit
from scipy.stats import norm
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score, f1_score

from memorable import MemorableLogistic, MemorableRidge, UnreliableScoresWarning, find_label_issues
from memorable.applications.labels.one_fit import moderated
from memorable.estimators.unwrap import unwrap
from tests.applications.cases import blobs, each_classifier, each_regressor, gp, line, net


def wrong(table):
    return sorted(table.row[table.verdict == "probably wrong"])


@each_classifier
@pytest.mark.parametrize("n_classes", [2, 3])
def test_flipped_labels_come_first_with_their_true_label(model, n_classes):
    X, clean = blobs(n_classes, spread=0.6)
    y = clean.copy()
    y[[4, 31]] = (y[[4, 31]] + 1) % n_classes
    table = find_label_issues(model, X, y)
    assert sorted(table.row[:2]) == wrong(table) == [4, 31]
    assert table.score.is_monotonic_decreasing
    np.testing.assert_array_equal(table.given_label, y[table.row])
    np.testing.assert_array_equal(table.suggested_label, clean[table.row])


@each_regressor
def test_corrupted_targets_come_first_in_either_direction(model):
    X, y = line()
    clean = y.copy()
    y[[4, 31]] += [3, -3]
    table = find_label_issues(model, X, y)
    assert sorted(table.row[:2]) == wrong(table[:2]) == [4, 31]
    np.testing.assert_allclose(table.suggested_label[:2], clean[table.row[:2]], atol=1)


def test_least_squares_scores_are_the_standardized_residuals_on_a_robust_scale():
    X, y = line(30)
    fit = sm.OLS(y, sm.add_constant(X)).fit().get_influence()
    expected = abs(fit.resid_studentized_internal)
    table = find_label_issues(MemorableRidge(alpha=0), X, y).sort_index()
    np.testing.assert_allclose(table.score, expected * norm.ppf(0.75) / np.median(expected))
    np.testing.assert_allclose(table.suggested_label, y - fit.resid_press)


def test_the_logits_that_are_judged_are_a_refits_averaged_over_its_posterior():
    X, y = blobs(spread=2.0, n_rows=60)
    fit = unwrap(MemorableLogistic(), X, y).fit
    odds = moderated(fit, fit.likelihood.logits(fit.scores.loo_latent).numpy(), y).sum(1)
    design, z = sm.add_constant(X), norm.ppf((np.arange(2000) + 0.5) / 2000)
    for row in np.argsort(-odds)[:8]:
        others = np.arange(60) != row
        refit = LogisticRegression(solver="newton-cholesky", tol=1e-10).fit(X[others], y[others])
        curvature = refit.predict_proba(X).prod(1) * others
        hessian = design.T * curvature @ design + np.diag([0, 1, 1])
        spread = np.sqrt(design[row] @ np.linalg.solve(hessian, design[row]))
        p = expit(refit.decision_function(X[[row]]) + spread * z).mean()
        assert expit(odds[row]) == pytest.approx(1 - p if y[row] else p, abs=0.01)


def test_a_rare_row_is_told_from_a_wrong_one():
    X, y = line()
    X[0], y[0] = [12, 0], 12.0
    y[1] += 3
    verdict = find_label_issues(MemorableRidge(alpha=0), X, y).verdict
    assert (verdict[0], verdict[1], verdict[2]) == ("rare but right", "probably wrong", "ordinary")


def test_a_lone_row_far_from_the_others_is_not_called_wrong_by_a_gp():
    X, y = blobs(spread=0.6)
    X[0], y[0] = [-14, 0], 1
    y[1] = 1 - y[1]
    verdict = find_label_issues(gp(), X, y).verdict
    assert (verdict[0], verdict[1]) == ("rare but right", "probably wrong")


def test_normal_noise_alone_seldom_raises_an_alarm():
    alarms = [bool(wrong(find_label_issues(MemorableRidge(), *line(500, s)))) for s in range(60)]
    assert np.mean(alarms) < 0.17


def test_an_exact_fit_has_no_issues_but_the_real_one():
    X, _ = line()
    y = X @ [1.0, 2.0]
    assert wrong(find_label_issues(MemorableRidge(alpha=0), X, y)) == []
    assert wrong(find_label_issues(MemorableRidge(), X, 0 * y)) == []
    y[5] += 1
    assert wrong(find_label_issues(MemorableRidge(alpha=0), X, y)) == [5]


@pytest.mark.parametrize("make", [gp, net])
@pytest.mark.parametrize("level", [-2.0, 3.0])
def test_a_count_far_from_its_rate_is_found_among_small_or_large_counts(make, level):
    X, _ = line(120)
    y = np.random.default_rng(0).poisson(np.exp(level + 0.3 * X[:, 0])).astype(float)
    row = int(np.argmin((X**2).sum(1)))
    y[row] = 8 + 3 * y[row]
    assert wrong(find_label_issues(make(likelihood="poisson"), X, y)) == [row]


def test_each_of_several_targets_has_its_own_scale():
    X, y = line()
    Y = np.c_[1e6 * y, line(seed=1)[1]]
    Y[9, 1] += 10
    table = find_label_issues(MemorableRidge(), X, Y)
    assert wrong(table) == [9]
    assert table.given_label_1[9] == Y[9, 1]


def test_a_row_of_weight_zero_is_still_judged():
    X, y = line()
    y[3] += 3
    model = MemorableRidge().fit(X, y, sample_weight=np.arange(80) != 3)
    assert wrong(find_label_issues(model)) == [3]


def test_a_row_that_nothing_else_determines_has_no_score():
    X, y = line()
    X = np.c_[X, np.arange(80) == 6]
    with pytest.warns(UnreliableScoresWarning, match=r"row \[6\]"):
        last = find_label_issues(MemorableRidge(alpha=0), X, y).iloc[-1]
    assert (last.row, last.verdict) == (6, "rare but right")
    assert np.isnan(last.score)


def test_the_default_cut_and_cleanlab_both_recover_flipped_digits():
    X, clean = load_digits(return_X_y=True)
    rng = np.random.default_rng(1)
    flipped = rng.random(len(X)) < 0.1
    y = (clean + flipped * rng.integers(1, 10, len(X))) % 10
    model = MemorableLogistic(C=0.1).fit(X / 16, y)
    table = find_label_issues(model).sort_index()
    assert average_precision_score(flipped, table.score) > 0.95
    assert f1_score(flipped, table.verdict == "probably wrong") > 0.85
    assert f1_score(flipped, cleanlab_issues(y, model.loo_predict("predict_proba"), n_jobs=1)) > 0.8


def test_the_threshold_moves_the_cut():
    table = find_label_issues(MemorableRidge(), *line(), threshold=1.5)
    assert wrong(table) == sorted(table.row[table.score > 1.5]) != []
    with pytest.raises(ValueError, match="threshold"):
        find_label_issues(MemorableRidge(), *line(), threshold=np.nan)


def test_a_second_device_gives_the_same_table(second_device):
    X, y = line(20)
    tables = [find_label_issues(MemorableRidge(device=d), X, y) for d in ("cpu", second_device)]
    np.testing.assert_allclose(tables[0].score, tables[1].score)


@pytest.mark.parametrize("scale", [0.01, 100])
def test_the_scale_of_the_weights_changes_no_least_squares_score(scale):
    X, y = line(30)
    weight = 1.0 + np.arange(30) % 3
    scores = [
        find_label_issues(MemorableRidge(alpha=0).fit(X, y, each)).sort_index().score
        for each in (weight, scale * weight)
    ]
    np.testing.assert_allclose(*scores)


def test_rows_of_weight_zero_change_no_other_score():
    X, y = line(30)
    masked = MemorableRidge().fit(np.r_[X, X], np.r_[y, np.full(30, -999)], np.repeat([1, 0], 30))
    np.testing.assert_allclose(
        find_label_issues(masked).sort_index().score[:30],
        find_label_issues(MemorableRidge(), X, y).sort_index().score,
    )
