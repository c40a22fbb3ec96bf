"""The trajectory picture: paths over the field, with goal and basin."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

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
    """The first few episodes of each run, with their goals."""
    parts = []
    for label, episodes in runs.items():
        if "position" not in episodes.state:
            raise InputError("Trajectories can be drawn only for episodes on the shadow field.")
        for row, seed in enumerate(episodes.seeds[:DRAWN_SEEDS]):
            alive = episodes.alive[row]
            x, y = episodes.state["position"][row][alive].T.numpy()
            goal_x, goal_y = episodes.state["goal"][row][alive][-1].tolist()
            marks = {"goal_x": goal_x, "goal_y": goal_y}
            parts.append(pd.DataFrame({"run": label, "seed": seed, "x": x, "y": y, **marks}))
    return pd.concat(parts, ignore_index=True)


def _draw(paths: pd.DataFrame) -> "Figure":
    figure, all_axes = panels(paths["seed"].nunique(), width=2.6, height=2.9)
    for axes, (seed, rows) in zip(all_axes, paths.groupby("seed", sort=False), strict=True):
        first = rows.iloc[0]
        grid = np.linspace(-ARENA, ARENA, 60)
        squared = (grid - first["goal_x"]) ** 2 + (grid[:, None] - first["goal_y"]) ** 2
        field = np.exp(-squared / (2 * FIELD_WIDTH**2))
        axes.imshow(field, "Greys", vmax=3, extent=(-ARENA, ARENA, -ARENA, ARENA), origin="lower")
        for index, (label, path) in enumerate(rows.groupby("run", sort=False)):
            style, colour = "o-" if index < 2 else "o--", COLOURS[index % len(COLOURS)]
            axes.plot(
                path["x"], path["y"], style, c=colour, ms=4, markevery=[-1], label=f" {label}"
            )
        for label, mark, (x, y) in (
            ("start", "s", first[["x", "y"]]),
            ("goal", "*", first[["goal_x", "goal_y"]]),
            ("false goal (basin)", "x", BASIN),
        ):
            axes.scatter(x, y, 30, "black", marker=mark, label=label)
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
