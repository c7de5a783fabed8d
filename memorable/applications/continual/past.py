"""``MemorablePast``."""

from typing import Any, Self

import numpy as np
import torch
from sklearn.base import MetaEstimatorMixin, is_classifier
from sklearn.metrics import accuracy_score, r2_score
from sklearn.utils import Bunch
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from memorable.applications.continual.batch_checks import read_batch
from memorable.applications.continual.settings import (
    PastSettings,
    checked_model,
    criterion_used,
    entropy,
    has_boundaries,
)
from memorable.applications.continual.stream import Stream
from memorable.devices import CPU, Array, as_output, resolve_device, to_numpy, to_tensor
from memorable.estimators.base import likelihood_name
from memorable.estimators.delegation import adopt_tags
from memorable.estimators.inputs import check_like
from memorable.estimators.staged import input_form
from memorable.estimators.state import VersionedEstimator, all_or_nothing, forget_fit
from memorable.likelihoods import categorical


class MemorablePast(MetaEstimatorMixin, VersionedEstimator):  # type: ignore[misc]
    """Learn one batch at a time, and keep a fixed number of memorable rows in place of the past.

    With **task boundaries**, each call to ``partial_fit`` is a task. A network keeps some rows of
    each task, and holds its function on them while it learns the next ones. In a **stream**, any
    family is fitted on the memory and the batch, and a part of those rows is kept.
    Read more in the :doc:`guide </guide/continual>`.

    Parameters
    ----------
    estimator : MemorableRidge, MemorableLogistic, MemorableGLM, MemorableGP or MemorableNet
        The model, with its own settings for training and its device. It is cloned.
    memory_size : int
        The number of rows kept, in all. Tasks share it evenly, and so do the classes of a task.
        It may be changed between calls, and may be 0 with task boundaries.
    criterion : {"lambda", "coverage", "leverage", "random"}, default="lambda"
        What makes a row worth keeping. ``"coverage"`` picks rows that stand for all the others,
        and is the best for a small memory. Leverage takes the place of lambda in a stream, and
        under a Gaussian likelihood. ``"random"`` is a baseline.
    boundaries : "auto" or bool, default="auto"
        Whether each call is a task, which needs a ``MemorableNet``. ``"auto"`` is true for one.
    multi_head : bool, default=False
        Tasks only. Train each task's softmax over that task's own classes, for when the task will
        be known at prediction: pass its ``classes`` to ``predict``. Otherwise all compete.
    tau : float, default=100.0
        Tasks only. How firmly the function is held on the memory. Raise it if earlier tasks are
        forgotten, and lower it if new ones are not learned.
    anchor : float, default=1.0
        Tasks only. How firmly each weight is held, in units of its curvature on earlier tasks.
        This covers what a small memory misses. Tasks that are learned with hardly an error leave
        little curvature, and do best with 100 or more.
    hold : {"latent", "mean"}, default="latent"
        Tasks only. Hold the logits, or the probabilities (for a regressor, the expected target).
        ``"mean"`` with ``anchor=0`` is the penalty of Pan et al. (2020).
    random_state : int, RandomState, Generator or None, default=None
        Seeds the draws and the training, together with the estimator's own. Either is enough to
        make the result repeatable.

    Attributes
    ----------
    memory_ : Bunch
        The kept rows, with one entry for each in:

        - ``X``, ``y``: the row and its label or target, as they were given.
        - ``position``: its place among all the rows seen.
        - ``batch``: the call that brought it, from 0.
        - ``weight``: its sample weight; in a stream, the weight of all the rows it stands for.
        - ``target``: what it holds the model to. For tasks, the latent just after its task. In a
          stream, a target or class probabilities that make up for the rows that were dropped.
    module_ : torch.nn.Module
        Tasks only. A copy of the network, on the CPU and in eval mode.
    estimator_ : estimator or None
        Streams only. The fit on the last batch and the memory before it, which predicts. Its
        classes are positions in ``classes_``. ``None`` while only one class has been seen.
    criterion_ : str
        The criterion that was used.
    classes_ : ndarray of shape (n_classes,)
        The labels of a classifier.
    n_batches_, n_rows_seen_ : int
        The calls so far, and the rows in them.
    n_features_in_ : int
        The number of features.
    feature_names_in_ : ndarray of shape (n_features,)
        Their names, if ``X`` had them.

    Examples
    --------
    A stream that brings one class after another:

    >>> from sklearn.datasets import load_iris
    >>> from memorable import MemorableLogistic, MemorablePast
    >>> X, y = load_iris(return_X_y=True)
    >>> past = MemorablePast(MemorableLogistic(), memory_size=20, random_state=0)
    >>> for start in range(0, 150, 25):
    ...     rows = slice(start, start + 25)
    ...     _ = past.partial_fit(X[rows], y[rows], classes=[0, 1, 2])
    >>> past.memory_.X.shape
    (20, 4)
    >>> past.score(X, y) > 0.9
    True
    """

    classes_: Array
    #: A ``Tasks`` or a ``Stream``.
    _state: Any

    def __init__(
        self,
        estimator: Any,
        *,
        memory_size: int,
        criterion: str = "lambda",
        boundaries: bool | str = "auto",
        multi_head: bool = False,
        tau: float = 100.0,
        anchor: float = 1.0,
        hold: str = "latent",
        random_state: Any = None,
    ) -> None:
        self.estimator = estimator
        self.memory_size = memory_size
        self.criterion = criterion
        self.boundaries = boundaries
        self.multi_head = multi_head
        self.tau = tau
        self.anchor = anchor
        self.hold = hold
        self.random_state = random_state

    @all_or_nothing
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Forget everything, and learn these rows as the first task or batch.

        Parameters
        ----------
        X : array-like of shape (n_rows, n_features)
            Rows, in any form that the estimator takes.
        y : array-like of shape (n_rows,) or (n_rows, n_targets)
            Labels or targets. Later batches may hold no other classes.
        sample_weight : array-like of shape (n_rows,), default=None
            Non-negative weights. A row of weight 0 is never kept.

        Returns
        -------
        self : object
            The fitted estimator. If fitting fails, it is left as it was.
        """
        forget_fit(self, "_state")
        self._learn(X, y, None, sample_weight)
        return self

    @all_or_nothing
    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """Learn one more task or batch, and update the memory.

        Parameters
        ----------
        X : array-like of shape (n_rows, n_features)
            Rows, with the columns of the first call.
        y : array-like of shape (n_rows,) or (n_rows, n_targets)
            Labels or targets. Any of the classes may be missing.
        classes : array-like of shape (n_classes,), default=None
            Every label that will ever come. The first call needs it unless its ``y`` has them all.
        sample_weight : array-like of shape (n_rows,), default=None
            Non-negative weights. A row of weight 0 is never kept.

        Returns
        -------
        self : object
            The updated estimator. If the call fails, it is left as it was.
        """
        self._learn(X, y, classes, sample_weight)
        return self

    def predict(self, X: Any, classes: Any = None) -> Array:
        """Predict the most probable class, or the expected target.

        Parameters
        ----------
        X : array-like of shape (n_queries, n_features)
            Queries.
        classes : array-like, default=None
            Choose among these labels only, such as those of the queries' task.

        Returns
        -------
        y : ndarray of shape (n_queries,) or (n_queries, n_targets)
            Predictions.
        """
        if is_classifier(self):
            best = to_numpy(self._logits(X, classes).argmax(1))
            labels: Array = self.classes_[best]
            return labels
        if classes is not None:
            raise ValueError("classes is for a classifier, and the estimator is a regressor.")
        return as_output(self._output(X))

    @available_if(is_classifier)  # type: ignore[untyped-decorator]
    def predict_proba(self, X: Any, classes: Any = None) -> Array:
        """Predict the probability of each class.

        Parameters
        ----------
        X : array-like of shape (n_queries, n_features)
            Queries.
        classes : array-like, default=None
            Take the class to be one of these labels; the others get probability 0.

        Returns
        -------
        probabilities : ndarray of shape (n_queries, n_classes)
            Columns in the order of ``classes_``.
        """
        return to_numpy(self._logits(X, classes).softmax(1))

    @available_if(is_classifier)  # type: ignore[untyped-decorator]
    def predict_log_proba(self, X: Any, classes: Any = None) -> Array:
        """Predict the log-probability of each class.

        Parameters
        ----------
        X : array-like of shape (n_queries, n_features)
            Queries.
        classes : array-like, default=None
            Take the class to be one of these labels; the others get minus infinity.

        Returns
        -------
        log_probabilities : ndarray of shape (n_queries, n_classes)
            Columns in the order of ``classes_``.
        """
        return to_numpy(self._logits(X, classes).log_softmax(1))

    @available_if(is_classifier)  # type: ignore[untyped-decorator]
    def decision_function(self, X: Any) -> Array:
        """Predict the logits of ``predict_proba``.

        Parameters
        ----------
        X : array-like of shape (n_queries, n_features)
            Queries.

        Returns
        -------
        logits : ndarray of shape (n_queries,) or (n_queries, n_classes)
            For two classes, the log-odds of ``classes_[1]``.
        """
        return as_output(self._output(X))

    def score(self, X: Any, y: Any, sample_weight: Any = None, classes: Any = None) -> float:
        """Return the accuracy of a classifier, or the R² of a regressor.

        Parameters
        ----------
        X : array-like of shape (n_queries, n_features)
            Queries.
        y : array-like of shape (n_queries,) or (n_queries, n_targets)
            Their labels or targets.
        sample_weight : array-like of shape (n_queries,), default=None
            Their weights.
        classes : array-like, default=None
            As in ``predict``.

        Returns
        -------
        score : float
            Higher is better.
        """
        metric = accuracy_score if is_classifier(self) else r2_score
        return float(metric(y, self.predict(X, classes), sample_weight=sample_weight))

    def _output(self, X: Any) -> Tensor:
        check_is_fitted(self)
        X, state = self._form.queries(self, X), self._state
        check_like(X, state.memory.X.shape[1:], "earlier rows had {}", tokens=state.takes_tokens)
        output: Tensor = state.output(X)
        return output

    def _logits(self, X: Any, classes: Any) -> Tensor:
        latent = self._output(X)
        logits = categorical(len(self.classes_)).logits(latent)
        if classes is None:
            return logits
        asked = set(np.ravel(list(classes) if isinstance(classes, set) else classes).tolist())
        known = self.classes_.tolist()
        if not asked or not asked.issubset(known):
            raise ValueError(f"classes must hold one or more of {known}; got {classes!r}.")
        barred = to_tensor([label not in asked for label in known], CPU, None)
        return logits.masked_fill(barred, -torch.inf)

    def _learn(self, X: Any, y: Any, classes: Any, sample_weight: Any) -> None:
        model, state = checked_model(self), getattr(self, "_state", None)
        kind = (type(model).__name__, likelihood_name(model), has_boundaries(self))
        if state is None:
            self._kind, self.n_batches_, self.n_rows_seen_ = kind, 0, 0
            self._form = input_form(model)
            self._entropy = entropy(self.random_state, getattr(model, "random_state", None))
        elif kind != self._kind:
            raise ValueError(
                f"The estimator, its likelihood and boundaries were {self._kind}, and cannot "
                f"change to {kind} between batches. Call fit, or clone, to start again."
            )
        batch, likelihood = read_batch(self, state, model, X, y, classes, sample_weight)
        self.criterion_ = criterion_used(self)
        settings = PastSettings(
            model=model,
            likelihood=likelihood,
            device=resolve_device(model.device),
            rng=np.random.default_rng([*self._entropy, self.n_batches_]),
            memory_size=int(self.memory_size),
            criterion=self.criterion_,
            tau=float(self.tau),
            anchor=float(self.anchor),
            hold=self.hold,
            multi_head=bool(self.multi_head),
        )
        if has_boundaries(self):
            from memorable.applications.continual.tasks import Tasks  # it loads skorch

            self._state = Tasks.learn(state, batch, settings)
        else:
            self._state = Stream.learn(state, batch, settings)
        self.__dict__.update(self._state.attributes())
        self.memory_ = self._describe_memory()

    def _describe_memory(self) -> Bunch:
        kept = self._state.memory

        def plain(values: Any) -> Any:
            return values[:, 0] if values.shape[1] == 1 else values

        return Bunch(
            X=kept.X,
            y=self.classes_[kept.y] if is_classifier(self) else plain(kept.y),
            position=kept.position,
            batch=kept.batch,
            weight=kept.weight,
            target=plain(kept.target),
        )

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_state")

    def __sklearn_tags__(self) -> Any:
        tags = adopt_tags(super().__sklearn_tags__(), self.estimator)
        if self.__sklearn_is_fitted__():  # the parameters may have changed since
            tags.estimator_type = "classifier" if hasattr(self, "classes_") else "regressor"
        return tags
