"""A pair's patching, read from its saved tables. It imports no torch."""

import math
import re
from dataclasses import replace
from typing import Any

import numpy as np

from hookedmesa.analyses.patch.columns import (
    Columns,
    readouts_in,
)
from hookedmesa.analyses.patch.result import PatchResult
from hookedmesa.csv_files import Row
from hookedmesa.errors import InputError, option, unknown_name
from hookedmesa.registry import REGISTRY
from hookedmesa.reports.manifest import Manifest
from hookedmesa.reports.run import Run
from hookedmesa.stats.audited import HEAD
from hookedmesa.stats.patching import (
    ACTION_DISTANCES,
    AUDITED,
    DIRECTIONS,
    REGISTERED,
    Actions,
    Baseline,
    Cell,
    Measurements,
    PerSeed,
    Rules,
    Success,
    Summary,
)

_LAYER = re.compile(r"net(\.[^\s+.]+)+(\+net(\.[^\s+.]+)+)?")
_PROTOCOL = re.compile(rf"{REGISTERED}|{AUDITED}(-\d+)?")


def by_pair(rows: list[Row], default: str) -> dict[str, list[Row]]:
    """Each pair's rows under one condition: `clean`, or the only one."""
    pairs: dict[str, dict[str, list[Row]]] = {}
    for row in rows:
        condition = row.text("condition").lower() if "condition" in row.cells else "clean"
        if condition not in ("clean", "intervened"):
            raise row.problem(f"the condition is {condition!r}, not clean or intervened")
        pairs.setdefault(row.text("pair", default), {}).setdefault(condition, []).append(row)
    return {name: by.get("clean") or by["intervened"] for name, by in pairs.items()}


def _cell(row: Row, direction: str, hidden: list[str]) -> Cell:
    """`hidden` has the layers' names as they are spelled, since a table's case may have changed."""
    spelling = {name.lower(): name for name in hidden}
    layer = "+".join(spelling.get(name, name) for name in row.text("layer").lower().split("+"))
    cell = Cell(row.text("protocol", REGISTERED).lower(), layer, direction.lower())
    known = (
        _PROTOCOL.fullmatch(cell.protocol),
        _LAYER.fullmatch(cell.layer),
        cell.direction in DIRECTIONS,
    )
    for name, value, is_known in zip(Cell._fields, cell, known, strict=True):
        if not is_known:
            raise row.problem(f"{value!r} is not a {name}")
    return cell


def _check_complete(summary: Summary, rules: Rules) -> None:
    protocols = summary.protocols()
    audited = [AUDITED, *protocols] if set(protocols) - {REGISTERED} else []
    needed = [cell[:2] for cell in summary.cells]
    needed += [(p, layer) for p in audited if p != REGISTERED for layer in rules.hidden_layers]
    for protocol, layer in needed:
        for direction in DIRECTIONS:
            if Cell(protocol, layer, direction) not in summary.cells:
                raise InputError(f"it has no {protocol} row for {layer}, {direction}.")


def choose_readout(asked: str | None, recorded: str, present: list[str]) -> str:
    chosen = asked or recorded or (present[0] if len(present) == 1 else None)
    if chosen is None:
        raise InputError(
            f"it has results for {' and '.join(present)}. Choose with {option('readout')}."
        )
    if chosen not in present:
        raise unknown_name("readout in this table", chosen, present)
    return chosen


def _baseline(rows: list[Row], readout: str) -> Baseline:
    names = Columns.of(readout)
    first, second = (rows[0].number(names.mean(side)) for side in ("protected", "collapsed"))
    has_gap = rows[0].flag(names.has_gap)
    return Baseline(first, second, False if has_gap is None and first == second else has_gap)


def _stretches(rows: list[Row], hidden: list[str]) -> dict[str, str]:
    """A row has its own layer's, and the head's."""
    found = {_cell(row, DIRECTIONS[0], hidden).layer: row.text("stretch") for row in rows}
    found[HEAD] = rows[0].text("head_stretch")
    return {place: parts for place, parts in found.items() if parts}


def from_aggregate(name: str, rows: list[Row], asked: str | None) -> PatchResult:
    first = rows[0]
    present = readouts_in(list(first.cells))
    if not present:
        raise InputError("it has no mean_patch_success column, so it is not an aggregate table.")
    readout = choose_readout(asked, first.text("readout").lower(), present)
    main = first.text("health_readout", REGISTRY.default_readout).lower()
    baselines = {n: _baseline(rows, n) for n in dict.fromkeys([*present, main])}
    baselines = {n: b for n, b in baselines.items() if n in present or not math.isnan(b.protected)}
    listed = first.text("hidden_layers")
    hidden = (listed.lower() if listed.isupper() else listed).split()
    cells: dict[Cell, dict[str, Success]] = {}
    actions = {}
    for row in rows:
        cell = _cell(row, row.text("direction"), hidden)
        if cell in cells:
            raise row.problem(f"the {cell.protocol} row for {cell.layer}, {cell.direction} repeats")
        needed = [*Columns.of(readout).statistics[0 if cell.protocol == REGISTERED else 2 :]]
        if not math.isnan(baselines.get(main, [math.nan])[0]):
            needed.append(Columns.of(main).mean("patched"))
        if cell.protocol != REGISTERED:
            actions[cell] = Actions(row.number("action_likeness"), row.number("action_detour"))
            needed += ["action_likeness", "action_detour"]
            needed += [Columns.of(n).statistics[2] for n, b in baselines.items() if b.has_gap]
            if any(baseline.has_gap is None for baseline in baselines.values()):
                raise row.problem("an audited row needs its has_gap columns")
        for column in needed if baselines[readout].has_gap is not False else ():
            if math.isnan(row.number(column)):
                raise row.problem(f"{column} is missing")
        columns = {n: (*Columns.of(n).statistics, Columns.of(n).mean("patched")) for n in baselines}
        cells[cell] = {n: Success(*map(row.number, names)) for n, names in columns.items()}

    swept = {cell.layer for cell in cells if "+" not in cell.layer}
    if not hidden and not all(re.fullmatch(r"net(\.\d+)+", layer) for layer in swept):
        raise InputError("it needs its hidden_layers column, to tell the order of the layers.")
    hidden = hidden or sorted(swept, key=lambda layer: [int(n) for n in layer.split(".")[1:]])
    summary = Summary(baselines, cells, actions)
    rules = Rules(
        readout, main, REGISTRY.readout_ranges.get(main), hidden, _stretches(rows, hidden)
    )
    _check_complete(summary, rules)
    notes = ["Intervals and recurrence need each seed's results, which this table lacks."]
    if baselines[readout].has_gap is None:
        notes.append("Whether the two policies differ at all was not tested, for the same reason.")
    run = Run(notes=tuple(notes))
    condition = first.text("condition", "clean").lower()
    return PatchResult(run, name, ("protected", "collapsed"), rules, summary, None, [condition])


def _per_seed(rows: list[Row], run: str, names: list[str]) -> PerSeed:
    values = {name: np.array([row.number(f"{run}_{name}") for row in rows]) for name in names}
    for name, column in values.items():
        if np.isnan(column).any():
            raise rows[int(np.isnan(column).argmax())].problem(f"{run}_{name} is missing")
    return values


def from_seeds(
    about: Any, rules: Rules, rows: list[Row], manifest: Manifest, asked: str | None
) -> PatchResult:
    settings = manifest.stored["settings"]
    first, count = settings["seed_start"], settings["seeds"]
    expected = sorted(settings.get("seed_list", ())) or range(first, first + count)
    groups: dict[Cell, list[Row]] = {}
    for row in sorted(rows, key=lambda row: row.number("seed")):
        for direction in DIRECTIONS:
            groups.setdefault(_cell(row, direction, rules.hidden_layers), []).append(row)
    names, patched = list(dict.fromkeys([*about["judged"], "steps"])), {}
    for cell, group in groups.items():
        seeds = [int(row.number("seed")) for row in group]
        if len(seeds) != count or seeds != list(expected):
            raise InputError(
                f"its {cell.protocol} rows for {cell.layer} are not the run's {count} seeds."
            )
        distances = ACTION_DISTANCES if cell.protocol != REGISTERED else ()
        patched[cell] = _per_seed(group, f"patched_{cell.direction}", [*names, *distances])
    protected, collapsed = (_per_seed(group, side, names) for side in ("protected", "collapsed"))
    paired = about.get("paired", True)
    measured = Measurements(seeds, tuple(about["judged"]), protected, collapsed, patched, paired)
    rules = replace(rules, readout=choose_readout(asked, rules.readout, about["judged"]))
    summary = measured.summary
    _check_complete(summary, rules)
    if set(about["protocols"]) != set(summary.protocols()):
        raise InputError(
            f"it lacks rows: the run had the protocols {', '.join(about['protocols'])}."
        )
    return PatchResult(
        manifest.run,
        about["name"],
        tuple(about["sides"]),
        rules,
        summary,
        measured,
        about["conditions"],
    )
