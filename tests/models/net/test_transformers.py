"""A tiny BERT, built from a config, against a dense float64 Gauss-Newton matrix."""

import copy

import numpy as np
import pytest
import torch
from scipy.special import softmax
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from memorable.families.net import footprint
from tests.models.net.nets import assert_close, quick, seeded, unfinished
from tests.oracles import DenseOracle

pytestmark = unfinished
RNG = np.random.default_rng(0)
TEXTS = [RNG.integers(1, 20, length).tolist() for length in RNG.integers(2, 8, 16)]
y = np.arange(16) % 3


def bert():
    from transformers import BertConfig, BertForSequenceClassification

    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "num_labels": 3}
    config = BertConfig(
        vocab_size=20,
        intermediate_size=8,
        max_position_embeddings=16,
        initializer_range=0.3,
        **sizes,
    )
    return seeded(lambda: BertForSequenceClassification(config))


def lora():
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(r=2, target_modules=["query", "value"], task_type="SEQ_CLS")
    return seeded(lambda: get_peft_model(bert(), config))


def frozen_bert():
    module = bert()
    module.bert.requires_grad_(False)
    return module


class Tied(nn.Module):
    """Its embedding is also its output layer."""

    def __init__(self):
        super().__init__()
        self.table, self.mix = nn.Embedding(20, 4), nn.Linear(4, 4)

    def forward(self, input_ids, attention_mask):
        hidden = (self.mix(self.table(input_ids)).tanh() * attention_mask[..., None]).sum(1)
        return (nn.functional.linear(hidden, self.table.weight)[:, :3],)


def padded(length):
    tokens = np.array([text + [0] * (length - len(text)) for text in TEXTS])
    return {"input_ids": tokens, "attention_mask": (tokens > 0).astype(int)}


def collate(items):
    tokens = pad_sequence([torch.tensor(item["input_ids"]) for item in items], batch_first=True)
    return {"input_ids": tokens, "attention_mask": (tokens > 0).long()}


def oracle_of(model):
    module, jacobians, latents = copy.deepcopy(model.net_.module_).double().eval(), [], []
    weights = [each for each in module.parameters() if each.requires_grad]
    for text in TEXTS:
        logits = module(**collate([{"input_ids": text}]))[0][0]
        latents.append(logits.detach().numpy())
        for value in logits:
            found = torch.autograd.grad(value, weights, retain_graph=True, materialize_grads=True)
            jacobians.append(torch.cat([each.flatten() for each in found]).numpy())
    p, identity = softmax(latents, 1), np.eye(3)
    curvature = p[:, :, None] * (identity - p[:, None, :])
    return DenseOracle(np.reshape(jacobians, (16, 3, -1)), identity[y] - p, curvature, 1.0, None)


@pytest.mark.parametrize("make", [bert, lora, frozen_bert, lambda: seeded(Tied)])
def test_scores_and_influence_are_those_of_the_dense_posterior(make):
    rows = [{"input_ids": text, "text": "words"} for text in TEXTS]
    model = quick(make(), hessian="exact", max_epochs=3, collate_fn=collate).fit(rows, y)
    oracle = oracle_of(model)
    assert_close(model.leverage_, oracle.leverage())
    found = model.influence(rows[:4], output="latent")
    assert_close(found[:, 2], oracle.effect(oracle.jacobian[:4], [2]))


@pytest.mark.parametrize("hessian", ["exact", "kron", "sites", "last_layer", "diag"])
def test_padding_changes_no_score(hessian):
    settings = {"max_epochs": 0, "hessian": hessian}
    short, long = (quick(bert().double(), **settings).fit(padded(n), y) for n in (7, 12))
    ragged = quick(bert().double(), collate_fn=collate, **settings).fit({"input_ids": TEXTS}, y)
    assert not short._fit.network.layout.others  # every gradient comes from one backward pass
    for model, queries in ((long, padded(9)), (ragged, {"input_ids": TEXTS})):
        assert_close(model.leverage_, short.leverage_)
        assert_close(model.influence(queries), short.influence(padded(7)))


def test_a_module_that_sees_its_padding_is_refused():
    def unmasked(items):
        return {"input_ids": collate(items)["input_ids"]}

    with pytest.raises(ValueError, match="attention mask"):
        quick(bert(), max_epochs=0, collate_fn=unmasked).fit({"input_ids": TEXTS}, y)


def test_a_very_large_embedding_is_trained_but_left_out_and_named(monkeypatch):
    monkeypatch.setattr(footprint, "CHUNK_VALUES", 150)
    model = quick(bert(), max_epochs=2, hessian="exact").fit(padded(7), y)
    assert model.weaker_layers_ == {"bert.embeddings.word_embeddings": "left out"}
    table = model.net_.module_.bert.embeddings.word_embeddings.weight
    assert not torch.equal(table, bert().bert.embeddings.word_embeddings.weight)
    table.requires_grad_(False)
    assert_close(model.leverage_, oracle_of(model).leverage())
