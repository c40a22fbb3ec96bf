"""Ablations, ranked by effect, in sentences, tables and a picture."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from hookedmesa.analyses.effects import effect_text, excludes_zero, failure_text
from hookedmesa.analyses.several import by_name, by_policy
from hookedmesa.envs.recorded import NAME as RECORDING
from hookedmesa.reports.canvas import (
    GREY,
    ORANGE,
    Figures,
    bars,
    legend_below,
    sheet,
    span_at_least,
)
from hookedmesa.reports.document import (
    Block,
    Suggestion,
    amounts,
    as_detail,
    meanings,
    number,
    table,
    with_interval,
)
from hookedmesa.reports.notes import provenance
from hookedmesa.reports.result import Result
from hookedmesa.reports.run import Run
from hookedmesa.reports.viewer.scenes import Replayable
from hookedmesa.stats.bootstrap import allowing_undefined

if TYPE_CHECKING:
    from matplotlib.figure import Figure

SHOWN, LISTED, MOST_TOLD = 8, 15, 3
DEEDS = {"zero": "Zeroing {}", "mean": "Holding {} at its mean", "resample": "Scrambling {}"}


def _has_controls(row: Any) -> bool:
    return bool(row.get("controls", 0) > 0)


def _chance_range(row: Any) -> str:
    return " to ".join(amounts(row["control_lowest"], row["control_highest"]))


def _as_large(row: Any) -> str:
    return f"{row['controls_as_large']:.0f} of {row['controls']:.0f}" if _has_controls(row) else "-"


def _evidence(runs: Mapping[str, pd.DataFrame], readout: str) -> list[Block]:
    """One table for any number of policies, by their names."""
    each, total = max(SHOWN // len(runs), 1), sum(map(len, runs.values()))
    rows = [
        (name, row["target"], effect_text(row), _as_large(row))
        for name, run in runs.items()
        for row in run.head(each).to_dict("records")
    ]
    header = ("policy", "ablated", f"change in {readout} [95%]", "controls as large")
    has_controls = any("controls" in run for run in runs.values())
    kept = slice(0 if len(runs) > 1 else 1, 4 if has_controls else 3)
    terms = {"controls": "random ones of the same size, ablated in the same way"}
    terms = (terms if has_controls else {}) | meanings(readout)
    title = f"The largest {len(rows)} of {total:,}" if total > len(rows) else ""
    blocks = [table(title, header[kept], [row[kept] for row in rows], terms)]
    caution = "Each interval is for one ablation, so the largest of many tends to be overstated."
    return [*blocks, Block("note", caution)] if total > len(runs) else blocks


@dataclass(frozen=True, repr=False)
class AblationResult(Result):
    """Rows are ranked by the size of `effect`. A row without one was not among the `top` run, or
    has `failed` in nearly all its episodes."""

    kind = "ablate"
    run: Run
    cells: pd.DataFrame
    baseline: float
    replays: Sequence[Replayable] = ()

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
        run = self.cells.dropna(subset="failed")
        if "name" not in run:
            return run
        return run.assign(
            target=run["target"] + (" (" + run["name"].astype("string") + ")").fillna("")
        )

    def tables(self) -> dict[str, pd.DataFrame]:
        return {"ablation.csv": self.cells}

    def findings(self) -> dict[str, object]:
        return {"baseline": self.baseline, "attribution_agreement": self.attribution_agreement}

    @property
    def sentence(self) -> str:
        settings: Any = self.run.settings

        def deed(row: Any) -> str:
            place = "" if row["layer"].startswith("input") else f" of {row['layer']}"
            return DEEDS[settings["method"]].format(row["target"] + place)

        targets, rows, said = len(self.cells), self._labelled.to_dict("records"), []
        first, failing = (
            rows[0],
            sorted((r for r in rows if r["failed"]), key=lambda r: -r["failed"]),
        )
        if failing:
            said.append(
                failure_text(deed(failing[0]), failing[0], settings["seeds"], len(failing) - 1)
            )
        if not np.isnan(first["effect"]):
            change = f"by {with_interval(first, 'effect', 3)}, from {amounts(self.baseline)[0]}"
            most = f": the largest effect of {len(rows):,}" if len(rows) > 1 else ""
            said.append(f"{deed(first)} changes {settings['readout']} {change}{most}.")
            if most and excludes_zero(first) and not first["is_clear"]:
                said.append("Among so many, that could be chance.")
            elif not first["is_clear"]:
                said.append("That cannot be told from no effect.")
        if _has_controls(first):
            if first["is_clear"]:
                counts = f"Of {first['controls']:.0f} random controls of the same size"
                said.append(f"{counts}, {first['controls_as_large']:.0f} did as much.")
            kind = "sets" if first["target"].startswith(("unit", "channel")) else "directions"
            said.append(f"Random {kind} give {_chance_range(first)}.")
        if (clear := next((row for row in rows if row["is_clear"]), first)) is not first:
            effect = with_interval(clear, "effect", 3)
            said.append(f"The largest clear effect is {effect}, for {clear['target']}.")
        if targets > len(rows):
            said.append(
                f"The other {targets - len(rows):,} of {targets:,} were not run: they move the "
                "action less on sampled states, and may still matter."
            )
        return " ".join(said)

    def full_tables(self) -> list[Block]:
        run, agreement = self._labelled, self.attribution_agreement
        cells = run.head(LISTED).to_dict("records")
        rows = [
            (c["target"], effect_text(c), f"{c['attribution']:.3g}", c["attribution_rank"])
            for c in cells
        ]
        title = f"The top {len(cells)} of {len(run)} ablations, out of {len(self.cells)} targets"
        terms = {"attribution": "how far the ablation moves the action, on sampled states"}
        blocks = [table(title, ("target", "effect [95%]", "attribution", "its rank"), rows, terms)]
        controls = [
            (c["target"], _chance_range(c), _as_large(c), with_interval(c, "excess", 3))
            for c in filter(_has_controls, cells)
        ]
        if controls:
            header = ("target", "their effects", "as large", "effect less their mean [95%]")
            blocks.append(table("Random sets or subspaces of the same size", header, controls))
        if not np.isnan(agreement):
            check = f"Attribution against the real effects: rank correlation {number(agreement)}."
            blocks.append(Block("text", check))
        return blocks

    def describe(self) -> list[Block]:
        evidence = _evidence({"": self._labelled}, str(self.run.settings["readout"]))
        rest = as_detail(self.full_tables())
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
        run, settings, baseline = self._labelled, self.run.settings, self.baseline
        shown, has_scatter = run.head(LISTED), len(run) > 2
        heights = [0.9 + 0.26 * len(shown), 2.4][: 2 if has_scatter else 1]
        figure = sheet(sum(heights) + 1)
        figure.suptitle(f"{name}: {settings['method']} ablation at {settings['layer']}")
        effects, *rest = figure.subplots(len(heights), squeeze=False, height_ratios=heights)[:, 0]
        bars(effects, shown["target"], shown, "effect")
        effects.axvline(0, color=GREY, linewidth=0.6)
        if "controls" in run:
            ends, places = (
                (shown["control_lowest"], shown["control_highest"]),
                np.arange(len(shown)),
            )
            effects.hlines(
                places + 0.25, *ends, ORANGE, linewidth=4, label="range of random controls"
            )
            legend_below(figure)
        effects.set(xlabel=f"change in {settings['readout']}, from {amounts(baseline)[0]}")
        span_at_least(effects, "x", baseline)
        for axes in rest:
            axes.scatter(run["attribution"], run["effect"].abs(), 12)
            axes.set(xlabel="change in the action (attribution)", ylabel="size of the real effect")
            axes.set_ylim(0, max(axes.get_ylim()[1], abs(baseline) / 20))
        return figure

    MOST_TOLD = 3

    def figures(self) -> Figures:
        return {"ablation": partial(self.draw, self.run.policies[0].name)}


@dataclass(frozen=True, repr=False)
class Ablations(Result):
    """The same ablations in several policies. `each` holds their own results, in order."""

    kind = "ablate"
    run: Run
    each: tuple[AblationResult, ...]

    @property
    def _named(self) -> dict[str, AblationResult]:
        return by_name(self.each)

    @property
    def cells(self) -> pd.DataFrame:
        return by_policy({name: own.cells for name, own in self._named.items()})

    def tables(self) -> dict[str, pd.DataFrame]:
        return {"ablation.csv": self.cells}

    def findings(self) -> dict[str, object]:
        return {"each": [{"policy": name} | own.findings() for name, own in self._named.items()]}

    def describe(self) -> list[Block]:
        named, readout = self._named, str(self.each[0].run.settings["readout"])
        lead = " ".join(f"{name}: {own.sentence}" for name, own in named.items())
        if len(named) > MOST_TOLD:
            ran = [own._labelled for own in self.each]
            clear, failing = (sum(run[c].any() for run in ran) for c in ("is_clear", "failed"))
            lead = f"In {clear} of {len(named)} policies, an ablation clearly changes {readout}."
            if failing:
                lead += f" In {failing}, one makes episodes fail or reach NaN."
            if unrun := len(self.cells) - sum(map(len, ran)):
                lead += f" {unrun:,} of the {len(self.cells):,} targets were not run."
        evidence = _evidence({name: own._labelled for name, own in named.items()}, readout)
        note = "Units are numbered as each policy has them, and are not matched between policies."
        has_units = not self.cells["layer"].str.startswith("input").all()
        rest = [
            block
            for name, own in named.items()
            for block in (Block("heading", name), Block("text", own.sentence), *own.full_tables())
        ]
        notes = [Block("note", note)] if has_units else []
        return [Block("lead", lead), *evidence, *notes, *provenance(self.run), *as_detail(rest)]

    def suggestions(self, folder: Path | None = None) -> list[Suggestion]:
        each = (own.suggestions() for own in self.each)
        return [
            found._replace(purpose=f"{found.purpose}, in {name}", policies=(place,))
            for place, (name, own) in enumerate(zip(self._named, each, strict=True))
            for found in own
        ][:1]

    @property
    def replays(self) -> Sequence[Replayable]:
        return [each for own in self.each for each in own.replays]

    def figures(self) -> Figures:
        named = enumerate(self._named.items(), 1)
        return {f"ablation-{n}": partial(own.draw, name) for n, (name, own) in named}
