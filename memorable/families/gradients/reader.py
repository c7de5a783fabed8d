"""Each row's gradient, as the factors that its layers give it. The module is never changed."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction

from memorable.codec import stored
from memorable.devices import Array, is_out_of_memory, surviving_device, to_numpy
from memorable.families.gradients.batches import checksum, collated, lengths
from memorable.families.gradients.losses import PerRow
from memorable.families.gradients.precision import end_autocast
from memorable.families.net.eval_mode import differentiable_eval
from memorable.families.net.taps import Key, Readers, Taps, by_position, from_matrix
from memorable.memory import CHUNK_VALUES
from memorable.modules import Holding, State, named_state, recording
from memorable.samples import Samples

_MOST_ROWS = 256


class Factors(NamedTuple):
    """One use of an ``(O, I)`` matrix. A row's gradient is ``left @ right.T``."""

    #: ``(m, O, T)``; or integers ``(m, T)`` that stand for one-hot columns, with -1 for none.
    left: Tensor
    #: ``(m, I, T)``; or ``None`` for the identity, where ``left`` is the gradient itself.
    right: Tensor | None


@stored("gradients.matrix")
@dataclass(frozen=True)
class Matrix:
    """A weight and any bias, seen as one ``(O, I)`` matrix whose last column is the bias."""

    key: Key
    shape: tuple[int, int]
    #: If not, its gradients take a backward pass for each row.
    tapped: bool = True
    transposed: bool = False
    #: Whether tokens are looked up in it.
    table: bool = False

    def split(self, values: Tensor, module: nn.Module) -> State:
        """Such a matrix, in the shapes of the parameters."""
        named = zip(
            self.key, from_matrix(values, self.key, transposed=self.transposed), strict=True
        )
        return {name: each.reshape(module.get_parameter(name).shape) for name, each in named}


class Chunk(NamedTuple):
    """The gradients of one batch."""

    #: Which of the rows that were asked for.
    positions: Array
    #: The function's value for each.
    values: Tensor
    #: For each matrix, its uses.
    uses: list[list[Factors]]


def per_row(values: Any, n_rows: int, name: str) -> Tensor:
    """What a loss or a measure returned, summed over any tokens."""
    if not isinstance(values, Tensor):
        raise ValueError(f"{name} must return a tensor; got {type(values).__name__}.")
    if values.shape[:1] != (n_rows,) and not n_rows == values.numel() == 1:
        raise ValueError(
            f"{name} must return a value for each row, as (rows,) or (rows, tokens), but for "
            f"{n_rows} rows it returned shape {tuple(values.shape)}. "
            + (
                "Take no mean or sum over the batch: use reduction='none'."
                if values.numel() == 1
                else "Keep the rows along the first axis, as in losses.view(len(labels), -1)."
            )
        )
    return values.reshape(n_rows, -1).sum(1, dtype=torch.promote_types(values.dtype, torch.float32))


@stored("gradients.reader")
@dataclass(frozen=True)
class Reader:
    """A user's module in eval mode, with what was learned by trying it."""

    module: nn.Module
    device_name: str
    #: The precision of the weights that it is lent, and of the floats in a batch.
    dtype: torch.dtype
    #: The parameters that gradients are taken for.
    names: tuple[str, ...]
    matrices: tuple[Matrix, ...] = ()
    #: The ``lengths`` of a batch's rows may add up to this. With 0, each row is a batch.
    batch_length: int = 0

    @property
    def device(self) -> torch.device:
        """Where it computes, if this machine has that device."""
        return surviving_device(self.device_name)

    @property
    def precision(self) -> torch.dtype:
        """That of everything but the module's own arithmetic."""
        return torch.promote_types(self.dtype, torch.float32)

    @recording()
    def lend(self, shift: State | None = None) -> Holding:
        """The module with weights of its own, which share memory with the user's where they can."""
        state: State = {}
        for name, own in named_state(self.module).items():
            value, weight = own.detach(), isinstance(own, nn.Parameter)
            if not (own.is_floating_point() or own.is_complex()):  # counters, and quantised weights
                state[name] = own if weight else value.to(self.device, copy=True)
                continue
            # A module in half precision may keep some tensors in full precision on purpose.
            dtype = torch.promote_types(own.dtype, self.dtype)
            # A forward may write to a buffer, or to a table that has a ``max_norm``.
            layer = self.module.get_submodule(name.rpartition(".")[0])
            copy = not weight or own.is_inference() or getattr(layer, "max_norm", None) is not None
            value = value.to(self.device, dtype, copy=copy)
            if shift is not None and name in shift:
                value = value + shift[name].to(dtype)
            state[name] = nn.Parameter(value, name in self.names) if weight else value
        lent = Holding(self.module, state)
        with lent as module:
            for layer in differentiable_eval(module).modules():
                vars(layer).pop("_compiled_call_impl", None)  # compiled code cannot be tapped
                if "_orig_mod" in layer._modules:
                    vars(layer)["forward"] = layer._orig_mod
                if self.dtype is torch.float32:
                    layer.register_forward_pre_hook(end_autocast)
        return lent

    def checksum(self) -> str:
        """Of the module's weights and buffers as they are now."""
        return checksum(named_state(self.module))

    def batch(self, rows: Samples) -> Any:
        """These rows as a loss takes them."""
        return collated(rows, self.device, self.dtype)

    def batches(self, rows: Samples, most: int = _MOST_ROWS) -> list[Array]:
        """Positions, from the longest rows to the shortest."""
        sizes = lengths(rows)
        order, parts = np.argsort(-sizes, kind="stable"), []
        while len(order):
            count = np.clip(self.batch_length // sizes[order[0]], 1, most)
            parts.append(order[:count])
            order = order[count:]
        return parts

    def values(self, function: PerRow, rows: Samples, shift: State | None = None) -> Array:
        """The function at each row, with the weights moved by ``shift``."""
        found = np.empty(len(rows))
        with self.lend(shift) as module, torch.no_grad():
            for part in self.batches(rows):
                values = per_row(function(module, self.batch(rows[part])), len(part), "measure")
                found[part] = to_numpy(values)
        return found

    def gradients(
        self, function: PerRow, rows: Samples, readers: Readers | None = None, kept: int = 1
    ) -> Iterator[Chunk]:
        """Those of all these rows, in any order, for a caller that makes ``kept`` values of each.

        A batch for which memory runs out is halved.
        """
        most = np.clip(4 * CHUNK_VALUES // kept, 1, _MOST_ROWS)
        lent, waiting = self.lend(), self.batches(rows, most)[::-1]
        while waiting:
            part = waiting.pop()
            try:
                with recording(), lent as module:
                    values, uses = self.read(module, function, rows[part], readers)
            except (MemoryError, RuntimeError) as error:
                if len(part) == 1 or not is_out_of_memory(error):
                    raise
                waiting += np.array_split(part, 2)
                continue
            yield Chunk(part, values, uses)
            del uses

    def read(
        self, module: nn.Module, function: PerRow, rows: Samples, readers: Readers | None = None
    ) -> tuple[Tensor, list[list[Factors]]]:
        """The values and the uses of a ``Chunk``, from the module that is lent."""
        names = [name for each in self.matrices if each.tapped for name in each.key]
        with Taps(module, len(rows), names, readers, copy_tables=False) as taps:
            values = per_row(function(module, self.batch(rows)), len(rows), "measure")
        uses, stray = tapped_uses(taps, values, {x: module.get_parameter(x) for x in names})
        stray += [key[0] for key in uses.keys() - {each.key for each in self.matrices}]
        if stray:
            raise ValueError(
                f"The module uses {stray} in one way for some rows and in another way for others, "
                "so their per-row gradients cannot be read. Leave them out of parameters."
            )
        if loose := [each for each in self.matrices if not each.tapped]:
            names = [each.key[0] for each in loose]
            by_row = [self.plain(module, function, rows[[i]], names) for i in range(len(rows))]
            for each, same in zip(loose, zip(*by_row, strict=True), strict=True):
                uses[each.key] = [Factors(torch.stack(same).reshape(-1, *each.shape), None)]
        return values.detach(), [uses.get(each.key, []) for each in self.matrices]

    def plain(
        self, module: nn.Module, function: PerRow, row: Samples, names: list[str]
    ) -> list[Tensor]:
        """One row's gradients, by a backward pass of the kind that training takes."""
        return backward(module, function(module, self.batch(row)).sum(), names)


def backward(module: nn.Module, total: Tensor, names: list[str]) -> list[Tensor]:
    """The gradients of a lent module. Other tensors in the loss, such as a teacher's, get none."""
    found = [module.get_parameter(name) for name in names]
    if total.requires_grad:
        torch.autograd.backward(total, inputs=None if _may_reenter(total) else found)
    found = [torch.zeros_like(x) if x.grad is None else x.grad.to_dense() for x in found]  # type: ignore[misc]
    module.zero_grad()
    return list(found)


def _may_reenter(total: Tensor) -> bool:
    """Whether a custom function may hide weights from the graph, as re-entrant checkpoints do."""
    seen, waiting = set(), [total.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [each for each, _ in node.next_functions]
    return any(isinstance(each, BackwardCFunction) for each in seen)


def tapped_uses(
    taps: Taps, values: Tensor, parameters: dict[str, nn.Parameter]
) -> tuple[dict[Key, list[Factors]], list[str]]:
    """The factors of each call, and the parameters that were also used in some other way."""
    calls = [(key, call) for key, same in taps.calls.items() for call in same]
    leaves = [*(call.zeros for _, call in calls), *parameters.values()]
    if not (leaves and values.requires_grad):
        return {}, []
    found = torch.autograd.grad(values.sum(), leaves, allow_unused=True)
    uses: dict[Key, list[Factors]] = {}
    for (key, call), gradient in zip(calls, found, strict=False):
        if gradient is not None:
            pair = by_position(gradient, len(values), call.is_conv), call.inputs
            lookup = not call.inputs.is_floating_point()
            uses.setdefault(key, []).append(Factors(*(pair[::-1] if lookup else pair)))
    others = zip(parameters, found[len(calls) :], strict=True)
    return uses, [*(name for name, gradient in others if gradient is not None), *taps.copies]
