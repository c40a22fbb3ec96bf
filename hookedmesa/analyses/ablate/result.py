"""Ablations, ranked by effect."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from hookedmesa.reports.canvas import Figures, bars, panels
from hookedmesa.reports.document import Block, number, provenance, table, with_interval
from hookedmesa.reports.result import Result
from hookedmesa.reports.run import Run
from hookedmesa.stats.bootstrap import allowing_undefined

if TYPE_CHECKING:
    from matplotlib.figure import Figure

SHOWN = 15


@dataclass(frozen=True, repr=False)
class AblationResult(Result):
    """Rows are ranked by the size of `effect`. A row without one was not among the `top` run."""

    kind = "ablate"
    run: Run
    cells: pd.DataFrame
    baseline: float

    @property
    def attribution_agreement(self) -> float:
        """Spearman's correlation between the quick ranking and the real one."""
        run = self.cells.dropna(subset="effect")
        if len(run) < 3:
            return np.nan
        with allowing_undefined():
            return float(run["attribution"].rank().corr(run["effect"].abs().rank()))

    @property
    def _labelled(self) -> pd.DataFrame:
        """The targets that were run, with each channel's name after its number."""
        run = self.cells.dropna(subset="effect")
        if "name" not in run:
            return run
        return run.assign(
            target=run["target"] + (" (" + run["name"].astype("string") + ")").fillna("")
        )

    def tables(self) -> dict[str, pd.DataFrame]:
        return {"ablation.csv": self.cells}

    def findings(self) -> dict[str, object]:
        return {"baseline": self.baseline, "attribution_agreement": self.attribution_agreement}

    def describe(self) -> list[Block]:
        settings, run = self.run.settings, self._labelled
        cells = run.head(SHOWN).to_dict("records")
        lead = (
            f"The largest effect of {settings['method']} ablation at {settings['layer']} is that "
            f"of {cells[0]['target']}: {settings['readout']} changes by "
            f"{with_interval(cells[0], 'effect', 4)}, from {number(self.baseline, 3)}."
        )
        rows = [
            (
                c["target"],
                with_interval(c, "effect", 4),
                number(c["attribution"], 4),
                c["attribution_rank"],
            )
            for c in cells
        ]
        title = f"The top {len(cells)} of {len(run)} ablations, out of {len(self.cells)} targets"
        check = (
            f"Gradient attribution against the real effects: rank correlation "
            f"{number(self.attribution_agreement)}. Intervals are for one target at a time, so the "
            "largest of many effects tends to be overstated."
        )
        header = ("target", "effect [95%]", "attribution", "its rank")
        return [
            Block("lead", lead),
            table(title, header, rows),
            Block("note", check),
            *provenance(self.run),
        ]

    def figures(self) -> Figures:
        def draw() -> "Figure":
            figure, (left, right) = panels(2, width=4.4)
            run, readout = self._labelled, self.run.settings["readout"]
            bars(left, run["target"].head(SHOWN), run.head(SHOWN), "effect")
            left.set(xlabel=f"change in {readout}")
            right.scatter(run["attribution"], run["effect"].abs(), 10)
            right.set(xlabel="gradient attribution", ylabel="size of the real effect")
            return figure

        return {"ablation": draw}
