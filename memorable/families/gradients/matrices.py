"""Which weights can be read from their layers' inputs and gradients, checked against autograd."""

from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from memorable.devices import CPU, is_out_of_memory
from memorable.families.gradients.losses import PerRow
from memorable.families.gradients.precision import rounding
from memorable.families.gradients.reader import (
    Factors,
    Matrix,
    Reader,
    backward,
    per_row,
    tapped_uses,
)
from memorable.families.net.randomness import NOISE, generator
from memorable.families.net.taps import Key, Taps, as_matrices, matrix_shape
from memorable.samples import Samples


def agree(left: Tensor, right: Tensor, reader: Reader, *, near_zero: bool = True) -> bool:
    """Up to rounding; a loss ``near_zero`` is the difference of far larger numbers."""
    dtype = rounding(reader.module, reader.device, reader.dtype)
    eps = max(torch.finfo(dtype).eps, torch.finfo(torch.float32).eps)
    slack = 8 * eps * near_zero
    return bool((left - right).norm() <= max(2e-3, eps**0.5) * right.norm() + slack)


def find_matrices(
    reader: Reader, module: nn.Module, loss: PerRow, sharp: PerRow, rows: Samples
) -> tuple[Matrix, ...]:
    """Tap each weight for which that gives what autograd gives, one row at a time."""
    wanted = {name for name in reader.names if module.get_parameter(name).ndim > 1}
    layers = (name.rpartition(".")[0] for name in wanted)
    wanted |= {f"{layer}.bias".lstrip(".") for layer in layers} & set(reader.names)
    while True:
        found, wrong = _tapped(reader, module, [sharp] + [loss] * (loss is not sharp), rows, wanted)
        if not wrong:
            break
        wanted -= wrong
    tapped = {name for each in found for name in each.key}
    for name in (each for each in reader.names if each not in tapped):
        weight = torch.atleast_1d(module.get_parameter(name).squeeze())
        found.append(Matrix((name,), (len(weight), weight[0].numel()), tapped=False))
    return tuple(found)


def _tapped(
    reader: Reader, module: nn.Module, functions: Sequence[PerRow], rows: Samples, wanted: set[str]
) -> tuple[list[Matrix], set[str]]:
    """The matrices that tapping ``wanted`` gives, and the parameters that it gets wrong."""
    parameters = {name: module.get_parameter(name) for name in sorted(wanted)}
    runs, transposed = [], set[str]()
    for function in functions:
        taps = Taps(module, len(rows), wanted, copy_tables=False)
        try:
            with taps:
                values = per_row(function(module, reader.batch(rows)), len(rows), "loss")
            uses, stray = tapped_uses(taps, values, parameters)
        except RuntimeError as error:
            if is_out_of_memory(error) or not wanted:
                raise
            # A lookup that all rows shared now has an axis of rows; or nothing can be tapped.
            tables = [key for key, x in taps.calls.items() if not x[0].inputs.is_floating_point()]
            return [], set(tables[-1]) if tables else wanted
        if stray:
            return [], set(stray)
        runs.append(uses)
        transposed |= taps.transposed
    keys: list[Key] = list(dict.fromkeys(key for uses in runs for key in uses))
    counts = Counter(name for key in keys for name in key)
    if torn := [key for key in keys if len(key) > 1 and max(map(counts.get, key)) > 1]:  # type: ignore[type-var,operator]
        return [], {key[1] for key in torn}  # a tied weight with a bias at one of its uses
    matrices = []
    for key in keys:
        shape = matrix_shape(module, key, transposed)
        table = any(not x.left.is_floating_point() for uses in runs for x in uses.get(key, []))
        matrices.append(Matrix(key, shape, transposed=key[0] in transposed, table=table))
    return matrices, _misread(reader, module, functions[0], rows, matrices, runs[0])


def _misread(
    reader: Reader,
    module: nn.Module,
    loss: PerRow,
    rows: Samples,
    matrices: list[Matrix],
    uses: dict[Key, list[Factors]],
) -> set[str]:
    """Compares each gradient along a random vector, with that of the row's own loss.

    Both come from the same batch, as a GPU rounds another in its own way, which flips some ReLUs.
    """
    draws, dtype = generator(0, NOISE), reader.precision
    names = [name for each in matrices for name in each.key]
    vectors = [torch.randn(x.shape[1], generator=draws, device=CPU) for x in matrices]
    vectors = [each.to(reader.device, dtype) for each in vectors]
    expected: dict[Matrix, list[Tensor]] = {each: [] for each in matrices}
    for row in range(len(rows) * bool(names)):
        own = per_row(loss(module, reader.batch(rows)), len(rows), "loss")[row]
        plain = dict(zip(names, backward(module, own, names), strict=True))
        for each, vector in zip(matrices, vectors, strict=True):
            parts = [plain[name].to(dtype)[None] for name in each.key]
            whole = as_matrices(parts, transposed=each.transposed)[0]
            expected[each].append(whole @ vector)
    wrong = set()
    for each, vector in zip(matrices, vectors, strict=True):
        truth = torch.stack(expected[each])
        found = torch.zeros_like(truth)
        for left, right in uses.get(each.key, []):
            assert right is not None
            along = vector @ right.to(dtype)
            if left.is_floating_point():
                found += (left.to(dtype) @ along[..., None])[..., 0]
            else:
                found.scatter_add_(1, left.clamp(min=0), along * (left >= 0))
        if not agree(found, truth, reader, near_zero=False):
            wrong |= set(each.key)
    return wrong
