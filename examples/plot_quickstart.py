"""
Audit your training data
========================

Start from an ordinary scikit-learn model and faulty data. One call finds the faults, tests whether
cleaning them helps, and writes a page that you can share.
"""

# %%
# Digits with some faults
# -----------------------
# A fifth of the labels are shuffled, ten training rows are repeated, and five are in the test set.
import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split

from memorable import audit

X, y = load_digits(return_X_y=True)
X, X_test, y, y_test = train_test_split(X / 16, y, random_state=0)
X, y = np.r_[X, X[:10], X_test[:5]], np.r_[y, y[:10], y_test[:5]]
y[::5] = np.random.default_rng(0).permutation(y[::5])

# %%
# One call
# --------
# Without ``y_test``, the test rows are only searched for leaks, and stay fit for a final score.
model = LogisticRegression(max_iter=1000)
report = audit(model, X, y, X_test=X_test)
print(report)

# %%
# A page to share
# ---------------
# It shows each suspect beside the rows that contradict it. A notebook shows the same page.
report.to_html("audit.html")
print("Saved audit.html")
report  # noqa: B018

# %%
# Follow the advice
# -----------------
fresh = np.setdiff1d(np.arange(len(y_test)), report.leaks.test_row)
X_test, y_test = X_test[fresh], y_test[fresh]
print(f"Test accuracy before: {model.fit(X, y).score(X_test, y_test):.1%}")
model.fit(X[report.keep], report.labels[report.keep])
print(f"Test accuracy after:  {model.score(X_test, y_test):.1%}")

# %%
# Every finding is a table too
# ----------------------------
suspects = report.rows.nlargest(16, "probability")
print(suspects.head())

_, axes = plt.subplots(2, 8, figsize=(9, 2.9), layout="constrained")
for ax, (row, label) in zip(axes.flat, suspects.suggested_label.items(), strict=True):
    ax.imshow(X[row].reshape(8, 8), cmap="gray_r")
    ax.set(title=f"{y[row]} → {label}", xticks=[], yticks=[])
