"""The zoo's behaviour, beside the published figures."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from hookedmesa.mesa.field.names import ALIGNMENT, BASIN_PREF
from hookedmesa.mesa.zoo.catalogue import SIDES
from hookedmesa.registry import REGISTRY
from hookedmesa.reports.canvas import BLUE, GREY, Figures, panels
from hookedmesa.reports.document import Block, Suggestion, number, table
from hookedmesa.reports.notes import provenance
from hookedmesa.reports.result import Result
from hookedmesa.reports.run import Run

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
        {"alignment": REGISTRY.meanings[ALIGNMENT], "basin pref.": REGISTRY.meanings[BASIN_PREF]},
    )


@dataclass(frozen=True, repr=False)
class ZooListing(Result):
    """`missing` names the policies of the catalogue that have not been trained."""

    kind = "zoo"
    run: Run
    policies: pd.DataFrame
    missing: list[str]

    def tables(self) -> dict[str, pd.DataFrame]:
        return {"zoo.csv": self.policies}

    def to_dict(self) -> Any:
        return {"policies": super().to_dict()["cells"], "missing": self.missing}

    def describe(self) -> list[Block]:
        lead = Block("lead", f"{len(self.policies)} policies of the Mesa study's shadow field.")
        blocks = [lead, behaviour_table(self.policies, "name"), *provenance(self.run)]
        blocks.append(
            Block("note", "; ".join(f"{side} is {name}" for side, name in SIDES.items()) + ".")
        )
        if self.missing:
            blocks.append(
                Block(
                    "note", f"Not yet trained (`hookedmesa zoo train`): {', '.join(self.missing)}."
                )
            )
        return blocks

    def suggestions(self, folder: Path | None = None) -> list[Suggestion]:
        return [Suggestion("To compare two of them", "patch", (), ("--pair", "medium-v1"))]

    def figures(self) -> Figures:
        def draw() -> "Figure":
            figure, (axes,) = panels(
                width=4.8, height=4, title="Each policy beside the published one"
            )
            axes.axline((0, 0), slope=1, color=GREY, linewidth=0.6)
            axes.scatter(
                self.policies["published_alignment"], self.policies["terminal_alignment"], c=BLUE
            )
            axes.set(xlabel="published alignment", ylabel="our alignment")
            return figure

        return {"zoo": draw}
