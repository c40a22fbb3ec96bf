"""Probe accuracy."""

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from hookedmesa.reports.canvas import panels
from hookedmesa.reports.document import Block, number, table, with_interval

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def describe(all_cells: pd.DataFrame) -> list[Block]:
    blocks = [Block("lead", "How well a ridge probe decodes each target, on held-out episodes")]
    header = ("target", "layer", "R2", "gain on input [95%]", "untrained", "flag")
    for policy, cells in all_cells.groupby("policy", sort=False):
        rows = [
            (
                target,
                row["layer"],
                number(row["r2_test"], 3),
                "" if row["layer"].startswith("input") else with_interval(row, "delta_r2_vs_input"),
                number(row["r2_untrained"], 3),
                "O" * row["overfit"] + "S" * row["shuffled_flag"],
            )
            for target, group in cells.groupby("feature", sort=False)
            for row in group.to_dict("records")
        ]
        blocks.append(table(str(policy), header, rows))
    legend = (
        "'untrained' is the R2 of an untrained network of the same shape, on the same states. "
        "O: training R2 is over 0.15 higher. S: shuffled targets score over 0.05. "
        "That a layer holds a target does not show that the policy uses it."
    )
    return [*blocks, Block("note", legend)]


def draw_heatmap(cells: pd.DataFrame) -> "Figure":
    policies, targets = list(cells["policy"].unique()), list(cells["feature"].unique())
    deepest_first = sorted(
        cells.groupby("policy", sort=False)["layer"].unique(), key=len, reverse=True
    )
    layers = list(dict.fromkeys(layer for own in deepest_first for layer in own))
    figure, all_axes = panels(
        len(targets),
        width=0.42 * len(layers) + 2.4 / len(targets),
        height=1.5 + 0.27 * len(policies),
    )
    for axes, target in zip(all_axes, targets, strict=True):
        rows = cells[cells["feature"] == target].pivot(
            index="policy", columns="layer", values="r2_test"
        )
        values = rows.reindex(index=policies, columns=layers).to_numpy(float)
        image = axes.imshow(values, "viridis", vmin=0, vmax=1, aspect="auto")
        for y, x in np.argwhere(np.isfinite(values)):
            colour = "black" if values[y, x] > 0.6 else "white"
            axes.text(x, y, number(values[y, x]), ha="center", va="center", size=7, color=colour)
        axes.set_xticks(range(len(layers)), layers, rotation=45, ha="right")
        axes.set_yticks(
            range(len(policies)), policies if axes is all_axes[0] else [""] * len(policies)
        )
        axes.set_title(target)
    figure.colorbar(image, ax=all_axes, label="test R²", fraction=0.03, pad=0.01)
    return figure
