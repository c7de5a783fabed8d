"""The effect of each row, or of each group, on one number that is computed from held-out rows."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from memorable.devices import CPU, Array, to_tensor
from memorable.fit.fit import Fit, HasEffects
from memorable.fit.group_removal import GroupRemoval
from memorable.fit.outputs import encode_targets
from memorable.likelihoods import Likelihood
from memorable.rows import Rows
from memorable.validation import check_sample_weight

METRICS = ("loss", "error")

_HOW_TO_WRITE = (
    "metric(y, prediction) gets torch tensors, and must return one number that is computed from "
    "prediction by torch's differentiable operations. For accuracy, or any other scikit-learn "
    "scorer, use LocalDatamodel(scoring=...)."
)


@dataclass(frozen=True)
class Metric:
    """A function of the latents ``(m, C)`` of the held-out rows. It is computed on the CPU."""

    #: One of ``METRICS``, or the user's function.
    choice: str | Callable[..., Any]
    likelihood: Likelihood
    #: ``(m, C)``; only the user's function can do without it.
    target: Any
    #: ``(m,)``, if the rows are weighted.
    weight: Tensor | None

    @classmethod
    def of(cls, fit: Fit, X: Rows, y: Any, choice: Any, weight: Any = None) -> "Metric":
        """The metric at validated queries, with the user's labels or targets."""
        target = None if y is None else to_tensor(encode_targets(fit, y, X.shape[0]), CPU)
        given = None if weight is None else to_tensor(check_sample_weight(weight, X.shape[0]), CPU)
        return cls(choice, fit.judged_by, target, given)

    def __call__(self, latent: Tensor) -> Tensor:
        likelihood, target = self.likelihood, self.target
        if self.choice == "loss":
            return self._shares(latent) @ likelihood.loss(latent, target)
        if not isinstance(self.choice, str):
            return self._ask(self.choice, latent)
        if likelihood.classifies:
            return self._shares(latent) @ torch.sigmoid(-likelihood.margin(latent, target))
        errors: Tensor = (likelihood.mean(latent) - target).square().mean(1)
        return self._shares(latent) @ errors

    def of_fit(self, fit: Fit) -> float | None:
        """The metric from the model itself, where its latents may not give that."""
        return None

    def after(self, latent: Tensor, fall: Tensor) -> Tensor:
        """The metric once the latents have fallen by an estimate."""
        return self(latent - fall)

    def _shares(self, latent: Tensor) -> Tensor:
        weight = latent.new_ones(len(latent)) if self.weight is None else self.weight
        return weight / weight.sum()

    def gradient(self, latent: Tensor) -> Tensor:
        """``(m, C)``."""
        if self.choice == "loss":
            return -self.likelihood.residual(latent, self.target) * self._shares(latent)[:, None]
        with torch.inference_mode(False), torch.enable_grad():
            target = None if self.target is None else self.target.clone()
            latent = latent.clone().requires_grad_()
            weight = None if self.weight is None else self.weight.clone()
            value = Metric(self.choice, self.likelihood, target, weight)(latent)
            if not value.requires_grad:
                raise ValueError(f"The metric has no gradient. {_HOW_TO_WRITE}")
            (gradient,) = torch.autograd.grad(value, latent)
        if not (value.isfinite() and gradient.isfinite().all()):
            raise ValueError("The metric or its gradient is not finite at the model's predictions.")
        if not gradient.any() and not isinstance(self.choice, str):
            raise ValueError(f"The metric's gradient is 0 for every prediction. {_HOW_TO_WRITE}")
        return gradient

    def _ask(self, function: Callable[..., Any], latent: Tensor) -> Tensor:
        likelihood, y = self.likelihood, self.target
        if likelihood.classifies:
            prediction = likelihood.logits(latent).softmax(-1)
            y = None if y is None else likelihood.logits(y).argmax(-1)
        else:
            prediction = likelihood.mean(latent).squeeze(-1).clone()
            y = None if y is None else y.squeeze(-1).clone()
        try:
            weighted = {} if self.weight is None else {"sample_weight": self.weight.clone()}
            value = function(y, prediction, **weighted)
        except (RuntimeError, TypeError, ValueError) as error:
            raise ValueError(f"The metric failed ({error}). {_HOW_TO_WRITE}") from error
        if not isinstance(value, Tensor) or value.numel() != 1:
            raise ValueError(f"The metric did not return a tensor of one number. {_HOW_TO_WRITE}")
        return value.reshape(())


def row_effects(fit: HasEffects, X: Rows, metric: Metric) -> Array:
    """The metric with each row minus without it ``(n,)``, to first order in the predictions."""
    fit.warn_if_doubtful()
    return fit.total_effects(X, metric.gradient(fit.latent(X).cpu()).to(fit.device))


def group_effects(removal: GroupRemoval, X: Rows, metric: Metric) -> Array:
    """The metric with each group minus without it ``(G,)``; it is computed anew for each."""
    latent, result = removal.whole.latent(X).cpu(), np.full(len(removal.groups), np.nan)
    whole, own, real = float(metric(latent)), metric.of_fit(removal.whole), {}

    def watch(group: int, refit: Fit) -> None:
        if own is not None and (score := metric.of_fit(refit)) is not None:
            real[group] = own - score

    for run, effects in removal.effects(X, watch):
        for group, fall in enumerate(effects.cpu().transpose(0, 1), run.start):
            if group in real:
                result[group] = real[group]
            elif not fall.isnan().any():
                result[group] = whole - float(metric.after(latent, fall))
    return result
