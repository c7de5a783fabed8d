"""``H`` on the memorable sites, which is solved exactly in function space.

A site is a row with one eigenvector of its weighted curvature, scaled by the root of the
eigenvalue, so ``H - delta I`` is the sum over sites of the outer products of their gradients. A
site's size is its term's trace. Large sites are all kept. The rest are drawn in proportion to size
and scaled up to stand for those left out, so ``H`` is right on average even where no site is small.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from memorable.codec import stored
from memorable.devices import Array, to_numpy, to_tensor
from memorable.memory import chunks, fits_in_memory
from memorable.posterior.gauss_newton import ExactFunctions, factor
from memorable.posterior.jacobians import (
    Block,
    Blocks,
    JacobianMap,
    Layer,
    cross,
    joined,
    merged,
    together,
)
from memorable.rows import Rows

#: Gradients that have to be formed are folded to this many columns.
FOLDED_COLUMNS = 8192
#: The sites stay within these numbers, whatever the time allows.
FEWEST_SITES, MOST_SITES = 1024, 4096
# Where memory is short there are fewer, down to this.
_FEWEST_IN_MEMORY = 256
# The values that the gradients of all the sites may hold.
_SITE_VALUES = 2**28
# A site under this share of delta hardly changes the posterior, so several may stand as one.
_FINEST = 0.25
# The noise of a draw is damped by this share of the size that a drawn site stands for.
_DAMPED_SHARE = 1 / 3


@stored("posterior.folded")
@dataclass(frozen=True)
class Folded(JacobianMap):
    """Jacobians whose unfactored columns are added up, with random signs, into a bounded number.

    Inner products are then right on average. A weight that acts at one position stays factored.
    """

    source: JacobianMap
    width: int = FOLDED_COLUMNS

    def layers(self, X: Rows, directions: Tensor | None = None) -> Iterator[list[Layer]]:
        signs = None
        for chunk in self.source.layers(X, directions):
            thin = [layer for layer in chunk if layer.matrix and not layer.shared]
            formed = [layer.block().grads for layer in chunk if layer.shared or not layer.matrix]
            if not formed:
                yield thin
                continue
            columns = joined(formed, 2)
            if columns.shape[2] > self.width:
                if signs is None:
                    drawn = np.random.default_rng(0).choice([-1.0, 1.0], columns.shape[2])
                    signs = to_tensor(drawn, columns.device, columns.dtype)
                padded = torch.nn.functional.pad(columns * signs, (0, -len(signs) % self.width))
                columns = padded.unflatten(2, (-1, self.width)).sum(2)
            ones = columns.new_ones(len(columns), 1, 1)
            yield [*thin, Layer(columns[..., None], ones, matrix=False)]


def kernel(left: Blocks, right: Blocks) -> Tensor:
    """``J J_right'`` as ``(m K, k K')``."""
    ones = [left[0].grads.new_ones(())] * len(left)
    return cross(left, [right], ones).flatten(2).flatten(0, 1)


def own_kernel(blocks: Blocks) -> Tensor:
    """``J J'`` for each row, ``(m, K, K)``."""
    return torch.stack([block.gram(block.grads.new_ones(())) for block in blocks]).sum(0)


def affordable(
    jacobians: JacobianMap, X: Rows, n_solves: int, work: float, device: torch.device
) -> int:
    """The most sites that fit in memory, and take ``n_solves`` solves in about so many products."""
    blocks = next(jacobians.blocks(X[:1]))
    width = sum(block.grads.shape[2] + block.inputs.shape[1] for block in blocks)
    in_time = np.clip(math.sqrt(work / n_solves), FEWEST_SITES, MOST_SITES)
    most = int(min(in_time, max(1, _SITE_VALUES // width)))
    size = blocks[0].grads.element_size()
    while most > _FEWEST_IN_MEMORY and not fits_in_memory(size * _values(most, width), device):
        most = most * 3 // 4
    return most


def _values(n_sites: int, width: int) -> int:
    """The kernel, its factors and the solves; and the gradients while they are joined."""
    return n_sites * (8 * n_sites + 2 * width)


@stored("posterior.sketched_sites")
@dataclass(frozen=True)
class SketchedSites(ExactFunctions):
    """The same posterior, for gradients that are short but costly, and a strong damping."""

    #: Those of the sites.
    gradients: Blocks

    def _own_gradients(self) -> Iterable[Blocks]:
        return [self.gradients]

    def cross(self, X: Rows, left: Tensor | None, Z: Rows, right: Tensor | None) -> Tensor:
        # The sites' share is taken off each query's gradient, so other rows need not meet them.
        own, parts = self.gradients, []
        for asked in merged(self.jacobians.blocks(X, left)):
            shares = torch.cholesky_solve(kernel(asked, own).T, self.lower).T
            thin = [at for at, block in enumerate(own) if block.inputs.shape[1] > 1]
            for at in set(range(len(own))) - set(thin):
                taken = shares @ own[at].dense()[:, 0]
                asked[at] = Block.of(asked[at].dense() - taken.reshape(asked[at].grads.shape))
            found = []
            for blocks in self.jacobians.blocks(Z, right):
                total = kernel(asked, blocks)
                for at in thin:
                    total -= shares @ kernel([own[at]], [blocks[at]])
                found.append(total.reshape(*asked[0].grads.shape[:2], *blocks[0].grads.shape[:2]))
            parts.append(joined(found, 2))
        return joined(parts).double() / self.precision


@dataclass(frozen=True)
class Sites:
    """M sites, with their gradients and their kernel."""

    jacobians: JacobianMap
    #: ``(M,)``: the row of each site.
    rows: Array
    #: ``(M, C)``: the eigenvector, times the root of the eigenvalue that the site stands for.
    roots: Tensor
    #: The size that each drawn site stands for; 0 if all are kept.
    grain: float
    gradients: Blocks
    #: ``(M, M)``
    gram: Tensor

    @classmethod
    def choose(
        cls,
        jacobians: JacobianMap,
        X: Rows,
        curvature: Tensor,
        weight: Array,
        most: int,
        delta: float,
        basis: Tensor | None = None,
        *,
        sized: bool = True,
    ) -> "Sites":
        """At most ``most`` sites of these rows, whose unweighted curvature is ``(n, C, C)``.

        With a ``basis`` ``(n, K, C)``, the curvature is ``(n, K, K)`` in that. Unless ``sized``,
        all rows' gradients are taken to be equally long, which saves a pass over them.
        """
        present, device = np.flatnonzero(weight), curvature.device
        present = present if len(present) else np.arange(1)
        values, vectors = torch.linalg.eigh(curvature[at := to_tensor(present, device, None)])
        vectors = vectors if basis is None else basis[at].mT @ vectors
        values = values.clamp(min=0) * to_tensor(weight[present, None], device)
        reach: Tensor | float = 1.0
        if sized:  # a row's gradients are about as long in every direction, so one pass will do
            leading = jacobians.blocks(X[present], vectors[:, None, :, -1])
            reach = torch.cat([own_kernel(blocks)[:, 0] for blocks in leading])
        sizes = to_numpy(values * reach).ravel()
        chosen, chance, grain = _draw(sizes, most, _FINEST * delta * sized)
        row, column = (to_tensor(each, device, None) for each in np.divmod(chosen, values.shape[1]))
        scale = (values[row, column] / to_tensor(chance, device)).sqrt()
        rows, roots = present[chosen // values.shape[1]], vectors[row, :, column] * scale[:, None]
        gradients = together(jacobians.blocks(X[rows], roots[:, None]))
        gram = _gram(gradients)
        if grain and not sized:
            grain *= float(gram.trace()) / sizes.sum()
        return cls(jacobians, rows, roots, grain, gradients, gram)

    def per_row(self, weight: Array) -> float:
        """The trace of the curvature, for each unit of the rows' ``weight``."""
        return float(self.gram.trace()) / max(float(weight.sum()), 1e-300)

    @property
    def least_damping(self) -> float:
        """Any less is lost in the rounding of the kernel."""
        return 10 * torch.finfo(self.gram.dtype).eps * float(self.gram.trace())

    def factor(self, damping: float) -> Tensor:
        """The Cholesky factor of the kernel plus ``damping I``."""
        return factor(self.gram.clone(), damping)

    def posterior(self, X: Rows, delta: float, *, sketched: bool) -> ExactFunctions:
        """The posterior under this prior, and the damping that the draw needs."""
        damping = max(delta + _DAMPED_SHARE * self.grain, self.least_damping)
        root = self.roots[:, None].to(self.gram.dtype)
        parts = self.jacobians, X[self.rows], root, self.factor(damping), damping
        return SketchedSites(*parts, self.gradients) if sketched else ExactFunctions(*parts)

    def held(self, rows: Array, basis: Tensor | None = None) -> Tensor:
        """The weighted curvature that the sites hold for these sorted rows, ``(k, C, C)``.

        With a ``basis`` ``(k, K, C)`` that spans each row's sites, it is ``(k, K, K)`` in that.
        """
        at, roots = self._among(rows)
        roots = roots if basis is None else (basis[at] @ roots[..., None])[..., 0]
        total = roots.new_zeros(len(rows), roots.shape[1], roots.shape[1])
        return total.index_add(0, at, roots[:, :, None] * roots[:, None, :])

    def held_along(self, rows: Array, directions: Tensor) -> Tensor:
        """The part ``(k, 1, 1)`` of ``held`` that lies along each row's unit direction ``(k, C)``.

        It is the harmonic mean of the eigenvalues, which unlike their plain mean keeps the
        leverage under 1.
        """
        at, roots = self._among(rows)
        tiny = torch.finfo(roots.dtype).tiny
        values = roots.square().sum(1).clamp(min=tiny)
        shares = (roots * directions[at]).sum(1).square() / values
        share, slack = (
            roots.new_zeros(len(rows)).index_add(0, at, x) for x in (shares, shares / values)
        )
        return (share.square() / slack.clamp(min=tiny))[:, None, None]

    def _among(self, rows: Array) -> tuple[Tensor, Tensor]:
        """The sites of these sorted rows: where each one's row is among them, and its root."""
        found, device = np.flatnonzero(np.isin(self.rows, rows)), self.roots.device
        at = np.searchsorted(rows, self.rows[found])
        return to_tensor(at, device, None), self.roots[to_tensor(found, device, None)]


def _draw(sizes: Array, most: int, finest: float) -> tuple[Array, Array, float]:
    """The sites that are kept, the chance that each had, and the size under which it is not 1."""
    order = np.argsort(-sizes, kind="stable")
    ranked = sizes[order]
    count = max(1, int((ranked > 1e-14 * ranked[0]).sum()))
    if count <= min(most, FEWEST_SITES):
        return order[:count], np.ones(count), 0.0
    # With the j largest kept whole, the rest share the other places equally.
    first = np.arange(min(most, count))
    tails = np.cumsum(ranked[::-1])[::-1][first]
    grain = max(
        float((tails / (most - first)).min()) * (count > most), min(finest, tails[0] / FEWEST_SITES)
    )
    if not grain:
        return order[:count], np.ones(count), 0.0
    chance = np.minimum(ranked / grain, 1)
    drawn = np.diff(np.floor(np.cumsum(chance) + 0.5), prepend=0) > 0  # evenly along the sizes
    return order[drawn], chance[drawn], grain * bool(drawn.sum() < count)


def _gram(blocks: Blocks) -> Tensor:
    """The kernel of these gradients, in the lower triangle only, which is half the work."""
    size = len(blocks[0].grads)
    gram = blocks[0].grads.new_zeros(size, size)
    for rows in chunks(size, size, 512):
        left, right = (
            [Block(block.grads[part], block.inputs[part]) for block in blocks]
            for part in (rows, slice(rows.stop))
        )
        gram[rows, : rows.stop] = kernel(left, right)
    return gram
