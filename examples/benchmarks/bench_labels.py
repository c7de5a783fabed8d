"""Wrong labels, against cleanlab on the probabilities of five shuffled folds."""

from functools import partial
from itertools import product

import numpy as np
import pandas as pd
from bench_applications import mlp
from cleanlab.filter import find_label_issues as cleanlab_issues
from cleanlab.rank import get_label_quality_scores
from common import (
    load_adult,
    load_cifar_features,
    load_mnist,
    peak_memory,
    run,
    table_encoder,
    timed,
)
from joblib import parallel_config
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score
from sklearn.model_selection import StratifiedKFold, cross_val_predict
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.svm import SVC
from threadpoolctl import threadpool_limits

from memorable import MemorableLogistic, find_label_issues

CIFAR_C = 0.003


def ours(model, X, y):
    table = find_label_issues(model, X, y).sort_values("row")
    listed = table.verdict.isin(["probably wrong", "possibly wrong"]).to_numpy()
    return table.score.to_numpy(), listed, {}, table.probability.to_numpy()


def cleanlab(model, X, y, *, fold_to_a_thread=False):
    folds = StratifiedKFold(5, shuffle=True, random_state=0)
    with (
        parallel_config("threading", n_jobs=-1 if fold_to_a_thread else 1),
        threadpool_limits(1 if fold_to_a_thread else None),
    ):
        p = cross_val_predict(model, X, y, cv=folds, method="predict_proba")
    margin = -get_label_quality_scores(y, p, method="normalized_margin")
    return (
        -get_label_quality_scores(y, p),
        cleanlab_issues(y, p, n_jobs=1),
        {"margin": margin},
        None,
    )


def measure(tool, X, y, clean):
    """One line of figures. The rare classes are those with less than half the mean share."""
    with peak_memory() as peak:
        seconds, (scores, flagged, others, chance) = timed(partial(tool, X, y))
    wrong, counts = y != clean, np.bincount(clean)
    found, rare = (flagged & wrong).sum(), counts[clean] < counts.mean() / 2
    line = {"wrong": wrong.sum(), "found": found, "clean flagged": (flagged & ~wrong).sum()}
    line["of them rare"] = (flagged & ~wrong & rare).sum()
    if wrong.any():
        line["precision"], line["recall"] = found / max(flagged.sum(), 1), found / wrong.sum()
        line["F1"] = 2 * found / (flagged.sum() + wrong.sum())
        for name, each in ({"": scores} | others).items():
            line[f"AP {name}".strip()] = average_precision_score(wrong, each)
    if chance is not None:
        sure = chance > 0.5
        line["expected"] = chance.sum()
        line["most of a class probably"] = pd.Series(sure).groupby(y).mean().max()
        if wrong.any() and sure.any():
            line["probably: precision"], line["recall of it"] = (
                wrong[sure].mean(),
                sure[wrong].mean(),
            )
    return line | {"seconds": seconds, "GB": peak.total}


def compare(title, our_tool, their_tool, problems):
    """Print the mean over ``problems``, each ``(X, y, clean)``."""
    lines = [
        {"tool": name} | measure(tool, *problem)
        for problem in problems
        for name, tool in (("memorable", our_tool), ("cleanlab", their_tool))
    ]
    table = pd.DataFrame(lines).groupby("tool", sort=False).mean()
    print(title, table.round(4).to_string(index_names=False), sep="\n", flush=True)


def flip(clean, share, seed):
    """Give this share of the rows another label, at random."""
    rng, size = np.random.default_rng(seed), clean.max() + 1
    return (clean + (rng.random(len(clean)) < share) * rng.integers(1, size, len(clean))) % size


def _cifar(args, keep, settings):
    X, labels = load_cifar_features(args.data)[0], np.load(args.data / "cifar10n_labels.npz")
    clean = labels["clean_label"].astype(int)
    rows = keep(clean)
    for name, setting in product(args.labels, settings):
        tuned = setting == "tuned"
        params = {"hessian": "classwise", "tol": 1e-3} if tuned else {}
        compare(
            f"{name}, {setting}, {rows.sum():,} rows",
            partial(ours, MemorableLogistic(C=CIFAR_C, device=args.device, **params)),
            partial(cleanlab, LogisticRegression(C=CIFAR_C, max_iter=1000), fold_to_a_thread=tuned),
            [(X[rows], labels[name].astype(int)[rows], clean[rows])],
        )


def cifar(args):
    """The human labels of CIFAR-10N."""
    _cifar(args, lambda clean: clean >= 0, args.settings)


def cifar_imbalanced(args):
    """The same, with the true classes thinned geometrically from 5,000 rows to 250."""
    draws = np.random.default_rng(0).random(50_000)
    _cifar(args, lambda clean: draws < 0.05 ** (clean / 9), ["default"])


def adult_imbalanced(args):
    """10,000 rows of Adult at several shares of high incomes, under a logistic model."""
    X, clean = load_adult(args.data)[:2]

    def problem(share, noise, seed):
        rng, n_rare = np.random.default_rng(seed), round(10_000 * share)
        low, high = (rng.permutation(np.flatnonzero(clean == label)) for label in (0, 1))
        rows = np.r_[high[:n_rare], low[: 10_000 - n_rare]]
        y = flip(clean[rows], 0.05 * (noise == "5% of all rows"), seed)
        if noise == "a tenth of the rare class swapped":
            y[: n_rare // 10], y[-(n_rare // 10) :] = 0, 1
        return X[rows], y, clean[rows]

    noises = "none", "a tenth of the rare class swapped", "5% of all rows"
    for share, noise in product([0.01, 0.05, 0.2, 0.5], noises):
        compare(
            f"share {share:.0%}, wrong labels: {noise}",
            partial(ours, MemorableLogistic(device=args.device)),
            partial(cleanlab, LogisticRegression(solver="newton-cholesky")),
            (problem(share, noise, seed) for seed in args.seeds),
        )


def adult(args):
    """All of Adult's training rows, as they are and with a tenth flipped."""
    X = pd.read_csv(args.data / "tabular/adult_train.csv")
    clean = X.pop("income").str.contains(">").to_numpy(int)
    X = X.astype(dict.fromkeys(X.select_dtypes(exclude="number").columns, "category"))
    models = [(HistGradientBoostingClassifier(random_state=0), X)]
    models += [(LogisticRegression(max_iter=1000), load_adult(args.data)[0])]
    for (model, rows), class_weight, share in product(models, [None, "balanced"], [0, 0.1]):
        model.set_params(class_weight=class_weight)
        seeds = args.seeds if share else [0]
        problems = ((rows, flip(clean, share, seed), clean) for seed in seeds)
        title = f"{type(model).__name__}, class_weight={class_weight}, {share:.0%} flipped"
        compare(title, partial(ours, model), partial(cleanlab, model), problems)


def few_rows(args):
    """Are the chances honest on 60 to 500 rows, with up to a fifth of their labels flipped?"""
    wine = pd.read_csv(args.data / "tabular/wine_quality.csv")
    good, measures = wine.pop("quality").to_numpy() > 5, table_encoder().fit_transform(wine)
    (images, digits), (features, kinds) = (
        load_mnist(args.data)[:2],
        load_cifar_features(args.data)[:2],
    )
    sets = [(measures, good.astype(int)), (features[kinds < 4], kinds[kinds < 4].astype(int))]
    sets += [(images[digits < size], digits[digits < size]) for size in (2, 5)]
    models = [LogisticRegression(max_iter=1000), RandomForestClassifier(50, random_state=0)]
    models += [KNeighborsClassifier(), SVC()]
    rng, tables = np.random.default_rng(args.seeds[0]), []
    for (X, clean), model, n, share in product(sets, models, [60, 150, 500], [0, 0.05, 0.2]):
        rows = rng.choice(len(X), n, replace=False)
        y = flip(clean[rows], share, rng)
        chance = ours(model, X[rows], y)[3]
        tables.append(pd.DataFrame({"share": share, "chance": chance, "wrong": y != clean[rows]}))
    table = pd.concat(tables, ignore_index=True).dropna()
    table["probably"] = table.chance > 0.5
    bands = pd.cut(table.chance, [0, 0.01, 0.1, 0.5, 0.9, 1], include_lowest=True)
    for by in bands, "share":
        print(table.groupby(by)[["chance", "wrong", "probably"]].mean().round(3))
    print(f"Brier score {((table.chance - table.wrong) ** 2).mean():.4f}")


def banking(args):
    """banking77, a tenth flipped, under a text Pipeline."""
    frame = pd.read_csv(args.data / "text/banking77_train.csv")
    X, clean = frame.text, pd.factorize(frame.category, sort=True)[0]
    for C in args.C:
        model = make_pipeline(TfidfVectorizer(), LogisticRegression(C=C, max_iter=1000))
        problems = ((X, flip(clean, 0.1, seed), clean) for seed in args.seeds)
        compare(f"C={C}", partial(ours, model), partial(cleanlab, model), problems)


def text_speed(args):
    """Against the five folds alone, on banking77: its 77 intents, and those merged into 2 and 5."""
    frame = pd.read_csv(args.data / "text/banking77_train.csv")
    X, intents = frame.text, pd.factorize(frame.category, sort=True)[0]
    folds = StratifiedKFold(5, shuffle=True, random_state=0)
    for n_classes, longest, C in [(2, 1, 1), (2, 2, 1), (5, 1, 1), (77, 1, 1), (77, 1, 10)]:
        words = TfidfVectorizer(ngram_range=(1, longest))
        model = make_pipeline(words, LogisticRegression(C=C, max_iter=1000))
        y = flip(clean := intents % n_classes, 0.1, args.seeds[0])
        plain, p = timed(
            partial(cross_val_predict, model, X, y, cv=folds, method="predict_proba"), 3
        )
        seconds, (scores, *_) = timed(partial(ours, model, X, y), 3)
        print(
            f"{n_classes} classes, n-grams to {longest}, C={C}: {seconds / plain:.2f}x the folds' "
            f"{plain:.1f} s; AP {average_precision_score(y != clean, scores):.3f} against "
            f"{average_precision_score(y != clean, -p[np.arange(len(y)), y]):.3f}",
            flush=True,
        )


def mnist_test_errors(args):
    """Where the confirmed errors of the test set rank, under one network fitted on all of MNIST."""
    X, y, X_test, y_test = load_mnist(args.data)
    votes = pd.read_csv(args.data / "mnist_test_label_errors.csv")
    confirmed = votes.test_index[votes.is_error == 1]
    table = find_label_issues(mlp(args, 20), np.r_[X, X_test], np.r_[y, y_test])
    table = table[table.row >= len(X)]
    ranks = 1 + np.flatnonzero(np.isin(table.row - len(X), confirmed))
    print(f"ranks among {len(table):,}: {ranks.tolist()}")
    print(f"probably wrong: {(table.verdict == 'probably wrong').sum()}")


def add_arguments(parser):
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--labels", nargs="+", default=["aggre_label", "worse_label"])
    parser.add_argument("--settings", nargs="+", default=["default", "tuned"])
    parser.add_argument("--C", type=float, nargs="+", default=[1, 10])


if __name__ == "__main__":
    cases = [cifar, cifar_imbalanced, adult_imbalanced, adult, few_rows, banking, text_speed]
    run([*cases, mnist_test_errors], __doc__, add_arguments)
