"""How many subsets an accuracy costs."""

import math
from dataclasses import dataclass

from scipy.optimize import brentq

from memorable.codec import stored
from memorable.devices import Array
from memorable.validation import check_flag, check_number


@dataclass(frozen=True)
class Budget:
    """What ``plan_budget`` returns; its fields are described there."""

    n_subsets: int
    weight_variance: float
    prediction_variance: float
    correlation: float


def plan_budget(
    *,
    noise_variance: float,
    omega: float,
    n_candidates: int,
    n_repeats: int,
    signal: float,
    n_subsets: int | None = None,
    correlation: float | None = None,
    centered: bool = False,
    inclusion_prob: float = 0.5,
) -> Budget:
    """Relate the number of subsets to the accuracy of the difference estimator.

    Give either ``n_subsets`` or ``correlation``. The outputs are taken to be additive, and the
    subsets to be unpaired.

    Parameters
    ----------
    noise_variance : float
        The variance of an output between runs on one subset, as in ``noise_variance_``.
    omega : float
        The sum of a query's squared weights, as in ``omega_``.
    n_candidates : int
        The number of candidate rows.
    n_repeats : int
        The models trained on each subset.
    signal : float
        The mean square of what is predicted: the output with all the candidates, minus the output
        with none. If ``centered``, minus the mean output over subsets.
    n_subsets : int, default=None
        The subsets that you can afford.
    correlation : float, default=None
        The wanted correlation between prediction and truth, between 0 and 1.
    centered : bool, default=False
        Predict from the mean output over subsets, as ``predict_subset`` does, and not from the
        output with no candidates. At ``inclusion_prob=0.5`` that has a quarter of the variance.
    inclusion_prob : float, default=0.5
        The probability that a candidate is in a subset.

    Returns
    -------
    budget : object
        It has ``n_subsets``, ``weight_variance`` (of one weight), ``prediction_variance`` (of the
        prediction for all the candidates together) and ``correlation``.

    See Also
    --------
    LocalDatamodel.subsets_needed : The same question, for a fitted model and any weight estimator.

    Examples
    --------
    >>> from memorable import plan_budget
    >>> cifar = dict(
    ...     noise_variance=0.238, omega=0.0184, n_candidates=10_000, n_repeats=50, signal=0.0272
    ... )
    >>> round(plan_budget(**cifar, n_subsets=200_000).correlation, 3)
    0.967
    >>> plan_budget(**cifar, correlation=0.9).n_subsets
    58682
    """
    check_number("noise_variance", noise_variance, at_least=0)
    check_number("omega", omega, at_least=0)
    check_number("n_candidates", n_candidates, at_least=1, integer=True)
    check_number("n_repeats", n_repeats, at_least=1, integer=True)
    check_number("signal", signal, above=0)
    check_number("inclusion_prob", inclusion_prob, above=0, below=1)
    check_flag("centered", centered)
    if (n_subsets is None) == (correlation is None):
        raise ValueError("Give exactly one of n_subsets and correlation.")
    per_subset = omega + noise_variance / (n_repeats * inclusion_prob * (1 - inclusion_prob))
    reach = n_candidates * ((1 - inclusion_prob) ** 2 if centered else 1)
    if correlation is not None:
        n_subsets = max(1, math.ceil(reach * per_subset / _allowed_variance(signal, correlation)))
    check_number("n_subsets", n_subsets, at_least=1, integer=True)
    assert n_subsets is not None
    variance = float(per_subset / n_subsets)
    return Budget(
        int(n_subsets), variance, reach * variance, 1 / math.sqrt(1 + reach * variance / signal)
    )


def _allowed_variance(signal: float, correlation: float) -> float:
    """The error variance at which an unbiased estimate has this correlation with the truth."""
    check_number("correlation", correlation, above=0, below=1)
    return signal * (1 / correlation**2 - 1)


@stored("datamodel.unbiased_forecast")
@dataclass(frozen=True)
class UnbiasedForecast:
    """The error of the difference estimator, which falls as one over the number of draws."""

    #: A query's sum of squared weights.
    omega: float
    #: The sum of their variances, times the number of draws.
    error: float

    def draws_for(self, correlation: float) -> float:
        """The draws at which estimated and true weights have this correlation."""
        return self.error / _allowed_variance(self.omega, correlation)


@stored("datamodel.shrunk_forecast")
@dataclass(frozen=True)
class ShrunkForecast:
    """The error of a ridge regression on random masks, in the limit of many candidates.

    Each draw adds ``mask_variance / (noise + mask_variance * error)`` to the precision of every
    weight, where ``error`` is the sum of the variances that remain.
    """

    omega: float
    #: The variance of each candidate's weight before any draw, ``(N,)``.
    spread: Array
    noise: float
    mask_variance: float

    def draws_for(self, correlation: float) -> float:
        """The draws at which estimated and true weights have this correlation."""
        error = _allowed_variance(self.omega, correlation) * correlation**2
        if self.spread.sum() <= error:
            return 0.0
        most = 2 * len(self.spread) / error
        share: float = brentq(
            lambda share: (self.spread / (1 + share * most * self.spread)).sum() - error, 0, 1
        )
        return share * most * (self.noise / self.mask_variance + error)
