"""The right rows, the right weights and the right model reach every job."""

import errno
import os
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from packaging.version import Version
from scipy import sparse
from sklearn import __version__ as sklearn_version
from sklearn import config_context
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import TransformedTargetRegressor
from sklearn.decomposition import PCA
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler

import memorable as mm
from memorable import LocalDatamodel, MemorableLogistic, MemorableRidge, MemorableSampler
from tests.families import answers, assert_same, every_kind, make, rough

pytestmark = [rough, pytest.mark.filterwarnings("ignore:Additivity is poor")]
FEW = {"n_subsets": 12, "n_validation": 0, "random_state": 0}


def labelled(index):
    _, X, y = make("ridge")
    return pd.DataFrame(X, index), y


def damage(model, X, y, **options):
    options = {"criteria": "leverage", "fractions": 0.2, "n_random": 0, "random_state": 0} | options
    return mm.memory_damage(model, X, y, X_test=X, y_test=y, **options).score


TAKES_ROWS = {
    "predict_without": lambda X, y, rows: MemorableRidge().fit(X, y).predict_without(X, rows),
    "datamodel": lambda X, y, rows: (
        LocalDatamodel(MemorableRidge(), **FEW).fit(X, y, candidates=rows).candidates_
    ),
    "flip_set": lambda X, y, rows: (
        mm.find_flip_set(MemorableRidge(), X, y, coefficient=2, candidates=rows, max_rows=10).rows
    ),
    "damage": lambda X, y, rows: damage(MemorableRidge(), X, y, criteria={"own": rows}),
    "inducing_points": lambda X, y, rows: (
        mm.MemorableGP(likelihood="gaussian", inducing_points=rows, learn_hyperparameters=False)
        .fit(X, y)
        .inducing_points_
    ),
}


@pytest.mark.filterwarnings("ignore:The inducing points")
@pytest.mark.parametrize("name", TAKES_ROWS)
def test_a_series_is_matched_by_its_index_or_refused(name):
    rng, call = np.random.default_rng(0), TAKES_ROWS[name]
    mask = rng.random(40) < 0.5
    for index in (np.arange(40), rng.permutation(40), [f"id{k}" for k in range(40)]):
        X, y = labelled(index)
        shuffled = pd.Series(mask, index).iloc[rng.permutation(40)]
        for series in (shuffled, shuffled.astype("boolean")):
            assert_array_equal(call(X, y, series), call(X, y, mask))
    for rows, series in ((X, pd.Series(mask)), (X.to_numpy(), pd.Series(mask)[::-1])):
        with pytest.raises(ValueError, match="index cannot be matched"):
            call(rows, y, series)


def test_a_pandas_index_names_rows_by_label():
    X, y = labelled(np.arange(40)[::-1])
    model = MemorableRidge().fit(X, y)
    assert_array_equal(model.predict_without(X, X.index[:3]), model.predict_without(X, [0, 1, 2]))
    with pytest.raises(ValueError, match="labels"):
        model.predict_without(X, pd.Index([40]))


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("scales", [(1, 1, 1e12), (1e-9, 1, 1)])
def test_other_rows_are_refused_whatever_the_scale_of_a_column(form, scales):
    model, X, y = make("ridge")
    X = X * scales + [0, 1e9, 0]
    for fitted in (model.fit(form(X), y), make_pipeline(FunctionTransformer(), model)):
        assert len(mm.find_label_issues(fitted, form(X * (1 + 1e-15)))) == 40
        for column in range(1 if scales[0] == 1 and fitted is not model else 3):
            other = X.copy()
            other[:, column] = other[::-1, column]
            with pytest.raises(ValueError, match="X differs"):
                mm.find_label_issues(fitted, form(other))


def test_columns_of_rounding_error_do_not_make_the_same_rows_differ():
    model, X, y = make("ridge")
    X = np.c_[X, X / 3]
    pipeline = make_pipeline(PCA(svd_solver="full"), model).fit(X, y)
    assert len(mm.find_label_issues(pipeline, X)) == 40


@pytest.mark.parametrize("order", ["C", "F"])
def test_any_change_to_a_borrowed_array_is_refused(order, monkeypatch):
    monkeypatch.setattr("memorable.estimators.inputs._COPIED_BYTES", 0)
    model, X, y = make("ridge")
    X = np.array(np.c_[X, np.zeros(40)], order=order)
    model.fit(X, y + 1e12).influence(X[:1])
    X[17, 3] = 1e-9  # no prediction changes
    for question in (
        lambda: model.influence(X[:1]),
        lambda: model.predict_without(X, [0], refine=True),
    ):
        with pytest.raises(ValueError, match="changed in place"):
            question()


SHIFT = [0.0]


def shifted(X):
    return X + SHIFT[0] * X**2


@pytest.mark.parametrize("units", [(1, 1), (1e-9, 1), (1, 1e9)])
def test_a_checkpoint_notices_a_changed_model_whatever_the_units_of_y(units, tmp_path):
    _, X, y = make("ridge")
    y = np.c_[units[0] * y + 1e6 * units[0], np.full(40, units[1])]
    model = make_pipeline(FunctionTransformer(shifted), Ridge())
    datamodel, SHIFT[0] = LocalDatamodel(model, checkpoint=tmp_path, **FEW), 0.0
    assert clone(datamodel).fit(X, y).n_fits_ > clone(datamodel).fit(X, y).n_fits_ == 2
    SHIFT[0] = 0.1
    with pytest.warns(mm.UnreliableScoresWarning, match="differs"):
        datamodel.fit(X, y)


@pytest.mark.parametrize("step", [(os, "fsync"), (np, "savez"), (Path, "mkdir"), (Path, "replace")])
def test_a_full_disk_costs_the_checkpoint_and_not_the_run(step, tmp_path, monkeypatch):
    model, X, y = make("ridge")
    expected = LocalDatamodel(model, **FEW).fit(X, y).weights_

    def full(*args, **kwargs):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="No space left"):  # noqa: PT031
        patch.setattr(*step, full)
        found = LocalDatamodel(model, checkpoint=tmp_path, **FEW).fit(X, y).weights_
    assert_array_equal(found, expected)
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and path.stem != "made-from"]


@every_kind
def test_parameters_set_after_the_fit_change_nothing(kind):
    model, X, y = make(kind)

    def everything():
        refit = model.predict_without(X, range(8), "latent", refine=True)
        score = mm.find_label_issues(model).score.to_numpy()
        return answers(model, X[:3]) | {
            "refit": refit,
            "score": score,
            "damage": damage(model, X, y),
        }

    model.fit(X, y)
    expected = everything()
    other = "gaussian" if kind.endswith("softmax") else "categorical"
    changes = {"alpha": 99, "C": 1e-3, "fit_intercept": False, "hessian": "diag", "tol": 1e3}
    changes |= {"max_iter": 1, "likelihood": other, "power": 2, "noise": 9.0, "lr": 9.0}
    changes |= {"max_epochs": 0, "prior_precision": 99.0, "kernel": "linear", "device": "abacus"}
    model.set_params(**{name: changes[name] for name in model.get_params() if name in changes})
    assert_same(everything(), expected, 0)


def test_parameters_set_after_the_fit_do_not_change_what_a_wrapper_is():
    model, X, y = make("gp-softmax")
    for wrapper in (LocalDatamodel(model, **FEW), mm.MemorablePast(clone(model), memory_size=9)):
        expected = wrapper.fit(X, y).score(X, y), *wrapper.predict(X)
        wrapper.set_params(estimator__likelihood="gaussian")
        assert (wrapper.score(X, y), *wrapper.predict(X)) == expected


def searched(model):
    return GridSearchCV(model, {}, cv=2)


def piped(model):
    return make_pipeline(FunctionTransformer(), model)


@pytest.mark.parametrize(
    "wrap",
    [
        piped,
        searched,
        lambda model: searched(piped(model)),
        lambda model: piped(searched(piped(model))),
    ],
    ids=["pipeline", "search", "search-of-pipeline", "nested"],
)
@pytest.mark.parametrize("request_", ["off", None, True, "precision"])
def test_sample_weights_reach_the_model_by_every_route(wrap, request_):
    model, X, y = make("ridge")
    searches_a_pipeline = "estimator__steps" in " ".join(wrap(model).get_params())
    if request_ is True and searches_a_pipeline and Version(sklearn_version) < Version("1.8"):
        pytest.skip("This scikit-learn cannot route weights to the score of a searched Pipeline.")
    weight = np.linspace(0.1, 3, 40)

    def results(model):
        datamodel = LocalDatamodel(
            model, **FEW | {"n_subsets": 4}, weight_estimator="difference", paired=True
        )
        return {
            "datamodel": datamodel.fit(X, y, X_query=X[:2], sample_weight=weight).weights_,
            "damage": damage(model, X, y, sample_weight=weight, orders="most"),
            "afresh": damage(model, X, y, sample_weight=weight, orders="most", freeze=False),
            "sampler": MemorableSampler(model).fit(X, y, weight).scores_,
        }

    expected = results(model)
    with config_context(enable_metadata_routing=request_ != "off"):
        if request_ not in ("off", None):
            model.set_fit_request(sample_weight=request_).set_score_request(sample_weight=True)
        assert_same(results(wrap(model)), expected, 1e-8)


def test_weights_reach_a_regressor_behind_a_transformed_target():
    _, X, y = make("ridge")
    model = TransformedTargetRegressor(piped(Ridge()))
    found = LocalDatamodel(model, **FEW).fit(X, y, sample_weight=np.arange(1, 41)).predict(X)
    assert_allclose(found, Ridge().fit(X, y, np.arange(1, 41)).predict(X))


def test_weights_that_routing_would_drop_are_refused():
    model, X, y = make("ridge")
    with config_context(enable_metadata_routing=True):
        scaler = StandardScaler().set_fit_request(sample_weight=True)
        pipeline = make_pipeline(scaler, model.set_fit_request(sample_weight=False))
        with pytest.raises(ValueError, match="would not reach MemorableRidge"):
            LocalDatamodel(pipeline).fit(X, y, sample_weight=np.ones(40))


def test_routed_weights_reach_a_datamodel_and_a_sampler_inside_a_pipeline():
    from imblearn.pipeline import make_pipeline as with_sampler

    model, X, y = make("ridge")
    weight = np.linspace(0.1, 3, 40)
    expected = clone(model).fit(X, y, weight).leverage_
    with config_context(enable_metadata_routing=True):
        datamodel = LocalDatamodel(model, **FEW).set_fit_request(sample_weight=True)
        assert_allclose(piped(datamodel).fit(X, y, sample_weight=weight)[-1].leverage_, expected)
        sampler = MemorableSampler(model).set_fit_request(sample_weight=True)
        last = Ridge().set_fit_request(sample_weight=False)
        assert_allclose(
            with_sampler(sampler, last).fit(X, y, sample_weight=weight)[0].scores_, expected
        )


@pytest.mark.parametrize("selection", ["top", "weighted"])
def test_the_sampler_keeps_a_frozen_models_weights(selection):
    _, X, y = make("binary")
    model, weight = MemorableLogistic(class_weight={0: 3}), np.linspace(0.1, 3, 40)
    options = {"selection": selection, "random_state": 0}
    expected = MemorableSampler(model, **options).fit(X, y, weight).sample_weight_
    sampler = MemorableSampler(FrozenEstimator(model.fit(X, y, weight)), **options)
    assert_allclose(sampler.fit(X, y).sample_weight_, expected)
    assert_allclose(sampler.fit(X, y, weight).sample_weight_, expected)
    with pytest.raises(ValueError, match="sample_weight differs"):
        sampler.fit(X, y, weight[::-1])


@pytest.mark.parametrize("wrap", [lambda model: model, piped, lambda model: searched(piped(model))])
@pytest.mark.parametrize("family", [Ridge, MemorableRidge])
def test_a_frozen_model_is_refused_where_it_would_be_cloned_to_retrain(wrap, family):
    _, X, y = make("ridge")
    frozen = wrap(FrozenEstimator(family().fit(X, y)))
    with pytest.raises(ValueError, match="FrozenEstimator cannot be retrained"):
        LocalDatamodel(frozen).fit(X, y)
    if family is MemorableRidge:
        with pytest.raises(ValueError, match=r"unfitted|cannot be retrained"):
            damage(frozen, X, y, freeze=False)
        assert_allclose(damage(frozen, X, y), damage(family(), X, y))


def test_a_frozen_part_is_named_and_a_frozen_transformer_is_not():
    _, X, y = make("binary")
    model = CalibratedClassifierCV(FrozenEstimator(LogisticRegression().fit(X, y)), cv=2)
    with pytest.warns(UserWarning, match="estimator is a FrozenEstimator"):
        LocalDatamodel(model, **FEW).fit(X, y)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        pipeline = make_pipeline(FrozenEstimator(StandardScaler().fit(X)), MemorableLogistic())
        assert LocalDatamodel(pipeline, **FEW).fit(X, y).weights_.any()
