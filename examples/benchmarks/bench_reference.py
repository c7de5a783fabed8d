"""Our diagnostics against values from R and SAS, for models with an intercept and no penalty."""

import warnings

import numpy as np
import pandas as pd
from common import run

from memorable import MemorableGLM, MemorableLogistic, MemorableRidge, UnreliableScoresWarning

warnings.simplefilter("ignore", UnreliableScoresWarning)


def load(args, name, source="R453"):
    X = pd.read_csv(args.data / f"reference/{name}_inputs.csv")
    return X, X.pop("y"), pd.read_csv(args.data / f"reference/{name}_expected_{source}.csv")


def report(name, pairs):
    gaps = {key: np.abs(np.asarray(a) - np.asarray(b)).max() for key, (a, b) in pairs.items()}
    print(f"{name}, largest differences:", ", ".join(f"{k} {v:.0e}" for k, v in gaps.items()))


def classical(model, expected):
    table = model.diagnostics()
    names = {
        "leverage": "hat",
        "cooks_distance": "cooks_distance",
        "standardized_residual": "rstandard",
        "studentized_residual": "rstudent",
    }
    return {theirs: (table[name], expected[theirs]) for name, theirs in names.items()}


def least_squares(args):
    for name in ("stackloss_ols", "savings_ols"):
        X, y, expected = load(args, name)
        model = MemorableRidge(0, device=args.device).fit(X, y)
        pairs = {
            "dfbeta": (model.dfbeta(), expected.filter(regex="^dfbeta_")),
            "dfbetas": (model.dfbeta(scaled=True), expected.filter(regex="^dfbetas_")),
            "refits": (model.loo_predict(), expected["refit_loo_prediction"]),
        }
        report(f"{name}, R", classical(model, expected) | pairs)


def logistic(args):
    X, y, expected = load(args, "vaso_logit")
    model = MemorableLogistic(np.inf, device=args.device).fit(X, y)
    report("vaso, R", classical(model, expected))
    _, _, expected = load(args, "vaso_logit", "SAS")
    table = model.diagnostics()
    pairs = {
        "hat": (table["leverage"], expected["hat"]),
        "dfbetas": (model.dfbeta(scaled=True), expected.filter(regex="^dfbetas_")),
        "C": (3 * table["cooks_distance"], expected["C"]),
        "delta_deviance": (table["studentized_residual"] ** 2, expected["delta_deviance"]),
    }
    report("vaso, SAS (printed to 4 decimals)", pairs)


def poisson(args):
    X, y, expected = load(args, "warpbreaks_poisson")
    model = MemorableGLM(0, device=args.device)
    report("warpbreaks, R", classical(model.fit(X, y), expected))


if __name__ == "__main__":
    run([least_squares, logistic, poisson], __doc__)
