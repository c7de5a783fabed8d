"""Boosted trees: each row's effect, carried through all the rounds.

In each round a row moves its own leaf. That moves the residuals of the leaf's other rows, and so
their leaves in every later round. The first part is computed exactly, with the row's own score as
its change has left it. The second is linear, and one backward pass over the rounds sums it for all
rows at once, at a cost of rounds x rows for each query.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from scipy.special import logit, softmax

from memorable.devices import CPU, Array, to_numpy, to_tensor
from memorable.families.trees.boosters import Booster, LeafRule
from memorable.families.trees.ensemble import Ensemble, Rowset, scatter
from memorable.families.trees.leaves import Leaves, marks_of
from memorable.likelihoods import Bernoulli
from memorable.memory import chunks, require_memory
from memorable.rows import count_rows

_EPSILON = np.finfo(np.float64).eps
# A leaf that keeps less than this share of its curvature is empty, and its value is 0.
_EMPTY = 1e-9
# The libraries keep scores, residuals or their sums in float32.
_SINGLE, _SINGLE_SUM, _DOUBLE = 2e-6, 2e-4, 1e-13
# The step in a score over which the slope of the curvature is measured.
_NUDGE = 1e-5
# The backward pass keeps about this many values in hand, so that they stay in the cache.
_CACHED_VALUES, _LEAST_QUERIES = 2**16, 32


@dataclass(frozen=True)
class Round:
    """How the leaves of one round move with the scores before it. Only rows of weight count."""

    #: ``(leaves, k C)``: which of the k rows each leaf holds.
    members: Any
    #: ``(k C, leaves)``: the slope of each leaf in the log-probability or score of each member.
    slopes: Any
    #: ``(k, C, 1)``, where classes compete.
    probability: Array | None


class Boosting(Ensemble):
    """``normalized`` says that the latent of several classes is their log-probabilities."""

    def __init__(self, booster: Booster, rows: Rowset, *, normalized: bool) -> None:
        self._booster, self._normalized = booster, normalized
        self._rule = rule = booster.rule(rows.codes[rows.fitted])
        self._target = rows.target
        full = rows.weight * booster.class_weights(rows.codes[rows.fitted])[rows.codes]
        self._sign = np.where(rows.inside, -1.0, 1.0)[:, None]
        plain, full = (
            full[:, None],
            np.where(rows.codes == 1, rule.positive_factor * full, full)[:, None],
        )
        start, self._start_moves = self._start(rows, plain, full)
        self._weight, self._change = full * rows.inside[:, None], self._sign * full
        self._learned = np.flatnonzero(self._weight)

        leaves, scores = booster.trace(rows.X)
        require_memory(
            8 * 8 * scores.size,
            f"The effects of {len(full):,} rows on {len(scores):,} rounds of boosting",
            "Use fewer rows or rounds.",
        )
        rounding = 64 * _EPSILON * max(1.0 * booster.n_classes, np.abs(scores).max())
        self._leaves = Leaves(marks_of(leaves, scores), 0.5 if leaves is not None else rounding)
        numbers = self._leaves(marks_of(leaves, scores))
        self._own, self._final = self._start_moves.copy(), scores[-1]
        self._rounds: list[Round] = []
        moves, agreement = np.empty(scores.shape), np.empty(len(scores), dtype=bool)
        for stage, size in enumerate(self._leaves.sizes):
            before = scores[stage - 1] if stage else np.broadcast_to(start, scores[0].shape)
            step = (scores[stage] - before) / rule.rate
            moves[stage], agreement[stage] = self._follow(numbers[stage], size, before, step)
        self.follows_rows = bool(agreement.all()) if rule.share == 1 else None

        self._first = np.cumsum([0, *self._leaves.sizes])
        columns = (numbers + self._first[:-1, None, None]).transpose(1, 0, 2)
        self._moves = scatter(moves.transpose(1, 0, 2), columns, self._first[-1])

    def effects(self, X: Any, directions: Array | None = None) -> Array:
        leaves, scores = self._booster.trace(X)
        numbers, seeds = self._leaves(marks_of(leaves, scores)), self._latent_slope(scores[-1])
        linked = not self._rule.likelihood.classifies
        if directions is not None and not linked:
            seeds = directions[:, None] @ seeds
        result = np.empty((count_rows(X), len(self._sign), seeds.shape[1]))
        most = max(_LEAST_QUERIES, _CACHED_VALUES // (len(self._learned) * seeds.shape[2]))
        for part in chunks(len(result), self._first[-1] // 8, most):
            for output in range(seeds.shape[1]):
                moved = self._backward(numbers[:, part], seeds[part, output])
                result[part, :, output] = (self._sign * self._linked(scores[-1, part].T, moved)).T
        return result * directions[:, None] if directions is not None and linked else result

    def total_effects(self, X: Any, directions: Array) -> Array:
        leaves, scores = self._booster.trace(X)
        seeds, likelihood = (
            (directions[:, None] @ self._latent_slope(scores[-1]))[:, 0],
            self._rule.likelihood,
        )
        if not (likelihood.classifies or likelihood.quadratic):
            seeds = seeds * to_numpy(likelihood.mean_slope(to_tensor(scores[-1], CPU))[:, 0])
        moved = self._backward(self._leaves(marks_of(leaves, scores)), seeds, together=True)
        return np.asarray(self._sign * moved)[:, 0]

    def own_effects(self) -> Array:
        """This leaves out how the other rows of its leaves answer a row's change."""
        moved = self._latent_slope(self._final) @ self._own[..., None]
        return np.asarray(self._sign * self._linked(self._final, moved[..., 0]))

    def _latent_slope(self, scores: Array) -> Array:
        """The derivative ``(m, C, C)`` of a classifier's latent in the scores; else 1."""
        shift = softmax(scores, axis=1) * (self._normalized and self._rule.likelihood.competing)
        return np.asarray(np.eye(scores.shape[1]) - shift[:, None])

    def _linked(self, scores: Array, moved: Array) -> Array:
        """A move in a regressor's scores, as one in its predictions."""
        likelihood = self._rule.likelihood
        if likelihood.classifies or likelihood.quadratic:
            return moved
        before, after = (likelihood.mean(to_tensor(f, CPU)) for f in (scores, scores + moved))
        return to_numpy(after - before)

    def _start(self, rows: Rowset, plain: Array, raised: Array) -> tuple[Array, Array]:
        """The score before any tree ``(C,)``, and how each row's change moves it ``(n, C)``."""
        likelihood, booster = self._rule.likelihood, self._booster

        def best(mean: Array) -> Array:
            level = to_numpy(likelihood.link(to_tensor(mean, CPU)))
            centre = likelihood.competing and booster.centred
            return level - level.mean(-1, keepdims=True) if centre else level

        def fitted(rule: Callable[[Array], Array], full: Array) -> tuple[Array, Array]:
            weight, change = full * rows.inside[:, None], self._sign * full
            mean = (weight * rows.target).sum(0) / weight.sum()
            with np.errstate(all="ignore"):  # the only row of a class has no finite effect
                moves = rule(mean + change * (rows.target - mean) / (weight.sum() + change)) - rule(
                    mean
                )
                level, moves = (np.nan_to_num(x, posinf=0, neginf=0) for x in (rule(mean), moves))
            return level, moves

        usual = fitted(best, plain)
        others = [fitted(rule, raised if more else plain) for rule, more in booster.other_starts()]
        start = booster.start(rows.X, usual[0])
        moves = min([usual, *others], key=lambda found: np.abs(found[0] - start).max())[1]
        return start, moves * booster.fits_start

    def _derivatives(self, scores: Array, nudge: float = 0.0) -> tuple[Array, Array]:
        """Each output's residual and its own curvature. A class is taken against all the others."""
        likelihood = self._rule.likelihood
        if likelihood.competing:
            likelihood = Bernoulli()
            scores = logit(softmax(scores, axis=1).clip(1e-300, 1 - _EPSILON))
        pair = (to_tensor(each, CPU).reshape(-1, 1) for each in (scores + nudge, self._target))
        latent, target = pair
        both = likelihood.residual(latent, target), likelihood.curvature(latent, target)[..., 0]
        residual, curvature = to_numpy(torch.stack(both)).reshape(2, *scores.shape)
        return residual, curvature

    def _follow(self, leaf: Array, size: int, before: Array, step: Array) -> tuple[Array, bool]:
        """Take in a round. Return each row's move of its leaves, and whether the rows give them."""
        rule, weight, change = self._rule, self._weight, self._change
        factor = rule.curvature_factor

        def total(values: Array) -> Array:
            return np.bincount(leaf.ravel(), (weight * values).ravel(), size)

        residual, curvature = self._derivatives(before)
        pull, bend, real = total(residual), factor * total(curvature), np.zeros(size)
        real[leaf] = step
        penalty = np.full(size, rule.penalties[0] / rule.share)
        if rule.share == 1 and len(rule.penalties) > 1:
            options = np.array(rule.penalties)[:, None]
            penalty = options[np.abs(_value(rule, pull, bend + options) - real).argmin(0), 0]
        bend = bend + penalty
        # A tree with too little curvature for one leaf is 0, and stays so whatever a row does.
        live = (real != 0) | (np.bincount(leaf.ravel(), minlength=size) < len(leaf))
        value = live * _value(rule, pull, bend)
        # A row's score is rounded too, and a class's probability is rounded near 1.
        size_of_scores = np.abs(before) * (1 if self._booster.single else _DOUBLE / _SINGLE)
        slack = total(size_of_scores * curvature + rule.likelihood.classifies)
        slack = _SINGLE_SUM * total(np.abs(residual)) + _SINGLE * slack / min(1, rule.rate)
        agreement = bool((np.abs(value - real) * bend <= slack).all())

        value, bend, pull, live = value[leaf], bend[leaf], pull[leaf], live[leaf]
        bent = self._derivatives(before, _NUDGE)[1] - self._derivatives(before, -_NUDGE)[1]
        slope = -weight * (curvature + factor * value * bent / (2 * _NUDGE))
        free = (bend > 0) & (np.abs(pull) >= rule.l1 / rule.share) & (np.abs(value) < rule.longest)
        slope = np.where(free & live, rule.rate * slope / np.where(free, bend, 1), 0)

        own_residual, own_curvature = self._derivatives(before + self._own)
        pull = pull - weight * residual + (weight + change) * own_residual
        left = bend - factor * (weight * curvature - (weight + change) * own_curvature)
        move = (
            live * rule.rate * (_value(rule, pull, np.where(left > _EMPTY * bend, left, 0)) - value)
        )

        probability, own = None, self._own
        if rule.likelihood.competing:
            probability = softmax(before, axis=1)
            slope = slope / (1 - probability).clip(_EPSILON)
            own = own - (probability * own).sum(1, keepdims=True)
            probability = probability[self._learned, :, None]
        self._own = self._own + move
        members = leaf[self._learned].reshape(-1, 1)
        ones, slopes = np.ones(members.shape), slope[self._learned].reshape(-1, 1)
        self._rounds.append(
            Round(scatter(ones, members, size).T, scatter(slopes, members, size), probability)
        )
        # The backward pass adds the row's answer to its own move, which is in the move already.
        return move - slope * own, agreement

    def _backward(self, leaves: Array, seeds: Array, *, together: bool = False) -> Array:
        """The move ``(n, m)`` of ``seeds . scores`` at m queries in these leaves; or its sum."""
        m, width = 1 if together else len(seeds), seeds.shape[1]
        queries = np.arange(len(seeds))[:, None] % m
        by_row = np.zeros((len(self._learned) * width, m))  # the slope in each row's score
        by_leaf = np.empty((self._first[-1], m))
        for stage, each in reversed(list(enumerate(self._rounds))):
            here = each.members @ by_row
            np.add.at(here, (leaves[stage], queries), seeds)
            by_leaf[self._first[stage] : self._first[stage + 1]] = here
            passed = each.slopes @ here
            if each.probability is not None:
                by_class = passed.reshape(-1, width, m)
                by_class -= each.probability * by_class.sum(1, keepdims=True)
            by_row += passed
        by_start = seeds.T.reshape(width, m, -1).sum(2) + by_row.reshape(-1, width, m).sum(0)
        return np.asarray(self._moves @ by_leaf + self._start_moves @ by_start)


def _value(rule: LeafRule, pull: Array, bend: Array) -> Array:
    """A leaf's value before the learning rate; 0 for one that is empty."""
    shrunk = np.sign(pull) * (np.abs(pull) - rule.l1 / rule.share).clip(0)
    value: Array = shrunk / np.where(bend > 1e-150, bend, np.inf)
    return value.clip(-rule.longest, rule.longest)
