"""
What does each data source do?
==============================

The rows come from twelve clinics, and one records the target wrongly. Remove each clinic as a
whole: by the formula, and by retraining.
"""

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_diabetes

from memorable import LocalDatamodel, MemorableRidge, metric_influence

X, y = load_diabetes(return_X_y=True)
X, X_test, y, y_test = X[:300], X[300:], y[:300], y[300:]
clinic = np.random.default_rng(0).choice(list("ABCDEFGHIJKL"), 300)
y[clinic == "D"] *= 2
model = MemorableRidge(alpha=0.1).fit(X, y)

# %%
# For ridge regression, leaving out a group is exact and needs no refit.
table = metric_influence(model, X_test=X_test, y_test=y_test, groups=clinic)
print(table.head(3))

# %%
# A datamodel answers for any model and any scorer. It averages each clinic's effect over random
# halves of the clinics, and gives error bars.
values = LocalDatamodel(model, scoring="r2", n_validation=0, random_state=0)
values.fit(X, y, groups=clinic, X_query=X_test, y_query=y_test)

_, (left, right) = plt.subplots(1, 2, figsize=(8, 3.6), sharey=True, layout="constrained")
table = table.sort_values("group")
left.barh(table.group, table.effect)
left.set(xlabel="test loss with the clinic, minus without", ylabel="clinic", title="From one fit")
right.barh(values.groups_, values.weights_[0], xerr=1.96 * values.weights_se_[0])
right.set(xlabel="test R² with the clinic, minus without", title="From retraining")
left.invert_yaxis()
plt.show()
