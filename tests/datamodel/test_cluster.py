"""Retraining on a Dask cluster of two processes on this machine."""

import os
import time
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

import joblib
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

from memorable import MemorableGP, MemorableLogistic, MemorableNet, MemorableRidge
from memorable.datamodel.assembly import choose_engine
from memorable.datamodel.running.engines import JoblibEngine
from tests.datamodel.helpers import (
    Additive,
    additive_data,
    classification,
    few_subsets,
    fitted,
    regression,
    relative_error,
)
from tests.models.net.nets import LBFGS, mlp, unfinished

pytestmark = [few_subsets, unfinished]


class Traced(Additive):
    """It leaves a file each time it arrives in a process, and kills one worker midway."""

    def __init__(self, folder=None, home=None, noise=0.0, random_state=None):
        super().__init__(noise, random_state=random_state)
        self.folder, self.home = folder, home

    def __setstate__(self, state):
        super().__setstate__(state)
        Path(self.folder, f"arrived-{os.getpid()}-{time.monotonic_ns()}").touch()

    def fit(self, X, y):
        if os.getpid() != self.home:
            Path(self.folder, f"fitted-{os.getpid()}-{time.monotonic_ns()}").touch()
            if len(list(Path(self.folder).glob("fitted-*"))) >= 20:
                try:
                    Path(self.folder, "killed").touch(exist_ok=False)
                    os._exit(1)
                except FileExistsError:
                    time.sleep(0.01)
        return super().fit(X, y)


@pytest.fixture(scope="module")
def dask_client():
    distributed = pytest.importorskip("distributed")
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "threads_per_worker": 1}
    cluster = distributed.LocalCluster(n_workers=2, **options)
    with distributed.Client(cluster) as client:
        yield client
    with suppress(TimeoutError):  # on a busy machine, Dask kills workers that are slow to exit
        cluster.close()


def learner_of(estimator, data, monkeypatch):
    def stop(name, learner, *rest):
        raise InterruptedError(learner)

    with monkeypatch.context() as patch, pytest.raises(InterruptedError) as stopped:  # noqa: PT012
        patch.setattr("memorable.datamodel.measurement.choose_engine", stop)
        fitted(estimator, data)
    return stopped.value.args[0]


@pytest.mark.parametrize(
    ("estimator", "data", "atol"),
    [
        (MemorableRidge(), regression(), 1e-10),
        (MemorableLogistic(), classification(), 1e-6),
        (MemorableGP(learn_hyperparameters=False, n_inducing=15), classification(2), 1e-4),
        (
            MemorableNet(mlp, module__dropout=0.2, max_epochs=4, batch_size=32),
            classification(),
            1e-5,
        ),
    ],
)
def test_workers_train_stacks_that_give_the_weights_of_one_machine(
    estimator, data, atol, dask_client, monkeypatch
):
    here = fitted(estimator, data, n_subsets=12, n_validation=4)
    monkeypatch.setattr("memorable.datamodel.learner.Learner.stack", None)
    with joblib.parallel_config(backend="dask"):
        there = fitted(estimator, data, n_subsets=12, n_validation=4)
    assert there.engine_ == "stacked"
    assert_allclose(there.weights_, here.weights_, rtol=0, atol=atol)
    assert_allclose(there.validation_retrained_, here.validation_retrained_, rtol=0, atol=atol)


def test_a_worker_says_why_it_cannot_stack_and_keeps_nothing(dask_client):
    net = MemorableNet(hidden_layer_sizes=(2,), **{**LBFGS, "max_epochs": 1})
    with joblib.parallel_config(backend="dask"), pytest.warns(UserWarning, match="LBFGS"):
        assert fitted(net, classification(), n_subsets=2, n_validation=0).engine_ == "joblib"
    assert "memorable" not in str(dask_client.run(lambda dask_worker: list(dask_worker.plugins)))


def test_masks_travel_with_their_task_and_cannot_be_lost_with_a_worker(dask_client, monkeypatch):
    learner = learner_of(MemorableRidge(), regression(n_rows=1200, n_candidates=1100), monkeypatch)
    jobs, scattered = [(np.ones((1, 1100), dtype=bool), np.arange(1))], []
    real = dask_client.scatter
    monkeypatch.setattr(dask_client, "scatter", lambda x, **k: scattered.append(x) or real(x, **k))
    with joblib.parallel_config(backend="dask"), closing(JoblibEngine(learner, None)) as engine:
        ((outputs, _),) = engine.run(jobs)
    assert_allclose(outputs[0], learner.full_outputs.ravel())
    assert not scattered


def test_a_dask_cluster_gets_the_data_once_per_worker_and_survives_losing_one(
    dask_client, tmp_path
):
    data, truth = additive_data(10, 3)
    expected = fitted(Additive(0.01), data, n_subsets=60, n_validation=4)
    with joblib.parallel_config(backend="dask"):
        alone = fitted(Additive(0.01), data, n_subsets=60, n_validation=4, n_jobs=1)
        model = fitted(Traced(str(tmp_path), os.getpid(), 0.01), data, n_subsets=60, n_validation=4)
    assert (tmp_path / "killed").exists()
    assert_array_equal(model.weights_, expected.weights_)
    assert_array_equal(alone.weights_, expected.weights_)
    assert relative_error(model.weights_, truth) < 0.05
    arrivals, workers = (
        [path.name.split("-")[1] for path in tmp_path.glob(f"{event}-*")]
        for event in ("arrived", "fitted")
    )
    assert workers
    plugins = dask_client.run(lambda dask_worker: list(dask_worker.plugins))
    assert "memorable" not in str(plugins)
    assert all(arrivals.count(worker) == 1 for worker in workers)


def read_or_die(folder, learner, fits, cause):
    """It leaves a file for each job that it reads, and kills its worker at the fourth."""
    Path(folder, f"read-{os.getpid()}-{time.monotonic_ns()}").touch()
    time.sleep(0.2)
    if len(list(Path(folder).glob("read-*"))) >= 4:
        with suppress(FileExistsError):
            Path(folder, "killed").touch(exist_ok=False)
            os._exit(1)
    return sum(fit.coef for fit in fits)


def test_a_worker_that_dies_costs_only_its_unfinished_stack(dask_client, tmp_path, monkeypatch):
    learner = learner_of(MemorableRidge(), regression(), monkeypatch)
    jobs = [(each, np.arange(2)) for each in np.random.default_rng(0).random((8, 2, 20)) < 0.5]
    expected = [sum(learner.refit(mask, 0).coef for mask in masks) for masks, _ in jobs]
    with joblib.parallel_config(backend="dask"):
        engine = choose_engine("auto", learner, "auto", None)
    with closing(engine):
        found = list(engine.apply(partial(read_or_die, tmp_path), jobs))
    assert (tmp_path / "killed").exists()
    assert len(list(tmp_path.glob("read-*"))) == len(jobs) + 1
    assert_allclose(found, expected, atol=1e-10)


def test_each_worker_chooses_its_own_device(second_device, monkeypatch):
    cluster = pytest.importorskip("memorable.datamodel.running.cluster")
    learner = learner_of(MemorableLogistic(device="cpu"), classification(n_rows=30), monkeypatch)
    device = torch.device(second_device, 0)
    monkeypatch.setattr(cluster, "resolve_device", {"auto": device}.get)
    engine = cluster._Workplace(learner, "auto").engine()
    job = np.ones((1, 20), dtype=bool), np.zeros(1, dtype=int)
    assert next(engine.apply(lambda _, fits, __: fits[0].device, [job])) == device
    assert engine.stack.train(*job).device == device
    assert learner.plan.fit.device.type == "cpu"
