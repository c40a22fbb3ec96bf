"""Ablations in sentences, tables and a picture. `run` holds the targets that were run, in order."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from hookedmesa.reports.canvas import GREY, ORANGE, bars, legend_below, sheet, span_at_least
from hookedmesa.reports.document import (
    Block,
    decimals_for,
    effect_with_interval,
    meanings,
    number,
    table,
    with_interval,
)

if TYPE_CHECKING:
    from matplotlib.figure import Figure

SHOWN, LISTED = 8, 15
DEEDS = {"zero": "Zeroing {}", "mean": "Holding {} at its mean", "resample": "Scrambling {}"}


def is_clear(row: Any) -> bool:
    return not row["effect_low"] <= 0 <= row["effect_high"]


def _chance_range(row: Any) -> str:
    ends = row["control_lowest"], row["control_highest"]
    return " to ".join(number(end, decimals_for(*ends)) for end in ends)


def sentence(run: pd.DataFrame, settings: Mapping[str, object], baseline: float) -> str:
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


def evidence(runs: Mapping[str, pd.DataFrame], readout: str) -> list[Block]:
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


def full_tables(run: pd.DataFrame, targets: int, agreement: float) -> list[Block]:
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


def draw(run: pd.DataFrame, title: str, readout: str, baseline: float) -> "Figure":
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
