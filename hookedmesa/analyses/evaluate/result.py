"""A policy's readouts."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import pandas as pd

from hookedmesa.envs.record import Readouts
from hookedmesa.reports.canvas import BLUE, Figures, panels
from hookedmesa.reports.document import Block, number, table, with_interval
from hookedmesa.reports.notes import provenance
from hookedmesa.reports.result import Result
from hookedmesa.reports.run import Run
from hookedmesa.stats.bootstrap import mean_with_interval

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, repr=False)
class Evaluation(Result):
    """One policy's episodes. `readouts` has, by name, a value for each of `seeds`."""

    kind = "eval"
    run: Run
    env_name: str
    seeds: list[int]
    readouts: Readouts

    @property
    def means(self) -> pd.DataFrame:
        """A row for each readout, with its 95% interval."""
        rows = [(name, *mean_with_interval(values)) for name, values in self.readouts.items()]
        return pd.DataFrame(rows, columns=["readout", "mean", "mean_low", "mean_high"])

    def tables(self) -> dict[str, pd.DataFrame]:
        episodes = pd.DataFrame({"seed": self.seeds} | self.readouts)
        return {"episodes.csv": episodes, "means.csv": self.means}

    def findings(self) -> dict[str, object]:
        return {"seeds": self.seeds, "readouts": self.readouts, "means": self.means}

    def describe(self) -> list[Block]:
        name, env = self.run.policies[0].name, self.env_name
        rows = [
            (
                row["readout"],
                with_interval(row, "mean", 3),
                number(values.min(), 3),
                number(values.max(), 3),
            )
            for row, values in zip(
                self.means.to_dict("records"), self.readouts.values(), strict=True
            )
        ]
        lead = Block("lead", f"{name} on {env}, seeds {self.seeds[0]} to {self.seeds[-1]}")
        return [
            lead,
            table("", ("readout", "mean [95%]", "lowest", "highest"), rows),
            *provenance(self.run),
        ]

    def figures(self) -> Figures:
        def draw() -> "Figure":
            shown = list(self.readouts.items())[:4]
            figure, all_axes = panels(len(shown), width=2.6, height=2.6)
            for axes, (name, values) in zip(all_axes, shown, strict=True):
                axes.hist(values.round(9), bins=16, color=BLUE)
                axes.set(xlabel=name, ylabel="episodes")
            return figure

        return {"readouts": draw}
