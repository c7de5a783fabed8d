"""The posterior on the memorable sites, against the dense Gauss-Newton matrix."""

import pickle

import numpy as np
import pytest
import torch
from scipy.stats import spearmanr

from memorable.estimators.unwrap import unwrap
from memorable.posterior import sites
from memorable.posterior.jacobians import dense
from tests.datamodel.helpers import relative_error
from tests.models.net.nets import cnn, mlp, quick, rows, unfinished
from tests.models.net.test_exact import assert_matches_oracle, problem

pytestmark = unfinished


@pytest.mark.filterwarnings("ignore:One Newton step")
@pytest.mark.parametrize("name", ["softmax", "cnn", "two logits", "two targets", "poisson"])
def test_with_every_site_it_is_the_dense_gauss_newton_posterior(name):
    X, y, settings = problem(name, 20)
    weight = np.r_[2, 0, np.ones(18)]
    model = quick(hessian="sites", **settings).fit(X, y, sample_weight=weight)
    assert model.hessian_ == "sites"
    assert_matches_oracle(pickle.loads(pickle.dumps(model)), X, y, weight)


@pytest.mark.parametrize("name", ["softmax", "gaussian"])
def test_a_draw_of_the_sites_stands_for_them_all(name, monkeypatch):
    X, y, settings = problem(name, 400)
    model = quick(hessian="exact", **settings).fit(X, y)
    fit = unwrap(model).fit
    curvature = fit.scores.linearization.curvature
    drawn = sites.Sites.choose(fit.network, X, curvature, fit.weight, 200, 0.0)
    assert len(drawn.rows) == 200
    gradients = dense(drawn.gradients)[:, 0].double().numpy()
    jacobian = torch.cat([dense(blocks) for blocks in fit.network.blocks(X)]).double()
    whole = torch.einsum("ncp,ncd,ndq->pq", jacobian, curvature, jacobian).numpy()
    assert relative_error(gradients.T @ gradients, whole) < 0.2

    for limit in ("FEWEST_SITES", "MOST_SITES"):
        monkeypatch.setattr(sites, limit, 200)
    fewer = quick(hessian="sites", **settings).fit(X, y)
    assert spearmanr(fewer.leverage_, model.leverage_)[0] > 0.95
    assert relative_error(fewer.influence(X[:10]), model.influence(X[:10])) < 0.4


def test_folded_gradients_keep_their_inner_products():
    X, y = rows(12, (2, 4, 4))
    network = unwrap(quick(cnn).fit(X, y)).fit.network
    whole, folded = (next(each.blocks(X)) for each in (network, sites.Folded(network, 64)))
    assert folded[-1].grads.shape[2] == 64
    assert 0 < relative_error(sites.kernel(folded, folded), sites.kernel(whole, whole)) < 0.25
    unfolded = next(sites.Folded(network).blocks(X))
    torch.testing.assert_close(sites.kernel(unfolded, unfolded), sites.kernel(whole, whole))


def test_the_evidence_picks_the_same_prior_as_under_the_exact_posterior():
    X, y = rows(30)
    found = [
        quick(mlp, hessian=h, prior_precision="evidence").fit(X, y) for h in ("sites", "exact")
    ]
    assert found[0].prior_precision_ == pytest.approx(found[1].prior_precision_, rel=1e-4)
