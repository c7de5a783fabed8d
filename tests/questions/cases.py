"""Small problems, and models that are fitted once for all these tests."""

from functools import cache

import numpy as np
import pytest

from memorable import MemorableGP
from tests.families import make

ignore_long_steps = pytest.mark.filterwarnings(
    "ignore:One Newton step", "ignore:The network is far", "ignore:These rows change"
)


@cache
def fitted(kind):
    """A model of each kind with unequal weights. Asking it changes nothing, so tests share it."""
    model, X, y = make(kind)
    return model.fit(X, y, np.linspace(0.5, 2, 40)), X, y


def problem(n=60, d=4, task="gaussian", seed=0):
    """Rows, targets, and text labels for groups of very unequal size."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, d))
    f = X[:, 0] - 0.5 * X[:, 1]
    y = {
        "gaussian": lambda: f + rng.normal(size=n),
        "two targets": lambda: f[:, None] * [1, -2] + rng.normal(size=(n, 2)),
        "binary": lambda: (f + rng.logistic(size=n) > 0).astype(int),
        "softmax": lambda: (X[:, :3] + rng.gumbel(size=(n, 3))).argmax(1),
        "poisson": lambda: rng.poisson(np.exp(f / 2)),
    }[task]()
    groups = rng.choice(list("edcba"), n, p=[0.4, 0.3, 0.15, 0.1, 0.05]).astype(object)
    groups[0] = "alone"
    return X, y, groups


def fixed_gp(likelihood="gaussian", **params):
    """A GP whose prior does not depend on the rows, so that a fresh fit is a fair refit."""
    noise = {"noise": 0.5} if likelihood == "gaussian" else {}
    return MemorableGP(
        likelihood=likelihood,
        learn_hyperparameters=False,
        length_scale=2.0,
        output_scale=1.0,
        **noise,
        **params,
    )
