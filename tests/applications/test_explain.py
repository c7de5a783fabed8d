import numpy as np
import pytest
from sklearn.linear_model import Ridge
from sklearn.neighbors import KNeighborsRegressor

from memorable import LocalDatamodel, MemorableLogistic, MemorableRidge, explain_prediction
from tests.applications.cases import blobs, each_classifier, frame, line, nested

QUERY = np.array([[1.0, 1.0]])


@pytest.mark.parametrize("y_query", [None, 3.0])
def test_the_rows_and_effects_are_those_of_real_refits(y_query):
    X, y = line(25)
    others = [np.arange(25) != row for row in range(-1, 25)]
    outputs = np.array([Ridge().fit(X[kept], y[kept]).predict(QUERY)[0] for kept in others])
    outputs = outputs if y_query is None else (outputs - y_query) ** 2 / 2
    effect = outputs[0] - outputs[1:]
    ranked = np.argsort(-effect if y_query is None else effect)
    table = explain_prediction(MemorableRidge(), X, y, query=QUERY, y_query=y_query, k=3)
    assert table.row.tolist() == [*ranked[:3], *ranked[::-1][:3]]
    assert table.side.tolist() == ["supports"] * 3 + ["opposes"] * 3
    np.testing.assert_allclose(table.effect, effect[table.row])
    np.testing.assert_array_equal(table.label, y[table.row])


@each_classifier
@pytest.mark.parametrize(("y_query", "explained"), [(None, 0), (1, 1)])
def test_the_strongest_supporter_shares_the_explained_class(model, y_query, explained):
    table = explain_prediction(model, *blobs(spread=1.5), query=[-0.8, 0], y_query=y_query, k=1)
    assert table.label.tolist() == [explained, 1 - explained]
    assert table.attrs.items() >= {"output": "margin", "class": explained}.items()


def test_a_side_holds_only_the_rows_that_belong_to_it():
    X, y = line(10)
    model = MemorableRidge().fit(X, y, sample_weight=np.arange(10) > 0)
    table = explain_prediction(model, query=QUERY, k=50)
    assert sorted(table.row) == list(range(1, 10))
    assert ((table.effect > 0) == (table.side == "supports")).all()


def test_target_picks_one_of_several_predictions():
    X, y = line()
    table = explain_prediction(MemorableRidge(), X, np.c_[X[:, 0] ** 2, y], query=QUERY, target=1)
    expected = explain_prediction(MemorableRidge(), X, y, query=QUERY)
    np.testing.assert_allclose(table.effect, expected.effect)


@pytest.mark.parametrize("output", ["margin", "loss"])
def test_a_datamodels_candidates_are_named_by_the_frames_index(output):
    X, y = frame()
    datamodel = LocalDatamodel(
        nested(MemorableLogistic()), n_subsets=32, output=output, random_state=0
    ).fit(X, y, candidates=np.arange(90) >= 60, X_query=X.iloc[:3])
    table = explain_prediction(datamodel, X, query=2, k=2)
    np.testing.assert_array_equal(table.effect, datamodel.weights_[2, table.row - 60])
    np.testing.assert_array_equal(table.effect_se, datamodel.weights_se_[2, table.row - 60])
    assert table.index.equals(X.index[table.row])
    assert table.label.tolist() == y[table.index].tolist()
    assert (table.effect.iloc[0] > 0) == (output == "margin")


def test_a_datamodel_explains_any_estimator():
    X, y = np.arange(12.0)[:, None], np.zeros(12)
    y[[5, 6]] = 10, -10
    datamodel = LocalDatamodel(KNeighborsRegressor(3), n_subsets=48, n_validation=0, random_state=0)
    datamodel.fit(X, y, candidates=np.arange(12) > 3, X_query=[[5.5]])
    assert explain_prediction(datamodel, X, y, query=0, k=1).label.tolist() == [10, -10]
    assert "label" not in explain_prediction(datamodel, query=0)
    for options, cause in [
        ({"query": 1}, "query must be"),
        ({"query": [5.5]}, "position"),
        ({"query": 0, "y_query": 1}, "when it is fitted"),
        ({"query": 0, "X": X[:5]}, "all the datamodel's training rows"),
    ]:
        with pytest.raises(ValueError, match=cause):
            explain_prediction(datamodel, **options)


def test_bad_input_is_named():
    X, y = blobs()
    datamodel = LocalDatamodel(MemorableLogistic(), n_subsets=8, n_validation=0, output="latent")
    with pytest.raises(ValueError, match="output='margin'"):
        explain_prediction(datamodel.fit(X, y, X_query=QUERY), query=0)
    for targets, options, cause in [
        (y, {"k": 0}, "k must"),
        (y, {"target": 0}, "several targets"),
        (np.c_[y, y], {}, "several targets"),
    ]:
        with pytest.raises(ValueError, match=cause):
            explain_prediction(MemorableRidge(), X, targets, query=QUERY, **options)
