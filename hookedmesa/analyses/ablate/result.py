"""Ablations, ranked by effect, in sentences, tables and a picture."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from hookedmesa.analyses.common import by_name, by_policy, table_of
from hookedmesa.analyses.effects import change_text, effect_text, excludes_zero, failure_text
from hookedmesa.envs.recorded import NAME as RECORDING
from hookedmesa.reports.canvas import (
    GREY,
    ORANGE,
    Figures,
    bars,
    legend_below,
    panels,
    span_at_least,
)
from hookedmesa.reports.document import (
    Block,
    Suggestion,
    amounts,
    as_detail,
    meanings,
    number,
    percent,
    with_interval,
)
from hookedmesa.reports.notes import provenance
from hookedmesa.reports.result import Result
from hookedmesa.reports.run import Run
from hookedmesa.reports.viewer.scenes import Replayable
from hookedmesa.stats.bootstrap import allowing_undefined
from hookedmesa.stats.ratios import ALPHA

if TYPE_CHECKING:
    from matplotlib.figure import Figure

SHOWN, LISTED, MOST_TOLD = 8, 15, 3
DEEDS = {
    "zero": "Zeroing {}",
    "mean": "Holding {} at its mean",
    "mode": "Holding {} at its most common value",
    "resample": "Scrambling {}",
}


def _controls(row: Any) -> tuple[str, str]:
    """How many did as much, and the range of their effects. Blank if there were none."""
    if not row.get("controls", 0) > 0:
        return "", ""
    span = " to ".join(amounts(row["control_lowest"], row["control_highest"]))
    return f"{row['controls_as_large']:.0f} of {row['controls']:.0f}", span


def _against_controls(row: Any, among: int) -> str:
    """Of the largest effect `among` so many, which has a head start on any one control."""
    count, as_large = int(row["controls"]), int(row["controls_as_large"])
    said = f"Of {count} random controls of the same size, {as_large} did as much"
    if among > 1 and as_large <= ALPHA * count:
        chance = 1 - math.comb(count, as_large + 1) / math.comb(count + among, as_large + 1)
        if chance > ALPHA:
            said += f", but the largest of {among:,} random ones would do as well"
            said += f" {percent(chance)} of the time"
    return f"{said}."


def _evidence(runs: Mapping[str, pd.DataFrame], readout: object) -> list[Block]:
    """One table for any number of policies, by their names."""
    total = sum(map(len, runs.values()))
    rows = [
        {"policy": name, "ablated": row["target"], f"change in {readout} [95%]": effect_text(row)}
        | {"controls as large": _controls(row)[0]}
        for name, run in runs.items()
        for row in run.head(max(SHOWN // len(runs), 1)).to_dict("records")
    ]
    terms = meanings(readout)
    if any(row["controls as large"] for row in rows):
        terms = {"controls": "random ones of the same size, ablated in the same way"} | terms
    title = f"The largest {len(rows)} of {total:,}" if total > len(rows) else ""
    shown = table_of(title, rows, terms)
    caution = "Each interval is for one ablation, so the largest of many tends to be overstated."
    return [shown, Block("note", caution)] if total > len(runs) else [shown]


@dataclass(frozen=True, repr=False)
class AblationResult(Result):
    """Rows are ranked by the size of `effect`. A row without one was not among the `top` run, or
    has `failed` in nearly all its episodes."""

    kind = "ablate"
    run: Run
    cells: pd.DataFrame
    baseline: float
    replays: Sequence[Replayable] = ()
    pictures: Figures = field(default_factory=dict)

    @property
    def attribution_agreement(self) -> float:
        """Spearman's correlation between the quick ranking and the real one."""
        run = self.cells.dropna(subset="effect")
        with allowing_undefined():
            return float(run["attribution"].rank().corr(run["effect"].abs().rank(), min_periods=3))

    @property
    def _labelled(self) -> pd.DataFrame:
        """The targets that were run, with each channel's name after its number."""
        run = self.cells.dropna(subset="failed")
        names = (" (" + run["name"].astype("string") + ")").fillna("") if "name" in run else ""
        return run.assign(target=run["target"] + names)

    def tables(self) -> dict[str, pd.DataFrame]:
        return {"ablation.csv": self.cells}

    def findings(self) -> dict[str, object]:
        return {"baseline": self.baseline, "attribution_agreement": self.attribution_agreement}

    def _deed(self, row: Any) -> str:
        place = "" if re.match(r"(the )?channels? ", row["target"]) else f" of {row['layer']}"
        return DEEDS[row["method"]].format(row["target"] + place)

    @property
    def sentence(self) -> str:
        rows, said = self._labelled.to_dict("records"), []
        first, worst = rows[0], max(rows, key=lambda row: row["failed"])
        if worst["failed"]:
            seeds, others = self.run.settings["seeds"], sum(row["failed"] > 0 for row in rows) - 1
            said.append(failure_text(self._deed(worst), worst["failed"], seeds, others))
        if not np.isnan(first["effect"]):
            most = f": the largest effect of {len(rows):,}" if len(rows) > 1 else ""
            said.append(f"{self._deed(first)} {change_text(first, self.baseline)}{most}.")
            if excludes_zero(first) and not first["is_clear"]:
                doubt = "Among so many" if most else "With these seeds"
                said.append(f"{doubt}, that could be chance.")
            elif not first["is_clear"]:
                said.append("That cannot be told from no effect.")
        if span := _controls(first)[1]:
            if first["is_clear"]:
                said.append(_against_controls(first, len(rows)))
            is_set = re.match(r"(unit|channel|head|token)s? \d", first["target"])
            said.append(f"Random {'sets' if is_set else 'directions'} give {span}.")
        clear = next((row for row in rows if row["is_clear"]), first)
        if clear is not first:
            effect = with_interval(clear, "effect", 3)
            said.append(f"The largest clear effect is {effect}, for {clear['target']}.")
        if len(self.cells) > len(rows):
            said.append(
                f"The other {len(self.cells) - len(rows):,} of {len(self.cells):,} were not run: "
                "they move the action less on sampled states, and may still matter."
            )
        return " ".join(said)

    def full_table(self) -> Block:
        run, agreement = self._labelled, number(self.attribution_agreement)
        rows = [
            {"target": row["target"], "effect [95%]": effect_text(row)}
            | {"attribution": f"{row['attribution']:.3g}", "controls": _controls(row)[1]}
            for row in run.head(LISTED).to_dict("records")
        ]
        title = f"The top {len(rows)} of {len(run)} ablations, out of {len(self.cells)} targets"
        meaning = "how far the ablation moves the action, on sampled states"
        if agreement != "-":
            meaning += f"; its rank correlation with the effects' sizes is {agreement}"
        return table_of(title, rows, {"attribution": meaning})

    def describe(self) -> list[Block]:
        evidence = _evidence({"": self._labelled}, self.run.settings["readout"])
        rest = as_detail([self.full_table()])
        return [Block("lead", self.sentence), *evidence, *provenance(self.run), *rest]

    def suggestions(self, folder: Path | None = None) -> list[Suggestion]:
        settings: Any = self.run.settings
        run = self.cells.dropna(subset="effect")
        row = next(filter(excludes_zero, run.to_dict("records")), None)
        one = row and re.fullmatch(r"(unit|channel) (\d+|.+:\d+)", row["target"])
        if not (row and one) or settings["env"]["name"] == RECORDING:
            return []
        method = settings["method"]
        if one[1] == "channel" and self.run.policies[0].hidden_layers:
            purpose = f"To find the units that carry {one[0]}"
            return [Suggestion(purpose, "trace", options=("--corrupt", one[2], "--with", method))]
        if len(run) == 1 or not one[2].isdecimal():
            return []
        fresh = str(settings["seed_start"] + settings["seeds"])
        options = ("--layer", settings["layer"], "--units", one[2], "--method", method)
        purpose = f"To test {one[0]} on fresh seeds, against random {one[1]}s"
        return [Suggestion(purpose, "ablate", options=(*options, "--seed-start", fresh))]

    def draw(self, name: str) -> "Figure":
        shown, settings = self._labelled.head(LISTED), self.run.settings
        title = f"{name}: {settings['method']} ablation at {settings['layer']}"
        figure, [axes] = panels(height=1.6 + 0.26 * len(shown), title=title)
        bars(axes, shown["target"], shown, "effect")
        axes.axvline(0, color=GREY, linewidth=0.6)
        if "controls" in shown:
            spans = np.arange(len(shown)) + 0.25, shown["control_lowest"], shown["control_highest"]
            axes.hlines(*spans, ORANGE, linewidth=4, label="range of random controls")
            legend_below(figure)
        axes.set(xlabel=f"change in {settings['readout']}, from {amounts(self.baseline)[0]}")
        span_at_least(axes, "x", self.baseline)
        return figure

    def figures(self) -> Figures:
        return {"ablation": partial(self.draw, self.run.policies[0].name), **self.pictures}


@dataclass(frozen=True, repr=False)
class Ablations(Result):
    """The same ablations in several policies. `each` holds their own results, in order."""

    kind = "ablate"
    run: Run
    each: tuple[AblationResult, ...]

    @property
    def cells(self) -> pd.DataFrame:
        return by_policy({name: own.cells for name, own in by_name(self.each).items()})

    def tables(self) -> dict[str, pd.DataFrame]:
        return {"ablation.csv": self.cells}

    def findings(self) -> dict[str, object]:
        return {
            "each": [{"policy": name} | own.findings() for name, own in by_name(self.each).items()]
        }

    def describe(self) -> list[Block]:
        named, readout = by_name(self.each), self.each[0].run.settings["readout"]
        runs = {name: own._labelled for name, own in named.items()}
        lead = " ".join(f"{name}: {own.sentence}" for name, own in named.items())
        if len(named) > MOST_TOLD:
            clear, failing = (
                sum(r[c].any() for r in runs.values()) for c in ("is_clear", "failed")
            )
            lead = f"In {clear} of {len(named)} policies, an ablation clearly changes {readout}."
            if failing:
                lead += f" In {failing}, one makes episodes fail or reach NaN."
            if unrun := self.cells["failed"].isna().sum():
                lead += f" {unrun:,} of the {len(self.cells):,} targets were not run."
        blocks = [Block("lead", lead), *_evidence(runs, readout)]
        if not self.cells["layer"].str.startswith("input").all():
            note = "Each policy numbers its own units, which are not matched between policies."
            blocks.append(Block("note", note))
        blocks += provenance(self.run)
        for name, own in named.items():
            each = [Block("heading", name), Block("text", own.sentence), own.full_table()]
            blocks += as_detail(each)
        return blocks

    def suggestions(self, folder: Path | None = None) -> list[Suggestion]:
        return [
            found._replace(purpose=f"{found.purpose}, in {name}", policies=(place,))
            for place, (name, own) in enumerate(by_name(self.each).items())
            for found in own.suggestions()
        ][:1]

    @property
    def replays(self) -> Sequence[Replayable]:
        """Every policy's largest effect comes first."""
        ranks = zip_longest(*(own.replays for own in self.each))
        return [each for rank in ranks for each in rank if each]

    def figures(self) -> Figures:
        named = enumerate(by_name(self.each).items(), 1)
        return {f"ablation-{n}": partial(own.draw, name) for n, (name, own) in named}
