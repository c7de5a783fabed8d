"""
How many rows does a conclusion rest on?
========================================

:func:`~memorable.find_flip_set` looks for a few training rows without which a prediction, or the
sign of a coefficient, would be the opposite. It confirms what it finds by a real refit.
"""

import matplotlib.pyplot as plt
import numpy as np
from sklearn.base import clone
from sklearn.datasets import load_diabetes, make_moons

from memorable import MemorableGP, MemorableRidge, find_flip_set
from memorable.plotting import MemoryMapDisplay

# %%
# A prediction
# ------------

X, y = make_moons(150, noise=0.25, random_state=0)
model = MemorableGP(length_scale=0.8, learn_hyperparameters=False).fit(X, y)
query = np.array([[1.25, 0.3]])
flip = find_flip_set(model, query=query)
print(f"Probabilities: {model.predict_proba(query)[0].round(2)}")
print(flip)

kept = np.delete(np.arange(len(X)), flip.rows)
fits = {"All rows": model, "Without the ringed rows": clone(model).fit(X[kept], y[kept])}
_, axes = plt.subplots(1, 2, figsize=(10, 4), sharex=True, sharey=True, layout="constrained")
for ax, (title, fit) in zip(axes, fits.items(), strict=True):
    MemoryMapDisplay.from_estimator(fit, ax=ax, legend=False)
    ax.scatter(*X[flip.rows].T, s=260, facecolor="none", edgecolor="black")
    ax.scatter(*query.T, s=260, marker="*", color="black", zorder=4)
    ax.set_title(f"{title}: the star is class {fit.predict(query)[0]}")

# %%
# A coefficient
# -------------
# In the diabetes data, the signs of two coefficients hang on a handful of patients, and that of a
# third survives the search. The search is greedy, so that is evidence and no proof.

X, y = load_diabetes(return_X_y=True, as_frame=True)
model = MemorableRidge(alpha=0).fit(X, y)
for name in "age", "s6", "bmi":
    flip = find_flip_set(model, coefficient=name, max_rows=0.05)
    print(f"{name}: {flip}")
plt.show()
