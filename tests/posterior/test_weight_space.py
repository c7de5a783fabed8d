from dataclasses import dataclass

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy import sparse

from memorable.posterior import formulas
from memorable.posterior.features import FeatureMap, Features
from memorable.posterior.sparse_features import SparseFeatures
from memorable.posterior.weight_space import WeightSpace, hessian
from tests.oracles import DenseOracle, shared_jacobian

rng = np.random.default_rng(0)
X, queries, residual = rng.normal(size=(12, 2)), rng.normal(size=(4, 2)), rng.normal(size=(12, 3))
roots = rng.normal(size=(12, 3, 3))
curvature = roots @ roots.transpose(0, 2, 1)
oracle = DenseOracle(shared_jacobian(X, 3), residual, curvature, 0.5)


@dataclass
class Identity(FeatureMap):
    def __call__(self, X):
        return Features.of(torch.tensor(X))


@pytest.fixture
def posterior():
    total = hessian(Identity()(X), torch.tensor(curvature), torch.full((2,), 0.5))
    return WeightSpace(Identity(), total.inverse(), torch.eye(3, dtype=torch.float64))


@pytest.mark.parametrize("rows", [[3], [0, 5], list(range(9))], ids=["row", "pair", "large"])
def test_removing_a_group_is_a_dense_newton_step(posterior, rows):
    blocks = torch.tensor(curvature[rows]), torch.tensor(residual[rows, :, None])
    fall, variance = posterior.remove(queries, X[rows], *blocks)
    assert_allclose(fall, oracle.effect(shared_jacobian(queries, 3), rows))
    assert_allclose(variance(), oracle.variance(shared_jacobian(queries, 3), rows))


def test_the_centre_step_spans_weight_zero_to_full_weight(posterior):
    # The loss is quadratic here, so one step down and one step up are both exact.
    q, probes = 0.2, shared_jacobian(queries, 3)
    full, pull = curvature / q, residual / q
    steps = formulas.centre_step(
        posterior.variance(X), torch.tensor(full), torch.tensor(pull[..., None]), q
    )
    raised = DenseOracle(oracle.jacobian, pull, full, 0.5, np.r_[1, np.full(11, q)])
    up = probes @ raised.inverse_hessian() @ oracle.jacobian[0].T @ ((1 - q) * pull[0])
    expected = up + oracle.effect(probes, [0])
    assert_allclose(posterior.effects(queries, X, steps)[:, 0], expected)
    along = rng.normal(size=(4, 3))
    projected = posterior.effects(queries, X, steps, torch.tensor(along))[:, 0, 0]
    assert_allclose(projected, (expected * along).sum(1))


def test_an_approximate_variance_is_brought_into_range():
    huge, blocks = torch.tensor(1e3 * curvature[::-1].copy()), torch.tensor(curvature)
    gain = formulas.removal_gain(huge, 0 * blocks)
    values = torch.linalg.eigvals(blocks @ formulas.corrected_variance(huge, gain, blocks))
    raw = torch.linalg.eigvals(blocks @ huge).real.sort().values
    assert_allclose(values.real.sort().values, raw / (1 + raw), atol=1e-8)


@pytest.mark.parametrize("count", [1, 3, 7])
@pytest.mark.parametrize("form", ["dense", "sparse"])
def test_products_in_strips_and_chunks_equal_the_plain_ones(form, count):
    phi = sparse.random(4301, 101, density=0.3, random_state=0, format="csr")
    features, phi = SparseFeatures(phi, torch.device("cpu")), phi.toarray()
    features = features if form == "sparse" else Features.of(torch.tensor(phi))
    weights, matrices = rng.normal(size=(4301, count)), rng.normal(size=(count, 101, 101))
    grams, pull = features.grams_and_transposed_times(*[torch.tensor(weights)] * 2)
    assert_allclose(grams, [phi.T @ (w[:, None] * phi) for w in weights.T], atol=1e-10)
    assert_allclose(pull, phi.T @ weights, atol=1e-10)
    forms, product = features.quadratics_and_times(torch.tensor(matrices), pull)
    assert_allclose(forms, ((phi @ matrices) * phi).sum(2).T, atol=1e-10)
    assert_allclose(product, phi @ pull.numpy(), atol=1e-9)
