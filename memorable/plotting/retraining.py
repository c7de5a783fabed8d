"""Predicted outputs against those of real retraining."""

from typing import Any, Self

import numpy as np
from sklearn.base import is_classifier
from sklearn.metrics import r2_score
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted

from memorable import fit as ability
from memorable.datamodel import LocalDatamodel
from memorable.devices import CPU, Array, to_numpy, to_tensor
from memorable.estimators.unwrap import Subject, unwrap
from memorable.fit.outputs import QueryOutput, resolve_output
from memorable.plotting.base import BLUE, PLAIN, Display, require
from memorable.ranking import top_rows
from memorable.validation import check_number

_MOST_POINTS = 20_000


class RetrainingDisplay(Display):
    """How well a datamodel, or the leave-one-out formula, predicts real retraining.

    Both axes show changes, since the outputs themselves would agree under any estimate. Make one
    with :meth:`from_estimator`.

    Parameters
    ----------
    predicted, retrained : ndarray
        The changes, in matching shapes.
    name : str, default="change in output"
        What changes, for the axes' labels.

    Attributes
    ----------
    ax_ : matplotlib Axes
        The Axes that was drawn on.
    figure_ : matplotlib Figure
        Its figure.
    scatter_ : PathCollection
        The points, or a sample of 20,000 of them. The R² in the legend is of all.

    Examples
    --------
    >>> import numpy as np
    >>> from sklearn.datasets import load_diabetes
    >>> from memorable import MemorableRidge
    >>> from memorable.plotting import RetrainingDisplay
    >>> X, y = load_diabetes(return_X_y=True)
    >>> display = RetrainingDisplay.from_estimator(MemorableRidge(), X, y, random_state=0)
    >>> np.allclose(display.predicted, display.retrained)
    True
    """

    def __init__(
        self, predicted: Array, retrained: Array, *, name: str = "change in output"
    ) -> None:
        self.predicted, self.retrained, self.name = predicted, retrained, name

    @classmethod
    def from_estimator(
        cls,
        estimator: Any,
        X: Any = None,
        y: Any = None,
        *,
        query: int | None = None,
        n_rows: int = 20,
        random_state: Any = None,
        ax: Any = None,
    ) -> Self:
        """Compare predictions with retraining, and draw one against the other.

        Parameters
        ----------
        estimator : LocalDatamodel, estimator or Pipeline
            For a fitted datamodel, each point is one query on one held-out subset, less that
            query's mean retrained output; nothing is trained. For one of this package's models,
            each point is a row's own margin or latent with it minus without it, by one refit.
        X, y : array-like, default=None
            Training rows and their labels or targets, for a model that is not fitted.
        query : int, default=None
            Show only this one of a datamodel's queries.
        n_rows : int, default=20
            The rows of a model to refit without: half of them those with the largest predicted
            change, and half at random.
        random_state : int, RandomState or None, default=None
            Draws those rows. The default gives the same result each time.
        ax : matplotlib Axes, default=None
            Where to draw; by default, in a new figure.

        Returns
        -------
        display : RetrainingDisplay
            Already drawn.
        """
        require()
        if isinstance(estimator, LocalDatamodel):
            check_is_fitted(estimator)
            name = f"{estimator.output_}, less its mean"
            return cls(*_held_out(estimator, query), name=name).plot(ax)
        if query is not None:
            raise ValueError("query is for a datamodel; a model is checked on its own rows.")
        check_number("n_rows", n_rows, at_least=2, integer=True)
        generator = check_random_state(0 if random_state is None else random_state)
        subject = unwrap(estimator, X, y)
        output = resolve_output("auto", is_classifier(subject.model))
        changes = _left_out(subject, output, n_rows, generator)
        return cls(*changes, name=f"effect of a row on its own {output}").plot(ax)

    def plot(self, ax: Any = None) -> Self:
        """Draw the points and the diagonal.

        Parameters
        ----------
        ax : matplotlib Axes, default=None
            Where to draw; by default, in a new figure.

        Returns
        -------
        display : RetrainingDisplay
            This object.
        """
        ax = self._axes(ax, (4.8, 4.8))
        points = np.c_[np.ravel(self.predicted), np.ravel(self.retrained)]
        label = f"R² = {r2_score(points[:, 1], points[:, 0]):.3f}"
        if len(points) > _MOST_POINTS:
            points = np.random.default_rng(0).choice(points, _MOST_POINTS, replace=False)
        crowding = float(np.clip(300 / len(points), 0.2, 1))
        self.scatter_ = ax.scatter(*points.T, s=30 * crowding, alpha=crowding, color=BLUE, lw=0)
        ax.axline((0, 0), slope=1, color="black", lw=0.8, ls="--", label="perfect prediction")
        ax.update_datalim([[points.min()] * 2, [points.max()] * 2])
        ax.autoscale_view()
        ax.set_xlabel(f"predicted {self.name}", **PLAIN)
        ax.set_ylabel(f"retrained {self.name}", **PLAIN)
        ax.set_aspect("equal")
        ax.legend(title=label, loc="upper left")
        return self


def _held_out(datamodel: LocalDatamodel, query: int | None) -> tuple[Array, Array]:
    predicted, retrained = datamodel.validation_predicted_, datamodel.validation_retrained_
    if len(retrained) < 2:
        raise ValueError(
            "The datamodel held out no subsets. Fit it with n_validation of 2 or more."
        )
    check_number("query", query, at_least=0, below=len(retrained[0]), integer=True, also=[None])
    if query is not None:
        predicted, retrained = predicted[:, query], retrained[:, query]
    return predicted - retrained.mean(0), retrained - retrained.mean(0)


def _left_out(subject: Subject, output: str, n_rows: int, generator: Any) -> tuple[Array, Array]:
    fit = ability.require(subject.fit, ability.HasPosterior)
    measure = QueryOutput(output, fit.likelihood, to_tensor(fit.data.target, CPU))
    full = measure(fit.scores.linearization.latent)
    predicted = to_numpy(full - measure(fit.scores.loo_latent))
    rows = subject.present[np.isfinite(predicted[subject.present]).all(1)]
    rows = rows[top_rows(abs(predicted[rows]).max(1), len(rows))]
    rows = np.r_[rows[: n_rows // 2], generator.permutation(rows[n_rows // 2 :])][:n_rows]
    if fit.trainer.stochastic:  # another library's first seed is not known, so train at ours
        full = measure(fit.refit(fit.weight).latent(fit.rows).cpu())
    latent = to_numpy(fit.scores.linearization.latent).copy()
    latent[rows] = fit.refit_each(rows, "latent").reshape(len(rows), -1)
    return predicted[rows], to_numpy(full - measure(to_tensor(latent, CPU)))[rows]
