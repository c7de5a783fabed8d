"""Tiny modules and their rows, and the effects that their dense float64 gradients give."""

import copy

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from memorable.families.gradients import block, gains
from tests.models.net.nets import seeded

VOCABULARY = 23
RNG = np.random.default_rng(0)
TEXTS = [RNG.integers(2, VOCABULARY, length).tolist() for length in RNG.integers(3, 9, 14)]


def table(n=40, n_classes=3, seed=0):
    """Rows whose class follows their first columns, with noise."""
    draws = torch.Generator().manual_seed(seed)
    X = torch.randn(n, 5, generator=draws, dtype=torch.float64)
    return X, (X[:, :n_classes] + 0.7 * torch.randn(n, n_classes, generator=draws)).argmax(1)


def mlp(n_out=3):
    return seeded(lambda: nn.Sequential(nn.Linear(5, 6), nn.Tanh(), nn.Linear(6, n_out))).double()


def cross_entropy(module, batch):
    return functional.cross_entropy(module(batch[0]), batch[1], reduction="none")


def trained_linear(X, y, rows, seed=0):
    """A softmax regression at its optimum."""
    module = nn.Linear(5, 3, dtype=X.dtype)
    nn.init.zeros_(module.weight), nn.init.zeros_(module.bias)
    optimizer = torch.optim.LBFGS(module.parameters(), max_iter=40, line_search_fn="strong_wolfe")

    def objective():
        optimizer.zero_grad()
        total = cross_entropy(module, (X[rows], y[rows])).sum() + module.weight.square().sum() / 10
        total.backward()
        return total

    optimizer.step(objective)
    return module


def gpt2(**settings):
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"n_embd": 8, "n_layer": 1, "n_head": 2, "n_positions": 16, "vocab_size": VOCABULARY}
    config = GPT2Config(**sizes, initializer_range=0.3, bos_token_id=1, eos_token_id=1, **settings)
    return seeded(lambda: GPT2LMHeadModel(config))


def pad(items, side="right"):
    """As Hugging Face's collators do."""
    fills = {"input_ids": 0, "attention_mask": 0, "labels": -100}
    items = [{**each, "attention_mask": [1] * len(each["input_ids"])} for each in items]
    columns = {name: [torch.tensor(each[name]) for each in items] for name in items[0]}
    return {
        name: pad_sequence(x, True, fills[name], side) if x[0].ndim else torch.stack(x)
        for name, x in columns.items()
    }


def dense_gradients(module, function, batches, names):
    """For each row, by plain autograd in float64, on a batch that holds it alone."""
    module, found = copy.deepcopy(module).double().eval(), []
    parameters = [module.get_parameter(name).requires_grad_() for name in names]
    for batch in batches:
        module.zero_grad()
        function(module, batch).sum().backward()
        gradients = (torch.zeros_like(x) if x.grad is None else x.grad for x in parameters)
        found.append(dict(zip(names, gradients, strict=True)))
    return found


def dense_effects(model, rows, queries):
    """The documented formula, with a real leave-one-out regression for each row.

    It takes the model's projections, as dense matrices, and leaves out its overall scale.
    """
    (part,) = model.attributions
    sides = [
        [x.lift(torch.eye(x.size, dtype=x.values.dtype)).double() for x in pair]
        for pair in part._sketch().sides
    ]

    def sketch(gradients):
        found = []
        for matrix, (left, right) in zip(part.setup.reader.matrices, sides, strict=True):
            weight, *bias = (gradients[name] for name in matrix.key)
            weight = (weight.T if matrix.transposed else weight).reshape(len(left), -1)
            found.append(left.T @ torch.column_stack([weight, *bias]) @ right)
        return torch.cat([each.flatten() for each in found]).numpy()

    G, Q = (np.array([sketch(each) for each in some]) for some in (rows, queries))
    squares = (G**2 / (G**2).mean(1, keepdims=True)).mean(0)
    G, Q = (each / np.sqrt(squares + block._FLOOR) for each in (G, Q))
    sizes = np.linalg.norm(G, axis=1)
    lengths = np.sqrt(sizes / sizes.mean())
    G *= (lengths / sizes)[:, None]
    K, cross, noise = G @ G.T, Q @ G.T, gains.NOISE * np.eye(len(G))
    effects = np.empty_like(cross)
    for row in range(len(G)):
        rest = np.delete(np.arange(len(G)), row)
        solved = np.linalg.solve((K + noise)[rest][:, rest], K[rest, row])
        variance = K[row, row] - K[row, rest] @ solved
        effects[:, row] = (cross[:, row] - cross[:, rest] @ solved) / (variance + gains.NOISE)
    leverage = np.trace(np.linalg.solve(K + noise, K)) / len(K)
    return -effects * lengths ** max(0, 1 - 2 * (1 + gains.NOISE) * leverage)


def assert_proportional(found, expected, tolerance):
    scale = (found * expected).sum() / (expected**2).sum()
    assert scale > 0
    assert np.linalg.norm(found - scale * expected) < tolerance * np.linalg.norm(found)
