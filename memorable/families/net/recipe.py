"""Everything that one training run needs besides its rows, their weights and a seed."""

import copy
import math
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn, optim

from memorable.codec import stored
from memorable.devices import CPU, Array
from memorable.families.net.inputs import as_inputs
from memorable.families.net.mlp import MLP
from memorable.families.net.network import Network, call, own_dtype
from memorable.families.net.randomness import SIZES, WEIGHTS, PrivateRandom, generator
from memorable.likelihoods import Likelihood
from memorable.modules import State, duplicate, named_state

#: These treat every number alone, so one of them over a stack is one for each model.
ELEMENTWISE = (
    *(optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam),
    *(optim.SGD, optim.RMSprop, optim.Adagrad, optim.Adadelta),
)


@stored("net.recipe")
@dataclass(frozen=True)
class Recipe:
    """The settings of the original fit, which every refit repeats."""

    #: An ``MLP``, a private copy of a module, or what makes one from ``module_arguments``.
    source: Any
    module_arguments: dict[str, Any]
    #: Two rows.
    example: Any
    likelihood: Likelihood
    #: Of the prior that we add to the loss. The optimizer's own decay comes on top of it.
    precision: float
    batch_size: int
    steps_per_epoch: int
    n_epochs: int
    lr: float
    optimizer: Any
    optimizer_arguments: dict[str, Any]
    #: ``callbacks`` and ``callbacks__*``, as skorch takes them.
    callbacks: dict[str, Any]
    seed: int
    #: Whether the prior is centred on the first weights, and not on 0.
    from_start: bool = False
    augment: Any = None
    train_fn: Any = None
    #: The rows that decide when to stop, and the epochs that they chose, once that is known.
    held_out: Array | None = None
    stop_after: int | None = None
    #: The layers that train after a frozen trunk, if the module still holds that.
    tail: tuple[str, ...] = ()
    #: The optimizer's own weight decay, averaged over the weights.
    weight_decay: float = 0.0
    #: Whether that acts beside the gradient, as in AdamW, and so minimises no known objective.
    decoupled: bool = False
    #: As for a ``Network``.
    bfloat16: bool = False

    @property
    def epochs_to_run(self) -> int:
        """``n_epochs`` sets how the learning rate falls, even if training stops sooner."""
        return self.stop_after or self.n_epochs

    @property
    def from_instance(self) -> bool:
        """Whether every run starts from the weights of the module that the user gave."""
        return isinstance(self.source, nn.Module) and not self.module_arguments

    @property
    def maker(self) -> Any:
        """What builds any other module. As in skorch, an instance with arguments is built anew."""
        return type(self.source) if isinstance(self.source, nn.Module) else self.source

    def prior_precision(self, weight: Array) -> float:
        """The whole prior at these row weights. A decay acts beside the mean of the loss."""
        return self.precision + self.weight_decay * (float(weight.sum()) or 1.0)

    def prior_centre(self, seed: int) -> State | None:
        """What the prior pulls the weights towards, unless that is 0."""
        return self.first_state(seed) if self.from_start else None

    def first_state(self, seed: int) -> State:
        """The parameters and buffers before training. They must not be written to."""
        made = self._construct(seed)
        state = named_state(self._ready(duplicate(made), seed) if _is_lazy(made) else made)
        return {name: each.detach() for name, each in state.items()}

    def build(self, seed: int) -> nn.Module:
        """A module of its own, as it is before training."""
        made = self._construct(seed)  # even a class may take the same layers each time
        return self._ready(made if isinstance(self.source, MLP) else duplicate(made), seed)

    def start(self) -> nn.Module:
        """The first fit's module before training, to be read only."""
        ready = self.from_instance and not _is_lazy(self.source)
        return self.source if ready else self.build(self.seed)

    def _ready(self, module: nn.Module, seed: int) -> nn.Module:
        module = widened(module.to(CPU))
        if _is_lazy(module):
            with (
                PrivateRandom(seed, SIZES),
                torch.no_grad(),
            ):  # lazy layers take their sizes from a batch
                for dtype in (own_dtype(module), torch.int64):
                    with suppress(RuntimeError, IndexError):  # the probe reports what is wrong
                        call(module.eval(), as_inputs(self.example, dtype, CPU))
                        break
        return module

    def _construct(self, seed: int) -> nn.Module:
        if isinstance(self.source, MLP):
            return self.source.build(generator(seed, WEIGHTS))
        module, arguments = self.source, self.module_arguments
        if not self.from_instance:
            try:
                with PrivateRandom(seed, WEIGHTS), CPU:
                    module = self.maker(**duplicate(arguments))
            except TypeError as error:
                raise ValueError(
                    f"The module cannot be built from its module__ parameters {arguments}: {error}"
                ) from error
        if not isinstance(module, nn.Module):
            raise ValueError(f"module must give a torch.nn.Module; got {type(module).__name__}.")
        return module

    def starting_from(self, network: Network) -> "Recipe":
        """The same training, carried on from the weights of ``network``."""
        return replace(self, source=network.module, module_arguments={})

    def optimizer_options(self, device: torch.device) -> dict[str, Any]:
        """The optimizer's keyword arguments."""
        options = {"lr": self.lr, **copy.deepcopy(self.optimizer_arguments)}
        fuses = self.optimizer in (optim.Adam, optim.AdamW)
        if fuses and not {"fused", "foreach"} & set(options):
            options["fused"] = device.type in ("cpu", "cuda")
        return options

    def rate(self, step: int) -> float:
        """The share of the learning rate at this step. It ends at 0, so that the noise dies."""
        if self.optimizer is torch.optim.LBFGS:
            return 1.0
        return (1 + math.cos(math.pi * step / (self.n_epochs * self.steps_per_epoch))) / 2


def widened(module: nn.Module) -> nn.Module:
    """The module, with what it holds in half precision turned to float32, in place."""
    for each in named_state(module).values():
        if each.is_floating_point() and each.dtype.itemsize < 4:
            each.data = each.data.float()
    return module


def _is_lazy(module: nn.Module) -> bool:
    return any(nn.parameter.is_lazy(each) for each in module.parameters())
