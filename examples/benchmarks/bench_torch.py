"""``from_torch`` at its defaults. ``DATA`` holds ``yardsticks/`` and ``data/text/``.

The yardsticks are those of bench_yardsticks.py, and ``language.py`` beside them. It needs
kronfluence, transformers, peft and rank_bm25, and downloads distilgpt2 and all-MiniLM-L6-v2.
"""

import copy
import re
import sys
import warnings
from functools import partial
from importlib import import_module

import numpy as np
import pandas as pd
import torch
from bench_net_peers import Kronfluence
from common import peak_memory, run, timed
from invented_facts import texts_and_facts
from joblib import Memory
from sklearn.metrics import average_precision_score

from memorable import LocalDatamodel, find_label_issues, from_torch

warnings.filterwarnings("ignore", "Additivity is poor|.*GradScaler")


def measured(function):
    """Its seconds, the peak of the process's memory in GB, and its result."""
    with peak_memory() as peak:
        seconds, result = timed(function)
    return seconds, peak.total, result


def yardsticks(args):
    """For each task: its name, its module, the loop, the rows and the queries."""
    sys.path.insert(0, str(args.data / "yardsticks"))
    for name in args.tasks:
        task = import_module(name)
        yield name, task, import_module("loop"), *task.load()


def explained(task, module, data, **options):
    loss, measure = (
        lambda module, batch, function=function: function(module, *batch)
        for function in (task.losses, task.measure)
    )
    return from_torch(module, data, loss=loss, measure=measure, **options)


def true_scale(args, name, effects):
    """The factor on the effects that best predicts the retrained outputs."""
    truth = np.load(args.data / f"yardsticks/{name}_truth.npz")
    predicted, outputs = (
        x - x.mean(0) for x in (truth["masks"] @ effects.T, truth["outputs"].mean(0))
    )
    return (predicted * outputs).sum() / (predicted**2).sum()


def one_model(args):
    """The effects of every row on every query, from one model, beside kronfluence."""
    for name, task, loop, data, queries in yardsticks(args):
        for seed in args.seeds:
            module = loop.train(task, data, np.arange(len(data[0])), seed)
            seconds, peak, effects = measured(
                lambda: explained(task, module, data, device=args.device).influence(queries)  # noqa: B023
            )
            print(
                f"{name}, seed {seed}: ours {seconds:.1f} s, {peak:.2f} GB, LDS "
                f"{loop.lds(task, effects):.3f}; true scale {true_scale(args, name, effects):.2f}x",
                flush=True,
            )
            if not args.alone:
                peer = Kronfluence(module, *data, args.peer_batch)
                factors, (pairs, found) = (
                    timed(peer.fit)[0],
                    timed(partial(peer.influence, *queries)),
                )
                print(
                    f"  kronfluence {factors:.1f} + {pairs:.1f} s, LDS {loop.lds(task, found):.3f};"
                    f" ours takes {seconds / (factors + pairs):.2f} of its time",
                    flush=True,
                )


def subsets(args):
    """A datamodel that retrains with the task's own loop."""
    for name, task, loop, data, queries in yardsticks(args):
        retrain, count = partial(loop.train, task, data), {"images": 8, "language": 4}[name]
        for seed in args.seeds:
            module = retrain(np.arange(len(data[0])), seed)
            model = explained(task, module, data, retrain=retrain, device=args.device)
            datamodel = LocalDatamodel(model, n_subsets=count, random_state=seed, verbose=0)
            seconds, peak, _ = measured(partial(datamodel.fit, data, X_query=queries))
            print(
                f"{name}, seed {seed}: {count} subsets, {datamodel.n_fits_} fits, {seconds:.0f} s, "
                f"{peak:.2f} GB; LDS {loop.lds(task, datamodel.weights_):.3f}",
                flush=True,
            )


def scaling(args):
    """The image network on the yardstick's rows, and on ten noisy copies of them."""
    _, task, loop, (x, y), queries = next(yardsticks(args))
    module = loop.train(task, (x, y), np.arange(len(x)), 0)
    for copies in (1, 10):
        data = torch.cat([x + 0.1 * torch.randn_like(x) for _ in range(copies)]), y.repeat(copies)
        seconds, peak, _ = measured(
            lambda data=data: explained(task, module, data, memory=2**28).influence(queries)
        )
        print(f"{len(data[0]):,} rows: {seconds:.1f} s, {peak:.2f} GB", flush=True)


def epochs(module, optimizer, rows, collate, count, batch_size):
    """Rows of like length share a batch, and the learning rate falls to 0 along a line."""
    n_steps = count * -(-len(rows) // batch_size)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, n_steps)
    lengths = torch.tensor([len(row["input_ids"]) for row in rows])
    for _ in range(count):
        batches = (lengths + 3 * torch.rand(len(rows))).argsort().split(batch_size)
        for number in torch.randperm(len(batches)):
            module(**collate([rows[i] for i in batches[number]])).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()


def one_pass(module, rows, collate, batch_size):
    """The seconds of one epoch of training."""
    module = copy.deepcopy(module)
    optimizer = torch.optim.AdamW([x for x in module.parameters() if x.requires_grad], 1e-5)
    return timed(partial(epochs, module, optimizer, rows, collate, 1, batch_size))[0]


def with_lora(rows=None, collate=None):
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    torch.manual_seed(0)
    layers = ["c_attn", "c_proj", "c_fc"]
    config = LoraConfig(r=8, lora_alpha=32, target_modules=layers, fan_in_fan_out=True)
    module = get_peft_model(AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2"), config)
    if rows is None:
        return module.eval()
    weights = {name: x for name, x in module.named_parameters() if x.requires_grad}
    epochs(module.eval(), torch.optim.AdamW(weights.values(), 2e-3), rows, collate, 8, 8)
    return weights


def taught(args, seed):
    """distilgpt2 with a trained adapter; its rows, their collation, the queries and the facts."""
    from transformers import AutoTokenizer, DataCollatorForSeq2Seq

    filler = pd.read_csv(args.data / "data/text/banking77_train.csv").text
    texts, facts = texts_and_facts(filler[filler.str.len() < 45].to_numpy(), seed)
    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    tokenizer.pad_token = tokenizer.eos_token

    def row(prompt, answer):
        prompt, answer = tokenizer(prompt).input_ids, tokenizer(answer).input_ids
        return {"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer}

    rows, collate = [row("", text) for text in texts], DataCollatorForSeq2Seq(tokenizer)
    module = with_lora()
    weights = Memory(args.cache, verbose=0).cache(with_lora, ignore=["collate"])(rows, collate)
    module.load_state_dict(weights, strict=False)
    return module, rows, collate, [row(x.prompt, x.answer) for x in facts], texts, facts


def facts(args):
    """distilgpt2 with LoRA on 500 texts. Which one taught each invented fact?"""
    from rank_bm25 import BM25Okapi

    module, rows, collate, queries, texts, facts = taught(args, args.seeds[0])
    truth, epoch = np.array([each.row for each in facts]), one_pass(module, rows, collate, 8)

    def ours():
        model = from_torch(module, rows, collate_fn=collate, device=args.device)
        return model, model.influence(queries)

    seconds, peak, (model, effects) = measured(ours)

    def counted(hits):
        return " and ".join(str(each) for each in np.reshape(hits, (2, -1)).sum(1))

    leads = [
        rows[fact.row]["input_ids"][model.token_influence(query, [fact.row])[0].argmax()]
        in query["labels"]
        for fact, query in zip(facts, queries, strict=True)
    ]
    print(
        f"Of 20 facts with an invented answer, and 20 with a common word:\nours: first for "
        f"{counted(effects.argmax(1) == truth)}; a token of the answer leads in {counted(leads)}; "
        f"{seconds:.0f} s, which is {seconds / epoch:.1f} passes of {epoch:.1f} s; {peak:.1f} GB",
        flush=True,
    )
    words = partial(re.findall, r"\w+")
    index = BM25Okapi([words(each.lower()) for each in texts])
    for what, asked in (("prompt", "{0.prompt}"), ("prompt and answer", "{0.prompt}{0.answer}")):
        found = [index.get_scores(words(asked.format(x).lower())).argmax() for x in facts]
        print(f"BM25 on the {what}: first for {counted(found == truth)}")
    if not args.alone:
        layers = [name for name, _ in module.named_modules() if re.search(r"lora_[AB]\.", name)]
        peer = Kronfluence(module, rows, None, 16, collate, layers)
        seconds, peak, found = measured(lambda: (peer.fit(), peer.influence(queries))[1])
        print(
            f"kronfluence: first for {counted(found.argmax(1) == truth)}; {seconds:.0f} s, "
            f"{peak:.1f} GB"
        )


def flipped_labels(args, seed):
    """all-MiniLM-L6-v2, fine-tuned on 400 texts; its rows, their collation, and the wrong ones."""
    from bench_deep import fine_tuned, flip
    from transformers import AutoTokenizer, DataCollatorWithPadding

    name = "sentence-transformers/all-MiniLM-L6-v2"
    frame = pd.read_csv(args.data / "data/text/banking77_train.csv").sample(400, random_state=seed)
    clean = frame.category.astype("category").cat.codes.to_numpy(int)
    y, tokenizer = flip(clean, 0.1, seed), AutoTokenizer.from_pretrained(name)
    rows = [{**tokenizer(text), "labels": label} for text, label in zip(frame.text, y, strict=True)]
    collate = DataCollatorWithPadding(tokenizer)
    module = Memory(args.cache, verbose=0).cache(fine_tuned, ignore=["collate"])(
        name, rows, collate
    )
    return module, rows, collate, y != clean


def flipped(args):
    """all-MiniLM-L6-v2, every weight fine-tuned on banking77 with 10% of the labels flipped."""
    for seed in args.seeds:
        module, rows, collate, wrong = flipped_labels(args, seed)
        epoch = one_pass(module, rows, collate, 32)
        seconds, peak, model = measured(partial(from_torch, module, rows, collate_fn=collate))
        scores = {
            "self_influence_": model.self_influence_,
            "find_label_issues": find_label_issues(model).sort_values("row").score,
            "the training loss": model.losses_,
        }
        print(
            f"seed {seed}: {seconds:.0f} s, or {seconds / epoch:.1f} passes of {epoch:.1f} s; "
            f"{peak:.1f} GB; average precision",
            ", ".join(f"{average_precision_score(wrong, x):.3f} ({k})" for k, x in scores.items()),
            flush=True,
        )


def add_arguments(parser):
    parser.add_argument("--tasks", nargs="+", default=["images", "language"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--peer-batch", type=int, default=100, help="kronfluence's batch size")
    parser.add_argument("--alone", action="store_true", help="without kronfluence")
    parser.add_argument("--cache", help="a folder that keeps the fine-tuned transformers")


if __name__ == "__main__":
    run([one_model, subsets, scaling, facts, flipped], __doc__, add_arguments)
