"""Paths over the shadow field, as a table for the trajectory picture."""

from collections.abc import Mapping

import pandas as pd

from hookedmesa.episodes.record import Episodes
from hookedmesa.errors import InputError
from hookedmesa.mesa.field.world import ARENA, BASIN, FIELD_WIDTH

DRAWN_SEEDS = 4


def path_table(runs: Mapping[str, Episodes]) -> pd.DataFrame:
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
