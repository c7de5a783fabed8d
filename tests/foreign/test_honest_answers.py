"""Where smooth effects could flatter a model: steps that learn, copies, ties and thresholds."""

import pickle

import numpy as np
import pytest
from scipy.stats import spearmanr
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.datasets import load_breast_cancer, make_classification
from sklearn.decomposition import PCA
from sklearn.feature_selection import SelectKBest, f_regression
from sklearn.frozen import FrozenEstimator
from sklearn.kernel_ridge import KernelRidge
from sklearn.metrics import get_scorer
from sklearn.model_selection import FixedThresholdClassifier
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, scale
from sklearn.svm import SVC

from memorable import UnreliableScoresWarning, from_fitted, metric_influence


def noise_and_ten_causes(width=60):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(260, width))
    return X[:200], 0.3 * X[:200, :10].sum(1) + rng.normal(size=200), X[200:]


def real_lds(model, effects, X, y, queries):
    kept = np.random.default_rng(1).random((40, len(y))) < 0.5
    outputs = np.array([clone(model).fit(X[rows], y[rows]).predict(queries) for rows in kept])
    pairs = zip(effects @ kept.T, outputs.T, strict=True)
    return np.mean([spearmanr(*pair).statistic for pair in pairs])


@pytest.mark.parametrize("step", [PCA(5), SelectKBest(f_regression, k=5)])
def test_the_fidelity_of_a_pipeline_is_that_of_its_whole_refits(step):
    (X, y, queries), model = noise_and_ten_causes(), make_pipeline(step, KernelRidge())
    with pytest.warns(UnreliableScoresWarning, match="refits of the whole Pipeline"):
        ours = from_fitted(clone(model).fit(X, y), X, y)
    effects = ours[-1].influence(ours[:-1].transform(queries))
    assert ours[-1].fidelity_ == pytest.approx(real_lds(model, effects, X, y, queries), abs=0.2)
    assert pickle.loads(pickle.dumps(ours))[-1].fidelity_ == ours[-1].fidelity_


def test_steps_that_fail_on_a_half_leave_the_check_to_the_last_one():
    X, y, _ = noise_and_ten_causes(10)
    X[:, 0] = np.arange(200) // 2
    encoder = make_column_transformer((OneHotEncoder(sparse_output=False), [0]), remainder=PCA())
    model = make_pipeline(encoder, KernelRidge()).fit(X, y)
    alone = from_fitted(model[-1], model[:-1].transform(X), y)
    assert from_fitted(model, X, y)[-1].fidelity_ == pytest.approx(alone.fidelity_)


def test_copies_of_the_checked_rows_do_not_raise_the_fidelity():
    X, y, queries = noise_and_ten_causes(5)
    X, y, model = np.tile(X[:100], (2, 1)), np.tile(y[:100], 2), KernelRidge(0.01, kernel="rbf")
    fits = [from_fitted(clone(model).fit(X, y), X, y, random_state=seed) for seed in range(8)]
    gaps = [x.fidelity_ - real_lds(model, x.influence(queries), X, y, queries) for x in fits]
    assert abs(np.mean(gaps)) < 0.08  # it is 0.11 if the copies stay in


def test_a_frozen_part_is_pointed_out():
    X, y = make_classification(120, 5, random_state=0)
    model = CalibratedClassifierCV(FrozenEstimator(SVC().fit(X[:60], y[:60])), cv=2)
    with pytest.warns(UserWarning, match="FrozenEstimator, which is not retrained"):
        from_fitted(model.fit(X[60:], y[60:]), X[60:], y[60:])


def test_a_slight_effect_breaks_no_tied_vote():
    X, y = load_breast_cancer(return_X_y=True)
    X, y, queries, labels = scale(X)[::2], y[::2], scale(X)[1::2], y[1::2]
    model, rows = KNeighborsClassifier(4), np.arange(len(y))
    ours = from_fitted(clone(model).fit(X, y), X, y)
    real = [clone(model).fit(X[rows != row], y[rows != row]).predict(queries) for row in rows]
    np.testing.assert_array_equal([ours.predict_without(queries, [x]) for x in range(8)], real[:8])
    table = metric_influence(ours, X_test=queries, y_test=labels, metric="accuracy", groups=rows)
    changes = ours.score(queries, labels) - np.mean(real == labels, 1)
    assert abs(table.effect).sum() < 1.5 * abs(changes).sum()


@pytest.mark.parametrize(
    ("model", "scoring"),
    [
        (KNeighborsClassifier(), "neg_log_loss"),
        (FixedThresholdClassifier(GaussianNB(), threshold=0.1), "f1"),
        (FixedThresholdClassifier(GaussianNB(), threshold=0.1), "roc_auc"),
    ],
)
def test_a_scorer_sees_the_real_refits(model, scoring):
    X, y = make_classification(400, 5, flip_y=0.15, random_state=1)
    (X, X_test), (y, y_test), groups = np.split(X, 2), np.split(y, 2), np.arange(200) % 4
    asked = {"X_test": X_test, "y_test": y_test, "metric": scoring, "groups": groups}
    table = metric_influence(model, X, y, **asked, refine=True).sort_values("group")

    def score(rows):
        return get_scorer(scoring)(clone(model).fit(X[rows], y[rows]), X_test, y_test)

    expected = [score(groups >= 0) - score(groups != group) for group in range(4)]
    np.testing.assert_allclose(table.effect, expected, atol=1e-12)
