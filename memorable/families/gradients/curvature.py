"""The curvature of the training loss along one step of the weights, by finite differences."""

import numpy as np
import torch

from memorable.devices import Array
from memorable.families.gradients.trial import Setup
from memorable.modules import State
from memorable.samples import Samples

# The step is made so long that the loss rises by about this share: past rounding and the kinks of
# a ReLU, and yet within reach of a parabola.
_RISE = 0.02
# The rows, and the tries, that find that length.
_FEW_ROWS, _TRIES = 32, 4


def curvature_along(
    setup: Setup, rows: Samples, losses: Array, step: State, slopes: Array
) -> float:
    """The mean second derivative of these rows' losses. ``slopes`` are some first derivatives.

    Their mean square, which is the same for a log-likelihood at its optimum, stands in where the
    loss does not curve upward or the weights have too few digits.
    """
    reader, fisher = setup.reader, float(np.mean(slopes**2))

    def rise(length: float, part: slice) -> float:
        ends = [
            reader.values(setup.loss, rows[part], {k: x * sign for k, x in step.items()})
            for sign in (length, -length)
        ]
        return float(np.mean((ends[0] + ends[1]) / 2 - losses[part]))

    wanted = _RISE * float(np.abs(losses).mean())
    if not wanted or torch.finfo(reader.dtype).bits < 32:
        return fisher
    length = wanted / np.sqrt(fisher)
    few = slice(_FEW_ROWS)
    for _ in range(_TRIES):
        ratio = abs(rise(length, few)) / (_RISE * np.abs(losses[few]).mean() or wanted)
        length /= np.sqrt(np.clip(np.nan_to_num(ratio, nan=np.inf), 1e-2, 1e3))
        if 1 / 4 < ratio < 4:
            break
    found = 2 * rise(length, slice(None)) / length**2
    return float(found) if 0 < found < np.inf else fisher
