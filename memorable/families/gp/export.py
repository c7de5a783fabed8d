"""A fitted process as a GPyTorch model."""

from typing import Any

import gpytorch
import torch
from gpytorch import kernels, variational
from torch import Tensor

from memorable.families.gp.inducing import Whitening
from memorable.families.gp.kernels import MATERN_ORDERS, Kernel, ModuleKernel
from memorable.families.gp.posterior import Process
from memorable.modules import duplicate


class VariationalModel(gpytorch.models.ApproximateGP):  # type: ignore[misc]
    """A whitened variational GP in float64; several outputs are independent tasks."""

    def __init__(self, whitening: Whitening, process: Process, prior_mean: float) -> None:
        size, m = process.coef.shape
        batch = torch.Size([size] if size > 1 else [])
        q = variational.CholeskyVariationalDistribution(m, batch_shape=batch).double()
        q.variational_mean.data = process.coef.reshape(*batch, m).contiguous().clone()
        q.chol_variational_covar.data = (
            torch.linalg.cholesky(process.q.inverse).contiguous().reshape(*batch, m, m)
        )
        strategy = variational.VariationalStrategy(
            self, whitening.points, q, learn_inducing_locations=False, jitter_val=0.0
        )
        strategy.variational_params_initialized.fill_(1)  # or the first call would reset q
        if size > 1:
            strategy = variational.IndependentMultitaskVariationalStrategy(strategy, size)
        super().__init__(strategy)
        self.mean_module = gpytorch.means.ConstantMean().double()
        self.mean_module.constant = process.coef.new_tensor(prior_mean)
        self.covar_module = _as_module(whitening.kernel)
        self.eval()

    def forward(self, x: Tensor) -> Any:
        """The prior at ``x``."""
        return gpytorch.distributions.MultivariateNormal(self.mean_module(x), self.covar_module(x))


def _as_module(kernel: Kernel) -> Any:
    # Values are assigned as float64 tensors: GPyTorch would pass a number through float32.
    if isinstance(kernel, ModuleKernel):
        base = duplicate(kernel.module)
        if kernel.variance == 1:
            return base
    else:
        scales = kernel.length_scale
        dimensions = len(scales) if scales.ndim else None
        if kernel.name == "linear":
            base = kernels.LinearKernel(ard_num_dims=dimensions).double()
            base.variance = scales**-2
        else:
            if kernel.name == "rbf":
                base = kernels.RBFKernel(ard_num_dims=dimensions).double()
            else:
                nu = MATERN_ORDERS[kernel.name]
                base = kernels.MaternKernel(nu, ard_num_dims=dimensions).double()
            base.lengthscale = scales
    scaled = kernels.ScaleKernel(base).double()
    scaled.outputscale = kernel.variance
    return scaled
