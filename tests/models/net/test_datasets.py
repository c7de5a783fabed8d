"""Dicts and datasets give what the same arrays give, in every method and job."""

import pickle

import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

import memorable
from memorable.plotting import ImageGridDisplay
from tests.datamodel.helpers import few_subsets, fitted
from tests.models.net.nets import cnn, mlp, quick, rows, unfinished

pytestmark = [unfinished, few_subsets, pytest.mark.filterwarnings("ignore:.*(Newton|refit|memori)")]
X, y = rows(40)


class Halves(nn.Module):
    """``mlp``, with its input in two named parts and its output in a dict."""

    def __init__(self):
        super().__init__()
        self.inner = mlp()

    def forward(self, left, right):
        return {"logits": self.inner(torch.cat([left, right], 1))}


class Dicts(Dataset):
    def __init__(self, X, y):
        self.X, self.y, self.reads = X, y, 0

    def __len__(self):
        return len(self.X)

    def __getitem__(self, row):
        self.reads += 1
        return {"right": self.X[row, 2:], "left": self.X[row, :2], "note": "text"}, self.y[row]


def hugging_face(X, y):
    from datasets import Dataset

    return Dataset.from_dict({"left": X[:, :2], "right": X[:, 2:], "label": y})


FORMS = {
    "dict": (Halves, lambda X, y: {"left": X[:, :2], "right": torch.tensor(X[:, 2:]), "labels": y}),
    "dataset of dicts": (Halves, Dicts),
    "hugging face": (Halves, hugging_face),
    "tensors": (mlp, lambda X, y: TensorDataset(torch.tensor(X), torch.tensor(y))),
}
each_form = pytest.mark.parametrize(("module", "form"), FORMS.values(), ids=FORMS)


@each_form
@pytest.mark.parametrize("hessian", ["exact", "kron", "sites"])
def test_every_method_gives_what_it_gives_for_arrays(module, form, hessian):
    plain = quick(mlp, hessian=hessian, batch_size=16).fit(X, y)
    model = pickle.loads(
        pickle.dumps(quick(module, hessian=hessian, batch_size=16).fit(form(X, y)))
    )
    queries, new = form(X[:5] + 1, y[:5]), form(X[5:8] - 1, y[5:8])
    for found, expected in [
        (model.diagnostics().astype(float), plain.diagnostics().astype(float)),
        (model.influence(queries), plain.influence(X[:5] + 1)),
        (model.influence(queries, y[:5]), plain.influence(X[:5] + 1, y[:5])),
        (model.score(queries), plain.score(X[:5] + 1, y[:5])),
        (model.score_rows(new), plain.score_rows(X[5:8] - 1, y[5:8])),
        *[
            (
                model.predict_with(queries, new, None, "latent", without=[0], refine=refine),
                plain.predict_with(
                    X[:5] + 1, X[5:8] - 1, y[5:8], "latent", without=[0], refine=refine
                ),
            )
            for refine in (False, True)
        ],
    ]:
        assert_allclose(found, expected, rtol=1e-4, atol=1e-6)


@each_form
def test_every_job_takes_them(module, form, tmp_path):
    def answers(net, train, test, query):
        test = {"X_test": test[0], "y_test": test[1]}
        damage = {"fractions": [0.2], "n_random": 1, "criteria": "residual", "random_state": 0}
        data = {"X": train[0], "y": train[1], "X_query": test["X_test"], "y_query": y[:9]}
        settings = {"n_subsets": 2, "n_validation": 0, "engine": "joblib", "checkpoint": tmp_path}
        return [
            memorable.find_label_issues(net, *train).score,
            memorable.find_label_issues(net.fit(*train), *train).score,
            memorable.explain_prediction(net, query=query).effect,
            memorable.metric_influence(net, **test).effect,
            memorable.memory_damage(net, *train, **test, **damage).score,
            memorable.find_flip_set(net, query=query).before,
            len(memorable.MemorableSampler(net, k=20).fit_resample(*train)[0]),
            fitted(net, data, **settings).weights_,
        ]

    found = answers(
        quick(module), (form(X, y), None), (form(X[:9], y[:9]), None), form(X[:1], y[:1])
    )
    for ours, expected in zip(
        found, answers(quick(mlp), (X, y), (X[:9], y[:9]), X[0]), strict=True
    ):
        assert_allclose(ours, expected, rtol=1e-3, atol=1e-5)


def test_the_default_network_takes_a_dataset_and_queries_in_an_array():
    target = X[:, 0] * 3
    plain = quick(likelihood="gaussian").fit(X, target)
    model = quick(likelihood="gaussian").fit(TensorDataset(torch.tensor(X)), target)
    assert_allclose(model.influence(X[:3]), plain.influence(X[:3]), rtol=1e-8)
    data = {"X": TensorDataset(torch.tensor(X), torch.tensor(y))}
    assert fitted(quick(), data, n_subsets=2, n_validation=0).engine_ == "stacked"


def test_a_large_dataset_is_read_in_batches_and_not_kept():
    sizes = []

    def collate(items):
        sizes.append(len(items))
        return torch.utils.data.default_collate(items)

    big = Dicts(*rows(3000))
    model = quick(Halves, max_epochs=1, hessian="kron", collate_fn=collate).fit(big)
    assert max(sizes) <= 1024
    assert model._fit.data.X.sources == (big,)


def test_pictures_come_from_a_dataset():
    images, labels = rows(30, (2, 4, 4))
    model = quick(cnn).fit(images, labels)
    shown = TensorDataset(torch.tensor(images[:, :1]))
    found, expected = (
        ImageGridDisplay.from_estimator(model, images=each, k=2) for each in (shown, images[:, :1])
    )
    plt.close("all")
    assert_allclose(found.most, expected.most)


class Flipping(Dicts):
    def __getitem__(self, row):
        return self.X[row] * (1 if torch.rand(()) < 0.5 else -1), self.y[row]


@pytest.mark.parametrize(
    ("module", "given", "message"),
    [
        (mlp, Flipping(X, y), "random augmentation"),
        (mlp, DataLoader(Dicts(X, y)), "map-style"),
        (mlp, TensorDataset(torch.tensor(X)), "carry no labels"),
        (mlp, TensorDataset(*[torch.tensor(X)] * 3), "3 parts"),
        (None, Dicts(X, y), "need a module"),
        (Halves, {"left": X, "right": X[:3], "labels": y}, "lengths"),
        (Halves, {"left": X, "wrong": X, "labels": y}, r"keys \['left', 'wrong'\]"),
        (Halves, {"left": [[1.0] * (1 + i % 2) for i in range(40)], "labels": y}, "collate_fn"),
        (Halves, {"left": X[:, :2], "right": X[:, 2:] * np.nan, "labels": y}, "NaN"),
    ],
)
def test_bad_rows_are_refused(module, given, message):
    with pytest.raises(ValueError, match=message):
        quick(module).fit(given)


def test_other_rows_and_other_forms_are_refused():
    model = quick(Halves).fit(Dicts(X, y))
    with pytest.raises(ValueError, match="not the rows"):
        memorable.find_label_issues(model, Dicts(X[::-1], y))
    for queries in (X, {"left": X[:, :2]}):
        with pytest.raises(ValueError, match="left"):
            model.predict(queries)
