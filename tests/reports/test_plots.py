"""Whatever the names, all of a plot's text is drawn, and inside the picture."""

import io
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from fontTools.fontBuilder import FontBuilder
from fontTools.pens.ttGlyphPen import TTGlyphPen
from matplotlib import font_manager
from matplotlib.legend import Legend
from matplotlib.text import Text

from hookedmesa import ablate, diff, evaluate, patch, probe, steer
from hookedmesa.reports.canvas import WIDEST, drawn, in_percent, on_one_scale, panels
from tests.helpers import random_policy
from tests.reports.viewer_kit import region_diff

NAMES = ("模型 $\\frac$ " + "and a very long name " * 4, "_\x1b[31m" + "unbroken" * 9)
WHERE = {
    "env": "Pendulum-v1",
    "max_steps": 20,
    "seeds": 6,
    "channel_names": ["$x$", "速", "w" * 70],
}
pytestmark = pytest.mark.filterwarnings("error:Glyph", "error:constrained_layout")


def named_pair():
    policies = [random_policy((3, 4, 1), seed=seed) for seed in (0, 1)]
    policies[1].net[-1].bias.data += 20
    for policy, name in zip(policies, NAMES, strict=True):
        policy.info = replace(policy.info, name=name)
    return tuple(policies)


def texts(figure):
    figure.savefig(io.BytesIO())
    return [text for text in figure.findobj(Text) if text.get_text() and text.get_visible()]


@pytest.mark.parametrize(
    "analysis",
    [
        lambda pair: diff(pair, budget=340, **WHERE),
        lambda pair: patch(pair, explain=False, **WHERE),
        lambda pair: evaluate(list(pair), **WHERE),
        lambda pair: ablate(pair[0], channels=True, **WHERE),
        lambda pair: probe(pair[0], targets=["obs:0"], **WHERE),
    ],
    ids=["diff", "patch", "eval", "ablate", "probe"],
)
def test_long_and_foreign_names_stay_inside_the_picture(analysis):
    result = analysis(named_pair())
    for name in result.figures():
        figure = result.plot(name)
        assert all("\x1b" not in text.get_text() for text in texts(figure))
        box, (width, height) = figure.get_tightbbox(), figure.get_size_inches()
        assert width <= WIDEST
        assert min(box.x0, box.y0, width - box.x1, height - box.y1) > -0.02, name


@pytest.mark.slow
def test_a_regions_legend_covers_nothing():
    figure = region_diff(NAMES).plot("finding-1")
    texts(figure)
    [legend] = (each.get_window_extent() for each in figure.findobj(Legend))
    assert figure.bbox.x0 <= legend.x0 and legend.x1 <= figure.bbox.x1
    assert not any(legend.overlaps(axes.get_tightbbox()) for axes in figure.axes)


def test_a_letter_is_drawn_if_any_font_has_it_and_else_written_as_its_code(monkeypatch):
    # Ideographs so rare that no usual font has them.
    present, absent = "\U00030edd", "\U00030ede"
    builder, names = FontBuilder(1000), [".notdef", "letter"]
    builder.setupGlyphOrder(names)
    builder.setupCharacterMap({ord(present): "letter"})
    builder.setupGlyf({name: TTGlyphPen(None).glyph() for name in names})
    builder.setupHorizontalMetrics(dict.fromkeys(names, (1000, 0)))
    builder.setupHorizontalHeader(ascent=800, descent=-200)
    builder.setupNameTable({"familyName": "Rare", "styleName": "Regular"})
    builder.setupOS2()
    builder.setupPost()
    builder.save("rare.ttf")
    monkeypatch.setattr(font_manager.fontManager, "ttflist", [*font_manager.fontManager.ttflist])
    font_manager.fontManager.addfont(Path("rare.ttf").absolute())

    def draw():
        figure, (axes,) = panels(title=present + absent)
        axes.set_yticks([0], [present])
        return figure

    assert {present + "\\U00030ede", present} <= {text.get_text() for text in texts(drawn(draw))}


def test_a_trifle_does_not_fill_an_axis():
    policy = random_policy((3, 4, 1))
    result = steer(policy, "component:1", strengths=[-1e-4, 1e-4], **WHERE)
    low, high = result.plot().axes[0].get_ylim()
    assert 0 < 100 * result.cells["effect"].abs().max() < high - low


def test_frames_keep_their_brightness_beside_each_other():
    dark, bright = on_one_scale([np.full((2, 2), 10), np.full((2, 2), 200)])
    assert (dark.max(), bright.min()) == (0, 1)


def test_a_tick_between_whole_percents_says_where_it_is():
    _, [axes] = panels()
    axes.set_yticks([-0.025, -1e-17, 0.075, 10])
    in_percent(axes.yaxis)
    labels = [label.get_text() for label in axes.get_yticklabels()]
    assert labels == ["\N{MINUS SIGN}2.5%", "0%", "7.5%", "1000%"]
