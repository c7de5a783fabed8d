"""Stacks on the workers of a Dask cluster, each of which gets the data once.

The data travels as a worker plugin, which the scheduler hands to every worker once, and to any
that starts later. Dask would move scattered data around, and lose it with the worker that held it.
"""

import copy
import math
import threading
import uuid
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import count, islice
from typing import Any

import numpy as np
import torch
from distributed import WorkerPlugin, as_completed, get_worker

from memorable.datamodel.learner import Learner
from memorable.datamodel.running.engines import (
    Engine,
    Job,
    JoblibEngine,
    Reader,
    Result,
    StackedEngine,
    T,
)
from memorable.devices import Array, resolve_device

# The jobs for each thread that may be running, queued, or waiting to be read in their turn.
_JOBS_AHEAD = 3
# joblib runs the tasks in the caller's process where the cluster has only one thread.
_AT_HOME: dict[str, Any] = {}


class _Holder(WorkerPlugin):  # type: ignore[misc]
    def __init__(self, value: Any) -> None:
        self.value = value


@contextmanager
def on_every_worker(client: Any, value: Any) -> Iterator[str]:
    """Yield the name under which tasks can ``fetch`` the value."""
    name = f"memorable-{uuid.uuid4().hex}"
    client.register_plugin(_Holder(value), name=name)
    _AT_HOME[name] = value
    try:
        yield name
    finally:
        del _AT_HOME[name]
        client.unregister_worker_plugin(name)


def fetch(name: str) -> Any:
    """This process's copy."""
    return _AT_HOME[name] if name in _AT_HOME else get_worker().plugins[name].value


class JoblibOnCluster(JoblibEngine):
    """One model at a time, on workers that have the learner already."""

    def __init__(self, backend: Any, learner: Learner, n_jobs: int | None) -> None:
        self.n_jobs, self._cleanup = n_jobs, ExitStack()
        self._source = partial(
            fetch, self._cleanup.enter_context(on_every_worker(backend.client, learner))
        )

    def close(self) -> None:
        self._cleanup.close()


class _Workplace:
    """What a worker holds: the learner, and an engine for each of its threads."""

    def __init__(self, learner: Learner, device: str | torch.device) -> None:
        self._learner, self._device = learner, device
        self._engines: dict[int, StackedEngine] = {}

    def engine(self) -> StackedEngine:
        thread = threading.get_ident()
        if thread not in self._engines:
            learner, device = copy.copy(self._learner), resolve_device(self._device)
            learner.plan = learner.plan.on(device)
            self._engines[thread] = StackedEngine(learner, learner.stack(), device)
        return self._engines[thread]


def _stack_size(name: str) -> int:
    return int(fetch(name).engine().size)


def _work(name: str, function: Reader[T] | None, bits: Array, n: int, seeds: Array) -> Any:
    engine, jobs = fetch(name).engine(), [(np.unpackbits(bits, 1, n).view(bool), seeds)]
    return next(engine.run(jobs) if function is None else engine.apply(function, jobs))


class ClusterEngine(Engine):
    """One task for each stack. It goes out as masks and seeds, and no model comes back.

    The tasks go to the backend's client itself. joblib would merge them, and would keep them all
    in this process if the cluster had only one thread.
    """

    name = "stacked"

    def __init__(self, backend: Any, learner: Learner, device: str | torch.device) -> None:
        self._backend, self._n_threads = backend, max(1, backend.effective_n_jobs(-1))
        with ExitStack() as cleanup:
            workplace = _Workplace(learner, device)
            self._name = cleanup.enter_context(on_every_worker(backend.client, workplace))
            self.size = min(self._in_order([partial(_stack_size, self._name)] * self._n_threads))
            self._cleanup = cleanup.pop_all()

    def draws_per_job(self, n_draws: int, models_per_draw: int) -> int:
        """As many as can be, if every thread is to train as many stacks as any other."""
        most = super().draws_per_job(n_draws, models_per_draw)
        rounds = math.ceil(n_draws / (self._n_threads * most))
        return math.ceil(n_draws / (self._n_threads * rounds))

    def run(self, jobs: Iterable[Job]) -> Generator[Result]:
        return self._in_order(self._task(None, *job) for job in jobs)

    def apply(self, function: Reader[T], jobs: Iterable[Job]) -> Generator[T]:
        return self._in_order(self._task(function, *job) for job in jobs)

    def close(self) -> None:
        self._cleanup.close()

    def _task(self, function: Reader[T] | None, masks: Array, seeds: Array) -> Callable[[], Any]:
        return partial(_work, self._name, function, np.packbits(masks, 1), masks.shape[1], seeds)

    def _in_order(self, tasks: Iterable[Callable[[], T]]) -> Generator[T]:
        """The results. Each is fetched once it is ready, so that it outlives its worker."""
        backend, numbered = self._backend, enumerate(tasks)
        running: dict[Any, int] = {}
        ready: dict[int, T] = {}
        finished = as_completed(loop=backend.client.loop, with_results=True)
        try:
            for wanted in count():
                room = _JOBS_AHEAD * self._n_threads - len(running) - len(ready)
                for number, task in islice(numbered, room):
                    future = backend.client.submit(task, pure=False, **backend.submit_kwargs)
                    running[future] = number
                    finished.add(future)
                if not running and not ready:
                    return
                while wanted not in ready:
                    with backend.retrieval_context():  # frees this thread, if it is a worker's
                        future, result = next(finished)
                    if future.cancelled():  # which comes as a result, unlike other errors
                        raise RuntimeError("The Dask cluster cancelled a stack, or was closed.")
                    ready[running.pop(future)] = result
                    future.release()
                yield ready.pop(wanted)
        finally:
            backend.client.cancel(list(running))
