"""The default search finds short length scales, and searches once where there are none."""

import numpy as np
import pytest
from gpytorch import kernels, priors
from numpy.testing import assert_allclose
from sklearn.datasets import load_diabetes, make_friedman1

from memorable.families.gp import tuning
from memorable.families.gp.waves import find_waves
from tests.models.gp.helpers import make_gp

NOISE = 0.1


def wave(x, cycles):
    return np.sin(2 * np.pi * cycles * x)


def error_of(shape, n=130, d=1, units=lambda X: X, **params):
    """The error at new points, over the noise. A search that misses the wave leaves about 7."""
    rng = np.random.default_rng(3)
    X = rng.random((n + 200, d))
    f = shape(X)
    gp = make_gp("gaussian", **params).fit(units(X[:n]), f[:n] + NOISE * rng.normal(size=n))
    return np.sqrt(np.mean((gp.predict(units(X[n:])) - f[n:]) ** 2)) / NOISE


def timestamps(X):
    return 1.7e9 + 3e7 * X


def scaled(kernel, **params):
    return kernels.ScaleKernel(kernel(**params))


KERNELS = {
    **{name: name for name in ("rbf", "matern12", "matern32", "matern52")},
    "rational": scaled(kernels.RQKernel),
    "periodic": scaled(kernels.PeriodicKernel),
    "cosine": scaled(kernels.CosineKernel),
    "mixture": kernels.SpectralMixtureKernel(1),
}


@pytest.mark.parametrize("name", KERNELS)
def test_each_kernel_finds_a_wave_in_timestamps(name):
    assert error_of(lambda X: wave(X[:, 0], 9.4), units=timestamps, kernel=KERNELS[name]) < 1.6


SHAPES = {
    "season on a trend": (lambda X: 6 * X[:, 0] + wave(X[:, 0], 12), {}),
    "chirp": (lambda X: wave(X[:, 0], 5 + 7 * X[:, 0]), {}),
    "one of ten features": (lambda X: wave(X[:, 3], 8), {"d": 10}),
    "changing with a feature": (lambda X: wave(X[:, 0], 6) * (4 * X[:, 1] - 2), {"d": 2, "n": 250}),
    "few inducing points": (lambda X: wave(X[:, 0], 11), {"n": 300, "n_inducing": 40}),
    "one length scale": (lambda X: wave(X[:, 0], 11), {"length_scale": 1.0}),
    "a period and a line": (
        lambda X: 4 * X[:, 0] + wave(X[:, 0], 13),
        {"kernel": scaled(kernels.PeriodicKernel) + kernels.LinearKernel()},
    ),
    "a prior with bounds": (
        lambda X: wave(X[:, 0], 9),
        {"kernel": scaled(kernels.RBFKernel, lengthscale_prior=priors.UniformPrior(0.02, 1.0))},
    ),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", SHAPES)
def test_waves_of_many_shapes_are_found(name):
    shape, params = SHAPES[name]
    assert error_of(shape, **params) < 1.6


@pytest.mark.parametrize("kind", ["poisson", "binary"])
def test_a_wave_is_found_in_counts_and_labels(kind):
    rng = np.random.default_rng(0)
    x = rng.random(200)
    f = wave(x, 8)
    y = rng.poisson(np.exp(1 + f)) if kind == "poisson" else 4 * f > rng.logistic(size=200)
    gp = make_gp(kind, n_inducing=40).fit(x[:, None], y)
    assert np.corrcoef(gp.predict_latent(x[:, None])[0], f)[0, 1] > 0.85


def test_the_search_depends_neither_on_units_nor_on_order():
    rng = np.random.default_rng(0)
    X = rng.random((100, 1))
    y = wave(X[:, 0], 9) + NOISE * rng.normal(size=100)
    plain = make_gp("gaussian").fit(X, y)
    other = make_gp("gaussian").fit(timestamps(X)[::-1], 1e3 * y[::-1] + 5)
    assert_allclose(other.length_scale_, 3e7 * plain.length_scale_, rtol=1e-3)


@pytest.mark.parametrize(
    "rows", [load_diabetes(return_X_y=True), make_friedman1(150, 6, noise=1, random_state=0)]
)
def test_ordinary_data_get_no_second_start(rows, monkeypatch):
    monkeypatch.setattr(tuning._Climb, "another", lambda *_: pytest.fail("searched again"))
    make_gp("gaussian").fit(rows[0][:150], rows[1][:150])


def test_noise_with_heavy_tails_and_tied_values_seldom_looks_like_a_wave():
    rng, found = np.random.default_rng(0), 0
    for _ in range(50):
        X, residual = rng.normal(size=(150, 4)).round(1), rng.standard_t(2, (150, 1))
        found += bool(find_waves(X, residual, residual**2))
    assert found <= 2
