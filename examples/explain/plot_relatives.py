"""
How do the scores relate to what I know?
========================================

Cook's distance, an SVM's support vectors and a sparse GP's inducing points are three older answers
to the question of which rows matter.
"""

import warnings

import matplotlib.pyplot as plt
import numpy as np
from sklearn.base import clone
from sklearn.datasets import load_diabetes, make_blobs
from sklearn.svm import SVC

from memorable import MemorableGP, MemorableLogistic, MemorableRidge, UnreliableScoresWarning
from memorable.plotting import MemoryMapDisplay, ResidualLeverageDisplay

# %%
# Cook's distance joins residual and leverage
# -------------------------------------------
# In least squares it is :math:`e^2 h / (p \hat\sigma^2 (1 - h)^2)`, for a residual :math:`e`, a
# leverage :math:`h` and :math:`p` parameters. ``diagnostics()`` has it for every family.

X, y = load_diabetes(return_X_y=True)
model = MemorableRidge(alpha=0).fit(X, y)
n, p = len(X), X.shape[1] + 1
noise = np.sum(model.residuals_**2) / (n - p)


def cook(e, h):
    return e**2 * h / (p * noise * (1 - h) ** 2)


gap = cook(model.residuals_, model.leverage_) - model.diagnostics().cooks_distance
print(f"Largest gap to the textbook formula: {abs(gap).max():.0e}")

ax = ResidualLeverageDisplay.from_estimator(model).ax_
h, e = np.meshgrid(np.linspace(0, 0.135, 100), np.linspace(0, 165, 100))
ax.clabel(ax.contour(h, e, cook(e, h), [0.002, 0.01, 0.03], colors="black", linewidths=0.7))
ax.set_title("Lines of equal Cook's distance")

# %%
# Residuals are soft support vectors
# ----------------------------------
# Both models' weights are a sum over the training rows. An SVM gives most rows a coefficient of
# exactly 0; logistic regression gives each its residual, which is small away from the boundary.

X, y = make_blobs(150, centers=[[-1.5, 0], [1.5, 1]], random_state=0)
model, support = MemorableLogistic().fit(X, y), SVC(kernel="linear").fit(X, y).support_
shared = np.intersect1d(support, model.most_memorable(len(support), "residual"))
print(f"Of {len(support)} support vectors, {len(shared)} are among as many largest residuals.")
print("The weights are the residuals' sum:", np.allclose(model.coef_, model.residuals_ @ X))

ax = MemoryMapDisplay.from_estimator(model).ax_
ax.scatter(*X[support].T, s=330, facecolor="none", edgecolor="black", lw=0.8)
ax.set_title("Marker area: residual. Rings: the SVM's support vectors")

# %%
# Leverage says where inducing points belong
# ------------------------------------------
# The leverages of a GP sum to its effective number of parameters, so they say how many inducing
# points it needs, and their running total says where. Points drawn at random crowd where the rows
# do. The top rows by leverage are no answer either, since they leave the crowded middle bare.
# ``n_inducing`` chooses by pivoted Cholesky, which spreads the points without a full fit.

rng = np.random.default_rng(0)
x = np.sort(rng.normal(scale=[0.4] * 240 + [2.5] * 60))[:, None]
y = np.sin(2 * x[:, 0]) + 0.2 * rng.normal(size=len(x))
gp = MemorableGP(likelihood="gaussian", length_scale=0.8, learn_hyperparameters=False).fit(x, y)
total = gp.leverage_.cumsum()
k = round(total[-1])
print(f"Leverage sums to {total[-1]:.1f}.")

choices = {
    "at random": rng.permutation(len(x))[:k],
    "top leverage": gp.most_memorable(k, "leverage"),
    "equal steps of total leverage": np.searchsorted(total, (np.arange(k) + 0.5) * total[-1] / k),
}
grid = np.linspace(x.min(), x.max(), 300)[:, None]
_, axes = plt.subplots(3, figsize=(7, 7), sharex=True, layout="constrained")
for ax, (name, rows) in zip(axes, choices.items(), strict=True):
    with warnings.catch_warnings(action="ignore", category=UnreliableScoresWarning):
        sparse = clone(gp).set_params(inducing_points=x[rows]).fit(x, y)  # it warns of gaps
    MemoryMapDisplay.from_estimator(gp, criterion="leverage", ax=ax, legend=False)
    ax.plot(grid, sparse.predict(grid), color="#D55E00", ls="--", label="sparse GP")
    ax.plot(x[rows], np.full(k, -1.9), "^", color="#D55E00", label="its inducing points")
    ax.set(title=f"{k} points: {name}", xlabel="", ylim=(-2.1, 1.8))
ax.figure.legend(*ax.get_legend_handles_labels(), loc="outside lower center", ncols=2)
plt.show()
