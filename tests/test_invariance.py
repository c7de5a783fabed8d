"""Every job gives the same answer, for every family, on data that says the same in another form."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.base import clone, is_classifier
from sklearn.frozen import FrozenEstimator

import memorable as mm
from tests.families import KINDS, make, rough

pytestmark = rough
N = 36
every_case = pytest.mark.parametrize(("seed", "kind"), list(enumerate(KINDS)))


def case(kind, seed):
    model, X, y = make(kind, N + 6, seed)
    y[0] = (y[0] + 1) % (y.max() + 1) if KINDS[kind][1] else y[0] + 8  # a wrong label
    return model, X[:N], y[:N], X[N:], y[N:]


def confidence(model, X, y):
    return model.predict_log_proba(X)[np.arange(len(y)), y].mean()


def jobs(model, X, y, test, y_test, weight=None, *, unit=1.0, retrain=True):
    """Each job's answer, with what is in the units of y divided by ``unit``.

    A Series is indexed by the rows' labels.
    """
    model = clone(model).fit(X, y, weight)
    index = getattr(X, "index", pd.RangeIndex(len(y)))
    issues, table = mm.find_label_issues(model), model.diagnostics()
    why = mm.explain_prediction(model, query=test[:1], k=3)
    cut = None if is_classifier(model) else model.predict(test[:1])[0] - 0.1 * unit
    flip = mm.find_flip_set(
        model, query=test[:1], threshold=cut, max_rows=4, n_repeats=1, random_state=0
    )
    curves = {"criteria": "leverage", "fractions": [0.1], "orders": ["most"], "n_random": 0}
    scoring = confidence if is_classifier(model) else "r2"
    damage = mm.memory_damage(
        model, X_test=test, y_test=y_test, scoring=scoring, random_state=0, **curves
    )
    sampler = mm.MemorableSampler(FrozenEstimator(model), 12)
    sampler.fit_resample(X, y)
    found = {
        "leverage": table.leverage,
        "cook": table.cooks_distance,
        "label score": issues.score,
        "verdict": issues.verdict.astype(str).map(len),
        "influence": pd.Series(model.influence(test[:1])[0] / unit, index),
        "explanation": why.effect / unit,
        "flip set": np.sort(index[flip.rows]),
        "damage": damage.score.to_numpy(),
        "sampled": np.sort(index[sampler.sample_indices_]),
    }
    if retrain:
        datamodel = mm.LocalDatamodel(model, n_subsets=12, n_validation=0, random_state=0)
        datamodel.fit(X, y, sample_weight=weight, X_query=test[:2])
        found["datamodel"] = datamodel.weights_ / unit
    return found


def assert_same(found, expected, kind):
    tolerance = 2e-3 if kind.startswith("net") else 1e-5  # networks compute in float32
    for name, wanted in expected.items():
        got = found[name]
        if isinstance(wanted, pd.Series):
            got, wanted = got.loc[wanted.index], wanted.to_numpy()
        assert_allclose(got, wanted, atol=tolerance * np.abs(wanted).max(initial=0), err_msg=name)


def without_units(model):
    """A penalty on the coefficients is in the units of the columns, so there is none."""
    free = {"alpha": 0.0, "C": np.inf} if hasattr(model, "dfbeta") else {}
    return model.set_params(**{k: v for k, v in free.items() if k in model.get_params()})


@every_case
def test_a_columns_offset_changes_nothing(seed, kind):
    model, X, y, test, y_test = case(kind, seed)
    offset = np.array([0, 1.7e9, -4096])
    moved = jobs(model, X + offset, y, test + offset, y_test)
    assert_same(moved, jobs(model, X, y, test, y_test), kind)


@every_case
def test_a_columns_scale_changes_nothing(seed, kind):
    model, X, y, test, y_test = case(kind, seed)
    model, scale = without_units(model), np.array([1e-6, 1, 3e8])
    retrain = not kind.endswith(("binary", "softmax")) or "-" in kind  # halves may be separable
    scaled = jobs(model, X * scale, y, test * scale, y_test, retrain=retrain)
    assert_same(scaled, jobs(model, X, y, test, y_test, retrain=retrain), kind)


@pytest.mark.parametrize("kind", ["ridge", "gp-gaussian", "net-gaussian", "tweedie"])
@pytest.mark.parametrize(("unit", "offset"), [(2.0**-20, 0), (3e5, 0), (1, 2.0**24)])
def test_the_targets_units_change_only_the_units_of_the_answers(kind, unit, offset):
    model, X, y, test, y_test = case(kind, 11)
    if kind == "tweedie":  # its 0 has a meaning, and its deviance has the units of y ** 0.5
        offset, y, y_test = 0, y + 0.25, y_test + 0.25
    other = clone(model).set_params(alpha=unit**0.5) if kind == "tweedie" else model
    found = jobs(other, X, unit * y + offset, test, unit * y_test + offset, unit=unit)
    if kind == "tweedie":  # its latent is a logarithm
        found.update(
            {name: found[name] * unit for name in ("influence", "explanation", "datamodel")}
        )
    assert_same(found, jobs(model, X, y, test, y_test), kind)


@every_case
def test_shuffled_rows_keep_their_answers_by_index(seed, kind):
    model, X, y, test, y_test = case(kind, seed)
    rng = np.random.default_rng(seed)
    X, test = pd.DataFrame(X, 100 + rng.permutation(N)), pd.DataFrame(test)
    order, weight = rng.permutation(N), rng.uniform(0.5, 2, N)
    shuffled = jobs(model, X.iloc[order], y[order], test, y_test, weight[order], retrain=False)
    assert_same(shuffled, jobs(model, X, y, test, y_test, weight, retrain=False), kind)


@every_case
def test_sparse_rows_give_what_dense_ones_do(seed, kind):
    model, X, y, test, y_test = case(kind, seed)
    X[np.abs(X) < 0.6] = 0
    thin = jobs(model, sparse.csr_array(X), y, sparse.csr_array(test), y_test)
    assert_same(thin, jobs(model, X, y, test, y_test), kind)


@every_case
def test_a_weight_of_two_is_a_repeated_row_to_all_the_others(seed, kind):
    model, X, y, test, _ = case(kind, seed)
    copies, others, answers = np.r_[:N, N - 1], np.arange(N - 1), []
    for rows, weight in ((copies, None), (np.arange(N), np.bincount(copies))):
        fitted = clone(model).fit(X[rows], y[rows], weight)
        datamodel = mm.LocalDatamodel(model, n_subsets=12, n_validation=0, random_state=0)
        datamodel.fit(X[rows], y[rows], sample_weight=weight, candidates=rows < N - 1, X_query=test)
        answers.append(
            {
                "leverage": fitted.leverage_[others],
                "loo": fitted.loo_predict("latent")[others],
                "influence": fitted.influence(test)[:, others],
                "datamodel": datamodel.weights_,
            }
        )
    assert_same(*answers, kind)
