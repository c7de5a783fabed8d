"""What each cleaning gains, measured by refits on rows that took no part in choosing it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats
from sklearn.utils import _safe_indexing
from tqdm.auto import tqdm

from memorable.applications.findings.cleanings import Cleaner, Step
from memorable.applications.findings.scoring import (
    HeldOut,
    blocks_of,
    jackknife_variance,
    weighs_classes,
)
from memorable.applications.labels.folds import judge_by_folds
from memorable.applications.labels.judgement import Judgement
from memorable.applications.labels.splits import Splits, within
from memorable.applications.labels.training import Training
from memorable.devices import Array

# Folds are scored until they hold this many rows. Accuracy then has a standard error of half a
# point, between two models that disagree on one row in twenty.
_ENOUGH_ROWS, _MOST_FOLDS = 2000, 5
# The held-out rows are cut into about this many blocks in all, for the standard errors.
BLOCKS = 20
# The chance of recommending a cleaning when none of them gains anything.
_FALSE_ALARM = 0.05
# No gain under this share of the score is worth acting on, however sure.
_NEGLIGIBLE = 1e-4
# Where a score weighs a rare class up, a standard error cannot see rows of it that happened not to
# change. So a gain must be worth more than so many held-out rows of a class of median size.
_RARE_ROWS = 3
# One trial cannot show the luck of training, so the model is trained with so many more seeds.
_SEEDS = 5


@dataclass(frozen=True)
class Trial:
    """Training rows, what they alone say of their labels, and other rows to score on."""

    rows: Array
    judgement: Judgement
    held_out: HeldOut


def trials_by_folds(
    training: Training,
    splits: Splits,
    units: Array,
    generator: np.random.RandomState,
) -> Iterator[Trial]:
    """Hold out a fold, and judge the other folds' labels afresh among themselves.

    The last splits come first, since those of a time series have the most to train on.
    """
    splits, usable, scored = _merged(splits), [], training.present[:0]
    for train, test in reversed(splits):
        train, test = (np.intersect1d(rows, training.present) for rows in (train, test))
        test = np.setdiff1d(test, scored)  # a row that scored twice would shrink the errors
        if len(test) and (inner := within(splits, train) or _halved(train, units)):
            usable.append((train, test, inner))
            scored = np.r_[scored, test]
        enough = len(scored) >= _ENOUGH_ROWS and len(np.unique(units[scored])) >= BLOCKS
        if enough or len(usable) == _MOST_FOLDS:
            break
    for train, test, inner in usable:
        blocks = blocks_of(units[test], max(2, BLOCKS // len(usable)), generator)
        weight = None if training.weight is None else training.weight[test]
        held_out = HeldOut(_safe_indexing(training.X, test), training.y[test], weight, blocks)
        yield Trial(train, judge_by_folds(training, inner), held_out)


def _merged(splits: Splits) -> Splits:
    """Many small folds, as in leave-one-out, as a few large ones."""
    held_out = np.concatenate([test for _, test in splits])
    if len(splits) <= _MOST_FOLDS or len(np.unique(held_out)) < len(held_out):
        return splits
    runs = [[splits[at] for at in run] for run in np.array_split(range(len(splits)), _MOST_FOLDS)]
    return [
        (reduce(np.intersect1d, [x[0] for x in run]), np.concatenate([x[1] for x in run]))
        for run in runs
    ]


def _halved(rows: Array, units: Array) -> Splits:
    """For when no other split lies within these rows, as with two folds or a single split."""
    one = np.unique(units[rows], return_inverse=True)[1] % 2 == 1
    return [(rows[one], rows[~one]), (rows[~one], rows[one])] if one.any() else []


def cleaning_curve(
    training: Training,
    cleaner: Cleaner,
    steps: dict[Step, int],
    trials: Iterator[Trial],
    scoring: str,
    scorer: Callable[..., float],
) -> tuple[pd.DataFrame, float]:
    """A line for each step; and the score with no cleaning."""
    tables, used, errors = [], [], []
    for trial in trials:
        model = training.fit(trial.rows)
        try:
            plain = trial.held_out.scores(model, scorer)
        except ValueError as error:  # as for a fold that lacks a class
            errors.append(error)
            continue
        used.append(trial)
        tables.append([plain])
        for step in tqdm(steps, "Trying cleanings", unit="fit", delay=2, leave=False):
            left, labels = cleaner.apply(step, trial.rows, trial.judgement)
            same = not cleaner.count(trial.rows, left, labels) or np.isnan(plain[0])
            model = None if same else training.fit(left, labels=labels)
            tables[-1].append(plain if same else trial.held_out.scores(model, scorer))
    if not tables:
        too_few = ValueError("There are too few rows or groups to hold any out and judge the rest.")
        raise errors[0] if errors else too_few
    defined = [at for at, table in enumerate(tables) if not np.isnan(table[0][0])] or [0]
    tables, used = [tables[at] for at in defined], [used[at] for at in defined]
    sizes = np.array([len(trial.held_out.y) for trial in used])
    shares = sizes / sizes.sum()
    score = float(shares @ [each[0][0] for each in tables])
    gain, spread, freedom = _pooled([np.array(each)[1:] - each[0] for each in tables], shares)
    if len(used) == 1 and steps and len(others := _reseeded(training, used[0], scorer, score)):
        gain, spread, freedom = _with_luck(gain, spread, freedom, np.r_[score, others])
    least = stats.t.isf(_FALSE_ALARM / max(len(steps), 1), freedom) * spread
    floor = _NEGLIGIBLE * abs(score)
    if cleaner.classifies and weighs_classes(scoring):
        counts = np.unique(np.concatenate([x.held_out.y for x in used]), return_counts=True)[1]
        floor = max(floor, _RARE_ROWS / (len(counts) * np.quantile(counts, 0.5, method="lower")))
    sure = gain > np.maximum(least, floor)
    best = np.arange(len(steps)) == np.argmax(np.r_[np.where(sure, gain, -np.inf), 0])
    columns: dict[str, Any] = {"action": [each[0] for each in steps], "n_rows": [*steps.values()]}
    columns |= {"gain": gain, "standard_error": spread, "recommended": best}
    return pd.DataFrame(columns), score


def _reseeded(
    training: Training, trial: Trial, scorer: Callable[..., float], score: float
) -> list[float]:
    """The score with no cleaning under other seeds; none if the first of them changes nothing.

    A seed that the user set is no luck on all the rows, since they will get that very model.
    """
    if np.isnan(score):
        return []
    every = len(trial.rows) < len(training.present)
    whole, found = replace(trial.held_out, blocks=0 * trial.held_out.blocks), []
    for seed in range(training.seed + 1, training.seed + 1 + 100 * _SEEDS, 100):
        model = replace(training, seed=seed).fit(trial.rows, seed=seed if every else None)
        found.append(float(whole.scores(model, scorer)[0]))
        if found == [score]:
            return []
    return found


def _with_luck(gain: Array, error: Array, freedom: Any, plain: Array) -> tuple[Array, Array, Any]:
    """Against the mean of these scores, whose spread a cleaned model's score has too.

    The degrees of freedom are Satterthwaite's.
    """
    luck = plain.var(ddof=1) * (1 + 1 / len(plain))
    variance = error**2 + luck
    share = luck / variance
    freedom = 1 / ((1 - share) ** 2 / freedom + share**2 / (len(plain) - 1))
    return gain + plain[0] - plain.mean(), np.sqrt(variance), freedom


def _pooled(gains: list[Array], shares: Array) -> tuple[Array, Array, int]:
    """The mean gain over the trials, its standard error, and the degrees of freedom of that."""
    each = np.array([trial[:, 0] for trial in gains])
    variance = shares**2 @ np.array([jackknife_variance(trial) for trial in gains])
    if len(gains) > 1:  # trials also differ by the luck of training, which blocks cannot show
        between = each.var(0, ddof=1) / len(gains)
        variance = np.where(np.isfinite(variance), np.maximum(variance, between), between)
    freedom = max(sum(trial.shape[1] - 2 for trial in gains), len(gains) - 1, 1)
    return shares @ each, np.sqrt(variance), freedom
