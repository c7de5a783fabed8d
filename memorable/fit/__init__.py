"""A fit as a value, and every formula about its rows. Each family supplies the subclasses."""

from memorable.fit.data import Data
from memorable.fit.fit import CRITERIA, Fit, HasEffects, HasFeatures, HasScores, Trainer, require
from memorable.fit.scores import Linearization, NarrowLinearization
from memorable.fit.stack import NotStackableError, Stack, StackPlan, Stacks
from memorable.fit.with_posterior import HasPosterior

__all__ = [
    "CRITERIA",
    "Data",
    "Fit",
    "HasEffects",
    "HasFeatures",
    "HasPosterior",
    "HasScores",
    "Linearization",
    "NarrowLinearization",
    "NotStackableError",
    "Stack",
    "StackPlan",
    "Stacks",
    "Trainer",
    "require",
]
