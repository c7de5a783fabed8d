"""The estimators that are kept as fixtures, and the numbers that they must go on giving."""

from pathlib import Path

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.base import is_classifier

from memorable import (
    LocalDatamodel,
    MemorableGP,
    MemorableLogistic,
    MemorableNet,
    MemorablePast,
    MemorableRidge,
    MemorableSampler,
)
from tests.families import KINDS, answers, make

FOLDER = Path(__file__).parent


def fitted():
    """One small fitted estimator for each layout of fitted state, with its rows and targets."""
    from gpytorch.kernels import RQKernel

    _, X, labels = make("softmax", n=15)
    y, wide = make("ridge", n=15)[2], np.tile(X, 6)
    net = make("net-softmax")[0].get_params()
    cases = {kind: make(kind, n=15) for kind in KINDS}
    for form in ("classwise", "diag"):
        cases[f"softmax-{form}"] = MemorableLogistic(hessian=form), X, labels
    for form in ("kron", "diag", "last_layer"):
        cases[f"net-{form}"] = MemorableNet(**net | {"hessian": form}), X, labels
    cases |= {
        "net-wide": (MemorableNet(**net | {"hidden_layer_sizes": (8,)}), X, labels),
        "gp-binary": (MemorableGP(RQKernel()), X, labels > 0),
        "gp-poisson": (MemorableGP(likelihood="poisson"), X, labels),
        "ridge-collinear": (MemorableRidge(0), X[:, [0, 1, 1]], y),
        "ridge-wide": (MemorableRidge(), wide, y),
        "ridge-sparse": (MemorableRidge(), sparse.csr_matrix(wide), y),
        "ridge-frame": (MemorableRidge("loo"), pd.DataFrame(X, np.arange(15)[::-1]), y),
        "sampler": (MemorableSampler(MemorableLogistic()), X, labels),
        "past-stream": (
            MemorablePast(MemorableLogistic(), memory_size=6, random_state=0),
            X,
            labels,
        ),
        "past-tasks": (
            MemorablePast(MemorableNet(**net), memory_size=6, random_state=0),
            X,
            labels,
        ),
    }
    for model, rows, targets in cases.values():
        model.fit(rows, targets)
    for method in ("difference", "guided"):
        datamodel = LocalDatamodel(MemorableRidge(), n_subsets=32, weight_estimator=method)
        datamodel.set_params(n_validation=4, random_state=0)
        cases[f"datamodel-{method}"] = fit_datamodel(datamodel, X, y), X, y
    return cases


def fit_datamodel(datamodel, X, y):
    return datamodel.fit(X, y, candidates=np.arange(15) < 5, X_query=X[:3])


def numbers(model, X, y):
    """What the model says. It may be trained further, so that all of its state is put to use."""
    if isinstance(model, LocalDatamodel):
        found = {"weights": model.weights_, "errors": model.weights_se_, "lds": model.lds_}
        found["subsets"] = model.predict_subset(np.eye(5, dtype=bool))
        fit_datamodel(model.set_params(warm_start=True, n_subsets=40), X, y)
        return found | {"continued": model.weights_, "fits": model.n_fits_}
    if isinstance(model, MemorableSampler):
        return {"kept": model.sample_indices_} | answers(model.estimator_, X)
    if isinstance(model, MemorablePast):
        found = {"prediction": model.predict_proba(X), "kept": model.memory_.X}
        model.partial_fit(-X, y)
        if isinstance(model.estimator, MemorableNet):  # its training may differ between torches
            return found | {"seen": model.n_rows_seen_}
        return found | {"continued": model.predict_proba(X)}
    found = answers(model, X) | {"table": model.diagnostics().reset_index().to_numpy(float)}
    method = "predict_proba" if is_classifier(model) else "predict"
    refit = model._fit.refit_each(np.arange(1), method)
    return found | {"refit": np.isfinite(refit) if isinstance(model, MemorableNet) else refit}
