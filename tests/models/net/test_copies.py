"""A module is built once and lent its weights, and nobody pays for scores that are not read."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal
from sklearn.base import clone
from sklearn.utils import estimator_html_repr
from torch import nn

from memorable.families.net.trainer import NetFit
from tests.datamodel.helpers import few_subsets, fitted
from tests.models.net.nets import assert_close, cnn, mlp, quick, rows, seeded, unfinished

pytestmark = [unfinished, few_subsets]
X, y = rows(40, (2, 4, 4))
MADE = Counter()


class Counted(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = cnn()
        MADE["built"] += 1

    def __setstate__(self, state):
        super().__setstate__(state)
        MADE["copied"] += 1

    def forward(self, x):
        return self.inner(x)


@pytest.mark.parametrize("hessian", ["exact", "kron", "sites", "last_layer"])
def test_a_fit_builds_its_module_once_and_a_query_copies_none(hessian):
    MADE.clear()
    model = quick(Counted, hessian=hessian).fit(X, y)
    model.influence(X[:3]), model.predict_latent(X)
    assert MADE == {"built": 1, "copied": 3}  # the start, the trained module, and that of net_


def test_a_datamodels_copies_do_not_grow_with_its_subsets():
    counts = []
    for n_subsets in (4, 12):
        net = quick(seeded(Counted))
        MADE.clear()
        fitted(net, {"X": X, "y": y}, n_subsets=n_subsets, n_validation=0)
        counts.append(MADE.total())
    assert counts[0] == counts[1] <= 5


@pytest.mark.parametrize("freeze", [True, False])
def test_a_datamodel_scores_its_full_fit_when_asked_and_no_other(freeze, monkeypatch):
    net, real, scored = quick(cnn), NetFit.linearize, []
    expected = clone(net).fit(X, y).leverage_
    monkeypatch.setattr(NetFit, "linearize", lambda fit: scored.append(fit) or real(fit))
    model = fitted(net, {"X": X, "y": y}, n_subsets=2, n_validation=0, freeze=freeze, paired=True)
    estimator_html_repr(model)
    assert not scored
    assert_array_equal(model.leverage_, expected)
    assert model.residuals_.shape == (40, 3)
    assert len(scored) == 1


class Caching(nn.Module):
    """Keeps a tensor in the type of its first input, and a list of its own weights."""

    def __init__(self):
        super().__init__()
        self.inner, self.mix = mlp(), None
        self.listed = [self.inner[0].weight]

    def forward(self, x):
        if self.mix is None:
            self.mix = torch.eye(4, dtype=x.dtype)
        return self.inner(x @ self.mix) + 0 * (x @ self.listed[0].T).sum(1, keepdim=True)


def test_what_a_forward_leaves_behind_does_not_reach_the_module():
    module = seeded(Caching)
    model, plain = (quick(each, max_epochs=0).fit(*rows()) for each in (module, module.inner))
    assert_close(model.leverage_, plain.leverage_, 1e-9)
    assert model.net_.module_.mix is None


class Hiding(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(4, 3))
        self.holder = SimpleNamespace(weight=self.weight)

    def forward(self, x):
        return x @ (self.weight + self.holder.weight)


def test_a_weight_that_cannot_be_lent_is_refused():
    with pytest.raises(ValueError, match="not one of its layers"):
        quick(Hiding).fit(*rows())


def test_threads_share_one_fit():
    model = quick(cnn, hessian="kron").fit(X, y)
    asks = [
        model.influence,
        model.predict_proba,
        lambda x: model.predict_without(x, 0, refine=True),
    ]
    alone = [ask(X) for ask in asks]
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda ask: ask(X), asks * 6))
    assert all(map(np.array_equal, together, alone * 6))


def test_a_change_to_the_users_net_changes_no_result():
    model = quick(cnn, hessian="kron").fit(X, y)
    before = model.influence(X[:3])
    model.net_.set_params(criterion=nn.CrossEntropyLoss)
    nn.init.zeros_(model.net_.module_[0].weight)
    assert_array_equal(model.influence(X[:3]), before)
