"""Which training rows a model leans on, and what would change without them."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # what type checkers and editors see
    from memorable.applications.audit import audit as audit
    from memorable.applications.continual import MemorablePast as MemorablePast
    from memorable.applications.damage import memory_damage as memory_damage
    from memorable.applications.explain import explain_prediction as explain_prediction
    from memorable.applications.flip_set import find_flip_set as find_flip_set
    from memorable.applications.label_issues import find_label_issues as find_label_issues
    from memorable.applications.metric_influence import metric_influence as metric_influence
    from memorable.applications.sampler import MemorableSampler as MemorableSampler
    from memorable.datamodel import LocalDatamodel as LocalDatamodel
    from memorable.datamodel import plan_budget as plan_budget
    from memorable.estimators.from_fitted import from_fitted as from_fitted
    from memorable.estimators.from_torch import from_torch as from_torch
    from memorable.estimators.glm import MemorableGLM as MemorableGLM
    from memorable.estimators.gp import MemorableGP as MemorableGP
    from memorable.estimators.logistic import MemorableLogistic as MemorableLogistic
    from memorable.estimators.net import MemorableNet as MemorableNet
    from memorable.estimators.ridge import MemorableRidge as MemorableRidge
    from memorable.exceptions import UnreliableScoresWarning as UnreliableScoresWarning

__version__ = "0.3.0"

# Each name loads with its module on first use, so that nobody pays for a library they do not need.
_MODULES = {
    "MemorableRidge": "estimators.ridge",
    "MemorableLogistic": "estimators.logistic",
    "MemorableGLM": "estimators.glm",
    "MemorableGP": "estimators.gp",
    "MemorableNet": "estimators.net",
    "from_fitted": "estimators.from_fitted",
    "from_torch": "estimators.from_torch",
    "LocalDatamodel": "datamodel",
    "plan_budget": "datamodel",
    "audit": "applications.audit",
    "find_label_issues": "applications.label_issues",
    "metric_influence": "applications.metric_influence",
    "memory_damage": "applications.damage",
    "MemorableSampler": "applications.sampler",
    "find_flip_set": "applications.flip_set",
    "explain_prediction": "applications.explain",
    "MemorablePast": "applications.continual",
    "UnreliableScoresWarning": "exceptions",
}

__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
