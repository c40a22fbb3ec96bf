"""The page in a real browser."""

import ctypes.util
import json
import math
import shutil
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

from hookedmesa import ablate, evaluate, report
from tests.analyses.gap_kit import Lit, task
from tests.helpers import DATA, random_policy
from tests.reports.viewer_kit import HOSTILE, image_policy, region_diff

NAMES = ("chromium", "chromium-browser", "google-chrome")
BROWSER = next(filter(None, map(shutil.which, NAMES)), None)
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(BROWSER is None, reason="There is no Chromium on the PATH."),
]
expect.set_options(timeout=20_000)
CLIPPED = """[...document.querySelectorAll("h1 ~ .scroll, .status, #viewer button, .head")]
    .filter((e) => e.scrollWidth > e.clientWidth + 1 || e.scrollHeight > e.clientHeight + 1)
    .map((e) => e.textContent)"""
# Whether the control with the focus is the thing that is drawn at its own middle.
IN_SIGHT = """() => {
    const { x, y, width, height } = document.activeElement.getBoundingClientRect();
    const onTop = document.elementFromPoint(x + width / 2, y + height / 2);
    return document.activeElement.contains(onTop);
}"""


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=BROWSER)


@pytest.fixture
def visit(browser):
    """Opens a file at a phone's width. It may log nothing, fetch nothing and raise no dialog."""
    page, troubles = browser.new_page(viewport={"width": 360, "height": 800}, offline=True), []
    for event in ("console", "pageerror", "dialog"):
        page.on(event, lambda happened: troubles.append(happened))

    def visiting(path):
        assert Path(path).stat().st_size < 15_000_000
        own = ("data:", Path(path).resolve().as_uri())
        page.on("request", lambda sent: sent.url.startswith(own) or troubles.append(sent.url))
        page.goto(own[1])
        return page

    yield visiting
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    assert page.evaluate(CLIPPED) == []
    page.close()
    assert troubles == []


@pytest.fixture(scope="module")
def result():
    return region_diff(HOSTILE)


def test_the_slider_and_play_move_the_frames_and_names_stay_text(visit, result):
    page = visit(report(result.save("run")))
    scene = json.loads(Path("run/reports/episodes.json").read_text())[0]["scenes"][0]
    hybrid = scene["episodes"][2]
    expect(page.locator(".stage b")).to_have_text([*HOSTILE, "rescue"])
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
    page.click("#add")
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
    expect(page.locator("#zoom")).to_have_attribute("aria-pressed", "true")
    expect(chart.locator(".x").first).not_to_have_text("0")
    page.locator("#time").fill("11")
    expect(cursor).to_be_visible()
    chart.dblclick(position=middle)
    expect(chart.locator(".x").first).to_have_text("0")
    page.click("#play")
    expect(page.locator("#clock")).to_have_text("step 12 of 12")
    expect(page.locator("#play")).to_have_text("Play")


def test_every_control_works_by_keyboard(visit, result):
    page = visit(report(result.save("run")))
    keys, clock, charts = page.keyboard, page.locator("#clock"), page.locator(".trace")

    def press(name, key="Enter"):
        """Reaches it with Tab, past controls that must each be in sight."""
        target = page.get_by_label(name, exact=True).or_(page.get_by_text(name, exact=True))
        for _ in range(40):
            if target.evaluate_all("all => all.includes(document.activeElement)"):
                return keys.press(key)
            keys.press("Shift+Tab")
            # The page forbids the eval that polling a bare expression would take.
            page.wait_for_function(
                f"() => document.activeElement == document.body || ({IN_SIGHT})()"
            )
        pytest.fail(f"Tab does not reach {name}.")

    count = charts.count()
    press("Trace to add", "ArrowDown")
    keys.press("ArrowDown")
    expect(charts).to_have_count(count)
    chosen = page.locator("#more option:checked").inner_text()
    keys.press("Tab")
    keys.press("Enter")
    expect(charts.last.locator("b")).to_have_text(chosen)
    press("Remove reward")
    expect(charts).to_have_count(count)
    expect(page.locator(".close:focus")).to_have_count(1)
    press("Zoom")
    expect(page.locator(".area").first.locator(".x").last).to_have_text("3")
    for name, step in (("To the next ending", 12), ("Step back", 11), ("To the start", 0)):
        press(name)
        expect(clock).to_have_text(f"step {step} of 12")
    press("Play")
    expect(clock).to_have_text("step 12 of 12")
    assert "–" not in page.locator(".value").all_inner_texts()
    for key, step in (("ArrowLeft", 11), ("Shift+ArrowLeft", 1), ("ArrowRight", 2)):
        keys.press(key)
        expect(clock).to_have_text(f"step {step} of 12")

    frame = page.locator(".frame").last.get_attribute("src")
    press("Typical")
    expect(page.locator("#why")).to_contain_text("nearest to the medians")
    expect(page.locator(".frame").last).not_to_have_attribute("src", frame)
    expect(charts.last.locator("b")).not_to_have_text("reward")
    expect(charts.get_by_text(chosen, exact=True)).to_have_count(1)
    topic = json.loads(Path("run/reports/episodes.json").read_text())[0]
    press("Scores of rescue. The arrow keys go through the seeds.", "Home")
    lowest = topic["seeds"][np.argmin(topic["scores"][2])]
    expect(page.locator("#pointed")).to_contain_text(f"seed {lowest}")
    page.locator("#topic").press("ArrowDown")
    expect(page.locator(".stage b").last).to_have_text("break")
    expect(page.locator("#picks [aria-pressed=true]")).to_have_text("Typical")


def visit_every_episode(page):
    """Each has frames that load and that change. Gives the captions."""
    captions = []
    for topic in range(page.locator("#topic option").count()):
        page.locator("#topic").select_option(index=topic, force=True)
        for button in page.locator("#picks button").all():
            button.click()
            first = [each.get_attribute("src") for each in page.locator(".frame").all()]
            page.locator("#time").press("End")
            assert len(first) == page.locator(".stage").count()
            for frame, before in zip(page.locator(".frame").all(), first, strict=True):
                assert frame.get_attribute("src") != before
                assert frame.evaluate("image => image.decode().then(() => image.naturalWidth)")
            assert "–" not in page.locator(".value").all_inner_texts()
            assert page.evaluate(CLIPPED) == []
            captions += page.locator(".caption span").all_inner_texts()
    return captions


def test_two_landers_open_on_a_crash(visit):
    lander = pytest.importorskip("gymnasium.envs.box2d.lunar_lander")
    env = gymnasium.make("LunarLander-v3")

    def steady(obs):
        return lander.heuristic(env, obs)

    def late(obs):
        return 0 if obs[0] > 0.2 else steady(obs)

    result = evaluate([steady, late], env="LunarLander-v3", seeds=12)
    crashes = int(result.each[1].failed.sum())
    assert 0 < crashes < 6
    page = visit(report(result.save("run")))
    expect(page.locator("h1")).to_contain_text("LunarLander-v3")
    expect(page.locator(".row").last).to_contain_text(f"crashes on {crashes} of 12")
    assert page.locator(".dots").first.get_attribute("d").count("M") == 12
    page.click("#end")
    expect(page.locator(".status")).to_have_text(["", "crashes"])
    expect(page.locator(".trace").first.locator(".value").last).to_have_text("-100")
    endings = [caption.split()[3] for caption in visit_every_episode(page)[1::2]]
    assert endings == ["crashes", "crashes", "finishes", "crashes"]


@pytest.mark.skipif(not ctypes.util.find_library("EGL"), reason="There is no EGL.")
def test_each_seed_of_a_mujoco_ablation_has_frames(visit):
    options = {"env": "Hopper-v5", "max_steps": 60, "seeds": 6}
    result = ablate(random_policy((11, 8, 3)), channels=True, top=3, **options)
    page = visit(report(result.save("run")))
    expect(page.locator(".trace b").nth(1)).to_contain_text(", as seen")
    assert any("falls at step" in each for each in visit_every_episode(page))
    expect(page.locator("#notes")).to_be_empty()


def test_each_seed_of_an_image_task_shows_its_observations(visit):
    page = visit(report(evaluate([image_policy()] * 2, env=task(Lit), seeds=6).save("run")))
    expect(page.locator("#notes")).to_contain_text("These are the observations.")
    assert len(set(visit_every_episode(page))) > 1


def test_a_notebook_shows_the_same_viewer_with_the_shadow_field(visit):
    result = evaluate(["small-reward", "small-signature-terminal"], seeds=2)
    Path("cell.html").write_text(result.watching(seeds=[3, 4])._repr_html_(), encoding="utf-8")
    viewer = visit("cell.html").frame_locator("iframe")
    agent = viewer.locator(".field").last.locator(".agent")
    start = agent.get_attribute("transform")
    viewer.locator("#time").fill("40")
    expect(agent).not_to_have_attribute("transform", start)
    viewer.get_by_role("button", name="Seed 4").click()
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
    topics = json.loads(path.read_text())
    scene = topics[0]["scenes"][0]
    lines = [[1, 2, math.nan, 3, math.inf, 4, 5], [math.nan] * 7, []]
    scene["traces"][0] |= {"name": "caf\udce9", "lines": lines, "levels": [-math.inf]}
    path.write_text(json.dumps(topics))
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


def test_a_run_saved_with_a_scene_for_each_seed_still_plays_them(visit):
    page = visit(report(DATA / "version-1-episodes/run", "page.html"))
    stored = json.loads((DATA / "version-1-episodes/run/reports/episodes.json").read_text())[1]
    page.select_option("#topic", label=stored["title"])
    page.click("#forward")
    assert (
        page.locator(".frame")
        .last.get_attribute("src")
        .endswith(stored["episodes"][1]["frames"][1])
    )
    expect(page.locator("#caveats")).to_have_text(stored["why"])
