"""MemorableNet: the cost of its scores, their accuracy, and stacked training.

The cases ``peers_mlp``, ``lds`` and ``cnn`` need the libraries in requirements-net.txt.
"""

import bench_net_peers as peers
import numpy as np
import torch
from common import load_mnist, load_npz, peak_memory, run, timed
from scipy.stats import spearmanr
from sklearn import datasets
from skorch import NeuralNetClassifier
from torch import nn

from memorable import MemorableNet
from memorable.devices import resolve_device
from memorable.fit import StackPlan
from memorable.posterior import formulas


def mnist_net(args, **settings):
    return MemorableNet(
        hidden_layer_sizes=(128,), hessian="kron", device=args.device, random_state=0, **settings
    )


def analysis(model, X, y, hessian="kron"):
    """Everything that ``fit`` does for a network that is trained already."""
    settings = {"likelihood": model.likelihood, "noise": getattr(model, "noise_", "auto")}
    given = MemorableNet(model.net_.module_, max_epochs=0, hessian=hessian, device=model.device)
    return given.set_params(**settings).fit(X, y)


def skorch_net(module, **settings):
    """skorch as its guide has it, on all the rows."""
    return NeuralNetClassifier(
        module,
        criterion=nn.CrossEntropyLoss,
        optimizer=torch.optim.Adam,
        train_split=None,
        iterator_train__shuffle=True,
        batch_size=128,
        verbose=0,
        **settings,
    )


def mlp(*sizes):
    return nn.Sequential(nn.Linear(*sizes[:2]), nn.ReLU(), nn.Linear(*sizes[1:]))


def mnist(args):
    """The three attributes beside 8 epochs, on a tenth of MNIST and on all of it."""
    X_all, y_all, X_test, y_test = load_mnist(args.data)
    mnist_net(args).fit(X_all[:300], y_all[:300])  # torch loads parts of itself on first use
    for n in (6000, 60000):
        X, y = X_all[:n], y_all[:n]
        with peak_memory() as peak:
            model = mnist_net(args, max_epochs=8).fit(X, y)
        training, _ = timed(lambda model=model, n=n: model._fit.refit(np.ones(n)), args.runs)
        scoring, _ = timed(lambda model=model, X=X, y=y: analysis(model, X, y), args.runs)
        stock, _ = timed(lambda X=X, y=y: skorch_net(mlp(784, 128, 10), max_epochs=8).fit(X, y))
        with peak_memory() as query_peak:
            querying, _ = timed(lambda model=model: model.influence(X_test[:50]))
        print(
            f"{n} rows: 8 epochs {training:.2f} s (plain skorch {stock:.2f} s), scores "
            f"{scoring:.2f} s = {scoring / training:.2f}x ({scoring / stock:.2f}x); fit peaks at "
            f"{peak.total:.2f} GB; accuracy {model.score(X_test, y_test):.3f}; influence on 50 "
            f"queries {querying:.2f} s, {query_peak.total:.2f} GB"
        )


def five_thousand(args, **settings):
    X, y, X_test, y_test = load_mnist(args.data)
    X, y = X[:5000], y[:5000]
    return mnist_net(args, **settings).fit(X, y), X, y, X_test[:500], y_test[:500]


def peers_mlp(args):
    """Per-row scores, each from the same trained network."""
    model, X, y, _, _ = five_thousand(args)
    scoring, _ = timed(lambda: analysis(model, X, y), args.runs)
    other = peers.Kronfluence(model.net_.module_, X, y, args.peer_batch)
    factors, own = timed(other.fit)[0], timed(other.self_influence)[0]
    print(
        f"ours {scoring:.2f} s; kronfluence: factors {factors:.2f} s, self-influence {own:.2f} s; "
        f"{(factors + own) / scoring:.1f}x"
    )
    other = peers.LaplaceTorch(model.net_.module_, X, y)
    factors, tenth = timed(other.fit)[0], timed(lambda: other.variances(500))[0]
    print(
        f"laplace-torch: factors {factors:.2f} s, variances of a tenth of the rows {tenth:.2f} s; "
        f"scaled to all rows, {(factors + 10 * tenth) / scoring:.0f}x"
    )


def lds(args):
    """Each method's influence matrix: its time, and its LDS on the same 150 retrainings."""
    model, X, y, X_test, y_test = five_thousand(args, max_epochs=12)
    masks = np.random.default_rng(0).random((50, len(X))) < 0.5
    stack = model._fit.trainer.stack(
        StackPlan(model._fit, np.arange(len(X)), 0.5, X_test, resolve_device(args.device))
    )
    logits = [stack.train(np.tile(z, (3, 1)), 3 * i + np.arange(1, 4)) for i, z in enumerate(masks)]
    retrained = peers.margins(torch.stack(logits).cpu(), torch.as_tensor(y_test)).mean(1).numpy()

    def report(name, matrix):
        pairs = zip(matrix @ masks.T, retrained.T, strict=True)
        print(f"{name}: LDS {np.mean([spearmanr(*pair)[0] for pair in pairs]):.3f}", flush=True)

    scoring, _ = timed(lambda: analysis(model, X, y))
    ours, matrix = timed(lambda: model.influence(X_test, y_test), args.runs)
    report(f"ours (scores {scoring:.2f} s, matrix {ours:.2f} s)", matrix)
    other = peers.Kronfluence(model.net_.module_, X, y, args.peer_batch)
    print(f"kronfluence's factors: {timed(other.fit)[0]:.2f} s")
    other.batch_size = 1000  # the matrix is one large product
    for damping in (1e-8, 1e-5, 1e-4, 1e-3, 1e-2):
        theirs, matrix = timed(lambda damping=damping: other.influence(X_test, y_test, damping))
        report(f"kronfluence, damping {damping} ({theirs:.2f} s, {theirs / ours:.1f}x)", matrix)
    ridges = (0.0, 100.0)
    matrices = peers.trak(model.net_.module_, X, y, X_test, y_test, ridges)
    for ridge, matrix in zip(ridges, matrices, strict=True):
        report(f"TRAK, ridge {ridge}", matrix)


def small_cnn(dense_layer):
    """Two convolutions and a hidden Linear layer, or three convolutions and no such layer."""
    layers = []
    for n_in, n_out in [(3, 16), (16, 32)] + [(32, 64)] * (not dense_layer):
        convolution = nn.Conv2d(n_in, n_out, 3, padding=1, bias=False)
        layers += [convolution, nn.BatchNorm2d(n_out), nn.ReLU(), nn.MaxPool2d(2)]
    if dense_layer:
        return nn.Sequential(*layers, nn.Flatten(), *mlp(2048, 64, 10))
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10))


def cnn(args):
    """Per-row scores of two small CNNs on CIFAR-10."""
    X, y, X_test, y_test = load_npz(args.data, "cifar10_images")
    X, X_test = (each.transpose(0, 3, 1, 2) / np.float32(64) - 2 for each in (X, X_test))
    X, y = np.ascontiguousarray(X[: args.images]), y[: args.images].astype(int)
    for dense_layer in (True, False):
        model = MemorableNet(small_cnn, module__dense_layer=dense_layer, hessian="last_layer")
        model.set_params(max_epochs=args.cnn_epochs, lr=0.003, device=args.device, random_state=0)
        model.fit(X, y)
        with peak_memory() as peak:
            scoring, _ = timed(lambda model=model: analysis(model, X, y, "auto"))
        other = peers.Kronfluence(model.net_.module_, X, y, args.peer_batch)
        factors, own = timed(other.fit)[0], timed(other.self_influence)[0]
        print(
            f"hidden Linear layer: {dense_layer}; {len(X)} rows, accuracy "
            f"{model.score(X_test, y_test):.2f}; ours {scoring:.1f} s, {peak.total:.2f} GB; "
            f"kronfluence {factors:.1f} + {own:.1f} s; {(factors + own) / scoring:.2f}x",
            flush=True,
        )


def stack(args):
    """MLP 64-64-10 on digits, with 1,000 base rows and 500 candidates."""
    X, y = datasets.load_digits(return_X_y=True)
    X = X.astype(np.float32) / 16
    model = MemorableNet(device=args.device, random_state=0).fit(X[:1500], y[:1500])
    plan = StackPlan(model._fit, np.arange(1000, 1500), 0.5, X[1500:], resolve_device(args.device))
    masks, trainer = (
        np.random.default_rng(0).random((256, 500)) < 0.5,
        model._fit.trainer.stack(plan),
    )
    parts = np.array_split(np.arange(256), -(-256 // trainer.best_size))
    stacked = timed(lambda: [trainer.train(masks[part], part) for part in parts])[0] / 256
    weights, recipe = plan.weights(masks[:8]), model._fit.trainer.recipe
    own = timed(lambda: [model._fit.refit(w, 0).latent(X[1500:]) for w in weights])[0] / 8

    def with_skorch(rows):
        epochs = round(recipe.n_epochs * recipe.steps_per_epoch / np.ceil(rows.sum() / 128))
        net = skorch_net(mlp(64, 64, 10), max_epochs=epochs, lr=recipe.lr, device=args.device)
        net.set_params(optimizer__weight_decay=1 / rows.sum())
        return net.fit(X[:1500][rows], y[:1500][rows]).predict_proba(X[1500:])

    stock = timed(lambda: [with_skorch(w > 0) for w in weights])[0] / 8
    print(
        f"per model: stacked {stacked:.4f} s, plain skorch {stock:.3f} s ({stock / stacked:.1f}x), "
        f"a loop of our own refits {own:.3f} s ({own / stacked:.1f}x)"
    )


def digits_cnn():
    first = [nn.Conv2d(1, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(*first, nn.Flatten(), nn.Linear(64, 10))


def agreement(args):
    """Approximate Hessians against the exact one, and two rules for a row's own step."""
    X, y = datasets.load_digits(return_X_y=True)
    cases = {
        "iris": (*datasets.load_iris(return_X_y=True), {}),
        "breast cancer": (*datasets.load_breast_cancer(return_X_y=True), {}),
        "diabetes": (*datasets.load_diabetes(return_X_y=True), {"likelihood": "gaussian"}),
        "digits, MLP": (X[:1000] / 16, y[:1000], {"hidden_layer_sizes": (32,)}),
        "digits, CNN": (X[:1000].reshape(-1, 1, 8, 8) / 16, y[:1000], {"module": digits_cnn}),
    }
    for name, (X, y, settings) in cases.items():
        exact = MemorableNet(hessian="exact", device=args.device, random_state=0, **settings)
        truth = exact.fit(X, y)._fit.scores.shift
        for hessian in ("kron", "diag", "last_layer"):
            model = analysis(exact, X, y, hessian)
            fit = model._fit.scores.linearization
            cap = (0.9 / formulas.leverage(fit.variance, fit.curvature)).clamp(max=1)
            capped = formulas.variance_without(fit.variance, fit.curvature * cap[:, None, None])
            errors = [
                float((visible(shift - truth)).norm() / visible(truth).norm())
                for shift in (model._fit.scores.shift, (capped @ fit.residual[..., None])[..., 0])
            ]
            print(
                f"{name}, {hessian}: leverage rank correlation "
                f"{spearmanr(model.leverage_, exact.leverage_)[0]:.3f}; error of the leave-one-out "
                f"step {errors[0]:.2f}, or {errors[1]:.2f} with the exact formula capped at 0.9"
            )


def visible(shift):
    """A change of logits without the part that a softmax ignores."""
    return shift - shift.mean(1, keepdim=True) * (shift.shape[1] > 1)


def add_arguments(parser):
    parser.add_argument("--runs", type=int, default=3, help="of our own short timings")
    parser.add_argument("--images", type=int, default=10000, help="the rows of the CNN case")
    parser.add_argument("--cnn-epochs", type=int, default=4)
    parser.add_argument("--peer-batch", type=int, default=25, help="kronfluence's batch size")


if __name__ == "__main__":
    run([mnist, peers_mlp, lds, cnn, stack, agreement], __doc__, add_arguments)
