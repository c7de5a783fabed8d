"""Whether another library's linear model is judged sooner by its formula or over folds.

The choice follows from sizes alone, so it is the same on every machine.
"""

from contextlib import suppress
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.base import clone, is_classifier
from sklearn.utils import _safe_indexing

from memorable.estimators.foreign.objectives import is_linear, is_ridge
from memorable.estimators.pipelines import transform
from memorable.estimators.unwrap import Parts
from memorable.families.linear.forms import products
from memorable.families.net.randomness import undisturbed
from memorable.rows import count_rows, own_copy

# Five folds take about as long as this many of the formula's products, for each stored value of X
# and each output. On fifteen problems, the formula was over 1.5 times as slow only past this.
_FOLDS = 6000
# A formula of so few products takes about a tenth of a second, and tells more than folds do.
_ALWAYS = 1e9
# So many rows most often settle it. Vectorising all of banking77 adds a fifth to the folds' time.
_GLANCE = 2000


@undisturbed()
def folds_are_cheaper(parts: Parts, X: Any, y: Any) -> bool:
    """As they are for wide sparse rows, and for many classes with many features."""
    if not is_linear(parts.model) or X is None or y is None:
        return False
    n_rows = count_rows(X)
    if parts.steps and n_rows >= 2 * _GLANCE:  # some rows have no more columns than all of them
        some = np.linspace(0, n_rows - 1, _GLANCE).astype(int)
        with suppress(ValueError):  # a step may need more rows
            if _too_wide(parts, _features(parts, *(_safe_indexing(x, some) for x in (X, y))), y):
                return True
    return _too_wide(parts, _features(parts, X, y), y)


def _features(parts: Parts, X: Any, y: Any) -> Any:
    if parts.fitted:
        return transform(parts.steps, X)
    X = own_copy(X) if parts.steps else X
    for step in parts.steps:
        X = clone(step).fit_transform(X, y)
    return X


def _too_wide(parts: Parts, X: Any, y: Any) -> bool:
    """For as many rows as ``y`` has, each like those of ``X``."""
    model, n_rows = parts.model, count_rows(y)
    if len(shape := np.shape(X)) != 2 or (is_ridge(model) and not sparse.issparse(X)):
        return False  # each fold of a dense ridge factors the matrix that the formula does
    n_classes = len(np.unique(np.asarray(y, dtype=str))) if is_classifier(model) else 1
    n_outputs = n_classes if n_classes > 2 else 1
    n_values = (X.nnz if sparse.issparse(X) else shape[0] * shape[1]) * n_rows // max(shape[0], 1)
    work = products(n_rows, shape[1], n_values, 1 if is_ridge(model) else n_outputs)
    return bool(work > max(_ALWAYS, _FOLDS * n_values * n_outputs))
