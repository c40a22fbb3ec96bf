"""What all figures share. matplotlib is imported only when one is drawn."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import pandas as pd
from jaxtyping import Float, Shaped

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.axis import Axis
    from matplotlib.figure import Figure, SubFigure

Figures = dict[str, Callable[[], "Figure"]]
# Colours that stay apart under the common kinds of colour blindness.
BLUE, ORANGE, GREEN, PINK, GREY = "#0072B2", "#D55E00", "#009E73", "#CC79A7", "#808080"
COLOURS = (BLUE, ORANGE, GREEN, PINK, GREY)
# In inches. A wider picture's text could not be read on a phone.
WIDEST = 6.4
_STYLE: Any = {
    # Otherwise a $ in a user's name would be read as a formula.
    "text.parse_math": False,
    "text.usetex": False,
    "font.family": "DejaVu Sans",
    "font.size": 10,
    "axes.titlesize": 10.5,
    "figure.titlesize": 11,
    "figure.constrained_layout.h_pad": 0.07,
    "figure.constrained_layout.w_pad": 0.07,
    "legend.frameon": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
}


def drawn(draw: Callable[[], "Figure"]) -> "Figure":
    """One of `Figures`, in the common style and with its text fitted."""
    from matplotlib import rc_context

    from hookedmesa.reports.lettering import fit_text

    with rc_context(_STYLE):
        figure = draw()
        fit_text(figure)
    return figure


def sheet(height: float, width: float = WIDEST) -> "Figure":
    from matplotlib.figure import Figure

    return Figure(figsize=(width, height), dpi=130, layout="constrained")


def panels(
    count: int = 1, width: float = WIDEST, height: float = 3.6, title: str = ""
) -> tuple["Figure", list["Axes"]]:
    """Panels of about this size, in as many rows as it takes."""
    columns = max(1, min(count, int(WIDEST / width + 1e-9)))
    rows = -(-count // columns)
    figure = sheet(rows * height + 0.3 * bool(title), min(WIDEST, max(width * columns, 4.8)))
    if title:
        figure.suptitle(title)
    return figure, [figure.add_subplot(rows, columns, place + 1) for place in range(count)]


def legend_below(figure: "Figure | SubFigure", columns: int = 2) -> None:
    """One legend for all panels, with each label once."""
    found = (zip(*axes.get_legend_handles_labels(), strict=True) for axes in figure.axes)
    entries = {label: handle for own in found for handle, label in own}
    figure.legend(entries.values(), entries, loc="outside lower center", ncols=columns)


def span_at_least(axes: "Axes", which: Literal["x", "y"], scale: float) -> None:
    """Widen an axis to a twentieth of `scale`, the size of the readout that it is about, so that
    rounding and noise do not fill the picture."""
    low, high = axes.get_xlim() if which == "x" else axes.get_ylim()
    more = (max(abs(scale) / 20, 1e-3 * (scale == 0)) - abs(high - low)) / 2
    if 0 < more < np.inf:
        axes.set(**{f"{which}lim": (low - more, high + more)})


def on_one_scale(images: Sequence[Shaped[np.ndarray, "..."]]) -> list[Float[np.ndarray, "..."]]:
    """From 0 to 1 together, so that a dark image stays darker than a bright one."""
    stacked = np.nan_to_num(np.stack(images), posinf=0, neginf=0)
    return list((stacked - stacked.min()) / (np.ptp(stacked) or 1))


def in_percent(axis: "Axis") -> None:
    axis.set_major_formatter(
        lambda at, _: f"{round(100 * at, 6):zg}%".replace("-", "\N{MINUS SIGN}")
    )


def _with_bounds(rows: pd.DataFrame, column: str) -> Float[np.ndarray, "3 row"]:
    """matplotlib leaves out a NaN, but scales an axis to an infinity."""
    values = rows[[column, f"{column}_low", f"{column}_high"]].to_numpy(float).T
    return np.where(np.isfinite(values), values, np.nan)


def band(axes: "Axes", x: Any, rows: pd.DataFrame, column: str, colour: str, **line: Any) -> None:
    """A line through `column`, shaded between its `_low` and `_high`."""
    values, low, high = _with_bounds(rows, column)
    axes.fill_between(x, low, high, color=colour, alpha=0.15, linewidth=0)
    if len(rows) == 1:
        axes.vlines(x, low, high, color=colour, alpha=0.4)
    line.setdefault("marker", "o")
    axes.plot(x, values, color=colour, **line)


def bars(axes: "Axes", labels: Any, rows: pd.DataFrame, column: str) -> None:
    """A horizontal bar for each row, top down, with its interval."""
    places, (values, low, high) = range(len(rows)), _with_bounds(rows, column)
    axes.barh(places, values, color=BLUE, alpha=0.7)
    axes.hlines(places, low, high, color="black", linewidth=1)
    axes.set_yticks(places, list(labels))
    axes.invert_yaxis()
