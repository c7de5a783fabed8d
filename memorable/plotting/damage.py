"""Damage curves: the test score against the share of rows removed."""

from typing import Any, Self

from sklearn.metrics import get_scorer_names

from memorable.applications.damage import memory_damage
from memorable.plotting.base import GREY, PLAIN, Display, draw_legend, require, style


class DamageDisplay(Display):
    """The test score as rows are removed, by each criterion and at random.

    A line is the mean over repeats, and its band one standard deviation either way.

    Parameters
    ----------
    table : DataFrame
        From :func:`~memorable.memory_damage`.

    Attributes
    ----------
    ax_ : matplotlib Axes
        The Axes that was drawn on.
    figure_ : matplotlib Figure
        Its figure.
    lines_ : dict
        The ``Line2D`` of each ``(criterion, order)``.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from memorable import MemorableRidge
    >>> from memorable.plotting import DamageDisplay
    >>> X, y = load_diabetes(return_X_y=True)
    >>> display = DamageDisplay.from_estimator(
    ...     MemorableRidge(), X[:300], y[:300], X_test=X[300:], y_test=y[300:], criteria="leverage"
    ... )
    >>> list(display.lines_)
    [('leverage', 'most'), ('leverage', 'least'), ('random', 'random')]
    """

    def __init__(self, table: Any) -> None:
        self.table = table

    @classmethod
    def from_estimator(
        cls, estimator: Any, X: Any = None, y: Any = None, *, ax: Any = None, **options: Any
    ) -> Self:
        """Retrain without the memorable rows, and draw the scores.

        Parameters
        ----------
        estimator, X, y
            As in :func:`~memorable.memory_damage`.
        ax : matplotlib Axes, default=None
            Where to draw; by default, in a new figure.
        **options : dict
            ``X_test``, ``y_test`` and any other argument of :func:`~memorable.memory_damage`.

        Returns
        -------
        display : DamageDisplay
            Already drawn.
        """
        require()
        return cls(memory_damage(estimator, X, y, **options)).plot(ax)

    def plot(self, ax: Any = None) -> Self:
        """Draw the curves.

        Parameters
        ----------
        ax : matplotlib Axes, default=None
            Where to draw; by default, in a new figure.

        Returns
        -------
        display : DamageDisplay
            This object.
        """
        ax, self.lines_ = self._axes(ax), {}
        names = self.table["criterion"].unique().tolist()
        for (name, order), lines in self.table.groupby(["criterion", "order"], sort=False):
            scores = lines.groupby("fraction")["score"]
            mean, spread = scores.mean(), scores.std()
            look = style(names.index(name)) | {"label": f"{name}, {order} memorable first"}
            if order == "random":
                look = {"color": GREY, "ls": ":", "lw": 2, "label": "at random"}
            elif order == "least":
                look |= {"ls": "--", "markerfacecolor": "white"}
            (self.lines_[name, order],) = ax.plot(mean.index, mean.to_numpy(), **look)
            if spread.notna().any():
                band = mean - spread, mean + spread
                ax.fill_between(mean.index, *band, color=look["color"], alpha=0.2, lw=0)
        scoring = self.table.attrs.get("scoring", "score")
        if scoring in get_scorer_names():
            scoring = scoring.replace("_", " ").replace("r2", "R²")
        ax.set_xlabel("training rows removed")
        ax.set_ylabel(f"test {scoring}", **PLAIN)
        ax.xaxis.set_major_formatter(lambda share, _: f"{100 * share:g}%")
        drawn = self.lines_.values()
        draw_legend(ax, drawn, [line.get_label() for line in drawn], fontsize="small")
        return self
