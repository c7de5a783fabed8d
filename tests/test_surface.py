"""What all four families answer in the same way."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone, is_classifier
from sklearn.exceptions import NotFittedError

from memorable import UnreliableScoresWarning
from tests.families import answers, assert_same, every_kind, make, rough

pytestmark = rough


@every_kind
def test_leave_one_out_influence_and_group_removal_agree_on_one_row(kind):
    model, X, y = make(kind)
    model.fit(X, y, np.linspace(0.5, 2, 40))
    latent, effects = model.predict_latent(X)[0], model.influence(X, output="latent")
    assert np.abs(effects).max() > 0.01
    for row in (0, 17):
        assert_allclose(
            model.predict_without(X, [row], "latent"), latent - effects[:, row], atol=1e-9
        )
        assert_allclose(
            model.loo_predict("latent")[row], (latent - effects[:, row])[row], atol=1e-9
        )
    assert_allclose(model.memorability("loo_loss"), -np.diag(model.influence(X, y, output="loss")))
    assert (model.memorability("loo_loss") >= 0).all()
    assert_array_equal(model.predict_without(X, []), model.predict(X))


@every_kind
def test_rankings_follow_the_scores(kind):
    model, X, y = make(kind)
    model.fit(X, y)
    norms = np.linalg.norm(model.residuals_.reshape(40, -1), axis=1)
    assert_array_equal(model.most_memorable(5, "residual"), np.argsort(-norms)[:5])
    assert_array_equal(
        model.least_memorable(5, "leverage"), np.argsort(model.leverage_, kind="stable")[:5]
    )
    assert len(model.most_memorable(1000)) == 40
    if is_classifier(model):
        rows = model.most_memorable(2, "lambda", per_class=True)
        best = [np.flatnonzero(y == c)[np.argsort(-model.lambda_[y == c])[:2]] for c in set(y)]
        assert set(rows) == set(np.ravel(best))
        assert (np.diff(model.lambda_[rows]) <= 0).all()
    elif kind != "tweedie":
        with pytest.warns(UnreliableScoresWarning, match="constant"):
            model.most_memorable(5, "lambda")


@every_kind
def test_asking_changes_nothing_and_neither_does_editing_the_answers(kind):
    model, X, y = make(kind)
    model.fit(X, y)
    stored = pickle.dumps(model)
    for name, values in answers(model, X[:3]).items():
        if name not in ("residuals", "leverage", "lambda"):
            values[:] = 0
    queries = X[:3].copy()
    X[:], y[:] = 0, 0
    assert_same(answers(model, queries), answers(pickle.loads(stored), queries), 0)


@every_kind
def test_a_model_from_a_gpu_works_where_there_is_none(kind):
    model, X, y = make(kind)
    expected = answers(model.set_params(device="cpu").fit(X, y), X[:3])
    model.device = model.device_ = "cuda:63"
    assert_same(answers(pickle.loads(pickle.dumps(model)), X[:3]), expected, 0)


@pytest.mark.parametrize("kind", ["ridge", "binary", "softmax", "tweedie"])
def test_linear_models_agree_on_a_second_device(kind, second_device):
    model, X, y = make(kind, n=20)
    moved = clone(model).set_params(device=second_device).fit(X, y)
    assert moved.device_.startswith(second_device)
    stored = pickle.dumps(moved)  # lazy tensors cannot be pickled, so the state is on the CPU
    assert_same(answers(pickle.loads(stored), X[:3]), answers(model.fit(X, y), X[:3]), 1e-7)


@every_kind
def test_no_tensor_is_made_on_the_default_device(kind):
    model, X, y = make(kind)
    expected = answers(model.set_params(device="cpu").fit(X, y), X[:3])
    with torch.device("meta"):
        found = answers(model.fit(X, y), X[:3])
        model.diagnostics()
    assert_same(found, expected)


@every_kind
def test_two_threads_do_not_disturb_each_other(kind):
    def fit(seed):
        model, X, y = make(kind, seed=seed)
        return answers(model.fit(X, y), X[:3])

    with ThreadPoolExecutor(2) as pool:
        together = list(pool.map(fit, range(2)))
    for seed, found in enumerate(together):
        assert_same(found, fit(seed))


def spoil(values, position, value):
    values = values.astype(float)
    values[position] = value
    return values


@every_kind
def test_bad_input_is_named_before_training_and_loses_nothing(kind, monkeypatch):
    model, X, y = make(kind)
    fitted = clone(model).fit(X, y)
    expected = answers(fitted, X[:3])
    monkeypatch.setattr(type(model), "_tune", lambda *_: pytest.fail("training started"))
    cases = {
        "NaN": (spoil(X, 3, np.nan), y),
        "infinity": (spoil(X, 3, np.inf), y),
        "y contains NaN": (X, spoil(y, 3, np.nan)),
        "inconsistent numbers": (X[:, :2], y[1:]),
        r"negative for row \[3\]": (X[:, :2], y, spoil(np.ones(40), 3, -1)),
        "sample_weight has shape": (X, y, np.ones(39)),
        "weight is zero": (X, y, np.zeros(40)),
        r"missing.*row \[39\]": (X, ["a", "b", "c"] * 13 + [None]),
    }
    if is_classifier(model):
        cases |= {"one class": (X, 0 * y), "only one class": (X, y, y == 1)}
    else:
        cases["regressor needs finite numbers"] = (X, ["a", "b"] * 20)
    for message, arguments in cases.items():
        for estimator in (model, fitted):
            with pytest.raises(ValueError, match=message):
                estimator.fit(*arguments)
    for device in ("cuda:63", "abacus", "meta", None):
        with pytest.raises(ValueError, match="device"):
            model.set_params(device=device).fit(X, y)
    assert not [name for name in vars(model) if name.endswith("_")]
    with pytest.raises(NotFittedError):
        model.memorability()
    assert_same(answers(fitted, X[:3]), expected, 0)


@every_kind
def test_bad_questions_are_named(kind):
    model, X, y = make(kind)
    model.fit(X, y)
    cases = {
        "criterion must be one of": lambda: model.most_memorable(3, "cook"),
        "k must be an integer": lambda: model.most_memorable(-1),
        "method must be one of": lambda: model.loo_predict("transform"),
        "output must be one of": lambda: model.influence(X, output="logit"),
        "40 queries": lambda: model.influence(X, y[:5], output="loss"),
        "out of range": lambda: model.predict_without(X, [40]),
        "integer positions": lambda: model.predict_without(X, [0.5]),
        "mask of rows": lambda: model.predict_without(X, [True, False]),
        "features": lambda: model.influence(X[:, :2]),
    }
    if is_classifier(model):
        cases[r"unknown labels \[7\]"] = lambda: model.influence(X[:1], [7])
    else:
        cases["needs a classifier"] = lambda: model.influence(X, output="margin")
        cases["needs the queries' targets"] = lambda: model.influence(X, output="loss")
    for message, question in cases.items():
        with pytest.raises(ValueError, match=message):
            question()


def test_removing_a_whole_class_warns():
    model, X, y = make("softmax")
    with pytest.warns(UnreliableScoresWarning, match=r"No row of class \[2\]"):
        model.fit(X, y).predict_without(X, y == 2, "latent")
