"""Reading per-row gradients off one ordinary forward and backward pass.

Calls to ``linear``, ``addmm``, ``embedding``, convolutions and normalisations are intercepted as
functions, not hooked as modules. That covers subclasses and shared weights, and other threads see
nothing.
"""

from collections import defaultdict
from collections.abc import Callable, Collection
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

#: The names of a weight matrix and, if that is trained too, of its bias.
Key: TypeAlias = tuple[str, ...]
#: For some keys, a matrix ``(I, r)``. The inputs of their calls are recorded times that.
Readers: TypeAlias = dict[Key, Tensor]

_CONVOLUTIONS = (functional.conv1d, functional.conv2d, functional.conv3d)
_ARGUMENTS: dict[Any, tuple[str, ...]] = {
    functional.linear: ("input", "weight", "bias"),
    torch.addmm: ("bias", "input", "weight"),  # GPT-2's Conv1D, whose weight is ``(I, O)``
    **dict.fromkeys(
        _CONVOLUTIONS, ("input", "weight", "bias", "stride", "padding", "dilation", "groups")
    ),
    functional.batch_norm: ("input", "running_mean", "running_var", "weight", "bias"),
    functional.layer_norm: ("input", "normalized_shape", "weight", "bias"),
    functional.group_norm: ("input", "num_groups", "weight", "bias"),
    functional.embedding: ("input", "weight", "padding_idx"),
}


class Call(NamedTuple):
    """One use of a weight matrix."""

    #: ``(m, I, T)``; or for a lookup, the tokens ``(m, T)``, with -1 for padding.
    inputs: Tensor
    #: They were added to the output. Gradients are taken here, safe from in-place activations.
    zeros: Tensor
    is_conv: bool


class Taps(TorchFunctionMode):
    """Records a forward pass over ``n_rows`` rows, for the parameters that are ``wanted``.

    A tapped call uses stand-ins for its parameters. So any gradient that still reaches one of them
    shows a use that was not recorded. With ``copy_tables=False``, a lookup is recorded as a call,
    which takes no memory for the tokens that a row lacks.
    """

    def __init__(
        self,
        module: nn.Module,
        n_rows: int,
        wanted: Collection[str],
        readers: Readers | None = None,
        *,
        copy_tables: bool = True,
    ) -> None:
        super().__init__()
        self._readers = readers or {}
        self._names = {id(p): name for name, p in module.named_parameters() if name in wanted}
        self._n_rows, self._copy_tables = n_rows, copy_tables
        self.calls: dict[Key, list[Call]] = defaultdict(list)
        #: The weights that are stored as ``(I, O)``.
        self.transposed: set[str] = set()
        #: The parameters of normalisations and embeddings, with one copy for each row.
        self.copies: dict[str, Tensor] = {}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        # Under torch.utils.checkpoint, a backward pass would run the calls again without the taps.
        with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved):
            return self._tapped(func, args, kwargs or {})

    def _tapped(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        names = _ARGUMENTS.get(func)
        if names is None or len(args) > len(names) or (func is torch.addmm and kwargs):
            return func(*args, **kwargs)
        call = {**dict(zip(names, args, strict=False)), **kwargs}
        x = call["input"]
        if id(call.get("weight")) not in self._names or x.ndim < 2:
            return func(*args, **kwargs)
        if func is functional.embedding and len(x) in (1, self._n_rows):
            return self._copied_lookup(call) if self._copy_tables else self._lookup(call)
        if func is functional.embedding or len(x) % self._n_rows:
            return func(*args, **kwargs)
        if func is torch.addmm:
            return self._matrix(func, call) if call["bias"].ndim == 1 else func(*args)
        if func is functional.linear:
            return self._matrix(func, call) if call["weight"].ndim == 2 else func(**call)
        if func in _CONVOLUTIONS:
            plain = x.ndim == call["weight"].ndim and call.get("groups", 1) == 1
            return self._matrix(func, call) if plain else func(**call)
        return self._normalization(func, call)

    def _matrix(self, func: Callable[..., Tensor], call: dict[str, Any]) -> Tensor:
        roles = [role for role in ("weight", "bias") if id(call.get(role)) in self._names]
        key = tuple(self._names[id(call[role])] for role in roles)
        call = {**call, **{role: _stand_in(call[role]) for role in roles}}
        if func is torch.addmm:
            self.transposed.add(key[0])
            output = func(*call.values())
            func, call = functional.linear, {**call, "weight": call["weight"].T}
        else:
            output = func(**call)
        is_conv, m = func in _CONVOLUTIONS, self._n_rows
        x = call["input"].detach()
        if (reader := self._readers.get(key)) is not None:
            # The layer itself, with other weights, does this without cutting out any patch.
            size, shape = call["weight"][0].numel(), call["weight"].shape[1:]
            weight, bias = reader[:size].T.reshape(-1, *shape), reader[size] if roles[1:] else None
            inputs = by_position(
                func(**{**call, "input": x, "weight": weight, "bias": bias}), m, is_conv
            )
        elif is_conv:
            inputs = _patches(x, call, m, n_ones=len(key) - 1)
        else:
            x = x.reshape(m, -1, x.shape[-1])
            inputs = torch.cat([x, x.new_ones(m, x.shape[1], len(key) - 1)], 2).mT
        return self._record(key, inputs, output, is_conv)

    def _record(self, key: Key, inputs: Tensor, output: Tensor, is_conv: bool) -> Tensor:
        zeros = output.new_zeros(()).expand(output.shape).requires_grad_()
        self.calls[key].append(Call(inputs, zeros, is_conv))
        return output + zeros

    def _lookup(self, call: dict[str, Any]) -> Tensor:
        tokens, table, padding = call["input"], call["weight"], call.get("padding_idx")
        tokens = tokens.expand(self._n_rows, *tokens.shape[1:])
        output = functional.embedding(**{**call, "input": tokens, "weight": _stand_in(table)})
        if padding is not None:
            tokens = tokens.masked_fill(tokens == padding % len(table), -1)
        return self._record((self._names[id(table)],), tokens.flatten(1).long(), output, False)

    def _own_copies(self, values: Tensor) -> Tensor:
        copies = values.detach().expand(self._n_rows, *values.shape).requires_grad_()
        return self.copies.setdefault(self._names[id(values)], copies)

    def _copied_lookup(self, call: dict[str, Any]) -> Tensor:
        tokens, table, padding = call["input"], call["weight"], call.get("padding_idx")
        rows = torch.arange(self._n_rows, device=tokens.device).reshape(
            -1, *[1] * (tokens.ndim - 1)
        )
        found = self._own_copies(table)[rows, tokens]
        if padding is None:
            return found
        return torch.where((tokens == padding % len(table))[..., None], found.detach(), found)

    def _normalization(self, func: Callable[..., Tensor], call: dict[str, Any]) -> Tensor:
        plain = func(**{**call, "weight": None, "bias": None})
        output = plain.reshape(self._n_rows, -1, *plain.shape[1:])
        for role, combine in (("weight", torch.mul), ("bias", torch.add)):
            values = call.get(role)
            if values is None:
                continue
            shape = tuple(values.shape)
            padding = (1,) * (plain.ndim - 1 - len(shape))
            shape = padding + shape if func is functional.layer_norm else shape + padding
            values = self._own_copies(values) if id(values) in self._names else values
            output = combine(output, values.reshape(-1, 1, *shape))
        return output.reshape(plain.shape)


def _stand_in(parameter: Tensor) -> Tensor:
    """It asks for a gradient, so that a checkpointed block saves what its second run will save."""
    return parameter.detach().requires_grad_()


def matrix_shape(module: nn.Module, key: Key, transposed: Collection[str]) -> tuple[int, int]:
    """``(O, I)``, with a last column for any bias."""
    weight = module.get_parameter(key[0])
    rows = weight.T if key[0] in transposed else weight
    return len(rows), rows[0].numel() + len(key) - 1


def as_matrices(parts: list[Tensor], *, transposed: bool) -> Tensor:
    """Values ``(m, *shape)`` for a weight and any bias, as ``(m, O, I)``."""
    weight = parts[0].mT if transposed else parts[0]
    return torch.cat([each.reshape(*weight.shape[:2], -1) for each in (weight, *parts[1:])], 2)


def from_matrix(matrix: Tensor, key: Key, *, transposed: bool) -> list[Tensor]:
    """The reverse for one ``(O, I)``: the flat values of the weight and of any bias."""
    weight = matrix[:, : matrix.shape[1] + 1 - len(key)]
    return [(weight.T if transposed else weight).flatten(), matrix[:, -1]][: len(key)]


def by_position(gradient: Tensor, n_rows: int, is_conv: bool) -> Tensor:
    """The gradient at a tapped call's output, as ``(m, O, T)``."""
    if not is_conv:
        return gradient.reshape(n_rows, -1, gradient.shape[-1]).mT
    width = gradient.shape[1]
    return gradient.reshape(n_rows, -1, width, gradient[0, 0].numel()).transpose(1, 2).flatten(2)


def _patches(x: Tensor, call: dict[str, Any], n_rows: int, n_ones: int) -> Tensor:
    """What the kernel sees at each position, and then any 1 for a bias: ``(m, I, T)``."""
    kernel, padding = call["weight"].shape[2:], call.get("padding", 0)
    rank = len(kernel)
    stride, dilation, sides = (
        np.broadcast_to(each, rank).tolist()
        for each in (
            call.get("stride", 1),
            call.get("dilation", 1),
            0 if isinstance(padding, str) else padding,
        )
    )
    spans = [step * (size - 1) + 1 for step, size in zip(dilation, kernel, strict=True)]
    ends = [(side, side) for side in sides]
    if padding == "same":
        ends = [((span - 1) // 2, span // 2) for span in spans]
    x = functional.pad(x, [end for pair in reversed(ends) for end in pair])
    for axis in range(rank):
        x = x.unfold(2 + axis, spans[axis], stride[axis])[..., :: dilation[axis]]
    # From (m, rows folded into one, channels, positions..., kernel...).
    positions, offsets = range(3, 3 + rank), range(3 + rank, 3 + 2 * rank)
    x = x.unflatten(0, (n_rows, -1)).permute(0, 2, *offsets, 1, *positions)
    size = call["weight"][0].numel()
    patches = x.new_empty(n_rows, size + n_ones, x[0].numel() // size)
    patches[:, size:] = 1
    patches[:, :size].view(x.shape).copy_(x)
    return patches
