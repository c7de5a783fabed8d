"""Where the marks of the cleaning curve go on the page."""

from typing import Any

import numpy as np
import pandas as pd

from memorable.applications.findings.cleanings import DEDUPLICATE, DROP, RELABEL, TRIM

_WIDTH, _HEIGHT = 420, 240
_LEFT, _RIGHT, _TOP, _BOTTOM = 62, 402, 12, 198
_COLOURS = {DROP: "#1f6fc0", RELABEL: "#d06a00", DEDUPLICATE: "#15876b", TRIM: "#9a56b8"}


def chart(curve: pd.DataFrame) -> dict[str, Any] | None:
    """Gain against the number of rows changed, with a line for each action that grows."""
    curve = curve[np.isfinite(curve.gain + curve.standard_error)]
    if curve.empty:
        return None
    low, high = curve.gain - curve.standard_error, curve.gain + curve.standard_error
    across = _ticks(0, max(curve.n_rows.max(), 4))
    up = _ticks(min(low.min(), 0), max(high.max(), 0))

    def x(value: Any) -> Any:
        return np.interp(value, across[[0, -1]], [_LEFT, _RIGHT]).round(1)

    def y(value: Any) -> Any:
        return np.interp(value, up[[0, -1]], [_BOTTOM, _TOP]).round(1)

    marks = curve.assign(x=x(curve.n_rows), y=y(curve.gain), low=y(low), high=y(high))
    series = [
        {"name": name, "colour": _COLOURS[name], "marks": own.to_dict("records")}
        | {"joined": name in (DROP, RELABEL)}
        for name, own in marks.groupby("action", sort=False)
    ]
    return {
        "size": (_WIDTH, _HEIGHT),
        "box": (_LEFT, _RIGHT, _TOP, _BOTTOM),
        "zero": y(0),
        "across": [(x(tick), f"{tick:,.0f}") for tick in across],
        "up": [(y(tick), f"{tick:+.3g}" if tick else "0") for tick in up],
        "series": series,
    }


def _ticks(low: float, high: float) -> Any:
    """About five round numbers, which cover the range."""
    high = high if high > low else low + 0.01
    steps = np.array([1, 2, 5, 10]) * 10.0 ** np.floor(np.log10((high - low) / 5))
    step = steps[np.argmax(steps >= (high - low) / 5)]
    return step * np.arange(np.floor(low / step), np.ceil(high / step) + 1)
