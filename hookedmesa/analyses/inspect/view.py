"""What was understood of a policy."""

from typing import TYPE_CHECKING

from hookedmesa.analyses.inspect.run import Inspection
from hookedmesa.reports.canvas import BLUE, panels
from hookedmesa.reports.document import Block, provenance, table
from hookedmesa.reports.render import Figures

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def describe(result: Inspection) -> list[Block]:
    facts = [
        Block("text", f"{k}: {v}") for k, v in result.facts.items() if v is not None and k != "name"
    ]
    rows = [
        (
            row["hook_point"],
            row["module"],
            row["width"],
            f"{row['parameters']:,}",
            "yes" * row["hidden_layer"],
        )
        for row in result.hook_points.to_dict("records")
    ]
    header = ("hook point", "module", "width", "parameters", "hidden layer")
    return [
        Block("lead", result.facts["name"]),
        *facts,
        table("", header, rows),
        *provenance(result.run),
    ]


def figures(result: Inspection) -> Figures:
    def draw() -> "Figure":
        figure, (axes,) = panels()
        axes.barh(result.hook_points["hook_point"], result.hook_points["width"], color=BLUE)
        axes.invert_yaxis()
        axes.set(xlabel="width")
        return figure

    return {"widths": draw}
