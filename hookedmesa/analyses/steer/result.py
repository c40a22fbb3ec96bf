"""A dose-response curve."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import pandas as pd

from hookedmesa.analyses.effects import effect_text, excludes_zero, failure_text
from hookedmesa.reports.canvas import BLUE, GREY, Figures, band, legend_below, panels, span_at_least
from hookedmesa.reports.document import Block, amounts, meanings, number, table, with_interval
from hookedmesa.reports.notes import provenance
from hookedmesa.reports.result import Result
from hookedmesa.reports.run import Run
from hookedmesa.reports.viewer.scenes import Replayable

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, repr=False)
class SteeringResult(Result):
    """`cells` has the `effect` on the readout for each strength, also of the random directions."""

    kind = "steer"
    run: Run
    cells: pd.DataFrame
    baseline: float
    pictures: Figures
    replays: Sequence[Replayable] = ()

    def tables(self) -> dict[str, pd.DataFrame]:
        return {"steering.csv": self.cells}

    def _sentence(self) -> str:
        """Of the strength with the largest effect that can be told from none."""
        settings, cells = self.run.settings, self.cells
        deed, readout = (
            f"Adding {settings['direction']} to {settings['layer']}",
            settings["readout"],
        )
        own, said = cells[~cells["is_random"]].to_dict("records"), []
        if failing := sorted((r for r in own if r["failed"]), key=lambda r: abs(r["strength"])):
            at = f"{deed} at strength {failing[0]['strength']:g}"
            said.append(failure_text(at, failing[0], settings["seeds"], len(failing) - 1))
        measured = [f"{row['strength']:g}" for row in own if not math.isnan(row["effect"])]
        if clear := list(filter(excludes_zero, own)):
            row = max(clear, key=lambda row: abs(row["effect"]))
            random = cells[cells["is_random"] & (cells["strength"] == row["strength"])]
            smaller = (random["effect"].abs() < abs(row["effect"])) & (random["failed"] == 0)
            said.append(
                f"{deed} at strength {row['strength']:g} changes {readout} by "
                f"{with_interval(row, 'effect', 3)}, from {amounts(self.baseline)[0]}: its largest "
                f"clear effect. Of {len(random)} random directions, {(~smaller).sum()} did as much "
                "at that strength."
            )
            if not row["is_clear"]:
                said.append("With these seeds and strengths, it could still be chance.")
        elif measured:
            tried = f"{measured[0]} to {measured[-1]}" if measured[1:] else measured[0]
            said.append(f"{deed} does not measurably change {readout} at strength {tried}.")
        return " ".join(said)

    def describe(self) -> list[Block]:
        settings, cells = self.run.settings, self.cells
        readout, own = str(settings["readout"]), cells[~cells["is_random"]].to_dict("records")
        random = cells[cells["is_random"]].groupby("strength")["effect"]
        means = [number(row[f"mean_{readout}"], 3) for row in own]
        rows = [
            (f"{row['strength']:g}", mean, effect_text(row), " to ".join(amounts(low, high)))
            for row, mean, low, high in zip(own, means, random.min(), random.max(), strict=True)
        ]
        length = f"{settings['unit_length']:.3g}, the layer's typical distance from its mean"
        terms = {"strength": f"1 adds a vector of length {length}"} | meanings(readout)
        header = ("strength", readout, "change [95%]", "random directions")
        lead = Block("lead", self._sentence())
        return [lead, table("", header, rows, terms), *provenance(self.run)]

    def figures(self) -> Figures:
        def draw() -> "Figure":
            settings = self.run.settings
            title = f"{self.run.names[0]}, with a direction added to {settings['layer']}"
            figure, (axes,) = panels(height=3.9, title=title)
            for (is_random, name), rows in self.cells.groupby(["is_random", "direction"]):
                colour, style = BLUE, {"label": f" {name}"}
                if is_random:
                    colour = GREY
                    style = {"label": "random directions", "marker": ".", "linestyle": ":"}
                band(axes, rows["strength"], rows, "effect", colour, **style)
            axes.set(xlabel="strength", ylabel=f"change in {settings['readout']}")
            axes.axhline(0, color=GREY, linewidth=0.6)
            axes.axvline(0, color=GREY, linewidth=0.6)
            span_at_least(axes, "y", self.baseline)
            legend_below(figure)
            return figure

        return {"dose-response": draw} | self.pictures
