import numpy as np
import pytest
from scipy import sparse
from sklearn.base import clone
from sklearn.linear_model import Ridge

from memorable import MemorableGP, MemorableLogistic, MemorablePast, MemorableRidge
from memorable.applications.continual import handover
from memorable.applications.draws import draw
from tests.applications.continual.cases import feed, fixed_gp, output, rows, small_net


def stream(model, size, seed=0, **params):
    return MemorablePast(model, memory_size=size, boundaries=False, random_state=seed, **params)


@pytest.mark.parametrize(
    ("model", "kind"),
    [
        (MemorableRidge(), "values"),
        (MemorableRidge("loo"), "values"),
        (MemorableLogistic(), "binary"),
        (MemorableLogistic(class_weight={0: 3.0}), "labels"),
        (fixed_gp(likelihood="gaussian"), "values"),
        (fixed_gp(likelihood="poisson"), "counts"),
        (fixed_gp(), "labels"),
    ],
)
def test_a_memory_that_holds_everything_gives_the_fit_on_all_rows(model, kind):
    X, y = rows(kind, 45)
    weight = np.arange(45) % 4
    past = feed(stream(model, 100), X, y, 3, weight)
    expected = output(clone(model).fit(X, y, weight), X)
    np.testing.assert_allclose(output(past, X), expected, atol=1e-5)
    np.testing.assert_array_equal(past.memory_.position, np.flatnonzero(weight))


def test_a_draw_divided_by_its_chances_is_unbiased():
    rng = np.random.default_rng(0)
    scores, totals = np.r_[0.0, 50, rng.exponential(size=10)], np.zeros(12)
    for _ in range(4000):
        kept, chance = draw(scores, np.ones(12), 5, rng)
        assert len(kept) == 5
        totals[kept] += 1 / chance / 4000
    np.testing.assert_allclose(totals, 1, atol=0.15)
    assert totals[1] == pytest.approx(1)


def test_weights_correct_for_the_selection_over_many_batches():
    X, y = rows("values", 200)
    memories = [feed(stream(MemorableRidge(), 30, seed), X, y, 4).memory_ for seed in range(25)]
    assert np.mean([kept.weight.sum() for kept in memories]) == pytest.approx(200, rel=0.05)
    spread = np.mean(X**2)
    weighted = np.mean([kept.weight @ kept.X**2 / 200 for kept in memories])
    assert weighted == pytest.approx(spread, rel=0.05)
    assert np.mean([kept.X**2 for kept in memories]) > 1.2 * spread  # the edge is favoured


def test_a_row_that_nothing_else_can_stand_for_is_kept_as_it_is():
    X, y = rows("values", 400)
    X[:, 2], X[3, 2], y[3] = 0, 1, 50
    past = feed(stream(MemorableRidge(1e-3), 20), X, y, 8)
    place = past.memory_.position.tolist().index(3)
    assert past.memory_.weight[place] == 1
    assert past.predict(X[3:4]) == pytest.approx(50, abs=0.1)
    assert 3 not in feed(stream(MemorableRidge(), 20, criterion="random"), X, y, 8).memory_.position


@pytest.mark.parametrize("block", [1024, 12])
@pytest.mark.parametrize("n_targets", [1, 2])
def test_ridge_on_the_memory_alone_is_ridge_on_all_rows(n_targets, block, monkeypatch):
    monkeypatch.setattr(handover, "_BLOCK_OUTPUTS", block)
    X, y = rows("values", 300)
    y = y if n_targets == 1 else np.c_[y, X[:, 2] - 10 * y]
    kept, full = stream(MemorableRidge(100), 30).fit(X, y).memory_, Ridge(100).fit(X, y)
    np.testing.assert_array_equal(kept.X, X[kept.position])
    np.testing.assert_array_equal(kept.y, y[kept.position])

    def gap(target):
        return np.abs(Ridge(100).fit(kept.X, target, kept.weight).coef_ - full.coef_).max()

    assert gap(kept.target) < 2e-3 * np.abs(full.coef_).max()
    assert gap(kept.target) < gap(kept.y) / 20


@pytest.mark.parametrize(
    ("model", "kind", "n_features"),
    [
        (MemorableRidge(), "values", 3),
        (MemorableLogistic(), "binary", 3),
        (MemorableLogistic(), "labels", 3),
        (MemorableLogistic(hessian="classwise"), "labels", 3),
        (fixed_gp(likelihood="gaussian", noise=0.1), "values", 2),
        (fixed_gp(likelihood="poisson"), "counts", 2),
        (fixed_gp(), "binary", 2),
    ],
)
def test_a_stream_is_far_nearer_the_full_fit_than_a_sample_of_its_size(model, kind, n_features):
    X, y = rows(kind, 480, n_features=n_features)
    full = output(clone(model).fit(X, y), X)
    past = feed(stream(model, 40), X, y, 12)
    sample = clone(model).fit(X[-80:], y[-80:])  # the memory and a batch
    assert np.abs(output(past, X) - full).mean() < np.abs(output(sample, X) - full).mean() / 2


def test_a_gp_remembers_where_the_stream_began():
    rng = np.random.default_rng(0)
    X = np.sort(rng.uniform(0, 20, 600))[:, None]
    y = np.sin(X[:, 0]) + 0.3 * rng.normal(size=600)
    past = feed(stream(fixed_gp(likelihood="gaussian", noise=0.09), 40), X, y, 10)
    assert np.abs(past.predict(X) - np.sin(X[:, 0]))[:150].mean() < 0.08
    assert past.criterion_ == "leverage"


def test_noise_is_learned_from_the_labels_and_not_from_the_smooth_targets():
    rng = np.random.default_rng(0)
    X = rng.uniform(0, 6, (240, 1))
    y = np.sin(X[:, 0]) + 0.3 * rng.normal(size=240)
    gp = feed(stream(MemorableGP(likelihood="gaussian"), 60), X, y, 6).estimator_
    assert gp.noise_ * gp.y_scale_**2 == pytest.approx(0.09, rel=0.35)


@pytest.mark.parametrize("model", [MemorableLogistic(), fixed_gp(), small_net(max_epochs=50)])
@pytest.mark.parametrize("labels", [["b", "a"], ["a", "b"], ["b", "c", "a"]])
def test_classes_may_come_one_at_a_time(model, labels):
    rng, past = np.random.default_rng(0), stream(model, 12)
    centres = 3 * np.eye(3)[: len(labels)]
    for seen, (label, centre) in enumerate(zip(labels, centres, strict=True), start=1):
        past.partial_fit(centre + 0.3 * rng.normal(size=(20, 3)), [label] * 20, classes=labels)
        assert past.predict(centres[:seen]).tolist() == labels[:seen]
        np.testing.assert_allclose(past.predict_proba(centres).sum(1), 1)
        assert (past.estimator_ is None) == (seen == 1)


@pytest.mark.parametrize(
    ("model", "kind"), [(MemorableRidge(), "values"), (MemorableLogistic(), "binary")]
)
def test_rows_may_come_one_at_a_time(model, kind):
    X, y = rows(kind, 80)
    options = {"classes": [0, 1]} if kind == "binary" else {}
    past = feed(stream(model, 25), X, y, 80, **options)
    assert np.abs(output(past, X) - output(clone(model).fit(X, y), X)).mean() < 0.03


def test_sparse_and_dense_batches_mix():
    X, y = rows("labels", 90)
    dense, mixed = feed(stream(MemorableLogistic(), 20), X, y, 3), stream(MemorableLogistic(), 20)
    for part, form in zip(
        np.split(np.arange(90), 3), (np.array, sparse.csr_matrix, np.array), strict=True
    ):
        mixed.partial_fit(form(X[part]), y[part])
    assert sparse.issparse(mixed.memory_.X)
    np.testing.assert_allclose(mixed.predict_proba(X), dense.predict_proba(X), atol=1e-6)


def test_a_network_trains_on_from_its_last_weights():
    X, y = rows("values", 100)
    past = stream(small_net(likelihood="gaussian", max_epochs=100), 30).fit(X, y)
    past.set_params(estimator__max_epochs=1, estimator__lr=1e-6).partial_fit(X[:10], y[:10])
    assert past.score(X, y) > 0.9
