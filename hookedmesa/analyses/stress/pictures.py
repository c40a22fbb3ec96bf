"""A curve for each change, and a map of two."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from hookedmesa.analyses.stress.changes import Change
from hookedmesa.reports.canvas import COLOURS, band, legend_below, panels

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# A policy, a change, and for each direction its curve and its breaking point.
Curves = tuple[str, Change, Sequence[tuple[pd.DataFrame, float | None]]]


def plot_curves(
    curves: Sequence[Curves], levels: Mapping[str, tuple[float, float]], readout: str
) -> "Figure":
    """`levels` has each policy's unchanged mean, and the mean at which it breaks."""
    names, several = list(dict.fromkeys(change.label for _, change, _ in curves)), len(levels) > 1
    size = (2.1, 1.75) if len(names) > 4 else (3.2, 2.4)
    figure, all_axes = panels(len(names), *size, title=f"Mean {readout} as each change grows")
    for policy, change, directions in curves:
        axes, (mean, limit) = all_axes[names.index(change.label)], levels[policy]
        colour = COLOURS[list(levels).index(policy) % len(COLOURS)]
        rows = pd.concat(curve for curve, _ in directions)
        if change.ends[0] <= change.unchanged <= change.ends[1] and not change.is_argument:
            origin = {"size": change.unchanged, "mean": mean, "mean_low": mean, "mean_high": mean}
            rows = pd.concat([rows, pd.DataFrame([origin])])
        rows = rows.sort_values("size")
        band(
            axes, rows["size"], rows, "mean", colour, markersize=3, label=policy if several else ""
        )
        axes.axhline(limit, color=colour, linestyle=":", linewidth=1)
        for size_ in (each for _, each in directions if each is not None):
            there = rows["mean"][rows["size"] == size_]
            axes.plot(size_, there.iloc[0], "x", color="black", label="breaks here")
        axes.set(xlabel=change.label)
        if change.is_factor and change.ends[0] > 0 and np.ptp(np.log(rows["size"])) > 1.4:
            axes.set_xscale("log", base=2)
            axes.xaxis.set_major_formatter(lambda size, _: f"{size:g}")
        elif axes.get_xscale() != "log":
            axes.locator_params("x", nbins=3, integer=change.is_whole)
    all_axes[0].plot([], [], ":", color="black", linewidth=1, label="the tolerance")
    for axes in all_axes[1:]:
        axes.sharey(all_axes[0])
    all_axes[0].autoscale(axis="y")
    legend_below(figure, 3)
    return figure


def plot_map(maps: Mapping[str, pd.DataFrame], readout: str) -> "Figure":
    title = f"Loss of {readout} under both changes; a cross where it breaks"
    figure, all_axes = panels(len(maps), height=4.0, title=title)
    for axes, (policy, cells) in zip(all_axes, maps.items(), strict=True):
        x, y = cells.columns[:2]
        loss, breaks = (cells.pivot(index=y, columns=x, values=v) for v in ("loss", "breaks"))
        figure.colorbar(
            axes.imshow(loss.clip(lower=0), cmap="Oranges", origin="lower", aspect="auto")
        )
        axes.plot(*np.nonzero(breaks.to_numpy(bool))[::-1], "x", color="black")
        axes.set_xticks(range(loss.shape[1]), [f"{size:g}" for size in loss.columns])
        axes.set_yticks(range(loss.shape[0]), [f"{size:g}" for size in loss.index])
        axes.set(xlabel=x, ylabel=y, title=policy if len(maps) > 1 else "")
    return figure
