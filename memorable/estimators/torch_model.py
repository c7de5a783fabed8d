"""What ``from_torch`` returns."""

from collections.abc import Callable, Iterator
from typing import Any, Self

import numpy as np
from sklearn.utils import Tags, TargetTags
from torch import nn
from tqdm.auto import tqdm

from memorable.devices import Array
from memorable.families.gradients.attribution import Attribution
from memorable.families.gradients.batches import as_queries
from memorable.families.gradients.precision import without_autocast
from memorable.families.gradients.tokens import token_slopes
from memorable.families.net.randomness import undisturbed
from memorable.memory import explaining_shortage, require_memory
from memorable.ranking import top_rows
from memorable.samples import Samples
from memorable.validation import bar_options, check_number, check_option

_FEWER = "Ask about fewer queries, or use most_influential."


class TorchModel:  # pickles name it: never move it
    """The effects of a torch model's training rows. Get one from :func:`~memorable.from_torch`.

    Queries come in any of the forms that the training rows may have, and are collated as those are.
    One row alone is one query. A classifier's query without a label takes the predicted class.

    Attributes
    ----------
    self_influence_ : ndarray of shape (n_rows,)
        How much each row lowers its own loss. Wrong labels and memorised rows are high.
    losses_ : ndarray of shape (n_rows,)
        Each row's loss.
    parameters_ : list of str
        The names of the weights that were used.
    output_ : {"margin", "minus the loss", "measure"}
        What the effects are on.
    """

    def __init__(
        self,
        parts: list[Attribution],
        retrain: Callable[[Array, int], nn.Module] | None,
        verbose: bool,
    ) -> None:
        self.attributions, self.retrain, setup = parts, retrain, parts[0].setup
        self._verbose, self._checksums = verbose, [each.setup.reader.checksum() for each in parts]
        self.self_influence_ = np.mean([each.own_effects for each in parts], 0)
        self.losses_ = np.mean([each.losses for each in parts], 0)
        self.parameters_ = list(setup.reader.names)
        default = "margin" if setup.classifies else "minus the loss"
        self.output_ = default if setup.measure is None else "measure"

    @explaining_shortage("Influence", _FEWER)
    @undisturbed()
    @without_autocast()
    def influence(self, queries: Any, y: Any = None) -> Array:
        """Estimate each query's measure with each training row, minus without it.

        Parameters
        ----------
        queries : Dataset, DataLoader, list of rows, dict of columns or tuple of arrays
            The rows to explain.
        y : array-like of shape (n_queries, ...), default=None
            Their labels, if the training rows are ``(x, y)`` and ``queries`` holds only ``x``.

        Returns
        -------
        influence : ndarray of shape (n_queries, n_rows)
            Positive where a row raises the measure. Trust its order more than its scale.
        """
        rows = self.as_queries(queries, y)
        shape = len(rows), len(self.losses_)
        require_memory(8 * shape[0] * shape[1], f"The influence on {shape[0]:,} queries", _FEWER)
        found = np.empty(shape)
        for part, effects in self._effects(rows):
            found[part] = effects
        return found

    @explaining_shortage("Influence", "Lower k.")
    @undisturbed()
    @without_autocast()
    def most_influential(
        self, queries: Any, k: int = 10, y: Any = None, *, order: str = "absolute"
    ) -> tuple[Array, Array]:
        """Find the training rows with the most ``influence`` on each query.

        Parameters
        ----------
        queries, y
            As in ``influence``.
        k : int, default=10
            How many rows for each query, or all of them where there are fewer.
        order : {"absolute", "helpful", "harmful"}, default="absolute"
            A helpful row raises the measure, and a harmful one lowers it.

        Returns
        -------
        rows : ndarray of int of shape (n_queries, k)
            Positions in the training data, the most influential first.
        effects : ndarray of shape (n_queries, k)
            Their entries of ``influence``.
        """
        keys: dict[str, Any] = {"absolute": np.abs, "helpful": np.positive, "harmful": np.negative}
        check_number("k", k, at_least=0, integer=True)
        check_option("order", order, keys)
        rows, effects = [], []
        for _, found in self._effects(self.as_queries(queries, y)):
            rows.append(np.array([top_rows(keys[order](each), k) for each in found]))
            effects.append(np.take_along_axis(found, rows[-1], 1))
        return np.concatenate(rows), np.concatenate(effects)

    @explaining_shortage("The influence of tokens", "Choose fewer parameters in from_torch.")
    @undisturbed()
    @without_autocast()
    def token_influence(self, query: Any, rows: Any) -> list[Array]:
        """Split some training rows' effects on one query among their tokens.

        Where the loss is given for each token, as by default for a language model, a token's share
        is what learning to predict it did. Where a row has one loss, as for a classifier, it is
        the share that comes from the layers' work at that input token.

        Parameters
        ----------
        query : one row
            As in ``influence``.
        rows : array-like of int
            Positions in the training data.

        Returns
        -------
        effects : list of ndarray
            For each row, an array that sums to its ``influence``, shaped as its loss or its tokens.
            By default entry t belongs to label t, so a causal model's first token has 0.
        """
        asked, rows, data = (
            self.as_queries(query),
            np.atleast_1d(rows),
            self.attributions[0].plan.rows,
        )
        if len(asked) != 1:
            raise ValueError(f"token_influence takes one query; got {len(asked)}.")
        valid = (
            rows.ndim == 1 and rows.dtype.kind in "iu" and ((rows >= 0) & (rows < len(data))).all()
        )
        if rows.size and not valid:
            raise ValueError(f"rows must be a list of positions from 0 to {len(data) - 1}.")
        found: list[Any] = [0] * len(rows)
        for part in self.attributions:
            for number, (step, effect) in enumerate(part.readouts(asked, rows)):
                slopes = token_slopes(part.setup, data[rows[[number]]], step)
                if abs(slopes.sum() - effect) > 0.2 * np.abs(slopes).sum() + 1e-6:
                    raise ValueError(
                        f"The tokens of row {rows[number]} do not add up to its effect. Has the "
                        "row or the loss changed since from_torch was called?"
                    )
                found[number] += slopes / len(self.attributions)
        return found

    def check_unchanged(self) -> None:
        """Refuse modules that are no longer those whose rows were sketched.

        :meta private:
        """
        if [each.setup.reader.checksum() for each in self.attributions] != self._checksums:
            raise ValueError(
                "The module's weights have changed since from_torch was called. Call it again, or "
                "give it a copy of a module that is still being trained."
            )

    @undisturbed()
    @without_autocast()
    def as_queries(self, queries: Any, y: Any = None) -> Samples:
        """Checked queries, each with a label if the default margin needs one.

        :meta private:
        """
        self.check_unchanged()
        setup = self.attributions[0].setup
        rows = as_queries(queries, y, self.attributions[0].plan.rows)
        setup.check_measure(rows)
        # Every module, retrained or not, is then asked about the same class.
        return setup.labelled(rows) if self.output_ == "margin" else rows

    def _effects(self, queries: Samples) -> Iterator[tuple[slice, Array]]:
        groups, options = self.attributions[0].plan.groups(len(queries)), bar_options(self._verbose)
        for some in tqdm(groups, "Queries", unit="group", delay=5, leave=False, **options):
            each = (x.effects(x.setup.measured, queries[some]) for x in self.attributions)
            yield some, sum(each, np.zeros(())) / len(self.attributions)

    def __sklearn_clone__(self) -> Self:
        return self

    def __sklearn_tags__(self) -> Tags:
        return Tags(None, TargetTags(required=False))

    def __repr__(self) -> str:
        name, count = (
            type(self.attributions[0].setup.reader.module).__name__,
            len(self.attributions),
        )
        return f"<TorchModel of {f'{count} x ' * (count > 1)}{name}, {len(self.losses_):,} rows>"
