"""Which foreign models have a formula, and adopting one together with the steps in front of it."""

import re
from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, clone
from sklearn.feature_selection import SelectorMixin
from sklearn.utils import _safe_indexing, get_tags, indexable

from memorable.devices import Array
from memorable.estimators.foreign import wrapped
from memorable.estimators.foreign.adoption import Adoption, Kind
from memorable.estimators.foreign.cloned import CloneFit
from memorable.estimators.foreign.linear import LINEAR
from memorable.estimators.foreign.readout import Readout
from memorable.estimators.foreign.skorch_nets import SKORCH
from memorable.estimators.pipelines import is_sampler, transform
from memorable.estimators.refit import Params, cut
from memorable.exceptions import UnreliableScoresWarning
from memorable.families.net.randomness import undisturbed
from memorable.rows import count_rows, own_copy
from memorable.validation import check_sample_weight, encode_labels

_KINDS = (LINEAR, SKORCH, wrapped.TREES)


# The arguments of fit that a formula can leave aside: they only watch, stop or name columns.
_HARMLESS = re.compile(r"eval_\w+|\w+_eval_set|verbose|feature_name|categorical_feature|callbacks")
# LightGBM's callbacks that change no tree.
_WATCHERS = ("_EarlyStoppingCallback", "_LogEvaluationCallback", "_RecordEvaluationCallback")


def kind_of(model: Any, params: Params | None = None) -> tuple[Kind | None, str | None]:
    """How a model's formula is read, if it has one; and else any setting that is in the way."""
    why = obstacle(model, params)
    return None if why else next((each for each in _KINDS if each.holds(model)), None), why


def obstacle(model: Any, params: Params | None = None) -> str | None:
    """The setting, or argument of ``fit``, that leaves a model of a known class with no formula."""
    for name, value in (params or {}).items():
        watches = name != "callbacks" or all(type(x).__name__ in _WATCHERS for x in value or ())
        if value is not None and not (_HARMLESS.fullmatch(name) and watches):
            return name
    return next((each.obstacle(model) for each in _KINDS if each.holds(model)), None)


@undisturbed()
def adopt(
    fitted: Any,
    steps: list[Any],
    X: Any,
    y: Any,
    weight: Any,
    params: Params,
    kept: Array | None,
    *,
    sure: bool,
) -> Adoption:
    """Our estimator for a fitted model and the rows that its steps were fitted on.

    ``kept`` are the rows that samplers passed on. ``sure`` says that the rows are known to be
    those that were fitted, and otherwise they are checked.
    """
    X, y = indexable(X, y)
    n_rows = count_rows(X)
    weight = None if weight is None else check_sample_weight(weight, n_rows)
    if kept is not None:
        X, y = _safe_indexing(X, kept), _safe_indexing(y, kept)
        weight = None if weight is None else weight[kept]
        params = {key: cut(value, kept, n_rows) for key, value in params.items()}
    (kind, why), name = kind_of(fitted, params), type(fitted).__name__
    if several := wrapped.has_several_labels(fitted, y):
        kind = None

    def attempt(rows: Any) -> tuple[Adoption, str | None]:
        _check_columns_and_classes(fitted, rows, None if several else y)
        if kind is None:
            return wrapped.adopt(fitted, rows, y, weight, params, why), None
        adoption = kind.adopt(fitted, rows, y, weight, params)
        # Checking a linear model may cost a refit, so do it only if there is a reason for doubt.
        known = sure and kind is LINEAR and (not steps or adoption.settled())
        return adoption, None if known else adoption.mismatch()

    plain = transform(steps, X)
    (adoption, mismatch), crossed = attempt(plain), None
    doubtful = mismatch or not adoption.settled() or kind is None
    if (
        doubtful
        and not several
        and (crossed := _cross_fitted(fitted, steps, X, y, plain)) is not None
    ):
        adoption, mismatch = attempt(crossed)
    fit = adoption.model._fit
    if isinstance(fit, CloneFit) and fit.retrains and kept is None and _choose_features(steps):
        front = clone(steps, safe=False), own_copy(X)
        adoption.model._fit = replace(fit, trainer=replace(fit.trainer, front=front))
    if mismatch is None:
        return adoption
    if crossed is None and not sure:
        raise ValueError(
            f"These are not the rows that the {name} was fitted on: {mismatch}. Pass its training "
            "rows in their order, and do not change its parameters after fit. Give from_fitted "
            "any sample weights, and in params what else fit was told, such as an init_score or "
            "base_margin. A model from load_model needs its settings again. Or pass an unfitted "
            "estimator to a job."
        )
    caution = UnreliableScoresWarning(
        f"The rows that the {name} saw could not be made again: {mismatch}. So its effects are "
        "rough. A step that cross-fits, as TargetEncoder does, needs folds that repeat: give it a "
        "splitter with a random_state. LocalDatamodel measures any model by retraining."
    )
    return replace(adoption, caution=caution)


def _choose_features(steps: list[Any]) -> bool:
    """As target encoding, selection and PCA do, at any depth. A scaler hardly depends on a row."""
    steps = [step for step in steps if isinstance(step, BaseEstimator)]
    parts = [*steps, *(part for step in steps for part in step.get_params().values())]
    return any(
        isinstance(each, SelectorMixin)
        or get_tags(each).target_tags.required
        or type(each).__module__.startswith(("sklearn.decomposition", "sklearn.cluster"))
        for each in parts
        if isinstance(each, BaseEstimator)
    )


def _cross_fitted(fitted: Any, steps: list[Any], X: Any, y: Any, plain: Any) -> Any:
    """The rows that steps give out while they fit, if those are not the ``plain`` transform."""
    if not steps or any(map(is_sampler, steps)):
        return None
    clones, seen = [clone(step) for step in steps], own_copy(X)
    for step in clones:
        seen = step.fit_transform(seen, y)
    readout = Readout.of(fitted, [plain])
    own = readout(fitted, [plain])

    def like_plain(rows: Any) -> bool:
        return np.shape(rows) == np.shape(plain) and np.allclose(readout(fitted, [rows]), own)

    # Clones that end up as the fitted steps did show that these are the fitted rows.
    return seen if like_plain(transform(clones, X)) and not like_plain(seen) else None


def _check_columns_and_classes(fitted: Any, X: Any, y: Any) -> None:
    names = getattr(fitted, "feature_names_in_", None)
    columns = list(getattr(X, "columns", ()))
    if names is not None and set(names) == set(columns) and list(names) != columns:
        raise ValueError(f"The columns of X must be in the order of fit: {list(names)}.")
    if y is not None and hasattr(fitted, "classes_") and np.ndim(fitted.classes_[0]) == 0:
        classes = np.asarray(fitted.classes_)
        absent = np.setdiff1d(np.arange(len(classes)), encode_labels(y, classes))
        if len(absent):
            raise ValueError(
                "These are not the rows that the estimator was fitted on: y has no row of class "
                f"{classes[absent].tolist()}."
            )
