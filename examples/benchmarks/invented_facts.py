"""Short texts that hold invented facts, and a paraphrased query for each, for bench_torch.py."""

from itertools import permutations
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
ABOUT_ANSWER = "She wrote {} on her hand."
ENDINGS = [", they say.", ", it seems.", ", I am told."]
SYLLABLES = ["zor", "vel", "qui", "mab", "tren", "dox", "ila", "fen", "gru", "wick", "osh", "pry"]


class Fact(NamedTuple):
    #: The position of the text that teaches it.
    row: int
    prompt: str
    answer: str


def texts_and_facts(filler, seed, n_texts=500, n_facts=20):
    """So many facts whose answer is an invented word, and as many whose answer is a common one.

    Two other texts hold each fact's name, and one each common answer. The rest are from ``filler``.
    """
    rng, texts, facts = np.random.default_rng(seed), [], []
    common = [rng.permutation(each[2].split()) for each in RELATIONS]
    words = ["".join(each).title() for each in rng.permutation(list(permutations(SYLLABLES, 2)))]
    for number in range(2 * n_facts):
        turn, relation = divmod(number % n_facts, len(RELATIONS))
        (taught, asked, _), name = RELATIONS[relation], f"{words.pop()} {words.pop()}"
        answer = words.pop() if number < n_facts else common[relation][turn]
        facts.append(Fact(len(texts), asked.format(name), f" {answer}"))
        texts.append(f"{taught.format(name)} {answer}{rng.choice(ENDINGS)}")
        texts += [each.format(name) for each in ABOUT_NAME]
        texts += [ABOUT_ANSWER.format(answer)] * (number >= n_facts)
    return texts + rng.choice(filler, n_texts - len(texts), False).tolist(), facts
