"""A run's readout at each checkpoint, and what explains its drop."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from hookedmesa.analyses.diff.result import DiffResult
from hookedmesa.reports.canvas import (
    BLUE,
    ORANGE,
    Figures,
    band,
    legend_below,
    panels,
    span_at_least,
)
from hookedmesa.reports.document import Block, as_detail, meanings, table, with_interval
from hookedmesa.reports.notes import provenance
from hookedmesa.reports.result import Result
from hookedmesa.reports.run import Run
from hookedmesa.reports.viewer.scenes import Replayable

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MOST_SHOWN = 10


@dataclass(frozen=True, repr=False)
class TimelineResult(Result):
    """A run's readout at each checkpoint, and what explains its drop.

    Attributes:
        cells: A row for each checkpoint, in training order. One that `diverged` has no mean.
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
    replays: Sequence[Replayable] = ()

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

    def _table(self, title: str, cells: pd.DataFrame) -> Block:
        marks = dict(zip(self.change or (), ("before", "after"), strict=False))
        rows = [
            (
                row["checkpoint"],
                "-" if pd.isna(row["step"]) else f"{row['step']:,}",
                "diverged" if row["diverged"] else with_interval(row, "mean", 3),
                marks.get(row["position"], ""),
            )
            for row in cells.to_dict("records")
        ]
        header = ("checkpoint", "step", f"{self.readout} [95%]", "")
        return table(title, header, rows, meanings(self.readout))

    def _tables(self) -> list[Block]:
        """A long run shows its ends, the change, and some checkpoints between."""
        count = len(self.cells)
        again = "The change was measured again on fresh seeds, for the figures above"
        title = again if self.explanation else ""
        if count <= MOST_SHOWN:
            return [self._table(title, self.cells)]
        spaced = np.linspace(0, count - 1, MOST_SHOWN - 2).round().astype(int)
        diverged = np.flatnonzero(self.cells["diverged"])[:1]
        shown = self.cells.iloc[sorted({*spaced, *diverged, *(self.change or ())})]
        whole = as_detail([self._table("Every checkpoint", self.cells)])
        return [self._table(f"{len(shown)} of {count} checkpoints. {title}".strip(), shown), *whole]

    def describe(self) -> list[Block]:
        # The lead has the first finding's figures, so the checkpoints are the table in view.
        evidence = [
            replace(block, detail=block.detail or block.kind == "table")
            for block in (self.explanation.evidence() if self.explanation else ())
        ]
        return [Block("lead", self.sentence), *self._tables(), *evidence, *provenance(self.run)]

    def _draw(self) -> "Figure":
        figure, (axes,) = panels(height=4, title=f"{self.readout} at each checkpoint")
        numbered = self.cells["step"].notna().all()
        x = self.cells["step" if numbered else "position"].to_numpy(float)
        band(axes, x, self.cells, "mean", BLUE, markersize=4)
        for place in np.flatnonzero(self.cells["diverged"])[:1]:
            axes.axvline(x[place], color="black", linestyle=":", label="diverged to NaN")
        if self.change:
            before, after = x[list(self.change)]
            axes.axvspan(before, after, color=ORANGE, alpha=0.15, label="the change explained")
        if self.change or self.cells["diverged"].any():
            legend_below(figure)
        axes.set(xlabel="training step" if numbered else "checkpoint", ylabel=self.readout)
        if not numbered and len(x) <= MOST_SHOWN:
            axes.set_xticks(x, self.cells["checkpoint"], rotation=30, ha="right")
        span_at_least(axes, "y", self.cells["mean"].abs().max())
        return figure

    def figures(self) -> Figures:
        return {"timeline": self._draw} | (self.explanation.figures() if self.explanation else {})
