"""Several labels for each row, each of which is there or not."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import softplus

from memorable.codec import stored
from memorable.devices import Array
from memorable.likelihoods.base import Likelihood


@stored("likelihood.each_label")
@dataclass(frozen=True)
class EachLabel(Likelihood):
    """One logit for each label. No class wins, so it is explained as several targets are."""

    name = "multi-label"
    methods = (*Likelihood.methods, "predict_proba", "decision_function")

    def loss(self, latent: Tensor, target: Tensor) -> Tensor:
        return softplus((1 - 2 * target) * latent).sum(-1)

    def residual(self, latent: Tensor, target: Tensor) -> Tensor:
        return target - self.mean(latent)

    def curvature(self, latent: Tensor, target: Tensor | None = None) -> Tensor:
        return torch.diag_embed(self.mean(latent) * self.mean(-latent))

    def mean(self, latent: Tensor) -> Tensor:
        return latent.sigmoid()

    def link(self, mean: Tensor) -> Tensor:
        return mean.logit()

    def respond(self, latent: Tensor, method: str, classes: Array | None) -> Array:
        found = super().respond(latent, "latent" if method == "decision_function" else method, None)
        return (found > 0.5).astype(int) if method == "predict" else found

    def encode(self, y: Array) -> Array:
        if not np.isin(y, (0, 1)).all():
            raise ValueError(
                "A classifier's y must be one column of labels, or columns of 0 and 1."
            )
        return super().encode(y)
