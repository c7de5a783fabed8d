"""From an estimator's parameters and its data to the prior: all that a refit holds fixed."""

import math
import warnings
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_array, check_random_state
from torch import Tensor

from memorable.devices import Array, to_tensor
from memorable.families.gp.distinct_rows import DistinctRows
from memorable.families.gp.inducing import Whitening, pivoted_cholesky
from memorable.families.gp.kernels import (
    Kernel,
    ModuleKernel,
    NamedKernel,
    private_copy,
    typical_length_scale,
)
from memorable.families.gp.posterior import MOST_COUPLED_WEIGHTS
from memorable.families.gp.search import Start
from memorable.families.gp.solver import MEMORY
from memorable.families.gp.starts import fit_units
from memorable.families.gp.tuning import learn
from memorable.fit import Data
from memorable.likelihoods import Gaussian, Likelihood
from memorable.memory import require_memory
from memorable.rows import select_rows

# With n_inducing="auto": the most rows of a full GP, with Gaussian noise and without; the range
# of the number of inducing points; and the most on which a classifier's kernel is learned.
_FULL_GAUSSIAN, _FULL_OTHER = 2000, 1000
_FEWEST_POINTS, _MOST_POINTS = 128, 512
_CLASSIFIER_TUNING_POINTS = 256
# The arrays of rows by points that one step of learning holds, as measured for "matern52".
_KERNEL_COPIES = 20


@dataclass(frozen=True)
class Prior:
    """In the units of ``y``, except ``y_scale`` itself."""

    whitening: Whitening
    likelihood: Likelihood
    mean: float
    y_scale: float
    #: In the order in which they were given or chosen.
    points: Array


def choose_prior(gp: Any, data: Data, likelihood: Likelihood, device: torch.device) -> Prior:
    """Settle the prior for the ``MemorableGP`` ``gp``, whose parameters have been checked."""
    rows, given = DistinctRows.of(data), _given_points(gp.inducing_points, data)
    n_outputs = data.target.shape[1]
    m = (
        _n_points(gp.n_inducing, len(rows.X), likelihood, n_outputs)
        if given is None
        else len(given)
    )
    n_tuned = min(gp.max_tuning_rows or len(rows.X), len(rows.X)) * gp.learn_hyperparameters
    _require_memory(data.X, m, n_outputs, n_tuned, device)
    mean, y_scale, spread = _target_scaling(gp, rows, likelihood)
    if likelihood.quadratic:
        start_noise = 0.1 * spread * (float(rows.weight.mean()) if gp.learn_hyperparameters else 1)
        likelihood = Gaussian(start_noise if _auto(gp.noise) else gp.noise * y_scale**2)
    candidates = to_tensor(rows.X if given is None else given, device)
    kernel = _initial_kernel(gp, rows, likelihood, y_scale, spread, candidates)
    if gp.learn_hyperparameters:
        inducing: int | Tensor = m if given is None else candidates
        if given is None and _auto(gp.n_inducing) and likelihood.classifies:
            inducing = min(m, _CLASSIFIER_TUNING_POINTS)
        seed = check_random_state(0 if gp.random_state is None else gp.random_state)
        sample = rows.sample(n_tuned, seed, mean, spread, device)
        if isinstance(kernel, ModuleKernel):
            fit_units(kernel.module, rows.X, rows.weight)
        offsets = np.zeros(rows.X.shape[1]) if _auto(gp.length_scale) else None
        learned, settled = learn(Start(kernel, likelihood, offsets), sample, inducing)
        kernel, likelihood = learned.kernel, learned.likelihood
        if not settled:
            warnings.warn(
                "The search for hyperparameters did not settle. The fit and its scores hold for "
                "the best kernel found, but a better one may exist: scale X, or start nearer.",
                ConvergenceWarning,
                stacklevel=4,
            )
    chosen, whitening = pivoted_cholesky(_without_gradients(kernel), candidates, m)
    points = rows.X[chosen] if given is None else given[np.sort(chosen)]
    return Prior(whitening, likelihood, mean, y_scale, points)


def _auto(value: Any) -> bool:
    return isinstance(value, str) and value == "auto"


def _given_points(points: Any, data: Data) -> Array | None:
    if points is None:
        return None
    X = data.X
    try:
        if np.ndim(points) == 1:
            points = X[select_rows(points, len(X), data.index, "inducing_points")]
        given: Array = check_array(points, dtype=np.float64, order="C", copy=True)
    except (ValueError, TypeError) as error:
        raise ValueError(
            f"inducing_points must be row positions, a mask, or a table of points: {error}"
        ) from error
    if given.shape[1] != X.shape[1]:
        raise ValueError(f"inducing_points has {given.shape[1]} features, but X has {X.shape[1]}.")
    return given


def _n_points(n_inducing: int | str, n_rows: int, likelihood: Likelihood, n_outputs: int) -> int:
    if not isinstance(n_inducing, str):
        return min(int(n_inducing), n_rows)
    affordable = max(_FEWEST_POINTS, MOST_COUPLED_WEIGHTS // 2 // max(1, n_outputs - 1))
    full = _FULL_GAUSSIAN if likelihood.quadratic else min(_FULL_OTHER, affordable)
    return n_rows if n_inducing == "all" or n_rows <= full else min(_MOST_POINTS, affordable)


def _require_memory(X: Array, m: int, n_outputs: int, n_tuned: int, device: torch.device) -> None:
    (n, d), coupled = X.shape, (n_outputs - 1) * m
    values = 2 * n * m + (6 * n_outputs + 2) * m * m + (5 * MEMORY + 6 * n_outputs) * n * n_outputs
    values += 4 * coupled**2 * (coupled <= MOST_COUPLED_WEIGHTS)
    # Learning comes first, and autograd holds on to each step from the rows to their kernel.
    learning = n_tuned * ((_KERNEL_COPIES + n_outputs) * m + 6 * d)
    require_memory(
        8 * (max(values, learning) + 2 * n * d),
        f"A GP with {n:,} rows and {m:,} inducing points",
        "Lower n_inducing"
        + (" or max_tuning_rows." if learning > values else ", or use fewer rows."),
        device,
    )


def _target_scaling(
    gp: Any, rows: DistinctRows, likelihood: Likelihood
) -> tuple[float, float, float]:
    """The prior mean, the unit of ``y``, and the mean square of a Gaussian target."""
    mean, y = float(gp.prior_mean or 0), rows.target[:, 0]
    if likelihood.classifies:
        return mean, 1.0, 1.0
    if gp.normalize_y and gp.prior_mean is None:
        mean = float(np.average(y, weights=rows.weight))
        if not likelihood.quadratic:  # counts, of which there may be none
            mean = math.log(mean or 0.5 / rows.weight.sum())
    if not likelihood.quadratic:
        return mean, 1.0, 1.0
    with np.errstate(over="ignore"):
        spread = float(np.average((y - mean) ** 2, weights=rows.weight))
    if not math.isfinite(spread):
        raise ValueError("The variance of y overflows. Scale y.")
    if math.sqrt(spread) <= 1e-14 * abs(mean):  # a constant target
        spread = 1.0
    return mean, math.sqrt(spread) if gp.normalize_y else 1.0, spread


def _initial_kernel(
    gp: Any, rows: DistinctRows, likelihood: Likelihood, y_scale: float, spread: float, X: Tensor
) -> Kernel:
    variance = (1.0 if _auto(gp.output_scale) else gp.output_scale) * y_scale**2
    if not isinstance(gp.kernel, str):
        return ModuleKernel(private_copy(gp.kernel, X), X.new_tensor(variance))
    linear = gp.kernel == "linear"
    if _auto(gp.output_scale):
        variance = 10.0 if likelihood.classifies else spread
    if not _auto(gp.length_scale):
        length_scale = np.array(gp.length_scale, dtype=np.float64)
        if length_scale.shape not in ((), (X.shape[1],)):
            raise ValueError(
                f"length_scale has shape {length_scale.shape}, but X has {X.shape[1]} features."
            )
    elif linear and not gp.learn_hyperparameters:
        length_scale = np.ones(())
    else:
        length_scale = typical_length_scale(
            rows.X, rows.weight, centred=not linear, learned=gp.learn_hyperparameters
        )
    return NamedKernel(gp.kernel, to_tensor(length_scale, X.device), X.new_tensor(variance))


def _without_gradients(kernel: Kernel) -> Kernel:
    if isinstance(kernel, ModuleKernel):
        kernel.module.requires_grad_(False)
        return kernel
    return replace(
        kernel, length_scale=kernel.length_scale.detach(), variance=kernel.variance.detach()
    )
