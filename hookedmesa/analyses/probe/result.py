"""Probe accuracy, by policy, layer and target."""

from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from hookedmesa.analyses.probe import answer, view
from hookedmesa.analyses.probe.next_steps import NextStep, with_scores
from hookedmesa.reports.canvas import Figures
from hookedmesa.reports.document import Block, Suggestion, as_detail
from hookedmesa.reports.notes import provenance
from hookedmesa.reports.result import Result
from hookedmesa.reports.run import Run

PROBE_FILE = "axis-a-probe-accuracy.csv"


@dataclass(frozen=True, repr=False)
class ProbeResult(Result):
    """What each layer decodes, in `cells`.

    Attributes:
        next_steps: For targets that a layer decodes, the directions that test whether it is used.
        commands: Those tests as command lines, where the command line asked for this.
    """

    kind = "probe"
    run: Run
    cells: pd.DataFrame
    next_steps: tuple[NextStep, ...] = ()
    commands: tuple[str, ...] | None = None

    def tables(self) -> dict[str, pd.DataFrame]:
        return {PROBE_FILE: self.cells}

    def describe(self) -> list[Block]:
        calls = view.calls(self.next_steps, self.run) if self.commands is None else []
        cells = with_scores(self.cells)
        rest = as_detail([*view.describe(cells), *calls])
        return [*answer.describe(cells), *provenance(self.run), *rest]

    def suggestions(self, folder: Path | None = None) -> list[Suggestion]:
        purpose = "To see whether the policy uses it"
        return [
            Suggestion(
                purpose,
                command,
                (step.policy,),
                ("--layer", step.layer, "--direction", name),
            )
            for step in self.next_steps
            for command, name in (("steer", step.steer), ("ablate", step.ablate))
        ]

    def findings(self) -> dict[str, object]:
        steps = {"next_steps": [step._asdict() for step in self.next_steps]}
        return {**steps, **({} if self.commands is None else {"commands": self.commands})}

    def figures(self) -> Figures:
        return {"probe-accuracy-heatmap": lambda: view.draw_heatmap(self.cells)}
