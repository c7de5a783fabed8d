"""The rows that the page shows, copied out of the data: as cells, as text or as thumbnails."""

import base64
import io
import math
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image
from scipy import sparse

from memorable.applications.findings.cells import columns_of, holds_text
from memorable.applications.images import as_images
from memorable.devices import Array

_MOST_CELLS, _MOST_UNNAMED, _LONGEST_TEXT, _THUMBNAIL = 30, 12, 400, 96
# Flat rows are pictures if they are this wide or more, and each pixel follows the one above it
# with this correlation: digits of 8 x 8 pixels have 0.55, and tables and embeddings about 0.
_LEAST_SIDE, _SMOOTH = 8, 0.3


@dataclass(frozen=True)
class Exhibit:
    """One row."""

    name: str
    label: str
    texts: tuple[str, ...] = ()
    cells: tuple[tuple[str, str], ...] = ()
    n_hidden: int = 0
    #: A PNG file, in base 64.
    image: str = ""


class Showcase:
    """Makes exhibits of ``n_rows`` training rows, and of the test rows after them.

    Each of the two ``parts`` has an index and labels, either of which may be ``None``.
    """

    def __init__(self, cells: Any, n_rows: int, *parts: tuple[Any, Array | None]) -> None:
        self.cells, self.n_rows, self.parts = cells, n_rows, parts
        self.images = _images(cells)
        if self.images is not None:  # one scale of brightness for them all
            self.low, self.high = float(np.nanmin(self.images)), float(np.nanmax(self.images))
        self.columns = columns_of(cells) if isinstance(cells, pd.DataFrame) else []
        self.is_text = list(map(holds_text, self.columns))

    def __call__(self, row: int) -> Exhibit:
        is_test = int(row >= self.n_rows)
        (index, labels), at = self.parts[is_test], row - is_test * self.n_rows
        name = as_text(at if index is None else index[at])
        label = "" if labels is None else as_text(labels[at])
        if self.images is not None:
            return Exhibit(name, label, image=self._thumbnail(self.images[row]))
        if isinstance(self.cells, pd.DataFrame):
            line = [column.iat[row] for column in self.columns]
            pairs = list(zip(self.cells.columns, line, self.is_text, strict=True))
            texts = tuple(as_text(value) for _, value, text in pairs if text)
            cells = [(key, value) for key, value, text in pairs if not text]
            most = _MOST_CELLS
        elif sparse.issparse(self.cells):
            stored = self.cells[[row]]
            texts, cells, most = (), [*zip(stored.indices, stored.data, strict=True)], _MOST_UNNAMED
        else:
            texts, cells, most = (), list(enumerate(self.cells[row].ravel())), _MOST_UNNAMED
        shown = tuple((as_text(key), as_text(value)) for key, value in cells[:most])
        return Exhibit(name, label, texts, shown, len(cells) - len(shown))

    def _thumbnail(self, pixels: Array) -> str:
        levels = np.nan_to_num((pixels.astype(float) - self.low) / (self.high - self.low or 1))
        image, file = Image.fromarray(np.round(255 * levels).astype(np.uint8)), io.BytesIO()
        image.thumbnail((_THUMBNAIL, _THUMBNAIL))
        image.save(file, "PNG")
        return base64.b64encode(file.getvalue()).decode()


def as_text(value: Any) -> str:
    """A value as people would write it, cut short if it is long."""
    if isinstance(value, np.ndarray):
        return ", ".join(map(as_text, value.ravel()))
    if pd.isna(value) is True:
        return "(missing)"
    if isinstance(value, Real | np.floating) and not float(value).is_integer():
        return f"{float(value):.5g}" if abs(float(value)) < 1e5 else f"{float(value):.0f}"
    text = str(value).removesuffix(".0") if isinstance(value, float | np.floating) else str(value)
    return text if len(text) <= _LONGEST_TEXT else f"{text[:_LONGEST_TEXT]}…"


def _images(cells: Any) -> Array | None:
    try:
        images = as_images(cells)
    except ValueError:
        return None
    if cells.ndim > 2:
        return images
    if images.shape[1] < _LEAST_SIDE:
        return None
    sample = np.nan_to_num(images[:: math.ceil(len(images) / 500)].astype(float))
    sample -= sample.mean(0)
    smooth = (sample[:, 1:] * sample[:, :-1]).sum() > _SMOOTH * (sample**2).sum()
    return images if smooth else None
