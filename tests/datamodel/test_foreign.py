"""Datamodels of other libraries' models: guided, and still measuring what clones do."""

import pickle

import numpy as np
import pytest
import torch
from imblearn.pipeline import make_pipeline as make_sampling_pipeline
from imblearn.under_sampling import RandomUnderSampler
from lightgbm import LGBMRegressor
from numpy.testing import assert_allclose
from sklearn import ensemble, linear_model
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from skorch import NeuralNetClassifier
from xgboost import XGBClassifier

from memorable import from_fitted
from tests.datamodel.helpers import classification, few_subsets, fitted, regression, relative_error
from tests.models.net.nets import mlp

pytestmark = few_subsets
ALL = regression(n_candidates=90)


def logistic(**settings):
    return linear_model.LogisticRegression(tol=1e-8, max_iter=1000, **settings)


def counts():
    data = regression()
    return data | {name: np.exp(data[name] / 6) for name in ("y", "y_query")}


@pytest.mark.parametrize(
    ("estimator", "data"),
    [
        (logistic(), classification()),
        (logistic(class_weight={0: 3}), classification(2) | {"sample_weight": np.arange(90) % 3}),
        (linear_model.Ridge(), regression()),
        (linear_model.LinearRegression(), regression()),
    ],
)
def test_a_plain_linear_model_is_stacked_and_gives_the_models_of_its_clones(estimator, data):
    stacked, cloned = (fitted(estimator, data, engine=each) for each in ("auto", "joblib"))
    assert (stacked.engine_, stacked.weight_estimator_) == ("stacked", "guided")
    assert_allclose(stacked.validation_retrained_, cloned.validation_retrained_, atol=1e-3)
    assert relative_error(stacked.weights_, cloned.weights_) < 0.01
    assert type(stacked.estimator_) is type(estimator)


@pytest.mark.parametrize("output", ["auto", "loss"])
@pytest.mark.parametrize(
    ("estimator", "data"),
    [
        (make_pipeline(StandardScaler(), logistic()), classification()),
        (logistic(class_weight="balanced"), classification()),
        (linear_model.RidgeClassifier(), classification()),
        (GridSearchCV(linear_model.Ridge(), {"alpha": [0.5]}, cv=2), regression()),
        (linear_model.PoissonRegressor(tol=1e-8), counts()),
    ],
)
def test_other_linear_models_are_refitted_whole_under_a_good_guide(estimator, data, output):
    settings = {"n_subsets": 8, "n_validation": 12, "output": output}
    guided = fitted(estimator, data, **settings)
    plain = fitted(estimator, data, freeze=False, weight_estimator="regression", **settings)
    assert (guided.engine_, guided.weight_estimator_) == ("joblib", "guided")
    assert_allclose(guided.validation_retrained_, plain.validation_retrained_, rtol=1e-12)
    balanced = getattr(estimator, "class_weight", None)  # the formula holds those weights fixed
    assert min(guided.prior_lds_, guided.lds_) > (0.8 if balanced else 0.97)
    assert guided.lds_ > plain.lds_ + 0.15


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_a_solver_that_stops_short_is_measured_as_it_is():
    model = fitted(linear_model.LogisticRegression(max_iter=2), classification(), n_subsets=8)
    assert model.engine_ == "joblib"


@pytest.mark.parametrize(
    ("estimator", "data", "least"),
    [
        (ensemble.RandomForestRegressor(30), ALL, 0.55),
        (ensemble.GradientBoostingRegressor(n_estimators=20), ALL, 0.48),
        (LGBMRegressor(n_estimators=20, min_child_samples=5, verbose=-1, n_jobs=1), ALL, 0.35),
        (XGBClassifier(n_estimators=10, n_jobs=1), classification(2, n_candidates=90), 0.62),
        (
            make_pipeline(StandardScaler(), ensemble.ExtraTreesClassifier(30, min_samples_leaf=3)),
            classification(n_candidates=90),
            0.8,
        ),
    ],
)
@pytest.mark.filterwarnings("ignore:The weights of row")
def test_trees_average_the_effects_of_their_retrained_ensembles(estimator, data, least):
    settings = {"n_subsets": 8, "n_validation": 16}
    guided = pickle.loads(pickle.dumps(fitted(estimator, data, **settings)))
    plain = fitted(estimator, data, weight_estimator="regression", **settings)
    assert guided.weight_estimator_ == "guided"
    assert_allclose(guided.validation_retrained_, plain.validation_retrained_, rtol=1e-12)
    assert guided.lds_ > max(least, plain.lds_ + 0.1)
    assert np.isfinite(guided.weights_se_).all()
    assert np.isfinite(guided.self_influence_).all()


def test_an_adopted_ensemble_can_be_measured_too():
    data = ALL
    forest = ensemble.RandomForestRegressor(10, random_state=0).fit(data["X"], data["y"])
    model = fitted(from_fitted(forest, data["X"], data["y"]), data, n_subsets=8, n_validation=16)
    assert model.lds_ > 0.48


@pytest.mark.parametrize("split", [{}, {"train_split": None}])
def test_a_skorch_net_is_guided(split):
    net = NeuralNetClassifier(
        mlp,
        criterion=torch.nn.CrossEntropyLoss,
        lr=0.5,
        max_epochs=30,
        callbacks="disable",
        **split,
    )
    data = classification(n_candidates=90)
    data |= {name: data[name].astype(np.float32) for name in ("X", "X_query")}
    model = fitted(net.set_params(optimizer__weight_decay=0.02), data, n_subsets=4, n_validation=16)
    assert (model.weight_estimator_, model.engine_) == ("guided", "joblib")
    assert min(model.prior_lds_, model.lds_) > 0.74


@pytest.mark.parametrize(
    "estimator", [KNeighborsClassifier(), make_sampling_pipeline(RandomUnderSampler(), logistic())]
)
def test_a_model_without_a_formula_is_guided_all_the_same(estimator):
    data, settings = classification(n_candidates=90), {"n_subsets": 16, "n_validation": 24}
    guided = fitted(estimator, data, **settings)
    plain = fitted(estimator, data, weight_estimator="regression", **settings)
    assert guided.weight_estimator_ == "guided"
    assert guided.lds_ > plain.lds_ + 0.15
