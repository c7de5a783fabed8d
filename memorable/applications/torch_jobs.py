"""What the jobs need of a model from ``from_torch``."""

from typing import Any

import numpy as np
from torch import Tensor, nn

from memorable.estimators.torch_model import TorchModel
from memorable.estimators.unwrap import by_position
from memorable.families.gradients import losses
from memorable.fit.diagnostics import as_table
from memorable.fit.groups import Groups
from memorable.ranking import top_rows


def _error(module: nn.Module, batch: Any) -> Tensor:
    return (-losses.margin(module, batch)).sigmoid()


def metric_table(
    model: TorchModel, X_test: Any, y_test: Any, metric: Any, groups: Any, **unused: Any
) -> Any:
    """That of ``metric_influence``. A group's effect is the sum of its rows'."""
    setup = model.attributions[0].setup
    metrics = {"loss": setup.loss} | ({"error": _error} if setup.classifies else {})
    if not (isinstance(metric, str) and metric in metrics):
        raise ValueError(
            f"For this model, metric must be one of {list(metrics)}; got {metric!r}. For another, "
            "give it to from_torch as measure, and take the mean of influence."
        )
    if given := [
        name for name, value in unused.items() if value is not None and value is not False
    ]:
        raise ValueError(f"A model from from_torch takes no {given[0]}.")
    queries, n = model.as_queries(X_test, y_test), len(model.losses_)
    found = None if groups is None else Groups.read(groups, n, None)
    totals = [x.effects(metrics[metric], queries, summed=True)[0] for x in model.attributions]
    effects = np.mean(totals, 0) / len(queries)
    if found is None:
        order = top_rows(effects, n)
        return by_position(order, None, {"effect": effects[order]})
    effects = np.bincount(found.codes, effects)
    order = top_rows(effects, len(effects))
    return as_table({"group": found.labels[order], "effect": effects[order]}, order)
