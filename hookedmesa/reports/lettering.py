"""Fitting a figure's text: fonts for every script, and lines that stay inside the picture."""

import textwrap
from functools import cache
from pathlib import Path

from matplotlib import font_manager
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.legend import Legend
from matplotlib.text import Text

from hookedmesa.errors import printable

MAIN_FONT = "DejaVu Sans"
# Inches that an axis's numbers and label take; and the most of a figure's width for names.
AXIS_ROOM, NAMES_SHARE = 0.6, 0.46
LINE_HEIGHT = 0.17


@cache
def _family_with(letter: str) -> str | None:
    # matplotlib warns of a family without a regular weight.
    fonts = [f for f in font_manager.fontManager.ttflist if (f.weight, f.style) == (400, "normal")]
    for font in sorted(fonts, key=lambda f: (f.name != MAIN_FONT, f.name)):
        # The Last Resort font has a box for every letter. A listed font may have been removed.
        is_usable = "Last Resort" not in font.name and Path(font.fname).exists()
        if is_usable and font_manager.get_font(font.fname).get_char_index(ord(letter)):
            return font.name
    return None


def _make_drawable(text: Text) -> None:
    """A letter that no font has is written as its code, so that two names still differ."""
    lines = "\n".join(map(printable, text.get_text().split("\n")))
    needed = {letter: _family_with(letter) for letter in lines if not letter.isascii()}
    codes = {ord(letter): ascii(letter)[1:-1] for letter, family in needed.items() if not family}
    text.set_text(lines.translate(codes))
    if others := [family for family in needed.values() if family]:
        text.set_fontfamily(list(dict.fromkeys([MAIN_FONT, *others])))


def _inches(text: Text) -> float:
    """Along its direction of writing."""
    box = text.get_window_extent()
    return float(box.height if text.get_rotation() == 90 else box.width) / text.figure.dpi


def _fit(text: Text, inches: float) -> None:
    _make_drawable(text)
    lines = text.get_text().split("\n")
    letters = max(map(len, lines))
    while letters > 4 and (length := _inches(text)) > inches:
        letters = max(4, min(letters - 1, int(letters * inches / length)))
        text.set_text("\n".join(textwrap.fill(line, letters) for line in lines))


def _fit_ticks(axis: Axis, inches: float) -> None:
    labels = axis.get_ticklabels()
    before = [label.get_text() for label in labels]
    for label in labels:
        _fit(label, inches)
    # A tick takes its text from the axis each time that it is drawn.
    if (after := [label.get_text() for label in labels]) != before:
        axis.set_ticks(axis.get_ticklocs(), after)


def fit_text(figure: Figure) -> None:
    """Call it once all is drawn. Names come from users, and may be of any length and script."""
    width, height = figure.get_size_inches()
    added_lines, titles = 0, list(figure.texts)
    for axes in figure.axes:
        for axis in (axes.xaxis, axes.yaxis):
            _fit_ticks(axis, NAMES_SHARE * width)
        names, place = axes.get_yticklabels(), axes.get_position(original=True)
        across = min(1, place.width * 1.25) * width - max(map(_inches, names), default=0)
        for text in (axes.title, axes.xaxis.label):
            _fit(text, max(across - AXIS_ROOM, 1.2))
        _fit(axes.yaxis.label, max(place.height * height, 1.2))
        added_lines += len(names) * max((name.get_text().count("\n") for name in names), default=0)
    for legend in figure.findobj(Legend):
        titles += legend.get_texts()
        for text in legend.get_texts():
            # matplotlib has no getter for the number of columns.
            _fit(text, (width - 0.2) / vars(legend)["_ncols"] - AXIS_ROOM)
    for part in (figure, *figure.subfigs):
        for text in part.texts:
            _fit(text, (height if text.get_rotation() == 90 else width) - 0.3)
    added_lines += sum(text.get_text().count("\n") for text in titles)
    figure.set_figheight(height + LINE_HEIGHT * added_lines)
