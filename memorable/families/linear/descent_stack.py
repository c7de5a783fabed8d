"""A linear model at many sample weights at once, from one nearby fit and its one factor."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from memorable.devices import Array, to_numpy, to_tensor
from memorable.families.linear.descent import descend, dot, newton
from memorable.families.linear.design import squared_lengths
from memorable.families.linear.newton import Optimum
from memorable.families.linear.objective import Objective
from memorable.fit import HasPosterior, Stack, StackPlan
from memorable.fit.stack import CHECK_EVERY
from memorable.memory import chunks, fits_in_memory
from memorable.posterior.features import Features
from memorable.posterior.sparse_features import SparseFeatures
from memorable.posterior.weight_space import WeightSpace
from memorable.rows import Matrix

# The estimated error in a latent at which a subset is retired.
_STACK_ACCURACY = 2e-4
# That estimate rests on a shared factor, which can hide a stall. So the bound that strong convexity
# proves, though it is far too large as a rule, must also fall below this.
_PROVEN_ERROR = 0.1
# Up to this many weights, subsets that the shared factor cannot solve get Hessians of their own.
_NEWTON_WEIGHTS, _NEWTON_STEPS = 128, 120
# The most steps in float32, and how far short of the goal they stop: the step that follows in
# float64, which alone may declare a subset solved, does the rest.
_ROUGH_STEPS, _ROUGH_DECREMENT = 30, 8.0


@dataclass(frozen=True)
class StackQueries:
    """Query rows, and the stopping rule that gives a wanted accuracy at them."""

    rows: Matrix
    features: Features
    largest_decrement: float
    largest_gradient: float
    #: The objective in float32, if that can come near this accuracy.
    rough: Objective | None


class Retrainer:
    """Solves problems that differ from ``centre``'s only in their sample weights."""

    def __init__(
        self, centre: HasPosterior, objective: Objective, optimum: Optimum, max_iter: int
    ) -> None:
        self._centre, self._objective, self._max_iter = centre, objective, max_iter
        self._start, self._posterior = optimum.weights, optimum.posterior
        self._device, self.n_weights = self._start.device, self._start.numel()

    def without_each(self, rows: Array) -> Tensor:
        """The latent ``(k, C)`` of each of these training rows, from a refit without it."""
        X, centre, latents = self._centre.rows, self._centre, []
        parts = list(chunks(len(rows), centre.data.target.size * 4))
        for part in tqdm(parts, desc="Refitting", unit="stack", delay=2, leave=False):
            weights = centre.weight * (np.arange(X.shape[0]) != rows[part, None])
            latent = self.train(weights, self.prepare(X[rows[part]], accuracy=1e-6))
            latents.append(latent.diagonal(dim1=0, dim2=1).T)
        return torch.cat(latents)

    def prepare(self, X: Matrix, accuracy: float) -> StackQueries:
        """Move queries to the device."""
        design = self._objective.design
        variance = self._posterior.variance(X).diagonal(dim1=1, dim2=2).max()
        length = squared_lengths(X, design.mean).max().sqrt()
        decrement = accuracy**2 / max(float(variance), 1e-12)
        gradient = _PROVEN_ERROR * self._objective.delta / max(float(length), 1e-12)
        return StackQueries(X, design(X).resident(), decrement, gradient, self._rough(decrement))

    def _rough(self, decrement: float) -> Objective | None:
        """The objective in float32, unless its rounding at the centre nears this decrement."""
        objective, (n, d) = self._objective, self._objective.features.shape
        dense = not isinstance(objective.features, SparseFeatures)
        if not (dense and isinstance(self._posterior, WeightSpace)):
            return None
        if not fits_in_memory(24 * n * d, self._device):
            return None
        rough, weight = objective.in_float32(), to_tensor(self._centre.weight, self._device)[None]
        error = rough.gradient(self._start.float(), weight.float())
        error = error - objective.gradient(self._start, weight)
        noise = dot(error, objective.preconditioner(self._posterior)(error))
        return rough if noise <= decrement / 4 else None

    def _approach(self, rough: Objective, scale: Tensor, decrement: float) -> Tensor:
        """Weights near the optima, found in float32; the centre's where that overflows."""
        assert isinstance(self._posterior, WeightSpace)
        posterior = replace(self._posterior, inverse=self._posterior.inverse.float())
        found = descend(
            rough,
            self._start.float().repeat(len(scale), 1, 1),
            scale.float(),
            rough.preconditioner(posterior),
            lambda gradient, direction: -dot(gradient, direction) <= _ROUGH_DECREMENT * decrement,
            min(self._max_iter, _ROUGH_STEPS),
            check_every=CHECK_EVERY,
        )[0]
        return found.double().where(found.isfinite().all((1, 2), keepdim=True), self._start)

    def train(self, weights: Array, queries: StackQueries) -> Tensor:
        """The latents ``(k, m, C)`` for sample weights ``(k, n)``; NaN where a fit fails."""
        objective, centre = self._objective, self._centre
        norms = objective.design.norms
        to_original_units = torch.where(norms > 0, norms.rsqrt(), 0.0)

        def is_done(gradient: Tensor, direction: Tensor) -> Tensor:
            size: Tensor = torch.linalg.vector_norm(gradient * to_original_units, dim=(1, 2))
            close: Tensor = -dot(gradient, direction) <= queries.largest_decrement
            return close & (size <= queries.largest_gradient)

        # A subset that loses a class, or a direction that no penalty holds, is another problem.
        seen = objective.likelihood.seen(np.r_[centre.weight[None], weights], centre.data.target)
        regular = (seen[1:] == seen[0]).all(1) & (objective.delta > 0)
        solved = self._start.repeat(len(weights), 1, 1)
        if regular.any():
            rows = to_tensor(np.flatnonzero(regular), self._device, torch.int64)
            scale = to_tensor(weights[regular], self._device)
            if queries.rough is not None:
                solved[rows] = self._approach(queries.rough, scale, queries.largest_decrement)
            solved[rows], done, _ = descend(
                objective,
                solved[rows],
                scale,
                objective.preconditioner(self._posterior),
                is_done,
                min(self._max_iter, max(30, self.n_weights // 2)),
                rescale=not isinstance(self._posterior, WeightSpace),
                check_every=CHECK_EVERY,
            )
            if self.n_weights <= _NEWTON_WEIGHTS:
                slow, most = (~done).nonzero()[:, 0], min(self._max_iter, _NEWTON_STEPS)
                n_rows, n_classes = centre.data.target.shape
                for part in chunks(len(slow), self.n_weights**2 + n_rows * n_classes**2):
                    at = slow[part]
                    solved[rows[at]], done[at] = newton(
                        objective, solved[rows[at]], scale[at], is_done, most
                    )
            regular[regular] = to_numpy(done)
        latent = objective.latent(solved, queries.features)
        for position in np.flatnonzero(~regular):
            refit = centre.refit(weights[position])
            latent[position] = refit.latent(queries.rows) if refit.converged else torch.nan
        return latent


class DescentStack(Stack):
    """Every subset starts at the centre: the fit with each candidate at part of its weight."""

    def __init__(self, plan: StackPlan, retrainer: Retrainer) -> None:
        self._plan, self._retrainer = plan, retrainer
        self._queries = retrainer.prepare(plan.queries, _STACK_ACCURACY)
        n_rows, n_outputs = plan.fit.data.target.shape
        outputs = (n_rows + plan.queries.shape[0]) * n_outputs
        self.bytes_per_model = 8 * (4 * outputs + 50 * retrainer.n_weights)
        on_cpu = plan.device.type == "cpu"
        self.best_size = int(np.clip(2**26 // self.bytes_per_model, 16, 512)) if on_cpu else 4096

    def train(self, masks: Array, seeds: Array) -> Tensor:
        return self._retrainer.train(self._plan.weights(masks), self._queries)
