"""One scikit-learn score over all the queries, as the output of a retrained model.

A score need not be smooth, so it has no gradient to guide by. A sum over the queries stands in for
it there: the mix of a few usual losses that follows the score best when the latents are shaken.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from sklearn.base import BaseEstimator
from sklearn.utils import get_tags
from torch import Tensor

from memorable.devices import CPU, Array, to_numpy, to_tensor
from memorable.estimators.foreign.readout import ask
from memorable.families.net.randomness import undisturbed
from memorable.fit.outputs import QueryOutput
from memorable.likelihoods import Likelihood
from memorable.rows import own_copy

# The latents are shaken so many times, by this much in logits or this share of a typical error.
_SHAKES, _LOGIT_SHAKE, _ERROR_SHAKE = 48, 1.5, 0.3
# A slope is the mean over so many quantiles of a query's output.
_QUANTILES = 64


class _FromLatent(BaseEstimator):  # type: ignore[misc]
    """Answers a scorer as the model with this latent at the queries would."""

    def __init__(self, score: "Score", latent: Tensor) -> None:
        self.score_, self.latent, self.answers = score, latent, dict[str, Array]()
        if score.classes is not None:
            self.classes_ = score.classes

    def __getattr__(self, method: str) -> Any:
        if "score_" not in vars(self) or method not in self.score_.methods:
            raise AttributeError(method)

        def respond(X: Any) -> Array:
            if X is not self.score_.X:
                raise ValueError("The scorer asks about rows other than the queries.")
            found = self.score_.likelihood.respond(self.latent, method, self.score_.classes)
            return self.answers.setdefault(method, found)

        respond.__name__ = method
        return respond

    def __sklearn_tags__(self) -> Any:
        return self.score_.tags


@dataclass(frozen=True)
class Score:
    """A scorer and the queries, and how the score follows from the queries' latents."""

    scorer: Any
    X: Any
    y: Any
    #: The queries' margins, or a regressor's latents; with their true targets.
    measure: QueryOutput
    classes: Array | None
    methods: tuple[str, ...]
    tags: Any
    #: Whether the latents give exactly the score.
    exact: bool = False
    #: The factor on each of ``_losses``; ``None`` if the scorer needs more than predictions.
    mix: Tensor | None = None

    @classmethod
    def of(
        cls, scorer: Any, fitted: Any, X: Any, y: Any, measure: QueryOutput, latent: Tensor
    ) -> "Score":
        """From the model of all rows, and its latent."""
        methods = tuple(name for name in measure.likelihood.methods if hasattr(fitted, name))
        measure = replace(measure, target=measure.target.cpu())
        score = cls(
            scorer, X, y, measure, getattr(fitted, "classes_", None), methods, get_tags(fitted)
        )
        if not np.isfinite(own := score.of_model(fitted)):
            raise ValueError(f"scoring gives {own} for the model fitted on all rows.")
        face = _FromLatent(score, latent.cpu())
        try:
            score.of_model(face)
        except Exception:  # a scorer of the user's own may want anything of the estimator
            return score
        exact = all(_same(got, ask(fitted, name, X)) for name, got in face.answers.items())
        return replace(score, exact=exact, mix=score._best_mix(latent.cpu()))

    @property
    def likelihood(self) -> Likelihood:
        """What turns latents into predictions."""
        return self.measure.likelihood

    def of_model(self, model: Any) -> float:
        """The score of a fitted estimator."""
        if isinstance(model, _FromLatent):
            value = self.scorer(model, self.X, self.y)
        else:
            with undisturbed():
                value = self.scorer(model, own_copy(self.X), self.y)
        if np.ndim(value) or isinstance(value, dict):
            raise ValueError(f"scoring must give one number; got {value!r}.")
        return float(value)

    def asks_for(self, latent: Tensor) -> set[str]:
        """The methods that the scorer calls."""
        self.of_model(face := _FromLatent(self, latent.cpu()))
        return set(face.answers)

    def of_latents(self, latent: Tensor) -> Array:
        """``(..., m, C)`` latents as ``(..., 1)`` scores."""
        found = [
            self.of_model(_FromLatent(self, each)) if each.isfinite().all() else np.nan
            for each in latent.cpu().reshape(-1, *latent.shape[-2:])
        ]
        return np.reshape(found, (*latent.shape[:-2], 1))

    def contract(self, effects: Array, latent: Tensor, queries: slice, spread: float) -> Array:
        """Effects ``(m, N, W)`` on some queries' outputs, as their share ``(N,)`` of the score's.

        The slopes are averaged over the outputs that other subsets would give. ``spread`` is the
        variance of a candidate's mask.
        """
        assert self.mix is not None
        effects = np.nan_to_num(effects, posinf=0, neginf=0)
        value = self.measure(latent.cpu(), queries)
        sd = to_tensor(np.sqrt(spread * np.einsum("mnw,mnw->mw", effects, effects)), CPU)
        z = torch.special.ndtri((torch.arange(_QUANTILES).double() + 0.5) / _QUANTILES)
        losses = self._losses(value + sd * z[:, None, None], queries) @ self.mix
        slopes = torch.tensordot(z / z.square().sum(), losses, 1) / sd
        return np.asarray(np.einsum("mw,mnw->n", to_numpy(slopes.nan_to_num(0, 0, 0)), effects))

    def _losses(self, value: Tensor, queries: slice = slice(None)) -> Tensor:
        """``(..., m, W, losses)``, from the queries' outputs."""
        if self.likelihood.classifies:
            parts = torch.nn.functional.softplus(-value), (value < 0).double(), (-value).sigmoid()
        else:
            error = self.likelihood.mean(value) - self.measure.target[queries]
            parts = error.square(), error.abs(), error
        return torch.stack(parts, -1)

    def _best_mix(self, latent: Tensor) -> Tensor:
        noise = to_tensor(np.random.default_rng(0).normal(size=(_SHAKES, *latent.shape)), CPU)
        size = latent.new_tensor(_LOGIT_SHAKE)
        if not self.likelihood.classifies:
            error = self.likelihood.mean(latent) - self.measure.target
            slope = self.likelihood.mean_slope(latent).diagonal(dim1=1, dim2=2)
            size = _ERROR_SHAKE * error.square().mean(0).sqrt() / slope.mean(0)
        shaken = latent + size * noise
        x, y = to_numpy(self._losses(self.measure(shaken)).sum((1, 2))), self.of_latents(shaken)
        good = np.isfinite(x).all(1) & np.isfinite(y[:, 0])
        if not good.any():
            return latent.new_zeros(x.shape[1])
        x, y = x[good] - x[good].mean(0), y[good, 0] - y[good].mean()
        unit = np.where(x.any(0), x.std(0), 1)
        return to_tensor(np.linalg.lstsq(x / unit, y, rcond=1e-8)[0] / unit, CPU)


def _same(ours: Array, theirs: Array) -> bool:
    if np.shape(ours) != np.shape(theirs) or ours.dtype.kind != "f":
        return np.array_equal(ours, theirs)
    return np.allclose(ours, theirs, rtol=1e-5, atol=1e-5 * np.std(theirs))
