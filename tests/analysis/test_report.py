"""The verdict, the pictures and the page."""

import base64
import re
import shutil
from dataclasses import replace
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

from dubiety import BayesianClassifier, BayesianRegressor
from dubiety.analysis import inspection, plots
from dubiety.analysis.cross_validation import MODEL, cross_validate
from dubiety.analysis.report import breakdown
from dubiety.analysis.report.page import Report
from dubiety.analysis.report.verdict import Verdict
from dubiety.model.distributions.observation import LocationScale

SCRIPT, LABEL = "<script>alert(1)</script>", '"><img src=x> $\\bad{$ 東京'
RNG = np.random.default_rng(0)
X = pd.DataFrame(
    {
        SCRIPT: RNG.normal(size=300),
        "kind": RNG.choice([LABEL, "plain"], 300),
        "when": pd.date_range("2020-01-01", periods=300),
        "long" * 30: RNG.random(300) < 0.5,
    }
)
Y = 3 * X[SCRIPT].to_numpy() + 2 * (X["kind"] == LABEL).to_numpy() + RNG.normal(size=300)


def evaluated(y, kind=BayesianRegressor):
    return cross_validate(kind(effort="quick", hidden=8), X, y, folds=2)


def page_of(evaluation):
    return Report(
        evaluation, evaluation.model, evaluation.rows, SCRIPT, SCRIPT + ".csv", [SCRIPT]
    ).html()


def verdict_of(evaluation):
    return Verdict.of(evaluation, evaluation.model)


@pytest.fixture(scope="module")
def evaluation():
    return evaluated(Y)


@pytest.fixture(scope="module")
def page(evaluation):
    before = dict(matplotlib.rcParams.items())
    page = page_of(evaluation)
    assert dict(matplotlib.rcParams.items()) == before
    return page


def test_the_verdict_can_be_good_cautious_or_bad(evaluation):
    assert verdict_of(evaluation).grade == "good"
    assert verdict_of(evaluated(RNG.normal(size=300))).grade == "bad"
    narrow = evaluation.predictions[MODEL].through(lambda f: LocationScale(f.loc, 0.6 * f.scale))
    found = verdict_of(replace(evaluation, predictions=evaluation.predictions | {MODEL: narrow}))
    assert (found.grade, "too confident" in found.headline) == ("caution", True)


def test_users_text_stays_text(page):
    classes = page_of(evaluated(np.where(Y > 1, SCRIPT, LABEL), BayesianClassifier))
    for html in (page, classes):
        assert "&lt;script&gt;alert(1)" in html
        assert not re.search(r"<script|<img src=x|https?:|<link", html)
        pictures = [base64.b64decode(p) for p in re.findall(r'src="data:[^,]*,([^"]*)"', html)]
        assert len(pictures) == html.count("<img") >= 8
        nodes = [node for picture in pictures for node in ElementTree.fromstring(picture).iter()]
        assert not any(node.tag.endswith(("script", "img")) for node in nodes)
        assert "Sampler health" in html
        assert SCRIPT in [node.text for node in nodes]


def test_the_pictures_show_the_figures(evaluation):
    p, y = evaluation.predictions[MODEL], evaluation.y
    left, right = Figure().subplots(1, 2)
    assert plots.calibration(p, y, left) is left
    levels, observed = left.lines[-1].get_data()
    assert (levels[18], observed[18]) == pytest.approx(
        (0.9, evaluation.scores()[MODEL]["coverage"])
    )
    truth, predicted = plots.predicted_against_actual(p, y, right).lines[1].get_data()
    assert (
        dict(zip(truth, predicted, strict=True)).items()
        <= dict(zip(y, p.mean.numpy(), strict=True)).items()
    )


def test_effect_curves_average_to_the_mean_of_a_skewed_target():
    rng = np.random.default_rng(0)
    x = pd.DataFrame({"size": rng.normal(size=500), "side": np.arange(500) % 2})
    model = BayesianRegressor(effort="quick", hidden=8).fit(x, rng.gamma(0.7, np.exp(x["size"])))
    for weight in (None, np.exp(x["size"])):
        curve = inspection.effect(model, x, "side", sample_weight=weight).mean[:, 0]
        means = [np.average(model.predict(x.assign(side=k)), weights=weight) for k in (0, 1)]
        np.testing.assert_allclose(curve, means, rtol=0.03)


def test_relevance_finds_the_telling_columns_of_a_wide_table():
    x = np.random.default_rng(0).normal(size=(400, 300))
    model = BayesianRegressor("map", (), "quick", likelihood="gaussian")
    found = inspection.relevance(model.fit(x, 3 * x[:, 250] + 2 * x[:, 7]), x)
    assert list(found)[:2] == ["x250", "x7"]
    assert len(found) <= 128


def test_a_rare_class_gets_its_curves():
    found = evaluated(np.where(Y > 5.5, "rare", "usual"), BayesianClassifier)
    p, y = found.predictions[MODEL], found.y
    ours, others = (p.probs[:, 0].numpy()[y == label] for label in ("rare", "usual"))
    left, right = Figure().subplots(1, 2)
    area = np.trapezoid(*plots.roc(p, y, left).lines[-1].get_data()[::-1])
    assert area == pytest.approx((ours[:, None] > others).mean())
    recall, precision = plots.precision_recall(p, y, right).lines[-1].get_data()
    assert precision[recall == 1].max() == pytest.approx(
        len(ours) / (len(ours) + (others >= ours.min()).sum())
    )
    assert "Finding the rare class" in page_of(found)


def test_a_subgroup_whose_intervals_fail_is_marked(evaluation):
    plain = (evaluation.rows.X["kind"] == "plain").to_numpy()
    noise = 3 * np.random.default_rng(0).normal(size=len(plain))
    noisy = replace(evaluation, rows=replace(evaluation.rows, y=evaluation.y + plain * noise))
    lines = breakdown.subgroups(noisy, ["kind"], 0.9)["kind"].lines
    assert {line.name: line.flagged for line in lines} == {"plain": True, LABEL: False}


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_in_a_browser_at_desktop_and_phone_width(page, tmp_path):
    playwright = pytest.importorskip("playwright.sync_api")
    (path := tmp_path / "report.html").write_text(page, "utf-8")
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"))
        for width in (1280, 360):
            tab, events = browser.new_page(viewport={"width": width, "height": 800}), []
            for event in ("dialog", "console", "pageerror", "request"):
                tab.on(event, lambda happening, events=events: events.append(happening))
            tab.goto(path.as_uri())
            assert [event.url for event in events] == [path.as_uri()]
            assert tab.inner_text("h1") == f"Predicting {SCRIPT}"
            assert tab.locator(".verdict h2").bounding_box()["y"] < 600
            assert tab.evaluate("document.documentElement.scrollWidth") <= width
            assert tab.evaluate("[...document.images].every(i => i.naturalWidth && i.width > 250)")
        browser.close()
