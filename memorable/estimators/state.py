"""An estimator's fitted state: replaced all at once, and stored with a version."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

from sklearn.base import BaseEstimator
from torch import Tensor
from torch.nn import Module

from memorable import codec, migration
from memorable.devices import CPU, move
from memorable.memory import explaining_shortage
from memorable.modules import duplicate, needs_copy_to_pickle, recording

_VERSION_KEY = "_memorable_state_version"

F = TypeVar("F", bound=Callable[..., Any])


class VersionedEstimator(BaseEstimator):  # type: ignore[misc]
    """A scikit-learn estimator whose pickles record the version of their layout."""

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        # A user's module or kernel may sit on a GPU, and the file must open without one.
        given = {name: each for name, each in state.items() if isinstance(each, Module | Tensor)}
        if any(needs_copy_to_pickle(each) for each in given.values() if isinstance(each, Module)):
            given = duplicate(given)
        return {**state, **move(given, CPU), _VERSION_KEY: codec.VERSION}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        codec.check_version(stored := state.pop(_VERSION_KEY))
        for version in range(stored, codec.VERSION):
            migration.STEPS[version](state)
        super().__setstate__(state)


def all_or_nothing(method: F) -> F:
    """Run a fitting method on a draft of the estimator, and adopt its state only on success.

    After an error or Ctrl-C the estimator is as it was: unfitted, or with its last whole fit.
    The draft is a shallow copy, so rebind its attributes and never change them in place.
    """

    @wraps(method)
    def on_a_draft(self: Any, *args: Any, **kwargs: Any) -> Any:
        draft = object.__new__(type(self))
        vars(draft).update(vars(self))
        remedy = "Use fewer rows or features, or a smaller model."
        with recording(), explaining_shortage(f"Fitting this {type(self).__name__}", remedy):
            method(draft, *args, **kwargs)
        self.__dict__ = vars(draft)
        return self

    return cast(F, on_a_draft)


def forget_fit(estimator: Any, *private: str) -> None:
    """Drop the public fitted attributes, and these private ones."""
    for name in list(vars(estimator)):
        if name in private or (name.endswith("_") and "__" not in name):
            delattr(estimator, name)
