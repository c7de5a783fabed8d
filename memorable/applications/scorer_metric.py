"""A scikit-learn scorer as a metric of the held-out rows' latents.

Scores such as accuracy and AUC move in steps, so they have no useful gradient. Here the rows are
cut into bins of like rows, and a bin's slope is what moving it up and down does to the score.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from sklearn.metrics import get_scorer
from sklearn.utils import get_tags
from torch import Tensor

from memorable.datamodel.scoring import Score
from memorable.devices import CPU, Array, to_numpy, to_tensor
from memorable.estimators.foreign.cloned import CloneFit
from memorable.estimators.unwrap import Subject
from memorable.fit import Fit, HasPosterior
from memorable.fit.metric import Metric
from memorable.fit.outputs import QueryOutput
from memorable.fit.removal import leads
from memorable.rows import Rows

# About so many bins, each moved by this share of the spread of the margins or the errors.
_BINS, _STEP = 64, 0.15
# The latents must give the model's own classes for this share of the rows.
_AGREEMENT = 0.98


@dataclass(frozen=True)
class ScorerMetric(Metric):
    """Higher is better, as in scikit-learn."""

    score: Score

    @classmethod
    def named(
        cls, subject: Subject, X: Rows, y: Any, name: str, weight: Any, *, refits: bool
    ) -> "ScorerMetric":
        """At validated queries. ``refits`` says that it will score nothing but real refits."""
        fit, plain = subject.fit, Metric.of(subject.fit, X, y, name, weight)
        scorer, classes = get_scorer(name), fit.data.classes
        if plain.weight is not None:
            scorer = partial(scorer, sample_weight=to_numpy(plain.weight))
        output = QueryOutput("latent", fit.likelihood, plain.target)
        score = Score(scorer, X, y, output, classes, fit.methods, get_tags(subject.model))
        by_latents = classes is not None and not (refits or isinstance(fit, HasPosterior))
        if by_latents and "predict" in score.asks_for(fit.latent(X)):
            implied = fit.likelihood.respond(fit.latent(X), "predict", classes)
            if np.mean(implied == fit.predict(X, "predict")) < _AGREEMENT:
                raise ValueError(
                    f"{fit.description} does not predict its likeliest class, so its effects do "
                    f"not give those on {name!r}. Use LocalDatamodel(scoring={name!r})."
                )
        return cls(name, fit.likelihood, plain.target, plain.weight, score)

    def __call__(self, latent: Tensor) -> Tensor:
        return to_tensor(self.score.of_latents(latent), CPU)[0]

    def of_fit(self, fit: Fit) -> float | None:
        if not isinstance(fit, CloneFit):
            return None
        return replace(self.score, X=self.score.X.values).of_model(fit.model)

    def after(self, latent: Tensor, fall: Tensor) -> Tensor:
        """Votes move in steps, so a tie stands until the fall is half of the smallest step."""
        ahead = leads(self.likelihood, latent)
        step = torch.where(ahead > 0, ahead, torch.inf).min()
        stands = (ahead == 0) & (leads(self.likelihood, latent - fall) < step / 2)
        return self(latent - fall * ~stands[:, None])

    def gradient(self, latent: Tensor) -> Tensor:
        if not self(latent).isfinite():
            raise ValueError(f"The score {self.choice!r} is not finite on the held-out rows.")
        likelihood, result = self.likelihood, torch.zeros_like(latent)
        if likelihood.classifies:
            codes = to_numpy(likelihood.logits(self.target).argmax(1))
            margins = to_numpy(likelihood.margin(latent, self.target))
            ways = [(likelihood.margin_gradient(latent, self.target), margins, codes)]
        else:  # a deviance also depends on the size of the prediction
            errors = to_numpy(
                likelihood.residual(latent, self.target) / likelihood.curvature_diagonal(latent)
            )
            ways = [
                (axis.expand_as(latent), errors[:, at], _bins(to_numpy(latent[:, at]), 4))
                for at, axis in enumerate(torch.eye(latent.shape[1], dtype=latent.dtype))
            ]
        for direction, values, kinds in ways:
            step, count = _STEP * (values.std() or 1), max(2, _BINS // len(np.unique(kinds)))
            unit = direction / direction.square().sum(1, keepdim=True)
            for kind in np.unique(kinds):
                rows = np.flatnonzero(kinds == kind)
                bins = _bins(values[rows], count)
                for members in (rows[bins == each] for each in np.unique(bins)):
                    move = torch.zeros_like(latent)
                    move[members] = step * unit[members]
                    slope = (self(latent + move) - self(latent - move)) / (2 * step)
                    result[members] += slope * direction[members] * self._parts(members)
        return result

    def _parts(self, rows: Array) -> Tensor:
        weight = torch.ones(len(rows)).double() if self.weight is None else self.weight[rows]
        return (weight / weight.sum()).nan_to_num()[:, None]


def _bins(values: Array, count: int) -> Array:
    """By quantile, with equal values together."""
    return np.searchsorted(np.quantile(values, np.arange(1, count) / count), values)
