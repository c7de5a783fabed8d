"""The two ways to train many models: in stacks on one device, or one by one under joblib."""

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
from memorable.devices import Array, is_out_of_memory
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

    @abstractmethod
    def run(self, jobs: Iterable[Job]) -> Generator[Result]:
        """The result of each job, in order."""

    @abstractmethod
    def apply(self, function: Reader[T], jobs: Iterable[Job]) -> Generator[T]:
        """What ``function`` makes of each job's fits, where they were trained. It must pickle."""

    def close(self) -> None:  # noqa: B027
        """Free what the engine keeps outside this process."""


def choose_engine(name: str, learner: Learner, device: torch.device, n_jobs: int | None) -> Engine:
    """The engine that ``name`` asks for, or joblib with a warning if that cannot be had."""
    could_stack = isinstance(learner, FrozenLearner) and _dask_client() is None
    if name == "stacked" or (name == "auto" and could_stack):
        try:
            return StackedEngine(learner, learner.stack(), device)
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
            outputs[number] = learner.outputs(learner.latent(mask, seed))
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
        if (client := _dask_client()) is not None:
            from memorable.datamodel.running.cluster import on_every_worker

            self._source = self._cleanup.enter_context(on_every_worker(client, learner))

    def run(self, jobs: Iterable[Job]) -> Generator[Result]:
        return self._map(train_each, jobs)

    def apply(self, function: Reader[T], jobs: Iterable[Job]) -> Generator[T]:
        return self._map(partial(read_each, function), jobs)

    def _map(self, task: Callable[..., T], jobs: Iterable[Job]) -> Generator[T]:
        tasks = (delayed(_on_worker)(task, self._source, *job) for job in jobs)
        yield from Parallel(self.n_jobs, return_as="generator")(tasks)

    def close(self) -> None:
        self._cleanup.close()


def _on_worker(task: Callable[..., T], learner: Learner | str, masks: Array, seeds: Array) -> T:
    if isinstance(learner, str):
        from memorable.datamodel.running.cluster import fetch

        learner = fetch(learner)
    return task(learner, masks, seeds)


def _dask_client() -> Any:
    backend = get_active_backend()[0]
    return backend.client if type(backend).__name__ == "DaskDistributedBackend" else None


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
            outputs, done = np.empty((len(masks), self.learner.full_outputs.size)), 0
            while done < len(masks):
                part = slice(done, min(done + self.size, len(masks)))
                try:
                    self._train(masks[part], seeds[part], outputs[part])
                    done = part.stop
                except (MemoryError, RuntimeError) as error:
                    if not is_out_of_memory(error) or part.stop - done == 1:
                        raise
                    self.size = (part.stop - done) // 2
            cause, failed = None, ~np.isfinite(outputs).all(1)
            if failed.any() and not self.learner.stochastic:
                # There is one optimum, so the model's own solver may find what the stack missed.
                outputs[failed], cause = train_each(self.learner, masks[failed], seeds[failed])
            yield outputs, cause

    def apply(self, function: Reader[T], jobs: Iterable[Job]) -> Generator[T]:
        for job in jobs:
            fits = self.stack.fits(*job)
            if fits is None:
                yield read_each(function, self.learner, *job)
            else:
                yield function(self.learner, fits, None)

    def _train(self, masks: Array, seeds: Array, outputs: Array) -> None:
        latent = self.stack.train(masks, seeds)
        for part in chunks(len(masks), 16 * self.learner.measure.target.numel()):
            outputs[part] = self.learner.outputs(latent[part])
