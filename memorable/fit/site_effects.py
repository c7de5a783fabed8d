"""Every candidate's effect at one retrained model, from its Jacobians and its memorable sites.

With ``L L'`` the sites' kernel plus the damping d, and ``a(x) = inv(L) k(sites, x)``,

    J(x) inv(H) J(z)' = (k(x, z) - a(x)' a(z)) / d.

The kernels do not depend on d, so several dampings share them.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from memorable.devices import Array, move, to_numpy, to_tensor
from memorable.fit.effects import Effects, output_change, own_change, step_in
from memorable.fit.fit import Fit
from memorable.fit.outputs import QueryOutput
from memorable.memory import chunks
from memorable.posterior.formulas import product, removal_gain, trace
from memorable.posterior.jacobians import Blocks, JacobianMap, merged
from memorable.posterior.sites import Folded, Sites, affordable, kernel, own_kernel
from memorable.rows import Rows

# Under this many products, a row moves in every direction of its latent and not only in one. On a
# small MLP with three classes, that changed the error of the weights by 0.001.
_EVERY_DIRECTION_WORK = 4e9
# Training leaves noise in a residual, so taking a row out magnifies that by no more than this.
# It only guards rows of leverage near 1: on that MLP, no weight needed it.
_LARGEST_GAIN = 20.0


@dataclass(frozen=True)
class View:
    """What a family knows of one retrained model."""

    jacobians: JacobianMap
    #: The training rows as training saw them, and their latents.
    rows: Rows
    latent: Tensor
    #: ``(n, K, K)`` in a ``basis`` ``(n, K, C)``, which is all C directions if it is ``None``.
    curvature: Tensor
    basis: Tensor | None
    #: For each of the ``OPINIONS``, its least share of an average row's curvature.
    shares: tuple[float, float, float]
    #: The products that one damping's solve for all the candidates may take.
    work: float
    #: As for ``Sites.choose``.
    sized: bool


def ladder(sites: Sites, delta: float, weight: Array, shares: tuple[float, ...]) -> list[float]:
    """The ``OPINIONS``: for a model at its optimum, for the usual one, and for one far from it.

    A model that stopped early has not moved along its flat directions, as if its prior were
    stronger. That strength follows the curvature of an average row, however small delta is.
    """
    noise, per_row = sites.grain / 10, sites.per_row(weight)
    floors = (delta + noise, 2 * delta + noise, 3 * (2 * delta + noise))
    values = [
        max(floor, share * per_row + noise) for floor, share in zip(floors, shares, strict=True)
    ]
    return [max(each, sites.least_damping) for each in values]


def site_effects(
    fit: Fit,
    view: View,
    delta: float,
    X: Rows,
    measure: QueryOutput,
    candidates: Array,
    dampings: tuple[int, ...],
    *,
    own: bool,
) -> Effects:
    """``HasOpinions.opinions``, for a model that looks like this under this prior precision."""
    jacobians, rows, latent, device = Folded(view.jacobians), view.rows, view.latent, fit.device
    measure = move(measure, device)
    m, n, n_latent = X.shape[0], len(candidates), latent.shape[1]
    width = n_latent if measure.name == "latent" else 1
    most = affordable(jacobians, rows, n * (width if own else 1) + m * width, view.work, device)
    sites = Sites.choose(
        jacobians, rows, view.curvature, fit.weight, most, delta, view.basis, sized=view.sized
    )
    values = ladder(sites, delta, fit.weight, view.shares)
    factors = [(values[each], sites.factor(values[each])) for each in dampings]

    cheap = view.basis is None and n * n_latent * len(sites.rows) ** 2 <= _EVERY_DIRECTION_WORK
    every_direction = cheap or n_latent == 1 or (own and width > 1)
    moving = _Candidates.of(fit, sites, candidates, latent, every_direction=every_direction)
    queries = _Queries.of(measure, fit.latent(X))
    effects = latent.new_empty((len(factors), m, n, width), dtype=torch.float32)
    own_effects, n_done = latent.new_empty((len(factors), n, width)), 0

    theirs = rows[candidates]
    for asked in merged(jacobians.blocks(X, queries.directions)):
        part = slice(n_done, n_done := n_done + len(asked[0].grads))
        solved = _whitened(factors, kernel(asked, sites.gradients))
        per_row = moving.basis.shape[1] * max(len(sites.rows), len(solved[0])) // 2
        for some in chunks(n, per_row):
            group, start = moving.take(some), some.start
            for blocks in merged(jacobians.blocks(theirs[some], group.basis)):
                at = slice(start, start := start + len(blocks[0].grads))
                each = moving.take(at)
                moves = each.moves(blocks, asked, sites, factors, solved)
                for number, (on_queries, shift) in enumerate(moves):
                    effects[number, part, at] = queries.change(part, on_queries, each.inside)
                    own_effects[number, at] = each.own_change(measure, shift)
    return Effects(to_numpy(effects), to_numpy(own_effects) if own else None)


def _whitened(factors: list[tuple[float, Tensor]], with_sites: Tensor) -> list[Tensor]:
    """``a'`` for each damping, from the kernel ``(k, M)``."""
    return [torch.linalg.solve_triangular(L, with_sites.T, upper=False).T for _, L in factors]


def _unit(vectors: Tensor) -> tuple[Tensor, Tensor]:
    """Directions and lengths. A well-fitted row's vector itself would underflow in float32."""
    tiny = torch.finfo(vectors.dtype).tiny
    largest = vectors.abs().amax(-1, keepdim=True).clamp(min=tiny)
    length = torch.linalg.vector_norm(vectors / largest, dim=-1, keepdim=True).clamp(min=1)
    return vectors / largest / length, largest * length


@dataclass(frozen=True)
class _Queries:
    """The queries, and the directions of their latents that the output needs."""

    measure: QueryOutput
    latent: Tensor
    #: ``(m, 1, C)``, or ``None`` for all C.
    directions: Tensor | None
    #: ``(m, 1, 1)``: the output's slope along that direction, if it counts as straight.
    slope: Tensor | None

    @classmethod
    def of(cls, measure: QueryOutput, latent: Tensor) -> "_Queries":
        gradient = measure.gradient(latent)
        if gradient is None or (measure.name == "loss" and not measure.likelihood.competing):
            return cls(measure, latent, None, None)
        directions, slope = _unit(gradient[:, None])
        return cls(measure, latent, directions, slope if measure.name == "margin" else None)

    def change(self, part: slice, effects: Tensor, inside: Tensor) -> Tensor:
        """The outputs' changes ``(m, k, W)``, from the latents' along the directions."""
        if self.slope is not None:
            return effects * self.slope[part]
        if self.directions is not None:
            effects = effects * self.directions[part]
        measure = replace(self.measure, target=self.measure.target[part])
        return output_change(measure, self.latent[part], effects, inside)


@dataclass(frozen=True)
class _Candidates:
    """The candidates, and the K directions in which each may move its own latent."""

    fit: Fit
    latent: Tensor
    target: Tensor
    #: The weight that a row has when it is in.
    weight: Tensor
    inside: Tensor
    #: ``(k, K, C)``
    basis: Tensor
    #: The curvature that the sites hold, ``(k, K, K)``.
    held: Tensor

    @classmethod
    def of(
        cls, fit: Fit, sites: Sites, rows: Array, latent: Tensor, *, every_direction: bool
    ) -> "_Candidates":
        device, data = fit.device, fit.data
        latent = latent[to_tensor(rows, device, None)]
        target, weight = to_tensor(data.target[rows], device), to_tensor(data.weight[rows], device)
        if every_direction:
            held = sites.held(rows)
            basis = torch.eye(held.shape[1], dtype=held.dtype, device=device).expand_as(held)
        else:
            basis = _unit(fit.likelihood.residual(latent, target)[:, None])[0]
            held = sites.held_along(rows, basis[:, 0])
        inside = to_tensor(fit.weight[rows] > 0, device, None)
        return cls(fit, latent, target, weight, inside, basis, held)

    def take(self, rows: slice) -> "_Candidates":
        tensors = self.latent, self.target, self.weight, self.inside, self.basis, self.held
        return _Candidates(self.fit, *(each[rows] for each in tensors))

    def moves(
        self,
        blocks: Blocks,
        asked: Blocks,
        sites: Sites,
        factors: list[tuple[float, Tensor]],
        solved: list[Tensor],
    ) -> list[tuple[Tensor, Tensor]]:
        """For each damping, the effects on the queries' latents, and on the rows' own ``(k, C)``.

        ``blocks`` and ``asked`` are the gradients of both, and ``solved`` is ``a'`` of the queries.
        """
        (k, size, _), m = self.basis.shape, len(asked[0].grads)
        prior, direct = own_kernel(blocks), kernel(blocks, asked).reshape(k, size, -1)
        mine, results = _whitened(factors, kernel(blocks, sites.gradients)), []
        for (damping, _), flat, theirs in zip(factors, mine, solved, strict=True):
            a = flat.reshape(k, size, -1)
            explained = a.square().sum(2, keepdim=True) if size == 1 else a @ a.mT
            variance = (prior - explained).double() / damping
            steps = self._steps(variance.clamp(min=0) if size == 1 else variance)
            along, length = _unit(steps.mT)
            along = along.to(a.dtype)
            cross = product(along, direct)[:, 0] - product(along, a)[:, 0] @ theirs.T
            effects = (cross * (length[:, 0] / damping)).reshape(k, m, -1).transpose(0, 1)
            results.append((effects, product(self.basis.mT, product(variance, steps))[..., 0]))
        return results

    def own_change(self, measure: QueryOutput, shift: Tensor) -> Tensor:
        return own_change(replace(measure, target=self.target), self.latent, shift, self.inside)

    def _steps(self, variance: Tensor) -> Tensor:
        """``(k, K, 1)``"""
        likelihood, size = self.fit.likelihood, variance.shape[1]
        pull = self.basis @ likelihood.residual(self.latent, self.target)[..., None]
        gain = removal_gain(variance, self.held)
        limit = (_LARGEST_GAIN / (trace(gain) - (size - 1))).clamp(max=1)
        out = (self.weight * limit)[:, None, None] * product(gain, pull)
        absent = self.weight * ~self.inside
        put = step_in(likelihood, self.latent, self.target, absent, self.basis, variance)
        return torch.where(self.inside[:, None, None], out, put[..., None])
