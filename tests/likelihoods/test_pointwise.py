import numpy as np
import pytest
import torch
from scipy import special, stats
from torch.testing import assert_close

from memorable.likelihoods import Bernoulli, Gaussian, Poisson, Softmax

CASES = [
    (
        Gaussian((0.5, 2.0)),
        [0.3, -1.0],
        [1.0, 2.0],
        stats.norm([0.3, -1], [0.5**0.5, 2**0.5]).logpdf([1, 2]).sum(),
    ),
    (Poisson(), [0.7], [3.0], stats.poisson(np.exp(0.7)).logpmf(3)),
    (Bernoulli(), [0.7], [0.0], stats.bernoulli(special.expit(0.7)).logpmf(0)),
    (Softmax(3), [0.7, -1.0, 2.0], [0.0, 1.0, 0.0], special.log_softmax([0.7, -1, 2])[1]),
]


@pytest.mark.parametrize(("likelihood", "latent", "target", "log_density"), CASES)
def test_the_loss_is_scipys_and_its_derivatives_are_autograds(
    likelihood, latent, target, log_density
):
    latent, target = (torch.tensor(each, dtype=torch.float64) for each in (latent, target))

    def loss(f):
        return likelihood.loss(f, target)

    gradient = torch.func.grad(loss)(latent)
    assert loss(latent).item() == pytest.approx(-log_density)
    assert_close(likelihood.residual(latent, target), -gradient)
    assert_close(likelihood.curvature(latent), torch.autograd.functional.hessian(loss, latent))
    # An optimiser's loss may differ by a constant.
    (here, residual), (there, _) = (
        likelihood.loss_and_residual(k * latent, target) for k in (1, 2)
    )
    assert_close((here - there, residual), (loss(latent) - loss(2 * latent), -gradient))


def test_saturated_logits_keep_their_relative_precision():
    latent, target = torch.tensor([[200.0, 0, 0], [1, 0, 0]], dtype=torch.float64)
    tiny, likelihood = np.exp(-200), Softmax(3)
    np.testing.assert_allclose(likelihood.loss(latent, target), 2 * tiny)
    np.testing.assert_allclose(likelihood.residual(latent, target), [2 * tiny, -tiny, -tiny])
    np.testing.assert_allclose(likelihood.curvature(latent)[0], [2 * tiny, -tiny, -tiny])
