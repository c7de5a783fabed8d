"""Training by the user's own function, which is given the module and a loader of the subset."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from memorable.devices import Array, to_tensor
from memorable.families.net.loop import Feed, augmented
from memorable.families.net.randomness import NOISE, ORDER, PrivateRandom, generator
from memorable.families.net.recipe import Recipe
from memorable.families.net.trunk import training_mode
from memorable.modules import recording
from memorable.samples import Batch


def run_own_loop(module: nn.Module, recipe: Recipe, feed: Feed, weight: Array, seed: int) -> None:
    """Call ``train_fn(module, loader)``. Batches are shuffled, and on the module's device."""
    if not np.isin(weight, (0, 1)).all():
        raise ValueError("train_fn is given no sample weights, so each must be 0 or 1.")
    device = feed.network.device
    noise = PrivateRandom(seed, NOISE, device)

    def fetch(rows: list[int]) -> tuple[Batch, Tensor]:
        index = to_tensor(np.array(rows), device, None)
        with noise:
            return augmented(recipe.augment, feed(index)), feed.y.index_select(0, index)

    rows: list[int] = np.flatnonzero(weight).tolist()
    loader: DataLoader[int] = DataLoader(
        rows,  # type: ignore[arg-type]
        recipe.batch_size,
        shuffle=bool(rows),
        collate_fn=fetch,
        generator=generator(seed, ORDER),
    )
    before = [each.detach().clone() for each in module.parameters() if each.requires_grad]
    with PrivateRandom(seed + 1, NOISE, device), recording():
        training_mode(module, ())
        recipe.train_fn(module, loader)
    after = [each for each in module.parameters() if each.requires_grad]
    if rows and all(map(torch.equal, before, after)):
        raise ValueError("train_fn changed no weight. It must train the module that it is given.")
