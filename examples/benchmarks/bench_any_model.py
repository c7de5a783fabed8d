"""Models with no formula: effects from 16 refits, against refits on fresh halves."""

import time
import warnings

import numpy as np
import pandas as pd
from bench_datamodel import lds
from common import load_adult, load_california, peak_memory, run, timed
from joblib import Memory
from scipy.special import logsumexp
from sklearn import ensemble, linear_model, naive_bayes, neighbors, neural_network, svm
from sklearn.base import clone, is_classifier
from sklearn.datasets import load_digits
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.preprocessing import scale

from memorable import LocalDatamodel, from_fitted
from memorable.datamodel.guides.surrogate import SurrogateKernels

warnings.simplefilter("ignore")

NET = {"hidden_layer_sizes": (32,), "solver": "lbfgs"}
MEMBERS = linear_model.Ridge(), svm.SVR(), neighbors.KNeighborsRegressor()
REGRESSORS = {
    "Lasso": linear_model.Lasso(0.02),
    "SVR": svm.SVR(),
    "10 neighbours": neighbors.KNeighborsRegressor(10),
    "MLP": neural_network.MLPRegressor(**NET, alpha=1, max_iter=100),
    "stacking": ensemble.StackingRegressor([(type(x).__name__, x) for x in MEMBERS]),
    "boosting, absolute error": ensemble.HistGradientBoostingRegressor(
        loss="absolute_error", max_iter=40, max_leaf_nodes=10
    ),
}
CLASSIFIERS = {
    "L1 logistic": linear_model.LogisticRegression(l1_ratio=1, solver="liblinear"),
    "SVC": svm.SVC(),
    "15 neighbours": neighbors.KNeighborsClassifier(15),
    "MLP": neural_network.MLPClassifier(**NET, alpha=5, max_iter=60),
    "Bernoulli naive Bayes": naive_bayes.BernoulliNB(),
    "AdaBoost": ensemble.AdaBoostClassifier(),
}


def table(args, name):
    """Numeric columns and a target are standardised."""
    if name == "adult":
        return load_adult(args.data)[:2]
    if name == "california":
        X, y = load_california(args.data)[:2]
        return X, scale(y)
    if name == "digits":
        return load_digits(return_X_y=True)
    if name == "banking77":
        frame = (
            pd.read_csv(args.data / "text/banking77_train.csv")
            .groupby("category")
            .sample(20, random_state=0)
        )
        return TfidfVectorizer().fit_transform(frame.text), pd.factorize(frame.category)[0]
    frame = pd.read_csv(args.data / "tabular/wine_quality.csv").drop_duplicates()
    quality = frame.pop("quality").to_numpy(float)
    X = scale(pd.get_dummies(frame).astype(float))
    return X, scale(quality) if name == "wine" else (quality > 5).astype(int)


def split(X, y, n_rows=1000, n_queries=100):
    order = np.random.default_rng(0).permutation(len(y))
    rows, queries = order[:n_rows], order[-n_queries:]
    return {"X": X[rows], "y": y[rows], "X_query": X[queries], "y_query": y[queries]}


def outputs(model, X, y):
    """Predictions, or margins. A probability of 0 counts as 0.001."""
    if not is_classifier(model):
        return model.predict(X)
    if hasattr(model, "predict_proba"):
        p = model.predict_proba(X)
        logits = np.log(np.where(p > 0, p, 1e-3))
    elif (logits := model.decision_function(X)).ndim == 1:
        logits = np.c_[0 * logits, logits]
    own = model.classes_ == y[:, None]
    return logits[own] - logsumexp(np.where(own, -np.inf, logits), axis=1)


def retrained(model, data):
    """Fifty fresh halves, the outputs of one plain refit on each, and the seconds of 16 refits."""
    masks, results = np.random.default_rng(1).random((50, len(data["y"]))) < 0.5, []
    start = time.perf_counter()
    for seed, mask in enumerate(masks):
        refit = clone(model)
        refit.set_params(**{"random_state": seed} if "random_state" in refit.get_params() else {})
        refit.fit(data["X"][mask], data["y"][mask])
        results.append(outputs(refit, data["X_query"], data["y_query"]))
    return masks, np.array(results), (time.perf_counter() - start) * 16 / 50


def with_guide_time(datamodel, data):
    """The fitted datamodel, and the seconds in which its guide and its weights were computed."""
    plain, seconds = SurrogateKernels.estimate, []

    def estimate(*arguments):
        took, result = timed(lambda: plain(*arguments))
        seconds.append(took)
        return result

    SurrogateKernels.estimate = estimate
    try:
        return datamodel.fit(**data), sum(seconds)
    finally:
        SurrogateKernels.estimate = plain


def compare(args, dataset, models, n_rows=1000):
    data, found = split(*table(args, dataset), n_rows), []
    for name, model in models.items():
        masks, truth, refits = Memory(args.cache, verbose=0).cache(retrained)(model, data)
        settings = {"n_subsets": 16, "n_validation": 0, "random_state": 0, "verbose": False}
        guided, seconds = with_guide_time(LocalDatamodel(model, **settings), data)
        ours = from_fitted(guided.estimator_, data["X"], data["y"], random_state=0)
        effects = ours.influence(data["X_query"], data["y_query"])
        found.append(lds(guided.predict_subset(masks), truth))
        print(
            f"{dataset}, {name}: LDS {found[-1]:.3f}; "
            f"from_fitted {lds(masks @ effects.T, truth):.3f} "
            f"(fidelity_ {ours.fidelity_:.2f}); guide {seconds:.1f} s, 16 refits {refits:.1f} s",
            flush=True,
        )
    return found


def twelve(args):
    """California housing and Adult."""
    found = compare(args, "california", REGRESSORS) + compare(args, "adult", CLASSIFIERS)
    print(f"mean LDS {np.mean(found):.3f}")


def wine(args):
    """The same models on wine quality, as a target and as good or bad."""
    found = compare(args, "wine", REGRESSORS) + compare(args, "good wine", CLASSIFIERS)
    print(f"mean LDS {np.mean(found):.3f}")


def classes(args):
    """An SVC on ten classes, and on 77."""
    compare(args, "digits", {"SVC": svm.SVC()})
    compare(args, "banking77", {"SVC": svm.SVC()}, 1440)


def error_bars(args):
    """The share of a long unguided run's weights that the 95% intervals from 16 subsets hold."""
    cases = [("california", REGRESSORS[x]) for x in ("Lasso", "SVR", "10 neighbours")]
    for dataset, model in [*cases, ("adult", CLASSIFIERS["SVC"])]:
        data = split(*table(args, dataset), 200, 30)
        settings = {"n_validation": 0, "self_influence": False, "random_state": 0, "verbose": False}
        short = LocalDatamodel(model, n_subsets=16, **settings).fit(**data)
        settings |= {"n_subsets": 3000, "weight_estimator": "regression", "random_state": 1}
        long = LocalDatamodel(model, **settings).fit(**data)
        z = (short.weights_ - long.weights_) / np.hypot(short.weights_se_, long.weights_se_)
        ratio = np.sqrt(np.mean(long.weights_se_**2) / np.mean(short.weights_se_**2))
        print(
            f"{type(model).__name__}: {np.mean(abs(z) < 1.96):.1%}; the long run's own errors are "
            f"{ratio:.2f} of these",
            flush=True,
        )


def size(args):
    """1,000 queries, and rows that are drawn from California housing and jittered."""
    X, y = table(args, "california")
    rng = np.random.default_rng(0)
    for n_rows in (10_000, 100_000):
        rows = rng.integers(len(y), size=n_rows + 1000)
        data = split(X[rows] + rng.normal(0, 0.1, X[rows].shape), y[rows], n_rows, 1000)
        model = linear_model.HuberRegressor()
        with peak_memory() as memory:
            datamodel = LocalDatamodel(model, n_subsets=16, random_state=0, verbose=False)
            seconds, fidelity = with_guide_time(datamodel, data)[1], datamodel.fidelity_
            del datamodel
        print(f"{n_rows:,} rows: guide {seconds:.1f} s, {memory.total:.2f} GB, LDS {fidelity:.2f}")


def add_arguments(parser):
    parser.add_argument("--cache", help="a folder that keeps the refits that are the truth")


if __name__ == "__main__":
    run([twelve, wine, classes, error_bars, size], __doc__, add_arguments)
