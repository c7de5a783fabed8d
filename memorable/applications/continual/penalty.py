"""What holds a network in place while it learns a new task. Both terms add to a summed loss."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from memorable.devices import Array, to_tensor
from memorable.families.net.eval_mode import evaluating
from memorable.families.net.network import Network, as_latent, own_dtype
from memorable.families.net.taps import from_matrix
from memorable.likelihoods import Likelihood
from memorable.posterior.kronecker import Kronecker
from memorable.samples import one_tensor

#: ``K`` couples the rows of one task within packs of at most this many, which bounds a step's cost.
PACK_ROWS = 100
#: This share of the mean diagonal of ``K`` is added to it, for each value of ``hold``.
RIDGE = {"latent": 0.3, "mean": 1e-3}
#: Also added for class probabilities, whose variance vanishes where they saturate.
PROBABILITY_FLOOR = 1e-5
# The outputs whose kernels are taken in one pass. Its cost is quadratic in this.
_OUTPUTS_AT_ONCE = 10


def restricted(latent: Tensor, allowed: Tensor) -> Tensor:
    """Softmax logits under which only the allowed classes have any probability."""
    return latent.masked_fill(~allowed, -1e4)


@dataclass(frozen=True)
class Held:
    """The outputs that are held: the latent, or the mean of the likelihood."""

    likelihood: Likelihood
    hold: str
    #: ``(m, C)``: the outputs that each row's task uses.
    allowed: Tensor

    def __call__(self, latent: Tensor) -> Tensor:
        """``(m, C)`` outputs; 0 where they are not allowed."""
        if self.hold == "mean":
            return self.likelihood.mean(restricted(latent, self.allowed))
        if not self.likelihood.competing:
            return latent
        # A softmax does not see the mean of its logits, so that is left free.
        level = (latent * self.allowed).sum(-1, keepdim=True) / self.allowed.sum(-1, keepdim=True)
        return (latent - level) * self.allowed

    def jacobian(self, latent: Tensor) -> Tensor:
        """The derivative in the latent, ``(m, C, C)``."""
        if self.hold == "mean":
            return self.likelihood.mean_slope(restricted(latent, self.allowed))
        basis = torch.diag_embed(torch.ones_like(latent)).transpose(0, 1)
        return self(basis).permute(1, 2, 0)  # this readout is linear


@dataclass(frozen=True)
class Pack:
    """Some rows of the memory, on the device and in the module's precision."""

    x: Tensor
    readout: Held
    #: ``(m, C)``: the outputs as they were when each row's task had been learned.
    before: Tensor
    #: ``inv(K)`` for each output, ``(C, m, m)``; 0 between rows of different tasks.
    precision: Tensor

    def distance(self, module: nn.Module) -> Tensor:
        """``d' inv(K) d``, summed over the tasks and the outputs."""
        latent = as_latent(module(self.x.clone()), self.before.shape[1])
        change = (self.readout(latent) - self.before).T[:, None, :]
        return ((change @ self.precision) * change).sum()


def pack_memory(
    posterior: Kronecker,
    network: Network,
    likelihood: Likelihood,
    hold: str,
    X: Array,
    latent: Array,
    task: Array,
    allowed: Array,
) -> list[Pack]:
    """The memory, in which each task's rows stand together, cut into packs."""
    device, dtype = network.device, own_dtype(network.module)
    packs = []
    for rows in np.array_split(np.arange(len(X)), math.ceil(len(X) / PACK_ROWS)):
        readout = Held(likelihood, hold, to_tensor(allowed[rows], device, None))
        before = to_tensor(latent[rows], device)
        kernel = _kernels(posterior, X[rows], readout.jacobian(before))
        same_task = to_tensor(task[rows, None] == task[rows], device)
        precision = torch.linalg.inv(kernel * same_task + _ridge(kernel, same_task, readout))
        x = one_tensor(network.inputs(X[rows], dtype))
        packs.append(Pack(x, readout, readout(before).to(dtype), precision.to(dtype).contiguous()))
    return packs


def _kernels(posterior: Kronecker, X: Array, jacobian: Tensor) -> Tensor:
    """``K`` of each output on its own, ``(C, m, m)``."""
    parts = []
    for start in range(0, jacobian.shape[1], _OUTPUTS_AT_ONCE):
        along = jacobian[:, start : start + _OUTPUTS_AT_ONCE]
        parts.append(posterior.cross(X, along, X, along).diagonal(dim1=1, dim2=3).permute(2, 0, 1))
    return torch.cat(parts)


def _ridge(kernel: Tensor, same_task: Tensor, readout: Held) -> Tensor:
    typical = kernel.diagonal(dim1=1, dim2=2) @ same_task / same_task.sum(0)
    ridge = RIDGE[readout.hold] * typical
    if readout.hold == "mean" and readout.likelihood.classifies:
        ridge = ridge + PROBABILITY_FLOOR
    return torch.diag_embed(torch.where(ridge > 0, ridge, 1.0))  # such an output cannot move


class FunctionTerm:
    """``tau / 2 * d' inv(K) d``. Steps take the packs in turn, and an epoch meets them all."""

    def __init__(self, packs: list[Pack], tau: float, steps_per_epoch: int) -> None:
        self._packs, self._next = packs, 0
        self._per_step = math.ceil(len(packs) / steps_per_epoch)
        self._scale = tau / 2 * len(packs) / self._per_step

    def __call__(self, module: nn.Module) -> Tensor:
        turns = range(self._next, self._next + self._per_step)
        self._next = turns.stop
        with evaluating(module):  # as when the outputs that are held were taken
            distances = [self._packs[turn % len(self._packs)].distance(module) for turn in turns]
        return self._scale * torch.stack(distances).sum()


class WeightTerm:
    """Moves the trainer's prior from 0 to the last task's weights, and stiffens it by ``anchor``.

    With the trainer's ``delta / 2 * |w|^2``, it comes to
    ``sum_j (delta + anchor * F_j) / 2 * (w_j - before_j)^2``.
    """

    def __init__(
        self, network: Network, gauss_newton: list[Tensor], anchor: float, delta: float
    ) -> None:
        dtype = own_dtype(network.module)
        self._names, self._before = network.layout.names, network.weights().to(dtype)
        self._half_stiffness = anchor / 2 * _by_parameter(network, gauss_newton).to(dtype)
        self._slope = -delta * self._before
        self._level = self._slope @ self._before / 2

    def __call__(self, module: nn.Module) -> Tensor:
        weights = torch.cat([module.get_parameter(name).flatten() for name in self._names])
        change = weights - self._before
        return torch.addcmul(self._slope, self._half_stiffness, change) @ change + self._level


def _by_parameter(network: Network, blocks: list[Tensor]) -> Tensor:
    """A diagonal, from the Jacobian's order to that of ``network.weights()``."""
    keys, parts = list(network.layout.matrices), []
    for key, block in zip(keys, blocks, strict=False):
        matrix = block.reshape(network.layout.shape(network.module, key))
        parts += from_matrix(matrix, key, transposed=key[0] in network.layout.transposed)
    return torch.cat([part.flatten() for part in [*parts, *blocks[len(keys) :]]])
