"""The retrained outputs choose the damping and the scale of a mean of effects.

There may be only a few equations, so all the columns share one damping and one scale, and both
start from a belief that the data must overcome.
"""

from dataclasses import dataclass

import numpy as np

from memorable.datamodel.weights.mean_effects import MeanEffects
from memorable.datamodel.weights.tally import Columns
from memorable.devices import Array
from memorable.fit.effects import USUAL

# Outputs move together, so any number of columns count as at most this many independent ones.
_MOST_INDEPENDENT = 32
# A scale is believed to be 1 give or take this, unless it is so many standard errors from 1.
_SCALE_SPREAD, _SURPRISING = 0.3, 3.0
# Even a mean without noise is believed to explain only this share of the outputs' variance. The
# belief counts as so many values.
_EXPLAINED, _BELIEF_VALUES = 0.75, 4
# Another damping must beat the usual one by this many standard errors.
_CLEAR_GAIN = 0.5


@dataclass(frozen=True)
class Factor:
    """The factor on some predictions, and the variance of what they leave, for each column."""

    factor: float
    leftover: Array

    @classmethod
    def of(cls, y: Array, predicted: Array, size: Array, reliability: float = 1.0) -> "Factor":
        """From values ``(equations, columns)`` whose mean squares are about ``size``."""
        y, predicted, count = _comparable(y, predicted, size)
        energy = float((predicted**2).mean()) if count else 0.0
        if not energy:
            return cls(1.0, size * (y**2).mean() if count else size)
        slope = float((y * predicted).mean()) / energy
        believed = energy * (1 / (_EXPLAINED * reliability) - 1)
        squares = count * float(((y - slope * predicted) ** 2).mean()) + _BELIEF_VALUES * believed
        leftover = squares / (count - 1 + _BELIEF_VALUES)
        doubt = leftover / (energy * count)
        spread = max(_SCALE_SPREAD**2, (slope - 1) ** 2 - _SURPRISING**2 * doubt)
        return cls(1 + (slope - 1) * spread / (spread + doubt), size * leftover)


def typical_squares(effects: MeanEffects, y: Array, mask_variance: float) -> Array:
    """The mean square of each asked column's equations, as the effects foretell it.

    A few values ``y`` would say it far more roughly, so they only overrule a size far too small.
    """
    foretold = mask_variance * effects.mean_energy()[len(effects.total) // 2]
    return np.asarray(np.maximum(foretold, (y**2).sum(0) / (4 * max(len(y), 1))))


def best_damping(effects: MeanEffects, columns: Columns, q: float, n_models: int) -> int:
    """The damping at which a mean over ``n_models`` should best predict fresh subsets."""
    if len(effects.total) <= 1 or len(effects.draws) == 1:
        return USUAL
    paired, fed_as = effects.outputs.shape[1] == 2, np.arange(len(effects.draws))
    x, y = effects.equations(q)
    y = (y - effects.predict_own(x, fed_as, columns.own)[USUAL])[:, : columns.n_asked]
    predicted = effects.predict(x, fed_as)
    if not paired:
        y, predicted = y - y.mean(0), predicted - predicted.mean(1, keepdims=True)
    y, predicted, count = _comparable(y, predicted, typical_squares(effects, y, q * (1 - q)))
    vectors = np.concatenate([y[None], predicted]).reshape(len(predicted) + 1, -1)
    lengths = np.linalg.norm(vectors, axis=1)
    if not lengths.all():
        return USUAL
    cosines = (vectors / lengths[:, None]) @ (vectors / lengths[:, None]).T
    # Less damping is noisier, which matters less the more models there are.
    fewer = effects.n_models - effects.outputs.shape[1]
    scores = cosines[0, 1:] * np.sqrt(effects.reliability(n_models) / effects.reliability(fewer))
    apart = 2 * (1 - cosines[1 + USUAL, 1:]) * (1 - cosines[0, 1 + USUAL] ** 2)
    return int(np.argmax(scores - _CLEAR_GAIN * np.sqrt(apart.clip(min=0) / count)))


def _comparable(y: Array, predicted: Array, size: Array) -> tuple[Array, Array, int]:
    """Both in units of each column's size, and the independent values that they count as."""
    kept = size > 0
    unit = np.sqrt(size[kept])
    count = len(y) * min(len(unit), _MOST_INDEPENDENT)
    return y[:, kept] / unit, predicted[..., kept] / unit, count
