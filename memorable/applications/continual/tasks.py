"""One network through a sequence of tasks, with its function held on the memory."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from memorable.applications import coverage
from memorable.applications.continual.penalty import (
    FunctionTerm,
    WeightTerm,
    pack_memory,
    restricted,
)
from memorable.applications.continual.records import Records
from memorable.applications.continual.settings import PastSettings
from memorable.applications.draws import draw, in_turns
from memorable.codec import stored
from memorable.devices import CPU, Array, move, surviving_device, to_numpy, to_tensor
from memorable.estimators.net_params import with_noise, write_recipe
from memorable.families.net.laplace import curvature_root
from memorable.families.net.network import Network
from memorable.families.net.trainer import carry_on
from memorable.families.net.training import Extra
from memorable.fit import Data
from memorable.likelihoods import Likelihood
from memorable.memory import chunks
from memorable.modules import duplicate
from memorable.posterior import formulas, kronecker
from memorable.ranking import top_rows
from memorable.rows import Matrix

#: A larger task's Gauss-Newton diagonal is estimated from this many rows, drawn by curvature.
CURVATURE_ROWS = 2048


@stored("tasks.state")
@dataclass(frozen=True)
class Tasks:
    """All that is carried from one task to the next. It rests on the CPU."""

    network: Network
    likelihood: Likelihood
    #: The diagonal of the Gauss-Newton matrix, summed over the tasks, in the Jacobian's blocks.
    gauss_newton: list[Tensor]
    #: By task, and within a task in the order in which rows are kept. Targets are latents.
    memory: Records
    #: The outputs ``(C,)`` that each task in the memory was trained on.
    heads: dict[int, Array]
    device: str

    @staticmethod
    def learn(past: "Tasks | None", task: Records, settings: PastSettings) -> "Tasks":
        """The state after one more task."""
        net, device = settings.model, settings.device
        codes = task.y if settings.likelihood.classifies else None
        data = Data(task.X, task.target, task.weight, codes)
        likelihood = with_noise(net, data, settings.likelihood) if past is None else past.likelihood
        recipe = write_recipe(net, data, likelihood)
        head = _head(task, likelihood, settings.multi_head)
        network = carry_on(
            recipe,
            data,
            device,
            seed=int(settings.rng.integers(2**31)),
            start=None if past is None else past.network,
            extra=None if past is None else past.penalty(recipe.steps_per_epoch, settings),
            allowed=None if head.all() else np.tile(head, (len(task), 1)),
        )
        fit = _TaskFit(move(network, device), likelihood, task, head)
        gauss_newton = fit.gauss_newton(settings.rng)
        if past is not None:
            pairs = zip(gauss_newton, move(past.gauss_newton, device), strict=True)
            gauss_newton = [new + old for new, old in pairs]
        # The other tasks keep at most an equal share each, so this one gets at least the rest.
        share = math.ceil(settings.memory_size / (1 if past is None else 1 + len(past.heads)))
        held = 0 if past is None else np.bincount(past.memory.batch).clip(max=share - 1).sum()
        room = max(0, settings.memory_size - int(held))
        order = top_rows(fit.scores(gauss_newton, settings, room), len(task))
        if codes is not None:
            order = order[in_turns(codes[order])]
        memory = dataclasses.replace(task, target=to_numpy(fit.latent))
        memory, heads = memory.take(order[: settings.memory_size]), {int(task.batch[0]): head}
        if past is not None:
            memory, heads = past.memory.then(memory), past.heads | heads
        memory = memory.take(np.sort(in_turns(memory.batch)[: settings.memory_size]))
        heads = {number: heads[number] for number in np.unique(memory.batch).tolist()}
        return Tasks(network, likelihood, move(gauss_newton, CPU), memory, heads, str(device))

    def penalty(self, steps: int, settings: PastSettings) -> Extra:
        """What holds the network through the next task, whose epochs have this many steps."""
        network, gauss_newton = move((self.network, self.gauss_newton), settings.device)
        delta, memory = float(settings.model.prior_precision), self.memory
        on_weights = WeightTerm(network, gauss_newton, settings.anchor, delta)
        if not (len(memory) and settings.tau):
            return on_weights
        packs = pack_memory(
            _diagonal_posterior(network, gauss_newton, delta),
            network,
            self.likelihood,
            settings.hold,
            memory.X,
            memory.target,
            memory.batch,
            np.array([self.heads[number] for number in memory.batch.tolist()]),
        )
        on_function = FunctionTerm(packs, settings.tau, steps)
        return lambda module: on_function(module) + on_weights(module)

    def output(self, X: Matrix) -> Tensor:
        """``(m, C)`` on the CPU: a classifier's latent, or a regressor's expected target."""
        latent = move(self.network, surviving_device(self.device)).latent(X).cpu()
        return latent if self.likelihood.classifies else self.likelihood.mean(latent)

    @property
    def takes_tokens(self) -> bool:
        """Whether rows must be integers."""
        return self.network.tokens

    def attributes(self) -> dict[str, Any]:
        """The estimator's fitted attributes that only this mode has."""
        return {"module_": duplicate(self.network.module)}


def _head(task: Records, likelihood: Likelihood, multi_head: bool) -> Array:
    """The outputs that a task is trained on."""
    if multi_head and len(np.unique(task.y)) < 2:
        raise ValueError(
            "With multi_head=True a task learns to tell its own classes apart, but this one has "
            "only one class. Merge it with another task, or set multi_head=False."
        )
    if multi_head and likelihood.competing:
        return np.asarray(task.target.any(0))
    return np.ones(task.target.shape[1], dtype=bool)


def _diagonal_posterior(
    network: Network, gauss_newton: list[Tensor], delta: float
) -> kronecker.Kronecker:
    return kronecker.Kronecker(network, None, [1 / (block + delta) for block in gauss_newton])


class _TaskFit:
    """A network on the rows of the task that it has just learned."""

    def __init__(self, network: Network, likelihood: Likelihood, task: Records, head: Array):
        self._network, self._likelihood, self._task = network, likelihood, task
        self._head = to_tensor(head, network.device, None)
        self.latent = network.latent(task.X)
        self._parts = list(chunks(len(task), 4 * len(head) ** 2))
        traces = [formulas.trace(self._curvature(rows)) for rows in self._parts]
        self._lambda = to_numpy(torch.cat(traces))
        if not math.isfinite(self._lambda.sum()):
            raise ValueError("The network's outputs overflow. Lower lr, or scale X and y.")

    def _curvature(self, rows: slice | Tensor) -> Tensor:
        return self._likelihood.curvature(restricted(self.latent[rows], self._head))

    def gauss_newton(self, rng: np.random.Generator) -> list[Tensor]:
        task, device = self._task, self._network.device
        rows, chance = draw(task.weight * self._lambda, task.weight, CURVATURE_ROWS, rng)
        curvature = self._curvature(to_tensor(rows, device, None))
        weight = to_tensor(task.weight[rows] / chance, device)
        root = curvature_root(curvature, weight, self._likelihood)
        return kronecker.diagonal(self._network, task.X[rows], root, None)

    def scores(self, gauss_newton: list[Tensor], settings: PastSettings, room: int) -> Array:
        """Higher is better. Only the order of the first ``room`` rows need be good."""
        if settings.criterion == "lambda":
            return self._lambda
        if settings.criterion == "random":
            return settings.rng.random(len(self._task))
        delta = float(settings.model.prior_precision)
        posterior = _diagonal_posterior(self._network, gauss_newton, delta)
        if settings.criterion == "coverage":
            return self._coverage(posterior, room, settings.rng)
        parts = [
            formulas.leverage(posterior.variance(self._task.X[rows]), self._curvature(rows))
            for rows in self._parts
        ]
        return np.asarray(self._task.weight * to_numpy(torch.cat(parts)))

    def _coverage(
        self, posterior: kronecker.Kronecker, room: int, rng: np.random.Generator
    ) -> Array:
        """The picks come first, and then the other rows in a random order."""
        task, device, scores = self._task, self._network.device, rng.random(len(self._task))
        counts = task.weight * self._lambda**coverage.POWER
        rows, chance = draw(counts, task.weight, coverage.POOL_ROWS, rng)
        latent = restricted(self.latent[to_tensor(rows, device, None)], self._head)
        groups = task.codes[rows]
        along = coverage.directions(self._likelihood, latent, groups)
        if count := min(room, len(rows), coverage.MOST_PICKS):
            kernel = coverage.factored_kernel(posterior, task.X[rows], along)
            picks = coverage.cover(kernel, counts[rows] / chance, groups, count)
            scores[rows[picks]] = 1 + np.arange(count, 0, -1)
        return scores
