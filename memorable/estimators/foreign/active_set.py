"""Lasso, elastic net, L1 logistic regression and LinearSVC, which are smooth on their active set.

That set is the coefficients that are not 0, and for a hinge the rows inside the margin. While it
stays as it is, one Newton step gives a row's effect: exactly, but for logistic regression.
"""

from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from scipy import linalg, sparse
from scipy.special import expit
from sklearn.linear_model import ElasticNet, Lasso, LogisticRegression
from sklearn.svm import LinearSVC
from sklearn.utils.class_weight import compute_sample_weight
from torch import Tensor

from memorable.codec import stored
from memorable.devices import CPU, Array, to_numpy, to_tensor
from memorable.estimators.foreign.cloned import CloneTrainer, ReadFit
from memorable.estimators.pipelines import take_apart, transform
from memorable.memory import chunks

# Past so many active columns, refits cost less than the Hessian.
_MOST_COLUMNS = 2048
# One more Newton step may move the latents by this share of their spread.
_SETTLED = 0.05

_OUTPUTS: "WeakKeyDictionary[ActiveSetFit, list[_Output]]" = WeakKeyDictionary()


def holds(model: Any) -> bool:
    """Whether a fitted model is one of these. ``ActiveSetFit.follows_rows`` has the last word."""
    if type(model) is LogisticRegression:
        known = len(model.classes_) == 2 and _l1_share(model) > 0
    else:
        known = type(model) in (Lasso, ElasticNet) or (
            type(model) is LinearSVC
            and model.loss == "squared_hinge"
            and model.multi_class == "ovr"
        )
    dense = known and not sparse.issparse(model.coef_)
    return dense and np.count_nonzero(np.atleast_2d(model.coef_), axis=1).max() <= _MOST_COLUMNS


def _l1_share(model: Any) -> float:
    named = {"l1": 1.0, "l2": 0.0, None: 0.0}.get(getattr(model, "penalty", "elasticnet"))
    return float(model.l1_ratio or 0) if named is None else named


class _Output:
    """One row of ``coef_``. Rows that are ``inside`` are taken out, and the others are put in."""

    def __init__(
        self, model: Any, at: int, X: Any, target: Array, weight: Array, inside: Array
    ) -> None:
        coef, share = np.atleast_2d(model.coef_)[at], _l1_share(model)
        intercept = np.broadcast_to(model.intercept_, len(np.atleast_2d(model.coef_)))[at]
        # liblinear penalises the intercept, as the coefficient of a constant column.
        liblinear = type(model) is LinearSVC or getattr(model, "solver", None) == "liblinear"
        self._columns = np.flatnonzero(coef)
        self._constant = float(model.intercept_scaling if liblinear else 1) * (
            intercept != 0 if liblinear else model.fit_intercept
        )
        held, self._centre = weight * inside, np.zeros(len(self._columns))
        self._rows = self._design(X)
        if model.fit_intercept and not liblinear:
            # A column far from 0 is all but the constant one, and a free intercept can take its
            # mean. Such a column has few zeros, so the sparse ones are left as they are.
            full = (self._rows != 0).sum(0) > len(held) / 2
            self._centre = (full * (self._rows.T @ held) / held.sum())[:-1]
            self._rows, intercept = self._design(X), intercept + coef[self._columns] @ self._centre
        beta = np.r_[coef[self._columns], intercept / (self._constant or 1)]
        latent = self._rows @ beta
        averaged = not hasattr(model, "C")  # so each row brings its share of the penalty
        if averaged:
            residual, curvature, strength = (
                target - latent,
                np.ones(len(latent)),
                model.alpha * held.sum(),
            )
        elif type(model) is LinearSVC:
            curvature, strength = 2.0 * ((2 * target - 1) * latent < 1), 1 / model.C
            residual = curvature * (2 * target - 1 - latent)
        else:
            residual, curvature, strength = (
                target - expit(latent),
                expit(latent) * expit(-latent),
                1 / model.C,
            )
        strengths = strength * np.r_[np.ones(len(self._columns)), liblinear]
        penalty = strengths * (share * np.sign(beta) + (1 - share) * beta)
        hessian = (self._rows.T @ self._rows.multiply((held * curvature)[:, None])).toarray()
        hessian += np.diag(strengths * (1 - share))
        unit = np.sqrt(np.where(np.diag(hessian) > 0, np.diag(hessian), 1))
        self._inverse = linalg.pinvh(hessian / np.outer(unit, unit)) / np.outer(unit, unit)

        step = self._rows @ (self._inverse @ (self._rows.T @ (held * residual) - penalty))
        self.settled = bool(
            np.sqrt(np.mean(step**2)) <= _SETTLED * latent.std() + 1e-9 * abs(latent).max()
        )
        self._drift = self._inverse @ penalty * averaged / held.sum()
        parts = (self._rows[each] for each in chunks(*self._rows.shape))
        variance = np.concatenate([each.multiply(each @ self._inverse).sum(1) for each in parts])
        own, bend = (
            variance * residual - self._rows @ self._drift,
            np.where(inside, 1, -1) * weight * curvature,
        )
        self._weight, self._pull = (
            weight,
            weight * (residual + bend * own / (1 - bend * variance).clip(1e-3)),
        )
        self.own_effects = variance * self._pull - weight * (self._rows @ self._drift)

    def effects(self, X: Any) -> Array:
        queries = self._design(X)
        gains = (self._rows @ (queries @ self._inverse).T).T
        return np.asarray(gains * self._pull - np.outer(queries @ self._drift, self._weight))

    def _design(self, X: Any) -> Any:
        X = sparse.csr_array(X) if sparse.issparse(X) else np.asarray(X, dtype=float)
        ones = np.ones((X.shape[0], 1))
        centre = sparse.csr_array(ones) @ sparse.csr_array(self._centre[None])
        parts = sparse.csr_array(X[:, self._columns]) - centre, self._constant * ones
        return sparse.csr_array(sparse.hstack(parts), dtype=float)


@stored("foreign.active_set_trainer")
@dataclass(frozen=True, eq=False)
class ActiveSetTrainer(CloneTrainer):
    """Each refit has an active set of its own."""

    def fit_of(self, model: Any, weight: Array, rows: Array) -> "ActiveSetFit":
        return ActiveSetFit(self, weight, model, rows)


@stored("foreign.active_set_fit")
@dataclass(frozen=True, eq=False)
class ActiveSetFit(ReadFit):
    """Its effects hold while no coefficient reaches or leaves 0, and no row crosses the margin."""

    @property
    def follows_rows(self) -> bool:
        return all(each.settled for each in self._outputs)

    def effects(self, X: Any, along: Tensor | None = None) -> Tensor:
        parts = [transform(take_apart(self.model)[0], part) for part in X.parts]
        found = np.stack(
            [np.concatenate([each.effects(x) for x in parts]) for each in self._outputs], -1
        )
        return to_tensor(found if along is None else found @ to_numpy(along)[..., None], CPU)

    def own_effects(self) -> Array:
        return np.stack([each.own_effects for each in self._outputs], -1)

    @property
    def _outputs(self) -> list[_Output]:
        if self not in _OUTPUTS:
            (X, weight), model = self.seen_rows(), take_apart(self.model)[1]
            if getattr(model, "class_weight", None) is not None:
                weight = weight * compute_sample_weight(
                    model.class_weight,
                    self.data.y,
                    indices=self.given if model.class_weight == "balanced" else None,
                )
            columns = enumerate(self.data.target.T)
            _OUTPUTS[self] = [
                _Output(model, at, X, y, weight, self.weight > 0) for at, y in columns
            ]
        return _OUTPUTS[self]
