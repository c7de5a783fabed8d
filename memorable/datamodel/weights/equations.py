"""The ``"regression"`` and ``"guided"`` estimators: from a record of equations to weights."""

from dataclasses import dataclass

import numpy as np

from memorable.datamodel.budget import ShrunkForecast
from memorable.datamodel.weights.regression import MaskBasis, Regression, Targets, principal_axes
from memorable.datamodel.weights.tally import Columns, Estimate, Record
from memorable.devices import Array
from memorable.memory import chunks

# However small its guide, a candidate keeps a share of the average prior variance: this much,
# and more where the sizes come from only a few columns.
_LEAST_SPREAD, _SPREAD_OF_ONE_COLUMN = 0.1, 0.4
# The gain in log evidence at which unequal prior variances are preferred to equal ones.
_DECISIVE = 2.0


@dataclass(frozen=True)
class Guess:
    """The weights that a formula gives."""

    #: ``(n_asked, N)``
    weights: Array
    #: For the other columns, their own weights and their predictions ``(rank, columns)`` only.
    own_weights: Array
    predictions: Array
    #: The asked columns' predictions ``(rank, n_asked)``, unless the weights give them.
    asked_predictions: Array | None = None

    def spread(self, columns: Columns) -> Array | None:
        """Prior variances that follow the size of each candidate's effect on other rows."""
        total = np.zeros(self.weights.shape[1])
        for part in chunks(*self.weights.shape):
            squares, own = np.square(self.weights[part], dtype=np.float64), columns.own[part]
            squares[np.flatnonzero(own >= 0), own[own >= 0]] = 0
            sizes = squares.sum(1)
            total += (1 / sizes[sizes > 0]) @ squares[sizes > 0]
        least = _LEAST_SPREAD + _SPREAD_OF_ONE_COLUMN / len(self.weights)
        return least + (1 - least) * total / total.mean() if total.any() else None


class Equations:
    """A record, reduced to at most N orthogonal equations that say as much about the weights."""

    def __init__(self, record: Record, live: Array, beside: Array | None = None) -> None:
        """``beside`` has more values for each draw, which are reduced as the outputs are."""
        x, y = record.equations()
        x *= live
        both = (y, y[:, :0] if beside is None else beside)
        if len(x) <= x.shape[1]:
            values, vectors = principal_axes(x @ x.T)
            reduced, self.y, self.beside = (vectors.T @ each for each in (x, *both))
        else:
            values, vectors = principal_axes(x.T @ x)
            roots = np.sqrt(values)[:, None]
            reduced = roots * vectors.T
            self.y, self.beside = (vectors.T @ (x.T @ each) / roots for each in both)
        self.columns = record.columns
        self.design = MaskBasis(reduced, values, np.ones(x.shape[1]), record.n_equations)
        self.rest = np.zeros(y.shape[1])
        if record.n_equations > len(values):
            self.rest = (np.einsum("dk,dk->k", y, y) - (self.y**2).sum(0)).clip(min=0)
        # Rounding leaves traces of a candidate that never varied.
        self.varied = np.asarray(x.any(0))
        reduced *= self.varied

    def solve(self, guide: Guess | None, believed: Array | None = None) -> Estimate:
        """Regress every column. ``believed`` is a guess at the variance of each one's equations."""
        design, columns, n_candidates = self.design, self.columns, len(self.varied)
        asked, extra = slice(columns.n_asked), slice(columns.n_asked, None)
        weights, errors = np.zeros((2, columns.n_asked, n_candidates))
        own = np.zeros(len(columns.own[extra]))
        if not self.varied.any():
            return Estimate(weights, errors, own, ShrunkForecast(np.nan, design.spread, 0, 1))

        predicted = None if guide is None else guide.asked_predictions
        if guide is not None and predicted is None:
            predicted = design.x @ guide.weights.T
        first, second = (None, None) if believed is None else (believed[asked], believed[extra])
        fit, rotation = Regression(design, self._targets(asked, predicted, None), first), None
        if guide is not None and (spread := guide.spread(columns)) is not None:
            other_design, turn = design.respread(spread)
            other = Regression(other_design, self._targets(asked, predicted, turn), first)
            if other.evidence > fit.evidence + _DECISIVE:
                fit, rotation = other, turn
        if len(own):  # first, while the weights take up no memory yet
            targets = self._targets(extra, None if guide is None else guide.predictions, rotation)
            along = 0.0 if guide is None else guide.own_weights
            own = Regression(fit.design, targets, second).own_weights(along)
        for part in chunks(columns.n_asked, 16 * n_candidates):
            along = 0.0 if guide is None else guide.weights[part]
            weights[part], errors[part] = fit.weights(part, along)

        forecast = ShrunkForecast(
            omega=columns.mean_over_others(weights) + columns.mean_over_others(errors),
            spread=fit.weight_variance.mean() * fit.design.spread[self.varied],
            noise=float((fit.variance * fit.noise).mean()),
            mask_variance=design.unit / int(self.varied.sum()),
        )
        return Estimate(weights, errors, own, forecast)

    def _targets(self, part: slice, predicted: Array | None, rotation: Array | None) -> Targets:
        y = self.y[:, part] if rotation is None else rotation @ self.y[:, part]
        if predicted is None:
            predicted = np.zeros_like(y)
        elif rotation is not None:
            predicted = rotation @ predicted
        return Targets(y, predicted, self.rest[part], self.columns.own[part])
