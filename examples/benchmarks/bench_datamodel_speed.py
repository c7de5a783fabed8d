"""Models per second: a whole ``LocalDatamodel.fit`` at its defaults, against plain loops.

Ours is charged for the full fit, the centre fits, the held-out subsets, self-influence and the
estimate, and credited with ``n_subsets`` alone. A loop only fits and predicts, and gets the faster
of one thread and all threads.
"""

import warnings
from functools import partial

import numpy as np
import torch
from bench_datamodel import digits, split
from common import load_california, peak_memory, run, timed
from sklearn.base import clone
from sklearn.datasets import load_breast_cancer, load_diabetes
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.preprocessing import scale
from threadpoolctl import threadpool_limits
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from memorable import LocalDatamodel, MemorableGP, MemorableLogistic, MemorableNet, MemorableRidge
from memorable.estimators.unwrap import unwrap
from memorable.families.net.layer_stack import LayerStack
from memorable.fit import StackPlan

warnings.filterwarnings("ignore", "The network is far")


def loop_rate(train, data, count):
    """``train(X, y, X_query)`` on random subsets, per second."""
    kept = ~data["candidates"] | (np.random.default_rng(0).random((count, len(data["y"]))) < 0.5)

    def loop(subsets=kept):
        for rows in subsets:
            train(data["X"][rows], data["y"][rows], data["X_query"])

    loop(kept[:1])
    with threadpool_limits(1):
        alone = timed(loop)[0]
    return count / min(alone, timed(loop)[0])


def refits(estimator, method):
    return lambda X, y, X_query: getattr(clone(estimator).fit(X, y), method)(X_query)


def compare(estimator, data, args, n_subsets, peer_rate, repeats=3, **settings):
    estimator.set_params(device=args.device)
    model = LocalDatamodel(estimator, n_subsets=n_subsets, device=args.device, **settings)
    seconds, model = timed(
        lambda: model.set_params(random_state=0, verbose=False).fit(**data), repeats
    )
    rate = n_subsets / seconds
    print(
        f"{n_subsets} subsets {settings or ''}: {seconds:.2f} s, {rate:,.1f}/s "
        f"({model.engine_}, LDS {model.lds_:.3f}); loop {peer_rate:,.2f}/s; "
        f"ratio {rate / peer_rate:.1f}",
        flush=True,
    )


def logistic(args, n_base=1000, n_candidates=500, repeats=3):
    data = digits(n_base, n_candidates)
    peer = loop_rate(refits(LogisticRegression(max_iter=1000), "decision_function"), data, 40)
    for n_subsets in (512, 2048):
        compare(MemorableLogistic(), data, args, n_subsets, peer, repeats)
    # scikit-learn's default stops early; this tolerance brings its margins within about 1e-3.
    tight = LogisticRegression(solver="newton-cg", tol=1e-7, max_iter=1000)
    print(f"loop at our accuracy {loop_rate(refits(tight, 'decision_function'), data, 15):.2f}/s")


def logistic_without_base(args):
    logistic(args, 0, 1500, repeats=1)


def ridge(args):
    data = split(*load_diabetes(return_X_y=True), 242, 100, 100)
    peer = loop_rate(lambda X, y, X_query: Ridge().fit(X, y).predict(X_query), data, 500)
    compare(MemorableRidge(), data, args, 2048, peer, 5)
    data = split(*load_diabetes(return_X_y=True), 0, 342, 100)
    for n_subsets in (2048, 16384):
        compare(MemorableRidge(), data, args, n_subsets, peer, 5)


def gp(args):
    X, y = load_breast_cancer(return_X_y=True)
    data = split(scale(X), y, 300, 150, 119)
    frozen = MemorableGP(device=args.device).fit(data["X"], data["y"]).frozen_params()
    del frozen["inducing_points"]
    peer = loop_rate(refits(MemorableGP(device=args.device, **frozen), "predict_latent"), data, 6)
    compare(MemorableGP(), data, args, 512, peer, 1)


def softmax_gp(args):
    data = digits(400, 200)
    model = MemorableGP(learn_hyperparameters=False, length_scale=3.0, n_inducing=128)
    peer = loop_rate(refits(model.set_params(device=args.device), "predict_latent"), data, 3)
    compare(model, data, args, 256, peer, 1)


def stack_of(net, data, device):
    fit = unwrap(net.set_params(device=device).fit(data["X"], data["y"])).fit
    rows = np.flatnonzero(data["candidates"])
    return fit, fit.trainer.stack(StackPlan(fit, rows, 0.5, data["X_query"], fit.device))


def train_stack(stack, count):
    return stack.train(np.random.default_rng(0).random((count, 500)) < 0.5, np.arange(count))


def calls(args):
    """The torch calls of a further epoch, with dropout, for 16 models and for 128."""

    def module():
        return nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Dropout(0.2), nn.Linear(64, 10))

    class Counting(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            self.count += 1
            return func(*args, **(kwargs or {}))

    found = {}
    for n_epochs in (1, 2):
        stack = stack_of(MemorableNet(module, max_epochs=n_epochs), digits(), args.device)[1]
        for count in (16, 128):
            with Counting() as seen:
                train_stack(stack, count)
            found[count] = seen.count - found.get(count, 0)
    print(f"{found}: {found[128] / found[16]:.2f}x")


def convolutions(args):
    """Seconds a model for a CNN: grouped convolutions, vmap, and one model at a time."""

    def module(width):
        first = nn.Unflatten(1, (1, 8, 8)), nn.Conv2d(1, width, 3, padding=1), nn.ReLU()
        second = nn.Conv2d(width, width, 3), nn.ReLU(), nn.Flatten(), nn.Linear(36 * width, 10)
        return nn.Sequential(*first, *second)

    for width in (4, 16, 64):
        net = MemorableNet(module, module__width=width, max_epochs=3, hessian="last_layer")
        fit, stack = stack_of(net, digits(), args.device)
        size = max(2, min(stack.best_size, 32))
        grouped = timed(partial(train_stack, stack, size), 3)[0] / size
        stack.layers = LayerStack(stack.layers.module, 10, by_layer=False)
        mapped = timed(partial(train_stack, stack, size), 3)[0] / size
        alone = timed(partial(fit.refit, fit.weight, 1), 3)[0]
        print(
            f"{width} channels, stacks of {stack.best_size}: grouped {grouped:.3f}, vmap "
            f"{mapped:.3f}, alone {alone:.3f}"
        )


def dask(args):
    """Workers of one thread each, which are started and warmed before the clock."""
    import joblib
    from dask.distributed import Client

    data, seconds = digits(), {}
    cases = {"logistic": (MemorableLogistic(), 8192), "MLP": (MemorableNet(max_epochs=50), 512)}
    for n_workers in (1, 2):
        client = Client(n_workers=n_workers, threads_per_worker=1, dashboard_address=None)
        with client, joblib.parallel_config(backend="dask"), threadpool_limits(1):
            for name, (estimator, n_subsets) in cases.items():
                model = LocalDatamodel(estimator, n_subsets=8, n_validation=0, verbose=False)
                model.set_params(device=args.device, random_state=0).fit(**data)
                fit = partial(model.set_params(n_subsets=n_subsets).fit, **data)
                seconds[name, n_workers] = timed(fit)[0]
    for name in cases:
        one, two = seconds[name, 1], seconds[name, 2]
        print(f"{name}: one worker {one:.1f} s, two {two:.1f} s, {one / two:.2f}x")


def mlp(args):
    from skorch import NeuralNetClassifier

    def train(X, y, X_query):
        layers = torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 10)
        net = NeuralNetClassifier(
            torch.nn.Sequential(*layers),
            criterion=torch.nn.CrossEntropyLoss,
            optimizer=torch.optim.Adam,
            optimizer__weight_decay=1 / len(y),
            max_epochs=50,
            batch_size=128,
            train_split=None,
            iterator_train__shuffle=True,
            callbacks="disable",
            device=args.device,
        )
        return net.fit(X.astype(np.float32), y).predict_proba(X_query.astype(np.float32))

    data = digits()
    compare(MemorableNet(max_epochs=50), data, args, 512, loop_rate(train, data, 2), 1)


def engines(args):
    """``engine="auto"`` against joblib on one worker and on every core, where stacks gain least."""
    X, y = load_breast_cancer(return_X_y=True)
    raw = digits(0, 1500)
    for name, estimator, data, n_subsets in [
        ("digits, 16 subsets", MemorableLogistic(), digits(), 16),
        ("digits, no base set, C=1e4", MemorableLogistic(C=1e4), raw, 32),
        ("unscaled breast cancer, C=1e4", MemorableLogistic(C=1e4), split(X, y, 0, 450, 119), 128),
        ("Gaussian GP", MemorableGP(likelihood="gaussian"), split(scale(X), y, 300, 150, 119), 128),
    ]:
        model = LocalDatamodel(estimator, n_subsets=n_subsets, n_validation=0, device=args.device)
        model.set_params(random_state=0, verbose=False, estimator__device=args.device)
        parallel = {"engine": "joblib", "n_jobs": -1}
        clone(model).set_params(n_subsets=12, **parallel).fit(**data)  # starts the workers
        seconds = [
            timed(partial(clone(model).set_params(**how).fit, **data))[0]
            for how in ({}, {"engine": "joblib"}, parallel)
        ]
        print("{}: auto {:.2f} s; joblib {:.2f} s, on every core {:.2f} s".format(name, *seconds))


def scaling(args):
    """Ridge on California housing: a usual size, then ten times each of M, N and m."""
    X, y, X_test, y_test = load_california(args.data)
    for method in ("guided", "difference"):
        for sizes in [(512, 1000, 400), (5120, 1000, 400), (512, 10_000, 400), (512, 1000, 4000)]:
            n_subsets, n_candidates, n_queries = sizes
            data = split(np.r_[X, X_test], np.r_[y, y_test], 5000, n_candidates, n_queries)
            model = LocalDatamodel(MemorableRidge(device=args.device), n_subsets=n_subsets)
            model.set_params(weight_estimator=method, device=args.device, random_state=0, verbose=0)
            with peak_memory() as peak:
                seconds, _ = timed(partial(model.fit, **data))
            print(f"{method}, (M, N, m) = {sizes}: {seconds:.2f} s, {peak.extra:.2f} GB more")


if __name__ == "__main__":
    rates = [logistic, logistic_without_base, ridge, gp, softmax_gp, mlp]
    run([*rates, calls, convolutions, dask, engines, scaling], __doc__)
