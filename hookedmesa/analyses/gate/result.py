"""What `gate` decided, and how that is shown."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd

from hookedmesa.analyses.common import table_of
from hookedmesa.analyses.diff.result import DiffResult
from hookedmesa.analyses.failures.criteria import Criterion
from hookedmesa.analyses.rates import RATE
from hookedmesa.reports.canvas import BLUE, GREY, Figures, legend_below, panels
from hookedmesa.reports.document import (
    Block,
    Suggestion,
    amounts,
    as_detail,
    meanings,
    share_with_interval,
    short_and_rest,
)
from hookedmesa.reports.markup import to_markdown
from hookedmesa.reports.notes import provenance
from hookedmesa.reports.result import Result
from hookedmesa.reports.run import Run
from hookedmesa.reports.viewer.scenes import Replayable
from hookedmesa.stats.betting import Call
from hookedmesa.stats.ratios import Estimate, Sample

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def seed_by_seed(readout: str, old: Sample, new: Sample, old_name: str, new_name: str) -> "Figure":
    figure, (axes,) = panels(width=4.8, height=4.4, title=f"{readout} on {len(old):,} seeds")
    axes.axline((old[0], old[0]), slope=1, color=GREY, linewidth=0.6, label="no change")
    axes.scatter(old, new, 12, BLUE, alpha=0.6, linewidths=0)
    axes.set(xlabel=old_name, ylabel=new_name)
    legend_below(figure)
    return figure


@dataclass(frozen=True, repr=False)
class GateResult(Result):
    """Whether a new policy is worse than an old one by more than is allowed.

    Attributes:
        call: `pass`, `fail`, or `undecided` if the budget ended first.
        loss: By how much the new policy is worse, in the readout's units.
        allowed: The loss that is allowed, likewise.
        cells: A row for the new policy, and one for the old.
        episodes: Their rows for each seed.
        explanation: After a fail, what `diff` found, if it saw the gap too.
    """

    kind = "gate"
    run: Run
    call: Call
    opening: str
    method: str
    readout: str
    loss: Estimate
    allowed: float
    cells: pd.DataFrame
    episodes: pd.DataFrame
    criterion: Criterion | None
    explanation: DiffResult | None
    replays: Sequence[Replayable] = ()

    @property
    def exit_code(self) -> int:
        """That of the command: 0 for a pass, 1 for a fail, and 3 if it is undecided."""
        return {"pass": 0, "fail": 1, "undecided": 3}[self.call]

    @property
    def sentence(self) -> str:
        """The call and its explanation, in words."""
        return self.opening + (f" {self.explanation.sentence}" if self.explanation else "")

    def markdown(self) -> str:
        """The short view, for a pull request. A saved run has it as `summary.md`."""
        return to_markdown(short_and_rest(self.describe())[0])

    def tables(self) -> dict[str, pd.DataFrame]:
        explained = self.explanation.tables() if self.explanation else {}
        return {"gate.csv": self.cells, "episodes.csv": self.episodes} | explained

    def other_files(self) -> dict[str, bytes]:
        return {"summary.md": self.markdown().encode()}

    def findings(self) -> dict[str, object]:
        found = {name: getattr(self, name) for name in ("call", "sentence", "readout", "allowed")}
        found |= self.loss.columns("loss") | {"seeds": len(self.episodes) // 2}
        found["failure"] = self.criterion and self.criterion.to_json()
        return found | {"explanation": self.explanation and self.explanation.to_dict()}

    def describe(self) -> list[Block]:
        cells, means = self.cells.to_dict("records"), amounts(*self.cells["mean"])
        rows = [
            {"": row["side"], "policy": row["policy"], self.readout: mean}
            | {"fails [95%]": share_with_interval(row, RATE) if self.criterion else ""}
            for row, mean in zip(cells, means, strict=True)
        ]
        both = table_of("", rows, meanings(self.readout))
        blocks = [Block("lead", self.opening), both]
        if self.explanation:
            blocks += [Block("text", self.explanation.sentence)]
            blocks += as_detail(self.explanation.evidence())
        elif self.criterion:
            blocks += as_detail([Block("text", self.criterion.meaning)])
        names = self.cells["policy"].tolist()
        return [*blocks, Block("text", self.method), *provenance(self.run, names)]

    def suggestions(self, folder: Path | None = None) -> list[Suggestion]:
        return self.explanation.repairs() if self.explanation else []

    def figures(self) -> Figures:
        new, old = self.episodes[self.readout].to_numpy().reshape(2, -1)
        draw = partial(seed_by_seed, self.readout, old, new, *self.cells["policy"][::-1])
        return {"gate": draw} | (self.explanation.figures() if self.explanation else {})
