"""Fitting a few values to many logits, within a budget."""

from collections.abc import Callable

import numpy as np
import torch
from scipy.optimize import minimize
from threadpoolctl import threadpool_limits
from torch import Tensor

from memorable.devices import CPU, Array, to_numpy, to_tensor

# A fit reads about this many logits in all its steps, within these limits on the steps. On
# banking77 that is 25 steps, and any more change the expected count by under 2%.
_WORK, _STEPS = 2e7, (25, 500)


def minimise(
    loss: Callable[[Tensor], Tensor], start: Array, curvature: Array, work: int
) -> tuple[Tensor, float]:
    """The best values and their loss. A rough ``curvature`` for each evens out the steps."""
    units = curvature**-0.5

    def with_gradient(step: Array) -> tuple[float, Array]:
        value = loss(values := to_tensor(start + units * step, CPU).requires_grad_())
        return float(value.detach()), units * to_numpy(torch.autograd.grad(value, values)[0])

    steps = int(np.clip(_WORK / work, *_STEPS))
    options = {"ftol": 1e-11, "gtol": 1e-6, "maxiter": steps, "maxcor": 40}
    with threadpool_limits(1, "blas"):  # its idle threads would slow torch's fourfold
        best = minimize(with_gradient, 0 * start, jac=True, method="L-BFGS-B", options=options)
    return to_tensor(start + units * best.x, CPU), float(best.fun)
