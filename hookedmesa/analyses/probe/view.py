"""Probe accuracy."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from hookedmesa.analyses.probe.next_steps import NextStep, with_scores
from hookedmesa.reports.canvas import panels
from hookedmesa.reports.document import Block, number, table, with_interval
from hookedmesa.reports.run import Run

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def _linear_rows(cells: pd.DataFrame, own: str, gain: str, untrained: str) -> list[list[str]]:
    return [
        [
            str(target),
            row["layer"],
            number(row[own], 3),
            "" if row["layer"].startswith("input") else with_interval(row, gain),
            number(row[untrained], 3),
            number(row["chance"])
            if row["is_class"]
            else "O" * row["overfit"] + "S" * row["shuffled_flag"],
        ]
        for target, group in cells.groupby("feature", sort=False)
        for row in group.to_dict("records")
    ]


def _tables(policy: str, cells: pd.DataFrame) -> list[Block]:
    blocks, numbers, classes = [], cells[~cells["is_class"]], cells[cells["is_class"]]
    if len(numbers):
        header = ["target", "layer", "R2", "gain on input [95%]", "untrained", "flag"]
        rows = _linear_rows(numbers, "r2_test", "delta_r2_vs_input", "r2_untrained")
        blocks.append(table(policy, header, rows))
    if len(classes):
        header = ["target", "layer", "accuracy", "gain on input [95%]", "untrained", "chance"]
        rows = _linear_rows(classes, "score", "delta_accuracy_vs_input", "accuracy_untrained")
        blocks.append(table(f"{policy}: classes", header, rows))
    if "nonlinear" in cells:
        header = ["target", "layer", "score", "untrained", "control", "selectivity [95%]"]
        scores = ("nonlinear", "nonlinear_untrained", "nonlinear_control")
        rows = [
            [
                *(str(target), row["layer"]),
                *(number(row[name], 3) for name in scores),
                with_interval(row, "selectivity"),
            ]
            for target, group in cells.groupby("feature", sort=False)
            for row in group.to_dict("records")
        ]
        blocks.append(table(f"{policy}: a small nonlinear probe", header, rows))
    return blocks


def describe(all_cells: pd.DataFrame) -> list[Block]:
    """Every layer's row. `all_cells` come from `with_scores`."""
    blocks = [Block("heading", "How well a linear probe decodes each target, on held-out episodes")]
    for policy, cells in all_cells.groupby("policy", sort=False):
        blocks += _tables(str(policy), cells)
    legend = ["'untrained' is an untrained network of the same shape, on the same states."]
    if not all_cells["is_class"].all():
        legend.append("O: training R2 is over 0.15 higher. S: shuffled targets score over 0.05.")
    if all_cells["is_class"].any():
        legend.append("Accuracy is balanced: each class counts alike.")
    if "nonlinear" in all_cells:
        legend.append(
            "'control' is the nonlinear probe's score on a random function of the observation, "
            "and selectivity is how far the target's score is above it and above a guess."
        )
    return [*blocks, Block("text", " ".join(legend))]


def calls(steps: Sequence[NextStep], run: Run) -> list[Block]:
    """The Python that tests whether the policy uses what was decoded."""
    lines = ["To see whether the policy uses it, with the same environment and options:"] * bool(
        steps
    )
    for step in steps:
        whose = f"  # {run.names[step.policy]}" * (len({s.policy for s in steps}) > 1)
        lines.append(f"steer(policy, {step.steer!r}, layer={step.layer!r}){whose}")
        lines.append(f"ablate(policy, directions=[{step.ablate!r}], layer={step.layer!r}){whose}")
    return [Block("text", line) for line in lines]


def draw_heatmap(cells: pd.DataFrame) -> "Figure":
    cells = with_scores(cells)
    policies, targets = list(cells["policy"].unique()), list(cells["feature"].unique())
    deepest_first = sorted(
        cells.groupby("policy", sort=False)["layer"].unique(), key=len, reverse=True
    )
    layers = list(dict.fromkeys(layer for own in deepest_first for layer in own))
    title = "How well a linear probe reads each target from each layer"
    # The colour bar takes an inch, however few the panels.
    height = 1.15 + 0.24 * len(policies) + 1 / len(targets)
    figure, all_axes = panels(len(targets), height=height, title=title)
    for axes, target in zip(all_axes, targets, strict=True):
        rows = cells[cells["feature"] == target].pivot(
            index="policy", columns="layer", values="score"
        )
        values = rows.reindex(index=policies, columns=layers).to_numpy(float)
        image = axes.imshow(values, "viridis", vmin=0, vmax=1, aspect="auto")
        for y, x in np.argwhere(np.isfinite(values)):
            colour = "black" if values[y, x] > 0.6 else "white"
            axes.text(
                x,
                y,
                number(values[y, x]),
                ha="center",
                va="center",
                size=9 if len(layers) < 9 else 6,
                color=colour,
            )
        axes.set_xticks(range(len(layers)), layers, rotation=30, ha="right")
        axes.set_yticks(range(len(policies)), policies)
        is_class = cells.loc[cells["feature"] == target, "is_class"].any()
        axes.set_title(target + " (accuracy)" * bool(is_class))
    label = "test score" if cells["is_class"].any() else "test R²"
    figure.colorbar(
        image, ax=all_axes, label=label, location="bottom", shrink=0.6, aspect=30, pad=0.01
    )
    return figure
