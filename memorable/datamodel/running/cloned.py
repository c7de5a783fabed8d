"""Retraining any estimator from scratch, by fitting a clone on the subset's rows."""

from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.base import clone, is_classifier

from memorable.datamodel.running.learners import Learner, Task
from memorable.devices import CPU, Array, to_tensor
from memorable.estimators.base import scoring_on_demand
from memorable.estimators.foreign.cloned import CloneFit, CloneTrainer, Table
from memorable.estimators.foreign.losses import loss_of
from memorable.estimators.foreign.readout import Readout, ask
from memorable.estimators.foreign.trees import TreeTrainer
from memorable.estimators.foreign.wrapped import read_rows
from memorable.estimators.refit import refit
from memorable.estimators.unwrap import Subject
from memorable.fit import Fit, StackPlan
from memorable.fit.influence import Centre
from memorable.fit.outputs import QueryOutput
from memorable.likelihoods import Gaussian, Likelihood, categorical
from memorable.rows import Rows, count_rows, join_rows
from memorable.validation import encode_labels


class ClonedLearner(Learner):
    """It has no guide until it is told where one comes from."""

    _trees: CloneTrainer

    def __init__(self, task: Task) -> None:
        fitted, problem, blocks = task.fitted, task.problem, task.queries.blocks
        self.template, self.problem = clone(task.estimator), problem
        self.tables, n_rows = [X for X, _ in blocks], count_rows(problem.X)
        self.weight = np.ones(n_rows) if problem.sample_weight is None else problem.sample_weight
        self.readout = Readout.of(fitted, self.tables)
        latent = self.readout(fitted, self.tables)
        likelihood: Likelihood
        if is_classifier(fitted):
            classes = np.asarray(fitted.classes_)
            self.codes = encode_labels(problem.y, classes)
            likelihood = link = categorical(len(classes))
            labels = [ask(fitted, "predict", X) if y is None else y for X, y in blocks]
            target = np.concatenate([link.encode(encode_labels(y, classes)) for y in labels])
        else:
            self.codes, likelihood, target = None, Gaussian(), np.zeros_like(latent)
            if task.output == "loss":
                likelihood = loss_of(fitted)
            if task.targets == "loss":
                values = [np.asarray(y, float).reshape(len(y), -1) for _, y in blocks]
                target = np.concatenate(values)
        if target.shape != latent.shape:
            raise ValueError(
                f"{type(fitted).__name__}.{self.readout.method} gives {latent.shape[1]} columns, "
                f"where the targets call for {target.shape[1]}."
            )
        self.measure = QueryOutput(task.output, likelihood, to_tensor(target, CPU))
        targets = target if is_classifier(fitted) else np.asarray(problem.y, dtype=float)
        self._note_full_fit(task, to_tensor(latent, CPU), targets)

    def guide_by_trees(self, fitted: Any) -> None:
        """Average the effects of the retrained ensembles. It raises if they cannot be read."""
        problem = self.problem
        data, likelihood = read_rows(fitted, problem.X, problem.y, problem.sample_weight)
        name = type(fitted).__name__
        self._trees = TreeTrainer(data, likelihood, "cpu", self.template, name, self.readout)
        self._trees.fit_of(fitted, self.weight, np.arange(len(self.weight))).effects(data.X[:1])
        self.averages_effects = True

    def guide_by_centre(self, subject: Subject) -> None:
        """Take the effects of a model with a formula, with the steps before it held fixed."""
        rows = join_rows([subject.rows(X) for X in self.tables])
        self._plan = StackPlan(subject.fit, self.units.rows, self.inclusion_prob, rows, CPU)
        self.has_centre = True

    @property
    def recorded(self) -> Rows:
        return Table.joined(self.tables)

    def run(self, mask: Array, seed: int) -> Array:
        return self._read(self._train(self._rows(mask), seed))

    def refit(self, mask: Array, seed: int) -> Fit:
        rows, weight = self._rows(mask), self.weight.copy()
        weight[self.units.rows[~mask]] = 0
        return self._trees.fit_of(self._train(rows, seed), weight, rows)

    def outputs_of(self, fit: Fit) -> Array:
        assert isinstance(fit, CloneFit)
        return self._read(fit.model)

    def centre(self) -> Centre:
        plan = self._plan
        measure = replace(self.measure, target=self.measure.target.to(plan.fit.device))
        task = plan.centre, plan.queries, measure, plan.candidates, plan.inclusion_prob
        return Centre(*task, of_mean=not plan.fit.likelihood.classifies)

    def _rows(self, mask: Array) -> Array:
        # Rows of weight 0 always stay, as in the full fit, so that they have no effect.
        kept = np.ones(len(self.weight), dtype=bool)
        kept[self.units.rows[~mask]] = False
        return np.flatnonzero(kept | (self.weight == 0))

    def _train(self, rows: Array, seed: int) -> Any:
        data = self.problem.X, self.problem.y, self.problem.sample_weight
        with scoring_on_demand():
            return refit(self.template, *data, seed, rows=rows, params=self.problem.params)

    def _read(self, model: Any) -> Array:
        if self.score is not None:
            return np.array([self.score.of_model(model)])
        return self.outputs(to_tensor(self.readout(model, self.tables), CPU))
