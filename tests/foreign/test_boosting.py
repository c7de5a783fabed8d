"""Boosted trees against a plain replay of their rounds, with the splits fixed."""

import numpy as np
import pytest
import xgboost
from lightgbm import LGBMClassifier, LGBMRegressor, early_stopping
from scipy.special import expit, log_softmax, logit, softmax
from sklearn.base import clone, is_classifier
from sklearn.ensemble import GradientBoostingClassifier as GBC
from sklearn.ensemble import GradientBoostingRegressor as GBR
from sklearn.ensemble import HistGradientBoostingClassifier as HGBC
from sklearn.ensemble import HistGradientBoostingRegressor as HGBR
from xgboost import XGBClassifier, XGBRegressor

from memorable import from_fitted
from memorable.estimators.unwrap import unwrap
from tests.foreign.data import mixed_frame, problem

RATE = 0.3
SKLEARN = {"n_estimators": 6, "learning_rate": RATE, "max_depth": 2, "min_samples_leaf": 8}
HIST = {"max_iter": 6, "learning_rate": RATE, "max_depth": 2}
LIGHT = {"n_estimators": 6, "learning_rate": RATE, "max_depth": 2, "verbose": -1, "n_jobs": 1}
XGB = {"n_estimators": 6, "learning_rate": RATE, "max_depth": 2, "n_jobs": 1}
# XGBoost 3.1 starts several classes from their shares, and not from the logarithms of those.
XGB_CLASSES = {
    "l2": 1,
    "factor": 2,
    "link": np.array if xgboost.__version__[:4] == "3.1." else np.log,
}


def leaves_and_scores(model, X):
    """``(rows, trees)`` and ``(rows, C)``."""
    if isinstance(model, HGBC | HGBR):
        staged = model.staged_decision_function if is_classifier(model) else model.staged_predict
        scores = np.array(list(staged(X)))
        scores = np.log(scores) if model.loss in ("poisson", "gamma") else scores
        steps = np.diff(scores, axis=0, prepend=0).reshape(len(scores), len(X), -1)
        return np.hstack(list(steps.round(10))), scores[-1]
    if isinstance(model, LGBMClassifier | LGBMRegressor):
        return model.predict(X, pred_leaf=True), model.predict(X, raw_score=True)
    if isinstance(model, XGBClassifier | XGBRegressor):
        return model.apply(X), model.predict(X, output_margin=True)
    scores = model.decision_function(X) if is_classifier(model) else model.predict(X)
    return model.apply(X).reshape(len(X), -1), scores


def derivatives(kind, f, y, power):
    if kind in ("binary", "classes"):
        p = expit(f) if kind == "binary" else softmax(f, axis=1)
        return y - p, p * (1 - p)
    if kind == "real":
        return y - f, np.ones_like(f)
    seen, expected = y * np.exp((1 - power) * f), np.exp((2 - power) * f)
    return seen - expected, (power - 1) * seen + (2 - power) * expected


def replay(
    kind, leaves, y, w, *, l2=0, l1=0, factor=1, cap=np.inf, power=1, start=None, link=np.log
):
    """The scores of the training rows and then the queries, with these weights."""
    n, width, mean = len(y), y.shape[1], w @ y / w.sum()
    if start is None:
        start = {"real": np.array, "binary": logit}.get(kind, link)(mean)
    f = np.tile(start - np.mean(start) * (width > 1), (len(leaves), 1))
    for trees in np.split(leaves, leaves.shape[1] // width, axis=1):
        r, h = derivatives(kind, f[:n], y, power)
        for k, leaf in enumerate(trees.T):
            for each in np.unique(leaf):
                own = w * (leaf[:n] == each)
                pull = np.sign(own @ r[:, k]) * max(abs(own @ r[:, k]) - l1, 0)
                f[leaf == each, k] += RATE * np.clip(
                    pull / (factor * own @ h[:, k] + l2), -cap, cap
                )
    return f


def as_latent(kind, f):
    """Logits up to a common shift, or predictions."""
    if kind == "classes":
        return f - f.mean(-1, keepdims=True)
    return np.exp(f) if kind in ("counts", "positive") else f


CASES = [
    ("real", GBR(**SKLEARN), {}),
    ("real", GBR(**SKLEARN, init="zero"), {"start": np.zeros(1)}),
    ("binary", GBC(**SKLEARN), {}),
    ("classes", GBC(**SKLEARN), {"factor": 1.5}),
    ("real", HGBR(**HIST, l2_regularization=3), {"l2": 3}),
    ("counts", HGBR(**HIST, loss="poisson"), {}),
    ("positive", HGBR(**HIST, loss="gamma"), {"power": 2}),
    ("binary", HGBC(**HIST), {}),
    ("classes", HGBC(**HIST), {}),
    ("real", LGBMRegressor(**LIGHT, reg_lambda=2, reg_alpha=3), {"l2": 2, "l1": 3}),
    ("counts", LGBMRegressor(**LIGHT, objective="poisson"), {"factor": np.exp(0.7)}),
    ("positive", LGBMRegressor(**LIGHT, objective="tweedie"), {"power": 1.5}),
    ("binary", LGBMClassifier(**LIGHT, max_delta_step=0.6), {"cap": 0.6}),
    ("classes", LGBMClassifier(**LIGHT), {"factor": 1.5}),
    ("real", XGBRegressor(**XGB, base_score=48), {"l2": 1, "start": np.full(1, 48.0)}),
    (
        "counts",
        XGBRegressor(**XGB, objective="count:poisson"),
        {"l2": 1, "factor": np.exp(0.7), "cap": 0.7},
    ),
    ("positive", XGBRegressor(**XGB, objective="reg:gamma"), {"l2": 1, "power": 2}),
    ("binary", XGBClassifier(**XGB, reg_alpha=1), {"l2": 1, "l1": 1}),
    ("classes", XGBClassifier(**XGB), XGB_CLASSES),
]


def coded(kind, y):
    return np.unique(y, return_inverse=True)[1] if kind in ("binary", "classes") else y


@pytest.mark.parametrize(("kind", "model", "rule"), CASES)
def test_influence_is_the_finite_difference_with_the_splits_fixed(kind, model, rule):
    X, y, w, queries = problem(kind)
    y, light, heavy = coded(kind, y), np.arange(4), np.arange(4, 14)
    w[light] = 1e-3  # for these, with minus without is a derivative
    model = clone(model).fit(X, y, sample_weight=w)
    leaves, scores = leaves_and_scores(model, np.r_[X, queries])
    target = np.eye(3)[y] if kind == "classes" else y[:, None]
    full = as_latent(kind, replay(kind, leaves, target, w, **rule))
    np.testing.assert_allclose(full, as_latent(kind, scores.reshape(full.shape)), atol=1e-4)

    found = from_fitted(model, X, y, w).influence(queries, output="latent").reshape(6, len(y), -1)
    found = as_latent(kind, found) if kind == "classes" else found
    # The other rows' answer to a whole row is first order. That is rougher at the kink of an L1
    # penalty, and under a Gamma loss, where one row can hold much of a leaf's curvature.
    rough = "l1" in rule or rule.get("power") == 2
    for rows, tolerance in ((light, 1e-3), (heavy, 0.2 if rough else 0.1)):
        without = [replay(kind, leaves, target, w * (np.arange(len(y)) != i), **rule) for i in rows]
        true = np.stack([full - as_latent(kind, each) for each in without], 1)[-6:]
        assert np.linalg.norm(found[:, rows] - true) < tolerance * np.linalg.norm(true)


@pytest.mark.parametrize("link", [np.array, lambda mean: np.full(3, 0.5)], ids=["3.1", "older"])
def test_the_first_score_of_an_older_xgboost_moves_by_its_own_rule(link):
    X, y, _, queries = problem("classes")
    target, w = np.eye(3)[coded("classes", y)], np.r_[1e-3, np.ones(len(y) - 1)]
    model = XGBClassifier(**XGB, base_score=link(w @ target / w.sum()).tolist())
    model.fit(X, target.argmax(1), sample_weight=w)
    model.base_score = None  # as if that version had chosen it
    leaves, rule = model.apply(np.r_[X, queries]), XGB_CLASSES | {"link": link}
    full, without = (
        log_softmax(replay("classes", leaves, target, each, **rule)[-6:], axis=1)
        for each in (w, np.r_[0, w[1:]])
    )
    found = from_fitted(model, X, target.argmax(1), w).influence(queries, output="latent")[:, 0]
    np.testing.assert_allclose(found, full - without, atol=1e-3 * np.abs(found).max())


def test_lightgbm_itself_refits_its_leaves_to_the_same_change():
    X, y, _, queries = problem("real")
    model = LGBMRegressor(**LIGHT, boost_from_average=False).fit(X, y - 50)
    found = from_fitted(model, X, y - 50).influence(queries)[:, 0]
    without = model.booster_.refit(X[1:], y[1:] - 50, decay_rate=0).predict(queries)
    true = model.predict(queries) - without
    np.testing.assert_allclose(found, true, atol=0.05 * np.abs(true).max())


def test_the_latent_of_probabilities_is_their_logarithm():
    X, y, _, queries = problem("classes")
    y, w = coded("classes", y), np.r_[1e-3, np.ones(len(y) - 1)]
    model = XGBClassifier(**XGB).fit(X, y, sample_weight=w)
    leaves = model.apply(np.r_[X, queries])
    full, without = (
        log_softmax(replay("classes", leaves, np.eye(3)[y], each, **XGB_CLASSES)[-6:], axis=1)
        for each in (w, np.r_[0, w[1:]])
    )
    found = from_fitted(model, X, y, w).influence(queries, output="latent")[:, 0]
    np.testing.assert_allclose(found, full - without, atol=1e-3 * np.abs(found).max())


@pytest.mark.parametrize(
    "model",
    [
        HGBC(**HIST, categorical_features="from_dtype", l2_regularization=1),
        HGBC(**HIST, categorical_features="from_dtype", class_weight="balanced"),
        HGBC(**HIST, categorical_features="from_dtype", class_weight={0: 1, 1: 3}),
        LGBMClassifier(**LIGHT, min_data_per_group=5, cat_smooth=1),
        LGBMClassifier(**LIGHT, class_weight="balanced"),
        LGBMClassifier(**LIGHT, is_unbalance=True, lambda_l2=2),
        LGBMClassifier(**LIGHT, scale_pos_weight=3),
        XGBClassifier(**XGB, enable_categorical=True, scale_pos_weight=3),
    ],
)
def test_categories_missing_values_and_class_weights_are_read_exactly(model):
    X, y = mixed_frame()
    model = clone(model).fit(X, y)
    assert np.isfinite(from_fitted(model, X, y).influence(X[:3])).all()
    y.iloc[5] = 1 - y.iloc[5]
    with pytest.raises(ValueError, match="not the rows"):
        from_fitted(model, X, y)


LONG = {"n_estimators": 40, "max_depth": 4, "random_state": 0}


@pytest.mark.parametrize(
    "model",
    [
        GBR(**LONG, subsample=0.6),
        HGBR(max_iter=30, early_stopping=True, min_samples_leaf=5, random_state=0),
        LGBMRegressor(**LIGHT | LONG, subsample=0.6, subsample_freq=1, min_child_samples=5),
        XGBRegressor(**XGB | LONG, subsample=0.6),
    ],
)
def test_where_trees_saw_unknown_rows_their_own_pass_and_others_do_not(model):
    X, y, _, _ = problem("real", 400)
    model = clone(model).fit(X[:200], y[:200])
    own = from_fitted(model, X[:200], y[:200]).influence(X[:200]).diagonal()
    assert np.corrcoef(own, y[:200] - model.predict(X[:200]))[0, 1] > 0.5
    with pytest.raises(ValueError, match="not the rows"):
        from_fitted(model, X[200:], y[200:])


@pytest.mark.filterwarnings("ignore:The argument .eval_set. is deprecated")
def test_rounds_past_the_best_one_are_left_out_as_predict_leaves_them():
    X, y, _, queries = problem("real", 200)
    rows, held = (X[:120], y[:120]), [(X[120:], y[120:])]
    stopped = XGBRegressor(**XGB | {"n_estimators": 99}, early_stopping_rounds=3)
    stopped.fit(*rows, eval_set=held, verbose=False)
    short = XGBRegressor(**XGB | {"n_estimators": stopped.best_iteration + 1}).fit(*rows)
    light = LGBMRegressor(**LIGHT | {"n_estimators": 99})
    light.fit(*rows, eval_set=held, callbacks=[early_stopping(3, verbose=False)])
    same = LGBMRegressor(**LIGHT | {"n_estimators": light.best_iteration_}).fit(*rows)
    for pair in ((stopped, short), (light, same)):
        np.testing.assert_allclose(*(from_fitted(each, *rows).influence(queries) for each in pair))


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (GBR(loss="huber"), "loss='huber'"),
        (HGBR(loss="absolute_error"), "loss='absolute_error'"),
        (HGBR(monotonic_cst=[1, 1, 0, 0]), "monotonic_cst="),
        (LGBMRegressor(boosting_type="dart", verbose=-1), "boosting='dart'"),
        (LGBMRegressor(linear_tree=True, verbose=-1), "linear_tree="),
        (XGBRegressor(objective="reg:absoluteerror"), "objective='reg:absoluteerror'"),
    ],
)
def test_leaves_with_no_formula_are_not_read(model, cause):
    rounds = {"max_iter" if isinstance(model, HGBR) else "n_estimators": 3}
    X, y = problem("real")[:2]
    fit = unwrap(clone(model).set_params(**rounds).fit(X, y), X, y).fit
    assert fit.retrains
    assert cause in fit.description
