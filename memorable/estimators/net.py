"""``MemorableNet``."""

from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch
from sklearn.utils.validation import check_is_fitted

from memorable.devices import Array, move, to_numpy
from memorable.estimators.base import MemorableModel
from memorable.estimators.inputs import InputForm, check_like, read_labels
from memorable.estimators.net_params import PREFIXES, check_label_names, check_params
from memorable.estimators.net_setup import as_samples, make_trainer, targets_for
from memorable.families.net.convergence import warn_if_unfinished
from memorable.families.net.laplace import Method
from memorable.families.net.trainer import NetFit, NetTrainer
from memorable.families.net.treatment import named_layers, weaker_layers
from memorable.fit import Data, Trainer
from memorable.likelihoods import Likelihood
from memorable.modules import Detaching, duplicate
from memorable.rows import Rows
from memorable.samples import Samples, check_same_form, one_tensor


class MemorableNet(MemorableModel):
    """A neural network that knows which rows it leans on.

    skorch minimises the summed loss plus ``prior_precision / 2 * |w|^2`` over every trainable
    parameter, and the scores come from the Gauss-Newton Laplace posterior under that same prior.
    See the :doc:`guide </guide/net>`.

    Parameters
    ----------
    module : torch.nn.Module, its class, or None, default=None
        By default, a ReLU network sized from the data. A class is built from the ``module__*``
        parameters. An instance is copied, and training starts from its weights; those with
        ``requires_grad=False`` stay fixed and out of the posterior. It must return logits (one
        or two for two classes), the mean for ``"gaussian"``, or the log rate for ``"poisson"``.
    likelihood : {"categorical", "gaussian", "poisson"}, default="categorical"
        The first makes a classifier, and the others a regressor.
    prior_precision : float or "evidence", default=1.0
        The penalty on the weights. For a mean loss trained with ``weight_decay``, it is that
        times the number of rows. An optimizer's own weight decay takes the place of the default,
        and adds to any other number. ``"evidence"`` picks it by the Laplace marginal likelihood,
        which takes up to seven trainings unless ``max_epochs=0``.
    noise : float or "auto", default="auto"
        The variance of a Gaussian likelihood, in the units of ``y`` squared. ``"auto"`` estimates
        it before training, or from the errors of the given network if ``max_epochs=0``.
    hessian : {"auto", "exact", "sites", "kron", "last_layer", "diag"}, default="auto"
        ``"exact"`` works over the weights or over the rows, whichever are fewer. ``"sites"``
        does so over a few thousand directions of the rows with the most curvature. ``"kron"`` has
        eigenvalue-corrected Kronecker factors for Linear, Conv1d, Conv2d and Conv3d layers, and a
        diagonal for the others, which ``weaker_layers_`` names. ``"last_layer"`` takes the other
        layers as fixed. ``"auto"`` is ``"exact"`` while that takes a second or two, then
        ``"sites"`` for up to 60,000 rows times outputs, and otherwise ``"kron"``.
    hidden_layer_sizes : tuple of int, default=(64,)
        The widths of the default network.
    standardize : bool, default=True
        Whether the default network standardises its inputs and centres its output on the
        targets. A ``module`` always sees the data as they are.
    max_epochs : int or "auto", default="auto"
        Passes over the rows; ``"auto"`` is 200 for one batch, falling to 10 for 400 batches.
        0 analyses a trained ``module`` as it is; such a model cannot be retrained on subsets.
    lr : float or "auto", default="auto"
        The first learning rate: ``"auto"`` suits Adam, and runs from 0.03 for a short run of a
        small default network to 0.002 for a long run. It falls to 0 along a cosine, unless an
        ``LRScheduler`` is among the callbacks. Lower it if training diverges.
    batch_size : int or "auto", default="auto"
        -1 is all the rows. ``"auto"`` is all of up to 256 rows, then 128, and 512 past 100,000.
    optimizer : torch optimizer class, default=None
        Adam by default. Its own weight decay, times the number of rows, counts as the prior.
    callbacks : list of skorch callbacks, default=None
        They may watch ``"train_loss"``, and with ``validation_fraction`` also ``"valid_loss"``.
    device : str or torch.device, default="auto"
        Where to compute; ``"auto"`` takes CUDA if there is one.
    random_state : int, RandomState, Generator or None, default=None
        Seeds the first weights, the order of the rows, and dropout.
    classes : array-like, default=None
        All the labels, sorted, if ``y`` lacks some that the module has outputs for.
    prior_mean : {"zero", "initial"}, default="zero"
        ``"initial"`` shrinks towards the first weights, which suits a pretrained module.
    validation_fraction : float, default=None
        Hold out this share of each class, and keep the epoch with its lowest loss. Those rows get
        weight 0. Refits then run for that many epochs.
    class_weight : dict or "balanced", default=None
        Multiplies each row's weight, as in scikit-learn. Refits keep these factors.
    label_smoothing : float, default=0.0
        As in ``torch.nn.CrossEntropyLoss``. Residuals and losses are those of the smoothed labels.
    augment : callable, default=None
        Takes each training batch and returns a changed one. Scores are of the unchanged rows.
    collate_fn : callable, default=None
        Turns a list of rows into a batch, as for a ``DataLoader``; say, by padding them.
    train_fn : callable, default=None
        ``train_fn(module, loader)`` trains the module in place, instead of our loop. The loader
        gives shuffled ``(x, y)`` batches, with class positions as ``y``. Set ``prior_precision``,
        ``prior_mean``, ``class_weight`` and ``label_smoothing`` to what your loop uses.
    precision : {"float32", "bfloat16"}, default="float32"
        ``"bfloat16"`` rounds the inputs of products, in our training loop and in the gradients
        behind approximate scores. Weights, losses, predictions and factorisations keep their
        precision. It is faster only on hardware that has such products.
    **routed : dict
        ``module__*``, ``optimizer__*`` and ``callbacks__*``, as in skorch.

    Attributes
    ----------
    residuals_ : ndarray of shape (n_rows,) or (n_rows, n_outputs)
        Minus the gradient of each row's loss in its latent.
    leverage_ : ndarray of shape (n_rows,)
        How much each row determines its own fit.
    lambda_ : ndarray of shape (n_rows,)
        The trace of each row's curvature.
    loo_unreliable_ : ndarray of bool of shape (n_rows,)
        The rows whose leave-one-out step is too long to trust: over 1 in a logit or log rate, or
        over one standard deviation of Gaussian noise.
    net_ : skorch.NeuralNet
        The fitted net, on the CPU, with ``module_`` and ``history``.
    validation_rows_ : ndarray of int
        With ``validation_fraction``, the positions of the rows that were held out.
    hessian_ : str
        The Hessian that was used.
    prior_precision_ : float
        The prior precision that was used.
    noise_ : float or ndarray of shape (n_targets,)
        The noise variance, for a Gaussian likelihood.
    classes_ : ndarray of shape (n_classes,)
        The labels, for a classifier.
    device_ : str
        The device of the fit.
    n_features_in_ : int
        The length of the second axis of ``X``.
    feature_names_in_ : ndarray of shape (n_features,)
        The column names, if ``X`` had any.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from memorable import MemorableNet
    >>> X, y = load_iris(return_X_y=True)
    >>> y[7] = 2  # a wrong label
    >>> model = MemorableNet(random_state=0).fit(X, y)
    >>> model.most_memorable(1)
    array([7])
    >>> model.hessian_, model.influence(X[:5]).shape
    ('exact', (5, 150))
    """

    _fit: NetFit
    _form = InputForm(("float64", "float32", "int64", "int32", "uint8"), any_shape=True)
    _multi_output = True

    def __init__(
        self,
        module: Any = None,
        *,
        likelihood: str = "categorical",
        prior_precision: float | str = 1.0,
        noise: float | str = "auto",
        hessian: str = "auto",
        hidden_layer_sizes: Any = (64,),
        standardize: bool = True,
        max_epochs: int | str = "auto",
        lr: float | str = "auto",
        batch_size: int | str = "auto",
        optimizer: Any = None,
        callbacks: Any = None,
        device: str | torch.device = "auto",
        random_state: Any = None,
        classes: Any = None,
        prior_mean: str = "zero",
        validation_fraction: float | None = None,
        class_weight: Any = None,
        label_smoothing: float = 0.0,
        augment: Any = None,
        collate_fn: Any = None,
        train_fn: Any = None,
        precision: str = "float32",
        **routed: Any,
    ) -> None:
        self.module = module
        self.likelihood = likelihood
        self.prior_precision = prior_precision
        self.noise = noise
        self.hessian = hessian
        self.hidden_layer_sizes = hidden_layer_sizes
        self.standardize = standardize
        self.max_epochs = max_epochs
        self.lr = lr
        self.batch_size = batch_size
        self.optimizer = optimizer
        self.callbacks = callbacks
        self.device = device
        self.random_state = random_state
        self.classes = classes
        self.prior_mean = prior_mean
        self.validation_fraction = validation_fraction
        self.class_weight = class_weight
        self.label_smoothing = label_smoothing
        self.augment = augment
        self.collate_fn = collate_fn
        self.train_fn = train_fn
        self.precision = precision
        self._route(routed)

    _routed_names: tuple[str, ...] = ()
    # What a saved model that lacks these stands for.
    classes = class_weight = augment = collate_fn = train_fn = _collate = None
    prior_mean, label_smoothing, precision = "zero", 0.0, "float32"
    validation_fraction: float | None = None

    def _route(self, routed: dict[str, Any]) -> None:
        if routed:
            self.__dict__.update(routed)
            self._routed_names = tuple(sorted({*self._routed_names, *routed}))

    def _routed(self, prefix: str = "") -> dict[str, Any]:
        names = [name for name in self._routed_names if name.startswith(prefix)]
        return {name.removeprefix(prefix): vars(self)[name] for name in names if name in vars(self)}

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Get the parameters, with any ``module__*``, ``optimizer__*`` and ``callbacks__*``.

        Parameters
        ----------
        deep : bool, default=True
            As in scikit-learn.

        Returns
        -------
        params : dict
            Names and values.
        """
        return {**super().get_params(deep=deep), **self._routed()}

    def set_params(self, **params: Any) -> Self:
        """Set parameters. A fitted model stays as it is until it is fitted again.

        Parameters
        ----------
        **params : dict
            Any of the constructor's.

        Returns
        -------
        self : object
            The estimator.
        """
        routed = {name: value for name, value in params.items() if name.startswith(PREFIXES)}
        super().set_params(**{name: params[name] for name in params if name not in routed})
        self._route(routed)
        return self

    @property
    def weaker_layers_(self) -> dict[str, str]:
        """The layers that an approximate Hessian gives less than two Kronecker factors.

        Each name maps to ``"diagonal"``, ``"one factor"`` or, for a very large embedding table
        under any Hessian, ``"left out"``.
        """
        check_is_fitted(self)
        method, module = self._fit.method, self._fit.network.module
        if method.exact or method.name == "sites":
            return named_layers(module, dict.fromkeys(method.layout.left_out, "left out"))
        return weaker_layers(module, method.layout, factored=method.name != "diag")

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Train the network and score every training row.

        Parameters
        ----------
        X : array-like of shape (n_rows, ...), dict or dataset
            A table, images or integer tokens; a dict of those, which ``forward`` takes by keyword;
            or a map-style torch or Hugging Face dataset. The model keeps them.
        y : array-like of shape (n_rows,) or (n_rows, n_targets), default=None
            Labels or targets, unless the rows are ``(x, y)`` or have a ``"label"`` or ``"labels"``.
        sample_weight : array-like of shape (n_rows,), default=None
            Non-negative weights. Leaving a row out removes all of its weight.

        Returns
        -------
        self : object
            The fitted estimator. If fitting fails, the estimator is left as it was.
        """
        super().fit(X, y, sample_weight)
        return self

    def _warn_of_scores(self) -> None:
        super()._warn_of_scores()
        fit = self._fit
        warn_if_unfinished(fit, move(fit.network, fit.device), fit.trainer.recipe)

    def _check_params(self) -> None:
        check_params(self)

    def _read(self, X: Any, y: Any, sample_weight: Any) -> tuple[Data, Likelihood]:
        rows = as_samples(X, self.collate_fn)
        self._collate = self.collate_fn
        if rows is None:
            return super()._read(X, y, sample_weight)
        y = targets_for(rows, y, several=self.likelihood == "gaussian")
        return self._encode(rows.watched(), y, sample_weight, None)

    def _read_labels(self, X: Any, y: Array, weight: Array, index: Any) -> tuple[Data, Likelihood]:
        found = read_labels(X, y, weight, index, self.classes, blocks=False)
        check_label_names(self.module, found[0].classes)
        return found

    @property
    def _given_rows(self) -> Any:
        trunk = self._fit.trainer.trunk
        return self._fit.rows if trunk is None else trunk.rows

    def _as_given(self, X: Any) -> Any:
        check_is_fitted(self)
        own, trunk = self._given_rows, self._fit.trainer.trunk
        if (rows := as_samples(X, self._collate)) is not None:
            if isinstance(own, Samples):
                check_same_form(rows[:1].load(), own[:1].load())
                return rows
            X = to_numpy(one_tensor(rows.load()))
        table = super()._check_queries(X)
        shape = one_tensor(own[:1].load()).shape if isinstance(own, Samples) else own.shape
        tokens = (self._fit if trunk is None else trunk).network.tokens
        check_like(table, tuple(shape[1:]), "{} was fitted", tokens=tokens)
        return table

    def _check_queries(self, X: Any) -> Rows:
        rows, trunk = self._as_given(X), self._fit.trainer.trunk
        return rows if trunk is None else trunk.features(rows, self._fit.device)

    def _tune(self, data: Data, likelihood: Likelihood) -> Trainer:
        trainer = make_trainer(self, data, likelihood, shortcuts=self._shortcuts)
        if trainer.likelihood.quadratic:
            noise = np.array(trainer.likelihood.noise_variance)
            self.noise_ = float(noise[0]) if len(noise) == 1 else noise
        if trainer.recipe.held_out is not None:
            self.validation_rows_ = trainer.recipe.held_out.copy()
        return trainer

    def _carry_on(self, trainer: NetTrainer, last: NetFit) -> Trainer:
        method = Method.choose(self.hessian, last.network, trainer.data, trainer.device)
        recipe = trainer.recipe.starting_from(last.network)
        return replace(trainer, recipe=recipe, network=last.network, method=method, untrained=False)

    def _keep(self, fit: NetFit) -> None:
        super()._keep(fit)
        self.net_, self.hessian_ = fit.net, fit.method.name
        if fit.net is not None:  # the user gets a module of their own
            trunk, module = fit.trainer.trunk, fit.network.module
            self.net_ = fit.net.around(
                duplicate(module) if trunk is None else trunk.with_tail(module)
            )
            self.net_.tokens_ = (fit if trunk is None else trunk).network.tokens
        self.prior_precision_ = fit.precision

    def __sklearn_clone__(self) -> Any:
        with Detaching():
            return super().__sklearn_clone__()

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.three_d_array = True
        return tags
