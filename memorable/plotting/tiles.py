"""Small images, placed on one Axes."""

from typing import Any

import numpy as np

from memorable.applications.images import as_images
from memorable.devices import Array
from memorable.samples import Samples, as_rows, is_dataset, one_tensor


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
