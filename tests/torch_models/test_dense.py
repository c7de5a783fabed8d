"""Effects against dense float64 gradients, for each way in which a module can use its weights."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from memorable import from_torch
from memorable.families.gradients import sketch
from tests.models.net.nets import seeded
from tests.torch_models import cases
from tests.torch_models.cases import assert_proportional, dense_effects, dense_gradients


class Tied(nn.Module):
    def __init__(self, bias=False):
        super().__init__()
        self.table, self.mix = nn.Embedding(9, 4, padding_idx=0), nn.Linear(4, 4)
        self.head = nn.Linear(4, 9, bias=bias)
        self.head.weight = self.table.weight

    def forward(self, x):
        return self.head(self.mix(self.mix(self.table(x)).tanh().cumsum(1)))


class Checkpointed(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.first, self.rest, self.reentrant = nn.Linear(5, 5), cases.mlp(), reentrant

    def forward(self, x):
        return checkpoint(self.rest, self.first(x), use_reentrant=self.reentrant)


class TimeFirst(nn.Module):
    """Its layers see positions along the first axis, and as many as divide among the rows."""

    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(9, 4), nn.Linear(4, 9)
        self.layer = nn.TransformerEncoderLayer(4, 2, 6)

    def forward(self, x):
        return self.head(self.layer(self.table(x).transpose(0, 1))).transpose(0, 1)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(9, 4), nn.Linear(4, 9)
        self.lstm = nn.LSTM(4, 4, batch_first=True)

    def forward(self, x):
        return self.head(self.lstm(self.table(x))[0])


def segmenter():
    layers = nn.Conv2d(2, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.Dropout()
    return nn.Sequential(*layers, nn.Conv2d(4, 4, 3, padding=1, groups=2), nn.Conv2d(4, 3, 1))


def channels_last():
    return segmenter().to(memory_format=torch.channels_last)


DRAWS = torch.Generator().manual_seed(0)
X, y = cases.table(12)
TOKENS, NEXT = torch.randint(9, (2, 12, 6), generator=DRAWS)
TOKENS[4].clamp_(min=1)  # a finite difference would move the entry for padding too
IMAGES, PIXELS = (
    torch.randn(12, 2, 4, 5, generator=DRAWS),
    torch.randint(3, (12, 4, 5), generator=DRAWS),
)


def by_token(module, batch):
    return functional.cross_entropy(module(batch[0]).mT, batch[1], reduction="none")


def multi_label(module, batch):
    return functional.binary_cross_entropy_with_logits(module(batch[0]), batch[1], reduction="none")


def huber(module, batch):
    return functional.huber_loss(module(batch[0]).squeeze(), batch[1].squeeze(), reduction="none")


# The module, its rows, its loss, and whether that is the default.
CASES = {
    "classes": (cases.mlp, (X, y), cases.cross_entropy, True),
    "soft labels": (cases.mlp, (X, X[:, :3].softmax(1)), cases.cross_entropy, True),
    "multi-label": (cases.mlp, (X, (X[:, :3] > 0).double()), multi_label, False),
    "regression": (lambda: cases.mlp(1), (X, X[:, 0]), huber, False),
    "segmentation": (segmenter, (IMAGES.double(), PIXELS), cases.cross_entropy, True),
    "channels last": (channels_last, (IMAGES.double(), PIXELS), cases.cross_entropy, True),
    "tied": (Tied, (TOKENS, NEXT), by_token, True),
    "tied with a bias": (lambda: Tied(bias=True), (TOKENS, NEXT), by_token, True),
    "time first": (TimeFirst, (TOKENS, NEXT), by_token, True),
    "recurrent": (Recurrent, (TOKENS, NEXT), by_token, True),
    "checkpointed": (lambda: Checkpointed(False), (X, y), cases.cross_entropy, True),
    "re-entrant": (lambda: Checkpointed(True), (X, y), cases.cross_entropy, True),
}


def gradients_of(module, function, data, names):
    batches = [[each[[row]] for each in data] for row in range(len(data[0]))]
    return dense_gradients(module, function, batches, names)


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("size", [60, "auto"])
def test_effects_are_those_of_dense_gradients(name, size):
    build, data, loss, default = CASES[name]
    module = seeded(build).double()
    model = from_torch(
        module,
        tuple(each[:9] for each in data),
        loss=None if default else loss,
        measure=lambda *given: -loss(*given),
        parameters="*",
        sketch_size=size,
    )
    assert sorted(model.parameters_) == sorted(dict(module.named_parameters()))
    dense = gradients_of(module, loss, data, model.parameters_)
    found = model.influence(data)
    assert_proportional(found, -dense_effects(model, dense[:9], dense), 1e-9)
    assert_allclose(model.self_influence_, np.diag(found), rtol=1e-8)
    assert (model.self_influence_ > 0).all()


@pytest.mark.parametrize("name", ["tied", "checkpointed"])
def test_these_need_no_backward_pass_for_each_row(name):
    build, data, _, _ = CASES[name]
    model = from_torch(seeded(build).double(), data, parameters="*")
    assert all(each.tapped for each in model.attributions[0].setup.reader.matrices)


@pytest.mark.parametrize("name", ["tied", "segmentation", "recurrent", "time first"])
def test_a_tokens_share_is_its_slope_along_the_rows_readout(name):
    build, data, loss, _ = CASES[name]
    module = seeded(build).double().eval()
    model, query = from_torch(module, data, parameters="*"), tuple(each[0] for each in data)
    (found,) = model.token_influence(query, [4])
    assert_allclose(found.sum(), model.influence(query)[0, 4], rtol=1e-8)
    step, _ = next(model.attributions[0].readouts(model.as_queries(query), [4]))

    def losses(length):
        moved = {name: x + length * step[name] for name, x in module.named_parameters()}
        run = lambda x: torch.func.functional_call(module, moved, x)  # noqa: E731
        return loss(run, [each[[4]] for each in data])[0].detach().numpy()

    assert_allclose(found, (losses(1e-5) - losses(-1e-5)) / 2e-5, atol=1e-6 * abs(found).max())


@pytest.mark.parametrize("n_out", [1, 3])
def test_a_classifiers_measure_is_the_log_odds_of_the_label(n_out):
    module, labels = cases.mlp(n_out), y % 2 if n_out == 1 else y

    def log_p(module, batch):
        logits = functional.pad(module(batch[0]), (int(n_out == 1), 0))
        return logits.log_softmax(1)[0, batch[1]]

    def log_odds(*given):
        return log_p(*given).exp().logit()

    model = from_torch(module, (X, labels))
    rows, queries = (
        gradients_of(module, f, (X, labels), model.parameters_) for f in (log_p, log_odds)
    )
    assert model.output_ == "margin"
    assert_proportional(model.influence(X, labels), -dense_effects(model, rows, queries), 1e-9)


def test_each_side_is_the_inverse_fourth_root_of_its_damped_second_moments():
    module = seeded(lambda: nn.Linear(5, 3)).double()
    left, right = from_torch(module, (X, y)).attributions[0]._sketch().sides[0]
    residuals = module(X).softmax(1).detach() - functional.one_hot(y)
    for side, vectors in ((left, residuals), (right, functional.pad(X, (0, 1), value=1))):
        vectors = functional.normalize(vectors)  # each row counts alike
        moments = vectors.T @ vectors * vectors.shape[1] / len(vectors)
        damped = moments + sketch._FLOOR * torch.eye(len(moments))
        found = torch.linalg.matrix_power(side.values @ side.values.T, -2)
        assert_proportional(found.numpy(), damped.numpy(), 1e-6)


def test_a_smaller_sketch_is_noisier_about_the_same_effects(monkeypatch):
    monkeypatch.setattr(sketch, "_WIDEST_RUN", 24)  # the wide sides are cut into runs
    module = seeded(lambda: nn.Sequential(nn.Linear(5, 64), nn.Tanh(), nn.Linear(64, 64))).double()
    data, queries = cases.table(60), cases.table(8, seed=1)
    whole = from_torch(module, data).influence(queries).ravel()
    small, large = (
        np.corrcoef(whole, from_torch(module, data, sketch_size=size).influence(queries).ravel())
        for size in (100, 1500)
    )
    assert 0.3 < small[0, 1] < large[0, 1]
    assert large[0, 1] > 0.9
