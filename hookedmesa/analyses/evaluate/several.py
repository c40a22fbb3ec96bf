"""Several policies on the same seeds."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from hookedmesa.analyses.evaluate.result import Evaluation
from hookedmesa.analyses.several import by_name, by_policy
from hookedmesa.envs.recorded import NAME as RECORDING
from hookedmesa.reports.canvas import Figures, bars, panels
from hookedmesa.reports.document import (
    Block,
    Suggestion,
    amounts,
    as_detail,
    meanings,
    table,
    with_interval,
)
from hookedmesa.reports.notes import provenance
from hookedmesa.reports.result import Result
from hookedmesa.reports.run import Run
from hookedmesa.reports.viewer.scenes import Screening
from hookedmesa.stats.bootstrap import mean_with_interval
from hookedmesa.stats.ratios import Estimate

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MOST_FOR_ALL_PAIRS, MOST_RANKED = 4, 16


@dataclass(frozen=True, repr=False)
class Evaluations(Result):
    """`each` holds the policies' own results, in the order that they were given."""

    kind = "eval"
    run: Run
    each: tuple[Evaluation, ...]
    replays: Sequence[Screening] = ()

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

    @cached_property
    def _ranking(self) -> list[Any]:
        """From the best down, with how far each is from the best on the same seeds."""
        readout, sign = self.each[0].judged_on, 1 if self.each[0].lower_is_better else -1
        named = list(enumerate(self._named.items()))
        named.sort(key=lambda each: sign * each[1][1].readouts[readout].mean())
        best = named[0][1][1].readouts[readout]
        return [
            {"place": place, "policy": name}
            | Estimate(*mean_with_interval(own.readouts[readout])).columns("mean")
            | Estimate(*mean_with_interval(own.readouts[readout] - best)).columns("behind")
            for place, (name, own) in named
        ]

    def _sentence(self) -> str:
        first, (best, second, *others) = self.each[0], self._ranking
        readout, last = first.judged_on, self._ranking[-1]
        if first.env_name == RECORDING:
            least = f"{last['policy']} has the least {readout}"
            return (
                f"{least} with the first policy, {with_interval(last, 'mean', 3)}, {first.scope}."
            )
        names, means = (best["policy"], second["policy"]), amounts(best["mean"], second["mean"])
        said = f"{' and '.join(names)} do not measurably differ on {readout}, {' and '.join(means)}"
        is_rounding = math.isclose(best["mean"], second["mean"], rel_tol=1e-6)
        if second["behind_low"] * second["behind_high"] > 0 and not is_rounding:
            said = f"{' beats '.join(names)} on {readout}, {' against '.join(means)}"
        return f"{said}, {first.scope}." + f" They are the best of {len(self.each)}." * bool(others)

    def _answer(self) -> list[Block]:
        readout, best = self.each[0].judged_on, self._ranking[0]
        rows = [
            (
                row["policy"],
                with_interval(row, "mean", 3),
                with_interval(row, "behind", 3) * (row is not best),
            )
            for row in self._ranking[:MOST_RANKED]
        ]
        header = ("policy", f"mean {readout} [95%]", "less the best, seed by seed")
        return [Block("lead", self._sentence()), table("", header, rows, meanings(readout))]

    def suggestions(self, folder: Path | None = None) -> list[Suggestion]:
        rows = [row for row in self._ranking if self.each[row["place"]].can_be_analysed]
        if len(rows) < 2:
            return []
        purpose = f"To find where {rows[-1]['policy']} differs from {rows[0]['policy']}"
        return [Suggestion(purpose, "diff", (rows[0]["place"], rows[-1]["place"]))]

    def describe(self) -> list[Block]:
        return [*self._answer(), *provenance(self.run), *as_detail(self._every_readout())]

    def _every_readout(self) -> list[Block]:
        names, shown = list(self._named), self.differences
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
        header = ("readout", "policy", "less", "difference [95%]")
        return [
            table("", ("readout", "policy", "mean [95%]"), means),
            table("Differences on the same seeds", header, differences),
            Block("note", "Each interval is for one comparison, and covers only these policies."),
        ]

    def screenings(self) -> Sequence[Screening]:
        return self.replays

    def figures(self) -> Figures:
        def draw() -> "Figure":
            first, means = self.each[0], self.means
            shown = list(dict.fromkeys([first.judged_on, *means["readout"]]))[:3]
            height = 0.75 + 0.28 * len(self.each)
            figure, all_axes = panels(len(shown), height=height, title=f"Means {first.scope}")
            for axes, name in zip(all_axes, shown, strict=True):
                rows = means[means["readout"] == name]
                bars(axes, rows["policy"], rows, "mean")
                axes.set(xlabel=name)
            return figure

        return {"readouts": draw}
