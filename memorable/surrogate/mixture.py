"""The mixture of smoothers and pulls that follows a model's refits best.

An *opinion* is one smoother's gains, at one strength, times one guess at the pulls. Some training
rows serve as queries, in the subsets that lack them. The opinions are mixed to fit their outputs.

Shapes: L draws of K subsets each, n rows and C latent outputs.
"""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import linalg
from scipy.optimize import nnls
from sklearn.utils.extmath import randomized_svd, safe_sparse_dot
from threadpoolctl import threadpool_limits

from memorable.devices import CPU, Array, to_numpy, to_tensor
from memorable.fit import Data
from memorable.likelihoods import Likelihood
from memorable.surrogate.encoding import Encoder
from memorable.surrogate.pulls import Pulls
from memorable.surrogate.smoothers import Smoother, smoothers

# The rows that serve as queries, and the most outputs that the trees are fitted to.
_PROBES, _TREE_OUTPUTS = 500, 8
# The mixture is fitted on as many draws as this many values allow, and no fewer than so many.
_VALUES, _FEWEST_DRAWS = 2**25, 4
# The mixture is fitted so many times, each time in the units that the last one gave the probes.
_ROUNDS = 4


@dataclass(frozen=True)
class Surrogate:
    """Each row's effect on any query, on average over the subsets that it was made from.

    The effects have the size that makes their predictions as wide as the outputs of a typical
    query. ``scale`` gives the factor that suits one query.
    """

    encoder: Encoder
    #: For each smoother in use and each of its strengths, the mixed pulls ``(n, C)``.
    parts: dict[Smoother, dict[int, Array]]
    shape: tuple[int, int]
    #: The mean correlation of predicted with retrained outputs at the probes.
    correlation: float

    @classmethod
    def of(
        cls, X: Any, data: Data, likelihood: Likelihood, share: Array, inside: Array, latents: Array
    ) -> "Surrogate":
        """From masks ``(L, K, n)`` and the ``latents`` ``(L, K, n, C)`` at the rows ``X``.

        ``share`` is each row's chance to be in a subset.
        """
        with threadpool_limits(1, "blas"):  # NumPy and SciPy take turns, and their threads compete
            return cls._of(X, data, likelihood, share, inside, latents)

    @classmethod
    def _of(
        cls, X: Any, data: Data, likelihood: Likelihood, share: Array, inside: Array, latents: Array
    ) -> "Surrogate":
        encoder, weight = Encoder(X), data.weight / data.weight[data.weight > 0].mean()
        Z, target, held_out = encoder(X), data.target, _HeldOut(inside, latents)
        probes = _Probes(likelihood, target, share, inside, latents)
        if not probes.moved.any():
            return cls(encoder, {}, target.shape, 0.0)
        pulls = Pulls(likelihood, target, held_out.mean(), weight)
        whole = pulls(held_out.mean())
        # A subset's own outputs must not reach the residuals from which it is predicted.
        offsets = (inside - share).astype(np.float32)[: len(probes.outputs), :, None, :, None]
        mixes = np.array([x * pulls(held_out.mean(but=at)) for at, x in enumerate(offsets)])
        mixes = np.moveaxis(mixes, 3, 0)  # (n, L, K, guesses, C)
        values, rows = mixes.reshape(len(share), -1), Z[probes.rows]

        precisions = [
            share * weight,
            *([] if pulls.curvature is None else [share * weight * pulls.curvature]),
        ]
        opinions, predicted = [], []
        for smoother in smoothers(Z, _leading(latents.mean((0, 1))), share, precisions):
            for strength, carried in enumerate(smoother.carry(rows, values)):
                predicted.append(probes.along(carried.reshape(-1, *mixes.shape[1:])))
                opinions += [(smoother, strength, pull) for pull in whole]
        factors, units, correlation = probes.mix(np.concatenate(predicted))
        parts: dict[Smoother, dict[int, Any]] = defaultdict(lambda: defaultdict(float))
        for (smoother, strength, pull), factor in zip(opinions, factors, strict=True):
            if factor > 0:
                parts[smoother][strength] += (factor * units * pull).astype(np.float32)
        return cls(encoder, dict(parts), target.shape, correlation)

    def effects(self, X: Any, along: Array | None = None) -> Array:
        """``(m, n, C)`` in float32; with ``along`` ``(m, C)``, projected on that: ``(m, n, 1)``."""
        Z, (n, width) = self.encoder(X), self.shape
        total = np.zeros((Z.shape[0], n, width if along is None else 1), np.float32)
        for smoother, pulls in self.parts.items():
            for left, pull in zip(smoother.left(Z, list(pulls)), pulls.values(), strict=True):
                gains = safe_sparse_dot(left, smoother.right.T, dense_output=True)
                pull = pull if along is None else (along.astype(np.float32) @ pull.T)[..., None]
                total += gains[..., None] * pull
        return total

    def own_effects(self) -> Array:
        """Each row's effect on its own latent, ``(n, C)``."""
        total = np.zeros(self.shape)
        for smoother, pulls in self.parts.items():
            total += sum(smoother.own(at)[:, None] * pull for at, pull in pulls.items())
        return total

    def scale(self, retrained: Array, predicted: Array) -> Array:
        """The factor on each column's effects, from its outputs ``(subsets, ...)``.

        A few subsets give the spread of a column far better than they give its slope.
        """
        seen, told = (each.std(0, dtype=np.float64) for each in (retrained, predicted))
        seen = np.where(seen > 1e-12 * np.abs(retrained).max(0), seen, 0)
        ratio = np.divide(seen, told, out=np.ones_like(seen), where=told > 0)
        return np.asarray(self.correlation * ratio ** (1 - 1 / len(retrained)))


class _HeldOut:
    """The rows' mean latents over the subsets that lack them; or else over all."""

    def __init__(self, inside: Array, latents: Array) -> None:
        self._shares = np.where(inside, 1e-6, 1.0)[..., None]
        self._latents, self._count = latents, self._shares.sum((0, 1))
        self._total = sum(self._of(draw) for draw in range(len(inside)))

    def mean(self, but: int | None = None) -> Array:
        if but is None:
            return np.asarray(self._total / self._count)
        return np.asarray((self._total - self._of(but)) / (self._count - self._shares[but].sum(0)))

    def _of(self, draw: int) -> Array:
        return np.asarray((self._shares[draw] * self._latents[draw]).sum(0))


class _Probes:
    """The outputs ``(L, K, probes, W)`` that the mixture is to fit: margins, or else latents."""

    def __init__(
        self, likelihood: Likelihood, target: Array, share: Array, inside: Array, latents: Array
    ) -> None:
        order = np.random.default_rng(0).permutation(len(share))
        self.rows = order[np.argsort(share[order] == 1, kind="stable")][:_PROBES]
        count = max(_FEWEST_DRAWS, _VALUES // (4 * latents[0].size))
        outputs = latents[:count, :, self.rows].astype(np.float64)
        self._gradient = None
        if likelihood.competing:
            pair = to_tensor(outputs, CPU), to_tensor(target[self.rows], CPU)
            outputs = to_numpy(likelihood.margin(*pair))[..., None]
            self._gradient = to_numpy(likelihood.margin_gradient(*pair).mean((0, 1))).astype(
                np.float32
            )
        # A row that is in every subset has no effect of its own to hide the others'.
        self._used = (~inside[:count, :, self.rows] | (share[self.rows] == 1))[..., None]
        self.outputs = self._centred(outputs)
        self._spread = np.sqrt(np.square(self.outputs).sum((0, 1)))
        self.moved = self._spread > 1e-6 * np.abs(outputs - np.median(outputs, (0, 1, 2))).max(
            (0, 1, 2)
        )

    def along(self, carried: Array) -> Array:
        """Predicted latents ``(probes, L, K, guesses, C)`` as ``(guesses, L K, moved columns)``."""
        if self._gradient is not None:
            carried = carried @ self._gradient[:, None, None, :, None]
        found = self._centred(carried.transpose(3, 1, 2, 0, 4))[..., self.moved]
        return found.reshape(len(found), -1, found.shape[-1]).astype(np.float32)

    def mix(self, opinions: Array) -> tuple[Array, Array, float]:
        """The factor on each opinion, that on each output, and the correlation of the mixture.

        Every column counts alike, whatever its spread and that of its predictions.
        """
        spread = self._spread[self.moved]
        wanted = (self.outputs[..., self.moved].reshape(opinions.shape[1:]) / spread).ravel()
        units = np.linalg.norm(
            opinions / _norms(opinions.reshape(len(opinions), -1), 1)[:, None, None], axis=(0, 1)
        )
        for _ in range(_ROUNDS):
            scaled = (opinions / np.where(units > 0, units, 1).astype(np.float32)).reshape(
                len(opinions), -1
            )
            sizes = _norms(scaled, 1)
            scaled = scaled / sizes[:, None]
            root = linalg.cholesky(scaled @ scaled.T + 1e-3 * np.eye(len(scaled)))
            factors = nnls(root, linalg.solve_triangular(root, scaled @ wanted, trans=1))[0] / sizes
            mixed = np.tensordot(factors, opinions, 1)
            units = _norms(mixed, 0)
        output = np.nonzero(self.moved)[1]
        ratios = [(spread / units)[output == each] for each in range(self.moved.shape[1])]
        typical = np.array([np.median(each) if len(each) else 0.0 for each in ratios])
        return factors, typical, float((mixed / units).ravel() @ wanted / len(units))

    def _centred(self, values: Array) -> Array:
        values, count = values * self._used, self._used.sum((0, 1)).clip(1).astype(values.dtype)
        return np.asarray((values - values.sum((-4, -3), keepdims=True) / count) * self._used)


def _norms(values: Array, axis: int) -> Array:
    found = np.linalg.norm(values, axis=axis)
    return np.asarray(np.where(found > 0, found, 1))


def _leading(outputs: Array) -> Array:
    """Centred outputs of about unit size, or their main components if there are many."""
    outputs = outputs - outputs.mean(0, dtype=np.float64)
    outputs = outputs / (outputs.std() or 1)
    if outputs.shape[1] <= _TREE_OUTPUTS:
        return np.asarray(outputs)
    return np.asarray(outputs @ randomized_svd(outputs, _TREE_OUTPUTS, random_state=0)[2].T)
