"""
Explaining one prediction with a local datamodel
================================================

A model misreads one handwritten digit. Which training rows pull it each way? A
:class:`~memorable.LocalDatamodel` answers by retraining on random subsets of the rows in question,
and then checks its answer on subsets that it has not seen.
"""

# %%
# The prediction
# --------------
# We take the first test digit that the model gets wrong.

import matplotlib.pyplot as plt
import numpy as np
from sklearn.base import clone
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from memorable import LocalDatamodel, MemorableLogistic
from memorable.plotting import ExplanationDisplay, RetrainingDisplay

X, y = load_digits(return_X_y=True)
X, X_test, y, y_test = train_test_split(X / 16, y, random_state=0)
model = MemorableLogistic().fit(X, y)

predictions = model.predict(X_test)
query = np.flatnonzero(predictions != y_test)[0]
label, predicted = y_test[query], predictions[query]
print(f"The label is {label}, and the model says {predicted}.")

# %%
# Retraining
# ----------
# The candidates are the rows of the two classes in contention. All other rows form the base set,
# which is in every subset. The one-fit formula guides the estimate, so 128 subsets are enough for
# twice as many candidates.

candidates = np.isin(y, [predicted, label])
datamodel = LocalDatamodel(model, n_subsets=128, n_validation=100, random_state=0)
datamodel.fit(X, y, candidates=candidates, X_query=X_test[[query]])
print(f"{candidates.sum()} candidates; rank correlation with retraining {datamodel.lds_:.2f}")

# %%
# Supporters and opponents
# ------------------------
# A weight is the margin of the predicted class with a row, minus without it.

ExplanationDisplay.from_estimator(
    datamodel, query=0, images=X.reshape(-1, 8, 8), query_image=X_test[query].reshape(8, 8)
)
plt.show()

# %%
# Can we trust it?
# ----------------
# On the left are the same weights with their 95% intervals. On the right, each point is a real
# refit on a subset that took no part in the estimate.

_, (left, right) = plt.subplots(1, 2, figsize=(10, 4.4), layout="constrained")
ExplanationDisplay.from_estimator(datamodel, query=0, ax=left)
RetrainingDisplay.from_estimator(datamodel, ax=right)
plt.show()

# %%
# Acting on it
# ------------
# If the explanation is right, the prediction should not survive losing its five best supporters.

supporters = datamodel.candidates_[np.argsort(-datamodel.weights_[0])[:5]]
without = clone(model).fit(np.delete(X, supporters, axis=0), np.delete(y, supporters))
print(f"Without them, the model says {without.predict(X_test[[query]])[0]}.")
