"""Small problems for other libraries' models."""

import numpy as np
import pandas as pd


def problem(kind, n=120, seed=0):
    """``X``, ``y``, uneven sample weights, and six queries."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n + 6, 4)) + 0.5
    signal = X[:n] @ [0.8, -0.5, 0.3, 0]
    noisy = signal + rng.normal(size=n)
    y = {
        "real": 50 + noisy,
        "several": np.c_[noisy, X[:n, 3] - noisy],
        "binary": np.where(noisy > 0.7, "yes", "no"),
        "classes": np.array([3, 5, 9])[np.digitize(noisy, [-0.3, 1])],
        "counts": rng.poisson(np.exp(signal / 2)).astype(float),
        "positive": np.exp(noisy / 2),
    }[kind]
    return X[:n], y, rng.uniform(0.5, 2, n), X[n:]


def mixed_frame(n=150, seed=0):
    """A table with a category, missing values and an index of its own, and its labels."""
    rng = np.random.default_rng(seed)
    town = rng.integers(8, size=n)
    frame = pd.DataFrame(
        {
            "age": rng.normal(40, 10, n),
            "hours": np.where(rng.random(n) < 0.2, np.nan, rng.normal(size=n)),
            "town": pd.Categorical(np.array(list("abcdefgh"))[town]),
        },
        index=rng.permutation(n) + 1000,
    )
    y = (frame["age"] - 40) / 10 + 2 * (town % 2) + frame["hours"].isna() + rng.normal(size=n) > 1
    return frame, y.astype(int)
