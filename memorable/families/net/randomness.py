"""Seeds, and private random streams for code that draws from torch's process-wide generator."""

import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from sklearn.utils import check_random_state

from memorable.devices import CPU

_LOCK = threading.RLock()

#: The separate uses of one seed.
WEIGHTS, ORDER, NOISE, SIZES = range(4)


def draw_seed(random_state: Any) -> int:
    """The seed of a fit. ``None`` takes fresh entropy, and so leaves NumPy's generator alone."""
    if random_state is None or isinstance(random_state, np.random.Generator):
        return int(np.random.default_rng(random_state).integers(2**31))
    try:
        return int(check_random_state(random_state).randint(2**31))
    except ValueError as error:
        raise ValueError(f"random_state={random_state!r} cannot be used: {error}") from error


def generator(seed: int, use: int, device: torch.device = CPU) -> torch.Generator:
    """A torch generator for one use of a seed."""
    state = np.random.SeedSequence([seed, use]).generate_state(1)
    return torch.Generator(device).manual_seed(int(state[0]))


# How many threads are within ``undisturbed``, and the states that the first of them found.
_VISITS: list[tuple[Any, Any, list[torch.Tensor]]] = []


@contextmanager
def undisturbed(seed: int | None = None) -> Iterator[None]:
    """Put the global generators of Python, NumPy and torch back afterwards. Also a decorator.

    A ``seed`` sets them first. Threads may be inside together, and the last one out restores.
    """
    with _LOCK:
        defaults = [torch.default_generator, *torch.cuda.default_generators]  # of the GPUs in use
        states = [each.get_state() for each in defaults]
        found = random.getstate(), np.random.get_state(), states  # noqa: NPY002
        _VISITS.append(_VISITS[0] if _VISITS else found)
        if seed is not None:
            random.seed(seed)
            np.random.seed(seed)  # noqa: NPY002
            for each in defaults:
                each.manual_seed(seed)
    try:
        yield
    finally:
        with _LOCK:
            first = _VISITS.pop()
            python, numpy, own = found if _VISITS else first
            random.setstate(python)
            np.random.set_state(numpy)  # noqa: NPY002
            for each, state in zip(defaults, own, strict=False):
                each.set_state(state)


class PrivateRandom:
    """Within ``with stream:``, torch's default generators give this stream's next numbers.

    Layers such as dropout take no generator, so the default one is borrowed and then put back as
    it was. One thread borrows it at a time; keep the block short.
    """

    def __init__(self, seed: int, use: int, device: torch.device = CPU) -> None:
        self._defaults = [torch.default_generator]
        if device.type == "cuda":
            self._defaults.append(torch.cuda.default_generators[device.index])
        self._states = [generator(seed, use, each.device).get_state() for each in self._defaults]

    def _swap(self) -> None:
        waiting, self._states = self._states, [each.get_state() for each in self._defaults]
        for default, state in zip(self._defaults, waiting, strict=True):
            default.set_state(state)

    def __enter__(self) -> None:
        _LOCK.acquire()
        self._swap()

    def __exit__(self, *exception: object) -> None:
        try:
            self._swap()
        finally:
            _LOCK.release()
