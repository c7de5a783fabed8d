"""The parameters of a ``LocalDatamodel``, checked and made concrete; the key and seed of a run."""

import os
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

import numpy as np
from sklearn.base import is_classifier
from sklearn.frozen import FrozenEstimator
from sklearn.metrics import check_scoring
from sklearn.utils import check_array, check_random_state, get_tags
from torch.nn import Module

from memorable.datamodel.arguments import Problem
from memorable.datamodel.storage.fingerprint import fingerprint, learned, types_of
from memorable.datamodel.subsets import BLOCK
from memorable.estimators.base import MemorableModel
from memorable.estimators.foreign.losses import loss_of
from memorable.estimators.foreign.wrapped import has_several_labels
from memorable.estimators.pipelines import last_step
from memorable.estimators.refit import check_retrainable
from memorable.estimators.staged import input_form
from memorable.estimators.unwrap import Parts
from memorable.fit import HasPosterior
from memorable.fit.outputs import resolve_output
from memorable.likelihoods import Gaussian
from memorable.memory import require_memory
from memorable.samples import Samples
from memorable.validation import check_flag, check_number, check_option

# The held-out subsets of ``n_validation="auto"``, and the fewest that a small budget cuts them to.
_HELD_OUT, _FEWEST_HELD_OUT = 32, 4

NO_GUIDE = (
    "weight_estimator='guided' needs a scorer that asks only for predictions at the queries, and "
    "for a dict or dataset a network with freeze=True. Use 'regression'."
)


@dataclass(frozen=True)
class Settings:
    """The parameters, with every ``"auto"`` resolved."""

    output: str
    weight_estimator: str
    frozen: bool
    paired: bool
    inclusion_prob: float
    n_repeats: int
    n_draws: int
    #: ``None`` stands for ``"auto"`` in these two.
    n_validation: int | None
    n_prior_fits: int | None
    #: Whether its models are so noisy that a guide would be the mean over many of them.
    averaged: bool = False
    scorer: Any = None

    @property
    def n_held_pairs(self) -> int:
        """The pairs of subsets that are held out."""
        return ((_HELD_OUT if self.n_validation is None else self.n_validation) + 1) // 2

    def with_few_held_out(self) -> "Settings":
        """With a cheap check, for a model that needs few subsets."""
        half = self.n_draws if self.paired else self.n_draws // 2
        few = min(max(half, _FEWEST_HELD_OUT), _HELD_OUT)
        return replace(self, n_validation=few if self.n_validation is None else self.n_validation)

    @property
    def _guide_arrays(self) -> int:
        """Sums of a formula come in three opinions, with their squares; surrogates need one."""
        return self.averaged * (self.weight_estimator == "guided") * (3 if self.frozen else 1)

    def require_memory(self, n_asked: int, n_columns: int, n_candidates: int) -> None:
        """Refuse results that would not fit."""
        n_arrays = 2 if self.weight_estimator == "regression" else 3 + self._guide_arrays
        values = n_arrays * n_asked * n_candidates + (n_columns + n_candidates) * (
            8 * min(BLOCK, self.n_draws) + 8 * self.n_held_pairs + 4 * self.n_repeats
        )
        remedy = "Use fewer queries (X_query) or fewer candidates"
        if self.weight_estimator != "difference":
            rank = min(self.n_draws, n_candidates)
            values += self.n_draws * (2 * n_columns + 2 * n_candidates)
            values += rank * (7 * n_columns + 5 * n_candidates + 4 * rank)
            remedy += ", fewer subsets, or weight_estimator='difference'"
        what = f"The weights of {n_candidates:,} candidates on {n_asked:,} outputs"
        require_memory(8 * values, what, remedy + ".")


def check_settings(datamodel: Any, parts: Parts) -> Settings:
    """Check every parameter."""
    check_number("n_subsets", datamodel.n_subsets, at_least=2, integer=True)
    check_number("n_repeats", datamodel.n_repeats, at_least=1, integer=True)
    counts = {}
    for name, least in (("n_validation", 0), ("n_prior_fits", 1)):
        value = getattr(datamodel, name)
        check_number(name, value, at_least=least, integer=True, also=("auto",))
        counts[name] = None if value == "auto" else int(value)
    check_number("inclusion_prob", datamodel.inclusion_prob, above=0, below=1)
    check_number("verbose", datamodel.verbose, at_least=0, integer=True, also=(True, False))
    check_number("n_jobs", datamodel.n_jobs, integer=True, also=(None,))
    if datamodel.n_jobs == 0:
        raise ValueError("n_jobs must not be 0; use None, a count, or -1 for every core.")
    for name in ("self_influence", "freeze", "warm_start"):
        check_flag(name, getattr(datamodel, name))
    frozen = bool(datamodel.freeze) and parts.can_freeze
    _check_estimator(datamodel.estimator, frozen)
    check_option("engine", datamodel.engine, ("auto", "stacked", "joblib"))
    if not isinstance(datamodel.paired, np.bool_):
        check_option("paired", datamodel.paired, ("auto", True, False))
    method, half = datamodel.weight_estimator, datamodel.inclusion_prob == 0.5
    check_option("weight_estimator", method, ("auto", "difference", "regression", "guided"))
    if not isinstance(datamodel.checkpoint, str | os.PathLike | None):
        raise ValueError(f"checkpoint must be a folder or None; got {datamodel.checkpoint!r}.")

    method = "guided" if method == "auto" else method
    usual = half and frozen and method == "guided"
    paired = usual if datamodel.paired == "auto" else bool(datamodel.paired)
    if paired and not half:
        raise ValueError("paired=True needs inclusion_prob=0.5, as only halves complement.")
    return Settings(
        output=resolve_output(datamodel.output, is_classifier(datamodel.estimator)),
        weight_estimator=method,
        frozen=frozen,
        paired=paired,
        inclusion_prob=float(datamodel.inclusion_prob),
        n_repeats=int(datamodel.n_repeats),
        n_draws=int(datamodel.n_subsets + 1) // 2 if paired else int(datamodel.n_subsets),
        n_validation=counts["n_validation"],
        n_prior_fits=counts["n_prior_fits"],
        averaged=hasattr(parts.model, "module")
        or not (datamodel.freeze and parts.has(HasPosterior)),
        scorer=_check_scoring(datamodel),
    )


def _check_scoring(datamodel: Any) -> Any:
    if datamodel.scoring is None:
        return None
    if not (isinstance(datamodel.scoring, str) or callable(datamodel.scoring)):
        raise ValueError(f"scoring must be one scorer, or its name; got {datamodel.scoring!r}.")
    if datamodel.output != "auto":
        raise ValueError("scoring takes the place of output. Leave output at 'auto'.")
    return check_scoring(datamodel.estimator, datamodel.scoring)


def _check_estimator(model: Any, frozen: bool) -> None:
    check_retrainable(model, steps_fixed=frozen)
    if get_tags(model).input_tags.pairwise:
        raise ValueError("estimator takes a precomputed kernel, whose rows cannot be removed.")


def check_problem(datamodel: Any, problem: Problem, settings: Settings) -> int:
    """Check the data against the estimator, and count the outputs of one query."""
    classifies, y = is_classifier(datamodel.estimator), np.asarray(problem.y)
    width = y[:1].size
    classifies &= not has_several_labels(datamodel.estimator, y)
    if settings.scorer is not None and problem.X_query is not None and problem.y_query is None:
        raise ValueError("scoring needs y_query, the true labels or targets of X_query.")
    problem.check_query_targets(settings.output if settings.scorer is None else "loss", classifies)
    is_table = problem.X_query is not None and not isinstance(problem.X_query, Samples)
    if is_table and isinstance(datamodel.estimator, MemorableModel):
        options = input_form(datamodel.estimator).options
        check_array(problem.X_query, input_name="X_query", **options)
    if settings.output != "latent":
        return 1
    known = getattr(last_step(datamodel.estimator), "classes", None)
    n_classes = len(np.unique(y if known is None else known)) if classifies else 0
    return n_classes if n_classes > 2 else width


def run_key(datamodel: Any, problem: Problem, settings: Settings) -> str:
    """What decides a draw's result, the seed aside. Checkpoints are stored under it."""
    data = [problem.X, problem.y, problem.X_query, problem.y_query]
    more: list[Any] = []  # only where they are given, so that other keys stay as they were
    if problem.units.groups is not None:
        more += ["groups", problem.units.members]
    if settings.scorer is not None:
        more += ["scoring", settings.scorer, getattr(settings.scorer, "__dict__", None)]
    if problem.params:
        more += ["params", problem.params]
    if settings.output == "loss" and not (settings.frozen or is_classifier(datamodel.estimator)):
        loss = loss_of(datamodel.estimator)
        more += [] if type(loss) is Gaussian else ["its own loss"]
    return fingerprint(
        datamodel.estimator,
        [np.asarray(each, dtype=object) if type(each) is list else each for each in data],
        [problem.sample_weight, problem.candidates, bool(datamodel.self_influence)],
        [settings.output, settings.frozen, settings.paired],
        [settings.inclusion_prob, settings.n_repeats],
        *more,
    )


def run_detail(datamodel: Any, problem: Problem, template: Any, params: Any) -> str:
    """What also decides a draw's result, though ``run_key`` leaves it out.

    That key names the folders and the seeds of stored runs, so it cannot change.
    """
    parts = [datamodel.estimator, *datamodel.estimator.get_params().values()]
    modules = [each for each in parts if isinstance(each, Module)]
    return fingerprint(
        [types_of(each) for each in (problem.X, problem.y, problem.X_query)],
        [learned(each.estimator) for each in parts if isinstance(each, FrozenEstimator)],
        [(str(p.dtype), p.requires_grad) for each in modules for p in each.parameters()],
        [last_step(template), params],
    )


def run_seed(datamodel: Any, key: str, earlier: int | None) -> int:
    """The seed of every draw; ``earlier`` is that of the fit that a warm start goes on from."""
    generator = check_random_state(datamodel.random_state)
    if isinstance(datamodel.random_state, Integral):
        return int(datamodel.random_state)
    if earlier is not None:
        return earlier
    if datamodel.random_state is None and datamodel.checkpoint is not None:
        return int(key[:7], 16)  # a rerun must find the same subsets
    return int(generator.randint(2**31 - 1))
