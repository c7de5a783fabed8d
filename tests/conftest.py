import os
from functools import wraps

import pytest
import torch

os.environ.setdefault("MPLBACKEND", "Agg")
if "PYTEST_XDIST_WORKER" in os.environ:
    from threadpoolctl import threadpool_limits

    torch.set_num_threads(1)
    threadpool_limits(1)


@pytest.fixture(scope="session")
def lazy_backend():
    import torch._lazy.ts_backend

    torch._lazy.ts_backend.init()


@pytest.fixture(params=["lazy", "cuda"])
def second_device(request, monkeypatch):
    """A device other than the CPU.

    torch's "lazy" device computes on the CPU but, like CUDA, raises on ``.numpy()`` and on mixed
    devices. Its graph grows without end unless it is cut, so it is cut whenever a value is read.
    """
    if request.param == "cuda":
        if not torch.cuda.is_available():
            pytest.skip("no CUDA device")
        return "cuda"
    request.getfixturevalue("lazy_backend")
    for name in ("item", "cpu", "__bool__", "__float__"):
        original = getattr(torch.Tensor, name)

        @wraps(original)
        def read(tensor, *args, original=original, **kwargs):
            if tensor.device.type == "lazy":
                torch._lazy.mark_step()
            return original(tensor, *args, **kwargs)

        monkeypatch.setattr(torch.Tensor, name, read)
    return "lazy"
