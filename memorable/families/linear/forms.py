"""The form in which a linear model's ``H`` is held: exact, classwise or diagonal."""

import torch
from scipy import sparse

from memorable.memory import require_memory
from memorable.rows import Matrix

# hessian="auto" is exact up to this many rows of H, for one output and for several.
_EXACT_SINGLE, _EXACT_SEVERAL = 12_000, 8_000
# Past those it is classwise, up to this many numbers in all the blocks.
_CLASSWISE_VALUES = 10**8


def choose_form(form: str, X: Matrix, n_outputs: int, device: torch.device) -> str:
    """Settle ``"auto"`` from sizes alone, so that it is the same on every machine."""
    n, d = X.shape
    size = min(n, d + 1)
    exact = size * max(1, n_outputs - 1)
    if form == "auto" and exact <= (_EXACT_SINGLE if n_outputs == 1 else _EXACT_SEVERAL):
        form = "exact"
    elif form == "auto":
        form = "classwise" if n_outputs * size**2 <= _CLASSWISE_VALUES else "diag"
    values = {"exact": 5 * exact**2, "classwise": 4 * n_outputs * size**2, "diag": 0}[form]
    if form != "diag" and d + 1 >= n:
        values += 2 * n * n if sparse.issparse(X) else 4 * n * d
    require_memory(8 * 16 * n * n_outputs, f"The scores of {n:,} rows", "Use fewer rows.", device)
    require_memory(
        8 * (values + 30 * n_outputs * d),
        f"hessian={form!r} for {n:,} rows, {d:,} features and {n_outputs} outputs",
        "Use fewer features." if form == "diag" else "Use hessian='diag' or fewer features.",
        device,
    )
    return form
