"""The linear models against scikit-learn and statsmodels.

Our time always includes the fit, the leverage and leave-one-out.
"""

import time
import warnings
from functools import partial

import numpy as np
import statsmodels.api as sm
from common import load_adult, load_cifar_features, load_mnist, peak_memory, run, timed
from scipy import sparse
from scipy.stats import spearmanr
from sklearn.datasets import load_breast_cancer
from sklearn.feature_extraction.text import TfidfTransformer
from sklearn.linear_model import LogisticRegression, LogisticRegressionCV, Ridge, RidgeCV
from sklearn.metrics import log_loss
from sklearn.model_selection import LeaveOneOut, cross_val_predict, train_test_split
from sklearn.preprocessing import StandardScaler

from memorable import MemorableGLM, MemorableLogistic, MemorableRidge, UnreliableScoresWarning

warnings.simplefilter("ignore", UnreliableScoresWarning)
warnings.simplefilter("ignore", FutureWarning)


def ours(model, X, y):
    model.fit(X, y).loo_predict()
    return model


def gaussian_rows(n, d=100):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((n, d))
    return X, X @ rng.standard_normal(d) / d**0.5 * 2 + rng.logistic(size=n)


def compare(contestants, rounds):
    """Time all in turn, ours first, so that a slow spell of the machine falls on each alike."""

    def settled(function):
        time.sleep(0.3)  # idle BLAS threads keep spinning for a while, and would slow the next
        return timed(function)[0]

    times = [[settled(function) for function in contestants.values()] for _ in range(rounds)]
    medians = np.median(times, axis=0)
    for name, seconds in zip(contestants, medians, strict=True):
        print(f"{name}: {seconds:.3f} s, {seconds / medians[0]:.2f}x ours")


def ridge(args):
    X, y = gaussian_rows(100_000)
    design = sm.add_constant(X)
    contestants = {
        "ours": lambda: ours(MemorableRidge(device=args.device), X, y),
        "Ridge": lambda: Ridge(solver="cholesky").fit(X, y),
        "RidgeCV": lambda: RidgeCV().fit(X, y),
        "statsmodels": lambda: sm.OLS(y, design).fit().get_influence().resid_press,
    }
    compare(contestants, 7)


def binary(args):
    X, y = gaussian_rows(100_000)
    model = MemorableLogistic(np.inf, device=args.device)
    against_statsmodels(model, sm.families.Binomial(), X, (y > 0).astype(int))


def poisson(args):
    X, rng = gaussian_rows(100_000)[0], np.random.default_rng(1)
    counts = rng.poisson(np.exp(0.5 + X @ rng.standard_normal(100) / 20))
    against_statsmodels(MemorableGLM(0, device=args.device), sm.families.Poisson(), X, counts)


def against_statsmodels(model, family, X, y):
    design = sm.add_constant(X)

    def peer():
        influence = sm.GLM(y, design, family).fit().get_influence()
        return influence.hat_matrix_diag, influence.d_linpred

    compare({"ours": lambda: ours(model, X, y), "statsmodels": peer}, 3)


def scaling(args):
    X, y = gaussian_rows(1_000_000)
    cases = ((MemorableRidge, y, 5), (MemorableLogistic, y > 0, 1))
    for family, target, repeats in cases:
        for n in (100_000, 1_000_000):
            with peak_memory() as peak:
                fit = partial(ours, family(device=args.device), X[:n], target[:n])
                seconds, _ = timed(fit, repeats)
            print(
                f"{family.__name__}, {n:,} rows: {seconds:.3f} s, "
                f"{peak.extra:.2f} GB beside {X[:n].nbytes / 1e9:.2f} GB of X"
            )


def cifar(args):
    X, y, _, _ = load_cifar_features(args.data)
    model = MemorableLogistic(0.003, hessian="exact", device=args.device)
    peer = LogisticRegression(C=0.003, max_iter=1000)
    folds = partial(cross_val_predict, peer, X, y, cv=5, method="predict_proba")
    compare({"ours": lambda: ours(model, X, y), "cross_val_predict": folds}, 1)
    rough = MemorableLogistic(0.003, hessian="classwise", device=args.device)
    print(f"classwise: {timed(lambda: ours(rough, X, y))[0]:.1f} s; {agreement(rough, model, X)}")


def mnist(args):
    X, y, X_test, y_test = load_mnist(args.data)
    with peak_memory() as peak:
        seconds, model = timed(lambda: ours(MemorableLogistic(device=args.device), X, y))
    print(f"hessian_={model.hessian_}: {seconds:.0f} s, peak {peak.total:.2f} GB")
    print(f"accuracy: {np.mean(model.loo_predict() == y):.4f} left out,", end=" ")
    print(f"{model.score(X_test, y_test):.4f} on the test set")


def refined(args):
    X, y, _, _ = load_adult(args.data)
    X, y = X[:400], y[:400]
    model = MemorableLogistic(1e4, device=args.device).fit(X, y)
    peer = LogisticRegression(C=1e4, solver="newton-cholesky", tol=1e-10, max_iter=1000)
    logits = {
        "one step": lambda: model.loo_predict("decision_function"),
        "refined": lambda: model.loo_predict("decision_function", refine=True),
        "refits": lambda: cross_val_predict(
            peer, X, y, cv=LeaveOneOut(), method="decision_function"
        ),
    }
    print(f"{model.loo_unreliable_.sum()} rows flagged")
    for name, function in logits.items():
        seconds, logit = timed(function)
        print(
            f"{name}: log-loss {np.logaddexp(0, (1 - 2 * y) * logit).mean():.4f}, {seconds:.2f} s"
        )


def tuning(args):
    X, X_test, y, y_test = train_test_split(*load_breast_cancer(return_X_y=True), random_state=0)
    scaler, grid = StandardScaler().fit(X), np.logspace(-4, 4, 10)
    cancer = scaler.transform(X), y, scaler.transform(X_test), y_test
    for name, data, repeats in (("breast cancer", cancer, 5), ("Adult", load_adult(args.data), 1)):
        for model in (
            MemorableLogistic("loo", Cs=grid, device=args.device),
            LogisticRegressionCV(Cs=grid, scoring="neg_log_loss", max_iter=1000),
        ):
            seconds, _ = timed(partial(model.fit, *data[:2]), repeats)
            loss = log_loss(data[3], model.predict_proba(data[2]))
            print(
                f"{name}, {type(model).__name__}: {seconds:.3f} s, "
                f"C = {np.ravel(model.C_)[0]:.3g}, held-out log-loss {loss:.4f}"
            )


def topic_corpus(n, d, n_classes, length=100):
    """TF-IDF rows of random documents: Zipf word counts, tilted by a topic within each class."""
    rng = np.random.default_rng(0)
    y, topic = rng.integers(n_classes, size=n), rng.integers(3, size=n)
    tilt = 0.5 * rng.normal(size=(n_classes, 1, d)) + 0.5 * rng.normal(size=(n_classes, 3, d))
    rates = np.exp(tilt) / np.arange(5, d + 5)
    cumulative = np.cumsum(rates / rates.sum(-1, keepdims=True), -1)
    words = [
        cumulative[pair].searchsorted(rng.random(length)) for pair in zip(y, topic, strict=True)
    ]
    positions = np.repeat(np.arange(n), length), np.ravel(words)
    counts = sparse.csr_matrix((np.ones(n * length), positions), shape=(n, d))
    return TfidfTransformer().fit_transform(counts), y


def agreement(rough, exact, X):
    def shifts(model):
        shift = model.decision_function(X) - model.loo_predict("latent")
        return shift - shift.mean(1, keepdims=True)

    error = np.linalg.norm(shifts(rough) - shifts(exact)) / np.linalg.norm(shifts(exact))
    rank = spearmanr(rough.leverage_, exact.leverage_)[0]
    return f"leverage rank correlation {rank:.3f}, leave-one-out shifts off by {error:.0%}"


def text(args):
    X, y = topic_corpus(10_000, 20_000, 20)
    with peak_memory() as peak:
        seconds, model = timed(lambda: ours(MemorableLogistic(device=args.device), X, y))
    print(f"10,000 x 20,000 x 20: hessian_={model.hessian_}, {seconds:.1f} s, {peak.extra:.2f} GB")


def approximations(args):
    images, digits, _, _ = load_mnist(args.data)
    pooled = images[:3000].reshape(-1, 14, 2, 14, 2).mean((2, 4)).reshape(3000, -1)
    for name, data in (("text", topic_corpus(500, 1000, 5)), ("pixels", (pooled, digits[:3000]))):
        for C in (1, 100):
            exact = MemorableLogistic(C, hessian="exact", device=args.device).fit(*data)
            for form in ("classwise", "diag"):
                rough = MemorableLogistic(C, hessian=form, max_iter=20_000, device=args.device)
                print(f"{name}, C = {C}, {form}: {agreement(rough.fit(*data), exact, data[0])}")


if __name__ == "__main__":
    cases = [ridge, binary, poisson, scaling, cifar, mnist, refined, tuning, text, approximations]
    run(cases, __doc__)
