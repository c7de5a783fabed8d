import subprocess
import sys

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from scipy.special import logit
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import r2_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from memorable import LocalDatamodel, MemorableLogistic, MemorableRidge
from memorable.plotting import (
    DamageDisplay,
    ExplanationDisplay,
    ImageGridDisplay,
    MemoryMapDisplay,
    ResidualLeverageDisplay,
    RetrainingDisplay,
)
from tests.applications.cases import blobs, each_classifier, each_regressor, frame, line, nested

X, y = line()
# Row i's image is i everywhere, but for two corners that pin the scale of brightness.
IMAGES = np.arange(90.0)[:, None, None] * np.ones((3, 3))
IMAGES[:, 0, 0], IMAGES[:, 2, 2] = 0, 100

each_display = pytest.mark.parametrize(
    ("display", "options"),
    [
        (DamageDisplay, {"X_test": X, "y_test": y, "fractions": 0.2}),
        (ExplanationDisplay, {"query": X[0]}),
        (ImageGridDisplay, {"images": IMAGES[:80]}),
        (MemoryMapDisplay, {}),
        (ResidualLeverageDisplay, {}),
        (RetrainingDisplay, {}),
    ],
)


def shown(artists):
    return [round(100 * float(np.mean(each.get_array()[1, 1]))) for each in artists]


@each_display
def test_a_display_draws_where_it_is_told_and_again_without_the_model(display, options):
    figure, ax = plt.subplots()
    drawn = display.from_estimator(MemorableRidge(), X, y, ax=ax, **options)
    assert (drawn.ax_, drawn.figure_, plt.get_fignums()) == (ax, figure, [figure.number])
    assert drawn.plot() is drawn
    assert len(drawn.ax_.get_children()) == len(ax.get_children())
    drawn.figure_.canvas.draw()
    box, page = drawn.figure_.get_tightbbox(), drawn.figure_.bbox_inches.padded(0.02)
    assert page.contains(*box.min)
    assert page.contains(*box.max)


@each_display
def test_without_matplotlib_the_extra_is_named_before_any_fit(display, options, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    with pytest.raises(ImportError, match=r"scikit-memorable\[plot\]"):
        display.from_estimator(MemorableRidge(alpha=-1), X, y, **options)


def test_importing_the_displays_does_not_load_matplotlib():
    code = "import sys, memorable.plotting; sys.exit('matplotlib' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


@each_classifier
def test_marker_areas_follow_the_scores_and_regions_the_predictions(model):
    X, y = blobs(3)
    X = pd.DataFrame(X * [1, 1.5], columns=["u", "v"])
    pipe = make_pipeline(StandardScaler(), model).fit(X, y)
    display = MemoryMapDisplay.from_estimator(pipe, X, criterion="lambda", grid_resolution=9)
    for code, scatter in enumerate(display.scatters_):
        np.testing.assert_allclose(scatter.get_offsets(), X[y == code])
        assert np.corrcoef(scatter.get_sizes(), model.lambda_[y == code])[0, 1] > 0.9999
    spot = pd.DataFrame({"u": display.grid[0][[2]], "v": display.grid[1][[6]]})
    np.testing.assert_allclose(display.response[6, 2], pipe.predict_proba(spot)[0], atol=1e-6)
    assert (display.ax_.get_xlabel(), display.ax_.get_ylabel()) == ("u", "v")


@each_regressor
def test_one_feature_is_drawn_as_a_curve(model):
    model = clone(model).fit(X[:, :1], y)
    display = MemoryMapDisplay.from_estimator(model)
    grid, curve = display.ax_.lines[0].get_data()
    np.testing.assert_allclose(curve, model.predict(grid[:, None]))
    np.testing.assert_allclose(display.scatters_[0].get_offsets(), np.c_[X[:, 0], y])


def test_two_classes_on_one_feature_show_the_second_classs_probability():
    model = MemorableLogistic().fit(X[:, :1], y > 0)
    grid, curve = MemoryMapDisplay.from_estimator(model).ax_.lines[0].get_data()
    np.testing.assert_allclose(curve, model.predict_proba(grid[:, None])[:, 1])


def test_a_wrong_label_is_marked_and_named_by_its_index():
    X, y = frame()
    row = int(np.argmin(X.a))
    y.iloc[row] = "yes"
    pipe = nested(MemorableLogistic()).fit(X, y)
    display, model = ResidualLeverageDisplay.from_estimator(pipe, X), pipe[-1][-1]
    first = display.scatters_["probably wrong"].get_offsets()[0]
    np.testing.assert_allclose(first, [model.leverage_[row], abs(model.residuals_[row])])
    assert display.ax_.texts[0].get_text() == str(X.index[row])


@pytest.mark.parametrize(
    "images",
    [
        IMAGES,
        IMAGES.reshape(90, 9),
        IMAGES.astype(np.uint8)[..., None].repeat(3, 3),
        np.pad(IMAGES, [(0, 0), (0, 2), (0, 2)])[:, None],
        np.pad(IMAGES, [(0, 0), (0, 2), (0, 2)])[:, None].repeat(3, 1),
    ],
    ids=["grey", "flat", "colour", "grey, channels first", "colour, channels first"],
)
def test_the_grid_runs_from_most_to_least_memorable_in_each_class(images):
    X, y = blobs()
    model = MemorableLogistic().fit(X, y)
    display = ImageGridDisplay.from_estimator(model, images=images, k=2, criterion="leverage")
    ranked = np.argsort(-model.leverage_)
    expected = [row for c in (0, 1) for row in ranked[y[ranked] == c][[0, 1, -2, -1]]]
    assert shown(display.images_) == expected
    corners = [(image.get_extent()[2], image.get_extent()[0]) for image in display.images_]
    assert corners == sorted(corners)


def test_a_small_class_shows_no_image_twice():
    X, y = blobs()
    y[:3] = 2
    display = ImageGridDisplay.from_estimator(MemorableLogistic(), X, y, images=IMAGES)
    assert sorted(shown(display.images_[20:])) == [0, 1, 2]


def test_damage_curves_are_means_over_repeats():
    display = DamageDisplay.from_estimator(MemorableRidge(), X, y, X_test=X, y_test=y)
    random = display.table.query("order == 'random' and fraction == 0.4").score
    assert display.lines_["random", "random"].get_xydata()[-1] == pytest.approx(
        [0.4, random.mean()]
    )
    assert len(display.ax_.collections) == 1
    assert len({(each.get_marker(), each.get_ls()) for each in display.lines_.values()}) == 5


def test_an_explanation_shows_the_tables_rows():
    model = MemorableRidge().fit(X, y)
    bars = ExplanationDisplay.from_estimator(model, query=X[0], k=3)
    ticks = {tick.get_position()[1]: tick.get_text() for tick in bars.ax_.get_yticklabels()}
    for bar, row in zip(bars.artists_, bars.table.row, strict=True):
        assert bar.get_width() == pytest.approx(model.influence(X[:1])[0, row])
        assert ticks[round(bar.get_center()[1])].startswith(f"row {row},")
    tiles = ExplanationDisplay.from_estimator(
        model, query=X[0], k=3, images=IMAGES[:80], query_image=IMAGES[85]
    )
    assert shown(tiles.ax_.images) == [*bars.table.row, 85]
    with pytest.raises(ValueError, match="one image per training row"):
        ExplanationDisplay.from_estimator(model, query=X[0], images=IMAGES)


def test_a_datamodels_points_are_centred_on_each_query():
    datamodel = LocalDatamodel(MemorableRidge(), n_subsets=32, random_state=0)
    datamodel.fit(X, y, candidates=np.arange(80) < 30, X_query=X[:4])
    display = RetrainingDisplay.from_estimator(datamodel)
    np.testing.assert_allclose(display.retrained.mean(0), 0, atol=1e-12)
    np.testing.assert_allclose(
        display.predicted - display.retrained,
        datamodel.validation_predicted_ - datamodel.validation_retrained_,
    )
    predicted, retrained = display.scatter_.get_offsets().T
    assert (
        f"{r2_score(retrained, predicted):.3f}" in display.ax_.get_legend().get_title().get_text()
    )
    one = RetrainingDisplay.from_estimator(datamodel, query=2)
    np.testing.assert_allclose(one.predicted, display.predicted[:, 2])
    assert len(ExplanationDisplay.from_estimator(datamodel, query=1).ax_.collections) == 1


def test_a_models_points_are_real_refits():
    full = Ridge().fit(X, y).predict(X)
    left = [Ridge().fit(np.delete(X, i, 0), np.delete(y, i)).predict(X[[i]])[0] for i in range(80)]
    display = RetrainingDisplay.from_estimator(MemorableRidge(), X, y, n_rows=4)
    assert display.retrained[:2, 0] == pytest.approx(sorted(full - left, key=abs)[::-1][:2])


def test_a_classifiers_points_are_changes_in_the_margin():
    X, y = blobs(3, spread=2)
    model, rows = MemorableLogistic().fit(X, y), np.arange(90)
    effects = model.influence(X, y)[rows, rows]
    row = effects.argmax()
    left = LogisticRegression(solver="newton-cholesky", tol=1e-12)
    left.fit(X[rows != row], y[rows != row])
    with_it, without = (logit(each.predict_proba(X)[row, y[row]]) for each in (model, left))
    display = RetrainingDisplay.from_estimator(model, n_rows=2)
    assert display.scatter_.get_offsets()[0].tolist() == pytest.approx(
        [effects[row], with_it - without]
    )


@pytest.mark.parametrize(
    ("display", "data", "options", "cause"),
    [
        (MemoryMapDisplay, (np.c_[X, X], y), {}, "one or two features"),
        (MemoryMapDisplay, (X, X), {}, "one target"),
        (ImageGridDisplay, (X, y), {}, "images must be numbers"),
        (ImageGridDisplay, (X, y), {"images": IMAGES}, "one image per training row"),
        (ImageGridDisplay, (X, y), {"images": IMAGES[:80], "class_names": "ab"}, "class_names"),
        (ExplanationDisplay, (X, y), {"query": X[0], "images": IMAGES}, "one image per training"),
        (ExplanationDisplay, (X, y), {"query": X[0], "query_image": IMAGES[0]}, "needs images"),
        (RetrainingDisplay, (X, y), {"query": 0}, "for a datamodel"),
    ],
)
def test_what_cannot_be_drawn_is_named(display, data, options, cause):
    with pytest.raises(ValueError, match=cause):
        display.from_estimator(MemorableRidge(), *data, **options)
    assert not plt.get_fignums()
