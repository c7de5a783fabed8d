"""Slices of the rows on which the model is weak: found on one half, and checked on the other."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats
from sklearn.feature_extraction.text import CountVectorizer

from memorable.applications.findings.cells import (
    as_strings,
    columns_of,
    holds_numbers,
    holds_text,
)
from memorable.devices import Array

_MOST_SLICES, _FEWEST_ROWS = 5, 20
# A weak slice has at least this many times the mean error of all the rows.
_WEAK = 1.5
# The chance of reporting any slice when the model is equally good everywhere.
_FALSE_ALARM = 0.05
# Nobody can read a rule about one of so many numbers: they are pixels, or learned features.
_MOST_COLUMNS = 60
_CUTS, _MOST_LEVELS, _MOST_WORDS = (0.05, 0.15, 0.3, 0.5, 0.7, 0.85, 0.95), 20, 200


def weak_slices(
    cells: Any, labels: Array | None, errors: Array, halves: tuple[Array, Array], units: Array
) -> pd.DataFrame:
    """Rules of one or two conditions on the rows, and then whole classes.

    ``errors`` is each row's held-out error, or NaN. The table's ``error`` is their mean among the
    slice's rows that took no part in finding it. Rows of one unit are not independent.
    """
    search, check = (rows[np.isfinite(errors[rows])] for rows in halves)
    classes = [] if labels is None else np.unique(labels).tolist()
    found: dict[str, Array] = {}
    # The two kinds are not mixed: a label that is unusual for its rows is always often missed.
    for conditions in dict(_conditions(cells)), {f"the label is {x}": labels == x for x in classes}:
        if conditions and min(len(search), len(check)) >= 2 * _FEWEST_ROWS:
            names, masks = list(conditions), np.array(list(conditions.values()))
            for rule in _search(masks[:, search], errors[search]):
                found[" and ".join(names[at] for at in rule)] = np.asarray(masks[rule].all(0))
    lines = []
    for name, inside in found.items():
        if _is_weak(errors[check], inside[check], units[check], _FALSE_ALARM / len(found)):
            lines.append((name, inside.sum(), errors[check[inside[check]]].mean()))
    table = pd.DataFrame(lines, columns=["rule", "size", "error"])
    return table.astype({"size": int, "error": float})


def _is_weak(errors: Array, inside: Array, units: Array, false_alarm: float) -> bool:
    own, others = errors[inside], errors[~inside]
    n_own, n_others = (len(np.unique(units[rows])) for rows in (inside, ~inside))
    if min(len(own), len(others)) < _FEWEST_ROWS // 2 or min(n_own, n_others) < 2:
        return False

    def variance_of_mean(values: Array, units: Array, n_units: int) -> float:
        sums = np.bincount(units, values - values.mean()) / len(values)
        return float(sums @ sums * n_units / (n_units - 1))

    # A few rows may agree by chance, so they are taken to vary as much as all the rows do.
    least = variance_of_mean(errors, units, len(np.unique(units))) * len(errors) / len(own)
    variance = max(variance_of_mean(own, units[inside], n_own), least)
    variance += variance_of_mean(others, units[~inside], n_others)
    gap = stats.t.isf(false_alarm, min(n_own, n_others) - 1) * variance**0.5
    return bool(own.mean() - others.mean() > gap and own.mean() >= _WEAK * errors.mean())


def _search(masks: Array, errors: Array) -> Iterator[list[int]]:
    """The clearest rule, then the clearest among the rows that it leaves, and so on."""
    left, excess = np.ones(len(errors), bool), errors - errors.mean()

    def clarity(rows: Array) -> Array:
        among = masks[:, rows]
        sizes, totals = among.sum(1), np.einsum("cn,n->c", among, excess[rows])
        return np.where(sizes >= _FEWEST_ROWS, totals / np.sqrt(sizes.clip(min=1)), 0)

    for _ in range(_MOST_SLICES):
        alone = clarity(left)
        if alone.max() <= 0:
            return
        rule = [int(alone.argmax())]
        paired = clarity(left & masks[rule[0]])
        # A second condition must add more than chance does, which is about one deviation.
        if paired.max() > alone.max() + errors.std():
            rule.append(int(paired.argmax()))
        left &= ~masks[rule].all(0)
        yield rule


def _conditions(cells: Any) -> Iterator[tuple[str, Array]]:
    if isinstance(cells, np.ndarray) and cells.ndim == 2:
        cells = pd.DataFrame(cells).add_prefix("column ")
    if not isinstance(cells, pd.DataFrame):
        return
    columns = columns_of(cells)
    if sum(map(holds_numbers, columns)) > _MOST_COLUMNS:
        columns = [column for column in columns if not holds_numbers(column)]
    for column in columns:
        if column.isna().any():
            yield f"{column.name} is missing", column.isna().to_numpy()
        ordered = holds_numbers(column) or column.dtype.kind in "mM"
        yield from _cuts(column) if ordered and column.nunique() > 2 else _values(column)


def _cuts(column: pd.Series) -> Iterator[tuple[str, Array]]:
    for cut in column.dropna().quantile(_CUTS, interpolation="lower").unique():
        if column.dtype.kind == "f":  # the rule holds just as it is printed
            cut = float(f"{cut:.4g}")
            cut = int(cut) if cut.is_integer() else cut
        yield f"{column.name} <= {cut}", (column <= cut).to_numpy(bool, na_value=False)
        yield f"{column.name} > {cut}", (column > cut).to_numpy(bool, na_value=False)


def _values(column: pd.Series) -> Iterator[tuple[str, Array]]:
    values = as_strings(column)
    if not holds_text(column):
        codes, levels = pd.factorize(values.where(column.notna()), sort=True)
        for code in np.argsort(-np.bincount(codes[codes >= 0]), kind="stable")[:_MOST_LEVELS]:
            yield f"{column.name} is {levels[code]}", codes == code
        return
    with suppress(ValueError):  # it has no words
        words = CountVectorizer(binary=True, max_features=_MOST_WORDS, dtype=np.int32)
        present = words.fit_transform(values).astype(bool).toarray().T
        for word, mask in zip(words.get_feature_names_out(), present, strict=True):
            yield f'{column.name} has the word "{word}"', mask
