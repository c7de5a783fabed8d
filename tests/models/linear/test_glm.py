"""MemorableGLM against scikit-learn, statsmodels, R and real refits."""

import numpy as np
import pytest
import statsmodels.api as sm
import torch
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import GammaRegressor, PoissonRegressor, TweedieRegressor
from sklearn.metrics import mean_tweedie_deviance

import memorable as mm
from memorable import MemorableGLM
from memorable.likelihoods import Tweedie

POWERS = {"poisson": 1, "tweedie": 1.5, "gamma": 2}
every_likelihood = pytest.mark.parametrize("name", POWERS)


def claims(name, n=200, d=4, seed=0):
    rng = np.random.default_rng(seed)
    X, weight = rng.normal(size=(n, d)), rng.uniform(0.5, 2, n)
    mean = np.exp(0.5 + X @ np.linspace(-0.8, 0.8, d) / np.sqrt(d))
    y = {
        "poisson": rng.poisson(mean * weight) / weight,
        "gamma": rng.gamma(4, mean / 4),
        "tweedie": rng.gamma(2 * rng.poisson(mean), 0.5),
    }[name]
    return X, y, weight


@pytest.mark.parametrize("power", [1, 1 + 1e-9, 1.3, 2 - 1e-9, 2])
def test_the_tweedie_loss_is_half_the_deviance_and_its_derivatives_are_autograds(power):
    likelihood, latent = Tweedie(power), torch.tensor([0.4], dtype=torch.float64)
    for y in (2.5, 0.0)[: 1 + (power < 1.9)]:
        target = latent.new_tensor([y])

        def loss(latent, target=target):
            return likelihood.loss(latent, target)

        half = mean_tweedie_deviance([y], [np.exp(0.4)], power=round(power, 6)) / 2
        assert_allclose(loss(latent), half, rtol=1e-7)
        if y:
            assert_allclose(likelihood.residual(latent, target), -torch.func.grad(loss)(latent))
            hessian = torch.autograd.functional.hessian(loss, latent)
            assert_allclose(likelihood.curvature(latent, target), hessian)


@every_likelihood
@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("d", [4, 250])
def test_predictions_and_score_are_scikit_learns(name, intercept, container, d):
    X, y, weight = claims(name, d=d)
    ours = MemorableGLM(3.0, likelihood=name, fit_intercept=intercept).fit(container(X), y, weight)
    peer = {"poisson": PoissonRegressor(), "gamma": GammaRegressor()}.get(name)
    peer = (peer or TweedieRegressor(power=1.5, link="log")).set_params(
        alpha=3 / weight.sum(), fit_intercept=intercept, solver="newton-cholesky", tol=1e-12
    )
    peer.fit(X, y, weight)
    assert_allclose(ours.predict(X), peer.predict(X), rtol=1e-7)
    assert_allclose(ours.coef_, peer.coef_, atol=1e-7)
    assert_allclose(ours.score(X, y, weight), peer.score(X, y, weight))


@every_likelihood
def test_leave_one_out_and_influence_are_within_5_percent_of_refits(name):
    X, y, weight = claims(name, n=150)
    model = MemorableGLM(likelihood=name).fit(X, y, weight)
    refits = [clone(model).fit(X, y, weight * (np.arange(150) != row)) for row in range(40)]
    true = np.log([model.predict(X) / each.predict(X) for each in refits]).T
    shift = np.log(model.predict(X) / model.loo_predict())[:40]
    for found, expected in ((shift, true.diagonal()), (model.influence(X)[:, :40], true)):
        assert np.linalg.norm(found - expected) < 0.05 * np.linalg.norm(expected)
    assert_allclose(
        model._fit.refit_each(np.arange(3), "latent"),
        np.log(model.predict(X[:3])) - true.diagonal()[:3],
        atol=1e-5,
    )


def test_poisson_diagnostics_are_rs_on_warpbreaks():
    # Tippett (1950). R 4.5.3: glm(breaks ~ wool + tension, poisson, warpbreaks), rows 1 to 3.
    breaks = (
        "26 30 54 25 70 52 51 26 67 18 21 29 17 12 18 35 30 36 36 21 24 18 10 43 28 15 26 "
        "27 14 29 19 29 31 41 20 44 42 26 19 16 39 28 21 39 29 20 21 24 17 13 15 15 16 28 "
    )
    wool, tension = np.divmod(np.arange(54) // 9, 3)
    X = np.c_[wool, tension == 1, tension == 2]
    table = MemorableGLM(0).fit(X, np.array(breaks.split(), int)).diagnostics()[:3]
    assert_allclose(table.leverage, 0.0827403624192, rtol=1e-8)
    assert_allclose(table.standardized_residual, [-2.48976158522, -1.74751337422, 2.17151909474])
    assert_allclose(table.studentized_residual, [-2.47678447174, -1.74113023943, 2.18133657217])
    assert_allclose(table.cooks_distance, [0.122225168720, 0.0627969100996, 0.117986179877])


@every_likelihood
def test_the_variance_of_the_log_mean_is_statsmodels(name):
    X, y, weight = claims(name)
    family = (
        sm.families.Poisson() if name == "poisson" else sm.families.Tweedie(var_power=POWERS[name])
    )
    design = sm.add_constant(X)
    glm = sm.GLM(y, design, family, var_weights=weight)
    peer = glm.fit(tol=1e-13)
    covariance = np.linalg.inv(-glm.hessian(peer.params, peer.scale, observed=True))
    variance = MemorableGLM(0, likelihood=name).fit(X, y, weight).predict_latent(X)[1]
    assert_allclose(variance, (design @ covariance * design).sum(1), rtol=1e-6)


@every_likelihood
@pytest.mark.parametrize("unit", [1e-9, 1e9])
@pytest.mark.parametrize("intercept", [True, False])
def test_the_units_of_the_target_and_of_a_column_change_nothing(name, unit, intercept):
    X, y, weight = claims(name)
    X = X if intercept else np.c_[X, np.ones(200)]
    model = MemorableGLM(0, likelihood=name, fit_intercept=intercept)
    plain = clone(model).fit(X, y, weight)
    X[:, 0] = 1e6 * X[:, 0] + 1e9
    model.fit(X, unit * y, weight)
    assert_allclose(model.loo_predict() / unit, plain.loo_predict(), rtol=1e-6)
    assert_allclose(model.leverage_, plain.leverage_, atol=1e-7)


@every_likelihood
@pytest.mark.filterwarnings("ignore:One Newton step")
def test_the_chosen_penalty_has_the_least_leave_one_out_deviance(name):
    X, y, weight = claims(name, n=80, d=15)
    model = MemorableGLM("loo", likelihood=name).fit(X, y, weight)
    best = np.nanargmin(model.loo_losses_)
    assert 0 < best < len(model.alphas_) - 1
    assert model.alpha_ == model.alphas_[best]
    deviance = mean_tweedie_deviance(
        y, model.loo_predict(), sample_weight=weight, power=POWERS[name]
    )
    assert_allclose(model.loo_losses_[best], deviance, rtol=1e-4)


@every_likelihood
def test_stacks_equal_single_fits(name):
    X, y, weight = claims(name, n=80)
    options = {"n_subsets": 8, "n_validation": 4, "random_state": 0}
    stacked, single = (
        mm.LocalDatamodel(MemorableGLM(likelihood=name), engine=engine, **options).fit(
            X, y, X_query=X[:5], sample_weight=weight
        )
        for engine in ("stacked", "joblib")
    )
    assert stacked.engine_ == "stacked"
    assert_allclose(stacked.validation_retrained_, single.validation_retrained_, atol=1e-3)


@every_likelihood
def test_every_job_takes_it(name):
    X, y, _ = claims(name)
    y[7] = 40 * y.mean()
    model = MemorableGLM(likelihood=name).fit(X, y)
    assert mm.find_label_issues(model).row.iloc[0] == 7
    assert mm.explain_prediction(model, query=X[7]).row.iloc[0] == 7
    halfway = (model.predict(X[[7]]) + model.predict_without(X[[7]], [7], refine=True))[0] / 2
    assert mm.find_flip_set(model, query=X[7], threshold=halfway).rows.tolist() == [7]
    options = {"criteria": "residual", "fractions": 0.005, "orders": "most", "n_random": 0}
    scores = mm.memory_damage(model, X_test=X[8:], y_test=y[8:], **options).score
    assert scores[1] > scores[0]
    sampler = mm.MemorableSampler(clone(model), 1, criterion="residual").fit(X, y)
    assert sampler.sample_indices_.tolist() == [7]


@every_likelihood
def test_a_stream_stays_near_the_fit_on_all_rows(name):
    X, y, _ = claims(name, n=600)
    model = MemorableGLM(likelihood=name)
    past = mm.MemorablePast(model, memory_size=60, random_state=0)
    for rows in np.split(np.arange(600), 6):
        past.partial_fit(X[rows], 100 * y[rows])
    whole, last = (
        clone(model).fit(X[rows], 100 * y[rows]) for rows in (slice(None), slice(440, None))
    )
    error, forgetful = (np.log(each.predict(X) / whole.predict(X)).std() for each in (past, last))
    assert error < forgetful / 2


def test_a_target_outside_the_range_is_refused_by_name():
    X, y, _ = claims("gamma")
    for name, value in (("poisson", -1), ("tweedie", -1), ("gamma", 0)):
        with pytest.raises(ValueError, match=rf"'{name}' needs y .*row \[3\]"):
            MemorableGLM(likelihood=name).fit(X, np.where(np.arange(200) == 3, value, y))
    with pytest.raises(ValueError, match="y is 0 on every row"):
        MemorableGLM().fit(X, 0 * y)
    for params in ({"power": 2.5}, {"likelihood": "gaussian"}, {"alpha": -1}):
        with pytest.raises(ValueError, match=next(iter(params))):
            MemorableGLM(**params).fit(X, y)


def test_a_group_with_only_zeros_has_no_optimum_without_a_penalty():
    X, y, _ = claims("poisson")
    group = np.arange(200) < 10
    with pytest.warns(ConvergenceWarning, match="separable"):
        MemorableGLM(0).fit(np.c_[X, group], y * ~group)
