"""What was understood of a policy."""

from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING

import pandas as pd

from hookedmesa.reports.canvas import BLUE, Figures, panels
from hookedmesa.reports.document import Block, table
from hookedmesa.reports.notes import provenance
from hookedmesa.reports.result import Result
from hookedmesa.reports.run import Run

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class Facts:
    """`memory` is how many numbers it carries from step to step. `parameters` are the actor's."""

    name: str
    format: str | None
    source: str | None
    sha256: str | None
    normalizer: str | None
    head: str
    distribution: str | None
    memory: int | None
    environment: str | None
    critic: bool
    parameters: int


@dataclass(frozen=True, repr=False)
class Inspection(Result):
    """What was understood of a policy: its `facts`, and a table of its `hook_points`."""

    kind = "inspect"
    run: Run
    facts: Facts
    hook_points: pd.DataFrame

    def tables(self) -> dict[str, pd.DataFrame]:
        return {"hook-points.csv": self.hook_points}

    def findings(self) -> dict[str, object]:
        return asdict(self.facts) | {"hook_points": list(self.hook_points["hook_point"])}

    def describe(self) -> list[Block]:
        facts = [
            Block("text", f"{k}: {v}") for k, v in asdict(self.facts).items() if v and k != "name"
        ]
        rows = [
            (
                row["hook_point"],
                row["module"],
                row["shape"],
                f"{row['parameters']:,}",
                "yes" * row["hidden_layer"],
            )
            for row in self.hook_points.to_dict("records")
        ]
        header = ("hook point", "module", "shape", "parameters", "hidden layer")
        return [
            Block("lead", self.facts.name),
            *facts,
            table("", header, rows),
            *provenance(self.run),
        ]

    def figures(self) -> Figures:
        def draw() -> "Figure":
            figure, (axes,) = panels()
            axes.barh(self.hook_points["hook_point"], self.hook_points["width"], color=BLUE)
            axes.invert_yaxis()
            axes.set(xlabel="width")
            return figure

        return {"widths": draw}
