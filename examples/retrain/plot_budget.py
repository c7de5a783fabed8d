"""
Planning a budget
=================

How many subsets does a datamodel need? A small pilot run measures all that the answer depends on.
Here we plan from one, and compare the plan with what more subsets really deliver.
"""

# %%
# A pilot
# -------
# The pilot's own weights are poor, and it warns of that. We only want its Ω, the sum of a query's
# squared weights, and σ², the variance between runs, which is 0 for ridge.

import warnings

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_diabetes

from memorable import LocalDatamodel, MemorableRidge, plan_budget

warnings.filterwarnings("ignore", "Additivity is poor")

X, y = load_diabetes(return_X_y=True)
data = {"X": X[:342], "y": y[:342], "candidates": np.arange(342) < 100, "X_query": X[342:]}


def datamodel(method, n_subsets, random_state=0):
    model = LocalDatamodel(MemorableRidge(alpha=0.1), weight_estimator=method, n_validation=100)
    return model.set_params(n_subsets=n_subsets, random_state=random_state).fit(**data)


pilot = datamodel("difference", 32)
print(f"omega {pilot.omega_:.1f}, noise variance {pilot.noise_variance_:.1f}")

# %%
# The plan
# --------
# :func:`~memorable.plan_budget` is for the difference estimator. To predict from the centre, as
# ``predict_subset`` does, the signal is the variance of an output over random halves, Ω / 4.

facts = {
    "noise_variance": pilot.noise_variance_,
    "omega": pilot.omega_,
    "n_candidates": 100,
    "n_repeats": 1,
    "signal": pilot.omega_ / 4,
    "centered": True,
}
print(plan_budget(**facts, correlation=0.95))

# %%
# The plan against the outcome
# ----------------------------
# A long run stands in for the true weights. The difference estimator follows the plan. A regression
# gets there with about as many subsets as candidates, and with a guide a few dozen are enough.

truth = datamodel("regression", 8192, random_state=1).weights_
sizes = 2 ** np.arange(5, 13)


def accuracy(model):
    return np.corrcoef(model.weights_.ravel(), truth.ravel())[0, 1]


_, ax = plt.subplots(layout="constrained")
planned = [plan_budget(**facts, n_subsets=size).correlation for size in sizes]
ax.plot(sizes, planned, "k--", label="plan_budget")
for method, style in [("difference", "o"), ("regression", "s-"), ("guided", "^-")]:
    ax.plot(sizes, [accuracy(datamodel(method, size)) for size in sizes], style, label=method)
ax.set(xscale="log", xlabel="subsets", ylabel="correlation with the true weights")
ax.legend()
plt.show()

# %%
# Adding what is missing
# ----------------------
# A fitted datamodel says how many more subsets it needs, for any weight estimator, and
# ``warm_start`` trains only those.

model = datamodel("difference", 256)
more = model.subsets_needed(correlation=0.95)
model.set_params(warm_start=True, n_subsets=256 + more).fit(**data)
print(f"{more} more subsets gave a correlation of {accuracy(model):.3f}.")
