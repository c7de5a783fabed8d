"""Scoring a model on held-out rows, and on parts of them for a standard error."""

import inspect
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from sklearn.base import is_classifier
from sklearn.metrics import check_scoring, d2_pinball_score, d2_tweedie_score, make_scorer
from sklearn.model_selection import FixedThresholdClassifier, TunedThresholdClassifierCV
from sklearn.utils import _safe_indexing

from memorable.devices import Array
from memorable.estimators.foreign.losses import loss_of
from memorable.estimators.foreign.readout import ask
from memorable.estimators.pipelines import take_apart
from memorable.families.net.randomness import undisturbed
from memorable.likelihoods.of_prediction import OfMean, Pinball
from memorable.rows import own_copy

_PREDICTIONS = ("predict", "predict_proba", "predict_log_proba", "decision_function")
# A model favours the rarer classes if it predicts them so many times as often as they occur, beyond
# chance. One that aims at accuracy predicts them less often than they occur.
_FAVOURED = 1.1
# "score" names a scorer of the user's own.
_EVERY_ROW_ALIKE = ("accuracy", "neg_log_loss", "neg_brier_score", "score")


def check_scorer(estimator: Any, scoring: Any) -> None:
    """Refuse what is not one scorer."""
    if scoring is not None and not (isinstance(scoring, str) or callable(scoring)):
        raise ValueError(f"scoring must be the name of one scorer, or a scorer; got {scoring!r}.")
    check_scoring(estimator, scoring, allow_none=True)


def choose_scorer(
    estimator: Any, scoring: Any, y: Array, predicted: Array
) -> tuple[str, Callable[..., float]]:
    """A name and a scorer. The default is what the model aims at, so no cleaning undoes that."""
    if scoring is None and is_classifier(estimator):
        scoring = "balanced_accuracy" if _is_rebalanced(estimator, y, predicted) else "accuracy"
    elif scoring is None and isinstance(loss := loss_of(estimator), Pinball):
        return "d2_pinball", make_scorer(d2_pinball_score, alpha=loss.quantile)
    elif scoring is None and isinstance(loss, OfMean):
        return "d2_tweedie", make_scorer(d2_tweedie_score, power=getattr(loss.inner, "power", 1))
    scoring = scoring or "r2"
    return scoring if isinstance(scoring, str) else "score", check_scoring(estimator, scoring)


def weighs_classes(scoring: str) -> bool:
    """Whether a classifier's score of this name counts the rows of a rare class for more."""
    return not scoring.endswith(("_weighted", "_micro")) and scoring not in _EVERY_ROW_ALIKE


def _is_rebalanced(estimator: Any, y: Array, predicted: Array) -> bool:
    """By its settings; or by its held-out predictions, whatever weights or samplers did it."""
    parts = [estimator, *estimator.get_params().values()]
    if any(isinstance(x, FixedThresholdClassifier | TunedThresholdClassifierCV) for x in parts):
        return True
    settings = take_apart(estimator)[1].get_params()
    weighted = any(settings.get(name) for name in ("class_weight", "is_unbalance"))
    weighted |= settings.get("scale_pos_weight") not in (None, 1)
    classes, counts = np.unique(y, return_counts=True)
    named = np.bincount(np.searchsorted(classes, predicted), minlength=len(classes))
    rare = counts < counts.mean()
    usual = counts[rare].sum()
    return bool(weighted or named[rare].sum() > _FAVOURED * usual + 2 * usual**0.5)


@dataclass(frozen=True)
class HeldOut:
    """Rows to score on."""

    X: Any
    y: Array
    weight: Array | None
    #: The block of each row, from 0. Rows that are not independent share a block.
    blocks: Array

    @undisturbed()
    def scores(self, model: Any, scorer: Callable[..., float]) -> Array:
        """The score on all the rows, and then without each block."""
        remembered: dict[str, Array] = {}
        weight = self.weight if _takes_weights(scorer) else None

        def score(rows: Array) -> float:
            part = _safe_indexing(self.X, rows)
            more = {} if weight is None else {"sample_weight": weight[rows]}
            replay = _Replay(model, self.X, remembered, part, rows)
            return float(scorer(replay, part, self.y[rows], **more))

        scores = [score(np.arange(len(self.y)))]
        for block in np.unique(self.blocks) if self.blocks.any() else ():
            # A block may hold the last rows of a class, without which some scores are undefined.
            with suppress(ValueError), warnings.catch_warnings(action="ignore"):
                scores.append(scores[0])
                scores[-1] = np.nan_to_num(
                    score(np.flatnonzero(self.blocks != block)), nan=scores[0]
                )
        return np.array(scores)


def _takes_weights(scorer: Callable[..., float]) -> bool:
    return "sample_weight" in inspect.signature(scorer).parameters


@dataclass(frozen=True)
class _Replay:
    """A fitted model that predicts ``whole`` once, and answers from that for ``part`` of it."""

    model: Any
    whole: Any
    remembered: dict[str, Array]
    part: Any
    rows: Array

    def __getattr__(self, name: str) -> Any:
        found = getattr(self.model, name)
        if name not in _PREDICTIONS:
            return found
        method: Any = partial(self._predict, name)
        method.__name__ = name  # scikit-learn's scorers read it
        return method

    def _predict(self, name: str, X: Any) -> Any:
        if X is not self.part:
            return getattr(self.model, name)(own_copy(X))
        if name not in self.remembered:
            self.remembered[name] = ask(self.model, name, self.whole)
        return self.remembered[name][self.rows]


def blocks_of(units: Array, n_blocks: int, generator: np.random.RandomState) -> Array:
    """Deal the units, such as groups, into blocks of about as many."""
    codes = np.unique(units, return_inverse=True)[1]
    return np.asarray(generator.permutation(codes.max() + 1)[codes] % n_blocks)


def jackknife_variance(scores: Array) -> Array:
    """Of the first of ``HeldOut.scores``, along the last axis. One block gives infinity."""
    without = scores[..., 1:]
    if (size := without.shape[-1]) < 2:
        return np.full(scores.shape[:-1], np.inf)
    return np.asarray((size - 1) * without.var(-1))
