"""Learning the kernel and the noise, by L-BFGS on the ELBO from a few starts.

A search that starts at long length scales takes a fast wave for noise, and has no gradient that
leads to it. So the residuals of each result are searched for waves, and each wave gives a start.
Where there is none, one search is all that runs.
"""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.optimize import minimize
from torch import Tensor
from tqdm.auto import tqdm

from memorable.devices import Array, to_numpy
from memorable.families.gp.distinct_rows import Sample
from memorable.families.gp.elbo import StandIns
from memorable.families.gp.evidence import Evidence, least_gain
from memorable.families.gp.inducing import pivoted_cholesky
from memorable.families.gp.kernels import ModuleKernel, NamedKernel
from memorable.families.gp.left_out import corrected
from memorable.families.gp.search import Search, Start, noise_of
from memorable.families.gp.starts import Scale, module_starts, named_starts, scales_of
from memorable.families.gp.waves import find_periods, find_waves
from memorable.likelihoods import Gaussian

# Inducing points are chosen again after this many steps, as the kernel has changed most by then.
_FIRST_STEPS, _MOST_STEPS = 5, 100
# The most times that residuals are searched, and the most starts that are followed each time.
_MOST_ROUNDS, _MOST_FOLLOWED = 4, 2
# A later start must win by this many nats, since it was chosen by looking at the targets.
_MARGIN = 2.0
# A search is given up once it would not win by keeping its pace for this many steps more.
_PATIENCE = 10


class _Climb:
    """One search, from one start."""

    def __init__(
        self, start: Start, sample: Sample, inducing: int | Tensor, sites: StandIns
    ) -> None:
        self.start, self.sample, self.inducing = start, sample, inducing
        self.evidence = Evidence(Search(start, sample), sample, sites)
        self.settled = False
        #: How many inducing points to choose, or 0 if they do not depend on the kernel.
        self._n_chosen = inducing if isinstance(inducing, int) and inducing < len(sample.X) else 0
        if isinstance(inducing, Tensor):
            self._use(inducing)
        elif self._n_chosen:
            self._use(self._choose_points())
        else:
            self._use(None if start.likelihood.quadratic else sample.X)

    @property
    def value(self) -> float:
        return self.evidence.best

    def result(self) -> Start:
        return self.evidence.search.at(self.evidence.best_vector)[0]

    def another(self, start: Start, explained: float) -> "_Climb":
        """A search whose start should explain this share of the errors that this one leaves."""
        evidence, sample = self.evidence, self.sample
        if start.likelihood.quadratic:  # errors left out, as a fit may pass through its rows
            errors = noise_of(self.result().likelihood) * evidence.pull / evidence.slack.clamp(1e-9)
            noise = float((errors[:, 0] ** 2 / sample.weight).mean()) * max(1 - explained, 0.03)
            least = 1e-6 * sample.spread * float(sample.weight.mean())
            start = replace(start, likelihood=Gaussian(max(noise, least)))
        return _Climb(start, sample, self.inducing, evidence.sites)

    def finish(self, progress: Any, rival: float = -np.inf) -> None:
        """Go on to a maximum, or until there is no hope of passing ``rival``."""
        if self._n_chosen:
            self._ascend(_FIRST_STEPS, progress, rival)
            self._use(self._choose_points())
        while self._ascend(_MOST_STEPS, progress, rival) and self._wants_more_points():
            pass

    def _choose_points(self) -> Tensor:
        return pivoted_cholesky(self.result().kernel, self.sample.X, self._n_chosen)[1].points

    def _wants_more_points(self) -> bool:
        """Take more, if a smoother kernel had no use for all those that are allowed."""
        points = self.evidence.points
        if points is None or 1.1 * len(points) >= self._n_chosen:
            return False
        more = self._choose_points()
        if wanted := len(more) > 1.1 * len(points):
            self._use(more)
        return wanted

    def _use(self, points: Tensor | None) -> None:
        self.evidence.points, self.evidence.best = points, -np.inf
        self._first = self.evidence(self.evidence.best_vector)

    def _ascend(self, most_steps: int, progress: Any, rival: float) -> bool:
        """Take steps, and say whether ``rival`` is still within reach."""
        evidence, (first, slope) = self.evidence, self._first
        start, values, enough = evidence.best_vector, [first], least_gain(self.sample)
        if not math.isfinite(first):
            self.settled = False
            return False
        # L-BFGS-B's first step within bounds is the gradient itself, so give that length 1.
        scale = max(float(np.linalg.norm(slope)), 1e-12)

        def cost(vector: Array) -> tuple[float, Array]:
            value, gradient = (first, slope) if np.array_equal(vector, start) else evidence(vector)
            return (first - value) / scale if math.isfinite(value) else 1.0, -gradient / scale

        def pace() -> float:
            return values[-1] - values[-3] if len(values) > 2 else math.inf

        def hopeless() -> bool:
            return values[-1] + _PATIENCE * pace() / 2 < rival

        def after_step(_: Array) -> None:
            progress.update()
            values.append(evidence.best)
            if hopeless() or pace() < enough:
                raise StopIteration

        options = {"maxiter": most_steps, "maxls": 5, "maxcor": 20, "gtol": 1e-4 / scale, "ftol": 0}
        minimize(
            cost,
            start,
            jac=True,
            method="L-BFGS-B",
            bounds=evidence.search.bounds,
            callback=after_step,
            options=options,
        )
        self.settled = len(values) <= most_steps
        return not hopeless()


def learn(first: Start, sample: Sample, inducing: int | Tensor) -> tuple[Start, bool]:
    """The hyperparameters that maximise the ELBO, and whether the search settled.

    ``inducing`` is a number of points to choose, or the points.
    """
    if not Search(first, sample).bounds:
        return first, True
    sites = StandIns.guess(first.likelihood, sample.target, sample.prior_mean)
    scales = []
    if isinstance(first.kernel, ModuleKernel):
        scales = scales_of(first.kernel.module, np.arange(sample.X.shape[1]))
    with tqdm(desc="Learning the kernel", unit="step", delay=5, leave=False) as progress:
        best = _Climb(first, sample, inducing, sites)
        best.finish(progress)
        if math.isfinite(best.value):
            best = _race(best, _for_periods(best, scales, sites), progress)
            for _ in range(_MOST_ROUNDS):
                before, best = best, _race(best, _for_waves(first, best, scales), progress)
                if best is before:
                    break
    result = best.result()
    if first.likelihood.competing and isinstance(result.kernel, NamedKernel):
        result = replace(result, kernel=corrected(result, sample, inducing, best.evidence.sites))
    return result, best.settled


def _race(best: _Climb, others: Iterable[_Climb], progress: Any) -> _Climb:
    """The first of the most promising searches to end clearly above ``best``, or else ``best``."""
    for climb in sorted(others, key=lambda each: -each.value)[:_MOST_FOLLOWED]:
        climb.finish(progress, best.value + _MARGIN)
        if climb.value > best.value + _MARGIN:
            return climb
    return best


def _for_periods(first: _Climb, scales: list[Scale], sites: StandIns) -> list[_Climb]:
    """A start with each of the kernel's periods in turn at its best among those of the targets."""
    sample, start, chosen = first.sample, first.start, []
    for scale in (each for each in scales if each.is_period):
        target, weight = sites.shift / sites.precision, sample.weight * sites.precision
        X, y, precision = map(to_numpy, (sample.X, target.T, weight.T))
        waves = find_periods(X, y, precision, scale.columns)
        starts = [each for wave in waves for each in module_starts(start, scale, wave)]
        climbs = [first.another(each, 0.5) for each in starts]
        if climbs:
            chosen = [max(climbs, key=lambda each: each.value)]
            start = chosen[0].start
    return chosen


def _for_waves(first: Start, best: _Climb, scales: list[Scale]) -> Iterable[_Climb]:
    """Starts for the waves in the residuals of ``best``."""
    sample, fit = best.sample, best.evidence
    expected = (sample.weight * fit.sites.precision).T * fit.slack
    for wave in find_waves(*map(to_numpy, (sample.X, fit.pull, expected))):
        starts = [start for scale in scales for start in module_starts(best.start, scale, wave)]
        for start in (*starts, *named_starts(first, best.result(), wave)):
            yield best.another(start, wave.share)
