import numpy as np
import pandas as pd
import pytest
from imblearn.pipeline import make_pipeline
from scipy import sparse
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.utils.estimator_checks import parametrize_with_checks

from memorable import MemorableLogistic, MemorableRidge, MemorableSampler
from memorable.applications.draws import systematic_draw
from memorable.applications.sampler import _chances
from tests.applications.cases import blobs, each_classifier, each_regressor, frame, line, nested


@pytest.mark.filterwarnings("ignore:No row of class")
@parametrize_with_checks(
    [
        MemorableSampler(MemorableRidge(), selection="weighted"),
        MemorableSampler(MemorableLogistic(), per_class=True),
    ]
)
def test_scikit_learn_checks(estimator, check):
    check(estimator)


@each_classifier
def test_the_top_rows_of_each_class_are_kept(model):
    X, y = blobs(3)
    sampler = MemorableSampler(model, 4, criterion="lambda", per_class=True)
    X_kept, y_kept = sampler.fit_resample(X, y)
    scores = sampler.estimator_.lambda_
    expected = sorted(row for c in range(3) for row in np.argsort(scores * (y == c))[-4:])
    assert sampler.sample_indices_.tolist() == expected
    np.testing.assert_array_equal(np.c_[X_kept, y_kept], np.c_[X, y][expected])
    np.testing.assert_array_equal(sampler.sample_weight_, np.ones(12))


@each_regressor
def test_dropping_removes_the_outliers(model):
    X, y = line()
    y[[3, 9]] += 4
    sampler = MemorableSampler(model, 2, criterion="residual", action="drop").fit(X, y)
    assert np.setdiff1d(np.arange(80), sampler.sample_indices_).tolist() == [3, 9]


@pytest.mark.parametrize("selection", ["top", "weighted"])
@pytest.mark.parametrize(
    ("k", "action", "kept"),
    [(1, "keep", 1), (1.0, "keep", 60), (0.25, "keep", 15), (500, "keep", 60), (0, "drop", 80)],
)
def test_k_is_a_count_or_a_share_of_the_rows_with_weight(selection, k, action, kept):
    weight = np.arange(80) % 4
    sampler = MemorableSampler(MemorableRidge(), k, action=action, selection=selection)
    rows = sampler.fit(*line(), sample_weight=weight).sample_indices_
    assert len(set(rows)) == len(rows) == kept
    assert action == "drop" or weight[rows].all()


def test_each_row_is_drawn_with_its_stated_chance():
    chances, rng = _chances(np.array([100, 30, 5, 3, 2, 1, 0, 0.0]), 4), np.random.RandomState(0)
    assert chances.sum() == pytest.approx(4)
    assert chances[0] == chances[1] == 1 > chances[2] > chances[3] > chances[7] > 0
    draws = np.array([systematic_draw(chances, 4, rng) for _ in range(5000)])
    assert (np.diff(np.sort(draws)) > 0).all()
    np.testing.assert_allclose(np.bincount(draws.ravel()) / 5000, chances, atol=0.025)


def test_a_weighted_coreset_is_unbiased_and_beats_a_uniform_sample():
    X, y = line(200)
    weight, rng = 1.0 + np.arange(200) % 2, np.random.default_rng(0)
    X[:4] *= 8
    model = FrozenEstimator(MemorableRidge().fit(X, y, weight))
    squares, sums = (X**2).sum(1), []
    for seed in range(150):
        sampler = MemorableSampler(model, 30, selection="weighted", random_state=seed)
        rows, uniform = sampler.fit(X, y, weight).sample_indices_, rng.permutation(200)[:30]
        sums.append([sampler.sample_weight_ @ squares[rows], (weight * squares)[uniform].mean()])
    ours, theirs = (np.array(sums) * [1, 200] / (weight @ squares)).T
    assert ours.mean() == pytest.approx(1, abs=4 * ours.std() / np.sqrt(150))
    assert ours.std() < theirs.std() / 4


def test_a_frame_keeps_its_index_and_types_and_sparse_stays_sparse():
    X, y = frame()
    sampler = MemorableSampler(nested(MemorableLogistic()))
    X_kept, y_kept = sampler.fit_resample(X, y)
    pd.testing.assert_frame_equal(X_kept, X.iloc[sampler.sample_indices_])
    pd.testing.assert_series_equal(y_kept, y.iloc[sampler.sample_indices_])
    assert sampler.feature_names_in_.tolist() == ["a", "b", "colour"]
    X, y = line()
    X_kept, _ = MemorableSampler(MemorableRidge()).fit_resample(sparse.coo_array(X), y)
    expected, _ = MemorableSampler(MemorableRidge()).fit_resample(X, y)
    np.testing.assert_array_equal(X_kept.toarray(), expected)


def test_a_grid_search_over_an_imbalanced_learn_pipeline_learns_to_drop_wrong_labels():
    X, y = blobs(spread=0.7)
    X[:6], y[:6] = [[-9, 1]] * 6, 1
    sampler = MemorableSampler(MemorableLogistic(), criterion="residual", action="drop")
    pipe, folds = make_pipeline(sampler, LogisticRegression()), [(range(60), range(60, 90))]
    folds = [tuple(map(list, fold)) for fold in folds]
    search = GridSearchCV(pipe, {"memorablesampler__k": [0, 6]}, cv=folds, scoring="neg_log_loss")
    assert search.fit(X, y).best_params_ == {"memorablesampler__k": 6}
    assert len(search.predict(X)) == 90


def test_losing_a_class_warns():
    X, y = blobs(3)
    with pytest.warns(UserWarning, match="No row of class"):
        MemorableSampler(MemorableLogistic(), 2).fit(X, y)


@pytest.mark.parametrize(
    ("params", "cause"),
    [
        ({"k": 0}, "k must"),
        ({"k": 0.0}, "leaves no rows"),
        ({"k": 1.5}, "share"),
        ({"k": 1.0, "action": "drop"}, "leaves no rows"),
        ({"criterion": "size"}, "criterion"),
        ({"action": "hold"}, "action"),
        ({"selection": "best"}, "selection"),
        ({"per_class": True}, "classifier"),
        ({"estimator": "ridge"}, "estimator must be"),
        ({"estimator": FrozenEstimator(MemorableRidge().fit(*line(seed=1)))}, "not the rows"),
    ],
)
def test_bad_input_is_named_and_leaves_nothing_fitted(params, cause):
    sampler = MemorableSampler(**{"estimator": MemorableRidge()} | params)
    with pytest.raises(ValueError, match=cause):
        sampler.fit(*line())
    assert not [name for name in vars(sampler) if name.endswith("_")]


@pytest.mark.parametrize("frozen", [False, True])
def test_an_estimator_that_drops_rows_itself_is_refused(frozen):
    X, y = blobs()
    inner = make_pipeline(MemorableSampler(MemorableLogistic()), MemorableLogistic())
    with pytest.raises(ValueError, match="drops rows itself"):
        MemorableSampler(FrozenEstimator(inner.fit(X, y)) if frozen else inner).fit(X, y)
