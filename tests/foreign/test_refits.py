"""A refit repeats the user's training, and touches nothing of theirs."""

import numpy as np
import pytest
import torch
from lightgbm import LGBMClassifier, LGBMRegressor, early_stopping
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.compose import TransformedTargetRegressor
from sklearn.ensemble import HistGradientBoostingRegressor, RandomForestRegressor
from sklearn.linear_model import LinearRegression, LogisticRegression, PoissonRegressor, Ridge
from sklearn.metrics import log_loss, mean_poisson_deviance
from sklearn.model_selection import (
    GridSearchCV,
    GroupKFold,
    KFold,
    TunedThresholdClassifierCV,
    cross_val_predict,
)
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from skorch import NeuralNetClassifier
from skorch.callbacks import Checkpoint, EarlyStopping
from skorch.dataset import Dataset
from skorch.helper import predefined_split
from torch import nn
from xgboost import XGBClassifier, XGBRegressor

from memorable import (
    LocalDatamodel,
    UnreliableScoresWarning,
    explain_prediction,
    find_flip_set,
    find_label_issues,
    from_fitted,
    memory_damage,
    metric_influence,
)
from memorable.estimators.refit import refit
from tests.foreign.data import mixed_frame, problem

QUIET = {"verbose": -1, "n_jobs": 1}
FOLDS = KFold(3, shuffle=True, random_state=1)
unchecked = pytest.mark.filterwarnings("ignore:Additivity")


def in_order(table, column):
    return table.sort_values("row")[column].to_numpy()


def datamodel(model, **settings):
    return LocalDatamodel(
        model, **{"n_subsets": 8, "n_validation": 0, "random_state": 0} | settings
    )


def softmax_net(**settings):
    usual = {"criterion": nn.CrossEntropyLoss, "optimizer__weight_decay": 0.1, "lr": 0.5}
    usual |= {"max_epochs": 60, "batch_size": -1, "train_split": None, "verbose": 0}
    sizes = {"module__in_features": 4, "module__out_features": 2}
    return NeuralNetClassifier(nn.Linear, **usual | sizes | settings)


def for_torch(n=60):
    X, y, _, queries = problem("binary", n)
    return X.astype("float32"), (y == "yes").astype("int64"), queries.astype("float32")


JOBS = {
    "datamodel": lambda model, X, y: datamodel(model).fit(X, y, X_query=X[:3]).weights_,
    "labels": lambda model, X, y: in_order(find_label_issues(model, X, y, cv=FOLDS), "score"),
    "explain": lambda model, X, y: explain_prediction(model, X, y, query=X[0]).effect,
    "metric": lambda model, X, y: metric_influence(model, X, y, X_test=X[:9], y_test=y[:9]).effect,
    "damage": lambda model, X, y: (
        memory_damage(
            model, X, y, X_test=X[:20], y_test=y[:20], fractions=[0.2], n_random=1, random_state=0
        ).score
    ),
}


@pytest.mark.parametrize("job", JOBS)
@pytest.mark.parametrize("fitted", [False, True])
def test_steps_that_work_in_place_get_rows_of_their_own(job, fitted):
    X, y, _, _ = problem("real")
    found = []
    for copy in (True, False):
        model, mine = make_pipeline(StandardScaler(copy=copy), Ridge(copy_X=copy)), X.copy()
        found.append(JOBS[job](model.fit(X.copy(), y) if fitted else model, mine, y))
        assert_array_equal(mine, X)
    assert_allclose(*found, atol=1e-9)


@pytest.mark.parametrize("job", JOBS)
def test_a_checkpoint_keeps_the_weights_that_the_user_saved(job, tmp_path):
    X, y, _ = for_torch()
    net = softmax_net(max_epochs=40, callbacks=[Checkpoint(monitor=None, dirname=tmp_path)])
    net.fit(X, y)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    JOBS[job](net, X, y)
    assert before
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_skorch_datamodel_follows_its_own_seed_and_leaves_torchs_alone():
    (X, y, queries), found = for_torch(), []
    for seed in (3, 4):
        state = torch.manual_seed(seed).get_state()
        found.append(datamodel(softmax_net(max_epochs=3)).fit(X, y, X_query=queries).weights_)
        assert torch.equal(torch.get_rng_state(), state)
    assert_array_equal(*found)


def test_a_predefined_split_stays_the_validation_set():
    X, y, queries = for_torch(90)
    split = predefined_split(Dataset(X[70:], y[70:]))
    net = softmax_net(train_split=split, callbacks=[EarlyStopping(patience=60)])
    ours = from_fitted(net.fit(X[:70], y[:70]), X[:70], y[:70])
    found = ours.predict_without(queries, np.arange(15), "predict_proba", refine=True)
    assert_allclose(found, clone(net).fit(X[15:70], y[15:70]).predict_proba(queries), atol=2e-3)


@pytest.mark.parametrize("library", ["lightgbm", "xgboost"])
def test_a_booster_that_stopped_early_keeps_its_rounds(library):
    X, y, _, _ = problem("real", 300)
    X, y, held = X[:200], y[:200], [(X[200:], y[200:])]
    if library == "lightgbm":
        model = LGBMRegressor(n_estimators=400, num_leaves=4, **QUIET)
        model.fit(X, y, eval_set=held, callbacks=[early_stopping(3, verbose=False)])
        twin = clone(model).set_params(n_estimators=model.best_iteration_)
    else:
        model = XGBRegressor(n_estimators=400, max_depth=2, early_stopping_rounds=3, n_jobs=1)
        model.fit(X, y, eval_set=held, verbose=False)
        twin = XGBRegressor(n_estimators=model.best_iteration + 1, max_depth=2, n_jobs=1)
    assert twin.n_estimators < 200
    found = in_order(find_label_issues(model, X, y, cv=FOLDS), "suggested_label")
    assert_allclose(found, cross_val_predict(twin, X, y, cv=FOLDS), rtol=1e-6)


def test_lightgbm_is_told_its_categories_again():
    rng = np.random.default_rng(0)
    X = rng.integers(25, size=(400, 2)).astype(float)
    y = 4 * rng.normal(size=25)[X[:, 1].astype(int)] + rng.normal(size=400)
    model = LGBMRegressor(n_estimators=8, num_leaves=3, min_data_per_group=4, **QUIET)
    model.fit(X, y, categorical_feature=[1])
    right = cross_val_predict(model, X, y, cv=FOLDS, params={"categorical_feature": [1]})
    assert_allclose(in_order(find_label_issues(model, X, y, cv=FOLDS), "suggested_label"), right)
    assert not np.allclose(cross_val_predict(model, X, y, cv=FOLDS), right)


@pytest.mark.parametrize("piped", [False, True])
def test_params_with_an_entry_for_each_row_are_cut_to_the_rows(piped):
    X, y, weight, queries = problem("real")
    model, prefix = LGBMRegressor(n_estimators=5, min_child_samples=5, **QUIET), "lgbmregressor__"
    model = make_pipeline(StandardScaler(), model) if piped else model
    params = {prefix * piped + "init_score": 3 * X[:, 1], prefix * piped + "sample_weight": weight}
    table = find_label_issues(model, X, y, cv=FOLDS, params=params)
    right = cross_val_predict(model, X, y, cv=FOLDS, params=params)
    assert_allclose(in_order(table, "suggested_label"), right)
    with pytest.warns(UnreliableScoresWarning, match="Additivity"):
        found = datamodel(model, n_validation=4).fit(X, y, X_query=queries, params=params)
    kept = found.validation_masks_[0]
    alone = clone(model).fit(X[kept], y[kept], **{key: x[kept] for key, x in params.items()})
    assert_allclose(found.validation_retrained_[0], alone.predict(queries))


def test_folds_that_do_not_repeat_the_training_say_so():
    X, y, _, _ = problem("real")
    model = Ridge().fit(X, y, sample_weight=np.where(y > y.mean(), 30, 0.1))
    with pytest.warns(UnreliableScoresWarning, match="params"):
        find_label_issues(model, X, y, cv=FOLDS)


@pytest.mark.parametrize("alias", ["seed", "random_seed", "bagging_seed"])
def test_a_seed_under_any_name_is_set_for_each_refit(alias):
    X, y, _, _ = problem("real")
    model = LGBMRegressor(n_estimators=3, subsample=0.6, subsample_freq=1, **{alias: 5}, **QUIET)
    first, again, other = (refit(model, X, y, seed=seed).predict(X) for seed in (1, 1, 2))
    assert_array_equal(first, again)
    assert not np.allclose(first, other)


@pytest.mark.parametrize("model", [XGBClassifier(n_estimators=3, n_jobs=1), LogisticRegression()])
def test_a_subset_that_lacks_a_class_answers_for_every_class(model):
    X, y, _, queries = problem("classes")
    y = np.unique(y, return_inverse=True)[1]
    found = refit(model, X, y, rows=np.flatnonzero(y != 1))
    right = clone(model).fit(X[y != 1], y[y != 1] // 2)
    assert_allclose(found.predict_proba(queries), np.insert(right.predict_proba(queries), 1, 0, 1))
    assert_array_equal(found.predict(queries), 2 * right.predict(queries))


def test_given_folds_are_used_for_a_model_that_has_a_formula():
    X, y, _, _ = problem("real")
    splits = list(GroupKFold(3).split(X, y, np.arange(120) // 10))
    found = in_order(find_label_issues(Ridge(), X, y, cv=splits), "suggested_label")
    assert_allclose(found, cross_val_predict(Ridge(), X, y, cv=splits))


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_an_unfinished_solver_is_no_part_of_an_effect():
    X, y, _, _ = problem("binary", 200)
    X, groups = X * [1, 300, 0.01, 40], np.arange(100) % 4
    (X, X_test), (y, y_test) = np.split(X, 2), np.split(y, 2)

    def loss(rows):
        best = LogisticRegression(solver="newton-cholesky", tol=1e-12).fit(X[rows], y[rows])
        return log_loss(y_test, best.predict_proba(X_test))

    model = LogisticRegression(max_iter=4).fit(X, y)
    table = metric_influence(model, X, y, X_test=X_test, y_test=y_test, groups=groups, refine=True)
    right = [loss(groups >= 0) - loss(groups != group) for group in range(4)]
    assert_allclose(table.sort_values("group").effect, right, atol=2e-3)


def test_refine_refits_a_glm_whose_penalty_follows_its_rows():
    X, y, _, queries = problem("counts", 200)
    model, groups = PoissonRegressor(tol=1e-12).fit(X, y), np.arange(200) % 3
    refits = [clone(model).fit(X[groups != g], y[groups != g]) for g in range(3)]
    right = np.log([model.predict(queries) / each.predict(queries) for each in refits]).T
    assert_allclose(
        from_fitted(model, X, y).influence(queries, groups=groups, refine=True), right, atol=1e-6
    )


def test_the_loss_of_a_poisson_booster_is_its_deviance_with_test_weights():
    X, y, weight, _ = problem("counts", 200)
    model, groups = HistGradientBoostingRegressor(loss="poisson", max_iter=8), np.arange(150) % 3
    test = {"X_test": X[150:], "y_test": y[150:], "sample_weight_test": weight[150:]}

    def loss(rows):
        predicted = clone(model).fit(X[:150][rows], y[:150][rows]).predict(X[150:])
        return mean_poisson_deviance(y[150:], predicted, sample_weight=weight[150:]) / 2

    table = metric_influence(model, X[:150], y[:150], groups=groups, refine=True, **test)
    right = [loss(groups >= 0) - loss(groups != group) for group in range(3)]
    assert_allclose(table.sort_values("group").effect, right, atol=1e-9)


def test_a_test_weight_of_two_is_two_test_rows():
    X, y, _, _ = problem("binary")
    counts = np.arange(20) % 3
    weighted, repeated = (
        in_order(metric_influence(LogisticRegression(), X[20:], y[20:], **test), "effect")
        for test in (
            {"X_test": X[:20], "y_test": y[:20], "sample_weight_test": counts},
            {"X_test": X[:20].repeat(counts, 0), "y_test": y[:20].repeat(counts)},
        )
    )
    assert_allclose(weighted, repeated)


def test_a_transformed_target_is_judged_where_its_regressor_sees_it():
    X, y, _, _ = problem("positive")
    wrapped = TransformedTargetRegressor(Ridge(), func=np.log, inverse_func=np.exp)
    found, right = find_label_issues(wrapped, X, y), find_label_issues(Ridge(), X, np.log(y))
    assert_allclose(found.score, right.score)
    assert_allclose(found.suggested_label, np.exp(right.suggested_label))


def test_a_tuned_threshold_changes_no_label_score():
    X, y, _, _ = problem("binary")
    tuned = TunedThresholdClassifierCV(LogisticRegression(), cv=2, thresholds=5).fit(X, y)
    found, right = (find_label_issues(each, X, y, cv=FOLDS) for each in (tuned, tuned.estimator))
    assert_allclose(found.score, right.score)


def test_an_unfitted_search_around_a_fitted_model_is_fitted():
    X, y, _, queries = problem("real")
    search = GridSearchCV(Ridge(1e4).fit(X, y), {"alpha": [0.5]})
    found, right = (explain_prediction(m, X, y, query=queries[0]) for m in (search, Ridge(0.5)))
    assert_allclose(found.effect, right.effect)


def test_queries_are_read_by_their_column_names():
    X, y = mixed_frame()
    model = LGBMClassifier(n_estimators=5, **QUIET).fit(X, y)
    ours = from_fitted(model, X, y)
    assert_array_equal(ours.influence(X[:4].iloc[:, ::-1]), ours.influence(X[:4]))
    series, frame = (explain_prediction(model, X, y, query=q) for q in (X.iloc[3], X.iloc[[3]]))
    assert series.equals(frame)


def test_noise_between_seeds_is_not_reported_as_an_effect():
    X, y, _, queries = problem("real", 90)
    ours = from_fitted(RandomForestRegressor(5, random_state=0).fit(X, y), X, y)
    with pytest.warns(UnreliableScoresWarning, match="noise"):
        ours.influence(queries, groups=np.arange(90) // 6, refine=True)


def test_the_jackknife_over_clusters_that_have_dummies_is_that_of_refits():
    X, y, _, _ = problem("real")
    groups = np.arange(120) % 8
    X = np.c_[X, np.eye(8)[groups, 1:]]
    refits = [LinearRegression().fit(X[groups != g], y[groups != g]).coef_[:4] for g in range(8)]
    found = from_fitted(LinearRegression().fit(X, y), X, y).coef_se(groups)
    assert_allclose(found[:4], np.sqrt(7 * np.var(refits, axis=0)), rtol=1e-6)
    assert np.isnan(found[4:]).all()


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_a_flip_that_the_solver_makes_is_no_flip_set():
    X, y, _, _ = problem("binary")
    X = X * [1, 300, 0.01, 40]
    early, best = LogisticRegression(max_iter=3), LogisticRegression(solver="newton-cholesky")
    row = np.flatnonzero(early.fit(X, y).predict(X) != best.fit(X, y).predict(X))[0]
    with pytest.raises(ValueError, match="refit on all the rows already"):
        find_flip_set(early, X, y, query=X[row])


def test_least_squares_with_columns_of_wild_scales_is_not_taken_for_the_exact_solution():
    rng = np.random.default_rng(0)
    plain = rng.normal(size=(60, 4))
    X, y = plain * [1e9, 1, 1e-3, 1e-6], plain.sum(1) + rng.normal(size=60)
    theirs = LinearRegression().fit(X, y)
    with pytest.raises(ValueError, match="different scales"):
        from_fitted(theirs, X, y).loo_predict()
