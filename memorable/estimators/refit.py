"""The one way in which a clone of the user's estimator is trained.

It repeats the user's training on some of the rows, and leaves their data, files and global random
state as they were.
"""

import copy
import re
import warnings
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from tempfile import TemporaryDirectory
from typing import Any, TypeAlias

import numpy as np
from sklearn import config_context, get_config
from sklearn.base import clone, is_classifier
from sklearn.dummy import DummyClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import PredefinedSplit
from sklearn.pipeline import Pipeline
from sklearn.utils import _safe_indexing, get_tags
from sklearn.utils.metadata_routing import get_routing_for_object
from sklearn.utils.validation import has_fit_parameter
from torch.nn import Module

from memorable.devices import Array
from memorable.estimators.all_classes import WithAllClasses
from memorable.estimators.base import MemorableModel
from memorable.estimators.pipelines import is_search, last_step, params_of_last_step
from memorable.families.net.callbacks import kept_apart
from memorable.families.net.randomness import WEIGHTS, PrivateRandom, undisturbed
from memorable.families.trees import remembered
from memorable.rows import count_rows, own_copy, plain_column
from memorable.samples import Samples, as_arrays

#: The arguments of ``fit`` other than the rows, their targets and their weights.
Params: TypeAlias = dict[str, Any]

# The other names of a seed, such as LightGBM's bagging_seed.
_SEED = re.compile(r"(^|_)seed$")


def read_params(estimator: Any, params: Any, weight: Any = None) -> tuple[Params, Any]:
    """The user's ``params`` without the last step's sample weights; and those weights."""
    if params is None:
        return {}, weight
    if not (isinstance(params, Mapping) and all(isinstance(key, str) for key in params)):
        raise ValueError(f"params must be a dict of the arguments of fit; got {params!r}.")
    key = params_of_last_step(estimator, {key: key for key in params}).get("sample_weight")
    if key is not None and weight is not None:
        raise ValueError(f"Give the sample weights once: as sample_weight, or as params[{key!r}].")
    return {name: x for name, x in params.items() if name != key}, params.get(key, weight)


def as_trained(estimator: Any, params: Params | None = None) -> tuple[Any, Params]:
    """An unfitted clone and its ``params``, with what a fitted model remembers of its ``fit``."""
    template, params = clone(estimator), dict(params or {})
    model, prefix = estimator, ""
    while isinstance(model, Pipeline):
        prefix, model = f"{prefix}{model.steps[-1][0]}__", model.steps[-1][1]
    settings, told = remembered(model, params_of_last_step(estimator, params))
    last_step(template).set_params(**settings)
    return template, params | {prefix + name: value for name, value in told.items()}


def refit(
    estimator: Any,
    X: Any,
    y: Any,
    weight: Any = None,
    seed: int | None = None,
    *,
    rows: Array | None = None,
    params: Params | None = None,
    keep_seeds: bool = False,
) -> Any:
    """Fit a clone on these ``rows`` of the data, or on all of them.

    A ``seed`` sets each seed in the estimator, or with ``keep_seeds`` each unset ``random_state``.
    If the rows lack a class, the result still answers for every class of ``y``.
    """
    if rows is not None:
        _check_takes_any_rows(estimator)
    model, n_rows, classes = clone(estimator), 0 if rows is None else count_rows(X), None
    if seed is not None:
        model.set_params(**_seeds(model.get_params(), int(seed), keep=keep_seeds))
    params = {name: cut(value, rows, n_rows) for name, value in (params or {}).items()}
    ours = isinstance(model, MemorableModel)  # which copies what it needs, and writes to nothing
    if rows is not None:
        classes = _classes_if_some_are_lost(model, y, rows)
        X = _safe_indexing(X, rows, axis=1) if get_tags(model).input_tags.pairwise else X
        given = map(plain_column, (X, y, weight))
        X, y, weight = (None if x is None else _safe_indexing(x, rows) for x in given)
    elif not ours:
        X, y, weight = map(own_copy, (X, y, weight))
    if isinstance(X, Samples) and hasattr(model, "initialize"):  # skorch
        X = as_arrays(X)
    seen = None if classes is None else np.unique(y)
    if seen is not None and len(seen) == 1:
        return WithAllClasses(DummyClassifier().fit(X, y), classes, seen)
    if seen is not None and type(_final(model)).__module__.startswith("xgboost"):
        y = np.searchsorted(seen, y)  # it takes only the labels 0, 1, 2 and so on
        if str(_final(model).objective).startswith("multi:"):  # which it then chooses itself
            _final(model).set_params(num_class=None, objective="binary:logistic")
    with ExitStack() as scratch, undisturbed(int(seed or 0)), _torch_alone(model, seed):
        _keep_apart(model, scratch)
        _fit(model, X, y, weight, params)
    return model if seen is None else WithAllClasses(model, classes, seen)


def _seeds(params: dict[str, Any], seed: int, *, keep: bool) -> dict[str, int]:
    # scikit-learn warns if a parameter that it is retiring is set.
    retired = {name for name, x in params.items() if isinstance(x, str) and x == "deprecated"}
    last = {name: name.rpartition("__")[2] for name in sorted(params.keys() - retired)}
    names = [x for x in last if last[x] == "random_state" and not (keep and params[x] is not None)]
    aliases = [x for x in last if _SEED.search(last[x]) and isinstance(params[x], int | np.integer)]
    if keep:  # an alias is a seed that is set, and a second one beside it would compete with it
        owners = {name.rpartition("__")[0] for name in aliases}
        names, aliases = [name for name in names if name.rpartition("__")[0] not in owners], []
    return {name: (seed + offset) % 2**31 for offset, name in enumerate(names + aliases)}


def cut(value: Any, rows: Array | None, n_rows: int) -> Any:
    """As in scikit-learn's cross-validation, what has an entry for each row is cut to the rows."""
    sized = hasattr(value, "__len__") and not isinstance(value, str | Mapping)
    if (
        rows is not None
        and sized
        and getattr(value, "shape", None) != ()
        and count_rows(value) == n_rows
    ):
        return _safe_indexing(plain_column(value), rows)
    return copy.deepcopy(value)


def _classes_if_some_are_lost(model: Any, y: Any, rows: Array) -> Array | None:
    # A network that has a list of classes, or a module of skorch's, keeps all its outputs.
    final = _final(model)
    fixed = getattr(final, "classes", None) is not None or hasattr(final, "initialize")
    if fixed or not is_classifier(model) or np.size(y) != count_rows(y):
        return None
    classes = np.unique(y)
    return classes if len(np.unique(np.asarray(y)[rows])) < len(classes) else None


def _keep_apart(model: Any, scratch: ExitStack) -> None:
    """Send the files of callbacks to a scratch folder, and turn off a Pipeline's cache."""
    for part in (model, *model.get_params().values()):
        if isinstance(part, Pipeline):
            part.set_params(memory=None)
        elif hasattr(part, "get_params") and getattr(part, "callbacks", None):
            own = {key: x for key, x in vars(part).items() if key.startswith("callbacks")}
            apart = kept_apart(own, scratch.enter_context(TemporaryDirectory()))
            for key in own.keys() - apart.keys():
                delattr(part, key)
            vars(part).update(apart)


def _torch_alone(model: Any, seed: int | None) -> AbstractContextManager[None]:
    """skorch draws from torch's global generator as it trains, so threads take turns."""
    return (
        PrivateRandom(seed or 0, WEIGHTS) if hasattr(_final(model), "initialize") else nullcontext()
    )


def _fit(model: Any, X: Any, y: Any, weight: Any, params: Params) -> None:
    routed = bool(params) and not any("__" in key for key in params)
    if weight is None:
        with config_context(**{} if routed or not params else {"enable_metadata_routing": False}):
            model.fit(X, y, **params)
    elif (name := _requested_name(model)) is not None:
        model.fit(X, y, **params, **{name: weight})
    else:
        with config_context(enable_metadata_routing=False):
            model.fit(X, y, **params, **{_weight_argument(model): weight})


def _requested_name(model: Any) -> str | None:
    """The name under which metadata routing takes weights to the final model, if it is set up."""
    if not get_config()["enable_metadata_routing"] or (final := _final(model)) is model:
        return None
    routing = get_routing_for_object(final)
    request = routing.fit.requests.get("sample_weight") if hasattr(routing, "fit") else True
    name = request if isinstance(request, str) else "sample_weight"
    if request and routing.consumes("fit", [name]):
        return name
    if request is False or get_routing_for_object(model).consumes("fit", [name]):
        raise ValueError(
            f"sample_weight would not reach {type(final).__name__}, which does not request it. "
            "Call its set_fit_request(sample_weight=True)."
        )
    return None


def _final(model: Any) -> Any:
    """The model inside any nesting of Pipelines and searches."""
    model = last_step(model)
    return _final(model.estimator) if is_search(model) else model


def _weight_argument(model: Any) -> str:
    """The name under which ``fit`` takes weights for the final model, without metadata routing."""
    if isinstance(model, Pipeline):
        name, step = model.steps[-1]
        return f"{name}__{_weight_argument(step)}"
    if has_fit_parameter(model, "sample_weight"):
        return "sample_weight"
    wrapped = getattr(model, "estimator", getattr(model, "regressor", None))
    if wrapped is None:
        raise ValueError(f"{type(model).__name__} does not take sample_weight.")
    return _weight_argument(wrapped)


def _check_takes_any_rows(estimator: Any) -> None:
    """Refuse a ``cv`` that ties the estimator to the rows of its first fit."""
    params = estimator.get_params()
    for name in (name for name in params if name.rpartition("__")[2] == "cv"):
        cv, owner = params[name], params.get(name.rpartition("__")[0], estimator)
        if isinstance(cv, Iterable | PredefinedSplit) and not isinstance(cv, str):
            raise ValueError(
                f"{type(owner).__name__} cannot be retrained on some of the rows, since its cv "
                "holds fixed splits, which name rows by their position. Give it a number of "
                "folds, or a splitter such as KFold."
            )
        if cv == "prefit":
            named = getattr(owner, "estimators", [("", getattr(owner, "estimator", None))])
            if not all(isinstance(each, FrozenEstimator | str) for _, each in named):
                raise ValueError(
                    f"{type(owner).__name__} cannot be retrained, since with cv='prefit' it does "
                    "not fit the models inside it. Give it a number of folds, or wrap them in "
                    "FrozenEstimator to hold them fixed."
                )


def check_retrainable(estimator: Any, *, steps_fixed: bool = False) -> None:
    """Refuse a model that ignores ``fit`` or needs all its rows; warn of a part that ignores it."""
    _check_takes_any_rows(last_step(estimator) if steps_fixed else estimator)
    if isinstance(_final(estimator), FrozenEstimator):
        raise ValueError(
            "A FrozenEstimator cannot be retrained, so no row would have any effect. Pass the "
            "model inside it, which is its estimator attribute."
        )
    for name, part in estimator.get_params().items():
        if isinstance(part, FrozenEstimator) and hasattr(part, "predict"):
            warnings.warn(
                f"{name} is a FrozenEstimator, which is not retrained. What the rows do through "
                "it is not measured.",
                UserWarning,
                stacklevel=5,
            )


def check_starts_afresh(template: Any) -> None:
    """Refuse the clone of a fitted skorch net whose module was trained in place."""
    if hasattr(template, "initialize") and isinstance(getattr(template, "module", None), Module):
        raise ValueError(
            "This needs retraining, but skorch trained the module in place, so its first weights "
            "are lost. Give skorch the module's class, or pass an unfitted net; memory_damage "
            "then needs freeze=False."
        )
