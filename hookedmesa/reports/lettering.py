"""Fitting a figure's text: fonts for every script, and lines that stay inside the picture."""

import io
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path

from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import RendererAgg
from matplotlib.figure import Figure
from matplotlib.text import Text
from rich.cells import cell_len
from rich.console import Console
from rich.text import Text as Words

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


def _wrap(text: Text, inches: float, length_of: Callable[[Text], float]) -> None:
    whole = Words(text.get_text())
    cells = max(map(cell_len, whole.plain.split("\n")))
    while cells > 4 and (length := length_of(text)) > inches:
        cells = max(4, min(cells - 1, int(cells * inches / length)))
        lines = whole.wrap(Console(file=io.StringIO()), cells, overflow="fold")
        text.set_text("\n".join(line.plain.rstrip() for line in lines))


def _legend_texts(figure: Figure) -> Iterator[tuple[Text, int]]:
    """Each with the number of columns that share the figure's width."""
    for legend in filter(None, [*figure.legends, *(axes.get_legend() for axes in figure.axes)]):
        # matplotlib has no getter for it.
        yield from ((text, legend._ncols) for text in legend.get_texts())  # type: ignore[attr-defined]


def fit_text(figure: Figure) -> None:
    """Call it once all is drawn. Names come from users, and may be of any length and script."""
    renderer = RendererAgg(1, 1, figure.dpi)  # type: ignore[no-untyped-call]
    width, height = figure.get_size_inches()

    def length_of(text: Text) -> float:
        box = text.get_window_extent(renderer)
        return float(box.height if text.get_rotation() == 90 else box.width) / figure.dpi

    def fit(text: Text, inches: float) -> None:
        _make_drawable(text)
        _wrap(text, inches, length_of)

    def fit_ticks(axes: Axes) -> float:
        """Returns the width of the labels on the left."""
        for axis in (axes.xaxis, axes.yaxis):
            labels = axis.get_ticklabels()
            before = [label.get_text() for label in labels]
            for label in labels:
                fit(label, NAMES_SHARE * width)
            # A tick takes its text from the axis each time that it is drawn.
            if (after := [label.get_text() for label in labels]) != before:
                axis.set_ticks(axis.get_ticklocs(), after)
        return max(map(length_of, axes.get_yticklabels()), default=0.0)

    added_lines = 0
    for axes in figure.axes:
        place = axes.get_position(original=True)
        across = max(min(1, place.width * 1.25) * width - fit_ticks(axes) - AXIS_ROOM, 1.2)
        for text in (axes.title, axes.xaxis.label):
            fit(text, across)
        fit(axes.yaxis.label, max(place.height * height, 1.2))
        names = axes.get_yticklabels()
        added_lines += len(names) * max((name.get_text().count("\n") for name in names), default=0)
    for text, columns in _legend_texts(figure):
        fit(text, (width - 0.2) / columns - AXIS_ROOM)
    for part in (figure, *figure.subfigs):
        for text in part.texts:
            fit(text, (height if text.get_rotation() == 90 else width) - 0.3)
    titles = [*figure.texts, *(text for text, _ in _legend_texts(figure))]
    added_lines += sum(text.get_text().count("\n") for text in titles)
    figure.set_figheight(height + LINE_HEIGHT * added_lines)
