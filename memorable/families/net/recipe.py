"""Everything that one training run needs besides its rows, their weights and a seed."""

import copy
import math
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from memorable.codec import stored
from memorable.devices import CPU, Array, to_tensor
from memorable.families.net.batches import Batches
from memorable.families.net.mlp import MLP
from memorable.families.net.network import Network, as_inputs, call, own_dtype, trained
from memorable.families.net.randomness import SIZES, WEIGHTS, Stream, generator
from memorable.families.net.stack_draws import RefitBatches
from memorable.likelihoods import Likelihood
from memorable.memory import require_memory
from memorable.modules import duplicate

#: A value for each trained parameter, by its name.
Centre: TypeAlias = dict[str, Tensor]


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

    def prior_centre(self, seed: int) -> Centre | None:
        """What the prior pulls the weights towards, unless that is 0."""
        if not self.from_start:
            return None
        return {name: each.detach() for name, each in trained(self.build(seed)).items()}

    def build(self, seed: int) -> nn.Module:
        """The module as it is before training."""
        module = self._construct(seed)
        if any(nn.parameter.is_lazy(each) for each in module.parameters()):
            with Stream(seed, SIZES), torch.no_grad():  # lazy layers take their sizes from a batch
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
                with Stream(seed, WEIGHTS), CPU:
                    module = self.maker(**duplicate(arguments))
            except TypeError as error:
                raise ValueError(
                    f"The module cannot be built from its module__ parameters {arguments}: {error}"
                ) from error
        if not isinstance(module, nn.Module):
            raise ValueError(f"module must give a torch.nn.Module; got {type(module).__name__}.")
        return duplicate(module).to(CPU)  # even a function may hand out the same layers again

    def starting_from(self, network: Network) -> "Recipe":
        """The same training, carried on from the weights of ``network``."""
        return replace(self, source=network.module, module_arguments={})

    def batches(self, weight: Array, seed: int) -> Batches | RefitBatches:
        """The batches for these weights: with any seed but the first fit's, those of a stack.

        The first fit's seed keeps the order that earlier releases gave it, so that a saved model
        and its refits without some rows still share their batches.
        """
        kind = Batches if seed == self.seed else RefitBatches
        return kind(weight, self.batch_size, self.steps_per_epoch, seed)

    def optimizer_options(self, device: torch.device) -> dict[str, Any]:
        """The optimizer's keyword arguments."""
        options = {"lr": self.lr, **copy.deepcopy(self.optimizer_arguments)}
        if self.optimizer is torch.optim.Adam and not {"fused", "foreach"} & set(options):
            options["fused"] = device.type in ("cpu", "cuda")
        return options

    def decay(self, step: int) -> float:
        """The share of the learning rate at this step. It ends at 0, so that the noise dies."""
        if self.optimizer is torch.optim.LBFGS:
            return 1.0
        return (1 + math.cos(math.pi * step / (self.n_epochs * self.steps_per_epoch))) / 2

    def loss_gradient(self, latent: Tensor, target: Tensor, factor: Tensor) -> Tensor:
        """The gradient in ``latent`` of the losses times their ``factor`` ``(...)``."""
        return self.likelihood.rough_residual(latent, target).mul_(-factor[..., None])


def blew_up(first_loss: Any, last_loss: Any) -> Any:
    """Whether a loss has run away, even if it has not overflowed yet."""
    return last_loss > 1e6 * (abs(first_loss) + 1)


def device_rows(X: Array, network: Network, device: torch.device) -> tuple[Tensor, torch.dtype]:
    """The rows on the device, and the type that a batch must take. Bytes stay bytes until then."""
    dtype = torch.int64 if network.tokens else own_dtype(network.module)
    stored = dtype if X.itemsize >= dtype.itemsize else None
    require_memory(
        X.size * min(X.itemsize, dtype.itemsize),
        "The training rows",
        "Use fewer rows, or a device with more memory.",
        device,
    )
    return to_tensor(X, device, stored), dtype
