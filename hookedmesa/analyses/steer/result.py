"""A dose-response curve."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import pandas as pd

from hookedmesa.reports.canvas import BLUE, GREY, Figures, band, panels
from hookedmesa.reports.document import Block, number, table, with_interval
from hookedmesa.reports.notes import provenance
from hookedmesa.reports.result import Result
from hookedmesa.reports.run import Run

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, repr=False)
class SteeringResult(Result):
    """`cells` has the `effect` on the readout for each strength, also of the random directions."""

    kind = "steer"
    run: Run
    cells: pd.DataFrame
    pictures: Figures

    def tables(self) -> dict[str, pd.DataFrame]:
        return {"steering.csv": self.cells}

    def describe(self) -> list[Block]:
        settings, cells = self.run.settings, self.cells
        readout, random = (
            str(settings["readout"]),
            cells[cells["is_random"]].groupby("strength")["effect"],
        )
        rows = [
            (
                f"{row['strength']:g}",
                number(row[f"mean_{readout}"], 3),
                with_interval(row, "effect", 3),
                f"{number(low, 3)} to {number(high, 3)}",
            )
            for row, low, high in zip(
                cells[~cells["is_random"]].to_dict("records"),
                random.min(),
                random.max(),
                strict=True,
            )
        ]
        note = (
            f"Strength 1 adds a vector of length {settings['unit_length']:.3g}, "
            "the layer's typical distance from its mean."
        )
        return [
            Block(
                "lead",
                f"What adding {settings['direction']} to {settings['layer']} does to {readout}",
            ),
            table("", ("strength", readout, "change [95%]", "random directions"), rows),
            Block("note", note),
            *provenance(self.run),
        ]

    def figures(self) -> Figures:
        def draw() -> "Figure":
            figure, (axes,) = panels(width=6.5)
            for (is_random, name), rows in self.cells.groupby(["is_random", "direction"]):
                style = {"marker": ".", "linestyle": ":"} if is_random else {}
                band(
                    axes,
                    rows["strength"],
                    rows,
                    "effect",
                    GREY if is_random else BLUE,
                    label=f" {name}",
                    **style,
                )
            axes.set(xlabel="strength", ylabel=f"change in {self.run.settings['readout']}")
            axes.legend()
            return figure

        return {"dose-response": draw} | self.pictures
