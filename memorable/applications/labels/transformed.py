"""Targets that a model transforms are judged where the regressor inside measures its errors."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from sklearn.base import clone
from sklearn.compose import TransformedTargetRegressor
from sklearn.dummy import DummyRegressor
from sklearn.linear_model import LinearRegression

from memorable.applications.labels.judgement import Judgement
from memorable.devices import Array
from memorable.estimators.pipelines import ending_in, take_apart
from memorable.validation import check_targets


@dataclass(frozen=True)
class Transformed:
    """An estimator without its ``TransformedTargetRegressor``, and the targets that it takes."""

    estimator: Any
    target: Array
    change: Any

    @classmethod
    def of(cls, estimator: Any, y: Any) -> Self | None:
        """``None`` for a model that leaves its targets alone."""
        wrapper = take_apart(estimator)[1]
        if not isinstance(wrapper, TransformedTargetRegressor) or y is None:
            return None
        given, inner = check_targets(y), getattr(wrapper, "regressor_", wrapper.regressor)
        if not hasattr(wrapper, "transformer_"):
            wrapper = clone(wrapper).set_params(regressor=DummyRegressor()).fit(given, given)
        target = np.asarray(wrapper.transformer_.transform(given.reshape(len(given), -1)))
        bare = ending_in(estimator, LinearRegression() if inner is None else inner)
        return cls(bare, target[:, 0] if target.shape[1] == 1 else target, wrapper.transformer_)

    def undo(self, judgement: Judgement) -> Judgement:
        """With the predictions in the units of y."""
        values = judgement.predicted.reshape(len(self.target), -1).copy()
        known = ~np.isnan(values).any(1)
        values[known] = self.change.inverse_transform(values[known])
        predicted = values.reshape(judgement.predicted.shape)
        return replace(judgement, predicted=predicted, suggested=predicted)
