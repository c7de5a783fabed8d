"""A fitted GP's posterior, and its linearization for the shared formulas."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from memorable.codec import stored
from memorable.devices import to_tensor
from memorable.families.gp.elbo import Elbo, StandIns, State
from memorable.fit import Linearization
from memorable.likelihoods import Likelihood
from memorable.memory import fits_in_memory
from memorable.posterior.classwise import Classwise
from memorable.posterior.features import Features
from memorable.posterior.weight_space import WeightSpace, hessian, variances
from memorable.rows import Matrix

#: The most weights, ``(C - 1) m``, for which the scores couple the classes exactly.
MOST_COUPLED_WEIGHTS = 4608
# Past this leverage, 1 - leverage is computed from an n-by-n matrix, for up to this many rows.
_HIGH_LEVERAGE, _MOST_DUAL_ROWS = 0.9999, 4096


@stored("gp.factorized")
@dataclass(frozen=True)
class Factorized(Classwise):
    """q's own covariance, in which the outputs are independent."""

    def remove(
        self, X: Matrix, Z: Matrix, curvature: Tensor, residual: Tensor
    ) -> tuple[Tensor, Callable[[], Tensor]]:
        one = self.inverse.new_ones(1, 1)
        parts = [
            WeightSpace(self.feature_map, self.inverse[c], one).remove(
                X, Z, curvature[:, c : c + 1, c : c + 1], residual[:, c : c + 1]
            )
            for c in range(len(self.inverse))
        ]
        fall = torch.cat([fall for fall, _ in parts], 1)
        return fall, lambda: torch.diag_embed(torch.cat([part()[:, 0] for _, part in parts], 1))


@stored("gp.coupled")
@dataclass(frozen=True)
class Coupled(WeightSpace):
    """The ``H`` that says how q's mean responds, with the curvature between classes.

    The variance after a removal is still q's, as a refit's would be.
    """

    q: Factorized

    def remove(
        self, X: Matrix, Z: Matrix, curvature: Tensor, residual: Tensor
    ) -> tuple[Tensor, Callable[[], Tensor]]:
        fall, _ = super().remove(X, Z, curvature, residual)
        return fall, lambda: self.q.remove(X, Z, curvature, residual)[1]()


@stored("gp.process")
@dataclass(frozen=True, eq=False)
class Process:
    """All that a fit leaves behind, in the units of ``y``."""

    q: Factorized
    #: ``(C, m)``
    coef: Tensor
    sites: StandIns


@stored("gp.at_rows")
@dataclass(frozen=True)
class AtRows:
    """What the solver found at the training rows. It takes no expectations at weight 0."""

    #: ``(n, C)``, as are the variances under q and the residuals.
    latent: Tensor
    marginals: Tensor
    residual: Tensor
    #: ``(n, C, C)``
    curvature: Tensor

    @staticmethod
    def of(state: State, prior_mean: float) -> "AtRows":
        """Those of the first model."""
        residual, curvature = state.residual[0].T.contiguous(), state.curvature[0].contiguous()
        latent, marginals = state.mean[0].T + prior_mean, state.covariance.variance[0].T
        return AtRows(latent, marginals, residual, curvature)


def linearize(
    process: Process,
    found: AtRows,
    likelihood: Likelihood,
    weight: Tensor,
    objective: Callable[[], Elbo],
) -> Linearization:
    """The fit as the formulas see it. Most fits do not need the features of ``objective``."""
    q, latent, marginals = process.q, found.latent, found.marginals
    residual, curvature = found.residual, found.curvature
    if not weight.all():
        spread = marginals + objective().remainder[:, None]
        expected = likelihood.expect(latent, spread, objective().target)
        residual, curvature = expected.residual.contiguous(), expected.curvature.contiguous()
    size, m = q.inverse.shape[:2]
    variance, held = torch.diag_embed(marginals), torch.diag_embed(process.sites.precision.T)
    if size == 1:
        posterior = WeightSpace(q.feature_map, q.inverse[0], weight.new_ones(1, 1))
        if not likelihood.quadratic:
            return Linearization(posterior, latent, residual, curvature, variance, held)
        gain, share = None, weight * curvature[:, 0, 0]
        if len(weight) <= _MOST_DUAL_ROWS and (share * marginals[:, 0]).max() > _HIGH_LEVERAGE:
            gain, residual = _interpolating(objective(), weight, share, residual)
        return Linearization(posterior, latent, residual, curvature, variance, gain=gain)
    if (size - 1) * m > MOST_COUPLED_WEIGHTS:
        return Linearization(q, latent, residual, curvature, variance, held)
    contrasts = to_tensor(likelihood.free_outputs(np.ones(size, bool), size)[0], weight.device)
    features = Features.of(objective().features)
    weighted = contrasts.T @ (weight[:, None, None] * curvature) @ contrasts
    factor = torch.linalg.cholesky(hessian(features, weighted, weight.new_ones(m)))
    inverse = torch.cholesky_inverse(factor).mT
    variance = contrasts @ variances(features, inverse) @ contrasts.T
    coupled = Coupled(q.feature_map, inverse, contrasts, q)
    return Linearization(coupled, latent, residual, curvature, variance)


def _interpolating(
    objective: Elbo, weight: Tensor, share: Tensor, residual: Tensor
) -> tuple[Tensor | None, Tensor]:
    """Gains and residuals at low noise, where ``1 - leverage`` and ``y - f`` would cancel."""
    root = share.sqrt()[:, None]
    if not fits_in_memory(8 * 3 * len(root) ** 2, root.device):
        return None, residual
    scaled = root * objective.features
    dual = scaled @ scaled.T
    dual.diagonal().add_(1)
    factor, failed = torch.linalg.cholesky_ex(dual)
    if failed:
        return None, residual
    pull = root * torch.cholesky_solve(root * (objective.target - objective.prior_mean), factor)
    gain = torch.cholesky_inverse(factor).diagonal().reciprocal()
    weight = weight[:, None]
    return gain[:, None, None], torch.where(weight > 0, pull / weight, residual)
