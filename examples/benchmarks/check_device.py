"""Check a device against the CPU: each family's scores and its stacks. It needs no data folder.

    python examples/benchmarks/check_device.py --device cuda

Each line has the largest differences, as shares of the values' spread, and the speeds. The exit
status is 1 if a difference is past its limit.
"""

import argparse
import warnings
from functools import partial

import numpy as np
import torch
from common import timed
from sklearn.base import clone
from sklearn.datasets import load_digits
from torch import nn

from memorable import (
    LocalDatamodel,
    MemorableGLM,
    MemorableGP,
    MemorableLogistic,
    MemorableNet,
    MemorableRidge,
)

warnings.simplefilter("ignore")


def cnn():
    layers = (
        nn.Unflatten(1, (1, 8, 8)),
        nn.Conv2d(1, 8, 3),
        nn.Tanh(),
        nn.Conv2d(8, 8, 3),
        nn.Tanh(),
    )
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(128, 10))


def mlp():
    return nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 10))


GP = {"learn_hyperparameters": False, "length_scale": 3.0, "n_inducing": 128}
NET = {"max_epochs": 20, "hessian": "kron", "random_state": 0}
#: Each model, and its limit. Rounding in float32 grows over a network's training.
MODELS = {
    "ridge": (MemorableRidge(), 1e-3),
    "logistic": (MemorableLogistic(), 1e-2),
    "Poisson": (MemorableGLM(), 1e-2),
    "Gaussian GP": (MemorableGP(likelihood="gaussian", **GP), 1e-2),
    "softmax GP": (MemorableGP(**GP), 1e-2),
    "MLP": (MemorableNet(mlp, **NET), 5e-2),
    "CNN": (MemorableNet(cnn, **NET), 5e-2),
}


def results(model, device, n_subsets):
    """Leverage, influence and the stacks' outputs; the seconds of a fit, and models per second."""
    X, y = load_digits(return_X_y=True)
    X, y, queries = X[:1000] / 16, y[:1000], X[1000:1100] / 16
    model = clone(model).set_params(device=device).fit(X, y)  # the first use is slow on a GPU
    seconds, model = timed(partial(model.fit, X, y))
    settings = {"weight_estimator": "difference", "engine": "stacked", "self_influence": False}
    datamodel = LocalDatamodel(model, n_subsets=n_subsets, n_validation=8, **settings)
    datamodel.set_params(device=device, random_state=0, verbose=False)
    total, _ = timed(
        partial(datamodel.fit, X, y, candidates=np.arange(1000) < 500, X_query=queries)
    )
    if datamodel.engine_ != "stacked":
        raise SystemExit(f"{model} could not be stacked on {device}.")
    values = model.leverage_, model.influence(queries), datamodel.validation_retrained_
    return values, seconds, datamodel.n_fits_ / total


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--subsets", type=int, default=256)
    args, failed = parser.parse_args(), False
    print(f"torch {torch.__version__}; {args.device} against {torch.get_num_threads()} CPU threads")
    for name, (model, limit) in MODELS.items():
        theirs, fit, rate = results(model, args.device, args.subsets)
        ours, cpu_fit, cpu_rate = results(model, "cpu", args.subsets)
        gaps = [abs(a - b).max() / np.ptp(b) for a, b in zip(theirs, ours, strict=True)]
        failed |= (bad := not np.max(gaps) <= limit)
        print(
            f"{name}: {'FAILED' if bad else 'ok'}; leverage {gaps[0]:.0e}, "
            f"influence {gaps[1]:.0e}, "
            f"stacks {gaps[2]:.0e}; a fit {fit:.2f} s (CPU {cpu_fit:.2f}); {rate:,.0f} models/s "
            f"(CPU {cpu_rate:,.0f})",
            flush=True,
        )
    raise SystemExit(int(failed))


if __name__ == "__main__":
    main()
