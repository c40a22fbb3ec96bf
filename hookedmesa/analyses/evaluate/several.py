"""Several policies on the same seeds."""

from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from typing import TYPE_CHECKING

import pandas as pd

from hookedmesa.analyses.evaluate.result import Evaluation
from hookedmesa.analyses.several import by_name, by_policy
from hookedmesa.reports.canvas import Figures, bars, panels
from hookedmesa.reports.document import Block, table, with_interval
from hookedmesa.reports.notes import provenance
from hookedmesa.reports.result import Result
from hookedmesa.reports.run import Run
from hookedmesa.stats.bootstrap import mean_with_interval

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MOST_FOR_ALL_PAIRS = 4


@dataclass(frozen=True, repr=False)
class Evaluations(Result):
    """`each` holds the policies' own results, in the order that they were given."""

    kind = "eval"
    run: Run
    each: tuple[Evaluation, ...]

    @property
    def _named(self) -> dict[str, Evaluation]:
        return by_name(self.each)

    def _stacked(self, file: str) -> pd.DataFrame:
        return by_policy({name: own.tables()[file] for name, own in self._named.items()})

    @property
    def means(self) -> pd.DataFrame:
        return self._stacked("means.csv")

    @cached_property
    def differences(self) -> pd.DataFrame:
        """For each two policies, the later one's readouts less the earlier one's, seed by seed."""
        rows = [
            (later, earlier, name, *mean_with_interval(b.readouts[name] - values))
            for (earlier, a), (later, b) in combinations(self._named.items(), 2)
            for name, values in a.readouts.items()
            if name in b.readouts
        ]
        columns = ["policy", "against", "readout", "difference", "difference_low"]
        return pd.DataFrame(rows, columns=[*columns, "difference_high"])

    def tables(self) -> dict[str, pd.DataFrame]:
        episodes = self._stacked("episodes.csv")
        return {
            "episodes.csv": episodes,
            "means.csv": self.means,
            "differences.csv": self.differences,
        }

    def findings(self) -> dict[str, object]:
        return {"seeds": self.each[0].seeds, "means": self.means, "differences": self.differences}

    def describe(self) -> list[Block]:
        first, names, shown = self.each[0], list(self._named), self.differences
        if len(names) > MOST_FOR_ALL_PAIRS:
            shown = shown[shown["against"] == names[0]]
        means = [
            (readout, row["policy"], with_interval(row, "mean", 3))
            for readout, rows in self.means.groupby("readout", sort=False)
            for row in rows.to_dict("records")
        ]
        differences = [
            (readout, row["policy"], row["against"], with_interval(row, "difference", 3))
            for readout, rows in shown.groupby("readout", sort=False)
            for row in rows.to_dict("records")
        ]
        seeds = f"seeds {first.seeds[0]} to {first.seeds[-1]}"
        header = ("readout", "policy", "less", "difference [95%]")
        return [
            Block("lead", f"{len(names)} policies on {first.env_name}, {seeds}"),
            table("", ("readout", "policy", "mean [95%]"), means),
            table("Differences on the same seeds", header, differences),
            Block("note", "Each interval is for one comparison, and covers only these policies."),
            *provenance(self.run),
        ]

    def figures(self) -> Figures:
        def draw() -> "Figure":
            shown = list(self.means.groupby("readout", sort=False))[:4]
            figure, all_axes = panels(len(shown), width=3.0, height=1.2 + 0.3 * len(self.each))
            for axes, (name, rows) in zip(all_axes, shown, strict=True):
                bars(
                    axes, rows["policy"] if axes is all_axes[0] else [""] * len(rows), rows, "mean"
                )
                axes.set(xlabel=name)
            return figure

        return {"readouts": draw}
