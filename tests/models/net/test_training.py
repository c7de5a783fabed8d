"""Training: what skorch users expect, and none of its traps."""

import copy
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import skorch
import torch
from sklearn.base import clone
from sklearn.datasets import load_breast_cancer, load_diabetes
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.utils import Bunch
from skorch.callbacks import (
    Callback,
    EarlyStopping,
    EpochScoring,
    Freezer,
    GradientNormClipping,
    LRScheduler,
)
from torch import nn

from memorable import MemorableNet
from memorable.estimators.net_params import write_recipe
from memorable.families.net.batches import Batches
from memorable.families.net.trainer import carry_on
from memorable.fit import Data
from memorable.likelihoods import categorical
from tests.models.net.nets import assert_close, mlp, quick, rows, seeded, unfinished

CPU = torch.device("cpu")


class Watcher(Callback):
    def __init__(self, interrupt=False):
        self.interrupt = interrupt

    def initialize(self):
        self.batches_, self.rates_ = [], []
        return self

    def on_batch_end(self, net, batch, **kwargs):
        self.batches_.append(batch[0][:, 0].numpy())
        self.rates_.append(net.optimizer_.param_groups[0]["lr"])
        if self.interrupt:
            raise KeyboardInterrupt


def watched(model):
    return dict(model.net_.callbacks_)["Watcher"]


@unfinished
class TestSkorch:
    def test_every_row_is_trained_on_in_shuffled_order(self):
        X, y = rows()
        X[:, 0] = np.arange(60)
        model = quick(mlp, batch_size=20, max_epochs=2, callbacks=[Watcher()]).fit(X, y)
        first, second = np.reshape(watched(model).batches_, (2, 60))
        assert sorted(first) == sorted(second) == list(range(60))
        assert list(first) not in (list(second), sorted(first))

    def test_an_instance_is_never_changed_and_fits_do_not_carry_on(self):
        (X, y), module = rows(), seeded(lambda: nn.Sequential(mlp(), nn.BatchNorm1d(3)))
        before, model = copy.deepcopy(module.state_dict()), quick(module)
        first = model.fit(X, y).predict_proba(X)
        assert module.training
        assert all(torch.equal(value, before[name]) for name, value in module.state_dict().items())
        for again in (model, clone(model)):
            np.testing.assert_array_equal(again.fit(X, y).predict_proba(X), first)

    def test_later_changes_reach_neither_the_fit_nor_its_refits(self):
        (X, y), module = rows(), seeded(mlp)
        model = quick(module).fit(X, y)
        expected = model.decision_function(X)
        nn.init.zeros_(module[0].weight)
        model.set_params(module__width=3, lr=5.0, prior_precision=9.0)
        np.testing.assert_array_equal(model.decision_function(X), expected)
        np.testing.assert_array_equal(model._fit.refit(np.ones(60)).latent(X), expected)

    def test_routed_parameters_work_in_a_grid_search(self):
        model = quick(mlp, optimizer=torch.optim.SGD, optimizer__momentum=0.5, module__width=2)
        grid = {"module__width": [5], "optimizer__lr": [1e-9, 0.5]}
        best = GridSearchCV(model, grid, cv=2).fit(*rows()).best_estimator_
        assert best.get_params()["optimizer__lr"] == 0.5
        assert isinstance(best.net_, skorch.NeuralNet)
        assert best.net_.module_[0].out_features == 5
        assert best.net_.optimizer_.param_groups[0]["momentum"] == 0.5
        assert "module__width=2" in repr(model)

    def test_the_history_holds_the_objective_per_unit_of_weight(self):
        X, y = rows()
        model = quick(mlp, prior_precision=3.0, max_epochs=200).fit(X, y, np.full(60, 2.0))
        norm = sum(float(p.detach().square().sum()) for p in model.net_.module_.parameters())
        objective = -2 * model.predict_log_proba(X)[np.arange(60), y].sum() + 1.5 * norm
        assert model.net_.history[-1, "train_loss"] == pytest.approx(objective / 120, rel=1e-4)

    def test_callbacks_score_stop_and_take_parameters(self):
        X, y = rows()
        stop = EarlyStopping(monitor="train_loss", threshold=0.9)
        callbacks = [EpochScoring("accuracy", on_train=True, name="hits"), ("stop", stop)]
        model = quick(mlp, callbacks=callbacks, callbacks__stop__patience=2).fit(X, y)
        assert len(model.net_.history) == 3
        assert model.net_.history[-1, "hits"] == pytest.approx(model.score(X, y), abs=0.1)
        assert stop.patience == 5
        np.testing.assert_array_equal(model.net_.predict(X), model.predict(X))

    def test_gradients_can_be_clipped(self):
        (X, y), module = rows(), seeded(mlp)
        settings = {"optimizer": torch.optim.SGD, "lr": 1.0}
        model = quick(module, callbacks=[GradientNormClipping(1e-6)], **settings).fit(X, y)
        assert torch.allclose(model.net_.module_[0].weight, module[0].weight, atol=1e-5)

    def test_a_scheduler_replaces_the_cosine(self):
        X, y = rows()
        halving = LRScheduler("ExponentialLR", gamma=0.5)
        for extra, rates in (([], [0.1, 0.075, 0.025]), ([halving], [0.1, 0.05, 0.025])):
            model = quick(lr=0.1, max_epochs=3, callbacks=[Watcher(), *extra]).fit(X, y)
            assert_close(watched(model).rates_, rates)

    @pytest.mark.parametrize("extra", [[], [EarlyStopping(monitor="train_loss")]])
    def test_ctrl_c_is_not_swallowed(self, extra):
        model = quick(callbacks=[*extra, Watcher(interrupt=True)])
        with pytest.raises(KeyboardInterrupt):
            model.fit(*rows())
        with pytest.raises(NotFittedError):
            model.predict(rows()[0])
        assert not hasattr(model, "net_")

    @pytest.mark.parametrize(
        ("settings", "message"),
        [
            ({"optimizer": torch.optim.SGD, "lr": 1e30}, "diverged"),
            ({"optimizer": torch.optim.SGD, "lr": 500.0}, "diverged: the loss rose"),
            ({"optimizer": torch.optim.AdamW, "prior_precision": "evidence"}, "weight decay"),
            ({"optimizer__nonsense": 1}, "nonsense"),
            ({"optimizer": torch.optim.LBFGS, "batch_size": 8}, "batch_size=-1"),
            ({"callbacks": [EarlyStopping()]}, "validation split"),
            ({"callbacks": [Freezer("0.*")]}, "froze"),
            ({"module__depth": 2}, "depth"),
        ],
    )
    def test_training_that_would_not_minimise_the_objective_is_an_error(self, settings, message):
        model = quick(mlp, **settings)
        with pytest.raises(ValueError, match=message):
            model.fit(*rows())
        assert not hasattr(model, "classes_")


@unfinished
class TestRandomness:
    @staticmethod
    def fitted(seed, module=mlp):
        model = quick(module, batch_size=8, random_state=seed)
        return model.set_params(**({"module__dropout": 0.3} if module else {})).fit(*rows())

    @pytest.mark.parametrize("module", [None, mlp])
    @pytest.mark.parametrize("seed", [None, 0])
    def test_global_generators_are_left_alone(self, seed, module):
        before, numpy_before = torch.get_rng_state(), np.random.get_state()  # noqa: NPY002
        model, X = self.fitted(seed, module), rows()[0]
        model.influence(X[:2]), model.net_.predict(X)
        assert torch.equal(torch.get_rng_state(), before)
        np.testing.assert_equal(np.random.get_state(), numpy_before)  # noqa: NPY002

    def test_fits_in_threads_are_those_of_their_seeds(self):
        alone = [self.fitted(seed).leverage_ for seed in range(3)]
        with ThreadPoolExecutor(3) as pool:
            together = [model.leverage_ for model in pool.map(self.fitted, range(3))]
        np.testing.assert_array_equal(together, alone)
        assert not np.allclose(alone[0], alone[1])


@unfinished
class TestRefits:
    @pytest.mark.parametrize("n_kept", [45, 10])
    def test_a_subset_gets_the_same_steps_and_only_its_own_rows(self, n_kept):
        X, y = rows()
        X[:, 0] = np.arange(60)
        model = quick(mlp, batch_size=16, callbacks=[Watcher()]).fit(X, y)
        seen = np.array(
            watched(Bunch(net_=model._fit.refit(1.0 * (np.arange(60) < n_kept)).net)).batches_
        )
        assert seen.shape == np.shape(watched(model).batches_) == (40, 16)
        assert set(seen.ravel()) == set(range(n_kept))

    def test_a_full_batch_refit_is_a_fit_on_the_subset(self):
        (X, y), kept = rows(), np.arange(60) % 3 > 0
        model = quick(standardize=False)
        refit = clone(model).fit(X, y)._fit.refit(1.0 * kept)
        assert_close(refit.latent(X).numpy(), model.fit(X[kept], y[kept]).predict_latent(X)[0])

    @pytest.mark.parametrize("hessian", ["exact", "kron"])
    def test_a_refit_on_no_rows_is_finite(self, hessian):
        X, y = rows()
        empty = quick(hessian=hessian).fit(X, y)._fit.refit(np.zeros(60))
        assert empty.latent(X).isfinite().all()
        assert empty.variance(X).isfinite().all()
        assert not empty.leverage.any()

    def test_given_weights_are_kept_and_cannot_be_retrained(self):
        (X, y), module = rows(), seeded(lambda: mlp(dropout=0.5).double())
        model = MemorableNet(module, max_epochs=0).fit(X, y)
        assert_close(model.decision_function(X), module.eval()(torch.tensor(X)).detach().numpy())
        with pytest.raises(ValueError, match="max_epochs=0"):
            model._fit.refit(np.ones(60))


def test_rows_are_seen_equally_often_and_weighted_without_bias():
    weight = np.random.default_rng(0).integers(0, 4, 100).astype(float)
    batches = Batches(weight, 16, 7, 0, CPU)
    seen, factor = (np.ravel(x) for x in zip(*(batches.epoch() for _ in range(100)), strict=True))
    assert np.ptp(np.bincount(seen, minlength=100)[weight > 0]) <= 1
    assert_close(np.bincount(seen, factor, 100) / 700, weight / weight.sum(), 0.01)


def test_complementary_subsets_with_one_seed_stay_in_step():
    half = np.r_[np.ones(1000), np.random.default_rng(0).random(500) < 0.5]
    pair = [Batches(w, 128, 12, 3, CPU) for w in (half, np.r_[np.ones(1000), 1 - half[1000:]])]
    for _ in range(50):
        left, right = (batches.epoch()[0] for batches in pair)
    shared = sum(len(np.intersect1d(a, b)) for a, b in zip(left, right, strict=True))
    assert shared > 0.65 * (left < 1000).sum()


def test_an_unfinished_fit_warns():
    with pytest.warns(ConvergenceWarning, match="scores are unreliable"):
        quick(max_epochs=1).fit(*rows(200))


def load_counts(return_X_y):
    """Counts with no linear trend."""
    X = rows(450)[0]
    return 100 * X, np.random.default_rng(0).poisson(np.exp(2.5 - np.abs(X[:, 0])))


@pytest.mark.parametrize(
    ("load", "likelihood", "floor"),
    [
        (load_breast_cancer, "categorical", 0.96),
        (load_diabetes, "gaussian", 0.42),
        (load_counts, "poisson", 0.5),
    ],
)
def test_the_defaults_fit_unscaled_tables(load, likelihood, floor):
    model = MemorableNet(likelihood=likelihood, hessian="diag", random_state=0)
    assert cross_val_score(model, *load(return_X_y=True), cv=3).mean() > floor


def test_units_do_not_matter():
    X, y = rows(300)
    y = X[:, 0] ** 2 + y
    settings = {"likelihood": "gaussian", "max_epochs": 40, "batch_size": -1}
    model, other = (quick(**settings).fit(*data) for data in ((X, y), (1e3 * X + 1e9, 50 * y - 7)))
    assert other.noise_ == pytest.approx(2500 * model.noise_)
    assert_close(other.leverage_, model.leverage_, 1e-4)
    assert_close(other.influence(1e3 * X[:3] + 1e9), 50 * model.influence(X[:3]), 1e-4)


def test_evidence_ends_with_a_fit_under_the_prior_that_it_reports():
    X, y = rows()
    model = quick(prior_precision="evidence", max_epochs=150).fit(X, y)
    fixed = clone(model).set_params(prior_precision=model.prior_precision_).fit(X, y)
    assert model.prior_precision_ != 1
    assert_close(model.leverage_, fixed.leverage_)
    again = MemorableNet(model.net_.module_, prior_precision="evidence", max_epochs=0).fit(X, y)
    assert again.prior_precision_ == pytest.approx(model.prior_precision_, rel=0.2)


def test_carrying_on_adds_a_term_and_restricts_the_softmax():
    (X, y), likelihood = rows(), categorical(4)
    data = Data(X, likelihood.encode(y), np.ones(60), y)
    settings = quick(mlp, module__n_out=4, prior_precision=1e-300, max_epochs=30)
    recipe = write_recipe(settings, data, likelihood)
    first = carry_on(recipe, data, CPU, seed=0)
    allowed = np.tile(np.arange(4) < 3, (60, 1))
    second = carry_on(recipe, data, CPU, seed=0, start=first, allowed=allowed)
    unchanged = (second.module[3].weight == first.module[3].weight).all(1)
    assert unchanged.tolist() == [False, False, False, True]

    def penalty(module):
        return 2.5 * sum(p.square().sum() for p in module.parameters())

    extra = carry_on(recipe, data, CPU, seed=0, extra=penalty)
    prior = carry_on(replace(recipe, precision=5.0), data, CPU, seed=0)
    assert_close(extra.latent(X).numpy(), prior.latent(X).numpy(), 1e-4)
