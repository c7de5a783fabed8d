"""Each training row's effect on each coefficient."""

import torch
from torch import Tensor

from memorable.devices import CPU, Array, to_numpy
from memorable.families.linear.trainer import LinearFit
from memorable.memory import require_memory
from memorable.posterior.features import Features
from memorable.posterior.weight_space import WeightSpace, variances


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
    design, steps, posterior = fit.solution.design, fit.scores.steps, fit.solution.posterior
    if scaled and not isinstance(posterior, WeightSpace):
        raise ValueError("scaled=True needs hessian='exact'.")

    def coefficients(weights: Tensor) -> Tensor:
        coef, intercept = design.coefficients(weights)
        return torch.cat([intercept[:, None], coef], 1)[:, -width:]

    change = torch.empty(n, n_outputs, width, dtype=torch.float64, device=CPU)
    for rows, phi in design(fit.rows).chunks(n_outputs * width):
        gradients = (steps[rows].mT[..., None] * phi[:, None, None]).flatten(0, 1)
        solved = posterior.solve(gradients).flatten(0, 1)
        change[rows] = coefficients(solved).reshape(-1, n_outputs, width)
    if scaled and isinstance(posterior, WeightSpace):
        probes = Features.of(coefficients(torch.diag(torch.ones_like(design.norms))).T)
        variance = posterior.from_contrasts(variances(probes, posterior.inverse))
        variance = variance.diagonal(dim1=1, dim2=2).T
        if fit.trainer.delta > 0:  # what no row spans keeps its prior variance
            unseen = design.omitted_by_coefficient()[-width:] / fit.trainer.delta
            variance = variance + posterior.contrasts.square().sum(1, keepdim=True) * unseen
        change /= (variance * fit.dispersion_without()[:, :, None]).sqrt()
    return to_numpy(change[:, 0] if n_outputs == 1 else change)
