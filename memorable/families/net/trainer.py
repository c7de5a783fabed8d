"""A network's training recipe as a ``Trainer``, and its fit."""

from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from memorable.codec import stored
from memorable.devices import Array, move
from memorable.families.net.features import last_hidden
from memorable.families.net.laplace import MANY_CLASSES, Laplace, Method
from memorable.families.net.network import Network
from memorable.families.net.probe import describe_recipe
from memorable.families.net.recipe import Recipe
from memorable.families.net.stack import NetStack, trains_on_tensors
from memorable.families.net.steps import Extra
from memorable.families.net.training import Net, train
from memorable.families.net.trunk import Trunk
from memorable.fit import Data, Fit, Linearization, Stack, StackPlan, Trainer
from memorable.fit.effects import Effects
from memorable.fit.outputs import QueryOutput
from memorable.fit.site_effects import site_effects
from memorable.modules import duplicate
from memorable.rows import Rows

# The evidence and training take turns until the precision moves by less than this factor.
_EVIDENCE_ROUNDS, _EVIDENCE_SETTLED = 6, 1.2


@stored("net.trainer")
@dataclass(frozen=True, eq=False)
class NetTrainer(Trainer):
    """Every training starts afresh, and takes the steps that the recipe names."""

    recipe: Recipe
    #: Only its structure is read, and never its weights.
    network: Network
    method: Method
    #: If there is one, ``data`` holds its outputs, and the network is only the tail after it.
    trunk: Trunk | None = field(default=None, kw_only=True)

    stochastic = averages_effects = True

    @property
    def stacks(self) -> bool:
        return trains_on_tensors(self.recipe, self.data.X)

    def train(self, weight: Array, seed: int | None = None, near: Any = None) -> "NetFit":
        if near is not None and not self.recipe.n_epochs:
            raise ValueError(
                "This needs retraining, and with max_epochs=0 it is not known how the network "
                "was trained. Give an untrained module and max_epochs > 0."
            )
        data = replace(self.data, weight=weight)
        seed = self.recipe.seed if seed is None else int(seed)
        net, network = train(self.recipe, self.network, data, self.device, seed)
        recipe = replace(
            self.recipe, stop_after=getattr(net, "best_epoch_", self.recipe.stop_after)
        )
        trainer = replace(self, recipe=recipe, network=network)  # one copy serves both
        return NetFit(trainer, weight, network, net)

    def stack(self, plan: StackPlan) -> Stack:
        return NetStack(self.recipe, self.network, plan)

    def at_best_evidence(self) -> "NetTrainer":
        """The same, at the prior precision that maximises the marginal likelihood."""
        trainer = self
        for _ in range(_EVIDENCE_ROUNDS):
            before = trainer.recipe.precision
            centre = self.recipe.prior_centre(self.recipe.seed)
            best = trainer.train(self.data.weight).laplace().best_precision(centre)
            trainer = replace(self, recipe=replace(self.recipe, precision=best))
            if not self.recipe.n_epochs or max(best / before, before / best) < _EVIDENCE_SETTLED:
                break
        return trainer


@stored("net.fit")
@dataclass(frozen=True, eq=False)
class NetFit(Fit):
    """A trained network."""

    trainer: NetTrainer
    network: Network
    #: What trained it, with a module of its own; ``None`` if a stack did.
    net: Net | None

    @property
    def quadratic(self) -> bool:
        return False

    def latent(self, X: Rows) -> Tensor:
        return move(self.network, self.device).latent(X)

    def with_state(self, state: dict[str, Tensor], weight: Array) -> "NetFit":
        """The fit with these parameters and buffers, which a stack trained at ``weight``."""
        module = duplicate(self.network.module)
        with torch.no_grad():
            for name, own in (*module.named_parameters(), *module.named_buffers()):
                own.copy_(state[name])
        network = replace(self.network, module=module)
        return replace(self, weight=weight, network=network, net=None)

    def learned_features(self) -> Tensor:
        return last_hidden(move(self.network, self.device), self.rows)

    def laplace(self) -> Laplace:
        """The Gauss-Newton matrix at these weights."""
        network, data = move(self.network, self.device), replace(self.data, weight=self.weight)
        return Laplace(network, self.trainer.method, data, self.likelihood)

    def linearize(self) -> Linearization:
        return self.laplace().linearization(self.trainer.recipe.precision)

    def effects_by_damping(
        self,
        X: Rows,
        measure: QueryOutput,
        candidates: Array,
        dampings: tuple[int, ...],
        *,
        own: bool,
    ) -> Effects:
        network, delta = move(self.network, self.device), self.trainer.recipe.precision
        task = self, network, delta, X, measure, candidates, dampings
        narrow = self.likelihood.competing and network.n_latent > MANY_CLASSES
        return site_effects(*task, own=own, narrow=narrow)


def carry_on(
    recipe: Recipe,
    data: Data,
    device: torch.device,
    *,
    seed: int,
    start: Network | None = None,
    extra: Extra | None = None,
    allowed: Array | None = None,
) -> Network:
    """Train from the weights of ``start``, which does not change. The result is on the CPU.

    ``extra(module)`` is added to the summed objective at every step. ``allowed`` ``(n, C)`` says
    which classes each row's softmax ranges over.
    """
    recipe = replace(recipe, seed=seed)
    if start is None:
        return train(recipe, describe_recipe(recipe, data), data, device, seed, extra, allowed)[1]
    return train(recipe.starting_from(start), start, data, device, seed, extra, allowed)[1]
