"""A step makes the same calls for any number of models, and does not wait for the device."""

from collections import Counter

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from memorable import MemorableGLM, MemorableLogistic, MemorableRidge
from memorable.families.gp.elbo import Elbo
from memorable.families.linear.objective import Objective
from memorable.fit import StackPlan
from memorable.posterior.inversion import inverse_from_factor
from tests.models.gp.helpers import fixed_gp, make_data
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


class Reads(TorchFunctionMode):
    """Counts what reads a tensor's values on the host, or needs them for the shape of a result."""

    NAMES = "item __bool__ __float__ __int__ __index__ cpu numpy tolist nonzero masked_select"
    count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.note(func, args)
        return func(*args, **(kwargs or {}))

    def note(self, func, args):
        name = func.__name__
        self.count += name in self.NAMES.split()
        if name in ("__getitem__", "__setitem__"):
            index = args[1] if isinstance(args[1], tuple) else args[1:2]
            self.count += any(getattr(each, "dtype", None) is torch.bool for each in index)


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
    "augment and momentum": (
        rows(),
        {
            "augment": lambda x: x + torch.rand_like(x),
            "optimizer": torch.optim.SGD,
            "optimizer__momentum": 0.9,
            "optimizer__weight_decay": 0.01,
        },
    ),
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


CONVEX = {
    "softmax": (MemorableLogistic(100), rows()),
    "float64 throughout": (MemorableLogistic(100, hessian="classwise"), rows()),
    "poisson": (MemorableGLM(0.01), rows()),
    **{
        f"{kind} GP": (fixed_gp(kind, output_scale=30, length_scale=0.7), make_data(kind, 110))
        for kind in ("binary", "softmax", "poisson")
    },
}


@pytest.mark.parametrize("name", CONVEX)
def test_a_convex_stack_takes_several_steps_between_waits(name, monkeypatch):
    model, (X, y) = CONVEX[name]
    stack, reads, seen = stack_of(model.fit(X, y), X), Reads(), []
    for kind, step in ((Objective, "_gradient"), (Elbo, "state")):
        real = getattr(kind, step)
        monkeypatch.setattr(kind, step, lambda *a, real=real: seen.append(reads.count) or real(*a))
    with reads:
        assert train(stack, X, 4).isfinite().all()
    waited = np.diff(seen) > 0
    assert len(waited) >= 4
    assert waited.sum() <= len(waited) / 2 + 1


@pytest.mark.parametrize("model", [MemorableRidge(), fixed_gp("gaussian")])
def test_a_direct_stack_waits_at_most_once(model):
    X, y = rows()
    stack = stack_of(model.fit(X, y), X)
    with Reads() as reads:
        train(stack, X, 4)
    assert reads.count <= 2  # .cpu().numpy()


def test_the_inverse_that_does_not_wait_is_the_inverse(second_device):
    roots = torch.tensor(rows(3, (4, 6))[0])
    matrices = roots @ roots.mT
    found = inverse_from_factor(torch.linalg.cholesky(matrices).to(second_device))
    torch.testing.assert_close(found.cpu(), matrices.inverse())
