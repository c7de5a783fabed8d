"""The statistics, on outputs that are additive by construction."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from memorable import MemorableLogistic, UnreliableScoresWarning, plan_budget
from memorable.datamodel.weights.equations import Equations, Guess
from memorable.datamodel.weights.regression import Regression, Targets
from memorable.datamodel.weights.tally import Columns, Record, Sums
from tests.datamodel.helpers import (
    Additive,
    additive_data,
    classification,
    few_subsets,
    fitted,
    relative_error,
)

pytestmark = few_subsets


def simulate(kind, truth, n_subsets, noise, paired=False, own=None, seed=1):
    rng = np.random.default_rng(seed)
    masks = rng.random((n_subsets // (1 + paired), 1, truth.shape[1])) < 0.5
    masks = np.concatenate([masks, ~masks], 1) if paired else masks
    outputs = 1e6 + masks @ truth.T + noise * rng.normal(size=(*masks.shape[:2], len(truth)))
    own = np.full(len(truth), -1) if own is None else own
    tally = kind(Columns(len(truth), own), truth.shape[1], paired)
    tally.add(masks[:5], outputs[:5])
    tally.add(masks[5:], outputs[5:])
    return tally, masks, outputs


def regress(record, guide=None):
    equations = Equations(record, np.ones(len(record.mask_sum), dtype=bool))
    return equations.solve(None if guide is None else Guess(guide, np.zeros(0), np.zeros(0)))


def test_difference_is_the_mean_with_minus_the_mean_without():
    sums, masks, outputs = simulate(Sums, additive_data(6, 3)[1], 40, 0.3)
    estimate = sums.difference()
    for i in range(6):
        inside, outside = outputs[masks[..., i]], outputs[~masks[..., i]]
        pooled = (len(inside) * inside.var(0) + len(outside) * outside.var(0)) / 38
        assert_allclose(estimate.weights[:, i], inside.mean(0) - outside.mean(0), atol=1e-8)
        errors = np.sqrt(pooled * (1 / len(inside) + 1 / len(outside)))
        assert_allclose(estimate.errors[:, i], errors, rtol=1e-7)


@pytest.mark.parametrize("n_subsets", [12, 60])
def test_regression_is_the_dense_gaussian_posterior_at_its_penalty(n_subsets):
    record, _, _ = simulate(Record, additive_data(20, 3)[1], n_subsets, 0.2)
    equations = Equations(record, np.ones(20, dtype=bool))
    spread = np.linspace(0.2, 3, 20)
    design, turn = equations.design.respread(spread)
    targets = Targets(turn @ equations.y, 0 * equations.y, equations.rest, np.full(3, -1))
    fit = Regression(design, targets)
    weights, errors = fit.weights(slice(None), 0.0)
    x, y = record.equations()
    for j, noise in enumerate(fit.variance * fit.noise):
        covariance = np.linalg.inv(x.T @ x / noise + np.diag(1 / (fit.weight_variance[j] * spread)))
        assert_allclose(weights[j], covariance @ x.T @ y[:, j] / noise, atol=1e-8)
        assert_allclose(errors[j], np.sqrt(np.diag(covariance)), rtol=1e-6)


@pytest.mark.parametrize("paired", [False, True])
@pytest.mark.parametrize("n_subsets", [64, 200, 600])
@pytest.mark.parametrize("method", ["difference", "regression", "guided"])
def test_95_percent_intervals_cover_90_to_98_percent(method, n_subsets, paired):
    truth = additive_data(150, 40)[1]
    guide = 0.6 * (truth + 0.5 * additive_data(150, 40, seed=5)[1])
    kind = Sums if method == "difference" else Record
    tally, _, _ = simulate(kind, truth, n_subsets, 0.15, paired)
    if method == "difference":
        estimate = tally.difference()
    else:
        estimate = regress(tally, guide if method == "guided" else None)
    assert 0.90 <= (abs(estimate.weights - truth) < 1.96 * estimate.errors).mean() <= 0.98


@pytest.mark.parametrize("n_subsets", [64, 400])
def test_a_misleading_guide_does_no_harm_and_a_good_one_helps(n_subsets):
    truth, other = (additive_data(150, 40, seed)[1] for seed in (0, 5))
    record, _, _ = simulate(Record, truth, n_subsets, 0.3)
    plain = relative_error(regress(record).weights, truth)
    lopsided = other * np.exp(2 * np.random.default_rng(0).normal(size=150))
    for guide in (100 * other, lopsided, truth[::-1], 0 * truth):
        assert relative_error(regress(record, guide).weights, truth) < 1.02 * plain
    for scale in (0.01, 1, -1):
        helped = regress(record, scale * (truth + 0.1 * other))
        assert relative_error(helped.weights, truth) < 0.3 * plain


def test_a_large_own_weight_is_not_shrunk_with_the_rest():
    truth, own = additive_data(300, 60)[1], np.arange(60)
    truth[own, own] = np.where(own % 3, 0, 4)
    estimate = regress(simulate(Record, truth, 64, 0.1, own=own)[0])
    weights, errors = estimate.weights[own, own], estimate.errors[own, own]
    assert weights[::3].mean() == pytest.approx(4, rel=0.05)
    assert (abs(weights - truth[own, own]) < 1.96 * errors).mean() >= 0.88


@pytest.mark.parametrize(
    ("noise", "n_repeats", "q"), [(0.0, 1, 0.5), (1.0, 1, 0.5), (1.0, 3, 0.5), (0.5, 1, 0.2)]
)
def test_the_variance_over_repeated_runs_matches_the_formula(noise, n_repeats, q):
    data, truth = additive_data(20, 20)
    settings = {"weight_estimator": "difference", "n_validation": 0, "self_influence": False}
    settings |= {"n_subsets": 80, "n_repeats": n_repeats, "inclusion_prob": q}
    runs = [fitted(Additive(noise), data, random_state=s, **settings) for s in range(6)]
    weights = np.array([run.weights_ for run in runs])
    expected = (1 - truth**2 + noise**2 / (n_repeats * q * (1 - q))) / 80
    assert weights.var(0, ddof=1).mean() == pytest.approx(expected.mean(), rel=0.15)
    assert (weights.mean(0) * truth).sum(1).mean() == pytest.approx(1, abs=0.06)
    reported = np.mean([run.weights_se_**2 for run in runs])
    assert reported == pytest.approx(expected.mean(), rel=0.15)


def test_the_variance_of_a_real_model_matches_the_plan_from_its_own_omega():
    data = classification(n_rows=200, n_candidates=40, n_queries=30)
    settings = {"weight_estimator": "difference", "n_subsets": 100, "self_influence": False}
    runs = [fitted(MemorableLogistic(), data, random_state=s, **settings) for s in range(20)]
    omega = np.mean([run.omega_ for run in runs])
    plan = plan_budget(
        noise_variance=0, omega=omega, n_candidates=40, n_repeats=1, signal=1, n_subsets=100
    )
    variance = np.var([run.weights_ for run in runs], axis=0, ddof=1).mean()
    assert variance == pytest.approx(plan.weight_variance, rel=0.15)


@pytest.mark.parametrize(("q", "n_repeats"), [(0.5, 1), (0.2, 3)])
def test_noise_and_omega_are_measured_whatever_the_seeds_share(q, n_repeats):
    data, _ = additive_data(30, 200)
    learner = Additive(noise=0.6, shared_noise=0.8)
    model = fitted(learner, data, inclusion_prob=q, n_repeats=n_repeats, n_subsets=60)
    assert model.noise_variance_ == pytest.approx(1, rel=0.08)
    assert model.omega_ == pytest.approx(1, rel=0.15)


@pytest.mark.parametrize("method", ["difference", "regression"])
def test_omega_leaves_out_the_weight_of_a_query_on_itself(method):
    data, _ = additive_data(12, 2)
    for queries in (None, data["X"][3:6]):
        model = fitted(Additive(own=5.0), {**data, "X_query": queries}, weight_estimator=method)
        assert model.omega_ < 1e-6
        assert_allclose(model.self_influence_, 5, atol=1e-4)


def test_enough_subsets_recover_an_additive_model_exactly():
    data, truth = additive_data(10, 4)
    model = fitted(Additive(), data, inclusion_prob=0.3, n_subsets=60)
    masks = np.random.default_rng(0).random((5, 10)) < 0.8
    assert_allclose(model.weights_, truth, atol=1e-7)
    assert_allclose(model.intercept_, 3, atol=1e-7)
    assert_allclose(model.predict_subset(masks), 3 + masks @ truth.T, atol=1e-7)
    assert model.additivity_ == pytest.approx(1)


def test_prediction_from_the_centre_has_a_quarter_of_the_variance():
    data, truth = additive_data(40, 300)
    model = fitted(Additive(noise=1.0), data, weight_estimator="difference", n_subsets=400)
    error = model.predict_subset(np.ones((1, 40), dtype=bool))[0] - 3 - truth.sum(1)
    assert (error**2).mean() == pytest.approx(40 * (1 + 4) / 400 / 4, rel=0.35)


def test_pairs_cancel_interactions_and_poor_additivity_is_reported():
    class Interacting(Additive):
        def fit(self, X, y):
            super().fit(X, y)
            self.outputs_ += 3 * ((0 in self.rows_) == (1 in self.rows_))
            return self

    data, truth = additive_data(8, 4)
    with pytest.warns(UnreliableScoresWarning, match="Additivity is poor"):
        model = fitted(Interacting(), data, paired=True, n_subsets=40)
    assert_allclose(model.weights_, truth, atol=1e-7)
    assert model.additivity_ < 0.3


@pytest.mark.parametrize("method", ["difference", "regression"])
def test_rows_never_in_or_never_out_are_reported_and_not_scored(method):
    data, _ = additive_data(20, 2)
    with pytest.warns(UnreliableScoresWarning, match="in all 3 subsets or in none"):
        model = fitted(Additive(), data, n_subsets=3, weight_estimator=method)
    counts = model._progress.tally.mask_sum
    stuck = np.isin(counts, (0, 3))
    assert 0 < stuck.sum() < 20
    for values in (model.weights_[0], model.self_influence_):
        assert np.isnan(values).tolist() == stuck.tolist()
    assert np.isnan(model.weights_se_[:, stuck]).all()
    seen, moved = model.predict_subset([counts > 0, counts == 0])
    assert np.isfinite(seen).all()
    assert np.isnan(moved).all()
