"""
Which rows hurt my validation score?
====================================

Rank the training rows by their effect on a validation loss, drop the worst, and judge the result on
test rows that the ranking never saw.
"""

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_digits
from sklearn.metrics import log_loss

from memorable import MemorableLogistic, metric_influence

X, y = load_digits(return_X_y=True)
rng = np.random.default_rng(0)
train, valid, test = np.split(rng.permutation(len(y)), [1000, 1400])
X, labels = X / 16, y[train]
labels[:100] = (labels[:100] + rng.integers(1, 10, 100)) % 10
model = MemorableLogistic().fit(X[train], labels)

# %%
# An effect is the loss with a row minus the loss without it, so harmful rows are positive.
table = metric_influence(model, X_test=X[valid], y_test=y[valid])
print(table.head())
print(f"{np.sum(table.row[:100] < 100)} of the 100 most harmful rows have a wrong label.")

# %%
# Each point is a real refit. Once the harmful rows are gone, dropping more gains nothing.
counts = np.arange(0, 301, 25)
orders = {"most harmful first": table.row.to_numpy(), "at random": rng.permutation(1000)}
_, ax = plt.subplots(figsize=(6, 3.6), layout="constrained")
for name, order in orders.items():
    refits = (
        model.predict_without(X[test], order[:k], "predict_proba", refine=True) for k in counts
    )
    ax.plot(counts, [log_loss(y[test], each) for each in refits], "o-", label=name)
ax.axvline(100, color="0.6", linestyle=":", label="the number of wrong labels")
ax.set(xlabel="training rows dropped", ylabel="test log-loss")
ax.legend()
plt.show()
