"""`verdict`: the calls of `patch`, made again from saved tables. It imports no torch."""

import json
import math
import re
from collections.abc import Iterable
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from hookedmesa.analyses.diff.result import DiffResult
from hookedmesa.csv_files import Row, read_rows
from hookedmesa.errors import InputError, option, reading, unknown_name
from hookedmesa.files import MANIFEST
from hookedmesa.mesa.field.names import ALIGNMENT, BASIN_PREF
from hookedmesa.mesa.patching.registered import REGISTERED
from hookedmesa.mesa.patching.result import EXPLANATIONS_FILE, PatchResult, PooledPatchResult
from hookedmesa.mesa.patching.tables import (
    AGGREGATE_FILE,
    PER_SEED_FILE,
    SIDES,
    Columns,
    readouts_in,
)
from hookedmesa.reports.manifest import Manifest, read_manifest
from hookedmesa.reports.run import Run
from hookedmesa.stats.audited import HEAD, audited_verdict
from hookedmesa.stats.patching import (
    ACTION_DISTANCES,
    AUDITED,
    DIRECTIONS,
    Actions,
    Baseline,
    Cell,
    Measurements,
    PerSeed,
    Rules,
    Success,
    Summary,
)

_PATTERNS = {
    "protocol": rf"{REGISTERED}|{AUDITED}(-\d+)?",
    "layer": r"net(\.[^\s+.]+)+(\+net(\.[^\s+.]+)+)?",
    "direction": "|".join(DIRECTIONS),
}


def _by_pair(rows: list[Row], default: str) -> dict[str, list[Row]]:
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
    for name, value in cell._asdict().items():
        if not re.fullmatch(_PATTERNS[name], value):
            raise row.problem(f"{value!r} is not a {name}")
    return cell


def _check_complete(summary: Summary, rules: Rules) -> None:
    rivals = [protocol for protocol in summary.protocols() if protocol != REGISTERED]
    audited = [AUDITED, *rivals] if rivals else []
    _require(summary, (cell[:2] for cell in summary.cells))
    _require(summary, product(audited, rules.hidden_layers[-1:]))
    live = {cell.layer for cell in summary.cells if cell.is_audited}
    # The last layer alone will do where it names nothing.
    if len(live) > 1 or (live and audited_verdict(summary, rules).names_a_layer):
        _require(summary, product(audited, rules.hidden_layers))


def _require(summary: Summary, needed: Iterable[tuple[str, str]]) -> None:
    for protocol, layer in needed:
        for direction in DIRECTIONS:
            if Cell(protocol, layer, direction) not in summary.cells:
                raise InputError(f"it has no {protocol} row for {layer}, {direction}.")


def _choose_readout(asked: str | None, recorded: str, present: list[str]) -> str:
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
    first, second = (rows[0].number(names.mean(side)) for side in SIDES)
    has_gap = rows[0].flag(names.has_gap)
    return Baseline(first, second, False if has_gap is None and first == second else has_gap)


def _from_aggregate(name: str, rows: list[Row], asked: str | None) -> PatchResult:
    first = rows[0]
    present = readouts_in(list(first.cells))
    if not present:
        raise InputError("it has no mean_patch_success column, so it is not an aggregate table.")
    readout = _choose_readout(asked, first.text("readout").lower(), present)
    main = first.text("health_readout", ALIGNMENT).lower()
    baselines = {n: _baseline(rows, n) for n in dict.fromkeys([*present, main])}
    baselines = {n: b for n, b in baselines.items() if n in present or not math.isnan(b.first)}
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
    ends, better = (0.0, 1.0) if main == ALIGNMENT else None, {ALIGNMENT: 1, BASIN_PREF: -1}
    stretches = {cell.layer: row.text("stretch") for cell, row in zip(cells, rows, strict=True)}
    stretches[HEAD] = first.text("head_stretch")
    rules = Rules(readout, main, ends, hidden, {k: v for k, v in stretches.items() if v}, better)
    _check_complete(summary, rules)
    notes = ["Intervals and recurrence need each seed's results, which this table lacks."]
    if baselines[readout].has_gap is None:
        notes.append("Whether the two policies differ at all was not tested, for the same reason.")
    run = Run(notes=tuple(notes))
    condition = first.text("condition", "clean").lower()
    return PatchResult(run, name, SIDES, rules, summary, None, conditions=[condition])


def _per_seed(rows: list[Row], run: str, names: list[str], failed: list[int]) -> PerSeed:
    """A cell may be empty only on a seed that the manifest lists as `failed`."""
    for row, name in product(rows, names):
        if math.isnan(row.number(f"{run}_{name}")) and row.number("seed") not in failed:
            raise row.problem(f"{run}_{name} is missing")
    return {name: np.array([row.number(f"{run}_{name}") for row in rows]) for name in names}


def _from_seeds(about: Any, rows: list[Row], manifest: Manifest, rules: Rules) -> Measurements:
    settings = manifest.stored["settings"]
    first, count = settings["seed_start"], settings["seeds"]
    expected = sorted(settings.get("seed_list", ())) or range(first, first + count)
    groups: dict[Cell, list[Row]] = {}
    for row in sorted(rows, key=lambda row: row.number("seed")):
        for direction in DIRECTIONS:
            groups.setdefault(_cell(row, direction, rules.hidden_layers), []).append(row)
    names, patched = list(dict.fromkeys([*about["judged"], "steps"])), {}
    failed = about.get("failed_seeds", [])
    for cell, group in groups.items():
        seeds = [int(row.number("seed")) for row in group]
        if len(seeds) != count or seeds != list(expected):
            raise InputError(
                f"its {cell.protocol} rows for {cell.layer} are not the run's {count} seeds."
            )
        distances = ACTION_DISTANCES if cell.protocol != REGISTERED else ()
        patched[cell] = _per_seed(group, f"patched_{cell.direction}", [*names, *distances], failed)
    protected, collapsed = (_per_seed(group, side, names, failed) for side in SIDES)
    paired = about.get("paired", True)
    measured = Measurements(seeds, tuple(about["judged"]), protected, collapsed, patched, paired)
    if set(about["protocols"]) != set(measured.summary.protocols()):
        protocols = ", ".join(about["protocols"])
        raise InputError(f"it lacks rows: the run had the protocols {protocols}.")
    return measured


def _read_run(folder: Path, manifest: Manifest, asked: str | None) -> list[PatchResult]:
    """From each seed's results, or from the aggregate table where that file is gone."""
    if "pairs" not in manifest.stored:
        raise InputError(f"{folder} is a `{manifest.command}` run, which has no patching verdict.")
    table = folder / (PER_SEED_FILE if (folder / PER_SEED_FILE).exists() else AGGREGATE_FILE)
    with reading(folder / MANIFEST, "a run's manifest"):
        pairs = [(about, _described(about, manifest, asked)) for about in manifest.stored["pairs"]]
    results, rows_of = [], dict[str, list[Row]]()
    for about, result in pairs:
        if not result.summary.baselines:
            with reading(table, f"the table that {MANIFEST} describes"):
                rows_of = rows_of or _by_pair(read_rows(table, ("pair", "layer")), "")
                rows = {n.casefold(): r for n, r in rows_of.items()}[result.name.strip().casefold()]
                if table.name == PER_SEED_FILE:
                    measured = _from_seeds(about, rows, manifest, result.rules)
                    result = replace(result, summary=measured.summary, measured=measured)
                else:
                    found = _from_aggregate(result.name, rows, asked)
                    result = replace(result, run=found.run, summary=found.summary)
                _check_complete(result.summary, result.rules)
        results.append(
            _explained(result, folder) if EXPLANATIONS_FILE in manifest.files else result
        )
    return results


def _described(about: Any, manifest: Manifest, asked: str | None) -> PatchResult:
    """Without its cells. Only a pair whose shapes allowed no patch has its means here."""
    rules = Rules.from_json(about)
    rules = replace(rules, readout=_choose_readout(asked, rules.readout, about["judged"]))
    means = {name: Baseline(*each) for name, each in about.get("baselines", {}).items()}
    parts = about["name"], tuple(about["sides"]), rules, Summary(means, {}, {})
    rest = {"unmatched": about.get("unmatched"), "conditions": about["conditions"]}
    return PatchResult(manifest.run, *parts, None, **rest)


def _explained(result: PatchResult, folder: Path) -> PatchResult:
    """An explanation holds only for its own readout."""
    with reading(folder / EXPLANATIONS_FILE, "a run's explanations"):
        stored = json.loads((folder / EXPLANATIONS_FILE).read_bytes()).get(result.name, {})
        explanation, weights = (
            DiffResult.from_json(each) if each and each["readout"] == result.rules.readout else None
            for each in map(stored.get, ("explanation", "weights"))
        )
    return replace(result, explanation=explanation, weights=weights)


def verdict(path: str | Path, *, readout: str | None = None) -> PatchResult | PooledPatchResult:
    """Make the calls of `patch` again, from saved tables.

    Args:
        path: A run's folder, or an aggregate CSV, the Mesa harness's included.
        readout: The one to judge on. By default the run's own, or the table's only one.
    """
    path = Path(path)
    manifest = read_manifest(path) if path.is_dir() else None
    table = path / AGGREGATE_FILE if path.is_dir() else path
    if manifest is not None:
        results = _read_run(path, manifest, readout)
    else:
        with reading(table, "an aggregate CSV"):
            by_pair = _by_pair(read_rows(table, ("layer", "direction")), "saved table")
            results = [_from_aggregate(name, rows, readout) for name, rows in by_pair.items()]
    if not results:
        raise InputError(f"{path} holds no patched pair.")
    results = [replace(r, run=replace(r.run, inputs=(str(table.resolve()),))) for r in results]
    return results[0] if len(results) == 1 else PooledPatchResult(results)
