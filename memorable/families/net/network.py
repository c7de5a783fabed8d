"""A torch module seen as a function from rows to latents, with its Jacobian."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call, jacrev, vmap
from tqdm.auto import tqdm

from memorable.codec import stored
from memorable.devices import CPU, kept, move
from memorable.families.net.eval_mode import differentiable_eval
from memorable.families.net.inputs import as_inputs, near
from memorable.families.net.taps import Key, Readers, Taps, by_position, matrix_shape
from memorable.memory import CHUNK_VALUES, chunks, free_bytes
from memorable.modules import Holding, State, named_state, recording, trained
from memorable.posterior.jacobians import JacobianMap, Layer, joined
from memorable.rows import Rows
from memorable.samples import Batch, mapped

# Rows per chunk on a CPU, so that a chunk's activations stay in the cache.
_CACHED_ROWS = 1024
# Where few rows would fill an ordinary chunk, it grows to so many rows, within so many values.
_ROOMY_ROWS, _ROOMY_VALUES = 64, 2**27
# It grows further within fewer values: a small CNN's gradients take 0.6 of the time at 256 rows.
_MANY_ROWS, _MANY_VALUES = 256, 2**25


def call(module: Callable[..., Any], x: Batch) -> Any:
    """Run a module. A dict is passed by keyword."""
    return module(x) if isinstance(x, Tensor) else module(**x)


def main_output(output: Any) -> Any:
    """The tensor itself, the first of a tuple, or the ``logits`` of a dict or an object."""
    if isinstance(output, Mapping):
        return output.get("logits", output)
    return getattr(output, "logits", output[0] if isinstance(output, tuple | list) else output)


def as_latent(output: Any, n_latent: int) -> Tensor:
    """A module's output as ``(m, C)``. Two logits for two classes become their difference."""
    values: Tensor = main_output(output)
    if values.ndim < 2:
        return values.reshape(-1, 1)
    return values if values.shape[1] == n_latent else values[:, 1:] - values[:, :1]


def channels_last(weight: Tensor) -> Tensor:
    """A kernel of Conv2d in the layout that makes its outputs follow suit, and anything else."""
    return weight.contiguous(memory_format=torch.channels_last) if weight.ndim == 4 else weight


def own_dtype(module: nn.Module) -> torch.dtype:
    """The precision of a module's weights."""
    return next(iter(trained(module).values())).dtype


@stored("net.layout")
@dataclass(frozen=True)
class Layout:
    """How each parameter's per-row gradient is found. The columns of ``J`` are in this order."""

    #: Linear and convolution weights, in the order of their use, each with its T positions.
    matrices: dict[Key, int]
    #: The scales and shifts of normalisations, and small embedding tables.
    norms: tuple[str, ...] = ()
    #: Everything else, differentiated for one row at a time.
    others: tuple[str, ...] = ()
    #: Whether ``torch.func.vmap`` can batch that.
    vectorized: bool = True
    #: Embedding tables that are trained, but too large to have a gradient for each row.
    left_out: tuple[str, ...] = ()
    #: The weights among ``matrices`` that are stored as ``(I, O)``.
    transposed: tuple[str, ...] = ()

    def shape(self, module: nn.Module, key: Key) -> tuple[int, int]:
        """``(O, I)`` of one of the ``matrices``."""
        return matrix_shape(module, key, self.transposed)

    def last(self) -> "Layout":
        """Only the matrix that is used last."""
        return Layout(dict(list(self.matrices.items())[-1:]), transposed=self.transposed)

    @property
    def tapped(self) -> list[str]:
        """The parameters whose gradients are read off an ordinary backward pass."""
        return [*(name for key in self.matrices for name in key), *self.norms]

    @property
    def names(self) -> list[str]:
        """Every parameter that the Jacobian covers."""
        return [*self.tapped, *self.others]


@stored("net.network")
@dataclass(frozen=True)
class Network(JacobianMap):
    """A module in eval mode. It stays on the CPU, and no call changes it."""

    module: nn.Module
    n_latent: int
    #: Whether the module takes integers.
    tokens: bool
    layout: Layout
    #: The activations of one row, counted.
    width: int
    #: The precision of latents: float64, unless the module cannot run in it.
    latent_dtype: torch.dtype
    #: The precision of Jacobians.
    dtype: torch.dtype
    #: Where it computes.
    device: torch.device = CPU
    #: The weights, if they are not the module's own. The networks of a stack share one module.
    state: State | None = None
    #: Whether the module works with its images stored pixel by pixel, which is faster.
    channels_last: bool = False
    #: Whether the products of training and of Jacobians are rounded to bfloat16.
    bfloat16: bool = False
    #: What the inputs of its Jacobians are projected on.
    readers: Readers | None = None

    def moved_to(self, device: torch.device) -> "Network":
        """For ``devices.move``. The weights follow when they are used."""
        return replace(self, device=device, readers=move(self.readers, device))

    def tensors(self) -> State:
        """The parameters and buffers, on the device. They must not be written to."""
        if self.state is not None:
            return move(self.state, self.device)

        def own() -> State:
            return {
                name: x.detach().to(self.device) for name, x in named_state(self.module).items()
            }

        return kept(self.module, self.device, own)

    @property
    def products(self) -> int:
        """About the multiplications of one row's forward pass through the trained layers."""
        sizes = {name: self.module.get_parameter(name).numel() for name in self.layout.names}
        again = sum((count - 1) * sizes[key[0]] for key, count in self.layout.matrices.items())
        return sum(sizes.values()) + again

    def weights(self) -> Tensor:
        """The parameters that the Jacobian covers, as one float64 vector."""
        state = self.tensors()
        return torch.cat([state[name].flatten() for name in self.layout.names]).double()

    @recording()
    def holding(self, dtype: torch.dtype) -> Holding:
        """Lends the module in eval mode, with gradients for the parameters of the layout alone."""
        state, names, own = {}, set(self.layout.names), named_state(self.module)
        for name, value in self.tensors().items():
            weight = isinstance(own[name], nn.Parameter)
            # A forward may write to a buffer, and autograd refuses what inference mode has made.
            copy = not weight or value.is_inference()
            value = value.to(dtype if value.is_floating_point() else value.dtype, copy=copy)
            value = channels_last(value) if self.channels_last and weight else value
            state[name] = nn.Parameter(value, name in names) if weight else value
        lent = Holding(self.module, state)
        with lent as module:
            differentiable_eval(module)
        return lent

    def rounding(self) -> AbstractContextManager[Any]:
        """Goes around a forward pass that follows ``bfloat16``."""
        return torch.autocast(self.device.type, torch.bfloat16) if self.bfloat16 else nullcontext()

    def inputs(self, X: Rows, dtype: torch.dtype) -> Batch:
        """``as_inputs``, for this module."""
        return as_inputs(X, torch.int64 if self.tokens else dtype, self.device)

    def run(self, module: nn.Module, X: Rows, dtype: torch.dtype) -> Tensor:
        """The latent ``(m, C)`` that the lent module gives for one chunk of rows."""
        return as_latent(call(module, self.inputs(X, dtype)), self.n_latent)

    def slices(
        self, n_rows: int, values_per_row: int, what: str, *, roomy: bool = True
    ) -> Iterator[slice]:
        """Chunks of rows, with a progress bar if they take long."""
        on_cpu = self.device.type == "cpu"
        cost = values_per_row // (2 if on_cpu else 16)
        if roomy and cost * _MANY_ROWS > CHUNK_VALUES:  # large layers need many rows to run fast
            room = free_bytes(self.device) // 64
            sizes = (_ROOMY_ROWS, _ROOMY_VALUES), (_MANY_ROWS, _MANY_VALUES)
            count = max(min(rows, min(most, room) // values_per_row) for rows, most in sizes)
            cost = min(cost, CHUNK_VALUES // max(1, count))
        parts = list(chunks(n_rows, cost, _CACHED_ROWS))
        if len(parts) > 1:
            yield from tqdm(parts, desc=what, unit="chunk", delay=5, leave=False)
        else:
            yield from parts

    def latent(self, X: Rows) -> Tensor:
        """``(m, C)`` in float64."""
        X = near(X, self.device)
        with self.holding(self.latent_dtype) as module, torch.no_grad():
            parts = [
                self.run(module, X[rows], self.latent_dtype)
                for rows in self.slices(X.shape[0], 2 * self.width, "Predicting")
            ]
        return torch.cat(parts).double()

    def layers(self, X: Rows, directions: Tensor | None = None) -> Iterator[list[Layer]]:
        return self._layers(X, directions, formed=True)

    def factors(self, X: Rows, directions: Tensor | None = None) -> Iterator[list[Layer]]:
        return self._layers(X, directions, formed=False)

    def _layers(self, X: Rows, directions: Tensor | None, *, formed: bool) -> Iterator[list[Layer]]:
        lent, X = self.holding(self.dtype), near(X, self.device)
        if directions is None:
            identity = torch.eye(self.n_latent, dtype=self.dtype, device=self.device)
            directions = identity.expand(X.shape[0], -1, -1)
        size = self._values_per_row(directions.shape[1], formed=formed)
        for rows in self.slices(X.shape[0], size, "Jacobians", roomy=not formed):
            with recording(), lent as module:
                x = self.inputs(X[rows], self.dtype)
                along = directions[rows].to(self.dtype, copy=True)
                layers, loose = self._read_taps(module, x, along)
                loose += self.row_by_row(module, x, along, self.layout.others)
            if loose:
                columns = torch.cat(loose, 2)[..., None]
                layers.append(Layer(columns, columns.new_ones(len(along), 1, 1), matrix=False))
            yield layers

    def _n_inputs(self, key: Key) -> int:
        if self.readers is not None:
            return self.readers[key].shape[1]
        return self.layout.shape(self.module, key)[1]

    def _values_per_row(self, n_directions: int, *, formed: bool) -> int:
        total = 2 * self.width
        for key, positions in self.layout.matrices.items():
            n_out = self.layout.shape(self.module, key)[0]
            n_in = self._n_inputs(key)
            total += positions * (n_directions * n_out + n_in)
            total += n_directions * n_out * n_in * (formed and positions > 1)
        for name in (*self.layout.norms, *self.layout.others):
            total += 2 * n_directions * self.module.get_parameter(name).numel()
        return total + n_directions * self.width * bool(self.layout.others)

    def _read_taps(
        self, module: nn.Module, x: Batch, along: Tensor
    ) -> tuple[list[Layer], list[Tensor]]:
        """The layers with a weight matrix, and the columns ``(m, K, P)`` of the normalisations."""
        names, (m, size, _) = self.layout.tapped, along.shape
        if not names:
            return [], []
        with Taps(module, m, names, self.readers) as taps, self.rounding():
            x = mapped(Tensor.clone, x) if self.layout.others else x
            latent = as_latent(call(module, x), self.n_latent).to(along.dtype)
        calls = [each for key in self.layout.matrices for each in taps.calls[key]]
        copies = [taps.copies[name] for name in self.layout.norms if name in taps.copies]
        leaves = [*(zeros for _, zeros, _ in calls), *copies]
        parameters = [module.get_parameter(name) for name in names]
        found = {
            id(leaf): gradients
            for leaf, gradients in zip(
                leaves + parameters, _gradients(latent, leaves + parameters, along), strict=True
            )
        }
        missed = [n for n, p in zip(names, parameters, strict=True) if found[id(p)] is not None]
        missed += [key[0] for key in taps.calls if key not in self.layout.matrices]

        def gradients_of(leaf: Tensor) -> list[Tensor]:
            return found.pop(id(leaf), None) or [leaf.new_zeros(leaf.shape)] * size

        layers = []
        for key, positions in self.layout.matrices.items():
            n_out = self.layout.shape(module, key)[0]
            grads = [
                torch.stack([by_position(each, m, is_conv) for each in gradients_of(zeros)], 1)
                for _, zeros, is_conv in taps.calls[key]
            ] or [along.new_zeros(m, size, n_out, 1)]
            inputs = [each[0] for each in taps.calls[key]]
            inputs = inputs or [along.new_zeros(m, self._n_inputs(key), 1)]
            both = (joined(each, -1).to(along.dtype) for each in (grads, inputs))
            layers.append(Layer(next(both), next(both), shared=positions > 1))
            missed += [key[0]] * (positions == 1 and layers[-1].inputs.shape[2] > 1)
        if missed:
            raise ValueError(
                f"The module uses {missed} in one way for some rows and in another way for "
                "others, so their per-row gradients cannot be read. Freeze those parameters."
            )
        loose = []
        for name in self.layout.norms:
            unused = along.new_zeros(m, module.get_parameter(name).numel())
            loose.append(torch.stack(gradients_of(taps.copies.get(name, unused)), 1).flatten(2))
        return layers, loose

    def row_by_row(
        self, module: nn.Module, x: Batch, along: Tensor, names: tuple[str, ...]
    ) -> list[Tensor]:
        """The columns ``(m, K, P)`` of each named parameter, by plain autograd."""
        if not names:
            return []
        parameters = {name: module.get_parameter(name) for name in names}
        if self.layout.vectorized:

            def projected(values: dict[str, Tensor], row: Batch, direction: Tensor) -> Tensor:
                one = mapped(lambda each: each[None].clone(), row)
                output = call(
                    lambda *args, **named: functional_call(module, values, args, named), one
                )
                return direction @ as_latent(output, self.n_latent)[0]

            # With grad mode off, fused attention has no derivative; with it on, a graph is kept.
            detached = {name: p.detach() for name, p in parameters.items()}
            columns = vmap(jacrev(projected), (None, 0, 0))(detached, x, along)
            return [columns[name].detach().reshape(*along.shape[:2], -1) for name in names]
        result = [along.new_zeros(*along.shape[:2], p.numel()) for p in parameters.values()]
        with torch.enable_grad():
            for row in range(len(along)):
                one = mapped(lambda each: each[row : row + 1].clone(), x)  # noqa: B023
                latent = as_latent(call(module, one), self.n_latent)
                found = _gradients(latent, list(parameters.values()), along[row : row + 1])
                for total, gradients in zip(result, found, strict=True):
                    if gradients is not None:
                        total[row] = torch.stack([each.to_dense().flatten() for each in gradients])
        return result


def _gradients(latent: Tensor, leaves: list[Any], along: Tensor) -> list[list[Tensor] | None]:
    """For each leaf, its gradient along each direction; ``None`` if the latent does not use it."""
    if not latent.requires_grad:
        return [None] * len(leaves)
    by_direction = [
        torch.autograd.grad(latent, leaves, along[:, k], retain_graph=True, allow_unused=True)
        for k in range(along.shape[1])
    ]
    return [None if each[0] is None else list(each) for each in zip(*by_direction, strict=True)]
