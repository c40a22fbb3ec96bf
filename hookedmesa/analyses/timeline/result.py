"""A run's readout at each checkpoint, and what explains its drop."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import pandas as pd

from hookedmesa.analyses.diff.result import DiffResult
from hookedmesa.reports.canvas import BLUE, ORANGE, Figures, band, panels
from hookedmesa.reports.document import Block, table, with_interval
from hookedmesa.reports.notes import provenance
from hookedmesa.reports.result import Result
from hookedmesa.reports.run import Run

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, repr=False)
class TimelineResult(Result):
    """A run's readout at each checkpoint, and what explains its drop.

    Attributes:
        cells: A row for each checkpoint, in training order.
        change: The positions before and after the drop. None if there is none.
        explanation: What `diff` found between those two.
    """

    kind = "timeline"
    run: Run
    readout: str
    opening: str
    cells: pd.DataFrame
    episodes: pd.DataFrame
    change: tuple[int, int] | None
    explanation: DiffResult | None

    @property
    def sentence(self) -> str:
        return self.opening + (f" {self.explanation.sentence}" if self.explanation else "")

    def tables(self) -> dict[str, pd.DataFrame]:
        explained = self.explanation.tables() if self.explanation else {}
        return {"timeline.csv": self.cells, "episodes.csv": self.episodes} | explained

    def findings(self) -> dict[str, object]:
        return {
            "readout": self.readout,
            "sentence": self.sentence,
            "change": self.change and dict(zip(("before", "after"), self.change, strict=True)),
            "explanation": self.explanation and self.explanation.to_dict(),
        }

    def describe(self) -> list[Block]:
        marks = dict(zip(self.change or (), ("before", "after"), strict=False))
        rows = [
            (
                row["checkpoint"],
                "-" if pd.isna(row["step"]) else f"{row['step']:,}",
                with_interval(row, "mean"),
                marks.get(row["position"], ""),
            )
            for row in self.cells.to_dict("records")
        ]
        notes = provenance(self.run)
        return [
            Block("lead", self.sentence),
            table("", ("checkpoint", "step", f"{self.readout} [95%]", ""), rows),
            *(self.explanation.evidence() if self.explanation else ()),
            *[Block("heading", "Notes"), *notes] * bool(notes),
        ]

    def _draw(self) -> "Figure":
        figure, (axes,) = panels(width=7)
        numbered = self.cells["step"].notna().all()
        x = self.cells["step" if numbered else "position"].to_numpy(float)
        band(axes, x, self.cells, "mean", BLUE, markersize=4)
        if self.change:
            before, after = x[list(self.change)]
            axes.axvspan(before, after, color=ORANGE, alpha=0.15, label="the change explained")
            axes.legend()
        axes.set(xlabel="training step" if numbered else "checkpoint", ylabel=self.readout)
        return figure

    def figures(self) -> Figures:
        return {"timeline": self._draw} | (self.explanation.figures() if self.explanation else {})
