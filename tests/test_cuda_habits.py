"""What CUDA does differently, imitated on the CPU."""

import pickle
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
from gpytorch.kernels import RBFKernel
from numpy.testing import assert_allclose
from torch import nn

from memorable import MemorableGP, MemorableNet, MemorablePast, MemorableRidge, devices
from memorable.families.gp.kernels import NamedKernel
from memorable.families.net.eval_mode import evaluating
from tests.models.net.nets import autograd_jacobian, quick, rows, unfinished


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.rnn, self.head = kind(2, 3, 2, dropout=0.5, batch_first=True), nn.Linear(3, 3)

    def forward(self, x):
        return self.head(self.rnn(x)[0][:, -1])


@unfinished
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_no_recurrent_layer_is_differentiated_in_eval_mode(kind, monkeypatch):
    X, y = rows(12, (2, 2))
    net, forward = quick(Recurrent, module__kind=kind, max_epochs=1), kind.forward
    monkeypatch.setattr(torch.backends.cudnn, "flags", None)  # it is process-wide

    def refuse(gradient):
        raise RuntimeError("cudnn RNN backward can only be called in training mode")

    def as_cudnn(layer, inputs, outputs):
        if type(layer).forward is forward and not layer.training and outputs[0].requires_grad:
            outputs[0].register_hook(refuse)

    model = net.fit(X, y)  # the first look at a module is always on the CPU
    network = model._fit.network
    monkeypatch.setattr(
        "memorable.families.net.probe.describe", lambda module, *_: replace(network, module=module)
    )
    with nn.modules.module.register_module_forward_hook(as_cudnn):
        assert_allclose(net.fit(X, y).predict_latent(X)[0], network.latent(X))
        MemorablePast(net, memory_size=4).partial_fit(X, y).partial_fit(X + 1, y)
    assert_allclose(network.latent(X[:2]), autograd_jacobian(model, X[:2])[0])
    assert model.net_.module_.rnn.dropout == 0.5


def test_training_goes_on_as_before_after_a_block_in_eval_mode():
    module, x = Recurrent(nn.LSTM), torch.ones(4, 2, 2)
    with evaluating(module):
        assert torch.equal(module(x), module(x))
    assert module.rnn.dropout == 0.5
    assert all(layer.training for layer in module.modules())


def test_matern12_has_the_gradient_of_cdist_without_its_backward_pass():
    A = torch.tensor(rows(9)[0])
    B, scale = A[:4].clone().requires_grad_(), torch.linspace(1, 2, 4).double().requires_grad_()
    expected = torch.autograd.grad((-torch.cdist(A / scale, B / scale)).exp().sum(), (B, scale))
    with torch.profiler.profile() as profile:
        kernel = NamedKernel("matern12", scale, torch.ones(()))
        found = torch.autograd.grad(kernel(A, B).sum(), (B, scale))
    assert "cdist_backward" not in str({event.name for event in profile.events()})
    torch.testing.assert_close(found, expected, atol=1e-12, rtol=0)


def test_auto_takes_the_cpu_if_the_card_cannot_be_used(monkeypatch):
    def tried(device, real=devices._tried):
        if device.type == "cuda":
            raise RuntimeError("CUDA error: no kernel image is available")
        return real(device)

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(devices, "_tried", tried)
    with pytest.warns(UserWarning, match="cannot be used"):
        assert MemorableRidge().fit(*rows()).device_ == "cpu"
    with pytest.raises(ValueError, match="not available"):
        MemorableRidge(device="cuda").fit(*rows())


def test_a_device_without_float64_is_refused(monkeypatch):
    def tried(device):
        raise TypeError("Cannot convert a MPS Tensor to float64 dtype")

    monkeypatch.setattr(devices, "_tried", tried)
    with pytest.raises(ValueError, match="float64"):
        devices.resolve_device("meta")


def test_one_thread_makes_the_first_call_of_linear_algebra(monkeypatch):
    calls, real = [], torch.linalg.cholesky_ex
    monkeypatch.setattr(
        torch.linalg, "cholesky_ex", lambda x: time.sleep(0.05) or calls.append(x) or real(x)
    )
    devices._tried.cache_clear()
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(devices.resolve_device, ["cpu"] * 4)) == {devices.CPU}
    assert len(calls) == 1


@pytest.mark.parametrize(
    "message",
    [
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "cusolver error: CUSOLVER_STATUS_ALLOC_FAILED",
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
        "CUDA error: out of memory",
        "DefaultCPUAllocator: not enough memory: you tried to allocate 8 bytes.",
    ],
)
def test_every_way_to_run_out_of_memory_is_known(message):
    assert devices.is_out_of_memory(RuntimeError(message))
    assert not devices.is_out_of_memory(RuntimeError("CUBLAS_STATUS_EXECUTION_FAILED"))
    with pytest.raises(RuntimeError) as real:
        torch.empty(2**60, dtype=torch.uint8)
    assert devices.is_out_of_memory(real.value)


@unfinished
def test_parameters_that_sit_on_a_device_are_saved_from_the_cpu(second_device):
    layer, (X, y) = nn.Linear(4, 3).to(second_device), rows()
    models = {
        "module": MemorableNet(layer),
        "kernel": MemorableGP(RBFKernel().to(second_device)),
        "module__layer": quick(wrap, module__layer=layer).fit(X, y),
    }
    for name, model in models.items():
        opened = pickle.loads(pickle.dumps(model))
        assert next(getattr(opened, name).parameters()).device.type == "cpu"
        assert next(getattr(model, name).parameters()).device.type == second_device
    assert np.array_equal(opened.predict(X), model.predict(X))


def wrap(layer):
    return nn.Sequential(layer)
