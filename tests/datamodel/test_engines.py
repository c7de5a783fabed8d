import pickle
from concurrent.futures import ThreadPoolExecutor

import joblib
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.linear_model import Ridge
from tqdm import tqdm

import memorable
from memorable import MemorableLogistic, MemorableRidge, UnreliableScoresWarning
from memorable.datamodel.assembly import choose_engine
from memorable.datamodel.running.engines import read_each
from memorable.families.linear.trainer import LinearTrainer
from memorable.fit import NotStackableError
from tests.datamodel.helpers import (
    Additive,
    additive_data,
    classification,
    few_subsets,
    fitted,
    regression,
)

pytestmark = few_subsets


def both_engines(estimator, data, **settings):
    runs = [fitted(estimator, data, engine=name, **settings) for name in ("stacked", "joblib")]
    assert [run.engine_ for run in runs] == ["stacked", "joblib"]
    return runs


def intercept_stacks(monkeypatch, train):
    """Route each ``Stack.train`` through ``train(real_train, masks, seeds)``."""
    real_stack = LinearTrainer.stack

    def stack(self, plan):
        made = real_stack(self, plan)
        real_train = made.train
        made.train = lambda masks, seeds: train(real_train, masks, seeds)
        return made

    monkeypatch.setattr(LinearTrainer, "stack", stack)


@pytest.mark.parametrize(
    ("family", "parameters", "data"),
    [
        ("MemorableRidge", {"alpha": "loo"}, regression()),
        ("MemorableRidge", {"alpha": 1e-8}, regression()),
        ("MemorableLogistic", {"class_weight": "balanced"}, classification(2)),
        ("MemorableLogistic", {"C": 1e4}, classification(3)),
        ("MemorableLogistic", {"C": 1e4}, classification(5, n_candidates=90)),
        ("MemorableGP", {"likelihood": "gaussian"}, regression()),
        ("MemorableGP", {"learn_hyperparameters": False}, classification(2)),
        ("MemorableGP", {"learn_hyperparameters": False, "n_inducing": 15}, classification(3)),
    ],
)
@pytest.mark.parametrize("scales", [1.0, [1e3, 1.0, 1e-2, 30.0]], ids=["scaled", "unscaled"])
def test_the_engines_agree_on_convex_models(family, parameters, data, scales):
    data = {**data, "X": (data["X"] + 1) * scales, "X_query": (data["X_query"] + 1) * scales}
    estimator = getattr(memorable, family)(**parameters)
    stacked, one_by_one = both_engines(estimator, data, n_subsets=6, n_validation=6)
    assert_allclose(stacked.validation_retrained_, one_by_one.validation_retrained_, atol=1e-3)
    assert_allclose(stacked.weights_, one_by_one.weights_, atol=1e-3)


@pytest.mark.filterwarnings("ignore:The network is far from its optimum")
def test_the_engines_agree_on_networks_in_distribution():
    net = memorable.MemorableNet(hidden_layer_sizes=(8,), max_epochs=10, batch_size=32, lr=0.02)
    settings = {"n_subsets": 2, "n_validation": 4, "n_repeats": 12, "n_prior_fits": 1}
    stacked, one_by_one = both_engines(net, classification(n_queries=40), **settings)
    assert stacked.noise_variance_ == pytest.approx(one_by_one.noise_variance_, rel=0.35)
    gap = stacked.validation_retrained_ - one_by_one.validation_retrained_
    assert (gap**2).mean() < 2 * (2 * stacked.noise_variance_ / 12)


def test_stacks_train_on_a_second_device(second_device):
    data, settings = classification(), {"n_subsets": 4, "n_validation": 0, "paired": True}
    there, here = (
        fitted(MemorableLogistic(), data, device=d, **settings) for d in (second_device, "cpu")
    )
    assert there.engine_ == "stacked"
    assert_allclose(pickle.loads(pickle.dumps(there)).weights_, here.weights_, atol=1e-5)


def test_a_stack_is_halved_until_it_fits_and_its_size_changes_nothing(monkeypatch):
    expected, sizes = fitted(MemorableLogistic(), classification()), []

    def train(real_train, masks, seeds):
        sizes.append(len(masks))
        if len(masks) > 5:
            raise torch.OutOfMemoryError
        return real_train(masks, seeds)

    intercept_stacks(monkeypatch, train)
    assert_allclose(
        fitted(MemorableLogistic(), classification()).weights_, expected.weights_, atol=1e-5
    )
    assert sizes == [32, 16, 8] + [4] * 16


def test_a_stack_is_sized_to_the_free_memory(monkeypatch):
    sizes = []

    def train(real_train, masks, seeds):
        sizes.append(len(masks))
        return real_train(masks, seeds)

    intercept_stacks(monkeypatch, train)
    monkeypatch.setattr("memorable.datamodel.running.engines.free_bytes", lambda device: 1)
    fitted(MemorableRidge(), regression())
    assert sizes == [1] * 64


def test_what_a_stack_cannot_solve_is_refitted_alone(monkeypatch):
    expected = fitted(MemorableLogistic(), classification())

    def train(real_train, masks, seeds):
        return real_train(masks, seeds).where(torch.tensor(masks[:, :1, None]), torch.nan)

    intercept_stacks(monkeypatch, train)
    assert_allclose(
        fitted(MemorableLogistic(), classification()).weights_, expected.weights_, atol=1e-4
    )


def test_what_cannot_be_stacked_falls_back_and_says_so(monkeypatch):
    with pytest.warns(UserWarning, match="one model at a time"):
        model = fitted(Ridge(positive=True), regression(), engine="stacked", n_validation=0)
    assert model.engine_ == "joblib"

    def refuse(self, plan):
        raise NotStackableError("It has an odd layer.")

    monkeypatch.setattr(LinearTrainer, "stack", refuse)
    with pytest.warns(UserWarning, match="odd layer"):
        assert fitted(MemorableRidge(), regression()).engine_ == "joblib"


class Fragile(Additive):
    """It fails on subsets that lack all of the first few rows."""

    def __init__(self, needs=4, output=None, random_state=None):
        super().__init__(random_state=random_state)
        self.needs, self.output = needs, output

    def fit(self, X, y):
        super().fit(X, y)
        if self.rows_.min() >= self.needs:
            if self.output is None:
                raise ArithmeticError("singular")
            self.outputs_[0] = self.output
        return self


@pytest.mark.parametrize(
    ("output", "cause"), [(None, "singular"), (np.nan, "diverged"), (1e9, "diverged")]
)
def test_failed_subsets_are_reported_and_left_out(output, cause):
    data, truth = additive_data(10, 3)
    with pytest.warns(UnreliableScoresWarning, match=f"Training failed on .*{cause}"):
        model = fitted(Fragile(output=output), data, n_subsets=80)
    assert 65 < model.n_subsets_ < 80
    assert_allclose(model.weights_, truth, atol=1e-7)
    with pytest.raises(ValueError, match=f"{cause}.*too many"):
        fitted(Fragile(needs=1, output=output), data)


def test_n_jobs_changes_nothing():
    trees, settings = ExtraTreesRegressor(2), {"n_subsets": 20, "n_repeats": 2, "n_validation": 4}
    runs = [fitted(trees, regression(), n_jobs=n, **settings) for n in (1, 2)]
    with joblib.parallel_config(backend="threading"):
        runs.append(fitted(trees, regression(), n_jobs=-1, **settings))
    for run in runs:
        assert_array_equal(run.weights_, runs[0].weights_)
        assert run.n_fits_ == 1 + 2 * (20 + 4)
    assert runs[0].noise_variance_ > 0.1


def test_two_fits_in_two_threads_do_not_disturb_each_other():
    def weights(seed):
        return fitted(MemorableLogistic(), classification(), random_state=seed).weights_

    with ThreadPoolExecutor(2) as pool:
        assert_allclose(list(pool.map(weights, (0, 1))), [weights(0), weights(1)], atol=1e-9)


def test_the_difference_estimator_keeps_no_more_for_more_subsets():
    few, many = (
        len(
            pickle.dumps(
                fitted(MemorableRidge(), regression(), weight_estimator="difference", n_subsets=m)
            )
        )
        for m in (300, 30_000)
    )
    assert abs(many - few) < 100


def test_progress_counts_every_fit(monkeypatch, capsys):
    monkeypatch.setattr(
        "memorable.datamodel.running.progress.tqdm", lambda *a, **k: tqdm(*a, **{**k, "delay": 0})
    )
    fitted(MemorableRidge(), regression())
    assert not capsys.readouterr().err
    fitted(MemorableRidge(), regression(), verbose=True)
    assert "64/64 [" in capsys.readouterr().err


def read_fits(learner, fits, cause):
    return np.stack([learner.outputs(fit.latent(learner.plan.queries)) for fit in fits])


@pytest.mark.filterwarnings("ignore:The network is far from its optimum")
@pytest.mark.parametrize("name", ["stacked", "joblib"])
@pytest.mark.parametrize(
    "estimator", [MemorableLogistic(), memorable.MemorableNet(max_epochs=3, batch_size=32)]
)
def test_an_engine_hands_over_the_models_whose_outputs_it_gives(name, estimator, monkeypatch):
    def choose(*arguments):
        engine = choose_engine(*arguments)
        job = np.random.default_rng(0).random((3, len(arguments[1].units))) < 0.5, np.arange(3)
        assert_allclose(*engine.apply(read_fits, [job]), next(engine.run([job]))[0], atol=1e-3)
        raise InterruptedError

    monkeypatch.setattr("memorable.datamodel.measurement.choose_engine", choose)
    with pytest.raises(InterruptedError):
        fitted(estimator, classification(), engine=name)


@pytest.mark.filterwarnings("ignore:The network is far from its optimum")
def test_a_stack_whose_models_are_handed_over_is_halved_too(monkeypatch):
    def choose(*arguments):
        engine = choose_engine(*arguments)
        job = np.random.default_rng(0).random((5, 20)) < 0.5, np.arange(5)
        real, expected = engine.stack.fits, next(engine.run([job]))[0]

        def fits(masks, seeds):
            if len(masks) > 2:
                raise torch.OutOfMemoryError
            return real(masks, seeds)

        engine.stack.fits = fits
        assert_allclose(*engine.apply(read_fits, [job]), expected, atol=1e-4)
        raise InterruptedError

    monkeypatch.setattr("memorable.datamodel.measurement.choose_engine", choose)
    with pytest.raises(InterruptedError):
        fitted(memorable.MemorableNet(max_epochs=3, batch_size=32), classification())


def test_a_lack_of_memory_is_raised_also_after_another_failure():
    errors = iter([ValueError("first"), MemoryError("second")])

    class Failing:
        def refit(self, mask, seed):
            raise next(errors)

    with pytest.raises(MemoryError, match="second"):
        read_each(lambda *given: given, Failing(), np.ones((2, 3), dtype=bool), np.arange(2))
