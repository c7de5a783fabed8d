"""Every job finds the model, and the user's rows, in the same way."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from imblearn.over_sampling import SMOTE, RandomOverSampler
from imblearn.pipeline import make_pipeline as make_sampling_pipeline
from imblearn.under_sampling import RandomUnderSampler
from scipy import sparse
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.exceptions import NotFittedError
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler, TargetEncoder

from memorable import (
    LocalDatamodel,
    MemorableLogistic,
    MemorableRidge,
    MemorableSampler,
    explain_prediction,
    find_flip_set,
    find_label_issues,
    memory_damage,
)
from tests.applications.cases import blobs, encoder, frame, line, nested


@pytest.mark.parametrize("fitted", [False, True])
def test_a_nested_pipeline_gives_its_last_steps_answers_under_the_frames_index(fitted):
    X, y = frame()
    pipe, rows = nested(MemorableLogistic()), encoder().fit_transform(X)
    pipe, bare = pipe.fit(X, y) if fitted else pipe, MemorableLogistic().fit(rows, y)
    near = int(np.argmin(abs(bare.decision_function(rows))))
    for table, expected in [
        (find_label_issues(pipe, X, y), find_label_issues(bare)),
        (
            explain_prediction(pipe, X, y, query=X.iloc[[near]]),
            explain_prediction(bare, query=rows[near]),
        ),
    ]:
        pd.testing.assert_frame_equal(table, expected.set_index(X.index[expected.row]))
    flip = find_flip_set(pipe, X, y, query=X.iloc[[near]])
    assert flip.rows.tolist() == find_flip_set(bare, query=rows[near]).rows.tolist() != []
    assert flip.index.equals(X.index[flip.rows])
    options = {"y_test": y, "scoring": "neg_log_loss", "fractions": 0.2, "n_random": 0}
    pd.testing.assert_frame_equal(
        memory_damage(pipe, X, y, X_test=X, **options), memory_damage(bare, X_test=rows, **options)
    )
    assert hasattr(pipe, "classes_") == fitted


def test_a_fitted_model_remembers_its_index_even_if_it_repeats():
    X, y = line()
    X = pd.DataFrame(X, index=list("ab") * 40)
    table = find_label_issues(MemorableRidge().fit(X, y))
    assert table.index.tolist() == X.index[table.row].tolist()
    assert len(table) == 80


@pytest.mark.parametrize(
    "wrap",
    [
        lambda pipe, X, y: GridSearchCV(pipe, {"memorableridge__alpha": [1.0, 1e9]}, cv=2),
        lambda pipe, X, y: GridSearchCV(pipe, {"memorableridge__alpha": [1.0]}, cv=2).fit(X, y),
        lambda pipe, X, y: FrozenEstimator(pipe.fit(X, y)),
        lambda pipe, X, y: LocalDatamodel(pipe, n_subsets=16, n_validation=0, random_state=0),
    ],
    ids=["search", "fitted search", "frozen", "datamodel"],
)
def test_wrappers_are_looked_into(wrap):
    X, y = line()
    pipe = make_pipeline(StandardScaler(), MemorableRidge())
    pd.testing.assert_frame_equal(
        find_label_issues(wrap(clone(pipe), X, y), X, y), find_label_issues(pipe, X, y)
    )


def test_rows_are_traced_back_through_samplers():
    X, y = frame()
    y.iloc[np.flatnonzero(y == "no")[-5:]] = "yes"
    samplers = RandomUnderSampler(random_state=0), MemorableSampler(MemorableLogistic(), 0.8)
    pipe = make_sampling_pipeline(encoder(), *samplers, MemorableLogistic()).fit(X, y)
    kept = samplers[0].sample_indices_[samplers[1].sample_indices_]
    bare = MemorableLogistic().fit(pipe[0].transform(X)[kept], y.iloc[kept])
    table, expected = find_label_issues(pipe, X), find_label_issues(bare)
    assert table.row.tolist() == kept[expected.row].tolist()
    assert table.given_label.tolist() == y[table.index].tolist()
    table = explain_prediction(pipe, X, query=X.iloc[[0]])
    assert table.label.tolist() == y[table.index].tolist()
    flip = find_flip_set(pipe, X, query=X.iloc[[kept[0]]], max_rows=0.9, candidates=kept[::2])
    assert set(flip.rows) <= set(kept[::2])


@pytest.mark.parametrize("sampler", [SMOTE(random_state=0), RandomOverSampler(random_state=0)])
def test_a_sampler_that_adds_rows_is_refused(sampler):
    X, y = blobs()
    y[:20] = 0
    with pytest.raises(ValueError, match="cannot be traced back"):
        find_label_issues(make_sampling_pipeline(sampler, MemorableLogistic()), X, y)


@pytest.mark.parametrize("steps", [[], [StandardScaler()]])
def test_other_rows_than_those_fitted_are_refused(steps):
    X, y = blobs()
    model = make_pipeline(*steps, MemorableLogistic()).fit(X, y)
    swapped = X[[1, 0, *range(2, 90)]]
    for given, cause in [((X[:50],), "50 rows"), ((swapped,), "X differs"), ((X, 1 - y), "y diff")]:
        with pytest.raises(ValueError, match=cause):
            find_label_issues(model, *given)


def test_a_cross_fitted_encoder_needs_y_to_vouch_for_the_rows():
    X, y = frame()
    steps = make_column_transformer((TargetEncoder(), ["colour"]), remainder="passthrough")
    pipe = make_pipeline(steps, MemorableLogistic()).fit(X, y)
    with pytest.raises(ValueError, match="pass y too"):
        find_label_issues(pipe, X)
    assert set(find_label_issues(pipe, X, y).index) == set(X.index)


def test_a_query_may_come_in_any_form():
    X, y = frame()
    pipe = nested(MemorableLogistic()).fit(X, y)
    row = int(np.argmax(X.colour.isna()))
    expected = explain_prediction(pipe, query=X.iloc[[row]])
    pd.testing.assert_frame_equal(explain_prediction(pipe, query=X.iloc[row]), expected)

    X, y = blobs()
    model = MemorableLogistic().fit(X, y)
    expected = explain_prediction(model, query=X[:1])
    for query in X[0], X[0].tolist(), X[:1].tolist(), sparse.csr_array(X[:1]):
        pd.testing.assert_frame_equal(explain_prediction(model, query=query), expected)
    for table in pl.DataFrame(X), sparse.csr_array(X):
        result = explain_prediction(MemorableLogistic().fit(table, y), table, query=table[:1])
        pd.testing.assert_frame_equal(result, expected)
    for query in X[0, :-1], 3.0:
        with pytest.raises(ValueError, match="query must be"):
            explain_prediction(model, query=query)


def test_a_text_pipeline_takes_a_string():
    texts, y = ["good film", "good book", "bad film", "bad play"], [1, 1, 0, 0]
    pipe = make_pipeline(CountVectorizer(), MemorableLogistic())
    for query in "a book", ["a book"], pd.Series(["a book"]):
        assert explain_prediction(pipe, texts, y, query=query).row.iloc[0] == 1


def test_what_cannot_be_analysed_is_named():
    with pytest.raises(ValueError, match="got StandardScaler"):
        find_label_issues(make_pipeline(StandardScaler()), *blobs())
    with pytest.raises(NotFittedError, match="pass X and y"):
        find_label_issues(MemorableLogistic())
    with pytest.raises(ValueError, match="refit=True"):
        find_label_issues(GridSearchCV(MemorableRidge(), {}, refit=False), *line())
