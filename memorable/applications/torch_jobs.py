"""What the jobs need of a model from ``from_torch``."""

from typing import Any
from warnings import catch_warnings

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax, softmax
from torch import Tensor, nn

from memorable.devices import Array
from memorable.estimators.from_fitted import from_fitted
from memorable.estimators.ridge import MemorableRidge
from memorable.estimators.torch_model import TorchModel
from memorable.estimators.unwrap import by_position
from memorable.exceptions import UnreliableScoresWarning, name_rows
from memorable.families.gradients import losses
from memorable.families.gradients.features import features_and_labels
from memorable.families.gradients.precision import without_autocast
from memorable.families.net.randomness import undisturbed
from memorable.fit.diagnostics import as_table
from memorable.fit.groups import Groups
from memorable.ranking import top_rows

#: As ``HasEffects.origin``.
ORIGIN = {"method": "formula", "fidelity": np.nan}


def with_module_read(estimator: Any, X: Any, y: Any) -> tuple[Any, Any, Any]:
    """A job's first arguments, with a raw torch module turned into its ``from_torch``."""
    if not isinstance(estimator, nn.Module):
        return estimator, X, y
    if X is None:
        raise ValueError("A torch module does not keep its training rows. Pass X, or X and y.")
    return from_fitted(estimator, X, y, random_state=0), None, None


def labels_of(model: TorchModel) -> dict[str, Array]:
    """A column of the training rows' labels, for a classifier."""
    first = model.attributions[0]
    return {"label": first.setup.labels(first.plan.rows)} if first.setup.classifies else {}


@undisturbed()
@without_autocast()
def held_out_probabilities(model: TorchModel, y: Any, cv: Any, params: Any) -> tuple[Array, Array]:
    """A classifier's labels, and their probabilities as if each row had been left out.

    A ridge regression on all the layers' features predicts each label from the other rows'. The
    model knows more, but has seen the row. The mean of their logits ranks better than either.
    """
    first = model.attributions[0]
    if not first.setup.classifies:
        raise ValueError(
            "find_label_issues needs a classifier with one label for each row. For any other "
            "model, look at the rows with the highest self_influence_."
        )
    if cv is not None or params is not None:
        raise ValueError(
            "A model from from_torch is not refitted here, so it takes no cv or params."
        )
    model.check_unchanged()
    features, labels, own = features_and_labels(first.setup.reader, first.plan.rows)
    if (labels < 0).any():
        raise ValueError(f"Every row needs a label, and {name_rows(labels < 0)} has -100.")
    if y is not None and not np.array_equal(
        np.ravel(y.cpu() if isinstance(y, Tensor) else y), labels
    ):
        raise ValueError("y is not the labels that from_torch was given. Leave out X and y.")
    targets = labels[:, None] == np.arange(own.shape[1])
    with catch_warnings(action="ignore", category=UnreliableScoresWarning):  # of high leverage
        scores = MemorableRidge("loo").fit(features, targets.astype(float)).loo_predict()
    sharpness = minimize_scalar(
        lambda log: -log_softmax(np.exp(log) * scores, 1)[targets].mean(), bounds=(-3, 5)
    ).x
    scores, own = np.exp(sharpness) * scores, own.astype(float)
    own *= min(1, np.sqrt(scores.var(1).mean() / (own.var(1).mean() or 1)))  # it is too sure
    return labels, softmax((scores + own) / 2, 1)


def _error(module: nn.Module, batch: Any) -> Tensor:
    return (-losses.margin(module, batch)).sigmoid()


@undisturbed()
@without_autocast()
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
        table = by_position(order, None, {"effect": effects[order]})
    else:
        effects = np.bincount(found.codes, effects)
        order = top_rows(effects, len(effects))
        table = as_table({"group": found.labels[order], "effect": effects[order]}, order)
    table.attrs |= ORIGIN
    return table
