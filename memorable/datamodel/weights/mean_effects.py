"""Running sums of the effects that retrained models give, and how far their mean can be trusted.

Shapes: L draws of K models in all, and D opinions, which may be none. A candidate's effect on its
own output can dwarf the rest, so it is kept apart from them.
"""

from dataclasses import dataclass, replace

import numpy as np

from memorable.codec import stored
from memorable.devices import Array
from memorable.memory import chunks

# However noisy the effects, their mean is taken to hold this share of signal.
_LEAST_RELIABILITY = 0.02
#: The models whose latents a guide may see.
WATCHED = 32


def offsets(masks: Array, inclusion_prob: float) -> Array:
    """The equations ``(draws, N)`` of masks ``(draws, subsets, N)``; each has mean 0."""
    if masks.shape[1] == 2:
        return np.asarray((masks[:, 0].astype(float) - masks[:, 1]) / 2)
    return masks[:, 0] - inclusion_prob


@stored("datamodel.mean_effects")
@dataclass(frozen=True)
class MeanEffects:
    """Sums over draws, and the little that each draw needs so that it can be left out again."""

    #: ``(D, n_asked, N)``: the sum of the draws' mean effects, with 0 for own effects.
    total: Array
    #: ``(D, n_asked)``: the same sum of the models' squared effects, over all candidates.
    energy: Array
    #: ``(n_asked, N)``: the same for each candidate, at the middle damping. It may be empty.
    squares: Array
    #: ``(L,)``: the number of each draw in its stream.
    draws: Array
    #: ``(L, N)``: twice its equation, or twice its mask if it is one subset; as in ``Record``.
    doubled: Array
    #: ``(L, subsets, columns)``
    outputs: Array
    #: ``(L, D, n_asked)``: what its own effects predict for its equation.
    fed: Array
    #: ``(L, D, columns)``: each column's effect from its own candidate, or 0.
    own: Array
    #: ``(first draws, subsets, rows, C)``: the latents that the guide asked to see, if any.
    latents: Array | None = None

    @property
    def n_models(self) -> int:
        """K"""
        return int(self.outputs.shape[0] * self.outputs.shape[1])

    def after(self, earlier: "MeanEffects | None") -> "MeanEffects":
        """Both together. These sums are used up; one damping stands for all where it is alone."""
        if earlier is None:
            return self
        count = max(len(self.total), len(earlier.total))
        total = self.total if len(self.total) == count else self.total.repeat(count, 0)
        total += earlier.total
        np.add(self.squares, earlier.squares, out=self.squares)
        joined = {}
        for name in ("draws", "doubled", "outputs", "fed", "own"):
            parts = [getattr(each, name) for each in (earlier, self)]
            if name in ("fed", "own"):
                parts = [part.repeat(count // max(part.shape[1], 1), 1) for part in parts]
            joined[name] = np.concatenate(parts)
        latents = earlier.latents
        if latents is not None and self.latents is not None and len(latents) == len(earlier.draws):
            first = joined["draws"] * self.outputs.shape[1] < WATCHED
            latents = np.concatenate([latents, self.latents])[: first.sum()]
        return MeanEffects(
            total, self.energy + earlier.energy, self.squares, **joined, latents=latents
        )

    def equations(self, q: float) -> tuple[Array, Array]:
        """The draws' offsets ``(L, N)`` and outputs ``(L, columns)``, which may hold a constant."""
        if self.outputs.shape[1] == 2:
            return self.doubled / 2, (self.outputs[:, 0] - self.outputs[:, 1]) / 2
        return offsets(self.doubled[:, None] > 0, q), self.outputs[:, 0]

    def mixed(self, factor: float, weights: Array, own: Array, q: float) -> "MeanEffects":
        """These effects times ``factor``, plus ``weights`` that are the same for every draw.

        ``weights`` are used up. The ``own`` effects stand in where there are none.
        """
        count, x = len(self.draws), self.equations(q)[0].astype(np.float32)
        fed, noise = (x @ weights.T)[:, None].astype(np.float64), 0.0
        weights *= count
        if len(self.total):
            weights += factor * self.total[0]
            fed = fed + factor * self.fed
            noise = factor**2 * (self.energy - count * self.mean_energy())
        own = self.own if len(self.total) else np.tile(own, (count, 1, 1))
        both = replace(self, total=weights[None], fed=fed, own=own, squares=self.squares[:0])
        return replace(both, energy=count * both.mean_energy() + noise)

    def at(self, damping: int) -> "MeanEffects":
        """With only one of the dampings."""
        if len(self.total) <= 1:
            return self
        one = [damping]
        sums = {"total": self.total[one], "energy": self.energy[one]}
        return replace(self, **sums, fed=self.fed[:, one], own=self.own[:, one])

    def mean_energy(self) -> Array:
        """``(D, n_asked)``: each column's sum of squared mean effects."""
        found = np.einsum("dkn,dkn->dk", self.total, self.total, dtype=np.float64)
        return np.asarray(found / len(self.draws) ** 2)

    def reliability(self, n_models: float) -> Array:
        """``(D,)``: the share of a mean over so many models that more of them would leave."""
        each, count = self.energy / len(self.draws), self.n_models
        seen = each > 0
        kept = (self.mean_energy() / np.where(seen, each, 1)).sum(1) / seen.sum(1).clip(min=1)
        noise = ((1 - kept) * count / max(count - 1, 1)).clip(0, 1 - _LEAST_RELIABILITY)
        return np.asarray((1 - noise) / (1 - noise + noise / n_models))

    def predict(self, x: Array, fed_as: Array) -> Array:
        """``(D, equations, n_asked)``, each from the draws other than its own.

        ``fed_as`` is the position among the L draws of each of the equations ``x``, or -1.
        """
        sums = np.empty((len(self.total), len(x), self.total.shape[1]))
        for part in chunks(self.total.shape[1], 3 * x.shape[1]):
            sums[:, :, part] = x @ self.total[:, part].transpose(0, 2, 1)
        return self._without(sums, self.fed, fed_as)

    def predict_own(self, x: Array, fed_as: Array, own: Array) -> Array:
        """The same ``(D, equations, columns)`` for the own effects of the candidates ``own``."""
        sums = self.own.sum(0)[:, None].repeat(len(x), 1)
        return np.asarray(self._without(sums, self.own, fed_as) * x[:, own])

    def _without(self, sums: Array, shares: Array, fed_as: Array) -> Array:
        inside = fed_as >= 0
        sums[:, inside] -= shares[fed_as[inside]].transpose(1, 0, 2)
        sums /= (len(self.draws) - inside)[:, None]
        return sums
