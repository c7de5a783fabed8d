"""Continual learning: split and permuted MNIST, and a GP on a stream of California housing.

With --validate, MNIST's last 10,000 training rows (or a fifth of California's) take the place of
the test rows, and the seeds are others. The settings below were chosen that way.
"""

import ast
import json
import pickle
import time
from functools import partial
from pathlib import Path

import numpy as np
from bench_applications import fixed_gp
from common import (
    load_adult,
    load_california,
    load_cifar_features,
    load_mnist,
    peak_memory,
    run,
    timed,
)
from sklearn.base import clone, is_classifier
from sklearn.datasets import make_classification, make_friedman1
from sklearn.decomposition import PCA
from sklearn.metrics import log_loss, root_mean_squared_error

from memorable import MemorableGP, MemorableLogistic, MemorableNet, MemorablePast, MemorableRidge
from memorable.applications import coverage

SPLIT = {
    "rows_per_task": 40,
    "multi_head": True,
    "tau": 300,
    "anchor": 300,
    "estimator__hidden_layer_sizes": (256, 256),
    "estimator__max_epochs": 6,
    "estimator__lr": 3e-3,
    "estimator__prior_precision": 0.1,
}
PERMUTED = {
    "rows_per_task": 200,
    "tau": 5,
    "anchor": 2,
    "estimator__hidden_layer_sizes": (100, 100),
    "estimator__max_epochs": 4,
    "estimator__lr": 8e-3,
    "estimator__prior_precision": 0.5,
}
VARIANTS = {
    "lambda": {},
    "random": {"criterion": "random"},
    "coverage": {"criterion": "coverage"},
    "anchor alone": {"rows_per_task": 0},
    "no memory": {"rows_per_task": 0, "anchor": 0},
    "joint": {"rows_per_task": 0, "joint": True},
}


def split_tasks(X, y, seed):
    for task in range(5):
        rows = y // 2 == task
        yield X[rows], y[rows]


def permuted_tasks(X, y, seed):
    rng = np.random.default_rng(seed)
    for _ in range(10):
        yield X.take(rng.permutation(X.shape[1]), axis=1), y


def learn_tasks(data, tasks, seed, rows_per_task, joint=False, power=coverage.POWER, **params):
    """Each task's accuracy in percent, among its own classes, once all have been learned."""
    coverage.POWER = power
    X, y, X_test, y_test = data
    net = MemorableNet(batch_size=256, random_state=seed)
    model = MemorablePast(net, memory_size=0).set_params(**params)
    if joint:
        model.fit(*map(np.concatenate, zip(*tasks(X, y, seed), strict=True)))
    else:
        for number, task in enumerate(tasks(X, y, seed), start=1):
            model.set_params(memory_size=number * rows_per_task)  # no task gets more, even at first
            model.partial_fit(*task, classes=range(10))
    tests = tasks(X_test, y_test, seed)
    return [100 * model.score(rows, labels, classes=np.unique(labels)) for rows, labels in tests]


def report(args, name, settings, measure):
    """Print the mean and spread over seeds of the mean of ``measure(seed)``; store each run."""
    if args.variants and name not in args.variants:
        return
    values, first = [], 100 * args.validate
    for seed in range(first, first + args.seeds):
        key = repr((sorted(settings.items()), args.validate, args.device, seed))
        lines = args.store.read_text().splitlines() if args.store and args.store.exists() else []
        stored = {line["key"]: line for line in map(json.loads, lines)}
        if key not in stored:
            start = time.process_time()
            stored[key] = {"key": key, "value": measure(seed), "cpu": time.process_time() - start}
            if args.store:
                with args.store.open("a") as file:
                    print(json.dumps(stored[key]), file=file)
        values.append(np.atleast_1d(stored[key]["value"]))
    means = np.mean(values, axis=1)
    spread = means.std(ddof=1) if len(means) > 1 else np.nan
    print(
        f"{name:28} {means.mean():.3f} ± {spread:.3f} over {len(means)} seeds, "
        f"{stored[key]['cpu']:.0f} CPU s a run; by task {np.mean(values, axis=0).round(1)}",
        flush=True,
    )


def compare_on_mnist(args, tasks, base, variants):
    X, y, X_test, y_test = load_mnist(args.data)
    data = (X[:50000], y[:50000], X[50000:], y[50000:]) if args.validate else (X, y, X_test, y_test)
    overrides = {name: ast.literal_eval(value) for name, value in args.set}
    for name, variant in variants.items():
        params = base | variant | overrides | {"estimator__device": args.device}
        report(args, name, params, lambda seed, p=params: learn_tasks(data, tasks, seed, **p))


def small(rows):
    """A tenth of the memory. The control is coverage with every row counting the same."""
    names = ("lambda", "random", "coverage")
    variants = {f"small, {name}": {"criterion": name, "rows_per_task": rows} for name in names}
    return variants | {"small, control": variants["small, coverage"] | {"power": 0}}


def split(args):
    published = {"hold": "mean", "anchor": 0, "tau": 30}
    variants = VARIANTS | {"published penalty": published}
    variants["published penalty, random"] = published | {"criterion": "random"}
    compare_on_mnist(args, split_tasks, SPLIT, variants | small(4))


def permuted(args):
    compare_on_mnist(args, permuted_tasks, PERMUTED, VARIANTS | small(20))


def california(args):
    """Held-out RMSE in $100,000. Every row of the table has one kernel, learned on a sample."""
    X, y, X_test, y_test = load_california(args.data)
    if args.validate:
        X, y, X_test, y_test = X[:-3300], y[:-3300], X[-3300:], y[-3300:]
    size, gp = 500, MemorableGP(likelihood="gaussian", device=args.device)
    fixed = fixed_gp(X, y).set_params(device=args.device)
    order = np.argsort(X[:, 0], kind="stable")  # the first column is the longitude
    X, y = X[order], y[order]

    def error(model):
        return float(np.sqrt(np.mean((model.predict(X_test) - y_test) ** 2)))

    def stream(seed, model=fixed, n_batches=33, criterion="leverage"):
        past = MemorablePast(model, memory_size=size, criterion=criterion, random_state=seed)
        for rows in np.array_split(np.arange(len(y)), n_batches):
            past.partial_fit(X[rows], y[rows])
        return past

    def from_memory(seed, field="target", **options):
        """From the 500 kept rows alone, without the last batch."""
        kept = stream(seed, **options).memory_
        return error(clone(fixed).fit(kept.X, kept[field], kept.weight))

    def reservoir(seed, model=fixed):
        """What a reservoir holds at the end of any stream: a uniform sample."""
        rows = np.random.default_rng(seed).choice(len(y), size, replace=False)
        return error(clone(model).fit(X[rows], y[rows]))

    measures = {
        "leverage": from_memory,
        "coverage": lambda seed: from_memory(seed, criterion="coverage"),
        "random": lambda seed: from_memory(seed, criterion="random"),
        "weighted labels": lambda seed: from_memory(seed, "y"),
        "reservoir": reservoir,
        "no memory": lambda seed: error(clone(fixed).fit(X[-size:], y[-size:])),
        "joint": lambda seed: error(clone(fixed).set_params(n_inducing=1000).fit(X, y)),
        "leverage, kernel learned": lambda seed: error(stream(seed, gp, n_batches=16)),
        "reservoir, kernel learned": lambda seed: reservoir(seed, gp),
    }
    for name, measure in measures.items():
        report(args, name, {"california": name}, measure)


def small_streams(args):
    """RMSE or log-loss from a memory of 50 rows alone, after 5,000 rows in 20 batches."""
    california = load_california(args.data)
    X, y, X_test, y_test = load_cifar_features(args.data)
    pca = PCA(32, random_state=0).fit(X)
    problems = {
        "California, GP": (fixed_gp(*california[:2]), california),
        "California, ridge": (MemorableRidge(), california),
        "Adult": (MemorableLogistic(), load_adult(args.data)),
        "CIFAR-10": (MemorableLogistic(0.01), (pca.transform(X), y, pca.transform(X_test), y_test)),
    }
    for name, (model, data) in problems.items():
        for criterion in ("coverage", "leverage", "random", "all rows"):
            measure = partial(small_stream, model.set_params(device=args.device), data, criterion)
            report(args, f"{name}, {criterion}", {"small stream": (name, criterion)}, measure)


def small_stream(model, data, criterion, seed):
    """The rows come sorted by their first column. A last batch of one row leaves the memory."""
    X, y, X_test, y_test = data
    rows = np.random.default_rng(seed).choice(len(y), 5000, replace=False)
    rows = rows[np.argsort(X[rows, 0], kind="stable")]
    if criterion == "all rows":
        past = clone(model).fit(X[rows], y[rows])
    else:
        past = MemorablePast(model, memory_size=50, criterion=criterion, random_state=seed)
        classes = np.unique(y) if is_classifier(model) else None
        for batch in [*np.array_split(rows[:-1], 19), rows[-1:]]:
            past.partial_fit(X[batch], y[batch], classes=classes)
    if is_classifier(model):
        return log_loss(y_test, past.predict_proba(X_test))
    return root_mean_squared_error(y_test, past.predict(X_test))


def cost(args):
    """Time, memory and pickled size of an early and a late call, at two sizes."""
    net = MemorableNet(max_epochs=5, device=args.device)
    gp = MemorableGP(
        likelihood="gaussian", learn_hyperparameters=False, n_inducing=200, device=args.device
    )
    for model in (MemorableLogistic(device=args.device), gp, net):
        for size in (200, 2000):
            X, y = make_classification(20 * size, n_informative=8, n_classes=3, random_state=0)
            if model is gp:
                X, y = make_friedman1(20 * size, n_features=20, noise=1, random_state=0)
            past, calls = MemorablePast(model, memory_size=size, random_state=0), []
            with peak_memory() as peak:
                for rows in np.split(np.arange(len(y)), 20):
                    seconds, _ = timed(lambda p=past, a=X[rows], b=y[rows]: p.partial_fit(a, b))
                    calls.append((seconds, len(pickle.dumps(past)) / 1e6))
            early, late = np.median(calls[3:8], axis=0), np.median(calls[-5:], axis=0)
            print(
                f"{type(model).__name__:18} memory and batch {size:5}: calls 4-8 {early[0]:.3f} s, "
                f"{early[1]:.2f} MB; calls 16-20 {late[0]:.3f} s, {late[1]:.2f} MB; "
                f"peak +{1000 * peak.extra:.0f} MB"
            )


def add_arguments(parser):
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--variants", nargs="+", help="the rows of the tables to run")
    parser.add_argument("--validate", action="store_true", help="leave the test rows alone")
    parser.add_argument("--set", nargs=2, action="append", default=[], metavar=("NAME", "VALUE"))
    parser.add_argument("--store", type=Path, help="a file that keeps each run, to resume from")


if __name__ == "__main__":
    run([split, permuted, california, small_streams, cost], __doc__, add_arguments)
