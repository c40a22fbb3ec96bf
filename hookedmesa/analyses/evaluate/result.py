"""The readouts of one policy, and of several on the same seeds."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import combinations
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from hookedmesa.analyses.several import by_name, by_policy
from hookedmesa.envs.record import Readouts
from hookedmesa.envs.recorded import NAME as RECORDING
from hookedmesa.errors import option
from hookedmesa.reports.canvas import BLUE, Figures, bars, panels, span_at_least
from hookedmesa.reports.document import (
    Block,
    Suggestion,
    amounts,
    as_detail,
    listing,
    meanings,
    table,
    with_interval,
)
from hookedmesa.reports.notes import provenance
from hookedmesa.reports.result import Result
from hookedmesa.reports.run import Run
from hookedmesa.reports.viewer.scenes import Replayable
from hookedmesa.stats.bootstrap import mean_with_interval
from hookedmesa.stats.ratios import ALPHA, Estimate, mean_estimate

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MOST_FOR_ALL_PAIRS, MOST_RANKED = 4, 16


@dataclass(frozen=True, repr=False)
class Evaluation(Result):
    """One policy's episodes. `readouts` has, by name, a value for each of `seeds`."""

    kind = "eval"
    run: Run
    env_name: str
    seeds: list[int]
    readouts: Readouts
    judged_on: str = field(default="return", kw_only=True)
    direction: int | None = field(default=1, kw_only=True)
    replays: Sequence[Replayable] = field(default=(), kw_only=True)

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
        rows = [
            (row["readout"], with_interval(row, "mean", 3), *amounts(values.min(), values.max()))
            for row, values in zip(
                self.means.to_dict("records"), self.readouts.values(), strict=True
            )
        ]
        mean = with_interval(self.means.set_index("readout").loc[self.judged_on], "mean", 3)
        lead = f"{self._name} has a mean {self.judged_on} of {mean} {self.scope}."
        header = ("readout", "mean [95%]", "lowest", "highest")
        means = table("", header, rows, meanings(*self.readouts))
        return [Block("lead", lead), means, *provenance(self.run)]

    @property
    def _name(self) -> str:
        """Agents from a zoo are often saved under their environment's name."""
        own, env = (re.sub(r"-v\d+$", "", name) for name in (self.run.names[0], self.env_name))
        return "The policy" if own == env else self.run.names[0]

    @property
    def scope(self) -> str:
        first, last, count = self.seeds[0], self.seeds[-1], len(self.seeds)
        seeds = f"{count:,} episodes" if count > 1 else f"seed {first}"
        if count > 1 and self.seeds == list(range(first, first + count)):
            seeds += f" (seeds {first} to {last})"
        return f"on {self.env_name}, over {seeds}"

    @property
    def can_be_analysed(self) -> bool:
        return len(self.seeds) > 1 and self.run.policies[0].fingerprint is not None

    def suggestions(self, folder: Path | None = None) -> list[Suggestion]:
        inputs = Suggestion("To see which inputs it relies on", "ablate", options=("--channels",))
        return [inputs] if self.can_be_analysed else []

    def figures(self) -> Figures:
        def draw() -> "Figure":
            shown = list(dict.fromkeys([self.judged_on, *self.readouts]))[:4]
            title = f"{self._name} {self.scope}"
            figure, all_axes = panels(len(shown), width=3.2, height=2.6, title=title)
            for axes, name in zip(all_axes, shown, strict=True):
                values = self.readouts[name][np.isfinite(self.readouts[name])]
                axes.plot(values, np.zeros_like(values), "|", color="black")
                span_at_least(axes, "x", float(np.abs(values).max(initial=0)))
                axes.hist(values, bins=17, range=axes.get_xlim(), color=BLUE)
                axes.yaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
                axes.set(xlabel=name, ylabel="episodes")
            return figure

        return {"readouts": draw}


@dataclass(frozen=True, repr=False)
class Evaluations(Result):
    """`each` holds the policies' own results, in the order that they were given."""

    kind = "eval"
    run: Run
    each: tuple[Evaluation, ...]
    replays: Sequence[Replayable] = ()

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
        """From the best down, or else the highest, with each one's distance from the first."""
        readout, sign = self.each[0].judged_on, -(self.each[0].direction or 1)
        named = list(enumerate(self._named.items()))
        named.sort(key=lambda each: sign * each[1][1].readouts[readout].mean())
        best = named[0][1][1].readouts[readout]
        return [
            {"place": place, "policy": name}
            | Estimate(*mean_with_interval(own.readouts[readout])).columns("mean")
            | Estimate(*mean_with_interval(own.readouts[readout] - best)).columns("behind")
            for place, (name, own) in named
        ]

    def _trails(self, row: Any) -> bool:
        """Whether it is measurably behind the first, which was picked from all of them."""
        first = self._ranking[0]
        top, own = (self.each[r["place"]].readouts[self.each[0].judged_on] for r in (first, row))
        is_rounding = math.isclose(first["mean"], row["mean"], rel_tol=1e-6)
        low, high = row["behind_low"], row["behind_high"]
        if len(self.each) > 2 and low * high > 0:
            _, low, high = mean_estimate(own - top, ALPHA / math.comb(len(self.each), 2))
        return bool(low * high > 0) and not is_rounding

    def _sentence(self) -> str:
        one, (first, *others) = self.each[0], self._ranking
        readout, name, last = one.judged_on, first["policy"], others[-1]
        if one.env_name == RECORDING:
            least = min(self._ranking, key=lambda row: row["mean"])
            mean = with_interval(least, "mean", 3)
            return f"{least['policy']} has the least mean {readout}, {mean}, {one.scope}."
        behind = [row["policy"] for row in others if self._trails(row)]
        level = [row["policy"] for row in others if row["policy"] not in behind]
        top, bottom = amounts(first["mean"], last["mean"])
        verb = "beats" if one.direction else "is higher than"
        readout += " (less is better)" if one.direction == -1 else ""
        if len(others) > 1:
            claims = [f"{verb} {listing(behind)}"] if behind else []
            if level:
                claims.append(f"does not measurably differ from {listing(level)}")
            return (
                f"Of {len(self.each)} policies, {name} has the "
                f"{'lowest' if one.direction == -1 else 'highest'} mean {readout}, {top}, "
                f"{one.scope}. Allowing for their number, it {', and '.join(claims)}."
            )
        if behind:
            return (
                f"{name} {verb} {last['policy']} on {readout}, {top} against {bottom}, {one.scope}."
            )
        return (
            f"{name} and {last['policy']} do not measurably differ on {readout}, {top} and "
            f"{bottom}, {one.scope}."
        )

    def _answer(self) -> list[Block]:
        one, shown = self.each[0], self._ranking[:MOST_RANKED]
        readout = one.judged_on
        rows = [
            (
                row["policy"],
                with_interval(row, "mean", 3),
                with_interval(row, "behind", 3) if n else "",
            )
            for n, row in enumerate(shown)
        ]
        top = "best" if one.direction else "highest"
        header = ("policy", f"mean {readout} [95%]", f"less the {top}, seed by seed")
        title = f"The first {len(shown)} of {len(self.each)}" if len(self.each) > len(shown) else ""
        blocks = [Block("lead", self._sentence()), table(title, header, rows, meanings(readout))]
        if one.direction is None:
            unknown = f"Which way {readout} is better is not known: say so with {option('better')}."
            blocks.append(Block("note", unknown))
        return blocks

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
