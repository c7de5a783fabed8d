"""
How few rows can I keep?
========================

:class:`~memorable.MemorableSampler` keeps the rows that a model leans on. Take the top ones to
prune a little, use coverage to keep very few, or draw a weighted sample, a coreset, to stand in for
all of the data.
"""

import matplotlib.pyplot as plt
import numpy as np
from imblearn.pipeline import make_pipeline
from sklearn.datasets import load_digits
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import Ridge
from sklearn.model_selection import cross_val_score, train_test_split
from sklearn.svm import SVC

from memorable import MemorableLogistic, MemorableRidge, MemorableSampler

# %%
# Pruning
# -------
# A quick linear model picks the rows, and another model learns from them. A ``FrozenEstimator``
# lets one fit serve every size. The rows of highest leverage are the odd ones, and a few of them
# teach less than random rows do. Coverage picks a varied set of typical rows, and does best there.

X, y = load_digits(return_X_y=True)
X_train, X_test, y_train, y_test = train_test_split(X / 16, y, test_size=0.4, random_state=0)
scorer = FrozenEstimator(MemorableLogistic().fit(X_train, y_train))


def accuracy(rows):
    return SVC(C=10).fit(X_train[rows], y_train[rows]).score(X_test, y_test)


def select(criterion):
    samplers = [MemorableSampler(scorer, k, criterion=criterion, per_class=True) for k in shares]
    return [sampler.fit(X_train, y_train).sample_indices_ for sampler in samplers]


shares, rng = np.array([0.02, 0.05, 0.1, 0.2, 0.3, 0.5, 1.0]), np.random.default_rng(0)
kept, covering = select("leverage"), select("coverage")
orders = [rng.permutation(len(X_train)) for _ in range(5)]
at_random = [np.mean([accuracy(order[: len(rows)]) for order in orders]) for rows in kept]

_, ax = plt.subplots(layout="constrained")
ax.plot(100 * shares, [accuracy(rows) for rows in kept], marker="o", label="highest leverage")
ax.plot(100 * shares, [accuracy(rows) for rows in covering], marker="^", ls="--", label="coverage")
ax.plot(100 * shares, at_random, marker="s", ls=":", color="grey", label="at random")
ax.set(xlabel="training rows kept (%)", ylabel="test accuracy of an SVM", xscale="log")
ax.set_xticks(100 * shares, [f"{100 * share:g}" for share in shares])
ax.legend()

# %%
# In a Pipeline
# -------------
# imbalanced-learn's Pipeline resamples each training fold, and leaves each test fold whole.

pruned = make_pipeline(MemorableSampler(MemorableLogistic(), 0.3, per_class=True), SVC(C=10))
for name, model in {"all rows": SVC(C=10), "30% of them": pruned}.items():
    print(f"{name}: {cross_val_score(model, X_train, y_train, cv=3).mean():.3f}")

# %%
# A coreset
# ---------
# With heavy-tailed features, a few rows decide much of a regression, and a uniform sample misses
# them. A draw by leverage, with its weights, comes closer to the fit on all rows.

X = rng.standard_t(2, size=(5000, 10))
y = X.sum(axis=1) + rng.normal(size=len(X))
full = MemorableRidge().fit(X, y)


def distance(rows, weight):
    return np.mean((Ridge().fit(X[rows], y[rows], weight).predict(X) - full.predict(X)) ** 2)


sizes, results = [50, 100, 200, 400, 800], []
for size in sizes:
    for seed in range(10):
        sampler = MemorableSampler(
            FrozenEstimator(full), size, selection="weighted", random_state=seed
        ).fit(X, y)
        uniform = distance(rng.permutation(len(X))[:size], np.full(size, len(X) / size))
        results.append([distance(sampler.sample_indices_, sampler.sample_weight_), uniform])
by_leverage, uniform = np.median(np.reshape(results, (len(sizes), -1, 2)), axis=1).T

_, ax = plt.subplots(layout="constrained")
ax.loglog(sizes, by_leverage, marker="o", label="drawn by leverage")
ax.loglog(sizes, uniform, marker="s", ls=":", color="grey", label="drawn uniformly")
ax.set(xlabel="rows kept, of 5,000", ylabel="mean squared gap to the full fit")
ax.set_xticks(sizes, sizes)
ax.set_xticks([], minor=True)
ax.legend()
plt.show()
