"""The memory that is chosen to stand for its task."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

from memorable import MemorableLogistic, MemorablePast
from memorable.applications.continual import coverage
from memorable.posterior.kronecker import Kronecker
from tests.applications.continual.cases import rows, small_net


def test_each_pick_removes_the_most_variance_given_the_picks_before_it():
    rng = np.random.default_rng(0)
    features, weight, groups = rng.normal(size=(30, 6)), rng.random(30), np.arange(30) % 3
    kernel = features @ features.T
    picks, ridge = coverage.cover(kernel, weight, groups, 12), 0.3 * kernel.diagonal().mean()
    for step, pick in enumerate(picks):
        gains = weight @ kernel**2 / (kernel.diagonal() + ridge)
        gains[picks[:step]] = -1
        gains[np.isin(groups, groups[picks[step - step % 3 : step]])] = -1
        assert pick == gains.argmax()
        kernel = kernel - np.outer(kernel[pick], kernel[pick]) / (kernel[pick, pick] + ridge)


def test_the_kernel_is_the_posteriors_where_its_variances_factor():
    X, y = rows("labels", 20)
    network = small_net(max_epochs=100).fit(X, y)._fit.network
    shapes = [(b.grads.shape[2], b.inputs.shape[1]) for b in next(network.blocks(X))]
    scales = [torch.outer(*(torch.linspace(1, 3, n).double() for n in shape)) for shape in shapes]
    posterior, along = Kronecker(network, None, scales), torch.tensor(X)
    expected = posterior.cross(X, along[:, None], X, along[:, None])[:, 0, :, 0].numpy()
    assert_allclose(
        coverage.margin_kernel(posterior, X, along), expected, atol=1e-5 * expected.max()
    )


@pytest.mark.parametrize("likelihood", ["categorical", "gaussian"])
def test_a_small_memory_has_a_row_from_every_cluster(likelihood):
    rng = np.random.default_rng(0)
    cluster = np.arange(240) % 6
    X = 4 * np.eye(6)[cluster] + 0.1 * rng.normal(size=(240, 6))
    net = small_net(likelihood=likelihood, hidden_layer_sizes=(32,))
    past = MemorablePast(net, memory_size=6, criterion="coverage", random_state=0)
    past.partial_fit(X, cluster % 2)
    assert past.criterion_ == "coverage"
    assert_array_equal(np.sort(past.memory_.X.argmax(1)), np.arange(6))
    assert len(past.partial_fit(-X, cluster % 2).memory_.X) == 6


def test_a_stream_keeps_to_leverage():
    past = MemorablePast(MemorableLogistic(), memory_size=6, criterion="coverage")
    assert past.fit(*rows("labels", 30)).criterion_ == "leverage"
