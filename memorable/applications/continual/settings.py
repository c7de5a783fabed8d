"""The parameters of ``MemorablePast``, checked and made concrete for one call."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from sklearn.base import clone
from sklearn.utils import check_random_state

from memorable.estimators.base import MemorableModel, classifies, likelihood_name
from memorable.estimators.staged import check_setup
from memorable.likelihoods import Likelihood
from memorable.validation import check_flag, check_number, check_option


@dataclass(frozen=True)
class PastSettings:
    """What one call needs besides its rows and the past."""

    #: An unfitted clone of the estimator, which the call may fit.
    model: Any
    #: With unit noise, if it is Gaussian.
    likelihood: Likelihood
    device: torch.device
    rng: np.random.Generator
    memory_size: int
    criterion: str
    tau: float
    anchor: float
    hold: str
    multi_head: bool


def is_network(model: MemorableModel) -> bool:
    """Whether this is a ``MemorableNet``. Importing that class would load skorch."""
    return hasattr(model, "max_epochs")


def checked_model(past: Any) -> Any:
    """A clone of the estimator of the ``MemorablePast`` ``past``, once all parameters are good."""
    if not isinstance(past.estimator, MemorableModel):
        raise ValueError(
            "estimator must be a MemorableRidge, MemorableLogistic, MemorableGLM, MemorableGP or "
            f"MemorableNet; got {type(past.estimator).__name__}. Transform the rows before they "
            "come here, with a transformer that stays fixed."
        )
    model = clone(past.estimator)
    check_setup(model)
    if not (isinstance(past.boundaries, str) and past.boundaries == "auto"):
        check_flag("boundaries, unless it is 'auto',", past.boundaries)
    tasks = has_boundaries(past)
    check_number("memory_size", past.memory_size, at_least=0 if tasks else 1, integer=True)
    check_option("criterion", past.criterion, ("lambda", "coverage", "leverage", "random"))
    check_number("tau", past.tau, at_least=0)
    check_number("anchor", past.anchor, at_least=0)
    check_option("hold", past.hold, ("latent", "mean"))
    check_flag("multi_head", past.multi_head)
    if past.multi_head and not (tasks and classifies(model)):
        raise ValueError("multi_head=True needs a MemorableNet classifier and task boundaries.")
    if tasks and not is_network(model):
        raise ValueError(
            f"boundaries=True needs a MemorableNet. A {type(model).__name__} learns its tasks as "
            "a stream: leave boundaries='auto'."
        )
    if tasks and isinstance(model.prior_precision, str):
        raise ValueError("With task boundaries, prior_precision must be a number.")
    if is_network(model) and model.max_epochs == 0:
        raise ValueError("With max_epochs=0 the network would learn nothing from any batch.")
    if is_network(model):
        from memorable.estimators.net_params import ONE_FIT_ONLY, changed  # it loads skorch

        if given := changed(model, ONE_FIT_ONLY):
            raise ValueError(f"MemorablePast cannot follow a network's {given[0]}. Leave it unset.")
    if isinstance(getattr(model, "class_weight", None), str):
        raise ValueError(
            "class_weight='balanced' needs all the labels at once. Give a dict, for example from "
            "sklearn.utils.class_weight.compute_class_weight."
        )
    if np.ndim(getattr(model, "inducing_points", 0)) == 1:
        raise ValueError("In a stream, inducing_points must be points, and not positions of rows.")
    return model


def has_boundaries(past: Any) -> bool:
    """Whether each call is a task."""
    return is_network(past.estimator) if isinstance(past.boundaries, str) else bool(past.boundaries)


def criterion_used(past: Any) -> str:
    """Leverage stands in for lambda in a stream, and for a constant lambda."""
    ranks = has_boundaries(past) and likelihood_name(past.estimator) != "gaussian"
    return "leverage" if past.criterion == "lambda" and not ranks else str(past.criterion)


def entropy(*random_states: Any) -> list[int]:
    """A number from each random state that is set, or a fresh one if none is."""
    given = [state for state in random_states if state is not None] or [np.random.default_rng()]
    return [
        int(state.integers(2**31))
        if isinstance(state, np.random.Generator)
        else int(check_random_state(state).randint(2**31))
        for state in given
    ]
