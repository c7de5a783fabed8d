"""Effects on a held-out metric, and the rows with the most influence."""

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.linear_model import Ridge
from sklearn.metrics import accuracy_score, log_loss, mean_squared_error
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from memorable import MemorableGLM, MemorableLogistic, MemorableRidge, metric_influence
from tests.families import every_kind
from tests.questions.cases import fitted, fixed_gp, ignore_long_steps, problem


def gap(y, prediction):
    """The first half's mean prediction less the second's, squared; in torch or NumPy."""
    last = prediction.reshape(len(prediction), -1)[:, -1]
    return (last[:20].mean() - last[20:].mean()) ** 2


def wrong_share(y, p):
    return 1 - p[np.arange(len(y)), y].mean()


@pytest.mark.parametrize(
    ("model", "task", "metric", "reference"),
    [
        (MemorableRidge(), "gaussian", "loss", lambda y, p: mean_squared_error(y, p) / 2),
        (MemorableRidge(), "two targets", "error", mean_squared_error),
        (MemorableLogistic(tol=1e-12), "binary", "loss", log_loss),
        (MemorableLogistic(tol=1e-12), "binary", gap, gap),
        (MemorableLogistic(tol=1e-12), "softmax", "loss", log_loss),
        (MemorableLogistic(tol=1e-12), "softmax", "error", wrong_share),
        (MemorableGLM(tol=1e-12), "poisson", "error", mean_squared_error),
        (MemorableGLM(tol=1e-12), "poisson", gap, gap),
        (fixed_gp(), "gaussian", gap, gap),
    ],
)
def test_effects_of_light_rows_are_finite_differences(model, task, metric, reference):
    X, y, _ = problem(100, task=task)
    weight, method = np.r_[[1e-4] * 3, np.ones(57)], "predict"
    model = clone(model).fit(X[:60], y[:60], weight)
    if hasattr(model, "frozen_params"):
        model.set_params(**model.frozen_params())
    method += "_proba" * hasattr(model, "classes_")
    table = metric_influence(model, X_test=X[60:], y_test=y[60:], metric=metric)
    assert table.effect.is_monotonic_decreasing
    for row in range(3):
        refit = clone(model).fit(X[:60], y[:60], weight * (np.arange(60) != row))
        values = [reference(y[60:], getattr(each, method)(X[60:])) for each in (model, refit)]
        assert_allclose(table.effect[row], values[0] - values[1], 1e-3)


@ignore_long_steps
@every_kind
def test_one_solve_gives_what_the_whole_influence_matrix_would(kind):
    model, X, y = fitted(kind)
    fit, queries = model._fit, X + 0.25
    target = torch.as_tensor(fit.data.target)
    gradient = -fit.likelihood.residual(fit.latent(queries), target).numpy()
    effects = model.influence(queries, output="latent").reshape(40, 40, -1)
    table = metric_influence(model, X_test=queries, y_test=y).sort_values("row")
    assert_allclose(table.effect, np.einsum("mc,mnc->n", gradient, effects) / 40, atol=1e-6)
    groups = np.arange(40) % 7
    table = metric_influence(model, X_test=queries, y_test=y, groups=groups).sort_values("group")
    assert_allclose(table.effect, model.influence(queries, y, output="loss", groups=groups).mean(0))


def test_groups_of_a_dataframe_in_a_pipeline_are_refits():
    X, y, groups = problem(100)
    y[groups == "b"] += 4
    frame = pd.DataFrame(X, index=[f"id{i}" for i in range(100)])
    pipeline = make_pipeline(StandardScaler(), MemorableRidge()).fit(frame[:70], y[:70])
    clean, scaled = np.flatnonzero(groups[70:] != "b") + 70, pipeline[0].transform(frame)
    test = {"X_test": frame.iloc[clean], "y_test": y[clean], "metric": "error"}
    labels = pd.Series(groups, frame.index)[:70].sort_values()
    table = metric_influence(pipeline, frame[:70], groups=labels, **test)
    assert table.group.iloc[0] == "b"
    for label, effect in zip(table.group, table.effect, strict=True):
        errors = [
            mean_squared_error(y[clean], Ridge().fit(scaled[:70], y[:70], w).predict(scaled[clean]))
            for w in (None, groups[:70] != label)
        ]
        assert_allclose(effect, errors[0] - errors[1], atol=1e-9)
    rows = metric_influence(pipeline, frame[:70], **test)
    assert_array_equal(rows.index, frame.index[rows.row])
    assert groups[rows.row.iloc[0]] == "b"


def test_a_metric_that_cannot_serve_is_named():
    model, X, y = fitted("softmax")
    cases = [
        ("scikit-learn scorer", "acuracy"),
        ("The metric failed", log_loss),
        ("The metric failed", accuracy_score),
        ("no gradient", lambda y, p: (p.argmax(1) != y).double().mean()),
        ("gradient is 0", lambda y, p: p.round().mean()),
        ("one number", lambda y, p: p[:, 0]),
        ("not finite", lambda y, p: (-p).log().sum()),
    ]
    for message, metric in cases:
        with pytest.raises(ValueError, match=message):
            metric_influence(model, X_test=X, y_test=y, metric=metric)
    with pytest.raises(ValueError, match="needs y_test"):
        metric_influence(model, X_test=X, y_test=None)
    expected = metric_influence(model, X_test=X, y_test=y, metric=gap)
    with torch.inference_mode():
        assert_allclose(metric_influence(model, X_test=X, y_test=None, metric=gap), expected)


@ignore_long_steps
@every_kind
def test_the_most_influential_rows_are_the_top_of_influence(kind, monkeypatch):
    model, X, y = fitted(kind)
    effects = model.influence(X[:7], y[:7], output="loss")
    monkeypatch.setattr("memorable.memory.CHUNK_VALUES", 24)
    for order, key in (("absolute", -abs(effects)), ("helpful", effects), ("harmful", -effects)):
        rows, found = model.most_influential(X[:7], 5, y[:7], output="loss", order=order)
        assert_array_equal(rows, key.argsort(1)[:, :5])
        assert_allclose(found, np.take_along_axis(effects, rows, 1), atol=1e-6)
    assert model.most_influential(X[:2], 99)[0].shape == (2, 40)


def test_a_helpful_row_moves_a_latent_towards_the_target():
    model, X, _ = fitted("ridge")
    targets = model.predict(X[:2]) + np.array([1, -1])
    effects = model.most_influential(X[:2], 1, targets, order="helpful")[1]
    assert_allclose(effects.ravel(), [model.influence(X[:1]).max(), model.influence(X[1:2]).min()])
    with pytest.raises(ValueError, match="cannot rank"):
        fitted("softmax")[0].most_influential(X, 3, output="latent")
