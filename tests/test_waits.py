"""A step makes the same calls for any number of models, and does not wait for the device."""

from collections import Counter

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from memorable.fit import StackPlan
from tests.models.net.nets import cnn, mlp, quick, rows, unfinished
from tests.models.net.test_stack import Wrapped

CPU, META = torch.device("cpu"), torch.device("meta")


class Calls(TorchDispatchMode):
    """Counts torch's kernels."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.counts[func.overloadpacket.__name__] += 1
        return func(*args, **(kwargs or {}))


class Copies(TorchFunctionMode):
    """Counts the copies from the host to the device, each of which waits."""

    count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        made = func in (torch.tensor, torch.as_tensor, torch.Tensor.new_tensor)
        if made or (func is torch.Tensor.to and args[0].is_cpu):
            self.count += result.is_meta
        return result


def stack_of(model, X, device=CPU):
    plan = StackPlan(model._fit, np.arange(len(X) // 2), 0.5, X[:5], device)
    return model._fit.trainer.stack(plan)


def train(stack, X, count):
    masks = np.random.default_rng(0).random((count, len(X) // 2)) < 0.5
    return stack.train(masks, np.arange(count))


NETS = {
    "dropout": (rows(), {"module": mlp, "module__dropout": 0.2}),
    "convolutions": (rows(60, (2, 4, 4)), {"module": cnn}),
    "vmap": (rows(), {"module": lambda: Wrapped(mlp(dropout=0.2))}),
    "two targets": ((rows()[0], rows()[0][:, :2]), {"likelihood": "gaussian"}),
}


@unfinished
@pytest.mark.parametrize("name", NETS)
def test_a_networks_steps_make_the_same_calls_for_any_number_of_models(name):
    (X, y), settings = NETS[name]
    calls = {}
    for n_epochs in (1, 2):
        stack = stack_of(quick(**settings, max_epochs=n_epochs, batch_size=16).fit(X, y), X)
        for count in (2, 24):
            with Calls() as seen:
                train(stack, X, count)
            calls[n_epochs, count] = seen.counts.total()
    assert calls[2, 24] - calls[1, 24] == calls[2, 2] - calls[1, 2] > 0


@unfinished
@pytest.mark.parametrize("name", NETS)
def test_a_networks_steps_never_wait(name, monkeypatch):
    """The meta device holds no values, so reading one raises."""
    monkeypatch.setattr("memorable.families.net.stack_draws._ROWS_AHEAD", 1)
    (X, y), settings = NETS[name]
    copies = []
    for n_epochs in (1, 3):
        stack = stack_of(quick(**settings, max_epochs=n_epochs, batch_size=32).fit(X, y), X, META)
        with Copies() as seen:
            assert train(stack, X, 3).is_meta
        copies.append(seen.count)
    assert 0 < copies[1] <= copies[0]
