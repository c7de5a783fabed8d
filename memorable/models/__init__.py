"""The module names that pickles of version 1 hold. Only opening such a file imports this."""

import sys
from importlib import import_module
from types import ModuleType
from typing import Any

from memorable.codec import class_of

# Each module of version 1 that is gone, and the one that has its classes now.
_RETIRED = {
    "models.contract": "fit",
    "models.scores": "fit.scores",
    "models.linear.design": "families.linear.design",
    "models.linear.logistic": "estimators.logistic",
    "models.linear.ridge": "estimators.ridge",
    "models.gp.estimator": "estimators.gp",
    "models.net.estimator": "estimators.net",
    "likelihoods.pointwise": "likelihoods",
    "datamodel.experiment": "datamodel.running.progress",
    "datamodel.holdout": "datamodel.weights.holdout",
    "datamodel.tally": "datamodel.weights.tally",
    **{f"models.gp.{x}": f"families.gp.{x}" for x in ("elbo", "inducing", "kernels", "posterior")},
    **{
        f"models.net.{x}": f"families.net.{x}"
        for x in ("laplace", "mlp", "network", "recipe", "training")
    },
}


class _SkorchNet:
    """Becomes a ``Net``, from a state that skorch packed in its own way."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        from skorch import NeuralNet

        self.__class__ = class_of("net.skorch")
        NeuralNet.__setstate__(self, state)


class _Retired(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        name = "StandIns" if name == "Sites" else name
        home = _RETIRED[self.__name__.removeprefix("memorable.")]
        return _SkorchNet if name == "Net" else getattr(import_module(f"memorable.{home}"), name)


for _name in (*_RETIRED, "models.linear", "models.gp", "models.net"):
    sys.modules[f"memorable.{_name}"] = _Retired(f"memorable.{_name}")
