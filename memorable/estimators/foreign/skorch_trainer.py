"""Retraining a skorch net as it was trained, by fitting a clone."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from sklearn.base import clone
from skorch.dataset import Dataset
from skorch.helper import predefined_split
from torch import Tensor, nn

from memorable.codec import stored
from memorable.devices import Array
from memorable.estimators.clones import check_starts_afresh
from memorable.families.net.randomness import WEIGHTS, Stream
from memorable.families.net.trainer import NetFit, NetTrainer
from memorable.modules import named_state


@stored("skorch.as_logits")
class AsLogits(nn.Module):
    """A module that gives probabilities, as one that gives logits."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, X: Tensor) -> Tensor:
        p: Tensor = self.module(X)
        if p.ndim == 1 or p.shape[1] == 1:
            return p.logit(torch.finfo(p.dtype).eps)
        return p.clamp(min=torch.finfo(p.dtype).tiny ** 0.5).log()


def logit_module(net: Any) -> nn.Module:
    """A fitted net's module, made to give logits if it classifies."""
    module: nn.Module = net.module_
    return AsLogits(module) if isinstance(net.criterion_, nn.NLLLoss | nn.BCELoss) else module


@stored("skorch.trainer")
@dataclass(frozen=True, eq=False)
class SkorchTrainer(NetTrainer):
    """A clone learns the rows that have weight, and validates on those that it did at first."""

    #: Unfitted.
    template: Any
    held_out: Array
    #: The types of ``X`` and ``y`` as the net took them, and the shape of one row of ``y``.
    dtypes: tuple[str, str]
    y_shape: tuple[int, ...]

    @property
    def stacks(self) -> bool:
        return False

    def train(self, weight: Array, seed: int | None = None, near: Any = None) -> NetFit:
        check_starts_afresh(self.template)
        net = clone(self.template)
        net.train_split, net.verbose = None, 0
        if len(self.held_out):
            net.train_split = predefined_split(Dataset(*self._rows(self.held_out)))
        with Stream(seed or 0, WEIGHTS):
            net.fit(*self._rows(np.flatnonzero(weight)))
        state = {name: x.detach().cpu() for name, x in named_state(logit_module(net)).items()}
        return NetFit(self, weight, self.network, None).with_state(state, weight)

    def _rows(self, rows: Array) -> tuple[Array, Array]:
        X, y = self.data.X[rows], self.data.y[rows].reshape(-1, *self.y_shape)
        return X.astype(self.dtypes[0]), y.astype(self.dtypes[1])
