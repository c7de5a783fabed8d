"""What is found about each row's label or target, whichever way it was predicted."""

from dataclasses import dataclass

from memorable.devices import Array


@dataclass(frozen=True)
class Judgement:
    """The scores of n rows."""

    #: Higher for a more suspect row, and NaN where nothing is known.
    scores: Array
    #: A label, or the predicted targets.
    suggested: Array
    #: The default score past which a row is probably wrong.
    threshold: float
    #: Whether a row that is not suspected may be called right.
    vouched: Array | bool = True
