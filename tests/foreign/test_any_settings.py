"""Three promises, for models whose settings are drawn at random from each supported library."""

import random
import re
import warnings

import joblib
import numpy as np
import pytest
import torch
from lightgbm import LGBMClassifier, LGBMRegressor
from numpy.testing import assert_allclose
from sklearn import ensemble, linear_model
from sklearn.base import clone, is_classifier
from sklearn.model_selection import ParameterSampler
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from skorch.callbacks import Checkpoint
from xgboost import XGBClassifier, XGBRegressor

import memorable as mm
from memorable.estimators.refit import as_trained, refit
from tests.foreign.data import problem
from tests.foreign.test_refits import QUIET, softmax_net

LIGHTGBM = {
    "lambda_l1": [0, 0, 0.5],
    "reg_lambda": [0, 3],
    "subsample": [1, 0.8],
    "subsample_freq": [1],
    "path_smooth": [0, 0, 0, 2],
    "boost_from_average": [True, False],
    "seed": [7],
    "num_leaves": [3, 5],
    "n_estimators": [12],
}
XGBOOST = {
    "reg_alpha": [0, 0.5],
    "gamma": [0, 1],
    "subsample": [1, 0.8],
    "max_delta_step": [0, 0.7],
    "booster": ["gbtree", "gbtree", "gbtree", "dart"],
    "max_depth": [1, 2],
    "n_estimators": [8],
}
FOREST = {"bootstrap": [True, False], "max_depth": [2, 3], "max_features": [2, None]}
FOREST |= {"random_state": [0], "n_estimators": [30], "min_samples_leaf": [8]}
CLASSES = {"class_weight": [None, "balanced", {0: 2, 1: 1}]}
SPACES = {
    "ridge": (
        linear_model.Ridge(),
        {
            "alpha": [0.1, 30],
            "positive": [False, False, True],
            "copy_X": [False],
            "fit_intercept": [True, False],
        },
    ),
    "logistic": (
        linear_model.LogisticRegression(random_state=0),
        {"C": [0.05, 3], "solver": ["lbfgs", "liblinear", "newton-cg"], **CLASSES},
    ),
    "glm": (linear_model.TweedieRegressor(), {"power": [0, 1, 1.5, 2, 3], "alpha": [0.01, 1]}),
    "forest": (ensemble.RandomForestRegressor(), FOREST),
    "forest of classes": (ensemble.RandomForestClassifier(), FOREST | CLASSES),
    "boosting": (
        ensemble.GradientBoostingRegressor(n_estimators=12, max_depth=2, random_state=0),
        {"loss": ["squared_error", "huber"], "subsample": [1.0, 0.8], "init": [None, "zero"]},
    ),
    "histograms": (
        ensemble.HistGradientBoostingClassifier(max_iter=10, max_depth=2),
        {"l2_regularization": [0, 2], "monotonic_cst": [None, None, [1, 0, 0, 0]], **CLASSES},
    ),
    "lightgbm": (LGBMRegressor(**QUIET), LIGHTGBM | {"loss": ["l2", "poisson", "huber"]}),
    "lightgbm of classes": (LGBMClassifier(**QUIET), LIGHTGBM | {"is_unbalance": [True, False]}),
    "xgboost": (XGBRegressor(n_jobs=1), XGBOOST | {"objective": ["reg:squarederror", "reg:gamma"]}),
    "xgboost of classes": (XGBClassifier(n_jobs=1), XGBOOST | {"scale_pos_weight": [1, 0.4]}),
    "skorch": (
        softmax_net(),
        {
            "optimizer__momentum": [0, 0.5],
            "criterion__label_smoothing": [0, 0, 0.2],
            "criterion__weight": [None, torch.tensor([1.0, 2.0])],
        },
    ),
}


def drawn(name, seed, folder):
    """A fitted model, its rows, and some queries."""
    template, space = SPACES[name]
    model = clone(template).set_params(**next(iter(ParameterSampler(space, 1, random_state=seed))))
    X, y, _, _ = problem("binary" if is_classifier(model) else "positive", 260, seed)
    y = (y == "yes").astype("int64") if is_classifier(model) else y
    if name == "skorch":
        X = X.astype("float32")
        model.set_params(
            callbacks=[
                Checkpoint(
                    monitor=None, f_optimizer=None, f_history=None, f_criterion=None, dirname=folder
                )
            ]
        )
    model = make_pipeline(StandardScaler(copy=False), model) if seed % 2 else model
    return model.fit(X[:240].copy(), y[:240].copy()), X[:240], y[:240], X[240:], y[240:]


def outputs(model, X):
    if not is_classifier(model):
        return model.predict(X.copy())
    return np.diff(
        np.log(
            model.predict_proba(X.copy()).clip(
                1e-3 * ("Forest" in repr(model) or "Extra" in repr(model))
            )
        )
    )[:, 0]


def everything(model, arrays, folder):
    states = random.getstate(), np.random.get_state(), torch.get_rng_state().tolist()  # noqa: NPY002
    files = {path.name: path.read_bytes() for path in folder.iterdir()}
    settings = re.sub(r"0x\w+", "", repr(sorted(model.get_params().items())))
    with torch.random.fork_rng():  # skorch draws as it predicts
        return [
            joblib.hash(x) for x in (arrays, states, files, settings, outputs(model, arrays[0]))
        ]


@pytest.mark.filterwarnings("ignore::memorable.UnreliableScoresWarning")
@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("name", SPACES)
def test_no_job_changes_anything_of_the_users(name, seed, tmp_path):
    model, *arrays = drawn(name, seed, tmp_path)
    X, y, X_test, y_test = arrays
    before, test = everything(model, arrays, tmp_path), {"X_test": X_test, "y_test": y_test}
    mm.find_label_issues(model, X, y, cv=2)
    mm.LocalDatamodel(model, n_subsets=2, n_validation=0, random_state=0).fit(X, y, X_query=X_test)
    mm.memory_damage(model, X, y, criteria={}, fractions=[0.1], n_random=1, random_state=0, **test)
    mm.metric_influence(model, X, y, groups=np.arange(240) % 2, refine=True, **test)
    assert everything(model, arrays, tmp_path) == before


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("name", SPACES)
def test_a_refit_on_all_rows_is_the_users_model(name, seed, tmp_path):
    model, X, y, queries, _ = drawn(name, seed, tmp_path)
    template, params = as_trained(model)
    again = refit(template, X, y, params=params)
    # A net starts from other weights, and ends at the same optimum.
    assert_allclose(
        outputs(again, queries), outputs(model, queries), atol=0.01 * (name == "skorch")
    )


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("name", SPACES)
def test_effects_agree_with_refits(name, seed, tmp_path):
    model, X, y, queries, _ = drawn(name, seed, tmp_path)
    with warnings.catch_warnings(action="error", category=mm.UnreliableScoresWarning):
        ours = mm.from_fitted(model, X, y, random_state=0)
    seen = ours[:-1].transform(queries.copy()) if seed % 2 else queries
    effects = (ours[-1] if seed % 2 else ours).influence(seen, output="latent")
    # Removing the 20 rows that raise a query most must lower it, by about the sum of their effects.
    told, real = [], []
    for number, query in enumerate(queries[:4, None]):
        for rows in (effects[number].argsort()[:20], effects[number].argsort()[-20:]):
            without = clone(model).fit(np.delete(X, rows, 0), np.delete(y, rows))
            pair = np.r_[outputs(model, query), outputs(without, query)]
            pair = (
                np.log(pair)
                if name == "glm"
                and without.get_params().get(
                    "power", without.get_params().get("tweedieregressor__power")
                )
                else pair
            )
            told.append(effects[number, rows].sum())
            real.append(pair[0] - pair[1])
    # The formula of trees holds their splits fixed, and so sees only a part of the change.
    whole = hasattr(ours[-1] if seed % 2 else ours, "leverage_")
    assert np.corrcoef(told, real)[0, 1] > (0.9 if whole else 0.6)
    # Refits on halves see choices change that would stand among all the rows.
    least, most = (0.4, 1.5) if whole else (0.15, 2)
    assert least < np.dot(told, real) / np.dot(real, real) < most
