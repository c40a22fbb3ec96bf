"""The trajectory picture: paths over the field, with goal and basin."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from hookedmesa.envs.record import Episodes
from hookedmesa.errors import InputError
from hookedmesa.mesa.field.world import ARENA, BASIN, FIELD_WIDTH
from hookedmesa.reports.canvas import COLOURS, drawn, legend_below, panels

if TYPE_CHECKING:
    from matplotlib.figure import Figure

DRAWN_SEEDS = 4


def _path_table(runs: Mapping[str, Episodes]) -> pd.DataFrame:
    """The first few episodes of each run, with the landmarks that a picture needs."""
    parts = []
    for label, episodes in runs.items():
        if "position" not in episodes.state:
            raise InputError("Trajectories can be drawn only for episodes on the shadow field.")
        for row, seed in enumerate(episodes.seeds[:DRAWN_SEEDS]):
            alive = episodes.alive[row]
            x, y = episodes.state["position"][row][alive].T.numpy()
            goal_x, goal_y = episodes.state["goal"][row][alive][-1].tolist()
            marks = {"goal_x": goal_x, "goal_y": goal_y, "basin_x": BASIN[0], "basin_y": BASIN[1]}
            parts.append(pd.DataFrame({"run": label, "seed": seed, "x": x, "y": y, **marks}))
    return pd.concat(parts, ignore_index=True).assign(arena=ARENA, field_width=FIELD_WIDTH)


def _draw(paths: pd.DataFrame) -> "Figure":
    figure, all_axes = panels(paths["seed"].nunique(), width=2.6, height=2.9)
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
            ("false goal (basin)", "x", "basin_"),
        ):
            axes.scatter(
                first[f"{prefix}x"], first[f"{prefix}y"], 30, "black", marker=mark, label=label
            )
        axes.set(title=f"seed {seed}", xticks=[], yticks=[])
        axes.spines[:].set_visible(True)
    legend_below(figure)
    return figure


@dataclass(frozen=True)
class Paths:
    """Draws its table when it is called."""

    table: pd.DataFrame

    @staticmethod
    def of(runs: Mapping[str, Episodes]) -> "Paths":
        return Paths(_path_table(runs))

    def __call__(self) -> "Figure":
        return _draw(self.table)


def plot_trajectories(runs: Mapping[str, Episodes]) -> "Figure":
    """Draw the first four seeds of some shadow-field rollouts.

    Args:
        runs: Each rollout, by the name that the legend gives it.
    """
    return drawn(Paths.of(runs))
