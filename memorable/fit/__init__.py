"""A fit as a value, and every formula about its rows. Each family supplies the subclasses."""

from memorable.fit.data import Data
from memorable.fit.fit import CRITERIA, Fit, Trainer
from memorable.fit.narrow import NarrowLinearization
from memorable.fit.scores import Linearization
from memorable.fit.stack import NotStackableError, Stack, StackPlan

__all__ = [
    "CRITERIA",
    "Data",
    "Fit",
    "Linearization",
    "NarrowLinearization",
    "NotStackableError",
    "Stack",
    "StackPlan",
    "Trainer",
]
