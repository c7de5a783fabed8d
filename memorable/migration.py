"""Opening what earlier releases saved: an estimator's state is rebuilt around a ``Fit``."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from memorable.codec import class_of


def _from_version_1(state: dict[str, Any]) -> None:
    """Gather a model's private attributes into a ``Fit``. The other estimators kept their shape."""
    if "_input_options" in state:  # a MemorablePast
        options, dense = state.pop("_input_options"), state.pop("_dense_rows")
        dtypes = options["dtype"] if isinstance(options["dtype"], list) else [options["dtype"]]
        names = tuple(np.dtype(each).name for each in dtypes)
        state["_form"] = class_of("inputs.form")(names, dense, options.get("allow_nd", False))
    if "_scores" not in state:
        return
    data = replace(state.pop("_data"), classes=state.get("classes_"))
    shared, scores = (data, state.pop("_likelihood"), state["device_"]), state.pop("_scores")
    vars(scores)["linearization"] = vars(scores).pop("fit")
    if "_design" in state:
        fit = _linear_fit(state, shared, scores.linearization.posterior)
    elif "_whitening" in state:
        fixed = state.pop("_whitening"), state["prior_mean_"], state["tol"], state["max_iter"]
        # What the solver found at the rows is needed only to make the scores, and they are made.
        found = state.pop("_process"), None, state["elbo_"], state["n_iter_"]
        fit = class_of("gp.fit")(class_of("gp.trainer")(*shared, *fixed), data.weight, *found)
    else:
        recipe, network, method = map(state.pop, ("_recipe", "_network", "_method"))
        trainer = class_of("net.trainer")(*shared, recipe, network, method)
        fit = class_of("net.fit")(trainer, data.weight, network, state["net_"])
    state["_fit"], vars(fit)["scores"] = fit, scores


def _linear_fit(state: dict[str, Any], shared: tuple[Any, ...], posterior: Any) -> Any:
    del state["_borrows_rows"]  # an array that was opened belongs to the model
    model = state.pop("_delta"), state.pop("_design").intercept, state["hessian_"]
    stopping = state.get("tol", 1e-9), state.get("max_iter", 10_000)
    trainer = class_of("linear.trainer")(*shared, *model, *stopping)
    ending = 0.0, state.get("n_iter_", 1), state.pop("_status", "converged"), 0.0
    optimum = class_of("linear.optimum")(state.pop("_weights"), posterior, *ending)
    coef, intercept = np.atleast_2d(state["coef_"]), np.atleast_1d(state["intercept_"])
    return class_of("linear.fit")(trainer, trainer.data.weight, coef, intercept, optimum)


#: ``STEPS[v](state)`` rewrites, in place, an estimator's state of version ``v`` as ``v + 1``.
STEPS: dict[int, Callable[[dict[str, Any]], None]] = {
    1: _from_version_1,
    2: lambda state: None,  # version 3 adds only classes, and fields that have defaults
}
