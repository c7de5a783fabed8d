"""How large the sketches are, and where they are kept."""

import itertools
import math
import os
from dataclasses import replace
from pathlib import Path

import numpy as np

from memorable.families.gradients.attribution import BLOCK_ROWS, Plan
from memorable.families.gradients.batches import checksum, checksum_of_rows
from memorable.families.gradients.block import storage_type
from memorable.families.gradients.gains import NOISE_IN_A_MEAN
from memorable.families.gradients.store import Store
from memorable.families.gradients.trial import Setup, spread

# Raise this when anything in a store changes its meaning, so that old folders are passed over.
_FORMAT = 1
_SMALLEST, _LARGEST, _MOST_BYTES = 2**14, 2**19, 8e9
_SMALLEST_IN_A_MEAN = 2**16
# The rows of a block times the values of a sketch, for each multiplication in a row's forward pass.
# The block's Gram matrix then costs about as much as the passes over its rows.
_GRAM_SHARE = 25
# The rows whose losses tell one loss function from another.
_TELLING_ROWS = 64


def sketch_size_for(setup: Setup, n_rows: int) -> int:
    """What ``"auto"`` means."""
    affordable = _GRAM_SHARE * setup.products / min(n_rows, BLOCK_ROWS)
    wanted = min(affordable, _LARGEST, _MOST_BYTES / 2 / n_rows)
    return int(max(wanted, _SMALLEST))


def for_a_guide(setup: Setup, plan: Plan) -> Plan:
    """A mean over models shows finer effects than one does, and retraining outweighs a sketch."""
    size, n = plan.sketch_size, len(plan.rows)
    if size == sketch_size_for(setup, n):
        size = max(size, int(min(_SMALLEST_IN_A_MEAN, _MOST_BYTES / 2 / n)))
    return replace(plan, sketch_size=size, noise=NOISE_IN_A_MEAN)


def stores_for(
    setups: list[Setup], plan: Plan, folder: str | os.PathLike[str] | None
) -> list[Store]:
    """One for each module: in the user's folder, or else in memory if all of them fit there."""
    reader = setups[0].reader
    size = min(plan.sketch_size, sum(math.prod(each.shape) for each in reader.matrices))
    steps = sum(sum(map(len, block)) ** 2 for block in plan.blocks) * reader.precision.itemsize
    n_bytes = len(plan.rows) * size * storage_type(reader.precision).itemsize + steps
    if folder is None:
        fits = n_bytes * len(setups) <= plan.memory
        stores = [Store() if fits else Store.temporary() for _ in setups]
    else:
        data = checksum_of_rows(plan.rows)
        stores = [_found(Path(folder).expanduser().resolve(), x, plan, data) for x in setups]
    missing = sum(max(0, n_bytes - each.n_bytes) for each in stores)
    stores[0].require_room(missing)
    return stores


def _found(folder: Path, setup: Setup, plan: Plan, data: str) -> Store:
    """The folder of these weights, rows and settings. A loss is known by its values."""
    reader = setup.reader
    layout = [(each.key, each.shape) for each in reader.matrices]
    settings = (_FORMAT, layout, str(reader.dtype), plan.sketch_size, plan.seed)
    key = checksum([repr(settings), data, reader.checksum()])
    losses = reader.values(setup.loss, plan.rows[spread(plan.rows, _TELLING_ROWS)])
    tolerance = 1e-3 if reader.dtype.itemsize >= 4 else 3e-2  # another device rounds otherwise
    for number in itertools.count():
        store = Store(folder / f"{key}-{number}")
        if "losses" not in store and not store.n_bytes:
            store["losses"] = losses
        if "losses" in store and np.allclose(store["losses"], losses, tolerance, 1e-6, True):
            break
    return store
