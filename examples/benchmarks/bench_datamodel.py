"""How well local datamodels predict retraining, for each number of fits, and at what size."""

import time
import warnings

import numpy as np
from common import load_cifar_features, peak_memory, run
from scipy.stats import spearmanr
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression, RidgeCV

from memorable import LocalDatamodel, MemorableLogistic, plan_budget

warnings.filterwarnings("ignore", "Additivity is poor")


def split(X, y, n_base, n_candidates, n_queries):
    """Arguments for ``fit``: the base set, then the candidates; the last rows are the queries."""
    n = n_base + n_candidates
    return {
        "X": X[:n],
        "y": y[:n],
        "candidates": np.arange(n) >= n_base,
        "X_query": X[-n_queries:],
        "y_query": y[-n_queries:],
    }


def digits(n_base=1000, n_candidates=500):
    X, y = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(y))
    return split(X[order] / 16, y[order], n_base, n_candidates, 297)


def datamodel(estimator, data, args, **settings):
    defaults = {"random_state": 0, "n_validation": 0, "self_influence": False, "verbose": False}
    where = {"device": args.device, "checkpoint": args.checkpoint}
    return LocalDatamodel(estimator, **defaults | where | settings).fit(**data)


def lds(predicted, retrained):
    """Queries that retraining never moves do not count, and a constant prediction scores 0."""
    pairs = zip(predicted.T, retrained.T, strict=True)
    return np.mean([spearmanr(a, b)[0] if np.ptp(a) else 0 for a, b in pairs if np.ptp(b)])


def scikit_learn_margins(data, masks):
    margins, own = [], np.eye(10, dtype=bool)[data["y_query"]]
    for mask in masks:
        kept = ~data["candidates"]
        kept[data["candidates"]] = mask
        model = LogisticRegression(solver="newton-cg", tol=1e-7, max_iter=1000)
        logits = model.fit(data["X"][kept], data["y"][kept]).decision_function(data["X_query"])
        margins.append(logits[own] - np.logaddexp.reduce(np.where(own, -np.inf, logits), axis=1))
    return np.array(margins)


def logistic(args):
    """Against scikit-learn's refits on 100 fresh subsets."""
    data, masks = digits(), np.random.default_rng(1).random((100, 500)) < 0.5
    truth = scikit_learn_margins(data, masks)
    for method, n_subsets, pairings in [
        ("guided", 64, (True, False)),
        ("guided", 512, (True, False)),
        ("regression", 512, (True, False)),
        ("regression", 2048, (True, False)),
        ("difference", 64, (False,)),
        ("difference", 4096, (True, False)),
    ]:
        for paired in pairings:
            settings = {"weight_estimator": method, "n_subsets": n_subsets, "paired": paired}
            model = datamodel(MemorableLogistic(device=args.device), data, args, **settings)
            print(f"{settings}: LDS {lds(model.predict_subset(masks), truth):.3f}", flush=True)


def penalty(args):
    """The penalty averaged over its posterior, against one chosen by leave-one-out."""
    from memorable.datamodel.subsets import Sampler, Use

    data, estimator = digits(), MemorableLogistic(device=args.device)
    truth = datamodel(estimator, data, args, n_subsets=2048).weights_
    for n_subsets in (64, 512):
        model = datamodel(estimator, data, args, weight_estimator="regression", n_subsets=n_subsets)
        masks = Sampler(0, Use.SUBSETS, 500, 0.5, False, 1).masks(0, n_subsets)[:, 0]
        peer = RidgeCV(np.logspace(-3, 6, 37), alpha_per_target=True)
        peer.fit(masks, model._progress.tally.equations()[1])
        ours, theirs = (
            ((w - truth) ** 2).sum() / (truth**2).sum() for w in (model.weights_, peer.coef_)
        )
        covered = (abs(model.weights_ - truth) < 1.96 * model.weights_se_).mean()
        print(
            f"{n_subsets} subsets: relative squared error {ours:.3f} (coverage {covered:.1%}); "
            f"RidgeCV {theirs:.3f}, with no signal in {(peer.alpha_ > 1e5).mean():.0%} of queries"
        )


def published_design(estimator, data, args, reference, **settings):
    """Print what the published experiment reports. ``reference`` holds the true weights."""
    model = datamodel(estimator, data, args, weight_estimator="difference", **settings)
    variance = np.nanmean((model.weights_[: len(reference)] - reference) ** 2)
    plan = plan_budget(
        noise_variance=model.noise_variance_,
        omega=model.omega_,
        n_candidates=len(model.candidates_),
        n_repeats=model.n_repeats,
        signal=1.0,
        n_subsets=model.n_subsets_,
    )
    print(
        f"difference, {model.n_subsets_} subsets: sigma^2 {model.noise_variance_:.4g}, omega "
        f"{model.omega_:.4g}, LDS {model.lds_:.3f}; weight variance measured {variance:.4g}, "
        f"predicted {plan.weight_variance:.4g}",
        flush=True,
    )


def report(model):
    print(
        f"{model.weight_estimator_}, {model.n_subsets_} subsets, {model.engine_}: "
        f"LDS {model.lds_:.3f} (formula alone {model.prior_lds_:.3f}), additivity "
        f"{model.additivity_:.3f}, omega {model.omega_:.4g}, sigma^2 {model.noise_variance_:.4g}",
        flush=True,
    )


def cifar(args):
    X, y, X_test, y_test = load_cifar_features(args.data)
    data = split(np.r_[X, X_test], np.r_[y, y_test], 40_000, 10_000, 10_000)
    del X, X_test
    head, start = MemorableLogistic(C=0.003, device=args.device), time.process_time()
    with peak_memory() as peak:
        model = datamodel(head, data, args, n_subsets=64, n_validation=32, self_influence=True)
        report(model)
        print(f"peak {peak.total:.1f} GB, {time.process_time() - start:.0f} CPU seconds")
        # Beside the difference estimator's error, that of the guided weights is negligible.
        reference = model.weights_[:2000].copy()
        del model
        published_design(head, data, args, reference, n_subsets=64, n_validation=32, random_state=1)
    print(f"peak {peak.total:.1f} GB in all")


def add_arguments(parser):
    parser.add_argument("--checkpoint", help="a folder in which to keep retrained subsets")


if __name__ == "__main__":
    run([logistic, penalty, cifar], __doc__, add_arguments)
