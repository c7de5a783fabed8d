"""What rows and groups do to a linear model's coefficients, and the coefficients' errors."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from scipy import sparse
from torch import Tensor
from tqdm.auto import tqdm

from memorable.devices import CPU, Array, to_numpy, to_tensor
from memorable.families.linear.trainer import LinearFit
from memorable.fit import removal
from memorable.fit.change import Change
from memorable.fit.group_removal import GroupRemoval, GroupSteps, leave_out
from memorable.fit.groups import Groups
from memorable.memory import chunks, require_memory
from memorable.posterior.features import Features
from memorable.posterior.inversion import stable_inverse
from memorable.posterior.weight_space import WeightSpace, hessian, variances


def row_changes(fit: LinearFit) -> Iterator[tuple[slice, Tensor]]:
    """Runs of k rows, and the intercept and coefficients with each minus without it.

    They come as ``(k, C, 1 + d)``.
    """
    steps, posterior, drift = fit.scores.steps, fit.solution.posterior, _drift(fit)
    for rows, phi in fit.solution.design(fit.rows).chunks(fit.coef.size + len(fit.coef)):
        gradients = (steps[rows].mT[..., None] * phi[:, None, None]).flatten(0, 1)
        change = _in_coefficients(fit, posterior.solve(gradients).reshape(len(phi), len(drift), -1))
        yield rows, change.addcmul_(fit.scores.weight[rows, None, None], drift)


def group_changes(found: GroupRemoval) -> Iterator[tuple[slice, Tensor]]:
    """As ``row_changes``, for runs of groups. NaN where a refit does not determine the value."""
    fit, groups, refits = found.fit, found.groups, found.refits()
    assert isinstance(fit, LinearFit)
    assert isinstance(found, GroupSteps)
    X, weights, drift = fit.rows, to_tensor(groups.totals(fit.weight), CPU), _drift(fit)
    for run in chunks(len(groups), drift.numel()):
        rows = groups.rows(run)
        steps = found.steps[to_tensor(rows, CPU, None)]
        solved = fit.solution.posterior.weight_steps(X[rows], steps, groups.sizes[run])
        change = _in_coefficients(fit, solved) + weights[run, None, None] * drift
        for place in np.flatnonzero(found.refitted[run]):
            refit, whole = next(refits)[1], found.whole
            assert isinstance(refit, LinearFit)
            assert isinstance(whole, LinearFit)
            fall = np.c_[whole.intercept - refit.intercept, whole.coef - refit.coef]
            fall[:, 1:][:, refit.unidentified] = np.nan
            change[place] = to_tensor(fall, CPU)
        yield run, change


def coef_without(fit: LinearFit, rows: Array, *, refine: bool) -> Array:
    """The coefficients ``(C, d)`` without these rows together."""
    rows = rows[fit.weight[rows] > 0]
    if not len(rows):
        return fit.coef.copy()
    if refine:
        refit = removal.refit_without(fit, rows)
        assert isinstance(refit, LinearFit)
        return refit.coef
    Z, steps = fit.rows[rows], removal.checked_steps(Change.without(fit, rows)).cpu()
    solved = fit.solution.posterior.weight_steps(Z, steps, np.array([len(rows)]))
    change = _in_coefficients(fit, solved)[0] + fit.weight[rows].sum() * _drift(fit)
    return np.asarray(fit.coef - to_numpy(change)[:, 1:])


def jackknife_errors(fit: LinearFit, groups: Groups | None, *, refine: bool) -> Array:
    """Standard errors ``(C, d)``, from leaving out each row or group that has weight."""
    _exact_posterior(fit, "coef_se")
    if groups is None and not refine:
        removal.warn_if_unreliable(fit)
        changes, present = row_changes(fit), fit.weight > 0
    else:
        each = np.arange(len(fit.weight))
        groups = Groups(each, each) if groups is None else groups
        changes = group_changes(leave_out(fit, groups, refine=refine, every=True))
        present = groups.totals(fit.weight) > 0
    total = squares = np.zeros(fit.coef.shape)
    for _, change in tqdm(changes, desc="Jackknife", unit="chunk", delay=5, leave=False):
        total = total + to_numpy(change.sum(0))[:, 1:]
        squares = squares + to_numpy(change.square().sum(0))[:, 1:]
    count = present.sum()
    errors = np.sqrt((count - 1) / count * (squares - total**2 / count).clip(min=0))
    return np.where(fit.unidentified, np.nan, errors)


def coefficient_variances(fit: LinearFit, needed_by: str, *, expected: bool = False) -> Tensor:
    """The posterior variances ``(C, 1 + d)`` of the intercept and coefficients, at unit noise.

    With ``expected`` they come from the expected curvature, as a GLM's standard errors do in R.
    """
    posterior, design = _exact_posterior(fit, needed_by), fit.solution.design
    found = fit.scores.linearization
    if expected and found.latent.shape[1] == 1:  # several outputs have a canonical link
        curvature = fit.likelihood.curvature(found.latent)
        if not curvature.allclose(found.curvature, atol=0):
            weighted = fit.scores.weight[:, None, None] * curvature
            information = hessian(design(fit.rows), weighted, fit.trainer.delta * design.norms)
            posterior = replace(posterior, inverse=stable_inverse(information)[0])
    probes = _in_coefficients(fit, torch.diag(torch.ones_like(design.norms))[None])[0].T
    variance = posterior.from_contrasts(variances(Features.of(probes), posterior.inverse))
    variance = variance.diagonal(dim1=1, dim2=2).T
    if fit.trainer.delta > 0:  # what no row spans keeps its prior variance
        unseen = design.omitted_by_coefficient() / fit.trainer.delta
        variance = variance + posterior.contrasts.square().sum(1, keepdim=True) * unseen
    return variance


def _exact_posterior(fit: LinearFit, needed_by: str) -> WeightSpace:
    posterior = fit.solution.posterior
    if not isinstance(posterior, WeightSpace):
        raise ValueError(f"{needed_by} needs hessian='exact'.")
    return posterior


def _in_coefficients(fit: LinearFit, weights: Tensor) -> Tensor:
    coef, intercept = fit.solution.design.coefficients(weights.flatten(0, 1))
    return torch.cat([intercept[:, None], coef], 1).reshape(*weights.shape[:2], -1)


def _drift(fit: LinearFit) -> Tensor:
    """``fit.drift`` in the intercept and coefficients, ``(C, 1 + d)``."""
    n_outputs, d = fit.coef.shape
    drift = fit.drift(sparse.csr_array(sparse.eye(d + 1, d, k=-1)))
    drift = (drift + to_tensor(np.zeros((d + 1, n_outputs)), fit.device)).cpu().T
    return torch.cat([drift[:, :1], drift[:, 1:] - drift[:, :1]], 1)


def dfbeta(fit: LinearFit, *, scaled: bool) -> Array:
    """With the row minus without it, ``(n, [C,] coefficients)``; any intercept comes first."""
    fit.warn_if_doubtful()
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
