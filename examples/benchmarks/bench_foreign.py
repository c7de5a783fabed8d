"""Datamodels and influence for other libraries' models, against their refits on fresh halves."""

import warnings

import numpy as np
import pandas as pd
from bench_datamodel import digits, lds
from common import run, timed
from joblib import Memory
from lightgbm import LGBMClassifier, LGBMRegressor
from sklearn import ensemble
from sklearn.base import clone, is_classifier
from sklearn.linear_model import LogisticRegression
from xgboost import XGBClassifier, XGBRegressor

from memorable import LocalDatamodel, from_fitted

warnings.filterwarnings("ignore", "Additivity is poor")

TREES = {
    "hist": (ensemble.HistGradientBoostingClassifier(), ensemble.HistGradientBoostingRegressor()),
    "boosting": (ensemble.GradientBoostingClassifier(), ensemble.GradientBoostingRegressor()),
    "forest": (ensemble.RandomForestClassifier(), ensemble.RandomForestRegressor()),
    "lightgbm": (LGBMClassifier(verbose=-1, n_jobs=1), LGBMRegressor(verbose=-1, n_jobs=1)),
    "xgboost": (XGBClassifier(n_jobs=1), XGBRegressor(n_jobs=1)),
}


def table(args, name, n_rows=2000):
    """Arguments for ``fit``: random rows and 500 queries. Categories become their codes."""
    if name == "adult":
        frame = pd.read_csv(args.data / "tabular/adult_train.csv")
        y = frame.pop("income").str.contains(">").to_numpy(int)
    else:
        frame = pd.read_csv(args.data / "tabular/california_housing.csv")
        y = frame.pop("median_house_value").to_numpy(float) / 1e5
    for column in frame.select_dtypes(exclude="number"):
        frame[column] = frame[column].astype("category").cat.codes
    X, order = frame.fillna(-1).to_numpy(float), np.random.default_rng(0).permutation(len(y))
    rows, queries = order[:n_rows], order[-500:]
    return {"X": X[rows], "y": y[rows], "X_query": X[queries], "y_query": y[queries]}


def outputs(model, X, y):
    """Predictions, or margins. A forest's probability of 0 counts as 0.001."""
    if not is_classifier(model):
        return model.predict(X)
    p, own = model.predict_proba(X), np.eye(len(model.classes_), dtype=bool)[y]
    floor = 1e-3 if isinstance(model, ensemble.RandomForestClassifier) else 1e-30
    return np.log(p[own].clip(floor)) - np.log(np.where(own, 0, p).sum(1).clip(floor))


def retrained(model, data, n_halves):
    """Fresh halves of the candidates, and the outputs of one plain refit on each."""
    candidates = data.get("candidates", np.ones(len(data["y"]), dtype=bool))
    masks, results = np.random.default_rng(1).random((n_halves, candidates.sum())) < 0.5, []
    for seed, mask in enumerate(masks):
        kept = ~candidates
        kept[candidates] = mask
        refit = clone(model).set_params(random_state=seed).fit(data["X"][kept], data["y"][kept])
        results.append(outputs(refit, data["X_query"], data["y_query"]))
    return masks, np.array(results)


def logistic(args):
    """A plain LogisticRegression on digits: 1,000 base rows and 500 candidates."""
    data, model = digits(), LogisticRegression()
    masks, truth = Memory(args.cache, verbose=0).cache(retrained)(model, data, 100)
    for method in ("auto", "regression"):
        datamodel = LocalDatamodel(model, n_subsets=32, weight_estimator=method, random_state=0)
        found = lds(datamodel.fit(**data).predict_subset(masks), truth)
        print(f"{datamodel.weight_estimator_}, {datamodel.engine_}: LDS {found:.3f}")


def trees(args):
    """One fit, and 8 subsets. Every model has its library's defaults."""
    for name in args.models:
        for dataset, model in zip(("adult", "california"), TREES[name], strict=True):
            data = table(args, dataset)
            masks, truth = Memory(args.cache, verbose=0).cache(retrained)(model, data, 50)
            datamodel = LocalDatamodel(model, n_subsets=8, n_validation=0, random_state=0)
            averaged = datamodel.fit(**data).predict_subset(masks)
            one = from_fitted(datamodel.estimator_, data["X"], data["y"])
            single = masks @ one.influence(data["X_query"], data["y_query"]).T
            print(
                f"{name}, {dataset}: LDS {lds(single, truth):.3f} from one fit, "
                f"{lds(averaged, truth):.3f} from 8 subsets",
                flush=True,
            )


def speed(args):
    """8 guided subsets, against a loop of plain refits, and at ten times the rows."""
    # Past 10,000 rows the default would stop early, and so do less than ten times the work.
    hist = ensemble.HistGradientBoostingClassifier(early_stopping=False)
    for model in (hist, TREES["forest"][0]):
        datamodel = LocalDatamodel(model, n_subsets=8, n_validation=0, random_state=0)
        small, large = (table(args, "adult", n_rows) for n_rows in (2000, 20_000))
        plain = timed(lambda: retrained(model, small, 8))[0] / 8  # noqa: B023
        seconds = [timed(lambda: datamodel.fit(**data))[0] for data in (small, large)]  # noqa: B023
        print(
            f"{type(model).__name__}: {seconds[0]:.1f} s, the time of {seconds[0] / plain:.0f} "
            f"refits; {seconds[1]:.1f} s for ten times the rows ({seconds[1] / seconds[0]:.1f}x)",
            flush=True,
        )


def add_arguments(parser):
    parser.add_argument("--models", nargs="+", choices=TREES, default=list(TREES))
    parser.add_argument("--cache", help="a folder that keeps the refits that are the truth")


if __name__ == "__main__":
    run([logistic, trees, speed], __doc__, add_arguments)
