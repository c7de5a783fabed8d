"""
Five models, five sets of rows
==============================

Models that make the same prediction can lean on quite different rows. None of these five has a
formula for a row's effect, so :func:`~memorable.from_fitted` refits each on sixteen halves of the
data.
"""

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import make_moons
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.ensemble import AdaBoostClassifier
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.svm import SVC

from memorable import from_fitted

X, y = make_moons(300, noise=0.3, random_state=0)
query = np.array([[0.9, 0.3]])
models = {
    "Linear discriminant": LinearDiscriminantAnalysis(),
    "Naive Bayes": GaussianNB(),
    "15 neighbours": KNeighborsClassifier(15),
    "SVC": SVC(),
    "AdaBoost": AdaBoostClassifier(n_estimators=25, random_state=0),
}
fitted = {name: from_fitted(x.fit(X, y), X, y, random_state=0) for name, x in models.items()}

# %%
# A dot's area is the row's effect on the query, and its colour the class that it pushes towards.
# ``fidelity_`` says how well these effects predicted other refits: 1 is perfect, and 0 is chance.

figure, axes = plt.subplots(2, 3, figsize=(10, 6), layout="constrained", sharex=True, sharey=True)
colours = np.array(["tab:blue", "tab:orange"])
axes[0, 0].scatter(*X.T, c=colours[y], s=12)
axes[0, 0].set(title="The rows, their classes, and the query", xticks=[], yticks=[])
for ax, (name, model) in zip(axes.flat[1:], fitted.items(), strict=True):
    effect = model.influence(query, [1])[0]
    size = 2 + 150 * abs(effect) / abs(effect).max()
    ax.scatter(*X.T, c=colours[(effect > 0).astype(int)], s=size, alpha=0.6, linewidths=0)
    ax.set_title(f"{name} (fidelity {model.fidelity_:.2f})")
for ax in axes.flat:
    ax.scatter(*query.T, marker="*", c="black", s=180, edgecolors="white")
plt.show()

# %%
# The neighbours hear only the rows nearby. The SVC leans on its support vectors, and the linear
# discriminant on rows all over the plane. So a row that is safe to drop for one model may not be
# for another. These are the five rows with the most effect in each:

for name, model in fitted.items():
    print(f"{name:20}", *model.most_influential(query, 5)[0][0])
