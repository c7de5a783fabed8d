"""The network that is built when none is given."""

import math
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn

from memorable.codec import stored
from memorable.devices import CPU, Array, to_tensor
from memorable.fit import Data
from memorable.likelihoods import Likelihood
from memorable.memory import chunks

# float32 keeps four digits of a spread that is this many times smaller than its mean.
_FAR_FROM_ZERO = 1e3


@stored("net.affine")
class Affine(nn.Module):
    """A fixed change of units: ``x * scale + shift``."""

    scale: Tensor
    shift: Tensor

    def __init__(self, scale: Tensor, shift: Tensor) -> None:
        super().__init__()
        self.register_buffer("scale", scale)
        self.register_buffer("shift", shift)

    def forward(self, x: Tensor) -> Tensor:
        return torch.addcmul(self.shift, x, self.scale)


@stored("net.mlp")
@dataclass(frozen=True)
class MLP:
    """A plan for linear layers with ReLUs between them, from the units of X to those of y."""

    sizes: tuple[int, ...]
    dtype: torch.dtype
    #: ``(scale, shift)`` before the first layer and after the last.
    before: tuple[Array, Array] | None = None
    after: tuple[Array, Array] | None = None

    @classmethod
    def sized(
        cls,
        data: Data,
        likelihood: Likelihood,
        hidden: tuple[int, ...],
        *,
        standardize: bool,
        full_batch: bool,
    ) -> "MLP":
        """The plan for these rows."""
        X = data.X.reshape(len(data.X), -1)
        before = _input_units(X, data.weight) if standardize else None
        after = _output_units(data, likelihood) if standardize else None
        # Without batches there is no noise to hide rounding, and little time to save.
        precise = full_batch
        if before is not None:
            precise |= np.abs(before[1]).max() > _FAR_FROM_ZERO
        if after is not None:
            precise |= np.abs(after[1] / after[0]).max() > _FAR_FROM_ZERO
        for units in (before, after):
            precise |= units is not None and np.abs(np.log10(units[0])).max() > 12
        sizes = (X.shape[1], *hidden, data.target.shape[1])
        return cls(sizes, torch.float64 if precise else torch.float32, before, after)

    def build(self, generator: torch.Generator) -> nn.Module:
        """A new network, with the distribution of weights that torch starts from."""
        layers: list[nn.Module] = [nn.Flatten(), *self._affine(self.before)]
        for n_in, n_out in pairwise(self.sizes):
            linear = nn.Linear(n_in, n_out, device="meta")  # draws nothing
            for name, shape in (("weight", (n_out, n_in)), ("bias", (n_out,))):
                unit = torch.rand(shape, generator=generator, dtype=torch.float32, device=CPU)
                setattr(linear, name, nn.Parameter((2 * unit - 1).to(self.dtype) / math.sqrt(n_in)))
            layers += [linear, nn.ReLU(inplace=True)]
        return nn.Sequential(*layers[:-1], *self._affine(self.after))

    def _affine(self, units: tuple[Array, Array] | None) -> list[nn.Module]:
        if units is None:
            return []
        return [Affine(*(to_tensor(each, CPU, self.dtype).clone() for each in units))]


def moments(values: Array, weight: Array) -> tuple[Array, Array]:
    """The weighted mean and standard deviation of each column; a constant one gets 1."""
    share, parts = weight / weight.sum(), list(chunks(*values.shape))
    mean = np.sum([share[rows] @ values[rows] for rows in parts], axis=0)
    spread = np.sqrt(np.sum([share[rows] @ (values[rows] - mean) ** 2 for rows in parts], axis=0))
    return mean, np.where(spread > 1e-12 * np.abs(mean), spread, 1.0)


def _input_units(X: Array, weight: Array) -> tuple[Array, Array] | None:
    present = X if weight.all() else X[weight > 0]
    if present.min() >= 0 and 0.5 <= present.max() <= 1:  # pixels or shares: scaled already
        return None
    mean, spread = moments(X, weight)
    # Dividing an indicator by its spread would make a rare category an outlier.
    spread[((present == 0) | (present == 1)).all(0)] = 1
    return 1 / spread, -mean / spread


def _output_units(data: Data, likelihood: Likelihood) -> tuple[Array, Array] | None:
    units = likelihood.latent_units(*moments(data.target, data.weight))
    # Under the prior, a sum over d inputs has d times the variance of one; this takes that out.
    return units and (units[0] * (1 / math.sqrt(data.X[0].size)), units[1])
