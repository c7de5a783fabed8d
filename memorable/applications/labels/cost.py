"""Whether another library's linear model is judged sooner by its formula or over folds.

The choice follows from sizes alone, so it is the same on every machine.
"""

from typing import Any

import numpy as np
from scipy import sparse
from sklearn.base import clone, is_classifier

from memorable.estimators.foreign.objectives import is_linear, is_ridge
from memorable.estimators.pipelines import transform
from memorable.estimators.unwrap import Parts
from memorable.families.linear.forms import products
from memorable.families.net.randomness import undisturbed
from memorable.rows import own_copy

# Five folds take about as long as this many of the formula's products, for each stored value of X
# and each output. On fifteen problems, the formula was over 1.5 times as slow only past this.
_FOLDS = 6000
# A formula of so few products takes about a tenth of a second, and tells more than folds do.
_ALWAYS = 1e9


@undisturbed()
def folds_are_cheaper(parts: Parts, X: Any, y: Any) -> bool:
    """As they are for wide sparse rows, and for many classes with many features."""
    steps, model = parts.steps, parts.model
    if not is_linear(model) or X is None or y is None:
        return False
    if parts.fitted:
        X = transform(steps, X)
    else:
        X = own_copy(X) if steps else X
        for step in steps:
            X = clone(step).fit_transform(X, y)
    if len(shape := np.shape(X)) != 2 or (is_ridge(model) and not sparse.issparse(X)):
        return False  # each fold of a dense ridge factors the matrix that the formula does
    n_classes = len(np.unique(np.asarray(y, dtype=str))) if is_classifier(model) else 1
    n_outputs, n_values = (
        n_classes if n_classes > 2 else 1,
        X.nnz if sparse.issparse(X) else np.prod(shape),
    )
    work = products(shape[0], shape[1], n_values, 1 if is_ridge(model) else n_outputs)
    return work > max(_ALWAYS, _FOLDS * n_values * n_outputs)
