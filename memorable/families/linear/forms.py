"""The form in which a linear model's ``H`` is held: exact, classwise or diagonal."""

import torch
from scipy import sparse

from memorable.memory import require_memory
from memorable.rows import Matrix

# hessian="auto" is exact up to this many rows of H, for one output and for several.
_EXACT_SINGLE, _EXACT_SEVERAL = 12_000, 8_000
# Past those it is classwise, up to this many numbers in all the blocks.
_CLASSWISE_VALUES = 10**8


def _automatic(size: int, n_outputs: int) -> str:
    if size * max(1, n_outputs - 1) <= (_EXACT_SINGLE if n_outputs == 1 else _EXACT_SEVERAL):
        return "exact"
    return "classwise" if n_outputs * size**2 <= _CLASSWISE_VALUES else "diag"


def products(n_rows: int, n_features: int, n_values: int, n_outputs: int) -> float:
    """About the multiplications that the scores take, for rows with so many stored values."""
    size, free = min(n_rows, n_features + 1), max(1, n_outputs - 1)
    if _automatic(size, n_outputs) == "exact":
        return float(size * free) ** 3 + float(n_values) * size * free**2
    # A diagonal is cheap, but too rough to judge labels by, so it counts as the blocks would.
    return n_outputs * (float(size) ** 3 + float(n_values) * size)


def choose_form(form: str, X: Matrix, n_outputs: int, device: torch.device) -> str:
    """Settle ``"auto"`` from sizes alone, so that it is the same on every machine."""
    n, d = X.shape
    size = min(n, d + 1)
    exact = size * max(1, n_outputs - 1)
    form = _automatic(size, n_outputs) if form == "auto" else form
    values = {"exact": 5 * exact**2, "classwise": 4 * n_outputs * size**2, "diag": 0}[form]
    if form != "diag" and d + 1 >= n:
        values += 2 * n * n if sparse.issparse(X) else 4 * n * d
    require_memory(
        8 * (values + 30 * n_outputs * d + 16 * n * n_outputs),
        f"hessian={form!r} for {n:,} rows, {d:,} features and {n_outputs} outputs",
        "Use fewer rows or features."
        if form == "diag"
        else "Use hessian='diag' or fewer features.",
        device,
    )
    return form
