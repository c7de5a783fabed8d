"""The guide that is averaged over retrained networks."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from memorable.families.net.trainer import NetFit
from memorable.fit.effects import Effects
from tests.datamodel.helpers import classification, few_subsets, fitted, regression, relative_error
from tests.models.net.nets import quick, unfinished

pytestmark = [few_subsets, unfinished]
DATA = classification(n_rows=120, n_candidates=60, n_queries=20)
NET = quick(max_epochs=60, hidden_layer_sizes=(16,))


@pytest.fixture(scope="module")
def truth():
    settings = {"weight_estimator": "regression", "n_subsets": 4096, "n_validation": 0}
    return fitted(NET, DATA, random_state=1, paired=True, self_influence=False, **settings).weights_


@pytest.mark.parametrize("n_subsets", [2, 8, 32])
def test_small_budgets_beat_ten_times_the_subsets_and_their_intervals_cover(n_subsets, truth):
    settings = {"weight_estimator": "regression", "n_validation": 0, "paired": True}
    error = relative_error(fitted(NET, DATA, n_subsets=10 * n_subsets, **settings).weights_, truth)
    models = [
        fitted(NET, DATA, n_subsets=n_subsets, n_validation=0, random_state=seed)
        for seed in range(2, 5)
    ]
    assert {model.n_fits_ for model in models} == {n_subsets + 1}
    assert np.mean([relative_error(model.weights_, truth) for model in models]) < min(
        error, {2: 0.54, 8: 0.44, 32: 0.38}[n_subsets]
    )
    covered = [abs(model.weights_ - truth) < 1.96 * model.weights_se_ for model in models]
    assert 0.90 <= np.mean(covered) <= 0.98


def test_the_default_check_of_a_small_budget_is_small():
    assert fitted(NET, DATA, n_subsets=8).n_fits_ == 1 + 8 + 4 * 2


@pytest.mark.parametrize("spoil", [lambda e: -e[:, :, ::-1], lambda e: 30 * np.roll(e, 1, 2)])
def test_a_misleading_guide_is_as_good_as_none(spoil, truth, monkeypatch):
    right = NetFit.opinions

    def wrong(*args, **kwargs):
        found = right(*args, **kwargs)
        return Effects(spoil(found.on_queries), found.own)

    monkeypatch.setattr(NetFit, "opinions", wrong)
    settings = {"n_subsets": 96, "n_validation": 0, "paired": True, "n_prior_fits": 8}
    guided, plain = (
        relative_error(fitted(NET, DATA, weight_estimator=method, **settings).weights_, truth)
        for method in ("guided", "regression")
    )
    assert guided < 1.05 * plain


def test_a_guide_that_will_not_fit_is_refused_before_any_training(monkeypatch):
    data = classification(n_rows=1000, n_candidates=1000, n_queries=1000)
    monkeypatch.setattr("memorable.memory.free_bytes", lambda device: 80 * 10**6)
    monkeypatch.setattr("memorable.families.net.trainer.train", None)
    with pytest.raises(MemoryError, match="fewer queries"):
        fitted(NET, data, n_subsets=2, n_validation=0, self_influence=False)


def test_held_out_subsets_feed_nothing():
    few, more = (fitted(NET, DATA, n_subsets=4, n_validation=count) for count in (0, 8))
    assert_allclose(few.weights_, more.weights_, atol=1e-4)


def test_a_warm_start_and_a_checkpoint_give_the_weights_of_one_run(tmp_path):
    settings = {"n_validation": 0, "checkpoint": tmp_path}
    whole = fitted(NET, DATA, n_subsets=12, n_validation=0)
    warm = fitted(NET, DATA, n_subsets=4, warm_start=True, **settings)
    warm.set_params(n_subsets=12).fit(**DATA)
    resumed = fitted(NET, DATA, n_subsets=12, **settings)
    assert (warm.n_fits_, resumed.n_fits_) == (8, 1)
    assert relative_error(warm.weights_, whole.weights_) < 1e-3
    assert relative_error(resumed.weights_, whole.weights_) < 1e-3


@pytest.mark.parametrize(
    ("likelihood", "settings"),
    [
        ("categorical", {"output": "latent"}),
        ("categorical", {"output": "loss", "engine": "joblib"}),
        ("categorical", {"inclusion_prob": 0.8}),
        ("gaussian", {}),
        ("poisson", {"inclusion_prob": 0.3}),
    ],
)
def test_every_likelihood_and_output_is_guided(likelihood, settings):
    make = classification if likelihood == "categorical" else regression
    data = make(n_rows=120, n_candidates=100) | {"sample_weight": 1 + np.arange(120) % 3}
    if likelihood == "poisson":
        data |= {name: np.round(np.exp(data[name] / 4)) for name in ("y", "y_query")}
    net = quick(likelihood=likelihood, max_epochs=100, hidden_layer_sizes=(16,))
    settings = {"n_validation": 0, "self_influence": False, **settings}
    guided = fitted(net, data, n_subsets=8, **settings).weights_
    settings |= {"weight_estimator": "regression", "engine": "auto", "random_state": 1}
    truth = fitted(net, data, n_subsets=768, **settings).weights_
    assert np.corrcoef(guided.ravel(), truth.ravel())[0, 1] > 0.82
