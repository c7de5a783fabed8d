"""
Which rows is my boosted tree leaning on?
=========================================

A ``HistGradientBoostingRegressor`` is fitted as usual, on a table with categories and empty cells.
One call explains a prediction from that fit alone, and a few retrained models do it better.
"""

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_diabetes
from sklearn.ensemble import HistGradientBoostingRegressor

from memorable import LocalDatamodel, explain_prediction
from memorable.plotting import ExplanationDisplay

# %%
# The diabetes data, with one slip: the outcome of the patient most like our query gained a digit.

X, y = load_diabetes(return_X_y=True, as_frame=True, scaled=False)
distance = ((X - X.iloc[0]) / X.std()).pow(2).sum(axis=1)
X["sex"] = X["sex"].map({1: "A", 2: "B"}).astype("category")
X["bp"] = X["bp"].mask(np.random.default_rng(0).random(len(X)) < 0.1)
query, X, y = X[:1], X[1:], y[1:].copy()
slip = distance[1:].idxmin()
y[slip] += 1000

model = HistGradientBoostingRegressor(max_iter=30, categorical_features="from_dtype").fit(X, y)
print(f"Row {slip} is wrong. The prediction is {model.predict(query)[0]:.0f}.")

# %%
# From the one fit
# ----------------
# The splits are held fixed, so the sizes are rough.

print(explain_prediction(model, X, y, query=query, k=3).round(1))

# %%
# From sixteen retrained models
# -----------------------------
# Each has its own splits, and says what every row would do to it. The weights are the mean of that.
# They are effects on a model of half the rows, so they are larger.

datamodel = LocalDatamodel(model, n_subsets=16, n_validation=0, random_state=0)
datamodel.fit(X, y, X_query=query)
ExplanationDisplay.from_estimator(datamodel, X, y, query=0)
plt.show()

# %%
# A real refit without the slip, to compare:

model.fit(X.drop(slip), y.drop(slip))
print(f"The prediction is now {model.predict(query)[0]:.0f}.")
