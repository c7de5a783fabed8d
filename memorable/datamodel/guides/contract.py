"""What a guide must do. The rest of the datamodel knows no more of one than this.

A guide is a first guess at the weights. The retrained outputs then scale and correct it, so a
poor guide costs accuracy, but never gives a wrong answer. To add one, subclass ``Guide``, or
``AveragedGuide`` if each retrained model has something to say, and return it from ``assemble``.
"""

from abc import ABC, abstractmethod
from typing import ClassVar

from memorable.datamodel.learner import Learner
from memorable.datamodel.weights.averaged import estimate_from_effects
from memorable.datamodel.weights.equations import Equations
from memorable.datamodel.weights.mean_effects import MeanEffects
from memorable.datamodel.weights.tally import Estimate, Record
from memorable.devices import Array
from memorable.fit import Fit
from memorable.fit.effects import Effects


class Guide(ABC):
    """A first guess at the weights."""

    #: The models that it trains itself.
    n_fits: ClassVar[int] = 0

    @abstractmethod
    def estimate(
        self, learner: Learner, record: Record, averaged: MeanEffects | None
    ) -> tuple[Estimate, Array | None]:
        """The weights that the ``record`` gives under this guide; and itself ``(n_asked, N)``."""


class AveragedGuide(Guide):
    """Each retrained model gives some opinions. They are averaged, and the best one is kept.

    It is sent to the workers with every job, so it should hold nothing large.
    """

    @abstractmethod
    def opinions(
        self, learner: Learner, model: Fit, n_asked: int, wanted: tuple[int, ...], *, own: bool
    ) -> Effects:
        """One model's effects ``(D, n_asked, N)``, and if ``own`` each candidate's on itself."""

    def latents(self, learner: Learner, models: list[Fit], n_asked: int) -> Array | None:
        """Any latents ``(models, rows, C)`` that ``estimate`` needs, of the first few models."""
        return None

    def estimate(
        self, learner: Learner, record: Record, averaged: MeanEffects | None
    ) -> tuple[Estimate, Array | None]:
        if averaged is None:  # every model that was to be read failed to train
            return Equations(record, learner.live).solve(None), None
        return estimate_from_effects(averaged, record, learner.live, learner.plan.inclusion_prob)
