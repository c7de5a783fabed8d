"""Random forests and extra trees, where a leaf is a weighted mean of its rows.

A row that a tree holds is taken out of its leaf. If that empties the leaf, the leaf takes the mean
of what is left under its parent. A row that a tree lacks is put into its leaf. Under a bootstrap, a
refit would draw again, so each tree shows what the row does when it is drawn, and the mean over the
trees is multiplied by the chance of that.
"""

from typing import Any

import numpy as np

from memorable.devices import Array
from memorable.families.trees.ensemble import Ensemble, Rowset, scatter
from memorable.memory import chunks, require_memory

_ROUNDING = 1e-9
# Rows that were due this many draws, and had none, were not fitted.
_UNLUCKY = 20


class Forest(Ensemble):
    """``log_floor`` is the logarithm of what a classifier's probability of 0 counts as."""

    def __init__(self, model: Any, rows: Rowset, log_floor: float | None) -> None:
        self._model, self._log_floor = model, log_floor
        trees = [each.tree_ for each in model.estimators_]
        target = rows.target if log_floor is None else np.eye(model.n_classes_)[rows.codes]
        (n, width), n_trees = target.shape, len(trees)
        require_memory(
            8 * 4 * n * n_trees * (width + 1),
            f"The effects of {n:,} rows on {n_trees:,} trees",
            "Use fewer rows or trees.",
        )
        leaves = model.apply(rows.X)
        samples, n_fitted = model.estimators_samples_, len(rows.fitted)
        counts = np.array(
            [np.bincount(rows.fitted[each[each < n_fitted]], minlength=n) for each in samples]
        )
        # Since scikit-learn 1.9 a sample weight is a chance of being drawn, and not a weight.
        unit, odds = np.ones(n), rows.weight
        first = counts[0] * self._class_factors(trees[0], rows, counts[0])
        if not (model.bootstrap and _holds(trees[0], leaves[:, 0], first, target)):
            unit, odds = odds, unit
        chance, times = np.ones(n), np.ones(n)
        if model.bootstrap:
            rate = odds * _ratio_by_class(counts.mean(0), odds * rows.inside, rows.codes)
            chance = -np.expm1(-rate)
            times = rate / np.where(rate > 0, chance, 1)

        n_drawn = 1 + max(each.max() for each in samples)
        # Under a bootstrap, rows past the last that was drawn may just have been unlucky.
        expected = (chance * (odds * unit > 0))[rows.fitted[n_drawn:]].sum() * n_trees
        counted = n_drawn <= n_fitted and expected <= _UNLUCKY * model.bootstrap

        moves, holds = np.empty((n, n_trees, width)), True
        for position, tree in enumerate(trees):
            leaf, count = leaves[:, position], counts[position]
            scale = unit * self._class_factors(tree, rows, count * unit)
            holds &= _holds(tree, leaf, count * scale, target)
            moves[:, position] = _moves(tree, leaf, count * scale, times * scale, target)
        moves *= (chance / n_trees)[:, None, None]
        self.follows_rows = holds and bool(counted)

        self._first_nodes = np.cumsum([0, *(tree.node_count for tree in trees)])
        self._values = np.concatenate([_values(tree) for tree in trees]) / n_trees
        self._moves = [self._by_node(leaves, moves[..., k]).T.tocsr() for k in range(width)]
        self._own = self._by_node(leaves) @ self._values, moves.sum(1)
        self._inside = rows.inside[:, None]

    def effects(self, X: Any, directions: Array | None = None) -> Array:
        nodes, parts = self._by_node(self._model.apply(X)), []
        for part in chunks(nodes.shape[0], 4 * self._own[1].size):
            moves = np.stack([(nodes[part] @ each).toarray() for each in self._moves], -1)
            effects = self._in_latent((nodes[part] @ self._values)[:, None], moves)
            parts.append(effects if directions is None else effects @ directions[part, :, None])
        return np.concatenate(parts)

    def total_effects(self, X: Any, directions: Array) -> Array:
        nodes, slopes = self._by_node(self._model.apply(X)), directions
        if self._log_floor is not None:  # a logarithm is not linear below a share of one vote
            slopes = np.c_[-slopes, slopes] if len(self._moves) == 2 else slopes
            slopes = slopes / (nodes @ self._values).clip(0.5 / (len(self._first_nodes) - 1))
        by_node = nodes.T @ slopes
        return np.asarray(sum(by_node[:, k] @ each for k, each in enumerate(self._moves)))

    def own_effects(self) -> Array:
        return self._in_latent(*self._own)

    def _in_latent(self, mean: Array, moves: Array) -> Array:
        """Moves ``(..., n, K)`` of the mean over the trees, as effects on the latent."""
        if self._log_floor is None:
            return moves
        floor, sign = np.exp(self._log_floor), np.where(self._inside, -1, 1)
        ratio = (mean + sign * moves).clip(floor, 1) / mean.clip(floor, 1)
        effects: Array = sign * np.log(ratio)
        return np.diff(effects) if effects.shape[-1] == 2 else effects

    def _by_node(self, leaves: Array, values: Array | None = None) -> Any:
        """A sparse ``(rows, nodes)`` matrix with these values, or 1, at each row's leaves."""
        values = np.ones(leaves.shape) if values is None else values
        return scatter(values, leaves + self._first_nodes[:-1], self._first_nodes[-1])

    def _class_factors(self, tree: Any, rows: Rowset, weight: Array) -> Array:
        """Each row's class weight in this tree. The root shows it, whichever rule chose it."""
        if getattr(self._model, "class_weight", None) is None:
            return np.ones(len(weight))
        totals = tree.weighted_n_node_samples[0] * _values(tree)[0]
        given = np.bincount(rows.codes, weight, len(totals))
        return np.asarray(
            np.divide(totals, given, np.ones_like(totals), where=given > 0)[rows.codes]
        )


def _values(tree: Any) -> Array:
    return np.asarray(tree.value.reshape(tree.node_count, -1))


def _ratio_by_class(top: Array, bottom: Array, codes: Array) -> Array:
    totals = np.bincount(codes, bottom)
    return np.asarray((np.bincount(codes, top) / np.where(totals > 0, totals, np.inf))[codes])


def _holds(tree: Any, leaf: Array, weight: Array, target: Array) -> bool:
    """Whether the tree's leaves have the weights and means of these rows."""
    total, ends = tree.weighted_n_node_samples, tree.children_left < 0
    if not np.allclose(np.bincount(leaf, weight, len(total))[ends], total[ends], _ROUNDING, 0):
        return False
    gaps = weight[:, None] * (target - _values(tree)[leaf])
    return all(
        (np.abs(np.bincount(leaf, gap, len(total))) <= _ROUNDING * size * total).all()
        for gap, size in zip(gaps.T, np.abs(target).max(0), strict=True)
    )


def _moves(tree: Any, leaf: Array, held: Array, offered: Array, target: Array) -> Array:
    """Each row's leaf with it minus without it. It weighs ``held`` there, or else ``offered``."""
    values, total = _values(tree), tree.weighted_n_node_samples[leaf]
    sibling, parents = np.arange(tree.node_count), tree.children_left >= 0
    left, right = tree.children_left[parents], tree.children_right[parents]
    sibling[left], sibling[right] = right, left
    after = np.where(held > 0, total - held, total + offered)
    emptied = after <= _ROUNDING * total
    share = np.where(held > 0, held, offered) / np.where(emptied, 1, after)
    moves = share[:, None] * (target - values[leaf])
    return np.where(emptied[:, None], values[leaf] - values[sibling[leaf]], moves)
