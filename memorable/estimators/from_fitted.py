"""``from_fitted``."""

import copy
from dataclasses import replace
from typing import Any

from sklearn.exceptions import NotFittedError
from torch.nn import Module

from memorable.estimators.foreign.cloned import CloneFit
from memorable.estimators.from_torch import from_torch
from memorable.estimators.pipelines import ending_in
from memorable.estimators.unwrap import Parts, unwrap
from memorable.families.net.randomness import draw_seed
from memorable.validation import check_number


def from_fitted(
    estimator: Any,
    X: Any,
    y: Any = None,
    sample_weight: Any = None,
    *,
    params: Any = None,
    n_subsets: int = 16,
    random_state: Any = None,
) -> Any:
    """Ask about the training rows of a model that another library fitted.

    The result predicts as ``estimator`` does, and has the methods of this package's estimators.
    ``estimator`` is not changed. Read more in the :doc:`guide </guide/your_model>`.

    Parameters
    ----------
    estimator : fitted estimator, Pipeline or search
        Any classifier or regressor. Linear models, GLMs, skorch nets, forests and boosted trees
        have a formula for their rows' effects. Any other model is refitted on halves of its rows.
        A torch module goes to :func:`from_torch`, with its defaults.
    X, y : array-like
        The rows that it was fitted on, and their labels or targets. Other rows are refused.
    sample_weight : array-like of shape (n_rows,), default=None
        The weights that it was fitted with, without any ``class_weight``.
    params : dict, default=None
        The other arguments that its ``fit`` was given, as in scikit-learn's cross-validation.
    n_subsets : int, default=16
        The refits of a model with no formula, rounded up to even. The result keeps them, so new
        queries need no training. Half as many more check it, and one repeats the whole fit.
    random_state : int, RandomState or None, default=None
        Decides the rows and the seeds of those refits. ``None`` is the same on every call, and is
        what the jobs use.

    Returns
    -------
    model : estimator or Pipeline
        One of this package's estimators, fitted. For a Pipeline, a copy of it that ends in one. Its
        ``method_`` is ``"formula"`` or ``"retraining"``. Its ``fidelity_`` is the rank correlation
        of predicted with real outputs on other refits, and NaN where nothing was retrained.

    Warns
    -----
    ConvergenceWarning
        If the model stopped far short of its optimum.
    UnreliableScoresWarning
        If some refits failed, or the effects predict refits no better than chance.

    See Also
    --------
    LocalDatamodel : Measures the rows by more refits, and with error bars.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from sklearn.linear_model import LogisticRegression
    >>> from memorable import from_fitted
    >>> X, y = load_iris(return_X_y=True)
    >>> y[7] = 2  # a wrong label
    >>> theirs = LogisticRegression(max_iter=1000).fit(X, y)
    >>> model = from_fitted(theirs, X, y)
    >>> model.most_memorable(1).tolist()
    [7]
    >>> bool((model.predict(X) == theirs.predict(X)).all())
    True
    """
    if isinstance(estimator, Module):
        if sample_weight is not None or params is not None:
            raise ValueError("For a torch module, put any weights in the loss of from_torch.")
        return from_torch(estimator, X if y is None else (X, y), random_state=random_state)
    parts = Parts.of(estimator, sample_weight, params)
    check_number("n_subsets", n_subsets, at_least=4, integer=True)
    seed = 0 if random_state is None else draw_seed(random_state)
    if not parts.fitted:
        raise NotFittedError("from_fitted needs a fitted estimator. Call fit on it first.")
    model = unwrap(parts, X, y).model
    if not parts.ours and isinstance(fit := model._fit, CloneFit) and fit.retrains:
        trainer = replace(fit.trainer, n_subsets=int(n_subsets), seed=seed)
        model._fit = fit = replace(fit, trainer=trainer)
        fit.warn_if_doubtful()
    return ending_in(estimator, copy.deepcopy(model) if parts.ours else model)
