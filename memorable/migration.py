"""Opening what earlier releases saved.

Version 1 pickled its private classes under their modules' names. Those names are served here, and
an estimator's state is then rebuilt around a ``Fit``. This module loads with the package, so it
imports the rest only when it is used.
"""

import sys
from collections.abc import Callable
from dataclasses import replace
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# Each module of version 1 that is gone, and the one that has its classes now.
_RETIRED = {
    "models": "estimators",
    "models.contract": "fit",
    "models.scores": "fit.scores",
    "models.linear": "families.linear",
    "models.linear.design": "families.linear.design",
    "models.linear.logistic": "estimators.logistic",
    "models.linear.ridge": "estimators.ridge",
    "likelihoods.pointwise": "likelihoods",
    "datamodel.local": "datamodel",
    "datamodel.experiment": "datamodel.running.progress",
    "datamodel.holdout": "datamodel.weights.holdout",
    "datamodel.tally": "datamodel.weights.tally",
}
for _family, _modules in {
    "gp": ("elbo", "inducing", "kernels", "posterior"),
    "net": ("laplace", "mlp", "network", "recipe", "training"),
}.items():
    _RETIRED[f"models.{_family}"] = _RETIRED[f"models.{_family}.estimator"] = (
        f"estimators.{_family}"
    )
    _RETIRED |= {f"models.{_family}.{each}": f"families.{_family}.{each}" for each in _modules}


class _RetiredModules(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        ours = name.startswith("memorable.") and name.removeprefix("memorable.") in _RETIRED
        return ModuleSpec(name, self, is_package=True) if ours else None

    def exec_module(self, module: ModuleType) -> None:
        home = "memorable." + _RETIRED[module.__name__.removeprefix("memorable.")]

        def find(name: str) -> Any:
            if name.startswith("__"):
                raise AttributeError(name)
            return _SkorchNet if name == "Net" else getattr(import_module(home), name)

        vars(module)["__getattr__"] = find


def serve_retired_modules() -> None:
    """Let pickle import the modules that version 1 names."""
    sys.meta_path.insert(0, _RetiredModules())


class _SkorchNet:
    """Becomes a ``Net``, from a state that skorch packed in its own way."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        from skorch import NeuralNet

        self.__class__ = _class("net.skorch")
        NeuralNet.__setstate__(self, state)


def _class(tag: str) -> Any:
    return import_module("memorable.codec").class_of(tag)


def _from_version_1(state: dict[str, Any]) -> None:
    """Gather a model's private attributes into a ``Fit``. The other estimators kept their shape."""
    if "_input_options" in state:  # a MemorablePast
        import numpy as np

        options, dense = state.pop("_input_options"), state.pop("_dense_rows")
        dtypes = options["dtype"] if isinstance(options["dtype"], list) else [options["dtype"]]
        names = tuple(np.dtype(each).name for each in dtypes)
        state["_form"] = _class("inputs.form")(names, dense, options.get("allow_nd", False))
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
        fit = _class("gp.fit")(_class("gp.trainer")(*shared, *fixed), data.weight, *found)
    else:
        recipe, network, method = map(state.pop, ("_recipe", "_network", "_method"))
        trainer = _class("net.trainer")(*shared, recipe, network, method)
        fit = _class("net.fit")(trainer, data.weight, network, state["net_"])
    state["_fit"], vars(fit)["scores"] = fit, scores


def _linear_fit(state: dict[str, Any], shared: tuple[Any, ...], posterior: Any) -> Any:
    import numpy as np

    del state["_borrows_rows"]  # an array that was opened belongs to the model
    model = state.pop("_delta"), state.pop("_design").intercept, state["hessian_"]
    stopping = state.get("tol", 1e-9), state.get("max_iter", 10_000)
    trainer = _class("linear.trainer")(*shared, *model, *stopping)
    ending = 0.0, state.get("n_iter_", 1), state.pop("_status", "converged"), 0.0
    optimum = _class("linear.optimum")(state.pop("_weights"), posterior, *ending)
    coef, intercept = np.atleast_2d(state["coef_"]), np.atleast_1d(state["intercept_"])
    return _class("linear.fit")(trainer, trainer.data.weight, coef, intercept, optimum)


#: ``STEPS[v](state)`` rewrites, in place, an estimator's state of version ``v`` as ``v + 1``.
STEPS: dict[int, Callable[[dict[str, Any]], None]] = {1: _from_version_1}
