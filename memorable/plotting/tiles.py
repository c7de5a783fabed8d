"""Small images, placed on one Axes."""

import math
from typing import Any

import numpy as np

from memorable.devices import Array
from memorable.samples import Samples, as_rows, is_dataset, one_tensor

_CHANNELS = (1, 3, 4)


def as_images(images: Any) -> Array:
    """``(n, height, width)`` or ``(n, height, width, channels)``, from any usual layout."""
    array = np.asarray(images)
    if array.ndim == 2 and math.isqrt(array.shape[1]) ** 2 == array.shape[1]:
        array = array.reshape(len(array), *[math.isqrt(array.shape[1])] * 2)
    elif array.ndim == 4 and array.shape[3] not in _CHANNELS:
        array = np.moveaxis(array, 1, 3)
    if array.ndim == 4 and array.shape[3] == 1:
        array = array[..., 0]
    shaped = array.ndim == 3 or (array.ndim == 4 and array.shape[3] in _CHANNELS)
    if not shaped or array.dtype.kind not in "biuf":
        raise ValueError(
            "images must be numbers of shape (n, height, width), with 1, 3 or 4 channels first or "
            f"last if any, or flat and square; got {array.dtype} of shape {np.shape(images)}."
        )
    return array


def training_images(images: Any, n_rows: int | None, rows: Array) -> Array:
    """The images of some rows, given one for each of the ``n_rows`` training rows."""
    array = as_rows(images) if is_dataset(images) else as_images(images)
    if len(array) <= rows.max(initial=-1) or n_rows not in (None, len(array)):
        raise ValueError(f"images must hold one image per training row; got {len(array):,}.")
    if isinstance(array, Samples):  # one more row gives even an empty choice its shape
        return as_images(one_tensor(array[np.r_[0, rows]].load()))[1:]
    return np.asarray(array[rows])


def draw_tiles(ax: Any, images: Array, centres: Any, cmap: Any) -> list[Any]:
    """Draw each image within a unit square about its centre, all on one scale of brightness."""
    images = as_images(images).astype(float)
    low, span = images.min(), np.ptp(images) or 1.0
    half = 0.47 * np.array(images.shape[2:0:-1]) / max(images.shape[1:3])
    artists = []
    for image, (x, y) in zip((images - low) / span, centres, strict=True):
        left, right, top, bottom = x - half[0], x + half[0], y - half[1], y + half[1]
        extent = (left, right, bottom, top)
        artists.append(ax.imshow(image, cmap=cmap, vmin=0, vmax=1, extent=extent))
        ax.fill(
            [left, right, right, left], [top, top, bottom, bottom], fill=False, ec="0.8", lw=0.5
        )
    ax.spines[:].set_visible(False)
    ax.tick_params(length=0)
    return artists
