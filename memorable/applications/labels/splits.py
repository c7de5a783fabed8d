"""Which rows each refit trains on, and which it judges."""

from numbers import Integral
from typing import Any, TypeAlias

import numpy as np
from sklearn.model_selection import (
    GroupKFold,
    KFold,
    StratifiedGroupKFold,
    StratifiedKFold,
    check_cv,
)

from memorable.copies import first_copies, without_common_values
from memorable.devices import Array
from memorable.families.net.randomness import undisturbed
from memorable.fit.groups import Groups
from memorable.validation import check_number

#: The positions of the training rows and of the held-out rows, for each refit.
Splits: TypeAlias = list[tuple[Array, Array]]


def make_splits(
    cv: Any,
    X: Any,
    y: Array,
    groups: Groups | None,
    *,
    classifies: bool,
    copies: Array | None = None,
    seed: int = 0,
) -> Splits:
    """The user's splits; or so many shuffled folds, which keep each group or set of copies whole.

    ``copies`` is the position of each row's first copy, if that is known.
    """
    cv = 5 if cv is None else cv
    if not isinstance(cv, Integral):
        with undisturbed():
            splitter = check_cv(cv, y, classifier=classifies)
            return _checked(
                list(splitter.split(X, y, None if groups is None else groups.labels[groups.codes])),
                len(y),
            )
    check_number("cv", cv, at_least=2, at_most=len(y), integer=True)
    if groups is not None:
        if len(groups) < 2:
            raise ValueError("groups must hold two groups or more.")
        kind = StratifiedGroupKFold if classifies else GroupKFold
        return list(kind(min(int(cv), len(groups))).split(y, y, groups.codes))
    copies = units_of(None, first_copies(X) if copies is None else copies)
    firsts, fold = np.unique(copies), np.empty(len(y), np.intp)
    n_folds = min(int(cv), len(firsts))
    folds = (StratifiedKFold if classifies else KFold)(n_folds, shuffle=True, random_state=seed)
    for number, (_, test) in enumerate(folds.split(firsts, y[firsts])):
        fold[firsts[test]] = number
    fold = fold[copies]
    return [(np.flatnonzero(fold != at), np.flatnonzero(fold == at)) for at in range(n_folds)]


def units_of(groups: Groups | None, copies: Array) -> Array:
    """A number for each row, shared by those that must not be parted."""
    return without_common_values(copies) if groups is None else groups.codes


def within(splits: Splits, rows: Array) -> Splits:
    """What is left of the splits among these rows alone."""
    left = [(np.intersect1d(train, rows), np.intersect1d(test, rows)) for train, test in splits]
    return [(train, test) for train, test in left if len(train) and len(test)]


def _checked(given: list[Any], n_rows: int) -> Splits:
    rows = np.arange(n_rows)
    try:
        splits = [(rows[train], rows[test]) for train, test in given]
    except IndexError as error:
        raise ValueError(f"cv must give positions among the {n_rows:,} rows: {error}.") from error
    if not splits or not all(len(train) and len(test) for train, test in splits):
        raise ValueError("cv must give one split or more, each with training and held-out rows.")
    if any(np.isin(test, train).any() for train, test in splits):
        raise ValueError("cv must not train on a row in the split that holds it out.")
    return splits
