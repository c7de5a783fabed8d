"""``from_fitted``."""

import copy
from typing import Any

from sklearn.exceptions import NotFittedError

from memorable.estimators.pipelines import ending_in
from memorable.estimators.unwrap import Parts, unwrap
from memorable.fit import HasEffects


def from_fitted(
    estimator: Any, X: Any, y: Any, sample_weight: Any = None, *, params: Any = None
) -> Any:
    """Ask about the training rows of a model that another library fitted.

    The result predicts as ``estimator`` does, and has the methods of this package's estimators.
    ``estimator`` is not changed. Read more in the :doc:`guide </guide/your_model>`.

    Parameters
    ----------
    estimator : fitted estimator, Pipeline or search
        It must end in one of these:

        - ``LinearRegression``, ``Ridge``, ``RidgeClassifier``, ``LogisticRegression``, their
          ``CV`` forms, ``PoissonRegressor``, ``GammaRegressor`` or ``TweedieRegressor``, with an
          L2 penalty or none;
        - a skorch classifier or regressor;
        - a random forest, extra trees, ``GradientBoosting*``, ``HistGradientBoosting*``, or an
          estimator of LightGBM or XGBoost. These give ``influence``, with their splits held fixed,
          but no leverage and no leave-one-out predictions.
    X, y : array-like
        The rows that it was fitted on, and their labels or targets. Other rows are refused.
    sample_weight : array-like of shape (n_rows,), default=None
        The weights that it was fitted with, without any ``class_weight``.
    params : dict, default=None
        The other arguments that its ``fit`` was given, as in scikit-learn's cross-validation.

    Returns
    -------
    model : estimator or Pipeline
        One of this package's estimators, fitted. For a Pipeline, a copy of it that ends in one.

    Warns
    -----
    ConvergenceWarning
        If the model stopped far short of its optimum.

    See Also
    --------
    LocalDatamodel : Measures the rows of any estimator, by retraining.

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
    parts = Parts.of(estimator, sample_weight, params)
    parts.require(HasEffects)
    if not parts.fitted:
        raise NotFittedError("from_fitted needs a fitted estimator. Call fit on it first.")
    model = unwrap(parts, X, y).model
    return ending_in(estimator, copy.deepcopy(model) if parts.ours else model)
