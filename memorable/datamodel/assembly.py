"""How each kind of estimator is retrained, where its guide comes from, and which engine runs it."""

import warnings
from dataclasses import replace
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from joblib.parallel import get_active_backend
from sklearn.base import clone

from memorable.datamodel.guides.centre import FormulaAtCentre
from memorable.datamodel.guides.contract import Guide
from memorable.datamodel.guides.opinions import FormulaOfEachModel
from memorable.datamodel.guides.surrogate import SurrogateKernels
from memorable.datamodel.learner import Learner, Task
from memorable.datamodel.own_training import ByNumber
from memorable.datamodel.running.engines import Engine, JoblibEngine, StackedEngine
from memorable.devices import CPU, resolve_device
from memorable.estimators.foreign import active_set
from memorable.estimators.foreign.cloned import CloneFit, CloneTrainer, Table
from memorable.estimators.foreign.readout import Readout
from memorable.estimators.foreign.trees import TreeTrainer
from memorable.estimators.foreign.wrapped import TREES, has_several_labels, read_rows
from memorable.estimators.unwrap import Parts, Subject, adopted, unwrap
from memorable.fit import HasPosterior, NotStackableError, StackPlan
from memorable.fit.effects import HasOpinions
from memorable.rows import join_rows
from memorable.samples import Samples


def assemble(
    task: Task, template: Any, *, freeze: bool, joblib: bool
) -> tuple[Learner, Guide | None]:
    """Another library's model is cloned, unless one of our fits would be the same model."""
    if isinstance(task.fitted, ByNumber):
        return task.fitted.learner(task), FormulaOfEachModel() if freeze else None
    problem = task.problem
    parts = Parts.of(task.fitted, problem.sample_weight, problem.params)
    if freeze and parts.can_freeze:
        return _frozen(task, unwrap(parts, sure=True))
    readable, kind = freeze and not parts.samplers, parts.reading[0]
    several = has_several_labels(task.fitted, problem.y)
    trainer: type[CloneTrainer] = CloneTrainer
    if readable and not several and kind is TREES:
        trainer = TreeTrainer
    elif readable and not several and not parts.params and active_set.holds(parts.model):
        trainer = active_set.ActiveSetTrainer
    learner = _cloned(task, template, trainer)
    formula = None if trainer is CloneTrainer else FormulaOfEachModel()
    general = None if isinstance(problem.X, Samples) else SurrogateKernels(formula)
    if several or not (readable and parts.has(HasPosterior)):
        return learner, general
    # The subsets correct a rough guide, so what makes it rough needs no warning.
    subject = (
        unwrap(parts, sure=True)
        if parts.ours
        else adopted(parts, problem.X, problem.y, sure=True)[0]
    )
    fit, bare = subject.fit, parts.model is task.fitted
    if not isinstance(fit, HasPosterior):  # its rows have shown that the formula does not hold
        return learner, general
    if (
        bare
        and kind is not None
        and (fit.trainer.stochastic or not joblib)
        and kind.refits_alike(parts.model, fit)
    ):
        return _frozen(task, subject)
    rows = join_rows([subject.rows(X) for X, _ in task.queries.blocks])
    plan = StackPlan(fit, problem.candidates, task.inclusion_prob, rows, CPU)
    return learner, FormulaAtCentre(plan, of_mean=not fit.likelihood.classifies)


def _frozen(task: Task, subject: Subject) -> tuple[Learner, Guide | None]:
    """One of our families, with its tuned quantities and any transformers held fixed."""
    fit, placed = subject.fit, zip(task.queries.blocks, task.queries.positions, strict=True)
    # A step may treat its training rows specially. Otherwise they are ready as they are.
    blocks = [
        subject.rows(X) if at is None or subject.steps else fit.rows[at] for (X, _), at in placed
    ]
    learner = Learner(task, fit, blocks, subject.as_estimator)
    formula = FormulaOfEachModel() if isinstance(fit, HasOpinions) else None
    if isinstance(fit, CloneFit):
        return learner, SurrogateKernels(formula)
    return learner, formula or FormulaAtCentre(learner.plan)


def _cloned(task: Task, template: Any, kind: type[CloneTrainer]) -> Learner:
    """The whole estimator, fitted anew on each subset."""
    fitted, problem, tables = task.fitted, task.problem, [X for X, _ in task.queries.blocks]
    data, likelihood = read_rows(fitted, problem.X, problem.y, problem.sample_weight)
    told = (
        type(fitted).__name__,
        Readout.of(fitted, tables, multi_label=has_several_labels(fitted, problem.y)),
        problem.params,
        problem.y,
    )
    trainer = kind(data, likelihood, "cpu", clone(template), *told, untrained=True)
    fit = trainer.fit_of(fitted, data.weight, np.arange(len(data.weight)))
    return Learner(replace(task, device=CPU), fit, list(map(Table, tables)), attrgetter("model"))


def choose_engine(
    name: str, learner: Learner, device: str | torch.device, n_jobs: int | None
) -> Engine:
    """The engine that ``name`` asks for, or joblib with a warning if that cannot be had.

    ``device`` is as the user gave it, since ``"auto"`` may mean another one on each worker.
    """
    backend = get_active_backend()[0]
    if on_dask := type(backend).__name__ == "DaskDistributedBackend":
        from memorable.datamodel.running import cluster  # it loads Dask
    if name == "stacked" or (name == "auto" and learner.stacks):
        try:
            if on_dask:
                return cluster.ClusterEngine(backend, learner, device)
            return StackedEngine(learner, learner.stack(), resolve_device(device))
        except NotStackableError as error:
            warnings.warn(
                f"Training one model at a time with joblib: {str(error).rstrip('.')}. Pass "
                "engine='joblib' to silence this.",
                UserWarning,
                stacklevel=4,
            )
    return (
        cluster.JoblibOnCluster(backend, learner, n_jobs)
        if on_dask
        else JoblibEngine(learner, n_jobs)
    )
