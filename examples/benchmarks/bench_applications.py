"""Damage and pruning on real data, and each job's time and memory as the rows grow."""

import time
import warnings
from unittest.mock import patch

import numpy as np
import pandas as pd
from common import load_adult, load_california, load_cifar_features, load_mnist, peak_memory, run
from sklearn.base import clone, is_classifier
from sklearn.datasets import make_classification
from sklearn.frozen import FrozenEstimator
from sklearn.metrics import log_loss
from sklearn.model_selection import train_test_split

from memorable import (
    MemorableGP,
    MemorableLogistic,
    MemorableNet,
    MemorableRidge,
    MemorableSampler,
    explain_prediction,
    find_flip_set,
    find_label_issues,
    memory_damage,
)
from memorable.applications import coverage

warnings.filterwarnings("ignore", "No row of class")


def mlp(args, prior_precision):
    return MemorableNet(
        hidden_layer_sizes=(100,),
        max_epochs=5,
        prior_precision=prior_precision,
        device=args.device,
        random_state=0,
    )


def fixed_gp(X, y):
    """A Gaussian GP whose kernel and noise were learned on the first 500 rows."""
    gp = MemorableGP(likelihood="gaussian")
    tuned = clone(gp).fit(X[:500], y[:500]).frozen_params()
    return gp.set_params(**tuned | {"inducing_points": None})


def damage(args):
    """Test errors without a fifth of MNIST, and with only a fifth of it."""
    X, y, X_test, y_test = load_mnist(args.data)
    shared = {"X_test": X_test, "y_test": y_test, "random_state": 0, "verbose": False}
    shared |= {"n_repeats": args.repeats, "n_random": args.repeats}
    for prior_precision in args.prior_precisions:
        model = mlp(args, prior_precision).fit(X, y)
        most = memory_damage(model, orders="most", fractions=[0.2], **shared | {"n_random": 0})
        least = memory_damage(model, orders="least", fractions=[0.2, 0.8], **shared)
        table = pd.concat([most, least]).eval("error = 100 * (1 - score)")
        print(f"prior_precision={prior_precision}, training accuracy {model.score(X, y):.4f}")
        errors = table.groupby(["fraction", "order", "criterion"]).error.agg(["mean", "std"])
        print(errors.round(2), flush=True)


def few_rows(args):
    """The test score of a model that is trained on a few rows, chosen from 5,000."""
    california = load_california(args.data)
    problems = {
        "CIFAR-10 features": (MemorableLogistic(0.01), load_cifar_features(args.data)),
        "MNIST, MLP": (MemorableNet(hessian="kron", random_state=0), load_mnist(args.data)),
        "Adult": (MemorableLogistic(), load_adult(args.data)),
        "California, ridge": (MemorableRidge(), california),
        "California, GP": (fixed_gp(*california[:2]), california),
    }
    for name, (model, data) in problems.items():
        model.set_params(device=args.device)
        runs = pd.DataFrame(row for seed in range(5) for row in _few_rows(model, data, seed))
        print(name, runs.groupby(["k", "rule"]).agg(["mean", "sem"]).round(3), sep="\n", flush=True)


def _few_rows(model, data, seed):
    X, y, X_test, y_test = data
    X, _, y, _ = train_test_split(X, y, train_size=5000, random_state=seed)
    full, classifies = FrozenEstimator(clone(model).fit(X, y)), is_classifier(model)

    def judged(k, rule, fitted):
        whole = classifies and len(fitted.classes_) == len(full.classes_)
        loss = log_loss(y_test, fitted.predict_proba(X_test)) if whole else np.nan
        return {"k": k, "rule": rule, "score": fitted.score(X_test, y_test), "log-loss": loss}

    def sampled(k, power=coverage.POWER, **params):
        with patch.object(coverage, "POWER", power):
            sampler = MemorableSampler(full, k, random_state=seed, **params).fit(X, y)
        return sampler.sample_indices_, sampler.sample_weight_ / sampler.sample_weight_.mean()

    yield judged(len(y), "all", full)
    for k in (50, 250, 1500):
        split = {"train_size": k, "stratify": y if classifies else None, "random_state": seed}
        rules = {
            "random": (train_test_split(np.arange(len(y)), **split)[0], None),
            "top leverage": sampled(k),
            "weighted draw": sampled(k, selection="weighted"),
            "coverage": sampled(k, criterion="coverage"),
            "control": sampled(k, 0, criterion="coverage"),
        }
        for rule, (rows, weight) in rules.items():
            yield judged(k, rule, clone(model).fit(X[rows], y[rows], weight))


def scaling(args):
    """Each job on a fitted two-class logistic model of 50 features, in CPU seconds."""
    for n_rows in 1_000, 10_000, 100_000:  # the first only warms up
        X, y = make_classification(n_rows + 2000, n_features=50, n_informative=20, random_state=0)
        X, y, X_test, y_test = X[2000:], y[2000:], X[:2000], y[:2000]
        model = MemorableLogistic(device=args.device).fit(X, y)
        query = X_test[np.argmin(abs(model.predict_proba(X_test)[:, 1] - 0.7))]
        test = {"X_test": X_test, "y_test": y_test, "verbose": False}
        jobs = [
            (clone(model).fit, (X, y), {}),
            (find_label_issues, (model,), {}),
            (explain_prediction, (model,), {"query": query}),
            (MemorableSampler(model, selection="weighted").fit_resample, (X, y), {}),
            (MemorableSampler(model, 0.06, criterion="coverage").fit_resample, (X, y), {}),
            (find_flip_set, (model,), {"query": query}),
            (memory_damage, (model,), {"fractions": 0.2, "n_random": 3, **test}),
        ]
        for job, given, options in jobs:
            with peak_memory() as peak:
                start = time.process_time()
                result = job(*given, **options)
                seconds = time.process_time() - start
            note = (
                f"{len(result.rows)} rows, {result.n_refits} refits" if job is find_flip_set else ""
            )
            if n_rows > 1_000:
                print(f"{n_rows:7,} {job.__name__:20} {seconds:6.2f} s {peak.extra:5.2f} GB {note}")


def add_arguments(parser):
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--prior-precisions", type=float, nargs="+", default=[20, 1])


if __name__ == "__main__":
    run([damage, few_rows, scaling], __doc__, add_arguments)
