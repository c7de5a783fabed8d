"""Copies to and from a device, and waits for it, do not grow with the steps or the chunks."""

import gc
import traceback
from collections import Counter

import pytest
import torch
from torch.overrides import TorchFunctionMode

from memorable import devices, memory
from memorable.families.net import network
from memorable.posterior import sites
from tests.families import make, rough
from tests.models.net.nets import cnn, quick, rows
from tests.test_waits import Reads

pytestmark = rough


class Traffic(TorchFunctionMode):
    """Counts, by line of ours, each copy to the device and each read of a value there."""

    def __init__(self):
        super().__init__()
        self.counts, self.n_sent = Counter(), 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result, reads = func(*args, **(kwargs or {})), Reads()
        first = args[0] if args and isinstance(args[0], torch.Tensor) else None
        if first is not None and not first.is_cpu:
            reads.note(func, args)
            kind = "read" if reads.count or (func is torch.Tensor.to and result.is_cpu) else None
        else:
            copies = func in (torch.Tensor.to, torch.tensor, torch.as_tensor)
            kind = "sent" if copies and not result.is_cpu else None
            self.n_sent += result.numel() if kind else 0
        if kind:
            frames = [x for x in traceback.extract_stack() if "/memorable/" in x.filename]
            ours = [x for x in frames if not x.filename.endswith("devices.py")] or frames
            self.counts[kind, ours[-1].name] += 1
        return result


@pytest.mark.parametrize(("module", "hessian"), [(cnn, "kron"), (cnn, "sites"), (None, "kron")])
def test_a_networks_traffic_is_the_same_for_more_steps_and_chunks(
    module, hessian, second_device, monkeypatch
):
    monkeypatch.setattr(sites, "FEWEST_SITES", 16)
    X, y = rows(16, (2, 4, 4))
    found = []
    devices.resolve_device(second_device)  # the first use tries it
    for n_epochs, chunk in ((1, 8), (3, 4)):
        monkeypatch.setattr(network, "_CACHED_ROWS", chunk)
        model = quick(
            module, hessian=hessian, max_epochs=n_epochs, batch_size=8, device=second_device
        )
        with Traffic() as fit:
            model.fit(X, y)
        with Traffic() as query:
            model.influence(X[:12], y[:12])
        found.append((fit.counts, query.counts))
    assert found[1] == found[0]
    assert 0 < found[0][1].total() < 16


@pytest.mark.parametrize("kind", ["softmax", "gp-softmax", "net-softmax"])
def test_state_stays_on_the_device_until_memory_is_short(kind, second_device, monkeypatch):
    model, X, y = make(kind)
    if kind.startswith("net"):
        model.set_params(max_epochs=2)
    if kind.startswith("gp"):
        model.set_params(likelihood="gaussian")
    model.set_params(device=second_device).fit(X, y)
    device, sent = model._fit.device, []

    def ask(model):
        with Traffic() as seen:
            variance = model.predict_latent(X[:1])[1]
        sent.append(seen.n_sent)
        return variance

    ask(model), (expected := ask(model))
    monkeypatch.setattr(memory, "free_bytes", lambda device: 0)
    assert not memory.fits_in_memory(2**30, device)
    monkeypatch.undo()
    assert ask(model) == pytest.approx(expected)
    assert sent[1] < 40 < sent[2]
    del model
    gc.collect()
    assert not devices.evict(device)
