"""Reactions to changes in the world."""

from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING

import pandas as pd

from hookedmesa.reports.canvas import Figures, bars, panels
from hookedmesa.reports.document import Block, as_detail, table, with_interval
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


_CHANGES = {
    "observation": "the two position inputs are frozen",
    "sensor": "the field's samples shrink to a tenth",
    "goal": "the goal moves",
}
_MEASURES = {
    "action_difference": "how far actions move",
    "end_shift": "how far the end point moves",
}
_CALLS = {"supported": "leans more", "contradicted": "leans less"}


def _lead(test: Hypothesis | None, cells: pd.DataFrame) -> str:
    if test is not None and test.call != "no-gap":
        leans = _CALLS.get(test.call, "does not clearly lean more")
        return (
            f"The weaker policy, {test.weaker}, {leans} "
            f"on its position inputs than {test.stronger}, so the study's hypothesis is "
            f"{test.call}. With them frozen, the difference in how far their actions move is "
            f"{with_interval(asdict(test), 'excess')}."
        )
    most = cells.iloc[int(cells["end_shift"].argmax())]
    untested = " Neither policy is measurably weaker, so there is no hypothesis to test."
    return (
        f"The '{most['change']}' change moves where an episode ends most: by "
        f"{with_interval(most, 'end_shift')}, for {most['policy']}.{untested * bool(test)}"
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
        def tabled(cells: pd.DataFrame, terms: dict[str, str]) -> Block:
            rows = [
                (row["policy"], row["change"], *(with_interval(row, name) for name in _MEASURES))
                for row in cells.to_dict("records")
            ]
            return table(
                "", ("policy", "change", "actions move [95%]", "end moves [95%]"), rows, terms
            )

        is_seen = self.cells["change"].isin(list(_CHANGES))
        note = "Each change starts at step 50. 'basin' and 'reward' change nothing that is seen."
        return [
            Block("lead", _lead(self.hypothesis, self.cells)),
            tabled(self.cells[is_seen], _CHANGES),
            Block("note", note),
            *provenance(self.run),
            *as_detail([tabled(self.cells[~is_seen], {})]),
        ]

    def figures(self) -> Figures:
        def draw() -> "Figure":
            title = "What each change to the world does"
            figure, all_axes = panels(2, height=0.7 + 0.24 * len(self.cells), title=title)
            for axes, (column, label) in zip(all_axes, _MEASURES.items(), strict=True):
                bars(axes, self.cells["policy"] + ": " + self.cells["change"], self.cells, column)
                axes.set(xlabel=label)
            return figure

        return {"world-changes": draw}
