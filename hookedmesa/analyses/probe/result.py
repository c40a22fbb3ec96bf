"""Probe accuracy, by policy, layer and target."""

from dataclasses import dataclass

import pandas as pd

from hookedmesa.analyses.probe import view
from hookedmesa.reports.canvas import Figures
from hookedmesa.reports.document import Block, provenance
from hookedmesa.reports.result import Result
from hookedmesa.reports.run import Run

PROBE_FILE = "axis-a-probe-accuracy.csv"


@dataclass(frozen=True, repr=False)
class ProbeResult(Result):
    kind = "probe"
    run: Run
    cells: pd.DataFrame

    def tables(self) -> dict[str, pd.DataFrame]:
        return {PROBE_FILE: self.cells}

    def describe(self) -> list[Block]:
        return [*view.describe(self.cells), *provenance(self.run)]

    def figures(self) -> Figures:
        return {"probe-accuracy-heatmap": lambda: view.draw_heatmap(self.cells)}
