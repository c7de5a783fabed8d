"""Natural-gradient steps to the fixed point: damped where they overshoot, and extrapolated."""

import dataclasses
import math
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from tqdm.auto import tqdm

from memorable.families.gp.covariance import Factoring, site_change
from memorable.families.gp.elbo import Objective, Sites, State

#: How many earlier steps the extrapolation combines.
MEMORY = 8
# A step may lower the ELBO by this share, which covers the error of the quadrature.
_SLACK = 1e-4
# The most relative error that rounding may ever leave in a variance.
_ROUGH = 0.02

T = TypeVar("T")


def solve(
    objective: Objective,
    weight: Tensor,
    sites: Sites,
    tol: float,
    max_iter: int,
    *,
    least_gain: float = -math.inf,
    coef: Tensor | None = None,
) -> tuple[State, Tensor, int]:
    """Maximise the ELBO for each line of ``weight`` ``(k, n)``, from ``sites`` and any ``coef``.

    Returns the states, each model's distance from its fixed point, and the number of iterations.
    The distance is the most that one more full step would change a latent mean, or a variance
    relative to itself. A model stops once that is within ``tol``, or once the step would add less
    than ``least_gain`` to its ELBO, whatever the other models do.
    """
    quadratic, weight = objective.likelihood.quadratic, weight[:, None]
    factor = Factoring(
        objective.features[:, : objective.rank], sites.shift.shape[-2], mixed=not quadratic
    )
    covariance = factor(weight, sites.precision.expand(len(weight), -1, -1), _ROUGH)
    if coef is None:
        coef = objective.coef_under(weight, covariance, sites)
    state = objective.state(weight, covariance, coef)
    if quadratic:
        return objective.polish(state), torch.zeros_like(state.elbo), 1
    m, index = state.coef.shape[2], torch.arange(len(weight), device=weight.device)
    damping, history = torch.ones_like(state.elbo), _History()
    finished: list[tuple[Tensor, State, Tensor, Tensor]] = []
    for iteration in tqdm(range(1, max_iter + 1), desc="Fitting", delay=10, leave=False):
        step, distance, gain = _full_step(objective, state)
        close = (distance <= tol) | (gain < least_gain)
        done = close | ~state.elbo.isfinite() | (iteration == max_iter)
        if done.all():
            finished.append((index, state, distance, close))
            break
        if done.any():
            finished.append(_select((index, state, distance, close), done))
            index, state, step, distance, damping, history = _select(
                (index, state, step, distance, damping, history), ~done
            )
            if objective.remainder.ndim > 1:
                objective = dataclasses.replace(objective, remainder=objective.remainder[~done])
        point = torch.cat([state.coef, state.covariance.precision], 2)
        proposal = history.extrapolate(point, step, _metric(state, step[..., m:]), damping)
        precision = proposal[..., m:].maximum(point.minimum(point + step)[..., m:] / 4)
        allowed = min(_ROUGH, max(float(distance.min()) / 10, tol / 2))
        covariance = factor(state.weight, precision, allowed, state.covariance)
        trial = objective.state(state.weight, covariance, proposal[..., :m].contiguous())
        better = _no_worse(trial, state)
        damping = torch.where(better, (1.25 * damping).clamp(max=1), damping / 2)
        if not better.all():
            history.forget(~better)
        state = _choose(better, trial, state)
    if len(finished) > 1:
        merged = _map(lambda *parts: torch.cat(parts), *finished)
        finished = [_select(merged, merged[0].argsort())]
    _, state, distance, close = finished[0]
    distance = torch.where(state.elbo.isfinite(), distance, torch.inf)
    return _choose(close, objective.polish(state), state), distance, iteration


def _full_step(objective: Objective, state: State) -> tuple[Tensor, Tensor, Tensor]:
    """The undamped step of ``coef`` and the sites, side by side; its length; and its gain."""
    weight, covariance = state.weight, state.covariance
    of_coef = objective.newton_step(state, 0.03)
    # The sites aim at the curvature under the new mean, which saves a third of the iterations.
    ahead = objective.state(weight, covariance, state.coef + of_coef)
    sound = _no_worse(ahead, state)
    wanted = _choose(sound, ahead.wanted, state.wanted)
    of_sites, moved = wanted - covariance.precision, (ahead.mean - state.mean).abs().amax((1, 2))
    lengths = torch.stack([moved, site_change(weight, covariance, wanted), covariance.error])
    gain = (_metric(state, of_sites)[..., of_coef.shape[2] :] * of_sites).square().sum((1, 2)) / 2
    gain = torch.where(sound, gain + (ahead.elbo - state.elbo).abs(), torch.inf)
    return torch.cat([of_coef, of_sites], 2), lengths.amax(0), gain


def _no_worse(new: State, old: State) -> Tensor:
    slack = _SLACK * old.elbo.abs().clamp(max=1e4) + new.covariance.error + old.covariance.error
    return new.elbo >= old.elbo - slack


def _metric(state: State, of_sites: Tensor) -> Tensor:
    """The scale of each coordinate of a step: roughly the Fisher metric of q."""
    covariance = state.covariance
    size = 2 * covariance.precision + of_sites + 1e-100
    of_coef = covariance.matrix.diagonal(dim1=2, dim2=3).double().rsqrt()
    beyond = torch.ones_like(state.coef[..., of_coef.shape[2] :])
    return torch.cat([of_coef, beyond, (state.weight * covariance.variance / size).sqrt()], 2)


@dataclasses.dataclass
class _History:
    """Anderson acceleration: the differences between successive points, and between their steps."""

    points: list[Tensor] = dataclasses.field(default_factory=list)
    steps: list[Tensor] = dataclasses.field(default_factory=list)
    last: tuple[Tensor, Tensor] | None = None

    def extrapolate(self, point: Tensor, step: Tensor, metric: Tensor, damping: Tensor) -> Tensor:
        """A damped step from the mixture of recent points whose own step would be shortest."""
        if self.last is not None:
            self.points = [*self.points[1 - MEMORY :], (point - self.last[0]).flatten(1)]
            self.steps = [*self.steps[1 - MEMORY :], (step - self.last[1]).flatten(1)]
        self.last, damping = (point, step), damping[:, None, None]
        if not self.steps:
            return point + damping * step
        steps = torch.stack(self.steps, 1)
        scaled = steps * metric.flatten(1)[:, None]
        gram = scaled @ scaled.mT
        gram = gram + torch.diag_embed(1e-8 * gram.diagonal(dim1=1, dim2=2) + 1e-200)
        mixture = torch.linalg.solve_ex(gram, scaled @ (step * metric).flatten(1)[..., None])[0]
        back: Tensor = mixture.mT @ (torch.stack(self.points, 1) + damping * steps)
        return point + damping * step - back.reshape(point.shape)

    def forget(self, models: Tensor) -> None:
        """Restart these models. They have not moved, so their next difference is zero too."""
        self.points, self.steps = _map(
            lambda each: torch.where(models[:, None], 0.0, each), (self.points, self.steps)
        )


def _choose(models: Tensor, new: T, old: T) -> T:
    """``new`` for these models, and ``old`` for the others."""
    if models.all():
        return new
    return _map(lambda a, b: torch.where(models.reshape(-1, *[1] * (a.ndim - 1)), a, b), new, old)


def _select(tree: T, models: Tensor) -> T:
    return _map(lambda tensor: tensor[models], tree)


def _map(function: Any, first: T, *others: T) -> T:
    """Apply ``function`` to the matching tensors of nested dataclasses, lists and tuples."""
    result: Any = first
    if isinstance(first, Tensor):
        result = function(first, *others)
    elif isinstance(first, list | tuple):
        result = type(first)(_map(function, *each) for each in zip(first, *others, strict=True))
    elif dataclasses.is_dataclass(first):
        fields = _map(function, *(list(vars(each).values()) for each in (first, *others)))
        result = type(result)(*fields)
    return cast(T, result)
