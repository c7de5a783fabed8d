"""The ``"guided"`` estimator whose guide is the mean of the retrained models' effects.

An equation is always predicted from the draws other than its own. The scaled prediction is taken
off the outputs, and the regression explains what is left.
"""

from collections import defaultdict
from dataclasses import replace

import numpy as np

from memorable.datamodel.budget import ShrunkForecast
from memorable.datamodel.weights.calibration import Factor, best_damping, typical_squares
from memorable.datamodel.weights.equations import Equations, Guess
from memorable.datamodel.weights.mean_effects import MeanEffects
from memorable.datamodel.weights.tally import Columns, Estimate, Record
from memorable.devices import Array
from memorable.memory import chunks

# The figures here are for a small MLP, against 4,096 unguided subsets.
# From this many equations on, each column has a scale and a variance of its own. With 4 equations,
# that raised the error of the weights from 0.48 to 0.51.
_ENOUGH_EQUATIONS = 12
# With no equation to check it, a mean without noise is taken to hold this share of the squared
# weights, and an own weight to be off by this share of itself. Without the first, the 95% intervals
# of 2 subsets covered 84% of the weights, and with it 92%.
_FAITHFUL, _OWN_ERROR = 0.85, 0.35
# The share of a column's squared error that goes to the candidates with the largest effects.
# Without it, the intervals of 8 subsets covered 70% of the largest weights, and with it 91%.
_FOLLOWS_SIZE = 0.7


def estimate_from_effects(
    effects: MeanEffects,
    record: Record,
    live: Array,
    q: float,
    *,
    faithful: float = 1.0,
    spend: bool = False,
) -> tuple[Estimate, Array]:
    """The estimate, and the guide ``(n_asked, N)`` alone.

    ``faithful`` is the most of the squared weights that the guide is known to hold. With
    ``spend``, the sums in ``effects`` are used up, which saves a copy.
    """
    columns, count = record.columns, effects.n_models
    effects, n_asked = effects.at(best_damping(effects, columns, q, count)), columns.n_asked
    fed_as = _positions(record, effects)
    if len(effects.draws) == 1:  # nothing else predicts that draw
        record, fed_as = record.restated(fed_as < 0), fed_as[fed_as < 0]
    mean, energy = effects.total[0] if spend else effects.total[0].copy(), effects.mean_energy()[0]
    own, reliability = effects.own[:, 0].mean(0), float(effects.reliability(count)[0])

    if record.n_equations > 0:
        estimate, scale, own_scale = _correct(effects, record, fed_as, mean, live, q)
        unknown = max(0.0, 1 - record.n_equations / max(int(live.sum()), 1))
    else:
        mean /= len(effects.draws)
        weights, errors = np.zeros((2, *mean.shape))
        forecast = ShrunkForecast(np.nan, np.ones(len(live)), 0, 1)
        estimate = Estimate(weights, errors, np.zeros(len(own) - n_asked), forecast)
        scale, own_scale, unknown = reliability, 1.0, 1.0
        reliability *= _FAITHFUL

    entries = columns.own_entries()
    own_errors = estimate.errors[entries]
    least = scale**2 * energy * (1 / (reliability * faithful) - 1) * unknown
    estimate.errors[entries] = 0
    for part in chunks(n_asked, 8 * len(live)):
        estimate.weights[part] += scale * mean[part]
        errors = estimate.errors[part]
        squares = effects.squares[part] if len(effects.squares) else mean[part].astype(float) ** 2
        errors[:] = _spread_errors(errors, squares, least[part], unknown, live)
    estimate.weights[entries] += own_scale * own[entries[0]]
    doubt = 0 if record.n_equations > 0 else _OWN_ERROR * own[entries[0]]
    estimate.errors[entries] = np.hypot(own_errors, doubt)
    mean[entries] = own[entries[0]]
    forecast_ = estimate.forecast
    if record.n_equations > 0:
        forecast_ = replace(forecast_, omega=_omega(columns, estimate))
    own_weights = estimate.own_weights + own_scale * own[n_asked:]
    return replace(estimate, own_weights=own_weights, forecast=forecast_), mean


def _omega(columns: Columns, estimate: Estimate) -> float:
    return columns.mean_over_others(estimate.weights) + columns.mean_over_others(estimate.errors)


def _positions(record: Record, effects: MeanEffects) -> Array:
    """For each draw of the record, its position among those that fed the effects, or -1."""
    waiting = defaultdict(list)
    for number, row in enumerate(effects.doubled):
        waiting[row.tobytes()].append(number)
    found = (waiting.get(row.tobytes()) for block in record.x for row in block)
    return np.array([numbers.pop(0) if numbers else -1 for numbers in found])


def _correct(
    effects: MeanEffects, record: Record, fed_as: Array, mean: Array, live: Array, q: float
) -> tuple[Estimate, float, float]:
    """The regression of what the scaled effects leave; the scales of their mean and of own ones.

    ``mean`` comes as their sum, and is divided in place.
    """
    columns, y = record.columns, record.equations()[1]
    x = np.concatenate(record.x) / 2 - (0 if record.paired else q)
    asked, has_own = slice(columns.n_asked), columns.own >= 0
    # A mean is shrunk by its noise, and those that leave a draw out are noisier.
    count, size = effects.n_models, effects.outputs.shape[1]
    whole, fewer = (effects.reliability(max(k, 1))[0] for k in (count, count - size))
    others = effects.predict(x, fed_as)[0] * np.where(fed_as < 0, whole, fewer)[:, None]
    own = effects.predict_own(x, fed_as, columns.own)[0]
    if not record.paired:
        others, own = others - others.mean(0), own - own.mean(0)

    rest = (y - own)[:, asked]
    scale = Factor.of(rest, others, typical_squares(effects, rest, q * (1 - q)), fewer)
    y[:, asked] -= scale.factor * others
    own_scale = Factor.of(y[:, has_own], own[:, has_own], np.ones(int(has_own.sum())))
    y -= own_scale.factor * own

    believed, left = None, record.restated(np.ones(len(y), dtype=bool), y)
    if record.n_equations < _ENOUGH_EQUATIONS:
        believed, others = np.zeros(len(has_own)), np.zeros_like(others)
        believed[has_own] = own_scale.leftover
        believed[asked] = scale.leftover
    equations = Equations(left, live, beside=others / whole)
    extra = np.zeros((len(equations.y), len(has_own) - columns.n_asked))
    mean /= len(effects.draws)
    guide = Guess(mean, np.zeros(extra.shape[1]), extra, equations.beside)
    return equations.solve(guide, believed), float(whole * scale.factor), own_scale.factor


def _spread_errors(
    errors: Array, squares: Array, least: Array, unknown: float, live: Array
) -> Array:
    """Errors whose squares sum to ``least`` or more in each column, and follow the effects' size.

    The regression knows how large a column's errors are together, and little of where they are.
    ``unknown`` is the share of the directions that no equation has measured.
    """
    variance = errors**2
    total = variance.sum(1, keepdims=True)
    even = np.where(total > 0, variance / np.where(total > 0, total, 1), live / max(live.sum(), 1))
    size = squares.sum(1, keepdims=True, dtype=np.float64)
    share = _FOLLOWS_SIZE * unknown * (size > 0)
    shape = (1 - share) * even + share * squares / np.where(size > 0, size, 1)
    return np.asarray(np.sqrt(np.maximum(total, least[:, None]) * shape))
