"""Linearising the models of the first draws, for as long as more of them improve the guide.

The decisions fall at fixed numbers of draws. So the engine, resuming and a warm start all leave the
guide as it is.
"""

import math
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from tqdm.auto import tqdm

from memorable.codec import stored
from memorable.datamodel.guides.contract import AveragedGuide
from memorable.datamodel.learner import Learner
from memorable.datamodel.running.engines import Engine, all_outputs
from memorable.datamodel.storage.checkpoint import Snapshots
from memorable.datamodel.subsets import Sampler
from memorable.datamodel.weights.calibration import best_damping
from memorable.datamodel.weights.mean_effects import WATCHED, MeanEffects, offsets
from memorable.datamodel.weights.tally import Columns
from memorable.devices import Array
from memorable.fit import Fit
from memorable.fit.effects import OPINIONS, USUAL
from memorable.validation import bar_options

# So many models try every damping. The rest take the one that should be best at ``_CHECKS[0]``.
_TRIAL = 8
# At these numbers of models the guide is complete if it is this reliable, since twice the models
# would add under 1% to its correlation with the truth. At the last it is complete anyway.
_CHECKS, _RELIABLE = (32, 64, 128), 0.96


@stored("datamodel.fed")
@dataclass(frozen=True)
class Fed:
    """How far the guide has come."""

    #: The draws tried, failures included.
    n_draws: int = 0
    #: ``None`` while every damping is tried.
    damping: int | None = None
    effects: MeanEffects | None = None

    def arrays(self) -> dict[str, Array]:
        """What ``from_arrays`` takes, apart from ``n_draws``."""
        damping = -1 if self.damping is None else self.damping
        return {
            "damping": np.array(damping),
            **{k: x for k, x in vars(self.effects).items() if x is not None},
        }

    @classmethod
    def from_arrays(cls, n_draws: int, arrays: dict[str, Array]) -> "Fed":
        """The state that a checkpoint kept."""
        damping = int(arrays.pop("damping"))
        return cls(n_draws, None if damping < 0 else damping, MeanEffects(**arrays))


class Reading(NamedTuple):
    """What comes back from one job."""

    #: Which of its draws were trained without a failure.
    good: Array
    #: The sums over those, with their positions in the job as ``draws``.
    effects: MeanEffects | None
    cause: str | None


@dataclass(frozen=True)
class Summer:
    """Turns a job's models into sums, where they were trained."""

    guide: AveragedGuide
    columns: Columns
    sampler: Sampler
    dampings: tuple[int, ...]
    #: Whether the guide may see these models' latents.
    watched: bool

    def __call__(self, learner: Learner, fits: list[Fit | None], cause: str | None) -> Reading:
        size, n_repeats = self.sampler.size, self.sampler.n_repeats
        good, effects = np.zeros(len(fits) // (size * n_repeats), dtype=bool), None
        for number in range(len(good)):
            models = fits[number * size * n_repeats : (number + 1) * size * n_repeats]
            trained = [fit for fit in models if fit is not None]
            outputs, cause = all_outputs(learner, models, cause)
            if np.isfinite(outputs).all():
                outputs = outputs.reshape(size, n_repeats, -1).mean(1)
                drawn = self._read(learner, trained[::n_repeats], outputs, number)
                good[number], effects = True, drawn.after(effects)
        return Reading(good, effects, cause)

    def _read(self, learner: Learner, fits: list[Fit], outputs: Array, number: int) -> MeanEffects:
        masks, dampings = np.stack([learner.units_of(fit) for fit in fits]), self.dampings
        # The first draw may be the only one, and then nothing could choose among dampings.
        if len(dampings) > 1 and np.array_equal(masks, self.sampler.masks(0, 1)[0] & learner.live):
            dampings = (USUAL,)
        sums = self._sums(learner, fits[0], dampings)
        for fit in fits[1:]:
            for total, more in zip(sums, self._sums(learner, fit, dampings), strict=True):
                total += more
        for total in sums:
            total /= len(fits)
        total, energy, squares, own = sums
        x = offsets(masks[None], self.sampler.inclusion_prob)[0]
        fed = np.einsum("dkn,n->dk", total, x, dtype=np.float64)
        doubled = (2 * (x if len(fits) == 2 else masks[0])).astype(np.int8)
        each = np.array(number), doubled, outputs, fed, own
        latents = self.guide.latents(learner, fits, self.columns.n_asked) if self.watched else None
        found = MeanEffects(total, energy, squares, *(part[None] for part in each))
        return found if latents is None else replace(found, latents=latents[None])

    def _sums(self, learner: Learner, fit: Fit, dampings: tuple[int, ...]) -> list[Array]:
        """One model's ``total``, ``energy``, ``squares`` and ``own``."""
        columns, width = self.columns, learner.full_outputs.shape[1]
        extra = columns.own[columns.n_asked :: width]
        found = self.guide.opinions(learner, fit, columns.n_asked, dampings, own=len(extra) > 0)
        total = found.on_queries
        np.nan_to_num(total, copy=False, posinf=0, neginf=0)
        own, (at, whose) = np.zeros((len(total), len(columns.own))), columns.own_entries()
        own[:, at], total[:, at, whose] = total[:, at, whose], 0
        if found.own is not None:
            values = np.nan_to_num(found.own[:, extra], posinf=0, neginf=0)
            own[:, columns.n_asked :] = values.reshape(len(own), -1)
        energy = np.einsum("dkn,dkn->dk", total, total, dtype=np.float64)
        return [total, energy, total[len(total) // 2] ** 2 if len(total) else np.zeros(0), own]


@dataclass
class Feeder:
    """Feeds the guide during one ``fit``, and keeps the outputs of what it trained."""

    engine: Engine
    guide: AveragedGuide
    sampler: Sampler
    columns: Columns
    snapshots: Snapshots | None
    verbose: bool
    n_fits: int = 0
    cause: str | None = None
    failed: list[int] = field(default_factory=list)

    def feed(self, fed: Fed, n_draws: int, most_models: int | None) -> Fed:
        """Go on from ``fed``: to ``most_models`` if that is given, and else while it pays."""
        size = self.sampler.size
        ends = [each // size for each in (_TRIAL, *_CHECKS)]
        if most_models is not None:
            ends[1:] = [math.ceil(most_models / size)]
        limit = min(n_draws, ends[-1])
        if self.snapshots is not None and (found := self.snapshots.latest(fed.n_draws, limit)):
            fed = Fed.from_arrays(*found)
        bar = tqdm(
            total=0,
            desc="Retraining for the guide",
            unit="fit",
            delay=2,
            **bar_options(self.verbose),
        )
        with bar:
            try:
                while fed.n_draws < limit and not self._complete(fed, ends):
                    if fed.n_draws == ends[0]:
                        fed = self._choose_damping(fed)
                    stop = min(limit, *(end for end in ends if end > fed.n_draws))
                    bar.total += (stop - fed.n_draws) * size * self.sampler.n_repeats
                    for fed in self._jobs(fed, stop):  # noqa: B020
                        bar.update(self.n_fits - bar.n)
                        self._save(fed, now=False)
            finally:
                self._save(fed, now=True)
        return fed

    def outputs(self, fed: Fed) -> dict[int, Array]:
        """The mean outputs of the draws that need no training now; NaN for a failure."""
        failure = np.full((self.sampler.size, len(self.columns.own)), np.nan)
        known = dict.fromkeys(self.failed, failure)
        if fed.effects is not None:
            known.update(zip(fed.effects.draws.tolist(), fed.effects.outputs, strict=True))
        return known

    def _complete(self, fed: Fed, ends: list[int]) -> bool:
        if fed.effects is None:
            return fed.n_draws >= ends[0]
        reliability = fed.effects.reliability(fed.effects.n_models)
        return fed.n_draws in ends[1:] and bool((reliability[:1] >= _RELIABLE).all())

    def _choose_damping(self, fed: Fed) -> Fed:
        assert fed.effects is not None
        best = best_damping(fed.effects, self.columns, self.sampler.inclusion_prob, _CHECKS[0])
        return Fed(fed.n_draws, best, fed.effects.at(best))

    def _jobs(self, fed: Fed, stop: int) -> Iterator[Fed]:
        """The state after each job."""
        sampler, per_draw = self.sampler, self.sampler.size * self.sampler.n_repeats
        step = self.engine.draws_per_job(stop - fed.n_draws, per_draw)
        jobs = (sampler.fits(at, min(at + step, stop)) for at in range(fed.n_draws, stop, step))
        reader = Summer(
            self.guide,
            self.columns,
            sampler,
            OPINIONS if fed.damping is None else (fed.damping,),
            fed.n_draws * sampler.size < WATCHED,
        )
        with closing(self.engine.apply(reader, jobs)) as readings:
            for good, new, cause in readings:
                self.n_fits, self.cause = self.n_fits + len(good) * per_draw, self.cause or cause
                self.failed += (fed.n_draws + np.flatnonzero(~good)).tolist()
                if new is not None:
                    new = replace(new, draws=fed.n_draws + new.draws).after(fed.effects)
                fed = Fed(fed.n_draws + len(good), fed.damping, new or fed.effects)
                yield fed

    def _save(self, fed: Fed, *, now: bool) -> None:
        if self.snapshots is not None and fed.effects is not None and self.n_fits:
            self.snapshots.keep(fed.n_draws, fed.arrays(), now=now)
