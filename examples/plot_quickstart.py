"""
Find wrong labels, and get a better model
=========================================

Start from an ordinary scikit-learn model with noisy labels. Find the bad rows, drop them, and then
check by real retraining what each row does.
"""

# %%
# A model with a fifth of its labels shuffled
# -------------------------------------------
import numpy as np
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split

from memorable import LocalDatamodel, find_label_issues
from memorable.plotting import ImageGridDisplay

X, y = load_digits(return_X_y=True)
X, X_test, y, y_test = train_test_split(X / 16, y, random_state=0)
y[::5] = np.random.default_rng(0).permutation(y[::5])

model = LogisticRegression(max_iter=1000).fit(X, y)
print(f"Test accuracy with the wrong labels: {model.score(X_test, y_test):.1%}")

# %%
# Find them, and drop them
# ------------------------
# Each row is judged by what the model would predict without it. That takes no refit.
issues = find_label_issues(model, X, y)
dropped = issues.row[issues.verdict == "probably wrong"].to_numpy()
print(f"Dropped {len(dropped)} rows, of which {np.sum(dropped % 5 == 0)} had been shuffled.")

X, y = np.delete(X, dropped, 0), np.delete(y, dropped)
model.fit(X, y)
print(f"Test accuracy without them: {model.score(X_test, y_test):.1%}")

# %%
# The rows that it leans on now
# -----------------------------
# The most memorable digits are the ambiguous ones. The least memorable are textbook cases.
display = ImageGridDisplay.from_estimator(model, X, y)
display.figure_.savefig("memorable_digits.png", dpi=120)
print("Saved memorable_digits.png")

# %%
# Check against real retraining
# -----------------------------
# A datamodel keeps most rows fixed, and retrains on random halves of the first 400. It learns each
# of those rows' effect on each test digit, and is then tested on halves that it has not seen.
datamodel = LocalDatamodel(model, n_subsets=64, random_state=0)
datamodel.fit(X, y, candidates=np.arange(len(y)) < 400, X_query=X_test, y_query=y_test)

print(f"Trained {datamodel.n_fits_} models with the {datamodel.engine_} engine.")
print(
    "Predicted against real retraining, on fresh subsets: "
    f"rank correlation {datamodel.lds_:.3f}, R² {datamodel.additivity_:.3f}"
)
helpers = datamodel.candidates_[np.argsort(-datamodel.weights_[0])[:3]]
print(f"The first test digit, a {y_test[0]}, leans most on rows {helpers}, labelled {y[helpers]}.")
