"""A network's Jacobians in fewer and better-balanced coordinates.

A layer that acts at many positions has a few directions with very large gradients. They would
decide every inner product, though training soon settles them. So each layer's inputs and outputs
are turned to their principal axes, and each axis is divided by the fourth root of its mean square.
That is a prior whose precision follows the root of the curvature. The faintest axes are dropped.

On two CNNs, the square root and no scaling both lowered the LDS of a datamodel by about 0.02.
Keeping under a tenth of the values lowered it by 0.01.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from memorable.codec import stored
from memorable.families.net.network import Network
from memorable.families.net.randomness import NOISE, PrivateRandom
from memorable.likelihoods import Likelihood
from memorable.posterior.jacobians import JacobianMap, Layer, joined
from memorable.posterior.kronecker import signs
from memorable.rows import Rows

# See ``pulled``. It adds from 0 to 0.08 to the LDS of five CNNs, the more the better they fit.
_TEMPERATURE = 2.0
# The values that a row's gradient keeps, over all the layers that act at many positions.
_KEPT_VALUES = 8192
# The axes of a layer that acts at one position, whose gradient is never formed.
_THIN_AXES = 256
# The rows, and the positions in them, that settle the axes.
_ROWS, _POSITIONS = 256, 2048
# Added to each axis's mean square, in units of the mean over all axes. 0.05 does about as well.
_FLOOR = 0.3


def needs_whitening(network: Network) -> bool:
    """Whether any of its weight matrices acts at several positions."""
    return any(positions > 1 for positions in network.layout.matrices.values())


def pulled(likelihood: Likelihood, latent: Tensor, target: Tensor) -> Tensor:
    """The residuals with which a deep network's own rows pulled on it.

    A classifier ends surer of its rows than it was while it learned from them. So each residual
    keeps its direction, and takes the length that it has at softer logits. That helps one fit,
    but not a datamodel, whose other models show what a row does when it is left out.
    """
    residual = likelihood.residual(latent, target)
    if not likelihood.classifies or hasattr(likelihood, "smoothing"):  # these do not fade
        return residual
    softer, tiny = (
        likelihood.residual(latent / _TEMPERATURE, target),
        torch.finfo(latent.dtype).tiny,
    )
    return residual / residual.abs().amax(1, True).clamp(min=tiny) * softer.abs().amax(1, True)


@stored("net.whitened")
@dataclass(frozen=True)
class Whitened(JacobianMap):
    """Its gradients are as long on average as the network's own, so a damping means the same."""

    #: With the axes of each layer's inputs as its ``readers``.
    network: Network
    #: For each layer, the axes of its outputs ``(O, r)``; or a factor, if it is no matrix.
    lefts: list[Tensor]

    @classmethod
    def at(
        cls,
        network: Network,
        X: Rows,
        latent: Tensor,
        target: Tensor,
        likelihood: Likelihood,
    ) -> "Whitened":
        """From the gradients of these rows' margins, or else of random sums of their latents."""
        directions = signs((len(latent), 1, latent.shape[1]), latent.device)
        if likelihood.competing:
            directions = likelihood.margin_gradient(latent, target)[:, None]
        network, every = _without_norms(network), slice(None, None, -(-len(directions) // _ROWS))
        X, directions = X[every], directions[every]
        sampled = [_sampled(chunk, len(directions)) for chunk in network.factors(X, directions)]
        layers = [
            [joined(list(x)) for x in zip(*same, strict=True)]
            for same in zip(*sampled, strict=True)
        ]
        keys, rank = network.layout.matrices, _rank(network)
        lefts, readers = [], {}
        for number, (grads, inputs, energy) in enumerate(layers):
            n_values = grads.shape[1] * inputs.shape[1]
            scale = _inverse_root(energy.sum() / n_values)
            if number == len(keys):
                lefts.append(scale)
                continue
            key = list(keys)[number]
            count = rank if keys[key] > 1 else _THIN_AXES
            lefts.append(scale * _axes(grads, count))
            readers[key] = _axes(inputs, count)
        plain = cls(replace(network, readers=readers), lefts)
        after = torch.stack([_energy(x) for chunk in plain.layers(X, directions) for x in chunk])
        factor = (torch.cat([each[2] for each in layers]).sum() / after.sum()).sqrt().nan_to_num(1)
        return replace(plain, lefts=[factor * each for each in lefts])

    def layers(self, X: Rows, directions: Tensor | None = None) -> Iterator[list[Layer]]:
        for chunk in self.network.factors(X, directions):
            yield [_turned(layer, left) for layer, left in zip(chunk, self.lefts, strict=True)]


def _turned(layer: Layer, left: Tensor) -> Layer:
    if not layer.matrix:
        return replace(layer, grads=layer.grads * left)
    if not layer.shared:
        return replace(layer, grads=(layer.grads[..., 0] @ left)[..., None])
    columns = layer.block(left).grads[..., None]
    return Layer(columns, columns.new_ones(len(columns), 1, 1), matrix=False)


def _without_norms(network: Network) -> Network:
    """Scales and shifts are costly to read for each row, and add nothing beside the matrices."""
    tables = [x for x in network.layout.norms if network.module.get_parameter(x).ndim > 1]
    return replace(network, layout=replace(network.layout, norms=tuple(tables)))


def _energy(layer: Layer) -> Tensor:
    """The sum of the squares of its gradients."""
    return torch.stack([piece.squares().sum() for piece in layer.pieces()]).sum()


def _sampled(chunk: list[Layer], n_rows: int) -> list[tuple[Tensor, Tensor, Tensor]]:
    """For each layer: gradients ``(k, O)`` and inputs ``(k, I)`` at some positions, and energy."""
    found = []
    for layer in chunk:
        grads, inputs = layer.grads[:, 0].mT, layer.inputs.mT
        count = min(grads.shape[1], -(-_POSITIONS // n_rows))
        # The strongest positions matter most, and padding, which has no gradient, is left out.
        size, top = grads.square().sum(2).topk(count)
        grads, inputs = (x.take_along_dim(top[..., None], 1) for x in (grads, inputs))
        inputs = inputs * (size > 0)[..., None]
        grads = grads if layer.matrix else grads[:0]
        found.append((grads.flatten(0, 1), inputs.flatten(0, 1), _energy(layer)[None]))
    return found


def _rank(network: Network) -> int:
    """The most axes for each side of a shared layer. Convolutions are fastest in eights."""
    keys = [key for key, positions in network.layout.matrices.items() if positions > 1]
    sides, rank = [network.layout.shape(network.module, key) for key in keys], _THIN_AXES
    while rank > 1 and sum(min(a, rank) * min(b, rank) for a, b in sides) > _KEPT_VALUES:
        rank -= 8 if rank > 32 else 1
    return rank


def _axes(vectors: Tensor, count: int) -> Tensor:
    """``(width, count)``: the leading principal axes of ``(k, width)`` vectors, scaled."""
    count = min(count, *vectors.shape)
    with PrivateRandom(0, NOISE, vectors.device):
        _, lengths, axes = torch.svd_lowrank(vectors, min(count + 8, *vectors.shape))
    mean = (vectors.square().sum() / vectors.shape[1]).clamp(min=torch.finfo(axes.dtype).tiny)
    scaled: Tensor = axes[:, :count] * _inverse_root(lengths[:count].square() / mean + _FLOOR)
    return scaled


def _inverse_root(mean_square: Tensor) -> Tensor:
    return torch.where(mean_square > 0, mean_square**-0.25, 0)
