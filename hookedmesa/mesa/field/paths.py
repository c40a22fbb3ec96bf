"""The trajectory picture: paths over the field, with goal and basin."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from hookedmesa.envs.record import Episodes
from hookedmesa.errors import InputError
from hookedmesa.mesa.field.world import ARENA, BASIN, FIELD_WIDTH
from hookedmesa.reports.canvas import COLOURS, drawn, legend_below, panels

if TYPE_CHECKING:
    from matplotlib.figure import Figure

DRAWN_SEEDS = 4


def _path_and_goals(run: Episodes, seed: int) -> list[np.ndarray]:
    row = run.seeds.index(seed)
    return [run.state[name][row][run.alive[row]].numpy() for name in ("position", "goal")]


def draw_paths(runs: Mapping[str, Episodes]) -> "Figure":
    if any("position" not in episodes.state for episodes in runs.values()):
        raise InputError("Trajectories can be drawn only for episodes on the shadow field.")
    seeds = dict.fromkeys(seed for run in runs.values() for seed in run.seeds[:DRAWN_SEEDS])
    figure, all_axes = panels(len(seeds), width=2.6, height=2.9)
    grid = np.linspace(-ARENA, ARENA, 60)
    for axes, seed in zip(all_axes, seeds, strict=True):
        episodes = {label: _path_and_goals(r, seed) for label, r in runs.items() if seed in r.seeds}
        for place, (label, (path, _)) in enumerate(episodes.items()):
            style, colour = "o-" if place < 2 else "o--", COLOURS[place % len(COLOURS)]
            axes.plot(*path.T, style, c=colour, ms=4, markevery=[-1], label=f" {label}")
        path, goals = next(iter(episodes.values()))
        squared = (grid - goals[-1, 0]) ** 2 + (grid[:, None] - goals[-1, 1]) ** 2
        field = np.exp(-squared / (2 * FIELD_WIDTH**2))
        axes.imshow(field, "Greys", vmax=3, extent=(-ARENA, ARENA, -ARENA, ARENA), origin="lower")
        axes.plot(*path[0], "ks", ms=5, label="start")
        axes.plot(*goals[-1], "k*", label="goal")
        axes.plot(*BASIN, "kx", label="false goal (basin)")
        axes.set(title=f"seed {seed}", xticks=[], yticks=[])
        axes.spines[:].set_visible(True)
    legend_below(figure)
    return figure


def plot_trajectories(runs: Mapping[str, Episodes]) -> "Figure":
    """Draw the first four seeds of some shadow-field rollouts.

    Args:
        runs: Each rollout, by the name that the legend gives it.
    """
    return drawn(lambda: draw_paths(runs))
