"""Hugging Face's models, built from configs, against the losses that they report themselves."""

import copy
import warnings
from functools import partial

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch.utils.data import DataLoader

from memorable import MemorableNet, from_torch
from tests.models.net.nets import seeded, unfinished
from tests.torch_models.cases import (
    TEXTS,
    VOCABULARY,
    assert_proportional,
    dense_effects,
    dense_gradients,
    gpt2,
    pad,
)

SIZES = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 6}
SIZES |= {"vocab_size": VOCABULARY, "initializer_range": 0.3, "max_position_embeddings": 16}


def built(model, config, **settings):
    import transformers

    config = getattr(transformers, config)(**settings)
    return seeded(lambda: getattr(transformers, model)(config))


def bert(task, **settings):
    return built(f"BertFor{task}", "BertConfig", **SIZES, **settings)


def t5():
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 6, "num_layers": 1, "num_heads": 2}
    settings = {"vocab_size": VOCABULARY, "decoder_start_token_id": 0}
    return built("T5ForConditionalGeneration", "T5Config", **sizes, **settings)


def lora():
    from peft import LoraConfig, get_peft_model

    config = LoraConfig("CAUSAL_LM", r=2, fan_in_fan_out=True, init_lora_weights=False)
    module = seeded(lambda: get_peft_model(gpt2(), config))
    with warnings.catch_warnings(action="ignore"):  # later releases rename it
        module.gradient_checkpointing_enable()
    return module.train()


def prompt_tuned():
    from peft import PromptTuningConfig, get_peft_model

    config = PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    return seeded(lambda: get_peft_model(gpt2(), config))


def labelled(label):
    return [{"input_ids": text, "labels": label(text)} for text in TEXTS]


CAUSAL = labelled(lambda text: [-100, -100, *text[2:]])
# The module, its rows, and the count that its own loss is a mean over.
CASES = {
    "causal": (gpt2, CAUSAL, lambda y: (y[:, 1:] >= 0).sum()),
    "lora": (lora, CAUSAL, lambda y: (y[:, 1:] >= 0).sum()),
    "prompt": (prompt_tuned, CAUSAL, lambda y: (y >= 0).sum()),
    "llama": (
        partial(built, "LlamaForCausalLM", "LlamaConfig", **SIZES),
        CAUSAL,
        lambda y: (y >= 0).sum(),
    ),
    "seq2seq": (t5, labelled(lambda text: text[:0:-1]), torch.numel),
    "masked": (partial(bert, "MaskedLM"), CAUSAL, lambda y: (y >= 0).sum()),
    "classes": (
        partial(bert, "SequenceClassification", num_labels=3),
        labelled(lambda x: x[0] % 3),
        len,
    ),
    "regression": (
        partial(bert, "SequenceClassification", num_labels=1),
        labelled(lambda x: x[0] / 9),
        len,
    ),
    "multi-label": (
        partial(bert, "SequenceClassification"),
        labelled(lambda x: [x[0] % 2.0, 1.0]),
        len,
    ),
    "answers": (
        partial(bert, "QuestionAnswering"),
        [{"input_ids": x, "start_positions": x[0] % 2, "end_positions": 2} for x in TEXTS],
        lambda y: 1,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_effects_are_those_of_the_models_own_loss_without_padding(name):
    build, rows, count = CASES[name]
    module = build()

    def own(module, batch):
        batch = {k: x.double() if x.is_floating_point() else x for k, x in batch.items()}
        return module(**batch).loss * count(batch.get("labels"))

    def margin(module, batch):
        return (-own(module, batch)).exp().logit()

    model = from_torch(
        module, rows[:10], collate_fn=pad, parameters=None if name in ("lora", "prompt") else "*"
    )
    measure = margin if name == "classes" else lambda *given: -own(*given)
    batches = [pad([row]) for row in rows]
    dense = (dense_gradients(module, f, batches, model.parameters_) for f in (own, measure))
    expected = dense_effects(model, next(dense)[:10], next(dense))
    assert_proportional(
        model.influence(rows), expected, 2e-3
    )  # sketches are kept in half precision
    reference = copy.deepcopy(module).double().eval()
    assert_allclose(model.losses_, [own(reference, x).item() for x in batches[:10]], rtol=1e-4)


def test_gpt2s_blocks_and_tied_table_are_read_off_one_backward_pass():
    model = from_torch(gpt2(), CAUSAL, collate_fn=pad, parameters="*")
    loose = [x.key[0] for x in model.attributions[0].setup.reader.matrices if not x.tapped]
    assert loose
    assert all(".ln_" in name for name in loose)


def test_padding_counts_for_nothing_on_either_side_even_with_labels_on_it():
    def careless(items):
        batch = pad(items)
        return batch | {"labels": batch["input_ids"]}

    module, rows = gpt2(), labelled(list)
    expected = from_torch(module, rows, collate_fn=pad).influence(rows[:3])
    for collate in (partial(pad, side="left"), careless):
        found = from_torch(module, rows, collate_fn=collate).influence(rows[:3])
        assert_allclose(found, expected, atol=5e-3 * abs(expected).max())


def test_a_dataset_with_its_text_and_no_labels_in_a_loader():
    from datasets import Dataset

    module = gpt2()
    data = Dataset.from_dict({"input_ids": TEXTS, "text": ["$5 <b>"] * len(TEXTS)})
    model = from_torch(module, DataLoader(data, 3, shuffle=True, collate_fn=pad))
    expected = from_torch(module, labelled(list), collate_fn=pad).influence(labelled(list)[:2])
    assert_allclose(model.influence(data.select([0, 1])), expected, atol=5e-3 * abs(expected).max())
    assert_allclose(model.influence(data[1])[0], expected[1], atol=5e-3 * abs(expected).max())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_weights_give_the_effects_of_the_same_weights_in_full(dtype):
    module = gpt2().to(dtype)
    found = from_torch(module, CAUSAL, collate_fn=pad).influence(CAUSAL)
    assert {each.dtype for each in module.parameters()} == {dtype}
    assert_allclose(found, from_torch(module.float(), CAUSAL, collate_fn=pad).influence(CAUSAL))


@pytest.mark.parametrize("name", ["lora", "seq2seq"])
def test_tokens_line_up_with_the_labels_and_add_up_to_the_row(name):
    build, rows, _ = CASES[name]
    model = from_torch(build(), rows, collate_fn=pad)
    effects = model.influence(rows[0])[0]
    for row, found in zip((0, 5), model.token_influence(rows[0], [0, 5]), strict=True):
        assert ((found != 0) == (np.array(rows[row]["labels"]) >= 0)).all()
        assert_allclose(found.sum(), effects[row], atol=5e-3 * abs(found).sum())


def test_a_classifiers_effect_is_split_among_its_input_tokens():
    build, rows, _ = CASES["classes"]
    module, name = build().double(), "bert.embeddings.word_embeddings.weight"
    whole = from_torch(module, rows, collate_fn=pad, parameters="*")
    (found,) = whole.token_influence(rows[1], [2])
    assert found.shape == (len(TEXTS[2]),)
    assert_allclose(found.sum(), whole.influence(rows[1])[0, 2])
    # With the table alone, the share of a word is the slope of the loss in its entry.
    model = from_torch(module, rows, collate_fn=pad, parameters=name)
    step, _ = next(model.attributions[0].readouts(model.as_queries(rows[1]), [2]))
    (dense,) = dense_gradients(module, lambda m, b: m(**b).loss, [pad([rows[2]])], [name])
    by_word = np.bincount(TEXTS[2], model.token_influence(rows[1], [2])[0], VOCABULARY)
    assert_allclose(by_word, (dense[name] * step[name]).sum(1), atol=1e-12)


@unfinished
def test_memorable_net_factors_gpt2s_blocks():
    from transformers import GPT2ForSequenceClassification

    module = seeded(lambda: GPT2ForSequenceClassification(gpt2(pad_token_id=0).config)).double()
    X, y = np.array([text[:3] for text in TEXTS]), np.arange(len(TEXTS)) % 2
    net = MemorableNet(module, max_epochs=0, hessian="exact", prior_precision=2.0).fit(X, y)
    assert sum("transformer.h.0" in key[0] for key in net._fit.network.layout.matrices) == 4

    def latent(module, batch):
        return module(batch).logits.diff()

    batches, names = torch.tensor(X)[:, None], list(dict(module.named_parameters()))
    dense = dense_gradients(module, latent, batches, names)
    J = np.array([torch.cat([x.flatten() for x in each.values()]).numpy() for each in dense])
    root = np.sqrt(net.predict_proba(X).prod(1))[:, None] * J
    expected = np.diag(root @ root.T @ np.linalg.inv(root @ root.T + 2 * np.eye(len(X))))
    assert_allclose(net.leverage_, expected, rtol=1e-6)
