"""A flip set's goal that a coefficient is to lose its significance."""

import math
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
from scipy import stats

from memorable.applications.flip_goals import CoefficientSide, Goal
from memorable.devices import Array, move, to_numpy
from memorable.families.linear.coefficients import coefficient_variances, jackknife_errors
from memorable.families.linear.trainer import LinearFit
from memorable.fit import HasPosterior
from memorable.fit.groups import Groups
from memorable.posterior.formulas import removal_gain


@dataclass(frozen=True)
class NotSignificant(Goal):
    """The two-sided Wald test of a coefficient is to stop rejecting, on the side where it does."""

    name = "p-value"

    coefficient: CoefficientSide
    level: float
    #: Whether the standard error is that of ``coef_se``, by these groups, or else the model's.
    jackknife: bool
    groups: Groups | None

    @classmethod
    def of(
        cls,
        fit: HasPosterior,
        coefficient: CoefficientSide,
        level: float,
        kind: str,
        groups: Groups | None,
    ) -> "NotSignificant":
        """The goal, for a coefficient that is significant."""
        goal = cls(coefficient, level, kind == "jackknife", groups)
        p = goal.value(fit)
        if math.isnan(p):
            raise ValueError(
                "The coefficient has no standard error: there are too few rows, or its column is "
                "constant or collinear with others."
            )
        if p >= level:
            raise ValueError(
                f"The coefficient is not significant at {level}: its p-value is {p:.3g}."
            )
        return goal

    def value(self, fit: Any) -> Any:
        error, null = self._test(fit)
        excess = abs(float(self.coefficient.gaps(fit)[0][0]))
        return float(2 * null.sf(excess / error)) if error > 0 else math.nan

    def describe(self, before: Any, after: Any) -> str:
        return f"{super().describe(before, after)}, and {self.coefficient.describe(before, after)}"

    def gaps(self, fit: Any) -> tuple[Array, Array]:
        (gap, way), (error, null) = self.coefficient.gaps(fit), self._test(fit)
        return gap - null.isf(self.level / 2) * (error if error > 0 else math.nan), way

    def effects(self, fit: Any, ways: Array, groups: Groups | None) -> Array:
        effects, (error, null) = (
            self.coefficient.effects(fit, self.coefficient.gaps(fit)[1], groups),
            self._test(fit),
        )
        if self.jackknife:  # its square is about the sum of the squared effects
            fall = error - np.sqrt((error**2 - effects[0] ** 2).clip(min=0))
        else:
            fall = np.nan_to_num(error - self._errors_without_each(fit))
            fall = fall if groups is None else groups.totals(fall)
        return np.asarray(np.nan_to_num(effects - null.isf(self.level / 2) * fall))

    def _test(self, fit: HasPosterior) -> tuple[float, Any]:
        """The standard error, and the null distribution of the coefficient divided by it."""
        present, at = fit.weight > 0, (self.coefficient.output, self.coefficient.feature)
        if cast(LinearFit, fit).unidentified[at[1]]:
            return math.nan, stats.norm
        if self.jackknife:
            count = np.count_nonzero(
                present if self.groups is None else self.groups.totals(present)
            )
            if count < 2:
                return math.nan, stats.norm
            errors = jackknife_errors(cast(LinearFit, fit), self.groups, refine=True)
            return float(errors[at]), stats.t(count - 1)
        noise = to_numpy(fit.dispersion())
        error = math.sqrt(self._variance(fit) * noise[at[0] % len(noise)])
        if not fit.likelihood.free_dispersion:
            return error, stats.norm
        return error, stats.t(present.sum() - float(fit.scores.leverage.sum()))

    def _variance(self, fit: HasPosterior) -> float:
        """At unit noise. Targets that share a Hessian share it too."""
        variances = coefficient_variances(cast(LinearFit, fit), "significance", expected=True)
        return float(
            variances[self.coefficient.output % len(variances), 1 + self.coefficient.feature]
        )

    def _errors_without_each(self, fit: HasPosterior) -> Array:
        """The model's standard error without each row, ``(n,)``."""
        scores, output = fit.scores, self.coefficient.output
        own, held = move((scores.linearization.variance, scores.held(slice(None))), fit.device)
        at_probes = fit.posterior.covariance(self.coefficient.queries, fit.rows)
        cross = (at_probes[0] - at_probes[1])[output % own.shape[1], :, None]
        rise = to_numpy(cross @ removal_gain(own, held) @ held @ cross.mT).ravel()
        noise = to_numpy(fit.dispersion_without())
        variances = (self._variance(fit) + rise).clip(min=0)
        return np.asarray(np.sqrt(variances * noise[:, output % noise.shape[1]]))
