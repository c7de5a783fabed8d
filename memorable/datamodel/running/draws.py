"""Getting the result of every draw, in order: from a checkpoint, or else by training."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from memorable.datamodel.running.engines import Engine
from memorable.datamodel.storage.checkpoint import Checkpoint
from memorable.datamodel.subsets import BLOCK, Sampler
from memorable.devices import Array
from memorable.exceptions import UnreliableScoresWarning

# A run is given up when this share of its draws has failed, or its first few all have.
_MOST_FAILED, _FIRST_FEW = 0.25, 8

#: Reduces outputs ``(draws, subsets, repeats, columns)`` to what is kept of each draw.
Summary = Callable[[Array], Array]
#: The summaries of draws that were trained already, by their numbers.
Known = dict[int, Array]

_RARE_CATEGORY = (
    ' A subset may lack a rare category, so give the encoder handle_unknown="ignore" (for an '
    'OrdinalEncoder, "use_encoded_value"). Or pass an X_query without rare categories, and '
    "self_influence=False, since otherwise every candidate is predicted too."
)


@dataclass
class Runner:
    """Runs the draws of one ``fit``, and counts what was trained and what failed."""

    engine: Engine
    #: The draws of all streams that this run will ask for.
    n_planned: int
    progress: Any
    folder: Path | None
    full_outputs: Array
    n_fits: int = 0
    n_done: int = 0
    n_failed: int = 0
    cause: str | None = None

    def blocks(
        self, sampler: Sampler, start: int, stop: int, summarize: Summary, known: Known
    ) -> Iterator[tuple[Array, Array]]:
        """The masks and summaries of the draws in this range, without those that failed."""
        for values in _in_blocks(self._results(sampler, start, stop, summarize, known)):
            masks, good = sampler.masks(start, start + len(values)), _succeeded(values)
            start += len(values)
            if good.all():
                yield masks, values
            elif good.any():
                yield masks[good], values[good]

    def warn_if_failed(self) -> None:
        """Say how many draws were left out."""
        if self.n_failed:
            warnings.warn(
                f"{self.failures()} They are left out, which biases the weights if failing "
                "depends on the rows in a subset.",
                UnreliableScoresWarning,
                stacklevel=4,
            )

    def _results(
        self, sampler: Sampler, start: int, stop: int, summarize: Summary, known: Known
    ) -> Iterator[Array]:
        if self.folder is None:
            yield from self._train(sampler, start, stop, summarize, known)
            return
        checkpoint = Checkpoint(self.folder, sampler.stream, self.full_outputs)
        for first, last in [*checkpoint.archives.spans(), (stop, stop)]:
            gap = min(first, stop)
            try:
                for values in self._train(sampler, start, gap, summarize, known):
                    for lo, hi in _stretches(_succeeded(values)):  # a rerun tries failures again
                        checkpoint.add(start + lo, values[lo:hi])
                    start += len(values)
                    yield values
            finally:
                checkpoint.flush()
            if start < min(last, stop) and (stored := checkpoint.read(first, last)) is not None:
                stored = stored[start - first : stop - first]
                start, self.n_done = start + len(stored), self.n_done + len(stored)
                self.progress.total -= len(stored) * sampler.size * sampler.n_repeats
                yield stored

    def _train(
        self, sampler: Sampler, start: int, stop: int, summarize: Summary, known: Known
    ) -> Iterator[Array]:
        for number in [each for each in sorted(known) if start <= each < stop]:
            yield from self._run(sampler, start, number, summarize)
            self.progress.total -= sampler.size * sampler.n_repeats
            self._count(_succeeded(known[number][None]), None)
            yield known[number][None]
            start = number + 1
        yield from self._run(sampler, start, stop, summarize)

    def _run(self, sampler: Sampler, start: int, stop: int, summarize: Summary) -> Iterator[Array]:
        if start >= stop:
            return
        step = self.engine.draws_per_job(stop - start, sampler.size * sampler.n_repeats)
        jobs = (sampler.fits(first, min(first + step, stop)) for first in range(start, stop, step))
        with closing(self.engine.run(jobs)) as results:
            for outputs, cause in results:
                with np.errstate(invalid="ignore", over="ignore"):
                    shape = (-1, sampler.size, sampler.n_repeats, outputs.shape[1])
                    values = summarize(outputs.reshape(shape))
                self.n_fits += len(outputs)
                self.progress.update(len(outputs))
                self._count(_succeeded(values), cause)
                yield values

    def _count(self, good: Array, cause: str | None) -> None:
        self.n_done += len(good)
        self.n_failed += int((~good).sum())
        self.cause = self.cause or cause
        if self.n_failed > _MOST_FAILED * self.n_planned or (
            self.n_failed == self.n_done >= _FIRST_FEW
        ):
            raise ValueError(f"{self.failures()} That is too many to estimate weights.")

    def failures(self) -> str:
        """How many draws failed, and why."""
        cause = self.cause or "it diverged, or gave non-finite outputs"
        advice = _RARE_CATEGORY if "unknown categor" in cause else ""
        return (
            f"Training failed on {self.n_failed} of {self.n_done} subsets or pairs of subsets "
            f"({cause.rstrip('.')}).{advice}"
        )


def _succeeded(values: Array) -> Array:
    return np.asarray(np.isfinite(values).all((1, 2)))


def _stretches(flags: Array) -> list[list[int]]:
    """The start and stop of each unbroken stretch of true values."""
    edges = np.flatnonzero(np.diff(flags, prepend=False, append=False))
    stretches: list[list[int]] = edges.reshape(-1, 2).tolist()
    return stretches


def _in_blocks(parts: Iterable[Array]) -> Iterator[Array]:
    waiting, count = [], 0
    for part in parts:
        while len(part):
            waiting.append(part[: BLOCK - count])
            part, count = part[BLOCK - count :], count + len(waiting[-1])
            if count == BLOCK:
                yield waiting[0] if len(waiting) == 1 else np.concatenate(waiting)
                waiting, count = [], 0
    if waiting:
        yield np.concatenate(waiting)
