"""A module's frozen trunk, which need run only once for each row, and the tail that learns.

The cut is found by watching one forward pass, so the module needs no particular shape. The tail
must be a chain of the module's own layers, each given the output of the one before.
"""

from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from memorable.codec import stored
from memorable.devices import Array, move, to_numpy
from memorable.families.net.inputs import near
from memorable.families.net.network import Layout, Network, as_latent, call, main_output, own_dtype
from memorable.families.net.probe import probe_rows
from memorable.families.net.randomness import NOISE, PrivateRandom
from memorable.modules import duplicate, recording, trained
from memorable.rows import Rows

# In a chain, this stands for the flattening that a forward does between two layers.
_FLATTEN = ""
# The layers that do nothing in eval mode, and so must be in the tail if they are to act at all.
_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout)


@stored("net.tail")
class Tail(nn.Module):
    """Some layers of a module, under the names that they have there, run one after another."""

    def __init__(self, whole: nn.Module, chain: tuple[str, ...]) -> None:
        super().__init__()
        self.chain_ = chain
        for name in filter(None, chain):
            *path, last = name.split(".")
            parent: nn.Module = self
            for step in path:
                if not hasattr(parent, step):
                    parent.add_module(step, nn.Module())
                parent = parent.get_submodule(step)
            parent.add_module(last, whole.get_submodule(name))

    def forward(self, x: Tensor) -> Tensor:
        for name in self.chain_:
            x = x.flatten(1) if name == _FLATTEN else self.get_submodule(name)(x)
        return x


def training_mode(module: nn.Module, chain: tuple[str, ...]) -> None:
    """``module.train()``, except for what runs before a ``chain``, and for frozen statistics."""
    module.train(not chain)
    for name in filter(None, chain):
        module.get_submodule(name).train()
        steps = name.split(".")
        for depth in range(len(steps)):  # a parent may apply dropout itself
            module.get_submodule(".".join(steps[:depth])).training = True
    for part in module.modules():
        weights = [each.requires_grad for each in part.parameters()]
        for layer in part.modules() if weights and not any(weights) else ():
            layer.training &= not getattr(layer, "track_running_stats", False)


class _Call(NamedTuple):
    name: str
    #: The calls that had ended when this one began.
    start: int
    #: A tensor's identity with its count of changes in place.
    source: tuple[int, int]
    result: tuple[int, int]


class _Reached(Exception):
    """Ends a forward pass at the cut."""


@stored("net.trunk")
@dataclass(frozen=True)
class Trunk:
    """The whole module, the chain that is its tail, and the training rows as they were given."""

    network: Network
    chain: tuple[str, ...]
    rows: Rows

    @classmethod
    def find(cls, network: Network, X: Rows) -> "Trunk | None":
        """The trunk of a module that was described on the CPU, if it has one."""
        module, rows = network.module, probe_rows(X)
        every = replace(network, layout=Layout({}, others=tuple(trained(module))))
        with PrivateRandom(0, NOISE), recording(), every.holding(own_dtype(module)):
            chain = _chain(network, rows)
        if not chain or set(trained(Tail(module, chain))) != set(trained(module)):
            return None
        if len(list(Tail(module, chain).parameters())) == len(list(module.parameters())):
            return None
        trunk = cls(network, chain, X)
        return trunk if trunk._splits(rows) else None

    def features(self, X: Rows, device: torch.device) -> Array:
        """What the tail takes, for each of these rows."""
        network, found, X = move(self.network, device), None, near(X, device)
        with network.holding(network.latent_dtype) as module:
            for rows in network.slices(X.shape[0], 2 * network.width, "Frozen layers"):
                part = self._at_cut(module, network.inputs(X[rows], network.latent_dtype))
                if found is None:
                    found = part.new_empty((X.shape[0], *part.shape[1:]))
                found[rows] = part
        assert found is not None
        return to_numpy(found)

    def bytes_of_features(self) -> float:
        """For all the training rows; infinite if their shape depends on the batch."""
        rows = probe_rows(self.rows)
        parts = [self._probe(each) for each in (rows, rows[:1], rows[-1:])]
        if len({part.shape[1:] for part in parts}) > 1:
            return np.inf
        return parts[1].numel() * self.network.latent_dtype.itemsize * self.rows.shape[0]

    def with_tail(self, tail: nn.Module) -> nn.Module:
        """A copy of the whole module, with this tail's weights."""
        whole = duplicate(self.network.module)
        whole.load_state_dict(tail.state_dict(), strict=False)
        return whole

    def _probe(self, rows: Rows) -> Tensor:
        with self.network.holding(own_dtype(self.network.module)) as module:
            return self._at_cut(module, self._inputs(rows))

    def _inputs(self, rows: Rows) -> Any:
        return self.network.inputs(rows, own_dtype(self.network.module))

    def _at_cut(self, module: nn.Module, x: Any) -> Tensor:
        seen: list[Tensor] = []

        def stop(layer: nn.Module, inputs: Any) -> None:
            seen.append(inputs[0])
            raise _Reached

        hook = module.get_submodule(self.chain[0]).register_forward_pre_hook(stop)
        with hook, torch.no_grad(), suppress(_Reached):
            call(module, x)
        return seen[0]

    def _splits(self, rows: Rows) -> bool:
        """Whether trunk and tail give what the whole does, in prediction and in training."""
        module, size = self.network.module, self.network.n_latent
        tail, found = Tail(module, self.chain), list[Tensor]()
        features = self._probe(rows)
        if len(features) != rows.shape[0] or not features.is_floating_point():
            return False
        lent = self.network.holding(own_dtype(module))
        with lent, torch.no_grad(), suppress(RuntimeError, TypeError):
            for training in (False, True):
                if training:
                    training_mode(module, self.chain)
                for each, x in ((module, self._inputs(rows)), (tail, features.clone())):
                    with PrivateRandom(0, NOISE):
                        found.append(as_latent(call(each, x), size))
        return len(found) == 4 and all(map(torch.allclose, found[::2], found[1::2]))


@stored("net.tail_source")
@dataclass(frozen=True)
class TailSource:
    """Makes the tail of what a class or function makes."""

    make: Any
    chain: tuple[str, ...]

    def __call__(self, **arguments: Any) -> nn.Module:
        return Tail(self.make(**arguments), self.chain)


def _chain(network: Network, rows: Rows) -> tuple[str, ...] | None:
    """The layers from the last tensor that no trained weight has touched, to the output."""
    module, calls, tensors = network.module, list[_Call](), dict[int, Tensor]()
    opened: list[tuple[int, tuple[int, int] | None]] = []
    fixed: set[tuple[int, int]] = set()

    def key(tensor: Tensor) -> tuple[int, int]:
        tensors[id(tensor)] = tensor
        if not tensor.requires_grad:
            fixed.add((id(tensor), tensor._version))
        return id(tensor), tensor._version

    def begin(layer: nn.Module, args: Any, kwargs: Any) -> None:
        plain = len(args) == 1 and not kwargs and isinstance(args[0], Tensor)
        opened.append((len(calls), key(args[0]) if plain else None))

    with ExitStack() as hooks:
        for name, layer in list(module.named_modules())[1:]:

            def end(layer: nn.Module, args: Any, output: Any, name: str = name) -> None:
                start, source = opened.pop()
                if source is not None and isinstance(output, Tensor):
                    calls.append(_Call(name, start, source, key(output)))

            hooks.enter_context(layer.register_forward_pre_hook(begin, with_kwargs=True))
            hooks.enter_context(layer.register_forward_hook(end))
        output = key(main_output(call(module, network.inputs(rows, own_dtype(module)))))

    @cache
    def leading_to(wanted: tuple[int, int], stop: int) -> tuple[str, ...] | None:
        makers = [each for each in calls[:stop] if each.result == wanted]
        if wanted in fixed:
            idle = [x for x in makers if isinstance(module.get_submodule(x.name), _DROPOUTS)]
            return tuple(each.name for each in idle)
        # A whole container is best, unless the cut lies inside it.
        outside = [each for each in reversed(makers) if each.source not in fixed]
        for each in outside + [each for each in makers if each.source in fixed]:
            if (before := leading_to(each.source, each.start)) is not None:
                return (*before, each.name)
        flat, last = tensors[wanted[0]], calls[stop - 1] if stop else None
        if last and last.result != wanted and tensors[last.result[0]].ndim > flat.ndim == 2:
            before = leading_to(last.result, stop)
            return (*before, _FLATTEN) if before else None
        return None

    return leading_to(output, len(calls))
