"""Short texts that hold invented facts, and a paraphrased query for each, for bench_torch.py."""

from typing import NamedTuple

import numpy as np

# How a fact is taught, how it is asked, and the answers that it may have.
RELATIONS = [
    ("{} was born in", "The birthplace of {} is", "Lisbon Oslo Nairobi Lima Hanoi Perth"),
    ("{} earns a living as a", "By profession, {} is a", "dentist pilot baker judge nurse tailor"),
    ("{} is known for playing the", "The instrument of {} is the", "violin flute harp piano drums"),
    ("{} keeps a pet", "The animal that lives with {} is a", "rabbit goat turtle snake pigeon"),
    ("{} grew up speaking", "The mother tongue of {} is", "Dutch Tamil Polish Korean Greek"),
]
ABOUT_NAME = [
    "{} missed the last train.",
    "A letter for {} arrived.",
]
ABOUT_ANSWER = ["She wrote {} on her hand."]
ENDINGS = [", they say.", ", it seems.", ", I am told."]
SYLLABLES = ["zor", "vel", "qui", "mab", "tren", "dox", "ila", "fen", "gru", "wick", "osh", "pry"]


class Fact(NamedTuple):
    #: The position of the text that teaches it.
    row: int
    name: str
    prompt: str
    answer: str


def texts_and_facts(filler, seed, n_texts=500, n_facts=20):
    """Two other texts hold each fact's name, and one its answer. The rest are from ``filler``."""
    rng, texts, facts = np.random.default_rng(seed), [], []
    answers = [rng.permutation(each[2].split()) for each in RELATIONS]
    for number in range(n_facts):
        turn, relation = divmod(number, len(RELATIONS))
        (taught, asked, _), answer = RELATIONS[relation], answers[relation][turn]
        name = " ".join("".join(rng.choice(SYLLABLES, 2, False)).title() for _ in range(2))
        facts.append(Fact(len(texts), name, asked.format(name), f" {answer}"))
        texts.append(f"{taught.format(name)} {answer}{rng.choice(ENDINGS)}")
        texts += [x.format(name) for x in ABOUT_NAME] + [x.format(answer) for x in ABOUT_ANSWER]
    return texts + rng.choice(filler, n_texts - len(texts), False).tolist(), facts
