"""A sweep as the tables of the study's harness, under its names for files and columns."""

import math
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from hookedmesa.mesa.field.names import ALIGNMENT, BASIN_PREF
from hookedmesa.mesa.patching.registered import clears, is_destructive
from hookedmesa.stats.audited import COUNTING, HEAD, cell_status
from hookedmesa.stats.patching import (
    DIRECTIONS,
    RESCUE,
    Cell,
    Measurements,
    Rules,
    Summary,
    patch_success,
)

AGGREGATE_FILE = "axis-b-patch-aggregate.csv"
PER_SEED_FILE = "axis-b-patch-success.csv"
SIDES = ("protected", "collapsed")
# The suffix and the label that the harness gave each of its readouts.
STUDY_READOUTS = {BASIN_PREF: ("", BASIN_PREF), ALIGNMENT: ("_align", "alignment")}


class Columns(NamedTuple):
    """The names for one readout."""

    suffix: str
    label: str

    @staticmethod
    def of(readout: str) -> "Columns":
        return Columns(*STUDY_READOUTS.get(readout, (f"_{readout}", readout)))

    @property
    def statistics(self) -> tuple[str, str, str]:
        name = f"patch_success{self.suffix}"
        return f"mean_{name}", f"median_{name}", f"{name}_ratio_of_means"

    def mean(self, side: str) -> str:
        return f"mean_{side}_{self.label}"

    @property
    def has_gap(self) -> str:
        return f"has_gap{self.suffix}"

    @property
    def gap_sides(self) -> tuple[str, str]:
        """The gap is the first side less the second."""
        return SIDES if self.suffix else SIDES[::-1]


def readouts_in(columns: list[str]) -> list[str]:
    """The readouts that an aggregate table has patch success for."""
    prefix = "mean_patch_success"
    suffixes = [c.removeprefix(prefix) for c in columns if c.startswith(prefix)]
    named = {suffix: readout for readout, (suffix, _) in STUDY_READOUTS.items()}
    return [named.get(suffix, suffix[1:]) for suffix in suffixes]


def cell_row(summary: Summary, rules: Rules, cell: Cell) -> dict[str, object]:
    row: dict[str, object] = cell._asdict() | {"readout": rules.readout}
    row |= summary.transfer(cell, rules.readout)
    for readout, success in summary.cells[cell].items():
        names, baseline = Columns.of(readout), summary.baselines[readout]
        bounds, means = summary.bounds(cell, readout), dict(zip(SIDES, baseline[:2], strict=True))
        for name, value, (low, high) in zip(names.statistics, success, bounds, strict=False):
            row |= {name: value, f"low_{name}": low, f"high_{name}": high}
        first, second = names.gap_sides
        row[f"mean_baseline_gap{names.suffix}"] = means[first] - means[second]
        row[names.has_gap] = baseline.has_gap
        row |= {names.mean(s): mean for s, mean in (means | {"patched": success.patched}).items()}
    return row | {"n": summary.seeds or math.nan}


def judged_row(summary: Summary, rules: Rules, cell: Cell) -> dict[str, object]:
    """With what the cell's protocol makes of it."""
    row = cell_row(summary, rules, cell)
    if cell.is_audited:
        status, actions = cell_status(summary, rules, cell), summary.actions[cell]
        row |= {"status": status, "counts": status in COUNTING}
        return row | {"action_likeness": actions.likeness, "action_detour": actions.detour}
    distance = math.nan
    if rules.main_readout in summary.cells[cell]:
        sides = summary.baselines[rules.main_readout][:2]
        donor, recipient = sides if cell.direction == RESCUE else sides[::-1]
        patched = summary.cells[cell][rules.main_readout].patched
        distance = abs(1 - float(patch_success(*map(np.asarray, (patched, recipient, donor)))))
    return row | {
        "clears_p4": clears(summary.cells[cell][rules.readout]),
        "destructive": is_destructive(summary, rules, cell),
        "target_distance": distance,
    }


def aggregate_table(summary: Summary, rules: Rules) -> pd.DataFrame:
    if not summary.cells:
        return pd.DataFrame(columns=Cell._fields)
    # With these columns, the table alone is enough to make the calls again.
    context = {"health_readout": rules.main_readout, "hidden_layers": " ".join(rules.hidden_layers)}
    table = pd.DataFrame([judged_row(summary, rules, cell) | context for cell in summary.cells])
    if not rules.stretches:
        return table
    stretch = table["layer"].map(rules.stretches)
    return table.assign(stretch=stretch, head_stretch=rules.stretches.get(HEAD))


def per_seed_table(measured: Measurements) -> pd.DataFrame:
    parts = []
    for protocol, layer in dict.fromkeys(cell[:2] for cell in measured.patched):
        columns: dict[str, Any] = {"protocol": protocol, "seed": measured.seeds, "layer": layer}
        runs = dict(zip(SIDES, (measured.first, measured.second), strict=True))
        runs |= {f"patched_{d}": measured.patched[Cell(protocol, layer, d)] for d in DIRECTIONS}
        for run, readouts in runs.items():
            own = {f"{run}_{n}": np.where(np.isfinite(v), v, np.nan) for n, v in readouts.items()}
            columns |= own | {f"{run}_steps": pd.array(own[f"{run}_steps"], dtype="Int64")}
            if "success" in readouts and "success" not in measured.judged:
                successes = pd.Series(columns.pop(f"{run}_success"))
                columns[f"{run}_outcome"] = successes.map({1: "success", 0: "timeout"})
        for readout in measured.judged:
            names = Columns.of(readout)
            first, second = names.gap_sides
            gap = runs[first][readout] - runs[second][readout]
            columns[f"baseline_gap{names.suffix}_{first}_minus_{second}"] = gap
            for direction in DIRECTIONS:
                success = measured.success(Cell(protocol, layer, direction), readout)
                columns[f"patch_success{names.suffix}_{direction}"] = success
        parts.append(pd.DataFrame(columns))
    return pd.concat(parts, ignore_index=True)
