"""Trying a module and its loss on a few rows, to learn how to read it and what to refuse."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from memorable.codec import stored
from memorable.devices import Array, is_out_of_memory, to_numpy
from memorable.families.gradients import losses
from memorable.families.gradients.batches import checksum, lengths, with_labels
from memorable.families.gradients.losses import PerRow
from memorable.families.gradients.matrices import agree, find_matrices
from memorable.families.gradients.reader import (
    Reader,
    per_row,
)
from memorable.families.net.randomness import NOISE, PrivateRandom
from memorable.memory import chunks, fits_in_memory
from memorable.modules import recording, trained
from memorable.samples import Samples

# The rows that are tried, and those among which they are chosen to differ in length.
_TRIED_ROWS, _SEEN_ROWS = 3, 64
# Weights that need a backward pass for each row are left out by default below this share.
_NEGLIGIBLE_SHARE = 0.05
# A batch takes about this many times what autograd saves of it.
_COPIES = 3
# Larger batches are no faster on a CPU.
_CPU_BATCH_BYTES = 2**28


@stored("gradients.setup")
@dataclass(frozen=True)
class Setup:
    """All that is needed to take one module's gradients."""

    reader: Reader
    loss: PerRow
    #: The user's own, if they gave one.
    measure: PerRow | None
    #: Whether ``losses.class_logits`` applies.
    classifies: bool
    #: About the multiplications of one row's forward pass.
    products: float

    def measured(self, module: nn.Module, batch: Any) -> Tensor:
        """The user's measure; or else a classifier's margin, or minus the loss."""
        if self.measure is not None:
            return self.measure(module, batch)
        return losses.margin(module, batch) if self.classifies else -self.loss(module, batch)

    def labels(self, rows: Samples) -> Array:
        """Those of a classifier's training rows, which takes no pass through the module."""
        batches = (self.reader.batch(rows[part]) for part in chunks(len(rows), 1, _SEEN_ROWS))
        return np.concatenate([to_numpy(losses.inputs_and_labels(x)[1]).ravel() for x in batches])

    def labelled(self, queries: Samples) -> Samples:
        """A classifier's queries, with the predicted classes if they have no labels."""
        if losses.inputs_and_labels(self.reader.batch(queries[:1]))[1] is not None:
            return queries
        classes = self.reader.values(lambda *given: losses.class_logits(*given)[1], queries)
        return with_labels(queries, classes.astype(np.int64))

    def check_measure(self, queries: Samples) -> None:
        """Refuse a measure of the user's that gives these queries no gradients of their own."""
        if self.measure is not None:
            places = _to_try(queries)[-1 if self.reader.batch_length == 0 else 0 :]
            with (
                PrivateRandom(0, NOISE, self.reader.device),
                recording(),
                self.reader.lend() as lent,
            ):
                _check_apart(self.reader, lent, self.measure, queries, places, "measure")

    def of(self, module: nn.Module) -> "Setup":
        """For another module of the same build."""
        module = unwrapped(module)
        theirs, ours = (
            {name: x.shape for name, x in each.named_parameters()}
            for each in (module, self.reader.module)
        )
        if different := sorted({name for name, _ in theirs.items() ^ ours.items()}):
            raise ValueError(
                f"The modules must have the same build, but differ in {different[:3]}."
            )
        return replace(self, reader=replace(self.reader, module=module))


def unwrapped(module: nn.Module) -> nn.Module:
    """Without ``torch.compile`` and data parallelism, inside which no layer can be tapped."""
    if any(isinstance(each, torch.jit.ScriptModule) for each in module.modules()):
        raise ValueError(
            "TorchScript hides its layers. Pass the module as it was before torch.jit."
        )
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(module.module)
    inner = dict(module.named_children()).get("_orig_mod")
    return module if inner is None else unwrapped(inner)


def chosen_parameters(module: nn.Module, patterns: str | Sequence[str] | None) -> tuple[str, ...]:
    """Those whose names match or contain a pattern; by default those that require a gradient."""
    if patterns is None:
        if not (names := tuple(trained(module))):
            raise ValueError(
                "No parameter requires a gradient, as after loading an adapter for inference. "
                "Name the weights that were trained, as in parameters='lora_' or parameters='*'."
            )
        if unreal := [name for name in names if module.get_parameter(name).is_complex()]:
            raise ValueError(
                f"Complex weights, such as {unreal[0]!r}, cannot be read. Pass parameters='*' to "
                "use all the real ones."
            )
        return names
    every = list(module.named_parameters(remove_duplicate=False))  # a tied weight has two names
    chosen = set()
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        if not isinstance(pattern, str):
            raise ValueError(f"parameters must be name patterns; got a {type(pattern).__name__}.")
        wild = pattern if set(pattern) & set("*?[") else f"*{pattern}*"
        found = {id(x) for name, x in every if fnmatchcase(name, wild) and x.is_floating_point()}
        if not found:
            raise ValueError(
                f"No parameter matches {pattern!r}. Their names are like "
                f"{[name for name, _ in every[:: max(1, len(every) // 4)]]}."
            )
        chosen |= found
    if not chosen:
        raise ValueError(
            "parameters is empty. Pass name patterns, or None for all trained weights."
        )
    return tuple(name for name, x in module.named_parameters() if id(x) in chosen)


def set_up(
    module: nn.Module,
    rows: Samples,
    loss: PerRow | None,
    measure: PerRow | None,
    patterns: str | Sequence[str] | None,
    device: torch.device,
    memory: float,
) -> Setup:
    """Settle the defaults and the way of reading gradients, or say what the user must change."""
    module = unwrapped(module)
    places, names = _to_try(rows), chosen_parameters(module, patterns)
    with PrivateRandom(0, NOISE, device), recording():
        reader, loss = _first_run(module, names, rows[places], loss, device)
        if len({checksum(reader.batch(rows[spread(rows, _SEEN_ROWS)])) for _ in range(2)}) > 1:
            raise ValueError(
                "A row differs each time that it is read, as with random augmentation or masking, "
                "so it has no effect of its own. Take the random steps out of the dataset and of "
                "collate_fn, or apply them once beforehand."
            )
        singly = isinstance(loss, losses.Reported)
        places = places[-1:] if singly else places
        tried = rows[places]
        n_bytes, products = _cost(reader, loss, tried)
        with reader.lend() as lent:
            _check_apart(reader, lent, loss, rows, places, "loss")
            classifies = losses.classifies(lent, loss, reader.batch(tried))
            # A fitted row's loss has a gradient with few good digits, and its margin does not.
            matrices = find_matrices(
                reader, lent, loss, losses.margin if classifies else loss, tried
            )
    size = {each: np.prod(each.shape) for each in matrices}
    loose = sum(size[each] for each in matrices if not each.tapped)
    if patterns is None and loose < _NEGLIGIBLE_SHARE * sum(size.values()):
        matrices, loose = tuple(each for each in matrices if each.tapped), 0
    room = min(memory, _CPU_BATCH_BYTES) if device.type == "cpu" else memory
    n_rows = room / (_COPIES * (n_bytes + loose * reader.dtype.itemsize) + 1)
    reader = replace(
        reader,
        names=tuple(name for each in matrices for name in each.key),
        matrices=matrices,
        batch_length=int(n_rows * lengths(tried[-1:])[0]) * (not singly),
    )
    return Setup(reader, loss, measure, classifies, products)


def spread(rows: Samples, count: int) -> Array:
    """At most so many positions, from across the rows."""
    return np.unique(np.linspace(0, len(rows) - 1, count).astype(int))


def _to_try(rows: Samples) -> Array:
    """A few positions, from a short row to a long one."""
    seen = spread(rows, _SEEN_ROWS)
    return seen[np.argsort(lengths(rows[seen]), kind="stable")][spread(rows[seen], _TRIED_ROWS)]


def _first_run(
    module: nn.Module,
    names: tuple[str, ...],
    rows: Samples,
    loss: PerRow | None,
    device: torch.device,
) -> tuple[Reader, PerRow]:
    """A module in half or mixed precision runs in float32, if there is room and it allows that."""
    weights = [each for each in module.parameters() if each.is_floating_point()]
    own = max(weights, key=Tensor.numel).dtype
    wide = torch.promote_types(own, torch.float32)
    roomy = fits_in_memory(2 * wide.itemsize * sum(each.numel() for each in weights), device)
    dtypes = [own] if wide == own or not roomy else [wide, own]
    for dtype in dtypes + [torch.bfloat16] * (own is torch.float32):  # under its own autocast
        reader = Reader(module, str(device), dtype, names)
        try:
            with reader.lend() as lent:
                found = loss or losses.default_loss(lent, reader.batch(rows))
                found(lent, reader.batch(rows[:1] if isinstance(found, losses.Reported) else rows))
            return reader, found
        except RuntimeError as error:
            if dtype is own:
                if is_out_of_memory(error):
                    raise
                failure = error
    if any(each.device != device for each in weights):
        failure.add_note(
            f"The weights and the batch were moved to {device}. If the module or the loss holds "
            f"other tensors, pass device='{weights[0].device}'."
        )
    raise failure


def _check_apart(
    reader: Reader, module: nn.Module, function: PerRow, rows: Samples, places: Array, name: str
) -> None:
    """Require a finite value for each of these rows, which depends on that row alone."""

    def run(some: Samples) -> Tensor:
        return per_row(function(module, reader.batch(some)), len(some), name)

    rows = rows[places]
    together = run(rows)
    if not together.isfinite().all():
        raise not_finite(name, places[to_numpy(~together.isfinite())])
    if not together.requires_grad:
        raise ValueError(
            f"The {name} has no gradient in the chosen parameters. Compute it from the module that "
            "it is handed, with no detach, no_grad or argmax."
        )
    if not agree(run(rows), together, reader):
        raise ValueError(
            f"The {name} is random even in eval mode. Let dropout follow self.training, and keep "
            "any noise that a row needs in the row itself."
        )
    alone, error = None, None
    try:
        # Twice over, since a lone row's outputs may be squeezed away.
        count = min(2, len(rows))
        alone = torch.stack([run(rows[[row] * count])[0] for row in range(len(rows))])
    except (RuntimeError, ValueError, IndexError) as caught:
        if is_out_of_memory(caught):
            raise
        error = caught
    if alone is None or not agree(alone, together, reader):
        raise ValueError(
            f"A row's {name} depends on the other rows of its batch, so it has no gradient of its "
            "own. For a contrastive loss, put each row's negatives in the row itself. Keep padding "
            "out with an attention mask and labels of -100, divide by no count over the batch, "
            "and give BatchNorm track_running_stats=True."
        ) from error


def not_finite(name: str, rows: Array) -> ValueError:
    """The error for rows at these positions."""
    return ValueError(
        f"The {name} or its gradient is NaN or infinite for rows {sorted(rows.tolist())[:10]}. "
        "Look for NaN in those rows and in the weights, for the log of 0, and for a mean over a "
        "row with no labels."
    )


def _cost(reader: Reader, loss: PerRow, rows: Samples) -> tuple[float, float]:
    """About the bytes that a row's pass holds, and the multiplications of its layers."""
    saved: dict[int, int] = {}
    counts = Counter[str]()

    def note(value: Tensor) -> Tensor:
        if value.layout is torch.strided and value.device.type in ("cpu", "cuda"):
            saved[value.untyped_storage().data_ptr()] = value.untyped_storage().nbytes()
        return value.detach()

    def count(layer: nn.Module, inputs: Any, output: Any) -> None:
        if isinstance(output, Tensor) and not any(layer.children()):
            counts["bytes"] += output.nbytes
            for weight in layer.parameters() if not isinstance(layer, nn.Embedding) else ():
                if weight.ndim > 1 and output.ndim > 1:
                    width = output.shape[-1 if weight.ndim == 2 else 1]
                    counts["products"] += weight.numel() * output.numel() // width

    with reader.lend() as module, torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        for layer in module.modules():  # the hooks go with the loan
            layer.register_forward_hook(count)
        loss(module, reader.batch(rows))
        for each in module.parameters():
            note(each)
        weights = sum(each.nbytes for each in module.parameters())
    return max(sum(saved.values()) - weights, counts["bytes"]) / len(rows), counts[
        "products"
    ] / len(rows)
