"""The published local-datamodel experiment, for a small CNN on CIFAR-10 images.

The defaults take about 36 minutes on two CPU cores. Stop the script at any time: with the same
``--checkpoint``, it goes on from there. The published size, for a GPU, needs all 50,000 + 10,000
images in ``cifar10_images.npz`` (uint8 ``X_train``, ``y_train``, ``X_test``, ``y_test``)::

    python datamodel_cnn.py DATA --device cuda --base 40000 --candidates 10000 --queries 10000 \\
        --width 64 --epochs 10 --batch-size 500 --subsets 1000 --repeats 50 --checkpoint runs
"""

import tempfile
from functools import partial

import numpy as np
from bench_datamodel import add_arguments, datamodel, published_design, report, split
from common import load_npz, peak_memory, run, timed
from torch import nn

from memorable import MemorableNet

NAMES = ["plane", "car", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"]


class SmallCNN(nn.Sequential):
    """Three blocks of convolution, pooling and BatchNorm, and a linear head."""

    def __init__(self, width=8):
        super().__init__()
        for inputs, outputs in ((3, width), (width, 2 * width), (2 * width, 4 * width)):
            convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
            self.extend([convolution, nn.MaxPool2d(2), nn.BatchNorm2d(outputs), nn.GELU()])
        self.extend([nn.AvgPool2d(4), nn.Flatten(), nn.Linear(4 * width, 10)])


def draw(weights, queries, candidates, path, n_queries=6, count=4):
    """The first queries, each beside the candidates that raise and lower its margin most."""
    import matplotlib.pyplot as plt

    figure = plt.figure(figsize=(10, 1.3 * n_queries + 0.3), layout="constrained")
    order = np.argsort(-weights[:n_queries], 1)
    panels = {"Query": None, "Raise its margin most": order[:, :count]}
    panels["Lower it most"] = order[:, : -count - 1 : -1]
    parts = figure.subfigures(1, 3, width_ratios=[1, count, count], wspace=0.05)
    for part, (title, rows) in zip(parts, panels.items(), strict=True):
        part.suptitle(title)
        axes = part.subplots(n_queries, 1 if rows is None else count, squeeze=False)
        for (query, place), ax in np.ndenumerate(axes):
            images, labels = queries if rows is None else candidates
            row = query if rows is None else rows[query, place]
            effect = "" if rows is None else f" {weights[query, row]:+.3f}"
            ax.imshow(images[row])
            ax.set_title(NAMES[labels[row]] + effect, fontsize=9, pad=2)
            ax.axis("off")
    figure.savefig(path, dpi=90)


def experiment(args):
    X, y, X_test, y_test = load_npz(args.data, "cifar10_images")
    n = args.base + args.candidates
    if n > len(X) or args.queries > len(X_test):
        raise SystemExit(f"The file has {len(X):,} training images and {len(X_test):,} queries.")
    images = np.r_[X[:n], X_test[: args.queries]].transpose(0, 3, 1, 2).astype(np.float32)
    labels = np.r_[y[:n], y_test[: args.queries]]
    data = split(images / 64 - 2, labels, args.base, args.candidates, args.queries)
    net = MemorableNet(SmallCNN, module__width=args.width, lr=0.01, random_state=0)
    net.set_params(max_epochs=args.epochs, batch_size=args.batch_size, device=args.device)
    settings = {"n_repeats": args.repeats, "n_validation": args.held_out, "paired": False}
    settings |= {"n_subsets": args.subsets, "engine": "stacked", "verbose": True}
    with tempfile.TemporaryDirectory() as scratch, peak_memory() as peak:
        args.checkpoint = args.checkpoint or scratch
        seconds, model = timed(partial(datamodel, net, data, args, **settings))
        accuracy = model.score(data["X_query"], data["y_query"])
        print(f"{model.n_fits_} fits in {seconds:.0f} s; accuracy on the queries {accuracy:.3f}")
        report(model)
        # Shrinkage keeps the guided weights' error far below the difference estimator's, as long as
        # there are far fewer subsets than candidates; past that, the measured variance is too low.
        reference = model.weights_[:2000].copy()
        del model
        published_design(net, data, args, reference, **settings)  # on the stored subsets
    print(f"peak {peak.total:.2f} GB")
    if args.picture:
        draw(reference, (X_test, y_test), (X[args.base : n], y[args.base : n]), args.picture)


def add_sizes(parser):
    add_arguments(parser)
    parser.add_argument("--picture", help="draw some queries and their strongest images here")
    sizes = {"base": 8000, "candidates": 2000, "queries": 2000, "width": 8, "epochs": 8}
    sizes |= {"batch-size": 50, "subsets": 32, "repeats": 3, "held-out": 20}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default)


if __name__ == "__main__":
    run([experiment], __doc__, add_sizes)
