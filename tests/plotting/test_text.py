"""A user's labels, names and index stay text in every picture."""

import numpy as np
import pandas as pd
import pytest
from matplotlib.text import Text

from memorable import MemorableLogistic, memory_damage
from memorable.plotting import (
    DamageDisplay,
    ExplanationDisplay,
    ImageGridDisplay,
    MemoryMapDisplay,
    ResidualLeverageDisplay,
    RetrainingDisplay,
)
from tests.applications.cases import blobs

LABELS, COLUMNS = ["$5_$10", "_other", r"$1 to \$2, "], ["$a_$", "_$b$"]
points, codes = blobs(3)
X = pd.DataFrame(points, [f"${row}_$" for row in range(90)], COLUMNS)
y, IMAGES = np.array(LABELS)[codes], np.ones((90, 2, 2))


def damage(model):
    table = memory_damage(model, X_test=X, y_test=y, criteria="leverage", fractions=0.2, n_random=0)
    table["criterion"], table.attrs["scoring"] = "_$mine_$", "$cost_$"
    return DamageDisplay(table).plot()


def explanation(model, **options):
    return ExplanationDisplay.from_estimator(model, query=X[codes == 0][:1], k=12, **options)


@pytest.mark.parametrize(
    ("draw", "words"),
    [
        (MemoryMapDisplay.from_estimator, LABELS + COLUMNS),
        (lambda model: ImageGridDisplay.from_estimator(model, images=IMAGES, k=1), LABELS),
        (explanation, [*LABELS, "class $5_$10", "row $3_$"]),
        (lambda model: explanation(model, images=IMAGES), LABELS),
        (ResidualLeverageDisplay.from_estimator, ["_$"]),
        (damage, ["_$mine_$", "$cost_$"]),
        (lambda _: RetrainingDisplay(*points.T, name="$a_$").plot(), ["predicted $a_$"]),
    ],
    ids=["map", "grid", "bars", "images", "residuals", "damage", "retraining"],
)
def test_dollars_and_underscores_are_drawn_as_they_are(draw, words):
    figure = draw(MemorableLogistic().fit(X, y)).figure_
    figure.draw_without_rendering()
    texts = [text for text in figure.findobj(Text) if text.get_visible()]
    for word in words:
        found = [text for text in texts if word in text.get_text()]
        assert found
        assert not any(text.get_parse_math() for text in found)
