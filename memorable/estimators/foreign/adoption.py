"""What each kind of foreign model answers, and the result of adopting one."""

import inspect
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from memorable.devices import Array
from memorable.estimators.base import MemorableModel
from memorable.estimators.refit import Params
from memorable.fit import Fit


def unknown_setting(model: Any, known: Collection[str]) -> str | None:
    """The first parameter that is not ``known`` to a reader, and is away from its default."""
    defaults = inspect.signature(type(model)).parameters
    for name, value in model.get_params(deep=False).items():
        default = defaults[name].default if name in defaults else None
        if name not in known and not (value is default or repr(value) == repr(default)):
            return f"{name}={value!r}"
    return None


def describe(model: Any, obstacle: str | None) -> str:
    """A model's class, and any setting that keeps it from having a formula."""
    return type(model).__name__ + (f" with {obstacle}" if obstacle else "")


@dataclass(frozen=True)
class Adoption:
    """One of our fitted estimators that stands for the user's."""

    model: MemorableModel
    #: Why the rows do not seem to be those that were fitted, if they do not. It may refit.
    mismatch: Callable[[], str | None] = lambda: None
    #: What to warn of, once the rows are accepted.
    caution: Warning | None = None
    #: Whether it is so near what these rows give that no others need be looked for.
    settled: Callable[[], bool] = lambda: False


@dataclass(frozen=True)
class Kind:
    """A group of classes that are read in one way."""

    #: Whether a model is of one of the classes.
    holds: Callable[[Any], bool]
    #: The setting that leaves such a model with no formula, if it has one.
    obstacle: Callable[[Any], str | None]
    #: From a fitted model, its rows, its targets, any sample weights, and the other arguments.
    adopt: Callable[[Any, Any, Any, Array | None, Params], Adoption]
    #: What the adopted fit can do.
    ability: type[Fit]
    #: Whether the adopted fit's refits are the models that clones of this fitted one would be.
    refits_alike: Callable[[Any, Fit], bool] = lambda model, fit: False
