"""A trace's figures."""

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from hookedmesa.analyses.trace.wording import by_window
from hookedmesa.reports.canvas import GREY, ORANGE, in_percent, legend_below, panels
from hookedmesa.reports.document import number

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MOST_LABELLED = 10


def site_by_time(cells: pd.DataFrame) -> "Figure":
    grid = by_window(cells)
    (rows, columns), shares = grid.shape, grid.to_numpy(float)
    figure, [axes] = panels(
        height=2 + 0.35 * rows, title="Where and when restoring units undoes the loss"
    )
    image = axes.imshow(shares, cmap="RdBu", vmin=-1, vmax=1, aspect="auto")
    every = -(-columns // MOST_LABELLED)
    axes.set_xticks(range(0, columns, every), grid.columns[::every], rotation=45, ha="right")
    axes.set_yticks(range(rows), grid.index)
    axes.axvline(0.5, color="white", linewidth=3)
    axes.set(xlabel="steps at which it is restored")
    for (row, column), share in np.ndenumerate(shares) if every == 1 else ():
        colour = "white" if abs(share) > 0.6 else "black"
        axes.text(
            column,
            row,
            f"{number(100 * share, 0)}%",
            ha="center",
            va="center",
            color=colour,
            size=9,
        )
    scale = figure.colorbar(
        image, ax=axes, label="share of the loss undone", location="bottom", shrink=0.6
    )
    in_percent(scale.ax.xaxis)
    return figure


def attribution(units: pd.DataFrame) -> "Figure":
    figure, [axes] = panels(title="What each unit undoes alone")
    tried = units.dropna(subset="alone")
    for inside, colour, label in ((False, GREY, "other units"), (True, ORANGE, "in the circuit")):
        own = tried[tried["in_circuit"] == inside]
        axes.vlines(own["attribution"], own["alone_low"], own["alone_high"], colour, linewidth=1)
        axes.scatter(own["attribution"], own["alone"], 18, colour, label=label)
    axes.set(xlabel="guess from gradients (attribution)", ylabel="loss undone, in real episodes")
    # The whole loss stays in view, so that a trifle does not look like a finding.
    for level in (0, 1):
        axes.axhline(level, color=GREY, linewidth=0.6)
    in_percent(axes.yaxis)
    legend_below(figure)
    return figure
