"""Each training row's effect on each coefficient."""

import torch

from memorable.devices import CPU, Array, to_numpy
from memorable.families.linear.coefficients import coefficient_variances, row_changes
from memorable.families.linear.trainer import LinearFit
from memorable.memory import require_memory


def dfbeta(fit: LinearFit, *, scaled: bool) -> Array:
    """With the row minus without it, ``(n, [C,] coefficients)``; any intercept comes first."""
    fit.warn_if_undefined()
    n, n_outputs = fit.data.target.shape
    width = fit.coef.shape[1] + fit.trainer.intercept
    require_memory(
        8 * 2 * n * n_outputs * width,
        f"DFBETA for {n:,} rows and {n_outputs * width:,} coefficients",
        "Use influence on chosen queries instead.",
    )
    variance = coefficient_variances(fit, "scaled=True")[:, -width:] if scaled else None
    change = torch.empty(n, n_outputs, width, dtype=torch.float64, device=CPU)
    for rows, part in row_changes(fit):
        change[rows] = part[..., -width:]
    if variance is not None:
        change /= (variance * fit.dispersion_without()[:, :, None]).sqrt()
    return to_numpy(change[:, 0] if n_outputs == 1 else change)
