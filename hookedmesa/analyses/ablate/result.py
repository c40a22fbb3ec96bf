"""Ablations, ranked by effect, in sentences, tables and a picture."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from hookedmesa.analyses.several import by_name, by_policy
from hookedmesa.envs.recorded import NAME as RECORDING
from hookedmesa.policy.sites import OBSERVATION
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
    as_detail,
    decimals_for,
    effect_with_interval,
    meanings,
    number,
    table,
    with_interval,
)
from hookedmesa.reports.notes import provenance
from hookedmesa.reports.result import Result
from hookedmesa.reports.run import Run
from hookedmesa.reports.viewer.scenes import Screening
from hookedmesa.stats.bootstrap import allowing_undefined

if TYPE_CHECKING:
    from matplotlib.figure import Figure

SHOWN, LISTED = 8, 15
DEEDS = {"zero": "Zeroing {}", "mean": "Holding {} at its mean", "resample": "Scrambling {}"}


def is_clear(row: Any) -> bool:
    return not row["effect_low"] <= 0 <= row["effect_high"]


def _chance_range(row: Any) -> str:
    ends = row["control_lowest"], row["control_highest"]
    return " to ".join(number(end, decimals_for(*ends)) for end in ends)


def _sentence(run: pd.DataFrame, settings: Mapping[str, object], baseline: float) -> str:
    first, *others = run.to_dict("records")
    place = f" of {first['layer']}" * (not first["layer"].startswith("input"))
    deed = DEEDS[str(settings["method"])].format(first["target"] + place)
    change = f"by {effect_with_interval(first)}, from {number(baseline, 3)}"
    most = f": the largest effect of {len(run)}" * bool(others)
    said = f"{deed} changes {settings['readout']} {change}{most}."
    said += " That cannot be told from no effect." * (not is_clear(first))
    if first.get("controls", 0) > 0:
        counts = f" Of {first['controls']:.0f} random controls of the same size"
        said += f"{counts}, {first['controls_as_large']:.0f} did as much." * is_clear(first)
        kind = "sets" if first["target"].startswith(("unit", "channel")) else "directions"
        said += f" Random {kind} give {_chance_range(first)}."
    clear = next(filter(is_clear, [first, *others]), first)
    if clear is not first:
        said += (
            f" The largest clear effect is {effect_with_interval(clear)}, for {clear['target']}."
        )
    return said


def _evidence(runs: Mapping[str, pd.DataFrame], readout: str) -> list[Block]:
    """One table for any number of policies, by their names."""
    each, rows = max(SHOWN // len(runs), 1), []
    has_controls = any("controls" in run for run in runs.values())
    for name, run in runs.items():
        for row in run.head(each).to_dict("records"):
            is_controlled = row.get("controls", 0) > 0
            chance = (
                f"{row['controls_as_large']:.0f} of {row['controls']:.0f}" if is_controlled else "-"
            )
            cells = row["target"], effect_with_interval(row)
            rows.append((*[name] * (len(runs) > 1), *cells, *[chance] * has_controls))
    header = [*["policy"] * (len(runs) > 1), "ablated", f"change in {readout} [95%]"]
    header += ["controls as large"] * has_controls
    terms = {"controls": "random ones of the same size, ablated in the same way"}
    blocks = [table("", header, rows, (terms if has_controls else {}) | meanings(readout))]
    caution = "Each interval is for one ablation, so the largest of many tends to be overstated."
    return blocks + [Block("note", caution)] * any(len(run) > 1 for run in runs.values())


def _full_tables(run: pd.DataFrame, targets: int, agreement: float) -> list[Block]:
    cells = run.head(LISTED).to_dict("records")
    rows = [
        (
            c["target"],
            effect_with_interval(c),
            number(c["attribution"], 4),
            c["attribution_rank"],
        )
        for c in cells
    ]
    title = f"The top {len(cells)} of {len(run)} ablations, out of {targets} targets"
    terms = {"attribution": "a quick guess from gradients, which chooses the targets to run"}
    blocks = [table(title, ("target", "effect [95%]", "attribution", "its rank"), rows, terms)]
    controls = [
        (
            c["target"],
            _chance_range(c),
            f"{c['controls_as_large']:.0f} of {c['controls']:.0f}",
            with_interval(c, "excess", 3),
        )
        for c in cells
        if c.get("controls", 0) > 0
    ]
    if controls:
        header = ("target", "their effects", "as large", "effect less their mean [95%]")
        blocks.append(table("Random sets or subspaces of the same size", header, controls))
    check = f"Gradient attribution against the real effects: rank correlation {number(agreement)}."
    return blocks + [Block("text", check)] * (len(run) > 1)


def _draw(run: pd.DataFrame, title: str, readout: str, baseline: float) -> "Figure":
    shown, has_scatter = run.head(LISTED), len(run) > 2
    heights = [0.9 + 0.26 * len(shown), *[2.4] * has_scatter]
    figure = sheet(sum(heights) + 1)
    figure.suptitle(title)
    effects, *rest = figure.subplots(len(heights), squeeze=False, height_ratios=heights)[:, 0]
    bars(effects, shown["target"], shown, "effect")
    effects.axvline(0, color=GREY, linewidth=0.6)
    if "controls" in run:
        ends, places = (shown["control_lowest"], shown["control_highest"]), np.arange(len(shown))
        effects.hlines(places + 0.25, *ends, ORANGE, linewidth=4, label="range of random controls")
        legend_below(figure)
    effects.set(xlabel=f"change in {readout}, from {number(baseline, 3)}")
    span_at_least(effects, "x", baseline)
    for axes in rest:
        axes.scatter(run["attribution"], run["effect"].abs(), 12)
        axes.set(xlabel="guess from gradients (attribution)", ylabel="size of the real effect")
        axes.set_ylim(0, max(axes.get_ylim()[1], abs(baseline) / 20))
    return figure


MOST_TOLD = 3


@dataclass(frozen=True, repr=False)
class AblationResult(Result):
    """Rows are ranked by the size of `effect`. A row without one was not among the `top` run."""

    kind = "ablate"
    run: Run
    cells: pd.DataFrame
    baseline: float
    replays: Sequence[Screening] = ()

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

    @property
    def sentence(self) -> str:
        return _sentence(self._labelled, self.run.settings, self.baseline)

    def full_tables(self) -> list[Block]:
        return _full_tables(self._labelled, len(self.cells), self.attribution_agreement)

    def describe(self) -> list[Block]:
        evidence = _evidence({"": self._labelled}, str(self.run.settings["readout"]))
        rest = as_detail(self.full_tables())
        return [Block("lead", self.sentence), *evidence, *provenance(self.run), *rest]

    def suggestions(self, folder: Path | None = None) -> list[Suggestion]:
        settings: Any = self.run.settings
        run = self.cells.dropna(subset="effect")
        clear = next(filter(is_clear, run.to_dict("records")), None)
        one = clear and re.fullmatch(r"(unit|channel) (\d+)", clear["target"])
        if not (clear and one) or settings["env"]["name"] == RECORDING:
            return []
        method, layer = settings["method"], clear["layer"]
        if one[1] == "channel" and layer == OBSERVATION and self.run.policies[0].hidden_layers:
            purpose = f"To find the units that carry {one[0]}"
            return [Suggestion(purpose, "trace", options=("--corrupt", one[2], "--with", method))]
        fresh = str(settings["seed_start"] + settings["seeds"])
        options = ("--layer", layer, "--units", one[2], "--method", method, "--seed-start", fresh)
        purpose = f"To test {one[0]} on fresh seeds, against random units"
        return [Suggestion(purpose, "ablate", options=options)] * (len(run) > 1)

    def draw(self, name: str) -> "Figure":
        settings = self.run.settings
        title = f"{name}: {settings['method']} ablation at {settings['layer']}"
        return _draw(self._labelled, title, str(settings["readout"]), self.baseline)

    def screenings(self) -> Sequence[Screening]:
        return self.replays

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
            clear = sum(is_clear(own.cells.iloc[0]) for own in self.each)
            lead = (
                f"In {clear} of {len(named)} policies, the top ablation clearly changes {readout}."
            )
        evidence = _evidence({name: own._labelled for name, own in named.items()}, readout)
        note = "Units are numbered as each policy has them, and are not matched between policies."
        has_units = not self.cells["layer"].str.startswith("input").all()
        rest = [
            block
            for name, own in named.items()
            for block in (Block("heading", name), Block("text", own.sentence), *own.full_tables())
        ]
        notes = [*[Block("note", note)] * has_units, *provenance(self.run)]
        return [Block("lead", lead), *evidence, *notes, *as_detail(rest)]

    def suggestions(self, folder: Path | None = None) -> list[Suggestion]:
        each = (own.suggestions() for own in self.each)
        return [
            found._replace(purpose=f"{found.purpose}, in {name}", policies=(place,))
            for place, (name, own) in enumerate(zip(self._named, each, strict=True))
            for found in own
        ][:1]

    def screenings(self) -> Sequence[Screening]:
        return [each for own in self.each for each in own.replays]

    def figures(self) -> Figures:
        named = enumerate(self._named.items(), 1)
        return {f"ablation-{n}": partial(own.draw, name) for n, (name, own) in named}
