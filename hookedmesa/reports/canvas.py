"""What all figures share. matplotlib is imported only when one is drawn."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

import pandas as pd

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Figures = dict[str, Callable[[], "Figure"]]
# Colours that stay apart under the common kinds of colour blindness.
BLUE, ORANGE, GREEN, PINK, GREY = "#0072B2", "#D55E00", "#009E73", "#CC79A7", "#808080"
COLOURS = (BLUE, ORANGE, GREEN, PINK, GREY)


def styled() -> AbstractContextManager[None]:
    from matplotlib import rc_context

    # Without parse_math, a $ in a user's name would be read as a formula.
    style: Any = {"text.parse_math": False, "font.size": 9, "legend.frameon": False}
    return rc_context(style | {"axes.spines.top": False, "axes.spines.right": False})


def panels(
    count: int = 1, width: float = 5.5, height: float = 3.6
) -> tuple["Figure", list["Axes"]]:
    """A row of panels, each `width` inches wide."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(width * count, height), dpi=110, layout="constrained")
    return figure, list(figure.subplots(1, count, squeeze=False)[0])


def band(axes: "Axes", x: Any, rows: pd.DataFrame, column: str, colour: str, **line: Any) -> None:
    """A line through `column`, shaded between its `_low` and `_high`."""
    low, high = (rows[column + part].astype(float) for part in ("_low", "_high"))
    axes.fill_between(x, low, high, color=colour, alpha=0.15, linewidth=0)
    line.setdefault("marker", "o")
    axes.plot(x, rows[column], color=colour, **line)


def bars(axes: "Axes", labels: Any, rows: pd.DataFrame, column: str) -> None:
    """A horizontal bar for each row, top down, with its interval."""
    places = range(len(rows))
    axes.barh(places, rows[column], color=BLUE, alpha=0.7)
    axes.hlines(places, rows[f"{column}_low"], rows[f"{column}_high"], color="black", linewidth=1)
    axes.set_yticks(places, list(labels))
    axes.invert_yaxis()
