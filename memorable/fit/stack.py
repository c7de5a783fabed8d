"""What a family offers for retraining on many subsets at once."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from memorable.devices import Array
from memorable.fit.fit import Fit, Trainer
from memorable.rows import Rows

#: A stack asks which models have converged once in this many steps, as it must wait for the answer.
CHECK_EVERY = 3


@dataclass(frozen=True)
class StackPlan:
    """What all subsets of one datamodel share."""

    #: The fit on all rows.
    fit: Fit
    #: Sorted positions of the N candidates. The other training rows are in every subset.
    candidates: Array
    inclusion_prob: float
    #: Validated query rows.
    queries: Rows
    device: torch.device

    def weights(self, masks: Array) -> Array:
        """The sample weights ``(..., n)`` of the subsets with these masks ``(..., N)``."""
        weights = np.tile(self.fit.weight, (*masks.shape[:-1], 1))
        weights[..., self.candidates] *= masks
        return weights

    def on(self, device: torch.device) -> "StackPlan":
        """The same plan, with its stacks and its single fits all on ``device``."""
        trainer = replace(self.fit.trainer, device_name=str(device))
        return replace(self, fit=replace(self.fit, trainer=trainer), device=device)

    @cached_property
    def centre(self) -> Fit:
        """The fit with each candidate at ``inclusion_prob`` of its weight."""
        share = np.full(len(self.candidates), self.inclusion_prob)
        return self.fit.refit(self.weights(share))


class Stack(ABC):
    """Retrains a fitted model on many subsets at once. It moves the data to the device once."""

    #: The working memory that each model of a stack takes on the device.
    bytes_per_model: int
    #: The stack size past which nothing more is gained on this device.
    best_size: int

    @abstractmethod
    def train(self, masks: Array, seeds: Array) -> Tensor:
        """The latent outputs ``(k, m, C)`` at the queries, for boolean ``masks`` ``(k, N)``.

        Model j is ``fit.refit(plan.weights(masks[j]), seeds[j])``: the same optimum if the model
        is convex, and the same distribution otherwise. It depends on its own mask and seed alone.
        One that diverges or does not converge is all NaN.
        """

    def fits(self, masks: Array, seeds: Array) -> list[Fit | None] | None:
        """The models of ``train`` themselves, with ``None`` for one that diverged.

        A stack that keeps no whole models returns ``None``, and they are refitted one by one.
        """
        return None


class Stacks(Trainer):
    """A trainer that can train many subsets at once."""

    @property
    def stacks(self) -> bool:
        """Whether a user may expect ``stack`` to work, and so should be told if it does not."""
        return True

    @abstractmethod
    def stack(self, plan: StackPlan) -> Stack:
        """What does that, or a ``NotStackableError``."""


class NotStackableError(Exception):
    """A model cannot be trained in stacks; the message says why."""
