"""The outputs whose change ``influence`` and the datamodel report: latent, loss or margin."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from memorable.devices import Array, to_tensor
from memorable.fit.fit import Fit
from memorable.likelihoods import Likelihood
from memorable.memory import chunks
from memorable.rows import Rows
from memorable.validation import (
    check_no_missing_targets,
    check_option,
    check_targets,
    encode_labels,
)


def resolve_output(output: str, is_classifier: bool) -> str:
    """The name that ``output`` stands for, once it is known to apply."""
    check_option("output", output, ("auto", "latent", "loss", "margin"))
    if output == "auto":
        return "margin" if is_classifier else "latent"
    if output == "margin" and not is_classifier:
        raise ValueError("output='margin' needs a classifier; use 'latent' or 'loss'.")
    return output


def encode_targets(fit: Fit, y: Any, n_rows: int, rows: str = "queries") -> Array:
    """The user's labels or targets for some other rows, as the fit's likelihood takes them."""
    check_no_missing_targets(y)
    classes, n_outputs = fit.data.classes, fit.data.target.shape[1]
    values = check_targets(y) if classes is None else encode_labels(y, classes)
    target = fit.likelihood.encode(values)
    if target.shape != (n_rows, n_outputs):
        raise ValueError(f"y has shape {np.shape(y)}, but there are {n_rows} {rows}.")
    return target


@dataclass(frozen=True)
class QueryOutput:
    """One output for m queries, as a function of their latents."""

    name: str
    likelihood: Likelihood
    #: ``(m, C)``; unused by the latent output.
    target: Tensor

    @classmethod
    def of(cls, fit: Fit, X: Rows, y: Any, output: str) -> "QueryOutput":
        """The output that is asked for, at validated queries with the user's labels or targets."""
        name = resolve_output(output, fit.likelihood.classifies)
        if name == "latent":
            check_no_missing_targets(y)
            target = np.zeros((X.shape[0], fit.data.target.shape[1]))
        elif y is not None or fit.likelihood.classifies:
            target = encode_targets(fit, fit.predict(X, "predict") if y is None else y, X.shape[0])
        else:
            raise ValueError("output='loss' needs the queries' targets y for a regressor.")
        return cls(name, fit.judged_by, to_tensor(target, fit.device))

    def __call__(self, latent: Tensor, queries: slice = slice(None)) -> Tensor:
        """``(..., m, C)`` latents as ``(..., m, C)`` latents or ``(..., m, 1)`` other outputs."""
        if self.name == "latent":
            return latent
        if self.name == "margin":
            return self.likelihood.margin(latent, self.target[queries])[..., None]
        return self.likelihood.loss(latent, self.target[queries])[..., None]

    def gradient(self, latent: Tensor) -> Tensor | None:
        """The output's gradient in the latent, ``(m, C)``; ``None`` for the latent itself."""
        if self.name == "latent":
            return None
        if self.name == "margin":
            return self.likelihood.margin_gradient(latent, self.target)
        return -self.likelihood.residual(latent, self.target)

    def change(self, latent: Tensor, effects: Tensor, queries: slice) -> Tensor:
        """With minus without, for latents ``(m, C)`` that fall by ``effects`` ``(m, k, C)``."""
        if self.name == "latent":
            return effects
        own, parts = replace(self, target=self.target[queries]), []
        for rows in chunks(len(latent), 16 * effects[0].numel()):  # small, to stay in the cache
            without = own(latent[rows] - effects[rows].transpose(0, 1), rows)
            parts.append((own(latent[rows], rows) - without).transpose(0, 1))
        return torch.cat(parts)
