"""The audit, beside cleanlab's Datalab, on public data with planted faults."""

import io
import re
from contextlib import redirect_stdout
from functools import partial
from itertools import product
from types import SimpleNamespace

import numpy as np
import pandas as pd
from bench_labels import CIFAR_C, flip
from cleanlab import Datalab
from common import load_cifar_features, peak_memory, run, table_encoder, timed
from scipy import sparse
from sklearn import datasets
from sklearn.base import clone, is_classifier
from sklearn.ensemble import (
    HistGradientBoostingClassifier,
    HistGradientBoostingRegressor,
    RandomForestClassifier,
)
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import get_scorer
from sklearn.model_selection import StratifiedKFold, cross_val_predict, train_test_split
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.utils import _safe_indexing

from memorable import audit

# The shares of the rows that get each fault. Half of the duplicates and leaks are exact.
FLIPPED, REPEATED, STRANGE, LEAKED = 0.1, 0.02, 0.005, 0.02


def _jittered(X, rows, rng):
    """Near copies: a text gains a word, and numbers move a little, in units of their spread."""
    part = _safe_indexing(X, rows).copy()
    if isinstance(X, pd.Series):
        return part + rng.choice([" please", " thanks", " now", " again"], len(part))
    if isinstance(X, np.ndarray):
        return part + 0.1 * rng.normal(size=part.shape)
    for name in X.select_dtypes("number"):
        part[name] += 0.01 * X[name].std() * rng.normal(size=len(part))
    return part


def _strange(X, rows, rng):
    """Sentences on another subject, features out of order, or two cells 5 to 15 deviations off."""
    part = _safe_indexing(X, rows).copy()
    if isinstance(X, pd.Series):
        names = "iris", "wine", "digits", "diabetes", "breast_cancer", "linnerud"
        prose = " ".join(getattr(datasets, f"load_{name}")().DESCR for name in names)
        words = re.findall(r"[A-Za-z]{2,}", prose)
        starts = rng.choice(len(words) // 12, len(part), replace=False) * 12
        return pd.Series([" ".join(words[at : at + 12]) for at in starts], name=X.name)
    if isinstance(X, np.ndarray):
        return rng.permuted(part, axis=1)
    for row in range(len(part)):
        for name in rng.choice(X.select_dtypes("number").columns, 2, replace=False):
            part.iloc[row, X.columns.get_loc(name)] += rng.uniform(5, 15) * X[name].std()
    return part


def _join(*parts):
    return np.concatenate(parts) if isinstance(parts[0], np.ndarray) else pd.concat(parts)


def _copies(X, share, count, rng):
    rows = rng.choice(len(X), round(share * count), replace=False)
    exact, near = np.array_split(rows, 2)
    return rows, _join(_safe_indexing(X, exact), _jittered(X, near, rng))


def _hashes(X):
    return pd.util.hash_pandas_object(pd.DataFrame(X), index=False)


def plant(X, y, clean, X_test, rng):
    """The faulty data, and the truth. Exact copies that the data already has count as true."""
    repeated, copies = _copies(X, REPEATED, len(X), rng)
    leaks = _copies(X, LEAKED, len(X_test), rng)[1]
    odd = rng.choice(len(X), round(STRANGE * len(X)), replace=False)
    source, n = np.r_[np.arange(len(X)), repeated, odd], len(X)
    X, X_test = _join(X, copies, _strange(X, odd, rng)), _join(leaks, X_test)
    X = X if isinstance(X, np.ndarray) else X.reset_index(drop=True)
    rows = np.arange(len(X))
    outlier = rows >= n + len(repeated)
    truth = {
        "label": (y != clean)[source],
        "duplicate": (np.isin(source, repeated) & ~outlier) | _hashes(X).duplicated(False).values,
        "outlier": outlier,
        "leak": (np.arange(len(X_test)) < len(leaks)) | _hashes(X_test).isin(_hashes(X)).values,
    }
    return SimpleNamespace(X=X, y=y[source], X_test=X_test, truth=truth)


def problem(name, args, seed):
    """An encoder or ``None``, a model, and the data with its faults."""
    model = LogisticRegression(max_iter=1000)
    if name == "cifar":
        X, _, X_test, _ = load_cifar_features(args.data)
        labels, rows = np.load(args.data / "cifar10n_labels.npz"), slice(args.cifar_rows)
        y, clean = (labels[key][rows].astype(int) for key in ("aggre_label", "clean_label"))
        data = plant(X[rows], y, clean, X_test[:2000], np.random.default_rng(seed))
        return None, model.set_params(C=CIFAR_C), data
    if name == "banking":
        parts = (args.data / f"text/banking77_{part}.csv" for part in ("train", "test"))
        train, test = map(pd.read_csv, parts)
        X, X_test, clean = train.text, test.text, pd.factorize(train.category, sort=True)[0]
        encoder, model = TfidfVectorizer(), model.set_params(C=10)
    else:
        X, clean = _table(name, args)
        X, X_test, clean, _ = train_test_split(X, clean, test_size=0.2, random_state=seed)
        encoder = table_encoder()
    data = plant(X, flip(clean, FLIPPED, seed), clean, X_test, np.random.default_rng([1, seed]))
    return encoder, model, data


def _table(name, args):
    file = {"adult": "adult_train", "wine": "wine_quality", "housing": "california_housing"}[name]
    X = pd.read_csv(args.data / f"tabular/{file}.csv")
    if name == "adult":
        y = X.pop("income").str.contains(">").to_numpy(int)
    elif name == "wine":  # up to 5, 6, and 7 or more
        y = X.pop("quality").clip(5, 7).to_numpy() - 5
    else:
        y = X.pop("median_house_value").to_numpy() / 1e5
    return X.astype(dict.fromkeys(X.select_dtypes("number"), float)), y


def _features(encoder, X):
    features = X if encoder is None else clone(encoder).fit_transform(X)
    return features.toarray() if sparse.issparse(features) else features


def datalab(encoder, model, data):
    """Its default checks, from five folds of the model and the features that the model sees."""
    folds = StratifiedKFold(5, shuffle=True, random_state=0)
    pipeline = make_pipeline(encoder, model)
    p = cross_val_predict(pipeline, data.X, data.y, cv=folds, method="predict_proba")
    lab = Datalab({"y": data.y}, label_name="y", verbosity=0)
    with redirect_stdout(io.StringIO()):
        lab.find_issues(pred_probs=p, features=_features(encoder, data.X))
    kinds = {"label": "label", "duplicate": "near_duplicate", "outlier": "outlier"}
    return {kind: lab.issues[f"is_{name}_issue"].to_numpy() for kind, name in kinds.items()}


def datalab_leaks(encoder, data):
    """It has no such check, so this looks for near duplicates across both sets. It is not timed."""
    features, n = _features(encoder, _join(data.X, data.X_test)), len(data.y)
    lab = Datalab({"row": np.arange(len(features))}, verbosity=0)
    with redirect_stdout(io.StringIO()):
        lab.find_issues(features=features, issue_types={"near_duplicate": {}})
    sets = lab.get_issues("near_duplicate").near_duplicate_sets[n:]
    return np.array([(np.asarray(each) < n).any() for each in sets])


def flags(report, n_test):
    rows = report.rows
    return {
        "label": rows.probability.to_numpy() > 0.5,
        "duplicate": (rows.duplicate_of >= 0).values | np.isin(range(len(rows)), rows.duplicate_of),
        "outlier": rows.outlier.to_numpy(),
        "leak": np.isin(range(n_test), report.leaks.test_row),
    }


def _quality(flagged, true):
    found = (flagged & true).sum()
    return f"{found / max(flagged.sum(), 1):.3f} / {found / true.sum():.3f}"


def against_datalab(args):
    """Precision / recall of each kind of finding, and the time."""
    for name, seed in product(args.sets, args.seeds):
        encoder, model, data = problem(name, args, seed)
        job = partial(audit, make_pipeline(encoder, model), data.X, data.y, X_test=data.X_test)
        seconds, report = timed(job)
        their_seconds, theirs = timed(partial(datalab, encoder, model, data))
        ours, theirs["leak"] = flags(report, len(data.X_test)), datalab_leaks(encoder, data)
        print(f"{name}, {len(data.y):,} rows: {seconds:.1f} s against {their_seconds:.1f} s")
        for kind, true in data.truth.items():
            print(f"  {kind}: {_quality(ours[kind], true)} against {_quality(theirs[kind], true)}")
        top = report.rows.probability.rank(ascending=False).to_numpy() <= theirs["label"].sum()
        print(f"  label, as many rows as Datalab: {_quality(top, data.truth['label'])}", flush=True)


def recommendation(args):
    """What following the advice does on rows with true labels, which the audit never saw."""
    classifiers = [LogisticRegression(max_iter=1000), KNeighborsClassifier()]
    classifiers += [HistGradientBoostingClassifier(max_iter=50), RandomForestClassifier(30)]
    cases = [*product(["adult", "wine", "digits"], classifiers)]
    cases += product(["housing"], [Ridge(), HistGradientBoostingRegressor(max_iter=50)])
    lines = []
    for (name, model), share, seed in product(cases, [0, 0.2], args.seeds):
        X, y = datasets.load_digits(return_X_y=True) if name == "digits" else _table(name, args)
        fresh = np.flatnonzero(~_hashes(X).duplicated())
        train, test = train_test_split(
            fresh, train_size=min(3000, len(fresh) // 2), random_state=seed
        )
        X, X_test, y, y_test = (_safe_indexing(a, b) for a in (X, y) for b in (train, test))
        if is_classifier(model):
            y = flip(y, share, seed)
        else:
            rng = np.random.default_rng(seed)
            y = y + (rng.random(len(y)) < share) * rng.normal(0, 10, len(y))
        model = clone(model).set_params(
            **{"random_state": seed} if hasattr(model, "random_state") else {}
        )
        pipeline = make_pipeline(None if name == "digits" else table_encoder(), model)
        X, X_test = (X / 16, X_test / 16) if name == "digits" else (X, X_test)
        report = audit(pipeline, X, y)
        line = {"data": name, "model": type(model).__name__, "wrong": share, "action": "nothing"}
        for best in report.curve[report.curve.recommended].itertuples():
            before, after = (
                get_scorer(report.scoring)(clone(pipeline).fit(*rows), X_test, y_test)
                for rows in ((X, y), (X[report.keep], report.labels[report.keep]))
            )
            line |= {"action": best.action, "stated": best.gain, "error": best.standard_error}
            line["fresh"] = after - before
        lines.append(line)
    table = pd.DataFrame(lines)
    print(table.round(4).to_string())
    print(f"lowered by more than the stated error: {(table.fresh < -table.error).sum()}")


def scale(args):
    """Ten times the rows: Adult's, drawn with replacement and with noise in every number."""
    X, clean = _table("adult", args)
    model, rng = make_pipeline(table_encoder(), LogisticRegression()), np.random.default_rng(0)
    for n_rows in (10_000, 100_000):
        rows = rng.integers(len(X), size=n_rows)
        part = X.iloc[rows].reset_index(drop=True)
        for name in X.select_dtypes("number"):
            part[name] += 0.3 * X[name].std() * rng.normal(size=n_rows)
        with peak_memory() as peak:
            seconds, _ = timed(partial(audit, model, part, flip(clean[rows], FLIPPED, 0)))
        print(f"{n_rows:,} rows: {seconds:.1f} s, {peak.total:.2f} GB", flush=True)


def add_arguments(parser):
    parser.add_argument("--sets", nargs="+", default=["adult", "wine", "banking", "cifar"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[1])
    parser.add_argument("--cifar-rows", type=int, default=20_000)


if __name__ == "__main__":
    run([against_datalab, recommendation, scale], __doc__, add_arguments)
