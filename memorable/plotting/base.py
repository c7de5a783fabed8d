"""What the Displays share: matplotlib, the axes, and the style."""

from importlib import import_module
from typing import Any

# Okabe and Ito's palette. Colour never stands alone: a marker, a line style or a position says
# the same thing.
BLUE, ORANGE, GREEN, RED, PINK, SKY = (
    "#0072B2",
    "#E69F00",
    "#009E73",
    "#D55E00",
    "#CC79A7",
    "#56B4E9",
)
GREY = "#808080"
_COLOURS = (BLUE, ORANGE, GREEN, PINK, RED, SKY, "#000000")
_MARKERS = "os^Dv<P>Xph"
#: For any text that holds a user's words: matplotlib would read ``$5_$10`` as a formula.
PLAIN = {"parse_math": False, "usetex": False}


def require(module: str = "pyplot") -> Any:
    """A module of matplotlib. Call this before any long computation."""
    try:
        return import_module(f"matplotlib.{module}")
    except ImportError as error:
        raise ImportError(
            "Plotting needs matplotlib. Install the 'plot' extra: "
            "pip install 'scikit-memorable[plot]'"
        ) from error


def style(position: int) -> dict[str, Any]:
    """The colour and marker of one of several series."""
    return {
        "color": _COLOURS[position % len(_COLOURS)],
        "marker": _MARKERS[position % len(_MARKERS)],
    }


def draw_legend(ax: Any, handles: Any, labels: Any, **look: Any) -> None:
    """A legend whose labels stay as they are, even with dollars or a leading underscore."""
    legend = ax.legend(list(handles), ["label"] * len(labels), **look)
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set(text=str(label), **PLAIN)


class Display:
    """Holds arrays; ``from_estimator`` computes them, and ``plot`` only draws."""

    def _axes(self, ax: Any, size: tuple[float, float] | None = None) -> Any:
        if ax is None:
            ax = require().subplots(figsize=size, layout="constrained")[1]
        self.ax_, self.figure_ = ax, ax.figure
        return ax
