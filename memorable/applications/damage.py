"""Memory damage: what a model loses when it is retrained without its memorable rows."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from sklearn.base import BaseEstimator, clone, is_classifier
from sklearn.metrics import accuracy_score, check_scoring, r2_score
from sklearn.utils import check_consistent_length, check_random_state, get_tags, indexable
from sklearn.utils.metaestimators import available_if
from sklearn.utils.parallel import Parallel, delayed
from tqdm.auto import tqdm

from memorable.devices import Array
from memorable.estimators.base import scoring_on_demand
from memorable.estimators.refit import check_retrainable, refit
from memorable.estimators.unwrap import Parts, Subject, unwrap
from memorable.families.net.randomness import undisturbed
from memorable.fit import CRITERIA, Fit, HasScores, require
from memorable.fit.baseline import baseline
from memorable.ranking import top_rows
from memorable.rows import count_rows, in_row_order, like_training, own_copy
from memorable.samples import with_targets
from memorable.validation import (
    bar_options,
    check_flag,
    check_number,
    check_option,
    check_sample_weight,
)

if TYPE_CHECKING:
    import pandas as pd


def memory_damage(
    estimator: Any,
    X: Any = None,
    y: Any = None,
    *,
    X_test: Any,
    y_test: Any,
    criteria: Any = None,
    fractions: Any = (0.05, 0.1, 0.2, 0.4),
    orders: Any = ("most", "least"),
    per_class: bool = False,
    n_random: int = 5,
    n_repeats: int = 1,
    scoring: str | Callable[..., float] | None = None,
    sample_weight: Any = None,
    freeze: bool = True,
    n_jobs: int | None = None,
    verbose: bool = True,
    random_state: Any = None,
) -> "pd.DataFrame":
    """Remove rows in order of memorability, retrain, and score on a fixed test set.

    Rows are ranked once, by the model fitted on all of them. Read more in the
    :ref:`guide <damage>`.

    Parameters
    ----------
    estimator : estimator or Pipeline
        Any classifier or regressor, or a Pipeline or search that ends in one. If it is not
        fitted, a clone is fitted on ``X`` and ``y``.
    X, y : array-like, default=None
        The training rows and their labels or targets. A fitted estimator of this package does
        not need them, unless ``freeze=False``.
    X_test, y_test : array-like
        The rows to score on.
    criteria : str, list of str or dict, default=None
        Criteria of ``memorability``, or a dict from names to scores of your own, one per training
        row; a pandas Series is matched by its index. By default ``"residual"``, ``"leverage"``
        and, unless the likelihood is Gaussian, ``"lambda"``. Models from other libraries have
        :ref:`some of these <foreign-jobs>`.
    fractions : list of float, default=(0.05, 0.1, 0.2, 0.4)
        The shares of the rows to remove, each under 1. Rows of weight 0 do not count. 0 is added.
    orders : str or list of str, default=("most", "least")
        Remove the ``"most"`` memorable rows first, the ``"least"`` memorable first, or each.
    per_class : bool, default=False
        Remove the same share of every class, in the random orders too.
    n_random : int, default=5
        The random orders that make the baseline and its spread.
    n_repeats : int, default=1
        The seeds to train each ranked removal with. A convex model needs one, and ignores this
        unless ``freeze=False``.
    scoring : str or callable, default=None
        As in :func:`~sklearn.model_selection.cross_val_score`; by default, accuracy or R².
    sample_weight : array-like of shape (n_rows,), default=None
        For an estimator that is not fitted yet, or those that another library's was fitted with.
    freeze : bool, default=True
        Hold all that was tuned on the full data, and the steps of a Pipeline, fixed. A network
        starts afresh and takes as many steps as it did on all rows. With ``False``, a clone of
        the whole estimator is fitted on the rows that are left.
    n_jobs : int, default=None
        The joblib workers that retrain; -1 is one per core.
    verbose : bool, default=True
        Show a progress bar once retraining has taken two seconds.
    random_state : int, RandomState or None, default=None
        Decides the random orders and the seeds of retraining. The default gives the same result
        each time.

    Returns
    -------
    table : DataFrame
        One line per point of a curve, with the columns ``criterion`` and ``order`` (both
        ``"random"`` for the baseline), ``fraction``, ``n_removed``, ``repeat`` and ``score``.
        :class:`~memorable.plotting.DamageDisplay` draws it.

    Examples
    --------
    >>> from sklearn.datasets import load_digits
    >>> from memorable import MemorableLogistic, memory_damage
    >>> X, y = load_digits(return_X_y=True)
    >>> X, y = X / 16, y % 2
    >>> table = memory_damage(
    ...     MemorableLogistic(), X[:900], y[:900], X_test=X[900:], y_test=y[900:],
    ...     criteria="leverage", fractions=[0.4], random_state=0,
    ... )
    >>> table[table.fraction > 0].groupby("order").score.mean().idxmin()
    'most'
    """
    import pandas as pd

    parts = Parts.of(estimator, sample_weight)
    template = parts.model
    criteria, shares, orders = _criteria(criteria), _shares(fractions), _listed(orders)
    for order in orders:
        check_option("Each of orders", order, ("most", "least"))
    check_number("n_random", n_random, at_least=0, integer=True)
    check_number("n_repeats", n_repeats, at_least=1, integer=True)
    check_flag("per_class", per_class)
    check_flag("freeze", freeze)
    if per_class and not is_classifier(template):
        raise ValueError("per_class=True needs a classifier.")
    if not (scoring is None or isinstance(scoring, str) or callable(scoring)):
        raise ValueError(f"scoring must be one scorer's name or a callable; got {scoring!r}.")
    if not (n_random or (orders and criteria != {})):
        raise ValueError("There is nothing to measure: give criteria and orders, or n_random.")
    (X, y), (X_test, y_test) = with_targets(X, y), with_targets(X_test, y_test)
    if X_test is None or y_test is None:
        raise ValueError("X_test and y_test are needed, to score each retrained model on.")
    check_consistent_length(X_test, y_test)
    scoring = scoring or ("accuracy" if is_classifier(template) else "r2")
    scorer = check_scoring(template, scoring)
    generator = check_random_state(0 if random_state is None else random_state)
    if not freeze and (X is None or y is None or parts.fitted):
        # A fitted model does not say which sample weights it was given, so a clone could differ.
        raise ValueError("freeze=False needs an unfitted estimator, X and y.")

    subject = unwrap(parts, X, y)
    criteria = _usual_criteria(require(subject.fit, HasScores)) if criteria is None else criteria
    trial = _Removal(subject, scorer, X_test, y_test)
    trial.score(Retrained(subject, subject.fit))  # a bad test set fails before any retraining
    if not freeze:
        check_retrainable(estimator)
        weight = None if sample_weight is None else check_sample_weight(sample_weight, len(y))
        X, y = indexable(X, y)
        trial = _Removal(
            subject, scorer, like_training(X_test, X), y_test, (clone(estimator), X, y, weight)
        )
    elif parts.fitted:
        baseline(subject.fit)  # to hear of it, if refits would be of another training
    seeded = subject.fit.trainer.stochastic or not freeze
    seeds = generator.randint(2**30, size=max(n_random, n_repeats)).tolist()
    rankings = _rankings(subject, criteria, orders, n_repeats if seeded else 1)
    for repeat in range(n_random):
        rankings["random", "random", repeat] = generator.permutation(subject.present)

    # Curves share their first point, which is trained once for each seed.
    lines, fits = [], {}
    groups = subject.fit.data.codes if per_class else None
    for (name, order, repeat), ranking in rankings.items():
        for share in shares:
            rows, seed = _first(ranking, share, groups), seeds[repeat] if seeded else None
            key = (name, order, repeat, len(rows)) if len(rows) else seed
            fits[key] = rows, seed
            lines.append((name, order, share, len(rows), repeat, key))
    results = Parallel(n_jobs, return_as="generator")(delayed(trial)(*fit) for fit in fits.values())
    progress = tqdm(
        results, "Retraining", len(fits), unit="fit", delay=2, leave=False, **bar_options(verbose)
    )
    scores = dict(zip(fits, progress, strict=True))
    table = pd.DataFrame(
        [(*line, scores[key]) for *line, key in lines],
        columns=["criterion", "order", "fraction", "n_removed", "repeat", "score"],
    )
    table.attrs["scoring"] = "score" if callable(scoring) else scoring
    return table


@dataclass(frozen=True)
class _Removal:
    """Retrains without some rows, and scores. It is sent to the workers."""

    subject: Subject
    scorer: Callable[..., float]
    X_test: Any
    y_test: Any
    #: The estimator to clone, ``X``, ``y`` and their weights, if nothing is to be held fixed.
    afresh: tuple[Any, Any, Any, Array | None] | None = None

    def __call__(self, rows: Array, seed: int | None) -> float:
        subject = self.subject
        if self.afresh is None:
            return self.score(Retrained(subject, subject.fit.without(rows, seed)))
        estimator, X, y, weight = self.afresh
        kept = np.delete(np.arange(count_rows(X)), subject.positions[rows])
        with scoring_on_demand():
            return self.score(refit(estimator, X, y, weight, seed, rows=kept))

    @undisturbed()
    def score(self, fitted: Any) -> float:
        return float(self.scorer(fitted, own_copy(self.X_test), self.y_test))


def _listed(values: Any) -> list[Any]:
    return list(values) if np.iterable(values) and not isinstance(values, str) else [values]


def _usual_criteria(fit: HasScores) -> dict[str, Array | None]:
    usual = ["residual", "leverage"] + ([] if fit.likelihood.quadratic else ["lambda"])
    if not fit.criteria:
        raise ValueError(
            "A classifier with no predict_proba or decision_function has no score to rank its rows "
            "by. Give scores of your own as criteria."
        )
    return dict.fromkeys(name for name in usual if name in fit.criteria)


def _criteria(criteria: Any) -> dict[str, Array | None] | None:
    """Each criterion's name, with its scores if the user gave them."""
    if criteria is None:
        return None
    if not isinstance(criteria, Mapping):
        for name in _listed(criteria):
            check_option("Each of criteria", name, CRITERIA)
        return dict.fromkeys(_listed(criteria))
    if "random" in criteria:
        raise ValueError("The name 'random' is taken by the baseline; rename that criterion.")
    return dict(criteria)


def _shares(fractions: Any) -> list[float]:
    for fraction in _listed(fractions):
        check_number("Each of fractions", fraction, at_least=0, below=1)
    return sorted({0.0, *map(float, _listed(fractions))})


def _rankings(
    subject: Subject, criteria: dict[str, Array | None], orders: list[str], n_repeats: int
) -> dict[tuple[str, str, int], Array]:
    """The model's rows in the order of their removal, for each curve and repeat."""
    present, rankings = subject.present, {}
    n_rows = subject.n_given
    for name, given in criteria.items():
        if given is not None and n_rows is None:
            raise ValueError("Scores of your own need X, when a sampler has dropped rows.")
        if given is not None:
            given = np.asarray(in_row_order(given, subject.index, f"criteria[{name!r}]"), float)
        if given is not None and given.shape != (n_rows,):
            raise ValueError(f"criteria[{name!r}] has shape {given.shape}, not ({n_rows},).")
        scores = subject.model.memorability(name) if given is None else given[subject.positions]
        for order in orders:
            signed = scores[present] if order == "most" else -scores[present]
            ranking = present[top_rows(signed, len(present))]
            rankings.update({(name, order, repeat): ranking for repeat in range(n_repeats)})
    return rankings


def _first(ranking: Array, share: float, groups: Array | None) -> Array:
    """The leading ``share`` of a ranking, or of each group in it. One row always stays."""
    if groups is None:
        return ranking[: min(round(share * len(ranking)), len(ranking) - 1)]
    own = groups[ranking]
    return np.concatenate([_first(ranking[own == group], share, None) for group in np.unique(own)])


def _method(name: str) -> Callable[..., Array]:
    def call(self: "Retrained", X: Any) -> Array:
        return self.refit.predict(self.subject.rows(X), name)

    call.__name__ = name
    method: Callable[..., Array] = available_if(lambda self: name in self.refit.methods)(call)
    return method


class Retrained(BaseEstimator):  # type: ignore[misc]
    """The user's fitted steps, then a refit."""

    def __init__(self, subject: Subject, refit: Fit) -> None:
        self.subject, self.refit = subject, refit
        if refit.likelihood.classifies:
            self.classes_ = refit.data.classes

    predict = _method("predict")
    predict_proba = _method("predict_proba")
    predict_log_proba = _method("predict_log_proba")
    decision_function = _method("decision_function")

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The accuracy, or R²."""
        metric = accuracy_score if self.refit.likelihood.classifies else r2_score
        return float(metric(y, self.predict(X), sample_weight=sample_weight))

    def __sklearn_tags__(self) -> Any:
        return get_tags(self.subject.model)
