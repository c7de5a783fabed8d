"""Data of one or two features, with the fit behind it and each row sized by its score."""

from typing import Any, Self

import numpy as np
from scipy import sparse
from sklearn.base import is_classifier

from memorable.devices import Array
from memorable.estimators.unwrap import unwrap
from memorable.plotting.base import BLUE, PLAIN, Display, draw_legend, require, style
from memorable.validation import check_number

# Marker areas, in points squared, for a score of 0 and for the highest.
_SMALLEST, _LARGEST = 5, 170


class MemoryMapDisplay(Display):
    """The training rows over the fit, with a marker's area growing in step with its score.

    Make one with :meth:`from_estimator`.

    Parameters
    ----------
    points : ndarray of shape (n_rows, 1) or (n_rows, 2)
        The training rows.
    targets : ndarray of shape (n_rows,)
        Their targets, or their positions in ``classes``.
    scores : ndarray of shape (n_rows,)
        Their memorability. NaN, which marks a row that nothing else vouches for, is drawn largest.
    grid : list of ndarray
        The values of each feature at which the fit is known.
    response : ndarray
        The fit on the grid, with the second feature on the first axis, and classes on a last one.
    classes : ndarray, default=None
        The labels of a classifier.
    feature_names : list of str, default=None
        The labels of the axes.
    criterion : str, default=None
        The criterion to name in the title.

    Attributes
    ----------
    ax_ : matplotlib Axes
        The Axes that was drawn on.
    figure_ : matplotlib Figure
        Its figure.
    scatters_ : list of PathCollection
        The markers: one collection for each class, or one in all.

    Examples
    --------
    >>> from sklearn.datasets import make_moons
    >>> from memorable import MemorableLogistic
    >>> from memorable.plotting import MemoryMapDisplay
    >>> X, y = make_moons(noise=0.2, random_state=0)
    >>> display = MemoryMapDisplay.from_estimator(MemorableLogistic(), X, y, criterion="lambda")
    >>> len(display.scatters_)
    2
    """

    def __init__(
        self,
        points: Array,
        targets: Array,
        scores: Array,
        *,
        grid: list[Array],
        response: Array,
        classes: Array | None = None,
        feature_names: list[str] | None = None,
        criterion: str | None = None,
    ) -> None:
        self.points, self.targets, self.scores = points, targets, scores
        self.grid, self.response, self.classes = grid, response, classes
        self.feature_names, self.criterion = feature_names, criterion

    @classmethod
    def from_estimator(
        cls,
        estimator: Any,
        X: Any = None,
        y: Any = None,
        *,
        criterion: str = "residual",
        grid_resolution: int = 100,
        ax: Any = None,
        legend: bool = True,
    ) -> Self:
        """Evaluate the fit on a grid, and draw it with the rows.

        Parameters
        ----------
        estimator : estimator or Pipeline
            One of this package's models, or a Pipeline that ends in one. If it is not fitted, a
            clone is fitted on ``X`` and ``y``.
        X : array-like of shape (n_rows, 1) or (n_rows, 2), default=None
            The training rows. A fitted model outside a Pipeline does not need them.
        y : array-like of shape (n_rows,), default=None
            Their labels or targets.
        criterion : {"residual", "leverage", "lambda", "loo_loss"}, default="residual"
            As in ``memorability``.
        grid_resolution : int, default=100
            The grid's points along each feature.
        ax, legend
            As in :meth:`plot`.

        Returns
        -------
        display : MemoryMapDisplay
            Already drawn.
        """
        import pandas as pd

        require()
        check_number("grid_resolution", grid_resolution, at_least=2, integer=True)
        if X is not None:
            _as_points(X)
        subject = unwrap(estimator, X, y)
        model, names = subject.model, getattr(X, "columns", None)
        if X is None and subject.steps:
            raise ValueError("A Pipeline does not keep its input: pass X.")
        if X is None:
            X, names = subject.given_rows, getattr(model, "feature_names_in_", None)
        if subject.fit.data.y.ndim > 1:
            raise ValueError("Only a regressor of one target can be drawn.")
        points, scores = _as_points(X)[subject.positions], model.memorability(criterion)
        margin = 0.08 * np.where(np.ptp(points, axis=0) > 0, np.ptp(points, axis=0), 1)
        grid = np.linspace(points.min(0) - margin, points.max(0) + margin, grid_resolution).T
        mesh = np.stack(np.meshgrid(*grid), -1)
        queries = mesh.reshape(-1, len(grid))
        queries = queries if names is None else pd.DataFrame(queries, columns=list(names))
        predict = model.predict_proba if is_classifier(model) else model.predict
        response = predict(subject.transform(queries))
        display = cls(
            points,
            subject.fit.data.y if subject.fit.data.codes is None else subject.fit.data.codes,
            scores,
            grid=list(grid),
            response=response.reshape(*mesh.shape[:-1], *response.shape[1:]),
            classes=getattr(model, "classes_", None),
            feature_names=None if names is None else [str(name) for name in names],
            criterion=criterion,
        )
        return display.plot(ax, legend=legend)

    def plot(self, ax: Any = None, *, legend: bool = True) -> Self:
        """Draw the fit and the rows.

        Parameters
        ----------
        ax : matplotlib Axes, default=None
            Where to draw; by default, in a new figure.
        legend : bool, default=True
            Add a key to the classes and the sizes, and a colour bar for a surface.

        Returns
        -------
        display : MemoryMapDisplay
            This object.
        """
        ax = self._axes(ax)
        highest = float(np.nanmax(self.scores, initial=0)) or 1.0
        shares = np.nan_to_num(self.scores / highest, nan=1).clip(min=0)
        sizes = _SMALLEST + (_LARGEST - _SMALLEST) * shares
        names = [*(self.feature_names or ["feature 0", "feature 1"][: len(self.grid)])]
        names.append("target" if self.classes is None else "probability")
        if self.classes is None:
            self._draw_regression(ax, sizes, colorbar=legend)
        else:
            self._draw_classes(ax, sizes)
        ax.set_xlabel(names[0], **PLAIN)
        ax.set_ylabel(names[1], **PLAIN)
        ax.set_xlim(self.grid[0][[0, -1]])
        if self.criterion is not None:
            ax.set_title(f"Marker area: {self.criterion}", **PLAIN)
        if legend:
            self._draw_key(ax, highest)
        return self

    def _draw_regression(self, ax: Any, sizes: Array, *, colorbar: bool) -> None:
        look: dict[str, Any] = {"s": sizes, "edgecolors": "black", "linewidths": 0.5}
        if len(self.grid) == 1:
            ax.plot(self.grid[0], self.response, color="black", lw=1.2)
            self.scatters_ = [ax.scatter(self.points, self.targets, color=BLUE, alpha=0.7, **look)]
            return
        values = np.r_[self.targets, self.response.ravel()]
        scale = {"cmap": "cividis", "vmin": values.min(), "vmax": values.max()}
        ax.contourf(*self.grid, self.response, levels=16, **scale)
        look["edgecolors"] = "white"
        self.scatters_ = [ax.scatter(*self.points.T, c=self.targets, **scale, **look)]
        if colorbar:
            ax.figure.colorbar(self.scatters_[0], ax=ax, label="target (markers) and fit")

    def _draw_classes(self, ax: Any, sizes: Array) -> None:
        n_classes, self.scatters_ = self.response.shape[-1], []
        for code in range(n_classes):
            look, own, p = style(code), self.targets == code, self.response[..., code]
            points = self.points[own]
            if len(self.grid) == 1:
                height = code if n_classes == 2 else 1.05 + 0.08 * code
                points = np.c_[points, np.full(len(points), height)]
                if n_classes > 2 or code:
                    ax.plot(self.grid[0], p, color=look["color"], lw=1.2)
            elif (lead := p - np.delete(self.response, code, -1).max(-1)).max() > 0:
                ax.contourf(*self.grid, lead, [0, 2], colors=[look["color"]], alpha=0.13)
                ax.contour(*self.grid, lead, [0], colors="0.25", linewidths=0.8)
            self.scatters_.append(
                ax.scatter(*points.T, sizes[own], ec="black", lw=0.4, alpha=0.8, zorder=3, **look)
            )

    def _draw_key(self, ax: Any, highest: float) -> None:
        line, keys = require("lines").Line2D, []
        for code, label in enumerate([] if self.classes is None else self.classes):
            keys.append(line([], [], ls="", label=str(label), **style(code)))
        for share in (0.1, 1):
            look = {"ms": (_SMALLEST + (_LARGEST - _SMALLEST) * share) ** 0.5, "mfc": "none"}
            label = f"{share * highest:.2g}"
            keys.append(line([], [], ls="", marker="o", color="black", label=label, **look))
        labels = [key.get_label() for key in keys]
        draw_legend(ax, keys, labels, fontsize="small", labelspacing=0.9, borderpad=0.8)


def _as_points(X: Any) -> Array:
    shape = np.shape(X)
    if len(shape) != 2 or shape[1] > 2:
        raise ValueError(f"Only rows of one or two features can be drawn; X has shape {shape}.")
    return np.asarray(X.toarray() if sparse.issparse(X) else X, dtype=float)
