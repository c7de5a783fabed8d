"""
Can I tune a model without folds?
=================================

One fit gives every row's leave-one-out prediction, so it gives a validation loss too: with no
split to choose, and at the full size of the data.
"""

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_breast_cancer, make_friedman1
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedKFold, validation_curve
from sklearn.preprocessing import scale

from memorable import MemorableGP, MemorableLogistic
from memorable.plotting import RetrainingDisplay

# %%
# The penalty of a linear model
# -----------------------------
# ``C="loo"`` does the search, as ``alpha="loo"`` does for ridge. Five-fold cross-validation takes
# five times the fits, and its answer depends on the shuffle.

X, y = load_breast_cancer(return_X_y=True)
X = scale(X)
Cs = np.logspace(-2, 1.5, 11)
model = MemorableLogistic(C="loo", Cs=Cs).fit(X, y)

_, ax = plt.subplots(layout="constrained")
for seed in range(4):
    _, scores = validation_curve(
        LogisticRegression(solver="newton-cholesky"),
        X,
        y,
        param_name="C",
        param_range=Cs,
        cv=StratifiedKFold(5, shuffle=True, random_state=seed),
        scoring="neg_log_loss",
    )
    (folds,) = ax.semilogx(Cs, -scores.mean(1), color="grey", ls="--", lw=1)
folds.set_label("five folds, shuffled four ways")
ax.semilogx(Cs, model.loo_losses_, marker="o", label="leave-one-out")
ax.set(xlabel="C", ylabel="log-loss", title=f"Leave-one-out picks C = {model.C_:.2f}")
ax.legend()

# %%
# Can it be trusted?
# ------------------
# It is exact for ridge and for a Gaussian GP. Here it is one Newton step, which a few real refits
# can check. ``loo_unreliable_`` marks the rows whose step is long.

RetrainingDisplay.from_estimator(model, random_state=0)
print("Rows with a long step:", np.flatnonzero(model.loo_unreliable_))

# %%
# Any other choice
# ----------------
# ``loo_predict`` compares anything, such as kernels. What a model learned from all the rows, here
# the length scales and the noise, stays fixed, so these errors are a little optimistic.

X, y = make_friedman1(150, n_features=5, noise=1.0, random_state=0)
for kernel in "linear", "matern12", "rbf":
    gp = MemorableGP(kernel, likelihood="gaussian").fit(X, y)
    print(f"{kernel:9} leave-one-out RMSE {np.sqrt(np.mean((gp.loo_predict() - y) ** 2)):.2f}")
plt.show()
