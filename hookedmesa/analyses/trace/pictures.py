"""A trace's figures."""

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from hookedmesa.analyses.trace.wording import by_window
from hookedmesa.reports.canvas import GREY, ORANGE, panels
from hookedmesa.reports.document import number

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MOST_LABELLED = 20


def site_by_time(cells: pd.DataFrame) -> "Figure":
    grid = by_window(cells)
    (rows, columns), shares = grid.shape, grid.to_numpy(float)
    figure, [axes] = panels(1, 4 + 0.55 * min(columns, MOST_LABELLED), 1.4 + 0.35 * rows)
    image = axes.imshow(shares, cmap="RdBu", vmin=-1, vmax=1, aspect="auto")
    every = -(-columns // MOST_LABELLED)
    axes.set_xticks(range(0, columns, every), grid.columns[::every], rotation=45)
    axes.set_yticks(range(rows), grid.index)
    axes.axvline(0.5, color="white", linewidth=3)
    axes.set(xlabel="steps at which it is restored")
    for (row, column), share in np.ndenumerate(shares) if every == 1 else ():
        colour = "white" if abs(share) > 0.6 else "black"
        axes.text(column, row, number(share), ha="center", va="center", color=colour, size=8)
    figure.colorbar(image, ax=axes, label="share restored")
    return figure


def attribution(units: pd.DataFrame) -> "Figure":
    figure, [axes] = panels()
    tried = units.dropna(subset="alone")
    for inside, colour, label in ((False, GREY, "other units"), (True, ORANGE, "in the circuit")):
        own = tried[tried["in_circuit"] == inside]
        axes.vlines(own["attribution"], own["alone_low"], own["alone_high"], colour, linewidth=1)
        axes.scatter(own["attribution"], own["alone"], 18, colour, label=label)
    axes.set(xlabel="attribution", ylabel="share restored alone, in real episodes")
    figure.legend(loc="outside upper center", ncols=2)
    return figure
