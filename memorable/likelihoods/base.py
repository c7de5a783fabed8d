"""What every likelihood answers, so that no caller has to ask which one it is.

A latent has shape ``(..., C)``, and a target broadcasts against it: values for regression, one
column of 0 or 1 for two classes, and one-hot rows for more. The defaults here suit a regressor.
"""

from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from memorable.devices import Array, as_output

#: The logit or log rate of what never occurs: its mean is 0 to every digit, and it is still finite.
MASKED_LATENT = -100.0


class Expectations(NamedTuple):
    """What a likelihood's methods of the same names give on average, with n rows first."""

    loss: Tensor
    residual: Tensor
    curvature: Tensor


class Likelihood(ABC):
    """How a target depends on its row's latent output."""

    #: As the estimators' ``likelihood`` parameter spells it.
    name: str
    classifies: ClassVar[bool] = False
    #: Whether the curvature is constant, so that one Newton step is exact for a linear model.
    quadratic: ClassVar[bool] = False
    #: Whether the size of the noise is left to estimate, and does not follow from the mean.
    free_dispersion: ClassVar[bool] = False
    #: Whether the outputs compete, so that the likelihood does not see their sum.
    competing: ClassVar[bool] = False
    #: What ``respond`` can give.
    methods: ClassVar[tuple[str, ...]] = ("predict", "latent")

    # At a known latent

    @abstractmethod
    def loss(self, latent: Tensor, target: Tensor) -> Tensor:
        """``-log p(y | f)``, shape ``(...)``."""

    @abstractmethod
    def residual(self, latent: Tensor, target: Tensor) -> Tensor:
        """Minus the gradient of the loss in ``f``, shape ``(..., C)``."""

    @abstractmethod
    def curvature(self, latent: Tensor, target: Tensor | None = None) -> Tensor:
        """The Hessian of the loss in ``f``, ``(..., C, C)``; without a target, its expectation."""

    @abstractmethod
    def mean(self, latent: Tensor) -> Tensor:
        """The expected target, shape ``(..., C)``."""

    @abstractmethod
    def link(self, mean: Tensor) -> Tensor:
        """The latent with this expected target; not finite outside the range of the mean."""

    def deviance(self, latent: Tensor, target: Tensor) -> Tensor:
        """Twice the excess of the loss over a perfect fit's, shape ``(...)``."""
        return 2 * self.loss(latent, target)

    def curvature_diagonal(self, latent: Tensor, target: Tensor | None = None) -> Tensor:
        """The diagonal of ``curvature``, shape ``(..., C)``."""
        return self.curvature(latent, target).diagonal(dim1=-2, dim2=-1)

    def bend(self, latent: Tensor, step: Tensor) -> Tensor:
        """``step' curvature step`` under the expected curvature, shape ``(...)``."""
        return (step[..., None, :] @ self.curvature(latent) @ step[..., None])[..., 0, 0]

    def mean_slope(self, latent: Tensor) -> Tensor:
        """The derivative of the mean in ``f``, ``(..., C, C)``."""
        return self.curvature(latent)

    def margin(self, latent: Tensor, target: Tensor) -> Tensor:
        """``log p / (1 - p)`` of the target's class, shape ``(...)``."""
        raise ValueError("A margin needs a classifier.")

    def margin_gradient(self, latent: Tensor, target: Tensor) -> Tensor:
        """The gradient of the margin in ``f``, shape ``(..., C)``."""
        raise ValueError("A margin needs a classifier.")

    def logits(self, latent: Tensor) -> Tensor:
        """One logit per class, shape ``(..., n_classes)``."""
        raise ValueError("Logits need a classifier.")

    def curvature_root(self, curvature: Tensor) -> Tensor:
        """``(n, R, C)`` with ``root' root = curvature``, and R its rank."""
        return curvature.sqrt()

    def step_length(self, step: Tensor) -> Tensor:
        """The size ``(...)`` of a change of latent, in units over which a quadratic model fails."""
        return step.abs().amax(-1)

    def respond(self, latent: Tensor, method: str, classes: Array | None) -> Array:
        """What an estimator's ``method`` returns."""
        return as_output(latent if method == "latent" else self.mean(latent))

    # Targets

    def encode(self, y: Array) -> Array:
        """Targets ``(n, C)``, from values or from positions in ``classes_``; bad ones raise."""
        return y.reshape(len(y), -1)

    def nearest_target(self, target: Tensor) -> Tensor:
        """Any values, moved into the range of the targets."""
        return target

    def outcomes(self, target: Array) -> Array:
        """``(n, K)``: how far each row shows each outcome that a free intercept needs to see."""
        return np.ones((len(target), 1))

    def seen(self, weight: Array, target: Array) -> Array:
        """``(..., K)``: the ``outcomes`` that have any of the weights ``(..., n)``."""
        # Not a matrix product: NumPy's BLAS threads would go on spinning, and halve torch's speed.
        return np.asarray(np.einsum("...n,kn->...k", weight, self.outcomes(target).T.copy()) > 0)

    def free_outputs(self, seen: Array, n_outputs: int) -> tuple[Array, Array]:
        """Where the latent has a finite optimum, given which outcomes are ``seen`` ``(K,)``.

        Returns an orthonormal basis ``(C, R)`` of those directions, and an offset ``(C,)`` that
        stands in for the infinite rest.
        """
        return np.eye(n_outputs)[:, : n_outputs * seen.all()], np.zeros(n_outputs)

    # For optimisers, which need speed, and absolute precision only

    def rough_residual(self, latent: Tensor, target: Tensor) -> Tensor:
        """The residual."""
        return self.residual(latent, target)

    def loss_and_residual(self, latent: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        """Both at once. The loss may leave out terms that do not depend on the latent."""
        return self.loss(latent, target), self.residual(latent, target)

    def level(self, target: Tensor, weight: Tensor) -> Tensor:
        """A constant latent ``(C,)`` to start from."""
        return self.link(weight @ target / weight.sum())

    def first_guess(self, target: Tensor, level: float) -> Tensor:
        """A latent for each row, about which to expand its loss before anything is fitted."""
        return torch.full_like(target, level)

    @property
    def noise_variance(self) -> float | tuple[float, ...]:
        """The noise that the loss divides by, if it has any."""
        return 1.0

    def target_per_residual(self, latent: Tensor) -> Tensor:
        """The change of target ``(..., C)`` that changes the residual by 1."""
        return latent.new_tensor(self.noise_variance).expand_as(latent)

    def latent_units(self, mean: Array, spread: Array) -> tuple[Array, Array] | None:
        """The spread and centre of latents that suit targets with these moments, unless 1 and 0."""
        return None

    # Over a latent with independent Gaussian outputs. Means, variances and targets are (n, C).

    def expect(self, mean: Tensor, variance: Tensor, target: Tensor) -> Expectations:
        """The average loss, residual and curvature."""
        raise NotImplementedError

    def predictive_latent(self, mean: Tensor, variance: Tensor) -> Tensor:
        """The latent at which the plain link gives the expected target."""
        raise NotImplementedError

    def predictive_variance(self, mean: Tensor, variance: Tensor) -> Tensor:
        """The variance of a regressor's new target."""
        raise NotImplementedError
