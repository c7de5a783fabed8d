"""Effects against real retraining, from one model and as a datamodel's guide."""

import copy
from functools import partial

import joblib
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from torch import nn

from memorable import LocalDatamodel, explain_prediction, from_torch
from memorable.families.gradients import attribution
from tests.torch_models import cases

pytestmark = pytest.mark.filterwarnings("ignore:Additivity is poor")
(X, y), QUERIES = cases.table(120), cases.table(10, seed=1)
EVERY = np.arange(len(X))
retrain = partial(cases.trained_linear, X, y)


def margins(module):
    return module(QUERIES[0]).softmax(1)[range(10), QUERIES[1]].logit().detach().numpy()


@pytest.fixture(scope="module")
def model():
    return from_torch(retrain(EVERY), (X, y), retrain=retrain)


@pytest.fixture(scope="module")
def left_out():
    full = margins(retrain(EVERY))
    return np.array([full - margins(retrain(np.delete(EVERY, row))) for row in EVERY[:40]]).T


@pytest.mark.parametrize("block_rows", [2048, 60])
def test_effects_have_the_signs_and_about_the_size_of_refits(left_out, block_rows, monkeypatch):
    monkeypatch.setattr(attribution, "BLOCK_ROWS", block_rows)
    found = from_torch(retrain(EVERY), (X, y)).influence(QUERIES)[:, :40]
    large = abs(left_out) > np.quantile(abs(left_out), 0.9)
    assert_array_equal(np.sign(found[large]), np.sign(left_out[large]))
    assert np.corrcoef(found.ravel(), left_out.ravel())[0, 1] > 0.8
    assert 0.5 < (found * left_out).sum() / (found**2).sum() < 2


def test_effects_follow_the_units_of_the_measure_and_not_of_the_loss(model):
    def scaled(factor):
        return lambda *given: factor * cases.cross_entropy(*given)

    plain, other = (
        from_torch(retrain(EVERY), (X, y), loss=scaled(a), measure=scaled(b)).influence(QUERIES)
        for a, b in ((1, 1), (100, -3))
    )
    assert_allclose(other, -3 * plain, rtol=1e-5)


def test_a_language_models_strongest_rows_do_what_retraining_shows():
    rows = [{"input_ids": text, "labels": text} for text in cases.TEXTS]
    start, queries = (
        cases.gpt2().eval(),
        [{"input_ids": x[:3], "labels": x[:3]} for x in cases.TEXTS[:4]],
    )

    def trained(kept):
        module, batch = copy.deepcopy(start), cases.pad([rows[i] for i in kept])
        optimizer = torch.optim.Adam(module.parameters(), 0.01)
        for _ in range(12):
            optimizer.zero_grad()
            module(**batch).loss.backward()
            optimizer.step()
        return module

    module = trained(range(len(rows)))
    top, effects = from_torch(module, rows, collate_fn=cases.pad).most_influential(queries, 1)
    assert top.ravel().tolist() == [0, 1, 2, 3]
    assert (effects > 0).all()
    for row, query in enumerate(cases.pad([each]) for each in queries):
        assert trained(np.delete(range(len(rows)), row))(**query).loss > module(**query).loss


def fitted(model, **settings):
    settings = {"n_subsets": 8, "n_validation": 4, "random_state": 0, "verbose": False} | settings
    return LocalDatamodel(model, **settings).fit((X, y), X_query=QUERIES)


@pytest.fixture(scope="module")
def datamodel(model):
    return fitted(model)


def test_a_datamodel_retrains_and_its_guide_makes_few_subsets_go_far(model, datamodel):
    masks = np.random.default_rng(0).random((20, len(X))) < 0.5
    truth = np.array([margins(retrain(EVERY[mask])) for mask in masks])

    def correlation(found):
        return np.diag(np.corrcoef(found.predict_subset(masks).T, truth.T), 10).mean()

    assert correlation(datamodel) > 0.75
    assert correlation(fitted(model, weight_estimator="regression")) < 0.5
    assert datamodel.lds_ > 0.6
    held = [margins(retrain(EVERY[mask])) for mask in datamodel.validation_masks_]
    assert_allclose(datamodel.validation_retrained_, held)
    assert (datamodel.estimator_, datamodel.output_, datamodel.output) == (model, "margin", "auto")
    assert np.median(datamodel.self_influence_) > 0
    assert clone(datamodel).estimator is model
    table = explain_prediction(datamodel, query=3, k=1)
    assert table.row.iloc[0] == datamodel.weights_[3].argmax()


def test_a_dask_cluster_gives_the_same_weights(model, datamodel):
    from distributed import Client

    cluster = Client(processes=False, n_workers=2, threads_per_worker=1, dashboard_address=None)
    with cluster, joblib.parallel_config(backend="dask"):
        assert_allclose(fitted(model, n_jobs=2).weights_, datamodel.weights_, atol=1e-6)


def test_a_checkpoint_and_a_warm_start_train_nothing_twice(model, datamodel, tmp_path):
    first = fitted(model, n_subsets=4, checkpoint=tmp_path, warm_start=True)
    first.set_params(n_subsets=8).fit((X, y), X_query=QUERIES)
    again = fitted(model, checkpoint=tmp_path)
    assert (first.n_fits_, again.n_fits_) == (4, 0)
    for each in (first, again):
        assert_allclose(each.weights_, datamodel.weights_, atol=1e-6)


def test_base_rows_are_always_trained_on_and_training_rows_are_the_default_queries():
    seen = []

    def watched(rows, seed):
        seen.append(rows)
        return retrain(rows)

    model = from_torch(retrain(EVERY), (X, y), retrain=watched)
    found = LocalDatamodel(model, n_subsets=2, n_validation=0).fit(X, y, candidates=EVERY < 30)
    assert found.weights_.shape == (120, 30)
    assert_array_equal(np.bincount(np.concatenate(seen)), 1 + (EVERY >= 30))


def test_a_gpus_generator_is_seeded_for_retrain_and_put_back(monkeypatch):
    gpu, seeds = torch.Generator().manual_seed(7), []
    monkeypatch.setattr(torch.cuda, "default_generators", (gpu,))

    def watched(rows, seed):
        seeds.append((seed, gpu.initial_seed()))
        return retrain(rows)

    model = from_torch(retrain(EVERY), (X, y), retrain=watched, device="cpu")
    fitted(model, n_subsets=2, n_validation=0)
    assert_array_equal(*zip(*seeds, strict=True))
    assert gpu.initial_seed() == 7


def test_a_datamodel_refuses_what_would_mislead(model):
    module, shared = retrain(EVERY), nn.Linear(5, 3).double()

    def reused(rows, seed):
        shared.load_state_dict(retrain(rows).state_dict())
        return shared

    for function, message in (
        (None, "retrain=lambda"),
        (lambda rows, seed: module, "returned the module that is being explained"),
        (lambda rows, seed: None, "must return a module"),
        (reused, "Return a new one"),
    ):
        with pytest.raises(ValueError, match=message):
            fitted(from_torch(module, (X, y), retrain=function))
    with pytest.raises(ValueError, match="same order"):
        LocalDatamodel(model).fit((X.flip(0), y.flip(0)))
    with pytest.raises(ValueError, match="sample_weight cannot be used"):
        LocalDatamodel(model).fit((X, y), sample_weight=np.ones(120))
    with pytest.raises(ValueError, match="from_torch's measure"):
        fitted(model, output="loss")
