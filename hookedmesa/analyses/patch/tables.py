"""A sweep as tables: a row for each cell, a row for each seed, and the audited profile."""

import math

import numpy as np
import pandas as pd

from hookedmesa.analyses.patch.columns import Columns
from hookedmesa.stats.audited import COUNTING, HEAD, cell_status
from hookedmesa.stats.bootstrap import interval
from hookedmesa.stats.patching import (
    AUDITED,
    DIRECTIONS,
    RESCUE,
    Cell,
    Measurements,
    Rules,
    Summary,
    patch_success,
)
from hookedmesa.stats.registered import clears, is_destructive


def _intervals(
    measured: Measurements | None, cell: Cell, readout: str
) -> list[tuple[float, float]]:
    """For the mean, the median and the ratio of means."""
    if measured is None:
        return [(math.nan, math.nan)] * 3
    return [interval(draws, len(measured.seeds)) for draws in measured.draws[cell][readout].T[:3]]


def _judgement(summary: Summary, rules: Rules, cell: Cell) -> dict[str, object]:
    if cell.protocol.startswith(AUDITED):
        status, actions = cell_status(summary, rules, cell), summary.actions[cell]
        judged = {"status": status, "counts": status in COUNTING}
        return judged | {"action_likeness": actions.likeness, "action_detour": actions.detour}
    distance = math.nan
    if rules.main_readout in summary.cells[cell]:
        sides = summary.baselines[rules.main_readout][:2]
        donor, recipient = sides if cell.direction == RESCUE else sides[::-1]
        patched = summary.cells[cell][rules.main_readout].patched
        distance = abs(1 - float(patch_success(*map(np.asarray, (patched, recipient, donor)))))
    return {
        "clears_p4": clears(summary.cells[cell][rules.readout]),
        "destructive": is_destructive(summary, rules, cell),
        "target_distance": distance,
    }


def cell_row(
    summary: Summary, rules: Rules, cell: Cell, measured: Measurements | None
) -> dict[str, object]:
    low, high = _intervals(measured, cell, rules.readout)[2]
    row: dict[str, object] = cell._asdict() | {
        "readout": rules.readout,
        "transfer": summary.cells[cell][rules.readout].ratio,
        "transfer_low": low,
        "transfer_high": high,
    }
    for readout, success in summary.cells[cell].items():
        names, baseline = Columns.of(readout), summary.baselines[readout]
        bounds = _intervals(measured, cell, readout)
        for name, value, (low, high) in zip(names.statistics, success, bounds, strict=False):
            row |= {name: value, f"low_{name}": low, f"high_{name}": high}
        first, second = (getattr(baseline, side) for side in names.gap_sides)
        row |= {
            f"mean_baseline_gap{names.suffix}": first - second,
            names.has_gap: baseline.has_gap,
            names.mean("protected"): baseline.protected,
            names.mean("collapsed"): baseline.collapsed,
            names.mean("patched"): success.patched,
        }
    return row | {"n": math.nan if measured is None else len(measured.seeds)}


def judged_row(
    summary: Summary, rules: Rules, cell: Cell, measured: Measurements | None
) -> dict[str, object]:
    # With these two columns, the table alone is enough to make the calls again.
    context = {"health_readout": rules.main_readout, "hidden_layers": " ".join(rules.hidden_layers)}
    return cell_row(summary, rules, cell, measured) | _judgement(summary, rules, cell) | context


def aggregate_table(summary: Summary, rules: Rules, measured: Measurements | None) -> pd.DataFrame:
    if not summary.cells:
        return pd.DataFrame(columns=Cell._fields)
    table = pd.DataFrame([judged_row(summary, rules, cell, measured) for cell in summary.cells])
    if not rules.stretches:
        return table
    stretch = table["layer"].map(rules.stretches)
    return table.assign(stretch=stretch, head_stretch=rules.stretches.get(HEAD))


def per_seed_table(measured: Measurements) -> pd.DataFrame:
    parts = []
    for protocol, layer in dict.fromkeys(cell[:2] for cell in measured.patched):
        columns: dict[str, object] = {"protocol": protocol, "seed": measured.seeds, "layer": layer}
        runs = {"protected": measured.protected, "collapsed": measured.collapsed}
        runs |= {f"patched_{d}": measured.patched[Cell(protocol, layer, d)] for d in DIRECTIONS}
        for run, readouts in runs.items():
            columns |= {f"{run}_{name}": values for name, values in readouts.items()}
            columns[f"{run}_steps"] = readouts["steps"].astype(int)
            if "success" in readouts and "success" not in measured.judged:
                columns[f"{run}_outcome"] = np.where(
                    np.asarray(columns.pop(f"{run}_success")), "success", "timeout"
                )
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


def profile_table(summary: Summary, rules: Rules, measured: Measurements | None) -> pd.DataFrame:
    """The audited transfer from 0 at the input to 1 at the action, and what each layer adds."""
    rows = []
    count = 0 if measured is None else len(measured.seeds)
    for direction in DIRECTIONS:
        cells = [Cell(AUDITED, layer, direction) for layer in rules.hidden_layers]
        if measured is None:
            draws = np.array([[summary.cells[cell][rules.readout].ratio] for cell in cells])
        else:
            draws = np.array([measured.draws[cell][rules.readout][:, 2] for cell in cells])
        profile = np.vstack([np.zeros_like(draws[0]), draws, np.ones_like(draws[0])])
        statuses = [None, *(cell_status(summary, rules, cell) for cell in cells), None]
        layers = ["input", *rules.hidden_layers, HEAD]
        for layer, status, *series in zip(
            layers, statuses, profile, np.diff(profile, axis=0, prepend=0), strict=True
        ):
            row: dict[str, object] = {"direction": direction, "layer": layer, "status": status}
            for name, values in zip(("transfer", "share"), series, strict=True):
                low, high = interval(values, count)
                row |= {name: values[0], f"{name}_low": low, f"{name}_high": high}
            rows.append(row)
    return pd.DataFrame(rows)
