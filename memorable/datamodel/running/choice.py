"""How each kind of estimator is retrained, and where its guide comes from."""

import warnings
from contextlib import suppress
from typing import Any

import torch

from memorable.datamodel.running.cloned import ClonedLearner
from memorable.datamodel.running.learners import FrozenLearner, Learner, Task, can_freeze
from memorable.estimators.foreign import kinds
from memorable.estimators.foreign.wrapped import TREES
from memorable.estimators.pipelines import is_sampler, params_of_last_step, take_apart
from memorable.estimators.refit import Params
from memorable.estimators.unwrap import has_loo_formula, unwrap
from memorable.fit import NotStackableError


def can_guide(estimator: Any, params: Params | None = None) -> bool:
    """Whether a formula is known for the model at the end, and every row reaches it."""
    try:
        steps, model = take_apart(estimator)
    except ValueError:  # a search without refit
        return False
    own = params_of_last_step(estimator, params or {})
    known = has_loo_formula(model, own) or kinds.kind_of(model, own) is TREES
    return can_freeze(estimator) or (known and not any(map(is_sampler, steps)))


def averages_effects(estimator: Any) -> bool:
    """Whether its guide would be a mean over retrained models. It need not be fitted."""
    model = take_apart(estimator)[1]
    return hasattr(model, "module") or kinds.kind_of(model) is TREES


def choose_learner(task: Task, device: torch.device, *, freeze: bool, joblib: bool) -> Learner:
    """Another library's model is cloned, unless one of our fits would be the same model."""
    if freeze and can_freeze(task.fitted):
        return FrozenLearner(task, unwrap(task.fitted), device)
    cloned = ClonedLearner(task)
    if not (freeze and can_guide(task.fitted, task.problem.params)):
        return cloned
    # A guide only saves subsets. If a formula is rough or cannot be had, retraining still tells.
    with suppress(ValueError, MemoryError), warnings.catch_warnings(action="ignore"):
        if kinds.kind_of(take_apart(task.fitted)[1]) is TREES:
            cloned.guide_by_trees(task.fitted)
            return cloned
        problem = task.problem
        subject = unwrap(task.fitted, problem.X, problem.y, problem.sample_weight, sure=True)
        cloned.guide_by_centre(subject)
        kind = kinds.kind_of(task.fitted)
        if kind is not None and kind.refits_alike(task.fitted, subject.fit):
            frozen = FrozenLearner(task, subject, device)
            if frozen.averages_effects:
                return frozen
            with suppress(NotStackableError):
                if not joblib and frozen.stack():
                    return frozen
    return cloned
