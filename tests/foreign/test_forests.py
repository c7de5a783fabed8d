"""Forests against their leaves' means, taken again without a row."""

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.ensemble import (
    ExtraTreesClassifier,
    ExtraTreesRegressor,
    RandomForestClassifier,
    RandomForestRegressor,
)
from sklearn.utils.class_weight import compute_sample_weight

from memorable import from_fitted
from tests.foreign.data import mixed_frame, problem


def tree_means(tree, X, target, w, queries):
    """The mean in each query's leaf, or in the nearest node above it that has any weight."""
    paths, weighted = tree.decision_path(X).toarray().T * w, tree.decision_path(queries).toarray()
    nodes = [np.flatnonzero(path * paths.sum(1))[-1] for path in weighted]
    return paths[nodes] @ target / paths[nodes].sum(1, keepdims=True)


@pytest.mark.parametrize(
    ("kind", "model"),
    [
        ("real", ExtraTreesRegressor(4)),
        ("several", RandomForestRegressor(3, bootstrap=False, min_samples_leaf=4, max_features=2)),
        ("binary", ExtraTreesClassifier(4, class_weight={"no": 1, "yes": 3}, min_samples_leaf=3)),
        ("classes", ExtraTreesClassifier(4)),
    ],
)
def test_influence_is_the_change_of_the_leaf_means(kind, model):
    X, y, w, queries = problem(kind, 40)
    model = clone(model).set_params(random_state=0).fit(X, y, sample_weight=w)
    found = from_fitted(model, X, y, w).influence(queries, output="latent").reshape(6, 40, -1)
    target = y.reshape(40, -1)
    if hasattr(model, "classes_"):
        target, w = target == model.classes_, w * compute_sample_weight(model.class_weight, y)

    def latent(weight):
        mean = np.mean([tree_means(t, X, target, weight, queries) for t in model.estimators_], 0)
        logs = np.log(mean.clip(1e-3))
        return {"binary": np.diff(logs), "classes": logs}.get(kind, mean)

    full = latent(w)
    true = np.stack([full - latent(w * (np.arange(40) != row)) for row in range(40)], 1)
    assert np.abs(true).max() > 0.05
    np.testing.assert_allclose(found, true, atol=1e-10)


def test_a_bootstrap_is_averaged_over():
    X, y, _, queries = problem("real", 30)
    model = RandomForestRegressor(5, random_state=0).fit(X, y)
    chance, true = 1 - np.exp(-1), np.zeros((6, 30))
    for tree, drawn in zip(model.estimators_, model.estimators_samples_, strict=True):
        counts = np.bincount(drawn, minlength=30)
        for row, own in enumerate(np.eye(30)):
            absent = counts * (1 - own)
            pair = absent + own * (counts[row] or 1 / chance), absent
            with_it, without = (tree_means(tree, X, y[:, None], w, queries) for w in pair)
            true[:, row] += chance * (with_it - without)[:, 0] / 5
    np.testing.assert_allclose(from_fitted(model, X, y).influence(queries), true, atol=1e-10)


@pytest.mark.parametrize("class_weight", [None, "balanced", "balanced_subsample", {0: 1, 1: 4}])
@pytest.mark.parametrize("weighted", [False, True])
def test_the_fitted_rows_are_recognised_under_any_weights(class_weight, weighted):
    frame, y = mixed_frame()
    X = frame.assign(town=frame["town"].cat.codes)  # with missing values
    w = np.random.default_rng(0).integers(3, size=len(y)) if weighted else None
    model = RandomForestClassifier(3, class_weight=class_weight, max_samples=0.8, random_state=0)
    influence = from_fitted(model.fit(X, y, w), X, y, w).influence(X)
    assert np.isfinite(influence).all()
    assert w is None or not influence[:, w == 0].any()
    with pytest.raises(ValueError, match="not the rows"):
        from_fitted(model, X, y[::-1], w)


@pytest.mark.parametrize("model", [RandomForestRegressor(50), ExtraTreesRegressor(2)])
def test_one_row_more_or_fewer_is_refused(model):
    X, y, _, _ = problem("real", 31)
    model = clone(model).set_params(random_state=0).fit(X[:30], y[:30])
    for n in (29, 31):
        with pytest.raises(ValueError, match="not the rows"):
            from_fitted(model, X[:n], y[:n])
