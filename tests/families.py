"""One small, quick model of each kind, and data for it."""

import numpy as np
import pytest
from sklearn.base import is_classifier
from sklearn.linear_model import LogisticRegression

from memorable import MemorableGLM, MemorableGP, MemorableLogistic, MemorableNet, MemorableRidge

_NET = {"hidden_layer_sizes": (4,), "max_epochs": 20, "lr": 0.1, "random_state": 0}

#: Each name's constructor, and its number of classes (0 for a regressor).
KINDS = {
    "ridge": (MemorableRidge, 0),
    "binary": (MemorableLogistic, 2),
    "softmax": (MemorableLogistic, 3),
    "tweedie": (lambda: MemorableGLM(likelihood="tweedie"), 0),
    "gp-gaussian": (lambda: MemorableGP(likelihood="gaussian"), 0),
    "gp-softmax": (lambda: MemorableGP(learn_hyperparameters=False, output_scale=2.0), 3),
    "net-gaussian": (lambda: MemorableNet(likelihood="gaussian", **_NET), 0),
    "net-softmax": (lambda: MemorableNet(**_NET), 3),
}

every_kind = pytest.mark.parametrize("kind", KINDS)
#: For properties that hold however far a network was trained, and however long a step is.
rough = pytest.mark.filterwarnings("ignore:One Newton step", "ignore:The network is far")


def make(kind, n=40, seed=0):
    """An unfitted model, with rows whose values are exact in float32."""
    constructor, n_classes = KINDS[kind]
    rng = np.random.default_rng(seed)
    X = np.round(16 * rng.normal(size=(n, 3))) / 16
    y = np.round(16 * (X[:, 0] + np.sin(2 * X[:, 1]) + 0.5 * rng.normal(size=n))) / 16
    if n_classes:
        y = y.argsort().argsort() * n_classes // n
    return constructor(), X, y.clip(min=-1) + 1 if kind == "tweedie" else y


def answers(model, queries):
    """Every number of the shared surface."""
    method = "predict_proba" if is_classifier(model) else "predict"
    mean, variance = model.predict_latent(queries)
    return {
        "residuals": model.residuals_,
        "leverage": model.leverage_,
        "lambda": model.lambda_,
        "loo": model.loo_predict(method),
        "loo_loss": model.memorability("loo_loss"),
        "influence": model.influence(queries),
        "without": model.predict_without(queries, [1, 2, 5], method),
        "prediction": getattr(model, method)(queries),
        "mean": mean,
        "variance": variance,
    }


def assert_same(left, right, tolerance=1e-9):
    assert left.keys() == right.keys()
    for name in left:
        np.testing.assert_allclose(
            left[name], right[name], rtol=tolerance, atol=tolerance, equal_nan=False, err_msg=name
        )


def with_l1(share):
    """The settings of a LogisticRegression. scikit-learn 1.8 replaced its ``penalty``."""
    if LogisticRegression().l1_ratio is not None:
        return {"l1_ratio": share}
    return {"penalty": "l1"} if share == 1 else {"penalty": "elasticnet", "l1_ratio": share}
