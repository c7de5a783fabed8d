"""Rows that are chosen to stand for the others: for a task, a stream, or the sampler."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.base import clone
from sklearn.datasets import load_digits
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression, RidgeClassifier

from memorable import (
    MemorableGLM,
    MemorableLogistic,
    MemorablePast,
    MemorableRidge,
    MemorableSampler,
)
from memorable.applications import coverage
from memorable.applications.draws import quotas
from memorable.posterior.kronecker import Kronecker
from tests.applications.cases import frame, nested
from tests.applications.continual.cases import LEARNERS, feed, fixed_gp, output, rows, small_net
from tests.models.net.nets import dense_oracle, unfinished


def test_each_pick_removes_the_most_variance_given_the_picks_before_it():
    rng = np.random.default_rng(0)
    features, weight, groups = rng.normal(size=(30, 6)), rng.random(30), np.arange(30) % 3
    kernel = features @ features.T
    picks, ridge = coverage.cover(kernel, weight, groups, 12), 0.3 * kernel.diagonal().mean()
    for step, pick in enumerate(picks):
        gains = weight @ kernel**2 / (kernel.diagonal() + ridge)
        gains[picks[:step]] = -1
        gains[np.isin(groups, groups[picks[step - step % 3 : step]])] = -1
        assert pick == gains.argmax()
        kernel = kernel - np.outer(kernel[pick], kernel[pick]) / (kernel[pick, pick] + ridge)


def test_the_kernel_is_the_posteriors_where_its_variances_factor():
    X, y = rows("labels", 20)
    network = small_net(max_epochs=100).fit(X, y)._fit.network
    shapes = [(b.grads.shape[2], b.inputs.shape[1]) for b in next(network.blocks(X))]
    scales = [torch.outer(*(torch.linspace(1, 3, n).double() for n in shape)) for shape in shapes]
    posterior, along = Kronecker(network, None, scales), torch.tensor(X)
    expected = posterior.cross(X, along[:, None], X, along[:, None])[:, 0, :, 0].numpy()
    assert_allclose(
        coverage.factored_kernel(posterior, X, along), expected, atol=1e-5 * expected.max()
    )


@pytest.mark.parametrize("likelihood", ["categorical", "gaussian"])
def test_a_small_memory_has_a_row_from_every_cluster(likelihood):
    rng = np.random.default_rng(0)
    cluster = np.arange(240) % 6
    X = 4 * np.eye(6)[cluster] + 0.1 * rng.normal(size=(240, 6))
    net = small_net(likelihood=likelihood, hidden_layer_sizes=(32,))
    past = MemorablePast(net, memory_size=6, criterion="coverage", random_state=0)
    past.partial_fit(X, cluster % 2)
    assert past.criterion_ == "coverage"
    assert_array_equal(np.sort(past.memory_.X.argmax(1)), np.arange(6))
    assert len(past.partial_fit(-X, cluster % 2).memory_.X) == 6


def clusters(sizes, seed=0):
    cluster = np.repeat(np.arange(len(sizes)), sizes)
    noise = np.random.default_rng(seed).normal(size=(len(cluster), len(sizes)))
    return 4 * np.eye(len(sizes))[cluster] + 0.01 * noise, cluster


def sampled(model, X, y, k, sample_weight=None, **params):
    sampler = MemorableSampler(model, k, criterion="coverage", **{"random_state": 0} | params)
    return sampler.fit(X, y, sample_weight).sample_indices_


def test_the_correlations_are_those_of_the_margins_under_a_dense_posterior():
    X, y = rows("labels", 30)
    model = small_net(hessian="exact", max_epochs=100, random_state=0).fit(X, y)
    oracle, rivals = dense_oracle(model, X, y), model.predict_proba(X) * (1 - np.eye(3)[y])
    along = np.eye(3)[y] - rivals / rivals.sum(1, keepdims=True)
    gradients = np.einsum("nc,ncp->np", along, oracle.jacobian)
    kernel = gradients @ oracle.inverse_hessian() @ gradients.T
    expected = kernel / np.sqrt(np.outer(kernel.diagonal(), kernel.diagonal()))
    found, spread = coverage.correlations(model._fit, np.arange(30), y)
    assert_allclose(found, expected, atol=1e-6)
    assert_allclose(spread**2, kernel.diagonal(), rtol=1e-5)


@pytest.mark.parametrize(
    ("k", "even", "expected"),
    [(10, False, [7, 0, 2, 1]), (10, True, [4, 0, 4, 2]), (2, False, [1, 0, 1, 0])],
)
def test_every_class_gets_a_row_before_any_gets_its_share(k, even, expected):
    groups = np.random.default_rng(0).permutation(np.repeat([0, 2, 3], [78, 20, 2]))
    assert quotas(groups, k, even=even).tolist() == expected


@pytest.mark.parametrize(
    "model",
    [
        MemorableRidge(),
        MemorableGLM(),
        MemorableLogistic(),
        MemorableLogistic(hessian="diag"),
        LogisticRegression(),
        RidgeClassifier(),
        fixed_gp(),
        fixed_gp(likelihood="gaussian", noise=0.1),
        *(
            small_net(hidden_layer_sizes=(32,), hessian=each, random_state=0)
            for each in ("exact", "sites", "kron", "last_layer")
        ),
    ],
)
@unfinished
def test_the_sampler_keeps_a_row_of_every_cluster_for_every_family(model):
    X, cluster = clusters([20] * 6)
    assert_array_equal(cluster[sampled(model, X, 1 + cluster % 3, 6)], np.arange(6))


def test_several_targets_and_rows_without_variance_are_covered():
    X, cluster = clusters([20] * 4)
    X[::10], y = 0, np.c_[cluster, 1e6 * cluster**2]
    kept = sampled(MemorableRidge(fit_intercept=False), sparse.csr_array(X), y, 4)
    assert_array_equal(cluster[kept], np.arange(4))
    assert X[kept].any(1).all()


def test_few_covering_digits_train_a_better_model_than_any_of_ten_random_sets():
    X, y = load_digits(return_X_y=True)
    X, y, X_test, y_test = X[:900] / 16, y[:900], X[900:] / 16, y[900:]
    y[::10] = (y[::10] + 1) % 10
    kept, rng = sampled(MemorableLogistic(), X, y, 4, per_class=True), np.random.default_rng(0)
    assert np.bincount(y[kept]).tolist() == [4] * 10
    assert (kept % 10 > 0).all()  # no wrong label
    drawn = [
        np.concatenate([rng.choice(np.flatnonzero(y == c), 4, replace=False) for c in range(10)])
        for _ in range(10)
    ]
    scores = [LogisticRegression().fit(X[s], y[s]).score(X_test, y_test) for s in [kept, *drawn]]
    assert scores[0] > max(scores[1:])


@pytest.mark.parametrize(
    ("model", "noisy"),
    [
        (MemorableGLM(), lambda rng, mean: rng.poisson(mean)),
        (
            MemorableGLM(likelihood="tweedie", power=1.5),
            lambda rng, mean: rng.gamma(rng.poisson(mean)),
        ),
        (MemorableGLM(likelihood="gamma"), lambda rng, mean: rng.exponential(mean)),
        (MemorableRidge(), lambda rng, mean: 1 + mean * rng.exponential(size=len(mean))),
        (MemorableLogistic(), lambda rng, mean: rng.random(len(mean)) < mean / (mean + 0.2)),
    ],
    ids=["counts", "mostly zeros", "gamma", "skewed", "overlapping classes"],
)
def test_the_kept_rows_of_lopsided_noise_give_the_fit_on_all_rows(model, noisy):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1500, 3))
    y = noisy(rng, np.exp(X @ [0.5, -0.3, 0.2] - 1.5))
    full = output(clone(model).fit(X, y), X)

    def gap(kept):
        return abs(output(clone(model).fit(X[kept], y[kept]), X) - full).mean()

    drawn = [gap(rng.choice(1500, 150, replace=False)) for _ in range(5)]
    assert gap(sampled(model, X, y, 150)) < np.mean(drawn) / 2


def test_the_choice_ignores_order_scale_and_rows_without_weight():
    X, y = rows("values", 200)
    model, order = MemorableRidge(alpha=0), np.random.default_rng(0).permutation(200)
    kept = sampled(model, X[:150], y[:150], 12)
    moved = sampled(model, 1e3 * X[order], 1e-4 * y[order], 12, 1.0 * (order < 150), random_state=1)
    assert_array_equal(np.sort(order[moved]), kept)
    left = sampled(model, X[:150], y[:150], 12, action="drop")
    assert_array_equal(np.setdiff1d(np.arange(150), left), kept)
    assert len(sampled(model, X, y, 0, action="drop")) == len(sampled(model, X, y, 1.0)) == 200


def test_a_pipeline_on_a_frame_is_covered():
    X, y = frame()
    sampler = MemorableSampler(nested(LogisticRegression()), 0.1, criterion="coverage")
    kept = sampler.fit_resample(X, y)[0]
    assert_array_equal(kept.index, X.index[sampler.scores_ == 1])
    assert len(kept) == 9


@pytest.mark.parametrize("k", [9, 25, 150, 399])
def test_many_rows_are_covered_in_small_pools_and_classes_keep_their_shares(k, monkeypatch):
    monkeypatch.setattr(coverage, "POOL_ROWS", 30)
    monkeypatch.setattr(coverage, "MOST_PICKS", 10)
    sizes, correlations = [], coverage.correlations

    def noted(fit, pool, codes):
        sizes.append(len(pool))
        return correlations(fit, pool, codes)

    monkeypatch.setattr(coverage, "correlations", noted)
    X, y = clusters([300, 98, 2])
    kept = sampled(MemorableLogistic(), X, y, k)
    assert_array_equal(np.bincount(y[kept]), quotas(y, k, even=False))
    assert max(sizes) <= 30
    assert len(sizes) == -(-k // 10)
    assert_array_equal(sampled(MemorableLogistic(), X, y, k), kept)


@pytest.mark.parametrize(
    ("model", "params", "cause"),
    [
        (RandomForestClassifier(), {}, "RandomForestClassifier"),
        (MemorableLogistic(), {"selection": "weighted"}, "selection='top'"),
    ],
)
def test_what_coverage_cannot_do_is_refused_before_a_fit(model, params, cause):
    with pytest.raises(ValueError, match=cause):
        sampled(model, None, None, 5, **params)


def test_a_streams_kept_row_has_the_weight_of_its_cluster():
    X, cluster = clusters([60, 30, 20, 10])
    order = np.random.default_rng(0).permutation(120)
    past = MemorablePast(
        MemorableRidge(1e-3, fit_intercept=False), memory_size=4, criterion="coverage"
    )
    kept = feed(past, X[order], cluster[order] ** 2.0, 3).memory_
    assert past.criterion_ == "coverage"
    assert_allclose(kept.weight[np.argsort(kept.X.argmax(1))], [60, 30, 20, 10], rtol=0.02)
    assert (np.diff(kept.position) > 0).all()


@pytest.mark.parametrize("name", [name for name in LEARNERS if name != "net-tasks"])
def test_a_covered_stream_stays_near_the_fit_on_all_rows(name, monkeypatch):
    monkeypatch.setattr(coverage, "POOL_ROWS", 70)  # so that a part of each batch is drawn
    model, kind, params = LEARNERS[name]
    # A memory of 30 must outnumber the GP's effective parameters.
    X, y = rows(kind, 400, n_features=2 if name == "gp-regressor" else 3)
    X, y, queries = X[:300], y[:300], X[300:]
    model = clone(model).set_params(**{"random_state": 0} if "net" in name else {})
    past = MemorablePast(model, memory_size=30, criterion="coverage", random_state=0, **params)
    feed(past, X, y, 6)
    assert len(past.memory_.X) == 30
    full, last = (output(clone(model).fit(X[-n:], y[-n:]), queries) for n in (300, 80))
    assert abs(output(past, queries) - full).mean() < 0.7 * abs(last - full).mean()


@pytest.mark.parametrize("model", [MemorableRidge(), fixed_gp(likelihood="gaussian", noise=0.1)])
def test_the_weights_of_a_long_covered_stream_stay_in_step_with_the_rows_seen(model):
    X, y = rows("values", 1200, n_features=2)
    past = MemorablePast(model, memory_size=30, criterion="coverage", random_state=0)
    totals = [
        past.partial_fit(X[at], y[at]).memory_.weight.sum() for at in np.split(np.arange(1200), 60)
    ]
    # No call loses weight, and the excess for a small memory does not compound.
    assert totals[0] == 20
    assert 20 <= np.diff(totals).round(6).min() <= np.diff(totals).round(6).max() <= 4 * 20
    full, last = (clone(model).fit(X[-n:], y[-n:]).predict(X) for n in (1200, 50))
    assert abs(past.predict(X) - full).mean() < abs(last - full).mean() / 2


def test_a_covered_stream_takes_one_class_at_a_time_and_fewer_rows_than_classes():
    X, y = clusters([20, 20, 20])
    past = MemorablePast(MemorableLogistic(), memory_size=2, criterion="coverage", random_state=0)
    feed(past, X, y, 6, classes=[0, 1, 2])
    assert len(past.memory_.X) == 2
    assert past.set_params(memory_size=6).partial_fit(X, y).score(X, y) == 1
