"""What was understood of a policy."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd

from hookedmesa.policy.sites import is_critics
from hookedmesa.reports.canvas import BLUE, Figures, panels
from hookedmesa.reports.document import Block, Suggestion, as_detail, listing, table
from hookedmesa.reports.notes import provenance
from hookedmesa.reports.result import Result
from hookedmesa.reports.run import Run

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MOST_SHOWN = 18
_COLUMNS = ["hook_point", "module", "shape", "parameters", "hidden_layer"]
_IN_VIEW = ("source", "normalizer", "head", "distribution", "environment")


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
    knows_environment: bool = False

    def tables(self) -> dict[str, pd.DataFrame]:
        return {"hook-points.csv": self.hook_points}

    def findings(self) -> dict[str, object]:
        return asdict(self.facts) | {"hook_points": list(self.hook_points["hook_point"])}

    def _table(self, title: str, points: pd.DataFrame) -> Block:
        rows = [
            (name, module, shape, f"{count:,}", "yes" if hidden else "")
            for name, module, shape, count, hidden in points[_COLUMNS].itertuples(index=False)
        ]
        return table(title, [name.replace("_", " ") for name in _COLUMNS], rows)

    def _hook_point_tables(self) -> list[Block]:
        """In view, a long list is cut to the actor's, or even to its hidden layers."""
        points = self.hook_points
        if len(points) <= MOST_SHOWN:
            return [self._table("", points)]
        shown = points[~points["hook_point"].map(is_critics)]
        if len(shown) > MOST_SHOWN and shown["hidden_layer"].any():
            shown = shown[shown["hidden_layer"]]
        shown = shown.head(MOST_SHOWN)
        title = f"{len(shown)} of {len(points)} hook points"
        return [self._table(title, shown), *as_detail([self._table("All hook points", points)])]

    def describe(self) -> list[Block]:
        facts, hidden = self.facts, int(self.hook_points["hidden_layer"].sum())
        parts = [f"{facts.parameters:,} parameters"]
        if hidden:
            parts.append("1 hidden layer" if hidden == 1 else f"{hidden} hidden layers")
        if facts.memory:
            parts.append(f"a memory of {facts.memory} numbers")
        if facts.critic:
            parts.append("a critic")
        lead = f"{facts.name} was read as {facts.format}, with {listing(parts)}."
        lines = [
            Block("text", f"{key}: {value}", detail=key not in _IN_VIEW)
            for key, value in asdict(facts).items()
            if value and key != "name"
        ]
        return [Block("lead", lead), *lines, *self._hook_point_tables(), *provenance(self.run)]

    def suggestions(self, folder: Path | None = None) -> list[Suggestion]:
        check = Suggestion("To check that it scores as it should", "eval")
        return [check] if self.knows_environment else []

    def figures(self) -> Figures:
        def draw() -> "Figure":
            figure, (axes,) = panels(height=1 + 0.22 * len(self.hook_points), title=self.facts.name)
            axes.barh(self.hook_points["hook_point"], self.hook_points["width"], color=BLUE)
            axes.invert_yaxis()
            axes.set(xlabel="units")
            return figure

        return {"widths": draw}
