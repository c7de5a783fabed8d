"""What ``from_torch`` takes, keeps and refuses."""

import copy
import gc
import pickle

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset

from memorable import (
    LocalDatamodel,
    explain_prediction,
    find_label_issues,
    from_fitted,
    from_torch,
    metric_influence,
)
from memorable.families.gradients import attribution, precision, reader
from tests.models.net.nets import seeded
from tests.torch_models import cases
from tests.torch_models.cases import cross_entropy

(X, y), QUERIES = cases.table(), cases.table(6, seed=1)


@pytest.fixture(scope="module")
def model():
    return from_torch(cases.mlp(), (X, y))


@pytest.fixture
def small_shards(monkeypatch):
    monkeypatch.setattr(attribution, "BLOCK_ROWS", 20)
    monkeypatch.setattr(attribution, "_SHARD_ROWS", 10)


@pytest.fixture
def differentiated(monkeypatch):
    """The number of rows in each batch whose gradients are read."""
    sizes, read = [], reader.Reader.read

    def counted(self, module, function, rows, readers):
        sizes.append(len(rows))
        return read(self, module, function, rows, readers)

    monkeypatch.setattr(reader.Reader, "read", counted)
    return sizes


def test_every_form_of_the_rows_gives_the_same_effects(model):
    expected, data = model.influence(QUERIES), TensorDataset(X, y)
    loader = DataLoader(data, 7, shuffle=True, drop_last=True)
    for rows in (data, loader, list(data), (X.numpy(), y.numpy())):
        assert_allclose(from_torch(cases.mlp(), rows).influence(*QUERIES), expected)
    assert_allclose(from_fitted(cases.mlp(), X.numpy(), y.numpy()).influence(*QUERIES), expected)
    assert_allclose(model.influence((QUERIES[0][2], QUERIES[1][2])), expected[2:3])


def test_several_modules_are_averaged_and_a_query_without_a_label_keeps_one_class(model):
    other = seeded(lambda: nn.Sequential(nn.Linear(5, 6), nn.Tanh(), nn.Linear(6, 3)), 1).double()
    both, second = from_torch([cases.mlp(), other], (X, y)), from_torch(other, (X, y))
    predicted = cases.mlp()(QUERIES[0]).argmax(1)
    each = [x.influence(QUERIES[0], predicted) for x in (model, second)]
    assert_allclose(both.influence(QUERIES[0]), np.mean(each, 0))
    assert_allclose(both.self_influence_, (model.self_influence_ + second.self_influence_) / 2)
    with pytest.raises(ValueError, match="same build"):
        from_torch([other, cases.mlp(4)], (X, y))


def test_most_influential_sorts_the_influence(model):
    effects = model.influence(QUERIES)
    for order, key in (("absolute", abs(effects)), ("helpful", effects), ("harmful", -effects)):
        rows, found = model.most_influential(QUERIES, 3, order=order)
        assert_array_equal(rows, np.argsort(-key)[:, :3])
        assert_allclose(found, np.take_along_axis(effects, rows, 1))


def test_the_module_the_rows_and_the_generator_are_left_as_they_were():
    layers = nn.ReLU(inplace=True), nn.Linear(5, 4), nn.BatchNorm1d(4), nn.Dropout()
    module, rows = nn.Sequential(*layers, nn.Linear(4, 3)).train(), X.float()
    module[1].weight.grad, module[1].bias.requires_grad = torch.ones(4, 5), False
    weights, state = copy.deepcopy(module.state_dict()), torch.get_rng_state()
    with torch.inference_mode():
        found = from_torch(module, (rows, y), parameters="*")
        assert abs(found.influence((rows, y))).min() > 0
    torch.testing.assert_close(module.state_dict(), weights, rtol=0, atol=0)
    assert [x.grad is None for x in module.parameters()] == [False] + [True] * 5
    assert (module[1].weight.grad == 1).all()
    assert not module[1].bias.requires_grad
    assert all(x.training and not x._forward_hooks for x in module.modules())
    assert torch.equal(rows, X.float())
    assert torch.equal(state, torch.get_rng_state())
    module[1].weight.data += 1
    with pytest.raises(ValueError, match="weights have changed"):
        found.influence((rows, y))


def test_other_tensors_in_the_loss_get_no_gradient():
    teacher, source = cases.mlp(), X.clone().requires_grad_()
    rows = source.tanh()

    def loss(module, batch):
        return (module(batch[0]) - 2 * teacher(batch[0])).square()

    from_torch(cases.mlp(), (rows, y), loss=loss)
    assert all(each.grad is None for each in (source, *teacher.parameters()))
    rows.sum().backward()  # its graph has not been freed


def test_a_module_that_draws_in_eval_mode_leaves_the_generator_as_it_was():
    module, state = cases.mlp(), torch.get_rng_state()
    module.register_forward_hook(lambda _, __, output: output + 0 * torch.rand(()))  # as LayerDrop
    found = from_torch(module, (X, y))
    found.influence(QUERIES), found.most_influential(QUERIES[0])
    metric_influence(found, X_test=QUERIES), find_label_issues(found)
    assert torch.equal(state, torch.get_rng_state())


def test_complex_weights_are_refused_or_left_alone():
    class Spectral(nn.Sequential):
        def forward(self, x):
            return super().forward((x * self.phase).real)

    module = Spectral(*cases.mlp())
    module.phase = nn.Parameter(torch.tensor(2 + 1j, dtype=torch.complex128))
    module.phase.grad = torch.ones_like(module.phase)
    with pytest.raises(ValueError, match="Complex weights, such as 'phase'"):
        from_torch(module, (X, y))
    found = from_torch(module, (X, y), parameters="*")
    assert_allclose(found.self_influence_, from_torch(cases.mlp(), (2 * X, y)).self_influence_)
    assert module.phase.grad == 1


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_is_refused():
    with pytest.raises(ValueError, match="TorchScript hides"):
        from_torch(nn.Sequential(torch.jit.script(cases.mlp())), (X, y))


def test_compiled_parts_are_read_as_they_were_written(model):
    def never(graph, inputs):
        raise AssertionError

    in_place = cases.mlp()
    in_place.compile(backend=never)
    for module in (in_place, nn.Sequential(torch.compile(cases.mlp(), backend=never))):
        assert_allclose(from_torch(module, (X, y)).influence(QUERIES), model.influence(QUERIES))
    assert in_place._compiled_call_impl is not None


def test_autocast_in_the_module_or_around_the_call_changes_nothing():
    module, mixed = cases.mlp().float(), torch.autocast("cpu", torch.bfloat16)
    expected = from_torch(module, (X, y)).influence(QUERIES)
    with mixed:
        assert_array_equal(from_torch(module, (X, y)).influence(QUERIES), expected)
        assert torch.is_autocast_enabled("cpu")
    module.forward = mixed(module.forward)  # as a Trainer with bf16 leaves it
    assert_array_equal(from_torch(module, (X, y)).influence(QUERIES), expected)
    assert module(X.float()).dtype is torch.bfloat16


def test_a_module_that_needs_its_autocast_keeps_it():
    class Mixed(nn.Sequential):
        @torch.autocast("cpu", torch.bfloat16)
        def forward(self, x):
            return super().forward(x.bfloat16())

    found = from_torch(Mixed(*cases.mlp()).float(), (X, y)).influence(QUERIES)
    cases.assert_proportional(found, from_torch(cases.mlp(), (X, y)).influence(QUERIES), 0.05)


def test_tf32s_rounding_is_not_taken_for_mixed_rows_or_misread_layers(monkeypatch):
    cuda, conv = torch.device("cuda"), nn.Conv1d(1, 1, 1)
    assert precision.rounding(conv, cuda, torch.float32) is torch.float16
    assert precision.rounding(conv, cuda, torch.float64) is torch.float64
    assert precision.rounding(cases.mlp(), cuda, torch.float32) is torch.float32
    module = cases.mlp().float()
    module.register_forward_hook(lambda _, __, x: x + 0.01 * (len(x) % 2) * torch.eye(3)[0])
    with pytest.raises(ValueError, match="depends on the other rows"):
        from_torch(module, (X, y))
    monkeypatch.setattr(precision, "true_float32", lambda: False)
    assert all(x.tapped for x in from_torch(module, (X, y)).attributions[0].setup.reader.matrices)


def test_a_label_that_is_no_class_never_reaches_torch(monkeypatch):
    monkeypatch.setattr(functional, "cross_entropy", None)  # CUDA would not recover from it
    with pytest.raises(ValueError, match="classes from 0 up"):
        from_torch(cases.mlp(), (X, y + 3))


def test_an_error_on_another_device_says_how_to_stay(second_device):
    weights = torch.ones(3, dtype=X.dtype)
    with pytest.raises(RuntimeError, match="pass device='cpu'"):
        from_torch(cases.mlp(), (X, y), loss=lambda m, b: m(b[0]) * weights, device=second_device)


def test_parameters_choose_the_weights():
    frozen = cases.mlp()
    frozen[0].requires_grad_(False)
    named = from_torch(cases.mlp(), (X, y), parameters=["2.*"])
    assert named.parameters_ == ["2.weight", "2.bias"]
    assert_allclose(named.influence(QUERIES), from_torch(frozen, (X, y)).influence(QUERIES))


def test_a_killed_run_goes_on_where_it_was_and_a_finished_one_takes_no_gradient(
    tmp_path, small_shards, differentiated, monkeypatch
):
    expected, write = from_torch(cases.mlp(), (X, y)).influence(QUERIES), attribution.Block.write

    def killed(block, shard, *rest):
        if block.name.endswith("-1") and shard == 1:
            raise KeyboardInterrupt
        write(block, shard, *rest)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(attribution.Block, "write", killed)
        from_torch(cases.mlp(), (X, y), store=tmp_path)
    for n_left in (10, 0):
        differentiated.clear()
        found = from_torch(cases.mlp(), (X, y), store=tmp_path)
        assert sum(differentiated) == n_left
        assert_array_equal(found.influence(QUERIES), expected)
    path = next(tmp_path.glob("*/*-0-1-directions*"))
    path.write_bytes(path.read_bytes()[:-8] + bytes(8))
    with pytest.warns(UserWarning, match="damaged"):
        assert_array_equal(
            from_torch(cases.mlp(), (X, y), store=tmp_path).influence(QUERIES), expected
        )


def test_a_store_is_not_mistaken_for_that_of_other_weights_rows_or_losses(tmp_path):
    other, labels = cases.mlp(), y.clone()
    other[2].bias.data[0] += 1e-6
    labels[17] = (labels[17] + 1) % 3
    (tmp_path / "notes.txt").write_text("mine")
    for count, (module, data, loss) in enumerate(
        [
            (cases.mlp(), (X, y), None),
            (other, (X, y), None),
            (cases.mlp(), (X, labels), None),
            (cases.mlp(), (X, y), lambda *given: cross_entropy(*given) ** 2),
        ]
    ):
        found, fresh = (from_torch(module, data, loss=loss, store=x) for x in (tmp_path, None))
        assert_array_equal(found.self_influence_, fresh.self_influence_)
        assert len(list(tmp_path.iterdir())) == count + 2


def test_little_memory_means_small_batches_and_a_temporary_folder(differentiated):
    module = seeded(lambda: nn.Sequential(nn.Linear(5, 800), nn.Tanh(), nn.Linear(800, 3))).double()
    found = from_torch(module, (X, y), memory=1e6)
    folder = found.attributions[0].store.folder
    assert max(differentiated) < len(X)
    effects, saved = found.influence(QUERIES), pickle.dumps(found)
    del found
    gc.collect()
    assert not folder.exists()
    assert_array_equal(pickle.loads(saved).influence(QUERIES), effects)


def test_a_batch_that_runs_out_of_memory_is_halved(model):
    def loss(module, batch):
        if len(batch[0]) > 10 and torch.is_grad_enabled():
            raise torch.OutOfMemoryError
        return cross_entropy(module, batch)

    assert_allclose(
        from_torch(cases.mlp(), (X, y), loss=loss).self_influence_, model.self_influence_
    )


def test_a_row_with_no_labels_has_no_effect():
    found = from_torch(cases.mlp(), (X, torch.where(torch.arange(40) == 5, -100, y)))
    assert ((found.influence(QUERIES) == 0).all(0) == (np.arange(40) == 5)).all()


def test_nothing_is_made_on_the_default_device(model):
    module = cases.mlp()
    with torch.device("meta"):
        assert_allclose(from_torch(module, (X, y)).influence(QUERIES), model.influence(QUERIES))


def test_a_second_device_agrees(model, second_device):
    found = from_torch(cases.mlp(), (X, y), device=second_device)
    assert_allclose(found.influence(QUERIES), model.influence(QUERIES), atol=1e-7)


def test_the_jobs_take_it(model):
    effects = model.influence(QUERIES)[1]
    table = explain_prediction(model, query=QUERIES[0][1], y_query=QUERIES[1][1], k=2)
    assert table.row.tolist() == [*np.argsort(-effects)[:2], *np.argsort(effects)[:2]]
    assert table.label.tolist() == y[table.row.tolist()].tolist()
    on_loss = from_torch(cases.mlp(), (X, y), measure=cross_entropy).influence(QUERIES).mean(0)
    table = metric_influence(model, X_test=QUERIES)
    assert_allclose(table.effect, np.sort(on_loss)[::-1])
    assert_array_equal(table.row, np.argsort(-on_loss))
    table = metric_influence(model, X_test=QUERIES, groups=np.arange(40) % 2).set_index("group")
    assert_allclose(table.effect[1], on_loss[1::2].sum())


def contrastive(module, batch):
    embedded = module(batch[0])
    return functional.cross_entropy(
        embedded @ embedded.T, torch.arange(len(embedded)), reduction="none"
    )


class Noisy(TensorDataset):
    def __getitem__(self, row):
        return X[row] + torch.rand(5), y[row]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"loss": contrastive}, "contrastive loss, put each row's negatives"),
        ({"loss": lambda *x: cross_entropy(*x) / len(x[1][0])}, "depends on the other rows"),
        ({"loss": lambda *x: cross_entropy(*x).mean()}, "reduction='none'"),
        ({"loss": lambda m, b: m(b[0]).flatten()}, "along the first axis"),
        ({"loss": lambda *x: cross_entropy(*x) * np.nan}, "NaN or infinite for rows"),
        ({"loss": lambda *x: cross_entropy(*x).detach()}, "no gradient"),
        ({"loss": lambda m, b: cross_entropy(m, b) * torch.rand(len(b[0]))}, "random even in eval"),
        ({"loss": nn.CrossEntropyLoss()}, "called with the module and a batch"),
        ({"data": (X.index_fill(0, torch.tensor(7), np.nan), y)}, r"infinite for rows \[7\]"),
        ({"data": Noisy(X, y)}, "differs each time"),
        ({"data": (X, X[:, :3])}, "Pass loss="),
        ({"data": (X, torch.eye(3)[y].index_fill(0, torch.tensor(7), 1))}, "do not suit it"),
        ({"module": cases.mlp(1), "data": (X, (y % 2).index_fill(0, torch.tensor(7), 4))}, "suit"),
        ({"module": nn.Embedding(3, 3), "data": (y.view(-1, 2),) * 2}, "whether to shift"),
        ({"data": (X, y + 3)}, "classes from 0 up"),
        ({"data": (X, y.index_fill(0, torch.tensor(7), 255))}, "from 0 to 2, or -100"),
        ({"data": (X, y[:5])}, "differ in length"),
        ({"data": (X[:0], y[:0])}, "no rows"),
        ({"data": iter([])}, "which row is which"),
        ({"data": [(X[0], 0), (X[0, :3], 1)]}, "Pass a collate_fn"),
        ({"data": DataLoader(TensorDataset(X, y), sampler=SubsetRandomSampler([1]))}, "Subset"),
        ({"module": nn.Sequential(cases.mlp(), nn.Softmax(1))}, "returns probabilities"),
        ({"module": cases.mlp().requires_grad_(False)}, "Name the weights"),
        ({"module": cases.mlp().state_dict()}, "Load a checkpoint"),
        ({"parameters": "lora"}, "No parameter matches"),
        ({"memory": 0}, "memory must be"),
    ],
)
def test_bad_input_says_what_to_change(changes, message):
    with pytest.raises(ValueError, match=message):
        from_torch(**{"module": cases.mlp(), "data": (X, y)} | changes)


def test_bad_queries_say_what_to_change(model):
    with pytest.raises(ValueError, match="class from 0 to 2"):
        model.influence(X, y + 1)
    with pytest.raises(ValueError, match="measure depends on the other rows"):
        from_torch(cases.mlp(), (X, y), measure=contrastive).influence(QUERIES)
    with pytest.raises(ValueError, match="positions from 0 to 39"):
        model.token_influence((X[0], y[0]), [40])
    with pytest.raises(ValueError, match="no tokens"):
        model.token_influence((X[0], y[0]), [4])


def test_a_module_that_insists_on_half_precision_runs_in_it():
    class Half(nn.Sequential):
        def forward(self, x):
            return super().forward(x.bfloat16())

    module = Half(*cases.mlp()).bfloat16()
    found = from_torch(nn.DataParallel(module), (X, y)).influence(QUERIES)
    expected = from_torch(nn.Sequential(*module).double(), (X, y)).influence(QUERIES)
    cases.assert_proportional(found, expected, 0.05)


def test_wrong_labels_are_found_although_the_network_has_learned_them():
    X, y = cases.table(150)
    X[range(150), y] += 3
    y[:6] = (y[:6] + 1) % 3
    module = seeded(lambda: nn.Sequential(nn.Linear(5, 64), nn.ReLU(), nn.Linear(64, 3))).double()
    optimizer = torch.optim.Adam(module.parameters(), 0.03)
    for _ in range(200):
        optimizer.zero_grad()
        cross_entropy(module, (X, y)).mean().backward()
        optimizer.step()
    assert (module(X).argmax(1) == y).all()
    table = find_label_issues(from_torch(module, (X, y)))[:6].sort_values("row")
    assert table.row.tolist() == [*range(6)]
    assert table.suggested_label.tolist() == ((y[:6] - 1) % 3).tolist()
    with pytest.raises(ValueError, match="highest self_influence_"):
        find_label_issues(from_torch(module, (X, X[:, :3].softmax(1))))


def test_a_job_takes_a_raw_module_or_says_what_to_wrap_it_in():
    module = seeded(lambda: nn.Linear(5, 3)).double()
    table = explain_prediction(module, X, y, query=X[:1], k=2)
    wrapped = explain_prediction(from_torch(module, (X, y), random_state=0), query=X[:1], k=2)
    assert_array_equal(table.effect, wrapped.effect)
    assert len(find_label_issues(module, X, y)) == len(X)
    assert len(metric_influence(module, X, y, X_test=X[:4], y_test=y[:4])) == len(X)
    with pytest.raises(ValueError, match="MemorableNet"):
        LocalDatamodel(module).fit(X, y)
