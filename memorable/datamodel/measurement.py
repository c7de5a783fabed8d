"""One ``fit`` of a datamodel, from its checked arguments to its fitted attributes."""

from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from memorable.datamodel.arguments import Problem
from memorable.datamodel.assembly import assemble, choose_engine
from memorable.datamodel.guides.contract import AveragedGuide
from memorable.datamodel.learner import Task
from memorable.datamodel.report import check_attributes, weight_attributes
from memorable.datamodel.running.progress import (
    Progress,
    estimate_weights,
    retrain,
    warn_if_redrawn,
)
from memorable.datamodel.settings import (
    NO_GUIDE,
    Settings,
    check_problem,
    run_detail,
    run_key,
    run_seed,
)
from memorable.datamodel.storage.checkpoint import prepare_folder
from memorable.datamodel.subsets import Use, seeds
from memorable.datamodel.weights.tally import Columns
from memorable.devices import resolve_device
from memorable.estimators.base import scoring_on_demand
from memorable.estimators.foreign.wrapped import has_several_labels
from memorable.estimators.refit import as_trained, refit
from memorable.fit.effects import HasOpinions


def measure(
    datamodel: Any, problem: Problem, settings: Settings, done: Progress | None, earlier: Any
) -> dict[str, Any]:
    """Retrain and estimate. A warm start brings its progress, and its model of all rows."""
    if datamodel.output == "auto" and has_several_labels(datamodel.estimator, problem.y):
        settings = replace(settings, output="latent")
    device, width = resolve_device(datamodel.device), check_problem(datamodel, problem, settings)
    key = run_key(datamodel, problem, settings)
    given = datamodel.estimator, problem.params
    template, params = given if settings.frozen else as_trained(*given)
    detail = run_detail(datamodel, problem, template, params)
    seed = run_seed(datamodel, key, None if done is None else done.seed)
    if done is not None:
        done.check_same(key, detail, seed, settings)
    queries = problem.queries(seed, datamodel.self_influence and settings.scorer is None)
    columns = Columns(queries.count * width, queries.own.repeat(width))
    if settings.scorer is not None:
        columns, width = Columns(1, np.array([-1])), 1
    settings.require_memory(columns.n_asked, len(columns.own), len(problem.units))
    folder = None
    if datamodel.checkpoint is not None:
        folder = prepare_folder(Path(datamodel.checkpoint).expanduser() / f"{key}-{seed}", detail)

    if earlier is None:
        first = seeds(seed, Use.FULL_FIT, 0, 1)[0]
        data = problem.X, problem.y, problem.sample_weight
        with scoring_on_demand():
            fitted = refit(template, *data, first, params=params, keep_seeds=True)
    else:
        fitted = earlier
    q, verbose = settings.inclusion_prob, bool(datamodel.verbose)
    problem = replace(problem, params=params)
    task = Task(fitted, problem, queries, settings.output, q, settings.scorer, device)
    learner, guide = assemble(
        task, template, freeze=datamodel.freeze, joblib=datamodel.engine == "joblib"
    )
    if isinstance(learner.plan.fit, HasOpinions) or (
        isinstance(guide, AveragedGuide) and settings.weight_estimator == "guided"
    ):
        settings = settings.with_few_held_out()
    if settings.weight_estimator != "guided":
        guide = None
    elif guide is None or (learner.score is not None and learner.score.mix is None):
        if datamodel.weight_estimator == "guided":
            raise ValueError(NO_GUIDE)
        guide, settings = None, replace(settings, weight_estimator="regression")
    warn_if_redrawn(learner, q, getattr(fitted, "classes_", None))
    done = done or replace(Progress.begin(key, seed, settings, columns, learner), detail=detail)
    with closing(
        choose_engine(datamodel.engine, learner, datamodel.device, datamodel.n_jobs)
    ) as engine:
        done, runner = retrain(done, settings, learner, guide, engine, folder, verbose)
    runner.warn_if_failed()
    name, n_fits = engine.name, runner.n_fits + (earlier is None)
    del engine, runner  # their device memory is free for the centre fit

    estimate, guess = estimate_weights(done, learner, guide)
    found = weight_attributes(done, estimate, width, queries.selves, q)
    if problem.units.groups is not None:
        found["groups_"] = problem.units.groups.labels
    return {
        "_progress": done,
        "estimator_": fitted,
        "engine_": name,
        "n_fits_": n_fits + (0 if guide is None else guide.n_fits),
        "candidates_": problem.candidates,
        "query_indices_": queries.indices,
        "output_": settings.output if settings.scorer is None else "score",
        "weight_estimator_": settings.weight_estimator,
        "n_subsets_": done.tally.n_subsets,
        "paired_": settings.paired,
        "noise_variance_": done.held.noise_variance() if learner.stochastic else 0.0,
        **found,
        **check_attributes(done, found["weights_"], guess),
    }
