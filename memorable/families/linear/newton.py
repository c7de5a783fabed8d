"""Solving one linear model to its true optimum.

Rounds of L-BFGS alternate with factoring ``H``, each round about as costly as one factoring. With
a fresh factor the first step of a round is Newton's. Only such a step can declare convergence,
because a stale factor can hide a stall; the last factor then serves as the posterior.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import cast

from torch import Tensor
from tqdm.auto import tqdm

from memorable.codec import stored
from memorable.families.linear.descent import descend, dot
from memorable.families.linear.design import Design
from memorable.families.linear.objective import LinearPosterior, Objective

# With many rows, the first rounds factor a sample of them: this many for each feature.
_SKETCH_ROWS, _SKETCHES = 16, 5
# A step this small that no longer shrinks is rounding error.
_ROUNDING_STEP = 1e-5
# With no penalty, a loss that can fall by less than this while logits still run has no minimum.
_FLAT = 1e-7


@stored("linear.optimum")
@dataclass(frozen=True)
class Optimum:
    """Where the solver stopped."""

    #: ``(1, R, d)``
    weights: Tensor
    posterior: LinearPosterior
    #: The relative rounding error of the posterior's inverse.
    error: float
    n_steps: int
    #: "converged", "separable" or "max_iter"
    status: str
    #: The largest change of a latent that one more Newton step would make, over 1 + its size.
    leftover: float

    @property
    def design(self) -> Design:
        """The coordinates of the weights."""
        return cast(Design, self.posterior.feature_map)


def solve(
    objective: Objective,
    form: str,
    weight: Tensor,
    start: Tensor,
    precondition: Callable[[Tensor], Tensor],
    tol: float,
    max_iter: int,
) -> Optimum:
    """Minimise from ``start``, at first with a rough preconditioner."""
    per_round = max(8, start.numel() // 16) if form == "exact" else 100
    tall = form == "exact" and len(weight) > max(5000, 4 * _SKETCH_ROWS * start.shape[2])
    unit = float(weight.sum() / (weight > 0).sum())  # the size of one row's loss
    unit *= 1.0 if objective.likelihood.classifies else objective.constant(weight)[1]
    weights, n_steps, previous, fresh = start, 0, math.inf, False

    def is_done(gradient: Tensor, direction: Tensor) -> Tensor:
        progress.update()
        return -dot(gradient, direction) <= goal

    def run(length: int, *, rescale: bool) -> bool:
        nonlocal weights, n_steps
        length = min(length, max_iter - n_steps)
        weights, done, taken = descend(
            objective, weights, weight[None], precondition, is_done, length, rescale=rescale
        )
        n_steps += max(1, taken)
        return bool(done) or n_steps >= max_iter

    # With no penalty, pause where separation would show, before curvatures underflow.
    floor = _FLAT * unit / 10 if objective.delta == 0 else 0.0
    goal = max(floor, unit * (tol / 10) ** 2)
    with tqdm(desc="Fitting", unit="step", delay=5, mininterval=1, leave=False) as progress:
        for sketches in range(_SKETCHES + 1 if tall else 0):
            if sketches:
                sketch = objective.sketch(weights, weight, _SKETCH_ROWS * start.shape[2])
                precondition = objective.preconditioner(sketch)
            if run(max(8, per_round // 4) if sketches else 10, rescale=True):
                break
        while True:
            if fresh or not tall:
                run(per_round, rescale=form != "exact" or not fresh)
            posterior, error = objective.factor(form, weights, weight)
            precondition, fresh = objective.preconditioner(posterior), True
            gradient = objective.evaluate(weights, weight[None])[1]
            step = -precondition(gradient)
            latent = objective.latent(weights)
            moved = objective.latent(weights + step) - latent
            leftover = float((moved.abs() / (1 + latent.abs())).max())
            decrement = float(-dot(gradient, step))
            if leftover <= tol or _ROUNDING_STEP > leftover > previous / 2:
                final = weights + step if form == "exact" else weights
                return Optimum(final, posterior, error, n_steps, "converged", leftover)
            if objective.delta == 0 and decrement < _FLAT * unit and moved.abs().max() > 0.1:
                return Optimum(weights, posterior, error, n_steps, "separable", leftover)
            if n_steps >= max_iter or math.isnan(leftover):
                return Optimum(weights, posterior, error, n_steps, "max_iter", leftover)
            # The decrement falls as the square of the distance that is left.
            goal, previous = decrement * (tol / 10 / leftover) ** 2, leftover
            if decrement > 10 * floor:
                goal = max(goal, floor)
