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
from memorable.estimators.refit import Params, check_starts_afresh, cut, refit
from memorable.families.net.trainer import NetFit, NetTrainer
from memorable.modules import named_state
from memorable.samples import as_arrays


@stored("skorch.as_logits")
class AsLogits(nn.Module):
    """A module that gives probabilities, as one that gives logits."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, *rows: Tensor, **named: Tensor) -> Tensor:
        p: Tensor = self.module(*rows, **named)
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
    params: Params | None = None

    adopts = True

    @property
    def stacks(self) -> bool:
        return False

    def train(self, weight: Array, seed: int | None = None, near: Any = None) -> NetFit:
        check_starts_afresh(self.template)
        net = clone(self.template).set_params(verbose=0)
        if len(self.held_out):  # a split that was predefined stays as it is
            net.train_split = predefined_split(Dataset(*self._rows(self.held_out)))
        rows, n_rows = np.flatnonzero(weight), len(weight)
        params = {name: cut(value, rows, n_rows) for name, value in (self.params or {}).items()}
        net = refit(net, *self._rows(rows), seed=seed, params=params)
        state = {name: x.detach().cpu() for name, x in named_state(logit_module(net)).items()}
        return NetFit(self, weight, self.network, None).with_state(state, weight)

    def _rows(self, rows: Array) -> tuple[Any, Array]:
        X, y = as_arrays(self.data.X[rows]), self.data.y[rows].reshape(-1, *self.y_shape)
        return X if isinstance(X, dict) else X.astype(self.dtypes[0]), y.astype(self.dtypes[1])
