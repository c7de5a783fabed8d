"""The audit's page, in Chromium."""

import base64
import io
import os
import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from playwright.sync_api import sync_playwright
from sklearn.compose import make_column_transformer
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

from memorable import audit

MARKUP = '</td><img src=x onerror="document.title=1"><b>{{ 7 * 7 }} &amp; \'é猫'


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("google-chrome")
    if path is None and not os.environ.get("MEMORABLE_NEEDS_BROWSER"):
        pytest.skip("Chromium is not installed.")
    with sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=path)


@pytest.fixture
def page(browser):
    """One that fails the test if it asks for any other file, or meets an error."""
    page, trouble = browser.new_page(), []
    page.on(
        "request", lambda x: x.is_navigation_request() or x.url[:5] == "data:" or trouble.append(x)
    )
    page.on("pageerror", lambda error: trouble.append(error))
    page.on("console", lambda message: trouble.append(message.text))
    yield page
    page.close()
    assert trouble == []


@pytest.fixture(scope="module")
def report():
    """Markup in every place that the user's text can reach."""
    rng = np.random.default_rng(0)
    clean, kind = rng.integers(0, 2, 400), rng.choice([MARKUP, "plain"], 400)
    X = pd.DataFrame({MARKUP: kind, "x": rng.normal(size=400) + 5 * clean})
    X["note"] = [f"{MARKUP} {word} {'w' * 200}" for word in rng.permutation(400)]
    X.index = [f"{MARKUP}{row}" for row in range(400)]
    y = np.array([MARKUP, "other"])[clean ^ ((kind == MARKUP) & (rng.random(400) < 0.3))]
    X.iloc[1] = X.iloc[0]
    encoder = make_column_transformer((OneHotEncoder(), [MARKUP]), ("passthrough", ["x"]))
    return audit(make_pipeline(encoder, LogisticRegression()), X, y, X_test=X[:3], cv=3)


@pytest.mark.parametrize("width", [360, 1200])
def test_text_stays_text_and_fits_the_screen(page, report, width, tmp_path):
    path = tmp_path / "audit.html"
    assert report.to_html(path) == path.read_text(encoding="utf-8")
    page.set_viewport_size({"width": width, "height": 700})
    page.goto(path.as_uri())
    assert page.title() == "Audit of 400 rows for LogisticRegression"
    assert page.locator("img").count() == 0
    for section in ("labels", "duplicates", "leaks", "harmful", "slices"):
        assert MARKUP in page.locator(f"#{section}").inner_text()
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert page.locator("#curve circle[r='3.5']").count() == len(report.curve)


@pytest.mark.parametrize("width", [360, 1200])
def test_a_click_sorts_the_rows(page, report, width):
    page.set_viewport_size({"width": width, "height": 700})
    page.set_content(report.to_html())
    top = report.rows.probability.nlargest(page.locator("#labels tbody tr").count())

    def names():
        return page.locator("#labels td[data-name=Row]").all_text_contents()

    assert names() == top.index.tolist()
    page.locator("#labels").get_by_role("button", name="Chance").click()
    assert names() == top.index.tolist()[::-1]
    for _ in range(2):
        page.locator("#labels").get_by_role("button", name="Row").click()
    assert names() == sorted(top.index, key=lambda name: -int(name.removeprefix(MARKUP)))


def test_a_notebook_shows_it_and_keeps_its_own_styles(page, report):
    page.set_content(f"<h1>Notebook</h1>{report._repr_html_()}")
    assert MARKUP in page.frame_locator("iframe").locator("#labels").inner_text()
    assert page.evaluate("getComputedStyle(document.body).maxWidth") == "none"


def test_a_digit_is_shown_beside_those_that_contradict_it(page):
    X, y = load_digits(n_class=3, return_X_y=True)
    X, y = X[:150], y[:150]
    y[6] = 2  # a 0
    page.set_content(audit(LogisticRegression(), X / 16, y, cv=2).to_html())
    first = page.locator("#labels tbody tr").first
    assert [text[-3:] for text in first.locator(".caption").all_text_contents()] == [": 0"] * 3
    images = first.locator("img")
    assert images.evaluate_all("all => all.map(each => each.naturalWidth)") == [8] * 4
    file = io.BytesIO(base64.b64decode(images.first.get_attribute("src").partition(",")[2]))
    np.testing.assert_allclose(np.ravel(Image.open(file)), X[6] * 255 / 16, atol=0.5)
