"""Modules and rows on which a network's scores were once silently wrong."""

import copy
import pickle

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import TensorDataset

from memorable import MemorableNet, UnreliableScoresWarning

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

RNG = np.random.default_rng(0)
X = RNG.normal(size=(80, 5)).astype("float32")
Y = (X[:, :3] + RNG.normal(size=(80, 3))).argmax(1)
TOKENS = RNG.integers(2, 12, size=(30, 6)) * (np.arange(6) < RNG.integers(2, 7, size=(30, 1)))


def given(module, **settings):
    return MemorableNet(module, max_epochs=0, **settings)


def text(ids):
    return {"input_ids": ids, "attention_mask": (ids > 0).astype("int64")}


def gpt2(**config):
    from transformers import GPT2Config, GPT2ForSequenceClassification

    torch.manual_seed(0)
    sizes = {"vocab_size": 12, "n_embd": 8, "n_layer": 1, "n_head": 1, "initializer_range": 0.5}
    ends = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1}
    return GPT2ForSequenceClassification(GPT2Config(**sizes, **ends, **config)).eval()


class Running(nn.Module):
    def __init__(self, how):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.head, self.how = (
            nn.Sequential(nn.Linear(5, 9), nn.Tanh()),
            nn.Linear(9, 3),
            how,
        )

    def forward(self, x):
        if self.how == "checkpoint":
            return self.head(checkpoint(self.body, x, use_reentrant=False))
        with torch.autocast("cpu", torch.bfloat16, enabled=self.how == "autocast"):
            return self.head(self.body(x)).float()


@pytest.mark.parametrize("hessian", ["exact", "sites", "kron"])
@pytest.mark.parametrize(("how", "tolerance"), [("checkpoint", 1e-4), ("autocast", 0.05)])
def test_how_a_forward_saves_memory_changes_no_effect(how, tolerance, hessian):
    found, right = (
        given(Running(x), hessian=hessian).fit(X, Y).influence(X[:8], Y[:8]) for x in (how, "")
    )
    assert np.linalg.norm(found - right) < tolerance * np.linalg.norm(right)


def test_a_frozen_batchnorm_beside_a_skip_connection_stays_as_it_is():
    class Skipping(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.side, self.head = nn.BatchNorm1d(5), nn.Linear(5, 5), nn.Linear(5, 3)
            self.norm.requires_grad_(False)

        def forward(self, x):
            return self.head(self.norm(x) + self.side(x))

    fitted = MemorableNet(Skipping(), max_epochs=3).fit(X + 4, Y).net_.module_
    assert not fitted.norm.running_mean.any()


def test_a_dataset_of_queries_explains_the_predictions_and_not_its_labels():
    model = given(Running("")).fit(X, Y)
    queries = TensorDataset(torch.tensor(X[:9]), torch.tensor(Y[:9]))
    assert (model.predict(X[:9]) != Y[:9]).any()
    assert_allclose(model.influence(queries), model.influence(X[:9]))


def test_a_dataset_that_was_edited_after_fit_is_refused():
    rows = torch.tensor(X)
    model = given(Running("")).fit(TensorDataset(rows, torch.tensor(Y)))
    rows[17, 2] += 0.5
    with pytest.raises(ValueError, match="Row 17 of the dataset was changed"):
        model.influence(X[:2])


def test_torchs_shortcut_for_padded_rows_changes_no_score():
    class Encoder(nn.Module):
        def __init__(self):
            super().__init__()
            layer = nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True)
            self.embed, self.encoder = nn.Embedding(12, 4), nn.TransformerEncoder(layer, 1)

        def forward(self, ids):
            return self.encoder(self.embed(ids), src_key_padding_mask=ids == 0).mean(1)[:, :3]

    module = Encoder()
    right = copy.deepcopy(module).train()(torch.tensor(TOKENS)).softmax(1).detach()
    assert_allclose(given(module).fit(TOKENS, Y[:30]).predict_proba(TOKENS), right, atol=1e-5)


def test_learned_features_do_not_hang_on_padding():
    found = [
        given(gpt2(), hessian="last_layer").fit(text(ids), Y[:30] % 2)._fit.learned_features()
        for ids in (TOKENS, np.pad(TOKENS, ((0, 0), (0, 9))))
    ]
    assert_allclose(*found, atol=1e-5)


def test_padding_on_the_left_that_moves_the_positions_is_named():
    with pytest.warns(UnreliableScoresWarning, match="padded on the left"):
        given(gpt2(), hessian="last_layer").fit(text(TOKENS[:, ::-1].copy()), Y[:30] % 2)


def test_label_names_in_another_order_than_the_configs_are_refused():
    model = given(gpt2(id2label={0: "spam", 1: "ham"}), hessian="last_layer")
    with pytest.raises(ValueError, match="id2label"):
        model.fit(text(TOKENS), np.array(["spam", "ham"])[Y[:30] % 2])


def test_a_model_whose_inputs_require_gradients_can_be_saved():
    module = gpt2()
    module.enable_input_require_grads()
    model = given(module, hessian="last_layer").fit(text(TOKENS), Y[:30] % 2)
    assert_allclose(
        pickle.loads(pickle.dumps(model)).influence(text(TOKENS)), model.influence(text(TOKENS))
    )


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize(("epochs", "hessian"), [(2, "sites"), (150, "exact")])
def test_the_exact_hessian_is_chosen_only_near_an_optimum(epochs, hessian):
    X = np.random.default_rng(0).normal(size=(400, 4))
    settings = {"hidden_layer_sizes": 8, "prior_precision": 3, "batch_size": -1, "lr": 0.05}
    net = MemorableNet(max_epochs=epochs, random_state=0, **settings)
    assert net.fit(X, X[:, :3].argmax(1)).hessian_ == hessian


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("likelihood", ["categorical", "gaussian"])
def test_a_trained_module_is_not_trained_again_unasked(likelihood):
    X = np.random.default_rng(0).normal(size=(90, 4))
    y = X[:, :3].argmax(1) if likelihood == "categorical" else X[:, :3]
    torch.manual_seed(0)
    net = MemorableNet(nn.Linear(4, 3), likelihood=likelihood, lr=0.05, random_state=0)
    trained = net.fit(X, y).net_.module_
    with pytest.raises(ValueError, match="max_epochs=0"):
        net.set_params(module=trained).fit(X, y)
    for epochs in (0, 2):
        assert net.set_params(max_epochs=epochs).fit(X, y).score(X, y) > 0.8
