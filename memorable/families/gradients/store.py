"""Named arrays, in memory or in a folder that survives a kill."""

import os
import shutil
import tempfile
import time
import uuid
import warnings
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from xxhash import xxh3_64

from memorable.codec import stored
from memorable.devices import Array

_PIECE_BYTES = 2**24
# A half-written file of this age was left by a run that was killed.
_ABANDONED_SECONDS = 3600


@stored("gradients.store")
class Store:
    """A file appears whole or not at all, and its name holds its checksum."""

    def __init__(self, folder: Path | None = None) -> None:
        self.folder, self._temporary = folder, False
        self._held: dict[str, Array] = {}
        self._sound: dict[str, Path] = {}
        if folder is not None:
            folder.mkdir(parents=True, exist_ok=True)
            for each in folder.glob("*.partial"):
                with suppress(OSError):
                    if each.stat().st_mtime < time.time() - _ABANDONED_SECONDS:
                        each.unlink()

    @classmethod
    def temporary(cls) -> "Store":
        """In a folder that lasts as long as it does."""
        store = cls(folder := Path(tempfile.mkdtemp(prefix="memorable-")))
        store._temporary = True
        weakref.finalize(store, _remove, folder, os.getpid())
        return store

    @property
    def n_bytes(self) -> int:
        """Of its files."""
        return sum(x.stat().st_size for x in self.folder.glob("*.npy")) if self.folder else 0

    def require_room(self, n_bytes: float) -> None:
        """Refuse early what the disk cannot hold."""
        if self.folder is not None and n_bytes > (free := shutil.disk_usage(self.folder).free):
            raise OSError(
                f"The sketches need {n_bytes / 1e9:,.1f} GB, and {free / 1e9:,.1f} GB are free in "
                f"{self.folder}. Pass a store on a larger disk, or a smaller sketch_size."
            )

    def __contains__(self, name: str) -> bool:
        if name in self._held or name in self._sound or self.folder is None:
            return name in self._held or name in self._sound
        versions = self.folder.glob(f"{name}.*.npy")
        for path in sorted(versions, key=lambda each: -each.stat().st_mtime):
            if path.suffixes[0] == f".{_checksum(path)}":
                self._sound[name] = path
                return True
            warnings.warn(f"{path} is damaged, and is computed again.", UserWarning, stacklevel=2)
            path.unlink(missing_ok=True)
        return False

    def __getitem__(self, name: str) -> Array:
        """It must not be written to. From a folder, only the parts that are used are read."""
        if name in self._held:
            return self._held[name]
        if name not in self or not self._sound[name].exists():
            raise FileNotFoundError(f"{self.folder} has lost {name!r}. Call from_torch again.")
        return np.asarray(np.load(self._sound[name], mmap_mode="c", allow_pickle=False))

    def __setitem__(self, name: str, values: Array) -> None:
        if self.folder is None:
            self._held[name] = values
            return
        partial = self.folder / f"{uuid.uuid4().hex}.partial"
        try:
            with partial.open("wb") as file:
                np.save(file, values, allow_pickle=False)
            self._sound[name] = partial.replace(self.folder / f"{name}.{_checksum(partial)}.npy")
        finally:
            partial.unlink(missing_ok=True)

    def __getstate__(self) -> dict[str, Any]:
        if self.folder is not None and not self._temporary:
            return {"folder": str(self.folder), "held": {}}
        return {"folder": None, "held": {name: self[name] for name in (*self._held, *self._sound)}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.folder = None if state["folder"] is None else Path(state["folder"])
        self._held, self._sound, self._temporary = state["held"], {}, False


def _checksum(path: Path) -> str:
    digest = xxh3_64()
    with path.open("rb") as file:
        while piece := file.read(_PIECE_BYTES):
            digest.update(piece)
    return digest.hexdigest()


def _remove(folder: Path, owner: int) -> None:
    if os.getpid() == owner:  # and not a fork of it
        shutil.rmtree(folder, ignore_errors=True)
