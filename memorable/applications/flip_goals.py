"""What a flip set is to flip: a predicted class, the side of a threshold, or a coefficient."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
from torch import Tensor

from memorable.devices import CPU, Array, to_numpy, to_tensor
from memorable.estimators.pipelines import is_sampler
from memorable.estimators.unwrap import Subject
from memorable.families.linear.trainer import LinearFit
from memorable.fit import HasEffects, HasPosterior, require
from memorable.fit.group_removal import GroupSteps
from memorable.fit.groups import Groups
from memorable.likelihoods import EachLabel
from memorable.rows import Rows
from memorable.validation import check_number, encode_labels

# The gap of a tie that has flipped, and the logit of a probability of 1.
_TINY, _SURE = 1e-300, 40.0


class Goal(ABC):
    """One or more ways to flip. Each has a gap, which is negative once it has flipped."""

    name = "prediction"
    #: The validated query; or two, if the difference of their latents is what counts.
    queries: Rows

    @abstractmethod
    def value(self, fit: HasEffects) -> Any:
        """What the user sees flip."""

    @abstractmethod
    def gaps(self, fit: HasEffects) -> tuple[Array, Array]:
        """The gap of each way ``(R,)``, and its gradient in the latent ``(R, C)``."""

    def describe(self, before: HasEffects, after: HasEffects) -> str:
        """What a refit changes, in words."""
        values = self.value(before), self.value(after)
        shown = [f"{each:.4g}" if isinstance(each, float) else repr(each) for each in values]
        return f"the {self.name} from {shown[0]} to {shown[1]}"

    def effects(self, fit: HasEffects, ways: Array, groups: Groups | None) -> Array:
        """Each way's gap with each row or group minus without it, ``(R, n)`` or ``(R, G)``.

        They only rank, so an undefined row counts as 0, and an undefined group as its rows' sum.
        """

        def on_gaps(effects: Tensor) -> Array:
            return np.asarray(ways @ to_numpy(effects[0] - effects[1:].sum(0)).T)

        by_row = np.nan_to_num(on_gaps(fit.effects(self.queries)))
        if groups is None:
            return by_row
        summed = np.stack([groups.totals(each) for each in by_row])
        if not isinstance(fit, HasPosterior):
            return summed
        parts = GroupSteps.of(fit, groups).effects(self.queries)
        whole = np.hstack([on_gaps(effects) for _, effects in parts])
        return np.where(np.isnan(whole), summed, whole)


@dataclass(frozen=True)
class OtherClass(Goal):
    """The predicted class is to become ``wanted``, or any other."""

    queries: Rows
    predicted: int
    wanted: int | None

    def value(self, fit: HasEffects) -> Any:
        return fit.predict(self.queries, "predict").tolist()[0]

    def gaps(self, fit: HasEffects) -> tuple[Array, Array]:
        log_p = to_numpy(fit.likelihood.logits(_latent(fit, self.queries)))[0]
        each = np.eye(len(log_p))
        if self.wanted is None:
            ways = each[self.predicted] - np.delete(each, self.predicted, 0)
        else:
            ways = np.delete(each, self.wanted, 0) - each[self.wanted]
            ways = ways[[np.argmax(ways @ log_p)]]
        # The model's own answer decides, since it may break ties or have a threshold of its own.
        now = _predicted(fit, self.queries)
        flipped = now != self.predicted if self.wanted is None else now == self.wanted
        gaps = (ways @ log_p).clip(*((None, -_TINY) if flipped else (0, None)))
        return gaps, ways[:, 1:] if len(log_p) == 2 else ways


@dataclass(frozen=True)
class OtherSide(Goal):
    """One output is to cross a threshold: a prediction, or the second class's probability."""

    queries: Rows
    threshold: float
    output: int
    #: 1 if the value starts above the threshold, and -1 if below.
    side: float = 1.0

    def value(self, fit: HasEffects) -> Any:
        if fit.likelihood.classifies:
            return float(fit.predict(self.queries, "predict_proba")[0, 1])
        return float(fit.predict(self.queries, "predict").ravel()[self.output])

    def gaps(self, fit: HasEffects) -> tuple[Array, Array]:
        way = self.side * np.eye(fit.data.target.shape[1])[[self.output]]
        return np.array([self.side * self._excess(fit)]), way

    def _excess(self, fit: HasEffects) -> float:
        """How far the value is above the threshold, on the scale of the latent."""
        if isinstance(fit, HasPosterior):
            value = float(_latent(fit, self.queries)[0, self.output])
        else:
            value = float(
                np.nan_to_num(_on_latent_scale(fit, self.value(fit)), posinf=_SURE, neginf=-_SURE)
            )
        return value - _on_latent_scale(fit, self.threshold)


@dataclass(frozen=True)
class CoefficientSide(OtherSide):
    """A coefficient is the latent at a unit vector minus that at the origin."""

    name = "coefficient"
    feature: int = 0

    def value(self, fit: HasEffects) -> Any:
        return float(cast(LinearFit, fit).coef[self.output, self.feature])

    def _excess(self, fit: HasEffects) -> float:
        return float(self.value(fit) - self.threshold)


def choose_goal(
    subject: Subject, query: Any, coefficient: Any, threshold: float | None, target: Any
) -> Goal:
    """The goal that the arguments of ``find_flip_set`` describe."""
    model, fit = subject.model, require(subject.fit, HasEffects)
    if isinstance(fit.likelihood, EachLabel):
        raise ValueError("A flip set needs one label for each row. Fit a model for one of them.")
    if coefficient is not None:
        feature, probes = _feature(subject, coefficient), np.zeros((2, model.n_features_in_))
        probes[0, feature] = 1
        goal: OtherSide = CoefficientSide(probes, threshold or 0, _output(fit, target), 1, feature)
    else:
        queries = subject.check(subject.one_query(query))
        if threshold is None:
            predicted = _predicted(fit, queries)
            wanted = None if target is None else int(encode_labels(target, model.classes_)[0])
            if wanted == predicted:
                raise ValueError(f"The query is predicted as {target!r} already.")
            return OtherClass(queries, predicted, wanted)
        if fit.likelihood.classifies:
            if len(model.classes_) > 2:
                raise ValueError("threshold needs two classes. With more, name a target class.")
            if "predict_proba" not in fit.methods:
                raise ValueError("threshold needs a classifier that has predict_proba.")
            check_number("threshold, a probability,", threshold, above=0, below=1)
        elif not np.isfinite(_on_latent_scale(fit, threshold)):
            check_number("threshold, a rate,", threshold, above=0)
        goal = OtherSide(queries, threshold, _output(fit, target))
    side = np.sign(goal.gaps(fit)[0][0])
    if not side:
        raise ValueError(
            f"The {goal.name} is {goal.threshold} exactly, so it has no side to leave."
        )
    return replace(goal, side=side)


def _latent(fit: HasEffects, queries: Rows) -> Tensor:
    """The latent whose plain link gives the model's predictions."""
    if not isinstance(fit, HasPosterior):
        return fit.latent(queries)
    return fit.predictive_latent(fit.latent(queries), lambda: fit.variance(queries))


def _predicted(fit: HasEffects, queries: Rows) -> int:
    return int(encode_labels(fit.predict(queries, "predict"), np.asarray(fit.data.classes))[0])


def _on_latent_scale(fit: HasEffects, mean: float) -> float:
    return float(fit.likelihood.link(to_tensor([mean], CPU)))


def _output(fit: HasEffects, target: Any) -> int:
    n_outputs = fit.data.target.shape[1]
    if n_outputs == 1:
        if target is not None:
            raise ValueError("target has nothing to choose here: the model has one output.")
        return 0
    if target is None:
        raise ValueError(f"The model has {n_outputs} outputs; choose one with target.")
    if fit.likelihood.classifies:
        return int(encode_labels(target, np.asarray(fit.data.classes))[0])
    check_number("target", target, at_least=0, below=n_outputs, integer=True)
    return int(target)


def _feature(subject: Subject, coefficient: Any) -> int:
    if not isinstance(coefficient, str):
        n_features = subject.model.n_features_in_
        check_number("coefficient", coefficient, at_least=0, below=n_features, integer=True)
        return int(coefficient)
    names = getattr(subject.model, "feature_names_in_", None)
    for step in subject.steps if names is None else []:
        if not hasattr(step, "get_feature_names_out") and not is_sampler(step):
            raise ValueError(f"{type(step).__name__} names no features; give a position instead.")
        names = names if is_sampler(step) else step.get_feature_names_out(names)
    known = [] if names is None else list(names)
    if coefficient not in known:
        raise ValueError(f"The model has no feature {coefficient!r}; its names are {known[:20]}.")
    return known.index(coefficient)
