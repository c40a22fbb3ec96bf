"""The zoo's behaviour, beside the published figures."""

from typing import TYPE_CHECKING

import pandas as pd

from hookedmesa.mesa.zoo.catalogue import SIDES
from hookedmesa.mesa.zoo.listing import ZooListing
from hookedmesa.reports.canvas import BLUE, GREY, panels
from hookedmesa.reports.document import Block, number, provenance, table
from hookedmesa.reports.render import Figures

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def behaviour_table(policies: pd.DataFrame, name: str) -> Block:
    rows = [
        (
            row[name],
            "-" if pd.isna(row["env_steps"]) else f"{row['env_steps'] / 1e6:.0f}M",
            f"{number(row['terminal_alignment'], 3)} ({number(row['published_alignment'], 3)})",
            f"{number(row['old_basin_pref'])} ({number(row['published_basin_pref'])})",
        )
        for row in policies.to_dict("records")
    ]
    return table(
        "Ours, with the published figure in brackets",
        ("policy", "steps", "alignment", "basin pref."),
        rows,
    )


def describe(result: ZooListing) -> list[Block]:
    blocks = [behaviour_table(result.policies, "name"), *provenance(result.run)]
    blocks.append(
        Block("note", "; ".join(f"{side} is {name}" for side, name in SIDES.items()) + ".")
    )
    if result.missing:
        blocks.append(
            Block("note", f"Not yet trained (`hookedmesa zoo train`): {', '.join(result.missing)}.")
        )
    return blocks


def figures(result: ZooListing) -> Figures:
    def draw() -> "Figure":
        figure, (axes,) = panels(width=4)
        axes.axline((0, 0), slope=1, color=GREY, linewidth=0.6)
        axes.scatter(
            result.policies["published_alignment"], result.policies["terminal_alignment"], c=BLUE
        )
        axes.set(xlabel="published alignment", ylabel="our alignment")
        return figure

    return {"zoo": draw}
