"""Estimators saved by any release open, and give the numbers that they gave then."""

import io
import pickle
import subprocess
import sys

import joblib
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from sklearn.base import BaseEstimator

import memorable
from memorable import codec, migration
from tests.families import assert_same, make, rough
from tests.stored.cases import FOLDER, numbers

pytestmark = rough


@pytest.mark.parametrize(
    "path", sorted(FOLDER.glob("v*/*.joblib")), ids=lambda path: f"{path.parent.name}-{path.stem}"
)
def test_a_saved_estimator_gives_the_same_numbers(path):
    with np.load(path.with_suffix(".npz")) as expected:
        expected, (model, X, y) = dict(expected), joblib.load(path)
    if path.parent.name == "v1" and isinstance(model, memorable.MemorableRidge):
        # Version 1 gave this variance in units of the noise.
        freedom = len(y) - expected["leverage"].sum()
        expected["variance"] *= (expected["residuals"] ** 2).sum() / freedom
    assert_same(numbers(model, X, y), expected, 1e-5)


def test_every_estimator_has_a_fixture_of_the_current_version():
    saved = {type(joblib.load(path)[0]) for path in FOLDER.glob(f"v{codec.VERSION}/*.joblib")}
    classes = [getattr(memorable, name) for name in memorable.__all__ if name[0].isupper()]
    assert saved >= {each for each in classes if issubclass(each, BaseEstimator)}
    assert set(migration.STEPS) == set(range(1, codec.VERSION))


@pytest.mark.parametrize("path", sorted(FOLDER.glob("v*/*.joblib")), ids=lambda path: path.stem)
def test_a_new_pickle_names_only_public_classes_and_one_loader(path):
    named = set()

    class Watcher(pickle.Unpickler):
        def find_class(self, module, name):
            named.update([name] if module.startswith("memorable") else [])
            return super().find_class(module, name)

    Watcher(io.BytesIO(pickle.dumps(joblib.load(path)[0]))).load()
    assert named - {"decode", "WrappedModel", "TorchModel"} <= set(memorable.__all__)


def test_migrations_run_in_order_and_once(monkeypatch):
    model, X, y = make("ridge")
    saved, now = pickle.dumps(model.fit(X, y)), codec.VERSION
    monkeypatch.setattr(codec, "VERSION", now + 2)
    monkeypatch.setitem(migration.STEPS, now, lambda old: old.update(steps=[1]))
    monkeypatch.setitem(migration.STEPS, now + 1, lambda old: old["steps"].append(2))
    opened = pickle.loads(pickle.dumps(pickle.loads(saved)))
    assert opened.steps == [1, 2]
    assert_array_equal(opened.loo_predict(), model.loo_predict())


def test_a_file_from_a_later_release_is_refused(monkeypatch):
    with monkeypatch.context() as later:
        later.setattr(codec, "VERSION", codec.VERSION + 1)
        saved = pickle.dumps(memorable.MemorableRidge())
    with pytest.raises(ValueError, match="Upgrade scikit-memorable"):
        pickle.loads(saved)


@pytest.mark.parametrize("kind", ["binary", "datamodel"])
def test_a_file_of_version_1_opens_in_a_process_that_has_opened_no_other(kind):
    path = min(FOLDER.glob(f"v1/*{kind}*.joblib"))
    program = f"import joblib; print(type(joblib.load({str(path)!r})[0]).__module__)"
    assert b"memorable" in subprocess.check_output([sys.executable, "-c", program])
