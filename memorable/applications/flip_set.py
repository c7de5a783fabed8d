"""Flip sets: a few training rows without which a prediction or a coefficient's sign changes."""

import math
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
from sklearn.base import is_classifier
from sklearn.utils import check_random_state
from tqdm.auto import tqdm

from memorable.applications.flip_goals import CoefficientSide, choose_goal
from memorable.applications.flip_search import FlipSearch
from memorable.applications.significance import NotSignificant
from memorable.devices import Array
from memorable.estimators.foreign.objectives import is_linear
from memorable.estimators.linear import LinearModel
from memorable.estimators.unwrap import Parts, Subject, unwrap
from memorable.fit import HasEffects, HasPosterior, require
from memorable.fit.baseline import baseline
from memorable.fit.groups import Groups
from memorable.rows import select_rows
from memorable.validation import check_number, check_option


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
        The class, prediction, probability, coefficient or p-value with all rows, and from the refit
        without these. ``after`` is ``None`` if none were found.
    n_refits : int
        The models that the search trained.
    groups : ndarray or None
        With ``groups``, the labels of those that were removed; ``rows`` then holds all their rows.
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
    groups: Array | None = None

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
    significance: float | None = None,
    standard_error: str = "model",
    groups: Any = None,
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
    significance : float, default=None
        With ``coefficient``: a level such as 0.05. The coefficient is then to stop being
        significantly different from 0 (or from ``threshold``) on its present side, by a two-sided
        test whose standard error is computed anew from each refit.
    standard_error : {"model", "jackknife"}, default="model"
        For ``significance``. ``"model"`` is the one that R and statsmodels print; under a penalty
        it is the posterior standard deviation. ``"jackknife"`` is ``coef_se(groups)``, which allows
        for unequal noise and for correlation within groups.
    groups : array-like of shape (n_rows,), default=None
        A label for each training row. Only whole groups are then removed, and ``max_rows`` counts
        groups. A group is a candidate if all its rows are.
    max_rows : int or float, default=0.1
        The budget: the most rows to remove, or their share of all rows, rounded up. The last row
        of a class is never removed.
    candidates : array-like of int, or boolean mask, default=None
        The positions of the rows that may be removed; by default, all.
    n_repeats : int, default=3
        A network must flip under this many seeds, that of its own fit among them. Convex models
        ignore it.
    random_state : int, RandomState or None, default=None
        Draws the other seeds. The default gives the same result each time.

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
    parts = Parts.of(estimator)
    if coefficient is not None:
        parts.require(HasPosterior)
    _check_question(parts.model, query, coefficient, threshold)
    if isinstance(max_rows, Integral):
        check_number("max_rows", max_rows, at_least=1, integer=True)
    else:
        check_number("max_rows, as a share,", max_rows, above=0, at_most=1)
    check_number("n_repeats", n_repeats, at_least=1, integer=True)
    check_number("significance", significance, above=0, below=1, also=[None])
    check_option("standard_error", standard_error, ("model", "jackknife"))
    if significance is not None and coefficient is None:
        raise ValueError("significance needs a coefficient, in place of query.")
    if significance is None and standard_error != "model":
        raise ValueError("standard_error needs significance, a level such as 0.05.")
    generator = check_random_state(0 if random_state is None else random_state)
    subject = unwrap(parts, X, y)
    given = require(subject.fit, HasEffects)
    fit, goal = (
        require(baseline(given), HasEffects),
        choose_goal(subject, query, coefficient, threshold, target),
    )
    groups = None if groups is None else subject.groups(groups)
    if significance is not None and isinstance(goal, CoefficientSide):
        goal = NotSignificant.of(
            require(fit, HasPosterior), goal, significance, standard_error, groups
        )
    n_units, free = _removable(subject, groups, candidates)
    # Rounded first, since 0.07 * 100 is a little over 7.
    budget = math.ceil(max_rows if isinstance(max_rows, Integral) else round(max_rows * n_units, 9))
    seeds = generator.randint(2**30, size=(n_repeats - 1) * fit.trainer.stochastic).tolist()

    if goal.gaps(fit)[0].min() < 0:
        raise ValueError(
            f"A refit on all the rows already changes {goal.describe(given, fit)}, so that "
            "hangs on the seed or the solver, and not on any rows."
        )
    with tqdm(desc="Searching", unit=" refits", delay=2, leave=False) as progress:
        search = FlipSearch(fit, given, goal, groups, seeds, progress)
        removed = search.run(free, budget)
    rows, units = subject.positions[search.rows_of(removed)], "rows" if groups is None else "groups"
    if search.flipped is not None:
        after, size = goal.value(search.flipped), "" if groups is None else f" ({len(rows):,} rows)"
        message = (
            f"Without {len(removed):,} of the {n_units:,} {units}{size}, a refit changes "
            f"{goal.describe(fit, search.flipped)}."
        )
    else:
        after, closed = None, 1 - search.least_gap / max(goal.gaps(fit)[0].min(), 1e-300)
        reached = f"at best, {max(closed, 0):.0%} of the gap was closed"
        message = (
            f"No set of up to {budget:,} {units} was found that flips the {goal.name}: "
            f"{reached if closed < 1 else 'some flipped it, but not under every seed'}."
        )
    index = rows if subject.index is None else subject.index[rows]
    labels = None if groups is None else groups.labels[removed]
    values = goal.value(fit), after
    return FlipSet(bool(len(rows)), rows, index, *values, search.n_refits, message, labels)


def _removable(subject: Subject, groups: Groups | None, candidates: Any) -> tuple[int, Array]:
    """How many rows or groups have weight, and those of them that may be removed."""
    present = subject.fit.weight > 0
    barred = np.zeros_like(present)
    if candidates is not None:
        if subject.n_given is None:
            raise ValueError("candidates need X, when a sampler has dropped rows.")
        chosen = select_rows(candidates, subject.n_given, subject.index, "candidates")
        barred = present & ~np.isin(subject.positions, chosen)
    if groups is not None:
        present, barred = groups.totals(present) > 0, groups.totals(barred) > 0
    return int(present.sum()), np.flatnonzero(present & ~barred)


def _check_question(model: Any, query: Any, coefficient: Any, threshold: Any) -> None:
    if (query is None) == (coefficient is None):
        raise ValueError("Give either query or coefficient, to say what is to flip.")
    check_number("threshold", threshold, also=[None])
    if coefficient is not None and not (isinstance(model, LinearModel) or is_linear(model)):
        raise ValueError(f"{type(model).__name__} has no coefficients; give a query instead.")
    if query is not None and threshold is None and not is_classifier(model):
        raise ValueError("A regressor's prediction flips by crossing a threshold; give one.")
