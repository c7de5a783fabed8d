"""The loss and the measure that a module gets when the user gives none."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.nn import functional

from memorable.codec import stored
from memorable.devices import is_out_of_memory
from memorable.families.net.network import call, main_output
from memorable.families.net.probe import returns_probabilities

#: ``(module, batch)`` to a value for each row, or for each of its tokens.
PerRow: TypeAlias = Callable[[Any, Any], Tensor]

IGNORED = -100
_LABELS = ("labels", "label")
_PASS_A_LOSS = "Pass loss=lambda module, batch: ..., which returns one loss for each row."


def inputs_and_labels(batch: Any) -> tuple[Any, Any]:
    """Those of ``x``, ``(x, y)`` or a dict. The labels are ``None`` if there are none."""
    if isinstance(batch, Mapping):
        labels = next((batch[name] for name in _LABELS if name in batch), None)
        return {
            k: x for k, x in batch.items() if k not in _LABELS and isinstance(x, Tensor)
        }, labels
    if isinstance(batch, Tensor):
        return batch, None
    if not isinstance(batch, tuple | list) or len(batch) > 2:
        raise ValueError(f"A batch is not (x, y) or a dict, so its loss is unknown. {_PASS_A_LOSS}")
    x = inputs_and_labels(batch[0])[0] if isinstance(batch[0], Mapping) else batch[0]
    return x, (*batch, None)[1]


def _transformer(module: nn.Module) -> Any:
    """The Hugging Face model that this is, or that PEFT has wrapped; otherwise ``None``."""
    inner = module.get_base_model() if hasattr(module, "get_base_model") else module  # type: ignore[operator]
    known = any(each.__name__ == "PreTrainedModel" for each in type(inner).__mro__)
    return inner if known else None


def _is_causal(model: Any) -> bool:
    masked = type(model).__name__.endswith("MaskedLM")  # older versions let those generate
    return (
        bool(model.can_generate())
        and not masked
        and not getattr(model.config, "is_encoder_decoder", False)
    )


def _forward(module: nn.Module, batch: Any, *, own_loss: bool = False) -> tuple[Any, Any, Any]:
    """The module's output, the labels, and which of them are not padding."""
    (x, labels), model = inputs_and_labels(batch), _transformer(module)
    if model is None or not isinstance(x, dict):
        return call(module, x), labels, None
    taken = inspect.signature(model.forward).parameters
    x, mask = {name: x[name] for name in x if name in taken}, x.get("attention_mask")
    extra: dict[str, Any] = {"use_cache": False} if "use_cache" in taken else {}
    two_parts = getattr(model.config, "is_encoder_decoder", False)
    if _is_causal(model):
        labels = x.get("input_ids") if labels is None else labels
        # So that padding on the left does not move a row's positions.
        if "position_ids" in taken and mask is not None and not mask[:, 0].all():
            x.setdefault("position_ids", (mask.long().cumsum(1) - 1).clamp(min=0))
    if labels is not None and (own_loss or two_parts):  # a decoder's inputs come from the labels
        extra["labels"] = labels
    if two_parts and labels is not None:
        pad, end = (getattr(model.config, f"{each}_token_id", None) for each in ("pad", "eos"))
        mask = x.get("decoder_attention_mask", None if pad in (None, end) else labels != pad)
    return module(**x, **extra), labels, mask


def _wide(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))


def _cross_entropy(logits: Tensor, y: Tensor) -> Tensor:
    """On CUDA, torch's own check of the labels would leave the process without its device."""
    y, n_classes = y.long().flatten(), logits.shape[1]
    if (((y < 0) | (y >= n_classes)) & (y != IGNORED)).any():
        raise ValueError(f"Each label must be a class from 0 to {n_classes - 1}, or -100 for none.")
    return functional.cross_entropy(logits, y, reduction="none")


def _classes(logits: Tensor, y: Tensor) -> Tensor | None:
    if logits.ndim != 2 or logits.shape[1] < 2 or y.is_floating_point() or y.numel() != len(logits):
        return None
    return _cross_entropy(logits, y)


def _tokens(logits: Tensor, y: Tensor) -> Tensor | None:
    if y.ndim < 2 or logits.shape[:-1] != y.shape or y.is_floating_point():
        return None
    return _cross_entropy(logits.flatten(0, -2), y).view(y.shape)


def _pixels(logits: Tensor, y: Tensor) -> Tensor | None:
    return _tokens(logits.movedim(1, -1), y) if logits.ndim > 2 else None


def _next_tokens(logits: Tensor, y: Tensor) -> Tensor | None:
    """Each token's own loss, and 0 for the first, which nothing predicts."""
    if y.ndim != 2 or logits.ndim != 3 or logits.shape[1] < y.shape[1]:
        return None
    # Prompt tuning puts virtual tokens in front. The labels are moved, as the logits are large.
    virtual = logits.shape[1] - y.shape[1]
    losses = _tokens(logits, functional.pad(y, (virtual, 1), value=IGNORED)[:, 1:])
    return None if losses is None else functional.pad(losses, (1, 0))[:, virtual:-1]


def _soft_labels(logits: Tensor, y: Tensor) -> Tensor | None:
    if logits.ndim != 2 or logits.shape != y.shape or logits.shape[1] < 2:
        return None
    return functional.cross_entropy(logits, y.to(logits.dtype), reduction="none")


def _elementwise(loss: Callable[..., Tensor], logits: Tensor, y: Tensor) -> Tensor | None:
    if logits.numel() != y.numel():
        return None
    losses = loss(logits, y.to(logits.dtype).reshape(logits.shape), reduction="none")
    return losses.reshape(len(logits), -1).mean(1)


def _binary(logits: Tensor, y: Tensor) -> Tensor | None:
    return _elementwise(functional.binary_cross_entropy_with_logits, logits, y)


def _squares(logits: Tensor, y: Tensor) -> Tensor | None:
    return _elementwise(functional.mse_loss, logits, y)


# Each gives the losses of logits and labels, or None if their shapes are not of its kind.
_KINDS: dict[str, Callable[[Tensor, Tensor], Tensor | None]] = {
    "classes": _classes,
    "next tokens": _next_tokens,
    "tokens": _tokens,
    "pixels": _pixels,
    "soft labels": _soft_labels,
    "binary": _binary,
    "squares": _squares,
}


@stored("gradients.usual_loss")
@dataclass(frozen=True)
class Usual:
    """One of the usual losses, for each row or token. Padding and labels of -100 have none."""

    kind: str

    def __call__(self, module: nn.Module, batch: Any) -> Tensor:
        output, labels, mask = _forward(module, batch)
        if labels is None:
            raise ValueError("These rows have no labels, so they have no loss.")
        logits = _wide(main_output(output))
        if mask is not None and mask.shape == labels.shape and self.kind.endswith("tokens"):
            real = mask.bool()
            if self.kind == "next tokens":  # padding predicts nothing either
                real = real & functional.pad(real, (1, -1), value=True)
            labels = labels.masked_fill(~real, IGNORED)
        if not _suits(self.kind, labels):  # as for a multi-label row, after some with one label
            raise ValueError(
                f"The first rows looked like those of a {self.kind!r} cross-entropy, and the "
                f"labels of others do not suit it. {_PASS_A_LOSS}"
            )
        losses = _KINDS[self.kind](logits, labels)
        if losses is None:
            raise ValueError(
                f"Labels of shape {tuple(labels.shape)} do not go with outputs of shape "
                f"{tuple(logits.shape)}, as those of the training rows do."
            )
        return losses


@stored("gradients.reported_loss")
@dataclass(frozen=True)
class Reported:
    """The loss that a Hugging Face model reports, for a batch of one row."""

    def __call__(self, module: nn.Module, batch: Any) -> Tensor:
        loss: Tensor = _forward(module, batch, own_loss=True)[0].loss
        return loss.reshape(1)


def default_loss(module: nn.Module, batch: Any) -> PerRow:
    """The usual loss that a Hugging Face model reports the mean of; or a cross-entropy."""
    output, labels, _ = _forward(module, batch, own_loss=True)
    logits, reported = main_output(output), getattr(output, "loss", None)
    found = {}
    if isinstance(logits, Tensor) and isinstance(labels, Tensor):
        for kind, formula in _KINDS.items():
            with suppress(ValueError):  # labels that cannot be classes along that axis
                if (losses := formula(_wide(logits), labels)) is not None:
                    found[kind] = losses.detach()
    if (model := _transformer(module)) is not None and reported is not None:
        found.pop("tokens" if _is_causal(model) else "next tokens", None)
        for kind, losses in found.items():
            counted = labels[:, 1:] if kind == "next tokens" else labels
            counts = (len(losses), (counted != IGNORED).sum(), (labels != IGNORED).sum())
            tolerance = max(1e-4, 4 * torch.finfo(logits.dtype).eps) * abs(reported)
            if any(abs(losses.sum() / count - reported) <= tolerance for count in counts):
                return Usual(kind)
        return Reported()
    if labels is None:
        raise ValueError(f"The rows have no labels, so their loss is unknown. {_PASS_A_LOSS}")
    if found and returns_probabilities(logits):
        raise ValueError(
            "The module returns probabilities, and cross-entropy needs logits. Remove its final "
            f"softmax or sigmoid. Or: {_PASS_A_LOSS}"
        )
    if "tokens" in found and _repeats(inputs_and_labels(batch)[0], labels):
        raise ValueError(
            f"The labels repeat the tokens, and it is unknown whether to shift them. {_PASS_A_LOSS}"
        )
    hard = "binary" in found and labels.numel() == len(labels) and not (labels % 1).any()
    usual = ("classes", "tokens", "pixels", "soft labels", *["binary"] * hard)
    kinds = [kind for kind in found if kind in usual and _suits(kind, labels)]
    if len(kinds) != 1:
        raise ValueError(
            f"Outputs of shape {tuple(getattr(logits, 'shape', ()))} and labels of shape "
            f"{tuple(getattr(labels, 'shape', ()))} do not tell the loss: the default is a "
            f"cross-entropy, with labels that are classes from 0 up. {_PASS_A_LOSS}"
        )
    return Usual(kinds[0])


def _suits(kind: str, y: Tensor) -> bool:
    """Whether labels that must be probabilities are."""
    if kind not in ("soft labels", "binary"):
        return True
    proper = ((y >= 0) & (y <= 1)).all()
    return bool(proper if kind == "binary" else proper & ((y.sum(1) - 1).abs() < 0.02).all())


def _repeats(x: Any, labels: Tensor) -> bool:
    x = x.get("input_ids") if isinstance(x, dict) else x
    same_shape = isinstance(x, Tensor) and x.shape == labels.shape
    return same_shape and bool(((x == labels) | (labels == IGNORED)).all())


def class_logits(module: nn.Module, batch: Any) -> tuple[Tensor, Tensor]:
    """A classifier's logits, one for each class, and the labels, or else the predicted classes."""
    output, labels, _ = _forward(module, batch)
    logits = _wide(main_output(output))
    logits = logits.reshape(len(logits), -1)
    logits = functional.pad(logits, (1, 0)) if logits.shape[1] == 1 else logits
    if labels is None:
        return logits, logits.argmax(1)
    known = labels.flatten()[:, None] == torch.arange(logits.shape[1], device=logits.device)
    if len(known) != len(logits) or not (known.any(1) | (labels.flatten() == IGNORED)).all():
        raise ValueError(f"Each row's label must be a class from 0 to {logits.shape[1] - 1}.")
    return logits, labels.flatten().long()


def margin(module: nn.Module, batch: Any) -> Tensor:
    """The log-odds of each row's label."""
    logits, labels = class_logits(module, batch)
    own = labels[:, None] == torch.arange(logits.shape[1], device=logits.device)
    odds = logits.masked_fill(~own, 0).sum(1) - logits.masked_fill(own, -torch.inf).logsumexp(1)
    return odds * (labels != IGNORED)


def classifies(module: nn.Module, loss: PerRow, batch: Any) -> bool:
    """Whether the loss is taken on the logits that ``class_logits`` finds, and falls with them."""
    seen: list[Any] = []
    hook = module.register_forward_hook(lambda _, __, output: seen.append(main_output(output)))
    try:
        losses = loss(module, batch)
        (output,), labels = seen, inputs_and_labels(batch)[1]
        slope = torch.autograd.grad(losses.sum(), output)[0].reshape(len(output), -1)
        logits, classes = class_logits(module, batch)
        if output.ndim > 2 or not torch.allclose(seen[1], output) or losses.shape != classes.shape:
            return False
    except Exception as error:  # a batch of the user's own kind can fail in any way
        if is_out_of_memory(error):
            raise
        return False
    finally:
        hook.remove()
    if slope.shape[1] > 1:
        falls = bool((slope.gather(1, classes.clamp(min=0)[:, None]) <= 0).any())
        return falls and labels is not None and not labels.is_floating_point()
    # One output and labels of 0 and 1 may be a regression.
    logistic = logits.softmax(1)[:, 1] - classes
    return labels is not None and torch.allclose(slope[:, 0].to(logistic), logistic, atol=1e-2)
