import functools
import logging
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler

from memorable import MemorableRidge, UnreliableScoresWarning
from memorable.datamodel.storage.fingerprint import fingerprint
from tests.datamodel.helpers import Additive, additive_data, few_subsets, fitted, regression

pytestmark = few_subsets

STORED = Path(__file__).with_name("checkpoint_v1")


def stored_run(checkpoint, n_subsets):
    """The run in ``STORED``, written with 12 subsets. Never write that folder again."""
    i = np.arange(16)
    X = np.c_[i % 5, i * i % 7] / 4
    data = {"X": X, "y": i % 3 + X[:, 0], "candidates": i < 6, "X_query": X[-2:] + 0.5}
    settings = {"n_subsets": n_subsets, "n_validation": 4, "checkpoint": checkpoint}
    return fitted(MemorableRidge(alpha=0.5), data, **settings)


def test_a_folder_from_the_first_release_still_resumes(tmp_path):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    resumed, fresh = stored_run(tmp_path, 20), stored_run(None, 20)
    assert resumed.n_fits_ == fresh.n_fits_ - 12 - 4
    assert_allclose(resumed.weights_, fresh.weights_, atol=1e-9)
    assert_allclose(resumed.validation_retrained_, fresh.validation_retrained_, atol=1e-9)


KILLED_RUN = """
import sys, time
from tests.datamodel.helpers import Additive, additive_data, fitted
fit = Additive.fit
Additive.fit = lambda *arguments: time.sleep(0.05) or fit(*arguments)
data = additive_data(10, 3)[0]
settings = dict(n_subsets=300, n_validation=0, random_state=None, checkpoint=sys.argv[1])
fitted(Additive(0.1), data, **settings)
"""


def test_a_rerun_after_kill_9_resumes_and_gives_the_same_weights(tmp_path):
    command = [sys.executable, "-c", KILLED_RUN, str(tmp_path)]
    with subprocess.Popen(command, cwd=Path(__file__).parents[2]) as process:
        while process.poll() is None and not list(tmp_path.glob("*/*.npz")):
            time.sleep(0.02)
        process.kill()
    data, settings = additive_data(10, 3)[0], {"n_subsets": 300, "n_validation": 0}
    resumed = fitted(Additive(0.1), data, random_state=None, checkpoint=tmp_path, **settings)
    assert 1 < resumed.n_fits_ < 301
    whole = fitted(Additive(0.1), data, random_state=resumed._progress.seed, **settings)
    assert_array_equal(resumed.weights_, whole.weights_)


def test_ctrl_c_keeps_what_was_finished(tmp_path, monkeypatch):
    data, fit, calls = additive_data(10, 3)[0], Additive.fit, iter(range(100))

    def interrupted(*arguments):
        if next(calls) == 11:
            raise KeyboardInterrupt
        return fit(*arguments)

    monkeypatch.setattr(Additive, "fit", interrupted)
    with pytest.raises(KeyboardInterrupt):
        fitted(Additive(), data, checkpoint=tmp_path, n_validation=0)
    assert fitted(Additive(), data, checkpoint=tmp_path, n_validation=0).n_fits_ == 1 + 32 - 10


def test_a_subset_that_failed_is_tried_again(tmp_path, monkeypatch):
    data, fit, calls = additive_data(10, 3)[0], Additive.fit, iter(range(100))
    monkeypatch.setattr(Additive, "fit", lambda *a: 1 / 0 if next(calls) in (5, 9) else fit(*a))
    with pytest.warns(UnreliableScoresWarning, match="failed on 2 of 32"):
        fitted(Additive(), data, checkpoint=tmp_path, n_validation=0)
    model = fitted(Additive(), data, checkpoint=tmp_path, n_validation=0)
    assert (model.n_fits_, model.n_subsets_) == (3, 32)


def flip_a_value(path):
    with np.load(path) as archive:
        value = archive["values"].ravel()[:1].tobytes()
    path.write_bytes(path.read_bytes().replace(value, bytes(8)))


@pytest.mark.parametrize(
    "damage",
    [
        flip_a_value,
        lambda path: path.write_bytes(path.read_bytes()[:300]),
        lambda path: path.write_bytes(b""),
        lambda path: shutil.copy(max(path.parent.glob("subsets-*")), path),
    ],
)
def test_a_damaged_file_is_named_and_redone(damage, tmp_path):
    stored_run(tmp_path, 12)
    expected = stored_run(tmp_path, 24)
    path = min(tmp_path.glob("*/subsets-*"))
    damage(path)
    with pytest.warns(UserWarning, match=path.name):
        model = stored_run(tmp_path, 24)
    assert model.n_fits_ == 2 + 12
    assert_allclose(model.weights_, expected.weights_, atol=1e-12)
    assert stored_run(tmp_path, 24).n_fits_ == 2


def test_stray_and_overlapping_files_do_no_harm(tmp_path):
    stored_run(tmp_path / "a", 12)
    expected = stored_run(tmp_path / "b", 24)
    shutil.copytree(tmp_path / "b", tmp_path / "a", dirs_exist_ok=True)
    folder = next((tmp_path / "a").iterdir())
    for name in (".DS_Store", "left.partial", "subsets-000000000-000000006 (copy).npz"):
        (folder / name).write_text("?")
    model = stored_run(tmp_path / "a", 24)
    assert model.n_fits_ == stored_run(tmp_path / "a", 18).n_fits_ == 2
    assert_allclose(model.weights_, expected.weights_, atol=1e-12)


def test_a_newer_format_is_refused_and_kept(tmp_path):
    stored_run(tmp_path, 12)
    path = min(tmp_path.glob("*/subsets-*"))
    np.savez(path, version=2)
    with pytest.raises(ValueError, match="Upgrade"):
        stored_run(tmp_path, 12)
    assert path.exists()


def test_a_change_that_the_key_cannot_see_is_reported(tmp_path, monkeypatch):
    settings = {"checkpoint": tmp_path, "n_validation": 0, "engine": "joblib"}
    fitted(Ridge(), regression(), **settings)
    predict = Ridge.predict
    monkeypatch.setattr(Ridge, "predict", lambda *arguments: 2 * predict(*arguments))
    with pytest.warns(UnreliableScoresWarning, match="delete that folder"):
        fitted(Ridge(), regression(), **settings)


def test_only_what_changes_a_subset_makes_a_new_run(tmp_path):
    data = regression()

    def trained(estimator=None, arguments=None, **settings):
        settings = {"n_validation": 0, "paired": True, "checkpoint": tmp_path, **settings}
        return (
            fitted(estimator or MemorableRidge(), data | (arguments or {}), **settings).n_fits_ > 2
        )

    assert trained()
    assert not trained(MemorableRidge(device="cpu"), engine="joblib", weight_estimator="difference")
    assert trained(MemorableRidge(2.0))
    for name in data:
        assert trained(arguments={name: data[name][::-1]})
    assert trained(arguments={"sample_weight": 2.0})
    changes = {"random_state": 1, "output": "loss", "paired": False, "self_influence": False}
    assert all(trained(**{name: value}) for name, value in changes.items())


def test_keys_tell_values_apart():
    def scaler(factor):
        return lambda X: factor * X

    def piped(function):
        return make_pipeline(FunctionTransformer(function), Ridge())

    def layers(p, weight=0.0):
        module = torch.nn.Sequential(torch.nn.Linear(2, 2, bias=False), torch.nn.Dropout(p))
        torch.nn.init.constant_(module[0].weight, weight)
        return module

    def values():
        frame = pd.DataFrame({"a": [1.0, 2.0], "b": ["x", "y"]})
        functions = [np.sin, np.cos, scaler(2), scaler(3), functools.partial(np.round, decimals=1)]
        return [
            *map(piped, [*functions, lambda X: X + 1, lambda X: X + 2]),
            logging.getLogger(__name__),
            *(layers(0.1), layers(0.2), layers(0.1, 1.0)),
            *(frame, frame[::-1], frame.rename(columns={"a": "c"}), frame.assign(b=["x", "z"])),
            *(sparse.eye(3), sparse.eye(3, k=1), np.zeros((2, 3)), np.zeros((3, 2))),
            *(None, "None", 1, 1.0, True, [1, [2]], [[1], 2], {"a": 1}, {"a": 2}),
        ]

    keys = [fingerprint(value) for value in values()]
    assert len(set(keys)) == len(keys)
    assert keys == [fingerprint(value) for value in values()]


def test_keys_ignore_storage_and_parameters_that_a_library_adds(monkeypatch):
    X = np.arange(6).reshape(3, 2)
    assert fingerprint(X) == fingerprint(np.asfortranarray(X, dtype=">f4"))
    assert fingerprint(sparse.csc_array(X)) == fingerprint(sparse.coo_matrix(X))
    before, initialize = fingerprint(Ridge(2.0)), Ridge.__init__

    def later_release(self, alpha=1.0, *, novelty="auto"):
        initialize(self, alpha)
        self.novelty = novelty

    monkeypatch.setattr(Ridge, "__init__", later_release)
    assert fingerprint(Ridge(2.0)) == before != fingerprint(Ridge(2.0, novelty="on"))


def test_a_frozen_step_that_was_fitted_again_starts_a_new_run(tmp_path):
    data = regression()
    for factor in (1, 30):
        step = FrozenEstimator(StandardScaler().fit(factor * data["X"]))
        model, settings = make_pipeline(step, Ridge()), {"n_subsets": 8, "n_validation": 4}
        found = [fitted(model, data, checkpoint=each, **settings) for each in (tmp_path, None)]
        assert_allclose(*(each.validation_retrained_ for each in found))
    assert len(list(tmp_path.iterdir())) == 2


def test_a_column_that_became_a_category_starts_a_new_run(tmp_path):
    data = regression()
    X = pd.DataFrame(data["X"]).rename(columns=str).assign(kind=np.arange(len(data["y"])) * 7 % 5)
    model = HistGradientBoostingRegressor(max_iter=5, min_samples_leaf=3)
    for frame in (X, X.astype({"kind": "category"})):
        given = {"X": frame, "y": data["y"] + 9 * (X.kind == 2), "X_query": frame[:5]}
        settings = {"n_subsets": 4, "n_validation": 4}
        found = [fitted(model, given, checkpoint=each, **settings) for each in (tmp_path, None)]
        assert_allclose(*(each.validation_retrained_ for each in found))
