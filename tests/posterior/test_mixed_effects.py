"""A sum of many rows' effects, taken as one step in the weights, against the sum over pairs."""

import numpy as np
import pytest
import torch

from memorable import LocalDatamodel, MemorableLogistic, MemorableNet, MemorableRidge
from memorable.estimators.unwrap import unwrap
from memorable.posterior.weight_space import WeightSpace
from tests.families import KINDS, make, rough


def models():
    for kind in KINDS:
        yield pytest.param(*make(kind, 120), id=kind)
    _, X, y = make("softmax", 120)
    for hessian in ("classwise", "diag"):
        yield pytest.param(MemorableLogistic(hessian=hessian), X, y, id=hessian)
    for hessian in ("kron", "diag", "last_layer"):
        net = MemorableNet(hidden_layer_sizes=4, max_epochs=5, hessian=hessian, random_state=0)
        yield pytest.param(net, X, y, id=f"net-{hessian}")
    yield pytest.param(MemorableRidge(), X, np.c_[y, X[:, 0] ** 2], id="two targets")


@rough
@pytest.mark.parametrize(("model", "X", "y"), list(models()))
def test_mixed_effects_are_sums_of_single_effects(model, X, y):
    fit, rng = unwrap(model.fit(X, y)).fit, np.random.default_rng(0)
    posterior, rows, steps = fit.posterior, fit.rows, fit.scores.steps
    along = torch.from_numpy(rng.normal(size=(100, steps[0].numel())))
    for n_mixes in (1, 3, 200):
        mixes = torch.from_numpy(rng.normal(size=(n_mixes, 120)))
        for directions in (None, along):
            single = posterior.effects(rows[:100], rows, steps, directions)
            expected = torch.einsum("gk,mkc->mgc", mixes, single)
            got = posterior.mixed_effects(rows[:100], rows, steps, mixes, directions)
            assert (got - expected).abs().max() < 1e-5 * expected.abs().max()


def test_self_influence_visits_no_pair_of_candidates(monkeypatch):
    _, X, y = make("softmax", 400)
    pairs, effects = [], WeightSpace.effects

    def counted(self, X, Z, *rest):
        pairs.append(len(X) * len(Z))
        return effects(self, X, Z, *rest)

    monkeypatch.setattr(WeightSpace, "effects", counted)
    datamodel = LocalDatamodel(MemorableLogistic(), n_subsets=16, n_validation=0, random_state=0)
    found = datamodel.fit(X, y, X_query=X[:2] + 1).self_influence_
    assert sum(pairs) == 2 * 400
    expected = datamodel.fit(X, y, X_query=X, y_query=y).weights_.diagonal()
    np.testing.assert_allclose(found, expected, atol=0.05 * abs(expected).max())
