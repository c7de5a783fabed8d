"""Flip sets: a few training rows without which a prediction or a coefficient's sign changes."""

import math
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

import numpy as np
from sklearn.base import is_classifier
from sklearn.utils import check_random_state
from tqdm.auto import tqdm

from memorable.applications.flip_goals import Goal, choose_goal
from memorable.devices import Array
from memorable.estimators.base import MemorableModel
from memorable.estimators.linear import LinearModel
from memorable.estimators.unwrap import final_model, unwrap
from memorable.fit import Fit
from memorable.ranking import top_rows
from memorable.rows import select_rows
from memorable.validation import check_number

# In a set up to this size, each row is tried for whether it can be put back.
_POLISHED = 16


@dataclass(frozen=True, eq=False)
class FlipSet:
    """What :func:`~memorable.find_flip_set` found. It is true if a set was found.

    Attributes
    ----------
    found : bool
        Whether a real refit without ``rows`` flipped.
    rows : ndarray of int
        Positions in ``X``, in the order of their removal; empty if none were found.
    index : array-like
        The same rows, by the index of your DataFrame where that is known.
    before, after : label or float
        The class, prediction, probability or coefficient with all rows, and from the refit without
        these. ``after`` is ``None`` if none were found.
    n_refits : int
        The models that the search trained.
    message : str
        The outcome in words, which ``print`` shows.

    Examples
    --------
    >>> from memorable import MemorableRidge, find_flip_set
    >>> X, y = [[0], [1], [2], [3], [4]], [0, 1, 2, 3, -20]
    >>> flip = find_flip_set(MemorableRidge(alpha=0), X, y, coefficient=0)
    >>> flip.rows.tolist(), round(flip.before, 1), round(flip.after, 1)
    ([4], -3.8, 1.0)
    """

    found: bool
    rows: Array
    index: Any
    before: Any
    after: Any
    n_refits: int
    message: str

    def __bool__(self) -> bool:
        return self.found

    def __str__(self) -> str:
        return self.message


def find_flip_set(
    estimator: Any,
    X: Any = None,
    y: Any = None,
    *,
    query: Any = None,
    coefficient: int | str | None = None,
    threshold: float | None = None,
    target: Any = None,
    max_rows: float = 0.1,
    candidates: Any = None,
    n_repeats: int = 3,
    random_state: Any = None,
) -> FlipSet:
    """Find a small set of training rows whose removal flips a prediction or a coefficient.

    The search removes the most influential rows, refits, and ranks the others again. What it
    returns has flipped in a real refit, with all that was tuned on the full data held fixed. It is
    greedy, so a smaller set may exist, and finding none proves nothing. Read more in the
    :ref:`guide <flip_sets>`.

    Parameters
    ----------
    estimator : estimator or Pipeline
        One of this package's models, or a Pipeline or search that ends in one. If it is not
        fitted, a clone is fitted on ``X`` and ``y``.
    X, y : array-like, default=None
        The training rows and their labels or targets. A fitted Pipeline needs ``X`` only to know
        the index of your DataFrame.
    query : array-like, default=None
        One row, as ``estimator.predict`` takes it, whose prediction is to flip.
    coefficient : int or str, default=None
        In place of ``query``: the position or name of a feature, as a linear model at the end of
        the Pipeline sees it, whose coefficient is to change sign.
    threshold : float, default=None
        The value to cross. A regressor's prediction needs one. For two classes it is a probability
        of ``classes_[1]``, and for a coefficient it replaces 0.
    target : label or int, default=None
        The class that the prediction is to become; by default, any other. For a coefficient or a
        regressor with several outputs, the class or the position of the target that is meant.
    max_rows : int or float, default=0.1
        The budget: the most rows to remove, or their share of all rows, rounded up. The last row
        of a class is never removed.
    candidates : array-like of int, or boolean mask, default=None
        The positions of the rows that may be removed; by default, all.
    n_repeats : int, default=3
        A network must flip under this many seeds, that of its own fit among them. Convex models
        ignore it.
    random_state : int, RandomState or None, default=None
        Draws the other seeds.

    Returns
    -------
    result : FlipSet
        With ``found``, ``rows``, ``index``, ``before``, ``after``, ``n_refits`` and ``message``.

    Examples
    --------
    >>> import numpy as np
    >>> from sklearn.datasets import load_iris
    >>> from memorable import MemorableLogistic, find_flip_set
    >>> X, y = load_iris(return_X_y=True)
    >>> query = [6.0, 2.9, 4.8, 1.6]
    >>> flip = find_flip_set(MemorableLogistic(), X, y, query=query)
    >>> flip.found, flip.before, flip.after
    (True, 1, 2)
    >>> kept = np.delete(np.arange(150), flip.rows)
    >>> MemorableLogistic().fit(X[kept], y[kept]).predict([query])
    array([2])
    """
    _check_question(final_model(estimator), query, coefficient, threshold)
    if isinstance(max_rows, Integral):
        check_number("max_rows", max_rows, at_least=1, integer=True)
    else:
        check_number("max_rows, as a share,", max_rows, above=0, at_most=1)
    check_number("n_repeats", n_repeats, at_least=1, integer=True)
    generator, subject = check_random_state(random_state), unwrap(estimator, X, y)
    fit, free = subject.fit, subject.present
    goal = choose_goal(subject, query, coefficient, threshold, target)
    # Rounded first, since 0.07 * 100 is a little over 7.
    budget = math.ceil(
        max_rows if isinstance(max_rows, Integral) else round(max_rows * len(free), 9)
    )
    if candidates is not None:
        if subject.n_given is None:
            raise ValueError("candidates need X, when a sampler has dropped rows.")
        allowed = select_rows(candidates, subject.n_given, subject.index, "candidates")
        free = free[np.isin(subject.positions[free], allowed)]
    seeds = generator.randint(2**30, size=(n_repeats - 1) * fit.trainer.stochastic).tolist()

    with tqdm(desc="Searching", unit=" refits", delay=2, leave=False) as progress:
        search = _Search(fit, goal, seeds, progress)
        removed = search.run(free, budget)
    rows, before = subject.positions[removed], goal.value(fit)
    if len(rows):
        after = search.flips[frozenset(removed.tolist())]
        shown = [
            f"{each:.4g}" if isinstance(each, float) else repr(each) for each in (before, after)
        ]
        message = (
            f"Without {len(rows):,} of the {len(subject.present):,} rows, a refit changes the "
            f"{goal.name} from {shown[0]} to {shown[1]}."
        )
    else:
        after, closed = None, 1 - search.least_gap / max(goal.gaps(fit)[0].min(), 1e-300)
        reached = f"at best, {max(closed, 0):.0%} of the gap was closed"
        message = (
            f"No set of up to {budget:,} rows was found that flips the {goal.name}: "
            f"{reached if closed < 1 else 'some flipped it, but not under every seed'}."
        )
    index = rows if subject.index is None else subject.index[rows]
    return FlipSet(bool(len(rows)), rows, index, before, after, search.n_refits, message)


def _check_question(model: MemorableModel, query: Any, coefficient: Any, threshold: Any) -> None:
    if (query is None) == (coefficient is None):
        raise ValueError("Give either query or coefficient, to say what is to flip.")
    check_number("threshold", threshold, also=[None])
    if coefficient is not None and not isinstance(model, LinearModel):
        raise ValueError(f"{type(model).__name__} has no coefficients; give a query instead.")
    if query is not None and threshold is None and not is_classifier(model):
        raise ValueError("A regressor's prediction flips by crossing a threshold; give one.")


@dataclass
class _Search:
    """A greedy search in which every verdict comes from a real refit."""

    fit: Fit
    goal: Goal
    #: The seeds under which a flip must hold, besides the model's own.
    seeds: list[int]
    progress: Any
    n_refits: int = 0
    least_gap: float = math.inf
    #: The value after each set that flipped.
    flips: dict[frozenset[int], Any] = field(default_factory=dict)

    def run(self, free: Array, budget: int) -> Array:
        """A set that flips, or no rows."""
        self.least_gap = float(self.goal.gaps(self.fit)[0].min())
        current, removed = self.fit, free[:0]
        while len(batch := self._next_rows(current, free, len(removed), budget)):
            n_failed, removed = len(removed), np.r_[removed, batch]
            current, free = self._refit(removed), np.setdiff1d(free, batch)
            if self._has_flipped(removed, current):
                return self._polish(self._shorten(removed, n_failed))
        return free[:0]

    def _next_rows(self, current: Fit, free: Array, n_gone: int, budget: int) -> Array:
        """Half of the rows that the formula says are still needed, on the most promising way."""
        plans, room = [], budget - n_gone
        for gap, effect in zip(self.goal.gaps(current)[0], self.goal.effects(current), strict=True):
            rows = _spare(current, free[top_rows(effect[free], (effect[free] > 0).sum())])[:room]
            left = gap - np.r_[0, effect[rows].cumsum()]
            plans.append((np.count_nonzero(left >= 0) if left[-1] < 0 else room, left[-1], rows))
        n_needed, _, rows = min(plans, key=lambda plan: plan[:2])
        # Steps grow with the set, which bounds the refits even where the formula is far off.
        return rows[: max(1, n_needed // 2, n_gone // 8)]

    def _shorten(self, rows: Array, n_failed: int) -> Array:
        """Bisect the last batch, which may have overshot."""
        while len(rows) > n_failed + 1:
            middle = (n_failed + len(rows)) // 2
            if self._has_flipped(rows[:middle]):
                rows = rows[:middle]
            else:
                n_failed = middle
        return rows

    def _polish(self, rows: Array) -> Array:
        """Put back single rows of a small set, until none can be."""
        for place in range(len(rows) - 1, -1, -1) if 1 < len(rows) <= _POLISHED else []:
            if self._has_flipped(fewer := np.delete(rows, place)):
                return self._polish(fewer)
        return rows

    def _has_flipped(self, rows: Array, refit: Fit | None = None) -> bool:
        refit = refit or self._refit(rows)
        gap = float(self.goal.gaps(refit)[0].min())
        self.least_gap = min(self.least_gap, gap)
        others = (self.goal.gaps(self._refit(rows, seed))[0].min() for seed in self.seeds)
        if not (gap < 0 and all(other < 0 for other in others)):
            return False
        self.flips[frozenset(rows.tolist())] = self.goal.value(refit)
        return True

    def _refit(self, rows: Array, seed: int | None = None) -> Fit:
        self.n_refits += 1
        self.progress.update()
        return self.fit.without(rows, seed)


def _spare(fit: Fit, rows: Array) -> Array:
    """The leading rows that can go together: a row of each class, or two in all, must stay."""
    codes, present = fit.data.codes, fit.weight > 0
    if codes is None:
        return rows[: max(0, int(present.sum()) - 2)]
    last = [
        rows[codes[rows] == code][n - 1 :] for code, n in enumerate(np.bincount(codes[present]))
    ]
    return rows[~np.isin(rows, np.concatenate(last))]
