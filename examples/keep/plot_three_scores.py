"""
Which rows does each score pick out?
====================================

Every model gives each training row a residual, a leverage and a lambda. Here they are for the four
families on toy data; a larger marker is a higher score.
"""

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import make_moons
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures

from memorable import MemorableGP, MemorableLogistic, MemorableNet, MemorableRidge
from memorable.plotting import MemoryMapDisplay

# %%
# Three classifiers
# -----------------
# One label, at the far left, is wrong. The **residual** picks out the rows that the model gets
# wrong. **Lambda** follows the decision boundary, whatever the labels are. **Leverage** is high
# where the boundary runs through few rows, so that each of them has a large say.

X, y = make_moons(120, noise=0.2, random_state=0)
y[np.argmin(X[:, 0])] = 1
models = {
    "logistic": MemorableLogistic(),
    "Gaussian process": MemorableGP(length_scale=0.8, learn_hyperparameters=False),
    "network": MemorableNet(prior_precision=0.3, random_state=0),
}
criteria = ["residual", "leverage", "lambda"]

_, axes = plt.subplots(3, 3, figsize=(10, 8), sharex=True, sharey=True, layout="constrained")
for line, (name, model) in zip(axes, models.items(), strict=True):
    model.fit(X, y)
    for ax, criterion in zip(line, criteria, strict=True):
        MemoryMapDisplay.from_estimator(
            model, criterion=criterion, grid_resolution=60, ax=ax, legend=False
        )
        ax.set(title=f"{name}: {criterion}", xlabel="", ylabel="")

# %%
# Ridge regression
# ----------------
# The residual finds the one bad target, and leverage the ends of the data. A squared loss has the
# same curvature everywhere, so lambda ranks nothing, and asking for it gives a warning.

rng = np.random.default_rng(0)
x = rng.normal(size=(60, 1))
target = np.sin(x[:, 0]) + 0.15 * rng.normal(size=60)
target[0] += 1.2
ridge = make_pipeline(PolynomialFeatures(3), MemorableRidge(alpha=0.1)).fit(x, target)

_, axes = plt.subplots(1, 2, figsize=(9, 3.5), sharey=True, layout="constrained")
for ax, criterion in zip(axes, criteria[:2], strict=True):
    MemoryMapDisplay.from_estimator(ridge, x, criterion=criterion, ax=ax)
print("The values of lambda:", np.unique(ridge[-1].lambda_))
plt.show()
