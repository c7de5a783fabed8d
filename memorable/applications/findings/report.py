"""What an audit found, as tables, as a few lines of text, and as a page."""

import html
import os
import textwrap
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from jinja2 import Environment, PackageLoader, StrictUndefined

from memorable.applications.findings.chart import chart
from memorable.applications.findings.cleanings import DEDUPLICATE, DROP, RELABEL, TRIM
from memorable.devices import Array

# Past this share of probably wrong labels, data is not called clean even if no cleaning helps.
_MANY_WRONG = 0.02
_ADVICE = {
    DROP: "Drop the {} with the most suspect labels",
    RELABEL: "Give the suggested label to {}",
    DEDUPLICATE: "Drop the duplicates ({})",
    TRIM: "Drop the outliers ({})",
}


@dataclass(frozen=True)
class Context:
    """What the words and the page need, beyond the tables."""

    model: str
    classifies: bool
    #: The number of test rows, or ``None`` without any; and whether they scored the cleanings.
    n_test: int | None
    scored_on_test: bool
    #: The mean held-out error of all the rows, on the scale of the slices' errors.
    error: float
    #: Whether a classifier's held-out predictions are no better than chance.
    guesses: bool
    n_possibly: int
    #: Why no row has an effect, if none has.
    no_effects: str
    examples: dict[str, list[Any]]


@dataclass(frozen=True, repr=False, eq=False)
class AuditReport:
    """What :func:`~memorable.audit` found. Print it, show it in a notebook, or save it as a page.

    Attributes
    ----------
    rows : DataFrame
        Every training row in the order of ``X``, under its index. The columns:

        probability, suggested_label
            As from :func:`~memorable.find_label_issues`.
        duplicate_of
            The position of the first row of its set of exact or near duplicates, or -1.
        outlier
            Whether it is far from all other rows.
        effect
            What the held-out score loses by the row, so positive for a harmful one. It is from
            :func:`~memorable.metric_influence`. Its ``metric`` is ``"error"`` for R², a scorer of
            your own, or a score of predicted labels, whose classes count equally if that weighs
            rare ones up. It is ``"loss"`` for the default D², and else the scorer's name.
    conflicts : ndarray
        The positions of the duplicates whose label differs from that of their ``duplicate_of``.
    leaks : DataFrame
        The positions ``test_row`` and ``row`` of each test row that duplicates a training row, and
        their ``distance``, which is 0 for an exact copy.
    slices : DataFrame
        Where the model is weak: a ``rule``, the ``size`` of the slice in rows, and its ``score``
        on rows that did not find it. That is the accuracy, or minus the mean absolute error.
    curve : DataFrame
        Each cleaning that was tried: its ``action``, the ``n_rows`` that it changes, its ``gain``
        in score with a ``standard_error``, and whether it is ``recommended``.
    keep, labels : ndarray
        The recommended cleaning, as a mask and labels for all rows: fit on ``X[keep]`` and
        ``labels[keep]``. With no sure gain, these are all the rows and the given labels.
    scoring : str
        The name of the score.
    score : float
        The held-out score with no cleaning; NaN if it is undefined on the held-out rows.
    """

    rows: pd.DataFrame
    conflicts: Array
    leaks: pd.DataFrame
    slices: pd.DataFrame
    curve: pd.DataFrame
    keep: Array
    labels: Array
    scoring: str
    score: float
    _context: Context = field(kw_only=True)

    def to_html(self, path: str | os.PathLike[str] | None = None) -> str:
        """One page that needs no other file. It holds the rows that it shows, so share it as such.

        Parameters
        ----------
        path : str or path-like, default=None
            The file to write it to.

        Returns
        -------
        page : str
            The page, as text.
        """
        loader = PackageLoader(__package__, "templates")
        templates = Environment(
            loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True
        )
        page = templates.get_template("report.html").render(
            report=self,
            context=self._context,
            title=self._title(),
            advice=self._advice(),
            findings=self._findings(),
            chart=chart(self.curve),
            digits=_digits(self.curve.standard_error.to_numpy()),
        )
        page = page.encode(errors="replace").decode()  # text from broken files may not be Unicode
        if path is not None:
            Path(path).write_text(page, encoding="utf-8")
        return page

    def _repr_html_(self) -> str:
        """In a frame of its own, so that neither its styles nor its script reach the notebook."""
        style = "width:100%;height:640px;border:1px solid #ccc;resize:vertical"
        options = f'title="Audit" sandbox="allow-scripts" style="{style}"'
        return f'<iframe {options} srcdoc="{html.escape(self.to_html())}"></iframe>'

    def __repr__(self) -> str:
        lines = [f"  {name + ':':<14}{text}" for name, text in self._findings().items()]
        return "\n".join([self._title(), *lines, *textwrap.wrap(" ".join(self._advice()), 88)])

    def _title(self) -> str:
        return f"Audit of {_count(len(self.rows), 'row')} for {self._context.model}"

    def _advice(self) -> tuple[str, str]:
        """What to do, and why."""
        for best in self.curve[self.curve.recommended].itertuples():
            return (
                _ADVICE[best.action].format(_count(best.n_rows, "row")) + ".",
                f"Held-out {self.scoring} rises from {self.score:.3g} by {best.gain:.2g} "
                f"(standard error {best.standard_error:.2g}).",
            )
        if np.isnan(self.score):
            return (
                "The cleanings could not be scored.",
                f"{self.scoring} is undefined on the held-out rows, as with too few of a class. "
                "Use another scoring, fewer folds, or a test set.",
            )
        why = f"No cleaning raises held-out {self.scoring} ({self.score:.3g}) beyond noise."
        if (wrong := int((self.rows.probability > 0.5).sum())) > _MANY_WRONG * len(self.rows):
            return f"Check the {_count(wrong, 'probably wrong label')} by hand.", why
        if self._context.guesses:
            return "The model does no better than guessing, so it cannot judge the labels.", why
        if len(self.leaks):
            return "Nothing needs doing to the training rows, but some test rows leak.", why
        return "Nothing needs doing.", why

    def _findings(self) -> dict[str, str]:
        rows, context = self.rows, self._context
        found = {
            "Wrong labels": f"{(rows.probability > 0.5).sum():,} probably, and "
            f"{context.n_possibly:,} more possibly",
            "Duplicates": "none",
        }
        if unjudged := rows.probability.isna().sum():
            found["Wrong labels"] += f"; {_count(unjudged, 'row')} not judged"
        if repeats := (rows.duplicate_of >= 0).sum():
            found["Duplicates"] = (
                f"{repeats:,}, with {_count(len(self.conflicts), 'label')} in conflict"
            )
        if context.n_test is not None:
            found["Leaks"] = f"{len(self.leaks):,} of {_count(context.n_test, 'test row')}"
        found["Outliers"] = f"{rows.outlier.sum():,}" if rows.outlier.any() else "none"
        found["Harmful rows"] = "not measured"
        if not context.no_effects:
            found["Harmful rows"] = _harm(np.nan_to_num(rows.effect.to_numpy()))
        found["Weak slices"] = "none"
        if len(self.slices):
            found["Weak slices"] = f"{len(self.slices)}, such as where {self.slices.rule.iloc[0]}"
        return found


def _harm(effects: Array) -> str:
    harm, few = np.sort(effects.clip(min=0))[::-1], max(1, len(effects) // 100)
    if not harm.any():
        return "none"
    return f"{harm[:few].sum() / harm.sum():.0%} of the harm comes from {_count(few, 'row')}"


def _digits(errors: Array) -> int:
    """The decimals that show two figures of a usual one."""
    errors = errors[np.isfinite(errors) & (errors > 0)]
    return max(0, 1 - int(np.floor(np.log10(np.median(errors))))) if len(errors) else 3


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
