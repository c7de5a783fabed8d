"""Covariance functions: the named ones in plain torch, and any GPyTorch kernel."""

import math
import threading
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from memorable.codec import stored
from memorable.devices import Array
from memorable.modules import duplicate

MATERN_ORDERS = {"matern12": 0.5, "matern32": 1.5, "matern52": 2.5}
KERNELS = ("rbf", *MATERN_ORDERS, "linear")

# GPyTorch evaluates a kernel by switching a process-wide setting off and on again.
_GPYTORCH_LOCK = threading.RLock()
# Exponents stop here: smaller values are denormal once multiplied, which slows products tenfold.
_LEAST_EXPONENT = -80.0
_TWO_VALUED = 6.0


@stored("gp.named_kernel")
@dataclass(frozen=True)
class NamedKernel:
    """One of ``KERNELS``."""

    name: str
    #: ``()`` or ``(d,)``
    length_scale: Tensor
    #: ``()``
    variance: Tensor

    def __call__(self, A: Tensor, B: Tensor) -> Tensor:
        """The covariance of each row of ``A`` with each row of ``B``."""
        if self.name == "linear":
            return A @ (B * (self.variance / self.length_scale**2)).T
        centre = B.mean(0)
        A, B = (A - centre) / self.length_scale, (B - centre) / self.length_scale
        if self.name == "matern12":
            return self.variance * (-_distance(A, B)).clamp(min=_LEAST_EXPONENT).exp()
        exponent = _minus_half_squares(A, B)
        if self.name == "rbf":
            return self.variance * exponent.clamp(_LEAST_EXPONENT, 0).exp()
        r = (-4 * MATERN_ORDERS[self.name] * exponent).clamp(1e-30, _LEAST_EXPONENT**2).sqrt()
        polynomial = 1 + r if self.name == "matern32" else 1 + r + r * r / 3
        return self.variance * polynomial * (-r).exp()

    def diagonal(self, A: Tensor) -> Tensor:
        """The prior variance of each row."""
        if self.name == "linear":
            return self.variance * (A / self.length_scale).square().sum(1)
        return self.variance.expand(len(A))


def _minus_half_squares(A: Tensor, B: Tensor) -> Tensor:
    return torch.addmm((A * A).sum(1, keepdim=True) / -2 - (B * B).sum(1) / 2, A, B.T)


def _distance(A: Tensor, B: Tensor) -> Tensor:
    """From differences, since a cusp at 0 would magnify the rounding of a product to 1e-8.

    The gradient does come from the product: ``cdist``'s own can hold rows x points x features.
    """
    distance = torch.cdist(A.detach(), B.detach(), compute_mode="donot_use_mm_for_euclid_dist")
    if not (A.requires_grad or B.requires_grad):
        return distance
    squares = _minus_half_squares(A, B)
    return distance + (squares.detach() - squares) * torch.where(distance > 1e-8, 1 / distance, 0.0)


@stored("gp.module_kernel")
@dataclass(frozen=True)
class ModuleKernel:
    """A private float64 copy of a GPyTorch kernel, times a variance."""

    module: Any
    #: ``()``
    variance: Tensor

    def __call__(self, A: Tensor, B: Tensor) -> Tensor:
        """The covariance of each row of ``A`` with each row of ``B``."""
        with _GPYTORCH_LOCK:
            covariance: Tensor = self.variance * _dense(self.module, A, B)
        return covariance

    def diagonal(self, A: Tensor) -> Tensor:
        """The prior variance of each row."""
        with _GPYTORCH_LOCK:
            diagonal: Tensor = self.variance * self.module(A, diag=True)
        return diagonal


def _dense(module: Any, A: Tensor, B: Tensor) -> Any:
    from gpytorch.kernels import AdditiveKernel

    if type(module) is AdditiveKernel:  # to add a linear kernel, GPyTorch would factor the others
        return sum(_dense(part, A, B) for part in module.kernels)
    return module(A, B).to_dense()


Kernel: TypeAlias = NamedKernel | ModuleKernel


def check_kernel(kernel: Any) -> None:
    """Require a name or a single GPyTorch kernel."""
    if isinstance(kernel, str) and kernel in KERNELS:
        return
    if isinstance(kernel, torch.nn.Module):
        from gpytorch.kernels import Kernel as GPyTorchKernel

        if isinstance(kernel, GPyTorchKernel):
            if kernel.batch_shape:
                raise ValueError("kernel must have no batch_shape: all classes share one kernel.")
            return
    raise ValueError(f"kernel must be one of {list(KERNELS)} or a GPyTorch kernel; got {kernel!r}.")


def private_copy(module: Any, X: Tensor) -> Any:
    """A float64 copy of a GPyTorch kernel on the device of ``X``, once it is known to fit ``X``."""
    module = duplicate(module).to(device=X.device, dtype=X.dtype)
    try:
        shape = ModuleKernel(module, X.new_ones(()))(X[:1], X[:1]).shape
    except (RuntimeError, IndexError) as error:
        raise ValueError(f"kernel cannot be evaluated on {X.shape[1]} features: {error}") from error
    if shape != (1, 1):
        raise ValueError("kernel must give one covariance for each pair of rows.")
    return module


def typical_length_scale(X: Array, weight: Array, *, centred: bool, learned: bool) -> Array:
    """One length scale per feature, under which a typical row is at distance 1 from the centre.

    A feature's unit is its standard deviation, or a quarter of its range where that is more:
    otherwise a rare category, or a pixel that is seldom on, would outweigh all the others.
    Where the scales are ``learned``, two-valued features start longer. They have no shape to
    resolve, and many of them would start the others so long that the search finds only a plane.
    """
    low, high = X.min(0), X.max(0)
    extent = high - low if centred else np.maximum(high, -low)
    varies = extent > 1e-13 * np.maximum(high, -low)
    if not varies.any():
        return np.ones(X.shape[1])
    extent = np.where(varies, extent, np.median(extent[varies]))
    share = weight / weight.sum()
    spread = np.sqrt(share @ ((X - share @ X if centred else X) / extent) ** 2)
    unit = np.maximum(spread, 0.25)
    two_valued = ((low == X) | (high == X)).all(0)
    if learned and centred and not two_valued.all():
        unit[two_valued] *= _TWO_VALUED
    length_scale: Array = extent * unit * math.hypot(*(spread / unit))
    return length_scale
