"""
Is this table worth cleaning?
=============================

:func:`~memorable.audit` recommends a cleaning only if refits show a gain. Here it looks at the same
made-up table of flats twice: as it should be, and after some prices were typed with an extra zero.
"""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from sklearn.compose import make_column_transformer
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from memorable import audit

rng, n_rows = np.random.default_rng(0), 1500
flats = pd.DataFrame(
    {
        "area": rng.uniform(30, 140, n_rows),
        "age": rng.uniform(0, 80, n_rows),
        "walk": rng.uniform(1, 30, n_rows),
        "district": rng.choice(["harbour", "hills", "old town", "station"], n_rows),
    }
)
noise = np.where(flats.district == "old town", 45, 15) * rng.normal(size=n_rows)
price = 150 + 3 * flats.area - flats.age - 2 * flats.walk + noise

encoder = make_column_transformer((OneHotEncoder(), ["district"]), remainder=StandardScaler())
model = make_pipeline(encoder, Ridge())

# %%
# Clean data
# ----------
# Nothing needs doing. The audit does find where the model is weak.

report = audit(model, flats, price)
print(report)
print(report.slices)

# %%
# Typing errors
# -------------
# The training rows' own folds have those errors too, so a few checked prices make a better judge.

typed = price[:1200] * np.where(rng.random(1200) < 0.02, 10, 1)
report = audit(model, flats[:1200], typed, X_test=flats[1200:], y_test=price[1200:])
print(report)

_, ax = plt.subplots(figsize=(6.4, 3.4), layout="constrained")
for action, tried in report.curve.groupby("action"):
    ax.errorbar(tried.n_rows, tried.gain, tried.standard_error, marker="o", label=action)
ax.axhline(0, color="grey", lw=1)
ax.set(xlabel="rows changed", ylabel="gain in R²")
ax.legend()
plt.show()
