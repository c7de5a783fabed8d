"""Fitting an estimator in stages, for learners that meet their rows one batch at a time."""

from dataclasses import replace
from typing import Any, TypeAlias

import torch

from memorable.devices import Array
from memorable.estimators.base import MemorableModel
from memorable.estimators.inputs import InputForm
from memorable.likelihoods import Likelihood
from memorable.rows import Matrix

#: ``X``, ``y`` and the sample weights.
Batch: TypeAlias = tuple[Matrix, Array, Array]


def check_setup(model: MemorableModel) -> torch.device:
    """Check the parameters, and return the device."""
    return model._check_setup()


def input_form(model: MemorableModel) -> InputForm:
    """How the model wants ``X``."""
    return model._form


def regression_likelihood(model: MemorableModel) -> Likelihood:
    """A regressor's likelihood, with unit noise."""
    return model._regression_likelihood()


def fit_apart(model: MemorableModel, tuning: Batch, training: Batch, last: Any) -> None:
    """Tune ``model`` on some rows and train it on others, going on from any ``last`` estimator."""
    model.device_ = str(model._check_setup())
    model._shortcuts = False  # the rows that it trains on are not those that it is tuned on
    trainer = replace(model._tune(*model._read(*tuning)), data=model._read(*training)[0])
    if last is not None:
        trainer = model._carry_on(trainer, last._fit)
    model._keep(trainer.train(trainer.data.weight))
