"""Images, from any usual layout."""

import math
from typing import Any

import numpy as np

from memorable.devices import Array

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
