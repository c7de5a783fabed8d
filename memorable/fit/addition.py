"""Rows that were not fitted: what adding them would change, and how they would score.

The fitted rows' losses stay quadratic, and the new rows' own losses are solved exactly. One Newton
step would overshoot for a row that the model gets badly wrong, whose curvature is near 0 until its
latent moves.
"""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from memorable.devices import CPU, Array, as_output, to_numpy, to_tensor
from memorable.exceptions import UnreliableScoresWarning, name_rows
from memorable.fit.change import Change, require_defined, untrusted
from memorable.fit.data import Data
from memorable.fit.outputs import encode_targets
from memorable.fit.with_posterior import HasPosterior
from memorable.memory import chunks
from memorable.posterior import formulas
from memorable.rows import Rows, join_rows

# Newton's method stops when no latent moves by more than this, or after so many steps.
_SETTLED, _MOST_STEPS = 1e-5, 60
# What stands in for the infinite variance of a direction that no row and no penalty holds.
_UNBOUNDED = 1e12


def new_rows(fit: HasPosterior, X: Rows, y: Any) -> Data:
    """Validated rows with the user's labels or targets, weighted as the fit weights its classes."""
    data, target = fit.data, encode_targets(fit, y, X.shape[0], "new rows")
    if data.classes is None:
        return Data(X, target, np.ones(len(target)))
    codes = to_numpy(fit.likelihood.logits(to_tensor(target, CPU)).argmax(1))
    weight = np.ones(len(codes)) if data.class_weight is None else data.class_weight[codes]
    return Data(X, target, weight, codes, data.classes)


def predict_with(
    fit: HasPosterior, X: Rows, new: Data, without: Array, method: str, *, refine: bool
) -> Array:
    """Predict with the ``new`` rows added and the training rows ``without`` left out."""
    posterior, without = fit.posterior, without[fit.weight[without] > 0]
    if refine or fit.unspanned(new.X).any():
        return _refit(fit, new, without).predict(X, method)
    fit.data.check_unchanged()
    old, k = Change.without(fit, without), len(without)
    Z = join_rows([old.Z, new.X]) if k else new.X
    change = replace(old, Z=Z, weight=old.weight - float(new.weight.sum()))
    own = _OwnLosses.of(fit, new.X, new.target, new.weight, change.drift(new.X))

    # The latents of Z rise by the effects of ``steps``, and each step must equal its row's pull.
    steps = old.pull.new_zeros(Z.shape[0], *old.pull.shape[1:])
    rise, variance = torch.zeros_like(steps), own.variance
    for _ in range(_MOST_STEPS):
        residual, curvature = own.at(rise[k:], variance)
        held = torch.cat([old.held, -curvature])
        wanted = torch.cat([formulas.product(old.held, rise[:k]) - old.pull, residual])
        further, moved = posterior.joint_steps(Z, held, wanted - steps)
        require_defined(moved)
        change = replace(change, held=held, pull=formulas.product(held, rise) - wanted)
        variance = partial(_variance_after, change, new.X)
        length = fit.likelihood.step_length(moved[k:]).max()
        share = own.share(length)
        steps, rise = steps + share * further, rise + share * moved.reshape(rise.shape)
        if settled := fit.likelihood.quadratic or bool(length < _SETTLED):
            break
    fall = change.drift(X) - posterior.total_effect(X, Z, steps)
    off = untrusted(change, X, fall, method) | (not settled)
    if off.any():
        warnings.warn(
            "These rows change the model too much for the formula, so the answer may be far from "
            f"a refit's for query {name_rows(off)}. Pass refine=True to refit.",
            UnreliableScoresWarning,
            stacklevel=3,
        )
    return fit.respond(fit.latent(X) - fall, partial(_variance_after, change, X), method)


def score_rows(fit: HasPosterior, X: Rows, y: Any) -> dict[str, Array]:
    """The columns that ``diagnostics`` would give each of these rows, had it alone been added."""
    size, new = fit.scores.steps.shape[1], None if y is None else new_rows(fit, X, y)
    parts, found, unspanned = list(chunks(X.shape[0], 8 * size * size)), [], fit.unspanned(X)
    for part in tqdm(parts, desc="Scoring", unit="chunk", delay=5, leave=False):
        given = (None, np.ones(part.stop - part.start))
        target, weight = given if new is None else (new.target[part], new.weight[part])
        own = _OwnLosses.of(fit, X[part], target, weight, 0.0)
        found.append(_score_each(own, X[part], to_tensor(unspanned[part], fit.device, None)))
    residual, leverage, curvature = (torch.cat(each) for each in zip(*found, strict=True))
    n_averaged = 1 if fit.likelihood.classifies else size
    columns = {"leverage": leverage / n_averaged, "lambda": curvature / n_averaged}
    if new is not None:
        columns["residual"] = residual if residual.shape[1] == 1 else residual.norm(dim=1)
    return {name: as_output(column.reshape(-1, 1)) for name, column in columns.items()}


@dataclass(frozen=True)
class _OwnLosses:
    """The losses of k new rows, as functions of how far their latents rise."""

    fit: HasPosterior
    latent: Tensor
    #: Without it, a row's curvature is the expected one, and it pulls nowhere.
    target: Tensor | None
    #: ``(k, 1, 1)``
    weight: Tensor
    #: ``fit.variance`` before any row is added; computed only for a family that asks.
    variance: Callable[[], Tensor]

    @classmethod
    def of(
        cls, fit: HasPosterior, X: Rows, target: Array | None, weight: Array, fall: Tensor | float
    ) -> "_OwnLosses":
        known = None if target is None else to_tensor(target, fit.device)
        scale = to_tensor(weight, fit.device)[:, None, None]
        return cls(fit, fit.latent(X) - fall, known, scale, cache(lambda: fit.variance(X)))

    def unweighted(self, rise: Tensor, variance: Callable[[], Tensor]) -> tuple[Tensor, Tensor]:
        """Residuals ``(k, B, T)`` and curvatures ``(k, B, B)``, after a ``rise`` ``(k, B, T)``."""
        size, latent = rise.shape[1], self.latent + rise.flatten(1)
        residual, curvature = self.fit.derivatives(latent, variance, self.target)
        return residual.reshape(rise.shape), curvature[:, :size, :size]

    def at(self, rise: Tensor, variance: Callable[[], Tensor]) -> tuple[Tensor, Tensor]:
        """The same, times the weights."""
        residual, curvature = self.unweighted(rise, variance)
        return self.weight * residual, self.weight * curvature

    def share(self, length: Tensor) -> Tensor:
        """How much of a Newton step is safe: the curvature changes by ``exp(length)`` at most."""
        if self.fit.likelihood.quadratic:
            return torch.ones_like(length)
        return torch.where(length > 0, length.log1p() / length, 1.0)


def _score_each(own: _OwnLosses, X: Rows, unspanned: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The residual ``(k, C)``, leverage and trace of the curvature of each row, added alone."""
    fit = own.fit
    seen = fit.posterior.variance(X)
    # Only a row that is unspanned would bring the fit a new weight, and that weight's variance.
    unseen = unspanned[:, None, None] * (fit.unseen_variance(X) + torch.zeros_like(seen))
    unbounded = unspanned & (formulas.trace(unseen) == 0)
    identity = torch.eye(seen.shape[1], dtype=seen.dtype, device=seen.device)
    variance = seen + unseen + _UNBOUNDED * unbounded[:, None, None] * identity
    steps = seen.new_zeros(len(seen), *fit.scores.steps.shape[1:])
    rise, bend = torch.zeros_like(steps), torch.zeros_like(seen)

    def variance_with() -> Tensor:
        return formulas.variance_without(own.variance(), -bend * identity)

    for _ in range(_MOST_STEPS):
        before, (wanted, bend) = bend, own.at(rise, variance_with)
        further = formulas.product(formulas.removal_gain(variance, -bend), wanted - steps)
        moved = formulas.product(variance, further)
        length = fit.likelihood.step_length(moved.flatten(1))
        share = own.share(length)[:, None, None]
        steps, rise = steps + share * further, rise + share * moved
        if fit.likelihood.quadratic or (length.max() < _SETTLED and bend.allclose(before, 1e-5)):
            break
    residual, curvature = own.unweighted(rise, variance_with)
    bend = own.weight * curvature
    leverage = formulas.leverage(formulas.variance_without(variance, -bend), bend)
    return residual.flatten(1), leverage.clamp(min=0), formulas.trace(curvature)


def _variance_after(change: Change, X: Rows) -> Tensor:
    return change.at(X)[1]()


def _refit(fit: HasPosterior, new: Data, without: Array) -> HasPosterior:
    data, weight = fit.data, np.r_[fit.weight, new.weight]
    weight[without] = 0
    return fit.refit_on(
        replace(
            data,
            X=join_rows([fit.rows, new.X]),
            target=np.concatenate([data.target, new.target]),
            weight=weight,
            codes=None if data.codes is None else np.r_[data.codes, new.codes],
            index=None,
            checksum=None,
        )
    )
