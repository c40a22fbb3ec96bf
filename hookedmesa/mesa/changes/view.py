"""Reactions to changes in the world."""

from typing import TYPE_CHECKING

from hookedmesa.mesa.changes.run import WorldChangesResult
from hookedmesa.reports.canvas import bars, panels
from hookedmesa.reports.document import Block, provenance, table, with_interval
from hookedmesa.reports.render import Figures

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def _lead(result: WorldChangesResult) -> str:
    test = result.hypothesis
    if test is None:
        return "How far each change to the world moves the actions and the end point"
    if test["call"] == "no-gap":
        return "Neither policy is measurably weaker, so there is no hypothesis to test."
    return (
        f"That the weaker policy leans more on its position channels is {test['call']}: with them "
        f"fixed, the action difference of {test['weaker']} less that of {test['stronger']} is "
        f"{with_interval(test, 'excess')}."
    )


def describe(result: WorldChangesResult) -> list[Block]:
    blocks = [Block("lead", _lead(result))]
    for policy, cells in result.cells.groupby("policy", sort=False):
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
    note = "Actions are compared from step 50. 'basin' and 'reward' change nothing that is seen."
    return [*blocks, Block("note", note), *provenance(result.run)]


def figures(result: WorldChangesResult) -> Figures:
    def draw() -> "Figure":
        figure, all_axes = panels(2, width=5, height=1 + 0.28 * len(result.cells))
        for axes, column in zip(all_axes, ("action_difference", "end_shift"), strict=True):
            bars(axes, result.cells["policy"] + ": " + result.cells["change"], result.cells, column)
            axes.set(xlabel=column.replace("_", " "))
        return figure

    return {"world-changes": draw}
