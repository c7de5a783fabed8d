import copy
import pickle

import gpytorch
import numpy as np
import pytest
import torch
from gpytorch import kernels
from numpy.testing import assert_allclose

from memorable.families.gp.kernels import KERNELS
from tests.models.gp.helpers import KINDS, bernoulli_moments, fixed_gp, frozen, make_data, make_gp


def assert_same_latents(gp, X):
    assert isinstance(gp.model_, gpytorch.models.ApproximateGP)
    with torch.no_grad():
        latent = gp.model_(torch.tensor(X))
    assert_allclose((latent.mean, latent.variance), gp.predict_latent(X), rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("n_inducing", ["all", 25])
def test_model_predicts_our_latents(kind, n_inducing):
    X, y = make_data(kind)
    gp = fixed_gp(kind, n_inducing=n_inducing, length_scale=1.7, normalize_y=True).fit(X, y)
    assert_same_latents(gp, 1.3 * X[:3])  # as many rows as classes
    assert_same_latents(gp, 1.3 * X)


@pytest.mark.parametrize("kernel", KERNELS)
def test_model_has_our_kernel(kernel):
    X, y = make_data("gaussian")
    assert_same_latents(make_gp("gaussian", kernel=kernel).fit(X, 50 + 9 * y), 1.3 * X)


def test_model_is_exact_above_800_inducing_points():
    X, y = make_data("gaussian", 850)
    gp = fixed_gp("gaussian", kernel="matern32", length_scale=0.3).fit(X, y)
    assert len(gp.inducing_points_) == 850
    assert_same_latents(gp, 1.3 * X[:5])


class Logit(gpytorch.likelihoods._OneDimensionalLikelihood):
    def forward(self, latent, *args, **kwargs):
        return torch.distributions.Bernoulli(logits=latent)


@pytest.mark.parametrize("variance", [4, 100])
def test_elbo_is_no_lower_than_gpytorch_reaches(variance):
    X, y = make_data("binary", 40)
    gp = fixed_gp("binary", output_scale=variance).fit(X, y)

    def elbo_of(model):
        with torch.no_grad():
            latent = model(torch.tensor(X))
            loss = bernoulli_moments(latent.mean.numpy(), latent.variance.numpy(), y)[0]
            return -loss.sum() - model.variational_strategy.kl_divergence().item()

    model = copy.deepcopy(gp.model_).train()
    assert_allclose(elbo_of(gp.model_), gp.elbo_, atol=1e-6)
    model.variational_strategy.variational_params_initialized.fill_(0)
    objective = gpytorch.mlls.VariationalELBO(Logit().double(), model, len(X))
    optimizer = torch.optim.LBFGS(
        model.variational_parameters(), max_iter=100, line_search_fn="strong_wolfe"
    )

    def closure():
        optimizer.zero_grad()
        loss = -objective(model(torch.tensor(X)), torch.tensor(y).double())
        loss.backward()
        return loss

    optimizer.step(closure)
    assert gp.elbo_ - 0.5 < elbo_of(model) <= gp.elbo_ + 1e-8


def test_a_gpytorch_kernel_equals_the_named_one():
    X, y = make_data("binary")
    kernel = kernels.MaternKernel(1.5, active_dims=[1]).double()
    kernel.lengthscale = torch.tensor(0.7, dtype=torch.float64)
    own = fixed_gp("binary", kernel=kernel).fit(X, y)
    named = fixed_gp("binary", kernel="matern32", length_scale=0.7).fit(X[:, 1:], y)
    assert_allclose(own.leverage_, named.leverage_, atol=1e-6)
    assert_same_latents(own, 1.3 * X)


def settings_state():
    classes = [each for each in vars(gpytorch.settings).values() if isinstance(each, type)]
    names = ("_state", "_global_value", "_global_float_value", "_global_double_value")
    return [getattr(each, name, None) for each in classes for name in names]


@pytest.mark.parametrize(("kind", "n_inducing"), [("gaussian", "all"), ("binary", 20)])
def test_a_gpytorch_kernel_is_learned_on_a_copy(kind, n_inducing):
    X, y = make_data(kind)
    kernel = kernels.ScaleKernel(kernels.RBFKernel()) + kernels.LinearKernel()
    kernel.kernels[1].raw_variance.requires_grad_(False)
    before, settings = copy.deepcopy(kernel.state_dict()), settings_state()
    random_state = torch.get_rng_state()
    gp = make_gp(kind, kernel=kernel, n_inducing=n_inducing).fit(X, y)
    assert settings_state() == settings
    assert torch.equal(torch.get_rng_state(), random_state)
    torch.testing.assert_close(kernel.state_dict(), before, rtol=0, atol=0)
    learned = gp.frozen_params()["kernel"]
    assert learned.kernels[1].raw_variance == 0
    assert learned.kernels[0].raw_outputscale != 0
    fixed = make_gp(kind, kernel=kernel, n_inducing=n_inducing, learn_hyperparameters=False)
    assert gp.elbo_ > fixed.fit(X, y).elbo_ + 0.5
    assert_allclose(frozen(gp).fit(X, y).leverage_, gp.leverage_, atol=1e-6)
    assert_same_latents(pickle.loads(pickle.dumps(gp)), 1.3 * X)


def test_a_kernels_prior_counts():
    prior = gpytorch.priors.NormalPrior(3.0, 0.01)
    gp = make_gp("gaussian", kernel=kernels.RBFKernel(lengthscale_prior=prior))
    learned = gp.fit(*make_data("gaussian")).frozen_params()["kernel"]
    assert_allclose(learned.lengthscale, 3, atol=0.02)


def test_using_the_model_leaves_pickles_and_predictions_as_they_were():
    X, y = make_data("binary")
    gp = fixed_gp("binary").fit(X, y)
    stored, before = pickle.dumps(gp), gp.predict_proba(X)
    gp.model_(torch.tensor(X)).mean.sum().backward()
    for parameter in gp.model_.parameters():
        parameter.data.zero_()
    assert len(pickle.dumps(copy.deepcopy(gp))) <= len(stored)
    assert b"gpytorch" not in pickle.dumps(gp)
    assert np.array_equal(gp.predict_proba(X), before)
