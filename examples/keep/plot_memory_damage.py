"""
Do the memorable rows really matter?
====================================

Take them away and see. :func:`~memorable.memory_damage` removes rows from the most memorable down,
retrains, and scores on a test set. It does the same from the other end, and at random.
"""

# sphinx_gallery_thumbnail_number = 2
import matplotlib.pyplot as plt
from sklearn.datasets import load_digits
from sklearn.decomposition import PCA
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline

from memorable import MemorableLogistic, memory_damage
from memorable.plotting import DamageDisplay, ImageGridDisplay

X, y = load_digits(return_X_y=True)
X_train, X_test, y_train, y_test = train_test_split(X / 16, y, test_size=0.4, random_state=0)
model = make_pipeline(PCA(25), MemorableLogistic(C=3)).fit(X_train, y_train)

# %%
# The two ends of the ranking: odd handwriting, and digits that have many look-alikes.

ImageGridDisplay.from_estimator(model, X_train, criterion="leverage")

# %%
# From a fifth of the rows on, losing the first kind costs more than losing as many at random, by
# any of the three scores. Losing the second kind costs nothing.

damage = memory_damage(
    model,
    X_test=X_test,
    y_test=y_test,
    fractions=[0.1, 0.2, 0.4, 0.6],
    verbose=False,
    random_state=0,
)
DamageDisplay(damage).plot()
print(damage.pivot_table("score", ["order", "criterion"], "fraction").round(3))
plt.show()
