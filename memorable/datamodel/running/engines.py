"""The two ways to train many models: in stacks on a device, or one by one under joblib."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable
from functools import partial
from typing import Any, TypeAlias, TypeVar

import numpy as np
import torch
from sklearn.utils.parallel import Parallel, delayed

from memorable.datamodel.learner import Learner
from memorable.devices import Array, is_out_of_memory
from memorable.fit import Fit, NotStackableError, Stack
from memorable.memory import cause_of_failure, chunks, fits_in_memory, free_bytes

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


def all_outputs(learner: Learner, fits: list[Fit | None], cause: str | None) -> Result:
    """The ``Reader`` that gives what is recorded."""
    outputs = np.full((len(fits), learner.full_outputs.size), np.nan)
    for number, fit in enumerate(fits):
        try:
            outputs[number] = np.nan if fit is None else learner.outputs_of(fit)
        except Exception as error:
            failure = cause_of_failure(error)
            cause = cause or failure
    return outputs, cause


def read_each(function: Reader[T], learner: Learner, masks: Array, seeds: Array) -> T:
    """Train one model after another, and hand them all to ``function``."""
    fits: list[Fit | None] = [None] * len(masks)
    cause = None
    for number, (mask, seed) in enumerate(zip(masks, seeds.tolist(), strict=True)):
        try:
            fits[number] = learner.refit(mask, seed)
        except Exception as error:
            failure = cause_of_failure(error)
            cause = cause or failure
    return function(learner, fits, cause)


class JoblibEngine(Engine):
    """One task per draw, on the active joblib backend."""

    name, size = "joblib", 1

    def __init__(self, learner: Learner, n_jobs: int | None) -> None:
        self.n_jobs = n_jobs
        #: What gives a worker the learner.
        self._source: Callable[[], Learner] = partial(_itself, learner)

    def run(self, jobs: Iterable[Job]) -> Generator[Result]:
        return self.apply(all_outputs, jobs)

    def apply(self, function: Reader[T], jobs: Iterable[Job]) -> Generator[T]:
        # Under Dask, joblib scatters a large argument, which is then lost with the worker that
        # holds it. It leaves a list alone.
        tasks = (delayed(_on_worker)(self._source, [function, *job]) for job in jobs)
        yield from Parallel(self.n_jobs, return_as="generator")(tasks)


def _itself(learner: Learner) -> Learner:
    return learner


def _on_worker(source: Callable[[], Learner], call: list[Any]) -> Any:
    function, masks, seeds = call
    return read_each(function, source(), masks, seeds)


class StackedEngine(Engine):
    """Stacks as large as is useful and fits in half the free memory."""

    name = "stacked"

    def __init__(self, learner: Learner, stack: Stack, device: torch.device) -> None:
        self.learner, self.stack = learner, stack
        each = stack.bytes_per_model + 4 * learner.measure.target.nbytes
        if not fits_in_memory(each, device):
            raise NotStackableError("A stack of one model would not fit in memory.")
        self.size = max(1, min(stack.best_size, free_bytes(device) // (2 * each)))

    def run(self, jobs: Iterable[Job]) -> Generator[Result]:
        for masks, seeds in jobs:
            outputs = np.concatenate(list(self._in_stacks(self._outputs, masks, seeds)))
            cause, failed = None, ~np.isfinite(outputs).all(1)
            if failed.any() and not self.learner.stochastic:
                # There is one optimum, so the model's own solver may find what the stack missed.
                outputs[failed], cause = read_each(
                    all_outputs, self.learner, masks[failed], seeds[failed]
                )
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
