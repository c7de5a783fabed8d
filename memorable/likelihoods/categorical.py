"""Class labels. No probability is subtracted from 1, so saturated logits keep their digits."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from memorable.codec import stored
from memorable.devices import Array, as_output, to_numpy
from memorable.likelihoods import quadrature
from memorable.likelihoods.base import MASKED_LATENT, Expectations, Likelihood


class Categorical(Likelihood):
    """What two classes and many share."""

    name = "categorical"
    classifies = True
    methods = (*Likelihood.methods, "predict_proba", "predict_log_proba", "decision_function")

    def loss(self, latent: Tensor, target: Tensor) -> Tensor:
        return -logsigmoid(self.margin(latent, target))

    def residual(self, latent: Tensor, target: Tensor) -> Tensor:
        missed = torch.sigmoid(-self.margin(latent, target))
        return missed[..., None] * self.margin_gradient(latent, target)

    def respond(self, latent: Tensor, method: str, classes: Array | None) -> Array:
        logits = self.logits(latent)
        if method == "predict":
            codes = to_numpy(logits.argmax(-1))
            return codes if classes is None else classes[codes]
        if method == "predict_proba":
            return as_output(logits.softmax(-1))
        return as_output(logits.log_softmax(-1) if method == "predict_log_proba" else latent)

    def rough_residual(self, latent: Tensor, target: Tensor) -> Tensor:
        return target - self.mean(latent)

    def level(self, target: Tensor, weight: Tensor) -> Tensor:
        return torch.zeros_like(target[0])


@stored("likelihood.bernoulli")
@dataclass(frozen=True)
class Bernoulli(Categorical):
    """Two classes, with one latent output: the logit of the second."""

    def logits(self, latent: Tensor) -> Tensor:
        return torch.cat([torch.zeros_like(latent), latent], -1)

    def margin(self, latent: Tensor, target: Tensor) -> Tensor:
        return ((2 * target - 1) * latent)[..., 0]

    def margin_gradient(self, latent: Tensor, target: Tensor) -> Tensor:
        return (2 * target - 1) * torch.ones_like(latent)

    def curvature(self, latent: Tensor, target: Tensor | None = None) -> Tensor:
        return (torch.sigmoid(latent) * torch.sigmoid(-latent))[..., None]

    def mean(self, latent: Tensor) -> Tensor:
        return torch.sigmoid(latent)

    def link(self, mean: Tensor) -> Tensor:
        return mean.logit()

    def encode(self, y: Array) -> Array:
        return y[:, None].astype(np.float64)

    def nearest_target(self, target: Tensor) -> Tensor:
        return target.clamp(0, 1)

    def outcomes(self, target: Array) -> Array:
        return np.hstack([1 - target, target])

    def free_outputs(self, seen: Array, n_outputs: int) -> tuple[Array, Array]:
        return super().free_outputs(seen, 1)[0], np.diff(np.where(seen, 0, MASKED_LATENT))

    def expect(self, mean: Tensor, variance: Tensor, target: Tensor) -> Expectations:
        sign = 2 * target[:, 0] - 1
        margin = sign * mean[:, 0]
        loss, log_rarer, slope = quadrature.logistic(margin.abs(), variance[:, 0])
        missed = torch.where(margin > 0, log_rarer.exp(), -log_rarer.expm1())
        loss = loss + (-margin).clamp(min=0)
        return Expectations(loss, (sign * missed)[:, None], slope[:, None, None])

    def predictive_latent(self, mean: Tensor, variance: Tensor) -> Tensor:
        log_rarer = quadrature.logistic(mean[:, 0].abs(), variance[:, 0])[1][:, None]
        return mean.sign() * (torch.log1p(-log_rarer.exp()) - log_rarer)


@stored("likelihood.softmax")
@dataclass(frozen=True)
class Softmax(Categorical):
    """Three classes or more, with one latent output each."""

    n_classes: int

    competing = True

    def logits(self, latent: Tensor) -> Tensor:
        return latent

    def margin(self, latent: Tensor, target: Tensor) -> Tensor:
        return (latent * target).sum(-1) - _rivals(latent, target).logsumexp(-1)

    def margin_gradient(self, latent: Tensor, target: Tensor) -> Tensor:
        return target - _rivals(latent, target).softmax(-1)

    def curvature(self, latent: Tensor, target: Tensor | None = None) -> Tensor:
        p = latent.softmax(-1)
        whole = -p[..., :, None] * p[..., None, :]
        whole.diagonal(dim1=-2, dim2=-1).copy_(self.curvature_diagonal(latent))
        return whole

    def curvature_diagonal(self, latent: Tensor, target: Tensor | None = None) -> Tensor:
        p, top = latent.softmax(-1), latent.argmax(-1, keepdim=True)
        return p * (1 - p).scatter(-1, top, p.scatter(-1, top, 0.0).sum(-1, keepdim=True))

    def bend(self, latent: Tensor, step: Tensor) -> Tensor:
        p = latent.softmax(-1)
        return (p * (step - (p * step).sum(-1, keepdim=True)).square()).sum(-1)

    def mean(self, latent: Tensor) -> Tensor:
        return latent.softmax(-1)

    def link(self, mean: Tensor) -> Tensor:
        return mean.log()

    def curvature_root(self, curvature: Tensor) -> Tensor:
        # The rows of the curvature sum to zero, so the last column follows from the rest.
        size = curvature.diagonal(dim1=1, dim2=2).sum(1).clamp(min=1e-300)[:, None, None]
        jitter = 1e-14 * torch.eye(self.n_classes - 1, dtype=size.dtype, device=size.device)
        upper = torch.linalg.cholesky_ex(curvature[:, :-1, :-1] / size + jitter).L.mT * size.sqrt()
        return torch.cat([upper, -upper.sum(2, keepdim=True)], 2)

    def step_length(self, step: Tensor) -> Tensor:
        return step.amax(-1) - step.amin(-1)

    def encode(self, y: Array) -> Array:
        return np.eye(self.n_classes)[y]

    def nearest_target(self, target: Tensor) -> Tensor:
        target = target.clamp(min=0)
        return target / target.sum(1, keepdim=True)

    def outcomes(self, target: Array) -> Array:
        return target

    def free_outputs(self, seen: Array, n_outputs: int) -> tuple[Array, Array]:
        # Helmert's contrasts among the classes that are seen.
        row, rank = np.arange(seen.sum())[:, None], np.arange(1, seen.sum())
        contrasts = ((row < rank) - rank * (row == rank)) / np.sqrt(rank * (rank + 1))
        return np.eye(n_outputs)[:, seen] @ contrasts, np.where(seen, 0, MASKED_LATENT)

    def rough_residual(self, latent: Tensor, target: Tensor) -> Tensor:
        if latent.ndim < 3:
            return super().rough_residual(latent, target)
        # Over a short last axis, softmax is far slower.
        return latent.mT.softmax(-2).neg_().add_(target.mT).mT

    def loss_and_residual(self, latent: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        # Unlike torch's softmax, these steps stay fast whichever axis is last in memory.
        shifted = latent - latent.amax(-1, keepdim=True)
        own = (shifted * target).sum(-1)
        total = shifted.exp_().sum(-1, keepdim=True)
        return total[..., 0].log() - own, shifted.mul_(-1 / total).add_(target)

    def expect(self, mean: Tensor, variance: Tensor, target: Tensor) -> Expectations:
        normalizer, log_p, pairs = quadrature.softmax(mean, variance)
        rivals = log_p.exp() * (1 - target)
        return Expectations(
            normalizer - (mean * target).sum(1),
            target * rivals.sum(1, keepdim=True) - rivals,
            torch.diag_embed(pairs.sum(2)) - pairs,
        )

    def predictive_latent(self, mean: Tensor, variance: Tensor) -> Tensor:
        (log_p,) = quadrature.softmax(mean, variance, slice(1, 2))
        return log_p - log_p.mean(1, keepdim=True)


def _rivals(latent: Tensor, target: Tensor) -> Tensor:
    return latent + torch.log1p(-target)


def categorical(n_classes: int) -> Categorical:
    """The logit link for two classes, and softmax for more."""
    return Bernoulli() if n_classes == 2 else Softmax(n_classes)
