"""Adopting a fitted skorch net: its module as it is, under the loss and penalty that trained it."""

import copy
import re
import warnings
from typing import Any

import numpy as np
import torch
from sklearn.base import clone
from torch import nn

from memorable.devices import Array, to_numpy
from memorable.estimators.foreign.adoption import Adoption, Kind
from memorable.estimators.pipelines import fitted_copy
from memorable.estimators.refit import Params
from memorable.fit import Fit, HasPosterior
from memorable.rows import count_rows
from memorable.samples import as_arrays

_FACES = {"NeuralNetClassifier", "NeuralNetBinaryClassifier", "NeuralNetRegressor"}
_LOSSES = (nn.NLLLoss, nn.CrossEntropyLoss, nn.BCEWithLogitsLoss, nn.BCELoss, nn.MSELoss)
# The last epoch's loss was taken while the weights moved, so it bounds the final loss only loosely.
_TIMES_THE_LAST_LOSS = 3
# The settings that are read, or that cannot change the objective.
_KNOWN = re.compile(
    r"(module|optimizer|callbacks|compile|iterator_valid)(__.*)?|lr|max_epochs|batch_size|classes"
    r"|criterion(__(weight|pos_weight|reduction|ignore_index|label_smoothing))?|train_split|device"
    r"|verbose|warm_start|threshold|predict_nonlinearity|use_caching|torch_load_kwargs|_.*|.*_"
    r"|iterator_train__(shuffle|batch_size|drop_last|num_workers|pin_memory|persistent_workers"
    r"|prefetch_factor|generator)"
)
# These must be skorch's or torch's own classes.
_OF_SKORCH = ("iterator_train", "dataset")
# The methods by which a subclass would train on another objective.
_TRAINS = re.compile(
    r"get_loss|infer|train_step(_single)?|fit_loop|run_single_epoch|get_(iterator|dataset)"
)


def is_net(model: Any) -> bool:
    """Whether this is one of skorch's classifiers or regressors."""
    return any(
        each.__module__.startswith("skorch.") and each.__name__ in _FACES
        for each in type(model).__mro__
    )


def obstacle(net: Any) -> str | None:
    """The setting that leaves a net with no formula, if there is one."""
    criterion = getattr(net, "criterion_", net.criterion)
    own = [
        each
        for each in type(net).__mro__[:-1]
        if not each.__module__.startswith(("skorch.", "sklearn."))
    ]
    for name in (name for each in own for name in vars(each) if _TRAINS.fullmatch(name)):
        return f"its own {name}"
    for name, value in net.get_params(deep=False).items():
        usual = getattr(value, "__module__", "").startswith(("skorch.", "torch.utils.data"))
        if not (_KNOWN.fullmatch(name) or (name in _OF_SKORCH and usual)) and value is not None:
            return f"{name}={value!r}"
    for each in net.callbacks if isinstance(net.callbacks, list) else ():
        kind = type(each[1] if isinstance(each, tuple) else each)
        hooks = (getattr(kind, name, None) for name in ("on_batch_begin", "on_grad_computed"))
        if any(hook and not hook.__module__.startswith("skorch.") for hook in hooks):
            return f"the callback {kind.__name__}, which may change its batches or gradients"
    if (criterion if isinstance(criterion, type) else type(criterion)) not in _LOSSES:
        return f"criterion={criterion!r}"
    if getattr(criterion, "label_smoothing", 0):
        return "label smoothing"
    if getattr(net, "threshold", 0.5) != 0.5 or net.predict_nonlinearity != "auto":
        return "its own threshold or predict_nonlinearity"
    return None


def adopt(fitted: Any, X: Any, y: Any, weight: Array | None, params: Params) -> Adoption:
    """A ``MemorableNet`` that takes the weights as given. Held-out rows have weight 0."""
    # These load skorch.
    from memorable.estimators.foreign.skorch_trainer import SkorchTrainer, logit_module
    from memorable.estimators.net import MemorableNet

    if weight is not None:
        raise ValueError("skorch does not train with sample_weight, so leave that out.")
    net, n_rows = fitted_copy(fitted), count_rows(X)
    criterion, module = net.criterion_, logit_module(net)
    regresses = isinstance(criterion, nn.MSELoss)
    given = as_arrays(X)
    parts = net.get_split_datasets(given, y)
    losses = [None if part is None else _mean_loss(net, part, part is parts[0]) for part in parts]
    weight = np.zeros(n_rows)
    weight[getattr(parts[0], "indices", slice(None))] = 1
    n_trained, weight = int(weight.sum()), weight * _class_weights(criterion, np.asarray(y))
    if hasattr(criterion, "ignore_index"):
        weight *= np.ravel(y) != criterion.ignore_index

    # skorch minimises (summed loss) / divisor + weight_decay |w|^2 / 2.
    by_weight = isinstance(criterion, nn.NLLLoss | nn.CrossEntropyLoss)
    divisor = weight.sum() if by_weight else n_trained * np.size(y) / n_rows
    if criterion.reduction == "sum":
        size = getattr(net, "iterator_train__batch_size", net.batch_size)
        divisor = 1 if size == -1 else -(-n_trained // size)
    options: dict[str, Any] = {}
    if regresses:  # squared error is 2 * noise times the loss of a Gaussian
        errors = np.reshape(y, (n_rows, -1)) - net.predict(given).reshape(n_rows, -1)
        noise = max(float(np.mean(errors[weight > 0] ** 2)), 1e-12 * float(np.var(y)), 1e-30)
        options, divisor = {"likelihood": "gaussian", "noise": noise}, divisor / (2 * noise)
    precision = float(divisor * _weight_decay(net.optimizer_)) or "evidence"
    model = MemorableNet(module, max_epochs=0, prior_precision=precision, **options)
    model._shortcuts = False  # a clone starts its frozen layers afresh too
    with warnings.catch_warnings(record=True) as caught:  # wrong rows are refused, not warned of
        warnings.simplefilter("always")
        model.fit(X, y, weight)
    trainer = SkorchTrainer(
        **vars(model._fit.trainer),
        params=params,
        template=clone(fitted),
        held_out=np.array(getattr(parts[1], "indices", []), dtype=np.intp),
        dtypes=(
            "" if isinstance(given, dict) else np.asarray(given[:1]).dtype.name,
            np.asarray(y).dtype.name,
        ),
        y_shape=np.shape(y)[1:],
    )
    model._fit = copy.copy(model._fit)
    vars(model._fit)["trainer"] = trainer  # the scores that it has made stay
    caution = next((each.message for each in caught if isinstance(each.message, UserWarning)), None)
    return Adoption(model, lambda: _mismatch(net, n_trained, *losses), caution)


def _class_weights(criterion: Any, y: Array) -> Array | float:
    if getattr(criterion, "pos_weight", None) is not None:
        return np.where(y.ravel() == 1, float(criterion.pos_weight), 1.0)
    if getattr(criterion, "weight", None) is None:
        return 1.0
    weights = to_numpy(criterion.weight).ravel()
    return weights[y.ravel().astype(int)] if len(weights) > 1 else float(weights[0])


def _weight_decay(optimizer: Any) -> float:
    """The one decay that is a penalty on all the weights, or 0. AdamW's is no penalty."""
    decays = {
        0 if group.get("decoupled_weight_decay") else group.get("weight_decay", 0)
        for group in optimizer.param_groups
    }
    return 0.0 if len(decays) > 1 or isinstance(optimizer, torch.optim.AdamW) else decays.pop()


def _mean_loss(net: Any, rows: Any, training: bool) -> float:
    """As the history records it."""
    batches = net.get_iterator(rows, training=training)
    found = np.array([(float(net.validation_step(x)["loss"]), len(x[1])) for x in batches])
    return float(np.average(found[:, 0], weights=found[:, 1]))


def _mismatch(
    net: Any, n_trained: int, trained: float | None, held_out: float | None
) -> str | None:
    """What the history says against these rows. Weights that were loaded come with none."""
    epochs = [epoch for epoch in net.history if "train_loss" in epoch]
    if not epochs:
        return None
    sizes = [each["train_batch_size"] for each in epochs[-1]["batches"] if "train_loss" in each]
    dropped = n_trained % sizes[0] if getattr(net, "iterator_train__drop_last", False) else 0
    if sum(sizes) != n_trained - dropped:
        return f"it trained on {sum(sizes):,} rows, and would train on {n_trained:,} of these"
    if held_out is not None:
        # A callback may have restored the weights of an earlier epoch.
        recorded = [epoch.get("valid_loss", np.nan) for epoch in epochs]
        if not np.isclose(recorded, held_out, rtol=1e-4, atol=0).any():
            return (
                "their validation loss is not one that it recorded (a train_split that shuffles "
                "needs a random_state)"
            )
    elif trained is not None and trained > _TIMES_THE_LAST_LOSS * epochs[-1]["train_loss"]:
        return "their loss is far above the last that it recorded"
    return None


def refits_alike(net: Any, fit: Fit) -> bool:
    """A clone that holds rows out would hold out others in each subset."""
    return net.train_split is None and not isinstance(net.module, nn.Module)


SKORCH = Kind(is_net, obstacle, adopt, HasPosterior, refits_alike)
