"""The exact Gauss-Newton posterior of a network, in weight space or in function space."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from memorable.codec import stored
from memorable.memory import chunks
from memorable.posterior import weight_space
from memorable.posterior.diagonalized import Diagonalized
from memorable.posterior.features import Features
from memorable.posterior.formulas import block_diagonal, removal_gain
from memorable.posterior.jacobians import Block, Blocks, JacobianMap, Layer, cross, dense, merged
from memorable.rows import Rows

# The smallest eigenvalue is delta; below this share of the largest, rounding swamps it.
_LEAST_RELATIVE_PRECISION = 1e-13
# The relative error from rounding past which the removal of a group counts as undefined.
_TOLERATED_ERROR = 1e-3


@stored("posterior.in_float64")
@dataclass(frozen=True)
class InFloat64(JacobianMap):
    """Jacobians in float64, even those of a network that can only compute in less."""

    source: JacobianMap

    def layers(self, X: Rows, directions: Tensor | None = None) -> Iterator[list[Layer]]:
        for chunk in self.source.layers(X, directions):
            yield [replace(x, grads=x.grads.double(), inputs=x.inputs.double()) for x in chunk]


def weight_gram(jacobians: JacobianMap, X: Rows, root: Tensor) -> Tensor:
    """``U' U``, ``(P, P)``."""
    total = root.new_zeros(())
    for blocks in merged(jacobians.blocks(X, root)):
        if _is_one_head(blocks):
            grads, inputs = blocks[0].grads, blocks[0].inputs
            total = weight_space.hessian(Features.of(inputs), grads.mT @ grads).add_(total)
            continue
        for part in _cut(blocks):
            rows = dense(part).flatten(0, 1)
            total = Features.of(rows).grams(rows.new_ones(len(rows), 1))[0].add_(total)
    return total


def function_gram(jacobians: JacobianMap, X: Rows, root: Tensor) -> Tensor:
    """``U U'``, ``(n R, n R)``."""
    parts = merged(jacobians.blocks(X, root))
    return torch.cat([_kernel(blocks, jacobians.blocks(X, root)).flatten(0, 1) for blocks in parts])


def factor(gram: Tensor, precision: float) -> Tensor:
    """The Cholesky factor of ``gram + precision I``; it overwrites the diagonal of ``gram``."""
    largest = float(gram.diagonal().max())
    gram.diagonal().add_(precision)
    lower, failed = torch.linalg.cholesky_ex(gram)
    if bool(failed) or not precision > _LEAST_RELATIVE_PRECISION * largest:
        raise ValueError(
            f"The curvature reaches {largest:.3g}, and a prior precision of {precision:.3g} is "
            "lost in rounding beside it. Scale X and y, or raise prior_precision."
        )
    result: Tensor = lower
    return result


@stored("posterior.exact_weights")
@dataclass(frozen=True)
class ExactWeights(Diagonalized):
    """``H = L L'`` over the P weights."""

    jacobians: JacobianMap
    lower: Tensor

    def coordinates(self, X: Rows, directions: Tensor | None = None) -> Iterator[Blocks]:
        for blocks in merged(self.jacobians.blocks(X, directions)):
            for part in _cut(blocks):
                yield [_whitened(dense(part), self.lower)]

    def scales(self) -> list[Tensor]:
        return [self.lower.new_ones(())]

    def cross(self, X: Rows, left: Tensor | None, Z: Rows, right: Tensor | None) -> Tensor:
        # Solving twice for each query spares the training rows, which are many more, any solve.
        parts = []
        for (half,) in merged(self.coordinates(X, left)):
            flat = half.grads.flatten(0, 1)
            solved = torch.linalg.solve_triangular(self.lower, flat, upper=False, left=False)
            others = (
                [Block.of(dense(part))]
                for blocks in self.jacobians.blocks(Z, right)
                for part in _cut(blocks)
            )
            parts.append(cross([Block.of(solved.reshape(half.grads.shape))], others, self.scales()))
        return torch.cat(parts)


@stored("posterior.exact_head")
@dataclass(frozen=True)
class ExactHead(ExactWeights):
    """``ExactWeights`` for one linear layer, whose variances need no Jacobian."""

    def variance(self, X: Rows) -> Tensor:
        if X.shape[0] < len(self.lower) // 8:  # too few rows to pay for the inverse
            return super().variance(X)
        inverse = torch.cholesky_inverse(self.lower)
        parts = [
            head.grads @ weight_space.variances(Features.of(head.inputs), inverse) @ head.grads.mT
            for (head,) in merged(self.jacobians.blocks(X))
        ]
        return torch.cat(parts)


def over_weights(jacobians: JacobianMap, X: Rows, lower: Tensor) -> ExactWeights:
    """The posterior with this factor, for a network that takes rows like ``X``."""
    is_head = _is_one_head(next(jacobians.blocks(X[:1])))
    return (ExactHead if is_head else ExactWeights)(jacobians, lower)


@stored("posterior.exact_functions")
@dataclass(frozen=True)
class ExactFunctions(Diagonalized):
    """``inv(H) = (I - U' inv(L L') U) / delta``, with ``L L' = U U' + delta I`` over the rows."""

    jacobians: JacobianMap
    X: Rows
    root: Tensor
    lower: Tensor
    precision: float

    def coordinates(self, X: Rows, directions: Tensor | None = None) -> Iterator[Blocks]:
        for blocks in merged(self.jacobians.blocks(X, directions)):
            for rows in chunks(len(blocks[0].grads), self.root[0].numel() * len(self.root) // 4):
                part = _take(blocks, rows)
                yield [*part, _whitened(_kernel(part, self._own_gradients()), self.lower)]

    def _own_gradients(self) -> Iterable[Blocks]:
        """The chunks of ``U``, which are too large to keep."""
        return self.jacobians.blocks(self.X, self.root)

    def scales(self) -> list[Tensor]:
        prior = self.lower.new_full((), 1 / self.precision)
        return [prior] * len(next(self.jacobians.blocks(self.X[:1], self.root[:1]))) + [-prior]

    def gains(self, variance: Tensor) -> Tensor:
        """``formulas.removal_gain`` for the rows of ``X``, given their variances.

        ``I - root V root'`` is a diagonal block of ``delta inv(L L')``. Read from there, it keeps
        its digits even where the network all but interpolates.
        """
        n, rank, size = self.root.shape
        inverse = torch.cholesky_inverse(self.lower).reshape(n, rank, n, rank)
        slack = self.precision * inverse.diagonal(dim1=0, dim2=2).permute(2, 0, 1)
        identity = torch.eye(size, dtype=variance.dtype, device=variance.device)
        gain: Tensor = identity + self.root.mT @ torch.linalg.solve(slack, self.root @ variance)
        return gain

    def remove(
        self, X: Rows, Z: Rows, curvature: Tensor, residual: Tensor
    ) -> tuple[Tensor, Callable[[], Tensor]]:
        fall, variance = super().remove(X, Z, curvature, residual)
        # A variance is a difference of terms this much larger, and the gain magnifies its error.
        spread = float(self.lower.square().sum(1).max()) / self.precision
        rounding = torch.finfo(fall.dtype).eps * spread
        if rounding * spread > _TOLERATED_ERROR:
            stacked = block_diagonal(curvature)
            gain = removal_gain(self.covariance(Z, Z).reshape(stacked.shape), stacked)
            if not rounding * float(gain.diagonal().max()) < _TOLERATED_ERROR:
                fall = torch.full_like(fall, torch.nan)
        return fall, variance


def _is_one_head(blocks: Blocks) -> bool:
    """Whether these are one layer with about as many outputs as there are directions."""
    _, size, width = blocks[0].grads.shape
    return len(blocks) == 1 and width <= size + 1


def _kernel(blocks: Blocks, others: Iterable[Blocks]) -> Tensor:
    """``J U'`` as ``(m, K, n R)``, from the chunks of ``U``."""
    return cross(blocks, others, [blocks[0].grads.new_ones(())] * len(blocks)).flatten(2)


def _whitened(columns: Tensor, lower: Tensor) -> Block:
    solved = torch.linalg.solve_triangular(lower, columns.flatten(0, 1).T, upper=False)
    return Block.of(solved.T.reshape(columns.shape))


def _take(blocks: Blocks, rows: slice) -> Blocks:
    return [Block(block.grads[rows], block.inputs[rows]) for block in blocks]


def _cut(blocks: Blocks) -> Iterator[Blocks]:
    """Pieces whose dense Jacobians each fit in a few chunks."""
    per_row = sum(block.grads[0].numel() * block.inputs.shape[1] for block in blocks)
    return (_take(blocks, rows) for rows in chunks(len(blocks[0].grads), per_row // 2))
