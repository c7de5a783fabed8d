import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy.special import expit, logsumexp, softmax
from scipy.stats import norm, qmc

from memorable.likelihoods import Bernoulli, Gaussian, Poisson, Softmax


def tensors(*arrays):
    return [torch.tensor(np.array(each, dtype=float, ndmin=2)) for each in arrays]


def fine_grid(mean, variance, reach=12, step=0.1):
    """Nodes and weights of a trapezoid rule that resolves both the Gaussian and the link."""
    width = np.sqrt(variance)
    spacing = step / max(1, width)
    nodes = np.arange(-reach, reach, spacing)
    return mean + width * nodes, spacing * norm.pdf(nodes)


@pytest.mark.parametrize("variance", [0, 0.01, 1, 1.01, 4, 100, 1e4])
@pytest.mark.parametrize(
    ("likelihood", "target"), [(Bernoulli(), 0), (Bernoulli(), 1), (Gaussian(0.3), 1.5)]
)
def test_one_output_matches_a_fine_grid_at_any_variance(likelihood, target, variance):
    for mean in (-40, -7, -1, 0, 0.3, 3, 25):
        nodes, weights = fine_grid(mean, variance)
        f, y = tensors(nodes[:, None], target)
        got = likelihood.expect(*tensors(mean, variance, target))
        close = {"rtol": 1e-9, "atol": 1e-9}
        assert_allclose(got.loss, weights @ likelihood.loss(f, y).numpy(), rtol=1e-9, atol=2e-9)
        assert_allclose(got.residual[0], weights @ likelihood.residual(f, y).numpy(), **close)
        assert_allclose(
            got.curvature[0], weights @ likelihood.curvature(f).numpy()[:, 0, 0], **close
        )


def test_poisson_matches_a_fine_grid():
    nodes, weights = fine_grid(0.7, 2.0)
    f, y = tensors(nodes[:, None], 3)
    got = Poisson().expect(*tensors(0.7, 2.0, 3))
    assert_allclose(got.loss, weights @ Poisson().loss(f, y).numpy())
    assert_allclose(got.residual, weights @ (3 - np.exp(nodes)))
    assert_allclose(got.curvature, weights @ np.exp(nodes))


@pytest.mark.parametrize(("mean", "variance"), [(-60, 0.5), (-60, 9), (-30, 50), (-200, 4)])
def test_tiny_bernoulli_probabilities_keep_their_relative_precision(mean, variance):
    nodes, weights = fine_grid(mean, variance, reach=20)
    p, slope = weights @ expit(nodes), weights @ (expit(nodes) * expit(-nodes))
    got = Bernoulli().expect(*tensors(mean, variance, 0))
    assert_allclose([-got.residual.item(), got.curvature.item()], [p, slope], rtol=1e-4)
    logit = Bernoulli().predictive_latent(*tensors(-mean, variance))
    assert_allclose(logit, np.log1p(-p) - np.log(p), rtol=1e-5)


@pytest.mark.parametrize(
    "variance", [(0, 0), (0.01, 0.3), (1, 2), (4, 4), (100, 30), (0.1, 100), (1e4, 3e3)]
)
def test_softmax_of_two_classes_equals_the_logit_link(variance):
    gaps = np.linspace(-4, 4, 33)[:, None] * np.sqrt(3 + sum(variance))
    ones = np.ones_like(gaps)
    two = Softmax(2).expect(*tensors(gaps * [0, 1] + 5, ones * variance, ones * [0, 1]))
    one = Bernoulli().expect(*tensors(gaps, ones * sum(variance), ones))
    assert_allclose(two.residual[:, 1:], one.residual, atol=2e-5)
    assert_allclose(two.curvature[:, 1:, 1:], one.curvature, atol=2e-5)
    assert_allclose(two.loss, one.loss, atol=3e-5 * np.sqrt(1 + sum(variance)))


@pytest.mark.parametrize("variance", [(0.2, 0.5, 1), (4, 9, 2), (100, 20, 50)])
def test_softmax_of_three_classes_matches_a_product_grid(variance):
    mean = np.array([1.0, -2.0, 0.5])
    axes = [fine_grid(m, v, reach=6, step=0.8) for m, v in zip(mean, variance, strict=True)]
    f = np.stack(np.meshgrid(*[a[0] for a in axes], indexing="ij"), -1).reshape(-1, 3)
    weights = np.einsum("i,j,k->ijk", *[a[1] for a in axes]).ravel()
    p = softmax(f, axis=1)
    got = Softmax(3).expect(*tensors(mean, variance, [0, 1, 0]))
    assert_allclose(got.residual[0], [0, 1, 0] - weights @ p, atol=2e-5)
    assert_allclose(got.curvature[0], np.diag(weights @ p) - (p.T * weights) @ p, atol=2e-5)
    assert_allclose(got.loss, weights @ logsumexp(f, axis=1) - mean[1], rtol=2e-5)


@pytest.mark.parametrize("scale", [0, 1, 100])
@pytest.mark.parametrize("n_classes", [10, 100])
def test_softmax_of_many_classes_matches_quasi_monte_carlo(n_classes, scale):
    rng = np.random.default_rng(0)
    mean, variance = rng.normal(size=n_classes), scale * rng.uniform(0.3, 1, n_classes)
    normal = norm.ppf(qmc.Sobol(n_classes, seed=0).random(2**15).clip(1e-12))
    p = softmax(mean + np.sqrt(variance) * normal, axis=1).mean(0)
    got = Softmax(n_classes).predictive_latent(*tensors(mean, variance)).softmax(1)
    assert_allclose(got[0], p, atol=3e-3 if scale else 2e-5)


def test_softmax_does_not_depend_on_the_order_of_the_classes():
    rng = np.random.default_rng(0)
    mean, variance = tensors(3 * rng.normal(size=(20, 5)), rng.uniform(0, 50, (20, 5)))
    order = [3, 0, 4, 2, 1]
    assert_allclose(
        Softmax(5).predictive_latent(mean[:, order], variance[:, order]),
        Softmax(5).predictive_latent(mean, variance)[:, order],
        atol=1e-12,
    )


def test_hopeless_classes_keep_finite_and_right_log_probabilities():
    latent = Softmax(3).predictive_latent(*tensors([0, -40, -5000], [1, 2, 3]))
    assert_allclose(latent.log_softmax(1)[0], [0, -40 + 1.5, -5000 + 2], atol=1e-3)


def test_rows_are_independent_of_their_chunk():
    rng = np.random.default_rng(0)
    for likelihood, size in ((Bernoulli(), 1), (Softmax(4), 4)):
        mean, variance = tensors(rng.normal(size=(4000, size)), rng.uniform(0, 3, (4000, size)))
        whole = likelihood.predictive_latent(mean, variance)
        assert_allclose(whole[-3:], likelihood.predictive_latent(mean[-3:], variance[-3:]))
