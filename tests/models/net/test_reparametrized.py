"""Layers whose weights are computed from other parameters, which torch cannot copy or pickle."""

import copy
import pickle

import cloudpickle
import numpy as np
import pytest
import torch
from sklearn.base import clone
from torch import nn
from torch.nn.utils import parametrizations

from memorable import LocalDatamodel
from tests.models.net.nets import assert_close, dense_oracle, quick, rows, seeded, unfinished

pytestmark = [
    unfinished,
    pytest.mark.filterwarnings(
        "ignore:.*weight_norm.*is deprecated", "ignore:There is a performance"
    ),
]

WRAPPERS = {
    "weight norm": nn.utils.weight_norm,
    "spectral norm": nn.utils.spectral_norm,
    "parametrised weight norm": parametrizations.weight_norm,
    "parametrised spectral norm": parametrizations.spectral_norm,
}


@pytest.fixture(params=WRAPPERS)
def module(request):
    wrap = WRAPPERS[request.param]
    module = seeded(lambda: nn.Sequential(nn.Linear(4, 5), nn.Tanh(), wrap(nn.Linear(5, 3))))
    module(torch.ones(2, 4)).sum().backward()
    return module


def test_scores_are_exact_and_survive_copies(module):
    (X, y), before = rows(20), copy.deepcopy(module.state_dict())
    given = quick(module, hessian="exact", max_epochs=3)
    model = clone(given).fit(X, y)
    assert_close(model.leverage_, dense_oracle(model, X, y).leverage())
    for other in (pickle.loads(pickle.dumps(given)).fit(X, y), pickle.loads(pickle.dumps(model))):
        assert_close(copy.deepcopy(other).influence(X[:3]), model.influence(X[:3]))
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    module.load_state_dict(model.net_.module_.state_dict())
    assert_close(module.eval()(torch.tensor(X).float()).detach(), model.predict_latent(X)[0], 1e-5)


def test_a_class_that_cannot_be_imported_travels_as_joblib_and_dask_send_it(module):
    class Local(nn.Module):
        def __init__(self, body):
            super().__init__()
            self.body = body

        def forward(self, x):
            return self.body(x)

    X, y = rows(20)
    model = clone(quick(Local, module__body=module, max_epochs=1)).fit(X, y)
    sent = pickle.loads(cloudpickle.dumps(model))
    assert_close(clone(sent).fit(X, y).leverage_, model.leverage_)


def test_such_a_layer_can_be_the_last_and_is_named_as_weaker(module):
    X, y = rows(20)
    model = quick(module, hessian="last_layer", max_epochs=3).fit(X, y)
    assert_close(model.leverage_, dense_oracle(model, X, y, only="2.").leverage())
    assert model.set_params(hessian="kron").fit(X, y).weaker_layers_ == {"2": "diagonal"}


@pytest.mark.filterwarnings("ignore:Training one model at a time")
def test_a_datamodel_retrains_it_alike_on_each_engine_and_resumes(module, tmp_path):
    X, y = rows(60)

    def intercept(**params):
        model = LocalDatamodel(quick(module, max_epochs=2), n_subsets=4, n_validation=0, **params)
        return model.set_params(random_state=0).fit(X, y, X_query=X[:3]).intercept_

    expected = intercept(engine="joblib", checkpoint=tmp_path)
    np.testing.assert_array_equal(intercept(engine="joblib", checkpoint=tmp_path), expected)
    assert_close(intercept(), expected, 1e-3)
