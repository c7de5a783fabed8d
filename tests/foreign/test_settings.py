"""A formula is used only for settings that its reader knows."""

import numpy as np
import pytest
import sklearn
from lightgbm import LGBMRegressor
from numpy.testing import assert_allclose
from packaging.version import parse as parse_version
from sklearn.base import clone
from sklearn.datasets import load_breast_cancer, load_iris
from sklearn.ensemble import GradientBoostingRegressor, HistGradientBoostingRegressor
from sklearn.linear_model import Ridge
from sklearn.model_selection import KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import TargetEncoder
from torch.utils.data import WeightedRandomSampler
from xgboost import XGBClassifier, XGBRegressor

from memorable import from_fitted
from memorable.estimators.foreign.kinds import obstacle
from tests.foreign.data import problem
from tests.foreign.test_refits import QUIET, for_torch, softmax_net


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (LGBMRegressor(loss="huber", **QUIET), "huber"),
        (LGBMRegressor(application="l1", **QUIET), "l1"),
        (LGBMRegressor(path_smooth=2, **QUIET), "path_smooth"),
        (LGBMRegressor(mc=[1, 0, 0, 0], **QUIET), "monotone"),
        (LGBMRegressor(data_sample_strategy="goss", **QUIET), "goss"),
        (XGBRegressor(num_parallel_tree=2, n_jobs=1), "num_parallel_tree"),
        (XGBRegressor(monotone_constraints=(1, 0, 0, 0), n_jobs=1), "monotone"),
        (HistGradientBoostingRegressor(monotonic_cst=[1, 0, 0, 0], max_iter=3), "monotonic_cst"),
        (GradientBoostingRegressor(init=Ridge()), "init"),
        (Ridge(positive=True), "positive"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_setting_that_no_reader_models_is_named(model, cause):
    X, y, _, _ = problem("real")
    model = model.set_params(n_estimators=3) if hasattr(model, "n_estimators") else model
    assert cause in obstacle(model.fit(X, y))


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"iterator_train__sampler": WeightedRandomSampler(np.ones(60), 60)}, "sampler"),
    ],
)
def test_a_skorch_setting_that_changes_the_objective_is_named(settings, cause):
    assert cause in obstacle(softmax_net(max_epochs=2, **settings).fit(*for_torch()[:2]))


def test_rows_under_ignore_index_have_no_effect():
    X = for_torch()[0]
    y, net = X[:, :3].argmax(1), softmax_net(module__out_features=3, criterion__ignore_index=2)
    effects = from_fitted(net.fit(X, y), X, y).influence(X[:3])
    assert effects.any(0).tolist() == (y != 2).tolist()


def test_a_batch_size_counts_under_either_name():
    X, y, _ = for_torch()
    shared = {"criterion__reduction": "sum", "lr": 0.01, "max_epochs": 30}
    for size in ({"batch_size": 12}, {"batch_size": 500, "iterator_train__batch_size": 12}):
        ours = from_fitted(softmax_net(**shared, **size).fit(X, y), X, y)
        assert ours.prior_precision_ == pytest.approx(5 * 0.1)  # five steps each decay by 0.1


@pytest.mark.parametrize("subsample", [1.0, 0.7])
def test_an_offset_that_was_not_passed_on_is_named(subsample):
    X, y, _, _ = problem("real", 200)
    model = LGBMRegressor(n_estimators=10, subsample=subsample, subsample_freq=1, **QUIET)
    with pytest.raises(ValueError, match="init_score"):
        from_fitted(model.fit(X, y, init_score=48 + 2 * X[:, 3]), X, y)


def test_a_loaded_booster_has_its_old_effects_once_it_has_its_settings(tmp_path):
    X, y, _, queries = problem("real")
    settings = {"n_estimators": 6, "max_depth": 2, "learning_rate": 0.05, "n_jobs": 1}
    model, bare, told = XGBRegressor(**settings).fit(X, y), XGBRegressor(), XGBRegressor(**settings)
    model.save_model(tmp_path / "trees.json")
    for each in (bare, told):
        each.load_model(tmp_path / "trees.json")
    with pytest.raises(ValueError, match="load_model"):
        from_fitted(bare, X, y)
    right = from_fitted(model, X, y).influence(queries)
    assert_allclose(from_fitted(told, X, y).influence(queries), right, atol=1e-6)


@pytest.mark.parametrize(
    ("load", "settings"),
    [(load_iris, {}), (load_breast_cancer, {"subsample": 0.8, "reg_alpha": 2, "max_depth": 2})],
)
def test_trees_that_stop_growing_keep_their_own_rows(load, settings):
    X, y = load(return_X_y=True)
    model = XGBClassifier(n_jobs=1, **settings).fit(X, y)
    own = np.diag(from_fitted(model, X, y).influence(X, y))
    assert np.isfinite(own).all()
    assert np.mean(own > 0) > 0.9


def test_the_first_score_under_a_class_factor_moves_as_in_a_refit():
    rng = np.random.default_rng(2)
    X = np.arange(150.0)[:, None] % 2  # the one split cannot move
    y = (rng.random(150) < 0.15 + 0.3 * X[:, 0]).astype(int)
    model = XGBClassifier(n_estimators=2, learning_rate=0.1, scale_pos_weight=3, n_jobs=1).fit(X, y)
    margins = [
        clone(model).fit(np.delete(X, row, 0), np.delete(y, row)).predict(X[:2], output_margin=True)
        for row in range(12)
    ]
    right = (model.predict(X[:2], output_margin=True) - margins).T
    found = from_fitted(model, X, y).influence(X[:2], output="latent")[:, :12]
    assert np.linalg.norm(found - right) < 0.03 * np.linalg.norm(right)


@pytest.mark.skipif(parse_version(sklearn.__version__) < parse_version("1.9"), reason="no splitter")
def test_subsampled_trees_get_the_rows_that_an_encoder_cross_fitted():
    rng = np.random.default_rng(1)
    X = rng.integers(30, size=(200, 2))
    y = rng.normal(size=30)[X].sum(1) + rng.normal(size=200)
    encoder = TargetEncoder(target_type="continuous", cv=KFold(4, shuffle=True, random_state=0))
    trees = GradientBoostingRegressor(n_estimators=8, subsample=0.6, random_state=0)
    pipeline = make_pipeline(encoder, trees).fit(X, y)
    queries, seen = encoder.transform(X[:5]), clone(encoder).fit_transform(X, y)
    right = from_fitted(trees, seen, y).influence(queries)
    assert_allclose(from_fitted(pipeline, X, y)[-1].influence(queries), right)
