import subprocess
import sys

import psutil
import pytest
import torch

from memorable import MemorableNet, memory

PROGRAM = """
import numpy as np, psutil
from memorable import *
from torch.nn import Linear, Sequential

rng = np.random.default_rng(0)
X, wide = rng.normal(size=(30_000, 2)), rng.normal(size=(3_000, 500))
y = np.arange(30_000) % 10
ridge = MemorableRidge().fit(X, y)
requests = [
    lambda: ridge.influence(X),
    lambda: MemorableLogistic(hessian="exact").fit(wide, np.arange(3_000) % 20),
    lambda: MemorableLogistic().fit(X, np.arange(30_000) % 300),
    lambda: MemorableGP(n_inducing="all").fit(X, y),
    lambda: MemorableNet(hessian="exact").fit(wide, y[:3_000]),
    lambda: LocalDatamodel(MemorableRidge()).fit(X, y, X_query=X),
    lambda: MemorableGP(likelihood="gaussian", n_inducing=3000).fit(X[:3000], y[:3000]),
    lambda: MemorableNet(hidden_layer_sizes=(6000, 6000)).fit(X, y),
    lambda: MemorableNet(Sequential(Linear(2, 600_000), Linear(600_000, 10))).fit(X, y),
    lambda: MemorableNet(hidden_layer_sizes=9000, batch_size=-1).fit(X, y),
    lambda: MemorableNet(hidden_layer_sizes=(4500, 2, 4500), hessian="kron").fit(X, y),
    lambda: MemorableRidge().fit(np.broadcast_to(np.int8(1), (30_000, 9_000)), y),
]
process = psutil.Process()
cap = process.memory_info().vms + 2**30
process.rlimit(psutil.RLIMIT_AS, (cap, cap))
for request in requests:
    try:
        request()
    except MemoryError as error:
        assert error.__cause__ is None, "not refused early"
        print(error)
"""


@pytest.mark.skipif(not hasattr(psutil, "RLIMIT_AS"), reason="needs an address-space limit")
def test_under_a_memory_cap_each_refusal_gives_the_size_and_the_remedy():
    result = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True)
    remedies = ["fewer queries", "hessian=", "merge classes", "n_inducing", "hessian=", "queries"]
    remedies += ["max_tuning_rows", "hidden_layer", "Freeze", "batch_size", "hessian=", "columns"]
    messages = result.stdout.splitlines()
    assert len(messages) == len(remedies), result.stderr
    for message, remedy in zip(messages, remedies, strict=True):
        assert "GB are free" in message
        assert remedy in message.split("GB are free")[1]


@pytest.mark.parametrize(
    ("line", "folder", "limit", "usage", "cache"),
    [
        ("0::/jobs/7/step", "jobs/7", "memory.max", "memory.current", "inactive_file"),
        ("0::/", "", "memory.max", "memory.current", "inactive_file"),
        (
            "4:memory:/docker/abc",
            "memory",
            "memory.limit_in_bytes",
            "memory.usage_in_bytes",
            "total_inactive_file",
        ),
    ],
)
def test_any_cgroup_above_the_process_limits_it(
    line, folder, limit, usage, cache, tmp_path, monkeypatch
):
    (tmp_path / folder / "step").mkdir(parents=True)
    (tmp_path / folder / "step" / limit).write_text("max\n")
    for name, text in ((limit, "9000"), (usage, "5000"), ("memory.stat", f"anon 1\n{cache} 300")):
        (tmp_path / folder / name).write_text(text + "\n")
    (tmp_path / "own").write_text(f"3:cpu,cpuacct:/other\n{line}\n")
    monkeypatch.setattr(memory, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(memory, "_CGROUP_ROOT", tmp_path)
    assert memory.free_bytes() == 4300


def test_an_allocation_that_no_estimate_foresaw_still_gets_a_remedy():
    class Greedy(torch.nn.Linear):
        def forward(self, x):
            return torch.empty(2**58)

    with pytest.raises(MemoryError, match=r"MemorableNet needs more memory.*smaller model"):
        MemorableNet(Greedy(1, 2)).fit([[0.0], [1.0]], [0, 1])
