"""The page in a real browser."""

import json
import math
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from hookedmesa import evaluate, report
from tests.helpers import DATA
from tests.reports.viewer_kit import HOSTILE, region_diff

NAMES = ("chromium", "chromium-browser", "google-chrome")
BROWSER = next(filter(None, map(shutil.which, NAMES)), None)
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(BROWSER is None, reason="There is no Chromium on the PATH."),
]
expect.set_options(timeout=20_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=BROWSER)


@pytest.fixture
def visit(browser):
    """Opens a file at a phone's width. It may log nothing, fetch nothing and raise no dialog."""
    page, troubles = browser.new_page(viewport={"width": 390, "height": 800}, offline=True), []
    for event in ("console", "pageerror", "dialog"):
        page.on(event, lambda happened: troubles.append(happened))

    def visiting(path):
        own = ("data:", Path(path).resolve().as_uri())
        page.on("request", lambda sent: sent.url.startswith(own) or troubles.append(sent.url))
        page.goto(own[1])
        return page

    yield visiting
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    page.close()
    assert troubles == []


@pytest.fixture(scope="module")
def result():
    return region_diff(HOSTILE)


def test_the_slider_and_play_move_the_frames_and_names_stay_text(visit, result):
    page = visit(report(result.save("run")))
    [scene] = json.loads(Path("run/reports/episodes.json").read_text())
    hybrid = scene["episodes"][2]
    expect(page.locator(".stage b")).to_have_text([*HOSTILE, "hybrid"])
    expect(page.locator(".lead")).to_contain_text(HOSTILE[0])
    assert (
        page.locator(".lead").bounding_box()["y"] < page.locator("figure").first.bounding_box()["y"]
    )

    frame, handed = page.locator(".frame").last, hybrid["handed"][0][0]
    for step in (11, handed):
        page.locator("#time").fill(str(step))
        assert frame.get_attribute("src").endswith(hybrid["frames"][step])
    assert hybrid["frames"][11] != hybrid["frames"][handed]
    expect(page.locator(".status").last).to_have_text("handed over")
    expect(page.locator("#handed i")).to_have_count(len(hybrid["handed"]))
    shown = page.locator(".trace").first.locator(".value").last.inner_text()
    assert float(shown) == pytest.approx(scene["traces"][0]["lines"][2][handed], rel=1e-3)

    charts = page.locator(".trace svg").count()
    page.select_option("#more", label="return so far")
    expect(page.locator(".trace svg")).to_have_count(charts + 1)
    chart, cursor = page.locator(".area").first, page.locator(".cursor").last
    middle = {"x": chart.bounding_box()["width"] / 2, "y": 40}
    chart.hover(position=middle)
    shown = page.locator(".trace").first.locator(".value").last.inner_text()
    assert float(shown) == pytest.approx(scene["traces"][0]["lines"][2][6], rel=1e-3)
    chart.click(position=middle)
    expect(page.locator("#clock")).to_have_text("step 6 of 12")
    chart.drag_to(
        chart, source_position={"x": 60, "y": 40}, target_position={"x": 140, "y": 40}, force=True
    )
    page.locator("#time").fill("9")
    expect(cursor).to_be_hidden()
    chart.dblclick(position=middle)
    page.locator("#time").fill("9")
    expect(cursor).to_be_visible()
    page.click("#play")
    expect(page.locator("#clock")).to_have_text("step 12 of 12")
    expect(page.locator("#play")).to_have_text("Play")


def test_a_notebook_shows_the_same_viewer_with_the_shadow_field(visit):
    result = evaluate(["small-reward", "small-signature-terminal"], seeds=2)
    Path("cell.html").write_text(result.watching(seeds=[3, 4])._repr_html_(), encoding="utf-8")
    viewer = visit("cell.html").frame_locator("iframe")
    agent = viewer.locator(".field").last.locator(".agent")
    start = agent.get_attribute("transform")
    viewer.locator("#time").fill("40")
    expect(agent).not_to_have_attribute("transform", start)
    viewer.locator("#scene").select_option(index=1)
    expect(viewer.locator("#why")).to_contain_text("Seed 4 was asked for")
    expect(viewer.locator(".field")).to_have_count(2)


def test_every_text_of_a_strangers_run_stays_text(visit, result):
    def spoiled(value, key=""):
        if isinstance(value, dict):
            more = {"layout": HOSTILE} if "name" in value else {}
            return {name: spoiled(each, name) for name, each in value.items()} | more
        if isinstance(value, list):
            return [spoiled(each, key) for each in value]
        return HOSTILE[1] if isinstance(value, str) and key != "frames" else value

    path = result.save("run") / "reports/episodes.json"
    path.write_text(json.dumps(spoiled(json.loads(path.read_text()))))
    page = visit(report("run"))
    expect(page.locator(".trace b").first).to_have_text(HOSTILE[1])
    assert '"layout"' not in page.locator("#scenes").text_content()


def test_a_line_breaks_at_values_that_are_not_finite(visit, result):
    path = result.save("run") / "reports/episodes.json"
    [scene] = json.loads(path.read_text())
    lines = [[1, 2, math.nan, 3, math.inf, 4, 5], [math.nan] * 7, []]
    scene["traces"][0] |= {"name": "caf\udce9", "lines": lines, "levels": [-math.inf]}
    path.write_text(json.dumps([scene]))
    trace = visit(report("run")).locator(".trace").first
    expect(trace.locator("b")).to_have_text("caf\\udce9")
    expect(trace.locator(".value")).to_have_text(["1", "–", ""])
    assert [line.get_attribute("d").count("M") for line in trace.locator(".line").all()] == [
        3,
        0,
        0,
    ]


def test_a_run_saved_before_the_viewer_has_a_page_without_scripts(visit):
    page = visit(report(DATA / "version-1/run", "page.html"))
    expect(page.locator(".lead")).to_contain_text("net.5")
    expect(page.locator("script")).to_have_count(0)
