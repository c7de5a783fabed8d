"""What a meta-estimator passes through to its ``estimator_``, the model fitted on all rows."""

import copy
from typing import Any

from sklearn.utils import get_tags
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from memorable.estimators.pipelines import last_step


def attribute(name: str, *, of_last_step: bool = False) -> property:
    """A fitted attribute."""

    def read(self: Any) -> Any:
        check_is_fitted(self)
        return getattr(last_step(self.estimator_) if of_last_step else self.estimator_, name)

    return property(read, doc=f"``{name}`` of the model fitted on all rows.")


def method(name: str) -> Any:
    """A prediction method, which exists where the model has it."""

    def call(self: Any, X: Any) -> Any:
        check_is_fitted(self)
        return getattr(self.estimator_, name)(X)

    call.__name__ = call.__qualname__ = name
    call.__doc__ = f"""Call ``{name}`` on the model fitted on all rows.

        Parameters
        ----------
        X : array-like of shape (n_queries, n_features)
            Any rows that the wrapped estimator takes.

        Returns
        -------
        predictions : ndarray
            As from ``estimator_.{name}``.
        """
    return available_if(lambda self: hasattr(inner(self), name))(call)


def inner(estimator: Any) -> Any:
    """The wrapped model: the fitted one, if there is one."""
    return getattr(estimator, "estimator_", estimator.estimator)


def adopt_tags(tags: Any, model: Any) -> Any:
    """``tags``, changed to take the same data as ``model`` and be the same kind of estimator."""
    own = copy.deepcopy(get_tags(model))
    for name in (
        "estimator_type",
        "classifier_tags",
        "regressor_tags",
        "input_tags",
        "target_tags",
    ):
        setattr(tags, name, getattr(own, name))
    tags.target_tags.required = True
    return tags
