"""Training by the user's own function, which is given the module and a loader of the subset."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from memorable.devices import to_tensor
from memorable.families.net.randomness import NOISE, ORDER, Stream, generator
from memorable.families.net.steps import Run
from memorable.modules import recording
from memorable.samples import Batch


def run_own_loop(module: nn.Module, run: Run, seed: int) -> None:
    """Call ``train_fn(module, loader)``. Batches are shuffled, and on the module's device."""
    weight = run.data.sample_weight
    if not np.isin(weight, (0, 1)).all():
        raise ValueError("train_fn is given no sample weights, so each must be 0 or 1.")

    def fetch(rows: list[int]) -> tuple[Batch, Tensor]:
        index = to_tensor(np.array(rows), run.device, None)
        return run.inputs(np.array(rows), index), run.y.index_select(0, index)

    rows: list[int] = np.flatnonzero(weight).tolist()
    loader: DataLoader[int] = DataLoader(
        rows,  # type: ignore[arg-type]
        run.recipe.batch_size,
        shuffle=bool(rows),
        collate_fn=fetch,
        generator=generator(seed, ORDER),
    )
    before = [each.detach().clone() for each in module.parameters() if each.requires_grad]
    with Stream(seed + 1, NOISE, run.device), recording():
        run.recipe.train_fn(module.train(), loader)
    after = [each for each in module.parameters() if each.requires_grad]
    if rows and all(map(torch.equal, before, after)):
        raise ValueError("train_fn changed no weight. It must train the module that it is given.")
