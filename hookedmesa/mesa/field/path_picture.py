"""The trajectory picture: paths over the field, with goal and basin."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from hookedmesa.reports.canvas import COLOURS, panels, styled

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from hookedmesa.episodes.record import Episodes


def draw_paths(paths: pd.DataFrame) -> "Figure":
    figure, all_axes = panels(paths["seed"].nunique(), width=2.5, height=3.1)
    for axes, (seed, rows) in zip(all_axes, paths.groupby("seed", sort=False), strict=True):
        first = rows.iloc[0]
        grid = np.linspace(-first["arena"], first["arena"], 60)
        squared = (grid - first["goal_x"]) ** 2 + (grid[:, None] - first["goal_y"]) ** 2
        extent = (grid[0], grid[-1], grid[0], grid[-1])
        axes.imshow(
            np.exp(-squared / (2 * first["field_width"] ** 2)),
            "Greys",
            vmax=3,
            extent=extent,
            origin="lower",
        )
        for index, (label, path) in enumerate(rows.groupby("run", sort=False)):
            style: Any = {
                "marker": "o",
                "markevery": [-1],
                "markersize": 4,
                "linestyle": "-" if index < 2 else "--",
            }
            axes.plot(
                path["x"],
                path["y"],
                color=COLOURS[index % len(COLOURS)],
                label=f" {label}",
                **style,
            )
        for label, mark, prefix in (
            ("start", "s", ""),
            ("goal", "*", "goal_"),
            ("basin", "x", "basin_"),
        ):
            axes.scatter(
                first[f"{prefix}x"], first[f"{prefix}y"], 30, "black", marker=mark, label=label
            )
        axes.set(title=f"seed {seed}", xticks=[], yticks=[])
        axes.spines[:].set_visible(True)
    figure.legend(
        *all_axes[0].get_legend_handles_labels(),
        loc="outside lower center",
        ncols=min(6, 2 * len(all_axes)),
    )
    return figure


def plot_trajectories(runs: Mapping[str, "Episodes"]) -> "Figure":
    """Draw the first four seeds of some shadow-field rollouts, by name."""
    from hookedmesa.mesa.field.paths import path_table

    with styled():
        return draw_paths(path_table(runs))
