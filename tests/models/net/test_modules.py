"""Modules as people write them: each gets the right Jacobian, or is refused by name."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from memorable import MemorableNet
from tests.models.net.nets import assert_close, dense_oracle, mlp, quick, rows, seeded, unfinished

pytestmark = unfinished


class Wired(nn.Module):
    def __init__(self, wiring, **layers):
        super().__init__()
        self.wiring = wiring
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, x):
        return self.wiring(self, x)


def tied():
    first, second = nn.Linear(4, 4), nn.Linear(4, 4)
    second.weight = first.weight
    return nn.Sequential(first, nn.Tanh(), second, nn.Tanh(), nn.Linear(4, 3))


def frozen(layer, name):
    getattr(layer, name).requires_grad_(False)
    return layer


def table(wiring):
    return lambda: Wired(wiring, a=nn.Linear(4, 4), head=nn.Linear(4, 3))


def image(*layers):
    return nn.Sequential(*layers, nn.Tanh(), nn.Flatten(), nn.LazyLinear(3))


def tokens(wiring, **layers):
    return Wired(wiring, embed=nn.Embedding(7, 4), head=nn.Linear(4, 3), **layers)


TABLE, SEQUENCE, IMAGE, VOLUME, TOKENS = (4,), (5, 4), (2, 5, 6), (2, 3, 4, 2), None
# For each: how to make it, its rows, and how many layers get Kronecker factors.
MODULES = {
    "residual": (table(lambda m, x: m.head(x + m.a(x).relu_())), TABLE, 2),
    "called twice": (table(lambda m, x: m.head(m.a(m.a(x).tanh()))), TABLE, 2),
    "tied weights": (tied, TABLE, 1),
    "transposed reuse": (table(lambda m, x: m.head(m.a(x).tanh() @ m.a.weight)), TABLE, 1),
    "unused layer": (table(lambda m, x: m.head(x)), TABLE, 1),
    "writes to its input": (table(lambda m, x: m.head(m.a(x.mul_(2)))), TABLE, 2),
    "tuple": (table(lambda m, x: (m.head(m.a(x)), x)), TABLE, 2),
    "log softmax": (table(lambda m, x: m.head(m.a(x)).log_softmax(1)), TABLE, 2),
    "in place on a view": (table(lambda m, x: m.head(m.a(x).relu_().mean(1))), SEQUENCE, 2),
    "rows second": (table(lambda m, x: m.head(m.a(x.transpose(0, 1)).tanh()[1])), SEQUENCE, 1),
    "rows folded": (
        table(lambda m, x: m.head(m.a(x.flatten(0, 1)).tanh().reshape(-1, 5, 4).sum(1))),
        SEQUENCE,
        2,
    ),
    "partly frozen": (
        lambda: nn.Sequential(frozen(nn.Linear(4, 5), "weight"), frozen(nn.Linear(5, 3), "bias")),
        TABLE,
        1,
    ),
    "norms": (
        lambda: nn.Sequential(mlp(4), nn.BatchNorm1d(4), nn.PReLU(), nn.LayerNorm(4), mlp()),
        TABLE,
        4,
    ),
    "weight norm": (
        lambda: nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)), mlp()),
        TABLE,
        2,
    ),
    "same padding": (lambda: image(nn.Conv2d(2, 2, (2, 3), padding="same")), IMAGE, 2),
    "dilated": (lambda: image(nn.Conv2d(2, 2, 2, (2, 1), (1, 0), (2, 3))), IMAGE, 2),
    "reflected": (lambda: image(nn.Conv2d(2, 2, 3, 2, 1, padding_mode="reflect")), IMAGE, 2),
    "grouped": (lambda: image(nn.Conv2d(2, 4, 3, groups=2), nn.GroupNorm(2, 4)), IMAGE, 1),
    "conv1d": (lambda: image(nn.Conv1d(5, 2, 2, padding="same", dilation=3)), SEQUENCE, 2),
    "conv3d": (lambda: image(nn.Conv3d(2, 2, 2, (1, 2, 1), (1, 0, 2), (2, 1, 1))), VOLUME, 2),
    "conv1d, rows folded": (
        lambda: Wired(
            lambda m, x: m.head(m.a(x.flatten(0, 1)).tanh().reshape(len(x), -1)),
            a=nn.Conv1d(5, 1, 3, 2, 1),
            head=nn.Linear(6, 3),
        ),
        IMAGE,
        2,
    ),
    "embedding": (lambda: tokens(lambda m, x: m.head(m.embed(x).mean(1))), TOKENS, 1),
    "sparse bag": (
        lambda: nn.Sequential(nn.EmbeddingBag(7, 4, sparse=True), nn.Linear(4, 3)),
        TOKENS,
        1,
    ),
    "lstm": (
        lambda: tokens(
            lambda m, x: m.head(m.rnn(m.embed(x))[0][:, -1]), rnn=nn.LSTM(4, 4, batch_first=True)
        ),
        TOKENS,
        1,
    ),
    "transformer": (
        lambda: tokens(
            lambda m, x: m.head(m.layer(m.embed(x)).mean(1)),
            layer=nn.TransformerEncoderLayer(4, 2, 6, batch_first=True),
        ),
        TOKENS,
        3,
    ),
}


def data(shape):
    X, y = rows(12, shape or (5,))
    return (X, y) if shape else (np.abs(3 * X).astype(int) % 7, y)


@pytest.mark.filterwarnings("ignore:Using padding='same'", "ignore:There is a performance drop")
@pytest.mark.parametrize("name", MODULES)
def test_every_weight_is_in_the_jacobian(name):
    make, shape, n_factored = MODULES[name]
    X, y = data(shape)
    before = X.copy()
    model = quick(make, hessian="exact", max_epochs=3).fit(X, y)
    assert_close(model.leverage_, dense_oracle(model, X, y).leverage())
    assert len(model._fit.network.layout.matrices) == n_factored
    kron = MemorableNet(model.net_.module_, max_epochs=0, hessian="kron").fit(X, y)
    assert (kron.influence(X, y).diagonal() > 0).all()
    np.testing.assert_array_equal(X, before)
    np.testing.assert_array_equal(model._fit.data.X, before)


@pytest.mark.parametrize(("layer", "shape"), [(nn.Conv1d, (2, 6)), (nn.Conv3d, (2, 6, 1, 1))])
def test_a_convolution_scores_as_the_same_one_in_two_dimensions(layer, shape):
    (X, y), found = rows(30, (2, 6)), []
    for make, each in ((layer, shape), (nn.Conv2d, (2, 6, 1))):
        kernel = (3, 1, 1)[: len(each) - 1]
        module = seeded(lambda: image(make(2, 3, kernel)))  # noqa: B023
        model = quick(module, hessian="kron", max_epochs=3).fit(X.reshape(-1, *each), y)
        assert model.weaker_layers_ == {}
        found.append(model.influence(X[:4].reshape(-1, *each)))
    assert_close(*found, 1e-3)


def test_layers_with_less_than_two_factors_are_named(monkeypatch):
    monkeypatch.setattr("memorable.families.net.treatment.WIDEST_FACTOR", 20)
    model = quick(MODULES["grouped"][0], hessian="kron", max_epochs=1).fit(*data(IMAGE))
    assert model.weaker_layers_ == {"0": "diagonal", "1": "diagonal", "4": "one factor"}
    assert model.set_params(hessian="exact").fit(*data(IMAGE)).weaker_layers_ == {}


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_compiled_module_scores_as_its_source_and_a_scripted_one_is_refused():
    (X, y), module = rows(), seeded(mlp)
    plain, compiled = (quick(m).fit(X, y) for m in (module, torch.compile(module, backend="eager")))
    assert_close(compiled.leverage_, plain.leverage_)
    with pytest.raises(ValueError, match="TorchScript"):
        quick(torch.jit.script(module)).fit(X, y)


def test_a_module_that_insists_on_float32_works_in_it():
    X, y = rows()
    fixed = quick(table(lambda m, x: m.head(m.a(x.float()).tanh()))).fit(X, y)
    free = quick(table(lambda m, x: m.head(m.a(x).tanh()))).fit(X, y)
    assert_close(fixed.leverage_, free.leverage_, 1e-5)


def test_tokens_may_be_floats_and_numbers_may_be_integers():
    X, y = data(TOKENS)
    for make, columns in ((MODULES["embedding"][0], X), (mlp, X[:, :4])):
        models = [quick(make).fit(columns.astype(dtype), y) for dtype in (float, np.uint8)]
        assert_close(models[0].leverage_, models[1].leverage_)


def test_bad_tokens_are_refused():
    (X, y), make = data(TOKENS), MODULES["embedding"][0]
    model, beyond = quick(make).fit(X, y), X.copy()
    beyond[4, 2] = 7
    with pytest.raises(ValueError, match="integer tokens"):
        model.predict(X + 0.5)
    with pytest.raises(ValueError, match="out of range"):
        quick(make).fit(beyond, y)


class AlwaysDrops(nn.Module):
    def forward(self, x):
        return functional.dropout(x, 0.5)


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (nn.BatchNorm1d(3, track_running_stats=False), r"layer '1' \(BatchNorm1d\)"),
        (AlwaysDrops(), r"layer '1' \(AlwaysDrops\)"),
        (nn.Softmax(1), "needs logits"),
        (nn.Linear(3, 5), r"returns shape \(5, 5\)"),
        (nn.Linear(9, 3), r"cannot take rows of shape \(4,\)"),
    ],
)
def test_what_would_mislead_is_refused(layer, message):
    with pytest.raises(ValueError, match=message):
        quick(nn.Sequential(seeded(mlp), layer)).fit(*rows())


def test_a_module_with_nothing_to_train_is_refused():
    with pytest.raises(ValueError, match="all are frozen"):
        quick(seeded(mlp).requires_grad_(False)).fit(*rows())


def test_a_use_of_a_weight_that_only_some_rows_take_is_an_error():
    def wiring(m, x):
        hidden = m.a(x)
        return m.head(hidden @ m.a.weight if x.max() > 50 else hidden)

    X, y = rows()
    model = quick(table(wiring)).fit(X, y)
    with pytest.raises(ValueError, match=r"a\.weight"):
        model.influence(X[:2] + 100)
