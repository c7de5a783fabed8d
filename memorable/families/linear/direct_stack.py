"""Ridge on many subsets at once: the base rows' Gram matrix, plus each subset's share."""

import torch
from torch import Tensor

from memorable.devices import Array, move, to_numpy, to_tensor
from memorable.families.linear.design import Design
from memorable.fit import Stack, StackPlan
from memorable.posterior.inversion import try_inverse

# A subset that has lost a direction is solved alone, in coordinates of its own.
_WORST_ERROR = 1e-8


class DirectStack(Stack):
    """Batched solves in the coordinates of the full fit."""

    def __init__(self, plan: StackPlan, design: Design, delta: float) -> None:
        self._plan, data, device, X = plan, plan.fit.data, plan.device, plan.fit.rows
        design = move(design, device)
        self._level = to_tensor(data.target.mean(0) * design.intercept, device)
        target = to_tensor(data.target, device) - self._level
        rows = to_tensor(plan.candidates, device, torch.int64)
        weight = to_tensor(plan.fit.weight, device)
        base, features = weight.index_fill(0, rows, 0), design(X)
        self._gram = features.grams(base[:, None])[0] + torch.diag(delta * design.norms)
        self._pull = features.transposed_times(base[:, None] * target)
        self._candidates = design(X[plan.candidates]).resident()
        self._weight, self._target = weight[rows], target[rows]
        self._queries = design(plan.queries).resident()
        outputs = target.shape[1] * (len(rows) + plan.queries.shape[0])
        self.bytes_per_model = 8 * (5 * self._gram.numel() + 2 * outputs)
        self.best_size = max(1, min(1024, 2**27 // self.bytes_per_model))

    def train(self, masks: Array, seeds: Array) -> Tensor:
        weight = to_tensor(masks, self._plan.device).T * self._weight[:, None]
        inverse, error = try_inverse(self._gram + self._candidates.grams(weight))
        pull = self._candidates.transposed_times(
            (weight[..., None] * self._target[:, None]).flatten(1)
        )
        pull = pull.reshape(len(pull), len(masks), -1).transpose(0, 1) + self._pull
        flat = self._queries.times((inverse @ pull).transpose(0, 1).flatten(1))
        latent = flat.reshape(len(flat), len(masks), -1).transpose(0, 1) + self._level
        for position in to_numpy(error > _WORST_ERROR).nonzero()[0]:
            refit = self._plan.fit.refit(self._plan.weights(masks[position]))
            latent[position] = refit.latent(self._plan.queries)
        return latent
