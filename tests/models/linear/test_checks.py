import numpy as np
import pytest
from sklearn.utils.estimator_checks import (
    check_dataframe_column_names_consistency,
    parametrize_with_checks,
)

from memorable import MemorableGLM, MemorableLogistic, MemorableRidge


@parametrize_with_checks(
    [MemorableRidge(), MemorableLogistic(), MemorableGLM(), MemorableGLM(likelihood="gamma")]
)
def test_scikit_learns_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("estimator", [MemorableRidge(), MemorableLogistic()])
def test_column_names_are_checked(estimator):
    check_dataframe_column_names_consistency(type(estimator).__name__, estimator)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (MemorableRidge(-1), "alpha must be"),
        (MemorableRidge(np.nan), "alpha must be"),
        (MemorableRidge("auto"), "or 'loo'"),
        (MemorableRidge("loo", alphas=[1, 0]), "alphas"),
        (MemorableRidge("loo", hessian="diag"), "needs hessian='exact'"),
        (MemorableRidge(0, hessian="diag"), "needs a penalty"),
        (MemorableRidge(fit_intercept="yes"), "fit_intercept"),
        (MemorableLogistic(0), "C must be"),
        (MemorableLogistic(Cs=10), "Cs must be a list"),
        (MemorableLogistic(hessian="kron"), "hessian must be"),
        (MemorableLogistic(class_weight="even"), "class_weight must be"),
        (MemorableLogistic(class_weight={0: -1}), r"class_weight\[0\]"),
        (MemorableLogistic(class_weight={0: 0}), "fewer than two classes"),
    ],
)
def test_a_bad_parameter_is_named(model, message):
    with pytest.raises(ValueError, match=message):
        model.fit(np.arange(8.0)[:, None], [0, 1] * 4)
