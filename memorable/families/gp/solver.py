"""Natural-gradient steps to the fixed point: damped where they overshoot, and extrapolated."""

import dataclasses
import math
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from tqdm.auto import tqdm

from memorable.families.gp.covariance import Factoring, site_change
from memorable.families.gp.elbo import Elbo, StandIns, State

#: How many earlier steps the extrapolation combines.
MEMORY = 8
# A step may lower the ELBO by this share, which covers the error of the quadrature.
_SLACK = 1e-4
# The most relative error that rounding may ever leave in a variance.
_ROUGH = 0.02
# Only the failure of a plain step takes the damping below the first. Below the second, a model
# stops looking ahead.
_LEAST_FOR_EXTRAPOLATION, _CAREFUL_BELOW = 0.25, 0.1

T = TypeVar("T")


def solve(
    objective: Elbo,
    weight: Tensor,
    sites: StandIns,
    tol: float,
    max_iter: int,
    *,
    least_gain: float = -math.inf,
    coef: Tensor | None = None,
) -> tuple[State, Tensor, int]:
    """Maximise the ELBO at ``weight`` ``(1, n)``, from ``sites`` and any ``coef``.

    Returns the state, its distance from the fixed point, and the number of iterations. The distance
    is the most that one more full step would change a latent mean, or a variance relative to
    itself. It stops once that is within ``tol``, or once the step would add less than
    ``least_gain`` to the ELBO.
    """
    quadratic, weight = objective.likelihood.quadratic, weight[:, None]
    factor = Factoring(
        objective.features[:, : objective.rank], sites.shift.shape[-2], mixed=not quadratic
    )
    state = first_state(objective, factor, weight, sites, coef)
    if quadratic:
        return objective.polish(state), torch.zeros_like(state.elbo), 1
    history = History.start(state)
    for iteration in tqdm(range(1, max_iter + 1), desc="Fitting", delay=10, leave=False):
        step, distance, gain = _full_step(objective, state, history.careful)
        close = (distance <= tol) | (gain < least_gain)
        if close | ~state.elbo.isfinite() or iteration == max_iter:
            break
        coef, precision = history.propose(state, step)
        covariance = factor(
            weight, precision, allowed_error(float(distance), tol), state.covariance
        )
        state = history.judge(objective.state(weight, covariance, coef), state)
    distance = torch.where(state.elbo.isfinite(), distance, torch.inf)
    return objective.polish(state) if close else state, distance, iteration


def first_state(
    objective: Elbo, factor: Factoring, weight: Tensor, sites: StandIns, coef: Tensor | None
) -> State:
    """Where models with weights ``(k, 1, n)`` start."""
    covariance = factor(weight, sites.precision.expand(len(weight), -1, -1), _ROUGH)
    if coef is None:
        coef = objective.coef_under(weight, covariance, sites)
    return objective.state(weight, covariance, coef)


def allowed_error(distance: float, tol: float) -> float:
    """The relative error that rounding may leave in a variance, this far from the fixed point."""
    return min(_ROUGH, max(distance / 10, tol / 2))


def _full_step(objective: Elbo, state: State, careful: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The undamped step of ``coef`` and the sites, side by side; its length; and its gain."""
    weight, covariance = state.weight, state.covariance
    of_coef = objective.newton_step(state, 0.03)
    ahead, sound, wanted = look_ahead(objective, state, of_coef, careful)
    of_sites, moved = wanted - covariance.precision, (ahead.mean - state.mean).abs().amax((1, 2))
    lengths = torch.stack([moved, site_change(weight, covariance, wanted), covariance.error])
    gain = (_metric(state, of_sites)[..., of_coef.shape[2] :] * of_sites).square().sum((1, 2)) / 2
    gain = torch.where(sound, gain + (ahead.elbo - state.elbo).abs(), torch.inf)
    return torch.cat([of_coef, of_sites], 2), lengths.amax(0), gain


def look_ahead(
    objective: Elbo, state: State, of_coef: Tensor, careful: Tensor
) -> tuple[State, Tensor, Tensor]:
    """The state after this step of the mean, whether it is no worse, and the sites to aim at."""
    # Aiming at the curvature under the new mean saves a third of the iterations. But only a step
    # towards the present curvature is sure to go uphill when it is short.
    ahead = objective.state(state.weight, state.covariance, state.coef + of_coef)
    sound = _no_worse(ahead, state)
    return ahead, sound, torch.where((sound & ~careful)[:, None, None], ahead.wanted, state.wanted)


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
class History:
    """Anderson acceleration: the differences between successive points, and between their steps."""

    #: The share of a full step that each model takes, ``(k,)``.
    damping: Tensor
    #: The models that have needed very short steps, ``(k,)``.
    careful: Tensor
    points: list[Tensor] = dataclasses.field(default_factory=list)
    steps: list[Tensor] = dataclasses.field(default_factory=list)
    last: tuple[Tensor, Tensor] | None = None

    @staticmethod
    def start(state: State) -> "History":
        """With full steps, and nothing to extrapolate from."""
        return History(torch.ones_like(state.elbo), torch.zeros_like(state.elbo, dtype=torch.bool))

    def propose(self, state: State, step: Tensor) -> tuple[Tensor, Tensor]:
        """The next ``coef`` and sites to try, given the full step of both."""
        point, m = torch.cat([state.coef, state.covariance.precision], 2), state.coef.shape[2]
        proposal = self._extrapolate(point, step, _metric(state, step[..., m:]))
        least = point.minimum(point + step)[..., m:] / 4
        return proposal[..., :m].contiguous(), proposal[..., m:].maximum(least)

    def judge(self, trial: State, state: State) -> State:
        """``trial`` where it is no worse. Other models stay, and restart with shorter steps."""
        better = _no_worse(trial, state)
        shorter = self.damping / 2
        if self.steps:  # a failed extrapolation says little about the length of a plain step
            floor = self.steps[-1].any(1) * self.damping.clamp(max=_LEAST_FOR_EXTRAPOLATION)
            shorter = shorter.maximum(floor)
        self.damping = torch.where(better, (1.25 * self.damping).clamp(max=1), shorter)
        self.careful = self.careful | (self.damping < _CAREFUL_BELOW)
        for each in (*self.points, *self.steps):  # their next difference is zero too
            each.masked_fill_(~better[:, None], 0)

        def choose(new: Tensor, old: Tensor) -> Tensor:
            return torch.where(better.reshape(-1, *[1] * (new.ndim - 1)), new, old)

        return each_tensor(choose, trial, state)

    def _extrapolate(self, point: Tensor, step: Tensor, metric: Tensor) -> Tensor:
        """A damped step from the mixture of recent points whose own step would be shortest."""
        if self.last is not None:
            self.points = [*self.points[1 - MEMORY :], (point - self.last[0]).flatten(1)]
            self.steps = [*self.steps[1 - MEMORY :], (step - self.last[1]).flatten(1)]
        self.last, damping = (point, step), self.damping[:, None, None]
        if not self.steps:
            return point + damping * step
        steps = torch.stack(self.steps, 1)
        scaled = steps * metric.flatten(1)[:, None]
        gram = scaled @ scaled.mT
        gram = gram + torch.diag_embed(1e-8 * gram.diagonal(dim1=1, dim2=2) + 1e-200)
        mixture = torch.linalg.solve_ex(gram, scaled @ (step * metric).flatten(1)[..., None])[0]
        back: Tensor = mixture.mT @ (torch.stack(self.points, 1) + damping * steps)
        move = damping * step - back.reshape(point.shape)
        # While the steps grow, as on separable classes, the shortest one lies behind us.
        forwards = (move * step * metric**2).sum((1, 2), keepdim=True) > 0
        return point + torch.where(forwards, move, damping * step)


def each_tensor(function: Any, first: T, *others: T) -> T:
    """Apply ``function`` to the matching tensors of nested dataclasses, lists and tuples."""
    result: Any = first
    if isinstance(first, Tensor):
        result = function(first, *others)
    elif isinstance(first, list | tuple):
        result = type(first)(
            each_tensor(function, *each) for each in zip(first, *others, strict=True)
        )
    elif dataclasses.is_dataclass(first):
        fields = each_tensor(function, *(list(vars(each).values()) for each in (first, *others)))
        result = type(result)(*fields)
    return cast(T, result)
