"""How well datamodels of networks predict retraining, and in what time. Nothing is tuned."""

import warnings
from functools import partial

import numpy as np
import torch
from bench_datamodel import datamodel, digits, lds, split
from bench_net_peers import Kronfluence
from common import load_california, load_mnist, load_npz, run, timed
from joblib import Memory
from sklearn.base import clone
from torch import nn

from memorable import MemorableNet
from memorable.estimators.unwrap import unwrap
from memorable.fit import StackPlan
from memorable.fit.outputs import QueryOutput

warnings.filterwarnings("ignore", "The network is far from its optimum")


def retrained(net, data, n_halves, n_seeds):
    """Fresh halves of the candidates, and the outputs ``(seeds, halves, queries)`` on them."""
    fit = unwrap(clone(net).fit(data["X"], data["y"])).fit
    candidates, queries = np.flatnonzero(data["candidates"]), data["X_query"]
    stack = fit.trainer.stack(StackPlan(fit, candidates, 0.5, queries, fit.device))
    measure, rng = QueryOutput.of(fit, queries, data["y_query"], "auto"), np.random.default_rng(1)
    masks, runs = rng.random((n_halves, len(candidates))) < 0.5, []
    for _ in range(n_seeds):
        parts = np.array_split(masks, -(-n_halves // stack.best_size))
        latents = [stack.train(part, rng.integers(2**31, size=len(part))) for part in parts]
        runs.append(measure(torch.cat(latents))[..., 0].cpu().numpy())
    return masks, np.array(runs)


def compare(net, data, args, budgets, hessians=(), n_halves=32, n_seeds=6):
    net.set_params(device=args.device, random_state=0)
    masks, runs = Memory(args.cache, verbose=0).cache(retrained)(net, data, n_halves, n_seeds)
    truth, agreement = runs.mean(0), lds(runs[::2].mean(0), runs[1::2].mean(0))
    print(f"the truth's own noise caps the LDS at {np.sqrt(2 * agreement / (1 + agreement)):.3f}")
    results = {}
    for hessian in hessians:
        model = clone(net).set_params(hessian=hessian)
        seconds, model = timed(lambda model=model: model.fit(data["X"], data["y"]))
        effects = model.influence(data["X_query"], data["y_query"])[:, data["candidates"]]
        results[hessian] = found = lds(masks @ effects.T, truth)
        print(
            f"one fit, {hessian} ({model.hessian_}): LDS {found:.3f}, {seconds:.1f} s", flush=True
        )
    for method, n_subsets in budgets:
        settings = {"weight_estimator": method, "n_subsets": n_subsets}
        seconds, model = timed(lambda settings=settings: datamodel(net, data, args, **settings))
        found = lds(masks @ np.nan_to_num(model.weights_).T, truth)
        results.setdefault(method, {})[n_subsets] = found
        print(
            f"{method}, {n_subsets} subsets ({model.n_fits_} fits): LDS {found:.3f}, "
            f"{seconds:.1f} s",
            flush=True,
        )
    return results, model, partial(lds, retrained=truth), masks


def draw(results, path):
    import matplotlib.pyplot as plt

    figure, ax = plt.subplots(figsize=(6.4, 3.8), layout="constrained")
    for method, marker in (("guided", "o"), ("difference", "s")):
        ax.semilogx(*zip(*results[method].items(), strict=True), marker=marker, label=method)
    ax.axhline(results["auto"], color="C2", linestyle="--", label="influence from one fit")
    ax.axhline(results["peer"], color="C3", linestyle=":", label="kronfluence, best damping")
    ticks = sorted({*results["guided"], *results["difference"]})
    ax.set_xticks(ticks, ticks)
    ax.minorticks_off()
    ax.set(xlabel="networks trained on subsets", ylabel="rank correlation with retraining (LDS)")
    ax.set(ylim=(0, 1), title="An MLP on 5,000 MNIST rows")
    ax.legend(loc=(0.02, 0.14))
    figure.savefig(path, dpi=110)


def guided(*counts):
    return [("guided", count) for count in counts]


def small(args):
    """MLP 64-64-10 on digits: 1,000 base rows and 500 candidates."""
    budgets = [*guided(2, 8, 32, 128), ("difference", 128)]
    compare(MemorableNet(max_epochs=50), digits(), args, budgets, ["kron", "sites"], 64, 16)


def mnist(args):
    """MLP 784-128-10 on 5,000 rows."""
    X, y, X_test, y_test = load_mnist(args.data)
    data = split(np.r_[X[:5000], X_test[:500]], np.r_[y[:5000], y_test[:500]], 0, 5000, 500)
    net = MemorableNet(hidden_layer_sizes=(128,), max_epochs=10)
    budgets = [*guided(2, 8, 32), *(("difference", count) for count in (32, 200))]
    results, last, score, masks = compare(net, data, args, budgets, ["auto", "kron"])
    if args.picture:
        peer = Kronfluence(last.estimator_.net_.module_, data["X"], data["y"], 500)
        peer.fit()
        queries = data["X_query"], data["y_query"]
        found = [score(masks @ peer.influence(*queries, each).T) for each in (1e-4, 1e-3, 1e-2)]
        print(f"kronfluence at dampings of 1e-4, 1e-3 and 1e-2: LDS {np.round(found, 3)}")
        draw(results | {"peer": max(found)}, args.picture)


def two_convolutions():
    return nn.Sequential(
        *(nn.Conv2d(3, 16, 3, 2, 1), nn.ReLU(), nn.Conv2d(16, 32, 3, 2, 1), nn.ReLU()),
        *(nn.MaxPool2d(2), nn.Flatten(), nn.Linear(512, 10)),
    )


def cnn(args):
    """Two convolutions on 3,000 CIFAR-10 images, far from converged."""
    X, y, X_test, y_test = load_npz(args.data, "cifar10_images")
    images = np.r_[X[:3000], X_test[:300]].transpose(0, 3, 1, 2).astype(np.float32, order="C")
    data = split(images / 64 - 2, np.r_[y[:3000], y_test[:300]], 0, 3000, 300)
    net = MemorableNet(two_convolutions, max_epochs=12, prior_precision=10, lr=0.003)
    compare(net, data, args, guided(2, 16), ["auto", "sites"])


def california(args):
    """An MLP regressor on 3,000 rows."""
    X, y, X_test, y_test = load_california(args.data)
    data = split(np.r_[X[:3000], X_test], np.r_[y[:3000], y_test], 0, 3000, 500)
    net = MemorableNet(likelihood="gaussian")
    compare(net, data, args, [*guided(2, 8, 32), ("difference", 200)], ["auto", "sites"])


def add_arguments(parser):
    parser.add_argument("--cache", help="a folder that keeps the refits that are the truth")
    parser.add_argument("--picture", help="draw the mnist case here; it needs kronfluence")
    parser.set_defaults(checkpoint=None)


if __name__ == "__main__":
    run([small, mnist, cnn, california], __doc__, add_arguments)
