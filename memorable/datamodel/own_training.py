"""A datamodel of what ``from_torch`` returns.

Its rows and queries may be anything, so the rest of the datamodel sees only their numbers, and a
regressor whose prediction is the measure.
"""

import copy
from operator import attrgetter
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, RegressorMixin

from memorable.datamodel.learner import Learner, Task
from memorable.devices import Array
from memorable.estimators.torch_model import TorchModel
from memorable.families.gradients.batches import as_samples, checksum, checksum_of_rows
from memorable.families.gradients.retraining import OwnTraining, Retrained
from memorable.fit import Data
from memorable.likelihoods import Gaussian
from memorable.samples import Samples


class ByNumber(RegressorMixin, BaseEstimator):  # type: ignore[misc]
    """It is fitted already. Its parameters are all that decides a retrained model's outputs."""

    model: TorchModel
    queries: Samples | None

    def __init__(self, contents: str, functions: tuple[Any, ...]) -> None:
        self.contents, self.functions = contents, functions

    def __sklearn_clone__(self) -> Self:
        return self

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """There is nothing to do."""
        return self

    def learner(self, task: Task) -> Learner:
        """What retrains it."""
        first, problem, retrain = self.model.attributions[0], task.problem, self.model.retrain
        assert retrain is not None
        data = Data(problem.X, problem.y[:, None], np.ones(len(problem.y)))
        trainer = OwnTraining(
            data, Gaussian(), "cpu", retrain, first.setup, first.plan, self.queries
        )
        blocks = [X for X, _ in task.queries.blocks]
        return Learner(
            task, Retrained.of(trainer, data.weight, first.setup), blocks, attrgetter("setup")
        )


def fitted_state(
    datamodel: Any,
    data: tuple[Any, Any],
    asked: tuple[Any, Any],
    chosen: dict[str, Any],
    unused: dict[str, Any],
) -> dict[str, Any]:
    """The attributes of the datamodel after a ``fit`` with these arguments."""
    model, warm = datamodel.estimator, datamodel.warm_start and hasattr(datamodel, "estimator_")
    _check(datamodel, asked[1] is not None and asked[0] is None, unused)
    inner, numbers = _by_number(datamodel, *data, *asked)
    n = len(model.losses_)
    inner.fit(np.arange(n)[:, None], np.zeros(n), X_query=numbers, **chosen)
    n_fits = inner.n_fits_ - (not warm)  # the model of all rows came trained
    own = {"estimator_": model, "output_": model.output_, "n_fits_": n_fits}
    return dict(vars(inner) | datamodel.get_params(deep=False) | own)


def _by_number(
    datamodel: Any, X: Any, y: Any, X_query: Any, y_query: Any
) -> tuple[Any, Array | None]:
    """A datamodel of a ``ByNumber``, and the numbers of its queries."""
    model = datamodel.estimator
    model.check_unchanged()
    first = model.attributions[0]
    rows, setup = first.plan.rows, first.setup
    contents = checksum_of_rows(rows)
    given = as_samples(X if y is None else (X, y), rows.collate, "X")
    if len(given) != len(rows) or checksum_of_rows(given) != contents:
        raise ValueError("X must be the rows that from_torch was given, in the same order.")
    queries, numbers = None, None
    if X_query is not None:
        queries = model.as_queries(X_query, y_query)
        known = {key: number for number, key in enumerate(_keys(rows))}
        numbers = np.array([[known.get(x, len(rows) + i)] for i, x in enumerate(_keys(queries))])
        contents += checksum_of_rows(queries)
    contents += checksum([setup.reader.checksum(), setup.reader.names, first.plan.sketch_size])
    inner = copy.copy(datamodel)
    inner.estimator = ByNumber(contents, (model.retrain, setup.loss, setup.measure))
    inner.estimator.model, inner.estimator.queries, inner.output = model, queries, "latent"
    if hasattr(inner, "estimator_"):  # for a warm start
        inner.estimator_ = inner.estimator
    guided = inner.weight_estimator in ("auto", "guided")
    inner.weight_estimator = "guided" if guided else inner.weight_estimator
    if isinstance(inner.paired, str) and inner.paired == "auto":
        inner.paired = guided and inner.inclusion_prob == 0.5
    return inner, numbers


def _keys(rows: Samples) -> list[str]:
    return [checksum_of_rows(rows[[row]]) for row in range(len(rows))]


def _check(datamodel: Any, labels_alone: bool, unused: dict[str, Any]) -> None:
    if datamodel.estimator.retrain is None:
        raise ValueError(
            "LocalDatamodel must retrain the model. Give from_torch your training function, as "
            "retrain=lambda rows, seed: ..., which returns a new module."
        )
    if datamodel.scoring is not None or datamodel.output not in (
        "auto",
        datamodel.estimator.output_,
    ):
        raise ValueError("Choose the output with from_torch's measure, and not output or scoring.")
    if given := [name for name, value in unused.items() if value is not None]:
        raise ValueError(f"retrain takes only rows and a seed, so {given[0]} cannot be used.")
    if labels_alone:
        raise ValueError("y_query needs X_query; the default queries carry their own labels.")
