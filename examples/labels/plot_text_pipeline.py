"""
Wrong labels in a text Pipeline
===============================

Start from an ordinary scikit-learn Pipeline that sorts messages to a help desk. Find the messages
that were filed under the wrong topic, drop them, and see the model get better.
"""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from sklearn.base import clone
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.naive_bayes import MultinomialNB
from sklearn.pipeline import make_pipeline

from memorable import explain_prediction, find_label_issues

# %%
# The messages are made up, so that nothing is downloaded. One in seven gets a wrong topic.

SUBJECTS = {
    "billing": ["invoice", "refund", "receipt", "card payment", "monthly charge", "discount"],
    "delivery": ["parcel", "courier", "tracking number", "shipment", "pickup", "customs form"],
    "account": ["password", "login", "user name", "profile", "security code", "email address"],
}
STARTS = ["help with my", "a question about the", "still waiting on the", "please check my"]
ENDS = ["", "from Monday", "again", "for order {}", "ticket {}", "since day {}", "case {}"]
rng = np.random.default_rng(0)


def messages(n):
    topics = rng.choice(list(SUBJECTS), n)
    parts = [(rng.choice(STARTS), rng.choice(SUBJECTS[t]), rng.choice(ENDS)) for t in topics]
    texts = [" ".join(each).format(rng.integers(10, 99)).strip() for each in parts]
    return pd.Series(texts), pd.Series(topics)


(X, clean), (X_test, y_test) = messages(300), messages(1000)
spoiled = rng.random(len(X)) < 1 / 7
others = clean.map(lambda topic: rng.choice([each for each in SUBJECTS if each != topic]))
y = clean.mask(spoiled, others)

pipeline = make_pipeline(TfidfVectorizer(), LogisticRegression(C=10, max_iter=1000)).fit(X, y)

# %%
# Find the wrong labels
# ---------------------
# A logistic regression has a leave-one-out formula, so this needs no folds.

issues = find_label_issues(pipeline, X, y)
print(issues.assign(text=X)[["text", "given_label", "suggested_label"]].head().to_string())

suspects = issues.index[issues.verdict == "probably wrong"]
print(f"{len(suspects)} suspects hold {spoiled[suspects].sum()} of {spoiled.sum()} wrong labels.")

_, ax = plt.subplots(figsize=(6.4, 3.2), layout="constrained")
scores = issues.score.sort_index()
ax.hist([scores[~spoiled], scores[spoiled]], 30, stacked=True, label=["right", "wrong"])
ax.axvline(0, color="black", ls="--", label="an even chance")
ax.set(xlabel="score: the log-odds that the label is wrong", ylabel="messages")
ax.legend()

# %%
# Drop them
# ---------

cleaned = clone(pipeline).fit(X.drop(suspects), y.drop(suspects))
print(f"Accuracy before: {pipeline.score(X_test, y_test):.1%}")
print(f"Accuracy after:  {cleaned.score(X_test, y_test):.1%}")

# %%
# Trace one mistake
# -----------------
# Take a test message that the first model got wrong. Wrong labels turn up among the rows that most
# oppose its true topic.

mistake = X_test.index[pipeline.predict(X_test) != y_test][0]
print(f"{X_test[mistake]!r} is about {y_test[mistake]}.")
table = explain_prediction(pipeline, X, y, query=X_test[mistake], y_query=y_test[mistake], k=3)
table = table[table.side == "opposes"]
print(table.assign(text=X[table.index], truth=clean[table.index])[["text", "label", "truth"]])

# %%
# Any other model
# ---------------
# A model with no formula is refitted over five folds. The call and the table are the same.

issues = find_label_issues(make_pipeline(TfidfVectorizer(), MultinomialNB()), X, y)
suspects = issues.index[issues.verdict == "probably wrong"]
print(f"{len(suspects)} suspects hold {spoiled[suspects].sum()} of {spoiled.sum()} wrong labels.")
plt.show()
