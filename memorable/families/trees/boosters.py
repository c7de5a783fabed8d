"""Reading a fitted booster through its public API: its leaves, its scores, and its rule."""

import json
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from sklearn.base import is_classifier
from sklearn.utils import check_array
from sklearn.utils.class_weight import compute_sample_weight

from memorable.devices import Array
from memorable.families.trees.settings import resolved
from memorable.likelihoods import Gaussian, Likelihood, Poisson, Tweedie, categorical


@dataclass(frozen=True)
class LeafRule:
    """A leaf's value is ``rate * G / (curvature_factor * H + penalty)``.

    ``G`` and ``H`` are the weighted sums of its rows' residuals and curvatures.
    """

    likelihood: Likelihood
    rate: float
    #: The usual penalty, then any other that a leaf may have had.
    penalties: tuple[float, ...] = (0.0,)
    curvature_factor: float = 1.0
    #: ``G`` is first moved this far toward 0, and the ratio is cut off at ``longest``.
    l1: float = 0.0
    longest: float = math.inf
    #: A factor on the weight of the second class, in the trees but not in the first score.
    positive_factor: float = 1.0
    #: The share of the rows that each tree saw; which rows those were is not public.
    share: float = 1.0


class Booster(ABC):
    """One library's boosted trees. A score is the sum of the leaves, before any link."""

    #: Whether the first scores of several classes sum to 0.
    centred: ClassVar[bool] = True
    #: Whether it keeps scores or targets in float32.
    single: ClassVar[bool] = False

    def __init__(self, model: Any) -> None:
        self.model = model
        self.n_classes = len(model.classes_) if is_classifier(model) else 0

    @property
    def fits_start(self) -> bool:
        """Whether the score before any tree was fitted to the rows."""
        return True

    @abstractmethod
    def rule(self, codes: Array) -> LeafRule:
        """The rule of a fit on rows of these classes."""

    @abstractmethod
    def trace(self, X: Any) -> tuple[Array | None, Array]:
        """The leaves of some rows, if they are public, and their scores after each round.

        Both are ``(rounds, m, C)``.
        """

    def start(self, X: Any, level: Array) -> Array:
        """The score ``(C,)`` before any tree, for rows whose best constant is ``level``."""
        return level * self.fits_start

    def other_starts(self) -> list[tuple[Callable[[Array], Array], bool]]:
        """Other ways than the best constant in which ``start`` may follow the mean target.

        With each comes whether that mean counts the rule's ``positive_factor``.
        """
        return []

    def class_weights(self, codes: Array) -> Array:
        """The factor that ``fit`` put on each class, given the classes of its rows."""
        given, factors = getattr(self.model, "class_weight", None), np.ones(self.n_classes or 1)
        if given is not None:
            factors[codes] = compute_sample_weight(given, self.model.classes_[codes])
        return factors

    def _likelihood(self, loss: str, power: float = 1.5) -> Likelihood:
        if self.n_classes:
            return categorical(self.n_classes)
        power = {"poisson": 1.0, "gamma": 2.0, "tweedie": power}.get(loss, 0.0)
        return Gaussian() if power == 0 else Poisson() if power == 1 else Tweedie(power)

    def _redundancy(self) -> float:
        """Friedman's factor on a softmax's curvature."""
        return self.n_classes / (self.n_classes - 1) if self.n_classes > 2 else 1.0

    def _staged(self, X: Any) -> Array:
        staged = (
            self.model.staged_decision_function if self.n_classes else self.model.staged_predict
        )
        return np.array([each.reshape(len(each), -1) for each in staged(X)])


class GradientBoosting(Booster):
    """scikit-learn's ``GradientBoostingClassifier`` and ``GradientBoostingRegressor``."""

    def rule(self, codes: Array) -> LeafRule:
        model = self.model
        held_out = 0 if model.n_iter_no_change is None else model.validation_fraction
        return LeafRule(
            self._likelihood(model.loss),
            model.learning_rate,
            curvature_factor=self._redundancy(),
            share=model.subsample * (1 - held_out),
        )

    def trace(self, X: Any) -> tuple[Array, Array]:
        scores = self._staged(X)
        rows = check_array(X, accept_sparse="csr")  # apply warns of a DataFrame's column names
        return _by_round(self.model.apply(rows), scores.shape[2]), scores

    @property
    def fits_start(self) -> bool:
        return self.model.init is None


class HistGradientBoosting(Booster):
    """scikit-learn's ``HistGradientBoostingClassifier`` and ``HistGradientBoostingRegressor``."""

    def rule(self, codes: Array) -> LeafRule:
        model, held_out = self.model, 0.0
        if model.do_early_stopping_ and model.validation_fraction is not None:
            held_out = model.validation_fraction
        return LeafRule(
            self._likelihood(model.loss),
            model.learning_rate,
            # Leaves of one value look like a single leaf, with the penalties of all of them.
            penalties=tuple(np.unique(model.l2_regularization * np.arange(1, 65)).tolist()),
            share=1 - (held_out if held_out < 1 else held_out / len(codes)),
        )

    def trace(self, X: Any) -> tuple[None, Array]:
        scores = self._staged(X)
        return None, np.log(scores) if self.model.loss in ("poisson", "gamma") else scores

    def class_weights(self, codes: Array) -> Array:
        given = getattr(self.model, "class_weight", None)
        if not isinstance(given, dict):
            return super().class_weights(codes)
        return np.array([given.get(code, 1.0) for code in range(self.n_classes)])  # not by label


class LightGBM(Booster):
    """``LGBMClassifier`` and ``LGBMRegressor``."""

    centred, single = False, True

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        text = model.booster_.model_to_string()
        self._params: dict[str, Any] = {
            name: float(value) if re.fullmatch(r"-?\d[\d.e+-]*", value) else value
            for name, value in resolved(model).items()
        }
        lines = (line for line in text.splitlines() if line.startswith("leaf_value="))
        self._values = [np.array(line.partition("=")[2].split(), dtype=float) for line in lines]

    def rule(self, codes: Array) -> LeafRule:
        params = self._params
        loss, l2, positive = params["objective"], params["lambda_l2"], params["scale_pos_weight"]
        factor = math.exp(params["poisson_max_delta_step"]) if loss == "poisson" else 1.0
        if params["is_unbalance"] and self.n_classes == 2:
            # It raises the rarer class. That is this, with every weight and penalty scaled alike.
            positive = np.mean(codes == 0) / np.mean(codes == 1)
        scale = min(positive, 1.0) if params["is_unbalance"] else 1.0
        share = params["bagging_fraction"] if params["bagging_freq"] else 1.0
        if params["bagging_freq"] and self.n_classes == 2:
            share = min(share, params["pos_bagging_fraction"], params["neg_bagging_fraction"])
        return LeafRule(
            self._likelihood(loss, params["tweedie_variance_power"]),
            params["learning_rate"],
            penalties=(scale * l2, scale * (l2 + params["cat_l2"])),
            curvature_factor=factor * self._redundancy(),
            l1=scale * params["lambda_l1"],
            longest=params["max_delta_step"] if params["max_delta_step"] > 0 else math.inf,
            positive_factor=positive if self.n_classes == 2 else 1.0,
            share=share,
        )

    def trace(self, X: Any) -> tuple[Array, Array]:
        leaves = self.model.predict(X, pred_leaf=True)
        return _sum_leaves(leaves, self._values, self.model.booster_.num_model_per_iteration())

    @property
    def fits_start(self) -> bool:
        return bool(self._params["boost_from_average"])


class XGBoost(Booster):
    """``XGBClassifier`` and ``XGBRegressor``."""

    single = True

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        booster = model.get_booster()
        self._config = json.loads(booster.save_config())["learner"]
        trees = json.loads(booster.save_raw("json"))["learner"]["gradient_booster"]["model"]
        self._values = [np.array(tree["split_conditions"]) for tree in trees["trees"]]
        self._width = 1 + max(trees["tree_info"])

    def rule(self, codes: Array) -> LeafRule:
        params, objective = (
            self._config["gradient_booster"]["tree_train_param"],
            self._config["objective"],
        )
        loss = objective["name"].partition(":")[2]
        extras = {
            name: float(value)
            for group in objective.values()
            if isinstance(group, dict)
            for name, value in group.items()
        }
        factor = math.exp(extras["max_delta_step"]) if loss == "poisson" else 1.0
        return LeafRule(
            self._likelihood(loss, extras.get("tweedie_variance_power", 1.5)),
            float(params["eta"]),
            penalties=(float(params["lambda"]),),
            curvature_factor=2.0 if self.n_classes > 2 else factor,
            l1=float(params["alpha"]),
            longest=float(params["max_delta_step"]) or math.inf,
            positive_factor=extras["scale_pos_weight"] if self.n_classes == 2 else 1.0,
            share=float(params["subsample"]),
        )

    def trace(self, X: Any) -> tuple[Array, Array]:
        leaves, scores = _sum_leaves(self.model.apply(X), self._values, self._width)
        return leaves, scores + self._base(X, scores)

    @property
    def fits_start(self) -> bool:
        fitted = self._config["learner_model_param"].get("boost_from_average")
        return self.model.base_score is None or fitted == "1"  # load_model sets base_score

    def start(self, X: Any, level: Array) -> Array:
        return self._base(X, _sum_leaves(self.model.apply(X), self._values, self._width)[1])

    def other_starts(self) -> list[tuple[Callable[[Array], Array], bool]]:
        if self.n_classes > 2:  # the shares in version 3.1, and a constant before that
            return [(lambda mean: mean, False), (lambda mean: 0 * mean + 0.5, False)]
        # One Newton step from 0: under scale_pos_weight, and always before version 3.
        return [(lambda mean: 4 * mean - 2, True)] * (self.n_classes == 2)

    def _base(self, X: Any, sums: Array) -> Array:
        """What the scores have beyond the leaves. Its stored form differs between versions."""
        margin = self.model.predict(X, output_margin=True).reshape(sums.shape[1:])
        return np.asarray((margin - sums[-1]).mean(0))


def _by_round(leaves: Array, width: int) -> Array:
    """Leaves ``(m, trees)`` as ``(rounds, m, C)``."""
    return leaves.astype(np.intp).reshape(len(leaves), -1, width).transpose(1, 0, 2)


def _sum_leaves(leaves: Any, values: list[Array], width: int) -> tuple[Array, Array]:
    """Leaves ``(m, trees)`` by round, and the running sums of their values."""
    leaves = _by_round(leaves, width)
    first = np.cumsum([0, *map(len, values)])[: len(leaves) * width].reshape(-1, 1, width)
    return leaves, np.concatenate(values)[leaves + first].cumsum(0)
