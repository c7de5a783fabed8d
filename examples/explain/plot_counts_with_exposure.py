"""
Which policies move my claim rates?
===================================

Insurance policies run for different lengths of time. Two claims in a month are a huge *rate*, but
little evidence. A Poisson model that knows each row's exposure tells those rows apart from the ones
that really move the fit. The data here is simulated.
"""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

from memorable import MemorableGLM

rng = np.random.default_rng(0)
X = pd.DataFrame({"young": rng.random(2000) < 0.15, "power": rng.normal(size=2000)})
years = np.exp(rng.uniform(np.log(0.05), np.log(10), 2000))
claims = rng.poisson(years * np.exp(-1.2 + 0.6 * X.young + 0.3 * X.power))

# Three fleets were entered as if each were one young driver's car.
fleets = np.flatnonzero(X.young & (years > 5))[:3]
claims[fleets] += 25

# %%
# Fit the rate, with exposure as its weight
# -----------------------------------------

model = MemorableGLM(alpha="loo").fit(X, claims / years, sample_weight=years)
table = model.diagnostics().assign(claims=claims, years=years, rate=claims / years)
print(table.nlargest(5, "cooks_distance")[["claims", "years", "rate", "cooks_distance"]].round(2))

# %%
# The highest rates are not the rows that matter
# ----------------------------------------------

suspects = table.cooks_distance.nlargest(3).index
claimed = table[table.claims > 0]
_, ax = plt.subplots(layout="constrained")
ax.scatter(claimed.rate, claimed.cooks_distance, s=10, alpha=0.5, label="policies with a claim")
ax.scatter(table.rate[fleets], table.cooks_distance[fleets], color="tab:red", label="the fleets")
ax.set(xscale="log", yscale="log", xlabel="claims per year", ylabel="Cook's distance")
ax.legend()

# %%
# What would a young driver's rate be without them?
# -------------------------------------------------

driver = pd.DataFrame({"young": [True], "power": [0.0]})
print(f"With all rows:      {model.predict(driver)[0]:.2f} claims per year")
print(f"Without the three:  {model.predict_without(driver, suspects, refine=True)[0]:.2f}")
print(f"The true rate:      {np.exp(-0.6):.2f}")
plt.show()
