"""Frozen trunks, ResNet-9, a transformer, many classes and Datasets. It downloads two models."""

import warnings
from functools import partial

import numpy as np
import pandas as pd
import torch
from bench_labels import flip
from bench_net_peers import Kronfluence
from common import load_mnist, load_npz, peak_memory, run, timed
from joblib import Memory
from scipy.stats import spearmanr
from sklearn.metrics import average_precision_score
from torch import nn
from torch.utils.data import DataLoader, Dataset

from memorable import MemorableNet, find_label_issues
from memorable.families.net import laplace

warnings.filterwarnings("ignore", "The network (is far|has memorised)")


def images(args, n):
    X, y, X_test, y_test = load_npz(args.data, "cifar10_images")
    X, X_test = (
        x.transpose(0, 3, 1, 2).astype(np.float32, order="C") / 64 - 2 for x in (X, X_test)
    )
    return X[:n], y[:n].astype(int), X_test[:20], y_test[:20].astype(int)


def forward(module, X):
    with torch.no_grad():
        return [module.eval()(part) for part in torch.tensor(X).split(128)]


def analysed(module, X, y=None, **settings):
    return MemorableNet(module, max_epochs=0, **settings).fit(X, y)


def block(n_in, n_out, pool=False):
    layers = [nn.Conv2d(n_in, n_out, 3, padding=1, bias=False), nn.BatchNorm2d(n_out), nn.ReLU()]
    return nn.Sequential(*layers, *[nn.MaxPool2d(2)] * pool)


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def resnet9(w):
    return nn.Sequential(
        *(block(3, w), block(w, 2 * w, True), Residual(block(2 * w, 2 * w), block(2 * w, 2 * w))),
        *(block(2 * w, 4 * w, True), block(4 * w, 8 * w, True)),
        *(Residual(block(8 * w, 8 * w), block(8 * w, 8 * w)), nn.MaxPool2d(4), nn.Flatten()),
        nn.Linear(8 * w, 10),
    )


def trunk(args):
    """Scores and five queries for a head that is trained already, in forward passes."""
    from transformers import AutoModelForImageClassification as Pretrained

    X, y, X_test, y_test = images(args, 5000)
    torch.manual_seed(0)
    blocks = block(3, 32, True), block(32, 64, True), block(64, 128, True)
    small = nn.Sequential(*blocks, nn.AvgPool2d(4), nn.Flatten(), nn.Linear(128, 10))
    small[:-1].requires_grad_(False)
    large = Pretrained.from_pretrained(
        "microsoft/resnet-18", num_labels=10, ignore_mismatched_sizes=True
    )
    large.resnet.requires_grad_(False)
    for name, module in (("small CNN", small), ("ResNet-18", large)):
        training, model = timed(partial(MemorableNet(module, random_state=0).fit, X, y))
        module = model.net_.module_
        plain = timed(partial(forward, module, X), 3)[0]
        ours = timed(lambda m=module: analysed(m, X, y).influence(X_test[:5], y_test[:5]), 3)[0]
        print(
            f"{name}: a forward pass {plain:.1f} s; scores and queries {ours / plain:.2f} passes; "
            f"with the head's training too {training / plain:.2f}",
            flush=True,
        )


def head(args):
    """The scores of a 256-to-10 head on a small frozen trunk, for 600 images."""
    X, y = images(args, 600)[:2]
    torch.manual_seed(0)
    blocks = block(3, 64, True), block(64, 128, True), block(128, 256, True)
    module = nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(256, 10))
    module[:-1].requires_grad_(False)
    module = MemorableNet(module, random_state=0).fit(X, y).net_.module_
    plain = timed(partial(forward, module, X), 5)[0]
    ours, model = timed(partial(analysed, module, X, y), 5)
    print(f"a forward pass {plain:.2f} s; scores ({model.hessian_}) {ours / plain:.2f} passes")


def trained_resnet(X, y, width):
    net = MemorableNet(resnet9, module__w=width, max_epochs=6, batch_size=50, lr=0.003)
    return net.set_params(hessian="last_layer", random_state=0).fit(X, y).net_.module_


def resnet(args):
    """Against kronfluence, and two directions against all ten classes."""
    X, y, X_test, y_test = images(args, args.images)
    module = Memory(args.cache, verbose=0).cache(trained_resnet)(X, y, args.width)
    scoring, model = timed(partial(analysed, module, X, y))
    asking, effects = timed(partial(model.influence, X_test, y_test))
    print(f"ours: scores {scoring:.1f} s, 20 queries {asking:.1f} s", flush=True)
    peer = Kronfluence(module, X, y, 50)
    factors, own = timed(peer.fit)[0], timed(peer.self_influence)[0]
    pairs = timed(partial(peer.influence, X_test, y_test))[0]
    print(
        f"kronfluence: factors {factors:.1f} s, self-influence {own:.1f} s, queries {pairs:.1f} s; "
        f"we are {(factors + own) / scoring:.2f}x and {pairs / asking:.2f}x as fast",
        flush=True,
    )
    laplace._EVERY_DIRECTION_WORK, before = np.inf, laplace._EVERY_DIRECTION_WORK
    every = analysed(module, X, y)
    laplace._EVERY_DIRECTION_WORK = before
    describe_gap(model, every, effects[:5], every.influence(X_test[:5], y_test[:5]))


def describe_gap(few, every, ours, theirs):
    ranks = np.mean([spearmanr(a, b)[0] for a, b in zip(ours, theirs, strict=True)])
    print(
        f"against every class: leverage has rank correlation "
        f"{spearmanr(few.leverage_, every.leverage_)[0]:.3f} and a median error of "
        f"{np.median(abs(few.leverage_ / every.leverage_ - 1)):.1%}; influence {ranks:.3f}"
    )


def classes(args):
    """An MLP 784-256-C on 10,000 MNIST rows. The 1,000 classes are the cells of a k-means."""
    from sklearn.cluster import MiniBatchKMeans

    X, y, X_test, _ = load_mnist(args.data)
    X, y, found = X[:10_000], y[:10_000], []
    cells = MiniBatchKMeans(1000, random_state=0, n_init=1).fit_predict(X)
    for labels, count in ((y, 10), (cells, 1000)):
        settings = {"classes": np.arange(count), "hessian": "kron"}
        net = MemorableNet(hidden_layer_sizes=(256,), max_epochs=5, random_state=0, **settings)
        module = net.fit(X, labels).net_.module_
        scoring = partial(analysed, module, X, labels, **settings)
        with peak_memory() as peak:
            seconds = timed(lambda f=scoring: f().influence(X_test[:5]), 3)[0]
        found.append((timed(partial(forward, module, X), 5)[0], seconds))
        print(
            f"{count} classes: forward {found[-1][0]:.3f} s, ours {seconds:.1f} s,"
            f" {peak.total:.1f} GB"
        )
    plain, ours = np.divide(found[1], found[0])
    print(f"ratios: forward {plain:.1f}, ours {ours:.1f}, which is {ours / plain:.1f} times that")


class Noise(Dataset):
    """Rows of 16 KB that are made when they are read."""

    def __init__(self, n):
        self.n = n

    def __len__(self):
        return self.n

    def __getitem__(self, row):
        x = np.random.default_rng(row).random(4096, np.float32) - 0.5
        return x, int(x[:10].argmax())


def dataset(args):
    """Two epochs and the scores, at ten times the rows."""
    module = nn.Sequential(nn.Linear(4096, 32), nn.ReLU(), nn.Linear(32, 10))
    for n in (10_000, 100_000):
        with peak_memory() as peak:
            net = MemorableNet(module, max_epochs=2, hessian="diag", random_state=0)
            seconds = timed(partial(net.fit, Noise(n)))[0]
        print(f"{n:,} rows ({n * 16384 / 1e9:.2f} GB): {seconds:.1f} s, peak {peak.total:.2f} GB")


def fine_tuned(name, rows, collate):
    from transformers import AutoModelForSequenceClassification as Classifier

    torch.manual_seed(0)
    module = Classifier.from_pretrained(name, num_labels=77).train()
    head = {"params": module.classifier.parameters(), "lr": 1e-2}
    optimizer = torch.optim.Adam([{"params": module.bert.parameters()}, head], 1e-4)
    for _ in range(4):
        for batch in DataLoader(rows, 32, shuffle=True, collate_fn=collate):
            optimizer.zero_grad()
            module(**batch).loss.backward()
            optimizer.step()
    optimizer.zero_grad()
    return module.eval()


def transformer(args):
    """all-MiniLM-L6-v2, every weight fine-tuned on banking77 with 10% of the labels flipped."""
    from transformers import AutoTokenizer, DataCollatorWithPadding

    name = "sentence-transformers/all-MiniLM-L6-v2"
    frame = pd.read_csv(args.data / "text/banking77_train.csv").sample(args.texts, random_state=0)
    clean = frame.iloc[:, 1].astype("category").cat.codes.to_numpy(int)
    y, tokenizer = flip(clean, 0.1, 0), AutoTokenizer.from_pretrained(name)
    rows = [{**tokenizer(text), "labels": label} for text, label in zip(frame.text, y, strict=True)]
    collate = DataCollatorWithPadding(tokenizer)
    module = Memory(args.cache, verbose=0).cache(fine_tuned, ignore=["collate"])(
        name, rows, collate
    )
    with peak_memory() as peak:
        seconds, model = timed(
            partial(analysed, module, rows, collate_fn=collate, classes=range(77))
        )
        table = find_label_issues(model).sort_values("row")
    loss = -model.predict_log_proba(rows)[np.arange(len(y)), y]
    print(
        f"ours: {seconds:.0f} s, {peak.total:.1f} GB; average precision "
        f"{average_precision_score(y != clean, table.score):.3f}; of the training loss "
        f"{average_precision_score(y != clean, loss):.3f}",
        flush=True,
    )
    peer = Kronfluence(module, rows, y, 16, collate)
    with peak_memory() as peak:
        factors, (seconds, own) = timed(peer.fit)[0], timed(peer.self_influence)
    print(
        f"kronfluence: {factors:.0f} + {seconds:.0f} s, {peak.total:.1f} GB; average precision "
        f"{average_precision_score(y != clean, own):.3f}"
    )


def add_arguments(parser):
    parser.add_argument("--cache", help="a folder that keeps the trained networks")
    parser.add_argument("--width", type=int, default=32, help="of ResNet-9's first layer")
    parser.add_argument("--images", type=int, default=1000)
    parser.add_argument("--texts", type=int, default=1000)


if __name__ == "__main__":
    run([trunk, head, resnet, classes, dataset, transformer], __doc__, add_arguments)
