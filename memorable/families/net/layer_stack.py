"""The forward pass of many copies of a module, each with its own weights and rows.

In an ``nn.Sequential``, Linear layers become batched products, and convolutions become grouped
convolutions with their channels last. Everything else, and any other module, runs under ``vmap``.
"""

from collections.abc import Callable, Iterator
from itertools import groupby
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.func import functional_call, vmap
from torch.nn import functional

from memorable.families.net.mlp import Affine
from memorable.families.net.network import as_latent
from memorable.families.net.stack_draws import Dropouts
from memorable.modules import State, named_state
from memorable.samples import Batch

_ELEMENTWISE = (
    *(nn.ReLU, nn.LeakyReLU, nn.ELU, nn.GELU, nn.SiLU, nn.Mish),
    *(nn.Tanh, nn.Sigmoid, nn.Softplus, nn.Identity),
)
_POOLS = (nn.MaxPool2d, nn.AvgPool2d, nn.AdaptiveAvgPool2d, nn.AdaptiveMaxPool2d)
# The axes that a layer's rule expects one model's values to have. With others it runs under vmap.
_AXES = {nn.Linear: 2, Affine: 2} | dict.fromkeys((*_POOLS, nn.Conv2d, nn.Dropout2d), 4)


class _Activations:
    """The values between two layers, in the layout that the last one left them in.

    That is ``(k, rows, ...)`` by model, ``(k, features, rows)`` as columns, or
    ``(rows, k * channels, height, width)`` as images.
    """

    def __init__(self, values: Any, dropouts: Dropouts) -> None:
        self.values, self.dropouts = values, dropouts
        self._count, self._layout = len(dropouts.keys), "by model"

    def by_model(self, *, contiguous: bool = True) -> Any:
        if self._layout == "images":
            self.values = self.values.unflatten(1, (self._count, -1)).transpose(0, 1).contiguous()
        elif self._layout == "columns":  # a user's layer may ask for a view
            self.values = self.values.mT.contiguous() if contiguous else self.values.mT
        self._layout = "by model"
        return self.values

    def as_columns(self) -> Tensor:
        if self._layout != "columns":
            self.values, self._layout = self.by_model().mT, "columns"
        columns: Tensor = self.values
        return columns

    def as_images(self) -> Tensor:
        if self._layout != "images":
            self.values = self.values.permute(1, 3, 4, 0, 2).contiguous().flatten(3)
            self.values, self._layout = self.values.permute(0, 3, 1, 2), "images"
        images: Tensor = self.values
        return images

    def times(self, mask: Tensor) -> Tensor:
        """The values times ``mask``, which is by model, in their own layout."""
        if self._layout == "images":
            mask = mask.transpose(0, 1).flatten(1, 2)
        product: Tensor = self.values * (mask.mT if self._layout == "columns" else mask)
        return product

    @property
    def shape(self) -> tuple[int, ...]:
        """What one model sees."""
        first, second, *rest = self.values.shape
        if self._layout == "images":
            return first, second // self._count, *rest
        return (*rest, second) if self._layout == "columns" else (second, *rest)


def _linear(layer: Any, own: State, x: _Activations) -> Tensor:
    # With the rows last, a narrow layer's products and its softmax are several times as fast.
    product = torch.bmm(own["weight"], x.as_columns())
    return product.add_(own["bias"][..., None]) if "bias" in own else product


def _dropout(layer: Any, own: State, x: _Activations) -> Any:
    if not layer.training or layer.p == 0:
        return x.values
    shape = x.shape if type(layer) is nn.Dropout else (*x.shape[:2], 1, 1)
    return x.times(x.dropouts.mask(x.dropouts.keys, shape, layer.p, x.values.dtype))


def _affine(layer: Any, own: State, x: _Activations) -> Tensor:
    return torch.addcmul(own["shift"][:, None], x.by_model(), own["scale"][:, None])


def _flatten(layer: Any, own: State, x: _Activations) -> Tensor:
    flat: Tensor = x.by_model().flatten(2)
    return flat


def _convolution(layer: Any, own: State, x: _Activations) -> Tensor:
    weight, bias = own["weight"], own["bias"].flatten() if "bias" in own else None
    shape = layer.stride, layer.padding, layer.dilation, layer.groups * len(weight)
    return functional.conv2d(x.as_images(), weight.flatten(0, 1), bias, *shape)


def _batch_norm(layer: Any, own: State, x: _Activations) -> Tensor:
    names = ("running_mean", "running_var", "weight", "bias")
    mean, variance, scale, shift = (own[name].flatten() if name in own else None for name in names)
    if layer.training:
        own["num_batches_tracked"].add_(1)
    settings = layer.training, layer.momentum, layer.eps
    return functional.batch_norm(x.as_images(), mean, variance, scale, shift, *settings)


_Rule: TypeAlias = Callable[[Any, State, _Activations], Any]


def _rule(layer: Any) -> _Rule | None:
    """How to run this layer on a whole stack, if it is one that is known."""
    kind = type(layer)
    if _is_altered(layer):
        return None
    if kind in _ELEMENTWISE:
        return lambda layer, own, x: layer(x.values)
    if kind in _POOLS and not getattr(layer, "return_indices", False):
        return lambda layer, own, x: layer(x.as_images())
    if kind is nn.Flatten and (layer.start_dim, layer.end_dim) == (1, -1):
        return _flatten
    if kind is nn.Conv2d and layer.padding_mode == "zeros":
        return _convolution
    if kind is nn.BatchNorm2d and layer.track_running_stats and layer.momentum is not None:
        return _batch_norm
    plain = {nn.Linear: _linear, Affine: _affine, nn.Dropout: _dropout, nn.Dropout2d: _dropout}
    return plain.get(kind)


def _is_altered(layer: nn.Module) -> bool:
    """Whether it has hooks or a ``forward`` of its own, and so must really be called."""
    attributes = vars(layer).items()
    return any(name == "forward" or ("ward_" in name and each) for name, each in attributes)


def _chain(module: nn.Module) -> Iterator[nn.Module]:
    """The layers in the order of their use."""
    plain = type(module).forward is nn.Sequential.forward and not _is_altered(module)
    if plain and isinstance(module, nn.Sequential):
        for layer in module:
            yield from _chain(layer)
    else:
        yield module


class LayerStack:
    """Runs ``module`` with stacked weights; wholly under ``vmap`` unless ``by_layer``."""

    def __init__(self, module: nn.Module, n_latent: int, *, by_layer: bool = True) -> None:
        self.module, self._n_latent = module, n_latent
        uses = [id(value) for layer in _chain(module) for value in named_state(layer).values()]
        by_layer &= len(uses) == len(set(uses))  # no weight is tied between layers
        self._pieces: list[tuple[nn.Module, _Rule | None, dict[str, str]]] = []
        chain = _chain(module) if by_layer else [module]
        names = {id(value): name for name, value in named_state(module).items()}
        for known, run in groupby(chain, lambda layer: by_layer and _rule(layer) is not None):
            for piece in run if known else [nn.Sequential(*run)]:
                own = {name: names[id(value)] for name, value in named_state(piece).items()}
                self._pieces.append((piece, _rule(piece) if known else None, own))

    def __call__(self, state: State, rows: Batch, dropouts: Dropouts) -> Tensor:
        """The latents ``(k, m, C)`` of ``rows`` ``(k, m, ...)``, which it may write to."""
        if not isinstance(rows, Tensor):  # only the module's own forward knows the keywords
            whole: Tensor = _mapped(self.module, state, rows, dropouts, self._as_latent)
            return whole
        x = _Activations(rows, dropouts)
        for piece, rule, names in self._pieces:
            own = {name: state[full] for name, full in names.items()}
            if rule is None or (type(piece) in _AXES and len(x.shape) != _AXES[type(piece)]):
                x.values = _mapped(piece, own, x.by_model(), dropouts)
            else:
                x.values = rule(piece, own, x)
        output = x.by_model(contiguous=False)
        if isinstance(output, Tensor) and output.shape[2:] == (self._n_latent,):
            return output
        latent: Tensor = vmap(self._as_latent)(output)
        return latent

    def _as_latent(self, output: Any) -> Tensor:
        return as_latent(output, self._n_latent)


def _mapped(
    piece: nn.Module,
    state: State,
    x: Any,
    dropouts: Dropouts,
    then: Callable[[Any], Tensor] | None = None,
) -> Any:
    def one(state: State, x: Any, key: Tensor) -> Any:
        dropouts.key = key
        with dropouts:
            if then is None:
                return functional_call(piece, state, (x,))
            return then(functional_call(piece, state, (), x))

    return vmap(one)(state, x, dropouts.keys)
