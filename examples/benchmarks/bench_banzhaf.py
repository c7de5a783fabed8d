"""Banzhaf values of 500 digits for test accuracy, against pyDVL's maximum sample reuse.

pyDVL pins its own NumPy, so it runs in another environment: give that one's ``--peer-python``.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression


def rows():
    X, y = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(y))
    return X[order[:500]] / 16, y[order[:500]], X[order[500:1000]] / 16, y[order[500:1000]]


def peer(n_subsets, path):
    """In the peer's environment: store its values, and last its seconds."""
    from pydvl.valuation import Dataset, MaxUpdates, ModelUtility, MSRBanzhafValuation
    from pydvl.valuation.scorers import SupervisedScorer

    X, y, X_test, y_test = rows()
    scorer = SupervisedScorer("accuracy", Dataset(X_test, y_test), default=0.0)
    utility = ModelUtility(LogisticRegression(max_iter=1000), scorer)
    valuation = MSRBanzhafValuation(utility, MaxUpdates(n_subsets), seed=0, progress=False)
    start = time.perf_counter()
    result = valuation.fit(Dataset(X, y)).result
    np.save(path, np.r_[result.values[np.argsort(result.indices)], time.perf_counter() - start])


def values(n_subsets, **settings):
    from memorable import LocalDatamodel

    X, y, X_test, y_test = rows()
    model = LogisticRegression(max_iter=1000)
    options = {"n_validation": 0, "verbose": False, "random_state": 0, "scoring": "accuracy"}
    datamodel = LocalDatamodel(model, n_subsets=n_subsets, **options | settings)
    return datamodel.fit(X, y, X_query=X_test, y_query=y_test)


def banzhaf(args):
    from common import timed
    from joblib import Memory

    # The reference has no guide, so that it owes nothing to the method that is judged.
    long = Memory(args.cache, verbose=0).cache(values)
    reference = long(args.reference, weight_estimator="regression", random_state=1)
    truth = reference.weights_[0]
    own = np.linalg.norm(reference.weights_se_) / np.linalg.norm(truth)
    print(f"the reference's own error: {own:.2f}")

    def report(name, found, seconds):
        error = np.linalg.norm(found - truth) / np.linalg.norm(truth)
        correlation = np.corrcoef(found, truth)[0, 1]
        print(
            f"{name}: {seconds:.2f} s, error {error:.2f}, correlation {correlation:.3f}", flush=True
        )

    for n_subsets in (16, 64, 256, 2048):
        seconds, model = timed(lambda count=n_subsets: values(count), 3)
        report(f"ours, {n_subsets} subsets, {model.engine_}", model.weights_[0], seconds)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "peer.npy"
        subprocess.run(
            [args.peer_python, __file__, "peer", str(args.peer_subsets), path], check=True
        )
        *found, seconds = np.load(path)
    report(f"pyDVL, {args.peer_subsets} updates", np.array(found), seconds)


def add_arguments(parser):
    parser.add_argument("--peer-python", default=sys.executable)
    parser.add_argument("--peer-subsets", type=int, default=500)
    parser.add_argument("--reference", type=int, default=30_000)
    parser.add_argument("--cache", help="a folder that keeps the reference")


if __name__ == "__main__" and sys.argv[1:2] == ["peer"]:
    peer(int(sys.argv[2]), sys.argv[3])
elif __name__ == "__main__":
    from common import run

    run([banzhaf], __doc__, add_arguments)
