"""The steps of ``solver.py`` for many models at once, from a nearby fit and with few waits.

A check reads a few numbers from the device. It retires the models that are done, and plans the next
steps: how many, and in what precision. Those run without a wait. A poor plan costs time and not
accuracy, since the errors that it leaves count in each model's distance from its fixed point.
"""

import math
from dataclasses import dataclass, replace
from itertools import islice

import torch
from torch import Tensor

from memorable.devices import true_float32
from memorable.families.gp.covariance import Factoring, covariance_of, site_change
from memorable.families.gp.elbo import Elbo, StandIns, State, rows_present
from memorable.families.gp.solver import (
    History,
    T,
    allowed_error,
    each_tensor,
    first_state,
    look_ahead,
)
from memorable.posterior.formulas import trace

# A step is expected to shrink the distance by this factor.
_RATE = 6.0
# The steps between two checks.
_FEWEST_STEPS, _MOST_STEPS = 2, 4
# Models that take more steps than this go on without shortcuts: in float64, and without _growth.
_HASTY_STEPS = 9
# The relative error that conjugate gradients aim for, and the most that a step is trusted with.
_CG_ACCURACY, _CG_TRUSTED = 0.03, 0.3
_MOST_CG_STEPS = 64


def solve_stack(
    objective: Elbo,
    weight: Tensor,
    sites: StandIns,
    tol: float,
    max_iter: int,
    coef: Tensor | None = None,
) -> tuple[State, Tensor]:
    """As ``solve``, for each line of ``weight`` ``(k, n)``: the states and their distances.

    Of a state, only the weights, ``coef`` and the covariance are final.
    """
    size, weight = sites.shift.shape[-2], weight[:, None]
    factor = Factoring(
        objective.features[:, : objective.rank], size, mixed=True, n_models=len(weight)
    )
    # Probabilities keep six digits in float32, which a large count's loss would not.
    rough = objective.likelihood.classifies and true_float32()
    objective = replace(objective, dtype=torch.float32 if rough else torch.float64)
    state = first_state(objective, factor, weight, sites, coef)
    index = torch.arange(len(weight), device=weight.device)
    history, n_cg = History.start(state), 2 if size == 1 else 5
    step, n_iter, finished = (
        _full_step(objective, state, n_cg, None, history.careful, hasty=True),
        1,
        [],
    )
    hasty = True
    while True:
        going = (step.distance > tol) & state.elbo.isfinite() & (n_iter < max_iter)
        keep = going.nonzero()[:, 0]
        if len(keep) < len(going):
            last = replace(state, coef=state.coef + step.full[..., : state.coef.shape[2]])
            finished.append(_select((index, last, step.distance), (~going).nonzero()[:, 0]))
            if not len(keep):
                break
            index, state, step, history = _select((index, state, step, history), keep)
            if objective.remainder.ndim > 1:
                objective = replace(objective, remainder=objective.remainder[keep])
        objective = replace(objective, present=rows_present(state.weight))
        if hasty and n_iter >= _HASTY_STEPS:
            hasty, objective = False, replace(objective, dtype=torch.float64)
            history = History.start(state)
            state = objective.state(state.weight, state.covariance, state.coef)
            step = _full_step(objective, state, n_cg, None, history.careful, hasty=False)
        news = step.distance.median(), state.covariance.rounding.max(), step.cg_error.max()
        usual, rounding, worst_cg = torch.stack(news).nan_to_num(1e9, 1e9).tolist()
        n_cg = min(_MOST_CG_STEPS, n_cg * (2 if worst_cg > _CG_TRUSTED / 2 else 1))
        count = min(
            max(math.ceil(math.log(max(1, usual / tol), _RATE)), _FEWEST_STEPS), _MOST_STEPS
        )
        near = None
        for taken in range(min(count, max_iter - n_iter)):
            coef, precision = history.propose(state, step.full)
            expected = usual / _RATE**taken
            # In float32 whole, or else as a change from a step in float64, once that is small.
            in_float32 = rounding <= allowed_error(expected, tol) or near is not None
            if factor.rough is not None and in_float32:
                covariance = covariance_of(factor.rough, state.weight, precision, near)
            else:
                covariance = covariance_of(factor.exact, state.weight, precision, None)
                near = covariance if rounding * min(1, expected) <= tol / 2 else None
            state = history.judge(objective.state(state.weight, covariance, coef), state)
            step = _full_step(objective, state, n_cg, step, history.careful, hasty=hasty)
            n_iter += 1
    merged = each_tensor(lambda *parts: torch.cat(parts), *finished)
    _, state, distance = _select(merged, merged[0].argsort())
    return state, torch.where(state.elbo.isfinite(), distance, torch.inf)


@dataclass(frozen=True)
class _Step:
    """The undamped step of ``coef`` and the sites, side by side; the rest is ``(k,)``."""

    full: Tensor
    length: Tensor
    #: Its length over that of the step before.
    rate: Tensor
    #: What is expected to be left once it is taken.
    distance: Tensor
    cg_error: Tensor


def _full_step(
    objective: Elbo,
    state: State,
    n_cg: int,
    before: _Step | None,
    careful: Tensor,
    *,
    hasty: bool,
) -> _Step:
    of_coef, error = next(islice(objective.newton_steps(state, _CG_ACCURACY), n_cg, None))
    moved, covariance = of_coef @ objective.features.T, state.covariance
    if hasty:
        wanted = state.wanted * _growth(objective, state, moved.mT).mT
    else:
        wanted = look_ahead(objective, state, of_coef, careful)[2]
    length = moved.abs().amax((1, 2)).maximum(site_change(state.weight, covariance, wanted))
    rate = slower = torch.full_like(length, 0.5)
    if before is not None:
        rate = (length / before.length).nan_to_num(1)
        slower = rate.maximum(before.rate)
    # Steps shrink about geometrically, so the last few say what this one leaves.
    distance = (length * (2 * slower).clamp(0.4, 3)).maximum(covariance.error)
    distance = torch.where(error <= _CG_TRUSTED, distance, distance.clamp(min=1))
    full = torch.cat([of_coef, wanted - covariance.precision], 2)
    return _Step(full, length, rate, distance, error)


def _growth(objective: Elbo, state: State, moved: Tensor) -> Tensor:
    """About the factor ``(k, n, C)`` by which the curvatures change when the means move.

    The plain likelihood stands in, at the latent that has the same expected target, so a step takes
    one quadrature and not two. The factor is 1 at the fixed point, which so stays where it is.
    """
    likelihood, dtype = objective.likelihood, objective.dtype
    latent = likelihood.link(objective.target - state.residual.mT).to(dtype)
    before = likelihood.curvature(latent)
    response = (trace(state.curvature) / trace(before))[..., None]
    after = likelihood.curvature(latent + (response * moved).to(dtype))
    growth = after.diagonal(dim1=2, dim2=3) / before.diagonal(dim1=2, dim2=3)
    return growth.nan_to_num(1, 1).clamp(0.2, 5)


def _select(tree: T, models: Tensor) -> T:
    return each_tensor(lambda tensor: tensor[models], tree)
