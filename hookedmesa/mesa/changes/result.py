"""Reactions to changes in the world."""

from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING

import pandas as pd

from hookedmesa.reports.canvas import Figures, bars, panels
from hookedmesa.reports.document import Block, table, with_interval
from hookedmesa.reports.notes import provenance
from hookedmesa.reports.result import Result
from hookedmesa.reports.run import Run

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class Hypothesis:
    """Whether the weaker of two policies leans more on its position channels."""

    call: str
    weaker: str
    stronger: str
    excess: float
    excess_low: float
    excess_high: float


def _lead(test: Hypothesis | None) -> str:
    if test is None:
        return "How far each change to the world moves the actions and the end point"
    if test.call == "no-gap":
        return "Neither policy is measurably weaker, so there is no hypothesis to test."
    return (
        f"That the weaker policy leans more on its position channels is {test.call}: with them "
        f"fixed, the action difference of {test.weaker} less that of {test.stronger} is "
        f"{with_interval(asdict(test), 'excess')}."
    )


@dataclass(frozen=True, repr=False)
class WorldChangesResult(Result):
    """`cells` has what each change does. For two policies, `hypothesis` compares them."""

    kind = "changes"
    run: Run
    cells: pd.DataFrame
    hypothesis: Hypothesis | None

    def tables(self) -> dict[str, pd.DataFrame]:
        return {"world-changes.csv": self.cells}

    def findings(self) -> dict[str, object]:
        return {"hypothesis": self.hypothesis}

    def describe(self) -> list[Block]:
        blocks = [Block("lead", _lead(self.hypothesis))]
        for policy, cells in self.cells.groupby("policy", sort=False):
            rows = [
                (
                    row["change"],
                    with_interval(row, "action_difference"),
                    with_interval(row, "end_shift"),
                )
                for row in cells.to_dict("records")
            ]
            blocks.append(
                table(str(policy), ("change", "action difference [95%]", "end shift [95%]"), rows)
            )
        note = (
            "Actions are compared from step 50. 'basin' and 'reward' change nothing that is seen."
        )
        return [*blocks, Block("note", note), *provenance(self.run)]

    def figures(self) -> Figures:
        def draw() -> "Figure":
            figure, all_axes = panels(2, width=5, height=1 + 0.28 * len(self.cells))
            for axes, column in zip(all_axes, ("action_difference", "end_shift"), strict=True):
                bars(axes, self.cells["policy"] + ": " + self.cells["change"], self.cells, column)
                axes.set(xlabel=column.replace("_", " "))
            return figure

        return {"world-changes": draw}
