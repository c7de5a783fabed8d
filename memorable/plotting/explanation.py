"""The supporters and opponents of one prediction."""

from typing import Any, Self

import numpy as np

from memorable.applications.explain import explain_prediction
from memorable.applications.images import as_images
from memorable.estimators.torch_model import TorchModel
from memorable.estimators.unwrap import Parts, unwrap
from memorable.plotting.base import BLUE, PLAIN, RED, Display, require
from memorable.plotting.tiles import draw_tiles, training_images
from memorable.rows import count_rows

_SIDES = {"supports": BLUE, "opposes": RED}
# The height of a line of images, with room for their captions.
_LINE = 1.6


class ExplanationDisplay(Display):
    """The training rows that most support and most oppose a prediction, as bars or as images.

    Make one with :meth:`from_estimator`.

    Parameters
    ----------
    table : DataFrame
        From :func:`~memorable.explain_prediction`.
    images : ndarray, default=None
        One image for each line of the table. Without them, bars are drawn.
    query_image : ndarray, default=None
        The query, shaped as one of ``images``.

    Attributes
    ----------
    ax_ : matplotlib Axes
        The Axes that was drawn on.
    figure_ : matplotlib Figure
        Its figure.
    artists_ : list
        The bar or the image of each line of the table.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from memorable import MemorableLogistic
    >>> from memorable.plotting import ExplanationDisplay
    >>> X, y = load_iris(return_X_y=True)
    >>> model = MemorableLogistic().fit(X[:-1], y[:-1])
    >>> display = ExplanationDisplay.from_estimator(model, query=X[-1], k=3)
    >>> [bool(bar.get_width() > 0) for bar in display.artists_]
    [True, True, True, False, False, False]
    """

    def __init__(self, table: Any, *, images: Any = None, query_image: Any = None) -> None:
        self.table, self.images, self.query_image = table, images, query_image

    @classmethod
    def from_estimator(
        cls,
        estimator: Any,
        X: Any = None,
        y: Any = None,
        *,
        query: Any,
        images: Any = None,
        query_image: Any = None,
        ax: Any = None,
        cmap: Any = "gray_r",
        **options: Any,
    ) -> Self:
        """Explain one prediction and draw the result.

        Parameters
        ----------
        estimator, X, y, query
            As in :func:`~memorable.explain_prediction`: a model and one row, or a fitted datamodel
            and a position among its queries.
        images : array-like, default=None
            One image per training row, to draw in place of bars.
        query_image : array-like, default=None
            The query, shaped as one of ``images``.
        ax, cmap
            As in :meth:`plot`.
        **options : dict
            ``y_query``, ``k`` and ``target``, for :func:`~memorable.explain_prediction`.

        Returns
        -------
        display : ExplanationDisplay
            Already drawn.
        """
        require()
        if query_image is not None and images is None:
            raise ValueError("query_image needs images, the training rows to show beside it.")
        table = explain_prediction(estimator, X, y, query=query, **options)
        if "query" in table:
            raise ValueError("query must be one row, since a picture explains one prediction.")
        if images is not None:
            n_rows = None if X is None else count_rows(X)
            if isinstance(model := getattr(estimator, "estimator_", estimator), TorchModel):
                n_rows = len(model.losses_)
            elif n_rows is None and Parts.of(estimator).ours:  # other models keep no rows
                n_rows = unwrap(estimator).n_given
            images = training_images(images, n_rows, table["row"].to_numpy())
        return cls(table, images=images, query_image=query_image).plot(ax, cmap=cmap)

    def plot(self, ax: Any = None, *, cmap: Any = "gray_r") -> Self:
        """Draw the rows. Bars from a datamodel carry 95% intervals.

        Parameters
        ----------
        ax : matplotlib Axes, default=None
            Where to draw; by default, in a new figure.
        cmap : str or Colormap, default="gray_r"
            For grey images.

        Returns
        -------
        display : ExplanationDisplay
            This object.
        """
        if self.table.empty:
            raise ValueError("No training row has any effect on this query, so none can be drawn.")
        output = self.table.attrs.get("output", "output")
        if "class" in self.table.attrs:
            output += f" of class {self.table.attrs['class']}"
        if self.images is None:
            self._draw_bars(ax)
        else:
            self._draw_images(ax, cmap)
        self.ax_.set_xlabel(f"effect on the {output}: with the row minus without it", **PLAIN)
        return self

    def _labels(self) -> list[str]:
        if "label" not in self.table:
            return [""] * len(self.table)
        labels = self.table["label"].tolist()
        return [f"y = {each:.4g}" if isinstance(each, float) else f"y = {each}" for each in labels]

    def _draw_bars(self, ax: Any) -> None:
        table = self.table
        ax = self._axes(ax, (6.4, 1.2 + 0.3 * len(table)))
        effect, side = table["effect"].to_numpy(), table["side"].to_numpy()
        place = np.argsort(np.argsort(np.where(side == "supports", -1, 1) * abs(effect)))
        errors = 1.96 * table["effect_se"].to_numpy() if "effect_se" in table else None
        bars = ax.barh(place, effect, xerr=errors, color=[_SIDES[each] for each in side])
        self.artists_ = list(bars)
        names = zip(table.index, self._labels(), strict=True)
        ticks = [f"row {row}, {label}" if label else f"row {row}" for row, label in names]
        ax.set_yticks(place, ticks, **PLAIN)
        ax.set_ylim(len(table) - 0.4, -0.6)
        ax.axvline(0, color="black", lw=0.8)
        for bar in np.array(self.artists_)[side == "opposes"]:
            bar.set(hatch="//", edgecolor="white", linewidth=0)
        shown = dict(zip(side, bars, strict=True))
        # The longest bar is at one end, which leaves room on its side at the other.
        longest = abs(effect).argmax()
        end = "lower" if side[longest] == "supports" else "upper"
        ax.legend(shown.values(), shown, loc=f"{end} {'right' if effect[longest] > 0 else 'left'}")

    def _draw_images(self, ax: Any, cmap: Any) -> None:
        side, tiles = self.table["side"].to_numpy(), as_images(self.images)
        column = self.table.groupby("side").cumcount().to_numpy()
        centres = np.c_[column, _LINE * (side == "opposes")]
        left, right = -0.5, column.max() + 0.5
        if self.query_image is not None:
            query = as_images(np.asarray(self.query_image)[None])
            if query.shape[1:] != tiles.shape[1:]:
                raise ValueError(f"query_image must be shaped as one of images, {tiles.shape[1:]}.")
            tiles, centres = np.r_[tiles, query], np.r_[centres, [[-1.9, _LINE / 2]]]
        left -= 0.4 if self.query_image is None else 1.95
        ax = self._axes(ax, (max(5.5, 0.3 + right - left), 3.7))
        self.artists_ = draw_tiles(ax, tiles, centres, cmap)[: len(side)]
        effects = zip(self._labels(), self.table["effect"], strict=True)
        captions = [f"{label}\n{effect:+.2g}".strip() for label, effect in effects]
        for (x, y), caption in zip(centres, [*captions, "query"], strict=False):
            ax.text(x, y + 0.53, caption, ha="center", va="top", size="small", **PLAIN)
        for line, (name, colour) in enumerate(_SIDES.items()):
            ax.text(-0.6, _LINE * line, name, color=colour, rotation=90, ha="right", va="center")
        ax.set(xlim=(left, right), ylim=(_LINE + 1, -0.5), xticks=[], yticks=[])
