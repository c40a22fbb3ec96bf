"""A file that was written, and how it was checked."""

from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from hookedmesa.analyses.export.check import Agreement
from hookedmesa.reports.canvas import Figures
from hookedmesa.reports.document import Block, Suggestion, meanings, number, table, with_interval
from hookedmesa.reports.notes import provenance
from hookedmesa.reports.result import Result
from hookedmesa.reports.run import Run

COLUMNS = ["readout", "unedited", "edited", "effect", "effect_low", "effect_high"]


@dataclass(frozen=True, repr=False)
class ExportResult(Result):
    """The file that was written, at `path`, and its check.

    Attributes:
        edits: What is built in, in words.
        checked_on: Where the states of the check came from.
        cells: What the edits do to each readout. It is empty without edits or an environment.
    """

    kind = "export"
    run: Run
    path: Path
    edits: tuple[str, ...]
    checked_on: str
    check: Agreement
    cells: pd.DataFrame

    def tables(self) -> dict[str, pd.DataFrame]:
        return {"edits.csv": self.cells}

    def findings(self) -> dict[str, object]:
        check = self.check._asdict() | {"source": self.checked_on}
        return {"file": str(self.path), "edits": self.edits, "check": check}

    def describe(self) -> list[Block]:
        states, error, ties = self.check
        edits = f", with {' and '.join(self.edits)} built in" * bool(self.edits)
        closeness = f" to within {error:.0e}" * bool(error) + f", but for {ties} ties" * bool(ties)
        blocks = [
            Block("lead", f"Wrote {self.run.policies[0].name} to {self.path}{edits}."),
            Block(
                "text",
                f"On {states:,} states from {self.checked_on}, the file's actions are the "
                f"{'edited ' * bool(self.edits)}policy's{closeness}.",
            ),
        ]
        rows = [
            (
                row["readout"],
                *(number(row[side], 3) for side in ("unedited", "edited")),
                with_interval(row, "effect", 3),
            )
            for row in self.cells.to_dict("records")
        ]
        if rows:
            header = ("readout", "unedited", "edited", "change [95%]")
            blocks.append(table("", header, rows, meanings(*self.cells["readout"])))
        return [*blocks, *provenance(self.run)]

    def suggestions(self, folder: Path | None = None) -> list[Suggestion]:
        return [Suggestion("To see what the file holds", "inspect", (), (str(self.path),))]

    def figures(self) -> Figures:
        return {}
