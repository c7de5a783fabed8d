"""Preconditioned L-BFGS, and Newton's method, on many convex problems at once."""

from collections.abc import Callable

import torch
from torch import Tensor

from memorable.families.linear.objective import Objective
from memorable.posterior.inversion import stable_inverse
from memorable.posterior.weight_space import hessian

_HISTORY = 10
# Newton's step is followed by others under the same Hessian, which also backtrack if it was long.
_STEPS_PER_HESSIAN = 4


def descend(
    objective: Objective,
    start: Tensor,
    sample_weight: Tensor,
    precondition: Callable[[Tensor], Tensor],
    is_done: Callable[[Tensor, Tensor], Tensor],
    max_steps: int,
    *,
    rescale: bool = False,
    check_every: int = 1,
) -> tuple[Tensor, Tensor, int]:
    """Minimise from ``start`` ``(k, R, d)``; return the weights, which are done, and the steps.

    ``is_done(gradient, direction)`` says which problems to retire. Each problem backtracks on its
    own: one whose trial point is refused stays put and tries a shorter step next time, so every
    pass evaluates the stack once. ``rescale`` is for a preconditioner of unknown scale.

    Only a check waits for the device, and there is one in ``check_every`` steps. In float32 the
    objective's value would be mostly rounding, so its change is estimated from the slopes.
    """
    result, weights = start.clone(), start
    finished = torch.zeros(len(start), dtype=torch.bool, device=start.device)
    active = torch.arange(len(start), device=start.device)
    precise = start.dtype == torch.float64

    def evaluate(weights: Tensor, sample_weight: Tensor) -> tuple[Tensor, Tensor]:
        if precise:
            return objective.evaluate(weights, sample_weight)
        return weights.new_zeros(len(weights)), objective.gradient(weights, sample_weight)

    value, gradient = evaluate(weights, sample_weight)
    length, scale = torch.ones_like(value), torch.ones_like(value)
    history: list[tuple[Tensor, Tensor, Tensor]] = []
    n_steps = 0
    while True:
        direction = _direction(gradient, history, precondition, scale)
        if n_steps % check_every == 0 or n_steps == max_steps:
            done = is_done(gradient, direction)
            keep = (~done).nonzero()[:, 0]
            if len(keep) < len(active):
                result[active], finished[active] = weights + direction, done
                state = (active, weights, sample_weight, value, gradient, direction, length, scale)
                active, weights, sample_weight, value, gradient, direction, length, scale = (
                    each[keep] for each in state
                )
                history = [(s[keep], y[keep], rho[keep]) for s, y, rho in history]
        if not len(active) or n_steps == max_steps:
            result[active] = weights
            return result, finished, n_steps
        n_steps += 1

        step = _each(length) * direction
        trial = weights + step
        new_value, new_gradient = evaluate(trial, sample_weight)
        slope, new_slope = dot(gradient, step), dot(new_gradient, step)
        rise = new_value - value if precise else (slope + new_slope) / 2
        # Near the optimum the fall in value drowns in rounding, and the slope has to judge.
        accepted = (rise <= 1e-4 * slope) | (
            (rise <= 1e-11 * value.abs()) & (new_slope <= -0.8 * slope)
        )
        bend = new_slope - slope
        learned = accepted & (bend > (1e-200 if precise else 1e-30))
        change = torch.where(_each(learned), new_gradient - gradient, 0.0)
        history = [*history[1 - _HISTORY :], (step, change, torch.where(learned, 1 / bend, 0.0))]
        if rescale:
            scale = torch.where(learned, bend / dot(change, precondition(change)), scale)
        shorter = (-slope / (2 * (rise - slope))).nan_to_num(0.1).clamp(0.1, 0.5)
        length = torch.where(accepted, 1.0, length * shorter)
        value = torch.where(accepted, new_value, value)
        weights = torch.where(_each(accepted), trial, weights)
        gradient = torch.where(_each(accepted), new_gradient, gradient)


def newton(
    objective: Objective,
    start: Tensor,
    sample_weight: Tensor,
    is_done: Callable[[Tensor, Tensor], Tensor],
    max_steps: int,
) -> tuple[Tensor, Tensor]:
    """As ``descend``, with each problem's own Hessian: for problems that have few weights."""
    weights, contrasts = start.clone(), objective.contrasts
    finished = torch.zeros(len(start), dtype=torch.bool, device=start.device)
    for _ in range(max_steps // _STEPS_PER_HESSIAN):
        active = (~finished).nonzero()[:, 0]
        if not len(active):
            break
        here, scale = weights[active], sample_weight[active]
        curvature = objective.curvature(objective.latent(here)).transpose(0, 1)
        curvature = contrasts.T @ curvature @ contrasts
        inverse, _ = stable_inverse(
            hessian(objective.features, scale.T[..., None, None] * curvature, objective.penalty)
        )

        def precondition(slope: Tensor, inverse: Tensor = inverse) -> Tensor:
            return (slope.flatten(1)[:, None] @ inverse).reshape(slope.shape)

        def note(gradient: Tensor, direction: Tensor, active: Tensor = active) -> Tensor:
            # None retires midway, since the problems must stay in line with their Hessians.
            finished[active] = done = is_done(gradient, direction)
            return torch.zeros_like(done)

        steps = _STEPS_PER_HESSIAN
        weights[active] = descend(
            objective, here, scale, precondition, note, steps, check_every=steps
        )[0]
    return weights, finished


def dot(left: Tensor, right: Tensor) -> Tensor:
    """The inner product of each problem's two ``(R, d)`` arrays."""
    return (left * right).sum((1, 2))


def _each(values: Tensor) -> Tensor:
    return values[:, None, None]


def _direction(
    gradient: Tensor,
    history: list[tuple[Tensor, Tensor, Tensor]],
    precondition: Callable[[Tensor], Tensor],
    scale: Tensor,
) -> Tensor:
    """The two-loop recursion. An entry with ``rho = 0`` has no effect on its problem."""
    direction, shares = -gradient, []
    for step, change, rho in reversed(history):
        shares.append(rho * dot(step, direction))
        direction.addcmul_(_each(shares[-1]), change, value=-1)
    direction = _each(scale) * precondition(direction)
    for (step, change, rho), share in zip(history, reversed(shares), strict=True):
        direction.addcmul_(_each(share - rho * dot(change, direction)), step)
    return direction
