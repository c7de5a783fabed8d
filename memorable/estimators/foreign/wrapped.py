"""The estimator that stands for a tree ensemble, or for a model with no formula."""

import copy
from numbers import Integral
from typing import Any, cast

import numpy as np
from sklearn.base import is_classifier
from sklearn.utils import indexable
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from memorable.devices import CPU, Array, as_output, to_tensor
from memorable.estimators.base import MemorableModel
from memorable.estimators.delegation import adopt_tags
from memorable.estimators.foreign import active_set
from memorable.estimators.foreign.adoption import Adoption, Kind, describe
from memorable.estimators.foreign.cloned import CloneFit, CloneTrainer, Table
from memorable.estimators.foreign.trees import TreeFit, TreeTrainer
from memorable.estimators.pipelines import fitted_copy
from memorable.estimators.refit import Params, as_trained
from memorable.exceptions import UnreliableScoresWarning
from memorable.families import trees
from memorable.fit import Data, Trainer
from memorable.fit.baseline import Match, baseline, match_of
from memorable.likelihoods import EachLabel, Gaussian, Likelihood, categorical
from memorable.rows import count_rows, like_training, row_index
from memorable.validation import (
    check_no_missing_targets,
    check_sample_weight,
    check_targets,
    encode_labels,
)


def _offered(name: str) -> Any:
    def has(self: "WrappedModel") -> bool:
        return hasattr(getattr(self, "estimator_", self.estimator), name)

    def call(self: "WrappedModel", X: Any) -> Array:
        return self._predict(X, name)

    call.__name__, call.__doc__ = name, f"Call ``{name}`` on ``estimator_``."
    return available_if(has)(call)


class WrappedModel(MemorableModel):
    """What ``from_fitted`` makes of trees, or of a model with no formula.

    ``estimator_`` is a copy of that model, and makes the predictions. Pickles name this class:
    never move it.
    """

    _fit: CloneFit
    device = "cpu"

    def __init__(self, estimator: Any) -> None:
        self.estimator = estimator

    predict_proba = _offered("predict_proba")
    predict_log_proba = _offered("predict_log_proba")
    decision_function = _offered("decision_function")

    def _likelihood_name(self) -> str:
        return "categorical" if is_classifier(self.estimator) else "gaussian"

    def _check_params(self) -> None:
        """The estimator checks its own."""

    def _read(self, X: Any, y: Any, sample_weight: Any) -> tuple[Data, Likelihood]:
        return read_rows(self.estimator, copy.deepcopy(X), y, sample_weight)

    def _tune(self, data: Data, likelihood: Likelihood) -> Trainer:
        return trainer_for(self.estimator, None, data, likelihood, {})

    def _keep(self, fit: CloneFit) -> None:
        self._fit, self.estimator_ = fit, fit.model
        for name in ("classes_", "n_features_in_", "feature_names_in_"):
            if hasattr(fit.model, name):
                setattr(self, name, getattr(fit.model, name))
        if fit.criteria:
            target = to_tensor(fit.data.target, CPU)
            self.residuals_ = as_output(fit.likelihood.residual(fit.latent(fit.rows), target))

    def _check_queries(self, X: Any) -> Table:
        check_is_fitted(self)
        return Table(like_training(indexable(X)[0], self._fit.data.X.values))

    def __sklearn_tags__(self) -> Any:
        return adopt_tags(super().__sklearn_tags__(), self.estimator)


def has_several_labels(model: Any, y: Any) -> bool:
    """Whether this is multi-label classification."""
    return is_classifier(model) and np.shape(y)[1:] not in ((), (1,))


def read_rows(model: Any, X: Any, y: Any, weight: Any) -> tuple[Data, Likelihood]:
    """The data as it is, with the likelihood under which the model's outputs are read."""
    X, y = indexable(X, y)
    check_no_missing_targets(y)
    rows, weight = Table(X), check_sample_weight(weight, count_rows(X))
    if not is_classifier(model):
        return Data(
            rows, Gaussian().encode(check_targets(y)), weight, index=row_index(X)
        ), Gaussian()
    if has_several_labels(model, y):
        return Data(
            rows, EachLabel().encode(check_targets(y)), weight, index=row_index(X)
        ), EachLabel()
    classes = np.asarray(model.classes_) if hasattr(model, "classes_") else np.unique(y)
    codes, likelihood = encode_labels(y, classes), categorical(len(classes))
    return Data(rows, likelihood.encode(codes), weight, codes, classes, row_index(X)), likelihood


def trainer_for(
    model: Any, y: Any, data: Data, likelihood: Likelihood, params: Params, why: str | None = None
) -> CloneTrainer:
    """What retrains this model. ``why`` is the setting that leaves it with no formula."""
    is_tree = trees.is_ensemble(model)
    why = why or ("several labels" if isinstance(likelihood, EachLabel) else None)
    why = why or (trees.obstacle(model) if is_tree else None)
    kind, (template, params) = (
        TreeTrainer if is_tree and not why else CloneTrainer,
        as_trained(model, params),
    )
    return kind(
        data, likelihood, "cpu", template, describe(model, why), params=params, y=copy.deepcopy(y)
    )


def adopt(
    fitted: Any, X: Any, y: Any, weight: Array | None, params: Params, why: str | None = None
) -> Adoption:
    """Wrap a copy of any fitted classifier or regressor."""
    data, likelihood = read_rows(fitted, copy.deepcopy(X), y, weight)
    trainer = trainer_for(fitted, y, data, likelihood, params, why)
    fit = trainer.fit_of(fitted_copy(fitted), data.weight, np.arange(len(data.weight)))
    model = WrappedModel(trainer.template)
    model.device_ = "cpu"
    model._keep(fit)
    if not (params or isinstance(likelihood, EachLabel)) and active_set.holds(fitted):
        sparse = active_set.ActiveSetTrainer(**vars(trainer)).fit_of(
            fit.model, fit.weight, fit.given
        )
        if sparse.follows_rows:
            model._keep(sparse)
    follows = fit.follows_rows if isinstance(fit, TreeFit) else True
    if follows:
        return Adoption(model, settled=lambda: True)
    match = match_of(fit)
    if follows is False and match is Match.EXACT:  # so the rows are right, and the formula is not
        again = cast(TreeFit, baseline(fit))
        if again.follows_rows:  # a booster from a file had lost some of its settings
            model._keep(again)
            return Adoption(model, settled=lambda: True)
        return adopt(fitted, X, y, weight, params, "leaves that its formula does not reproduce")
    if follows is False or match is Match.OFF:
        return Adoption(model, lambda: "its leaves do not hold the values that they give")
    caution, seed = None, fitted.random_state
    if match is not Match.EXACT and (
        isinstance(seed, Integral) or "sklearn" not in str(type(fitted))
    ):
        caution = UnreliableScoresWarning(
            "A refit with the same seed is near this model, but is not the same. That does no harm "
            "if the rows are only in another order. If fit was given more, such as an init_score, "
            "the effects are wrong until that is passed in params."
        )
    return Adoption(model, caution=caution, settled=lambda: match is Match.EXACT)


TREES = Kind(trees.is_ensemble, trees.obstacle, adopt, TreeFit)
