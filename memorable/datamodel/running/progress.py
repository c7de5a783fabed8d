"""One retraining experiment: its settings, its progress so far, and carrying it further."""

import copy
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from memorable.codec import stored
from memorable.datamodel.guides.contract import AveragedGuide, Guide
from memorable.datamodel.learner import Learner
from memorable.datamodel.running.draws import Known, Runner
from memorable.datamodel.running.engines import Engine
from memorable.datamodel.running.feeding import Fed, Feeder
from memorable.datamodel.settings import Settings
from memorable.datamodel.storage.checkpoint import Archives, Snapshots
from memorable.datamodel.subsets import Sampler, Use
from memorable.datamodel.weights import holdout
from memorable.datamodel.weights.equations import Equations
from memorable.datamodel.weights.tally import Columns, Estimate, Record, Sums
from memorable.devices import Array
from memorable.exceptions import UnreliableScoresWarning, name_rows
from memorable.validation import bar_options

# Redrawing is reported once it happens to this share of the subsets.
_MATTERING_REDRAWS = 0.01


@stored("datamodel.progress")
@dataclass(frozen=True)
class Progress:
    """All that a warm start needs to go on."""

    key: str
    seed: int
    #: The draws and held-out pairs tried, failures included.
    n_draws: int
    n_held_pairs: int
    tally: Record | Sums
    held: holdout.Holdout
    fed: Fed = Fed()  # noqa: RUF009
    #: ``run_detail``, if it was recorded.
    detail: str | None = None

    @classmethod
    def begin(
        cls, key: str, seed: int, settings: Settings, columns: Columns, learner: Learner
    ) -> "Progress":
        """Nothing trained yet."""
        n = len(learner.units)
        kind = Sums if settings.weight_estimator == "difference" else Record
        n_repeats = max(2, settings.n_repeats) if learner.stochastic else 1
        held = holdout.Holdout(
            np.zeros((0, 2, n), dtype=bool), np.zeros((0, 4, columns.n_asked)), n_repeats
        )
        return cls(key, seed, 0, 0, kind(columns, n, settings.paired), held)

    def check_same(self, key: str, detail: str, seed: int, settings: Settings) -> None:
        """Require that a warm start is the same experiment."""
        same_tally = isinstance(self.tally, Sums) == (settings.weight_estimator == "difference")
        same_run = (key, seed) == (self.key, self.seed) and self.detail in (None, detail)
        if not (same_run and same_tally):
            raise ValueError(
                "warm_start=True adds subsets to the last fit, but the data or a parameter that "
                "shapes the subsets has changed since. Set warm_start=False to start again."
            )


def retrain(
    done: Progress,
    settings: Settings,
    learner: Learner,
    guide: Guide | None,
    engine: Engine,
    folder: Path | None,
    verbose: bool,
) -> tuple[Progress, Runner]:
    """Train the draws that ``done`` lacks. It is left as it is."""
    if settings.n_draws < done.n_draws or settings.n_held_pairs < done.n_held_pairs:
        raise ValueError("With warm_start=True, n_subsets and n_validation cannot decrease.")
    n, q, units = len(learner.units), settings.inclusion_prob, learner.units
    groups = tuple(learner.exposed.values()), None if units.groups is None else units.members
    n_repeats = settings.n_repeats if learner.stochastic else 1
    subsets = Sampler(done.seed, Use.SUBSETS, n, q, settings.paired, n_repeats, *groups)
    held_out = Sampler(done.seed, Use.VALIDATION, n, q, True, done.held.n_repeats, *groups)
    n_draws, n_pairs = settings.n_draws - done.n_draws, settings.n_held_pairs - done.n_held_pairs
    total = n_draws * subsets.size * n_repeats + n_pairs * 2 * held_out.n_repeats

    tally = copy.deepcopy(done.tally) if done.n_draws else done.tally
    pairs, summaries = [done.held.pairs], [done.held.summaries]
    kept = None if folder is None else Snapshots(Archives(folder, "guide", learner.full_outputs))
    fed, known = done.fed, Known()
    trained: tuple[int, str | None] = 0, None
    if isinstance(guide, AveragedGuide):
        feeder = Feeder(engine, guide, subsets, tally.columns, kept, verbose)
        fed = feeder.feed(fed, settings.n_draws, settings.n_prior_fits)
        known, trained = feeder.outputs(fed), (feeder.n_fits, feeder.cause)
    bar = tqdm(total=total, desc="Retraining", unit="fit", delay=2, **bar_options(verbose))
    with bar:
        runner = Runner(engine, n_draws + n_pairs, bar, folder, learner.full_outputs)
        runner.n_fits, runner.cause = trained
        span = done.n_held_pairs, settings.n_held_pairs
        for masks, values in runner.blocks(held_out, *span, holdout.summarize, {}):
            pairs.append(masks)
            summaries.append(values[:, :, : tally.columns.n_asked])
        span = done.n_draws, settings.n_draws
        for masks, values in runner.blocks(subsets, *span, _mean_output, known):
            tally.add(masks, values)
    if not tally.n_draws:
        raise ValueError(runner.failures())
    held = holdout.Holdout(np.concatenate(pairs), np.concatenate(summaries), held_out.n_repeats)
    counts = settings.n_draws, settings.n_held_pairs
    return Progress(done.key, done.seed, *counts, tally, held, fed, done.detail), runner


def _mean_output(outputs: Array) -> Array:
    return outputs[:, :, 0] if outputs.shape[2] == 1 else outputs.mean(2)


def estimate_weights(
    done: Progress, learner: Learner, guide: Guide | None
) -> tuple[Estimate, Array | None]:
    """The weights and any guide; 0 for a candidate of weight 0, and NaN for one not measured."""
    tally, live, guess = done.tally, learner.live, None
    stuck = live & ((tally.mask_sum == 0) | (tally.mask_sum == tally.n_subsets))
    if isinstance(tally, Sums):
        estimate = tally.difference()
    elif guide is not None:
        estimate, guess = guide.estimate(learner, tally, done.fed.effects)
    else:
        estimate = Equations(tally, live).solve(None)
    if guess is not None:  # it speaks for all but the only row of a class
        alone = [each[0] for each in learner.exposed.values() if len(each) == 1]
        stuck &= np.isin(np.arange(len(live)), alone)
    extra = tally.columns.own[tally.columns.n_asked :]
    for chosen, value in ((~live, 0.0), (stuck, np.nan)):
        estimate.weights[:, chosen] = estimate.errors[:, chosen] = value
        estimate.own_weights[chosen[extra]] = value
    if stuck.any():
        units = learner.units
        rows = np.isin(np.arange(len(learner.plan.fit.weight)), units.rows[stuck[units.members]])
        which = name_rows(rows) if units.groups is None else units.groups.name(stuck)
        warnings.warn(
            f"The weights of {which} are NaN: they were in all {tally.n_subsets} "
            "subsets or in none. Raise n_subsets. The only row of a class is in every subset.",
            UnreliableScoresWarning,
            stacklevel=4,
        )
    return estimate, guess


def warn_if_redrawn(learner: Learner, inclusion_prob: float, classes: Any) -> None:
    """Say which classes are so small that keeping them shapes the subsets."""
    small = [
        code
        for code, group in learner.exposed.items()
        if (1 - inclusion_prob) ** len(group) > _MATTERING_REDRAWS
    ]
    if small:
        what = "the data" if classes is None else f"class {np.asarray(classes)[small].tolist()}"
        warnings.warn(
            f"Over {_MATTERING_REDRAWS:.0%} of the subsets would hold no row of {what}, and are "
            "redrawn until they do. The weights of those rows leave out the effect of losing them "
            "all, and the difference estimator mixes them with each other. Keep some of those "
            "rows out of candidates, or raise inclusion_prob.",
            UnreliableScoresWarning,
            stacklevel=4,
        )
