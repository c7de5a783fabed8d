"""
Does it work with my DataFrame and Pipeline?
============================================

Numbers, categories and empty cells go through a ``ColumnTransformer`` and a grid search as usual.
Every job takes the fitted search, and answers in terms of the DataFrame's own index.
"""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from sklearn.compose import make_column_transformer
from sklearn.datasets import load_diabetes
from sklearn.impute import SimpleImputer
from sklearn.model_selection import GridSearchCV, train_test_split
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from memorable import MemorableLogistic, find_label_issues
from memorable.plotting import ExplanationDisplay

# %%
# The diabetes data, made to look like a table from the wild.

data, progression = load_diabetes(return_X_y=True, as_frame=True, scaled=False)
X = data[["bmi", "bp", "s3", "s5"]].assign(
    age=pd.cut(data.age, [0, 40, 60, 100], labels=["young", "middle", "old"]),
    sex=data.sex.map({1: "A", 2: "B"}),
    bp=data.bp.mask(np.random.default_rng(0).random(len(data)) < 0.1),
)
X.index = [f"P{number:03}" for number in X.index]
y = pd.Series(np.where(progression > 140, "fast", "slow"), index=X.index)
X_train, X_test, y_train, y_test = train_test_split(X, y, random_state=0)
print(X_train.head())

# %%
# Fit and tune
# ------------

encoder = make_column_transformer(
    (OneHotEncoder(), ["age", "sex"]),
    remainder=make_pipeline(SimpleImputer(), StandardScaler()),
)
pipeline = Pipeline([("encoder", encoder), ("model", MemorableLogistic())])
search = GridSearchCV(pipeline, {"model__C": [0.01, 0.1, 1, 10]}, scoring="neg_log_loss")
search.fit(X_train, y_train)
print(search.best_params_, f"test log-loss {-search.score(X_test, y_test):.3f}")

# %%
# Whose outcome is the most surprising?
# -------------------------------------
# The transformers drop the index, so pass the training frame to get it back. Outcomes like these
# are partly chance: a surprising label is one to check, and may well be right.

issues = find_label_issues(search, X_train)
print(issues[["given_label", "score"]].head().join(X_train))

# %%
# Who is behind one prediction?
# -----------------------------

patient = X_test.iloc[[0]]
display = ExplanationDisplay.from_estimator(search, X_train, query=patient)
display.ax_.set_title(f"Why {patient.index[0]} is predicted {search.predict(patient)[0]}")
plt.show()
