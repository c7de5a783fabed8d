"""The jobs on MNIST, and their time and memory as the rows grow."""

import time

import numpy as np
import pandas as pd
from common import load_mnist, peak_memory, run
from sklearn.base import clone
from sklearn.datasets import make_classification

from memorable import (
    MemorableLogistic,
    MemorableNet,
    MemorableSampler,
    explain_prediction,
    find_flip_set,
    find_label_issues,
    memory_damage,
)


def mlp(args, prior_precision):
    return MemorableNet(
        hidden_layer_sizes=(100,),
        max_epochs=5,
        prior_precision=prior_precision,
        device=args.device,
        random_state=0,
    )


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
    run([damage, scaling], __doc__, add_arguments)
