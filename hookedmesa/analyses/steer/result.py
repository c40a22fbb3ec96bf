"""A dose-response curve."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import pandas as pd

from hookedmesa.reports.canvas import BLUE, GREY, Figures, band, legend_below, panels, span_at_least
from hookedmesa.reports.document import (
    Block,
    effect_with_interval,
    meanings,
    number,
    table,
    with_interval,
)
from hookedmesa.reports.notes import provenance
from hookedmesa.reports.result import Result
from hookedmesa.reports.run import Run
from hookedmesa.reports.viewer.scenes import Screening

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, repr=False)
class SteeringResult(Result):
    """`cells` has the `effect` on the readout for each strength, also of the random directions."""

    kind = "steer"
    run: Run
    cells: pd.DataFrame
    pictures: Figures
    replays: Sequence[Screening] = ()

    def tables(self) -> dict[str, pd.DataFrame]:
        return {"steering.csv": self.cells}

    @property
    def _baseline(self) -> float:
        first = self.cells.iloc[0]
        return float(first[f"mean_{self.run.settings['readout']}"] - first["effect"])

    def _sentence(self) -> str:
        """Of the strength with the largest effect that can be told from none."""
        settings, cells = self.run.settings, self.cells
        deed = f"Adding {settings['direction']} to {settings['layer']}"
        clear = cells[
            ~cells["is_random"] & ((cells["effect_low"] > 0) | (cells["effect_high"] < 0))
        ]
        if clear.empty:
            return f"{deed} does not measurably change {settings['readout']} at these strengths."
        row = clear.iloc[int(clear["effect"].abs().argmax())]
        random = cells[cells["is_random"] & (cells["strength"] == row["strength"])]["effect"]
        as_large = (random.abs() >= abs(row["effect"])).sum()
        return (
            f"{deed} at strength {row['strength']:g} changes {settings['readout']} by "
            f"{effect_with_interval(row)}, from {number(self._baseline, 3)}: its largest clear "
            f"effect. Of {len(random)} random directions, {as_large} did as much at that strength."
        )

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
        length = f"{settings['unit_length']:.3g}, the layer's typical distance from its mean"
        terms = {"strength": f"1 adds a vector of length {length}"} | meanings(readout)
        header = ("strength", readout, "change [95%]", "random directions")
        lead = Block("lead", self._sentence())
        return [lead, table("", header, rows, terms), *provenance(self.run)]

    def screenings(self) -> Sequence[Screening]:
        return self.replays

    def figures(self) -> Figures:
        def draw() -> "Figure":
            settings = self.run.settings
            title = f"{self.run.names[0]}, with a direction added to {settings['layer']}"
            figure, (axes,) = panels(height=3.9, title=title)
            for (is_random, name), rows in self.cells.groupby(["is_random", "direction"]):
                style = {"marker": ".", "linestyle": ":"} if is_random else {}
                band(
                    axes,
                    rows["strength"],
                    rows,
                    "effect",
                    GREY if is_random else BLUE,
                    label="random directions" if is_random else f" {name}",
                    **style,
                )
            axes.set(xlabel="strength", ylabel=f"change in {settings['readout']}")
            axes.axhline(0, color=GREY, linewidth=0.6)
            axes.axvline(0, color=GREY, linewidth=0.6)
            span_at_least(axes, "y", self._baseline)
            legend_below(figure)
            return figure

        return {"dose-response": draw} | self.pictures
