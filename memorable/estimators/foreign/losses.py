"""Which loss another library's regressor minimises, under any of its names."""

from typing import Any

from sklearn import linear_model

from memorable.estimators.pipelines import take_apart
from memorable.likelihoods import Gaussian, Likelihood, Poisson, Tweedie
from memorable.likelihoods.of_prediction import OfMean, Pinball

# LightGBM's aliases come first, since they overrule its ``objective``.
_NAMES = ("objective_type", "app", "application", "loss", "criterion", "objective", "likelihood")
_ABSOLUTE = ("absolute_error", "absoluteerror", "l1", "mae", "regression_l1", "mean_absolute_error")


def loss_of(estimator: Any) -> Likelihood:
    """As a function of the prediction; the squared error where it is not known."""
    model = take_apart(estimator)[1]
    params = model.get_params(deep=False)
    if isinstance(model, linear_model.QuantileRegressor):
        return Pinball(quantile=model.quantile)
    power: Any = {"PoissonRegressor": 1, "GammaRegressor": 2}.get(type(model).__name__)
    if isinstance(model, linear_model.TweedieRegressor):
        power = model.power
    for name in _NAMES:
        loss = str(params.get(name)).rpartition(":")[2]  # XGBoost's are like "count:poisson"
        if loss in _ABSOLUTE:
            return Pinball(quantile=0.5)
        if loss in ("quantile", "quantileerror"):
            level = params.get("quantile") or params.get("quantile_alpha") or params.get("alpha")
            return Pinball(quantile=level) if isinstance(level, float) else Pinball(quantile=0.9)
        tweedie = params.get("tweedie_variance_power") or params.get("power") or 1.5
        power = power or {"poisson": 1, "gamma": 2, "tweedie": tweedie}.get(loss)
    if power is None or not 1 <= power <= 2:
        return Gaussian()
    return OfMean(inner=Poisson() if power == 1 else Tweedie(float(power)))
