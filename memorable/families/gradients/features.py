"""A row as all of a module's layers see it, in a fixed number of values."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from memorable.devices import CPU, Array, to_numpy
from memorable.families.gradients.losses import class_logits
from memorable.families.gradients.reader import Reader
from memorable.families.net.randomness import NOISE, generator
from memorable.families.net.taps import Taps
from memorable.samples import Samples

_VALUES = 2048


def features_and_labels(reader: Reader, rows: Samples) -> tuple[Array, Array, Array]:
    """A classifier's rows, their labels, and their logits.

    The features are the inputs of each weight matrix, averaged over the positions that are not
    padding, projected at random, and scaled so that the matrices count alike.
    """
    draws, matrices = generator(0, NOISE), [x for x in reader.matrices if x.tapped and not x.table]
    if not matrices:
        raise ValueError("This needs a Linear or convolution layer among the parameters.")
    size, readers = max(1, _VALUES // len(matrices)), {}
    for each in matrices:
        shape = each.shape[1], min(size, each.shape[1])
        drawn = torch.randn(shape, generator=draws, device=CPU)
        readers[each.key] = torch.linalg.qr(drawn).Q.to(reader.device, reader.dtype)
    found = {key: np.zeros((len(rows), x.shape[1]), np.float32) for key, x in readers.items()}
    labels, names = np.empty(len(rows), int), [name for key in readers for name in key]
    parts, own = reader.batches(rows), []
    with reader.lend() as module, torch.no_grad():
        for part in tqdm(parts, "Features", unit="batch", delay=2, leave=False):
            batch = reader.batch(rows[part])
            with Taps(module, len(part), names, readers) as taps:
                logits, given = class_logits(module, batch)
            mask = batch.get("attention_mask") if isinstance(batch, Mapping) else None
            labels[part] = to_numpy(given)
            own.append(to_numpy(logits))
            for key, calls in taps.calls.items():
                found[key][part] = to_numpy(_mean(calls[0].inputs.float(), mask))
    centred = [each - each.mean(0) for each in found.values()]
    scaled = [each / (np.sqrt(each.var(0).sum()) or 1) for each in centred]
    return np.hstack(scaled), labels, np.concatenate(own)[np.argsort(np.concatenate(parts))]


def _mean(inputs: Tensor, mask: Tensor | None) -> Tensor:
    if mask is None or mask.shape != inputs[:, 0].shape:
        return inputs.mean(2)
    return (inputs * mask[:, None]).sum(2) / mask.sum(1, keepdim=True).clamp(min=1)
