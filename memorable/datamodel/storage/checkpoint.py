"""The results of finished draws, kept in a folder so that a run can resume.

A run has a folder of its own, named by its key and seed. Each file in it is a NumPy archive
``STREAM-START-STOP.npz`` that stands alone, with no pickles in it: ``version``, ``label`` (its
own folder and name), ``probe`` (a few outputs of the full model) and ``values`` (one entry per
draw), or the sums of ``Snapshots`` in their place. The archive's checksums reveal damage.
An empty file ``made-from.DETAIL`` tells apart runs that have the same key.
"""

import errno
import os
import re
import time
import uuid
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from memorable.datamodel.subsets import Use
from memorable.devices import Array
from memorable.exceptions import UnreliableScoresWarning

FORMAT_VERSION = 1

# Results wait in memory for 1% of the time run so far, within these limits.
_SOONEST_SECONDS, _LATEST_SECONDS = 1.0, 60.0
_MOST_WAITING_BYTES = 2**26
_PROBED_OUTPUTS = 64
# A model has changed if an output moves by this share of their spread, and this of its own size.
_DRIFT, _ROUNDING = 1e-3, 1e-13


def prepare_folder(folder: Path, detail: str) -> Path | None:
    """Make the folder, or one beside it if that holds a run with another ``detail``.

    If the disk is full, warn, and give ``None`` unless it exists.
    """
    if any(
        mark.suffix != f".{detail}" for mark in folder.parent.glob(f"{folder.name}/made-from.*")
    ):
        folder = folder.with_name(f"{folder.name}-{detail}")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"made-from.{detail}").touch()
        trial = folder / f"{uuid.uuid4().hex}.partial"
        trial.touch()
        trial.unlink()
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            message = f"checkpoint must name a folder that can be written: {error}"
            raise ValueError(message) from error
        _warn_unwritten(folder, error)
    return folder if folder.is_dir() else None


def _warn_unwritten(folder: Path, error: OSError) -> None:
    warnings.warn(
        f"Finished subsets cannot be written to the checkpoint {folder} ({error}). The run goes "
        "on in memory; if it is interrupted, those subsets will be trained again.",
        UserWarning,
        stacklevel=3,
    )


class Archives:
    """The files of one run whose names start with one word."""

    def __init__(self, folder: Path, prefix: str, full_outputs: Array) -> None:
        self.folder, self.prefix = folder, prefix
        self.probe, self._width = full_outputs.ravel()[:_PROBED_OUTPUTS], full_outputs.shape[1]
        self._drift_reported = self._failure_reported = False

    def spans(self) -> list[tuple[int, int]]:
        """The draws that each file claims to hold, in order."""
        pattern = re.compile(rf"{self.prefix}-(\d{{9,}})-(\d{{9,}})\.npz")
        matches = (pattern.fullmatch(name) for name in os.listdir(self.folder))
        return sorted((int(match[1]), int(match[2])) for match in matches if match)

    def read(self, start: int, stop: int) -> dict[str, Array] | None:
        """One file's arrays. A damaged file is named and removed, and gives ``None``."""
        path = self.path(start, stop)
        try:
            with path.open("rb") as file, np.load(file, allow_pickle=False) as archive:
                version = int(archive["version"])
                if version <= FORMAT_VERSION:
                    arrays = {name: archive[name] for name in archive if name != "version"}
                    probe, count = (
                        arrays.pop("probe"),
                        len(arrays.get("values", range(start, stop))),
                    )
                    if arrays.pop("label") != self._label(path) or count != stop - start:
                        raise ValueError("it belongs to other subsets")
        except (PermissionError, MemoryError):
            raise
        except Exception as error:  # zipfile, zlib and NumPy each have their own ways to fail
            warnings.warn(
                f"The checkpoint file {path} is damaged ({type(error).__name__}); its subsets "
                "will be trained again.",
                UserWarning,
                stacklevel=2,
            )
            path.unlink(missing_ok=True)
            return None
        if version > FORMAT_VERSION:
            raise ValueError(
                f"{path} has checkpoint format {version}, and this release reads formats up to "
                f"{FORMAT_VERSION}. Upgrade scikit-memorable."
            )
        self._check_drift(probe)
        return arrays

    def write(self, start: int, stop: int, arrays: dict[str, Array]) -> bool:
        """Write a file, whole or not at all, and say whether it is there."""
        path, partial = self.path(start, stop), self.folder / f"{uuid.uuid4().hex}.partial"
        heading = {"version": FORMAT_VERSION, "label": self._label(path), "probe": self.probe}
        contents: dict[str, Any] = heading | arrays
        try:
            with partial.open("wb") as file:
                np.savez(file, **contents)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        except OSError as error:
            if not self._failure_reported:
                _warn_unwritten(self.folder, error)
            self._failure_reported = True
            return False
        finally:
            with suppress(OSError):
                partial.unlink()
        return True

    def path(self, start: int, stop: int) -> Path:
        """The file of these draws."""
        return self.folder / f"{self.prefix}-{start:09d}-{stop:09d}.npz"

    def _label(self, path: Path) -> str:
        return f"{self.folder.name}/{path.name}"

    def _check_drift(self, probe: Array) -> None:
        """Notice what a key cannot see, such as a library whose defaults have changed."""
        gap, drifted = np.abs(probe - self.probe), False
        for column in range(min(self._width, len(probe))):  # each output has a scale of its own
            values = probe[column :: self._width]
            spread = np.median(np.abs(values - np.median(values)))
            allowed = _DRIFT * spread + _ROUNDING * np.abs(values)
            drifted |= (gap[column :: self._width] > allowed).any()
        if drifted and not self._drift_reported:
            self._drift_reported = True
            warnings.warn(
                f"The model fitted on all rows differs, by up to {gap.max():.3g}, from the one "
                f"that wrote {self.folder}. Unless its training is random, a library or a function "
                "that it calls has changed: then delete that folder and fit again.",
                UnreliableScoresWarning,
                stacklevel=2,
            )


class Checkpoint:
    """The results of one stream of one run."""

    def __init__(self, folder: Path, stream: Use, full_outputs: Array) -> None:
        self.archives = Archives(folder, stream.name.lower(), full_outputs)
        self._waiting: list[Array] = []
        self._start = self._stop = 0
        self._began = self._written = time.monotonic()

    def read(self, start: int, stop: int) -> Array | None:
        """One file's values, unless it is damaged."""
        arrays = self.archives.read(start, stop)
        return None if arrays is None else arrays["values"]

    def add(self, start: int, values: Array) -> None:
        """Keep the values of the draws from ``start`` on; they reach the disk soon."""
        if start != self._stop:
            self.flush()
        if not self._waiting:
            self._start = start
        self._waiting.append(values)
        self._stop = start + len(values)
        now = time.monotonic()
        patience = np.clip((now - self._began) / 100, _SOONEST_SECONDS, _LATEST_SECONDS)
        size = (self._stop - self._start) * values[0].nbytes
        if now - self._written >= patience or size >= _MOST_WAITING_BYTES:
            self.flush()

    def flush(self) -> None:
        """Write what is waiting."""
        if self._waiting:
            values, self._waiting = np.concatenate(self._waiting), []
            self.archives.write(self._start, self._start + len(values), {"values": values})
            self._written = time.monotonic()


# Writing may take this share of a run's time.
_WRITING_SHARE = 0.05


class Snapshots:
    """The sums behind an averaged guide, as ``guide-0-STOP.npz``.

    Sums cannot be taken apart, so a file serves a run that goes as far as it or further. Each file
    that a ``fit`` writes replaces the one that it wrote before.
    """

    def __init__(self, archives: Archives) -> None:
        self.archives = archives
        self._last: int | None = None
        self._due = 0.0

    def latest(self, after: int, limit: int) -> tuple[int, dict[str, Array]] | None:
        """The furthest sums past ``after`` draws and within ``limit``, with their draws."""
        for start, stop in reversed(self.archives.spans()):
            if after < stop <= limit and (arrays := self.archives.read(start, stop)) is not None:
                return stop, arrays
        return None

    def keep(self, n_draws: int, arrays: dict[str, Array], *, now: bool) -> None:
        """Write the sums over the first ``n_draws`` draws, ``now`` or if it is time to."""
        began = time.monotonic()
        if n_draws == self._last or not (now or began >= self._due):
            return
        if self.archives.write(0, n_draws, arrays):
            if self._last is not None:
                with suppress(OSError):
                    self.archives.path(0, self._last).unlink()
            self._last = n_draws
        self._due = began + (time.monotonic() - began) / _WRITING_SHARE
