"""The two ways to train many models: in stacks on a device, or one by one under joblib."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any, TypeAlias, TypeVar

import numpy as np
import torch
from joblib.parallel import get_active_backend
from sklearn.utils.parallel import Parallel, delayed

from memorable.datamodel.running.learners import FrozenLearner, Learner
from memorable.devices import Array, is_out_of_memory, resolve_device
from memorable.fit import Fit, NotStackableError, Stack
from memorable.memory import chunks, free_bytes, require_memory

#: Masks ``(k, N)`` and seeds ``(k,)``.
Job: TypeAlias = tuple[Array, Array]
#: Outputs ``(k, columns)``, not finite where training failed, and the first error's text.
Result: TypeAlias = tuple[Array, str | None]
T = TypeVar("T")
#: Takes the learner, a job's fits (``None`` where training failed) and the first error's text.
Reader: TypeAlias = Callable[[Learner, list[Fit | None], str | None], T]


class Engine(ABC):
    """Trains the models of each job."""

    name: str
    #: The models that a job should hold.
    size: int

    def draws_per_job(self, n_draws: int, models_per_draw: int) -> int:
        """How to cut this many draws into jobs."""
        return max(1, self.size // models_per_draw)

    @abstractmethod
    def run(self, jobs: Iterable[Job]) -> Generator[Result]:
        """The result of each job, in order."""

    @abstractmethod
    def apply(self, function: Reader[T], jobs: Iterable[Job]) -> Generator[T]:
        """What ``function`` makes of each job's fits, where they were trained. It must pickle."""

    def close(self) -> None:  # noqa: B027
        """Free what the engine keeps outside this process."""


def choose_engine(
    name: str, learner: Learner, device: str | torch.device, n_jobs: int | None
) -> Engine:
    """The engine that ``name`` asks for, or joblib with a warning if that cannot be had.

    ``device`` is as the user gave it, since ``"auto"`` may mean another one on each worker.
    """
    if name == "stacked" or (name == "auto" and learner.stacks):
        try:
            if (backend := _dask_backend()) is not None and isinstance(learner, FrozenLearner):
                from memorable.datamodel.running.cluster import ClusterEngine

                return ClusterEngine(backend, learner, device)
            return StackedEngine(learner, learner.stack(), resolve_device(device))
        except (NotStackableError, MemoryError) as error:
            warnings.warn(
                f"Training one model at a time with joblib: {str(error).rstrip('.')}. Pass "
                "engine='joblib' to silence this.",
                UserWarning,
                stacklevel=4,
            )
    return JoblibEngine(learner, n_jobs)


def train_each(learner: Learner, masks: Array, seeds: Array) -> Result:
    """Train one model after another."""
    outputs, cause = np.full((len(masks), learner.full_outputs.size), np.nan), None
    for number, (mask, seed) in enumerate(zip(masks, seeds.tolist(), strict=True)):
        try:
            outputs[number] = learner.run(mask, seed)
        except Exception as error:  # any estimator may raise anything; the caller reports it
            if is_out_of_memory(error):
                raise
            cause = cause or f"{type(error).__name__}: {error}"
    return outputs, cause


def read_each(function: Reader[T], learner: Learner, masks: Array, seeds: Array) -> T:
    """Train one model after another, and hand them all to ``function``."""
    fits: list[Fit | None] = [None] * len(masks)
    cause = None
    for number, (mask, seed) in enumerate(zip(masks, seeds.tolist(), strict=True)):
        try:
            fits[number] = learner.refit(mask, seed)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            cause = cause or f"{type(error).__name__}: {error}"
    return function(learner, fits, cause)


class JoblibEngine(Engine):
    """One task per draw, on the active joblib backend."""

    name, size = "joblib", 1

    def __init__(self, learner: Learner, n_jobs: int | None) -> None:
        self.n_jobs, self._cleanup = n_jobs, ExitStack()
        self._source: Learner | str = learner
        if (backend := _dask_backend()) is not None:
            from memorable.datamodel.running.cluster import on_every_worker

            self._source = self._cleanup.enter_context(on_every_worker(backend.client, learner))

    def run(self, jobs: Iterable[Job]) -> Generator[Result]:
        return self._map(train_each, jobs)

    def apply(self, function: Reader[T], jobs: Iterable[Job]) -> Generator[T]:
        return self._map(partial(read_each, function), jobs)

    def _map(self, task: Callable[..., T], jobs: Iterable[Job]) -> Generator[T]:
        # Under Dask, joblib scatters a large argument, which is then lost with the worker that
        # holds it. It leaves a list alone.
        tasks = (delayed(_on_worker)(self._source, [task, *job]) for job in jobs)
        yield from Parallel(self.n_jobs, return_as="generator")(tasks)

    def close(self) -> None:
        self._cleanup.close()


def _on_worker(learner: Learner | str, call: list[Any]) -> Any:
    task, masks, seeds = call
    if isinstance(learner, str):
        from memorable.datamodel.running.cluster import fetch

        learner = fetch(learner)
    return task(learner, masks, seeds)


def _dask_backend() -> Any:
    backend = get_active_backend()[0]
    return backend if type(backend).__name__ == "DaskDistributedBackend" else None


class StackedEngine(Engine):
    """Stacks as large as is useful and fits in half the free memory."""

    name = "stacked"

    def __init__(self, learner: Learner, stack: Stack, device: torch.device) -> None:
        self.learner, self.stack = learner, stack
        each = stack.bytes_per_model + 4 * learner.measure.target.nbytes
        require_memory(each, "A stack of one model", "Use fewer queries", device)
        self.size = max(1, min(stack.best_size, free_bytes(device) // (2 * each)))

    def run(self, jobs: Iterable[Job]) -> Generator[Result]:
        for masks, seeds in jobs:
            outputs = np.concatenate(list(self._in_stacks(self._outputs, masks, seeds)))
            cause, failed = None, ~np.isfinite(outputs).all(1)
            if failed.any() and not self.learner.stochastic:
                # There is one optimum, so the model's own solver may find what the stack missed.
                outputs[failed], cause = train_each(self.learner, masks[failed], seeds[failed])
            yield outputs, cause

    def apply(self, function: Reader[T], jobs: Iterable[Job]) -> Generator[T]:
        for job in jobs:
            fits: list[Fit | None] = []
            for part in self._in_stacks(self.stack.fits, *job):
                if part is None:
                    yield read_each(function, self.learner, *job)
                    break
                fits += part
            else:
                yield function(self.learner, fits, None)

    def _in_stacks(
        self, train: Callable[[Array, Array], T], masks: Array, seeds: Array
    ) -> Generator[T]:
        """``train`` on one stack after another. One that runs out of memory is halved."""
        while count := min(self.size, len(masks)):
            try:
                result = train(masks[:count], seeds[:count])
            except (MemoryError, RuntimeError) as error:
                if not is_out_of_memory(error) or count == 1:
                    raise
                self.size = count // 2
            else:
                masks, seeds = masks[count:], seeds[count:]
                yield result

    def _outputs(self, masks: Array, seeds: Array) -> Array:
        latent = self.stack.train(masks, seeds)
        outputs = np.empty((len(masks), self.learner.full_outputs.size))
        # Small chunks stay in a processor's cache. Elsewhere each one costs a wait.
        cost = self.learner.measure.target.numel() * (16 if latent.is_cpu else 1)
        for part in chunks(len(masks), cost):
            outputs[part] = self.learner.outputs(latent[part])
        return outputs
