"""The estimators that are kept as fixtures, and the numbers that they must go on giving."""

from pathlib import Path

import numpy as np
import pandas as pd
import torch
from scipy import sparse
from sklearn.base import BaseEstimator, RegressorMixin, is_classifier

from memorable import (
    LocalDatamodel,
    MemorableGP,
    MemorableLogistic,
    MemorableNet,
    MemorablePast,
    MemorableRidge,
    MemorableSampler,
    from_fitted,
    from_torch,
)
from tests.families import KINDS, answers, make

FOLDER = Path(__file__).parent


class Smoother(RegressorMixin, BaseEstimator):
    """It has no formula, and unlike scikit-learn's own estimators it opens under any version."""

    def fit(self, X, y):
        self.X_, self.y_ = X, y
        return self

    def predict(self, X):
        kernel = np.exp(-np.square(X[:, None] - self.X_).sum(2) / 4)
        return kernel @ self.y_ / kernel.sum(1)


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
    datamodel = LocalDatamodel(Smoother(), n_subsets=32, n_validation=4, random_state=0)
    cases["datamodel-surrogate"] = fit_datamodel(datamodel, X, y), X, y
    cases["retrained"] = from_fitted(Smoother().fit(X, y), X, y, random_state=0), X, y
    rows = torch.tensor(X, dtype=torch.float32), torch.tensor(labels)
    torch.manual_seed(0)
    cases["torch"] = from_torch(torch.nn.Linear(X.shape[1], 3), rows, random_state=0), *rows
    return cases


def fit_datamodel(datamodel, X, y):
    return datamodel.fit(X, y, candidates=np.arange(15) < 5, X_query=X[:3])


def numbers(model, X, y):
    """What the model says. It may be trained further, so that all of its state is put to use."""
    if isinstance(model, LocalDatamodel):
        found = {"weights": model.weights_, "errors": model.weights_se_, "lds": model.lds_}
        found["subsets"] = model.predict_subset(np.eye(5, dtype=bool))
        fit_datamodel(model.set_params(warm_start=True, n_subsets=40), X, y)
        found["fits"] = model.n_fits_
        # Surrogates are made again in float32, and so round as the libraries of the day do.
        return (
            found
            if isinstance(model.estimator, Smoother)
            else found | {"continued": model.weights_}
        )
    if isinstance(X, torch.Tensor):
        return {"own": model.self_influence_, "top": model.most_influential((X, y), 1)[0]}
    if isinstance(getattr(model, "estimator", None), Smoother):
        return {"fidelity": model.fidelity_, "top": model.most_influential(X, 1)[0]}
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
