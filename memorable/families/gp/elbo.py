"""The evidence lower bound (ELBO) of k models that differ only in their sample weights.

Output c has ``q(w) = N(coef, inv(I + Phi' diag(s precision) Phi))``, where each row's
``precision`` is its site. At the maximum, the sites are the expected curvatures and
``coef = Phi' s alpha``. Tensors are ``(k, C, n)`` over rows and ``(k, C, m)`` over features.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from memorable.codec import stored
from memorable.families.gp.covariance import Covariance
from memorable.likelihoods import Expectations, Likelihood
from memorable.posterior.formulas import product

_MOST_CG_STEPS = 100


@stored("gp.sites")
@dataclass(frozen=True)
class StandIns:
    """Each row's Gaussian stand-in for its likelihood, ``exp(shift f - precision f^2 / 2)``.

    ``f`` is measured from the prior mean. StandIns are unweighted and do not refer to features, so
    they start a fit at other weights or under another kernel. Both are ``(C, n)``.
    """

    precision: Tensor
    shift: Tensor

    @staticmethod
    def guess(likelihood: Likelihood, target: Tensor, prior_mean: float) -> "StandIns":
        """From the quadratic expansion of each loss; exact for a Gaussian likelihood."""
        latent = likelihood.first_guess(target, prior_mean)
        precision = likelihood.curvature(latent).diagonal(dim1=1, dim2=2)
        shift = likelihood.residual(latent, target) + precision * (latent - prior_mean)
        return StandIns(precision.T, shift.T)


@dataclass(frozen=True)
class State:
    """One variational distribution for each model, and what the likelihood makes of it."""

    #: ``(k, 1, n)``
    weight: Tensor
    covariance: Covariance
    coef: Tensor
    #: Of each row's latent, from the prior mean.
    mean: Tensor
    residual: Tensor
    #: ``(k, n, C, C)``
    curvature: Tensor
    #: ``(k,)``
    elbo: Tensor

    @property
    def wanted(self) -> Tensor:
        """The precisions that the sites have at the fixed point: the curvature's diagonal."""
        return self.curvature.diagonal(dim1=2, dim2=3).mT

    def sites(self) -> StandIns:
        """The sites of the first model."""
        precision = self.covariance.precision[0]
        return StandIns(precision, self.residual[0] + precision * self.mean[0])


@dataclass(frozen=True)
class Elbo:
    """What the k models share."""

    likelihood: Likelihood
    #: ``(n, m)``
    features: Tensor
    #: The variance that q's covariance leaves out, ``(n,)`` or ``(k, C, n)``.
    remainder: Tensor
    #: ``(n, C)``
    target: Tensor
    prior_mean: float
    #: The leading features that q's covariance spans, if not all; the mean always spans all.
    rank: int | None = None
    #: The precision that expectations are taken in.
    dtype: torch.dtype = torch.float64
    #: ``rows_present`` of the weights, if they are known: finding them waits for the device.
    present: Tensor | None = None

    def coef_under(self, weight: Tensor, covariance: Covariance, sites: StandIns) -> Tensor:
        """The posterior mean under these sites."""
        return _precondition(covariance, (weight * sites.shift) @ self.features)

    def state(self, weight: Tensor, covariance: Covariance, coef: Tensor) -> State:
        """Take the expectations. Rows of weight 0 are skipped, and get zeros."""
        mean = coef @ self.features.T
        k, size, n = mean.shape
        moments = [
            each.reshape(k * n, size).to(self.dtype)
            for each in (
                mean.mT + self.prior_mean,
                (covariance.variance + self.remainder).clamp(min=0).mT,
                self.target.expand(k, n, size),
            )
        ]
        present = rows_present(weight) if self.present is None else self.present
        if len(present) == k * n:
            parts: Iterable[Tensor] = self.likelihood.expect(*moments)
        else:
            parts = (
                part.new_zeros(k * n, *part.shape[1:]).index_copy(0, present, part)
                for part in self.likelihood.expect(*(each[present] for each in moments))
            )
        expected = Expectations(*(part.double() for part in parts))
        loss = (weight[:, 0] * expected.loss.reshape(k, n)).sum(1)
        return State(
            weight,
            covariance,
            coef,
            mean,
            expected.residual.reshape(k, n, size).mT,
            expected.curvature.reshape(k, n, size, size),
            -loss - covariance.divergence - _dot(coef, coef)[:, 0, 0] / 2,
        )

    def polish(self, state: State) -> State:
        """A last, short step of the mean alone, as ``K alpha`` magnifies the error left in it."""
        step = self.newton_step(state, 1e-5)
        moved = step @ self.features.T
        return replace(
            state,
            coef=state.coef + step,
            mean=state.mean + moved,
            residual=state.residual - _curved(state, moved),
            elbo=state.elbo + _dot(step, self._gradient(state))[:, 0, 0] / 2,
        )

    def newton_step(self, state: State, accuracy: float) -> Tensor:
        """The natural-gradient step of ``coef``, which is Newton's at fixed covariance.

        Classes are coupled by the curvature though not by q, and a step that ignored this would
        crawl. Conjugate gradients solve the coupled system to a relative ``accuracy``.
        """
        steps = enumerate(self.newton_steps(state, accuracy))
        return next(
            step
            for count, (step, error) in steps
            if count == _MOST_CG_STEPS or not (error > accuracy).any()
        )

    def newton_steps(self, state: State, accuracy: float) -> Iterator[tuple[Tensor, Tensor]]:
        """Ever better steps from zero on, and their relative errors ``(k,)``. It never waits."""
        left = self._gradient(state)
        direction = _precondition(state.covariance, left)
        step, size = torch.zeros_like(left), _dot(left, direction)
        first = size.clamp(min=1e-300)
        while True:
            error = (size.clamp(min=0) / first).sqrt()
            yield step, error[:, 0, 0]
            going = error > accuracy
            pushed = state.weight * _curved(state, direction @ self.features.T)
            image = direction + pushed @ self.features
            length = torch.where(going, size / _dot(direction, image), 0.0)
            step, left = step + length * direction, left - length * image
            solved = _precondition(state.covariance, left)
            size, before = _dot(left, solved), size
            direction = solved + torch.where(going, size / before, 0.0) * direction

    def _gradient(self, state: State) -> Tensor:
        return _centre((state.weight * state.residual) @ self.features - state.coef)


def rows_present(weight: Tensor) -> Tensor:
    """Where the flattened weights are not 0."""
    return weight.flatten().nonzero()[:, 0]


def _curved(state: State, moved: Tensor) -> Tensor:
    """Each row's curvature times a change of its latent."""
    return product(state.curvature, moved.mT[..., None])[..., 0].mT.contiguous()


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum((1, 2), keepdim=True)


def _centre(coef: Tensor) -> Tensor:
    """Softmax does not see the sum over classes, so the prior keeps it at zero."""
    return coef if coef.shape[1] == 1 else coef - coef.mean(1, keepdim=True)


def _precondition(covariance: Covariance, gradient: Tensor) -> Tensor:
    matrix, rank = covariance.matrix, covariance.matrix.shape[-1]
    solved = (gradient[:, :, None, :rank].to(matrix.dtype) @ matrix)[:, :, 0]
    return _centre(torch.cat([solved.double(), gradient[..., rank:]], 2))
