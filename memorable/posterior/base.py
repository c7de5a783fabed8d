"""What every factorisation of ``H`` answers, and the answers that follow from the others."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from memorable.devices import Array, to_tensor
from memorable.memory import chunks, require_memory
from memorable.posterior.formulas import block_diagonal, product, removal_gain
from memorable.rows import Rows


class Posterior(ABC):
    """A factored ``H``, together with the Jacobian of any row.

    Subclasses are dataclasses without closures, so that ``devices.move`` can carry them between
    devices and the codec can store them. Rows arrive on the host; results are float64 tensors on
    the posterior's device. No method changes the posterior.
    """

    @abstractmethod
    def variance(self, X: Rows) -> Tensor:
        """``J(x) inv(H) J(x)'`` as ``(m, B, B)``. Any m: working memory is one chunk's."""

    @abstractmethod
    def covariance(self, X: Rows, Z: Rows) -> Tensor:
        """``J(x) inv(H) J(z)'`` as ``(m, B, k, B)``."""

    def effects(self, X: Rows, Z: Rows, steps: Tensor, directions: Tensor | None = None) -> Tensor:
        """``J(x) inv(H) J(z)' step_z`` as ``(m, k, C)``, for ``steps`` of shape ``(k, B, T)``.

        With ``directions`` ``(m, C)``, each query's effects are projected on its direction, and
        the result is ``(m, k, 1)``. Override this where the structure of ``J`` allows better.
        """
        size = steps.shape[1]
        parts = []
        for rows in chunks(Z.shape[0], X.shape[0] * size * size):
            part = torch.einsum("mbkc,kct->mkbt", self.covariance(X, Z[rows]), steps[rows])
            parts.append(project(part.flatten(2), directions))
        return torch.cat(parts, 1)

    def summed_effects(self, X: Rows, Z: Rows, steps: Tensor, sizes: Array) -> Tensor:
        """``effects`` added up over G runs of consecutive rows of these ``sizes``: ``(m, G, C)``.

        Override this where a run can be taken as one step in the weights.
        """
        run = to_tensor(np.repeat(np.arange(len(sizes)), sizes), steps.device, None)
        parts = []
        for rows in chunks(X.shape[0], steps.numel() // 8):
            effects = self.effects(X[rows], Z, steps)
            total = effects.new_zeros(len(effects), len(sizes), effects.shape[2])
            parts.append(total.index_add_(1, run, effects))
        return torch.cat(parts)

    def mixed_effects(
        self, X: Rows, Z: Rows, steps: Tensor, mixes: Tensor, directions: Tensor | None = None
    ) -> Tensor:
        """G sums of ``effects`` over ``Z``, with the factors ``mixes`` ``(G, k)``: ``(m, G, C)``.

        This visits every pair of rows. Override it to take a sum as one step in the weights, at
        a cost that is linear in m and k.
        """
        parts = []
        for rows in chunks(X.shape[0], steps.numel() // 4):
            along = None if directions is None else directions[rows]
            parts.append((self.effects(X[rows], Z, steps, along).mT @ mixes.T).mT)
        return torch.cat(parts)

    def total_effect(self, X: Rows, Z: Rows, steps: Tensor) -> Tensor:
        """``effects`` added up over all of ``Z``: ``(m, C)``."""
        return self.mixed_effects(X, Z, steps, steps.new_ones(1, len(steps)))[:, 0]

    def joint_steps(self, Z: Rows, curvature: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        """Steps ``(k, B, T)`` whose effects add up to ``remove``'s; and its fall at ``Z``."""
        fall = self.remove(Z, Z, curvature, residual)[0]
        return residual + product(curvature, fall.reshape(residual.shape)), fall

    def steps_by_group(
        self, Z: Rows, curvature: Tensor, residual: Tensor, size: int
    ) -> tuple[Tensor, Tensor]:
        """``joint_steps`` for each run of ``size`` rows alone. It visits all pairs of ``Z``."""
        within = self.covariance_by_group(Z, size)
        gain = removal_gain(within, block_diagonal(curvature.unflatten(0, (-1, size))))
        steps = gain @ residual.reshape(*within.shape[:2], -1)
        return steps.reshape(residual.shape), (within @ steps).reshape(len(residual), -1)

    def covariance_by_group(self, Z: Rows, size: int) -> Tensor:
        """``covariance`` within each of g runs of ``size`` rows: ``(g, size B, size B)``."""
        count, pairs = Z.shape[0] // size, self.covariance(Z, Z)
        width = size * pairs.shape[1]
        return pairs.reshape(count, width, count, width).diagonal(dim1=0, dim2=2).movedim(2, 0)

    def remove(
        self, X: Rows, Z: Rows, curvature: Tensor, residual: Tensor
    ) -> tuple[Tensor, Callable[[], Tensor]]:
        """One Newton step that removes the rows ``Z`` together.

        ``curvature`` ``(k, B, B)`` is what ``H`` holds for them, and ``residual`` is
        ``(k, B, T)``; both are weighted. Returns the fall in the latent at ``X`` ``(m, C)``, and
        a function that computes the variance there afterwards ``(m, B, B)``.
        """
        k, size, _ = residual.shape
        n_queries = X.shape[0]
        if not curvature.any():  # H does not change, so effects add up
            return self.total_effect(X, Z, residual), lambda: self.variance(X)
        require_memory(
            8 * 6 * (k * size) ** 2,
            f"Removing {k:,} rows together",
            "Remove fewer rows, or refit without them.",
            residual.device,
        )
        stacked = block_diagonal(curvature)
        gain = removal_gain(self.covariance(Z, Z).reshape(stacked.shape), stacked)
        step = gain @ residual.flatten(0, 1)

        def over_queries(function: Callable[[Tensor], Tensor]) -> Tensor:
            parts = chunks(n_queries, k * size * size)
            return torch.cat([function(self.covariance(X[rows], Z).flatten(2)) for rows in parts])

        def variance() -> Tensor:
            middle = gain @ stacked
            return self.variance(X) + over_queries(lambda cross: cross @ middle @ cross.mT)

        return over_queries(lambda cross: (cross @ step).flatten(1)), variance


def project(effects: Tensor, directions: Tensor | None) -> Tensor:
    """Effects ``(m, k, C)`` along each query's direction, if there is one."""
    return effects if directions is None else effects @ directions[:, :, None]
