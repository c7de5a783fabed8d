"""Which candidates each subset holds, and the seeds that it is trained with.

Draw i reads a fixed stretch of a PCG64 stream. NumPy promises that those raw bits never change,
so a draw depends on the seed and i alone, in any release. Checkpoints rely on that.
"""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np
from scipy import sparse

from memorable.devices import Array
from memorable.fit.groups import Groups

#: Draws are handed on in blocks of one size, so that sums round the same way however they arrive.
BLOCK = 256
# Odd, so that the repeats of one draw all get different seeds.
_SEED_STRIDE = 0x9E3779B1


class Use(IntEnum):
    """The independent uses of one ``random_state``."""

    SUBSETS = 0
    VALIDATION = 1
    QUERIES = 2
    FULL_FIT = 3


def uniforms(key: tuple[int, ...], start: int, count: int) -> Array:
    """Numbers in [0, 1) at positions ``start`` onward of the stream that ``key`` names."""
    bits = np.random.PCG64(np.random.SeedSequence(key[0], spawn_key=key[1:]))
    bits.advance(int(start))
    values: Array = (bits.random_raw(count) >> np.uint64(11)).view(np.int64) * 2.0**-53
    return values


def seeds(seed: int, stream: Use, start: int, count: int) -> Array:
    """Seeds that every library accepts."""
    return (uniforms((seed, stream, 1), start, count) * 2**31).astype(np.int64)


def exposed_groups(weight: Array, codes: Array | None, candidates: Array) -> dict[int, Array]:
    """For each class with no row in the base set, its positions among the candidates.

    A regressor's rows are all one class. Rows of weight 0 do not count.
    """
    codes = np.zeros(len(weight), dtype=np.intp) if codes is None else codes
    base = weight > 0
    base[candidates] = False
    live, own = weight[candidates] > 0, codes[candidates]
    return {
        int(code): np.flatnonzero(live & (own == code))
        for code in np.setdiff1d(own[live], codes[base])
    }


@dataclass(frozen=True)
class Sampler:
    """One stream of draws."""

    seed: int
    stream: Use
    n_candidates: int
    inclusion_prob: float
    #: A pair's subsets overlap as little as they can: at one half, they are complements.
    paired: bool
    n_repeats: int
    #: Groups of candidates, of each of which a subset must hold at least one.
    groups: tuple[Array, ...] = ()
    #: Where a candidate stands for several rows, the candidate of each row.
    members: Array | None = None

    @property
    def size(self) -> int:
        """The subsets in one draw."""
        return 2 if self.paired else 1

    def masks(self, start: int, stop: int) -> Array:
        """Boolean ``(draws, size, N)``."""
        n, q = self.n_candidates, self.inclusion_prob
        u = uniforms((self.seed, self.stream, 0), start * n, (stop - start) * n).reshape(-1, n)
        masks = np.stack([u < q, u >= 1 - q] if self.paired else [u < q], axis=1)
        for number, group in enumerate(self.groups):
            for draw, side in np.argwhere(~masks[:, :, group].any(2)).tolist():
                key = (self.seed, self.stream, 2, start + draw, side, number)
                masks[draw, side, group] = self._at_least_one(uniforms(key, 0, len(group) + 1))
        return masks

    def fits(self, start: int, stop: int) -> tuple[Array, Array]:
        """The mask over rows and the seed of each model, in the order draw, subset, repeat."""
        masks = self.masks(start, stop).reshape(-1, self.n_candidates)
        masks = masks if self.members is None else masks[:, self.members]
        first = seeds(self.seed, self.stream, start, stop - start).repeat(self.size)
        every = (first[:, None] + _SEED_STRIDE * np.arange(self.n_repeats)) % 2**31
        return masks.repeat(self.n_repeats, axis=0), every.ravel()

    def _at_least_one(self, u: Array) -> Array:
        """A mask as if redrawn until it is not empty: its first row is truncated geometric."""
        q, mask = self.inclusion_prob, u[1:] < self.inclusion_prob
        odds = np.cumsum((1 - q) ** np.arange(len(mask)))
        first = np.searchsorted(odds, u[0] * odds[-1])
        mask[:first], mask[first] = False, True
        return mask


@dataclass(frozen=True)
class Units:
    """N units, each of which is in a subset or out of it as a whole."""

    #: Sorted positions of the candidate rows.
    rows: Array
    #: The group of each of those rows, unless each is a unit of its own.
    groups: Groups | None = None

    @classmethod
    def grouped(cls, rows: Array, groups: Groups) -> "Units":
        """The groups that the candidates make up, given those of all the training rows."""
        taken = groups.among(rows).sizes
        if (split := (taken > 0) & (taken < groups.sizes)).any():
            raise ValueError(
                f"candidates holds only some of the rows of {groups.name(split)}. A group goes "
                "in or out as a whole, so take all of its rows or none."
            )
        kept, codes = np.unique(groups.codes[rows], return_inverse=True)
        return cls(rows, Groups(groups.labels[kept], codes))

    def __len__(self) -> int:
        return len(self.rows if self.groups is None else self.groups)

    @property
    def members(self) -> Array:
        """The unit of each candidate row."""
        return np.arange(len(self.rows)) if self.groups is None else self.groups.codes

    def total(self, values: Array, axis: int) -> Array:
        """Sums over each unit, along an axis that has one entry for each candidate row."""
        if self.groups is None:
            return values
        n, moved = len(self.rows), np.moveaxis(values, axis, 0)
        pool: Any = sparse.csr_array((np.ones(n), (self.members, np.arange(n))), (len(self), n))
        sums: Array = pool @ moved.reshape(n, -1)
        return np.moveaxis(sums.reshape(-1, *moved.shape[1:]), 0, axis)

    def having(self, flags: Array) -> Array:
        """The units that hold a flagged training row."""
        return np.asarray(self.total(flags[self.rows], 0) > 0)
