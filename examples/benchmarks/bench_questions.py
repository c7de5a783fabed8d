"""Harmful rows, leaving out groups, the top rows among a million, and choosing rows to label."""

import warnings
from functools import partial

import numpy as np
import pandas as pd
from common import load_adult, load_cifar_features, peak_memory, run, timed
from sklearn.base import clone
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import log_loss
from sklearn.model_selection import LeaveOneGroupOut, cross_val_predict

from memorable import MemorableLogistic, MemorableRidge, UnreliableScoresWarning, metric_influence

CIFAR_C = 0.003


def harmful(args):
    """Flip a tenth of the labels, drop as many rows, and score on rows that no choice saw."""
    X_digits, y_digits = load_digits(return_X_y=True)
    problems = {  # the rows, the sizes of the training, validation and test parts, and C
        "digits": (X_digits / 16, y_digits, (1000, 397, 400), 1.0),
        "Adult": (*load_adult(args.data)[:2], (20_000, 5_000, 7_561), 1.0),
        "CIFAR-10": (*load_cifar_features(args.data)[:2], (5_000, 5_000, 10_000), CIFAR_C),
    }
    for name, (X, y, sizes, C) in problems.items():
        model = MemorableLogistic(C=C, device=args.device)
        found = pd.DataFrame([_drop_harmful(model, X, y, sizes, seed) for seed in args.seeds])
        print(f"{name}: {found.mean().round(4).to_dict()}")
        for way in ("harmful", "rounds"):
            won = (found.none - found[way]) / (found.none - found.flipped)
            print(f"  share won, {way}: {won.mean():.0%} ({won.min():.0%} to {won.max():.0%})")


def _drop_harmful(model, X, y, sizes, seed):
    rng = np.random.default_rng(seed)
    train, held, test, _ = np.split(rng.permutation(len(y)), np.cumsum(sizes))
    noisy, k, n_classes = y[train], len(train) // 10, y.max() + 1
    noisy[:k] = (noisy[:k] + rng.integers(1, n_classes, k)) % n_classes
    fitted = clone(model).fit(X[train], noisy)
    rows = metric_influence(fitted, X_test=X[held], y_test=y[held]).row.to_numpy()[:k]
    own = fitted.most_memorable(k, "residual")
    weight = np.ones(len(train))
    for _ in range(4):
        again = clone(model).fit(X[train], noisy, weight)
        weight[metric_influence(again, X_test=X[held], y_test=y[held]).row[: k // 4]] = 0
    choices = {"flipped": np.arange(k), "harmful": rows, "rounds": weight == 0, "residual": own}
    losses = {"none": log_loss(y[test], fitted.predict_proba(X[test]))}
    for name, dropped in choices.items():
        probabilities = fitted.predict_without(X[test], dropped, "predict_proba", refine=True)
        losses[name] = log_loss(y[test], probabilities)
    return losses | {"flips among the harmful": np.mean(rows < k)}


def _table(n, d=100):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n, d))
    return X, X @ rng.normal(size=d) / 5 + rng.logistic(size=n), rng


def groups(args):
    """200 groups of unequal size. Our time includes the fit."""
    X, y, rng = _table(100_000)
    labels = rng.choice(200, len(y), p=rng.dirichlet(np.full(200, 3)))
    pairs = [
        (MemorableRidge(device=args.device), Ridge(), y, "predict"),
        (MemorableLogistic(device=args.device), LogisticRegression(), y > 0, "predict_proba"),
    ]
    for model, peer, target, method in pairs:
        ours, found = timed(partial(_leave_out, model, X, target, labels, method), 3)
        options = {"groups": labels, "cv": LeaveOneGroupOut(), "method": method}
        theirs, expected = timed(partial(cross_val_predict, peer, X, target, **options))
        print(
            f"{type(peer).__name__}: {ours:.2f} s against {theirs:.1f} s, {theirs / ours:.0f} "
            f"times as fast; the largest difference is {abs(found - expected).max():.1e}"
        )


def _leave_out(model, X, y, labels, method):
    return model.fit(X, y).loo_predict(method, groups=labels)


def scale(args):
    """A binary model with 50 features, as the rows grow tenfold."""
    for n in (100_000, 1_000_000):
        X, y, _ = _table(n + 10_000, 50)
        X, y, X_test, y_test = X[:n], y[:n] > 0, X[n:], y[n:] > 0
        model = MemorableLogistic(device=args.device).fit(X, y)
        calls = {
            "most_influential, 200 queries": partial(model.most_influential, X_test[:200], 10),
            "metric_influence, 10,000 queries": partial(
                metric_influence, model, X_test=X_test, y_test=y_test
            ),
            "loo_predict, groups of 5 rows": partial(model.loo_predict, groups=np.arange(n) // 5),
            "coef_se, groups of 5 rows": partial(model.coef_se, np.arange(n) // 5),
            "score_rows, as many rows": partial(model.score_rows, X, y),
        }
        for name, call in calls.items():
            with peak_memory() as peak:
                seconds = timed(call)[0]
            print(f"{n:,} rows, {name}: {seconds:.2f} s, {peak.extra:.2f} GB more")


def labelling(args):
    """Start from 50 random labels in a pool of 2,000 images, and add batches of 50."""
    X, y, X_test, y_test = load_cifar_features(args.data)
    rules = {
        "random": lambda model, pool, rng: rng.random(len(pool)),
        "leverage": lambda model, pool, rng: model.score_rows(pool).leverage.to_numpy(),
        "drawn by leverage": lambda model, pool, rng: (
            2 * np.log(model.score_rows(pool).leverage.to_numpy()) + rng.gumbel(size=len(pool))
        ),
        "least confident": lambda model, pool, rng: -model.predict_proba(pool).max(1),
        "least margin": lambda model, pool, rng: (
            -np.diff(np.sort(model.predict_proba(pool))[:, -2:]).ravel()
        ),
    }
    found = []
    for seed in args.seeds:
        for name, rule in rules.items():
            rng = np.random.default_rng(seed)
            known, pool = np.split(rng.permutation(len(y))[:2_000], [50])
            while True:
                model = MemorableLogistic(C=10 * CIFAR_C, device=args.device).fit(
                    X[known], y[known]
                )
                found.append((name, len(known), 100 * model.score(X_test, y_test)))
                if len(known) == 400:
                    break
                batch, pool = np.split(pool[np.argsort(-rule(model, X[pool], rng))], [50])
                known = np.r_[known, batch]
    table = pd.DataFrame(found, columns=["rule", "labels", "accuracy"])
    for summary in ("mean", "sem"):
        print(table.pivot_table("accuracy", "rule", "labels", summary).round(1).to_string())


if __name__ == "__main__":
    warnings.simplefilter("error", UnreliableScoresWarning)
    run(
        [harmful, groups, scale, labelling],
        __doc__,
        lambda parser: parser.add_argument("--seeds", type=int, nargs="+", default=range(5)),
    )
