"""scikit-learn's ``RidgeClassifier``: least squares on labels written as -1 and 1."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from sklearn.base import ClassifierMixin
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.metaestimators import available_if
from torch import Tensor

from memorable.codec import stored
from memorable.devices import Array
from memorable.estimators.linear import LinearModel
from memorable.fit import Data, Trainer
from memorable.likelihoods import Categorical, Gaussian, Likelihood, categorical
from memorable.validation import check_number


@stored("foreign.signed_labels")
@dataclass(frozen=True)
class SignedLabels(Gaussian):
    """The loss is squared error. A margin reads the scores as if they were logits."""

    n_classes: int = 2

    name = "categorical"
    classifies = True
    methods = (*Likelihood.methods, "decision_function")

    @property
    def _as_logits(self) -> Categorical:
        return categorical(self.n_classes)

    def margin(self, latent: Tensor, target: Tensor) -> Tensor:
        return self._as_logits.margin(latent, (target + 1) / 2)

    def margin_gradient(self, latent: Tensor, target: Tensor) -> Tensor:
        return self._as_logits.margin_gradient(latent, (target + 1) / 2)

    def logits(self, latent: Tensor) -> Tensor:
        return self._as_logits.logits(latent)

    def respond(self, latent: Tensor, method: str, classes: Array | None) -> Array:
        return self._as_logits.respond(latent, method, classes)

    def encode(self, y: Array) -> Array:
        return np.where(self._as_logits.encode(y) > 0, 1.0, -1.0)


class RidgeOnLabels(ClassifierMixin, LinearModel):  # type: ignore[misc]
    """What ``from_fitted`` makes of a ``RidgeClassifier``. Pickles name it: never move it."""

    def __init__(
        self,
        alpha: float = 1.0,
        *,
        fit_intercept: bool = True,
        class_weight: Any = None,
        device: str | torch.device = "auto",
    ) -> None:
        self.alpha = alpha
        self.fit_intercept = fit_intercept
        self.class_weight = class_weight
        self.device = device

    predict_proba = available_if(lambda self: False)(LinearModel.predict_proba)
    predict_log_proba = available_if(lambda self: False)(LinearModel.predict_log_proba)

    def _likelihood_name(self) -> str:
        return "categorical"

    def _check_params(self) -> None:
        check_number("alpha", self.alpha, at_least=0)
        super()._check_params()

    def _tune(self, data: Data, likelihood: Likelihood) -> Trainer:
        codes, likelihood = np.asarray(data.codes), SignedLabels(n_classes=len(self.classes_))
        # "balanced" counts rows here, whatever their sample weights.
        by_class = compute_class_weight(self.class_weight, classes=self.classes_, y=data.y)
        weight = data.weight * by_class[codes]
        data = replace(data, target=likelihood.encode(codes), weight=weight, class_weight=by_class)
        trainer = self._unpenalised(data, likelihood, "auto", tol=1e-9, max_iter=10_000)
        return self._at_alpha(trainer, self.alpha, None)
