"""
Which of my labels are wrong?
=============================

:func:`~memorable.find_label_issues` asks what the other rows predict for each row, from one fit.
To see how well that works, this example first spoils one label in twenty.
"""

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_diabetes, load_digits

from memorable import MemorableLogistic, MemorableRidge, find_label_issues
from memorable.plotting import ResidualLeverageDisplay

X, clean = load_digits(return_X_y=True)
X = X / 16
rng = np.random.default_rng(0)
spoiled = rng.random(len(X)) < 0.05
y = (clean + spoiled * rng.integers(1, 10, len(X))) % 10

model = MemorableLogistic(C=0.3).fit(X, y)
issues = find_label_issues(model)
print(issues[["given_label", "suggested_label", "probability", "verdict"]].head())

# %%
# How many to look at
# -------------------
# Those with the verdict "probably wrong" are likelier wrong than right. With more time, go on to
# the "possibly wrong" ones.

suspects = issues[issues.verdict == "probably wrong"]
print(f"{spoiled.sum()} labels were spoiled, and {len(suspects)} are suspected.")
print(f"{spoiled[suspects.row].sum()} of the suspects were spoiled.")
print(f"{(suspects.suggested_label == clean[suspects.row]).sum()} get their true label back.")

_, axes = plt.subplots(2, 8, figsize=(9, 2.9), layout="constrained")
for ax, issue in zip(axes.flat, suspects.itertuples(), strict=False):
    ax.imshow(X[issue.row].reshape(8, 8), cmap="gray_r")
    ax.set(title=f"{issue.given_label} → {issue.suggested_label}", xticks=[], yticks=[])

# %%
# Wrong, or only rare?
# --------------------
# A wrong label has a large residual. A rare row has high leverage: the model has little else to go
# on there, so such rows are worth keeping.

ResidualLeverageDisplay.from_estimator(model)

# %%
# Regression
# ----------
# The score is then the leave-one-out error in robust standard deviations. Here one target was
# entered with an extra zero. Below is the first row under each verdict.

X, y = load_diabetes(return_X_y=True, as_frame=True)
y[40] *= 10
issues = find_label_issues(MemorableRidge(alpha=0.01), X, y)
print(issues.groupby("verdict").head(1)[["given_label", "suggested_label", "score", "verdict"]])
plt.show()
