"""The settings of each kind of ensemble that its reader models, or that cannot matter to it.

A reader holds the splits fixed, so what only chooses them cannot matter. Any other setting must be
at its default. Settings are read as the library resolved them, whatever alias the user wrote.
"""

import inspect
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

_SKLEARN = """
    bootstrap categorical_features ccp_alpha class_weight early_stopping interaction_cst
    l2_regularization learning_rate max_bins max_depth max_features max_iter max_leaf_nodes
    max_samples min_impurity_decrease min_samples_leaf min_samples_split min_weight_fraction_leaf
    n_estimators n_iter_no_change n_jobs oob_score random_state scoring subsample tol
    validation_fraction verbose warm_start alpha quantile
"""
_LIGHTGBM = """
    learning_rate lambda_l1 lambda_l2 cat_l2 max_delta_step bagging_fraction bagging_freq
    pos_bagging_fraction neg_bagging_fraction is_unbalance scale_pos_weight boost_from_average
    poisson_max_delta_step tweedie_variance_power num_class num_iterations alpha
    num_leaves max_depth min_data_in_leaf min_sum_hessian_in_leaf min_gain_to_split extra_trees
    feature_fraction feature_fraction_bynode feature_contri interaction_constraints
    min_data_per_group max_cat_threshold cat_smooth max_cat_to_onehot categorical_feature max_bin
    max_bin_by_feature min_data_in_bin bin_construct_sample_cnt use_missing zero_as_missing
    feature_pre_filter is_enable_sparse enable_bundle forcedsplits_filename forcedbins_filename
    seed bagging_seed feature_fraction_seed extra_seed drop_seed data_random_seed objective_seed
    metric first_metric_only early_stopping_round early_stopping_min_delta verbosity num_threads
    deterministic force_col_wise force_row_wise histogram_pool_size device_type gpu_platform_id
    gpu_device_id gpu_use_dp
"""
_XGBOOST = """
    eta learning_rate lambda reg_lambda alpha reg_alpha max_delta_step subsample num_trees
    colsample_bylevel colsample_bynode colsample_bytree gamma min_split_loss grow_policy max_bin
    max_depth max_leaves min_child_weight max_cat_threshold max_cat_to_onehot tree_method updater
    updater_seq interaction_constraints sparse_threshold disable_default_eval_metric
"""
# LightGBM's names for the rounds, and for the patience of early stopping.
_ROUNDS = re.compile(r"n_iter|num_(iteration|tree|round|boost_round)s?|nrounds|max_iter")
_PATIENCE = re.compile(r"early_stopping(_rounds?)?|n_iter_no_change")


@dataclass(frozen=True)
class Allowed:
    """What one library's reader can take."""

    #: The names that may have any value.
    free: frozenset[str]
    #: The names that may have only these values.
    choices: dict[str, tuple[Any, ...]]


_ALLOWED = {
    "sklearn": Allowed(
        frozenset(_SKLEARN.split()),
        {
            "criterion": (
                *("gini", "entropy", "log_loss", "squared_error", "friedman_mse", "poisson"),
                "deprecated",
            ),
            "loss": ("log_loss", "squared_error", "poisson", "gamma"),
            "init": (None, "zero"),
        },
    ),
    "lightgbm": Allowed(
        frozenset(_LIGHTGBM.split()),
        {"objective": ("binary", "multiclass", "regression", "poisson", "gamma", "tweedie")},
    ),
    "xgboost": Allowed(
        frozenset(_XGBOOST.split()),
        {
            "objective": (
                *("binary:logistic", "multi:softprob", "multi:softmax"),
                *("reg:squarederror", "count:poisson", "reg:gamma", "reg:tweedie"),
            )
        },
    ),
}


def library(model: Any) -> str:
    """The package of a model's class."""
    return type(model).__module__.partition(".")[0]


def resolved(model: Any) -> dict[str, Any]:
    """The settings of a fitted ensemble. A booster of another library gives them as text."""
    if library(model) == "lightgbm":
        text = model.booster_.model_to_string(num_iteration=1)
        return dict(re.findall(r"^\[(\w+): (.*)\]$", text, re.MULTILINE))
    if library(model) == "sklearn":
        return dict(model.get_params(deep=False))
    config = json.loads(model.get_booster().save_config())["learner"]
    groups = (*config["gradient_booster"].values(), config["learner_train_param"])
    found = {name: x for group in groups if isinstance(group, dict) for name, x in group.items()}
    return found | {"n_targets": config["learner_model_param"]["num_target"]}


@cache
def _defaults(kind: type) -> Mapping[str, Any]:
    model = kind()
    if library(model) == "sklearn":
        return {name: each.default for name, each in inspect.signature(kind).parameters.items()}
    quiet = {"verbose": -1} if library(model) == "lightgbm" else {}
    return resolved(kind(n_estimators=1, n_jobs=1, **quiet).fit(np.eye(4), np.arange(4) % 2))


def obstacle(model: Any) -> str | None:
    """The setting that leaves an ensemble with no formula, if there is one.

    LightGBM and XGBoost resolve their settings as they fit, so before that only one is known.
    """
    if callable(getattr(model, "objective", None)):
        return "an objective of its own"
    if library(model) != "sklearn" and not model.__sklearn_is_fitted__():
        return None
    allowed, defaults = _ALLOWED[library(model)], _defaults(model.__class__)
    for name, value in resolved(model).items():
        usual = allowed.choices.get(name, (defaults.get(name),))
        if name not in allowed.free and not any(repr(value) == repr(each) for each in usual):
            return f"{name}={value!r}"
    return None


def remembered(model: Any, params: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The settings, and the arguments of ``fit`` beyond ``params``, that repeat a booster's fit.

    Without an ``eval_set`` to stop by, one that stopped early keeps its number of rounds.
    """
    settings: dict[str, Any] = {}
    told: dict[str, Any] = {}
    kinds = {each.__module__.partition(".")[0] for each in type(model).__mro__}
    if not (kinds & {"lightgbm", "xgboost"} and model.__sklearn_is_fitted__()):
        return settings, told
    own, stops = model.get_params(), any(name.startswith("eval_") for name in params)
    if "lightgbm" in kinds:
        columns = model.booster_.params.get("categorical_column")
        if (
            columns
            and not model.booster_.pandas_categorical
            and "categorical_feature" not in params
        ):
            told["categorical_feature"] = list(columns)
        rounds = model.best_iteration_
        settings |= (
            dict.fromkeys(filter(_ROUNDS.fullmatch, own), rounds) if rounds and not stops else {}
        )
    else:
        booster = model.get_booster()
        fitted = json.loads(booster.save_config())["learner"]["learner_model_param"]
        if own["base_score"] is not None and fitted.get("boost_from_average") == "1":
            settings |= {"base_score": None, "n_estimators": booster.num_boosted_rounds()}  # loaded
        best = booster.attr("best_iteration")
        rounds = best and int(best) + 1
        others = [x for x in own["callbacks"] or () if type(x).__name__ != "EarlyStopping"]
        if len(others) < len(own["callbacks"] or ()):  # that one cannot be used twice
            settings["callbacks"], stops = others or None, False
    if rounds and not stops:
        settings |= dict.fromkeys(filter(_PATIENCE.fullmatch, own)) | {"n_estimators": rounds}
    return settings, told
