"""A network's training recipe as a ``Trainer``, and its fit."""

from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cached_property
from tempfile import TemporaryDirectory
from typing import Any, cast

import torch
from torch import Tensor, nn

from memorable.codec import stored
from memorable.devices import Array, kept, move
from memorable.families.net.callbacks import kept_apart
from memorable.families.net.convergence import is_at_rest
from memorable.families.net.features import last_hidden
from memorable.families.net.footprint import require_room_for_weights
from memorable.families.net.guide import view_of
from memorable.families.net.inputs import has_room_for, near
from memorable.families.net.laplace import Laplace, Method
from memorable.families.net.mlp import MLP
from memorable.families.net.network import Network
from memorable.families.net.probe import describe_start
from memorable.families.net.recipe import Recipe
from memorable.families.net.stack import NetStack
from memorable.families.net.training import Extra, Net, own_decay, train
from memorable.families.net.trunk import Trunk
from memorable.fit import (
    Data,
    HasFeatures,
    HasPosterior,
    Linearization,
    Stack,
    StackPlan,
    Stacks,
)
from memorable.fit.effects import Effects, HasOpinions
from memorable.fit.outputs import QueryOutput
from memorable.fit.site_effects import site_effects
from memorable.modules import State, duplicate
from memorable.rows import Rows

# The evidence and training take turns until the precision moves by less than this factor.
_EVIDENCE_ROUNDS, _EVIDENCE_SETTLED = 6, 1.2


@stored("net.trainer")
@dataclass(frozen=True, eq=False)
class NetTrainer(Stacks):
    """Every training starts afresh, and takes the steps that the recipe names."""

    recipe: Recipe
    #: Only its structure is read, and never its weights.
    network: Network
    method: Method
    #: If there is one, ``data`` holds its outputs, and the network is only the tail after it.
    trunk: Trunk | None = field(default=None, kw_only=True)
    #: Whether ``network`` still has the first weights of the recipe's seed, so none need be built.
    untrained: bool = field(default=False, kw_only=True)

    stochastic = True

    @property
    def stacks(self) -> bool:
        return not self.recipe.train_fn and has_room_for(self.data.X, self.device)

    def train(self, weight: Array, seed: int | None = None, near: Any = None) -> "NetFit":
        if near is not None and not self.recipe.n_epochs:
            raise ValueError(
                "This needs retraining, and with max_epochs=0 it is not known how the network "
                "was trained. Give an untrained module and max_epochs > 0."
            )
        data = replace(self.data, weight=weight)
        seed = self.recipe.seed if seed is None else int(seed)
        if self.untrained and seed == self.recipe.seed:
            module = duplicate(self.network.module) if self.recipe.n_epochs else self.network.module
        else:
            module = self.recipe.build(seed)
        with ExitStack() as scratch:
            recipe = self.recipe
            if recipe.callbacks and near is not None:
                folder = scratch.enter_context(TemporaryDirectory())
                recipe = replace(recipe, callbacks=kept_apart(recipe.callbacks, folder))
            net, network = train(recipe, self.network, module, data, self.device, seed)
        recipe = replace(
            self.recipe, stop_after=getattr(net, "best_epoch_", self.recipe.stop_after)
        )
        trainer = replace(self, recipe=recipe, network=network, untrained=False)
        return NetFit(trainer, weight, network, net)

    def stack(self, plan: StackPlan) -> Stack:
        return NetStack(self.recipe, self.network, plan, cast(NetFit, plan.fit).with_state)

    def at_best_evidence(self) -> "NetTrainer":
        """The same, at the prior precision that maximises the marginal likelihood."""
        trainer, method = self, self.method.for_evidence(self.network, self.data)
        for _ in range(_EVIDENCE_ROUNDS):
            before = trainer.recipe.precision
            centre = self.recipe.prior_centre(self.recipe.seed)
            best = (
                replace(trainer, method=method)
                .train(self.data.weight)
                .laplace()
                .best_precision(centre)
            )
            trainer = replace(self, recipe=replace(self.recipe, precision=best))
            if not self.recipe.n_epochs or max(best / before, before / best) < _EVIDENCE_SETTLED:
                break
        return trainer


@stored("net.fit")
@dataclass(frozen=True, eq=False)
class NetFit(HasPosterior, HasOpinions, HasFeatures):
    """A trained network."""

    trainer: NetTrainer
    network: Network
    #: What trained it, around the same module; ``None`` if a stack did.
    net: Net | None

    @property
    def quadratic(self) -> bool:
        return False

    @property
    def precision(self) -> float:
        """That of the prior."""
        return self.trainer.recipe.prior_precision(self.weight)

    @cached_property
    def method(self) -> Method:
        """The trainer's, settled for these weights."""
        method, data = self.trainer.method, replace(self.data, weight=self.weight)
        if method.at_rest is None or not self.weight.any():
            return method
        rests = is_at_rest(
            move(self.network, self.device), data, self.likelihood, self.trainer.recipe
        )
        return method.at_rest if rests else method

    @property
    def penalty_per_row(self) -> float:
        # The drift that follows is far smaller than the error of an approximate Hessian.
        recipe = self.trainer.recipe
        known = self.method.exact and not recipe.decoupled and self.weight.any()
        return 1 - recipe.precision / self.precision if known else 0.0

    @property
    def inputs(self) -> Rows:
        rows: Rows = kept(self.data, self.device, lambda: near(self.rows[:], self.device))
        return rows

    def latent(self, X: Rows) -> Tensor:
        return move(self.network, self.device).latent(X)

    def with_state(self, state: State, weight: Array) -> "NetFit":
        """The fit with these parameters and buffers, which were trained at ``weight``."""
        return replace(self, weight=weight, network=replace(self.network, state=state), net=None)

    def learned_features(self) -> Tensor:
        return last_hidden(move(self.network, self.device), self.inputs)

    def laplace(self) -> Laplace:
        """The Gauss-Newton matrix at these weights."""
        data = replace(self.data, X=self.inputs, weight=self.weight)
        return Laplace(move(self.network, self.device), self.method, data, self.likelihood)

    def linearize(self) -> Linearization:
        return self.laplace().linearization(self.precision)

    def opinions(
        self,
        X: Rows,
        measure: QueryOutput,
        candidates: Array,
        wanted: tuple[int, ...],
        *,
        own: bool,
    ) -> Effects:
        network, data = move(self.network, self.device), replace(self.data, X=self.inputs)
        view = view_of(network, self.trainer.recipe, data, self.weight)
        return site_effects(self, view, self.precision, X, measure, candidates, wanted, own=own)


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
        module = first_module(recipe)
        start = describe_start(recipe, module, data)
        if own_decay(recipe, start)[0]:
            raise ValueError(
                "The optimizer's own weight decay would pull the network away from earlier tasks. "
                "Set optimizer__weight_decay=0, and use prior_precision."
            )
    else:
        module = start.module
    return train(recipe, start, duplicate(module), data, device, seed, extra, allowed)[1]


def first_module(recipe: Recipe) -> nn.Module:
    """``recipe.start()``, unless there would be no room to train and score it."""
    if isinstance(recipe.source, MLP):
        require_room_for_weights(recipe.source)
        return recipe.start()
    require_room_for_weights(module := recipe.start())
    return module
