"""How much memory is free, refusing what cannot fit, and cutting work into chunks."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import torch
from scipy import sparse

from memorable.devices import CPU, evict, is_out_of_memory
from memorable.rows import Matrix

#: The float64 values that one chunk of intermediate results may hold (32 MB).
CHUNK_VALUES = 2**22

# Requests below this size are granted without asking the operating system.
_NEGLIGIBLE_BYTES = 2**24

# Work that takes n bytes needs room beside them for its chunks: n more, and at most this.
_MOST_SPARE_BYTES = 2**28

_OWN_CGROUPS, _CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# For cgroups v2 and v1, by controller: the limit, the usage, and the cache that can be reclaimed.
_CGROUP_FILES = {
    "": ("memory.max", "memory.current", "inactive_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


def chunks(n_rows: int, values_per_row: int, most_rows: int | None = None) -> Iterator[slice]:
    """Slices over ``n_rows`` rows, each within ``CHUNK_VALUES`` and ``most_rows``."""
    size = max(1, min(CHUNK_VALUES // max(1, values_per_row), most_rows or n_rows))
    for start in range(0, n_rows, size):
        yield slice(start, min(start + size, n_rows))


def free_bytes(device: torch.device = CPU) -> int:
    """What this process can still allocate, within container and address-space limits."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    free = [int(psutil.virtual_memory().available), *_free_in_cgroups()]
    if hasattr(psutil, "RLIMIT_AS"):
        process = psutil.Process()
        cap = process.rlimit(psutil.RLIMIT_AS)[0]
        if cap != psutil.RLIM_INFINITY:
            free.append(cap - process.memory_info().vms)
    return max(0, min(free))


def _free_in_cgroups() -> Iterator[int]:
    """What is left under each limit, from this process's own cgroup up to the root.

    A container has its limit at the root. Slurm and systemd set theirs further down.
    """
    for line in _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else ():
        _, controller, name = line.split(":", 2)
        own = Path(name.lstrip("/"))
        for group in (own, *own.parents) if controller in _CGROUP_FILES else ():
            folder, (limit, usage, cache) = (
                _CGROUP_ROOT / controller / group,
                _CGROUP_FILES[controller],
            )
            with suppress(OSError, ValueError, KeyError):  # no such cgroup, or its limit is "max"
                cap = int((folder / limit).read_text())
                stats = dict(
                    each.split() for each in (folder / "memory.stat").read_text().splitlines()
                )
                yield cap - int((folder / usage).read_text()) + int(stats[cache])


def fits_in_memory(n_bytes: float, device: torch.device = CPU) -> bool:
    """Whether ``n_bytes`` more can be allocated, with room left to work on them.

    The state that fitted models keep on the device gives way if that helps.
    """
    if n_bytes < _NEGLIGIBLE_BYTES or _with_spare(n_bytes) <= free_bytes(device):
        return True
    return evict(device) and fits_in_memory(n_bytes, device)


def _with_spare(n_bytes: float) -> float:
    return n_bytes + min(n_bytes, _MOST_SPARE_BYTES)


def require_memory(n_bytes: float, what: str, remedy: str, device: torch.device = CPU) -> None:
    """Raise a ``MemoryError`` with the size and the remedy, unless ``n_bytes`` are free."""
    if not fits_in_memory(n_bytes, device):
        raise MemoryError(
            f"{what} would need {_with_spare(n_bytes) / 1e9:,.2f} GB, and "
            f"{free_bytes(device) / 1e9:,.2f} GB are free on {device}. {remedy}"
        )


@contextmanager
def explaining_shortage(what: str, remedy: str) -> Iterator[None]:
    """Where no estimate foresaw an allocator's error, give the remedy in its place."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error) or "GB are free" in str(error):
            raise
        raise MemoryError(
            f"{what} needs more memory than there is: {free_bytes() / 1e9:,.2f} GB are free on "
            f"cpu. {remedy}"
        ) from error


def as_dense(X: Matrix) -> Matrix:
    """Sparse rows as an array, unless that cannot fit; other rows as they are."""
    if not sparse.issparse(X):
        return X
    size = math.prod(X.shape) * X.dtype.itemsize
    remedy = "Use fewer rows or columns, or a linear model, which keeps them sparse."
    require_memory(size, "X as a dense array", remedy)
    return X.toarray()


def require_room_for_blocks(n_rows: int, n_classes: int) -> None:
    """Refuse a classifier whose curvatures and variances would not fit."""
    require_memory(
        8 * 5 * n_rows * n_classes**2,
        f"Class-by-class blocks for {n_rows:,} rows and {n_classes:,} classes",
        "Use fewer rows or merge classes. If y is a quantity, use a regressor.",
    )


def cause_of_failure(error: Exception) -> str:
    """Why a refit failed, for a report. A lack of memory is no fault of its rows, and is raised."""
    if is_out_of_memory(error):
        raise error
    return f"{type(error).__name__}: {error}"
