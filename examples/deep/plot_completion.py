"""
Which sentences and tokens caused a completion
==============================================

A small language model learns 96 sentences about twelve people, and then completes one that it
has never seen. :func:`~memorable.from_torch` finds the training sentences behind that completion,
and ``token_influence`` splits each one's effect among its words.

The model is trained here so that nothing is downloaded. For a Hugging Face model, the
:doc:`guide </guide/torch>` has the same steps.
"""

# %%
# The sentences
# -------------
# Each person's city is told in two of three ways. Labels of -100 mark the padding.

import matplotlib.pyplot as plt
import numpy as np
import torch
from torch import nn

from memorable import from_torch

people = ["Ada", "Bo", "Cy", "Dee", "Eli", "Fay", "Gus", "Hal", "Ivy", "Jo", "Kai", "Lea"]
cities = ["Oslo", "Lima", "Hanoi", "Perth", "Quito", "Dakar", "Riga", "Pune", "Bern", "Cork"]
cities += ["Kobe", "Baku"]
ways = ["{} lives in {} these days", "{} moved to {} last year", "{} has a house in {} now"]
others = [
    "{} missed the last train",
    "{} has a small dog",
    "{} works late these days",
    "{} moved the old piano",
]
sentences = []
for number, (person, city) in enumerate(zip(people, cities, strict=True)):
    sentences += [way.format(person, city) for way in ways if way != ways[number % 3]]
    sentences += [each.format(person) for each in others]
    sentences += [f"it rains in {city} now", f"the train to {city} is late"]
words = sorted({word for sentence in sentences for word in sentence.split()})


def encode(sentence):
    tokens = torch.tensor([words.index(word) for word in sentence.split()])
    padding = (0, 7 - len(tokens))
    return (
        nn.functional.pad(tokens[:-1], padding),
        nn.functional.pad(tokens[1:], padding, value=-100),
    )


x, y = map(torch.stack, zip(*map(encode, sentences), strict=True))

# %%
# The model, and an ordinary training loop
# ----------------------------------------


class LanguageModel(nn.Module):
    def __init__(self, width=32):
        super().__init__()
        self.word, self.place = nn.Embedding(len(words), width), nn.Embedding(6, width)
        self.qkv, self.head = nn.Linear(width, 3 * width), nn.Linear(width, len(words))

    def forward(self, tokens):
        hidden = self.word(tokens) + self.place(torch.arange(tokens.shape[1])[None])
        attended = nn.functional.scaled_dot_product_attention(
            *self.qkv(hidden).chunk(3, -1), is_causal=True
        )
        return self.head(hidden + attended)


torch.manual_seed(0)
module = LanguageModel()
optimizer = torch.optim.AdamW(module.parameters(), 0.01, weight_decay=1.0)
for _ in range(300):
    optimizer.zero_grad()
    nn.functional.cross_entropy(module(x).mT, y).backward()
    optimizer.step()

# %%
# A completion, and its causes
# ----------------------------
# The query is the prompt with the model's own completion. Only the completion has a label, so the
# effects are on its log-probability.

prompt = "Dee lives in"
tokens = torch.tensor([words.index(word) for word in prompt.split()])
answer = module(tokens[None])[0, -1].argmax()
query = tokens, torch.tensor([-100, -100, answer])
print(f"{prompt} [{words[answer]}]")

model = from_torch(module, (x, y))
(rows,), (effects,) = model.most_influential(query, k=6)
by_token = model.token_influence(query, rows)

# %%
# A blue word raised the completion's probability, and a red one lowered it. The first word of a
# sentence is not predicted, so it has no effect of its own.

figure, ax = plt.subplots(figsize=(7.5, 3), layout="constrained")
largest = np.abs(by_token).max()
colours = plt.cm.ScalarMappable(plt.Normalize(-largest, largest), "RdBu")
for line, (row, shares) in enumerate(zip(rows, by_token, strict=True)):
    for column, (word, share) in enumerate(zip(sentences[row].split(), [0, *shares], strict=False)):
        ax.barh(line, 0.96, 0.85, column, color=colours.to_rgba(share))
        ink = "white" if abs(share) > 0.6 * largest else "black"
        ax.text(column + 0.48, line, word, color=ink, ha="center", va="center", parse_math=False)
ax.set_yticks(range(len(rows)), [f"{each:+.3f}" for each in effects])
ax.set(xticks=[], ylabel="effect of the sentence", frame_on=False)
ax.set_title(f'Why "{prompt}" goes on with "{words[answer]}"', parse_math=False)
ax.invert_yaxis()
figure.colorbar(colours, ax=ax, label="effect of the word")
plt.show()
