"""The most and least memorable images of each class."""

from functools import partial
from typing import Any, Self

import numpy as np

from memorable.applications.images import as_images
from memorable.devices import Array
from memorable.estimators.unwrap import unwrap
from memorable.plotting.base import PLAIN, Display, require
from memorable.plotting.tiles import draw_tiles, training_images
from memorable.ranking import top_rows
from memorable.samples import is_dataset
from memorable.validation import check_number

_GAP = 0.5


class ImageGridDisplay(Display):
    """The most and least memorable images, one line for each class.

    Memorability falls from left to right. Make one with :meth:`from_estimator`.

    Parameters
    ----------
    most, least : list of ndarray
        For each line, its images, the most extreme first.
    class_names : list, default=None
        The label of each line.
    criterion : str, default=None
        The criterion to name in the title.

    Attributes
    ----------
    ax_ : matplotlib Axes
        The one Axes that holds the grid.
    figure_ : matplotlib Figure
        Its figure.
    images_ : list of AxesImage
        The images, a line at a time, from left to right.

    Examples
    --------
    >>> from sklearn.datasets import load_digits
    >>> from memorable import MemorableLogistic
    >>> from memorable.plotting import ImageGridDisplay
    >>> X, y = load_digits(n_class=3, return_X_y=True)
    >>> display = ImageGridDisplay.from_estimator(MemorableLogistic(), X / 16, y, k=4)
    >>> len(display.images_)
    24
    """

    def __init__(
        self,
        most: list[Array],
        least: list[Array],
        *,
        class_names: Any = None,
        criterion: str | None = None,
    ) -> None:
        self.most, self.least = most, least
        self.class_names, self.criterion = class_names, criterion

    @classmethod
    def from_estimator(
        cls,
        estimator: Any,
        X: Any = None,
        y: Any = None,
        *,
        images: Any = None,
        criterion: str = "residual",
        k: int = 5,
        class_names: Any = None,
        ax: Any = None,
        cmap: Any = "gray_r",
    ) -> Self:
        """Rank the training rows and draw the two ends.

        Parameters
        ----------
        estimator : estimator or Pipeline
            One of this package's models, or a Pipeline that ends in one. If it is not fitted, a
            clone is fitted on ``X`` and ``y``. A regressor gets one line.
        X, y : array-like, default=None
            The training rows and their labels.
        images : array-like, default=None
            One image per training row, grey or in colour, with channels first or last; square grey
            images may be flat. By default, ``X`` itself.
        criterion : {"residual", "leverage", "lambda", "loo_loss"}, default="residual"
            As in ``memorability``.
        k : int, default=5
            The images of each class at each end. A small class shows no image twice.
        class_names : list, default=None
            Names in the order of ``classes_``.
        ax, cmap
            As in :meth:`plot`.

        Returns
        -------
        display : ImageGridDisplay
            Already drawn.
        """
        require()
        check_number("k", k, at_least=1, integer=True)
        subject = unwrap(estimator, X, y)
        model, images = subject.model, X if images is None else images
        if images is None and subject.steps:
            raise ValueError("A Pipeline does not keep its input: pass X or images.")
        scores = model.memorability(criterion)
        groups = [rows[~np.isnan(scores[rows])] for rows in subject.classes()]
        class_names = getattr(model, "classes_", None) if class_names is None else class_names
        if class_names is not None and len(class_names) != len(groups):
            raise ValueError(f"class_names has {len(class_names)} names for {len(groups)} classes.")
        images = subject.given_rows if images is None else images
        images = images if is_dataset(images) else as_images(images)
        pictures = partial(training_images, images, subject.n_given)
        ranked = [subject.positions[rows[top_rows(scores[rows], len(rows))]] for rows in groups]
        most = [pictures(rows[: min(k, (len(rows) + 1) // 2)]) for rows in ranked]
        least = [pictures(rows[::-1][: min(k, len(rows) // 2)]) for rows in ranked]
        return cls(most, least, class_names=class_names, criterion=criterion).plot(ax, cmap=cmap)

    def plot(self, ax: Any = None, *, cmap: Any = "gray_r") -> Self:
        """Draw the grid.

        Parameters
        ----------
        ax : matplotlib Axes, default=None
            Where to draw; by default, in a new figure.
        cmap : str or Colormap, default="gray_r"
            For grey images.

        Returns
        -------
        display : ImageGridDisplay
            This object.
        """
        k, n_lines = max(map(len, [*self.most, *self.least])), len(self.most)
        last = 2 * k - 1 + _GAP
        inches = min(0.55, 10 / (last + 1))
        ax = self._axes(ax, (max(4.0, 1 + inches * (last + 1)), 0.8 + inches * n_lines))
        tiles, centres = [], []
        for line, (most, least) in enumerate(zip(self.most, self.least, strict=True)):
            tiles += [*most, *least[::-1]]
            columns = [*range(len(most)), *(last - np.arange(len(least)))[::-1]]
            centres += [(column, line) for column in columns]
        self.images_ = draw_tiles(ax, np.array(tiles), centres, cmap)
        ax.set(xlim=(-0.5, last + 0.5), ylim=(n_lines - 0.5, -0.5), yticks=[])
        ax.set_xticks([(k - 1) / 2, last - (k - 1) / 2], ["most memorable", "least memorable"])
        ax.xaxis.set_ticks_position("top")
        if self.class_names is not None:
            ax.set_yticks(range(n_lines), [str(name) for name in self.class_names], **PLAIN)
        if self.criterion is not None:
            ax.set_title(f"By {self.criterion}", **PLAIN)
        return self
