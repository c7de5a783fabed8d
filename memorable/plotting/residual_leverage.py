"""Residual against leverage: wrong labels at the top, rare rows on the right."""

from typing import Any, Self

import numpy as np

from memorable.applications.label_issues import ORDINARY, POSSIBLY, RARE, WRONG, rank_labels
from memorable.devices import Array
from memorable.estimators.unwrap import unwrap
from memorable.plotting.base import BLUE, GREY, PLAIN, RED, Display, require
from memorable.ranking import top_rows
from memorable.validation import check_number

_LOOKS = {
    ORDINARY: {"color": GREY, "marker": "o", "s": 12, "alpha": 0.5},
    RARE: {"color": BLUE, "marker": "^", "s": 36},
    POSSIBLY: {"color": RED, "marker": "o", "s": 20, "alpha": 0.5},
    WRONG: {"color": RED, "marker": "X", "s": 48},
}
# Labels keep this far apart, in shares of the width and the height.
_APART = (0.07, 0.05)


class ResidualLeverageDisplay(Display):
    """Each row's residual against its leverage, marked with its verdict.

    The verdicts are those of :func:`~memorable.find_label_issues`. Make one with
    :meth:`from_estimator`.

    Parameters
    ----------
    residual, leverage : ndarray of shape (n_rows,)
        The two axes.
    verdict : ndarray of shape (n_rows,)
        ``"probably wrong"``, ``"possibly wrong"``, ``"rare but right"`` or ``"ordinary"``.
    names : array-like of shape (n_rows,), default=None
        What to call the rows; by default, their positions.

    Attributes
    ----------
    ax_ : matplotlib Axes
        The Axes that was drawn on.
    figure_ : matplotlib Figure
        Its figure.
    scatters_ : dict
        The ``PathCollection`` of each verdict that occurs.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from memorable import MemorableLogistic
    >>> from memorable.plotting import ResidualLeverageDisplay
    >>> X, y = load_iris(return_X_y=True)
    >>> y[7] = 2  # a wrong label
    >>> display = ResidualLeverageDisplay.from_estimator(MemorableLogistic(), X, y)
    >>> display.ax_.texts[0].get_text()
    '7'
    """

    def __init__(
        self, residual: Array, leverage: Array, verdict: Array, *, names: Any = None
    ) -> None:
        self.residual, self.leverage, self.verdict, self.names = residual, leverage, verdict, names

    @classmethod
    def from_estimator(
        cls, estimator: Any, X: Any = None, y: Any = None, *, ax: Any = None, n_labels: int = 3
    ) -> Self:
        """Judge the training rows, and draw them.

        Parameters
        ----------
        estimator, X, y
            As in :func:`~memorable.find_label_issues`.
        ax, n_labels
            As in :meth:`plot`.

        Returns
        -------
        display : ResidualLeverageDisplay
            Already drawn.
        """
        require()
        subject = unwrap(estimator, X, y)
        table = rank_labels(subject)
        columns = (table[name].to_numpy() for name in ("residual", "leverage", "verdict"))
        return cls(*columns, names=table.index).plot(ax, n_labels=n_labels)

    def plot(self, ax: Any = None, *, n_labels: int = 3) -> Self:
        """Draw the rows.

        Parameters
        ----------
        ax : matplotlib Axes, default=None
            Where to draw; by default, in a new figure.
        n_labels : int, default=3
            Name this many of the rows with the largest residual, and of those with the highest
            leverage. A name that would cover another is left out.

        Returns
        -------
        display : ResidualLeverageDisplay
            This object.
        """
        check_number("n_labels", n_labels, at_least=0, integer=True)
        ax, points = self._axes(ax), np.c_[self.leverage, self.residual]
        self.scatters_ = {
            name: ax.scatter(*points[own].T, lw=0, label=f"{name} ({own.sum():,})", **look)
            for name, look in _LOOKS.items()
            if (own := np.asarray(self.verdict) == name).any()
        }
        names = list(range(len(points)) if self.names is None else self.names)
        named: list[int] = []
        for row in np.r_[top_rows(points[:, 1], n_labels), top_rows(points[:, 0], n_labels)]:
            if (abs(points[named] - points[row]) > np.ptp(points, axis=0) * _APART).any(1).all():
                named.append(row)
                name = str(names[row])
                ax.annotate(
                    name, points[row], (4, 4), textcoords="offset points", size="small", **PLAIN
                )
        ax.set(xlabel="leverage", ylabel="size of the residual")
        ax.margins(0.08)
        ax.legend()
        return self
