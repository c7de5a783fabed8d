"""How much memory is free, refusing what cannot fit, and cutting work into chunks."""

import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil
import torch
from scipy import sparse

from memorable.devices import CPU
from memorable.rows import Matrix

#: The float64 values that one chunk of intermediate results may hold (32 MB).
CHUNK_VALUES = 2**22

# Requests below this size are granted without asking the operating system.
_NEGLIGIBLE_BYTES = 2**24

# The limit, the usage, and the line of memory.stat for reclaimable cache: cgroups v2, then v1.
_CGROUPS = (
    ("/sys/fs/cgroup", "memory.max", "memory.current", "inactive_file"),
    (
        "/sys/fs/cgroup/memory",
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        "total_inactive_file",
    ),
)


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
    free = [int(psutil.virtual_memory().available)]
    if hasattr(psutil, "RLIMIT_AS"):
        process = psutil.Process()
        cap = process.rlimit(psutil.RLIMIT_AS)[0]
        if cap != psutil.RLIM_INFINITY:
            free.append(cap - process.memory_info().vms)
    for folder, limit, usage, cache in _CGROUPS:
        with suppress(OSError, ValueError, KeyError):  # no such cgroup, or its limit is "max"
            lines = Path(folder, "memory.stat").read_text().splitlines()
            reclaimable = int(dict(line.split() for line in lines)[cache])
            used = int(Path(folder, usage).read_text()) - reclaimable
            free.append(int(Path(folder, limit).read_text()) - used)
    return max(0, min(free))


def fits_in_memory(n_bytes: float, device: torch.device = CPU) -> bool:
    """Whether ``n_bytes`` more can be allocated."""
    return n_bytes < _NEGLIGIBLE_BYTES or n_bytes <= free_bytes(device)


def require_memory(n_bytes: float, what: str, remedy: str, device: torch.device = CPU) -> None:
    """Raise a ``MemoryError`` with the size and the remedy, unless ``n_bytes`` are free."""
    if not fits_in_memory(n_bytes, device):
        raise MemoryError(
            f"{what} would need {n_bytes / 1e9:,.2f} GB, and {free_bytes(device) / 1e9:,.2f} GB "
            f"are free on {device}. {remedy}"
        )


def as_dense(X: Matrix) -> Matrix:
    """Sparse rows as an array, unless that cannot fit; other rows as they are."""
    if not sparse.issparse(X):
        return X
    size = math.prod(X.shape) * X.dtype.itemsize
    remedy = "Use fewer rows or columns, or a linear model, which keeps them sparse."
    require_memory(size, "X as a dense array", remedy)
    return X.toarray()
