"""What is found about each row's label or target, whichever way it was predicted."""

from dataclasses import dataclass

from memorable.devices import Array


@dataclass(frozen=True)
class Judgement:
    """The scores of n rows."""

    #: Higher for a more suspect row, and NaN where nothing is known.
    scores: Array
    #: The chance that it is wrong, and NaN there too.
    probability: Array
    #: The model's own held-out labels or targets; and the likeliest true ones.
    predicted: Array
    suggested: Array
    #: The score past which a row is worth a look.
    threshold: float
    #: Whether a row that is not suspected may be called right.
    vouched: Array | bool = True
    #: Whether any split held the row out.
    judged: Array | bool = True
